//! These tests cover functions, and the pool that they draw from.

use std::cell::Cell;
use std::collections::BTreeSet;

use futures_util::future::join_all;
use rouse_controller::api::PoolStatus;
use rouse_controller::driver;
use rouse_controller::planner::Instance;
use rouse_proxy::headless::Destination;
use serde_json::{Value, json};

use super::{Site, for_each_seed};
use crate::gateway::PendingResponse;
use crate::program::Answer;
use crate::world::eventually;

/// `settings` are keys of `[pools]`, and `size` those of the pool `echo`.
fn pool(size: &str, settings: &str) -> String {
    format!(
        "[limits]\nmax_requests = 1000\n[pools]\n{settings}\n[pools.local.echo]\ncommand = [\"app\"]\n{size}"
    )
}

/// Returns a header's JSON, with these keys changed or added.
fn function(tenant: &str, changes: Value) -> Value {
    let mut function = json!({ "namespace": "default", "deployment": "echo", "tenant": tenant, "scale": { "max_instances": 1 } });
    function.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    function
}

/// The instance that answers must have been assigned once, and to this tenant.
async fn checked(tenant: &str, pending: PendingResponse) -> Answer {
    let answer = pending.response().await.answer();
    assert_eq!(
        answer.assigned.iter().map(|function| &function.tenant).collect::<Vec<_>>(),
        [tenant]
    );
    answer
}

impl Site {
    fn call(&self, function: &Value, path: &str) -> PendingResponse {
        self.send(Destination::Function(function.to_string()), path)
    }

    fn call_tenant(&self, tenant: &str, path: &str) -> PendingResponse {
        self.call(&function(tenant, Value::Null), path)
    }

    async fn ask(&self, function: &Value) -> Answer {
        checked(function["tenant"].as_str().unwrap(), self.call(function, "/")).await
    }

    async fn await_pool(&self, what: &str, holds: impl Fn(&PoolStatus) -> bool) {
        eventually(what, async || holds(&self.0.ask(|driver| driver.pools()).await[0])).await;
    }

    async fn await_unassigned(&self, count: usize) {
        self.await_pool(&format!("{count} are unassigned"), |pool| pool.unassigned == count).await;
    }

    /// Returns, for each function, whether each of its instances is ready.
    async fn functions(&self) -> Vec<Vec<bool>> {
        let list = |driver: &mut driver::Driver| {
            let functions = driver
                .planner()
                .statuses(driver::now())
                .filter(|status| status.spec.id.is_function());
            functions
                .map(|status| status.instances.iter().map(Instance::is_ready).collect())
                .collect()
        };
        self.0.ask(list).await
    }

    async fn await_assigned(&self, count: usize) {
        eventually(&format!("{count} are assigned"), async || {
            self.functions().await.concat() == vec![true; count]
        })
        .await;
    }

    async fn await_no_functions(&self) {
        eventually("no function is left", async || self.functions().await.is_empty()).await;
    }

    /// Returns the tenant of each assignment so far, in order.
    fn assignments(&self) -> Vec<String> {
        self.events("echo", "assign")
            .iter()
            .map(|line| line["function"]["tenant"].as_str().unwrap().into())
            .collect()
    }
}

#[test]
fn a_hundred_tenants_who_come_and_go_never_meet_anothers_instance() {
    for_each_seed(
        &pool("size = 8", "heartbeat_timeout = 1\nstartup_timeout_seconds = 300"),
        async |site| {
            site.await_unassigned(8).await;
            // Each comes back once, by when its instance may be there, going or gone. One in ten is oneshot.
            let visit_in_turn = async |first: u32| {
                for newcomer in (first..100).step_by(4) {
                    for tenant in [newcomer, newcomer.saturating_sub(8)] {
                        site.ask(&function(
                            &format!("t{tenant}"),
                            json!({ "oneshot": tenant.is_multiple_of(10) }),
                        ))
                        .await;
                        crate::process::delay(400).await;
                    }
                }
            };
            join_all((0..4).map(visit_in_turn)).await;

            assert_eq!(
                (BTreeSet::from_iter(site.assignments()).len(), site.count("echo", "request")),
                (100, 200)
            );
            site.assert_no_request_reached_a_stopping_instance();
            assert!(site.count("echo", "term") > 0);
            site.await_no_functions().await;
        },
    );
}

#[test]
fn an_empty_pool_serves_tenants_in_the_order_in_which_they_came_and_a_greedy_one_goes_to_the_back()
{
    for_each_seed(&pool("size = 1", ""), async |site| {
        site.await_unassigned(1).await;
        site.set("hold");
        checked("first", site.call_tenant("first", "/")).await;
        let greedy =
            function("greedy", json!({ "scale": { "min_instances": 3, "max_instances": 3 } }));
        let mut clients = vec![("greedy", site.call(&greedy, "/"))];
        for (tenant, waiting) in [("z", 3), ("a", 4)] {
            site.await_pool("they wait", |pool| pool.waiting == waiting).await;
            clients.push((tenant, site.call_tenant(tenant, "/")));
        }
        site.await_pool("they wait", |pool| pool.waiting == 5).await;

        site.clear("hold");
        for (tenant, client) in clients {
            checked(tenant, client).await;
        }
        site.await_count("echo", "assign", 6).await;
        assert_eq!(site.assignments(), ["first", "greedy", "z", "a", "greedy", "greedy"]);
    });
}

#[test]
fn callers_who_give_up_free_their_places_and_an_instance_assigned_for_nobody_expires() {
    let settings = "max_concurrency = 4\nheartbeat_timeout = 3\nstartup_timeout_seconds = 5";
    for_each_seed(&pool("size = 2", settings), async |site| {
        site.await_unassigned(2).await;
        site.set("ponder");
        let leavers = [(); 4].map(|()| site.call_tenant("a", "/left"));
        site.await_held(4).await;
        site.call_tenant("a", "/").response().await.assert_refusal(429, "service_busy");
        drop(leavers);
        site.await_held(0).await;
        for response in join_all([(); 4].map(|()| site.call_tenant("a", "/late").response())).await
        {
            response.assert_refusal(504, "start_timeout");
        }

        let stayers = [(); 4].map(|()| site.call_tenant("a", "/stayed"));
        let nobody = site.call_tenant("b", "/left");
        site.await_count("echo", "assign", 2).await;
        drop(nobody);
        site.await_held(4).await;
        site.clear("ponder");
        join_all(stayers.map(|stayer| checked("a", stayer))).await;

        site.await_no_functions().await;
        site.await_count("echo", "term", 2).await;
        let paths: Vec<Value> =
            site.events("echo", "request").iter().map(|line| line["path"].clone()).collect();
        assert_eq!(paths, ["/stayed"; 4]);
        assert_eq!(
            site.metric("rouse_requests_held", &[]) + site.metric("rouse_requests_in_flight", &[]),
            0.0
        );
    });
}

#[test]
fn new_metadata_replaces_each_instance_with_one_over_the_maximum_and_two_callers_cannot_keep_that_up()
 {
    for_each_seed(&pool("size = 4", "scale_interval = \"1h\""), async |site| {
        let function = |metadata: &str| {
            function(
                "a",
                json!({ "metadata": metadata, "scale": { "min_instances": 2, "max_instances": 2 } }),
            )
        };
        site.await_unassigned(4).await;
        site.ask(&function("old")).await;
        site.await_assigned(2).await;

        let is_replaced = Cell::new(false);
        let load = async || {
            while !is_replaced.get() {
                site.ask(&function("new")).await;
            }
        };
        let replacement = async {
            site.await_count("echo", "term", 2).await;
            site.await_assigned(2).await;
            is_replaced.set(true);
        };
        tokio::join!(load(), load(), replacement);
        let events = site.journal("echo").into_iter().map(|line| line["event"].clone());
        let steps: Vec<Value> =
            events.filter(|event| event == "assign" || event == "term").collect();
        assert_eq!(steps, ["assign", "assign", "assign", "term", "assign", "term"]);

        let began = site.now();
        while site.now() < began + 2.0 {
            for metadata in ["old", "new", "old"] {
                assert_eq!(site.ask(&function(metadata)).await.assigned[0].metadata, "new");
            }
        }
        assert_eq!(site.count("echo", "assign"), 4);
    });
}

#[test]
fn a_pool_grows_with_its_claims_and_shrinks_again() {
    for_each_seed(&pool("size = 1\nmax_size = 3", "size_window = \"12s\""), async |site| {
        site.await_unassigned(1).await;
        for tenant in ["a", "b", "c", "d"] {
            checked(tenant, site.call_tenant(tenant, "/")).await;
        }
        site.await_unassigned(3).await;
        site.await_unassigned(1).await;
        assert_eq!(site.count("echo", "start"), 7);
    });
}

//! These tests cover waking, sleeping and shrinking.

use futures_util::future::join_all;
use rouse_controller::api::{InstanceState, State};

use super::{Site, for_each_seed, id};
use crate::gateway::PendingResponse;
use crate::world::eventually;

pub fn service(name: &str, keys: &str, serverless: &str) -> String {
    format!(
        "[services.{name}]\ncommand = [\"app\"]\n{keys}\n[services.{name}.serverless]\n{serverless}\n"
    )
}

async fn instances(site: &Site, state: InstanceState) -> usize {
    site.status("api").await.instances.iter().filter(|instance| instance.state == state).count()
}

#[test]
fn steady_traffic_keeps_one_instance_and_the_idle_period_starts_at_the_last_request() {
    for_each_seed(&service("api", "", "idle_seconds = 1"), async |site| {
        site.put_to_sleep("api").await;
        let first = site.get("api").await.answer().pid;
        let began = site.now();
        let mut last_sent = began;
        eventually("three idle periods have passed", async || {
            last_sent = site.now();
            assert_eq!(site.get("api").await.answer().pid, first);
            last_sent > began + 3.0
        })
        .await;

        site.await_state("api", State::Sleeping).await;
        assert!(!site.is_alive(first));
        assert!(site.times("api", "term")[1] >= last_sent + 1.0);
    });
}

#[test]
fn an_instance_that_was_started_for_nobody_still_sleeps() {
    for_each_seed(&service("api", "", "idle_seconds = 1"), async |site| {
        site.put_to_sleep("api").await;
        site.set("hold");
        let leaver = site.begin("api", "/");
        site.await_count("api", "start", 2).await;
        drop(leaver);
        site.await_held(0).await;
        site.clear("hold");

        site.await_state("api", State::Sleeping).await;
        assert_eq!((site.count("api", "request"), site.count("api", "term")), (0, 2));
    });
}

#[test]
fn min_replicas_stays_awake_while_its_neighbour_sleeps() {
    let settings = service("kept", "", "min_replicas = 1\nidle_seconds = 1")
        + &service("idle", "", "idle_seconds = 3");
    for_each_seed(&settings, async |site| {
        site.await_state("kept", State::Running).await;
        site.await_state("idle", State::Sleeping).await;
        assert!(!site.get("kept").await.was_held());
        assert_eq!((site.count("kept", "start"), site.count("kept", "term")), (1, 0));
    });
}

#[test]
fn traffic_that_returns_while_instances_are_stopping_reaches_none_of_them() {
    let scaling = "max_replicas = 4\nmax_concurrency = 1\nqueue_depth = 8\nstable_window_seconds = 1\nidle_seconds = 8";
    for_each_seed(&service("api", "env = { EXIT_DELAY = \"5\" }", scaling), async |site| {
        let burst = async || {
            site.set("busy");
            let sent = site.count("api", "request");
            let clients = [(); 8].map(|()| site.begin("api", "/busy"));
            site.await_count("api", "request", sent + 4).await;
            site.clear("busy");
            for response in join_all(clients.map(PendingResponse::response)).await {
                response.answer();
            }
        };
        burst().await;
        site.await_count("api", "term", 1).await;
        burst().await;
        eventually("the last instance is stopping", async || {
            site.status("api").await.wanted == 0
                && instances(&site, InstanceState::Stopping).await > 0
        })
        .await;
        burst().await;

        site.assert_no_request_reached_a_stopping_instance();
        assert_eq!(site.count("api", "request"), 24);
    });
}

#[test]
fn shrinking_leaves_the_instance_that_is_busy() {
    let scaling =
        "max_replicas = 3\nmax_concurrency = 1\ntarget_concurrency = 1\nstable_window_seconds = 1";
    for long in 0..3 {
        for_each_seed(&service("api", "", scaling), async |site| {
            let mut clients = Vec::new();
            for number in 0..3 {
                site.set(&format!("busy{number}"));
                clients.push(site.begin("api", &format!("/busy{number}")));
                site.await_count("api", "request", number + 1).await;
            }
            // A burst that is over before the autoscaler has looked would be seen late, and as a surge.
            eventually("the autoscaler has seen the load", async || {
                site.is_advised("api", 3, "requests at once over").await
            })
            .await;
            for short in (0..3).filter(|number| *number != long) {
                site.clear(&format!("busy{short}"));
            }
            eventually("one instance is left", async || {
                site.status("api").await.instances.len() == 1
            })
            .await;

            site.clear(&format!("busy{long}"));
            let survivor = clients.remove(long).response().await.answer().pid;
            assert_eq!(survivor, site.get("api").await.answer().pid);
            assert_eq!(
                (instances(&site, InstanceState::Ready).await, site.count("api", "start")),
                (1, 3)
            );
        });
    }
}

#[test]
fn prewarm_acts_on_the_gaps_that_an_earlier_run_learned_and_adds_to_them() {
    for_each_seed(&service("api", "", "prewarm = true\nidle_seconds = 10"), async |site| {
        let stored = &site.0.machine.stored;
        site.put_to_sleep("api").await;
        let owner = site.0.owner().unwrap();
        owner.controller().unwrap().process.kill();
        stored.lock().get_mut(&id("api")).unwrap().gaps = [12.0, 13.0, 14.0].repeat(4);
        owner.revive().await;
        eventually("it is back", async || site.0.is_whole()).await;

        let sent = site.now();
        assert!(site.get("api").await.was_held());
        site.await_state("api", State::Sleeping).await;
        assert!(site.status("api").await.reason.contains("no request is expected until"));
        site.await_state("api", State::Running).await;
        assert!(site.times("api", "start")[2] > sent + 5.0);
        eventually("the proxy has the instance", async || {
            site.now() > site.times("api", "start")[2] + 0.5
        })
        .await;
        assert!(!site.get("api").await.was_held());
        eventually("the new gap is stored", async || stored.lock()[&id("api")].gaps.len() == 13)
            .await;
    });
}

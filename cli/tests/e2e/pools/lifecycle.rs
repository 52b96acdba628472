//! These tests cover a function's instances, from the claim to the end.

use std::collections::HashSet;

use rouse_testkit::eventually;
use rouse_testkit::process::{self, Signal, is_alive};
use serde_json::json;

use super::{Pool, checked};
use crate::{Platform, under_load};

on_every_platform!(
    each_tenant_gets_an_instance_of_its_own_the_pool_refills_and_idleness_ends_even_a_minimum,
    an_instance_that_fails_its_assignment_is_ended_and_another_is_taken,
    an_instance_that_is_restarted_has_lost_its_tenant_and_gets_no_more_requests,
    a_oneshot_instance_gets_exactly_one_request_even_across_restarts,
    a_new_release_of_the_pool_replaces_assigned_instances_a_few_at_a_time,
    a_new_controller_adopts_assigned_instances_and_ends_one_that_was_half_assigned,
    a_function_grows_with_its_requests_or_its_memory_up_to_the_operators_cap,
);

fn each_tenant_gets_an_instance_of_its_own_the_pool_refills_and_idleness_ends_even_a_minimum(
    platform: &Platform,
) {
    let (pool, _up) = Pool::up(platform, 2, "heartbeat_timeout = \"3s\"");
    let warm = pool.app.pids();
    let a = pool.pid_of("a");
    let b = pool.pid_of("B_2.x");
    assert_eq!(HashSet::from([a, b]), warm.into_iter().collect());
    assert_eq!((pool.pid_of("a"), &pool.app.events("assign")[0]["method"]), (a, &"POST".into()));

    let kept = pool.function("c", json!({ "scale": { "minInstances": "2", "maxInstances": 2 } }));
    eventually("its minimum is met", || {
        pool.ask(&kept, "/").is_object() && pool.assignments().len() == 4
    });
    let label = format!("{}/echo", pool.namespace);
    assert!(pool.site.rouse(&format!("explain {label}/c")).contains("kept awake by min_replicas"));
    assert!(pool.site.rouse("status").contains("UNASSIGNED"));
    pool.await_no_functions();
    pool.await_unassigned(2);
    eventually("only the pool's own are left", || {
        pool.app.pids().into_iter().filter(|&pid| is_alive(pid)).count() == 2
    });
    assert_eq!(
        pool.site.metric("rouse_requests_total", &[&label, "200"]),
        pool.app.count("request") as f64
    );
    assert!(![a, b].contains(&pool.pid_of("a")));
}

fn an_instance_that_fails_its_assignment_is_ended_and_another_is_taken(platform: &Platform) {
    let (pool, _up) = Pool::up(platform, 2, "function_assign_timeout = \"2s\"");
    let unwilling = pool.app.pids();
    for pid in &unwilling {
        pool.app.set(&format!("refuse-{pid}"));
    }
    pool.app.set("hold");
    let mut client = pool.begin("a", "/");
    eventually("both are ended", || !unwilling.iter().copied().any(is_alive));

    pool.app.set("ponder");
    pool.app.clear("hold");
    pool.app.await_count("term", 3);
    pool.app.clear("ponder");
    checked("a", &client.response());

    pool.app.set("refuse");
    pool.begin("b", "/").response().assert_refusal(503, "start_failed");
    assert!(pool.assignments().iter().filter(|tenant| *tenant == "b").count() >= 6);
    pool.site.await_log("answered its assignment with status 500");
}

fn an_instance_that_is_restarted_has_lost_its_tenant_and_gets_no_more_requests(
    platform: &Platform,
) {
    let (pool, _up) = Pool::up(platform, 2, "heartbeat_timeout = 5");
    for asks_at_once in [true, false] {
        let killed = pool.pid_of("a");
        let starts = pool.app.count("start");
        process::signal(killed, Signal::KILL);
        eventually("it is dead", || process::state(killed).is_none());
        if !asks_at_once {
            pool.app.await_count("start", starts + 1);
        }
        assert_ne!(pool.pid_of("a"), killed);
    }
    pool.await_no_functions();
    pool.await_unassigned(2);
    eventually("there is no orphan", || {
        pool.app.pids().into_iter().filter(|&pid| is_alive(pid)).count() == 2
    });
}

fn a_oneshot_instance_gets_exactly_one_request_even_across_restarts(platform: &Platform) {
    let (pool, up) = Pool::up(platform, 3, "heartbeat_timeout = 2");
    let function = |metadata: &str| {
        pool.function(
            "a",
            json!({ "oneshot": true, "metadata": metadata, "scale": { "max_instances": 2 } }),
        )
    };
    let metadata = ["x", "y", "x", "x", "x", "y"];
    for (mut client, metadata) in
        metadata.map(|text| (pool.site.call(&function(text), "GET", "/?sleep=0.05"), text))
    {
        let answer = checked("a", &client.response());
        assert_eq!(answer["assigned"][0]["metadata"], metadata);
        eventually("it is released", || !is_alive(answer["pid"].as_i64().unwrap() as i32));
    }

    for role in ["controller", "proxy"] {
        pool.app.set("busy");
        let requests = pool.app.count("request");
        let mut in_flight = pool.site.call(&function("x"), "GET", "/?while=busy");
        pool.app.await_count("request", requests + 1);
        let old = up.child(role).unwrap();
        process::signal(old, Signal::KILL);
        eventually("it is back", || {
            up.child(role).is_some_and(|new| new != old)
                && pool.site.metric("rouse_link_up", &[]) == 1.0
        });
        pool.ask(&function("x"), "/");
        if role == "controller" {
            let bystander = pool.pid_of("b");
            eventually("a heartbeat timeout has passed", || !is_alive(bystander));
        }
        pool.app.clear("busy");
        assert_eq!(
            in_flight.try_response().is_ok_and(|response| response.status == 200),
            role == "controller"
        );
    }
    let served: Vec<i32> = pool
        .app
        .events("request")
        .iter()
        .map(|request| request["pid"].as_i64().unwrap() as i32)
        .collect();
    assert_eq!((served.len(), served.iter().collect::<HashSet<_>>().len()), (11, 11));
    pool.await_no_functions();
}

fn a_new_release_of_the_pool_replaces_assigned_instances_a_few_at_a_time(platform: &Platform) {
    let (pool, _up) = Pool::up(platform, 3, "max_concurrent_stale_replacements = 1");
    let functions = ["a", "b", "c"].map(|tenant| pool.function(tenant, json!({})));
    let versions =
        || functions.each_ref().map(|function| pool.ask(function, "/")["env"]["V"].take());
    assert_eq!(versions(), ["1"; 3]);
    pool.await_unassigned(3);
    pool.app.set("ponder");
    under_load(1, versions, || {
        pool.release(3, 3, "2");
        pool.app.await_count("assign", 4);
        pool.await_unassigned(3);
        assert_eq!(
            (pool.app.count("assign"), pool.site.metric("rouse_instances", &["starting"])),
            (4, 1.0)
        );
        pool.app.clear("ponder");
        eventually("all are replaced", || versions() == ["2"; 3]);
    });
    assert!(pool.app.requests_after_sigterm().is_empty());
}

fn a_new_controller_adopts_assigned_instances_and_ends_one_that_was_half_assigned(
    platform: &Platform,
) {
    let (pool, up) = Pool::up(platform, 2, "function_assign_timeout = \"3s\"");
    let kept = pool.pid_of("a");
    pool.await_unassigned(2);
    pool.app.set("ponder");
    let mut held = pool.begin("b", "/");
    pool.app.await_count("assign", 2);
    let half = pool.app.events("assign")[1]["pid"].as_i64().unwrap() as i32;
    let pids = under_load(
        1,
        || pool.pid_of("a"),
        || {
            process::signal(up.child("controller").unwrap(), Signal::KILL);
            pool.app.await_count("assign", 3);
            pool.app.clear("ponder");
            assert_ne!(checked("b", &held.response())["pid"], half);
            eventually("the other is ended", || !is_alive(half));
        },
    );
    assert!(pids.iter().all(|&pid| pid == kept));
    assert_eq!(pool.assignments(), ["a", "b", "b"]);
}

fn a_function_grows_with_its_requests_or_its_memory_up_to_the_operators_cap(platform: &Platform) {
    let (pool, _up) = Pool::up(
        platform,
        3,
        "max_instances = 2\nscale_interval = 1\nhpa_downscale_stabilization = \"1s\"",
    );
    let busy = pool.function(
        "busy",
        json!({ "scale": { "max_instances": 50, "target_in_flight_requests": 2 } }),
    );
    let untargeted = pool.function("plain", json!({ "scale": { "max_instances": 50 } }));
    pool.app.set("busy");
    let _clients = [&busy, &untargeted]
        .map(|function| [(); 8].map(|()| pool.site.call(function, "GET", "/?while=busy")));
    pool.await_assigned(3);
    pool.app.clear("busy");
    pool.await_assigned(2);
    assert_eq!(pool.assignments().iter().filter(|tenant| *tenant == "busy").count(), 2);

    let large = pool.function(
        "large",
        json!({ "scale": { "max_instances": 2, "target_memory_usage_mib": 100 } }),
    );
    pool.ask(&large, "/hoard?mib=140");
    pool.await_assigned(4);
}

#[test]
fn on_kubernetes_a_pool_grows_with_its_claims_and_shrinks_again() {
    let Some(platform) = &Platform::kubernetes() else { return };
    let pool = Pool::new(platform, 1, "size_window = \"12s\"");
    pool.release(1, 3, "1");
    let _up = pool.site.up();
    pool.await_unassigned(1);
    for tenant in ["a", "b", "c", "d"] {
        pool.pid_of(tenant);
    }
    pool.await_unassigned(3);
    pool.await_unassigned(1);
    assert_eq!(pool.app.count("start"), 7);
}

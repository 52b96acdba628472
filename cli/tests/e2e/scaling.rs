//! These tests cover more than one instance: growing, shrinking and rolling out.

use std::collections::HashSet;

use rouse_testkit::http::Connection;
use rouse_testkit::process::is_alive;
use rouse_testkit::{App, eventually};

use crate::{Platform, under_load};

on_every_platform!(
    a_burst_is_shared_out_as_instances_become_ready_and_none_gets_more_than_its_slots,
    waiting_requests_are_forwarded_in_the_order_in_which_they_came,
    a_rollout_under_load_fails_no_request_and_keeps_capacity_and_a_broken_one_displaces_nothing,
    an_instance_that_fails_its_health_check_leaves_routing_and_is_replaced,
    the_cpu_of_a_whole_process_group_grows_a_service_and_its_end_shrinks_it,
    memory_over_its_target_grows_a_service,
    a_spare_instance_gets_nothing_until_it_is_needed_and_is_then_used_without_a_start,
);

fn most_in_flight(app: &App) -> u64 {
    app.events("request").iter().map(|line| line["in_flight"].as_u64().unwrap()).max().unwrap()
}

fn a_burst_is_shared_out_as_instances_become_ready_and_none_gets_more_than_its_slots(
    platform: &Platform,
) {
    let (site, app, _up) =
        platform.cold("", "max_replicas = 4\nmax_concurrency = 5\nqueue_depth = 40");
    app.set("hold");
    app.set("busy");
    let mut clients: Vec<_> = (0..60).map(|_| site.begin(&app, "/?while=busy")).collect();
    site.await_held(60);
    site.get(&app, "/").assert_refusal(429, "service_busy");
    app.await_count("start", 5);
    for (pid, ready) in app.pids()[1..].iter().zip(1..) {
        app.set(&format!("go-{pid}"));
        app.await_count("request", 5 * ready as usize);
        site.await_held(60 - 5 * ready);
    }
    let explanation = site.rouse("explain api");
    assert!(
        explanation.contains("60 at once, with 5 slots") && explanation.contains("ceiling of 4"),
        "{explanation}"
    );

    app.clear("busy");
    assert_eq!(
        clients.iter_mut().map(|client| client.response().pid()).collect::<HashSet<_>>().len(),
        4
    );
    assert_eq!((most_in_flight(&app), app.count("request"), app.count("start")), (5, 60, 5));
}

fn waiting_requests_are_forwarded_in_the_order_in_which_they_came(platform: &Platform) {
    let (site, app, _up) = platform.cold("", "max_concurrency = 1\nqueue_depth = 9");
    app.set("hold");
    let targets: Vec<String> = (1..=10).map(|number| format!("/{number}")).collect();
    let begin = |(target, held): (&String, u32)| {
        let client = site.begin(&app, target);
        site.await_held(held);
        client
    };
    let mut clients: Vec<_> = targets.iter().zip(1..).map(begin).collect();
    app.clear("hold");
    assert!(clients.iter_mut().all(|client| client.response().status == 200));
    assert_eq!(app.paths(), targets);
}

#[test]
fn on_kubernetes_traffic_that_returns_while_instances_are_stopping_reaches_none_of_them() {
    let Some(platform) = &Platform::kubernetes() else { return };
    let scaling = "max_replicas = 4\nmax_concurrency = 1\nqueue_depth = 8\nstable_window_seconds = 1\nidle_seconds = 8";
    let (site, app, _up) = platform.warm("env = { EXIT_DELAY = \"5\" }", scaling);
    let burst = || {
        app.set("busy");
        let sent = app.count("request");
        let mut clients = [(); 8].map(|()| site.begin(&app, "/?while=busy"));
        app.await_count("request", sent + 4);
        app.clear("busy");
        assert!(clients.iter_mut().all(|client| client.response().status == 200));
    };
    burst();
    app.await_count("term", 1);
    burst();
    eventually("the last instance is stopping", || {
        site.status("api")["wanted"] == 0 && site.instances("api", "stopping") > 0
    });
    burst();
    assert!(app.requests_after_sigterm().is_empty());
    assert_eq!(app.count("request"), 24);
}

#[test]
fn on_kubernetes_shrinking_leaves_the_instance_that_is_busy() {
    let Some(platform) = &Platform::kubernetes() else { return };
    for long in 0..3 {
        let scaling = "max_replicas = 3\nmax_concurrency = 1\ntarget_concurrency = 1\nstable_window_seconds = 1";
        let (site, app, _up) = platform.warm("", scaling);
        let begin = |number: usize| {
            app.set(&format!("busy{number}"));
            let client = site.begin(&app, &format!("/?while=busy{number}"));
            app.await_count("request", number + 1);
            client
        };
        let mut clients: Vec<Connection> = (0..3).map(begin).collect();
        // A burst that is over before the autoscaler has looked would be seen late, and as a surge.
        eventually("the autoscaler has seen the load", || {
            site.rouse("explain api").contains("3.0 requests at once over")
        });
        for short in (0..3).filter(|&number| number != long) {
            app.clear(&format!("busy{short}"));
        }
        eventually("one instance is left", || {
            site.status("api")["instances"].as_array().unwrap().len() == 1
        });

        app.clear(&format!("busy{long}"));
        assert_eq!(clients[long].response().pid(), site.get(&app, "/").pid());
        assert_eq!((site.instances("api", "ready"), app.count("start")), (1, 3));
    }
}

fn a_rollout_under_load_fails_no_request_and_keeps_capacity_and_a_broken_one_displaces_nothing(
    platform: &Platform,
) {
    let scaling = "max_replicas = 5\nmax_concurrency = 2\nqueue_depth = 10";
    let (site, app, _up) = platform.warm("env = { V = \"1\" }", scaling);
    let release = |env: &str| site.configure(&app.service(&format!("env = {{ {env} }}"), scaling));
    let version = || site.get(&app, "/?sleep=0.05").json()["env"]["V"].as_str().unwrap().to_owned();
    let at_full_capacity = || {
        let status = site.status("api");
        assert!(
            status["instances"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|instance| instance["state"] == "ready")
                .count()
                >= 5,
            "{status}"
        );
        status
    };
    let versions = under_load(10, version, || {
        site.await_ready("api", 5);
        let old = app.pids();
        release("V = \"2\", START_DELAY = \"0.3\"");
        eventually("the old instances are gone", || {
            at_full_capacity().is_object() && !old.iter().copied().any(is_alive)
        });

        let stopped = app.count("term");
        release("V = \"3\", START_DELAY = \"3600\"");
        eventually("the attempt shows", || at_full_capacity()["reason"] == "proving a new release");
        assert_eq!(app.count("term"), stopped);
        release("V = \"4\", FAIL = \"1\"");
        eventually("the failure shows", || {
            at_full_capacity()["reason"].to_string().contains("failed to start")
        });
    });
    assert_eq!(
        versions.iter().map(String::as_str).collect::<HashSet<_>>(),
        HashSet::from(["1", "2"])
    );
    assert_eq!((app.count("request"), most_in_flight(&app)), (versions.len(), 2));
    assert!(site.rouse("status").contains("exited with status 3"));
}

fn an_instance_that_fails_its_health_check_leaves_routing_and_is_replaced(platform: &Platform) {
    let (site, app, _up) =
        platform.warm("healthcheck = \"/healthz\"", "min_replicas = 2\nmax_replicas = 2");
    site.await_ready("api", 2);
    let sick = app.pids()[0];
    app.set(&format!("sick-{sick}"));
    let statuses = under_load(
        1,
        || site.get(&app, "/?sleep=0.02").status,
        || {
            eventually("it is gone", || !is_alive(sick));
            site.await_ready("api", 2);
        },
    );
    assert!(statuses.iter().all(|&status| status == 200) && app.count("start") == 3);
    // A pod's node asks the same health check, and may be the first to notice.
    let status = site.rouse("status api");
    let node_noticed = matches!(platform, Platform::Kubernetes(_))
        && status.contains("no longer passes its readiness probe");
    assert!(node_noticed || status.contains("health check with status 500"), "{status}");
}

const QUICK_READINGS: &str =
    "max_replicas = 3\nscale_interval_seconds = 1\ndownscale_stabilization_seconds = 1";

fn the_cpu_of_a_whole_process_group_grows_a_service_and_its_end_shrinks_it(platform: &Platform) {
    let (site, app, _up) =
        platform.warm("", &format!("{QUICK_READINGS}\ntarget_cpu_usage_milli = 40"));
    app.set("burning");
    site.get(&app, "/burn?while=burning");
    site.await_ready("api", 3);
    eventually("explain says why", || site.rouse("explain api").contains("against a target of 40"));
    app.clear("burning");
    site.await_ready("api", 1);
}

fn memory_over_its_target_grows_a_service(platform: &Platform) {
    let (site, app, _up) =
        platform.warm("", &format!("{QUICK_READINGS}\ntarget_memory_usage_mib = 100"));
    let deciding = || {
        let explanation: serde_json::Value =
            serde_json::from_str(&site.rouse("explain api --output json")).unwrap();
        explanation["advice"]
            .as_array()
            .unwrap()
            .iter()
            .find(|advice| advice["decides"] == true)
            .unwrap()
            .clone()
    };
    eventually("memory has been read", || site.rouse("explain api").contains("memory averages"));
    assert_eq!(deciding()["instances"], 1);
    site.get(&app, "/hoard?mib=140").json();
    site.await_ready("api", 2);
    assert!(deciding()["reason"].as_str().unwrap().starts_with("memory averages"));
}

fn a_spare_instance_gets_nothing_until_it_is_needed_and_is_then_used_without_a_start(
    platform: &Platform,
) {
    let (site, app, _up) = platform.warm("", "max_replicas = 3\nmax_concurrency = 2\nspare = 1");
    eventually("one is spare", || site.metric("rouse_instances", &["spare"]) == 1.0);
    assert_eq!((0..20).map(|_| site.get(&app, "/").pid()).collect::<HashSet<_>>().len(), 1);

    app.set("hold");
    app.set("busy");
    let _busy = [(); 2].map(|()| site.begin(&app, "/?while=busy"));
    app.await_count("request", 22);
    assert_eq!(site.get(&app, "/").pid(), app.pids()[1]);
    app.await_count("start", 3);
    app.clear("hold");
    app.clear("busy");
    site.rouse("sleep api");
    assert!(!app.pids().into_iter().any(is_alive));
}

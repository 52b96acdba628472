//! These tests cover the ceilings of Rouse's own services, from the room that is left.

use rouse_testkit::http::Connection;
use rouse_testkit::process::is_alive;
use rouse_testkit::{App, Site, eventually};

use crate::Platform;

on_every_platform!(
    a_service_alone_takes_all_the_room_and_drains_to_its_share_when_another_wants_it_too,
    without_room_a_wake_is_refused_at_once_unless_an_idle_service_can_make_way,
    with_a_queue_a_wake_waits_for_the_room_that_a_busy_service_has,
    a_proof_takes_no_room_from_an_idle_service_and_runs_when_that_has_gone_to_sleep,
);

pub const ELASTIC: &str = "max_replicas = \"auto\"\nmax_concurrency = 1\nqueue_depth = 9";

/// Returns a site with room for this many instances: a quota on Kubernetes, and elsewhere a budget.
fn site_with_room(
    platform: &Platform,
    instances: u32,
    services: [(&str, &str); 2],
) -> (Site, [App; 2]) {
    let site = platform.site();
    let cpu = format!("{}m", 120 * instances);
    let mut text = "[limits]\nmax_requests = 9999\n".to_owned();
    if !matches!(platform, Platform::Kubernetes(_)) {
        text += &format!("[capacity]\ncpu = {cpu:?}\n");
    } else {
        let installation = site.installation();
        installation.create_quota(&installation.namespace, "room", &format!("requests.cpu={cpu}"));
    }
    let apps = services.map(|(name, _)| site.app(name));
    text.extend(
        apps.iter().zip(services).map(|(app, (_, serverless))| app.service("", serverless)),
    );
    site.configure(&text);
    (site, apps)
}

#[track_caller]
pub fn await_ceiling(site: &Site, name: &str, ceiling: u32) {
    eventually(&format!("the ceiling of {name} is {ceiling}"), || {
        site.metric("rouse_instance_ceiling", &[&format!("test/{name}")]) == f64::from(ceiling)
            && site.status(name)["ceiling"] == ceiling
    });
}

/// Sends requests that last until the application's flag `busy` is cleared.
fn occupy(site: &Site, app: &App, count: usize) -> Vec<Connection> {
    app.set("busy");
    (0..count).map(|_| site.begin(app, "/?while=busy")).collect()
}

fn a_service_alone_takes_all_the_room_and_drains_to_its_share_when_another_wants_it_too(
    platform: &Platform,
) {
    let (site, [a, b]) =
        site_with_room(platform, 3, [("a", ELASTIC), ("b", &format!("{ELASTIC}\nweight = 2"))]);
    let _up = site.up();
    for name in ["a", "b"] {
        site.put_to_sleep(name);
    }
    for name in ["a", "b"] {
        await_ceiling(&site, name, 3);
    }
    let mut first = occupy(&site, &a, 5);
    a.await_count("request", 3);
    await_ceiling(&site, "b", 0);

    let mut second = occupy(&site, &b, 5);
    await_ceiling(&site, "a", 1);
    await_ceiling(&site, "b", 2);
    let explanation = site.rouse("explain a");
    for words in ["no room for more", "room for 1 instance of 120m, 154Mi", "cpu", "3 would fit"] {
        assert!(explanation.contains(words), "{explanation}");
    }
    // The room is given up only when the requests in it have ended.
    assert_eq!((site.instances("a", "draining"), b.count("start")), (2, 1));
    a.clear("busy");
    assert!(first.iter_mut().all(|client| client.response().status == 200));
    eventually("b has its share", || site.instances("b", "ready") >= 2);
    b.clear("busy");
    assert!(second.iter_mut().all(|client| client.response().status == 200));
    assert_eq!([a.count("request"), b.count("request")], [5, 5]);
}

fn without_room_a_wake_is_refused_at_once_unless_an_idle_service_can_make_way(platform: &Platform) {
    let (site, [a, b]) = site_with_room(platform, 1, [("a", ""), ("b", "")]);
    let _up = site.up();
    eventually("both are proven, one after the other", || {
        ["a", "b"].iter().all(|name| site.status(name)["release"].is_string())
    });
    for name in ["a", "b"] {
        site.put_to_sleep(name);
    }
    let mut busy = occupy(&site, &a, 1);
    a.await_count("request", 1);
    await_ceiling(&site, "b", 0);
    site.get(&b, "/").assert_refusal(503, "no_capacity");
    let wake = site.run("wake b");
    assert!(wake.code == 1 && wake.stderr.contains("no room"), "{wake:?}");
    site.rouse("sleep b");
    assert_eq!(b.count("start"), 1);

    a.clear("busy");
    let pid = busy[0].response().pid();
    eventually("b is woken", || site.get(&b, "/").status == 200);
    assert!(!is_alive(pid) && a.requests_after_sigterm().is_empty());
    site.await_state("a", "Sleeping");
}

fn with_a_queue_a_wake_waits_for_the_room_that_a_busy_service_has(platform: &Platform) {
    let (site, [a, b]) = site_with_room(platform, 1, [("a", ""), ("b", "queue_depth = 1")]);
    let _up = site.up();
    let mut busy = occupy(&site, &a, 1);
    a.await_count("request", 1);
    let mut waiting = site.begin(&b, "/");
    eventually("b waits", || {
        site.status("b")["requests_held"] == 1 && site.status("b")["ceiling"] == 0
    });
    a.clear("busy");
    assert_eq!([busy[0].response().status, waiting.response().status], [200; 2]);
}

fn a_proof_takes_no_room_from_an_idle_service_and_runs_when_that_has_gone_to_sleep(
    platform: &Platform,
) {
    let (site, [a, b]) = site_with_room(platform, 1, [("a", ""), ("b", "")]);
    let both = site.read("rouse.toml");
    site.write("rouse.toml", both.replace(&b.service("", ""), ""));
    let _up = site.up();
    site.get(&a, "/").json();
    site.write("rouse.toml", both);
    // Another service's growth could have the room after five seconds.
    let served = crate::now();
    eventually("a has long been idle", || {
        site.status("b").is_object() && crate::now() > served + 7.0
    });
    assert_eq!((a.count("term"), b.count("start")), (0, 0));

    site.rouse("sleep a");
    eventually("b is proven", || site.status("b")["release"].is_string());
}

#[test]
fn locally_the_room_is_the_machine_and_only_services_with_a_size_count_against_it() {
    let site = crate::site();
    let [auto, huge, plain] = ["auto", "huge", "plain"].map(|name| site.app(name));
    let too_much = "resources = { memory_request = \"1Pi\", memory_limit = \"1Pi\" }";
    let one_core =
        "resources = { cpu_request = \"1\", cpu_limit = \"1\", memory_request = \"1Mi\" }";
    site.configure(
        &[
            auto.service(one_core, ELASTIC),
            huge.service(too_much, ""),
            plain.service("", "max_replicas = 999"),
        ]
        .concat(),
    );
    let _up = site.up();
    await_ceiling(&site, "auto", std::thread::available_parallelism().unwrap().get() as u32);
    await_ceiling(&site, "huge", 0);
    await_ceiling(&site, "plain", 999);
    site.get(&huge, "/").assert_refusal(503, "no_capacity");
    assert!(site.rouse("explain huge").contains("0    memory") && huge.count("start") == 0);
}

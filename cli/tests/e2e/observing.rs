//! These tests cover metrics and logs.

use rouse_testkit::eventually;
use rouse_testkit::http::{self, head};
use rouse_testkit::process::Signal;
use serde_json::{Value, json};

use crate::{cold, site, warm};

on_both_engines!(
    metrics_count_requests_refusals_wakes_and_sleeps_under_labels_that_no_client_chooses,
    logs_are_json_and_hold_no_query_credential_or_body_even_when_things_go_wrong,
);

fn metrics_count_requests_refusals_wakes_and_sleeps_under_labels_that_no_client_chooses() {
    let (site, app, _up) = cold("", "");
    app.set("busy");
    let mut in_flight = site.begin(&app, "/?while=busy");
    app.await_count("request", 1);
    site.get_host("chosen-by-a-client.test");
    let of_api = |name| site.metric(name, &["test/api"]);
    assert_eq!(of_api("rouse_requests_in_flight"), 1.0);
    app.clear("busy");
    in_flight.response();

    // The proof is a wake too, and the helper's first request may have waited for it.
    assert_eq!(site.metric("rouse_requests_total", &["test/api", "200"]), 2.0);
    assert_eq!(of_api("rouse_request_duration_seconds_count"), 2.0);
    assert!(of_api("rouse_wake_duration_seconds_count") >= 1.0);
    assert_eq!(site.metric("rouse_refusals_total", &["", "unknown_host"]), 1.0);
    assert_eq!(site.metric("rouse_instances", &["test/api", "ready"]), 1.0);
    let names = [
        "rouse_wakes_total",
        "rouse_sleeps_total",
        "rouse_instance_ceiling",
        "rouse_requests_in_flight",
    ];
    assert_eq!(names.map(of_api), [2.0, 1.0, 1.0, 0.0]);
    assert_eq!(site.metric("rouse_link_up", &[]), 1.0);
    assert!(!http::get(site.metrics_listen, "/metrics").unwrap().text().contains("chosen"));
    for (address, path) in [site.metrics_listen, site.admin_listen]
        .into_iter()
        .flat_map(|address| [(address, "/healthz"), (address, "/readyz")])
    {
        assert_eq!(http::get(address, path).unwrap().status, 200);
    }
}

fn logs_are_json_and_hold_no_query_credential_or_body_even_when_things_go_wrong() {
    let site = site();
    let app = site.app("api");
    site.configure(
        &app.service("", "[server]\naccess_log = \"access.log\"\nlog_level = \"debug\""),
    );
    let up = site.up();
    let private = "Authorization: Bearer PRIVATE\r\nCookie: PRIVATE\r\nContent-Length: 7\r\n";
    for target in ["/a\\\"b?token=PRIVATE", "/raw?token=PRIVATE", "/bad target?token=PRIVATE"] {
        site.connect().send(head("POST", &app.host(), target, private) + "PRIVATE").response();
    }
    site.connect().send(head("GET", "user:PRIVATE@api.test.localhost", "/", "")).response();
    up.stop();

    let lines = |name| {
        site.read(name)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    let access: Vec<Value> = lines("access.log")
        .iter()
        .map(|line| json!([line["service"], line["path"], line["status"], line["reason"]]))
        .collect();
    let expected = json!([
        ["test/api", "/a\\\"b", 200, null],
        ["test/api", "/raw", 502, "upstream_failed"],
        [null, "", 400, "bad_request"],
        [null, "", 400, "bad_request"],
    ]);
    assert_eq!(Value::from(access), expected);
    assert!(
        lines("log").iter().any(|line| line["message"] == "ready" && line["service"] == "test/api")
    );
    assert!(
        !["log", "stdout", "access.log"].iter().any(|name| site.read(name).contains("PRIVATE"))
    );
}

/// Pingora's timers would start a thread that wakes a hundred times a second, even in an idle
/// gateway.
#[test]
fn pingora_starts_no_thread_of_its_own() {
    let (site, app, up) =
        crate::platform::through_pingora(|| crate::warm("[server]\nthreads = 1", ""));
    assert_eq!(site.get(&app, "/").status, 200);
    let threads = std::fs::read_dir(format!("/proc/{}/task", up.child("proxy").unwrap())).unwrap();
    let name =
        |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).unwrap();
    assert_eq!(Vec::from_iter(threads.flatten().map(name)), ["rouse\n", "log\n"]);
}

#[test]
fn the_access_log_is_reopened_on_sighup() {
    let (site, app, mut up) = warm("", "[server]\naccess_log = \"access.log\"");
    std::fs::rename(site.path("access.log"), site.path("access.log.1")).unwrap();
    up.signal(Signal::HUP);
    eventually("a new file appears", || site.path("access.log").exists());
    site.get(&app, "/after");
    eventually("it is written", || site.read("access.log").contains("/after"));
}

#[test]
fn a_programs_output_cannot_steer_the_terminal_through_status() {
    let site = site();
    site.configure("[services.api]\ncommand = [\"printf\", \"\\u001b[2Jgone\"]\nserverless = {}");
    let _up = site.up();
    site.await_state("api", "Failed");
    assert!(site.rouse("status").contains("| \\u{1b}[2Jgone"));
}

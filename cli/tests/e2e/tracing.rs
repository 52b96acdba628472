//! These tests cover request ids, trace context and spans.

use std::process::Command;

use rouse_testkit::http::{Connection, Response, head};
use rouse_testkit::process::{free_address, program};
use rouse_testkit::{App, Site, eventually};
use serde_json::Value;

use crate::{now, site, warm};

on_both_engines!(
    a_request_has_one_id_for_the_client_the_instance_and_the_log_and_trace_headers_pass_untouched,
    a_cold_start_is_one_trace_from_the_caller_through_the_wake_to_the_instance,
);

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const CALLER: &str = "00000000000000aa";

fn get(site: &Site, target: &str, headers: &str) -> Response {
    site.connect().send(head("GET", "api.test.localhost", target, headers)).response()
}

fn context(flags: &str) -> String {
    format!("traceparent: 00-{TRACE}-{CALLER}-{flags}\r\ntracestate: a=b\r\n")
}

fn a_request_has_one_id_for_the_client_the_instance_and_the_log_and_trace_headers_pass_untouched() {
    let (site, app, _up) =
        warm("[server]\naccess_log = \"access.log\"", "request_timeout_seconds = 1");
    let ids = ["", "", "X-Request-Id: mine-1\r\n", "X-Request-Id: <b>\r\n"].map(|given| {
        let response = get(&site, "/", &(context("01") + given));
        let id = response.header("x-request-id").unwrap();
        let seen = &response.json()["headers"];
        assert_eq!(
            [&seen["x-request-id"], &seen["traceparent"], &seen["tracestate"]],
            [id, &format!("00-{TRACE}-{CALLER}-01"), "a=b"]
        );
        eventually("the log has it", || {
            site.read("access.log").contains(&format!("\"request_id\":\"{id}\""))
        });
        id.to_owned()
    });
    assert!(ids[0] != ids[1] && ids[2] == "mine-1" && ids[3].len() == 16);

    app.set("busy");
    for (target, status) in [("/raw", 502), ("/?while=busy", 504)] {
        let refusal = get(&site, target, "X-Request-Id: mine-2\r\n");
        assert_eq!((refusal.status, refusal.header("x-request-id")), (status, Some("mine-2")));
    }
}

fn a_cold_start_is_one_trace_from_the_caller_through_the_wake_to_the_instance() {
    let Some(python) = program("test-python") else { return };
    let site = site();
    let receiver = free_address();
    let app = site.app("api");
    site.configure(&format!(
        "[tracing]\nendpoint = \"http://{receiver}\"\n{}",
        app.service("", "")
    ));
    let up = site.up_with(site.command("up").env("OTEL_EXPORTER_OTLP_HEADERS", "api-key=a%20b"));
    assert_eq!(get(&site, "/", "").status, 200);
    eventually("spans are lost while there is no receiver", || {
        site.metric("rouse_traces_lost_total", &[]) == 1.0
    });
    let _collector = site.spawn(
        Command::new(python)
            .arg(App::script("collector.py"))
            .args([receiver.ip().to_string(), receiver.port().to_string()]),
    );
    eventually("it listens", || Connection::try_open(receiver).is_ok());
    site.put_to_sleep("api");

    let began = now();
    let seen = get(&site, "/cold?PRIVATE", &context("01")).json()["headers"].take();
    let unsampled = get(&site, "/", &context("00")).json()["headers"].take();
    let fresh = get(&site, "/", "tracestate: stale\r\n").json()["headers"].take();
    up.stop();
    let spans: Vec<Value> =
        site.read("stdout").lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let [request, hold, wake, forward, later, _] = &<[Value; 6]>::try_from(spans.clone()).unwrap();
    assert_eq!(
        [request, hold, wake, forward].map(|span| &span["name"]),
        ["GET test/api", "hold", "wake", "forward"]
    );
    assert!(
        spans[..4].iter().all(|span| span["trace"] == TRACE && span["service.name"] == "rouse")
    );
    assert_eq!(
        [request, hold, wake, forward].map(|span| &span["parent"]),
        [&CALLER.into(), &request["id"], &hold["id"], &request["id"]]
    );
    assert_eq!(
        [&seen["traceparent"], &seen["tracestate"]],
        [&format!("00-{TRACE}-{}-01", forward["id"].as_str().unwrap()), "a=b"]
    );
    let time = |span: &Value, end: usize| span["times"][end].as_f64().unwrap() / 1e9;
    assert!(
        [
            began,
            time(wake, 0),
            app.times("start")[1],
            time(wake, 1),
            time(forward, 0),
            time(request, 1),
            now()
        ]
        .is_sorted()
    );
    assert!(request["url.path"] == "/cold" && !site.read("stdout").contains("PRIVATE"));

    assert_eq!(unsampled["traceparent"], format!("00-{TRACE}-{CALLER}-00"));
    assert!(
        later["parent"] == ""
            && fresh["traceparent"].as_str().unwrap().contains(later["trace"].as_str().unwrap())
            && fresh["tracestate"].is_null()
    );
}

#[test]
fn opentelemetrys_own_variables_turn_tracing_off() {
    let cases = [
        ("OTEL_SDK_DISABLED", "false", true),
        ("OTEL_SDK_DISABLED", "TRUE", false),
        ("OTEL_TRACES_EXPORTER", "none", false),
    ];
    for (name, value, is_traced) in cases {
        let site = site();
        site.configure(&format!(
            "tracing.endpoint = \"http://{}\"\n{}",
            free_address(),
            site.app("api").service("", "")
        ));
        let _up = site.up_with(site.command("up").env(name, value));
        assert_eq!(
            get(&site, "/", "").json()["headers"]["traceparent"].is_string(),
            is_traced,
            "{name}={value}"
        );
    }
}

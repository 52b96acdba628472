//! These tests cover what callers may send to the pool listener, and what becomes of it.

use rouse_testkit::http::{self, Connection, head};
use serde_json::json;

use super::{Pool, checked};
use crate::Platform;

on_both_engines!(
    a_bad_header_or_a_pool_that_is_not_served_is_refused_with_its_cause_and_claims_nothing,
    the_header_is_removed_forwarding_headers_are_kept_or_filled_in_and_no_limit_applies,
    a_quiet_websocket_keeps_a_function_and_one_more_than_max_functions_is_refused,
    a_request_is_offered_to_six_instances_that_refuse_connections_and_no_more,
);

fn a_bad_header_or_a_pool_that_is_not_served_is_refused_with_its_cause_and_claims_nothing() {
    let (pool, _up) = Pool::up(&Platform::Local, 1, "");
    let send = |headers: &str| {
        Connection::open(pool.site.pools_listen).send(head("GET", "a", "/", headers)).response()
    };
    let line = |changes| format!("X-Skipper-Function: {}\r\n", pool.function("a", changes));
    let deep =
        format!("X-Skipper-Function: {{\"a\":{}{}}}\r\n", "[".repeat(5000), "]".repeat(5000));
    let cases = [
        (String::new(), "exactly one"),
        (line(json!({})).repeat(2), "exactly one"),
        ("X-Skipper-Function: {\r\n".into(), "must be a JSON object"),
        (deep, "127 levels"),
        (line(json!({ "metadata": "x".repeat(20_000) })), "over 16 KiB"),
        (line(json!({ "tenant": "a\",\"b\":\"c" })), "needs a tenant"),
        (line(json!({ "scale": null })), "needs a scale"),
        (
            line(json!({ "scale": { "min_instances": 2, "max_instances": 1 } })),
            "at least min_instances",
        ),
    ];
    for (headers, cause) in cases {
        let response = send(&headers);
        response.assert_refusal(400, "bad_function");
        assert!(response.text().contains(cause), "{response:?}");
    }
    send(&line(json!({ "namespace": "other" }))).assert_refusal(404, "unknown_pool");
    send(&line(json!({ "deployment": "other" }))).assert_refusal(404, "unknown_pool");
    for path in
        ["/__skipper/assign", "/x/..//__SKIPPER/%61ssign/?a", "http://caller.test/__skipper/assign"]
    {
        pool.site
            .call(&pool.function("a", json!({})), "POST", path)
            .response()
            .assert_refusal(403, "reserved_path");
    }
    pool.site
        .connect()
        .send(head("GET", "echo.default.localhost", "/", &line(json!({}))))
        .response()
        .assert_refusal(404, "unknown_host");
    assert_eq!(http::get(pool.site.pools_listen, "/healthz").unwrap().status, 200);
    assert_eq!(
        (pool.app.count("assign"), pool.site.api("status")["functions"].take()),
        (0, json!([]))
    );
    assert!(!http::get(pool.site.metrics_listen, "/metrics").unwrap().text().contains("other"));
}

fn the_header_is_removed_forwarding_headers_are_kept_or_filled_in_and_no_limit_applies() {
    let (pool, _up) = Pool::up(&Platform::Local, 1, "");
    let function = pool.function("a", json!({ "metadata": "PRIVATE é" }));
    let send = |more: &str, body: &[u8]| {
        let headers =
            format!("X-Skipper-Function: {function}\r\nContent-Length: {}\r\n{more}", body.len());
        Connection::open(pool.site.pools_listen)
            .send(head("POST", "Shop.test:81", "/", &headers))
            .send(body)
            .response()
    };
    let first = send("", &vec![0; 5 << 20]);
    let answer = checked("a", &first);
    let seen = &answer["headers"];
    let client = answer["headers"]["x-forwarded-for"].as_str().unwrap();
    assert_eq!(
        [&seen["host"], &seen["x-forwarded-host"], &seen["x-forwarded-proto"]],
        ["Shop.test:81", "Shop.test:81", "http"]
    );
    assert_eq!(seen["forwarded"], format!("for={client};host=\"Shop.test:81\";proto=http"));
    assert!(client.starts_with("127.") && seen["x-skipper-function"].is_null());
    assert_eq!(answer["assigned"][0]["metadata"], "PRIVATE é");
    assert!(first.header("x-skipper-get-instance-duration-ms").unwrap().parse::<u32>().is_ok());

    let given = [
        ("x-forwarded-for", "10.0.0.1"),
        ("x-forwarded-host", "a.test"),
        ("x-forwarded-proto", "wss"),
        ("forwarded", "for=_x"),
    ];
    let second = send(&given.map(|(name, value)| format!("{name}: {value}\r\n")).concat(), b"");
    assert!(given.iter().all(|(name, value)| second.json()["headers"][name] == *value));
    assert_eq!(second.header("x-skipper-get-instance-duration-ms"), Some("0"));

    let forwarded = |claims: &str| send(claims, b"").json()["headers"]["forwarded"].take();
    assert_eq!(
        forwarded("X-Forwarded-Proto: https\r\nX-Forwarded-Host: a.test\r\n"),
        format!("for={client};host=a.test;proto=https")
    );
    assert_eq!(
        forwarded("X-Forwarded-For: 192.0.2.1, ::1, x;by=y\r\nX-Forwarded-Host: a\";for=b\r\n"),
        "for=192.0.2.1, for=\"[::1]\", for=unknown;proto=http"
    );

    pool.app.set("busy");
    let _clients: Vec<_> =
        (0..40).map(|_| pool.site.call(&function, "GET", "/?while=busy")).collect();
    pool.app.await_count("request", 44);
    pool.app.clear("busy");
    assert!(
        !(pool.site.read("log") + &pool.site.rouse("status --output json")).contains("PRIVATE")
    );
}

fn a_quiet_websocket_keeps_a_function_and_one_more_than_max_functions_is_refused() {
    let (pool, _up) = Pool::up(&Platform::Local, 2, "heartbeat_timeout = 1\nmax_functions = 2");
    let upgrade = format!(
        "X-Skipper-Function: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n",
        pool.function("a", json!({}))
    );
    let mut socket = Connection::open(pool.site.pools_listen);
    assert_eq!(socket.send(head("GET", "a", "/websocket", &upgrade)).response().status, 101);
    pool.app.set("busy");
    let _other = pool.begin("b", "/?while=busy");
    pool.app.await_count("request", 2);
    let refused = pool.begin("c", "/").response();
    refused.assert_refusal(503, "gateway_busy");
    assert!(refused.text().contains("max_functions"));

    pool.app.clear("busy");
    rouse_testkit::eventually("there is room", || pool.begin("c", "/").response().status == 200);
    pool.app.await_count("term", 2);
    assert_eq!(pool.pid_of("a"), pool.app.events("request")[0]["pid"]);
}

fn a_request_is_offered_to_six_instances_that_refuse_connections_and_no_more() {
    let (pool, _up) = Pool::up(&Platform::Local, 2, "upstream_idle_seconds = 0");
    let function =
        pool.function("a", json!({ "scale": { "min_instances": 7, "max_instances": 7 } }));
    pool.ask(&function, "/");
    pool.await_assigned(7);
    pool.await_unassigned(2);
    pool.app.set("ponder");
    for instance in pool.site.api("status")["functions"][0]["instances"].as_array().unwrap() {
        http::get(instance["address"].as_str().unwrap().parse().unwrap(), "/deafen").unwrap();
    }
    pool.site.call(&function, "POST", "/").response().assert_refusal(502, "upstream_failed");
    pool.app.await_count("term", 6);
    pool.app.clear("ponder");
    pool.ask(&function, "/");
}

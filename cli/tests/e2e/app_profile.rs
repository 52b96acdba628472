//! These tests cover what `profile = "app"` lets through, and what operators are told when a limit strikes.

use std::io::Write;

use rouse_testkit::http::{Connection, chunk, head};
use rouse_testkit::{Site, eventually};
use serde_json::json;

use crate::rig::{HOST, Rig};
use crate::tunnels::open_tunnel;
use crate::{site, warm};

on_both_engines!(
    streams_leave_the_slots_to_requests_and_have_a_limit_of_their_own,
    a_response_may_take_any_time_while_it_moves_and_is_cut_when_it_stops,
    an_upload_may_take_any_time_while_it_moves,
    streams_keep_a_service_awake_until_they_carry_only_pings_and_comments,
    each_limit_that_refuses_is_named_in_status_and_once_in_the_log,
);

const APP: &str = "profile = \"app\"";
const EVENTS: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const NO_CONTENT: &str = "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n";

/// Returns the client's end and the instance's, once the head of `response` has passed.
fn begin_response(rig: &Rig, response: &str) -> (Connection, Connection) {
    let mut client = rig.site.connect();
    client.send(head("GET", HOST, "/", ""));
    let mut instance = rig.accept();
    instance.request();
    instance.send(response);
    assert!(client.head().status < 300);
    (client, instance)
}

/// Calls `step` again and again, for this many seconds.
fn repeat_for(seconds: f64, mut step: impl FnMut()) {
    let began = crate::now();
    eventually("the time has passed", || {
        step();
        crate::now() > began + seconds
    });
}

#[track_caller]
fn await_refusals(site: &Site, reason: &str, count: u32, key: &str) {
    eventually(&format!("status names {key}"), || {
        let status = site.rouse("status");
        let mut rows = status.lines().filter(|line| line.contains(reason) && line.contains(key));
        rows.any(|row| row.split_whitespace().next() == Some(&count.to_string()))
    });
}

fn streams_leave_the_slots_to_requests_and_have_a_limit_of_their_own() {
    let rig =
        Rig::new("", &format!("{APP}\nmax_concurrency = 1\nqueue_depth = 0\nmax_streams = 4"));
    let tunnels = [(); 2].map(|()| open_tunnel(&rig));
    let _events = [(); 2].map(|()| begin_response(&rig, EVENTS));
    begin_response(&rig, NO_CONTENT);
    eventually("they are counted", || rig.site.status("api")["streams"] == 4);

    let one_more = head("GET", HOST, "/", "Connection: Upgrade\r\nUpgrade: websocket\r\n");
    rig.site.connect().send(one_more).response().assert_refusal(429, "service_busy");
    await_refusals(&rig.site, "service_busy", 1, "max_streams");
    drop(tunnels);
    eventually("their places are free", || rig.site.metric("rouse_streams", &[]) == 2.0);
    open_tunnel(&rig);
}

fn a_response_may_take_any_time_while_it_moves_and_is_cut_when_it_stops() {
    let rig = Rig::new("", &format!("{APP}\nsilence_timeout_seconds = 2"));
    let (mut client, mut instance) =
        begin_response(&rig, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    repeat_for(5.0, || {
        instance.send(chunk(b"."));
        assert_eq!(client.chunk(), b".");
    });
    assert!(client.ends());
    await_refusals(&rig.site, "request_timeout", 1, "silence_timeout_seconds");
}

fn an_upload_may_take_any_time_while_it_moves() {
    let rig = Rig::new("", &format!("{APP}\nsilence_timeout_seconds = 2"));
    let mut client = rig.site.connect();
    client.send(head("POST", HOST, "/", "Transfer-Encoding: chunked\r\n"));
    let mut instance = rig.accept();
    instance.request_head();
    repeat_for(5.0, || {
        client.send(chunk(b"."));
        assert_eq!(instance.chunk(), b".");
    });
    client.send(chunk(b""));
    instance.chunk();
    instance.send(NO_CONTENT);
    assert_eq!(client.response().status, 204);
}

fn streams_keep_a_service_awake_until_they_carry_only_pings_and_comments() {
    let rig = Rig::new("", &format!("{APP}\nidle_seconds = 2\nstream_idle_seconds = 3"));
    let (mut client, mut instance) = open_tunnel(&rig);
    let (mut subscriber, mut publisher) = begin_response(&rig, EVENTS);
    repeat_for(5.0, || {
        client.send(b"\x81\x02hi");
        instance.bytes(4);
    });
    repeat_for(5.0, || {
        publisher.send(chunk(b"data: 1\n\n"));
        subscriber.chunk();
    });
    assert_eq!(rig.site.instances("api", "ready"), 1);

    eventually("it sleeps", || {
        // These fail once the gateway has closed the streams.
        let _ = client.socket().write_all(b"\x89\x00");
        let _ = publisher.socket().write_all(&chunk(b": ping\n\n"));
        rig.site.status("api")["state"] == "Sleeping"
    });
}

fn each_limit_that_refuses_is_named_in_status_and_once_in_the_log() {
    let (site, app, _up) = warm("", "max_concurrency = 1\nrequest_timeout_seconds = 4");
    let upload = head("POST", &app.host(), "/", "Content-Length: 5000000\r\n");
    site.connect().send(upload).response().assert_refusal(413, "body_too_large");
    app.set("busy");
    let mut download = site.begin(&app, "/download?while=busy");
    assert_eq!(download.head().status, 200);
    for _ in 0..50 {
        site.get(&app, "/").assert_refusal(429, "service_busy");
    }
    let expected = [
        ("body_too_large", 1, "max_body_bytes"),
        ("service_busy", 50, "max_concurrency or queue_depth"),
        ("request_timeout", 1, "request_timeout_seconds"),
    ];
    for (reason, count, key) in expected {
        await_refusals(&site, reason, count, key);
        site.await_log(&format!("\"raise\":\"{key}\""));
    }
    // The rest are summed up in one more line, ten seconds later.
    assert!(site.read("log").matches("service_busy").count() <= 2);
}

#[test]
fn a_burst_far_beyond_the_slots_is_queued_and_served() {
    let (site, app, _up) = crate::cold("", APP);
    app.set("busy");
    let mut clients: Vec<Connection> = (0..300).map(|_| site.begin(&app, "/?while=busy")).collect();
    app.await_count("request", 100);
    site.await_held(200);
    app.clear("busy");
    assert!(clients.iter_mut().all(|client| client.response().status == 200));
}

#[test]
fn one_service_cannot_take_all_of_the_gateways_places() {
    let site = site();
    let [greedy, other] = ["greedy", "other"].map(|name| site.app(name));
    site.configure(&format!(
        "{APP}\nlimits.max_requests = 8\n{}{}",
        greedy.service("", ""),
        other.service("", "")
    ));
    let _up = site.up();
    greedy.set("busy");
    let _clients = [(); 4].map(|()| site.begin(&greedy, "/?while=busy"));
    greedy.await_count("request", 4);
    site.get(&greedy, "/").assert_refusal(503, "gateway_busy");
    assert_eq!(site.get(&other, "/").status, 200);
    await_refusals(&site, "gateway_busy", 1, "limits.max_requests");
}

#[test]
fn one_tenant_cannot_take_all_of_the_gateways_places() {
    let site = site();
    let app = site.app("workers");
    site.configure(&format!(
        "{APP}\nlimits.max_requests = 8\n[pools.local.workers]\ncommand = {:?}",
        app.command()
    ));
    let _up = site.up();
    let call = |tenant: &str, target: &str| {
        let scale = json!({ "max_instances": 1 });
        let function = json!({ "namespace": "default", "deployment": "workers", "tenant": tenant, "scale": scale });
        site.call(&function, "GET", target)
    };
    app.set("busy");
    let _clients = [(); 4].map(|()| call("greedy", "/?while=busy"));
    app.await_count("request", 4);
    call("greedy", "/").response().assert_refusal(503, "gateway_busy");
    assert_eq!(call("other", "/").response().status, 200);
}

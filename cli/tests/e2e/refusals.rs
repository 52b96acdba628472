//! These tests cover each answer that the gateway gives in a service's place.

use rouse_testkit::eventually;
use rouse_testkit::http::{self, chunk, head};

use crate::{cold, site, warm};

on_both_engines!(
    a_host_is_found_whatever_its_port_case_or_final_dot_and_an_unknown_one_starts_nothing,
    no_management_route_answers_on_the_service_listener,
    a_declared_length_over_the_limit_is_refused_before_any_wake,
    a_chunked_body_that_passes_the_limit_is_refused_and_never_looks_whole_to_the_program,
    a_full_service_is_busy_and_so_is_a_full_gateway,
    a_client_at_the_concurrency_limit_always_finds_its_own_place_free_again,
    a_head_over_64_kib_or_256_headers_is_refused,
    a_client_that_is_still_sending_a_refused_head_is_not_reset,
    a_head_that_trickles_is_refused_and_a_silent_connection_is_closed,
    a_request_that_the_instance_breaks_off_is_not_sent_again,
    a_proxy_that_has_no_snapshot_yet_is_unavailable_and_not_ready,
    a_first_release_that_fails_fails_its_waiters_and_is_then_unavailable_until_it_passes,
    a_hold_ends_at_the_startup_timeout_and_the_slow_start_still_serves_later_requests,
    the_request_timeout_starts_at_forwarding_and_covers_a_slow_answer_and_a_slow_upload,
    a_response_that_has_begun_is_cut_at_the_deadline_so_that_every_client_can_tell,
    a_client_that_stops_reading_loses_its_slot_at_the_deadline,
    a_refusal_of_head_has_no_body_and_keeps_the_connection,
);

fn a_host_is_found_whatever_its_port_case_or_final_dot_and_an_unknown_one_starts_nothing() {
    let (site, app, _up) = cold("hosts = [\"App.Test\"]", "");
    site.get_host("other.test:8080").assert_refusal(404, "unknown_host");
    assert_eq!(site.status("api")["state"], "Sleeping");
    assert_eq!(app.count("start"), 1);
    for host in ["app.test", "app.test:8080", "APP.test.", "api.test.localhost:1"] {
        assert_eq!(site.get_host(host).json()["headers"]["host"], host);
    }
}

fn no_management_route_answers_on_the_service_listener() {
    let (site, app, _up) = warm("", "");
    for path in ["/metrics", "/healthz", "/readyz", "/api/v1/status"] {
        http::get(site.listen, path).unwrap().assert_refusal(404, "unknown_host");
    }
    assert_eq!(site.get(&app, "/metrics").json()["path"], "/metrics");
}

fn a_declared_length_over_the_limit_is_refused_before_any_wake() {
    let (site, app, _up) = cold("", "");
    // Sent whole, as most clients do before they look for an answer.
    let mut client = site.connect();
    client
        .send(head("POST", &app.host(), "/", "Content-Length: 4194305\r\n"))
        .send(vec![0; 4_194_305]);
    client.response().assert_refusal(413, "body_too_large");
    assert!(client.ends());
    assert_eq!(site.status("api")["state"], "Sleeping");
    assert_eq!(app.count("start"), 1);
}

fn a_chunked_body_that_passes_the_limit_is_refused_and_never_looks_whole_to_the_program() {
    let (site, app, _up) = warm("", "[limits]\nmax_body_bytes = 1000");
    let upload = |length: usize| {
        let mut client = site.connect();
        let requests = app.count("request");
        client.send(head("POST", &app.host(), "/", "Transfer-Encoding: chunked\r\n"));
        // The program has the start of it, so that it could take that for the whole.
        client.send(chunk(&[0; 600]));
        app.await_count("request", requests + 1);
        client.send([chunk(&vec![0; length - 600]), chunk(b"")].concat()).response()
    };
    upload(1001).assert_refusal(413, "body_too_large");
    app.await_count("broken_off", 1);
    assert_eq!(app.count("whole"), 0);
    assert_eq!(upload(1000).status, 200);
}

fn a_full_service_is_busy_and_so_is_a_full_gateway() {
    let site = site();
    let api = site.app("api");
    let web = site.app("web");
    let api_service = api.service("", "max_concurrency = 1\nqueue_depth = 1");
    site.configure(&(api_service + &web.service("", "[limits]\nmax_requests = 3")));
    let _up = site.up();
    api.set("busy");
    web.set("busy");

    let mut admitted = vec![site.begin(&api, "/?while=busy")];
    api.await_count("request", 1);
    admitted.push(site.begin(&api, "/"));
    site.await_held(1);
    site.get(&api, "/").assert_refusal(429, "service_busy");

    admitted.push(site.begin(&web, "/?while=busy"));
    web.await_count("request", 1);
    site.get(&web, "/").assert_refusal(503, "gateway_busy");

    api.clear("busy");
    web.clear("busy");
    assert!(admitted.iter_mut().all(|client| client.response().status == 200));
    assert_eq!(site.get(&api, "/").status, 200);
}

fn a_client_at_the_concurrency_limit_always_finds_its_own_place_free_again() {
    let (site, app, _up) = warm("", "max_concurrency = 1");
    for _ in 0..300 {
        assert_eq!(site.get(&app, "/").status, 200);
        assert_eq!(site.get(&app, "/healthz").status, 200);
    }
}

fn a_head_over_64_kib_or_256_headers_is_refused() {
    let (site, app, _up) = warm("", "");
    let ask =
        |headers: String| site.connect().send(head("GET", &app.host(), "/", &headers)).response();
    ask(format!("Cookie: {}\r\n", "a".repeat(66_000))).assert_refusal(431, "headers_too_large");
    ask(format!("Cookie: {}\r\n", "a".repeat(2 << 20))).assert_refusal(431, "headers_too_large");
    ask("A: b\r\n".repeat(300)).assert_refusal(431, "headers_too_large");
    assert_eq!(ask(format!("Cookie: {}\r\n", "a".repeat(60_000))).status, 200);
    assert_eq!(app.count("request"), 1);
}

/// The head is larger than the sockets' buffers, so most of it is sent after the refusal.
fn a_client_that_is_still_sending_a_refused_head_is_not_reset() {
    let (site, app, _up) = warm("", "");
    let request = head("GET", &app.host(), "/", &format!("Cookie: {}\r\n", "a".repeat(32 << 20)));
    site.connect().send(request).response().assert_refusal(431, "headers_too_large");
}

fn a_head_that_trickles_is_refused_and_a_silent_connection_is_closed() {
    use std::io::Write;
    let (site, _app, _up) = warm("", "[limits]\nhead_timeout_seconds = 1");
    let mut silent = site.connect();
    let mut slow = site.connect();
    let mut socket = slow.send("GET / HTTP/1.1\r\nA: ").socket().try_clone().unwrap();
    let trickle = std::thread::spawn(move || {
        eventually("the gateway hangs up", || socket.write(b"a").is_err())
    });
    slow.response().assert_refusal(408, "head_timeout");
    assert!(silent.ends());
    trickle.join().unwrap();
}

fn a_request_that_the_instance_breaks_off_is_not_sent_again() {
    let (site, app, _up) = warm("", "upstream_idle_seconds = 60");
    // On a reused connection, where Pingora by itself would repeat a GET.
    site.get(&app, "/first").json();
    site.get(&app, "/raw").assert_refusal(502, "upstream_failed");
    site.get(&app, "/raw?hex=6e6f6e73656e73650d0a0d0a").assert_refusal(502, "upstream_failed");
    assert_eq!(app.count("request"), 3);
}

fn a_proxy_that_has_no_snapshot_yet_is_unavailable_and_not_ready() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let _proxy = site.spawn(&mut site.command("proxy"));
    let health = |path| http::get(site.metrics_listen, path).map(|response| response.status);
    eventually("the proxy lives", || health("/healthz") == Some(200));
    assert_eq!(health("/readyz"), Some(503));
    site.get(&app, "/").assert_refusal(503, "unavailable");

    let _controller = site.spawn(&mut site.command("controller"));
    eventually("the proxy is ready", || health("/readyz") == Some(200));
    assert_eq!(site.get(&app, "/").status, 200);
}

fn a_first_release_that_fails_fails_its_waiters_and_is_then_unavailable_until_it_passes() {
    let site = site();
    let app = site.app("api");
    app.set("hold");
    app.set("fail");
    site.configure(&app.service("", "startup_timeout_seconds = 3600"));
    let _up = site.up();
    let mut waiter = site.begin(&app, "/");
    site.await_held(1);
    app.clear("hold");
    waiter.response().assert_refusal(503, "start_failed");

    let mut later = site.get(&app, "/");
    eventually("a request falls into a back-off", || {
        later = site.get(&app, "/");
        later.header("x-rouse-reason") != Some("start_failed")
    });
    later.assert_refusal(503, "unavailable");

    app.clear("fail");
    site.await_state("api", "Running");
    assert_eq!(site.get(&app, "/").status, 200);
}

fn a_hold_ends_at_the_startup_timeout_and_the_slow_start_still_serves_later_requests() {
    let (site, app, _up) = cold("", "startup_timeout_seconds = 2\nmax_concurrency = 4");
    app.set("hold");
    for mut client in [(); 4].map(|()| site.begin(&app, "/early")) {
        client.response().assert_refusal(504, "start_timeout");
    }
    app.clear("hold");
    site.await_state("api", "Running");
    assert!(
        [(); 4]
            .map(|()| site.begin(&app, "/late"))
            .iter_mut()
            .all(|client| client.response().status == 200)
    );
    assert_eq!(app.paths(), ["/late"; 4]);
    assert_eq!(app.count("start"), 2);
}

fn the_request_timeout_starts_at_forwarding_and_covers_a_slow_answer_and_a_slow_upload() {
    let (site, app, _up) = cold("env = { START_DELAY = \"2.5\" }", "request_timeout_seconds = 2");
    assert!(site.get(&app, "/").was_held());
    app.set("busy");
    let mut slow_answer = site.begin(&app, "/?while=busy");
    let mut slow_upload = site.connect();
    slow_upload.send(head("POST", &app.host(), "/", "Content-Length: 10\r\n")).send("abc");
    slow_answer.response().assert_refusal(504, "request_timeout");
    slow_upload.response().assert_refusal(504, "request_timeout");
    site.await_no_requests();
    assert_eq!(site.metric("rouse_refusals_total", &["test/api", "request_timeout"]), 2.0);
    assert_eq!(site.metric("rouse_requests_total", &["test/api", "200"]), 2.0);
}

fn a_response_that_has_begun_is_cut_at_the_deadline_so_that_every_client_can_tell() {
    let (site, app, _up) = warm("", "request_timeout_seconds = 1");
    app.set("busy");
    let mut old = site.connect();
    old.send(format!("GET /trickle HTTP/1.0\r\nHost: {}\r\n\r\n", app.host()));
    for mut client in [site.begin(&app, "/trickle"), site.begin(&app, "/download?while=busy"), old]
    {
        let kind = client.try_response().unwrap_err().kind();
        assert!(matches!(
            kind,
            std::io::ErrorKind::UnexpectedEof | std::io::ErrorKind::ConnectionReset
        ));
    }
    site.await_no_requests();
}

fn a_client_that_stops_reading_loses_its_slot_at_the_deadline() {
    let (site, app, _up) = warm("", "request_timeout_seconds = 1\nmax_concurrency = 1");
    let _never_read = site.begin(&app, "/flood?mib=1024");
    app.await_count("broken_off", 1);
    site.await_no_requests();
    assert_eq!(site.get(&app, "/").status, 200);
}

fn a_refusal_of_head_has_no_body_and_keeps_the_connection() {
    let (site, app, _up) = warm("", "");
    let mut client = site.connect();
    assert_eq!(client.send(head("HEAD", "nobody.test", "/", "")).head().status, 404);
    assert_eq!(client.send(head("GET", &app.host(), "/", "")).response().status, 200);
}

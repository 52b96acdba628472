//! These tests cover where requests and responses begin and end, and what happens to their headers.

use std::net::Shutdown;

use rouse_testkit::http::{chunk, head};
use serde_json::Value;

use crate::{cold, warm};

on_both_engines!(
    a_malformed_or_ambiguous_request_is_refused_and_wakes_nothing,
    a_body_that_goes_wrong_or_is_abandoned_midway_never_looks_whole_to_the_program,
    pipelined_requests_are_each_answered_once_and_in_order_even_from_cold,
    an_http_10_client_gets_no_chunks_and_keeps_its_connection_only_if_it_asks,
    a_client_that_half_closes_after_its_request_is_still_answered,
    responses_without_a_body_or_a_length_leave_the_connection_usable,
    a_response_that_the_instance_cuts_short_is_not_passed_off_as_whole,
    a_body_where_none_may_be_is_never_taken_for_the_next_response,
    a_body_that_looks_like_a_request_stays_a_body_even_after_an_early_answer,
    hop_by_hop_headers_stop_at_the_gateway_in_both_directions,
    forwarding_headers_are_kept_only_when_they_are_plausible,
    a_target_reaches_the_program_as_it_was_sent_except_that_an_absolute_one_becomes_a_path,
);

pub fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02x}")).collect()
}

fn a_malformed_or_ambiguous_request_is_refused_and_wakes_nothing() {
    let (site, app, _up) = cold("", "");
    let host = app.host();
    let post = |headers: &str, body: &str| head("POST", &host, "/", headers) + body;
    let get = |headers: &str| head("GET", &host, "/", headers);
    let requests = [
        ("\x16\x03\x01\x02\x00\x01 this is TLS".into(), "does not speak TLS"),
        ("GET\r\n".into(), "must begin with a line"),
        ("GET /a b HTTP/1.1\r\n\r\n".into(), "The target"),
        ("GET / HTTP/1.1\r\n\r\n".into(), "one valid Host"),
        ("GET / HTTP/1.0\r\n\r\n".into(), "one valid Host"),
        (format!("GET / HTTP/1.7\r\nHost: {host}\r\n\r\n"), "must end with HTTP/1.1"),
        (format!("GET http://{host}/ HTTP/1.1\r\n\r\n"), "one valid Host"),
        (
            format!(
                "POST / HTTP/1.0\r\nHost: {host}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
            ),
            "only Transfer-Encoding",
        ),
        (head("GET", &host, "no-slash", ""), "The target"),
        (head("GET", &host, "/a\tb", ""), "The target"),
        (get(&format!("Host: {host}\r\n")), "one valid Host"),
        (head("GET", &host, "http://other.test/", ""), "different hosts"),
        (head("GET", &format!("user@{host}"), "/", ""), "one valid Host"),
        (head("GET", &format!("{host}:port"), "/", ""), "one valid Host"),
        (head("GET", "", "/", ""), "one valid Host"),
        (head("CONNECT", &host, &format!("{host}:443"), ""), "CONNECT"),
        (get("A : b\r\n"), "A header is malformed"),
        (get("A: b\r\n folded\r\n"), "A header is malformed"),
        (get("A: b\0\r\n"), "A header is malformed"),
        (get("Connection: X-Forwarded-For\r\n"), "Connection must not name"),
        (get(&format!("Connection: {}\r\n", "a,".repeat(65))), "Connection must not name"),
        (post("Content-Length: 1\r\nContent-Length: 2\r\n", "ab"), "where the body ends"),
        (post("Content-Length: 1\r\nContent-Length: 1\r\n", "a"), "where the body ends"),
        (post("Content-Length: +1\r\n", "a"), "where the body ends"),
        (post("Content-Length: 99999999999999999999\r\n", ""), "where the body ends"),
        (
            post("Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", "0\r\n\r\n"),
            "where the body ends",
        ),
        (
            post("Transfer-Encoding: chunked\r\nContent-Length: 5\r\n", "0\r\n\r\n"),
            "where the body ends",
        ),
        (post("Transfer-Encoding: gzip, chunked\r\n", "0\r\n\r\n"), "only Transfer-Encoding"),
        (
            post("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n", "0\r\n\r\n"),
            "only Transfer-Encoding",
        ),
        (post("Transfer-Encoding: chunked\r\n", "zz\r\n"), "A chunk"),
        (post("Transfer-Encoding: chunked\r\n", "1\r\nab\r\n0\r\n\r\n"), "A chunk"),
        (post("Transfer-Encoding: chunked\r\n", "0\r\nno colon\r\n\r\n"), "A trailer"),
        ("GET / HTTP/1.1\r\nHost: ".into(), "closed before"),
    ];
    for (request, cause) in &requests {
        let mut client = site.connect();
        client.send(request);
        if *cause == "closed before" {
            client.socket().shutdown(Shutdown::Write).unwrap();
        }
        let response = client.response();
        assert!(response.text().contains(cause), "{request:?}: {}", response.text());
        response.assert_refusal(400, "bad_request");
    }
    assert_eq!(site.metric("rouse_refusals_total", &["bad_request"]), requests.len() as f64);
    assert_eq!(site.status("api")["state"], "Sleeping");
    assert_eq!((app.count("start"), app.count("request")), (1, 0));
}

fn a_body_that_goes_wrong_or_is_abandoned_midway_never_looks_whole_to_the_program() {
    let (site, app, _up) = warm("", "");
    let begin = |framing: &str, start: &[u8], number| {
        let mut client = site.connect();
        client.send(head("POST", &app.host(), "/", framing)).send(start);
        app.await_count("request", number);
        client
    };
    let mut garbled = begin("Transfer-Encoding: chunked\r\n", &chunk(b"good"), 1);
    garbled.send("not a size\r\n0\r\n\r\n").response().assert_refusal(400, "bad_request");
    drop(begin("Transfer-Encoding: chunked\r\n", &chunk(b"good"), 2));
    drop(begin("Content-Length: 100\r\n", b"good", 3));
    let mut half_closed = begin("Content-Length: 100\r\n", b"good", 4);
    half_closed.socket().shutdown(Shutdown::Write).unwrap();
    half_closed.response().assert_refusal(400, "bad_request");

    app.await_count("broken_off", 4);
    assert_eq!(app.count("whole"), 0);
    site.await_no_requests();
    assert_eq!(site.metric("rouse_requests_total", &["499"]), 3.0);
}

fn pipelined_requests_are_each_answered_once_and_in_order_even_from_cold() {
    let (site, app, _up) = cold("", "");
    let host = app.host();
    let pipeline = [
        head("GET", &host, "/1?sleep=0.1", ""),
        head("POST", &host, "/2", "Content-Length: 3\r\n") + "abc\r\n",
        head("GET", "nobody.test", "/", ""),
        head("POST", &host, "/3", "Transfer-Encoding: chunked\r\n")
            + "3;x=y\r\nabc\r\n0\r\nTrailer: z\r\n\r\n",
        head("GET", &host, "/4", "Connection: close\r\n"),
    ]
    .concat();
    for piece_length in [pipeline.len(), 7] {
        let mut client = site.connect();
        for piece in pipeline.as_bytes().chunks(piece_length) {
            client.send(piece);
        }
        let [first, second, unknown, third, fourth] = [(); 5].map(|()| client.response());
        let paths =
            [&first, &second, &third, &fourth].map(|response| response.json()["path"].clone());
        assert_eq!(paths, ["/1?sleep=0.1", "/2", "/3", "/4"]);
        assert_eq!(second.json()["sha256"], third.json()["sha256"]);
        assert_eq!(unknown.status, 404);
        assert!(client.ends());
    }
    assert_eq!(app.count("request"), 8);
}

fn an_http_10_client_gets_no_chunks_and_keeps_its_connection_only_if_it_asks() {
    let (site, app, _up) = warm("", "");
    let request =
        |target, headers| format!("GET {target} HTTP/1.0\r\nHost: {}\r\n{headers}\r\n", app.host());
    let mut client = site.connect();
    for _ in 0..2 {
        assert_eq!(client.send(request("/", "Connection: keep-alive\r\n")).response().status, 200);
    }
    let events =
        client.send(request("/events?while=nothing", "Connection: keep-alive\r\n")).response();
    assert_eq!(events.header("transfer-encoding"), None);
    assert_eq!(events.text(), "data: first\n\ndata: last\n\n");

    let mut plain = site.connect();
    assert_eq!(plain.send(request("/", "")).response().status, 200);
    assert!(plain.ends());
}

fn a_client_that_half_closes_after_its_request_is_still_answered() {
    let (site, app, _up) = warm("", "");
    let answered = || {
        let mut client = site.begin(&app, "/");
        client.socket().shutdown(Shutdown::Write).unwrap();
        client.try_response().is_ok_and(|response| response.status == 200)
    };
    // The grace is short, and a loaded machine can miss it; without it no attempt would succeed.
    assert!((0..20).any(|_| answered()));
}

fn responses_without_a_body_or_a_length_leave_the_connection_usable() {
    let (site, app, _up) = warm("", "");
    let mut client = site.connect();
    let mut raw = |text: &str| {
        client.send(head("GET", &app.host(), &format!("/raw?hex={}", hex(text)), "")).response()
    };
    assert_eq!(raw("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").status, 204);
    assert_eq!(
        raw("HTTP/1.1 304 Not Modified\r\nConnection: close\r\nContent-Length: 9\r\n\r\n").status,
        304
    );
    assert_eq!(raw("HTTP/1.0 200 OK\r\n\r\nuntil the close").text(), "until the close");
    assert_ne!(
        client.send(head("HEAD", &app.host(), "/", "")).head().header("content-length"),
        Some("0")
    );
    assert_eq!(client.send(head("GET", &app.host(), "/", "")).response().status, 200);
}

fn a_response_that_the_instance_cuts_short_is_not_passed_off_as_whole() {
    let (site, app, _up) = warm("", "");
    let chunked = hex("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n");
    let sized = hex("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\na");
    for (version, raw) in [("1.1", &chunked), ("1.0", &chunked), ("1.1", &sized)] {
        let request = format!("GET /raw?hex={raw} HTTP/{version}\r\nHost: {}\r\n\r\n", app.host());
        assert!(site.connect().send(request).try_response().is_err());
    }
    let unasked =
        hex("HTTP/1.1 101 Switching Protocols\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n");
    site.get(&app, &format!("/raw?hex={unasked}")).assert_refusal(502, "upstream_failed");
}

fn a_body_where_none_may_be_is_never_taken_for_the_next_response() {
    let (site, app, _up) = warm("", "");
    let planted = "HTTP/1.1 418 Planted\r\nContent-Length: 0\r\n\r\n";
    for (method, status) in [("HEAD", 200), ("GET", 204), ("GET", 304)] {
        let raw = hex(&format!(
            "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{planted}",
            planted.len()
        ));
        let mut client = site.connect();
        assert_eq!(
            client
                .send(head(method, &app.host(), &format!("/raw?open=1&hex={raw}"), ""))
                .head()
                .status,
            status
        );
        assert_eq!(
            client.send(head("GET", &app.host(), "/next", "")).response().json()["path"],
            "/next"
        );
    }
}

fn a_body_that_looks_like_a_request_stays_a_body_even_after_an_early_answer() {
    let (site, app, _up) = warm("", "");
    let hidden = head("GET", &app.host(), "/hidden", "");
    let length = format!("Content-Length: {}\r\n", hidden.len());
    for method in ["GET", "HEAD", "POST"] {
        assert_eq!(
            site.connect().send(head(method, &app.host(), "/", &length) + &hidden).head().status,
            200
        );
        assert_eq!(app.events("whole").pop().unwrap()["length"], hidden.len());
    }
    // Both the gateway and the program answer before the body has come.
    let early = format!("/raw?open=1&hex={}", hex("HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n"));
    for (host, status) in [("nobody.test".into(), 404), (app.host(), 403)] {
        let mut client = site.connect();
        assert_eq!(client.send(head("POST", &host, &early, &length)).response().status, status);
        assert!(client.send(&hidden).ends());
        assert_eq!(site.get(&app, "/next").json()["path"], "/next");
    }
    assert!(!app.paths().contains(&"/hidden".into()));
}

fn hop_by_hop_headers_stop_at_the_gateway_in_both_directions() {
    let (site, app, _up) = warm("", "");
    let headers = "Proxy-Authorization: Basic x\r\nConnection: X-Hop\r\nX-Hop: 1\r\nUpgrade: h2c\r\nAuthorization: y\r\n";
    let seen = site.connect().send(head("GET", &app.host(), "/", headers)).response().json();
    let names: Vec<&String> = seen["headers"].as_object().unwrap().keys().collect();
    assert_eq!(
        names,
        ["authorization", "host", "x-forwarded-for", "x-forwarded-proto", "x-request-id"]
    );

    let raw = "HTTP/1.1 200 OK\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n\
               Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nContent-Length: 0\r\n\r\n";
    let response = site.get(&app, &format!("/raw?hex={}", hex(raw)));
    assert_eq!((response.header("x-hop"), response.header("keep-alive")), (None, None));
    assert_eq!(response.header("connection"), Some("keep-alive"));
    assert_eq!(response.headers.iter().filter(|(name, _)| name == "set-cookie").count(), 2);
}

fn forwarding_headers_are_kept_only_when_they_are_plausible() {
    let (site, app, _up) = warm("", "");
    let seen = |name: &str, headers: &str| -> Value {
        site.connect().send(head("GET", &app.host(), "/", headers)).response().json()["headers"]
            [name]
            .take()
    };
    let chain = |value: &str| seen("x-forwarded-for", &format!("X-Forwarded-For: {value}\r\n"));
    let eight = ["192.0.2.1"; 8].join(", ");
    assert_eq!(seen("x-forwarded-for", ""), "127.0.0.1");
    assert_eq!(
        chain("192.0.2.1\r\nX-Forwarded-For: 2001:db8::1"),
        "192.0.2.1, 2001:db8::1, 127.0.0.1"
    );
    assert_eq!(chain(&eight), format!("{eight}, 127.0.0.1"));
    for dropped in [
        format!("{eight}, 192.0.2.9"),
        format!("192.0.2.1,{}192.0.2.2", " ".repeat(500)),
        "<script>".into(),
    ] {
        assert_eq!(chain(&dropped), "127.0.0.1");
    }
    for (given, kept) in [
        ("unknown, 192.0.2.7", "192.0.2.7"),
        ("192.0.2.1, unknown, 192.0.2.7", "192.0.2.1, unknown, 192.0.2.7"),
        ("192.0.2.1, <script>, 192.0.2.7", "192.0.2.7"),
        (
            "192.0.2.7:4711,, [2001:db8::1]:443, [2001:db8::2]",
            "192.0.2.7, 2001:db8::1, 2001:db8::2",
        ),
    ] {
        assert_eq!(chain(given), format!("{kept}, 127.0.0.1"));
    }
    for (given, passed) in [
        ("https", "https"),
        ("HTTPS", "https"),
        ("wss", "https"),
        ("https,http", "https"),
        ("https\r\nX-Forwarded-Proto: http", "https"),
        ("http", "http"),
        ("ws", "http"),
        ("http, https", "http"),
        ("ftp", "http"),
    ] {
        assert_eq!(seen("x-forwarded-proto", &format!("X-Forwarded-Proto: {given}\r\n")), passed);
    }
}

fn a_target_reaches_the_program_as_it_was_sent_except_that_an_absolute_one_becomes_a_path() {
    let (site, app, _up) = warm("", "");
    assert_eq!(site.get(&app, "/a/../b%2Fc//d?e=%20&f").json()["path"], "/a/../b%2Fc//d?e=%20&f");
    assert_eq!(site.get(&app, &format!("http://{}/a?b", app.host())).json()["path"], "/a?b");
    assert_eq!(site.get(&app, &format!("http://{}", app.host())).json()["path"], "/");
}

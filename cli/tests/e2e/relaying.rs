//! These tests cover the very bytes that reach an instance and a client, between all versions of
//! HTTP.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;

use rouse_testkit::App;
use rouse_testkit::http::{chunk, head};
use rouse_testkit::process::program;
use serde_json::{Value, json};

use crate::h2_client::H2Client;
use crate::rig::{HOST, Rig};

on_both_engines!(
    requests_of_every_kind_take_turns_on_one_connection_to_the_instance,
    a_connection_that_has_carried_many_requests_loses_none_and_is_still_seen_to_close,
    a_body_that_curl_streams_over_http2_reaches_node_as_one_body,
    a_response_that_only_http1_clients_would_tolerate_is_mended_or_refused_for_the_others,
    a_target_is_passed_on_byte_for_byte_even_if_it_is_no_valid_uri,
    an_http2_upload_goes_on_while_its_response_is_not_read,
    large_uploads_that_are_sent_back_to_back_keep_their_bytes_in_order_and_apart,
    an_upload_that_is_accepted_before_it_ends_is_still_delivered_whole,
    an_upload_that_the_instance_stops_reading_leaves_a_connection_that_was_promised_usable,
    an_http2_client_is_told_to_continue_and_gets_interim_responses,
    a_malformed_http2_request_gets_its_reason_and_leaves_the_connection,
);

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

fn url(target: &str) -> String {
    format!("http://{HOST}{target}")
}

fn pairs(fields: &[(String, String)]) -> Vec<(&str, &str)> {
    fields.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
}

/// A program with one thread would not look at a second connection while the first is open.
fn requests_of_every_kind_take_turns_on_one_connection_to_the_instance() {
    let rig = Rig::new("", "");
    let mut client = rig.site.connect();
    client.send(head("GET", HOST, "/", ""));
    let mut instance = rig.accept();
    instance.request();
    instance.send(OK);
    assert_eq!(client.response().status, 200);

    let large = vec![7; 100_000];
    let requests = [
        (head("POST", HOST, "/", "Content-Length: 2\r\n"), b"hi".to_vec()),
        (head("GET", HOST, "/", ""), Vec::new()),
        (
            head("POST", HOST, "/", "Transfer-Encoding: chunked\r\n"),
            [chunk(b"hi"), chunk(b"")].concat(),
        ),
        (head("PUT", HOST, "/", "Content-Length: 100000\r\n"), large),
        (head("GET", HOST, "/", "Connection: Upgrade\r\nUpgrade: websocket\r\n"), Vec::new()),
        (format!("GET / HTTP/1.0\r\nHost: {HOST}\r\n\r\n"), Vec::new()),
    ];
    for (head, body) in requests {
        client.send(head);
        // The body is sent only once the head has gone through by itself.
        let request = instance.request_head();
        std::thread::scope(|scope| {
            scope.spawn(|| client.send(body));
            instance.request_body(request);
        });
        instance.send(OK);
        assert_eq!(client.response().status, 200);
    }
    let mut stream = H2Client::connect(rig.site.listen).begin("POST", &url("/"), &[], false);
    stream.send(b"hi").finish(&[]);
    assert_eq!(instance.request().body, b"hi");
    instance.send(OK);
    assert_eq!(stream.response().status, 200);
}

/// After the first, with more requests waiting in it, the socket leaves Pingora's wrapper.
fn a_connection_that_has_carried_many_requests_loses_none_and_is_still_seen_to_close() {
    let rig = Rig::new("", "");
    let mut client = rig.site.connect();
    let padding = format!("Cookie: {}\r\n", "a".repeat(300));
    let request = |number: usize| head("GET", HOST, &format!("/{number}"), &padding);
    client.send(String::from_iter((0..=100).map(request)));
    let mut instance = rig.accept();
    for number in 0..100 {
        assert_eq!(instance.request().line, format!("GET /{number} HTTP/1.1"));
        instance.send(OK);
        assert_eq!(client.response().status, 200);
    }
    instance.request();
    drop(client);
    assert!(instance.ends());
}

fn start_node() -> Option<(rouse_testkit::Site, rouse_testkit::process::Running)> {
    let node = program("node")?;
    let site = crate::site();
    let script = App::script("trailers.mjs");
    site.configure(&format!("[services.api]\ncommand = [{node:?}, {script:?}]\nserverless = {{}}"));
    let up = site.up();
    Some((site, up))
}

fn a_body_that_curl_streams_over_http2_reaches_node_as_one_body() {
    let Some((_, (site, _up))) = program("curl").zip(start_node()) else { return };
    let curl = format!(
        "printf abc | curl -sS --max-time 40 --noproxy '*' --http2-prior-knowledge -T - -H 'Host: {HOST}' http://{}/",
        site.listen
    );
    // A last chunk that was written twice would spoil the request after it, if not its own.
    for _ in 0..3 {
        let output = Command::new("sh").args(["-c", &curl]).output().unwrap();
        let seen: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        assert_eq!(seen["body"], "abc", "{output:?}");
    }
}

#[test]
fn trailers_pass_in_both_directions_and_between_versions_but_cannot_pose_as_headers() {
    let Some((site, _up)) = start_node() else { return };
    let trailers = [("X-Sum", "1"), ("X-Forwarded-For", "192.0.2.1"), ("Host", "other.test")];
    let lines = trailers.map(|(name, value)| format!("{name}: {value}\r\n")).concat();
    let mut http1 = site.connect();
    http1.send(head("POST", HOST, "/", "Transfer-Encoding: chunked\r\nTrailer: X-Sum\r\n"));
    let mut responses = vec![http1.send(format!("2\r\nhi\r\n0\r\n{lines}\r\n")).response()];
    let http2 = H2Client::connect(site.listen);
    for headers in [&[][..], &[("content-length", "2"), ("trailer", "x-sum")]] {
        let mut stream = http2.begin("POST", &url("/"), headers, false);
        responses.push(stream.send(b"hi").finish(&trailers).response());
    }
    for response in responses {
        assert_eq!(
            response.json(),
            json!({ "target": "/", "body": "hi", "trailers": { "x-sum": "1" } })
        );
        assert_eq!(pairs(&response.trailers), [("x-answered", "yes")]);
    }
}

fn a_response_that_only_http1_clients_would_tolerate_is_mended_or_refused_for_the_others() {
    let rig = Rig::new("", "");
    let client = H2Client::connect(rig.site.listen);
    let answer = |rest: &str| {
        let mut instance = rig.accept();
        instance.request();
        instance
            .send(format!("HTTP/1.1 {}", rest.replacen("\r\n", "\r\nConnection: close\r\n", 1)));
    };
    let ask = |rest| {
        let mut stream = client.get(&url("/"));
        answer(rest);
        stream.response()
    };
    for mended in [
        "200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nhi",
        "200 OK\r\nContent-Length: 2, 2\r\nTE: gzip\r\nKeep-Alive: 5\r\nUpgrade: x\r\n\r\nhi",
        "200 OK\r\nContent-Length: 2\r\n\r\nhi, and more than was stated",
    ] {
        let response = ask(mended);
        let lengths = response.headers.iter().filter(|(name, _)| name == "content-length");
        assert_eq!((response.text(), lengths.count()), ("hi".into(), 1), "{mended:?}");
    }
    assert_eq!(
        ask(
            "200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
        )
        .text(),
        "hi"
    );
    assert_eq!(ask("204 No Content\r\nContent-Length: 9\r\n\r\n").header("content-length"), None);
    let coded = "200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    for refused in [
        "200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nhi",
        "200 OK\r\nContent-Length: two\r\n\r\nhi",
        coded,
    ] {
        ask(refused).assert_refusal(502, "upstream_failed");
    }
    let mut http1 = rig.site.connect();
    http1.send(head("GET", HOST, "/", ""));
    answer(coded);
    let response = http1.response();
    let codings = response.headers.iter().filter(|(name, _)| name == "transfer-encoding");
    assert_eq!(Vec::from_iter(codings.map(|(_, coding)| coding)), ["gzip", "chunked"]);
    assert_eq!(response.text(), "hi");
}

fn a_target_is_passed_on_byte_for_byte_even_if_it_is_no_valid_uri() {
    let rig = Rig::new("", "");
    let mut client = rig.site.connect();
    for target in [&br#"/api?filter={"a":1}"#[..], b"/<a>`b`\\c?<d>", b"/caf\xe9?\xff", b"*"] {
        let line = [b"OPTIONS ", target, b" HTTP/1.1\r\n"].concat();
        client.send([&line, format!("Host: {HOST}\r\n\r\n").as_bytes()].concat());
        let mut instance = rig.accept();
        assert_eq!(instance.bytes(line.len()), line);
        instance.send("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        assert_eq!(client.response().status, 204);
    }
}

fn an_http2_upload_goes_on_while_its_response_is_not_read() {
    const LENGTH: usize = 24 << 20;
    let rig = Rig::new("", "max_body_bytes = \"unlimited\"");
    let mut stream = H2Client::connect(rig.site.listen).begin("POST", &url("/"), &[], false);
    let mut instance = rig.accept();
    let mut answering = instance.socket().try_clone().unwrap();
    std::thread::scope(|scope| {
        let request = instance.request_head();
        scope.spawn(move || {
            write!(answering, "HTTP/1.1 200 OK\r\nContent-Length: {LENGTH}\r\n\r\n").unwrap();
            answering.write_all(&vec![1; LENGTH]).unwrap();
        });
        let received = scope.spawn(|| instance.request_body(request).body.len());
        stream.send(&vec![2; LENGTH]).finish(&[]);
        assert_eq!(received.join().unwrap(), LENGTH);
        assert_eq!(stream.response().body.len(), LENGTH);
    });
}

/// The first bytes of each are read with the head, and the kernel moves the rest.
fn large_uploads_that_are_sent_back_to_back_keep_their_bytes_in_order_and_apart() {
    let rig = Rig::new("", "");
    let bodies = [36_000, 37_000, 50_000, 300_000]
        .map(|length| Vec::from_iter((0..length).map(|place| (place % 251) as u8)));
    let requests = bodies.each_ref().map(|body| {
        let length = format!("Content-Length: {}\r\n", body.len());
        [head("POST", HOST, "/", &length).as_bytes(), body].concat()
    });
    let mut client = rig.site.connect();
    std::thread::scope(|scope| {
        scope.spawn(|| client.send(requests.concat()));
        let mut instance = rig.accept();
        for body in &bodies {
            assert!(instance.request().body == *body);
            instance.send(OK);
        }
    });
    for _ in &bodies {
        assert_eq!(client.response().status, 200);
    }
}

fn an_upload_that_is_accepted_before_it_ends_is_still_delivered_whole() {
    let rig = Rig::new("", "");
    let mut body = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut body);
    let mut client = rig.site.connect();
    client.send(head("PUT", HOST, "/", &format!("Content-Length: {}\r\n", body.len())));
    let mut instance = rig.accept();
    let request = instance.request_head();
    instance.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(client.response().status, 202);
    std::thread::scope(|scope| {
        scope.spawn(|| client.send(&body));
        assert!(instance.request_body(request).body == body);
    });
    client.send(head("GET", "nobody.test", "/", "")).response().assert_refusal(404, "unknown_host");
}

fn an_upload_that_the_instance_stops_reading_leaves_a_connection_that_was_promised_usable() {
    let rig = Rig::new("", "");
    let hidden = head("GET", HOST, "/hidden", "");
    let answered = || {
        let mut client = rig.site.connect();
        client.send(head("PUT", HOST, "/", &format!("Content-Length: {}\r\n", hidden.len())));
        let mut instance = rig.accept();
        instance.request_head();
        instance.send(OK).socket().shutdown(Shutdown::Both).unwrap();
        assert_eq!(client.response().header("connection"), Some("keep-alive"));
        rig.site.await_no_requests();
        let next =
            client.send(hidden.clone() + &head("GET", "nobody.test", "/", "")).try_response();
        next.inspect(|response| response.assert_refusal(404, "unknown_host")).is_ok()
    };
    // The rest of the body is waited for only briefly, and a loaded machine can miss that.
    assert!((0..10).any(|_| answered()));
}

fn an_http2_client_is_told_to_continue_and_gets_interim_responses() {
    let rig = Rig::new("", "");
    let client = H2Client::connect(rig.site.listen);
    let mut stream = client.begin("PUT", &url("/"), &[("expect", "100-continue")], false);
    assert_eq!(stream.interim().status, 100);
    stream.send(b"hi").finish(&[]);
    let mut instance = rig.accept();
    assert_eq!(instance.request().header("expect"), None);
    instance.send("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\nConnection: keep-alive\r\n\r\n");
    assert_eq!(pairs(&stream.interim().headers), [("link", "</a.css>")]);
    instance.send(OK);
    assert_eq!(stream.response().status, 200);
}

fn a_malformed_http2_request_gets_its_reason_and_leaves_the_connection() {
    let (site, app, _up) = crate::warm("", "");
    let client = H2Client::connect(site.listen);
    let cases = [
        ("GET", url("/"), &[("host", "other.test")][..], "different hosts"),
        ("GET", url("/"), &[("host", HOST), ("host", HOST)], "one valid Host"),
        ("GET", format!("http://user@{HOST}/"), &[], "one valid Host"),
        ("CONNECT", format!("{HOST}:443"), &[], "CONNECT is not supported"),
    ];
    for (method, url, headers, cause) in cases {
        let response = client.begin(method, &url, headers, true).response();
        response.assert_refusal(400, "bad_request");
        assert!(response.text().contains(cause), "{}", response.text());
    }
    assert_eq!((client.get(&url("/")).response().status, app.count("request")), (200, 1));
}

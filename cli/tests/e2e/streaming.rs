//! These tests cover bodies and tunnels that flow while they are being made, and connections that
//! are used again.

use std::io::Write;
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use rouse_testkit::http::{chunk, head};
use rouse_testkit::process::resident_kib;
use rouse_testkit::{App, Site};
use tungstenite::{Message, WebSocket};

use crate::framing::hex;
use crate::{cold, now, warm};

on_both_engines!(
    a_quiet_websocket_wakes_a_service_keeps_it_awake_and_outlives_both_limits,
    a_websocket_that_is_dropped_frees_its_slot,
    events_arrive_as_they_are_sent_and_the_stream_keeps_the_service_awake,
    a_slow_download_of_known_length_is_not_buffered_and_keeps_the_service_awake,
    a_client_that_leaves_a_quiet_stream_frees_its_slot,
    a_body_and_its_response_flow_at_the_same_time,
    a_large_body_is_echoed_whole_to_a_client_that_is_slow_to_start_reading,
    a_websocket_whose_buffers_fill_in_both_directions_gets_moving_again,
    an_answer_that_comes_during_an_upload_reaches_the_client,
    a_side_that_does_not_read_holds_the_other_back_instead_of_filling_the_gateway,
    a_client_that_waits_for_100_continue_gets_it_even_from_a_program_that_never_sends_one,
    connections_to_an_instance_are_used_again_unless_that_is_turned_off,
    a_connection_that_the_instance_has_closed_is_never_used,
    connections_can_be_retired_before_the_instance_would_close_them,
);

fn websocket(site: &Site, app: &App) -> WebSocket<TcpStream> {
    let socket = site.connect().socket().try_clone().unwrap();
    tungstenite::client(format!("ws://{}/websocket", app.host()), socket).unwrap().0
}

fn echo(socket: &mut WebSocket<TcpStream>, message: Message) {
    socket.send(message.clone()).unwrap();
    assert_eq!(socket.read().unwrap(), message);
}

/// Lets the idle period of 1 s pass three times, has `finish` end the stream, and checks that the
/// one instance slept a whole idle period after that.
fn assert_stays_awake_until(site: &Site, app: &App, finish: impl FnOnce()) {
    let stops = app.count("term");
    sleep(Duration::from_secs(3));
    let finishing = now();
    finish();
    site.await_state("api", "Sleeping");
    assert_eq!(app.count("term"), stops + 1);
    assert!(app.times("term")[stops] >= finishing + 1.0);
}

fn a_quiet_websocket_wakes_a_service_keeps_it_awake_and_outlives_both_limits() {
    let limits = "idle_seconds = 1\nrequest_timeout_seconds = 2\n[limits]\nmax_body_bytes = 100";
    let (site, app, _up) = cold("", limits);
    let mut socket = websocket(&site, &app);
    echo(&mut socket, Message::text("hello"));
    assert_stays_awake_until(&site, &app, || {
        echo(&mut socket, Message::binary(vec![7; 100_000]));
        socket.close(None).unwrap();
        assert!(socket.read().unwrap().is_close());
    });
}

fn a_websocket_that_is_dropped_frees_its_slot() {
    let (site, app, _up) = warm("", "");
    echo(&mut websocket(&site, &app), Message::text("hello"));
    site.await_no_requests();
    app.await_count("broken_off", 1);
}

fn events_arrive_as_they_are_sent_and_the_stream_keeps_the_service_awake() {
    let (site, app, _up) = cold("", "idle_seconds = 1");
    app.set("busy");
    let mut client = site.begin(&app, "/events?while=busy");
    assert!(client.head().was_held());
    assert_eq!(client.chunk(), b"data: first\n\n");
    assert_stays_awake_until(&site, &app, || {
        app.clear("busy");
        assert_eq!((client.chunk(), client.chunk()), (b"data: last\n\n".into(), vec![]));
    });
}

fn a_slow_download_of_known_length_is_not_buffered_and_keeps_the_service_awake() {
    let (site, app, _up) = cold("", "idle_seconds = 1");
    app.set("busy");
    let mut client = site.begin(&app, "/download?while=busy");
    assert_eq!((client.head().status, client.bytes(5)), (200, b"first".into()));
    assert_stays_awake_until(&site, &app, || {
        app.clear("busy");
        assert_eq!(client.bytes(4), b"last");
    });
}

fn a_client_that_leaves_a_quiet_stream_frees_its_slot() {
    let (site, app, _up) = warm("", "request_timeout_seconds = 3600");
    app.set("busy");
    let mut client = site.begin(&app, "/events?while=busy");
    client.head();
    client.chunk();
    drop(client);
    site.await_no_requests();
}

fn a_body_and_its_response_flow_at_the_same_time() {
    let (site, app, _up) = warm("", "");
    let mut client = site.connect();
    assert_eq!(
        client
            .send(head("POST", &app.host(), "/echo", "Transfer-Encoding: chunked\r\n"))
            .head()
            .status,
        200
    );
    for piece in [&b"one"[..], b"two", b""] {
        assert_eq!(client.send(chunk(piece)).chunk(), piece);
    }
}

fn a_large_body_is_echoed_whole_to_a_client_that_is_slow_to_start_reading() {
    const LENGTH: usize = 64 << 20;
    let (site, app, _up) = warm("", "[limits]\nmax_body_bytes = 100_000_000");
    let mut client = site.connect();
    client.send(head("POST", &app.host(), "/echo", &format!("Content-Length: {LENGTH}\r\n")));
    let sent = send_until_stalled(client.socket(), LENGTH);
    let mut socket = client.socket().try_clone().unwrap();
    let rest = std::thread::spawn(move || socket.write_all(&vec![0; LENGTH - sent]).unwrap());
    assert_eq!(client.response().body.len(), LENGTH);
    rest.join().unwrap();
}

fn a_websocket_whose_buffers_fill_in_both_directions_gets_moving_again() {
    let (site, app, _up) = warm("", "");
    let mut socket = websocket(&site, &app);
    socket.get_ref().set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let message = Message::binary(vec![7; 60_000]);
    // The send that stalls is kept, and finished by the flushes below.
    let sent = (1..).find(|_| socket.send(message.clone()).is_err()).unwrap();
    for received in 1..=sent {
        if received == sent {
            rouse_testkit::eventually("the last one is sent", || socket.flush().is_ok());
        }
        assert_eq!(socket.read().unwrap(), message);
    }
}

fn an_answer_that_comes_during_an_upload_reaches_the_client() {
    let (site, app, _up) = warm("", "");
    let answer = hex("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    let mut client = site.connect();
    client.send(head(
        "POST",
        &app.host(),
        &format!("/raw?hex={answer}"),
        "Content-Length: 4000000\r\n",
    ));
    assert_eq!(client.send(vec![0; 4_000_000]).response().status, 401);
    site.await_no_requests();
}

/// Returns how much of `length` the other side takes before it stops taking any.
pub fn send_until_stalled(mut socket: &TcpStream, length: usize) -> usize {
    let patience = socket.write_timeout().unwrap();
    socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let mut sent = 0;
    while sent < length
        && let Ok(written) = socket.write(&[0; 65536][..(length - sent).min(65536)])
    {
        sent += written;
    }
    socket.set_write_timeout(patience).unwrap();
    sent
}

fn a_side_that_does_not_read_holds_the_other_back_instead_of_filling_the_gateway() {
    const GIB: usize = 1 << 30;
    let (site, app, up) = warm("", "[limits]\nmax_body_bytes = 2_000_000_000");
    let proxy = up.child("proxy").unwrap();
    let before = resident_kib(proxy);
    app.set("busy");

    let mut uploader = site.connect();
    uploader.send(head("POST", &app.host(), "/?while=busy", &format!("Content-Length: {GIB}\r\n")));
    assert!(send_until_stalled(uploader.socket(), GIB) < GIB / 10);

    let _downloader = site.begin(&app, "/flood?mib=1024");
    app.await_count("stalled", 1);
    assert!(app.events("stalled")[0]["sent"].as_u64().unwrap() < GIB as u64 / 10);
    assert!(resident_kib(proxy) < before + 20 * 1024);
}

fn a_client_that_waits_for_100_continue_gets_it_even_from_a_program_that_never_sends_one() {
    let (site, app, _up) = cold("env = { HTTP_10 = \"1\" }", "");
    let announce = |length| {
        head(
            "POST",
            &app.host(),
            "/",
            &format!("Expect: 100-Continue\r\nContent-Length: {length}\r\n"),
        )
    };
    let mut client = site.connect();
    for _ in 0..200 {
        assert_eq!(client.send(announce(3)).response().status, 100);
        assert_eq!(client.send("abc").response().json()["headers"]["content-length"], "3");
    }
    client.send(announce(5_000_000)).response().assert_refusal(413, "body_too_large");
    assert_eq!(app.count("whole"), 200);
}

fn connections_to_an_instance_are_used_again_unless_that_is_turned_off() {
    // That of the request that woke it may be freed only after a second one has been opened.
    for (idle_seconds, connections) in [(60, 1..=2), (0, 8..=8)] {
        let (site, app, _up) = warm("", &format!("upstream_idle_seconds = {idle_seconds}"));
        let mut client = site.connect();
        let mut port = || {
            client.send(head("GET", &app.host(), "/", "")).response().json()["connection"].take()
        };
        let ports = std::collections::HashSet::from([(); 8].map(|()| port()));
        assert!(connections.contains(&ports.len()), "{ports:?}");
    }
}

/// Alternates POST and GET with these pauses, to a program that closes connections idle for 1 s.
fn assert_survives_idle_closes(upstream_idle_seconds: f64, pauses_ms: &[u64]) {
    let policy = format!("upstream_idle_seconds = {upstream_idle_seconds}");
    let (site, app, _up) = warm("env = { CLOSE_IDLE_AFTER = \"1\" }", &policy);
    for (pause, method) in pauses_ms.iter().zip(["POST", "GET"].iter().cycle()) {
        sleep(Duration::from_millis(*pause));
        let request = head(method, &app.host(), "/", "Content-Length: 1\r\n") + "a";
        assert_eq!(site.connect().send(request).response().status, 200);
    }
    assert_eq!(app.count("request"), pauses_ms.len());
}

fn a_connection_that_the_instance_has_closed_is_never_used() {
    assert_survives_idle_closes(60.0, &[1500; 4]);
}

fn connections_can_be_retired_before_the_instance_would_close_them() {
    assert_survives_idle_closes(0.5, &[900, 960, 990, 997, 1000, 1003, 1010, 1040, 1100]);
}

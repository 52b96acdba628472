//! These tests cover requests that an HTTP/2 instance turns away, which are sent again only if it
//! has not processed them.

use std::io::Write;

use rouse_testkit::http::{Connection, head};

use crate::frames::{
    DATA, END_HEADERS, END_STREAM, Frames, GO_AWAY, HEADERS, RESET, STATUS_200, WINDOW_UPDATE,
};
use crate::rig::{HOST, Rig};

on_both_engines!(
    a_refused_stream_and_one_above_a_graceful_goaway_are_sent_again_with_their_whole_body,
    a_request_that_the_instance_may_have_processed_is_never_sent_again,
    resending_stops_after_six_attempts_and_at_a_body_too_large_to_keep,
);

const NO_ERROR: u32 = 0;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;

fn rig() -> Rig {
    Rig::new("backend_http2 = true", "")
}

fn post(rig: &Rig, body: &[u8]) -> Connection {
    let mut client = rig.site.connect();
    client.send(head("POST", HOST, "/", &format!("Content-Length: {}\r\n", body.len())));
    let mut socket = client.socket().try_clone().unwrap();
    let body = body.to_vec();
    std::thread::spawn(move || socket.write_all(&body));
    client
}

fn go_away(instance: &mut Frames, last_stream: u32) {
    instance.send(GO_AWAY, 0, 0, &[last_stream, NO_ERROR].map(u32::to_be_bytes).concat());
}

/// Reads the next request whole, and returns its stream and its body.
fn receive(instance: &mut Frames) -> (u32, Vec<u8>) {
    let stream = instance.await_kind(HEADERS).stream;
    for window in [0, stream] {
        instance.send(WINDOW_UPDATE, 0, window, &(1u32 << 24).to_be_bytes());
    }
    let mut body = Vec::new();
    loop {
        let frame = instance.await_kind(DATA);
        body.extend(frame.payload);
        if frame.flags & END_STREAM != 0 {
            return (stream, body);
        }
    }
}

fn answer(instance: &mut Frames, stream: u32) {
    instance.send(HEADERS, END_STREAM | END_HEADERS, stream, &[STATUS_200]);
}

fn a_refused_stream_and_one_above_a_graceful_goaway_are_sent_again_with_their_whole_body() {
    let rig = rig();
    let mut body = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut body);
    let mut client = post(&rig, &body);
    let mut first = Frames::as_instance(rig.accept());
    let stream = first.await_kind(HEADERS).stream;
    first.await_kind(DATA);
    first.send(RESET, 0, stream, &REFUSED_STREAM.to_be_bytes());
    assert!(first.await_kind(HEADERS).stream > stream);
    go_away(&mut first, stream);

    let mut second = Frames::as_instance(rig.accept());
    let (stream, received) = receive(&mut second);
    assert!(received == body);
    answer(&mut second, stream);
    assert_eq!(client.response().status, 200);
    assert_eq!(rig.site.metric("rouse_requests_total", &[]), 1.0);
}

fn a_request_that_the_instance_may_have_processed_is_never_sent_again() {
    let rig = rig();
    let endings: [fn(&mut Frames, u32); 3] = [
        |instance, stream| go_away(instance, stream),
        |instance, _| go_away(instance, i32::MAX as u32),
        |instance, stream| instance.send(RESET, 0, stream, &INTERNAL_ERROR.to_be_bytes()),
    ];
    for ending in endings {
        let mut client = post(&rig, b"once");
        let mut instance = Frames::as_instance(rig.accept());
        let (stream, _) = receive(&mut instance);
        ending(&mut instance, stream);
        // After a reset, the gateway may be the first to close.
        let _ = instance.0.socket().shutdown(std::net::Shutdown::Write);
        // Nothing would answer a second attempt.
        client.response().assert_refusal(502, "upstream_failed");
        instance.await_close();
    }
}

fn resending_stops_after_six_attempts_and_at_a_body_too_large_to_keep() {
    let rig = rig();
    let mut client = post(&rig, b"small");
    let mut instance = Frames::as_instance(rig.accept());
    for _ in 0..6 {
        let (stream, body) = receive(&mut instance);
        assert_eq!(body, b"small");
        instance.send(RESET, 0, stream, &REFUSED_STREAM.to_be_bytes());
    }
    let response = client.response();
    response.assert_refusal(502, "upstream_failed");
    assert!(response.text().contains("unprocessed"));

    let rig = self::rig();
    let mut client = post(&rig, &vec![0; 1 << 20]);
    let mut instance = Frames::as_instance(rig.accept());
    let (stream, _) = receive(&mut instance);
    instance.send(RESET, 0, stream, &REFUSED_STREAM.to_be_bytes());
    assert!(client.response().text().contains("unprocessed"));
}

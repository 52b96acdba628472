//! These tests cover how the relay speaks HTTP/2 to an instance, and which requests share a connection.

use std::collections::BTreeMap;

use rouse_testkit::http::head;

use crate::frames::{
    DATA, END_HEADERS, END_STREAM, Frames, HEADERS, RESET, SETTINGS, STATUS_200, WINDOW_UPDATE,
    frame, post,
};
use crate::h2_client::H2Client;
use crate::rig::{HOST, Rig};

const CANCEL: u32 = 8;
const WINDOW_BYTES: usize = 256 * 1024;

/// With one thread, the requests in one packet are sure to be forwarded together.
fn rig() -> Rig {
    Rig::new("backend_http2 = true", "max_concurrency = 100\n[server]\nthreads = 1")
}

/// Returns the connection that a first request has left idle, on which the instance has sent these settings.
fn idle_connection(rig: &Rig, settings: &[u8]) -> Frames {
    let mut client = rig.site.connect();
    client.send(head("GET", HOST, "/", ""));
    let mut instance = Frames::as_instance(rig.accept());
    instance.send(SETTINGS, 0, 0, settings);
    let stream = instance.await_kind(HEADERS).stream;
    instance.send(HEADERS, END_STREAM | END_HEADERS, stream, &[STATUS_200]);
    assert_eq!(client.response().status, 200);
    instance
}

/// Sends a request on each of the first `count` streams, all in one packet. Each has its stream's number as its body.
fn send_together(client: &mut Frames, count: u32) {
    let streams = (0..count).map(|index| 2 * index + 1);
    let requests = streams.flat_map(|stream| post(stream, HOST, stream.to_string().as_bytes()));
    client.0.send(Vec::from_iter(requests));
}

fn answer(instance: &mut Frames, stream: u32, body: &[u8]) {
    instance.send(HEADERS, END_HEADERS, stream, &[STATUS_200]);
    instance.send(DATA, END_STREAM, stream, body);
}

/// Answers the next `count` requests with their own bodies, the last one first.
fn echo(instance: &mut Frames, count: u32) {
    let requests = Vec::from_iter((0..count).map(|_| instance.await_kind(DATA)));
    for request in requests.iter().rev() {
        answer(instance, request.stream, &request.payload);
    }
}

#[test]
fn requests_that_arrive_together_share_a_connection_within_both_limits_and_get_their_own_answers() {
    let at_most_three_streams = [0, 3, 0, 0, 0, 3];
    for (settings, sharing) in [(&[][..], 16), (&at_most_three_streams, 3)] {
        let rig = rig();
        let mut shared = idle_connection(&rig, settings);
        let mut client = Frames::open(&rig.site);
        send_together(&mut client, sharing + 1);
        let mut other = Frames::as_instance(rig.accept());
        echo(&mut other, 1);
        echo(&mut shared, sharing);
        let answers = (0..=sharing).map(|_| client.await_kind(DATA));
        let answers = BTreeMap::from_iter(answers.map(|answer| (answer.stream, answer.payload)));
        assert_eq!(answers.len() as u32, sharing + 1);
        assert!(answers.iter().all(|(stream, body)| body == stream.to_string().as_bytes()));
    }
}

#[test]
fn a_request_that_is_large_or_comes_later_has_a_connection_of_its_own() {
    let rig = rig();
    let mut first = idle_connection(&rig, &[]);
    let mut client = Frames::open(&rig.site);
    client.0.send([post(1, HOST, b"small"), post(3, HOST, &[b'x'; 2049])].concat());
    assert_eq!(first.await_kind(DATA).payload, b"small");
    let mut second = Frames::as_instance(rig.accept());
    assert_eq!(second.await_kind(DATA).payload.len(), 2049);
    client.0.send(post(5, HOST, b"later"));
    assert_eq!(Frames::as_instance(rig.accept()).await_kind(DATA).payload, b"later");
}

#[test]
fn a_cancelled_request_spares_the_others_on_its_connection_which_is_then_closed() {
    let rig = rig();
    let mut instance = idle_connection(&rig, &[]);
    let mut client = Frames::open(&rig.site);
    send_together(&mut client, 2);
    let [cancelled, kept] = [(); 2].map(|()| instance.await_kind(DATA).stream);
    client.send(RESET, 0, 1, &CANCEL.to_be_bytes());
    assert_eq!(instance.await_kind(RESET).stream, cancelled);
    answer(&mut instance, kept, b"kept");
    assert_eq!(client.await_kind(DATA).payload, b"kept");
    client.0.send(post(5, HOST, b"next"));
    assert_eq!(Frames::as_instance(rig.accept()).await_kind(DATA).payload, b"next");
    instance.await_close();
}

#[test]
fn a_response_of_tiny_frames_that_is_not_being_read_stalls_no_other_and_is_not_lost() {
    let rig = rig();
    let mut instance = idle_connection(&rig, &[]);
    let shut_windows = [0, 4, 0, 0, 0, 0];
    let mut client = Frames::as_client(rig.site.connect(), &shut_windows);
    send_together(&mut client, 2);
    let [unread, read] = [(); 2].map(|()| instance.await_kind(DATA).stream);
    instance.send(HEADERS, END_HEADERS, unread, &[STATUS_200]);
    instance.0.send(frame(DATA, 0, unread, b"x").repeat(WINDOW_BYTES));
    answer(&mut instance, read, b"read");
    client.send(WINDOW_UPDATE, 0, 3, &100u32.to_be_bytes());
    assert_eq!(client.await_kind(DATA).payload, b"read");

    instance.send(RESET, 0, unread, &CANCEL.to_be_bytes());
    for window in [0, 1] {
        client.send(WINDOW_UPDATE, 0, window, &(1u32 << 20).to_be_bytes());
    }
    let frames = std::iter::repeat_with(|| client.next()).take_while(|frame| frame.kind != RESET);
    let received = frames.filter(|frame| frame.kind == DATA).map(|frame| frame.payload.len());
    assert_eq!(received.sum::<usize>(), WINDOW_BYTES);
}

#[test]
fn an_upload_and_its_trailers_go_on_after_an_interim_response_and_while_the_reply_is_not_read() {
    const UPLOAD_BYTES: usize = 1 << 20;
    const STATUS_103: &[u8] = b"\x08\x03103";
    let rig = rig();
    let client = H2Client::connect(rig.site.listen);
    let mut request = client.begin("POST", &format!("http://{HOST}/"), &[], false);
    let mut instance = Frames::as_instance(rig.accept());
    let stream = instance.await_kind(HEADERS).stream;
    instance.send(HEADERS, END_HEADERS, stream, STATUS_103);
    assert_eq!(request.interim().status, 103);
    instance.send(HEADERS, END_HEADERS, stream, &[STATUS_200]);
    instance.0.send(frame(DATA, 0, stream, &[0; 16_384]).repeat(WINDOW_BYTES / 16_384));
    for window in [0, stream] {
        instance.send(WINDOW_UPDATE, 0, window, &(UPLOAD_BYTES as u32).to_be_bytes());
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            request.send(&vec![0; UPLOAD_BYTES]).finish(&[("x-sum", "1")]);
        });
        let frames = std::iter::repeat_with(|| instance.next());
        let body =
            frames.take_while(|frame| frame.kind != HEADERS).filter(|frame| frame.kind == DATA);
        assert_eq!(body.map(|frame| frame.payload.len()).sum::<usize>(), UPLOAD_BYTES);
    });
    instance.send(DATA, END_STREAM, stream, &[]);
    assert_eq!(request.response().body.len(), WINDOW_BYTES);
    assert_eq!(rig.site.metric("rouse_requests_off_lane_total", &[]), 0.0);
}

#[test]
fn an_idle_connection_is_closed_as_soon_as_its_instance_is_stopped() {
    let rig = rig();
    let mut instance = idle_connection(&rig, &[]);
    rig.site.rouse("stop api");
    instance.await_close();
}

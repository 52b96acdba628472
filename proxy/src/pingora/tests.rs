//! There is one test here for each thing that Rouse relies on inside Pingora. If one fails
//! after an upgrade of Pingora, its comment names the code that has to follow.
//!
//! Which errors mean that an HTTP/2 instance has not processed a request is tested end to end, in
//! `resending.rs`, and that Pingora starts no timer thread in `observing.rs`.

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Version};
use pingora::protocols::GetSocketDigest;
use pingora::protocols::l4::listener::Listener;
use rouse_shared::link::Endpoint;
use rouse_shared::name::InstanceId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::ProxyHttpEngine;
use super::upstream::ProxyHttpUpstream;
use crate::message::{BodyLength, Fields, Piece, RequestHead};
use crate::relay::Upstream;
use crate::transport::{BodyStream, Budget, Socket, Wire};

/// This only decides how soon a failure is reported.
const TIMEOUT: Duration = Duration::from_secs(40);

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.unwrap()
}

fn request(target: &str, body: BodyLength) -> RequestHead {
    let mut fields = Fields::default();
    fields.push("Host", "a.test");
    fields.push("TrailER", "X-Sum");
    RequestHead::new(Method::PUT, target.into(), Version::HTTP_11, fields, body).unwrap()
}

async fn listen() -> (TcpListener, Endpoint) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, Endpoint { instance: InstanceId(1), address, http2: false })
}

/// Returns Pingora's end of an exchange with an HTTP/1 instance, and the instance's.
async fn http1(request: &RequestHead) -> (ProxyHttpUpstream, TcpStream) {
    let (listener, endpoint) = listen().await;
    let wire = Wire::new(Socket::Tcp(TcpStream::connect(endpoint.address).await.unwrap()));
    let upstream = ProxyHttpEngine::new().to_http1(endpoint, wire, request, true);
    (upstream, listener.accept().await.unwrap().0)
}

async fn send(upstream: &mut ProxyHttpUpstream, piece: Piece) {
    upstream.write(piece);
    soon(poll_fn(|cx| upstream.poll_flush(cx))).await.unwrap();
}

/// Has the instance answer, and returns the response's last piece once Pingora has finished.
async fn answer(
    upstream: &mut ProxyHttpUpstream,
    instance: &mut TcpStream,
    response: &str,
) -> Piece {
    instance.write_all(response.as_bytes()).await.unwrap();
    soon(poll_fn(|cx| upstream.poll_head(cx))).await.unwrap();
    loop {
        let piece = soon(poll_fn(|cx| upstream.poll_read(cx))).await.unwrap();
        if piece.is_last {
            soon(poll_fn(|cx| upstream.poll_flush(cx))).await.unwrap();
            return piece;
        }
    }
}

fn end() -> Piece {
    Piece::last(Bytes::new(), None)
}

/// `socket` replaces the line in the first write, `hooks` turns Pingora's own header rules off, and
/// `session` avoids a second last chunk. If the trailer arrives, the manual no longer holds.
#[tokio::test]
async fn a_request_is_written_as_it_was_given_with_one_last_chunk_and_without_its_trailers() {
    let (mut upstream, mut instance) = http1(&request("/?a=\"b\"", BodyLength::Unknown)).await;
    let mut trailers = Fields::default();
    trailers.push("X-Sum", "1");
    send(&mut upstream, Piece::partial("hi".into())).await;
    send(&mut upstream, Piece::last(Bytes::new(), Some(trailers))).await;
    answer(&mut upstream, &mut instance, "HTTP/1.1 204 No Content\r\n\r\n").await;
    drop(upstream);
    let mut written = String::new();
    soon(instance.read_to_string(&mut written)).await.unwrap();
    assert_eq!(
        written,
        "PUT /?a=\"b\" HTTP/1.1\r\nHost: a.test\r\nTrailER: X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n\
         2\r\nhi\r\n0\r\n\r\n"
    );
}

/// `socket` takes a read after the response for Pingora's verdict that the connection can be reused.
#[tokio::test]
async fn after_a_response_it_reads_only_a_connection_that_it_would_pool() {
    for (response, is_reusable) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", true),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Sum: 1\r\n\r\n", true),
        ("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nhi", false),
        ("HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi", false),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi, and more", false),
    ] {
        let (mut upstream, mut instance) = http1(&request("/", BodyLength::None)).await;
        send(&mut upstream, end()).await;
        let last = answer(&mut upstream, &mut instance, response).await;
        assert_eq!((upstream.keeps_alive(), last.trailers), (is_reusable, None), "{response:?}");
    }
}

/// `socket` and `session` let the tunnel take the connection over.
#[tokio::test]
async fn it_hands_over_a_101_without_having_read_past_it() {
    let request = RequestHead { upgrade: Some("relay".into()), ..request("/", BodyLength::None) };
    let (mut upstream, mut instance) = http1(&request).await;
    send(&mut upstream, end()).await;
    instance.write_all(b"HTTP/1.1 101 Yes\r\nUpgrade: relay\r\n\r\nhello").await.unwrap();
    assert_eq!(soon(poll_fn(|cx| upstream.poll_head(cx))).await.unwrap().status, 101);
    assert_eq!(&upstream.into_wire().unwrap().unread[..], b"hello");
}

/// `hooks` bounds what an HTTP/2 instance can make the proxy hold, and pools the two windows apart.
#[tokio::test]
async fn an_http2_instance_may_send_one_window_ahead_which_is_wide_only_within_the_budget() {
    static ONE_WIDE_WINDOW: Budget = Budget::new(8 << 20);
    let (listener, endpoint) = listen().await;
    let engine = ProxyHttpEngine::new();
    let mut open = Vec::new();
    let cases = [
        (BodyLength::None, 256 << 10),
        (BodyLength::Unknown, 8 << 20),
        (BodyLength::Unknown, 256 << 10),
    ];
    for (body, window) in cases {
        let mut upstream =
            engine.to_http2(endpoint, &request("/", body), TIMEOUT, &ONE_WIDE_WINDOW);
        let instance = async {
            let (socket, _) = listener.accept().await.unwrap();
            let mut builder = h2::server::Builder::new();
            let handshake = builder.max_send_buffer_size(1 << 30).handshake::<_, Bytes>(socket);
            let mut connection = handshake.await.unwrap();
            let (_, mut respond) = connection.accept().await.unwrap().unwrap();
            let mut sender = respond.send_response(http::Response::new(()), false).unwrap();
            tokio::spawn(async move { connection.accept().await.is_some() });
            sender.reserve_capacity(1 << 30);
            while sender.capacity() < window {
                poll_fn(|cx| sender.poll_capacity(cx)).await;
            }
            sender
        };
        let (head, sender) =
            soon(async { tokio::join!(poll_fn(|cx| upstream.poll_head(cx)), instance) }).await;
        assert_eq!((head.unwrap().status.as_u16(), sender.capacity()), (200, window));
        open.push((upstream, sender));
    }
}

/// `listener` and `transport` use an accepted stream's address, its descriptor and its rewinding.
#[tokio::test]
async fn an_accepted_stream_is_unbuffered_and_can_be_rewound() {
    let (listener, endpoint) = listen().await;
    let mut client = TcpStream::connect(endpoint.address).await.unwrap();
    let stream = soon(Listener::from(listener).accept()).await.unwrap();
    let digest = stream.get_socket_digest().unwrap();
    assert_eq!(digest.peer_addr().unwrap().as_inet(), Some(&client.local_addr().unwrap()));
    let mut wire = Wire::new(Socket::Accepted(Box::new(stream)));
    client.write_all(b"ab").await.unwrap();
    soon(poll_fn(|cx| wire.poll_fill(cx, 1))).await.unwrap();
    assert_eq!(rustix::io::ioctl_fionread(&wire.socket), Ok(1));
    let mut socket = wire.rewind();
    assert_eq!(soon(socket.read_u16()).await.unwrap().to_be_bytes(), *b"ab");
    socket.write_all(b"c").await.unwrap();
    assert_eq!(soon(client.read_u8()).await.unwrap(), b'c');
}

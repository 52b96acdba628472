//! This is a client's HTTP/1 connection, which carries one request after another.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Method, Version};
use pingora::protocols::http::date::get_cached_date;
use rustix::net::sockopt;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::{Downstream, Phase};
use crate::clock;
use crate::http1::{BodyDecoder, BodyEncoder, RequestDecoder, encode_response};
use crate::message::{BodyLength, Malformed, Piece, RequestHead, ResponseHead};
use crate::policy::deadlines::{HALF_CLOSE_GRACE, KEEP_ALIVE, LINGER};
use crate::policy::memory::SMALL_HEAD_BYTES;
use crate::policy::{Gateway, Peer, Refusal};
use crate::transport::{BodyStream, Hangup, HangupWatch, ReadError, Reservation, Wire};

/// A connection that begins with this line speaks HTTP/2.
const HTTP2_PREFACE_LINE: &[u8] = b"PRI * HTTP/2.0\r\n";
/// A client is read this far ahead to see it leave. Past this, watching it takes a second
/// descriptor.
const READ_AHEAD_BYTES: usize = 16 * 1024;

pub struct Http1Client {
    gateway: &'static Gateway,
    wire: Wire,
    /// The next request must have begun by then, or the rest of its head must have come.
    deadline: Instant,
    /// This future ends when the gateway or the port begins to drain, and is then gone. One wait serves
    /// all requests, since starting one takes a lock.
    drain: Option<BoxFuture<'static, Duration>>,
    /// This covers the unread bytes that no admitted request does.
    buffered: Reservation,
    may_be_http2: bool,
    request: Request,
}

/// This is what is known of the request that is being served.
#[derive(Default)]
struct Request {
    method: Method,
    version: Version,
    /// Unless its head was accepted, nothing says where a request ends.
    has_valid_head: bool,
    keeps_alive: bool,
    response: Response,
    hangup: HangupWatch,
    /// This runs from the moment that the client is seen to have closed its sending side.
    half_close_grace: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Response {
    #[default]
    NotBegun,
    Begun,
    Queued,
    Sent,
}

pub enum Incoming {
    /// The error is why the request cannot even be routed.
    Request(Result<Box<RequestHead>, Refusal>),
    Http2Preface,
    /// The connection has ended between requests.
    Closed,
}

impl Http1Client {
    /// The first request must begin by `deadline`.
    pub fn new(wire: Wire, peer: &Peer, gateway: &'static Gateway, deadline: Instant) -> Self {
        Self {
            gateway,
            may_be_http2: !wire.socket.is_encrypted(),
            wire,
            deadline,
            drain: Some(peer.until_draining(gateway)),
            buffered: gateway.memory.heads.reserve_nothing(),
            request: Request::default(),
        }
    }

    pub fn wire_mut(&mut self) -> &mut Wire {
        &mut self.wire
    }

    pub fn into_wire(self) -> Wire {
        self.wire
    }

    pub async fn next_request(&mut self, mut timer: Pin<&mut Sleep>) -> Incoming {
        let mut decoder = RequestDecoder::default();
        let mut has_begun = false;
        let incoming =
            poll_fn(|cx| self.poll_request(&mut decoder, &mut has_begun, timer.as_mut(), cx)).await;
        self.may_be_http2 = false;
        let incoming = incoming.unwrap_or_else(|refusal| {
            self.wire.unread.clear();
            Incoming::Request(Err(refusal))
        });
        // What is left is moved to a buffer of its own size, so that a large head's is freed.
        if self.wire.unread.len() <= SMALL_HEAD_BYTES {
            self.wire.unread = BytesMut::from(&self.wire.unread[..]);
            self.buffered.clear();
        }
        incoming
    }

    fn poll_request(
        &mut self,
        decoder: &mut RequestDecoder,
        has_begun: &mut bool,
        timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Incoming, Refusal>> {
        self.reserve_buffered()?;
        loop {
            if self.may_be_http2 && self.wire.unread.starts_with(HTTP2_PREFACE_LINE) {
                return Poll::Ready(Ok(Incoming::Http2Preface));
            }
            if let Some(head) = decoder.decode(&mut self.wire.unread).map_err(Refusal::Malformed)? {
                self.begin_request(&head).map_err(Refusal::Malformed)?;
                return Poll::Ready(Ok(Incoming::Request(Ok(Box::new(head)))));
            }
            if !*has_begun && !self.wire.unread.is_empty() {
                *has_begun = true;
                self.deadline = Instant::now() + self.gateway.head_timeout();
            }
            match self.wire.poll_fill(cx, SMALL_HEAD_BYTES) {
                Poll::Ready(Ok(0)) if *has_begun => {
                    return Poll::Ready(Err(Refusal::Malformed(Malformed::Truncated)));
                }
                Poll::Ready(Ok(0) | Err(_)) => return Poll::Ready(Ok(Incoming::Closed)),
                Poll::Ready(Ok(_)) => {}
                Poll::Pending => break,
            }
        }
        self.reserve_buffered()?;
        if !*has_begun
            && let Some(Poll::Ready(idle_grace)) =
                self.drain.as_mut().map(|drain| drain.poll_unpin(cx))
        {
            self.drain = None;
            self.deadline = self.deadline.min(Instant::now() + idle_grace);
        }
        ready!(clock::poll_until(timer, self.deadline, cx));
        Poll::Ready(if *has_begun { Err(Refusal::HeadTimeout) } else { Ok(Incoming::Closed) })
    }

    /// The decoder may hold a copy of the request line, so the bytes count beside their buffer.
    fn reserve_buffered(&mut self) -> Result<(), Refusal> {
        let unread = &self.wire.unread;
        let is_covered = unread.len() <= SMALL_HEAD_BYTES
            || self.buffered.grow_to(unread.capacity() + unread.len());
        is_covered.then_some(()).ok_or(Refusal::TooManyHeads)
    }

    fn begin_request(&mut self, head: &RequestHead) -> Result<(), Malformed> {
        self.request.method = head.method.clone();
        self.request.version = head.version;
        self.wire.decoder = BodyDecoder::of_request(head.body);
        // The chunks that have arrived are judged now, before they can wake anything.
        if head.body == BodyLength::Unknown {
            self.wire.decoder.clone().decode(&mut self.wire.unread.clone())?;
        }
        self.request.has_valid_head = true;
        self.request.keeps_alive = !head.fields.list_has("connection", "close")
            && (head.version == Version::HTTP_11
                || head.fields.list_has("connection", "keep-alive"));
        Ok(())
    }

    /// Says whether the connection can carry another request. If it cannot, it is to be [closed](Self::close).
    pub async fn end_request(&mut self) -> bool {
        if self.request.response != Response::Sent || !self.request.keeps_alive {
            return false;
        }
        // The instance has stopped reading, but the response has promised to keep the connection.
        if !self.wire.decoder.is_complete() {
            let _ = Box::pin(timeout(LINGER, self.skip_body())).await;
            if !self.wire.decoder.is_complete() {
                return false;
            }
        }
        self.request = Request::default();
        self.wire.socket.unwrap_client();
        self.deadline = Instant::now() + *self.gateway.drain.get().unwrap_or(&KEEP_ALIVE);
        true
    }

    async fn skip_body(&mut self) {
        while poll_fn(|cx| self.wire.poll_read(cx)).await.is_ok_and(|piece| !piece.is_last) {}
    }

    pub async fn close(self) {
        let Self { wire, request, .. } = self;
        let is_cut = matches!(request.response, Response::Begun | Response::Queued);
        let has_stopped_sending = request.response == Response::Sent
            && request.has_valid_head
            && wire.decoder.is_complete()
            && wire.unread.is_empty();
        let ends_with_close = wire.encoder == BodyEncoder::UntilClose;
        drop(request);
        let mut socket = wire.into_socket();
        if is_cut && ends_with_close {
            // A reset is the only way to say that such a body is not whole.
            let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
        } else if has_stopped_sending && !socket.is_encrypted() {
            // Were it only dropped, a byte that came just then would reset it and lose what has yet to leave.
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Write);
        } else {
            // Closing a socket that has unread bytes resets it, and the client may lose the response.
            let linger = async {
                socket.shutdown().await?;
                while !poll_fn(|cx| socket.poll_bytes(cx, usize::MAX)).await?.is_empty() {}
                io::Result::Ok(())
            };
            let _ = Box::pin(timeout(LINGER, linger)).await;
        }
    }

    /// This is ready once the client has closed its sending side. What it sent before that stays
    /// unread.
    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.wire.unread.len() < READ_AHEAD_BYTES {
            if ready!(self.wire.poll_fill(cx, SMALL_HEAD_BYTES))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        self.request.hangup.poll(self.wire.socket.as_fd(), Hangup::Closed, cx).map(Ok)
    }
}

impl BodyStream for Http1Client {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        self.wire.poll_read(cx)
    }

    fn write(&mut self, piece: Piece) {
        if piece.is_last {
            self.request.response = Response::Queued;
            if !self.request.keeps_alive && self.wire.decoder.is_complete() {
                self.wire.note_close_follows();
            }
        }
        self.wire.write(piece);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.wire.poll_flush(cx))?;
        if self.request.response == Response::Queued {
            self.request.response = Response::Sent;
        }
        Poll::Ready(Ok(()))
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        Some(&mut self.wire)
    }
}

impl Downstream for Http1Client {
    fn write_head(&mut self, head: &ResponseHead) {
        let request = &mut self.request;
        if head.status.is_informational() {
            if !head.is_interim() {
                // The protocol has been switched, so the response is whole and no other request follows.
                request.response = Response::Queued;
                request.keeps_alive = false;
            }
            // HTTP/1.0 has no interim responses.
            if request.version != Version::HTTP_10 {
                encode_response(head, BodyEncoder::Discard, &[], self.wire.outbox());
            }
            return;
        }
        let encoder = match head.length {
            _ if !head.has_body(&request.method) => BodyEncoder::Discard,
            Some(_) => BodyEncoder::Length,
            None if request.version == Version::HTTP_10 => BodyEncoder::UntilClose,
            None => BodyEncoder::Chunked,
        };
        request.response = Response::Begun;
        request.keeps_alive &= encoder != BodyEncoder::UntilClose
            && (self.wire.decoder.is_complete() || head.wants_rest_of_request())
            && self.drain.is_some()
            && !self.gateway.is_draining();
        let date = get_cached_date();
        let connection: &[u8] = if request.keeps_alive { b"keep-alive" } else { b"close" };
        let more = [("Date", date.as_bytes()), ("Connection", connection)];
        encode_response(head, encoder, &more, self.wire.outbox());
        self.wire.encoder = encoder;
    }

    fn has_responded(&self) -> bool {
        self.request.response != Response::NotBegun
    }

    fn discard_body(&mut self) {
        if !self.wire.decoder.is_complete() {
            let _ = self.wire.decoder.decode(&mut self.wire.unread);
        }
        self.request.keeps_alive &= self.wire.decoder.is_complete() || self.has_responded();
        self.request.hangup = HangupWatch::default();
    }

    fn poll_disconnect(&mut self, cx: &mut Context<'_>, phase: Phase) -> Poll<()> {
        if phase == Phase::Held {
            return self.poll_closed(cx).map(drop);
        }
        // In the middle of a body, a close behind the unread bytes may be their proper end.
        if !self.wire.decoder.is_complete() {
            return self.request.hangup.poll(self.wire.socket.as_fd(), Hangup::Failed, cx);
        }
        if self.request.half_close_grace.is_none() && ready!(self.poll_closed(cx)).is_err() {
            return Poll::Ready(());
        }
        let start_grace = || Box::pin(sleep(HALF_CLOSE_GRACE));
        self.request.half_close_grace.get_or_insert_with(start_grace).poll_unpin(cx)
    }
}

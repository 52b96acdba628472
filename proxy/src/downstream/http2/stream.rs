//! This is one HTTP/2 stream.
//!
//! The `h2` crate queues whatever it is given, without a limit. So data is handed to it only as far
//! as the client's window has room, and a flush is ready only once the connection has written it.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{Method, Response};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Sleep, sleep};

use super::head::encode_response;
use crate::downstream::{Downstream, Phase};
use crate::message::{Piece, ResponseHead};
use crate::transport::{BodyStream, Http2Body, ReadError, Reservation, Wire, send_piece};

/// A stream tells its connection these things.
pub enum StreamEvent {
    /// Frames have been queued. The connection answers once it has written them.
    Queued(oneshot::Sender<()>),
    /// The client has sent all of its request, and the rest of the response is queued. The stream ends
    /// whole once the connection has written that, and the reservation covers it until then.
    HandedOver(Reservation),
    Ended(StreamEnd),
}

#[derive(Clone, Copy, PartialEq)]
pub enum StreamEnd {
    /// The client has sent all of its request, and all of the response has been written.
    Whole,
    /// The response has been written, but the client had more to send.
    AnsweredEarly,
    /// The response is queued, and nothing accounts for its memory.
    Unattended,
    Reset,
}

pub struct Http2Stream {
    method: Method,
    body: Http2Body,
    respond: SendResponse<Bytes>,
    /// The sender exists once the final head has been sent.
    sender: Option<SendStream<Bytes>>,
    /// The final head waits for the first piece, so that it can end the stream if there is no body.
    head: Option<Response<()>>,
    has_body: bool,
    piece: Option<Piece>,
    has_sent_all: bool,
    is_unattended: bool,
    /// With this, the end of the response is left to the connection.
    delivery: Option<Reservation>,
    /// This is there while frames of the stream's may be in the connection's queue.
    written: Option<oneshot::Receiver<()>>,
    stall_timeout: Duration,
    /// This runs while the client's window is shut.
    stall: Option<Pin<Box<Sleep>>>,
    connection: mpsc::UnboundedSender<StreamEvent>,
}

impl Http2Stream {
    pub fn new(
        method: Method,
        body: RecvStream,
        respond: SendResponse<Bytes>,
        stall_timeout: Duration,
        connection: mpsc::UnboundedSender<StreamEvent>,
    ) -> Self {
        Self {
            method,
            body: Http2Body::new(body),
            respond,
            sender: None,
            head: None,
            has_body: false,
            piece: None,
            has_sent_all: false,
            is_unattended: false,
            delivery: None,
            written: None,
            stall_timeout,
            stall: None,
            connection,
        }
    }

    /// Sends the final head unless that has been done, and returns where the body goes.
    fn sender(&mut self, ends_stream: bool) -> io::Result<&mut SendStream<Bytes>> {
        if let Some(head) = self.head.take() {
            self.sender = Some(self.respond.send_response(head, ends_stream).map_err(broken)?);
        }
        self.sender.as_mut().ok_or_else(|| ErrorKind::InvalidInput.into())
    }

    fn send(&mut self, piece: Piece) -> io::Result<()> {
        let is_last = piece.is_last;
        if self.head.is_some() && is_last && piece.data.is_empty() && piece.trailers.is_none() {
            self.sender(true)?;
        } else {
            send_piece(self.sender(false)?, piece)?;
        }
        self.has_sent_all = is_last;
        Ok(())
    }

    fn note_queued(&mut self) {
        let (answer, written) = oneshot::channel();
        let _ = self.connection.send(StreamEvent::Queued(answer));
        self.written = Some(written);
    }

    /// A client that takes nothing from the socket is timed by the kernel, so this has no deadline.
    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(written) = &mut self.written else { return Poll::Ready(Ok(())) };
        let outcome = ready!(written.poll_unpin(cx));
        self.written = None;
        Poll::Ready(outcome.map_err(broken))
    }
}

fn broken(_: impl std::error::Error) -> io::Error {
    ErrorKind::ConnectionReset.into()
}

impl BodyStream for Http2Stream {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        self.body.poll_read(cx)
    }

    fn write(&mut self, piece: Piece) {
        self.piece =
            Some(if self.has_body { piece } else { Piece::new(Bytes::new(), piece.is_last) });
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_room(cx))?;
        if self.piece.is_some() || self.head.is_some() {
            let piece = self.piece.take().unwrap_or_default();
            self.send(piece)?;
            self.note_queued();
        }
        self.poll_written(cx)
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        None
    }
}

impl Downstream for Http2Stream {
    fn write_head(&mut self, head: &ResponseHead) {
        if !head.is_interim() {
            self.has_body = head.has_body(&self.method);
            self.head = Some(encode_response(head));
        } else if self.respond.send_informational(encode_response(head)).is_ok() {
            self.note_queued();
        }
    }

    fn has_responded(&self) -> bool {
        self.head.is_some() || self.sender.is_some()
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A reset shows when something is sent.
        self.body.receive(cx);
        while let Some(length @ 1..) = self.piece.as_ref().map(|piece| piece.data.len()) {
            // A window that opens a byte at a time must not fill the connection's queue with frames.
            ready!(self.poll_written(cx))?;
            let sender = self.sender(false)?;
            sender.reserve_capacity(length);
            let room = sender.capacity();
            if room >= length {
                break;
            }
            if room > 0 {
                let part = self.piece.as_mut().map(|piece| piece.data.split_to(room));
                self.stall = None;
                self.send(Piece::partial(part.unwrap_or_default()))?;
                self.note_queued();
            } else if let Poll::Ready(opened) = sender.poll_capacity(cx) {
                opened.ok_or(ErrorKind::ConnectionReset)?.map_err(broken)?;
            } else {
                let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(self.stall_timeout)));
                return stall.poll_unpin(cx).map(|()| Err(ErrorKind::TimedOut.into()));
            }
        }
        self.stall = None;
        Poll::Ready(Ok(()))
    }

    fn hand_over(&mut self, reservation: Reservation) -> io::Result<Option<Reservation>> {
        let has_request_ended = self.body.has_ended();
        let Some(piece) = self.piece.take_if(|_| has_request_ended) else {
            return Ok(Some(reservation));
        };
        self.send(piece)?;
        self.written = None;
        self.delivery = Some(reservation);
        Ok(None)
    }

    fn flush_without_waiting(&mut self) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
        self.is_unattended = true;
    }

    fn discard_body(&mut self) {
        self.body.discard();
    }

    fn poll_disconnect(&mut self, cx: &mut Context<'_>, _: Phase) -> Poll<()> {
        self.body.receive(cx);
        if self.body.is_broken() {
            return Poll::Ready(());
        }
        match &mut self.sender {
            Some(sender) => sender.poll_reset(cx).map(drop),
            None => self.respond.poll_reset(cx).map(drop),
        }
    }
}

impl Drop for Http2Stream {
    fn drop(&mut self) {
        if let Some(reservation) = self.delivery.take() {
            let _ = self.connection.send(StreamEvent::HandedOver(reservation));
            return;
        }
        let end = match (self.has_sent_all, self.written.is_none()) {
            (true, true) if self.body.has_ended() => StreamEnd::Whole,
            (true, true) => StreamEnd::AnsweredEarly,
            (true, false) if self.is_unattended => StreamEnd::Unattended,
            _ => StreamEnd::Reset,
        };
        if end == StreamEnd::Reset {
            // Unlike the reset that `h2` sends for a dropped stream, this frees the frames that are queued.
            self.respond.send_reset(Reason::CANCEL);
        }
        let _ = self.connection.send(StreamEvent::Ended(end));
    }
}

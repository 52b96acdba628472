//! This is one HTTP/2 stream.
//!
//! The `h2` crate queues whatever it is given, without a limit. So data is handed to it only as far
//! as the client's window has room, and a flush is ready only once the connection has written it.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{Method, Response};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Sleep, sleep};

use super::head::encode_response;
use crate::downstream::{Downstream, Phase};
use crate::message::{Fields, Piece, ResponseHead};
use crate::transport::{BodyStream, ReadError, Wire};

/// A stream tells its connection these things.
pub enum StreamEvent {
    /// Frames have been queued. The connection answers once it has written them.
    Queued(oneshot::Sender<()>),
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
    body: RequestBody,
    respond: SendResponse<Bytes>,
    /// The sender exists once the final head has been sent.
    sender: Option<SendStream<Bytes>>,
    /// The final head waits for the first piece, so that it can end the stream if there is no body.
    head: Option<Response<()>>,
    has_body: bool,
    piece: Option<Piece>,
    has_sent_all: bool,
    is_unattended: bool,
    /// This is there while frames of the stream's may be in the connection's queue.
    written: Option<oneshot::Receiver<()>>,
    stall_timeout: Duration,
    /// This runs while the client's window is shut.
    stall: Option<Pin<Box<Sleep>>>,
    connection: mpsc::UnboundedSender<StreamEvent>,
}

struct RequestBody {
    /// Dropping this frees whatever else the client sends.
    stream: Option<RecvStream>,
    /// Frames are copied here as they come, since `h2` spends far more on a small one than its size.
    /// The window is opened only when they are read, so this holds one window at most.
    received: BytesMut,
    has_ended: bool,
}

impl RequestBody {
    fn receive(&mut self, cx: &mut Context<'_>) -> Result<(), h2::Error> {
        while !self.has_ended
            && let Some(stream) = &mut self.stream
            && let Poll::Ready(data) = stream.poll_data(cx)
        {
            match data {
                Some(data) => self.received.extend_from_slice(&data?),
                None => self.has_ended = true,
            }
        }
        Ok(())
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, h2::Error>> {
        self.receive(cx)?;
        let Some(stream) = &mut self.stream else { return Poll::Ready(Err(Reason::CANCEL.into())) };
        let mut trailers = None;
        if self.has_ended {
            trailers = ready!(stream.poll_trailers(cx))?.map(|map| Box::new(Fields::from(&map)));
        } else if self.received.is_empty() {
            return Poll::Pending;
        }
        let data = std::mem::take(&mut self.received).freeze();
        if !data.is_empty() {
            stream.flow_control().release_capacity(data.len())?;
        }
        Poll::Ready(Ok(Piece { data, is_last: self.has_ended, trailers }))
    }
}

impl Http2Stream {
    pub fn new(
        method: Method,
        body: RecvStream,
        respond: SendResponse<Bytes>,
        stall_timeout: Duration,
        connection: mpsc::UnboundedSender<StreamEvent>,
    ) -> Self {
        let has_ended = body.is_end_stream();
        Self {
            method,
            body: RequestBody { stream: Some(body), received: BytesMut::new(), has_ended },
            respond,
            sender: None,
            head: None,
            has_body: false,
            piece: None,
            has_sent_all: false,
            is_unattended: false,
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
        let Piece { data, is_last, trailers } = piece;
        let ends_with_data = is_last && trailers.is_none();
        let ends_with_head = ends_with_data && data.is_empty() && self.head.is_some();
        let sender = self.sender(ends_with_head)?;
        if !data.is_empty() || (ends_with_data && !ends_with_head) {
            sender.send_data(data, ends_with_data).map_err(broken)?;
        }
        if let Some(trailers) = trailers {
            sender.send_trailers(trailers.to_header_map()).map_err(broken)?;
        }
        self.has_sent_all = is_last;
        self.note_queued();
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
        self.body.poll_read(cx).map_err(|_| ReadError::Broken)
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
        let _ = self.body.receive(cx);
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

    fn flush_without_waiting(&mut self) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
        self.is_unattended = true;
    }

    fn discard_body(&mut self) {
        self.body.stream = None;
        self.body.received = BytesMut::new();
    }

    fn poll_disconnect(&mut self, cx: &mut Context<'_>, _: Phase) -> Poll<()> {
        if self.body.receive(cx).is_err() {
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
        let end = match (self.has_sent_all, self.written.is_none()) {
            (true, true) if self.body.has_ended => StreamEnd::Whole,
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

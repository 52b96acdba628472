//! This speaks HTTP/2 to an instance.
//!
//! The request takes its place on a connection at the first flush, when it is known how much of its body has come.

mod head;
mod stream;

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub use head::http2_target;

use super::{Upstream, UpstreamError};
use crate::message::{BadResponse, Piece, RequestHead, ResponseHead};
use crate::transport::{BodyStream, Http2Connection, Http2Destination, ReadError, Wire};
use stream::InstanceStream;

/// Only a request that has arrived whole, and is within these sizes, shares its connection. The bodies of a whole
/// batch then fit in the smallest window that a connection has, so one that the instance leaves unread stalls no other.
const SMALL_BODY_BYTES: usize = 2 * 1024;
/// Some servers close the connection at a head that they find too large.
const SMALL_HEAD_BYTES: usize = 4 * 1024;

pub struct Http2Instance<'a> {
    request: &'a RequestHead,
    destination: Http2Destination,
    stage: Stage,
    /// This part of the request's body has yet to be queued on the stream.
    piece: Option<Piece>,
}

enum Stage {
    Unsent,
    Connecting(BoxFuture<'static, io::Result<Http2Connection>>),
    Sent(InstanceStream),
    Failed(UpstreamError),
}

impl<'a> Http2Instance<'a> {
    pub fn new(destination: Http2Destination, request: &'a RequestHead) -> Self {
        Self { request, destination, stage: Stage::Unsent, piece: None }
    }

    fn is_small(&self) -> bool {
        self.request.target.len() + self.request.fields.wire_bytes() <= SMALL_HEAD_BYTES
            && self.piece.as_ref().is_some_and(is_short_body)
    }

    /// Has the head queued on a connection, unless that has been done.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let batch = match &mut self.stage {
            Stage::Sent(_) | Stage::Failed(_) => return Poll::Ready(()),
            Stage::Unsent => {
                let Some(batch) = self.destination.find_place(self.is_small()) else {
                    let connecting = Http2Connection::open(self.destination.address);
                    self.stage = Stage::Connecting(connecting.boxed());
                    return self.poll_send(cx);
                };
                Ok(batch)
            }
            Stage::Connecting(connecting) => match ready!(connecting.poll_unpin(cx)) {
                Ok(connection) => Ok(self.destination.begin_batch(connection, self.is_small())),
                Err(cause) => Err(UpstreamError::NotConnected {
                    was_refused: cause.kind() == ErrorKind::ConnectionRefused,
                }),
            },
        };
        let stream = batch.and_then(|batch| {
            let unfit = UpstreamError::BadResponse(BadResponse("a request unfit for HTTP/2"));
            let request = head::encode_request(self.request).ok_or(unfit)?;
            let short_body = self.piece.take_if(|piece| is_short_body(piece));
            InstanceStream::open(batch, request, short_body.map(|piece| piece.data))
        });
        self.stage = stream.map_or_else(Stage::Failed, Stage::Sent);
        Poll::Ready(())
    }
}

/// Says whether a body's first piece is all of it, and is small.
fn is_short_body(piece: &Piece) -> bool {
    piece.is_last && piece.trailers.is_none() && piece.data.len() <= SMALL_BODY_BYTES
}

impl BodyStream for Http2Instance<'_> {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        match &mut self.stage {
            Stage::Sent(stream) => stream.poll_read(cx),
            _ => Poll::Ready(Err(ReadError::Broken)),
        }
    }

    fn write(&mut self, piece: Piece) {
        self.piece = Some(piece);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx));
        match &mut self.stage {
            Stage::Sent(stream) => stream.poll_write(&mut self.piece, cx),
            _ => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        None
    }
}

impl Upstream for Http2Instance<'_> {
    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, UpstreamError>> {
        match &mut self.stage {
            Stage::Sent(stream) => stream.poll_head(cx),
            Stage::Failed(error) => Poll::Ready(Err(*error)),
            // The flush that is under way wakes the exchange.
            Stage::Unsent | Stage::Connecting(_) => Poll::Pending,
        }
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.stage {
            Stage::Sent(stream) => stream.poll_reset(cx),
            _ => Poll::Ready(()),
        }
    }

    fn may_return_request(&self) -> bool {
        true
    }

    fn keeps_alive(&self) -> bool {
        false
    }

    fn into_wire(self) -> Option<Wire> {
        None
    }
}

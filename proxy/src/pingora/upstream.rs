//! This is one request in `ProxyHttp`, as the exchange sees it.

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::channel::{Channel, SharedChannel};
use crate::message::{BadResponse, Piece, ResponseHead};
use crate::relay::{Upstream, UpstreamError};
use crate::transport::{BodyStream, ReadError, Reservation, Wire};

pub struct ProxyHttpUpstream {
    /// This is Pingora's work on the request, until that has ended. Dropping it cancels the
    /// request.
    forwarding: Option<BoxFuture<'static, ()>>,
    channel: SharedChannel,
    is_body_empty: bool,
    has_request_ended: bool,
    _window: Option<Reservation>,
}

impl ProxyHttpUpstream {
    pub(super) fn new(
        forwarding: BoxFuture<'static, ()>,
        channel: SharedChannel,
        is_body_empty: bool,
    ) -> Self {
        let forwarding = Some(forwarding);
        Self { forwarding, channel, is_body_empty, has_request_ended: false, _window: None }
    }

    pub(super) fn with_window(self, _window: Option<Reservation>) -> Self {
        Self { _window, ..self }
    }

    /// Lets Pingora do all that it can, and sends what it has written to an HTTP/1 instance.
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.forwarding.take_if(|forwarding| forwarding.poll_unpin(cx).is_ready());
        let mut channel = self.channel.lock();
        channel
            .connection
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |connection| connection.poll_flush(cx))
    }

    /// Waits until `take` finds something of the response. Returns nothing if no more will come.
    fn poll_response<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Channel) -> Option<T>,
    ) -> Poll<Option<T>> {
        if !self.channel.lock().has_untaken_response() {
            let _ = self.drive(cx);
        }
        match take(&mut self.channel.lock()) {
            None if self.forwarding.is_some() => Poll::Pending,
            taken => Poll::Ready(taken),
        }
    }
}

impl BodyStream for ProxyHttpUpstream {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        self.poll_response(cx, |channel| channel.pieces.pop_front())
            .map(|piece| piece.ok_or(ReadError::Broken))
    }

    fn write(&mut self, piece: Piece) {
        self.has_request_ended = piece.is_last;
        // Pingora does not ask for a body that is known to be empty.
        if !self.is_body_empty {
            self.channel.lock().request_piece = Some(piece);
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.drive(cx))?;
        let channel = self.channel.lock();
        let is_taken = channel.request_piece.is_none();
        if self.forwarding.is_none() {
            let is_whole = is_taken && self.has_request_ended;
            return Poll::Ready(is_whole.then_some(()).ok_or(ErrorKind::BrokenPipe.into()));
        }
        // Once both messages have ended, only Pingora's own end shows that it has sent everything.
        let is_finishing = self.has_request_ended && channel.has_response_ended;
        if is_taken && !is_finishing { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        None
    }
}

impl Upstream for ProxyHttpUpstream {
    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, UpstreamError>> {
        let head = ready!(self.poll_response(cx, |channel| channel.heads.pop_front()));
        let mut channel = self.channel.lock();
        if let Some((head, connection)) = head.as_ref().zip(channel.connection.as_mut()) {
            connection.note_head(head);
        }
        let no_answer = UpstreamError::BadResponse(BadResponse("no answer"));
        Poll::Ready(head.ok_or(channel.error.unwrap_or(no_answer)))
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.channel.lock().connection {
            Some(connection) => connection.poll_closed(cx),
            // When Pingora gives up on the request, the next flush fails.
            None => Poll::Pending,
        }
    }

    fn may_return_request(&self) -> bool {
        self.channel.lock().connection.is_none()
    }

    fn keeps_alive(&self) -> bool {
        self.channel.lock().connection.as_ref().is_some_and(|connection| connection.is_reusable)
    }

    fn into_wire(self) -> Option<Wire> {
        self.channel.lock().connection.take().map(|connection| connection.wire)
    }
}

//! This is one request's stream to an HTTP/2 instance.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::ResponseFuture;
use h2::{Reason, SendStream};

use super::head::decode_response;
use crate::message::{BadResponse, Piece, ResponseHead};
use crate::relay::UpstreamError;
use crate::transport::{Batch, Http2Body, ReadError, send_piece};

pub struct InstanceStream {
    sender: SendStream<Bytes>,
    has_sent_all: bool,
    response: Response,
    /// This comes last, so that the stream is gone by the time that its connection is lent again.
    batch: Arc<Batch>,
}

enum Response {
    Awaited(ResponseFuture),
    Body(Http2Body),
    /// The instance has ended the stream, or its connection, without an answer.
    Failed,
}

impl InstanceStream {
    /// A stream has no room until its head has been written. A `short_body` does not wait for that, and leaves with
    /// the head.
    pub fn open(
        batch: Arc<Batch>,
        request: http::Request<()>,
        short_body: Option<Bytes>,
    ) -> Result<Self, UpstreamError> {
        let is_empty = short_body.as_ref().is_some_and(Bytes::is_empty);
        let (response, mut sender) =
            batch.send(request, is_empty).ok_or(UpstreamError::NotProcessed)?;
        let has_sent_all =
            is_empty || short_body.is_some_and(|body| sender.send_data(body, true).is_ok());
        Ok(Self { sender, has_sent_all, response: Response::Awaited(response), batch })
    }

    /// Queues the `piece` as far as the instance's window has room, since `h2` would take any amount.
    pub fn poll_write(
        &mut self,
        piece: &mut Option<Piece>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        // The exchange flushes in every turn, and so also while the client is not taking the response.
        if let Response::Body(body) = &mut self.response {
            body.receive(cx);
        }
        while let Some(Piece { data, .. }) = piece {
            self.sender.reserve_capacity(data.len());
            let room = self.sender.capacity();
            if room >= data.len() {
                self.send(piece.take().unwrap_or_default())?;
            } else if room > 0 {
                self.send(Piece::partial(data.split_to(room)))?;
            } else if !matches!(ready!(self.sender.poll_capacity(cx)), Some(Ok(_))) {
                return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, piece: Piece) -> io::Result<()> {
        let is_last = piece.is_last;
        send_piece(&mut self.sender, piece)?;
        self.has_sent_all = is_last;
        Ok(())
    }

    pub fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, UpstreamError>> {
        let Response::Awaited(response) = &mut self.response else {
            return Poll::Ready(Err(UpstreamError::BadResponse(BadResponse("no answer"))));
        };
        let head = match ready!(response.poll_informational(cx)) {
            Some(interim) => interim.map(|interim| interim.into_parts().0),
            None => ready!(response.poll_unpin(cx)).map(|response| {
                let (head, body) = response.into_parts();
                self.response = Response::Body(Http2Body::new(body));
                head
            }),
        };
        Poll::Ready(match head {
            Ok(head) => decode_response(&head).map_err(UpstreamError::BadResponse),
            Err(cause) => {
                self.response = Response::Failed;
                Err(UpstreamError::of_http2(&cause))
            }
        })
    }

    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        match &mut self.response {
            Response::Body(body) => body.poll_read(cx),
            _ => Poll::Ready(Err(ReadError::Broken)),
        }
    }

    pub fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.sender.poll_reset(cx).map(drop)
    }
}

impl Drop for InstanceStream {
    fn drop(&mut self) {
        let has_ended = match &self.response {
            Response::Awaited(_) => false,
            Response::Body(body) => body.has_ended() && self.has_sent_all,
            Response::Failed => true,
        };
        if !has_ended {
            self.sender.send_reset(Reason::CANCEL);
            self.batch.note_cancellation();
        }
    }
}

//! This is the pump for a request's body.

use std::task::{Context, Poll};

use bytes::BytesMut;

use super::transfer::{Transfer, poll_transfer};
use super::{Failure, Upstream};
use crate::downstream::Downstream;
use crate::message::{Piece, RequestHead};
use crate::policy::deadlines::ExchangeDeadlines;
use crate::policy::{Refusal, RequestContext, headers};
use crate::transport::ReadError;

/// At most this much of a body is kept in case the instance turns the request away unprocessed. It
/// is more than an instance's usual window lets through before that has looked at the head.
const MAX_REPLAY_BYTES: usize = 384 * 1024;

/// An upload outlives an attempt, so that a request which was not delivered can be offered again.
pub struct Upload {
    bytes: u64,
    /// The client has been read to the end of its body.
    has_ended: bool,
    /// The client has yet to be told to send its body.
    owes_continue: bool,
    replay: Replay,
    attempt: Attempt,
}

/// This keeps what has been read of the body, for another attempt.
enum Replay {
    Nothing,
    Kept(BytesMut, Box<Piece>),
    Lost,
}

#[derive(Default)]
struct Attempt {
    /// A piece, or else the head alone, has been given to the instance to flush.
    has_begun: bool,
    is_abandoned: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum UploadStatus {
    AwaitingClient,
    AwaitingInstance,
    Sent,
    /// The instance has stopped reading. It may still have answered.
    Abandoned,
}

impl Upload {
    pub fn new(request: &RequestHead) -> Self {
        Self {
            bytes: 0,
            has_ended: false,
            owes_continue: request.expects_continue,
            replay: Replay::Nothing,
            attempt: Attempt::default(),
        }
    }

    pub fn can_be_repeated(&self) -> bool {
        !matches!(self.replay, Replay::Lost)
    }

    /// Says whether the client is now to be sent `100 Continue`.
    pub(super) fn take_continue(&mut self) -> bool {
        std::mem::take(&mut self.owes_continue)
    }

    /// Begins an attempt with all that earlier ones have read.
    pub(super) fn begin(&mut self, instance: &mut impl Upstream) {
        self.attempt = Attempt::default();
        if let Replay::Kept(data, latest) = &self.replay {
            instance.write(Piece { data: data.clone().freeze(), ..Piece::clone(latest) });
            self.attempt.has_begun = true;
        }
        if !instance.may_return_request() {
            self.commit();
        }
    }

    /// The request has been delivered, so it will never be sent again.
    pub(super) fn commit(&mut self) {
        self.replay = Replay::Lost;
    }

    pub(super) fn poll(
        &mut self,
        context: &RequestContext,
        deadlines: &mut ExchangeDeadlines,
        client: &mut impl Downstream,
        instance: &mut impl Upstream,
        cx: &mut Context<'_>,
    ) -> Result<UploadStatus, Failure> {
        while !self.attempt.is_abandoned {
            // The head waits for what has come of the body, so that they leave in one packet.
            let has_begun = std::mem::replace(&mut self.attempt.has_begun, true);
            if has_begun {
                match instance.poll_flush(cx) {
                    Poll::Ready(Ok(())) if self.has_ended => return Ok(UploadStatus::Sent),
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(_)) => break,
                    Poll::Pending => return Ok(UploadStatus::AwaitingInstance),
                }
            }
            match poll_transfer(client, instance, cx) {
                Poll::Ready(Ok(transfer)) => {
                    deadlines.note_body_progress();
                    instance.write(self.check(transfer, context)?);
                }
                Poll::Ready(Err(ReadError::Broken)) => return Err(Failure::ClientLeft),
                Poll::Ready(Err(ReadError::Malformed(cause))) => {
                    return Err(Refusal::Malformed(cause).into());
                }
                Poll::Pending if has_begun => {
                    deadlines.await_body();
                    return Ok(UploadStatus::AwaitingClient);
                }
                Poll::Pending => {}
            }
        }
        self.attempt.is_abandoned = true;
        deadlines.note_body_progress();
        Ok(UploadStatus::Abandoned)
    }

    /// A body that passes the limit is broken off, so the instance never sees it end.
    fn check(&mut self, transfer: Transfer, context: &RequestContext) -> Result<Piece, Refusal> {
        let Transfer { mut piece, length } = transfer;
        self.bytes += length as u64;
        if self.bytes > context.max_body_bytes() {
            return Err(Refusal::BodyTooLarge);
        }
        self.has_ended = piece.is_last;
        headers::filter_trailers(&mut piece, context);
        self.replay.keep(&piece);
        Ok(piece)
    }
}

impl Replay {
    fn keep(&mut self, piece: &Piece) {
        let mut data = match std::mem::replace(self, Self::Lost) {
            Self::Nothing => BytesMut::new(),
            Self::Kept(data, _) => data,
            Self::Lost => return,
        };
        if data.len() + piece.data.len() <= MAX_REPLAY_BYTES {
            data.extend_from_slice(&piece.data);
            let ending = Piece { data: Default::default(), ..piece.clone() };
            *self = Self::Kept(data, Box::new(ending));
        }
    }
}

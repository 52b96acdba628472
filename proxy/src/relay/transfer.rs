//! This takes the next part of a body, in either direction.

use std::task::{Context, Poll, ready};

use tokio::task::coop;

use crate::message::Piece;
use crate::transport::{BodyStream, ReadError};

/// A transfer is a part of a body, whose piece is yet to be written to the sink.
pub struct Transfer {
    pub piece: Piece,
    /// The part has this many bytes of content. Those that the kernel has moved are not in the
    /// piece, and follow it.
    pub length: usize,
}

impl From<Piece> for Transfer {
    fn from(piece: Piece) -> Self {
        Self { length: piece.data.len(), piece }
    }
}

/// Has the kernel move the next part from `source` to `sink` where it can, and otherwise reads it.
pub fn poll_transfer(
    source: &mut impl BodyStream,
    sink: &mut impl BodyStream,
    cx: &mut Context<'_>,
) -> Poll<Result<Transfer, ReadError>> {
    if let Some((source, sink)) = source.wire().zip(sink.wire())
        && source.can_splice_to(sink)
    {
        // Tokio does not see a splice, so it is told, or one fast body would have the thread to itself.
        let turn = ready!(coop::poll_proceed(cx));
        if let Some((piece, length)) = source.splice_to(sink) {
            turn.made_progress();
            return Poll::Ready(Ok(Transfer { piece, length }));
        }
    }
    source.poll_read(cx).map_ok(Transfer::from)
}

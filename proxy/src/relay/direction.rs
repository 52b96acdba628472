//! This carries bytes one way, as they are, and passes a close on as a half-close.

use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::task::coop;

use crate::message::Piece;
use crate::transport::{BodyStream, Wire};

/// After this much in one read, more is likely to be waiting, and is better moved without a copy.
const BULK_BYTES: usize = 32 * 1024;

#[derive(Default)]
pub struct Direction {
    /// This many bytes have been read since the count was last taken.
    pub moved: usize,
    /// The source has broken, which is passed on like a close.
    pub has_failed: bool,
    has_ended: bool,
    is_bulk: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DirectionStatus {
    Reading,
    Writing,
    Closed,
    SinkFailed,
}

impl Direction {
    /// `inspect` sees every byte. Without it, bulk stays in the kernel.
    #[inline]
    pub fn poll(
        &mut self,
        source: &mut Wire,
        sink: &mut Wire,
        mut inspect: Option<impl FnMut(&[u8])>,
        cx: &mut Context<'_>,
    ) -> DirectionStatus {
        loop {
            match sink.poll_flush(cx) {
                Poll::Ready(Ok(())) if self.has_ended => return DirectionStatus::Closed,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => return DirectionStatus::SinkFailed,
                Poll::Pending => return DirectionStatus::Writing,
            }
            if self.is_bulk && inspect.is_none() {
                // Tokio does not see a splice, and so could not make a fast sender take turns with others.
                let Poll::Ready(turn) = coop::poll_proceed(cx) else {
                    return DirectionStatus::Reading;
                };
                turn.made_progress();
                if let Some(count) = source.splice_tunnel_to(sink) {
                    self.note(count);
                    continue;
                }
            }
            let inspect = |bytes: &[u8]| inspect.iter_mut().for_each(|inspect| inspect(bytes));
            match source.poll_pass_to(sink, inspect, cx) {
                Poll::Ready(Ok(count @ 1..)) => self.note(count),
                Poll::Ready(end) => {
                    self.has_ended = true;
                    self.has_failed = end.is_err();
                    sink.write(Piece::last(Bytes::new(), None));
                }
                Poll::Pending => return DirectionStatus::Reading,
            }
        }
    }

    fn note(&mut self, count: usize) {
        self.moved += count;
        self.is_bulk = count >= BULK_BYTES;
    }
}

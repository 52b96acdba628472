//! Carrying bytes both ways, as they are, after a switch of protocols.
//!
//! A close is passed on as a half-close, and the other direction goes on for as long as it moves.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::time::{Instant, Sleep};

use super::Failure;
use crate::clock;
use crate::downstream::{Downstream, Phase};
use crate::message::Piece;
use crate::policy::RequestContext;
use crate::policy::deadlines::CLOSED_TUNNEL_GRACE;
use crate::transport::{BodyStream, Wire};

#[derive(Default)]
struct Direction {
    /// The bytes that have been read since this was last taken.
    moved: usize,
    has_ended: bool,
    /// Its source has broken, which is passed on like a close.
    has_failed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Reading,
    Writing,
    Closed,
    SinkFailed,
}

impl Direction {
    fn poll(&mut self, source: &mut Wire, sink: &mut Wire, cx: &mut Context<'_>) -> Status {
        loop {
            match sink.poll_flush(cx) {
                Poll::Ready(Ok(())) if self.has_ended => return Status::Closed,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => return Status::SinkFailed,
                Poll::Pending => return Status::Writing,
            }
            let Poll::Ready(read) = source.poll_read(cx) else { return Status::Reading };
            self.has_failed = read.is_err();
            let piece = read.unwrap_or_else(|_| Piece::last(Bytes::new(), None));
            self.moved += piece.data.len();
            self.has_ended = piece.is_last;
            sink.write(piece);
        }
    }
}

/// Ends when both directions have, when the client has gone, or when a half-closed tunnel stays quiet.
pub async fn run(
    context: &mut RequestContext,
    client: &mut impl Downstream,
    mut instance: Wire,
    mut timer: Pin<&mut Sleep>,
) -> Result<(), Failure> {
    client.wire().ok_or(Failure::ClientLeft)?.become_tunnel();
    instance.become_tunnel();
    let (mut up, mut down) = (Direction::default(), Direction::default());
    let mut quiet_since = None;
    poll_fn(|cx| {
        let wire = client.wire().ok_or(Failure::ClientLeft)?;
        let up_status = up.poll(wire, &mut instance, cx);
        let down_status = down.poll(&mut instance, wire, cx);
        context.note_response_bytes(down.moved);
        if std::mem::take(&mut up.moved) + std::mem::take(&mut down.moved) > 0 {
            quiet_since = None;
        }
        if up.has_failed
            || down_status == Status::SinkFailed
            || (up_status == Status::Writing
                && client.poll_disconnect(cx, Phase::Forwarded).is_ready())
        {
            return Poll::Ready(Err(Failure::ClientLeft));
        }
        let grace = match (up_status, down_status) {
            (Status::Closed | Status::SinkFailed, Status::Closed) => return Poll::Ready(Ok(())),
            (Status::Reading, Status::Closed) => CLOSED_TUNNEL_GRACE,
            (_, Status::Closed) | (Status::Closed | Status::SinkFailed, Status::Reading) => {
                context.gateway.stall_timeout()
            }
            _ => return Poll::Pending,
        };
        let deadline = *quiet_since.get_or_insert_with(Instant::now) + grace;
        clock::poll_until(timer.as_mut(), deadline, cx).map(Ok)
    })
    .await
}

//! This carries bytes both ways, as they are, after a switch of protocols.
//!
//! A close is passed on as a half-close, and the other direction goes on for as long as it moves.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::time::{Instant, sleep};

use super::direction::{Direction, DirectionStatus};
use crate::clock;
use crate::downstream::{Downstream, Http1Client, Phase};
use crate::policy::deadlines::CLOSED_TUNNEL_GRACE;
use crate::policy::{RequestContext, streams};
use crate::transport::Wire;

/// A tunnel is a request whose instance has switched protocols. It keeps its context, and so its place.
pub struct Tunnel {
    context: Box<RequestContext>,
    instance: Box<Wire>,
}

impl Tunnel {
    pub fn new(context: Box<RequestContext>, instance: Box<Wire>) -> Self {
        Self { context, instance }
    }

    /// Ends when both directions have, when the client has gone, or when a half-closed tunnel stays
    /// quiet. The client's connection is then closed.
    pub async fn run(mut self, mut client: Http1Client) {
        self.carry(&mut client).await;
        drop(self);
        client.close().await;
    }

    async fn carry(&mut self, client: &mut Http1Client) {
        let Self { context, instance } = self;
        client.wire_mut().become_tunnel();
        instance.become_tunnel();
        let mut up = Direction::default();
        let mut down = Direction::default();
        let mut quiet_since = None;
        let mut timer = pin!(sleep(CLOSED_TUNNEL_GRACE));
        poll_fn(|cx| {
            let inspect = |bytes: &[u8]| context.note_message(|| streams::is_ping(bytes));
            let up_status = up.poll(client.wire_mut(), instance, Some(inspect), cx);
            let down_status = down.poll(instance, client.wire_mut(), Some(inspect), cx);
            context.note_response_bytes(down.moved);
            if std::mem::take(&mut up.moved) + std::mem::take(&mut down.moved) > 0 {
                quiet_since = None;
            }
            if up.has_failed
                || down_status == DirectionStatus::SinkFailed
                || (up_status == DirectionStatus::Writing
                    && client.poll_disconnect(cx, Phase::Forwarded).is_ready())
            {
                return Poll::Ready(());
            }
            let grace = match (up_status, down_status) {
                (
                    DirectionStatus::Closed | DirectionStatus::SinkFailed,
                    DirectionStatus::Closed,
                ) => return Poll::Ready(()),
                (DirectionStatus::Reading, DirectionStatus::Closed) => CLOSED_TUNNEL_GRACE,
                (_, DirectionStatus::Closed)
                | (
                    DirectionStatus::Closed | DirectionStatus::SinkFailed,
                    DirectionStatus::Reading,
                ) => context.gateway.stall_timeout(),
                _ => return Poll::Pending,
            };
            let deadline = *quiet_since.get_or_insert_with(Instant::now) + grace;
            clock::poll_until(timer.as_mut(), deadline, cx)
        })
        .await
    }
}

//! This carries a TCP connection's bytes both ways, and chooses the moment to close one that is in the way.
//!
//! A connection is dismissed when its instance leaves the snapshot, or when the gateway is about to exit. It is then
//! closed as soon as it is at rest. One that never is lasts until the drain limit.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rouse_shared::postgres;
use tokio::time::{Instant, sleep};

use super::transactions::Transactions;
use crate::clock;
use crate::policy::ConnectionContext;
use crate::relay::{Direction, DirectionStatus};
use crate::transport::Wire;

/// A connection of which one side has closed may be silent for this long.
const HALF_CLOSED_LIMIT: Duration = Duration::from_secs(600);
/// If the instance had the last word this long ago, the client is taken to be waiting for nothing.
const ANSWERED_GRACE: Duration = Duration::from_secs(5);
/// Between two transactions, a session is closed after this much silence. A client that is in the middle of a request
/// of its own sends its next query sooner.
const BETWEEN_TRANSACTIONS: Duration = Duration::from_secs(1);
/// A session that is never silent for that long is closed between two transactions, this long after its dismissal.
const BUSY_SESSION_GRACE: Duration = Duration::from_secs(5);
/// PostgreSQL gives this SQLSTATE when it shuts down, and pools connect again on it.
const ADMIN_SHUTDOWN: &str = "57P01";

/// This is how much the gateway can tell of what a connection is doing.
pub enum Dialect {
    Unknown,
    Postgres(Transactions),
    /// A transaction may be open at any time.
    PostgresInTls,
}

pub struct Session {
    context: ConnectionContext,
    client: Wire,
    instance: Wire,
    dialect: Dialect,
    up: Direction,
    down: Direction,
    /// These are the statuses of those two directions.
    statuses: [DirectionStatus; 2],
    last_moved: Instant,
    has_client_spoken_last: bool,
    dismissed_at: Option<Instant>,
}

impl Session {
    /// What has been read of the client already is in its wire, and is sent first.
    pub fn new(
        context: ConnectionContext,
        mut client: Wire,
        mut instance: Wire,
        dialect: Dialect,
    ) -> Self {
        client.become_tunnel();
        instance.become_tunnel();
        Self {
            context,
            client,
            instance,
            dialect,
            up: Direction::default(),
            down: Direction::default(),
            statuses: [DirectionStatus::Reading; 2],
            last_moved: Instant::now(),
            has_client_spoken_last: false,
            dismissed_at: None,
        }
    }

    pub async fn run(&mut self) {
        let service = self.context.service.clone();
        let mut dismissal = pin!(service.dismissals.notified());
        let mut timer = pin!(sleep(HALF_CLOSED_LIMIT));
        poll_fn(|cx| {
            if self.poll_carry(cx).is_ready() {
                return Poll::Ready(());
            }
            while dismissal.as_mut().poll(cx).is_ready() {
                dismissal.set(service.dismissals.notified());
            }
            let is_dismissed = self.context.is_dismissed();
            self.dismissed_at =
                is_dismissed.then(|| self.dismissed_at.unwrap_or_else(Instant::now));
            let Some(deadline) = self.closes_at() else { return Poll::Pending };
            clock::poll_until(timer.as_mut(), deadline, cx).map(|()| self.say_goodbye())
        })
        .await;
    }

    /// This is ready when nothing more can pass.
    fn poll_carry(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        use DirectionStatus::{Closed, SinkFailed};
        let Self { client, instance, dialect, up, down, .. } = self;
        let from_client =
            dialect.transactions().map(|seen| |bytes: &[u8]| seen.on_client_bytes(bytes));
        let up_status = up.poll(client, instance, from_client, cx);
        let from_server =
            dialect.transactions().map(|seen| |bytes: &[u8]| seen.on_server_bytes(bytes));
        let down_status = down.poll(instance, client, from_server, cx);
        self.statuses = [up_status, down_status];
        self.note_progress();

        let has_ended = match self.statuses {
            [_, SinkFailed] | [Closed | SinkFailed, Closed] => true,
            // PostgreSQL has no use for a half-close, and a reset means that nobody is reading either.
            [_, Closed] => self.down.has_failed || !matches!(self.dialect, Dialect::Unknown),
            [Closed | SinkFailed, _] => self.up.has_failed,
            _ => false,
        };
        if has_ended { Poll::Ready(()) } else { Poll::Pending }
    }

    fn note_progress(&mut self) {
        let sent = std::mem::take(&mut self.up.moved);
        let received = std::mem::take(&mut self.down.moved);
        let transactions = self.dialect.transactions();
        // A receiver that has yet to take its bytes is not silent, however long it needs.
        let is_delivering = self.statuses.contains(&DirectionStatus::Writing);
        self.context
            .set_working(is_delivering || transactions.as_ref().is_some_and(|seen| seen.is_open()));
        if sent + received == 0 {
            return;
        }
        self.last_moved = Instant::now();
        self.has_client_spoken_last = received == 0;
        self.context.note_instance_bytes(received);
        // A pool that closes its connections must not keep the database awake by saying so.
        if !transactions.is_some_and(|seen| seen.has_client_left()) {
            self.context.note_activity(self.last_moved);
        }
    }

    /// Returns when the gateway will close the connection, unless something moves before.
    fn closes_at(&self) -> Option<Instant> {
        let is_open =
            |status| matches!(status, DirectionStatus::Reading | DirectionStatus::Writing);
        let is_half_closed = !self.statuses.into_iter().all(is_open);
        let is_delivering = self.statuses.contains(&DirectionStatus::Writing);
        let at_rest = self.dismissed_at.and_then(|dismissed_at| self.is_at_rest_from(dismissed_at));
        let abandoned = is_half_closed.then(|| self.last_moved + HALF_CLOSED_LIMIT);
        at_rest.filter(|_| !is_delivering).into_iter().chain(abandoned).min()
    }

    fn is_at_rest_from(&self, dismissed_at: Instant) -> Option<Instant> {
        match &self.dialect {
            Dialect::Unknown => {
                let answered = (!self.has_client_spoken_last).then_some(ANSWERED_GRACE);
                let silence = answered.into_iter().chain(self.context.silence_limit()).min()?;
                Some(self.last_moved + silence)
            }
            Dialect::Postgres(transactions) if !transactions.is_open() => Some(
                (self.last_moved + BETWEEN_TRANSACTIONS).min(dismissed_at + BUSY_SESSION_GRACE),
            ),
            Dialect::Postgres(_) | Dialect::PostgresInTls => None,
        }
    }

    fn say_goodbye(&mut self) {
        if self.dialect.transactions().is_some_and(|seen| !seen.is_open()) {
            let message = "the gateway has closed this idle connection; connect again";
            let _ = self.client.socket.try_send(&postgres::fatal_error(ADMIN_SHUTDOWN, message));
        }
    }
}

impl Dialect {
    fn transactions(&mut self) -> Option<&mut Transactions> {
        match self {
            Self::Postgres(transactions) => Some(transactions),
            Self::Unknown | Self::PostgresInTls => None,
        }
    }
}

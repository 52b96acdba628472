//! This is the time of one plan, and when the next plan is due.

use std::task::Poll;
use std::time::{Duration, Instant};

/// Rules poll their deadlines here. As with a future, a poll that is pending asks to be run again,
/// so a rule that depends on time cannot forget to.
pub struct Alarm {
    pub now: Instant,
    /// This is the nearest deadline that was polled and is still to come.
    pub next: Option<Instant>,
}

impl Alarm {
    pub fn at(now: Instant) -> Self {
        Self { now, next: None }
    }

    pub fn poll(&mut self, deadline: Instant) -> Poll<()> {
        if deadline <= self.now {
            return Poll::Ready(());
        }
        self.wake_at(deadline);
        Poll::Pending
    }

    /// Polls something that is due every `period`, and moves `due` on each time that it is.
    pub fn poll_periodic(&mut self, due: &mut Instant, period: Duration) -> Poll<()> {
        let outcome = self.poll(*due);
        if outcome.is_ready() {
            *due = self.now + period;
            self.wake_at(*due);
        }
        outcome
    }

    pub fn wake_at(&mut self, deadline: Instant) {
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
    }
}

//! This is time as one number, so that it fits in an atomic; and deadlines that cost little to
//! move.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Returns the microseconds since the process began, counted from 1 so that 0 can mean "never".
pub fn micros(at: Instant) -> u64 {
    at.saturating_duration_since(*START).as_micros() as u64 + 1
}

pub fn now() -> u64 {
    micros(Instant::now())
}

/// Waits until `deadline` with a timer that serves one wait after another. Setting a timer takes a
/// lock, so it is left to go off too early, and is set only then or if it would go off too late.
pub fn poll_until(mut timer: Pin<&mut Sleep>, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
    if timer.deadline() > deadline {
        timer.as_mut().reset(deadline);
    }
    while timer.as_mut().poll(cx).is_ready() {
        if timer.deadline() == deadline {
            return Poll::Ready(());
        }
        timer.as_mut().reset(deadline);
    }
    Poll::Pending
}

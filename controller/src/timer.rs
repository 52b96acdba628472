//! These are ways to wait that Tokio does not have.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until, timeout_at};

const FINE_BELOW: Duration = Duration::from_millis(5);

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Waits for inputs, and adds at most `most` to `batch`; or none, if the deadline comes first.
pub async fn receive<T>(
    inputs: &mut UnboundedReceiver<T>,
    batch: &mut Vec<T>,
    most: usize,
    deadline: Option<Instant>,
) {
    let received = inputs.recv_many(batch, most);
    match deadline {
        Some(deadline) => {
            let _ = timeout_at(deadline, received).await;
        }
        None => {
            received.await;
        }
    }
}

/// Waits for the next whole multiple of `period`. Waking the process costs more than most of the chores
/// that every instance has, so they all wake it together.
pub async fn next(period: Duration) {
    let periods = START.elapsed().as_nanos() / period.as_nanos().max(1) + 1;
    sleep_until(*START + Duration::from_nanos_u128(periods * period.as_nanos())).await;
}

/// Sleeps for a short time precisely. Tokio rounds every sleep up to its next millisecond but one,
/// which is more than a wake can spare.
pub async fn pause(length: Duration) {
    if length >= FINE_BELOW || finely(length).await.is_err() {
        tokio::time::sleep(length).await;
    }
}

async fn finely(length: Duration) -> io::Result<()> {
    let timer =
        timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
    // Zero would turn it off.
    let it_value = Timespec { tv_sec: 0, tv_nsec: length.subsec_nanos().max(1).into() };
    timerfd_settime(
        &timer,
        TimerfdTimerFlags::empty(),
        &Itimerspec { it_interval: Timespec::default(), it_value },
    )?;
    pipe::Receiver::from_owned_fd_unchecked(timer)?.readable().await
}

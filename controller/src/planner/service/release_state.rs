//! This is a release, and how its starts have gone.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use rouse_shared::config::{Release, ReleaseId};

use crate::backoff;
use crate::planner::alarm::Alarm;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// An instance that served this long was not in a crash loop.
pub const STABLE_AFTER: Duration = Duration::from_secs(10);

pub struct ReleaseState {
    pub id: ReleaseId,
    pub release: Arc<Release>,
    /// This counts the failures in a row.
    pub failures: u32,
    /// The last attempt ended before it was ready.
    pub cannot_start: bool,
    retry_at: Option<Instant>,
}

impl ReleaseState {
    pub fn new(release: Arc<Release>) -> Self {
        Self { id: release.id(), release, failures: 0, cannot_start: false, retry_at: None }
    }

    pub fn is_backing_off(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|at| now < at)
    }

    /// This is ready once the release may be started again.
    pub fn poll_retry(&self, alarm: &mut Alarm) -> Poll<()> {
        self.retry_at.map_or(Poll::Ready(()), |at| alarm.poll(at))
    }

    /// Returns the pause before the next attempt.
    pub fn failed_to_start(&mut self, now: Instant) -> Duration {
        self.cannot_start = true;
        self.failures = self.failures.saturating_add(1);
        self.back_off(self.failures, now)
    }

    /// One crash is made good at once. Only crashes in quick succession back off.
    pub fn crashed(&mut self, served: Duration, now: Instant) -> Duration {
        let earlier = if served < STABLE_AFTER { self.failures } else { 0 };
        self.failures = earlier.saturating_add(1);
        self.back_off(earlier, now)
    }

    pub fn started(&mut self) {
        if self.cannot_start {
            self.reset_failures();
        }
    }

    pub fn retry_now(&mut self) {
        self.retry_at = None;
    }

    pub fn reset_failures(&mut self) {
        self.failures = 0;
        self.cannot_start = false;
        self.retry_at = None;
    }

    fn back_off(&mut self, step: u32, now: Instant) -> Duration {
        let pause = match step {
            0 => Duration::ZERO,
            step => backoff::doubled(FIRST_PAUSE, step - 1, LONGEST_PAUSE),
        };
        self.retry_at = Some(now + pause);
        pause
    }
}

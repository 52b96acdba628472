//! This says when the history is stored: soon after it has changed, and less often the larger it is.

use std::time::{Duration, Instant};

/// On average, no more than this is written.
const BYTES_PER_SECOND: f64 = 16384.0;

pub struct HistorySchedule {
    /// The platform stores nothing if this is `None`.
    least_delay: Option<Duration>,
    last_size: usize,
    due: Option<Instant>,
}

impl HistorySchedule {
    pub fn new(least_delay: Option<Duration>) -> Self {
        Self { least_delay, last_size: 0, due: None }
    }

    pub fn note_change(&mut self, now: Instant) {
        let for_size = Duration::from_secs_f64(self.last_size as f64 / BYTES_PER_SECOND);
        self.due = self.due.or(self.least_delay.map(|least| now + least.max(for_size)));
    }

    pub fn note_save(&mut self, size: usize) {
        self.last_size = size;
        self.due = None;
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}

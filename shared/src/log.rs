//! This counts the lines of a process's own log that were dropped because nothing took them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Both processes have a metric of this name and help.
pub const LOST_METRIC: (&str, &str) =
    ("rouse_log_lost_total", "Lines of this process's own log that could not be written.");

static LOST: AtomicU64 = AtomicU64::new(0);

pub fn count_lost_line() {
    LOST.fetch_add(1, Relaxed);
}

pub fn lost_lines() -> u64 {
    LOST.load(Relaxed)
}

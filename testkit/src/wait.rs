//! This waits for a condition.

use std::time::{Duration, Instant};

/// This is generous, because it only decides how soon a failure is reported.
pub const TIMEOUT: Duration = Duration::from_secs(40);

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_after(Duration::ZERO, what, holds);
}

/// Waits for something that Rouse may rightly put off for this long.
#[track_caller]
pub fn eventually_after(delay: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < delay + TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(40)),
        );
    }
}

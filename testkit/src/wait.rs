//! This waits for a condition.

use std::time::{Duration, Instant};

/// This is generous, because it only decides how soon a failure is reported.
pub const TIMEOUT: Duration = Duration::from_secs(40);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(40)),
        );
    }
}

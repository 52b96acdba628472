//! This is exponential back-off.

use std::time::Duration;

/// Returns the `first` pause doubled so many times, but at most the `longest`.
pub fn doubled(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times)).min(longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_doubles_up_to_the_longest_however_many_failures_there_have_been() {
        let pause = |times| doubled(Duration::from_secs(1), times, Duration::from_secs(5));
        assert_eq!([0, 1, 2, 3, u32::MAX].map(|times| pause(times).as_secs()), [1, 2, 4, 5, 5]);
    }
}

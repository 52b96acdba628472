//! This learns when a service's next request comes, so that it sleeps until just before.
//!
//! Whether the gaps between requests have a pattern, and which are outliers, is decided by the
//! hybrid histogram of Shahrad et al., "Serverless in the Wild" (USENIX ATC 2020). Its interval is
//! then narrowed to the gaps that were really seen, and used only if it would have paid.
//!
//! All times here are seconds from the end of the last request.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Older gaps are forgotten, so that a new rhythm takes over.
const MOST_GAPS: usize = 200;
/// One gap alone would pass for a pattern.
const LEAST_GAPS: usize = 10;
const BINS: usize = 240;
const BIN: f64 = 60.0;
const RANGE: f64 = BINS as f64 * BIN;

/// A forecast says when a service is awake while no request comes.
#[derive(Clone, Debug, PartialEq)]
pub struct Forecast {
    /// The service stays awake this long after a request, in place of its idle period.
    pub linger: f64,
    /// The service is awake again during this interval.
    pub expected: RangeInclusive<f64>,
}

/// Returns the shortest time that a service with this idle period lingers. Shorter gaps teach
/// nothing.
fn least_linger(idle: Duration) -> f64 {
    (idle.as_secs_f64() / 10.0).clamp(1.0, 30.0)
}

/// Learns a gap, and says whether it was worth keeping.
pub fn learn(gaps: &mut Vec<f64>, gap: Duration, idle: Duration) -> bool {
    let is_telling = gap.as_secs_f64() > least_linger(idle);
    if is_telling {
        gaps.push(gap.as_millis() as f64 / 1000.0);
        gaps.drain(..gaps.len().saturating_sub(MOST_GAPS));
    }
    is_telling
}

/// Returns a forecast only if it would have done clearly better than the idle period, on the gaps
/// so far.
pub fn forecast(gaps: &[f64], idle: Duration, start_takes: Duration) -> Option<Forecast> {
    let interval = histogram_interval(gaps);
    let mut usual: Vec<f64> =
        gaps.iter().copied().filter(|gap| interval.contains(gap)).chain([0.0]).collect();
    usual.sort_by(f64::total_cmp);
    // It sleeps through the longest stretch in which no request has come.
    let &[before, after] =
        usual.array_windows().max_by(|[a, b], [c, d]| (b - a).total_cmp(&(d - c)))?;
    let margin = |gap: f64| 0.5 + gap / 100.0 + 2.0 * start_takes.as_secs_f64();
    let longest = *usual.last()?;
    let forecast = Forecast {
        linger: (before * 1.1).max(least_linger(idle)),
        expected: after - margin(after)..=longest + margin(longest),
    };

    let (cold, awake) = forecast.cost(gaps);
    let idle = idle.as_secs_f64();
    let (cold_now, awake_now) = Forecast { linger: idle, expected: idle..=idle }.cost(gaps);
    // Either gain must be large, because a few random gaps always fit some forecast a little better.
    let saves_time = cold <= cold_now && awake <= 0.6 * awake_now;
    let saves_starts = cold + gaps.len() / 2 < cold_now && awake <= awake_now;
    let pays = saves_time || saves_starts;
    (gaps.len() >= LEAST_GAPS && forecast.linger < *forecast.expected.start() && pays)
        .then_some(forecast)
}

impl Forecast {
    /// Returns the cold starts, and the seconds awake without a request, that these gaps would have
    /// cost.
    fn cost(&self, gaps: &[f64]) -> (usize, f64) {
        let from = *self.expected.start();
        let until = *self.expected.end();
        let cold =
            gaps.iter().filter(|&gap| *gap > self.linger && !self.expected.contains(gap)).count();
        (cold, gaps.iter().map(|gap| gap.min(self.linger) + (gap.min(until) - from).max(0.0)).sum())
    }
}

/// Returns the interval in which the paper would keep the service loaded.
fn histogram_interval(gaps: &[f64]) -> RangeInclusive<f64> {
    let (mut within, beyond): (Vec<f64>, Vec<f64>) = gaps.iter().partition(|&&gap| gap < RANGE);
    if beyond.len() > within.len() {
        // The paper forecasts with ARIMA. The median of the latest few is nearly as good for a
        // daily or weekly rhythm, and is not thrown by one that was missed.
        let mut latest: Vec<f64> = beyond.into_iter().rev().take(5).collect();
        latest.sort_by(f64::total_cmp);
        let next = latest[latest.len() / 2];
        return 0.85 * next..=1.15 * next;
    }
    within.sort_by(f64::total_cmp);
    let bin = |gap: &f64| (gap / BIN).floor();
    let squares: usize =
        within.chunk_by(|a, b| bin(a) == bin(b)).map(|same| same.len().pow(2)).sum();
    let variation = ((BINS * squares) as f64 / (within.len() as f64).powi(2) - 1.0).sqrt();
    if within.len() < LEAST_GAPS || variation < 2.0 {
        return 0.0..=RANGE;
    }
    let percentile = |percent: usize| bin(&within[(percent * within.len()).div_ceil(100) - 1]);
    0.9 * percentile(5) * BIN..=1.1 * (percentile(99) + 1.0) * BIN
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Duration = Duration::from_secs(300);

    /// Each group is a number of gaps and their length in minutes.
    fn gaps(groups: &[(usize, f64)]) -> Vec<f64> {
        groups.iter().flat_map(|&(count, minutes)| vec![minutes * 60.0; count]).collect()
    }

    fn loaded_minutes(groups: &[(usize, f64)]) -> [f64; 2] {
        <[f64; 2]>::from(histogram_interval(&gaps(groups)).into_inner())
            .map(|seconds| (seconds / 6.0).round() / 10.0)
    }

    #[test]
    fn g1_a_steady_gap_is_loaded_for_around_its_bin() {
        assert_eq!(loaded_minutes(&[(100, 30.5)]), [27.0, 34.1]);
    }

    #[test]
    fn g2_gaps_in_the_first_bin_mean_no_unloading() {
        assert_eq!(loaded_minutes(&[(50, 0.5), (50, 9.5)]), [0.0, 11.0]);
    }

    #[test]
    fn g3_outliers_are_cut() {
        assert_eq!(loaded_minutes(&[(3, 2.5), (96, 20.5), (1, 200.5)]), [18.0, 23.1]);
    }

    #[test]
    fn g4_without_a_pattern_the_interval_is_the_whole_range() {
        let spread: Vec<_> = (0..60).map(|bin| (1, f64::from(bin) + 0.5)).collect();
        assert_eq!(loaded_minutes(&spread), [0.0, 240.0]);
        assert_eq!(forecast(&gaps(&spread), IDLE, Duration::ZERO), None);
    }

    #[test]
    fn g5_gaps_beyond_the_range_are_forecast() {
        assert_eq!(loaded_minutes(&[(20, 300.0)]), [255.0, 345.0]);
    }

    #[test]
    fn the_forecast_is_narrower_than_the_interval_and_allows_for_the_start() {
        let forecast = forecast(&gaps(&[(100, 30.0)]), IDLE, Duration::from_secs(5));
        assert_eq!(forecast, Some(Forecast { linger: 30.0, expected: 1771.5..=1828.5 }));
    }

    #[test]
    fn a_service_with_two_rhythms_sleeps_between_them() {
        let forecast = forecast(&gaps(&[(50, 0.6), (50, 9.5)]), IDLE, Duration::ZERO).unwrap();
        assert!(
            (36.0..45.0).contains(&forecast.linger)
                && (560.0..570.0).contains(forecast.expected.start())
        );
    }

    #[test]
    fn nine_gaps_are_too_few_and_only_the_latest_two_hundred_are_kept() {
        assert_eq!(forecast(&gaps(&[(9, 30.0)]), IDLE, Duration::ZERO), None);
        let mut learned = Vec::new();
        for second in 1..=300 {
            learn(&mut learned, Duration::from_secs(second), IDLE);
        }
        assert_eq!((learned.len(), learned[0]), (200, 101.0));
    }
}

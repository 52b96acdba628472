//! This is a service's load over time: requests in flight or held, averaged over any recent span.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rouse_shared::link::REPORT_PERIOD;
use rouse_shared::name::ProxyId;

/// Points closer than this are merged, which bounds their number however many reports come.
const RESOLUTION: Duration = Duration::from_millis(250);
/// This is the length of Knative's bucket. Less history than this is averaged as if there were this
/// much.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);

/// A sample is the load that a proxy had between two of its reports.
#[derive(Clone, Copy)]
pub struct LoadSample {
    pub length: Duration,
    pub request_time: Duration,
    /// This many requests had a part in the sample.
    pub requests: u32,
}

pub struct LoadHistory {
    since: Instant,
    curves: BTreeMap<ProxyId, Curve>,
}

/// A curve is one proxy's running total of request-seconds at each report, with straight lines in
/// between. Its time is the proxy's, so a mean is never above what the proxy had at once, however
/// late reports are.
struct Curve {
    points: VecDeque<(Duration, f64)>,
    heard_at: Instant,
}

impl LoadHistory {
    pub fn new(now: Instant) -> Self {
        Self { since: now, curves: BTreeMap::new() }
    }

    pub fn record(
        &mut self,
        proxy: ProxyId,
        sample: LoadSample,
        longest_span: Duration,
        now: Instant,
    ) {
        let fresh = || Curve { points: VecDeque::from([(Duration::ZERO, 0.0)]), heard_at: now };
        let curve = self.curves.entry(proxy).or_insert_with(fresh);
        curve.extend(sample, longest_span);
        curve.heard_at = now;
    }

    /// Returns the mean load. The span ends where knowledge does: at the last report, or a period
    /// ago if none has come.
    pub fn mean(&self, span: Duration, now: Instant) -> f64 {
        let end = self
            .curves
            .values()
            .map(|curve| curve.heard_at)
            .fold(now - REPORT_PERIOD, Instant::max);
        let span = span.min(end - self.since);
        let total = self.curves.values().fold(0.0, |sum, curve| sum + curve.total_over(span, now));
        total / span.max(SHORTEST_SPAN).as_secs_f64()
    }
}

impl Curve {
    fn extend(&mut self, sample: LoadSample, longest_span: Duration) {
        let (last, total) = self.last();
        let end = last.saturating_add(sample.length);
        // A service without requests is not reported, so after a long gap the load is of the latest
        // period, or of as much more as so few requests must have taken.
        let busy = REPORT_PERIOD.max(sample.request_time / sample.requests.max(1));
        if sample.length > busy + REPORT_PERIOD {
            self.points.push_back((end - busy, total));
        } else if self.points.iter().nth_back(1).is_some_and(|(time, _)| last - *time < RESOLUTION)
        {
            self.points.pop_back();
        }
        self.points.push_back((end, total + sample.request_time.as_secs_f64()));
        while self.points.get(1).is_some_and(|(second, _)| end - *second > longest_span) {
            self.points.pop_front();
        }
    }

    fn total_over(&self, span: Duration, now: Instant) -> f64 {
        let silence = (now - self.heard_at).saturating_sub(REPORT_PERIOD);
        let end = self.last().0.saturating_add(silence);
        self.total_at(end) - self.total_at(end.saturating_sub(span))
    }

    fn last(&self) -> (Duration, f64) {
        self.points.back().copied().unwrap_or_default()
    }

    fn total_at(&self, at: Duration) -> f64 {
        let next = self.points.partition_point(|(time, _)| *time <= at);
        match (self.points.get(next.saturating_sub(1)), self.points.get(next)) {
            (Some(&(from, low)), Some(&(to, high))) if from < to => {
                low + (high - low) * (at - from).div_duration_f64(to - from)
            }
            (point, _) => point.map_or(0.0, |(_, total)| *total),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: f64) -> Duration {
        Duration::from_secs_f64(count)
    }

    impl LoadHistory {
        fn record_report(
            &mut self,
            proxy: u64,
            length: f64,
            request_time: f64,
            requests: u32,
            at: f64,
        ) {
            let sample = LoadSample {
                length: seconds(length),
                request_time: seconds(request_time),
                requests,
            };
            self.record(ProxyId(proxy), sample, seconds(60.0), self.since + seconds(at));
        }

        fn mean_at(&self, span: f64, at: f64) -> f64 {
            self.mean(seconds(span), self.since + seconds(at))
        }
    }

    #[test]
    fn a_short_history_is_divided_by_its_own_length_and_silence_counts_as_no_load() {
        let mut history = LoadHistory::new(Instant::now());
        for report in 1..=20 {
            history.record_report(1, 0.5, 4.0, 8, f64::from(report) * 0.5);
        }
        assert_eq!(history.mean_at(60.0, 10.2), 8.0);
        assert_eq!(history.mean_at(60.0, 20.5), 4.0);
        assert_eq!(history.mean_at(6.0, 13.5), 4.0);

        history.record_report(1, 90.0, 3.0, 20, 100.0);
        assert_eq!(history.mean_at(6.0, 100.0), 0.5);
    }

    #[test]
    fn reports_that_are_made_late_or_arrive_together_are_no_surge() {
        let mut history = LoadHistory::new(Instant::now());
        for (length, at) in
            [(0.5, 1.0), (0.5, 1.01), (0.5, 2.4), (0.5, 2.41), (0.5, 2.5), (3.0, 5.5)]
        {
            history.record_report(1, length, length, 1, at);
            assert!(history.mean_at(1.0, at) <= 1.0, "at {at}");
        }
        assert_eq!([history.mean_at(1.0, 5.5), history.mean_at(60.0, 5.5)], [1.0, 1.0]);
    }

    #[test]
    fn the_loads_of_proxies_add_up_even_if_one_began_later() {
        let mut history = LoadHistory::new(Instant::now());
        for report in 1..=20 {
            history.record_report(1, 0.5, 1.0, 2, f64::from(report) * 0.5);
        }
        for report in 11..=20 {
            history.record_report(2, 0.5, 2.0, 4, f64::from(report) * 0.5 - 0.2);
        }
        assert_eq!([history.mean_at(1.0, 10.0), history.mean_at(60.0, 10.0)], [6.0, 4.0]);
    }

    #[test]
    fn a_flood_of_reports_loses_no_load_and_takes_little_room() {
        let mut history = LoadHistory::new(Instant::now());
        let sample =
            LoadSample { length: seconds(0.001), request_time: seconds(0.003), requests: 3 };
        for report in 1..=100_000 {
            history.record(
                ProxyId(1),
                sample,
                seconds(10.0),
                history.since + Duration::from_millis(report),
            );
        }
        assert!((history.mean_at(10.0, 100.0) - 3.0).abs() < 1e-6);
        assert!(history.curves[&ProxyId(1)].points.len() < 50);
    }
}

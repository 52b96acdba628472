//! These are the Horizontal Pod Autoscaler's rules, for CPU or for memory.

use std::time::Instant;

use rouse_shared::config::Scaling;

use super::decision::{Decision, Metric, Reason};
use super::peak::Peak;
use crate::planner::event::Usage;

/// One step may add this many instances, or double them if that is more.
const LEAST_GROWTH: u32 = 4;

pub struct Gauge {
    metric: Metric,
    /// This is the last advice, and when it was given. It is `None` if the metric could not be
    /// read.
    latest: Option<(Instant, Decision)>,
    recent: Peak,
}

impl Gauge {
    pub fn new(metric: Metric) -> Self {
        Self { metric, latest: None, recent: Peak::default() }
    }

    /// A metric that cannot be read, or has not been for two intervals, keeps the count as it is.
    pub fn advice(&self, scaling: &Scaling, current: u32, now: Instant) -> Option<Decision> {
        self.target(scaling)?;
        let fresh = self.latest.filter(|(at, _)| now - *at <= 2 * scaling.scale_interval);
        Some(fresh.map_or(
            Decision { wanted: current, reason: Reason::Unreadable(self.metric) },
            |(_, decision)| decision,
        ))
    }

    /// `usage` has an entry for every instance that is up, which is `None` for one that is not
    /// ready.
    pub fn evaluate(&mut self, usage: &[Option<Usage>], scaling: &Scaling, now: Instant) {
        let Some(target) = self.target(scaling) else { return };
        let values: Vec<f64> =
            usage.iter().flatten().filter_map(|usage| self.value(usage)).collect();
        if values.is_empty() {
            self.latest = None;
            return;
        }
        let current = usage.len() as u32;
        let ready = usage.iter().flatten().count() as u32;
        let total: f64 = values.iter().sum();
        let needed = needed(
            total / f64::from(target),
            values.len() as u32,
            ready,
            current,
            scaling.tolerance,
        );
        let reason = Reason::Usage {
            metric: self.metric,
            mean: total / values.len() as f64,
            target,
            instances: current,
            needed,
        };

        self.recent.push(Decision { wanted: needed, reason }, now);
        let highest = self
            .recent
            .highest(scaling.downscale_stabilization, now)
            .map_or(needed, |decision| decision.wanted);
        let wanted = if needed > current {
            needed.min(current + current.max(LEAST_GROWTH))
        } else {
            highest.min(current)
        };
        self.latest = Some((now, Decision { wanted, reason }));
    }

    fn target(&self, scaling: &Scaling) -> Option<u32> {
        match self.metric {
            Metric::Cpu => scaling.target_cpu_milli,
            Metric::Memory => scaling.target_memory_mib,
        }
    }

    fn value(&self, usage: &Usage) -> Option<f64> {
        match self.metric {
            Metric::Cpu => usage.cpu_milli,
            Metric::Memory => usage.memory_mib,
        }
    }
}

/// Returns the count that would bring usage to its target, given that the `measured` instances
/// together use as much as `targets` of them should. Instances without a figure are assumed to
/// oppose the change.
fn needed(targets: f64, measured: u32, ready: u32, current: u32, tolerance: f64) -> u32 {
    let is_growing = targets > f64::from(measured);
    let (targets, among) = if is_growing {
        (targets, current)
    } else {
        (targets + f64::from(ready - measured), ready)
    };
    let ratio = targets / f64::from(among);
    let is_settled = (ratio - 1.0).abs() <= tolerance + 1e-9 || (ratio > 1.0) != is_growing;
    if is_settled { current } else { (targets - 1e-9).ceil() as u32 }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const NO_FIGURE: f64 = -1.0;

    /// Returns the advice after each reading, 15 s apart, with a target of 100.
    fn advice(readings: &[&[f64]]) -> Vec<u32> {
        let scaling = Scaling { target_cpu_milli: Some(100), ..Scaling::default() };
        let mut gauge = Gauge::new(Metric::Cpu);
        let mut now = Instant::now();
        let step = |reading: &&[f64]| {
            now += Duration::from_secs(15);
            let usage = |&cpu: &f64| {
                Some(Usage { cpu_milli: (cpu != NO_FIGURE).then_some(cpu), memory_mib: None })
            };
            gauge.evaluate(&reading.iter().map(usage).collect::<Vec<_>>(), &scaling, now);
            gauge.advice(&scaling, reading.len() as u32, now).unwrap().wanted
        };
        readings.iter().map(step).collect()
    }

    #[test]
    fn p1_the_count_follows_the_ratio_outside_the_tolerance() {
        assert_eq!([200.0, 105.0, 50.0].map(|mean| advice(&[&[mean; 4]])[0]), [8, 4, 2]);
    }

    #[test]
    fn p2_when_shrinking_an_instance_without_a_figure_counts_as_on_target() {
        assert_eq!(advice(&[&[50.0, 50.0, NO_FIGURE, NO_FIGURE]]), [3]);
    }

    #[test]
    fn p3_when_growing_it_counts_as_nothing_and_a_reversal_changes_nothing() {
        assert_eq!(advice(&[&[150.0, 150.0, NO_FIGURE, NO_FIGURE]]), [4]);
    }

    #[test]
    fn p4_one_step_adds_at_most_four_or_doubles() {
        assert_eq!(advice(&[&[1000.0; 2], &[1000.0; 6]]), [6, 12]);
    }

    #[test]
    fn p5_shrinking_waits_for_the_highest_result_of_five_minutes() {
        let mut readings: Vec<&[f64]> = vec![&[100.0; 6], &[50.0; 6]];
        readings.extend([&[30.0; 6][..]; 20]);
        let advice = advice(&readings);
        assert_eq!((advice[2], advice[19], advice[20], advice[21]), (6, 6, 3, 2));
    }

    #[test]
    fn instances_that_are_still_starting_count_as_nothing_when_growing() {
        assert_eq!((needed(3.0, 1, 1, 3, 0.1), needed(5.0, 1, 1, 3, 0.1)), (3, 5));
    }
}

//! This is Knative's autoscaler: a stable window for the long run, and a panic window for a surge.

use std::time::{Duration, Instant};

use rouse_shared::config::Scaling;

use super::decision::{Decision, Reason};
use super::peak::Peak;

/// Panic begins when the panic window calls for this many times the instances that are ready.
const PANIC_RATIO: u32 = 2;

pub struct Rules {
    /// Each instance should have this many requests.
    target: f64,
    stable_window: Duration,
    panic_window: Duration,
    scale_down_delay: Duration,
    /// One evaluation may raise the count by the first factor, and lower it by the second.
    up_rate: u32,
    down_rate: u32,
}

impl Rules {
    pub fn of(scaling: &Scaling, target: f64) -> Self {
        Self {
            target,
            stable_window: scaling.stable_window,
            panic_window: panic_window(scaling),
            scale_down_delay: scaling.scale_down_delay,
            up_rate: 1000,
            down_rate: 2,
        }
    }
}

pub fn panic_window(scaling: &Scaling) -> Duration {
    (scaling.stable_window / 10).max(Duration::from_secs(1))
}

#[derive(Default)]
pub struct Concurrency {
    /// This holds when the surge was last seen, and the decision that it led to.
    panic: Option<(Instant, Decision)>,
    recent: Peak,
}

impl Concurrency {
    /// `stable` and `panic` are the mean loads over the two windows.
    pub fn evaluate(
        &mut self,
        rules: &Rules,
        ready: u32,
        stable: f64,
        panic: f64,
        now: Instant,
    ) -> Decision {
        let ready = ready.max(1);
        let Rules { target, .. } = *rules;
        // The small allowance keeps a load of exactly so many instances from rounding up to one more.
        let needed = |load: f64| (load / target - 1e-9).ceil() as u32;
        let paced =
            |load| needed(load).clamp(ready / rules.down_rate, ready.saturating_mul(rules.up_rate));
        let calm = Decision {
            wanted: paced(stable),
            reason: Reason::Load {
                mean: stable,
                window: rules.stable_window,
                target,
                needed: needed(stable),
            },
        };
        let surge = Decision {
            wanted: paced(panic),
            reason: Reason::Panic { mean: panic, window: rules.panic_window, target },
        };

        if needed(panic) >= PANIC_RATIO.saturating_mul(ready) {
            self.panic = Some((now, self.panic.map_or(surge, |(_, peak)| peak)));
        }
        self.panic.take_if(|(seen, _)| now - *seen > rules.stable_window);
        let current = match &mut self.panic {
            Some((_, peak)) => {
                *peak = peak.or_higher(surge).or_higher(calm);
                *peak
            }
            None => calm,
        };

        self.recent.push(current, now);
        match self.recent.highest(rules.scale_down_delay, now) {
            Some(Decision { wanted, .. }) if wanted > current.wanted => Decision {
                wanted,
                reason: Reason::Delayed { needed: current.wanted, delay: rules.scale_down_delay },
            },
            _ => current,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Example {
        rules: Rules,
        state: Concurrency,
        start: Instant,
    }

    fn example() -> Example {
        let rules = Rules::of(&Scaling::default(), 10.0);
        Example { rules, state: Concurrency::default(), start: Instant::now() }
    }

    impl Example {
        /// Returns the count, and whether it is in panic.
        fn at(&mut self, second: u64, ready: u32, stable: f64, panic: f64) -> (u32, bool) {
            let now = self.start + Duration::from_secs(second);
            (
                self.state.evaluate(&self.rules, ready, stable, panic, now).wanted,
                self.state.panic.is_some(),
            )
        }
    }

    #[test]
    fn k1_a_first_request_needs_one_instance_and_no_panic() {
        assert_eq!(example().at(0, 0, 1.0, 1.0), (1, false));
    }

    #[test]
    fn k2_load_on_target_changes_nothing() {
        assert_eq!(example().at(0, 5, 50.0, 50.0), (5, false));
    }

    #[test]
    fn k3_k4_a_surge_panics_and_the_count_holds_until_a_whole_window_is_calm() {
        let mut example = example();
        assert_eq!(example.at(0, 2, 25.0, 90.0), (9, true));
        assert_eq!(
            [30, 60, 62].map(|second| example.at(second, 9, 30.0, 10.0)),
            [(9, true), (9, true), (4, false)]
        );
    }

    #[test]
    fn k5_the_count_at_most_halves_at_each_step() {
        let mut example = example();
        let mut ready = 10;
        let steps = [0, 2, 4, 6].map(|second| {
            ready = example.at(second, ready, 0.0, 0.0).0;
            ready
        });
        assert_eq!(steps, [5, 2, 1, 0]);
    }

    #[test]
    fn k6_the_up_rate_limits_a_panic() {
        let mut example = example();
        example.rules.up_rate = 2;
        assert_eq!(example.at(0, 3, 200.0, 200.0), (6, true));
    }

    #[test]
    fn k7_the_delay_keeps_the_highest_recent_count() {
        let mut example = example();
        example.rules.scale_down_delay = Duration::from_secs(30);
        assert_eq!(example.at(0, 6, 80.0, 80.0).0, 8);
        let counts: Vec<u32> =
            (2..=32).step_by(2).map(|second| example.at(second, 6, 30.0, 30.0).0).collect();
        assert_eq!((counts[13], counts[15]), (8, 3));
    }
}

//! A release that replaces a good one is on probation once it is ready. It serves, but if it dies or only
//! fails in that time, the good one comes back.

use std::time::{Duration, Instant};

use rouse_shared::link::Outcomes;

use crate::planner::alarm::Alarm;

#[derive(Default)]
pub struct Probation {
    /// The clock runs only while an instance is ready, and starts again after a sleep.
    ends_at: Option<Instant>,
    outcomes: Outcomes,
    /// An instance has exited in good order, so the program may be one that never runs for long.
    has_finished_a_run: bool,
}

/// This is how the release's instances are doing.
pub struct ProbationInputs {
    pub is_ready: bool,
    pub has_requests: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Passed,
    Failed,
}

impl Probation {
    pub fn is_running(&self) -> bool {
        self.ends_at.is_some()
    }

    pub fn has_only_failed(&self) -> bool {
        self.outcomes.has_failed && !self.outcomes.has_succeeded
    }

    pub fn record_outcomes(&mut self, outcomes: Outcomes) {
        self.outcomes.has_succeeded |= outcomes.has_succeeded;
        self.outcomes.has_failed |= outcomes.has_failed;
    }

    pub fn record_finished_run(&mut self) {
        self.has_finished_a_run = true;
    }

    /// Failures are judged only at the end, because many programs answer 503 while they warm up.
    pub fn judge(
        &mut self,
        inputs: &ProbationInputs,
        length: Duration,
        alarm: &mut Alarm,
    ) -> Option<Verdict> {
        if self.has_finished_a_run && self.outcomes.has_succeeded {
            return Some(Verdict::Passed);
        }
        if !inputs.is_ready {
            self.ends_at = None;
            return None;
        }
        let ends_at = *self.ends_at.get_or_insert(alarm.now + length);
        if alarm.poll(ends_at).is_pending() {
            None
        } else if self.has_only_failed() {
            Some(Verdict::Failed)
        } else if inputs.has_requests && !self.outcomes.has_succeeded {
            // It has yet to answer anything, and may be hanging.
            None
        } else {
            Some(Verdict::Passed)
        }
    }
}

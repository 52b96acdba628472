//! This is the highest of the recent decisions.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::decision::Decision;

/// This holds only the decisions that no later one has matched, so they fall from front to back.
#[derive(Default)]
pub struct Peak(VecDeque<(Instant, Decision)>);

impl Peak {
    pub fn push(&mut self, decision: Decision, now: Instant) {
        while self.0.pop_back_if(|(_, earlier)| earlier.wanted <= decision.wanted).is_some() {}
        self.0.push_back((now, decision));
    }

    /// Returns the highest of the decisions that are younger than `span`, or were made just now.
    pub fn highest(&mut self, span: Duration, now: Instant) -> Option<Decision> {
        while self.0.pop_front_if(|(made, _)| *made < now && now - *made >= span).is_some() {}
        self.0.front().map(|(_, decision)| *decision)
    }
}

//! A pool should be as large as its recent claims would have needed with no refill.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// No pool is larger.
const MOST_KEPT: usize = 1000;

#[derive(Default)]
pub struct Claims(VecDeque<Instant>);

impl Claims {
    pub fn record(&mut self, now: Instant) {
        self.0.push_back(now);
        self.0.drain(..self.0.len().saturating_sub(MOST_KEPT));
    }

    /// Returns how many claims there were within `window`, and when that number next falls.
    pub fn recent(&mut self, window: Duration, now: Instant) -> (u32, Option<Instant>) {
        while self.0.pop_front_if(|at| *at + window <= now).is_some() {}
        (self.0.len() as u32, self.0.front().map(|at| *at + window))
    }
}

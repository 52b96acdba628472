//! This adds up how long a service has been asleep, and how long awake.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::seconds_between;
use crate::planner::InstanceCount;

#[derive(Serialize, Deserialize)]
pub struct Uptime {
    /// This is the time spent before the present phase.
    #[serde(flatten)]
    earlier: TimeSpent,
    phase: Phase,
    phase_began: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSpent {
    pub asleep_seconds: f64,
    pub awake_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Asleep,
    Awake,
    /// No request would be served, so nothing is being saved: the service is stopped or failing, or Rouse is not running.
    Uncounted,
}

impl Phase {
    pub fn of(count: InstanceCount) -> Self {
        match count.instances {
            0 if count.would_wake => Self::Asleep,
            0 => Self::Uncounted,
            _ => Self::Awake,
        }
    }
}

impl Uptime {
    pub fn new(now: Timestamp) -> Self {
        Self { earlier: TimeSpent::default(), phase: Phase::Uncounted, phase_began: now }
    }

    /// Says whether the phase is a new one.
    pub fn enter(&mut self, phase: Phase, now: Timestamp) -> bool {
        let is_new = phase != self.phase;
        if is_new {
            *self = Self { earlier: self.spent(now), phase, phase_began: now };
        }
        is_new
    }

    pub fn spent(&self, now: Timestamp) -> TimeSpent {
        let mut spent = self.earlier;
        let seconds = seconds_between(self.phase_began, now);
        match self.phase {
            Phase::Asleep => spent.asleep_seconds += seconds,
            Phase::Awake => spent.awake_seconds += seconds,
            Phase::Uncounted => {}
        }
        spent
    }
}

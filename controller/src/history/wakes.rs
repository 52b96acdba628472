//! These are a service's latest wakes, stage by stage, and the timeline that several services' wakes make together.

use std::collections::VecDeque;

use jiff::Timestamp;
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};

use super::{push_latest, seconds_between};
use crate::api::{self, StackWake, StackWakeStep};
use crate::planner::StackId;

/// The latest comes first.
#[derive(Default, Serialize, Deserialize)]
pub struct Wakes(VecDeque<Wake>);

#[derive(Serialize, Deserialize)]
struct Wake {
    reason: String,
    queued_at: Timestamp,
    began_at: Timestamp,
    launched_at: Option<Timestamp>,
    end: Option<(Outcome, Timestamp)>,
    part_of: Option<SharedWake>,
}

/// The wakes that have the same value of this are one wake of a stack.
#[derive(PartialEq, Serialize, Deserialize)]
struct SharedWake {
    stack: ServiceId,
    began_at: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ready,
    Failed,
    /// The instance was stopped before it was ready, or the controller was replaced meanwhile.
    BrokenOff,
}

impl Wakes {
    /// `stack` is the stack whose wake this is part of, with the moment at which that began.
    pub fn begin(
        &mut self,
        reason: &str,
        queued_at: Timestamp,
        stack: Option<(&StackId, Timestamp)>,
        now: Timestamp,
    ) {
        self.end(Outcome::BrokenOff, now);
        let part_of = stack.map(|(StackId::Service(name) | StackId::Group(name), began_at)| {
            SharedWake { stack: name.clone(), began_at }
        });
        let reason = reason.into();
        let wake = Wake { reason, queued_at, began_at: now, launched_at: None, end: None, part_of };
        push_latest(&mut self.0, wake);
    }

    pub fn launch(&mut self, now: Timestamp) {
        if let Some(wake) = self.underway() {
            wake.launched_at.get_or_insert(now);
        }
    }

    pub fn end(&mut self, outcome: Outcome, now: Timestamp) {
        if let Some(wake) = self.underway() {
            wake.end = Some((outcome, now));
        }
    }

    pub fn describe(&self, now: Timestamp) -> Vec<api::Wake> {
        self.0.iter().map(|wake| wake.describe(now)).collect()
    }

    /// Returns the latest of these wakes in which another of the services had a part too.
    pub fn latest_with(&self, services: &[(&ServiceId, &Self)]) -> Option<StackWake> {
        self.0.iter().find_map(|wake| wake.part_of.as_ref()?.timeline(services))
    }

    fn underway(&mut self) -> Option<&mut Wake> {
        self.0.front_mut().filter(|wake| wake.end.is_none())
    }
}

impl Wake {
    fn describe(&self, now: Timestamp) -> api::Wake {
        let last_stage_began = self.launched_at.unwrap_or(self.began_at);
        let last_stage_ms = milliseconds(last_stage_began, self.end.map_or(now, |(_, at)| at));
        let is_ready = self.has_ended_as(Outcome::Ready);
        api::Wake {
            at: self.began_at.as_millisecond(),
            reason: self.reason.clone(),
            queued_ms: milliseconds(self.queued_at, self.began_at),
            launch_ms: self.launched_at.map(|at| milliseconds(self.began_at, at)),
            start_ms: is_ready.then_some(last_stage_ms),
            unfinished_ms: (!is_ready).then_some(last_stage_ms),
            is_underway: self.end.is_none(),
            has_failed: self.has_ended_as(Outcome::Failed),
        }
    }

    fn has_ended_as(&self, wanted: Outcome) -> bool {
        self.end.is_some_and(|(outcome, _)| outcome == wanted)
    }
}

impl SharedWake {
    /// Returns `None` unless several of the services had a part in this wake.
    fn timeline(&self, services: &[(&ServiceId, &Wakes)]) -> Option<StackWake> {
        let step = |&(service, wakes): &(&ServiceId, &Wakes)| {
            let wake = wakes.0.iter().find(|wake| wake.part_of.as_ref() == Some(self))?;
            let end = wake.end.filter(|(outcome, _)| *outcome != Outcome::BrokenOff);
            Some(StackWakeStep {
                service: service.clone(),
                reason: wake.reason.clone(),
                began_ms: milliseconds(self.began_at, wake.began_at),
                ended_ms: end.map(|(_, at)| milliseconds(self.began_at, at)),
                has_failed: wake.has_ended_as(Outcome::Failed),
            })
        };
        let mut steps: Vec<StackWakeStep> = services.iter().filter_map(step).collect();
        steps.sort_by(|first, second| first.began_ms.total_cmp(&second.began_ms));
        (steps.len() > 1).then_some(StackWake { at: self.began_at.as_millisecond(), steps })
    }
}

/// Returns the time between two moments, to the microsecond.
fn milliseconds(earlier: Timestamp, later: Timestamp) -> f64 {
    (seconds_between(earlier, later) * 1e6).round() / 1e3
}

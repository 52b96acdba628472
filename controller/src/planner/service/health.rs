//! This tells an instance that is busy from one that is dead, and one that has finished from one that has
//! crashed.

use std::time::{Duration, Instant};

use rouse_shared::link::Demand;

use super::{Instance, Lifecycle};
use crate::planner::event::Note;
use crate::planner::model::{Failure, InstanceState};

/// A check that has gone unanswered may have waited behind a request that ended up to this much earlier.
const RECENTLY: Duration = Duration::from_secs(2);
/// A program that keeps exiting sooner than this, with nothing answered, is in a crash loop whatever its
/// exit status.
const SHORTEST_RUN: Duration = Duration::from_secs(1);
const MOST_EMPTY_RUNS: u32 = 2;

impl Lifecycle {
    /// Takes in what a proxy has seen of each instance.
    pub(super) fn record_outcomes(&mut self, demand: &Demand, now: Instant) {
        if !demand.outcomes.is_empty() {
            self.empty_runs = 0;
        }
        for &(id, outcomes) in &demand.outcomes {
            let instance = self.instances.iter_mut().find(|instance| instance.known_as == id);
            let release = instance.as_ref().map(|instance| instance.release);
            if let Some(instance) = instance.filter(|_| outcomes.has_succeeded) {
                instance.answered_at = Some(now);
            }
            // An instance that has gone before its last answers are reported was of the current release.
            if let Some((on_probation, probation)) = self.rollout.probation_mut()
                && release.map_or(!probation.is_running(), |release| release == on_probation)
            {
                probation.record_outcomes(outcomes);
            }
        }
    }

    /// A program with one worker answers no health check while it serves a request. That is excused for as
    /// long as a request may take.
    pub(super) fn on_unresponsive(&mut self, index: usize, silent_for: Duration, now: Instant) {
        let instance = &self.instances[index];
        let has_answered_within = |period| instance.answered_at.is_some_and(|at| now < at + period);
        let policy = &self.spec.policy;
        let may_be_working = policy
            .request_timeout
            .or(policy.silence_timeout)
            .is_none_or(|limit| silent_for < limit || has_answered_within(limit));
        let is_busy = self.traffic.is_using(instance.known_as) && may_be_working;
        if !is_busy && !has_answered_within(RECENTLY) {
            self.on_unhealthy(index, Failure::new("does not answer its health check in time"), now);
        }
    }

    /// Says whether an exit means only that the program has done its work, as with one that serves a single
    /// visit or has an idle timer of its own.
    pub(super) fn has_finished(&self, instance: &Instance, exit: &Failure) -> bool {
        let may_sleep = self.spec.scaling.min_replicas == 0 && !self.spec.id.is_function();
        exit.exit_status == Some(0)
            && instance.is_ready()
            && may_sleep
            && self.empty_runs < MOST_EMPTY_RUNS
    }

    pub(super) fn on_finished(&mut self, index: usize, now: Instant) {
        let instance = &mut self.instances[index];
        self.empty_runs +=
            u32::from(now < instance.since + SHORTEST_RUN && instance.answered_at.is_none());
        instance.enter(InstanceState::Stopping, now);
        if let Some(probation) = self.rollout.probation_of(instance.release) {
            probation.record_finished_run();
        }
        self.sleep_if_unwanted("it exited with status 0");
    }

    pub(super) fn on_taken_down(&mut self, index: usize, now: Instant) {
        self.instances[index].enter(InstanceState::Stopping, now);
        self.instances[index].is_healthy = false;
        self.sleep_if_unwanted("someone else stopped it");
    }

    /// A service whose last instance has ended in good order sleeps, unless requests are waiting.
    fn sleep_if_unwanted(&mut self, reason: &str) {
        if !self.instances.any(Instance::is_ready) && self.traffic.held() == 0 {
            self.idleness.mark_finished();
            self.rollout.reset_failures();
            self.outbox.note(Note::Sleeping { reason: reason.into() });
        }
    }
}

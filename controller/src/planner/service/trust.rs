//! These are the steps by which a release becomes the good one, or is turned down.

use std::time::Instant;

use rouse_shared::config::ReleaseId;

use super::probation::{ProbationInputs, Verdict};
use super::{Instance, Lifecycle};
use crate::planner::alarm::Alarm;
use crate::planner::event::{Action, Note};
use crate::planner::model::Failure;

impl Lifecycle {
    pub(super) fn begin_rollout(&mut self) {
        let id = self.spec.release.id();
        // A release that has done nothing wrong so far is a better one to come back to than its predecessor.
        if let Some(replaced) = self.rollout.blameless_on_probation()
            && self.rollout.good().is_some_and(|good| good.id != id)
        {
            self.trust(replaced);
        }
        self.rollout.begin(&self.spec.release, id);
        // When a rollout is taken back halfway, an instance that is still there is proof enough.
        let is_running = self.instances.any(|instance| {
            instance.release == id && (instance.is_ready() || instance.can_return())
        });
        let is_borrowed = self.spec.release.is_borrowed() || self.spec.release.external().is_some();
        // What someone else runs, or a pool supplies, is not Rouse's to prove.
        if is_running || is_borrowed || self.spec.id.is_function() {
            self.trust(id);
        }
    }

    /// An instance of the release has become ready. A first release has nothing to come back to, and a
    /// pool's has no requests to be judged by.
    pub(super) fn on_release_ready(&mut self, release: ReleaseId) {
        if self.rollout.good().is_none()
            || self.spec.is_pool
            || self.spec.scaling.probation.is_zero()
        {
            self.trust(release);
        } else {
            self.rollout.begin_probation(release);
        }
    }

    pub(super) fn judge_probation(&mut self, alarm: &mut Alarm) {
        let Some((release, probation)) = self.rollout.probation_mut() else { return };
        let ready = || self.instances.ready().filter(|instance| instance.release == release);
        let inputs = ProbationInputs {
            is_ready: ready().next().is_some(),
            has_requests: ready().any(|instance| self.traffic.in_flight_on(instance.known_as) > 0),
        };
        match probation.judge(&inputs, self.spec.scaling.probation, alarm) {
            Some(Verdict::Passed) => self.trust(release),
            Some(Verdict::Failed) => {
                let failure = Failure::new("failed every request while it was on probation");
                self.record_failure(release, failure, None, alarm.now);
            }
            None => {}
        }
    }

    /// Ends a probation that has failed. The failure has been recorded.
    pub(super) fn roll_back(&mut self, release: ReleaseId, now: Instant) {
        self.rollout.reject();
        for instance in self.instances.iter_mut().filter(|instance| instance.release == release) {
            instance.retire(now);
        }
        if self.idleness.is_only_proving() {
            self.idleness.mark_asleep();
        }
        self.persist();
        self.outbox.note(Note::RolledBack(release));
    }

    /// Gives a release that has failed another try.
    pub(super) fn allow_retry(&mut self) {
        let was_rejected = self.rollout.rejected().is_some();
        self.rollout.retry_now(self.spec.update_strategy);
        // A platform that keeps trying with an instance has a back-off of its own.
        for instance in self.instances.iter().filter(|instance| instance.is_fatal()) {
            self.outbox.push(Action::Check(instance.id));
        }
        if was_rejected {
            self.persist();
        }
    }

    /// Returns the instance of the good release that is kept through a probation, out of routing. It can
    /// come back at once, and even if the files that it was started from have since been overwritten.
    pub(super) fn standby(&self) -> Option<&Instance> {
        let good = self.rollout.good()?;
        let of_good = || self.instances.iter().filter(|instance| instance.release == good.id);
        // Only the last one is kept, so that the others make room for the rollout.
        let is_of_use = self.rollout.is_probation_running()
            && self.scaling.wanted() > 0
            && !of_good().any(Instance::is_up);
        of_good().find(|instance| is_of_use && instance.can_return())
    }

    fn trust(&mut self, release: ReleaseId) {
        let is_newly_proven = self.rollout.promote(release);
        if is_newly_proven && !self.spec.id.is_function() {
            self.persist();
            self.outbox.note(Note::Proven(release));
        }
    }
}

//! These are the steps of a plan that start missing instances, and give up on those that take too
//! long.

use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::{Release, ReleaseId, UpdateStrategy};
use rouse_shared::name::InstanceId;

use super::release_state::ReleaseState;
use super::rollout::Releases;
use super::{Instance, Lifecycle, PlanContext};
use crate::planner::alarm::Alarm;
use crate::planner::event::{Action, Note};
use crate::planner::model::{Failure, InstanceState, Obstacle};
use crate::planner::start_queue::{Turn, Urgency};

/// A start may outlast the requests that were held for it, and still be of use to the next ones.
/// It is given up after as long again, and at least this long.
const LEAST_OVERTIME: Duration = Duration::from_secs(30);
/// A start that no request waits for holds up the others of its kind for at most this long.
const UNAWAITED_TURN: Duration = Duration::from_secs(10);
/// An instance that is still there this long after its grace period is stuck, as on a lost node.
const EXIT_MARGIN: Duration = Duration::from_secs(5);

impl Lifecycle {
    pub(super) fn give_up_overdue_starts(&mut self, alarm: &mut Alarm) {
        let timeout = self.spec.policy.startup_timeout;
        let limit = timeout + timeout.max(LEAST_OVERTIME);
        let seconds = limit.as_secs();
        for index in 0..self.instances.len() {
            let instance = &self.instances[index];
            if !instance.is_underway() || alarm.poll(instance.since + limit).is_pending() {
                continue;
            }
            let advice = self.rollout.how_to_inspect(instance.release);
            let cause = instance.why_not_ready(advice);
            if advice.is_some() {
                let message = format!("is not ready after {seconds} s; {cause}");
                self.on_obstacle(index, Some(Obstacle::transient(message)), alarm.now);
            } else {
                let message = format!("was not ready after {seconds} s; {cause}");
                self.mark_failed(index, Failure::new(message), alarm.now);
            }
        }
    }

    pub(super) fn start_missing_instances(
        &mut self,
        releases: &Releases,
        context: &mut PlanContext<'_>,
    ) {
        if self.spec.id.is_function() {
            self.start_for_function(context);
        } else {
            self.start_for_service(releases, context);
        }
        let wants_instance =
            self.scaling.advised() > 0 || matches!(self.needs.turn, Turn::Wanted(_));
        let is_queued = wants_instance && !self.instances.any(Instance::is_up);
        self.queued_since = is_queued.then(|| self.queued_since.unwrap_or(context.alarm.now));
    }

    /// Waking and proving take a turn under `max_starts`. Growing a service that already serves does not.
    fn start_for_service(&mut self, releases: &Releases, context: &mut PlanContext<'_>) {
        let has_turn = self.directives.has_turn;
        let is_cold = !self.instances.any(Instance::is_ready);
        let needs_turn = |release| is_cold || Some(release) == releases.proving;
        let proof = self
            .rollout
            .pending()
            .filter(|release_state| Some(release_state.id) == releases.proving);
        let good = self
            .rollout
            .current()
            .filter(|release_state| Some(release_state.id) == releases.serving);

        let mut starts = Vec::new();
        let mut urgencies = Vec::new();
        for (release_state, wanted) in [(proof, 1), (good, self.wanted_with_spares())] {
            let Some(release_state) = release_state else { continue };
            let missing = self.instances.missing(release_state, wanted, &mut context.alarm);
            if missing == 0
                || self.awaits_ports()
                || self.must_wait_for_exit(release_state, &mut context.alarm)
            {
                continue;
            }
            if self.may_start() && (has_turn || !needs_turn(release_state.id)) {
                starts.push((release_state.id, release_state.release.clone(), missing));
            } else if needs_turn(release_state.id) {
                urgencies.push(self.urgency(release_state.failures > 0));
            }
        }
        if let Some(urgency) = urgencies.into_iter().min() {
            self.needs.turn = Turn::Wanted(urgency);
        }
        for (id, release, count) in starts {
            self.start(id, &release, count, context);
        }

        // A start that is stuck, or outlasts its waiters' patience, no longer holds up other services.
        let urgency = self.urgency(false);
        let mut timeout = self.spec.policy.startup_timeout;
        if urgency != Urgency::Awaited
            && !self.directives.wake.as_ref().is_some_and(|wake| wake.is_awaited)
        {
            timeout = timeout.min(UNAWAITED_TURN);
        }
        let is_waking = self.instances.iter().any(|instance| {
            instance.is_underway()
                && needs_turn(instance.release)
                && context.alarm.poll(instance.since + timeout).is_pending()
        });
        if is_waking && has_turn {
            self.needs.turn = Turn::InUse(urgency);
        }
    }

    /// Says whether an instance that is on its way out has to be gone before one of this release starts.
    ///
    /// A service with one instance may well lock its data, so its next instance waits for one that is
    /// exiting. With `recreate` it waits for any other at all.
    fn must_wait_for_exit(&self, starting: &ReleaseState, alarm: &mut Alarm) -> bool {
        let is_single = self.spec.scaling.max_replicas == 1 && !self.spec.is_pool;
        let patience = Duration::from_secs(starting.release.grace_seconds().into()) + EXIT_MARGIN;
        self.instances.iter().any(|other| match self.spec.update_strategy {
            UpdateStrategy::Recreate => {
                other.release != starting.id || (is_single && !other.is_up())
            }
            UpdateStrategy::Rolling => {
                let is_exiting = other.state == InstanceState::Stopping
                    || !(other.is_up()
                        || other.can_return()
                        || self.traffic.is_using(other.known_as));
                is_single && is_exiting && alarm.poll(other.since + patience).is_pending()
            }
        })
    }

    /// Growing takes no turn. Replacing a stale instance does, and is done one at a time, with at
    /// most one instance over the ceiling.
    fn start_for_function(&mut self, context: &mut PlanContext<'_>) {
        let Some(good) = self.rollout.good() else { return };
        let instances = &self.instances;
        let missing = instances.missing(good, self.scaling.wanted(), &mut context.alarm);
        let stale = instances.count(|instance| instance.is_up() && instance.release != good.id);
        let alive = instances.count(|instance| instance.state != InstanceState::Stopping);
        let room = if self.spec.is_oneshot() {
            missing
        } else {
            (self.ceiling() + 1).saturating_sub(alive)
        };
        let mut count = missing.saturating_sub(stale).min(room);

        let is_replacing = stale > 0 && instances.any(Instance::is_starting);
        let may_replace =
            missing > 0 && stale > 0 && count == 0 && instances.len() <= self.ceiling() as usize;
        if self.directives.has_turn && (is_replacing || may_replace) {
            count += u32::from(!is_replacing);
            self.needs.turn = Turn::InUse(Urgency::Background);
        } else if may_replace && !is_replacing {
            self.needs.turn = Turn::Wanted(Urgency::Background);
        }
        let release = good.release.clone();
        self.start(good.id, &release, count, context);
    }

    fn urgency(&self, is_retry: bool) -> Urgency {
        let is_cold = !self.instances.any(Instance::is_ready);
        if is_cold && self.traffic.held() > 0 {
            Urgency::Awaited
        } else if is_cold && self.idleness.is_asked_to_wake() {
            Urgency::Asked
        } else if is_retry {
            Urgency::Retry
        } else {
            Urgency::Background
        }
    }

    fn start(
        &mut self,
        release_id: ReleaseId,
        release: &Arc<Release>,
        count: u32,
        context: &mut PlanContext<'_>,
    ) {
        if count > 0 && !self.instances.any(Instance::is_up) {
            let is_proof =
                self.rollout.pending().is_some_and(|release_state| release_state.id == release_id);
            let reason = if is_proof {
                "proving a new release".into()
            } else {
                self.describe(self.scaling.reason())
            };
            let queued_since = self.queued_since.unwrap_or(context.alarm.now);
            let with = self.directives.wake.clone();
            self.outbox.note(Note::Waking { reason, queued_since, with });
        }
        for _ in 0..count {
            *context.next_instance = context.next_instance.wrapping_add(1);
            let id = InstanceId(*context.next_instance);
            let instance =
                Instance::starting(id, release_id, release.local_port, context.alarm.now);
            self.instances.add(Instance { http2: release.http2, ..instance });
            self.outbox.push(Action::Start(self.spec.id.clone(), id, release.clone()));
        }
    }
}

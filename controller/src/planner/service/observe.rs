//! A service takes in here what its platform sees of its instances.

use std::time::{Duration, Instant};

use rouse_shared::config::ReleaseId;
use rouse_shared::name::InstanceId;

use super::function::STALE;
use super::{Instance, Lifecycle};
use crate::planner::coordinator::Wakefulness;
use crate::planner::event::{Adopted, Note, Observation};
use crate::planner::model::{Failure, InstanceState, Obstacle, Severity};

impl Lifecycle {
    /// Takes in an instance that an earlier controller had, with whatever it was awake for.
    pub fn adopt(&mut self, adopted: &Adopted, now: Instant) {
        self.take_in(adopted, now);
        self.speaks_for_group |=
            matches!(adopted.state, InstanceState::Starting | InstanceState::Ready);
    }

    pub fn take_in(&mut self, adopted: &Adopted, now: Instant) {
        let Adopted { instance: id, release, address, pid, http2, state, host_port, .. } = *adopted;
        let starting = Instance::starting(id, release, host_port, now);
        let mut instance = Instance { address, pid, http2, was_published: true, ..starting };
        instance.enter(state, now);
        instance.slot_shares.await_declarations();
        if instance.is_ready() {
            self.on_release_ready(release);
        }
        if !instance.is_up() {
            return self.instances.add(instance);
        }

        let settings = &self.spec.scaling;
        let up = self.instances.count(Instance::is_up) + 1;
        let spare = if up < self.ceiling() { settings.spare } else { 0 };
        let wanted = up.saturating_sub(spare).max(1);
        // Whoever assigned a function's instance may have requests that this controller cannot see.
        if self.spec.is_oneshot() {
            instance.retire(now);
            instance.kept_until = Some(now + settings.idle);
        } else if let Some(function) = &mut self.function {
            function.keep_found(wanted, now + settings.idle.max(settings.downscale_stabilization));
        }
        self.instances.add(instance);
        self.scaling.adopt(wanted, now);
        self.idleness.mark_active(now);
        self.forget_history(now);
    }

    pub fn observe(&mut self, id: InstanceId, observation: Observation, now: Instant) {
        let Some(index) = self.instances.index_of(id) else { return };
        let instance = &mut self.instances[index];
        match observation {
            Observation::Launched { address, pid } => {
                instance.address = Some(address);
                instance.pid = pid;
            }
            Observation::Placed(placement) => instance.placement = Some(Box::new(placement)),
            Observation::InContainer(name) => instance.container = Some(name.into()),
            Observation::TakenDown => self.on_taken_down(index, now),
            Observation::KnownAs(id) => instance.known_as = id,
            Observation::TakesTls(takes_tls) => {
                if self.takes_tls.replace(takes_tls) != Some(takes_tls) {
                    self.persist();
                }
            }
            Observation::Numbered(ordinal) => instance.ordinal = Some(ordinal),
            Observation::Obstructed(obstacle) if instance.is_starting() => {
                self.on_obstacle(index, obstacle, now);
            }
            Observation::Ready if instance.is_starting() => self.on_ready(index, now),
            Observation::Probed(result) if instance.is_starting() => {
                instance.last_probe = Some(result)
            }
            Observation::Interrupted(_) if self.spec.is_oneshot() => instance.retire(now),
            Observation::Interrupted(cause) if instance.is_ready() => {
                instance.enter(InstanceState::Starting, now);
                instance.last_probe = Some(cause);
            }
            // It is on its way out, and must not be put back.
            Observation::Interrupted(_) => instance.is_healthy = false,
            Observation::Obstructed(_) | Observation::Ready | Observation::Probed(_) => {}
            Observation::Unresponsive(silent_for) => self.on_unresponsive(index, silent_for, now),
            Observation::Unhealthy(failure) => self.on_unhealthy(index, failure, now),
            Observation::Exited(failure) => self.on_exit(index, failure, now),
            Observation::ReplacedBy(successor) => {
                instance.enter(InstanceState::Stopping, now);
                let starting = Instance::starting(successor, instance.release, None, now);
                let successor = Instance { http2: instance.http2, ..starting };
                self.instances.add(successor);
            }
            Observation::Stale => instance.release = STALE,
            Observation::Claimed => {
                self.instances.remove(index);
                self.scaling.record_claim(now);
            }
            Observation::Gone => self.instances.remove(index),
        }
    }

    pub(super) fn on_obstacle(&mut self, index: usize, obstacle: Option<Obstacle>, now: Instant) {
        let instance = &mut self.instances[index];
        let was_fatal = instance.is_fatal();
        instance.obstacle = obstacle.clone().map(Box::new);
        let Some(Obstacle { failure, severity }) = obstacle else {
            instance.since = now;
            return;
        };
        if severity == Severity::Fatal && !was_fatal {
            let release = instance.release;
            return self.record_failure(release, failure, None, now);
        }
        self.outbox.note(Note::Obstructed { message: failure.message.clone() });
        if severity != Severity::Delay {
            self.rollout.show_failure(failure, now);
        }
    }

    /// Takes an instance out for good, and holds that against its release if it was meant to be up.
    pub(super) fn mark_failed(&mut self, index: usize, failure: Failure, now: Instant) {
        let instance = &mut self.instances[index];
        instance.is_healthy = false;
        if !instance.is_up() {
            return;
        }
        let release = instance.release;
        let served = instance.is_ready().then(|| now - instance.since);
        instance.enter(InstanceState::Draining, now);
        self.record_failure(release, failure, served, now);
        self.instances[index].caused_last_failure = true;
    }

    fn on_ready(&mut self, index: usize, now: Instant) {
        let is_first = !self.instances.any(Instance::is_ready);
        let instance = &mut self.instances[index];
        let Instance { id, release, since, .. } = *instance;
        instance.enter(InstanceState::Ready, now);
        // Once a oneshot instance has been in a snapshot it may have had its request, so it is never put back.
        instance.is_healthy = !self.spec.is_oneshot();
        self.idleness.record_start(now - since, &self.spec.scaling);
        self.outbox.note(Note::Ready { instance: id, after: now - since });
        self.on_release_ready(release);
        // A restart after a crash does not count as activity, or a crash loop would never sleep.
        let is_clean_start = self.rollout.record_start(release);
        let was_wanted = self.scaling.wanted() > 0 && !self.idleness.is_only_proving();
        match (is_first && is_clean_start, was_wanted) {
            // It has no reason of its own, so it goes when those that it was started for do.
            (true, true)
                if self.is_only_kept() && self.needs.wakefulness != Wakefulness::WithGroup => {}
            (true, true) => self.idleness.mark_active(now),
            (true, false) => self.idleness.mark_proving(now),
            (false, _) => {}
        }
    }

    /// Someone else's instance cannot be replaced, so it is waited for as if it were starting.
    pub(super) fn on_unhealthy(&mut self, index: usize, failure: Failure, now: Instant) {
        let instance = &mut self.instances[index];
        let Instance { release, since, .. } = *instance;
        if instance.is_ready() && self.rollout.how_to_inspect(release).is_some() {
            instance.enter(InstanceState::Starting, now);
            self.record_failure(release, failure, Some(now - since), now);
        } else {
            self.mark_failed(index, failure, now);
        }
    }

    /// The exit of an instance that has already failed only adds its status and output to that failure.
    fn on_exit(&mut self, index: usize, failure: Failure, now: Instant) {
        if self.has_finished(&self.instances[index], &failure) {
            self.on_finished(index, now);
        } else if self.instances[index].caused_last_failure
            && let Some(known) = self.rollout.last_failure_mut()
        {
            *known = Failure { message: std::mem::take(&mut known.message), ..failure };
        } else {
            self.mark_failed(index, failure, now);
        }
        self.instances[index].enter(InstanceState::Stopping, now);
    }

    /// `served` is for how long the instance had been ready, if it had.
    pub(super) fn record_failure(
        &mut self,
        release: ReleaseId,
        failure: Failure,
        served: Option<Duration>,
        now: Instant,
    ) {
        for instance in self.instances.iter_mut() {
            instance.caused_last_failure = false;
        }
        let message = failure.message.clone();
        let retry_in = self.rollout.record_failure(release, failure, served, now);
        self.outbox.note(Note::Failed { message, retry_in });
        // A wake that the good release can still meet goes on.
        if self.rollout.good().is_none_or(|good| good.id == release) {
            self.idleness.finish_wake();
        }
        if self.rollout.probation_of(release).is_some() {
            self.roll_back(release, now);
        }
    }
}

//! This describes a service's state to operators.

use std::time::Instant;

use rouse_shared::link::Gate;

use super::scaling::Reason;
use super::{Instance, Lifecycle};
use crate::planner::model::InstanceState;
use crate::planner::start_queue::Turn;
use crate::planner::status::{Explanation, InstanceCount, ServiceState, ServiceStatus};

impl Lifecycle {
    pub fn instance_count(&self) -> InstanceCount {
        let instances = self.instances.count(|instance| instance.state != InstanceState::Stopping);
        let can_sleep = !self.spec.is_pool && !self.spec.id.is_function();
        let is_asleep = can_sleep.then(|| instances == 0 && self.is_open());
        InstanceCount { instances, ceiling: self.ceiling(), is_asleep }
    }

    pub fn status(&self, now: Instant) -> ServiceStatus<'_> {
        let (state, reason) = self.state(now);
        ServiceStatus {
            spec: &self.spec,
            state,
            reason,
            requests: self.traffic.requests(),
            held: self.traffic.held(),
            wanted: self.scaling.wanted(),
            ceiling: self.ceiling(),
            instances: &self.instances,
            release: self.rollout.good().map(|release_state| release_state.id),
            pending_release: self.rollout.candidate().map(|release_state| release_state.id),
            last_failure: self.rollout.last_failure(),
        }
    }

    pub fn explain(&self, now: Instant) -> Explanation<'_> {
        Explanation {
            status: self.status(now),
            advice: self.scaling.explain(),
            prewarm: self.spec.scaling.prewarm.then(|| self.idleness.explain_prewarm()),
        }
    }

    fn is_open(&self) -> bool {
        self.published().is_none_or(|snapshot| snapshot.gate == Gate::Open)
    }

    fn state(&self, now: Instant) -> (ServiceState, String) {
        let decided = self.scaling.reason().to_string();
        let is_wanted = self.scaling.wanted() > 0;
        let is_backing_off = self.rollout.good().is_some_and(|good| good.is_backing_off(now));
        let needs_instance = is_wanted || self.rollout.good().is_none();
        let obstacle = self.instances.iter().find_map(|instance| instance.obstacle.as_ref());
        let obstacle = obstacle.map(|obstacle| &obstacle.failure.message);

        if self.is_halted() {
            (ServiceState::Stopped, decided)
        } else if self.instances.any(Instance::is_ready) {
            (ServiceState::Running, self.rollout_reason(decided))
        } else if self.is_refused_room() {
            let cause = obstacle.map_or(String::new(), |obstacle| format!(", and it {obstacle}"));
            let reason = format!(
                "there is no room for an instance{cause}; `rouse explain` says what is short"
            );
            let state = if self.bidder.wants_room() {
                ServiceState::Failed
            } else {
                ServiceState::Sleeping
            };
            (state, reason)
        } else if self.scaling.reason() == Reason::NoRoom && self.instances.is_empty() {
            let is_awaited = self.traffic.requests() > 0
                || self.idleness.is_asked_to_wake()
                || self.idleness.is_asked_to_sleep();
            (if is_awaited { ServiceState::Waking } else { ServiceState::Sleeping }, decided)
        } else if !self.is_open() || (is_backing_off && is_wanted) {
            (ServiceState::Failed, self.failure_message().into())
        } else if matches!(self.needs.turn, Turn::Wanted(_)) && !self.spec.id.is_function() {
            (ServiceState::Waking, "waiting for its turn under max_starts".into())
        } else if needs_instance && let Some(obstacle) = obstacle {
            (ServiceState::Waking, format!("it {obstacle}"))
        } else if needs_instance || self.instances.any(Instance::is_starting) {
            (ServiceState::Waking, self.rollout_reason(decided))
        } else if self.instances.any(|instance| !instance.caused_last_failure) {
            (ServiceState::Running, "going to sleep".into())
        } else {
            (ServiceState::Sleeping, self.rollout_reason(decided))
        }
    }

    /// A rollout or a freeze says more than the reason for the count, which is `decided`.
    fn rollout_reason(&self, decided: String) -> String {
        match self.rollout.candidate() {
            Some(candidate) if candidate.failures == 0 => "proving a new release".into(),
            Some(_) if self.rollout.good().is_some() => {
                "the new release failed to start, so the previous one stays in service".into()
            }
            Some(_) => format!("trying again; last time it {}", self.failure_message()),
            None if self.instances.any(Instance::is_frozen) => {
                format!("frozen until the next request; {decided}")
            }
            None => decided,
        }
    }

    fn failure_message(&self) -> &str {
        self.rollout.last_failure().map_or("", |failure| &failure.message)
    }
}

//! This describes a service's state to operators.

use std::time::Instant;

use rouse_shared::config::UpdateStrategy;
use rouse_shared::link::Gate;

use super::release_state::STABLE_AFTER;
use super::scaling::Reason;
use super::{Instance, Lifecycle};
use crate::planner::alarm::Alarm;
use crate::planner::coordinator::Condition;
use crate::planner::event::Note;
use crate::planner::model::InstanceState;
use crate::planner::start_queue::Turn;
use crate::planner::status::{
    Explanation, InstanceCount, LastFailure, ServiceState, ServiceStatus,
};

/// This many crashes in quick succession are a loop.
const CRASH_LOOP: u32 = 3;

impl Lifecycle {
    pub fn instance_count(&self) -> InstanceCount {
        let instances = self.instances.count(|instance| instance.state != InstanceState::Stopping);
        let has_failed = self.rollout.current().is_none_or(|current| current.failures > 0);
        InstanceCount {
            instances,
            ceiling: self.ceiling(),
            is_starting: self.instances.any(Instance::is_starting),
            is_ready: self.instances.any(Instance::is_ready),
            can_sleep: self.spec.can_sleep(),
            would_wake: self.is_open() && !has_failed,
        }
    }

    pub fn status(&self, now: Instant) -> ServiceStatus<'_> {
        let (state, reason) = self.state(now);
        let is_failing =
            state == ServiceState::Failed || (!self.is_halted() && self.has_new_release_failed());
        let last_failure = self.rollout.last_failure().map(|failure| LastFailure {
            failure,
            age: self.rollout.failed_at().map(|failed_at| now - failed_at),
            is_over: self.rollout.has_started_since_failure() && !is_failing,
        });
        ServiceStatus {
            spec: &self.spec,
            state,
            reason,
            requests: self.traffic.requests(),
            held: self.traffic.held(),
            streams: self.traffic.streams(),
            wanted: self.scaling.wanted(),
            ceiling: self.ceiling(),
            instances: &self.instances,
            release: self.rollout.current().map(|release_state| release_state.id),
            pending_release: self.rollout.pending().map(|release_state| release_state.id),
            is_on_probation: self.rollout.is_on_probation(),
            is_failing,
            last_failure,
            queued_for: self.queued_since.map(|since| now - since),
            kept_awake_by: Vec::new(),
        }
    }

    pub fn explain<'a>(&self, status: ServiceStatus<'a>) -> Explanation<'a> {
        Explanation {
            status,
            advice: self.scaling.explain(|reason| self.describe(reason)),
            prewarm: self.spec.scaling.prewarm.then(|| self.idleness.explain_prewarm()),
        }
    }

    /// Returns the state if it is not what was last noted. The reason for running changes with every request, so only
    /// a lasting one is given.
    pub fn take_new_state(&mut self, alarm: &mut Alarm) -> Option<Note> {
        let starts = self.instances.iter().filter(|instance| instance.is_underway());
        if let Some(began) = starts.map(|instance| instance.since).min() {
            let _ = alarm.poll(began + self.spec.policy.startup_timeout);
        }
        let (state, reason) = self.state(alarm.now);
        let reason = match state {
            ServiceState::Running => self.bypass.is_some().then(|| self.describe(Reason::Bypassed)),
            ServiceState::Sleeping => None,
            ServiceState::Waking | ServiceState::Stopped | ServiceState::Failed => Some(reason),
        };
        let note = Note::State(state, reason);
        let earlier = self.noted_state.replace(note.clone());
        (earlier != self.noted_state).then_some(note)
    }

    fn is_open(&self) -> bool {
        self.published().is_none_or(|snapshot| snapshot.gate == Gate::Open)
    }

    fn state(&self, now: Instant) -> (ServiceState, String) {
        let decided = self.describe(self.scaling.reason());
        let is_wanted = self.scaling.wanted() > 0;
        let is_backing_off = self.rollout.good().is_some_and(|good| good.is_backing_off(now));
        let needs_instance = is_wanted || self.rollout.good().is_none();
        let obstacle = self.instances.iter().find_map(|instance| instance.obstacle.as_ref());
        let obstacle = obstacle.map(|obstacle| &obstacle.failure.message);

        let blocker =
            self.directives.blocker.as_ref().filter(|_| !self.instances.any(Instance::is_up));
        let has_failed_dependency = self.failed_dependency().is_some()
            || blocker.is_some_and(|blocker| {
                blocker.condition == Condition::Doubtful && !self.idleness.is_asked_to_wake()
            });

        if self.is_told_to_halt() {
            (ServiceState::Stopped, decided)
        } else if let Some(cause) = self.traffic.port_error() {
            (ServiceState::Failed, cause.into())
        } else if has_failed_dependency {
            (ServiceState::Failed, self.describe(Reason::Dependency))
        } else if self.is_in_crash_loop(now) && !self.idleness.is_asked_to_wake() {
            (ServiceState::Failed, self.failure_message().into())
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
        } else if let Some(trouble) =
            self.trouble(now).filter(|_| !self.idleness.is_asked_to_wake())
        {
            (ServiceState::Failed, trouble)
        } else if self.ceiling() == 0
            && self.instances.is_empty()
            && (self.scaling.advised() > 0 || self.rollout.pending().is_some())
        {
            let is_awaited = self.traffic.requests() > 0
                || self.idleness.is_asked_to_wake()
                || self.idleness.is_asked_to_sleep();
            let state = if is_awaited { ServiceState::Waking } else { ServiceState::Sleeping };
            (state, Reason::NoRoom.to_string())
        } else if !self.is_open() || (is_backing_off && is_wanted) {
            (ServiceState::Failed, self.failure_message().into())
        } else if matches!(self.needs.turn, Turn::Wanted(_)) && blocker.is_some() {
            (ServiceState::Waking, self.describe(Reason::Dependency))
        } else if matches!(self.needs.turn, Turn::Wanted(_)) && !self.spec.id.is_function() {
            (ServiceState::Waking, "waiting for its turn under max_starts".into())
        } else if needs_instance && let Some(obstacle) = obstacle {
            (ServiceState::Waking, format!("it {obstacle}"))
        } else if let Some(result) =
            self.instances.iter().find_map(|instance| instance.last_probe.as_ref())
        {
            (ServiceState::Waking, format!("it {result}"))
        } else if is_wanted && !self.instances.is_empty() && !self.instances.any(Instance::is_up) {
            (ServiceState::Waking, "waiting for its previous instance to exit".into())
        } else if needs_instance || self.instances.any(Instance::is_starting) {
            (ServiceState::Waking, self.rollout_reason(decided))
        } else if self.instances.any(|instance| !instance.caused_last_failure) {
            (ServiceState::Running, "going to sleep".into())
        } else {
            (ServiceState::Sleeping, self.rollout_reason(decided))
        }
    }

    /// Says what is wrong with a service that has no instance ready. That holds through every new attempt
    /// and through sleep, until one succeeds.
    fn trouble(&self, now: Instant) -> Option<String> {
        let timeout = self.spec.policy.startup_timeout;
        let is_overdue =
            |instance: &&Instance| instance.is_underway() && now >= instance.since + timeout;
        // A single crash is being made good at once, unless nothing is wanted any more.
        let has_failed = self.rollout.current().is_some_and(|current| {
            current.cannot_start || current.failures > u32::from(self.scaling.wanted() > 0)
        });
        if has_failed || (self.rollout.good().is_none() && self.has_new_release_failed()) {
            Some(self.failure_message().into())
        } else if self.has_new_release_failed() {
            Some(self.fallback_reason())
        } else {
            let instance = self.instances.iter().find(is_overdue)?;
            Some(format!(
                "it is not ready after {} s; {}",
                timeout.as_secs(),
                instance.why_not_ready(self.rollout.how_to_inspect(instance.release))
            ))
        }
    }

    fn is_in_crash_loop(&self, now: Instant) -> bool {
        self.rollout
            .current()
            .is_some_and(|current| current.failures >= CRASH_LOOP && !current.cannot_start)
            && self.instances.any(Instance::is_ready)
            && self.instances.ready().all(|instance| now < instance.since + STABLE_AFTER)
    }

    fn has_new_release_failed(&self) -> bool {
        self.rollout.rejected().is_some()
            || self.rollout.pending().is_some_and(|pending| pending.failures > 0)
    }

    fn fallback_reason(&self) -> String {
        let mut reason = String::from(match self.rollout.rejected() {
            Some(_) => {
                "the new release failed on probation, so the previous one stays in service; `rouse wake` tries it again"
            }
            None => "the new release failed to start, so the previous one stays in service",
        });
        if self.spec.update_strategy == UpdateStrategy::Rolling
            && self.instances.any(Instance::is_ready)
        {
            reason += "; if the two cannot run at once, set update_strategy = \"recreate\"";
        }
        reason
    }

    /// A rollout or a freeze says more than the reason for the count, which is `decided`.
    fn rollout_reason(&self, decided: String) -> String {
        match self.rollout.pending() {
            Some(_) if !self.has_new_release_failed() => "proving a new release".into(),
            Some(_) if self.rollout.good().is_some() => self.fallback_reason(),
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

//! This is one plan for one service. Waking, sleeping, scaling and rollouts are all these same
//! steps.

use std::time::{Duration, Instant};

use rouse_shared::config::ReleaseId;
use rouse_shared::link::{Gate, Snapshot};
use rouse_shared::name::ServiceId;

use super::idleness::WakeDecision;
use super::instances::{DrainRules, InstanceTargets};
use super::release_state::ReleaseState;
use super::rollout::Releases;
use super::scaling::{self, Decision, Reason};
use super::{Instance, Lifecycle, division};
use crate::planner::alarm::Alarm;
use crate::planner::coordinator::{Directives, Needs};
use crate::planner::event::{Action, Note};
use crate::planner::proxies::Proxies;
use crate::planner::start_queue::Turn;

/// A plan may use this much from outside its service.
pub struct PlanContext<'a> {
    pub alarm: Alarm,
    pub proxies: &'a Proxies,
    pub directives: Directives,
    pub next_instance: &'a mut u64,
    /// All services share this count, so that a late report on a service that was removed cannot
    /// pass for one on a new service of the same name.
    pub last_generation: &'a mut u64,
    /// This is `drain_seconds`.
    pub drain_limit: Duration,
    /// This is the beginning of 1970, by the time of day as it is now.
    pub epoch: Instant,
    pub is_shutting_down: bool,
    pub is_platform_away: bool,
}

impl Lifecycle {
    pub fn plan(&mut self, context: &mut PlanContext<'_>, actions: &mut Vec<Action>) {
        self.needs = Needs::default();
        self.directives = std::mem::take(&mut context.directives);
        if let Some(function) = &mut self.function
            && let Some(spec) = function.take_new_spec(&mut context.alarm)
        {
            self.configure(spec);
        }
        self.give_up_overdue_starts(&mut context.alarm);
        self.judge_probation(&mut context.alarm);

        // What is someone else's stays as it is when the gateway exits.
        self.is_shutting_down = context.is_shutting_down && !self.spec.release.is_borrowed();
        self.decide_count(context);
        let releases = self.choose_instances(&mut context.alarm);
        self.start_missing_instances(&releases, context);
        self.publish(context);
        self.stop_drained_instances(context);
        self.bid(context);
        self.state_needs(&mut context.alarm);
        self.outbox.move_actions_to(actions);
    }

    /// Says whether nothing is left of the service. A function exists only while there is something
    /// to it, but its failure lasts out its pause.
    pub fn has_ended(&self, alarm: &mut Alarm) -> bool {
        if !self.instances.is_empty() {
            return false;
        }
        let is_unused_function = self.spec.id.is_function()
            && self.traffic.requests() == 0
            && self.scaling.wanted() == 0;
        self.is_removed
            || (is_unused_function
                && self.rollout.good().is_none_or(|good| good.poll_retry(alarm).is_ready()))
    }

    /// Returns how many instances to keep: those that are wanted, and beside them the spare ones.
    pub(super) fn wanted_with_spares(&self) -> u32 {
        match self.scaling.wanted() {
            0 => 0,
            wanted => (wanted + self.spec.scaling.spare).min(self.ceiling()),
        }
    }

    fn decide_count(&mut self, context: &mut PlanContext<'_>) {
        let mut advice = if let Some(reason) = self.halt_reason() {
            self.idleness.mark_asleep();
            self.speaks_for_group = false;
            let must_stay = self.directives.must_stay && self.failed_dependency().is_none();
            vec![if must_stay {
                Decision { wanted: 1, reason: Reason::Kept }
            } else {
                Decision { wanted: 0, reason }
            }]
        } else if self.is_shutting_down && self.spec.names_others() && !self.has_requests() {
            // It may call its dependencies as it exits, so it has to go before the proxy does.
            let is_kept = self.directives.keeper.is_some();
            vec![Decision {
                wanted: is_kept.into(),
                reason: if is_kept { Reason::Kept } else { Reason::ShuttingDown },
            }]
        } else if self.spec.is_oneshot() {
            vec![scaling::advise_oneshot(&self.traffic, self.ceiling())]
        } else if self.spec.is_pool {
            self.scaling.advise_pool(&self.spec, &mut context.alarm)
        } else {
            self.advise_by_activity(context)
        };
        for decision in &mut advice {
            decision.wanted = self.round_to_owners_size(decision.wanted);
        }
        self.scaling.decide(advice, self.ceiling());
    }

    fn halt_reason(&self) -> Option<Reason> {
        let blocker = self.directives.blocker.as_ref();
        if self.is_removed {
            Some(Reason::Removed)
        } else if self.spec.suspended {
            Some(Reason::Suspended)
        } else if self.is_stopped {
            Some(Reason::Stopped)
        } else {
            let is_serving = self.instances.any(Instance::is_ready);
            blocker.filter(|blocker| blocker.ends_dependent(is_serving)).map(|_| Reason::Dependency)
        }
    }

    fn advise_by_activity(&mut self, context: &mut PlanContext<'_>) -> Vec<Decision> {
        let own = self.decide_activity(context);
        let is_kept = self.directives.keeper.is_some();
        let has_own_reason = matches!(own, WakeDecision::Awake(_));
        let was_kept = matches!(self.scaling.reason(), Reason::Kept | Reason::Released);
        let activity = match own {
            WakeDecision::Asleep(_) if is_kept => WakeDecision::Awake(Reason::Kept),
            WakeDecision::Asleep(Reason::NoRequests) if was_kept && !self.instances.is_empty() => {
                WakeDecision::Asleep(Reason::Released)
            }
            own => own,
        };
        let Self { scaling, spec, instances, traffic, outbox, .. } = self;
        let mut advice = scaling.advise(spec, activity, instances, traffic, context, outbox);
        if is_kept && has_own_reason {
            advice.push(Decision { wanted: 1, reason: Reason::Kept });
        }
        if let Some(function) = &self.function
            && !self.idleness.is_asked_to_sleep()
        {
            advice.extend(function.advise(&mut context.alarm));
        }
        advice
    }

    pub(super) fn release_to_prove(&self) -> Option<ReleaseId> {
        let release =
            self.rollout.release_to_prove(self.spec.update_strategy, self.scaling.wanted());
        release.filter(|_| {
            self.halt_reason().is_none() && !(self.is_shutting_down && self.scaling.wanted() == 0)
        })
    }

    /// A release that is waiting out its back-off is not being proven yet.
    pub(super) fn is_proving(&self, alarm: &mut Alarm) -> bool {
        self.release_to_prove().is_some()
            && self.rollout.pending().is_some_and(|pending| pending.poll_retry(alarm).is_ready())
    }

    /// Chooses the releases to run and the instances to keep, and has the others drain.
    fn choose_instances(&mut self, alarm: &mut Alarm) -> Releases {
        let wanted = self.scaling.wanted();
        // A proof takes only room that is free.
        let proving = self.release_to_prove().filter(|_| self.ceiling() > 0);
        let releases = self.rollout.choose(proving, &self.instances, &self.spec, alarm);
        let targets = InstanceTargets {
            wanted,
            with_spares: self.wanted_with_spares(),
            displaced: self.bidder.displaced(),
        };
        self.instances.keep_most_useful(&releases, &targets, &self.traffic, alarm);
        releases
    }

    /// Tells the proxies which instances they may use, and how many slots of each.
    fn publish(&mut self, context: &mut PlanContext<'_>) {
        if self.should_freeze(context) {
            self.instances.announce_freeze();
        } else {
            self.instances.thaw(&mut self.outbox);
        }
        self.slots.divide(&mut self.instances, &self.traffic, &self.spec, context);
        let is_gone = self.is_removed && self.is_halted();
        let snapshot = Snapshot {
            service: self.spec.id.clone(),
            generation: 0,
            routes: self.routes.clone(),
            is_followed: false,
            policy: self.spec.policy.clone(),
            ceiling: self.ceiling(),
            gate: self.gate(&mut context.alarm),
            endpoints: self.instances.iter().filter_map(Instance::endpoint).collect(),
            shares: division::shares(&self.instances),
            is_oneshot: self.spec.is_oneshot(),
            ports: if is_gone { Vec::new() } else { self.spec.ports.clone() },
            takes_tls: self.takes_tls,
            needs_ports: self.is_shutting_down
                && !self.spec.depends_on.is_empty()
                && !self.instances.is_empty(),
            dependency: self.dependency_to_blame(),
            quiet_group: self.quiet_group(),
        };
        self.outbox.publish(snapshot, context.last_generation);
        division::record_snapshot(&mut self.instances, self.outbox.generation());
        self.instances.freeze_announced(&self.traffic, context.proxies, &mut self.outbox);
    }

    fn should_freeze(&self, context: &mut PlanContext<'_>) -> bool {
        let (Some(after), Some(active_at)) = (self.spec.scaling.freeze, self.idleness.active_at())
        else {
            return false;
        };
        // Someone else's containers call each other directly, which would not resume one.
        let may_be_called = self.direct_user.is_some()
            || (self.spec.release.is_borrowed() && self.directives.keeper.is_some());
        // A paused program could not show that it dies.
        self.traffic.requests() == 0
            && self.traffic.streams() == 0
            && !may_be_called
            && !context.is_platform_away
            && !self.rollout.is_probation_running()
            && !context.proxies.lacks_reports()
            && context.alarm.poll(active_at + after).is_ready()
    }

    fn gate(&self, alarm: &mut Alarm) -> Gate {
        if self.is_halted() {
            if self.is_removed { Gate::Removed } else { Gate::Stopped }
        } else if self.failed_dependency().is_some() {
            Gate::StartFailed
        } else if self.is_refused_room() {
            Gate::NoCapacity
        } else {
            self.failure_gate(alarm).unwrap_or(Gate::Open)
        }
    }

    /// Returns the gate of a service that cannot start at present, through a fault of its own.
    pub(super) fn failure_gate(&self, alarm: &mut Alarm) -> Option<Gate> {
        let mut is_failing = |release_state: &ReleaseState| {
            self.instances
                .any(|instance| instance.release == release_state.id && instance.is_fatal())
                || (release_state.cannot_start && release_state.poll_retry(alarm).is_pending())
        };
        let may_serve = |instance: &Instance| {
            (instance.is_up() && !instance.is_fatal()) || instance.can_return()
        };
        if self.instances.any(may_serve) || self.needs.turn != Turn::Unneeded {
            return None;
        }
        match (self.rollout.current(), self.rollout.pending()) {
            (Some(good), _) if is_failing(good) => Some(Gate::StartFailed),
            (None, Some(candidate)) if is_failing(candidate) => Some(Gate::NoGoodRelease),
            _ => None,
        }
    }

    /// Returns the dependency that is to blame if a request is refused, or waits in vain.
    fn dependency_to_blame(&self) -> Option<ServiceId> {
        let blocker = self.directives.blocker.as_ref()?;
        let is_waiting = self.needs.turn != Turn::Unneeded && !self.instances.any(Instance::is_up);
        (is_waiting || self.failed_dependency().is_some()).then(|| blocker.service.clone())
    }

    fn stop_drained_instances(&mut self, context: &mut PlanContext<'_>) {
        let mut rules = DrainRules::of(&self.spec, self.is_halted(), context.drain_limit);
        rules.standby = self.standby().map(|instance| instance.id);
        let has_stopped_healthy =
            self.instances.stop_drained(&rules, &self.traffic, context, &mut self.outbox);
        let could_serve =
            self.instances.any(|instance| instance.is_ready() || instance.can_return());
        if self.scaling.wanted() > 0 || could_serve {
            return;
        }
        if has_stopped_healthy {
            self.rollout.reset_failures();
            if self.spec.scaling.prewarm {
                self.persist();
            }
            self.outbox.note(Note::Sleeping { reason: self.describe(self.scaling.reason()) });
        }

        // Once nothing can be put back, only a new request or an operator wakes the service.
        let lacks_room = self.scaling.reason() == Reason::NoRoom;
        let is_starting =
            self.needs.turn != Turn::Unneeded || self.instances.any(Instance::is_starting);
        let awaits_room = lacks_room && self.idleness.is_asked_to_wake();
        if !is_starting && !awaits_room {
            self.idleness.mark_asleep();
            self.speaks_for_group &= self.has_requests();
            self.scaling.reset();
            if lacks_room {
                self.decide_count(context);
            }
        }
    }
}

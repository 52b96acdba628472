//! This weighs a service's own reasons to be awake: its traffic, its hours and its work.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use rouse_shared::link::Demand;

use super::busy::BusyWatch;
use super::idleness::{IdlenessInputs, WakeDecision};
use super::scaling::Reason;
use super::{Instance, Lifecycle, PlanContext};
use crate::planner::coordinator::Wakefulness;

impl Lifecycle {
    pub(super) fn record_activity(&mut self, demand: &Demand, now: Instant) {
        let is_serving = self.instances.any(Instance::is_ready);
        let requests = self
            .idleness
            .live_requests(demand.requests.saturating_sub(demand.resting), demand.held);
        let last_request_at = match demand.ended_micros_ago {
            _ if requests > 0 => now,
            Some(ago) => now.checked_sub(Duration::from_micros(ago)).unwrap_or(now),
            None => return,
        };
        self.idleness.record_requests(last_request_at, is_serving);
        // Requests that are over keep a service awake, but do not wake it.
        if requests > 0 || (is_serving && self.is_only_kept()) {
            self.idleness.mark_active(last_request_at);
        }
        self.keep_group_awake(last_request_at);
        let has_learned = self.idleness.learn_gap(last_request_at, &self.spec.scaling);
        if has_learned {
            self.persist();
        }
    }

    /// Work starts the idle period again, as a request does.
    pub(super) fn record_work(&mut self, now: Instant) {
        if self.instances.any(Instance::is_ready) {
            self.idleness.mark_active(now);
            self.keep_group_awake(now);
        }
    }

    pub(super) fn keep_group_awake(&mut self, active_at: Instant) {
        self.speaks_for_group |= self.directives.group_phase.heeds_request(active_at);
    }

    /// Decides whether the service has a reason of its own to be awake, and states that among its needs.
    pub(super) fn decide_activity(&mut self, context: &mut PlanContext<'_>) -> WakeDecision {
        let is_serving = self.instances.any(Instance::is_ready);
        if is_serving {
            self.idleness.finish_wake();
            self.busy.measure(&self.spec, &self.instances, &mut context.alarm, &mut self.outbox);
        } else {
            self.busy = BusyWatch::default();
        }
        self.is_within_hours = self.follow_hours(context);
        let is_on_its_way =
            self.instances.any(Instance::is_underway) || self.directives.wake.is_some();
        let inputs = IdlenessInputs {
            has_requests: self.has_requests(),
            has_streams: self.traffic.streams() > 0,
            has_connections: self.traffic.resting() > 0,
            is_on_probation: self.rollout.is_probation_running(),
            is_waking: !is_serving && self.scaling.wanted() > 0 && is_on_its_way,
            lacks_reports: context.proxies.lacks_reports(),
        };
        let by_traffic = self.idleness.decide(&self.spec.scaling, &inputs, &mut context.alarm);
        let decision = match by_traffic {
            WakeDecision::Awake(Reason::Requests | Reason::WakeAsked) => by_traffic,
            _ if self.bypass.is_some() => WakeDecision::Awake(Reason::Bypassed),
            _ if self.is_within_hours => WakeDecision::Awake(Reason::Hours),
            WakeDecision::Asleep(Reason::SleepAsked) => by_traffic,
            WakeDecision::Asleep(_) if is_serving && context.is_platform_away => {
                WakeDecision::Awake(Reason::PlatformAway)
            }
            WakeDecision::Asleep(_) if is_serving && self.direct_user.is_some() => {
                WakeDecision::Awake(Reason::InUse)
            }
            WakeDecision::Asleep(_) if is_serving => {
                let is_kept =
                    self.directives.keeper.is_some() || self.spec.scaling.min_replicas > 0;
                let Self { busy, spec, instances, outbox, .. } = self;
                let objection =
                    busy.objection(spec, is_kept, instances, &mut context.alarm, outbox);
                objection.map_or(by_traffic, WakeDecision::Awake)
            }
            WakeDecision::Awake(Reason::RecentlyActive(_)) => {
                self.busy.cpu_above_limit(&self.spec).map_or(by_traffic, WakeDecision::Awake)
            }
            _ => by_traffic,
        };
        if matches!(by_traffic, WakeDecision::Awake(_)) {
            self.busy.forget_answer();
        }
        // Only its own traffic speaks for the group of a service that could never sleep.
        self.speaks_for_group &=
            self.bypass.is_none() || matches!(by_traffic, WakeDecision::Awake(_));
        self.needs.wakefulness = self.wakefulness(decision);
        self.speaks_for_group &= matches!(decision, WakeDecision::Awake(_));
        decision
    }

    fn wakefulness(&self, decision: WakeDecision) -> Wakefulness {
        match decision {
            _ if self.spec.scaling.min_replicas > 0 && !self.spec.is_always_there() => {
                Wakefulness::WithGroup
            }
            WakeDecision::Awake(
                Reason::WakeAsked | Reason::Hours | Reason::Expected(_) | Reason::SaysBusy,
            ) => Wakefulness::WithGroup,
            WakeDecision::Awake(Reason::InUse) => Wakefulness::Alone,
            WakeDecision::Awake(_) if self.speaks_for_group => Wakefulness::WithGroup,
            WakeDecision::Awake(_) => Wakefulness::Alone,
            WakeDecision::Asleep(_) => Wakefulness::Asleep,
        }
    }

    /// Says whether it is now within `awake_hours`, and has the service planned again when that changes.
    fn follow_hours(&self, context: &mut PlanContext<'_>) -> bool {
        let Some(hours) = &self.spec.scaling.awake_hours else { return false };
        let now = context.alarm.now;
        let Ok(moment) = Timestamp::UNIX_EPOCH.checked_add(now - context.epoch) else {
            return false;
        };
        let (is_within, changes_at) = hours.at(moment);
        if let Some(changes_at) = changes_at {
            context.alarm.wake_at(now + changes_at.duration_since(moment).unsigned_abs());
        }
        is_within
    }
}

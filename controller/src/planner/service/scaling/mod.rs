//! This decides how many instances a service should have. Each rule gives its advice, and the
//! highest wins.

mod concurrency;
mod decision;
mod history;
mod peak;
mod scaler;
mod usage;

use std::collections::HashMap;
use std::time::Instant;

use rouse_shared::config::Service;
use rouse_shared::name::{InstanceId, ProxyId};

pub use decision::{Decision, Reason};
pub use history::LoadSample;

use super::idleness::WakeDecision;
use super::instances::InstanceSet;
use super::outbox::Outbox;
use super::traffic::Traffic;
use super::{Instance, PlanContext};
use crate::planner::alarm::Alarm;
use crate::planner::claims::Claims;
use crate::planner::event::{Action, Usage};
use crate::planner::status::Advice;
use scaler::{CurrentLoad, Scaler};

#[derive(Default)]
pub struct Scaling {
    decision: Decision,
    /// This is what each rule last asked for.
    advice: Vec<Decision>,
    /// A service has this only while it is awake and its count can vary.
    scaler: Option<Box<Scaler>>,
    /// A pool is sized by these.
    claims: Claims,
}

impl Scaling {
    pub fn wanted(&self) -> u32 {
        self.decision.wanted
    }

    pub fn reason(&self) -> Reason {
        self.decision.reason
    }

    /// Returns what the rules ask for before the ceiling is applied.
    pub fn advised(&self) -> u32 {
        self.advice.iter().map(|advice| advice.wanted).max().unwrap_or(0)
    }

    pub fn explain(&self, describe: impl Fn(Reason) -> String) -> Vec<Advice> {
        let explain = |advice: &Decision| Advice {
            instances: advice.wanted,
            reason: describe(advice.reason) + advice.pacing(),
            decides: advice.reason == self.decision.reason,
        };
        self.advice.iter().map(explain).collect()
    }

    /// Follows the highest advice, as far as the ceiling allows.
    pub fn decide(&mut self, advice: Vec<Decision>, ceiling: u32) {
        let highest = advice.iter().copied().reduce(Decision::or_higher).unwrap_or(self.decision);
        self.decision = if ceiling == 0 && highest.wanted > 0 {
            Decision { wanted: 0, reason: Reason::NoRoom }
        } else {
            Decision { wanted: highest.wanted.min(ceiling), ..highest }
        };
        self.advice = advice;
    }

    /// Advises a service or a function from its activity, its minimum and its load.
    pub fn advise(
        &mut self,
        spec: &Service,
        activity: WakeDecision,
        instances: &InstanceSet,
        traffic: &Traffic,
        context: &mut PlanContext<'_>,
        outbox: &mut Outbox,
    ) -> Vec<Decision> {
        let is_awake = matches!(activity, WakeDecision::Awake(_));
        // A function's minimum holds only while it has requests.
        let minimum =
            if spec.id.is_function() && !is_awake { 0 } else { spec.scaling.min_replicas };
        let mut advice = Vec::new();
        if minimum > 0 {
            let reason = if spec.is_always_there() { Reason::AlwaysThere } else { Reason::Minimum };
            advice.push(Decision { wanted: minimum, reason });
        }
        match activity {
            WakeDecision::Awake(reason) => {
                advice.push(Decision { wanted: spec.scaling.awake_replicas, reason })
            }
            WakeDecision::Asleep(reason) if minimum == 0 => {
                return vec![Decision { wanted: 0, reason }];
            }
            // With a minimum the service never sleeps, so its other rules go on while it is idle.
            WakeDecision::Asleep(_) => {}
        }
        if spec.scaling.max_replicas <= minimum.max(spec.scaling.awake_replicas) {
            return advice;
        }

        let in_service = || instances.iter().filter(|instance| instance.is_in_service());
        let current_load = CurrentLoad {
            wanted: self.decision.wanted,
            ready: in_service().count() as u32,
            requests: traffic.requests(),
            held: traffic.held(),
            lacks_reports: context.proxies.lacks_reports(),
        };
        let alarm = &mut context.alarm;
        let scaler = self.scaler.get_or_insert_with(|| Box::new(Scaler::new(alarm.now)));
        if current_load.ready > 0 && scaler.poll_measurement(spec, alarm).is_ready() {
            let measured = in_service().map(|instance| instance.id).collect();
            outbox.push(Action::Measure(spec.id.clone(), measured));
        }
        advice.extend(scaler.advise(spec, &current_load, alarm));
        advice
    }

    /// Advises a pool from its size and its recent claims.
    pub fn advise_pool(&mut self, spec: &Service, alarm: &mut Alarm) -> Vec<Decision> {
        let size = spec.scaling.min_replicas;
        let window = spec.scaling.stable_window;
        let mut advice = vec![Decision { wanted: size, reason: Reason::PoolSize }];
        let (claims, falls_at) = self.claims.recent(window, alarm.now);
        if spec.scaling.max_replicas > size {
            if let Some(falls_at) = falls_at {
                alarm.wake_at(falls_at);
            }
            advice.push(Decision { wanted: claims, reason: Reason::Claims { claims, window } });
        }
        advice
    }

    /// Takes on a count that was found running. Nothing is known of the load that it was started for.
    pub fn adopt(&mut self, wanted: u32, now: Instant) {
        self.decision.wanted = wanted;
        self.scaler.get_or_insert_with(|| Box::new(Scaler::new(now)));
    }

    /// What was learned of the load does not outlast a sleep.
    pub fn reset(&mut self) {
        self.scaler = None;
    }

    pub fn forget_history(&mut self, now: Instant) {
        if let Some(scaler) = &mut self.scaler {
            scaler.lose_history(self.decision.wanted, now);
        }
    }

    pub fn record_claim(&mut self, now: Instant) {
        self.claims.record(now);
    }

    pub fn record_load(
        &mut self,
        proxy: ProxyId,
        sample: LoadSample,
        spec: &Service,
        now: Instant,
    ) {
        if let Some(scaler) = &mut self.scaler {
            scaler.record_load(proxy, sample, spec, now);
        }
    }

    pub fn record_usage(
        &mut self,
        readings: &HashMap<InstanceId, Usage>,
        instances: &InstanceSet,
        spec: &Service,
        now: Instant,
    ) {
        let Some(scaler) = &mut self.scaler else { return };
        let usage_of = |instance: &Instance| {
            let mut usage = readings.get(&instance.id).copied().unwrap_or_default();
            if now - instance.since < spec.scaling.cpu_warm_up {
                usage.cpu_milli = None;
            }
            instance.is_ready().then_some(usage)
        };
        let counted = instances.iter().filter(|instance| instance.is_up() && !instance.is_spare);
        scaler.record_usage(&counted.map(usage_of).collect::<Vec<_>>(), spec, now);
    }

    pub fn do_without_usage(&mut self) {
        if let Some(scaler) = &mut self.scaler {
            scaler.do_without_usage();
        }
    }
}

/// A oneshot function wants one instance for each held request, as far as those in flight leave room.
pub fn advise_oneshot(traffic: &Traffic, ceiling: u32) -> Decision {
    let in_flight = traffic.requests().saturating_sub(traffic.held());
    let wanted = traffic.held().min(ceiling.saturating_sub(in_flight));
    Decision { wanted, reason: Reason::Oneshot }
}

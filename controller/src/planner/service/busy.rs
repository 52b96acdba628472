//! This keeps a service awake that has no requests but is at work, as its CPU shows or as it says itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rouse_shared::config::Service;
use rouse_shared::link::Endpoint;
use rouse_shared::name::InstanceId;

use super::instances::InstanceSet;
use super::outbox::Outbox;
use super::scaling::Reason;
use crate::planner::alarm::Alarm;
use crate::planner::event::{Action, Usage};

const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PERIOD: Duration = Duration::from_secs(15);
/// A service goes to sleep only on an answer that is this fresh.
const FRESH: Duration = Duration::from_millis(500);
/// Kubernetes has its first figures for a pod after about a minute. After this long there is taken to be no work.
const PATIENCE: Duration = Duration::from_secs(120);

/// This starts again after every sleep.
#[derive(Default)]
pub struct BusyWatch {
    measure_at: Option<Instant>,
    cpu: LatestAnswer<f64>,
    check: LatestAnswer<bool>,
}

/// This is the latest answer to a question, and any asking that is still open.
#[derive(Default)]
struct LatestAnswer<T> {
    latest: Option<(Instant, T)>,
    asked_at: Option<Instant>,
}

impl BusyWatch {
    /// Returns the CPU of the busiest instance, if any has a figure. A platform that has none at all counts as quiet.
    pub fn record_usage(
        &mut self,
        usage: Option<&HashMap<InstanceId, Usage>>,
        now: Instant,
    ) -> Option<f64> {
        let busiest = |usage: &HashMap<_, Usage>| {
            usage.values().filter_map(|usage| usage.cpu_milli).reduce(f64::max)
        };
        let cpu_milli = usage.map_or(Some(0.0), busiest)?;
        self.cpu = LatestAnswer { latest: Some((now, cpu_milli)), asked_at: None };
        Some(cpu_milli)
    }

    pub fn record_answer(&mut self, is_busy: bool, now: Instant) {
        if self.check.asked_at.take().is_some() {
            self.check.latest = Some((now, is_busy));
        }
    }

    /// Has the CPU read all the time that the service is awake, so that a pause in its work is not taken for the end.
    pub fn measure(
        &mut self,
        spec: &Service,
        instances: &InstanceSet,
        alarm: &mut Alarm,
        outbox: &mut Outbox,
    ) {
        if spec.scaling.busy_cpu_milli.is_some()
            && alarm
                .poll_periodic(self.measure_at.get_or_insert(alarm.now), period(spec))
                .is_ready()
        {
            self.cpu.asked_at.get_or_insert(alarm.now);
            outbox.push(Action::Measure(
                spec.id.clone(),
                instances.ready().map(|instance| instance.id).collect(),
            ));
        }
    }

    /// Returns why a service that has been idle for long enough should not sleep yet. One that `is_kept` would not
    /// anyway, but is asked all the same, since its work keeps the rest of its group awake.
    pub fn objection(
        &mut self,
        spec: &Service,
        is_kept: bool,
        instances: &InstanceSet,
        alarm: &mut Alarm,
        outbox: &mut Outbox,
    ) -> Option<Reason> {
        if let Some(reason) = self.cpu_above_limit(spec) {
            return Some(reason);
        }
        if self.cpu.latest.is_none()
            && self.cpu.asked_at.is_some_and(|at| alarm.poll(at + PATIENCE).is_pending())
        {
            return Some(Reason::MayBeBusy);
        }
        spec.scaling.busy_check.as_ref()?;
        let is_busy = self.check.latest.is_some_and(|(_, is_busy)| is_busy);
        let lifetime = if is_busy || is_kept { period(spec) } else { FRESH };
        let is_fresh =
            self.check.latest.is_some_and(|(at, _)| alarm.poll(at + lifetime).is_pending());
        if !is_fresh && self.check.asked_at.is_none() {
            self.check.asked_at = Some(alarm.now);
            let endpoints: Vec<Endpoint> =
                instances.iter().filter_map(|instance| instance.endpoint()).collect();
            outbox.push(Action::AskIfBusy(spec.id.clone(), endpoints));
        }
        let may_sleep = is_fresh || (is_kept && self.check.latest.is_some());
        if is_busy { Some(Reason::SaysBusy) } else { (!may_sleep).then_some(Reason::MayBeBusy) }
    }

    /// What a service said before its latest requests no longer holds.
    pub fn forget_answer(&mut self) {
        self.check.latest = None;
    }

    pub fn cpu_above_limit(&self, spec: &Service) -> Option<Reason> {
        let ((_, cpu_milli), limit) = self.cpu.latest.zip(spec.scaling.busy_cpu_milli)?;
        (cpu_milli > f64::from(limit)).then_some(Reason::UsesCpu { cpu_milli, limit })
    }
}

fn period(spec: &Service) -> Duration {
    (spec.scaling.idle / 4).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
}

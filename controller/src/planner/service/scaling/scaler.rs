//! These are the rules that follow a service's load while it is awake.

use std::task::Poll;
use std::time::{Duration, Instant};

use rouse_shared::config::Service;
use rouse_shared::name::ProxyId;

use super::concurrency::{self, Concurrency};
use super::decision::{Decision, Metric, Reason};
use super::history::{LoadHistory, LoadSample};
use super::peak::Peak;
use super::usage::Gauge;
use crate::planner::alarm::Alarm;
use crate::planner::event::Usage;

/// Knative evaluates this often too.
const EVALUATION_PERIOD: Duration = Duration::from_secs(2);

/// A scaler holds what a service has learned since it woke. It starts again after every sleep.
pub struct Scaler {
    history: LoadHistory,
    concurrency: Concurrency,
    load_advice: Option<Decision>,
    evaluate_at: Instant,
    /// These counts are kept for a stable window, until the averages have caught up.
    kept: Peak,
    cpu: Gauge,
    memory: Gauge,
    measure_at: Instant,
    /// The platform has no figures, so no count is kept for want of one.
    lacks_usage: bool,
}

/// This describes the service as it is now.
pub struct CurrentLoad {
    pub wanted: u32,
    pub ready: u32,
    /// This many requests are in flight or held.
    pub requests: u32,
    pub held: u32,
    /// Some of the load may be unreported.
    pub lacks_reports: bool,
}

impl Scaler {
    pub fn new(now: Instant) -> Self {
        Self {
            history: LoadHistory::new(now),
            concurrency: Concurrency::default(),
            load_advice: None,
            evaluate_at: now + EVALUATION_PERIOD,
            kept: Peak::default(),
            cpu: Gauge::new(Metric::Cpu),
            memory: Gauge::new(Metric::Memory),
            measure_at: now,
            lacks_usage: false,
        }
    }

    pub fn record_load(
        &mut self,
        proxy: ProxyId,
        sample: LoadSample,
        spec: &Service,
        now: Instant,
    ) {
        self.history.record(proxy, sample, spec.scaling.stable_window, now);
    }

    /// `usage` has an entry for every instance that is up, which is `None` for one that is not
    /// ready.
    pub fn record_usage(&mut self, usage: &[Option<Usage>], spec: &Service, now: Instant) {
        self.lacks_usage = false;
        self.cpu.evaluate(usage, &spec.scaling, now);
        self.memory.evaluate(usage, &spec.scaling, now);
    }

    pub fn do_without_usage(&mut self) {
        self.lacks_usage = true;
    }

    /// Some load went unseen, so what there is stays until a whole window has been seen again.
    pub fn lose_history(&mut self, instances: u32, now: Instant) {
        self.history = LoadHistory::new(now);
        self.kept.push(Decision { wanted: instances, reason: Reason::UnknownLoad }, now);
    }

    /// This is ready each time that CPU and memory should be read.
    pub fn poll_measurement(&mut self, spec: &Service, alarm: &mut Alarm) -> Poll<()> {
        let scaling = &spec.scaling;
        if scaling.target_cpu_milli.or(scaling.target_memory_mib).is_none() {
            return Poll::Pending;
        }
        alarm.poll_periodic(&mut self.measure_at, scaling.scale_interval)
    }

    pub fn advise(
        &mut self,
        spec: &Service,
        current_load: &CurrentLoad,
        alarm: &mut Alarm,
    ) -> Vec<Decision> {
        let scaling = &spec.scaling;
        let now = alarm.now;
        let floor = current_load
            .lacks_reports
            .then_some(Decision { wanted: current_load.wanted, reason: Reason::NoProxy });
        if current_load.held > 0 {
            let requests = current_load.requests;
            let slots = spec.policy.max_concurrency;
            self.kept.push(
                Decision {
                    wanted: requests.div_ceil(slots),
                    reason: Reason::Waiting { requests, slots },
                },
                now,
            );
        }
        if scaling.target_concurrency.is_none() {
            self.load_advice = None;
        }
        if let Some(target) = scaling.target_concurrency
            && alarm.poll_periodic(&mut self.evaluate_at, EVALUATION_PERIOD).is_ready()
        {
            let stable = self.history.mean(scaling.stable_window, now);
            let panic = self.history.mean(concurrency::panic_window(scaling), now);
            let rules = concurrency::Rules::of(scaling, target);
            self.load_advice =
                Some(self.concurrency.evaluate(&rules, current_load.ready, stable, panic, now));
        }
        let kept = self.kept.highest(scaling.stable_window, now);
        let usage = [&self.cpu, &self.memory].map(|gauge| {
            gauge.advice(scaling, current_load.wanted, now).filter(|_| !self.lacks_usage)
        });
        [floor, self.load_advice, kept].into_iter().chain(usage).flatten().collect()
    }
}

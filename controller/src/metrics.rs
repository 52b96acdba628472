//! These are the controller's Prometheus metrics.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use rouse_shared::log;

use crate::api::{InstanceStatus, Status};

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    pub wakes: IntCounterVec,
    pub sleeps: IntCounterVec,
    pub failures: IntCounterVec,
    instances: IntGaugeVec,
    ceiling: IntGaugeVec,
    unassigned: IntGaugeVec,
    config_ok: IntGauge,
    owner: IntGauge,
    log_lines_lost: IntCounter,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let counters = |name, help| IntCounterVec::new(Opts::new(name, help), &["service"]);
        let gauges = |name, help, labels| IntGaugeVec::new(Opts::new(name, help), labels);
        let metrics = Self {
            registry: Registry::new(),
            wakes: counters("rouse_wakes_total", "Starts from no instances, proofs included.")?,
            sleeps: counters("rouse_sleeps_total", "Times that the last instance was stopped.")?,
            failures: counters(
                "rouse_instance_failures_total",
                "Instances that failed to start, died or fell ill.",
            )?,
            instances: gauges("rouse_instances", "Instances by state.", &["service", "state"])?,
            ceiling: gauges("rouse_instance_ceiling", "The most instances allowed.", &["service"])?,
            unassigned: gauges(
                "rouse_pool_unassigned",
                "A pool's instances that are ready to be claimed.",
                &["service"],
            )?,
            config_ok: IntGauge::new(
                "rouse_config_ok",
                "1 if the files on disk are the configuration in force.",
            )?,
            owner: IntGauge::new("rouse_owner", "1 on the controller that plans and writes.")?,
            log_lines_lost: IntCounter::new(log::LOST_METRIC.0, log::LOST_METRIC.1)?,
        };
        let all: [Box<dyn Collector>; _] = [
            Box::new(metrics.wakes.clone()),
            Box::new(metrics.sleeps.clone()),
            Box::new(metrics.failures.clone()),
            Box::new(metrics.instances.clone()),
            Box::new(metrics.ceiling.clone()),
            Box::new(metrics.unassigned.clone()),
            Box::new(metrics.config_ok.clone()),
            Box::new(metrics.owner.clone()),
            Box::new(metrics.log_lines_lost.clone()),
        ];
        all.into_iter().try_for_each(|collector| metrics.registry.register(collector))?;
        Ok(metrics)
    }

    /// The gauges are taken from the status, so the two always agree. A controller that is not the
    /// owner has none, and says only that, so that sums over all gateways are right.
    pub fn render(&self, status: Option<&Status>) -> prometheus::Result<String> {
        self.owner.set(status.is_some().into());
        self.log_lines_lost.inc_by(log::lost_lines().saturating_sub(self.log_lines_lost.get()));
        let Some(status) = status else {
            return TextEncoder::new()
                .encode_to_string(&[self.owner.collect(), self.log_lines_lost.collect()].concat());
        };
        self.instances.reset();
        self.ceiling.reset();
        self.config_ok.set(status.config_errors.is_empty().into());
        self.unassigned.reset();
        for pool in &status.pools {
            self.unassigned.with_label_values(&[&pool.name]).set(pool.unassigned as i64);
            if let Some(ceiling) = pool.ceiling {
                self.ceiling.with_label_values(&[&pool.name]).set(ceiling.into());
            }
            self.count(&pool.name, &[]);
        }
        // A local pool's own instances are its unassigned ones.
        for service in status
            .services
            .iter()
            .filter(|service| status.pools.iter().all(|pool| pool.name != service.name.as_str()))
        {
            self.ceiling.with_label_values(&[service.name.as_str()]).set(service.ceiling.into());
            self.count(service.name.as_str(), &service.instances);
        }
        for function in &status.functions {
            self.count(function.name.label(), &function.instances);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    pub fn forget(&self, label: &str) {
        for counters in self.counters() {
            let _ = counters.remove_label_values(&[label]);
        }
    }

    fn count(&self, label: &str, instances: &[InstanceStatus]) {
        for state in InstanceStatus::STATE_NAMES {
            let count = instances.iter().filter(|instance| instance.state_name() == state).count();
            self.instances.with_label_values(&[label, state]).add(count as i64);
        }
        // A counter that first appears at 1 shows no increase.
        for counters in self.counters() {
            counters.with_label_values(&[label]);
        }
    }

    fn counters(&self) -> [&IntCounterVec; 3] {
        [&self.wakes, &self.sleeps, &self.failures]
    }
}

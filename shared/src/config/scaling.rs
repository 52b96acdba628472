//! This is the part of `[services.NAME.serverless]` that the planner applies.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::Overrides;
use super::awake_hours::{self, AwakeHours, Window};
use super::health_check;
use super::policy::Policy;
use super::reader::Table;
use super::service_port::Protocol;
use super::setting::kinds::{
    Limit, list, mebibytes, positive, real, real_seconds, seconds, switch, text,
};
use super::setting::settings;

pub const MOST_REPLICAS: u32 = 1000;
pub const MOST_WEIGHT: u32 = 1000;
/// Like Knative, scaling aims for this share of an instance's slots, which leaves room for a burst.
const TARGET_UTILIZATION: f64 = 0.7;

/// These settings say how many instances a service has, and for how long.
#[derive(Clone, Debug, PartialEq)]
pub struct Scaling {
    pub min_replicas: u32,
    pub max_replicas: u32,
    /// The service has at least this many instances while it is awake. It is more than one only where their owner
    /// has made more.
    pub awake_replicas: u32,
    /// While the service is awake, its owner or an autoscaler decides how many instances it has. Rouse only goes
    /// between none and `awake_replicas`.
    pub is_sized_by_owner: bool,
    /// The user has set `max_replicas`.
    pub is_maximum_chosen: bool,
    /// The service may have as many instances as fit. `max_replicas` is then the most that any
    /// service may have.
    pub is_auto: bool,
    /// When room is short, the service's part of it has this weight against the others'.
    pub weight: u32,
    /// This many instances are started ahead of need while the service is awake, and kept out of
    /// routing.
    pub spare: u32,
    pub idle: Duration,
    /// Open streams and TCP connections keep the service awake until they have been silent for this long, or else
    /// for ever.
    pub stream_idle: Option<Duration>,
    /// The user has set `stream_idle_seconds`.
    pub is_stream_idle_chosen: bool,
    /// A new release has to last this long before it is trusted.
    pub probation: Duration,
    /// This is shorter than `idle`.
    pub freeze: Option<Duration>,
    pub prewarm: bool,
    pub awake_hours: Option<AwakeHours>,
    /// The service does not sleep while an instance uses more than this, or says at this path that it is busy.
    pub busy_cpu_milli: Option<u32>,
    pub busy_check: Option<String>,
    pub group_calls_count: bool,

    /// Scaling aims for this many requests per instance, which is above 0 and at most
    /// `max_concurrency`. A function may have no target.
    pub target_concurrency: Option<f64>,
    pub stable_window: Duration,
    pub scale_down_delay: Duration,

    pub target_cpu_milli: Option<u32>,
    pub target_memory_mib: Option<u32>,
    /// CPU and memory are read this often.
    pub scale_interval: Duration,
    pub downscale_stabilization: Duration,
    /// Usage this close to its target changes nothing.
    pub tolerance: f64,
    /// A new instance's CPU is left out for this long.
    pub cpu_warm_up: Duration,
}

settings! {
    pub(super) struct ScalingSettings {
        /// This many instances never sleep.
        min_replicas: u32 = positive(MOST_REPLICAS).or(0),
        /// The service has at most this many instances, or with `"auto"` as many as fit.
        max_replicas: Limit<u32> = positive(MOST_REPLICAS).or_auto().or(Limit::At(1)),
        /// The service sleeps this long after the end of its last request.
        idle_seconds: Duration = seconds(604_800).or(Duration::from_secs(300)),
        /// WebSockets, event streams and TCP connections that have all been silent for this long no longer keep
        /// the service awake. Pings and comments count as silence. For HTTP it needs `max_streams`, and for TCP
        /// it is `idle_seconds` by default.
        stream_idle_seconds: Option<Limit<Duration>> = seconds(604_800).or_unlimited().showing(&Limit::<Duration>::Lifted),
        /// The service is awake within these hours, such as `["Mon-Fri 08:00-18:00"]`. Outside them a request
        /// still wakes it.
        awake_hours: Option<Vec<Window>> = list(text("HOURS", Window::parse)),
        /// Those hours are on the clock of this zone, such as `"Europe/Berlin"`. By default it is the machine's.
        time_zone: Option<TimeZone> = text("ZONE", awake_hours::time_zone),
        /// The service does not sleep while an instance uses more than this many millicores.
        busy_cpu_milli: Option<u32> = positive(1_000_000),
        /// Before the service sleeps, each instance is asked at this path. Status 200 with the body `true` means not now.
        busy_check: Option<String> = text("PATH", health_check::path).matching("^/"),
        /// With `false` on both ends, calls between pods of one group keep it awake only while they last for over a second.
        group_calls_count: bool = switch().or(true),
        /// If a new release dies or only fails this soon after it is ready, the last good one comes back.
        /// With 0 a release is trusted as soon as it is ready.
        probation_seconds: Duration = real_seconds(3600.0).or(Duration::from_secs(10)),
        /// Locally and on Docker, an instance is paused after this much idleness. It may have a fraction.
        freeze_seconds: Option<Duration> = real_seconds(604_800.0),
        /// Rouse learns when requests come, and wakes the service just before.
        prewarm: bool = switch().or(false),
        /// This many instances are started beyond the count and kept out of routing, so that scaling out
        /// takes one at once. They count towards `max_replicas`, and sleep with the service.
        spare: u32 = positive(MOST_REPLICAS).or(0),
        /// When room is short, the service's part of it has this weight against the others'.
        weight: u32 = positive(MOST_WEIGHT).or(1),
        /// Scaling aims for this many requests per instance, which is at most `max_concurrency`. By
        /// default it is 0.7 times that.
        target_concurrency: Option<f64> = real(0.01..=1_000_000.0),
        /// Load is averaged over this long. The panic window is a tenth of it, and at least 1 s.
        stable_window_seconds: Duration = seconds(3600).or(Duration::from_secs(60)),
        /// The highest count that load asked for within this time is kept.
        scale_down_delay_seconds: Duration = seconds(3600).or(Duration::ZERO),
        /// Scaling aims for this many millicores per instance, where 1000 is one core.
        target_cpu_usage_milli: Option<u32> = positive(1_000_000),
        /// Scaling aims for this many MiB per instance.
        target_memory_usage_mib: Option<u32> = mebibytes(10_000_000),
        /// CPU and memory are read this often.
        scale_interval_seconds: Duration = seconds(3600).or(Duration::from_secs(15)),
        /// CPU and memory shrink the service only to their highest result of this long.
        downscale_stabilization_seconds: Duration = seconds(3600).or(Duration::from_secs(300)),
    }
}

/// Reports the keys whose values are wrong in themselves.
pub(super) fn check_values(table: &Table<'_>) {
    ScalingSettings::read(Some(table), &Overrides::default());
}

impl Default for Scaling {
    fn default() -> Self {
        Self::read(None, &Policy::default(), Protocol::Http)
    }
}

impl Scaling {
    pub(super) fn read(table: Option<&Table<'_>>, policy: &Policy, protocol: Protocol) -> Self {
        let settings = ScalingSettings::read(table, &Overrides::default());
        let usual_target = TARGET_UTILIZATION * f64::from(policy.max_concurrency);
        // A client's pool keeps its connections open for ever.
        let usual_silence = (!protocol.is_http()).then_some(settings.idle_seconds);
        let windows = settings.awake_hours.filter(|windows| !windows.is_empty());
        let zone = || settings.time_zone.unwrap_or_else(TimeZone::system);
        let scaling = Self {
            min_replicas: settings.min_replicas,
            max_replicas: settings.max_replicas.into_option().unwrap_or(MOST_REPLICAS),
            awake_replicas: 1,
            is_sized_by_owner: false,
            is_maximum_chosen: (table.and_then(ScalingSettings::max_replicas))
                .is_some_and(|entry| !entry.is_zero()),
            is_auto: settings.max_replicas == Limit::Lifted,
            weight: settings.weight,
            spare: settings.spare,
            idle: settings.idle_seconds,
            is_stream_idle_chosen: settings.stream_idle_seconds.is_some(),
            stream_idle: settings.stream_idle_seconds.map_or(usual_silence, Limit::into_option),
            probation: settings.probation_seconds,
            freeze: settings.freeze_seconds.filter(|after| !after.is_zero()),
            prewarm: settings.prewarm,
            awake_hours: windows.map(|windows| AwakeHours { windows, zone: zone() }),
            busy_cpu_milli: settings.busy_cpu_milli,
            busy_check: settings.busy_check,
            group_calls_count: settings.group_calls_count,
            target_concurrency: Some(settings.target_concurrency.unwrap_or(usual_target)),
            stable_window: settings.stable_window_seconds,
            scale_down_delay: settings.scale_down_delay_seconds,
            target_cpu_milli: settings.target_cpu_usage_milli,
            target_memory_mib: settings.target_memory_usage_mib,
            scale_interval: settings.scale_interval_seconds,
            downscale_stabilization: settings.downscale_stabilization_seconds,
            tolerance: 0.1,
            cpu_warm_up: Duration::ZERO,
        };
        if let Some(table) = table {
            scaling.check(table, policy, protocol);
        }
        scaling
    }

    /// Reports the settings that are each valid, but not together.
    fn check(&self, table: &Table<'_>, policy: &Policy, protocol: Protocol) {
        let contradictions = [
            (
                ScalingSettings::min_replicas(table),
                self.min_replicas > self.max_replicas,
                "is above max_replicas",
                "lower it, or raise max_replicas, which is 1 unless set",
            ),
            (
                ScalingSettings::target_concurrency(table),
                self.target_concurrency > Some(policy.max_concurrency.into()),
                "is above max_concurrency, so no instance could reach it",
                "lower it, or raise max_concurrency",
            ),
            (
                ScalingSettings::spare(table),
                self.spare >= self.max_replicas,
                "leaves no instance within max_replicas to serve",
                "lower it, or raise max_replicas, which counts spare instances too",
            ),
            (
                ScalingSettings::freeze_seconds(table),
                self.freeze.is_some_and(|freeze| freeze >= self.idle),
                "is not below idle_seconds, so the service would be asleep first",
                "lower it, or raise idle_seconds",
            ),
            (
                ScalingSettings::freeze_seconds(table),
                self.freeze.is_some()
                    && (self.busy_check.is_some() || self.busy_cpu_milli.is_some()),
                "would pause the work that busy_check or busy_cpu_milli is there to protect",
                "remove one of the two",
            ),
            (
                ScalingSettings::prewarm(table),
                self.prewarm && self.min_replicas > 0,
                "is for a service that sleeps, but min_replicas is above 0",
                "remove one of the two",
            ),
        ];
        for (entry, holds, message, fix) in contradictions {
            if holds && let Some(entry) = entry {
                entry.refuse(message, fix);
            }
        }
        if self.awake_hours.is_none()
            && let Some(entry) = ScalingSettings::time_zone(table)
        {
            entry.warn("has no effect without awake_hours", "add those, or remove it");
        }
        if protocol.is_http()
            && policy.max_streams == 0
            && self.stream_idle.is_some()
            && let Some(entry) = ScalingSettings::stream_idle_seconds(table)
        {
            entry.warn(
                "has no effect, because streams count as requests",
                "set profile = \"app\", or max_streams",
            );
        }
        let targets = [
            ScalingSettings::target_concurrency(table),
            ScalingSettings::target_cpu_usage_milli(table),
            ScalingSettings::target_memory_usage_mib(table),
        ];
        if self.min_replicas.max(1) == self.max_replicas {
            for entry in targets.into_iter().flatten() {
                entry.warn(
                    "has no effect, because the number of instances is fixed",
                    "raise max_replicas",
                );
            }
        }
    }
}

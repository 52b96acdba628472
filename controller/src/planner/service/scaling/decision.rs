//! A decision says how many instances a service should have, and why.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Decision {
    pub wanted: u32,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Cpu,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reason {
    // Why there are none.
    Removed,
    Suspended,
    Stopped,
    /// The service is asleep, with nothing to wake it.
    #[default]
    NoRequests,
    Idle(Duration),
    SleepAsked,
    Proven,
    NoRoom,
    Dependency,
    /// It was awake only for the sake of other services.
    Released,
    ShuttingDown,
    /// The next request is expected only this long after the last.
    NotExpected(Duration),

    // Why there is at least one.
    WakeAsked,
    Requests,
    Streams,
    /// TCP connections are open, and count until they have been silent for this long.
    Connections(Option<Duration>),
    /// A dependent, or a member of its group, is awake.
    Kept,
    Hours,
    UsesCpu {
        cpu_milli: f64,
        limit: u32,
    },
    SaysBusy,
    MayBeBusy,
    AlwaysThere,
    Proving,
    /// The service had requests, or started, less than this long ago.
    RecentlyActive(Duration),
    Expected(Duration),
    /// Without a proxy, silence says nothing about idleness.
    NoProxy,
    PlatformAway,
    /// Something uses the service without going through the gateway.
    InUse,
    /// Anything could.
    Bypassed,
    Minimum,
    PoolSize,

    // Why there are so many. `needed` is the count before any pacing.
    Waiting {
        requests: u32,
        slots: u32,
    },
    Load {
        mean: f64,
        window: Duration,
        target: f64,
        needed: u32,
    },
    Panic {
        mean: f64,
        window: Duration,
        target: f64,
    },
    Delayed {
        needed: u32,
        delay: Duration,
    },
    UnknownLoad,
    Oneshot,
    Claims {
        claims: u32,
        window: Duration,
    },
    Usage {
        metric: Metric,
        mean: f64,
        target: u32,
        instances: u32,
        needed: u32,
    },
    Unreadable(Metric),
}

impl Decision {
    /// Returns the higher decision, or this one on a tie.
    pub fn or_higher(self, other: Self) -> Self {
        if other.wanted > self.wanted { other } else { self }
    }

    /// Returns what kept the reason's figures from being followed exactly, worded to follow the reason.
    pub fn pacing(&self) -> &'static str {
        let Self { wanted, reason } = *self;
        match reason {
            Reason::Load { needed, .. } if needed < wanted => "; one step at most halves the count",
            Reason::Usage { needed, .. } if needed < wanted => {
                "; shrinking waits for downscale_stabilization_seconds"
            }
            Reason::Usage { needed, .. } if needed > wanted => {
                "; one step adds at most 4, or doubles the count"
            }
            Reason::Panic { .. } | Reason::Waiting { .. } => {
                "; this holds for stable_window_seconds"
            }
            _ => "",
        }
    }
}

impl Metric {
    fn name_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Cpu => ("CPU", "millicores"),
            Self::Memory => ("memory", "MiB"),
        }
    }
}

impl fmt::Display for Reason {
    #[rustfmt::skip]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Removed => write!(f, "removed from the configuration"),
            Self::Suspended => write!(f, "suspended in its file"),
            Self::Stopped => write!(f, "stopped by hand"),
            Self::NoRequests => write!(f, "the next request wakes it"),
            Self::Idle(period) => write!(f, "no requests for {} s", period.as_secs()),
            Self::NoRoom => write!(f, "there is no room for it, or another service needs that more"),
            Self::SleepAsked => write!(f, "asked to sleep"),
            Self::NotExpected(gap) => write!(f, "no request is expected until {} s after the last", gap.as_secs()),
            Self::Proven => write!(f, "its release is proven, and the next request wakes it"),
            Self::Streams => write!(f, "it has open WebSockets or event streams"),
            Self::Connections(None) => write!(f, "it has open connections"),
            Self::Connections(Some(silence)) =>
                write!(f, "it has open connections, which count until they have been silent for {} s", silence.as_secs()),
            Self::Dependency => write!(f, "one of its dependencies is not available"),
            Self::ShuttingDown => write!(f, "the gateway is shutting down"),
            Self::Released => write!(f, "no other service needs it any more"),
            Self::Kept => write!(f, "kept awake for another service"),
            Self::PlatformAway => write!(f, "nothing sleeps while the platform cannot be reached"),
            Self::InUse => write!(f, "something uses it directly"),
            Self::Bypassed => write!(f, "traffic can reach it without Rouse"),
            Self::Hours => write!(f, "kept awake by awake_hours"),
            Self::UsesCpu { cpu_milli, limit } => write!(f, "it uses {cpu_milli:.0} millicores, and busy_cpu_milli is {limit}"),
            Self::SaysBusy => write!(f, "its busy_check says that it is at work"),
            Self::MayBeBusy => write!(f, "finding out whether it is at work"),
            Self::AlwaysThere => write!(f, "something else runs it, and it is taken to be always there"),
            Self::Proving => write!(f, "its new release has only just started"),
            Self::WakeAsked => write!(f, "asked to wake"),
            Self::Requests => write!(f, "it has requests"),
            Self::RecentlyActive(period) => write!(f, "sleeps after {} s without requests", period.as_secs()),
            Self::Expected(gap) => write!(f, "a request is expected within {} s of the last", gap.as_secs()),
            Self::NoProxy => write!(f, "a proxy is not connected, so its traffic is unknown"),
            Self::Minimum => write!(f, "kept awake by min_replicas"),
            Self::PoolSize => write!(f, "kept ready to be claimed"),
            Self::Oneshot => write!(f, "each request gets an instance of its own"),
            Self::Claims { claims, window } => write!(f, "{claims} were claimed within the last {} s", window.as_secs()),
            Self::Waiting { requests, slots } =>
                write!(f, "requests had to wait: {requests} at once, with {slots} slots per instance"),
            Self::Load { mean, window, target, needed } =>
                write!(f, "{mean:.1} requests at once over {} s, at {target:.1} per instance, need {needed}", window.as_secs()),
            Self::Panic { mean, window, target } =>
                write!(f, "a surge: {mean:.1} requests at once over {} s, at {target:.1} per instance", window.as_secs()),
            Self::Delayed { needed, delay } =>
                write!(f, "the load needs {needed}, but needed more within the last {} s", delay.as_secs()),
            Self::UnknownLoad => write!(f, "part of its recent load is unknown, so the count is kept"),
            Self::Usage { metric, mean, target, instances, needed } => {
                let (name, unit) = metric.name_and_unit();
                write!(f, "{name} averages {mean:.0} {unit} on {instances}, against a target of {target}, which needs {needed}")
            }
            Self::Unreadable(metric) => write!(f, "{} has no current reading, so the count is kept", metric.name_and_unit().0),
        }
    }
}

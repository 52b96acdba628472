//! These are the proxy's Prometheus metrics. No label takes its value from a request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use rouse_shared::log;

const SECONDS: [f64; 14] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    refusals: IntCounterVec,
    fallbacks: IntCounterVec,
    request_duration: HistogramVec,
    wake_duration: HistogramVec,
    in_flight: IntGaugeVec,
    held: IntGaugeVec,
    streams: IntGaugeVec,
    log_lines_lost: IntCounter,
    /// The gauges are added up anew for each scrape.
    rendering: Mutex<()>,
    pub link_up: IntGauge,
    pub connections: IntGauge,
    pub off_lane: IntCounter,
    pub access_lines_lost: IntCounter,
    pub traces_lost: IntCounter,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let counters =
            |name, help, label| IntCounterVec::new(Opts::new(name, help), &["service", label]);
        let gauges = |name, help| IntGaugeVec::new(Opts::new(name, help), &["service"]);
        let histograms = |name, help| {
            HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), &["service"])
        };
        fn add<M: Collector + Clone + 'static>(to: &Registry, metric: M) -> prometheus::Result<M> {
            to.register(Box::new(metric.clone())).map(|()| metric)
        }
        let all = Registry::new();
        Ok(Self {
            requests: add(
                &all,
                counters(
                    "rouse_requests_total",
                    "Requests that ended, refused ones included.",
                    "code",
                )?,
            )?,
            refusals: add(
                &all,
                counters(
                    "rouse_refusals_total",
                    "Requests that the gateway refused or cut.",
                    "reason",
                )?,
            )?,
            fallbacks: add(
                &all,
                counters(
                    "rouse_fallbacks_total",
                    "Requests that were given to the service's fallback.",
                    "reason",
                )?,
            )?,
            request_duration: add(
                &all,
                histograms(
                    "rouse_request_duration_seconds",
                    "From a request's arrival to its end.",
                )?,
            )?,
            wake_duration: add(
                &all,
                histograms("rouse_wake_duration_seconds", "How long requests waited for a wake.")?,
            )?,
            in_flight: add(&all, gauges("rouse_requests_in_flight", "Requests being forwarded.")?)?,
            held: add(&all, gauges("rouse_requests_held", "Requests waiting for an instance.")?)?,
            streams: add(
                &all,
                gauges(
                    "rouse_streams",
                    "Open WebSockets and event streams that are counted apart from requests.",
                )?,
            )?,
            log_lines_lost: add(&all, IntCounter::new(log::LOST_METRIC.0, log::LOST_METRIC.1)?)?,
            link_up: add(
                &all,
                IntGauge::new("rouse_link_up", "1 while the controller is connected.")?,
            )?,
            connections: add(
                &all,
                IntGauge::new("rouse_connections", "Open connections of clients.")?,
            )?,
            off_lane: add(
                &all,
                IntCounter::new(
                    "rouse_requests_off_lane_total",
                    "Requests forwarded by Pingora's ProxyHttp instead of the relay.",
                )?,
            )?,
            access_lines_lost: add(
                &all,
                IntCounter::new("rouse_access_log_lost_total", "Lines that could not be written.")?,
            )?,
            traces_lost: add(
                &all,
                IntCounter::new(
                    "rouse_traces_lost_total",
                    "Requests whose spans could not be exported.",
                )?,
            )?,
            rendering: Mutex::default(),
            registry: all,
        })
    }

    /// `service` is empty for requests that belong to none.
    pub fn of(self: &Arc<Self>, service: &str) -> ServiceMetrics {
        let (requests, refusals, fallbacks, duration, wakes) = Default::default();
        ServiceMetrics {
            all: self.clone(),
            service: service.into(),
            requests,
            refusals,
            fallbacks,
            duration,
            wakes,
        }
    }

    /// The gauges are read from admission's own counts here, so they cannot drift from them.
    /// Each of `loads` is a service's label, with its requests in flight, those that are held, and its streams.
    pub fn render<'a>(
        &self,
        loads: impl Iterator<Item = (&'a str, (u32, u32), u32)>,
    ) -> prometheus::Result<String> {
        let _alone = self.rendering.lock();
        self.in_flight.reset();
        self.held.reset();
        self.streams.reset();
        self.log_lines_lost.inc_by(log::lost_lines().saturating_sub(self.log_lines_lost.get()));
        for (service, (in_flight, held), streams) in loads {
            self.streams.with_label_values(&[service]).add(streams.into());
            self.in_flight.with_label_values(&[service]).add(in_flight.into());
            self.held.with_label_values(&[service]).add(held.into());
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// These are one service's series. Each is looked up once, because a lookup takes a lock that all
/// services share.
pub struct ServiceMetrics {
    all: Arc<Metrics>,
    service: String,
    requests: Counters<u16>,
    refusals: Counters<&'static str>,
    fallbacks: Counters<&'static str>,
    duration: OnceLock<Histogram>,
    wakes: OnceLock<Histogram>,
}

impl ServiceMetrics {
    pub fn record(&self, status: u16, duration: Duration) {
        let Self { all, service, .. } = self;
        self.requests.count(status, &all.requests, service);
        let histogram =
            self.duration.get_or_init(|| all.request_duration.with_label_values(&[service]));
        histogram.observe(duration.as_secs_f64());
    }

    pub fn record_refusal(&self, reason: &'static str) {
        self.refusals.count(reason, &self.all.refusals, &self.service);
    }

    pub fn record_fallback(&self, reason: &'static str) {
        self.fallbacks.count(reason, &self.all.fallbacks, &self.service);
    }

    pub fn record_wake(&self, held: Duration) {
        self.wakes
            .get_or_init(|| self.all.wake_duration.with_label_values(&[&self.service]))
            .observe(held.as_secs_f64());
    }

    /// Drops the series of a service that is gone. One that never existed is no error.
    pub fn forget(&self) {
        let Self { all, service, .. } = self;
        self.requests.forget(&all.requests, service);
        self.refusals.forget(&all.refusals, service);
        self.fallbacks.forget(&all.fallbacks, service);
        for histograms in [&all.request_duration, &all.wake_duration] {
            let _ = histograms.remove_label_values(&[service]);
        }
    }
}

/// These are the few counters that one service has in a family, by their second label.
#[derive(Default)]
struct Counters<Label>(ArcSwap<Vec<(Label, IntCounter)>>);

impl<Label: Copy + PartialEq + ToString> Counters<Label> {
    fn count(&self, label: Label, family: &IntCounterVec, service: &str) {
        if let Some((_, counter)) = self.0.load().iter().find(|(known, _)| *known == label) {
            return counter.inc();
        }
        let counter = family.with_label_values(&[service, &label.to_string()]);
        counter.inc();
        self.0.rcu(|known| [known.as_slice(), &[(label, counter.clone())]].concat());
    }

    fn forget(&self, family: &IntCounterVec, service: &str) {
        for (label, _) in self.0.load().iter() {
            let _ = family.remove_label_values(&[service, &label.to_string()]);
        }
    }
}

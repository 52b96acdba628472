//! This takes out the settings that cannot apply to a kind of service, with a warning for each that its file gives.

use super::pod::{PodSettings, ResourcesTable};
use super::policy::Policy;
use super::reader::Table;
use super::release::ProtocolSettings;
use super::scaling::Scaling;
use super::service::Service;

/// These keys of `serverless` are about requests, and a TCP connection has none that the gateway can see.
const ONLY_FOR_HTTP: [&str; 8] = [
    "request_timeout_seconds",
    "silence_timeout_seconds",
    "max_streams",
    "max_body_bytes",
    "upstream_idle_seconds",
    "waiting_page",
    "affinity",
    "monitors",
];

impl Service {
    pub(super) fn drop_http_settings(&mut self, table: &Table<'_>, serverless: &Table<'_>) {
        let Policy { max_concurrency, queue_depth, startup_timeout, .. } = self.policy;
        self.policy = Policy {
            max_concurrency,
            queue_depth,
            startup_timeout,
            request_timeout: None,
            ..Policy::default()
        };
        self.release.http2 = false;
        self.scaling.busy_check = None;
        let in_serverless =
            ONLY_FOR_HTTP.into_iter().chain(["busy_check"]).filter_map(|key| serverless.get(key));

        for entry in in_serverless.chain(ProtocolSettings::backend_http2(table)) {
            entry.warn("has no effect, because the service does not speak HTTP", "remove it");
        }
    }

    /// There is one thing at an address, and Rouse can neither pause nor measure it.
    pub(super) fn fit_to_address(&mut self, table: &Table<'_>, serverless: &Table<'_>) {
        let is_always_there = self.is_always_there();
        let Scaling { min_replicas, idle, stream_idle, probation, prewarm, .. } = self.scaling;
        self.scaling = Scaling {
            min_replicas: min_replicas.min(1).max(is_always_there.into()),
            prewarm: prewarm && !is_always_there,
            awake_hours: self.scaling.awake_hours.take(),
            busy_check: self.scaling.busy_check.take(),
            idle,
            stream_idle,
            probation,
            ..Scaling::default()
        };
        let unused = ["max_replicas", "spare", "freeze_seconds", "busy_cpu_milli"];
        let of_pod = PodSettings::keys()
            .into_iter()
            .chain(ResourcesTable::keys())
            .filter_map(|key| table.get(key.name));
        for entry in unused.into_iter().filter_map(|key| serverless.get(key)).chain(of_pod) {
            entry.warn("has no effect on a service at an `address`", "remove it");
        }
    }
}

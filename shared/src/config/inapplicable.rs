//! This takes out the settings that cannot apply to a kind of service or on a platform, with a remark for each that
//! its file gives.

use super::pod::{self, PodSettings, ResourcesTable};
use super::policy::Policy;
use super::reader::{Entry, Table};
use super::release::{ProgramSettings, ProtocolSettings};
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
        let of_pod = pod::keys()
            .into_iter()
            .chain(ResourcesTable::keys())
            .filter_map(|key| table.get(key.name));
        for entry in unused.into_iter().filter_map(|key| serverless.get(key)).chain(of_pod) {
            entry.warn("has no effect on a service at an `address`", "remove it");
        }
    }
}

pub(super) fn notice_keys_lost_on_docker(table: &Table<'_>, has_socket_activation: bool) {
    let socket_activation =
        ProgramSettings::socket_activation(table).filter(|_| has_socket_activation);
    notice_lost([(socket_activation, "a container opens its own port")], "the local platform");
    let of_nodes = [PodSettings::node_name(table), PodSettings::architecture(table)];
    notice_lost(of_nodes.map(|entry| (entry, "there is only one machine")), "Kubernetes");
    notice_lost([(PodSettings::pre_stop_seconds(table), "Docker has no such hook")], "Kubernetes");
}

pub(super) fn notice_keys_lost_on_kubernetes(table: &Table<'_>, has_socket_activation: bool) {
    let keys = [
        (
            ProgramSettings::socket_activation(table).filter(|_| has_socket_activation),
            "a pod opens its own port",
        ),
        (ProgramSettings::stop_signal(table), "a pod is sent its image's STOPSIGNAL"),
        (ProgramSettings::user(table), "a pod runs as `run_as_user`"),
    ];
    notice_lost(keys, "the local platform");
}

/// Each key comes with the reason why it has no effect. `home` is the platform on which it has one.
fn notice_lost<'a>(keys: impl IntoIterator<Item = (Option<Entry<'a>>, &'a str)>, home: &str) {
    for (entry, reason) in keys {
        if let Some(entry) = entry {
            entry.notice(format!("has no effect: {reason}"), format!("it can stay, for {home}"));
        }
    }
}

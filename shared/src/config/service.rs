//! One `[services.NAME]` table.

use std::time::Duration;

use super::capacity::Footprint;
use super::environment::Environment;
use super::platform::Platform;
use super::pod::Pod;
use super::policy::Policy;
use super::reader::Table;
use super::release::Release;
use super::scaling::{MOST_REPLICAS, MOST_WEIGHT, Scaling, is_auto};
use crate::name::ServiceId;
use crate::route::Route;

const NO_STORAGE: &str = "a sleeping service keeps no storage; use a database or an object store";
const ONE_PORT: &str = "the gateway wakes a service for HTTP on one port; serve everything there";

/// Keys of Hakopod's format that Rouse cannot honour and a program would miss, and what to do.
const REFUSED: [(&str, &str); 13] = [
    ("volume", NO_STORAGE),
    ("mounts", NO_STORAGE),
    ("ports", ONE_PORT),
    ("http", ONE_PORT),
    ("public_tcp", ONE_PORT),
    ("certificate_mounts", "the gateway speaks plain HTTP to a service; end TLS in front of it"),
    ("gpu", "a GPU cannot be reserved for a sleeping service; run it as an ordinary one"),
    ("autoscaling", "Rouse scales the service itself; set max_replicas in `serverless`"),
    ("job", "a job is not woken by requests; move it to a service of its own"),
    ("bindings", "Rouse knows no managed databases; pass the address in `env` or `secrets`"),
    ("aws_identity", "Rouse issues no cloud identity; pass credentials in `secrets`"),
    ("readiness", "Rouse probes the service itself; give the path as `healthcheck`"),
    ("temporary_mounts", "Rouse mounts nothing; write temporary files under /tmp"),
];

/// Keys for the rest of Hakopod's platform.
const WITHOUT_EFFECT: [&str; 6] =
    ["networks", "network_access", "private_egress", "depends_on", "tls", "update_strategy"];

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub id: ServiceId,
    /// The instances of a pool are there to be claimed by functions.
    pub is_pool: bool,
    /// `SERVICE.NAME.DOMAIN` comes first.
    pub routes: Vec<Route>,
    /// Stopped by the file rather than by `rouse stop`.
    pub suspended: bool,
    pub policy: Policy,
    pub scaling: Scaling,
    pub release: Release,
    /// On the local platform.
    pub footprint: Option<Footprint>,
}

impl Service {
    /// Returns a stand-in for a service that has instances but is no longer in any file.
    pub fn unconfigured(id: ServiceId) -> Self {
        Self {
            id,
            is_pool: false,
            routes: Vec::new(),
            suspended: false,
            policy: Policy::default(),
            scaling: Scaling::default(),
            release: Release::default(),
            footprint: None,
        }
    }

    pub fn is_oneshot(&self) -> bool {
        self.release.function().is_some_and(|it| it.oneshot)
    }

    pub(super) fn read_pool(id: ServiceId, table: &Table<'_>, size_window: Duration) -> Self {
        let count = |key| table.get(key)?.number(1..=MOST_REPLICAS);
        let size = count("size").unwrap_or(2);
        let is_auto = table.get("max_size").is_some_and(|it| is_auto(&it));
        let max_size = if is_auto { MOST_REPLICAS } else { count("max_size").unwrap_or(size) };
        let weight = table.get("weight").and_then(|it| it.positive(MOST_WEIGHT)).unwrap_or(1);
        let footprint = Some(Pod::judge_resources(table, is_auto));
        if max_size < size {
            table.refuse("max_size is below size", "raise it, or remove it for a pool of one size");
        }
        let release = Release::read(table, &Environment::default(), &Platform::Local);
        for entry in
            ["local_port", "workload", "image"].into_iter().filter_map(|key| table.get(key))
        {
            entry.refuse(
                "cannot be part of a local pool",
                "give it a `command` or a `source` that listens on $HOST and $PORT",
            );
        }
        table.finish();
        let scaling = Scaling {
            min_replicas: size,
            max_replicas: max_size,
            is_auto,
            weight,
            stable_window: size_window,
            ..Scaling::default()
        };
        Self { is_pool: true, scaling, release, footprint, ..Self::unconfigured(id) }
    }

    pub(super) fn read(
        id: ServiceId,
        routes: Vec<Route>,
        table: &Table<'_>,
        serverless: &Table<'_>,
        inherited: &Environment,
        platform: &Platform,
    ) -> Self {
        let policy = Policy::read(serverless);
        let mut service = Self {
            id,
            is_pool: false,
            routes,
            suspended: table.get("suspended").and_then(|entry| entry.flag()).unwrap_or(false),
            scaling: Scaling::read(serverless, &policy),
            policy,
            release: Release::read(table, inherited, platform),
            footprint: None,
        };
        if !platform.capabilities().can_freeze
            && service.scaling.freeze.take().is_some()
            && let Some(entry) = serverless.get("freeze_seconds")
        {
            entry.notice(
                "has no effect: Kubernetes cannot pause a pod",
                "it can stay, for the local platform",
            );
        }
        if !platform.capabilities().runs_images
            && service.scaling.max_replicas > 1
            && let Some(entry) = table.get("local_port")
        {
            entry.refuse(
                "one port allows one instance, but max_replicas is above 1",
                "have the program listen on $PORT and remove local_port",
            );
        }
        if platform.capabilities().has_machine_budget && table.get("workload").is_none() {
            service.footprint = Some(Pod::judge(table, service.scaling.is_auto));
        }
        judge_fixed_keys(table);
        serverless.finish();
        table.finish();
        service
    }
}

/// The keys that leave a serverless service no choice.
fn judge_fixed_keys(table: &Table<'_>) {
    if let Some(entry) = table.get("public")
        && entry.flag() == Some(false)
    {
        entry.refuse(
            "only a public service can be woken by requests",
            "set it to true, or remove it",
        );
    }
    if let Some(entry) = table.get("replicas")
        && entry.number(0..=u32::MAX).is_some_and(|replicas| replicas != 1)
    {
        entry.refuse("must be 1 or absent", "set min_replicas and max_replicas in `serverless`");
    }
    for (key, fix) in REFUSED {
        if let Some(entry) = table.get(key) {
            entry.refuse("cannot be combined with `serverless`", fix);
        }
    }
    for entry in WITHOUT_EFFECT.into_iter().filter_map(|key| table.get(key)) {
        entry.notice("has no effect in Rouse", "it can stay, for Hakopod");
    }
}

//! This is one `[services.NAME]` table.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::Overrides;
use super::capacity::Footprint;
use super::defaults::{Defaults, Profile, ProfileSetting};
use super::environment::Environment;
use super::external::ExternalSettings;
use super::hakopod;
use super::platform::Platform;
use super::pod::{self, PodConfig, PodSettings, ResourcesTable};
use super::policy::{self, Policy};
use super::reader::{Entry, Table};
use super::relations::RelationSettings;
use super::release::{ProtocolSettings, Release, ServiceProgramSettings, program_keys};
use super::routes::PrefixSettings;
use super::scaling::{MOST_REPLICAS, MOST_WEIGHT, Scaling, ScalingSettings};
use super::service_port::{PortSettings, Protocol, ServicePort};
use super::setting::kinds::{Limit, custom, positive, shape, switch, texts_shape, whole};
use super::setting::{Key, Shape, settings};
use crate::name::ServiceId;
use crate::route::Route;

/// A health check is tried with at most this many of the hosts that a file lists.
const MOST_PROBE_HOSTS: usize = 4;

const NO_STORAGE: &str = "on Docker, use `volumes`; elsewhere a sleeping service keeps no storage, so use a database or an object store";
const ONE_PORT: &str =
    "a service has one port; for one that is not HTTP, set `protocol` and `listen`";

/// Rouse cannot honour these keys of Hakopod's format, and a program would miss them. Each comes
/// with what to do instead.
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

/// These keys are for the rest of Hakopod's platform.
const WITHOUT_EFFECT: [&str; 4] = ["networks", "network_access", "private_egress", "tls"];

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub id: ServiceId,
    /// The instances of a pool are there to be claimed by functions.
    pub is_pool: bool,
    /// `SERVICE.NAME.DOMAIN` comes first, and the routes of `[[routes]]` that name the service come last.
    pub routes: Vec<Route>,
    /// A file gives a service at most one.
    pub ports: Vec<ServicePort>,
    pub depends_on: Vec<ServiceId>,
    /// A group is named like a service: `APP/GROUP`.
    pub group: Option<ServiceId>,
    /// The file stops the service, rather than `rouse stop`.
    pub suspended: bool,
    pub update_strategy: UpdateStrategy,
    /// The user has chosen the strategy, so nothing that is known of the program changes it.
    pub is_strategy_chosen: bool,
    pub policy: Policy,
    pub scaling: Scaling,
    pub release: Release,
    /// Only a platform with a budget has this, and only for what Rouse runs itself.
    pub footprint: Option<Footprint>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum UpdateStrategy {
    /// A new instance starts beside the one that it replaces.
    #[default]
    Rolling,
    /// An instance starts only when those that it replaces have gone.
    Recreate,
}

/// A service is read with this much from outside its own table.
pub(super) struct ServiceContext<'a> {
    pub platform: &'a Platform,
    pub defaults: &'a Defaults<'a>,
    pub environment: &'a Environment,
    /// The installation's `max_body_bytes` was set, and so also binds applications.
    pub has_body_limit: bool,
    pub has_hakopod_defaults: bool,
}

settings! {
    pub(super) struct ServiceSettings {
        /// The service stays stopped.
        suspended: bool = switch().or(false),
        /// With `"recreate"`, an instance starts only when the one that it replaces has gone, and requests
        /// are held meanwhile. Use it for a program that locks its data. It is the default for PostgreSQL, for
        /// a container that can write to a volume or is someone else's, and for a service at an `address`.
        update_strategy: Option<UpdateStrategy> =
            custom(UpdateStrategy::shape(), UpdateStrategy::read).showing(&String::from("rolling")),
    }
    by_hand {
        /// This table, even empty, makes the service Rouse's. A service without it is skipped, with a notice.
        serverless: Shape::Shared("serverless", Box::new(Shape::Table(serverless_keys()))),
        /// The service also answers at these host names. `*.example.com` is a wildcard.
        hosts: texts_shape(),
        /// This service answers instead while this one is stopped or has failed. One of another application is
        /// `APP/SERVICE`.
        fallback: shape(json!({ "type": "string" })),
        /// This key of Hakopod's must be `true`, or absent.
        public: shape(json!({ "const": true })),
        /// This key of Hakopod's must be 1 or 0, or absent.
        replicas: shape(json!({ "enum": [0, 1] })),
    }
}

settings! {
    struct LocalPoolSettings {
        /// This many instances wait to be claimed.
        size: u32 = whole(1..=MOST_REPLICAS).or(2),
        /// The pool may grow to this size with its claims, or with `"auto"` to as many as fit. By default
        /// it does not grow.
        max_size: Option<Limit<u32>> = whole(1..=MOST_REPLICAS).or_auto(),
        /// When room is short, the pool's part of it has this weight against the others'.
        weight: u32 = positive(MOST_WEIGHT).or(1),
    }
}

pub(super) fn keys() -> Vec<Key> {
    let ignored = WITHOUT_EFFECT.map(hakopod::key_without_effect);
    let refused = REFUSED.map(|(name, fix)| Key::new(name, fix, Shape::Refused));
    let applied = [
        ServiceSettings::keys(),
        PrefixSettings::keys(),
        PortSettings::keys(),
        RelationSettings::keys(),
        program_keys(),
        ExternalSettings::keys(),
        ServiceProgramSettings::keys(),
        ProtocolSettings::keys(),
        pod::keys(),
    ];
    applied.into_iter().flatten().chain(ignored).chain(refused).collect()
}

pub(super) fn serverless_keys() -> Vec<Key> {
    [ProfileSetting::keys(), ScalingSettings::keys(), policy::keys()]
        .into_iter()
        .flatten()
        .collect()
}

pub(super) fn pool_keys() -> Vec<Key> {
    let refused = ServiceProgramSettings::keys()
        .into_iter()
        .map(|key| Key::new(key.name, "", Shape::Refused));
    [LocalPoolSettings::keys(), program_keys(), ProtocolSettings::keys(), PodSettings::keys()]
        .into_iter()
        .flatten()
        .chain(refused)
        .collect()
}

impl Service {
    /// Says whether the service is of a kind that sleeps. A pool, a function and a bare address are not.
    pub fn can_sleep(&self) -> bool {
        !self.is_pool && !self.id.is_function() && !self.is_always_there()
    }

    /// Returns a stand-in for a service that has instances but is no longer in any file.
    pub fn unconfigured(id: ServiceId) -> Self {
        Self {
            id,
            is_pool: false,
            routes: Vec::new(),
            ports: Vec::new(),
            depends_on: Vec::new(),
            group: None,
            suspended: false,
            update_strategy: UpdateStrategy::default(),
            is_strategy_chosen: false,
            policy: Policy::default(),
            scaling: Scaling::default(),
            release: Release::default(),
            footprint: None,
        }
    }

    /// Makes `recreate` the strategy, unless the user has chosen one.
    pub fn keep_releases_apart(&mut self) {
        if !self.is_strategy_chosen {
            self.update_strategy = UpdateStrategy::Recreate;
        }
    }

    /// Says whether the service is only an address, which Rouse can neither start nor stop.
    pub fn is_always_there(&self) -> bool {
        self.release.external().is_some_and(|external| external.start_command.is_none())
    }

    pub fn names_others(&self) -> bool {
        !self.depends_on.is_empty() || self.group.is_some()
    }

    /// Returns each service, with its weight, of each of this one's routes that is split between several.
    pub fn sides(&self) -> impl Iterator<Item = (&ServiceId, &u32)> {
        self.routes.iter().map(|route| &route.services).filter(|sides| sides.len() > 1).flatten()
    }

    pub fn is_oneshot(&self) -> bool {
        self.release.function().is_some_and(|function| function.oneshot)
    }

    /// Returns the hosts that the program may expect to be called by, with those that its file lists first.
    pub fn probe_hosts(&self) -> Vec<String> {
        let (own, listed) = self.routes.split_at(self.routes.len().min(1));
        let mut seen = HashSet::new();
        listed
            .iter()
            .filter(|route| seen.insert(&route.host))
            .take(MOST_PROBE_HOSTS)
            .chain(own)
            .map(|route| route.host.replacen('*', "www", 1))
            .collect()
    }

    pub(super) fn read_pool(
        id: ServiceId,
        table: &Table<'_>,
        size_window: Duration,
        platform: &Platform,
    ) -> Self {
        let LocalPoolSettings { size, max_size, weight } =
            LocalPoolSettings::read(Some(table), &Overrides::default());
        let is_auto = max_size == Some(Limit::Lifted);
        let max_size = max_size.map_or(size, |limit| limit.into_option().unwrap_or(MOST_REPLICAS));
        if max_size < size {
            table.refuse("max_size is below size", "raise it, or remove it for a pool of one size");
        }
        let release = Release::read_pool(table, platform);
        let pod = release.pod.clone().unwrap_or_else(|| PodConfig::check_for_pool(table));
        let footprint =
            Some(Footprint::of(&pod, is_auto || ResourcesTable::resources(table).is_some()));
        for entry in ServiceProgramSettings::keys().iter().filter_map(|key| table.get(key.name)) {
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

    /// Returns the service, and its profile.
    pub(super) fn read<'a>(
        id: ServiceId,
        routes: Vec<Route>,
        protocol: Protocol,
        table: &Table<'_>,
        serverless: Table<'a>,
        context: &ServiceContext<'a>,
    ) -> (Self, Profile) {
        let platform = context.platform;
        let (serverless, profile) = context.defaults.apply_to(serverless);
        let serverless = &serverless;
        let settings = ServiceSettings::read(Some(table), &Overrides::default());
        let policy = Policy::read(Some(serverless), profile);
        let release = Release::read(table, protocol, context.environment, platform);
        let runs_alone = protocol == Protocol::Postgres
            || release.external().is_some()
            || release.container().is_some()
            || release.run_options.has_data();
        let mut service = Self {
            routes,
            suspended: settings.suspended,
            update_strategy: settings.update_strategy.unwrap_or_default(),
            is_strategy_chosen: settings.update_strategy.is_some(),
            scaling: Scaling::read(Some(serverless), &policy, protocol),
            policy,
            release,
            ..Self::unconfigured(id)
        };
        if runs_alone {
            service.keep_releases_apart();
        }
        if !protocol.is_http() {
            service.drop_http_settings(table, serverless);
        }
        if service.release.external().is_some() {
            service.fit_to_address(table, serverless);
        }
        if profile == Profile::App {
            service.apply_app_profile(table, context);
        }
        if context.has_hakopod_defaults {
            service.release.apply_hakopod_defaults(table, platform);
        }
        if service.update_strategy == UpdateStrategy::Recreate
            && service.scaling.max_replicas > 1
            && let Some(entry) = ServiceSettings::update_strategy(table)
        {
            entry.warn(
                "keeps releases apart, but max_replicas still lets several instances of one run at once",
                "remove max_replicas if the program must run alone",
            );
        }
        if !platform.capabilities().can_freeze
            && service.scaling.freeze.take().is_some()
            && let Some(entry) = ScalingSettings::freeze_seconds(serverless)
        {
            entry.notice(
                "has no effect: Kubernetes cannot pause a pod",
                "it can stay, for the local platform",
            );
        }
        if !platform.capabilities().runs_images
            && service.scaling.max_replicas > 1
            && let Some(entry) = ServiceProgramSettings::local_port(table)
        {
            entry.refuse(
                "one port allows one instance, but max_replicas is above 1",
                "have the program listen on $PORT and remove local_port",
            );
        }
        if platform.capabilities().has_machine_budget
            && ServiceProgramSettings::workload(table).is_none()
            && ServiceProgramSettings::container(table).is_none()
            && service.release.external().is_none()
        {
            let is_auto = service.scaling.is_auto;
            service.footprint = Some(match &service.release.pod {
                Some(pod) => Footprint::of(pod, is_auto || PodConfig::is_sized(table)),
                None => PodConfig::check(table, is_auto, profile),
            });
        }
        check_fixed_keys(table);
        serverless.finish();
        table.finish();
        (service, profile)
    }

    /// Returns the other services that may get requests which come by this one's routes or are meant for it.
    pub fn alternatives(&self) -> impl Iterator<Item = &ServiceId> {
        let sides = self.routes.iter().flat_map(|route| route.services.keys());
        sides.chain(&self.policy.fallback).filter(|id| **id != self.id)
    }

    /// Applies those of the profile's defaults that depend on more than one key.
    fn apply_app_profile(&mut self, table: &Table<'_>, context: &ServiceContext<'_>) {
        if !context.has_body_limit {
            self.policy.max_body_bytes.get_or_insert(u64::MAX);
        }
        let is_on_kubernetes = matches!(context.platform, Platform::Kubernetes(_));
        let Some(pod) = self.release.pod.as_mut().filter(|_| is_on_kubernetes) else { return };
        if PodSettings::pre_stop_seconds(table).is_none() {
            pod.pre_stop_seconds = Some(pod::PRE_STOP_SECONDS_OF_APP);
        }
        // A kubelet asks with the host that is in the pod's template, so there it is part of the release.
        if self.release.healthcheck.is_some() {
            let host = self.probe_hosts().into_iter().next();
            let options = &mut self.release.healthcheck_options;
            options.host = options.host.take().or(host);
        }
    }
}

impl UpdateStrategy {
    fn shape() -> Shape {
        Shape::Value {
            schema: json!({ "examples": ["rolling", "recreate"] }),
            words: "`\"rolling\"`, `\"recreate\"`".into(),
        }
    }

    /// Hakopod's files may have any value here, so an unknown one is not an error.
    fn read(entry: &Entry<'_>) -> Option<Self> {
        match entry.raw().as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("rolling" | "rollingupdate") => Some(Self::Rolling),
            Some("recreate") => Some(Self::Recreate),
            _ => {
                let message = "is not a strategy that Rouse has, so releases will overlap";
                entry.warn(message, "write \"rolling\" or \"recreate\"");
                None
            }
        }
    }
}

/// Checks the keys that leave a serverless service no choice.
fn check_fixed_keys(table: &Table<'_>) {
    if let Some(entry) = ServiceSettings::public(table)
        && entry.boolean() == Some(false)
    {
        entry.refuse(
            "only a public service can be woken by requests",
            "set it to true, or remove it",
        );
    }
    if let Some(entry) = ServiceSettings::replicas(table)
        && entry.number(0..=u32::MAX).is_some_and(|replicas| replicas > 1)
    {
        entry.refuse("must be 1 or absent", "set min_replicas and max_replicas in `serverless`");
    }
    for (key, fix) in REFUSED {
        let is_set = |entry: &Entry<'_>| !entry.is_zero() && entry.raw().as_bool() != Some(false);
        if let Some(entry) = table.get(key).filter(is_set) {
            entry.refuse("cannot be combined with `serverless`", fix);
        }
    }
    WITHOUT_EFFECT
        .into_iter()
        .filter_map(|key| table.get(key))
        .for_each(hakopod::note_without_effect);
}

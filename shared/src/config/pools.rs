//! This reads `[pools]`, whose keys are also Skipper's flags and variables.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::platform::Platform;
use super::policy::{HoldSettings, MOST_REQUESTS, Policy};
use super::reader::{Entry, Table};
use super::release::Release;
use super::scaling::{MOST_REPLICAS, Scaling};
use super::service::{self, Service};
use super::setting::kinds::{
    Limit, any_text, bytes, choice, custom, list, path, positive, real, seconds, shape,
    shown_by_name, switch, text, whole,
};
use super::setting::{Key, Setting, Shape, settings};
use super::values::{COUNTS, address, loopback, namespace};
use super::{InstallationTables, Limits, Overrides, Profile, units};
use crate::function::Function;

const DURATION_FIX: &str = "write a time of up to a week, such as \"90s\", \"1m30s\" or \"500ms\"";
const PATH_FIX: &str = "use a plain path, such as \"/__skipper/assign\"";
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// These settings are read when a process starts, so a change needs a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pools {
    pub listen: SocketAddr,
    pub function_namespaces: Vec<String>,
    pub skip_forbidden_namespaces: bool,
    pub token_version: TokenVersion,
    pub assign_path: String,
    pub assign_timeout: Duration,
    pub heartbeat_timeout: Duration,
    pub scale_interval: Duration,
    pub tolerance: f64,
    pub initial_readiness_delay: Duration,
    pub downscale_stabilization: Duration,
    pub max_replacements: u32,
    /// This limit applies to each function, whatever its callers ask for.
    pub max_instances: u32,
    pub max_functions: u32,
    /// A pool that sizes itself has as many instances as were claimed within this time.
    pub size_window: Duration,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum TokenVersion {
    #[value(alias = "v2.public")]
    V2,
    #[value(alias = "v4.public")]
    V4,
}

/// This says where the private key is. It is kept apart from the settings, which are passed to
/// children.
#[derive(Clone, PartialEq)]
pub enum KeySource {
    Text(String),
    File(PathBuf),
}

impl fmt::Debug for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeySource")
    }
}

shown_by_name!(TokenVersion);

settings! {
    pub(super) struct PoolsSettings {
        /// Functions answer here.
        listen: SocketAddr = text("ADDRESS", address).or(loopback(8080)).flag_named("pools-listen"),
        /// On Kubernetes, the pools are in these namespaces.
        function_namespaces: Option<Vec<String>> = list(text("NAME", namespace)).skipper_flag(),
        /// Rouse starts even if one of those namespaces answers 403.
        skip_forbidden_namespaces: bool = switch().or(false).skipper_flag().may_be_bare(),
        /// Tokens are of this version of PASETO.
        paseto_version: TokenVersion = choice().or(TokenVersion::V2),
        /// An instance is told its tenant at this path.
        function_assign_path: String = text("PATH", assign_path).or("/__skipper/assign".into()).skipper_flag(),
        /// An instance may take this long to answer its assignment. A pod that is claimed but not noted
        /// ready for twice this is deleted.
        function_assign_timeout: Duration = time_or(30).skipper_flag(),
        /// A function keeps its instances this long without requests. The least is 1 s.
        heartbeat_timeout: Duration = time_or(90).skipper_flag(),
        /// CPU and memory are read this often, and a function changes at most this often. The least is 1 s.
        scale_interval: Duration = time_or(15).skipper_flag(),
        /// CPU or memory this close to its target changes nothing.
        hpa_tolerance: f64 = real(0.0..=1.0).or(0.1).skipper_flag(),
        /// A new instance's CPU is left out for this long.
        hpa_initial_readiness_delay: Duration = time_or(30).skipper_flag(),
        /// A function shrinks only to its highest need of this long. A new controller shrinks nothing for
        /// this long, or for `heartbeat_timeout` if that is longer.
        hpa_downscale_stabilization: Duration = time_or(90).skipper_flag(),
        /// This many stale instances are replaced at once, across all functions.
        max_concurrent_stale_replacements: u32 = whole(COUNTS).or(10).skipper_flag(),
        /// A function has at most this many instances, whatever its callers ask for.
        max_instances: u32 = whole(1..=MOST_REPLICAS).or(100),
        /// This many functions may have an instance or a request. One more gets 503 `gateway_busy`.
        max_functions: u32 = whole(COUNTS).or(10_000),
        /// A pool that sizes itself has as many instances as were claimed within this time. The least is 1 s.
        size_window: Duration = time_or(30),
        /// An instance has at most this many requests in flight. The default is as good as no limit.
        max_concurrency: u32 = positive(MOST_REQUESTS).or(MOST_REQUESTS),
        /// A request may take this long, from forwarding to the end of the response.
        request_timeout_seconds: Limit<Duration> = seconds(86_400).or_unlimited().or(Limit::Lifted),
        /// A request's body may be this large.
        max_body_bytes: Limit<u64> = bytes().or_unlimited().or(Limit::Lifted),
    }
    by_hand {
        /// These are pools of local processes, or on Docker of containers, by name.
        local: Shape::Map(Box::new(Shape::Table(service::pool_keys()))),
    }
}

settings! {
    /// A flag for either key beats the file's for both, so these are read twice.
    struct KeySettings {
        /// This Ed25519 key signs tokens, as PKCS#8 PEM. It is not passed on in any child's environment.
        paseto_private_key: Option<String> = any_text("PEM")
            .flag_named(KeySource::FLAG).variable(KeySource::VARIABLE).secret(),
        /// This file has that key instead. Locally, with neither set, one is made in the state directory.
        paseto_private_key_file: Option<PathBuf> = path("FILE").flag(),
    }
}

pub(super) fn keys() -> Vec<Key> {
    [PoolsSettings::keys(), KeySettings::keys(), HoldSettings::keys()]
        .into_iter()
        .flatten()
        .collect()
}

impl Pools {
    /// Reads the settings. There are none unless the table is there, or namespaces are given by
    /// flag.
    pub(super) fn read(
        root: &Table<'_>,
        flags: &Overrides,
        platform: &Platform,
        profile: Profile,
    ) -> Option<Self> {
        Table::with(InstallationTables::pools(root), |table| {
            let settings = PoolsSettings::read(table, flags);
            if table.is_none() && settings.function_namespaces.is_none() {
                return None;
            }
            let function_namespaces = settings.function_namespaces.unwrap_or_default();
            if let Some(table) = table {
                if platform.capabilities().has_own_pools && function_namespaces.is_empty() {
                    table.refuse(
                        "names no namespace",
                        "list where the pools are: function_namespaces = [\"default\"]",
                    );
                }
                // These are known keys, which `KeySource` and the catalog of services read.
                KeySettings::paseto_private_key(table);
                KeySettings::paseto_private_key_file(table);
                PoolsSettings::local(table);
            }
            Some(Self {
                listen: settings.listen,
                function_namespaces,
                skip_forbidden_namespaces: settings.skip_forbidden_namespaces,
                token_version: settings.paseto_version,
                assign_path: settings.function_assign_path,
                assign_timeout: settings.function_assign_timeout,
                heartbeat_timeout: settings.heartbeat_timeout.max(SHORTEST_PERIOD),
                scale_interval: settings.scale_interval.max(SHORTEST_PERIOD),
                tolerance: settings.hpa_tolerance,
                initial_readiness_delay: settings.hpa_initial_readiness_delay,
                downscale_stabilization: settings.hpa_downscale_stabilization,
                max_replacements: settings.max_concurrent_stale_replacements,
                max_instances: settings.max_instances,
                max_functions: settings.max_functions,
                size_window: settings.size_window.max(SHORTEST_PERIOD),
                policy: Policy {
                    max_concurrency: settings.max_concurrency,
                    request_timeout: settings.request_timeout_seconds.into_option(),
                    max_body_bytes: Some(settings.max_body_bytes.into_option().unwrap_or(u64::MAX)),
                    ..Policy::with_hold(HoldSettings::read(table, flags), profile)
                },
            })
        })
    }

    /// Warns if one tenant could take every request that the gateway allows.
    pub(super) fn check_share(&self, root: &Table<'_>, limits: &Limits) {
        let max_requests = limits.max_requests;
        if !limits.fair_share
            && self.policy.most_requests(self.max_instances) >= max_requests
            && let Some(table) = Self::table(root)
        {
            table.warn(
                format!("one tenant may hold all of the gateway's {max_requests} requests, which leaves none to the others"),
                "set limits.fair_share = true or profile = \"app\", or lower max_concurrency and max_instances",
            );
        }
    }

    /// Returns the `[pools]` table for a second reading, which reports nothing about the table itself.
    pub(super) fn table<'a>(root: &Table<'a>) -> Option<Table<'a>> {
        InstallationTables::pools(root).filter(|entry| entry.raw().is_table())?.table()
    }

    /// Returns a function as the service that the proxy and the planner take it for.
    pub fn service(&self, function: &Function) -> Service {
        let scale = function.scale;
        let max_replicas = scale.max_instances.min(self.max_instances);
        let target = |amount| Some(amount).filter(|amount| *amount > 0);
        let policy = match self.policy.clone() {
            // What would have had a slot on one instance waits for an instance of its own instead.
            shared if function.oneshot => Policy {
                max_concurrency: 1,
                queue_depth: shared.most_requests(max_replicas) - max_replicas,
                upstream_idle: Duration::ZERO,
                ..shared
            },
            shared => shared,
        };
        Service {
            policy,
            scaling: Scaling {
                min_replicas: if function.oneshot {
                    0
                } else {
                    scale.min_instances.min(max_replicas)
                },
                max_replicas,
                idle: self.heartbeat_timeout,
                target_concurrency: target(scale.target_in_flight_requests).map(f64::from),
                stable_window: self.scale_interval,
                scale_down_delay: self.downscale_stabilization,
                target_cpu_milli: target(scale.target_cpu_usage_milli),
                target_memory_mib: target(scale.target_memory_usage_mib),
                scale_interval: self.scale_interval,
                downscale_stabilization: self.downscale_stabilization,
                tolerance: self.tolerance,
                cpu_warm_up: self.initial_readiness_delay,
                ..Scaling::default()
            },
            release: Release::of_function(function.clone()),
            ..Service::unconfigured(function.id())
        }
    }
}

impl KeySource {
    /// The key may be given as text by this flag or this variable, neither of which children may see.
    pub const FLAG: &str = "paseto-private-key";
    pub const VARIABLE: &str = "SKIPPER_PASETO_PRIVATE_KEY";

    pub(super) fn read(root: &Table<'_>, flags: &Overrides) -> Option<Self> {
        let table = Pools::table(root);
        if let Some(table) = &table
            && let Some(text) = KeySettings::paseto_private_key(table)
            && KeySettings::paseto_private_key_file(table).is_some()
        {
            text.refuse("is given beside paseto_private_key_file", "keep one of the two");
        }
        let source = |settings: KeySettings| {
            settings
                .paseto_private_key
                .map(Self::Text)
                .or(settings.paseto_private_key_file.map(Self::File))
        };
        let in_file = source(KeySettings::read(table.as_ref(), &Overrides::default()));
        source(KeySettings::read(None, flags)).or(in_file)
    }

    /// Returns the PEM, however an editor saved it.
    pub fn text(&self) -> std::io::Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => crate::text::read(path),
        }
    }
}

/// A time is a number of seconds, or text as Go spells it.
fn time_or(default_seconds: u64) -> Setting<Duration> {
    let read = |entry: &Entry<'_>| {
        if entry.raw().is_str() {
            entry.parsed(|text| duration(text).ok(), DURATION_FIX)
        } else {
            entry.real_seconds(0.0..=604_800.0)
        }
    };
    custom(shape(json!({ "type": ["string", "number"] })), read)
        .parsed_by("TIME", duration)
        .or(Duration::from_secs(default_seconds))
        .showing(&format!("{default_seconds}s"))
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = if text == "0" { Some(Duration::ZERO) } else { units::time(text) };
    time.filter(|time| time.as_secs() <= 604_800).ok_or(DURATION_FIX)
}

fn assign_path(text: &str) -> Result<String, &'static str> {
    let is_segment = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
    };
    let segments = text.strip_prefix('/').map(|path| path.strip_suffix('/').unwrap_or(path));
    segments
        .is_some_and(|path| path.split('/').all(is_segment))
        .then(|| text.into())
        .ok_or(PATH_FIX)
}

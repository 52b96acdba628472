//! `[pools]`, whose keys are also Skipper's flags and variables.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::platform::{NAMESPACE_FIX, Platform, namespace};
use super::policy::Policy;
use super::reader::{Entry, Table};
use super::release::Release;
use super::scaling::Scaling;
use super::service::Service;
use super::values::{ADDRESS_FIX, COUNTS, absolute, address, choice, share, within};
use crate::function::Function;

const DURATION_FIX: &str = "write a time of up to a week, such as \"90s\", \"1m30s\" or \"500ms\"";
const PATH_FIX: &str = "use a plain path, such as \"/__skipper/assign\"";
/// As good as no limit, since `max_requests` cannot be higher.
const NO_LIMIT: u32 = *COUNTS.end();
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// Read when a process starts; a change needs a restart.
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
    /// Per function, whatever its callers ask for.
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

/// Where the private key is. It is kept apart from the settings, which are passed to children.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize, Args)]
#[command(next_help_heading = "Pools (each beats the file's)")]
pub struct PoolOverrides {
    /// Where functions answer
    #[arg(long, env = "ROUSE_POOLS_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub pools_listen: Option<SocketAddr>,
    /// Kubernetes: where pools are
    #[arg(long, env = "SKIPPER_FUNCTION_NAMESPACES", value_name = "NAME,...", value_parser = namespace, value_delimiter = ',')]
    pub function_namespaces: Option<Vec<String>>,
    /// Start even if one of those may not be read
    #[arg(long, env = "SKIPPER_SKIP_FORBIDDEN_NAMESPACES", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub skip_forbidden_namespaces: Option<bool>,
    /// The Ed25519 key that signs tokens, as PKCS#8 PEM
    #[arg(long, env = PoolOverrides::KEY_VARIABLE, value_name = "PEM", hide_env_values = true, allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| Ok::<_, String>(KeySource::Text(text.into())))]
    #[serde(skip)]
    pub paseto_private_key: Option<KeySource>,
    /// The same, in a file
    #[arg(long, env = "ROUSE_PASETO_PRIVATE_KEY_FILE", value_name = "FILE", value_parser = absolute)]
    pub paseto_private_key_file: Option<PathBuf>,
    /// Where an instance is told its tenant
    #[arg(long, env = "SKIPPER_FUNCTION_ASSIGN_PATH", value_name = "PATH", value_parser = assign_path)]
    pub function_assign_path: Option<String>,
    /// How long it may take to answer that
    #[arg(long, env = "SKIPPER_FUNCTION_ASSIGN_TIMEOUT", value_name = "TIME", value_parser = duration)]
    pub function_assign_timeout: Option<Duration>,
    /// How long a function keeps its instances without requests
    #[arg(long, env = "SKIPPER_HEARTBEAT_TIMEOUT", value_name = "TIME", value_parser = duration)]
    pub heartbeat_timeout: Option<Duration>,
    /// How often CPU and memory are read, and a changed function is taken up
    #[arg(long, env = "SKIPPER_SCALE_INTERVAL", value_name = "TIME", value_parser = duration)]
    pub scale_interval: Option<Duration>,
    /// How far usage may be from its target before the count changes
    #[arg(long, env = "SKIPPER_HPA_TOLERANCE", value_name = "SHARE", value_parser = share)]
    pub hpa_tolerance: Option<f64>,
    /// How long a new instance's CPU is left out
    #[arg(long, env = "SKIPPER_HPA_INITIAL_READINESS_DELAY", value_name = "TIME", value_parser = duration)]
    pub hpa_initial_readiness_delay: Option<Duration>,
    /// How long a lower count must hold before a function shrinks
    #[arg(long, env = "SKIPPER_HPA_DOWNSCALE_STABILIZATION", value_name = "TIME", value_parser = duration)]
    pub hpa_downscale_stabilization: Option<Duration>,
    /// The most stale instances being replaced at once
    #[arg(long, env = "SKIPPER_MAX_CONCURRENT_STALE_REPLACEMENTS", value_name = "N", value_parser = within(COUNTS))]
    pub max_concurrent_stale_replacements: Option<u32>,
}

impl PoolOverrides {
    pub const KEY_VARIABLE: &str = "SKIPPER_PASETO_PRIVATE_KEY";
}

impl Pools {
    /// `None` unless the table is there, or namespaces are given by flag.
    pub(super) fn read(
        root: &Table<'_>,
        flags: &PoolOverrides,
        platform: &Platform,
    ) -> Option<Self> {
        let table = root.get("pools").and_then(|entry| entry.table());
        if table.is_none() && flags.function_namespaces.is_none() {
            return None;
        }
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let time = |flag: Option<Duration>, key, default| {
            flag.or(get(key).and_then(|it| read_duration(&it)))
                .unwrap_or(Duration::from_secs(default))
        };
        let period = |flag, key, default| time(flag, key, default).max(SHORTEST_PERIOD);
        let listed = get("function_namespaces").and_then(|it| it.items()).unwrap_or_default();
        let listed = listed
            .iter()
            .filter_map(|it| it.parsed(|text| namespace(text).ok(), NAMESPACE_FIX))
            .collect();
        let unlimited = Policy {
            max_concurrency: NO_LIMIT,
            request_timeout: None,
            max_body_bytes: Some(u64::MAX),
            ..Policy::default()
        };
        let pools = Self {
            listen: (flags.pools_listen)
                .or(get("listen").and_then(|it| it.parsed(|text| address(text).ok(), ADDRESS_FIX)))
                .unwrap_or((Ipv4Addr::LOCALHOST, 8080).into()),
            function_namespaces: flags.function_namespaces.clone().unwrap_or(listed),
            skip_forbidden_namespaces: (flags.skip_forbidden_namespaces)
                .or(get("skip_forbidden_namespaces").and_then(|it| it.flag()))
                .unwrap_or(false),
            token_version: get("paseto_version")
                .and_then(|it| choice(&it))
                .unwrap_or(TokenVersion::V2),
            assign_path: (flags.function_assign_path.clone())
                .or(get("function_assign_path")
                    .and_then(|it| it.parsed(|text| assign_path(text).ok(), PATH_FIX)))
                .unwrap_or_else(|| "/__skipper/assign".into()),
            assign_timeout: time(flags.function_assign_timeout, "function_assign_timeout", 30),
            heartbeat_timeout: period(flags.heartbeat_timeout, "heartbeat_timeout", 90),
            scale_interval: period(flags.scale_interval, "scale_interval", 15),
            tolerance: flags
                .hpa_tolerance
                .or(get("hpa_tolerance").and_then(|it| it.real(0.0..=1.0)))
                .unwrap_or(0.1),
            initial_readiness_delay: time(
                flags.hpa_initial_readiness_delay,
                "hpa_initial_readiness_delay",
                30,
            ),
            downscale_stabilization: time(
                flags.hpa_downscale_stabilization,
                "hpa_downscale_stabilization",
                90,
            ),
            max_replacements: (flags.max_concurrent_stale_replacements)
                .or(get("max_concurrent_stale_replacements").and_then(|it| it.number(COUNTS)))
                .unwrap_or(10),
            max_instances: get("max_instances").and_then(|it| it.number(1..=1000)).unwrap_or(100),
            max_functions: get("max_functions").and_then(|it| it.number(COUNTS)).unwrap_or(10_000),
            size_window: period(None, "size_window", 30),
            policy: table
                .as_ref()
                .map_or(unlimited.clone(), |table| Policy::read_limits(table, unlimited)),
        };
        if let Some(table) = &table {
            if platform.capabilities().has_own_pools && pools.function_namespaces.is_empty() {
                table.refuse(
                    "names no namespace",
                    "list where the pools are: function_namespaces = [\"default\"]",
                );
            }
            // Read by `KeySource`, and with the services.
            ["paseto_private_key", "paseto_private_key_file", "local"]
                .into_iter()
                .for_each(|key| drop(table.get(key)));
            table.finish();
        }
        Some(pools)
    }

    /// A function, as the proxy and the planner take it.
    pub fn service(&self, function: &Function) -> Service {
        let scale = function.scale;
        let max_replicas = scale.max_instances.min(self.max_instances);
        let target = |amount| Some(amount).filter(|it| *it > 0);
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
            id: function.id(),
            is_pool: false,
            routes: Vec::new(),
            suspended: false,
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
            footprint: None,
        }
    }
}

impl KeySource {
    pub(super) fn read(root: &Table<'_>, flags: &PoolOverrides) -> Option<Self> {
        let table = root.get("pools").filter(|it| it.raw().is_table()).and_then(|it| it.table());
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let in_file = match (get("paseto_private_key"), get("paseto_private_key_file")) {
            (Some(text), Some(_)) => {
                text.error("is given beside paseto_private_key_file", "keep one of the two")
            }
            (Some(text), None) => text.text().map(|it| Self::Text(it.into())),
            (None, file) => file.and_then(|it| it.path()).map(Self::File),
        };
        flags
            .paseto_private_key
            .clone()
            .or(flags.paseto_private_key_file.clone().map(Self::File))
            .or(in_file)
    }

    /// The PEM, however an editor saved it.
    pub fn text(&self) -> std::io::Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => crate::text::read(path),
        }
    }
}

/// A number is in seconds.
fn read_duration(entry: &Entry<'_>) -> Option<Duration> {
    if entry.raw().is_str() {
        entry.parsed(|text| duration(text).ok(), DURATION_FIX)
    } else {
        entry.real_seconds(0.0..=604_800.0)
    }
}

/// As Go spells it.
fn duration(text: &str) -> Result<Duration, &'static str> {
    let signed = if text == "0" { Some(jiff::SignedDuration::ZERO) } else { text.parse().ok() };
    signed
        .and_then(|it| Duration::try_from(it).ok())
        .filter(|it| it.as_secs() <= 604_800)
        .ok_or(DURATION_FIX)
}

fn assign_path(text: &str) -> Result<String, &'static str> {
    let is_segment = |it: &str| {
        !matches!(it, "" | "." | "..")
            && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
    };
    let segments = text.strip_prefix('/').map(|it| it.strip_suffix('/').unwrap_or(it));
    segments.is_some_and(|it| it.split('/').all(is_segment)).then(|| text.into()).ok_or(PATH_FIX)
}

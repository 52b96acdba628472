//! `[server]`: the settings of the whole installation. Flags beat `ROUSE_*`
//! variables, which beat the file.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::capacity::{Capacity, CapacityOverrides};
use super::document::Document;
use super::edge::{EdgeOverrides, Front, Listener, Tls};
use super::limits::LimitOverrides;
use super::platform::{Peering, Platform, PlatformName, PlatformOverrides};
use super::pools::{PoolOverrides, Pools};
use super::problem::{Findings, Invalid};
use super::reader::{Entry, File, Table};
use super::tracing::{Tracing, TracingOverrides};
use super::values::{ADDRESS_FIX, SECONDS, absolute, address, choice, within};
use crate::host;
use crate::state_dir::StateDir;

const DOMAIN_FIX: &str = "use a host name of at most 170 characters, such as apps.example.com";
const THREADS: RangeInclusive<u32> = 0..=1024;

/// Read when a process starts; a change needs a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    pub listen: SocketAddr,
    /// Where callers reach `listen`.
    pub advertised: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// `None` is one that is made in the state directory.
    pub admin_token_file: Option<PathBuf>,
    pub tls: Option<Tls>,
    pub front: Front,
    pub domain: String,
    pub platform: Platform,
    pub pools: Option<Pools>,
    pub capacity: Capacity,
    pub tracing: Option<Tracing>,
    pub state_dir: StateDir,
    pub secrets_dir: PathBuf,
    /// 0: one per available core.
    pub threads: u32,
    pub fast_lane: bool,
    pub drain_seconds: u32,
    pub access_log: AccessLog,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AccessLog {
    Off,
    Stdout,
    File(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum LogFormat {
    /// Text on a terminal, JSON elsewhere
    Auto,
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// The flags and variables that stand in for keys of the file.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Args)]
#[command(next_help_heading = "Settings (each beats the file's)")]
pub struct Overrides {
    /// Where services answer
    #[arg(long, env = "ROUSE_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub listen: Option<SocketAddr>,
    #[arg(long, env = "HAKOPOD_SERVERLESS_LISTEN", hide = true, value_parser = address)]
    pub serverless_listen: Option<SocketAddr>,
    #[arg(long, env = "HAKOPOD_SERVERLESS_ADDRESS", hide = true, value_parser = address)]
    pub serverless_address: Option<SocketAddr>,
    /// The proxy's /metrics, /healthz and /readyz
    #[arg(long, env = "ROUSE_METRICS_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub metrics_listen: Option<SocketAddr>,
    /// The dashboard, /api/v1, and the controller's /metrics, /healthz and /readyz
    #[arg(long, env = "ROUSE_ADMIN_LISTEN", value_name = "ADDRESS", value_parser = address)]
    pub admin_listen: Option<SocketAddr>,
    /// The token that the admin API asks for
    #[arg(long, env = "ROUSE_ADMIN_TOKEN_FILE", value_name = "FILE", value_parser = absolute)]
    pub admin_token_file: Option<PathBuf>,
    /// Every service answers at SERVICE.NAME.DOMAIN
    #[arg(long, env = "ROUSE_DOMAIN", value_parser = domain)]
    pub domain: Option<String>,
    #[command(flatten)]
    pub platform: PlatformOverrides,
    /// Where sockets, records and captured output are kept
    #[arg(long, env = "ROUSE_STATE_DIR", value_name = "DIR", value_parser = absolute)]
    pub state_dir: Option<PathBuf>,
    /// Where secrets are looked up by name
    #[arg(long, env = "ROUSE_SECRETS_DIR", value_name = "DIR", value_parser = absolute)]
    pub secrets_dir: Option<PathBuf>,
    /// The proxy's worker threads; 0 for one per core
    #[arg(long, env = "ROUSE_THREADS", value_name = "N", value_parser = within(THREADS))]
    pub threads: Option<u32>,
    /// false sends every request through Pingora's general proxy
    #[arg(long, env = "ROUSE_FAST_LANE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub fast_lane: Option<bool>,
    /// How long a shutdown waits for requests
    #[arg(long, env = "ROUSE_DRAIN_SECONDS", value_name = "N", value_parser = within(SECONDS))]
    pub drain_seconds: Option<u32>,
    /// false, true for standard output, or a file
    #[arg(long, env = "ROUSE_ACCESS_LOG", value_name = "WHERE", value_parser = access_log)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub access_log: Option<AccessLog>,
    /// How the log is written
    #[arg(long, env = "ROUSE_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    /// The least severe messages to log
    #[arg(long, env = "ROUSE_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: Option<LogLevel>,
    #[command(flatten)]
    pub edge: EdgeOverrides,
    #[command(flatten)]
    pub capacity: CapacityOverrides,
    #[command(flatten)]
    pub limits: LimitOverrides,
    #[command(flatten)]
    pub pools: PoolOverrides,
    #[command(flatten)]
    pub tracing: TracingOverrides,
}

impl Overrides {
    pub(super) fn names_namespaces(&self) -> bool {
        self.platform.watch_namespaces.is_some() || self.pools.function_namespaces.is_some()
    }
}

impl Server {
    pub(super) fn read(root: &Table<'_>, flags: &Overrides) -> Self {
        let table = root.get("server").and_then(|entry| entry.table());
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let get_address = |key| get(key)?.parsed(|text| address(text).ok(), ADDRESS_FIX);
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));

        let platform = (flags.platform.platform)
            .or(get("platform").and_then(|it| choice(&it)))
            .unwrap_or(PlatformName::Local);
        let platform = Platform::read(platform, root, &flags.platform);
        let advertised = flags.serverless_address.or(get_address("serverless_address"));
        let listen = (flags.listen.or(flags.serverless_listen))
            .or(get_address("listen"))
            .or(get_address("serverless_listen"))
            .or(advertised)
            .unwrap_or(loopback(8082));
        let server = Self {
            listen,
            advertised: advertised.unwrap_or(listen),
            metrics_listen: (flags.metrics_listen)
                .or(get_address("metrics_listen"))
                .unwrap_or(loopback(9082)),
            admin_listen: (flags.admin_listen)
                .or(get_address("admin_listen"))
                .unwrap_or(loopback(9083)),
            domain: (flags.domain.clone())
                .or(get("domain").and_then(|it| it.parsed(|text| domain(text).ok(), DOMAIN_FIX)))
                .unwrap_or_else(|| "localhost".into()),
            admin_token_file: flags
                .admin_token_file
                .clone()
                .or(get("admin_token_file").and_then(|it| it.path())),
            tracing: Tracing::read(root, &flags.tracing),
            tls: Tls::read(root, &flags.edge),
            front: Front::read(table.as_ref(), &flags.edge),
            pools: Pools::read(root, &flags.pools, &platform),
            capacity: Capacity::read(root, &flags.capacity, &platform),
            platform,
            state_dir: StateDir::new(
                (flags.state_dir.clone())
                    .or(get("state_dir").and_then(|it| it.path()))
                    .unwrap_or_else(|| root.directory().join(".rouse")),
            ),
            secrets_dir: (flags.secrets_dir.clone())
                .or(get("secrets_dir").and_then(|it| it.path()))
                .unwrap_or_else(|| root.directory().join("secrets")),
            threads: flags
                .threads
                .or(get("threads").and_then(|it| it.number(THREADS)))
                .unwrap_or(0),
            fast_lane: flags
                .fast_lane
                .or(get("fast_lane").and_then(|it| it.flag()))
                .unwrap_or(true),
            drain_seconds: (flags.drain_seconds)
                .or(get("drain_seconds").and_then(|it| it.number(SECONDS)))
                .unwrap_or(60),
            access_log: (flags.access_log.clone())
                .or(get("access_log").and_then(|it| AccessLog::read(&it)))
                .unwrap_or(AccessLog::Off),
            log_format: (flags.log_format)
                .or(get("log_format").and_then(|it| choice(&it)))
                .unwrap_or(LogFormat::Auto),
            log_level: (flags.log_level)
                .or(get("log_level").and_then(|it| choice(&it)))
                .unwrap_or(LogLevel::Info),
        };
        table.inspect(Table::finish);
        server
    }

    pub fn has_tls(&self, listener: Listener) -> bool {
        self.tls.as_ref().is_some_and(|it| it.listeners.contains(&listener))
    }

    pub fn peering(&self) -> Option<&Peering> {
        match &self.platform {
            Platform::Local => None,
            Platform::Kubernetes(settings) => settings.peering.as_ref(),
        }
    }

    /// Every TCP listener, by its setting.
    pub fn listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let always = [
            ("server.listen", self.listen),
            ("server.metrics_listen", self.metrics_listen),
            ("server.admin_listen", self.admin_listen),
        ];
        let pools = self.pools.as_ref().map(|it| ("pools.listen", it.listen));
        always
            .into_iter()
            .chain(pools)
            .chain(self.peering().map(|it| ("kubernetes.peer_listen", it.listen)))
            .collect()
    }

    /// Whether `next` differs in more than what only goes into the services.
    pub fn needs_restart_for(&self, next: &Self) -> bool {
        let mut next = Self { domain: self.domain.clone(), ..next.clone() };
        if let (Platform::Kubernetes(now), Platform::Kubernetes(next)) =
            (&self.platform, &mut next.platform)
        {
            (next.images, next.priority_class) = (now.images.clone(), now.priority_class.clone());
        }
        next != *self
    }
}

impl AccessLog {
    fn read(entry: &Entry<'_>) -> Option<Self> {
        match entry.raw().as_bool() {
            Some(true) => Some(Self::Stdout),
            Some(false) => Some(Self::Off),
            None => entry.path().map(Self::File),
        }
    }
}

/// Finds the state directory even from a file with mistakes in it, since that is when people most
/// need to ask the running gateway how it is.
pub fn locate_state_dir(config: &Path) -> Result<StateDir, Invalid> {
    let beside = config.with_file_name(".rouse");
    if !config.exists() && beside.is_dir() {
        return Ok(StateDir::new(beside));
    }
    let document = Document::read(config)?;
    let unheard = Findings::default();
    Ok(Server::read(&File::salvage(&document, &unheard).root(), &Overrides::default()).state_dir)
}

/// The limit leaves room for two names of 40 characters in front.
fn domain(text: &str) -> Result<String, &'static str> {
    host::normalize(text)
        .filter(|domain| domain.len() <= 170 && !domain.starts_with('['))
        .map(String::from)
        .ok_or(DOMAIN_FIX)
}

fn access_log(text: &str) -> std::io::Result<AccessLog> {
    match text {
        "true" | "1" => Ok(AccessLog::Stdout),
        "false" | "0" => Ok(AccessLog::Off),
        path => absolute(path).map(AccessLog::File),
    }
}

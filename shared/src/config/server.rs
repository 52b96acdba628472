//! This reads `[server]`: the settings of the whole installation. Flags beat `ROUSE_*` variables,
//! which beat the file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::capacity::Capacity;
use super::document::Document;
use super::edge::{FrontProxy, Listener, Tls};
use super::platform::{Peering, Platform, PlatformName};
use super::pools::Pools;
use super::problem::{Findings, Invalid};
use super::reader::{Entry, File, Table};
use super::setting::kinds::{
    Optional, choice, custom, path, shape, shown_by_name, switch, text, whole, whole_seconds,
};
use super::setting::{Key, settings};
use super::tracing::Tracing;
use super::values::{SECONDS, address, loopback};
use super::{InstallationTables, Overrides, Profile};
use crate::host;
use crate::state_dir::StateDir;

const DOMAIN_FIX: &str = "use a host name of at most 170 characters, such as apps.example.com";
const SERVICES_PORT: u16 = 8082;
const STATE_DIR: &str = ".rouse";

/// These settings are read when a process starts, so a change needs a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    pub listen: SocketAddr,
    /// Callers reach `listen` at this address.
    pub advertised: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// With `None`, a token is made in the state directory.
    pub admin_token_file: Option<PathBuf>,
    pub tls: Option<Tls>,
    pub front: FrontProxy,
    pub domain: String,
    pub platform: Platform,
    pub pools: Option<Pools>,
    pub capacity: Capacity,
    pub tracing: Option<Tracing>,
    pub state_dir: StateDir,
    pub secrets_dir: PathBuf,
    #[serde(default)]
    pub scope_secrets: bool,
    #[serde(default)]
    pub hakopod_defaults: bool,
    /// With 0, there is one per available core.
    pub threads: u32,
    pub fast_lane: bool,
    #[serde(default)]
    pub defer_accept: bool,
    #[serde(default = "has_cgroups_by_default")]
    pub cgroups: bool,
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
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

settings! {
    /// A flag for either name of `listen` beats the file's for both, so these are read twice.
    struct ListenSettings {
        /// Services answer here. No management route does.
        listen: Option<SocketAddr> = text("ADDRESS", address).showing(&loopback(SERVICES_PORT)).flag(),
        /// This is Hakopod's name for `listen`.
        serverless_listen: Option<SocketAddr> =
            text("ADDRESS", address).variable("HAKOPOD_SERVERLESS_LISTEN").hidden(),
        /// This is Hakopod's advertised address, and then the default for `listen`.
        serverless_address: Option<SocketAddr> =
            text("ADDRESS", address).variable("HAKOPOD_SERVERLESS_ADDRESS").hidden(),
    }
}

settings! {
    struct ServerSettings {
        /// The proxy's `/metrics`, `/healthz` and `/readyz` answer here.
        metrics_listen: SocketAddr = text("ADDRESS", address).or(loopback(9082)).flag(),
        /// The dashboard, `/api/v1`, and the controller's `/metrics`, `/healthz` and `/readyz` answer here.
        admin_listen: SocketAddr = text("ADDRESS", address).or(loopback(9083)).flag(),
        /// This file has the admin API's token. That is one word of at least 16 characters. By default
        /// one is made in the state directory.
        admin_token_file: Option<PathBuf> = path("FILE").flag(),
        /// Every service answers at `SERVICE.NAME.DOMAIN`.
        domain: String = text("DOMAIN", domain).or("localhost".into()).flag(),
        /// This platform runs the instances.
        platform: PlatformName = choice().or(PlatformName::Local).flag(),
        /// Sockets, records and captured output are kept here.
        state_dir: PathBuf = path("DIR").or(STATE_DIR.into()).flag(),
        /// Locally and on Docker, a secret's `ref` is looked up here.
        secrets_dir: PathBuf = path("DIR").or("secrets".into()).flag(),
        /// An application's `ref = "NAME"` means the secret `APP.NAME`, so that none can name another's. Changing it makes new releases.
        scope_secrets: bool = switch().or(false).flag(),
        /// Services get [Hakopod's defaults](hakopod.md#defaults-that-differ) where Rouse's differ. Changing it makes new releases.
        hakopod_defaults: bool = switch().or(false).flag(),
        /// The proxy has this many worker threads, or with 0 one per available core.
        threads: u32 = whole(0..=1024).or(0).flag(),
        /// Rouse's own relay forwards requests. With `false` Pingora's `ProxyHttp` does, more slowly and with
        /// [fewer trailers](http.md#without-the-fast-lane).
        fast_lane: bool = switch().or(true).flag(),
        /// The kernel keeps a new connection until its first bytes have come, or for a second. That makes
        /// [short connections cheaper](http.md#connections), but a shutdown resets those that it still keeps.
        defer_accept: bool = switch().or(false).flag(),
        /// Locally, each instance gets a cgroup if Rouse may make one.
        cgroups: bool = switch().or(has_cgroups_by_default()).flag(),
        /// A shutdown waits this long for requests.
        drain_seconds: u32 = whole_seconds(SECONDS).or(60).flag(),
        /// Requests are logged to this file, or with `true` to standard output.
        access_log: Option<AccessLog> = AccessLog::setting().showing(&false).flag().may_be_bare(),
        /// The log is written like this. With `auto` it is text on a terminal, and JSON elsewhere.
        log_format: LogFormat = choice().or(LogFormat::Auto).flag(),
        /// Messages less severe than this are not logged.
        log_level: LogLevel = choice().or(LogLevel::Info).flag(),
    }
}

shown_by_name!(LogFormat, LogLevel);

pub(super) fn keys() -> Vec<Key> {
    [ListenSettings::keys(), ServerSettings::keys(), FrontProxy::keys()]
        .into_iter()
        .flatten()
        .collect()
}

impl Server {
    pub(super) fn read(root: &Table<'_>, flags: &Overrides, profile: Profile) -> Self {
        Table::with(InstallationTables::server(root), |table| {
            let in_file = ListenSettings::read(table, &Overrides::default());
            let given = ListenSettings::read(None, flags);
            let advertised = given.serverless_address.or(in_file.serverless_address);
            let choices = [
                given.listen,
                given.serverless_listen,
                in_file.listen,
                in_file.serverless_listen,
                advertised,
            ];
            let listen = choices.into_iter().flatten().next().unwrap_or(loopback(SERVICES_PORT));
            let advertised = advertised.unwrap_or(listen);
            let settings = ServerSettings::read(table, flags);
            let platform = Platform::read(settings.platform, root, flags);
            Self {
                listen,
                advertised,
                metrics_listen: settings.metrics_listen,
                admin_listen: settings.admin_listen,
                admin_token_file: settings.admin_token_file,
                domain: settings.domain,
                tracing: Tracing::read(root, flags),
                tls: Tls::read(root, flags, advertised.port()),
                front: FrontProxy::read(table, flags).under(profile),
                pools: Pools::read(root, flags, &platform, profile),
                capacity: Capacity::read(root, flags, &platform),
                platform,
                state_dir: StateDir::new(root.directory().join(settings.state_dir)),
                secrets_dir: root.directory().join(settings.secrets_dir),
                scope_secrets: settings.scope_secrets,
                hakopod_defaults: settings.hakopod_defaults,
                threads: settings.threads,
                fast_lane: settings.fast_lane,
                defer_accept: settings.defer_accept,
                cgroups: settings.cgroups,
                drain_seconds: settings.drain_seconds,
                access_log: settings.access_log.unwrap_or(AccessLog::Off),
                log_format: settings.log_format,
                log_level: settings.log_level,
            }
        })
    }

    pub fn has_tls(&self, listener: Listener) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.listeners.contains(&listener))
    }

    pub fn peering(&self) -> Option<&Peering> {
        match &self.platform {
            Platform::Local | Platform::Docker(_) => None,
            Platform::Kubernetes(settings) => settings.peering.as_ref(),
        }
    }

    /// Returns the listeners that take requests, each by its setting.
    pub fn request_listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let pools = self.pools.as_ref().map(|pools| ("pools.listen", pools.listen));
        let plain = self.tls.as_ref().and_then(|tls| Some(("tls.plain_listen", tls.plain_listen?)));
        [("server.listen", self.listen)].into_iter().chain(plain).chain(pools).collect()
    }

    pub fn proxy_listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        [self.request_listeners(), vec![("server.metrics_listen", self.metrics_listen)]].concat()
    }

    pub fn controller_listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let peers = self.peering().map(|peering| ("kubernetes.peer_listen", peering.listen));
        [("server.admin_listen", self.admin_listen)].into_iter().chain(peers).collect()
    }

    /// Says whether `next` differs in more than what only goes into the services.
    pub fn needs_restart_for(&self, next: &Self) -> bool {
        let mut next = Self {
            domain: self.domain.clone(),
            scope_secrets: self.scope_secrets,
            hakopod_defaults: self.hakopod_defaults,
            ..next.clone()
        };
        match (&self.platform, &mut next.platform) {
            (Platform::Docker(now), Platform::Docker(next)) => next.images = now.images.clone(),
            (Platform::Kubernetes(now), Platform::Kubernetes(next)) => {
                next.images = now.images.clone();
                next.priority_class = now.priority_class.clone();
                next.ipv6 = now.ipv6;
                next.reserved_secrets = now.reserved_secrets.clone();
                next.gateway_host = now.gateway_host.clone();
            }
            _ => {}
        }
        next != *self
    }
}

impl AccessLog {
    fn setting() -> Optional<Self> {
        let read = |entry: &Entry<'_>| match entry.raw().as_bool() {
            Some(true) => Some(Self::Stdout),
            Some(false) => Some(Self::Off),
            None => entry.path().map(Self::File),
        };
        custom(shape(json!({ "type": ["boolean", "string"] })), read).parsed_by("WHERE", |text| {
            match text {
                "true" | "1" => Ok(Self::Stdout),
                "false" | "0" => Ok(Self::Off),
                path => std::path::absolute(path).map(Self::File),
            }
        })
    }
}

/// Finds the state directory even from a file with mistakes in it, since that is when people most
/// need to ask the running gateway how it is.
pub fn locate_state_dir(config: &Path) -> Result<StateDir, Invalid> {
    let beside = config.with_file_name(STATE_DIR);
    if !config.exists() && beside.is_dir() {
        return Ok(StateDir::new(beside));
    }
    let document = Document::read(config)?;
    let discarded = Findings::default();
    let file = File::salvage(&document, &discarded);
    Ok(Server::read(&file.root(), &Overrides::default(), Profile::default()).state_dir)
}

fn has_cgroups_by_default() -> bool {
    true
}

/// Parses a domain. Its limit leaves room for two names of 40 characters in front.
fn domain(text: &str) -> Result<String, &'static str> {
    host::normalize(text)
        .filter(|domain| domain.len() <= 170 && !domain.starts_with('['))
        .map(String::from)
        .ok_or(DOMAIN_FIX)
}

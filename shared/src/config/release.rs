//! This is a release: everything that decides what an instance runs. Changing any of it makes a new
//! one.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Overrides;
use super::docker::Docker;
use super::environment::{Environment, EnvironmentKeys, Secret};
use super::external::External;
use super::files::{self, FileKeys, MountedFile};
use super::health_check::{self, HealthCheckOptions};
use super::inapplicable::{notice_keys_lost_on_docker, notice_keys_lost_on_kubernetes};
use super::platform::{Kubernetes, Platform};
use super::pod::{PodConfig, ResourcesTable};
use super::program::{Program, Source};
use super::reader::{Entry, Table};
use super::run_options::{RunKeys, RunOptions};
use super::service_port::Protocol;
use super::setting::kinds::{
    any_text, custom, positive_seconds, shape, switch, text, texts_shape, whole,
};
use super::setting::{Key, Shape, settings};
use super::stop_signal::StopSignal;
use super::values::loopback;
use super::workload::Workload;
use crate::function::Function;

const DEFAULT_GRACE_SECONDS: u32 = 10;
/// A database writes a checkpoint before it exits, and a stop command may wait for a whole machine.
const LONG_GRACE_SECONDS: u32 = 60;

/// A release is stored in the state directory and hashed into a [`ReleaseId`]. A field added later
/// must be left out of the JSON while it has its default, or every service would be released again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub program: Program,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Secret>,
    pub files: Vec<MountedFile>,
    /// Locally, this is the directory of the file that defines the service.
    pub home: PathBuf,
    pub working_dir: Option<PathBuf>,
    pub healthcheck: Option<String>,
    pub local_port: Option<u16>,
    pub termination_grace_seconds: Option<u32>,
    pub restart_nonce: Option<String>,
    /// The program speaks cleartext HTTP/2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub http2: bool,
    /// Locally, the program is handed its listening socket.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub socket_activation: bool,
    /// A release has this if Rouse makes its containers or pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodConfig>,
    #[serde(default, skip_serializing_if = "HealthCheckOptions::is_default")]
    pub healthcheck_options: HealthCheckOptions,
    #[serde(default, skip_serializing_if = "StopSignal::is_default")]
    pub stop_signal: StopSignal,
    /// The program runs as this `USER` or `USER:GROUP`, other than on Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Protocol::is_http")]
    pub protocol: Protocol,
    /// These variables say where the gateway listens for the service's dependencies and the rest of its group.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "RunOptions::is_default")]
    pub run_options: RunOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReleaseId(pub u64);

impl fmt::Display for ReleaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

settings! {
    /// These say how any instance is spoken to, whoever runs it.
    pub(super) struct ProtocolSettings {
        /// This path must answer 2xx or 3xx. A table can also say how it is asked, or what a TCP service must say. Without one, an instance is
        /// ready when its port accepts.
        healthcheck: Option<(Option<String>, HealthCheckOptions)> = custom(health_check::shape(), health_check::read),
        /// The program speaks cleartext HTTP/2, as gRPC servers do.
        backend_http2: bool = switch().or(false),
    }
}

settings! {
    /// These say what runs. A workload's own manifest decides them instead.
    pub(super) struct ProgramSettings {
        /// The program gets these further arguments.
        args: Option<Vec<String>> = custom(texts_shape(), |entry| entry.texts()),
        /// Locally, Rouse opens the port and hands the socket to the program.
        socket_activation: bool = switch().or(false),
        /// Locally and on Docker, this signal asks the program to exit. By default PostgreSQL gets SIGINT, and a container its image's signal.
        stop_signal: Option<StopSignal> = text("SIGNAL", StopSignal::parse).showing(&String::from("SIGTERM")),
        /// The program has this long from that signal to SIGKILL. PostgreSQL and a `stop_command` have 60 s by default.
        termination_grace_seconds: Option<u32> = positive_seconds(3600).showing(&DEFAULT_GRACE_SECONDS),
        /// The program runs as this `USER` or `USER:GROUP`, by name or number. Locally, Rouse must be root. On Docker this replaces `run_as_user`.
        user: Option<String> = custom(shape(json!({ "type": ["string", "integer"] })), user),
        /// Changing this text makes a new release, for instance to pick up new code or secrets.
        restart_nonce: Option<String> = any_text("TEXT"),
    }
    by_hand {
        /// On Docker and Kubernetes, this image runs. It is required, except with `source`, or with a warning for a
        /// `python3` or `node` command.
        image: shape(json!({ "type": "string" })),
        /// This is the program and its arguments. No shell is involved unless you name one.
        command: texts_shape(),
        /// Instead of `command`, `python3` or `node` runs this one `.py`, `.js`, `.mjs` or `.cjs` file of
        /// up to 512 KiB.
        source: shape(json!({ "type": "string" })),
        /// The program starts in this directory. By default it is the file's, or the image's.
        working_dir: shape(json!({ "type": "string" })),
        /// The program is given these read-only files, by any name.
        files: Shape::Shared("files", Box::new(Shape::Map(Box::new(Shape::Table(FileKeys::keys()))))),
    }
}

settings! {
    /// A local pool may have none of these.
    pub(super) struct ServiceProgramSettings {
        /// A program that cannot be told its port listens on this one. It can have only one instance.
        local_port: Option<u16> = whole(1..=u16::MAX),
    }
    by_hand {
        /// On Docker, Rouse only starts and stops the container of this name.
        container: shape(json!({ "type": "string" })),
        /// On Kubernetes, Rouse only scales this workload: `NAMESPACE/deployment/NAME` or
        /// `NAMESPACE/statefulset/NAME`.
        workload: shape(json!({ "type": "string" })),
    }
}

/// Returns the keys that say what runs, which a service and a local pool share.
pub(super) fn program_keys() -> Vec<Key> {
    [ProgramSettings::keys(), EnvironmentKeys::keys(), ResourcesTable::keys(), RunKeys::keys()]
        .into_iter()
        .flatten()
        .collect()
}

impl Release {
    pub fn id(&self) -> ReleaseId {
        // A pod gets the text of its source, so where the gateway found that makes no difference.
        let stored = match &self.program {
            Program::Source(source) if self.pod.is_some() => {
                let source = Source { path: source.file_name().into(), ..source.clone() };
                serde_json::to_vec(&Self { program: Program::Source(source), ..self.clone() })
            }
            _ => serde_json::to_vec(self),
        };
        let digest = Sha256::digest(stored.unwrap_or_default());
        ReleaseId(digest[..6].iter().fold(0, |id, &byte| id << 8 | u64::from(byte)))
    }

    pub fn of_function(function: Function) -> Self {
        Self { program: Program::Function(function), ..Self::default() }
    }

    pub fn function(&self) -> Option<&Function> {
        match &self.program {
            Program::Function(function) => Some(function),
            _ => None,
        }
    }

    /// Returns the time between SIGTERM and SIGKILL.
    pub fn grace_seconds(&self) -> u32 {
        let is_slow = self.protocol == Protocol::Postgres || self.external().is_some();
        self.termination_grace_seconds.unwrap_or(if is_slow {
            LONG_GRACE_SECONDS
        } else {
            DEFAULT_GRACE_SECONDS
        })
    }

    pub fn has_healthcheck(&self) -> bool {
        self.healthcheck.is_some() || self.healthcheck_options.expect.is_some()
    }

    pub fn external(&self) -> Option<&External> {
        match &self.program {
            Program::External(external) => Some(external),
            _ => None,
        }
    }

    /// Returns where the program listens, if that is fixed and may be on the gateway's own machine.
    pub(super) fn own_address(&self) -> Option<SocketAddr> {
        let external = self.external().and_then(External::socket_address);
        external.filter(|address| address.ip().is_loopback()).or(self.local_port.map(loopback))
    }

    /// Says whether someone else owns what runs, so that Rouse can start and stop it but not change or replace it.
    pub fn is_borrowed(&self) -> bool {
        self.how_to_inspect().is_some()
    }

    /// Tells an operator where to look when an instance that someone else owns does not start.
    pub fn how_to_inspect(&self) -> Option<&'static str> {
        match self.program {
            Program::Workload { .. } => Some("see `kubectl describe` on its pod"),
            Program::Container { .. } => Some(
                "see `rouse logs`, and if it listens on another port or on none, label it with rouse.port",
            ),
            _ => None,
        }
    }

    /// Returns the name of the container, if that is someone else's.
    pub fn container(&self) -> Option<&str> {
        match &self.program {
            Program::Container { name, .. } => Some(name),
            _ => None,
        }
    }

    /// Returns the workload, if someone else owns what runs.
    pub fn workload(&self) -> Option<&Workload> {
        match &self.program {
            Program::Workload { workload, .. } => Some(workload),
            _ => None,
        }
    }

    pub(super) fn read(
        table: &Table<'_>,
        protocol: Protocol,
        inherited: &Environment,
        platform: &Platform,
    ) -> Self {
        let with_protocol = Self::read_protocol(table, protocol);
        if let Some(entry) = ServiceProgramSettings::workload(table) {
            let program = Program::read_workload(&entry, table, platform).unwrap_or_default();
            return Self { program, ..with_protocol };
        }
        if let Some(entry) = ServiceProgramSettings::container(table) {
            let program = Program::read_container(&entry, table, platform).unwrap_or_default();
            return Self { program, ..with_protocol };
        }
        let program = if External::is_described_in(table) {
            External::read(table, platform).map_or(Program::Command(Vec::new()), Program::External)
        } else {
            Program::read(table, platform)
        };
        let ServiceProgramSettings { local_port } =
            ServiceProgramSettings::read(Some(table), &Overrides::default());
        let read_pod = |image| PodConfig::read(table, image, local_port);
        let release = with_protocol.with_program(program, table, inherited, platform, read_pod);
        Self { local_port: local_port.filter(|_| release.pod.is_none()), ..release }
    }

    pub(super) fn read_pool(table: &Table<'_>, platform: &Platform) -> Self {
        let program = Program::read(table, platform);
        let read_pod = |image| PodConfig::read_for_pool(table, image);
        let with_protocol = Self::read_protocol(table, Protocol::Http);
        with_protocol.with_program(program, table, &Environment::default(), platform, read_pod)
    }

    fn read_protocol(table: &Table<'_>, protocol: Protocol) -> Self {
        let settings = ProtocolSettings::read(Some(table), &Overrides::default());
        let (healthcheck, options) = settings.healthcheck.unwrap_or_default();
        let is_for_tcp = options.expect.is_some();
        let mismatch = match protocol {
            Protocol::Http if is_for_tcp => Some("give a `path`, or set protocol = \"tcp\""),
            Protocol::Tcp if healthcheck.is_some() => {
                Some("write { send = \"PING\\r\\n\", expect = \"+PONG\" }, or remove it")
            }
            Protocol::Postgres if is_for_tcp || healthcheck.is_some() => {
                Some("remove it; Rouse tries a login by itself")
            }
            _ => None,
        };
        if let Some((fix, entry)) = mismatch.zip(ProtocolSettings::healthcheck(table)) {
            entry.refuse("does not suit the service's protocol", fix);
        }
        Self {
            protocol,
            healthcheck,
            healthcheck_options: options,
            http2: settings.backend_http2,
            ..Self::default()
        }
    }

    /// Adds the program, and all that it is run with.
    fn with_program(
        self,
        program: Program,
        table: &Table<'_>,
        inherited: &Environment,
        platform: &Platform,
        read_pod: impl FnOnce(String) -> PodConfig,
    ) -> Self {
        let Environment { env, secrets } = Environment::read(table, platform).over(inherited);
        let settings = ProgramSettings::read(Some(table), &Overrides::default());
        let files =
            ProgramSettings::files(table).and_then(|entry| files::read(&entry.table()?, platform));
        let files = files.unwrap_or_default();
        let run_options = RunOptions::read(table, &files, platform);
        let anywhere = Self {
            program,
            args: settings.args.unwrap_or_default(),
            env,
            secrets,
            files,
            termination_grace_seconds: settings.termination_grace_seconds,
            restart_nonce: settings.restart_nonce,
            ..self
        };
        // On SIGTERM, PostgreSQL waits for every client to leave by itself.
        let is_postgres = anywhere.protocol == Protocol::Postgres;
        let stop_signal = settings.stop_signal.or(is_postgres.then_some(StopSignal::Int));
        let working_dir = ProgramSettings::working_dir(table);
        let in_container = |entry: Entry<'_>| {
            let fix = "give an absolute path in the container, such as \"/app\"";
            entry.parsed(|text| text.starts_with('/').then(|| PathBuf::from(text)), fix)
        };
        match platform {
            Platform::Local => Self {
                home: table.directory(),
                working_dir: working_dir.and_then(|entry| entry.path()),
                socket_activation: settings.socket_activation,
                stop_signal: stop_signal.unwrap_or_default(),
                user: settings.user,
                ..anywhere
            },
            Platform::Docker(Docker { images, .. }) => {
                notice_keys_lost_on_docker(table, settings.socket_activation);
                let image = anywhere.program.image(table, images).unwrap_or_default();
                Self {
                    pod: Some(read_pod(image)),
                    working_dir: working_dir.and_then(in_container),
                    user: settings.user,
                    run_options: RunOptions { stop_signal, ..run_options },
                    ..anywhere
                }
            }
            Platform::Kubernetes(Kubernetes { images, priority_class, ipv6, .. }) => {
                notice_keys_lost_on_kubernetes(table, settings.socket_activation);
                let image = anywhere.program.image(table, images).unwrap_or_default();
                let pod = PodConfig {
                    priority_class: priority_class.clone(),
                    listens_on_ipv6: *ipv6,
                    ..read_pod(image)
                };
                Self { pod: Some(pod), working_dir: working_dir.and_then(in_container), ..anywhere }
            }
        }
    }
}

fn user(entry: &Entry<'_>) -> Option<String> {
    if entry.raw().is_integer() {
        return entry.number(0..=u32::MAX - 1).map(|id| id.to_string());
    }
    let is_name = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.$@".contains(&byte))
    };
    let parse = |text: &str| text.splitn(2, ':').all(is_name).then(|| text.into());
    entry.parsed(parse, "write USER or USER:GROUP, such as \"postgres\" or \"1000:1000\"")
}

//! `platform`, and the `[kubernetes]` table that goes with it.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::reader::Table;
use super::values::{NETWORK_FIX, absolute, address, network};
use crate::name::{NAME_RULE, is_dns_label, is_name, is_object_name};

pub(super) const NAMESPACE_FIX: &str =
    "use a namespace's name: lower-case letters, digits and hyphens";
const PEER_FIX: &str =
    "use an address and a port that the other gateways can reach, such as 10.0.0.10:9084";
const CLASS_FIX: &str = "use a name that `kubectl get priorityclasses` lists";
const IMAGE_FIX: &str = "name an image, without spaces, such as \"ghcr.io/example/api:1\"";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a process has one")]
pub enum Platform {
    Local,
    Kubernetes(Kubernetes),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum PlatformName {
    /// Processes on this machine
    Local,
    /// Pods
    Kubernetes,
}

/// The configuration is judged by what its platform can do.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// Instances are containers, each with its own ports and mounts. Otherwise they share the machine's.
    pub runs_images: bool,
    /// It can pause an instance.
    pub can_freeze: bool,
    /// It runs other people's workloads, which Rouse only scales.
    pub has_workloads: bool,
    /// It keeps secrets itself, and an instance cannot be given the gateway's variables or files.
    pub has_own_secrets: bool,
    /// It fills pools itself, and Rouse finds them by namespace. Otherwise they are in `[pools.local]`.
    pub has_own_pools: bool,
    /// The room is one machine's CPU and memory. Otherwise it is a cluster's, which may grow.
    pub has_machine_budget: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    /// For the Lease and what Rouse creates. `None` is the credentials' own.
    pub namespace: Option<String>,
    /// Where workloads may opt in by label.
    pub watch_namespaces: Vec<String>,
    /// Names the Lease, and labels what this installation owns.
    pub installation: String,
    /// Where a gateway that is not a pod connects from.
    pub gateway_addresses: Vec<IpNet>,
    pub images: Images,
    /// Of the pods that Rouse creates.
    pub priority_class: Option<String>,
    /// For one of several gateways.
    pub peering: Option<Peering>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peering {
    /// Where the others reach this one while it is the owner.
    pub listen: SocketAddr,
    pub secret_file: PathBuf,
}

/// What `source` files run in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    pub python: String,
    pub node: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, Args)]
pub struct PlatformOverrides {
    /// What runs the instances
    #[arg(long, env = "ROUSE_PLATFORM")]
    pub platform: Option<PlatformName>,
    /// Kubernetes: the namespace of the Lease and of what Rouse creates
    #[arg(long, env = "ROUSE_NAMESPACE", value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// Kubernetes: where workloads may opt in by label
    #[arg(long, env = "ROUSE_WATCH_NAMESPACES", value_name = "NAME,...", value_parser = namespace)]
    #[arg(value_delimiter = ',')]
    pub watch_namespaces: Option<Vec<String>>,
    /// Kubernetes: this installation's name, if a namespace has several
    #[arg(long, env = "ROUSE_INSTALLATION", value_name = "NAME", value_parser = installation)]
    pub installation: Option<String>,
    /// Kubernetes: the PriorityClass of the pods that Rouse creates
    #[arg(long, env = "ROUSE_PRIORITY_CLASS", value_name = "NAME", value_parser = class)]
    pub priority_class: Option<String>,
    /// Kubernetes: where the other gateways reach this one
    #[arg(long, env = "ROUSE_PEER_LISTEN", value_name = "ADDRESS", value_parser = peer_address)]
    pub peer_listen: Option<SocketAddr>,
    /// Kubernetes: the secret by which the gateways know each other
    #[arg(long, env = "ROUSE_PEER_SECRET_FILE", value_name = "FILE", value_parser = absolute)]
    pub peer_secret_file: Option<PathBuf>,
}

impl Platform {
    /// The table is judged on either platform, so that one file can serve both.
    pub(super) fn read(name: PlatformName, root: &Table<'_>, flags: &PlatformOverrides) -> Self {
        let kubernetes = Kubernetes::read(root, flags);
        match name {
            PlatformName::Local => Self::Local,
            PlatformName::Kubernetes => Self::Kubernetes(kubernetes),
        }
    }

    pub fn name(&self) -> PlatformName {
        match self {
            Self::Local => PlatformName::Local,
            Self::Kubernetes(_) => PlatformName::Kubernetes,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        match self {
            Self::Local => Capabilities {
                can_freeze: true,
                has_machine_budget: true,
                ..Capabilities::default()
            },
            Self::Kubernetes(_) => Capabilities {
                runs_images: true,
                has_workloads: true,
                has_own_secrets: true,
                has_own_pools: true,
                ..Capabilities::default()
            },
        }
    }
}

impl Kubernetes {
    fn read(root: &Table<'_>, flags: &PlatformOverrides) -> Self {
        let table = root.get("kubernetes").and_then(|entry| entry.table());
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let list = |key| get(key).and_then(|it| it.items()).unwrap_or_default().into_iter();
        let image_of = |key, default: &str| {
            get(key).and_then(|it| it.parsed(image, IMAGE_FIX)).unwrap_or_else(|| default.into())
        };
        let watched = list("watch_namespaces")
            .filter_map(|it| it.parsed(|text| namespace(text).ok(), NAMESPACE_FIX))
            .collect();
        let named = get("installation")
            .and_then(|it| it.parsed(|text| installation(text).ok(), &format!("use {NAME_RULE}")));
        let listen =
            flags.peer_listen.or(get("peer_listen")
                .and_then(|it| it.parsed(|text| peer_address(text).ok(), PEER_FIX)));
        let peering = match (
            listen,
            flags.peer_secret_file.clone().or(get("peer_secret_file").and_then(|it| it.path())),
        ) {
            (Some(listen), Some(secret_file)) => Some(Peering { listen, secret_file }),
            (None, None) => None,
            _ => table.as_ref().unwrap_or(root).error(
                "peer_listen and peer_secret_file go together",
                "set both for several gateways, or neither for one",
            ),
        };
        let kubernetes = Self {
            peering,
            namespace: (flags.namespace.clone()).or(get("namespace")
                .and_then(|it| it.parsed(|text| namespace(text).ok(), NAMESPACE_FIX))),
            watch_namespaces: flags.watch_namespaces.clone().unwrap_or(watched),
            installation: flags.installation.clone().or(named).unwrap_or_else(|| "rouse".into()),
            gateway_addresses: list("gateway_addresses")
                .filter_map(|it| it.parsed(|text| network(text).ok(), NETWORK_FIX))
                .collect(),
            priority_class: flags
                .priority_class
                .clone()
                .or(get("priority_class")
                    .and_then(|it| it.parsed(|text| class(text).ok(), CLASS_FIX))),
            images: Images {
                python: image_of("python_image", "python:3.13-slim"),
                node: image_of("node_image", "node:22-slim"),
            },
        };
        table.inspect(Table::finish);
        kubernetes
    }
}

impl Images {
    /// The image that has this interpreter.
    pub(super) fn with(&self, program: &str) -> Option<&str> {
        match program {
            "python3" | "python" => Some(&self.python),
            "node" => Some(&self.node),
            _ => None,
        }
    }
}

pub(super) fn read_image(table: &Table<'_>) -> Option<String> {
    table.get("image")?.parsed(image, IMAGE_FIX)
}

fn image(text: &str) -> Option<String> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| text.into())
}

pub(super) fn namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text).then(|| text.into()).ok_or(NAMESPACE_FIX)
}

fn installation(text: &str) -> Result<String, String> {
    is_name(text).then(|| text.into()).ok_or(format!("use {NAME_RULE}"))
}

fn class(text: &str) -> Result<String, &'static str> {
    is_object_name(text).then(|| text.into()).ok_or(CLASS_FIX)
}

fn peer_address(text: &str) -> Result<SocketAddr, &'static str> {
    address(text).ok().filter(|it| !it.ip().is_unspecified() && it.port() != 0).ok_or(PEER_FIX)
}

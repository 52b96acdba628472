//! This reads `platform`, and the `[kubernetes]` table.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::ValueEnum;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::docker::Docker;
use super::reader::Table;
use super::setting::kinds::{list, path, shown_by_name, switch, text};
use super::setting::settings;
use super::values::{accept, address, image, label_selector, namespace, network, object_name};
use super::{InstallationTables, Overrides};
use crate::name::{NAME_RULE, is_name, is_object_name};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Platform {
    Local,
    Docker(Docker),
    Kubernetes(Kubernetes),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum PlatformName {
    /// Processes on this machine
    Local,
    /// Containers of one Docker engine
    Docker,
    /// Pods
    Kubernetes,
}

/// The configuration is checked against what its platform can do.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    /// Instances are containers, each with its own ports and mounts. Otherwise they share the machine's.
    pub runs_images: bool,
    /// The platform can run a command on the gateway's own machine.
    pub runs_commands: bool,
    /// The instances that Rouse runs itself are stopped when the gateway exits.
    pub ends_with_gateway: bool,
    /// The platform can pause an instance.
    pub can_freeze: bool,
    /// The platform runs other people's workloads, which Rouse only scales.
    pub has_workloads: bool,
    /// The platform is a container engine. It has other people's containers, which Rouse only starts and stops, and
    /// volumes for Rouse's own.
    pub has_containers: bool,
    /// The platform keeps secrets itself, and an instance cannot be given the gateway's variables
    /// or files.
    pub has_own_secrets: bool,
    /// The platform fills pools itself, and Rouse finds them by namespace. Otherwise they are in
    /// `[pools.local]`.
    pub has_own_pools: bool,
    /// The room is one machine's CPU and memory. Otherwise it is a cluster's, which may grow.
    pub has_machine_budget: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    /// This namespace has the Lease and what Rouse creates. `None` stands for that of the
    /// credentials.
    pub namespace: Option<String>,
    /// Workloads in these namespaces may opt in by label.
    pub watch_namespaces: Vec<String>,
    /// The namespaces that match this label selector opt in as a whole.
    #[serde(default)]
    pub namespace_selector: Option<String>,
    /// The pods that Rouse creates listen on IPv6 too.
    #[serde(default)]
    pub ipv6: bool,
    /// No service may name these Secrets, because they are the gateway's own.
    #[serde(default)]
    pub reserved_secrets: Vec<String>,
    /// This names the Lease, and labels what this installation owns.
    pub installation: String,
    /// A gateway that is not a pod connects from these addresses.
    pub gateway_addresses: Vec<IpNet>,
    /// Pods reach the gateway's ports at this name or address.
    #[serde(default)]
    pub gateway_host: Option<String>,
    pub images: Images,
    /// The pods that Rouse creates have this class.
    pub priority_class: Option<String>,
    /// Only one of several gateways has this.
    pub peering: Option<Peering>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peering {
    /// The other gateways reach this one here while it is the owner.
    pub listen: SocketAddr,
    pub secret_file: PathBuf,
}

/// `source` files run in these images.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Images {
    pub python: String,
    pub node: String,
}

shown_by_name!(PlatformName);

settings! {
    pub(super) struct KubernetesSettings {
        /// The Lease and everything that Rouse creates are in this namespace. By default it is that of
        /// the credentials.
        namespace: Option<String> = text("NAME", namespace).flag(),
        /// Workloads in these namespaces may opt in by label.
        watch_namespaces: Option<Vec<String>> = list(text("NAME", namespace)).flag(),
        /// Each namespace that matches this label selector, such as `"rouse/enabled=true"`, opts in all its workloads as one group.
        namespace_selector: Option<String> = text("SELECTOR", label_selector).flag(),
        /// The pods that Rouse creates get `::` as `HOST`, for a cluster whose pods have IPv6 addresses. Changing it makes new releases.
        ipv6: bool = switch().or(false).flag(),
        /// No service may name these Secrets. The chart lists the gateway's own.
        reserved_secrets: Option<Vec<String>> =
            list(text("NAME", |name| object_name(name, "use a Secret's name"))).flag(),
        /// This names the Lease, and labels what Rouse owns. The chart uses the release's name.
        installation: String = text("NAME", installation).or("rouse".into()).flag(),
        /// The pods that Rouse creates have this PriorityClass. Changing it makes new releases.
        priority_class: Option<String> = text("NAME", priority_class).flag(),
        /// Other gateways reach this one at this address, such as `10.0.0.5:9084`.
        peer_listen: Option<SocketAddr> = text("ADDRESS", peer_address).flag(),
        /// The gateways know each other by this file. It has at least 32 random characters, the same for all.
        peer_secret_file: Option<PathBuf> = path("FILE").flag(),
        /// A gateway outside the cluster connects from these addresses or networks.
        gateway_addresses: Option<Vec<IpNet>> = list(text("NETWORK", network)),
        /// Pods reach the gateway at this name or address, to call their dependencies and their group. The chart sets it.
        gateway_host: Option<String> = text("HOST", gateway_host).flag(),
        /// A Python `source` file runs in this image.
        python_image: String = text("IMAGE", image).or(Images::PYTHON.into()),
        /// A JavaScript `source` file runs in this image.
        node_image: String = text("IMAGE", image).or(Images::NODE.into()),
    }
}

impl Platform {
    /// Each table is checked on every platform, so that one file can serve them all.
    pub(super) fn read(name: PlatformName, root: &Table<'_>, flags: &Overrides) -> Self {
        let kubernetes = Table::with(InstallationTables::kubernetes(root), |table| {
            Kubernetes::read(table, root, flags)
        });
        let docker =
            Table::with(InstallationTables::docker(root), |table| Docker::read(table, flags));
        match name {
            PlatformName::Local => Self::Local,
            PlatformName::Docker => Self::Docker(docker),
            PlatformName::Kubernetes => Self::Kubernetes(kubernetes),
        }
    }

    pub fn name(&self) -> PlatformName {
        match self {
            Self::Local => PlatformName::Local,
            Self::Docker(_) => PlatformName::Docker,
            Self::Kubernetes(_) => PlatformName::Kubernetes,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        match self {
            Self::Local => Capabilities {
                runs_commands: true,
                ends_with_gateway: true,
                can_freeze: true,
                has_machine_budget: true,
                ..Capabilities::default()
            },
            Self::Docker(_) => Capabilities {
                runs_images: true,
                ends_with_gateway: true,
                can_freeze: true,
                has_containers: true,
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
    fn read(table: Option<&Table<'_>>, root: &Table<'_>, flags: &Overrides) -> Self {
        let settings = KubernetesSettings::read(table, flags);
        let peering = match (settings.peer_listen, settings.peer_secret_file) {
            (Some(listen), Some(secret_file)) => Some(Peering { listen, secret_file }),
            (None, None) => None,
            _ => table.unwrap_or(root).error(
                "peer_listen and peer_secret_file go together",
                "set both for several gateways, or neither for one",
            ),
        };
        Self {
            peering,
            namespace: settings.namespace,
            watch_namespaces: settings.watch_namespaces.unwrap_or_default(),
            namespace_selector: settings.namespace_selector,
            ipv6: settings.ipv6,
            reserved_secrets: settings.reserved_secrets.unwrap_or_default(),
            installation: settings.installation,
            gateway_addresses: settings.gateway_addresses.unwrap_or_default(),
            gateway_host: settings.gateway_host,
            priority_class: settings.priority_class,
            images: Images { python: settings.python_image, node: settings.node_image },
        }
    }
}

impl Images {
    pub(super) const PYTHON: &str = "python:3.13-slim";
    pub(super) const NODE: &str = "node:22-slim";

    /// Returns the image that has this interpreter.
    pub(super) fn with(&self, program: &str) -> Option<&str> {
        match program {
            "python3" | "python" => Some(&self.python),
            "node" => Some(&self.node),
            _ => None,
        }
    }
}

pub(super) fn installation(text: &str) -> Result<String, String> {
    accept(text, is_name, format!("use {NAME_RULE}"))
}

fn gateway_host(text: &str) -> Result<String, &'static str> {
    let is_host = |text: &str| is_object_name(text) || text.parse::<IpAddr>().is_ok();
    accept(text, is_host, "use a host name or an IP address, without a port")
}

fn priority_class(text: &str) -> Result<String, &'static str> {
    object_name(text, "use a name that `kubectl get priorityclasses` lists")
}

/// An IPv6 address needs no brackets, since a pod's manifest cannot know which kind `$(POD_IP)` will be.
fn peer_address(text: &str) -> Result<SocketAddr, &'static str> {
    let without_brackets = || {
        let (ip, port) = text.rsplit_once(':')?;
        Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
    };
    let reachable = (address(text).ok().or_else(without_brackets))
        .filter(|address| !address.ip().is_unspecified() && address.port() != 0);
    reachable.ok_or(
        "use an address and a port that the other gateways can reach, such as 10.0.0.10:9084",
    )
}

//! This reads the `[docker]` table.

use std::net::IpAddr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Overrides;
use super::platform::{Images, installation};
use super::reader::Table;
use super::setting::kinds::{choice, shown_by_name, text};
use super::setting::settings;
use super::values::{accept, docker_name, image};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Docker {
    /// With `None`, the engine is the one that the `docker` command would use.
    pub host: Option<String>,
    pub installation: String,
    pub connect_to: ConnectTo,
    pub network: Option<String>,
    pub gateway_address: Option<IpAddr>,
    pub images: Images,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum ConnectTo {
    /// A container's own address where that can be reached, and otherwise a published port
    Auto,
    /// A container's own address
    Address,
    /// A port that the container publishes on the engine's machine
    Published,
}

shown_by_name!(ConnectTo);

settings! {
    pub(super) struct DockerSettings {
        /// The engine is at this `unix://` or `tcp://` address. By default it is at `DOCKER_HOST`, or where the
        /// current Docker context says, or at `/var/run/docker.sock`.
        host: Option<String> = text("URL", engine_host).flag_named("docker-host"),
        /// Gateways that share an engine each need their own name. One with another name than `rouse` takes only
        /// the containers whose label `rouse.installation` has it.
        installation: String =
            text("NAME", installation).or(Docker::USUAL_INSTALLATION.into()).flag_named("docker-installation"),
        /// Rouse connects to this. With `auto` it is a container's own address where that can be reached, and
        /// otherwise a published port.
        connect_to: ConnectTo = choice().or(ConnectTo::Auto).flag_named("docker-connect-to"),
        /// The containers that Rouse makes join this network. By default that is one of Rouse's own making, or
        /// the one that Rouse's container is on.
        network: Option<String> = text("NAME", docker_name).flag_named("docker-network"),
        /// Those containers reach the gateway at this address, to call their dependencies and their group. By
        /// default Rouse finds it out.
        gateway_address: Option<IpAddr> = text("ADDRESS", |text| text.parse().or(Err("use an IP address, without a port"))),
        /// A Python `source` file runs in this image.
        python_image: String = text("IMAGE", image).or(Images::PYTHON.into()).flag_named("docker-python-image"),
        /// A JavaScript `source` file runs in this image.
        node_image: String = text("IMAGE", image).or(Images::NODE.into()).flag_named("docker-node-image"),
    }
}

impl Docker {
    pub const USUAL_INSTALLATION: &str = "rouse";
    /// A container that Rouse makes knows the gateway by this name.
    pub const GATEWAY_NAME: &str = "rouse.internal";

    pub(super) fn read(table: Option<&Table<'_>>, flags: &Overrides) -> Self {
        let settings = DockerSettings::read(table, flags);
        Self {
            host: settings.host,
            installation: settings.installation,
            connect_to: settings.connect_to,
            network: settings.network,
            gateway_address: settings.gateway_address,
            images: Images { python: settings.python_image, node: settings.node_image },
        }
    }
}

fn engine_host(text: &str) -> Result<String, &'static str> {
    let is_host = |text: &str| {
        text.split_once("://").is_some_and(|(scheme, place)| {
            matches!(scheme, "unix" | "tcp" | "http" | "https") && !place.is_empty()
        })
    };
    accept(text, is_host, "write \"unix:///var/run/docker.sock\" or \"tcp://HOST:PORT\"")
}

//! This works out how a container is reached from where Rouse runs: on the engine's machine, in one of its
//! containers, or somewhere else.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use bollard::models::SystemInfo;
use ipnet::IpNet;
use rouse_shared::config::ConnectTo;
use tokio::net::lookup_host;

use super::container::Container;
use super::engine::Engine;

pub struct GatewayLocation {
    connect_to: ConnectTo,
    /// Rouse runs in this container of the engine's.
    pub own_container: Option<Container>,
    /// The engine's machine, and so the ports that it publishes, are at this address.
    pub engine_ip: IpAddr,
    /// The engine's networks are out of sight. One of this machine's that has the same numbers is another network.
    is_apart: bool,
}

/// A container's port is reached here.
pub struct Destination {
    pub address: SocketAddr,
    pub is_published: bool,
}

impl GatewayLocation {
    pub async fn find(engine: &Engine, info: &SystemInfo, connect_to: ConnectTo) -> Self {
        let own_container = match own_container_id() {
            Some(id) => engine.inspect(&id).await.ok().flatten(),
            None => None,
        };
        let remote_ip = remote_ip(engine).await;
        let is_rootless =
            info.security_options.iter().flatten().any(|option| option.contains("rootless"));
        let is_desktop = info.operating_system.as_deref() == Some("Docker Desktop");
        let engine_ip = match &own_container {
            Some(own) => own.endpoints.iter().find_map(|endpoint| endpoint.gateway),
            None => remote_ip,
        };
        Self {
            connect_to,
            engine_ip: engine_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            is_apart: own_container.is_none() && (remote_ip.is_some() || is_rootless || is_desktop),
            own_container,
        }
    }

    /// Returns Rouse's own address in one of the engine's networks, if it has one.
    pub fn own_address_in(&self, network: IpNet) -> Option<IpNet> {
        // Connecting a UDP socket sends nothing, but has the kernel choose a route and a source.
        let anywhere = IpNet::new(network.addr(), 0).ok()?.network();
        let socket = UdpSocket::bind((anywhere, 0)).ok().filter(|_| !self.is_apart)?;
        socket.connect((network.hosts().next()?, 9)).ok()?;
        let source = socket.local_addr().ok()?.ip();
        IpNet::new(source, network.prefix_len()).ok().filter(|_| network.contains(&source))
    }

    /// Says whether a container on a network has to publish its port to be reached.
    pub fn needs_published_port(&self, is_on_network: bool) -> bool {
        match self.connect_to {
            ConnectTo::Auto => !is_on_network,
            ConnectTo::Address => false,
            ConnectTo::Published => true,
        }
    }

    /// Says where a running container's port is reached, on the `preferred` network if that is possible. The error is
    /// worded to follow "it".
    pub async fn target(
        &self,
        engine: &Engine,
        container: &Container,
        port: u16,
        preferred: Option<&str>,
    ) -> Result<Destination, String> {
        let network_owner = match container.definition.network_mode.strip_prefix("container:") {
            Some(owner) => engine.inspect(owner).await?,
            None => None,
        };
        let container = network_owner.as_ref().unwrap_or(container);
        if container.definition.network_mode == "host" {
            return Ok(Destination { address: (self.engine_ip, port).into(), is_published: false });
        }
        let ranked = container.endpoints.iter().map(|endpoint| {
            let is_shared = self.own_address_in(endpoint.address).is_some();
            ((is_shared, Some(endpoint.network.as_str()) == preferred), endpoint.address.addr())
        });
        if let Some(((is_shared, _), ip)) = ranked.rev().max_by_key(|(rank, _)| *rank)
            && !self.needs_published_port(is_shared)
        {
            return Ok(Destination { address: (ip, port).into(), is_published: false });
        }
        let address = self.published_address(container, port).ok_or_else(|| match self.connect_to {
            ConnectTo::Published => format!("does not publish its port {port}; publish that"),
            _ => format!(
                "shares no network with Rouse, and its port {port} is not published where Rouse can reach it; put \
                 the two on one network, or publish the port"
            ),
        })?;
        Ok(Destination { address, is_published: true })
    }

    fn published_address(&self, container: &Container, port: u16) -> Option<SocketAddr> {
        let bindings = container.published.iter().filter(|(inner, _)| *inner == port);
        let reachable = bindings.filter_map(|(_, outer)| match outer.ip() {
            ip if ip.is_unspecified() && ip.is_ipv4() != self.engine_ip.is_ipv4() => None,
            ip if ip.is_unspecified() => Some((self.engine_ip, outer.port()).into()),
            ip => (!ip.is_loopback() || self.engine_ip.is_loopback()).then_some(*outer),
        });
        reachable.min()
    }
}

/// The engine mounts a container's `/etc/hostname` from a directory that is named after the container.
fn own_container_id() -> Option<String> {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let hostname = mounts.iter().find(|mount| mount.mount_point.as_os_str() == "/etc/hostname")?;
    hostname.root.split('/').find(|part| part.len() == 64).map(String::from)
}

/// Returns the address of an engine that is reached over the network.
async fn remote_ip(engine: &Engine) -> Option<IpAddr> {
    let url: http::Uri = engine.host()?.parse().ok()?;
    let host = url.host().filter(|_| url.scheme_str() != Some("unix"))?;
    let found = lookup_host((host.trim_matches(['[', ']']), 0)).await.ok()?;
    found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6).filter(|ip| !ip.is_loopback())
}

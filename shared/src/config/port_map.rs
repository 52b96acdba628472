//! This gives out the gateway's ports, so that no two things get the same one.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use sha2::{Digest, Sha256};

use super::platform::Platform;
use super::server::Server;
use super::service_port::{Protocol, ServicePort};
use crate::name::ServiceId;

/// These lie below Kubernetes' node ports, and below those that Linux gives to outgoing connections.
const AUTO_PORTS: Range<u16> = 20_000..30_000;

pub(super) struct PortMap {
    owners: HashMap<u16, Vec<(IpAddr, Owner)>>,
    auto_host: IpAddr,
    /// This keeps the ports of two installations on one machine apart. It is the same for all the gateways of one.
    installation: String,
}

enum Owner {
    /// This is one of the gateway's own listeners, by its key.
    Listener(&'static str),
    /// The service's program listens here itself.
    Program(ServiceId),
    Service(ServiceId, ServicePort),
}

/// This says why a port cannot be had, and what to do about it.
pub(super) type Conflict = (String, &'static str);

impl PortMap {
    pub fn new(server: &Server) -> Self {
        let (auto_host, installation) = match &server.platform {
            Platform::Local | Platform::Docker(_) => {
                let own = Some(server.listen.ip()).filter(IpAddr::is_loopback);
                (own.unwrap_or(Ipv4Addr::LOCALHOST.into()), server.listen.to_string())
            }
            Platform::Kubernetes(cluster) => {
                let namespace = cluster.namespace.as_deref().unwrap_or_default();
                (server.listen.ip(), format!("{namespace}/{}", cluster.installation))
            }
        };
        let mut map = Self { owners: HashMap::new(), auto_host, installation };
        for (key, address) in [server.proxy_listeners(), server.controller_listeners()].concat() {
            map.add(address, Owner::Listener(key));
        }
        map
    }

    pub fn reserve(&mut self, address: SocketAddr, service: &ServiceId) {
        self.add(address, Owner::Program(service.clone()));
    }

    /// Takes the port of a service that has been judged already.
    pub fn keep(&mut self, service: &ServiceId, port: &ServicePort) {
        self.add(port.address, Owner::Service(service.clone(), port.clone()));
    }

    pub fn listener_at(&self, address: SocketAddr) -> Option<&'static str> {
        self.owners_of(address).find_map(|owner| match owner {
            Owner::Listener(key) => Some(*key),
            _ => None,
        })
    }

    pub fn claim(&mut self, service: &ServiceId, port: &ServicePort) -> Result<(), Conflict> {
        self.owners_of(port.address).try_for_each(|owner| owner.check_sharing(port))?;
        self.keep(service, port);
        Ok(())
    }

    /// Returns a port that nothing has claimed. It follows from the service's name, so that it is the same after a
    /// restart and as other services come and go.
    pub fn choose(&self, service: &ServiceId) -> Option<SocketAddr> {
        let digest = Sha256::digest(format!("{}\n{service}", self.installation));
        let first = usize::from(u16::from_be_bytes([digest[0], digest[1]])) % AUTO_PORTS.len();
        let mut in_turn = AUTO_PORTS.skip(first).chain(AUTO_PORTS.take(first));
        in_turn
            .find(|port| !self.owners.contains_key(port))
            .map(|port| (self.auto_host, port).into())
    }

    fn owners_of(&self, address: SocketAddr) -> impl Iterator<Item = &Owner> {
        let overlaps = move |ip: &IpAddr| {
            *ip == address.ip() || ip.is_unspecified() || address.ip().is_unspecified()
        };
        let all = self.owners.get(&address.port()).into_iter().flatten();
        all.filter(move |(ip, _)| overlaps(ip)).map(|(_, owner)| owner)
    }

    fn add(&mut self, address: SocketAddr, owner: Owner) {
        self.owners.entry(address.port()).or_default().push((address.ip(), owner));
    }
}

impl Owner {
    /// Only databases can share a port, because only their clients say which one they want.
    fn check_sharing(&self, port: &ServicePort) -> Result<(), Conflict> {
        let number = port.address.port();
        let taken_by = |owner: &str| {
            Err((format!("port {number} is taken by {owner}"), "choose another port"))
        };
        let (owner, theirs) = match self {
            Self::Listener(key) => return taken_by(key),
            Self::Program(service) => return taken_by(&format!("the program of {service}")),
            Self::Service(owner, theirs) => (owner, theirs),
        };
        let are_databases = [port.protocol, theirs.protocol] == [Protocol::Postgres; 2];
        if !are_databases || port.address != theirs.address {
            let fix = "choose another port; only services with protocol = \"postgres\" and the same `listen` can share one";
            return Err((format!("port {number} is taken by {owner}"), fix));
        }
        let common = |own: &[String], theirs: &[String]| {
            own.iter().find(|name| theirs.contains(name)).cloned()
        };
        match common(&port.databases, &theirs.databases).or(common(&port.hosts, &theirs.hosts)) {
            Some(name) => Err((
                format!("on port {number}, the name {name:?} already leads to {owner}"),
                "give each service its own `databases` and `hosts`, or its own port",
            )),
            None => Ok(()),
        }
    }
}

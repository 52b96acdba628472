//! This says where a request comes from.

use std::net::IpAddr;

use rouse_shared::config::FrontProxy;
use rouse_shared::name::ServiceId;

use crate::admission::Service;

/// This says which listener a request came in by. Only the pools' one lets a header choose a
/// tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum ListenerKind {
    Services,
    Pools,
}

/// A peer is the other end of a client's connection, or the client that a PROXY header names.
pub struct Peer {
    pub address: Option<IpAddr>,
    /// This is the address, spelled out once for all the connection's requests.
    pub text: String,
    /// What the peer's headers say of the client is believed.
    pub is_trusted: bool,
    /// The peer came by TLS.
    pub is_secure: bool,
    /// The peer has connected to this service's own port, so its requests need no routing.
    pub service: Option<ServiceId>,
}

impl Peer {
    pub fn new(address: Option<IpAddr>, front: &FrontProxy) -> Self {
        let address = address.map(|address| address.to_canonical());
        let text = address.map_or_else(|| "unknown".into(), |address| address.to_string());
        Self { address, text, is_trusted: front.trusts(address), is_secure: false, service: None }
    }

    pub fn may_use_port_of(&self, service: &Service) -> bool {
        service.view().snapshot.port.as_ref().is_some_and(|port| port.allows(self.address))
    }
}

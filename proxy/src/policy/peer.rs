//! This says where a request comes from.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rouse_shared::config::{FrontProxy, StandIn};
use rouse_shared::name::ServiceId;
use tokio_util::sync::CancellationToken;

use super::Gateway;
use crate::admission::Service;

/// A connection to a port that is closing may stay idle for this long.
const IDLE_GRACE_OF_CLOSING_PORT: Duration = Duration::from_secs(2);

/// This says which listener a request came in by. Only the pools' one lets a header choose a
/// tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum ListenerKind {
    Services,
    /// This plain listener sends the services' clients to HTTPS at this port.
    Redirect(u16),
    Pools,
}

/// A peer is the other end of a client's connection, or the client that a PROXY header names.
#[derive(Clone)]
pub struct Peer {
    pub address: Option<IpAddr>,
    /// This is the address, spelled out once for all the connection's requests.
    pub text: String,
    /// What the peer's headers say of the client is believed.
    pub is_trusted: bool,
    /// This says which further proxies are believed, of those that the peer names.
    pub front: Arc<FrontProxy>,
    /// The peer came by TLS.
    pub is_secure: bool,
    /// A peer that has connected to a service's own port needs no routing.
    pub own_port: Option<Box<OwnPort>>,
}

/// This is a service's own port, as one of its connections knows it.
#[derive(Clone)]
pub struct OwnPort {
    pub service: ServiceId,
    pub number: u16,
    pub stand_in: Option<StandIn>,
    /// This is cancelled when the port is about to close, or has.
    pub closing: CancellationToken,
}

impl Peer {
    pub fn new(address: Option<IpAddr>, front: &Arc<FrontProxy>) -> Self {
        let address = address.map(|address| address.to_canonical());
        let text = address.map_or_else(|| "unknown".into(), |address| address.to_string());
        let is_trusted = front.trusts(address);
        Self { address, text, is_trusted, front: front.clone(), is_secure: false, own_port: None }
    }

    /// Returns the same caller, as it is to a service whose port it has not connected to.
    pub fn without_port(&self) -> Self {
        Self { text: self.text.clone(), front: self.front.clone(), own_port: None, ..*self }
    }

    /// An instance would have believed its direct caller or not by its own rules, so a stand-in passes on all that
    /// the caller says.
    pub fn on_port(self, port: OwnPort) -> Self {
        let is_trusted = self.is_trusted || port.stand_in.is_some();
        Self { is_trusted, own_port: Some(Box::new(port)), ..self }
    }

    pub fn stand_in(&self) -> Option<StandIn> {
        self.own_port.as_ref()?.stand_in
    }

    pub fn may_use_port_of(&self, service: &Service) -> bool {
        let view = service.view();
        let port = self.own_port.as_ref().and_then(|own| view.snapshot.port(own.number));
        port.is_some_and(|port| port.allows(self.address))
    }

    /// Returns a future that ends when the peer's connection is to be closed as soon as that loses nothing. It yields
    /// how long the connection may then stay idle.
    pub fn until_draining(&self, gateway: &'static Gateway) -> BoxFuture<'static, Duration> {
        let with_gateway = gateway.drain.wait().map(|idle_grace| *idle_grace);
        let Some(port) = &self.own_port else { return with_gateway.boxed() };
        let with_port = port.closing.clone().cancelled_owned();
        Box::pin(async move {
            tokio::select! {
                biased;
                idle_grace = with_gateway => idle_grace,
                () = with_port => IDLE_GRACE_OF_CLOSING_PORT,
            }
        })
    }
}

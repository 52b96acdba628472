//! This reads `protocol` and `listen`: what a service speaks, and the port that the gateway keeps open for it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use clap::ValueEnum;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Overrides;
use super::reader::Table;
use super::setting::kinds::{choice, list, shown_by_name, text};
use super::setting::settings;
use super::values::{accept, address, loopback, network};

/// PostgreSQL cuts a longer name off.
const MAX_DATABASE_BYTES: usize = 63;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// HTTP/1 and HTTP/2, routed by host
    #[default]
    Http,
    /// Any bytes
    Tcp,
    /// PostgreSQL's protocol
    Postgres,
}

shown_by_name!(Protocol);

/// The gateway listens here for one service, whether that is awake or not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    pub address: SocketAddr,
    /// Rouse has chosen the address.
    pub is_auto: bool,
    pub protocol: Protocol,
    /// With none, anyone may connect.
    pub allowed_networks: Vec<IpNet>,
    /// On a port that several databases share, these TLS server names and database names lead to this one.
    pub hosts: Vec<String>,
    pub databases: Vec<String>,
    /// A connection that has been silent for this long is not waited for. `None` is no limit.
    pub silence: Option<Duration>,
    /// The containers that Rouse makes call the service from this network. The address is the gateway's own in it,
    /// where it listens too, with the same port and for them alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bridge: Option<IpNet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stand_in: Option<StandIn>,
}

/// The port takes the place of one of the instances' own, as an endpoint of a Kubernetes Service does. Its clients do
/// not know of the gateway, so an instance gets their version of HTTP and their forwarding headers as they sent them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StandIn {
    /// Traffic goes to this port of an instance, or with `None` to the one at which it was found ready.
    pub target: Option<u16>,
    /// The port is about to close, so its HTTP clients are asked not to use their connections again.
    pub is_closing: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listen {
    At(SocketAddr),
    Auto,
}

settings! {
    pub(super) struct PortSettings {
        /// The service speaks this. With `"tcp"` or `"postgres"` it is reached at `listen`, and not by host name.
        protocol: Protocol = choice().or(Protocol::Http),
        /// The gateway listens at this address for this service alone, such as `"127.0.0.1:5432"`. With `"auto"`
        /// it chooses a port, as it does for any service that needs one and has none.
        listen: Option<Listen> = text("ADDRESS", listen),
        /// Only clients in these networks may use that port. By default anyone may.
        allowed_networks: Option<Vec<IpNet>> = list(text("NETWORK", network)),
        /// Where several PostgreSQL services share a port, this one has these databases. By default it has the
        /// one of its own name.
        databases: Option<Vec<String>> = list(text("NAME", database)),
    }
}

impl PortSettings {
    pub(super) fn of(table: &Table<'_>) -> Self {
        let settings = Self::read(Some(table), &Overrides::default());
        if settings.protocol != Protocol::Postgres
            && let Some(entry) = Self::databases(table)
        {
            entry.refuse("is only for PostgreSQL", "set protocol = \"postgres\", or remove it");
        }
        settings
    }
}

impl Protocol {
    pub fn is_http(&self) -> bool {
        *self == Self::Http
    }

    pub fn url(self, listen: SocketAddr) -> String {
        let scheme = match self {
            Self::Http => "http",
            Self::Tcp => "tcp",
            Self::Postgres => "postgres",
        };
        format!("{scheme}://{}", local_address(listen))
    }
}

impl ServicePort {
    pub fn allows(&self, client: Option<IpAddr>) -> bool {
        let has_client = |network: &IpNet| client.is_some_and(|client| network.contains(&client));
        self.allowed_networks.is_empty()
            || self.allowed_networks.iter().chain(&self.bridge).any(has_client)
    }

    /// Returns every address at which the gateway listens.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let is_apart =
            |ip: &IpAddr| *ip != self.address.ip() && !self.address.ip().is_unspecified();
        let on_bridge = self.bridge.map(|bridge| bridge.addr()).filter(is_apart);
        [self.address]
            .into_iter()
            .chain(on_bridge.map(|ip| (ip, self.address.port()).into()))
            .collect()
    }

    /// Says whether one of those addresses is meant for a client. A machine answers at each of its addresses on all of
    /// its networks, so the one on the bridge can be reached from outside that too.
    pub fn is_meant_for(&self, client: IpAddr, address: SocketAddr) -> bool {
        address == self.address || self.bridge.is_some_and(|bridge| bridge.contains(&client))
    }
}

/// Returns the address at which a program on the gateway's own machine reaches a port.
pub(super) fn local_address(listen: SocketAddr) -> SocketAddr {
    if listen.ip().is_unspecified() { loopback(listen.port()) } else { listen }
}

fn listen(text: &str) -> Result<Listen, &'static str> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Listen::Auto);
    }
    let fixed = address(text).ok().filter(|address| address.port() != 0);
    fixed
        .map(Listen::At)
        .ok_or("use an IP address and a port, such as \"127.0.0.1:5432\", or \"auto\"")
}

fn database(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| (1..=MAX_DATABASE_BYTES).contains(&name.len());
    accept(text, is_name, "use a database's name, of 1 to 63 bytes")
}

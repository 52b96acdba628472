//! This is the link between a proxy and its controller: snapshots go down, demand goes up.
//!
//! Every message states how things are, not what changed, so either side may die at any point and
//! the next connection repairs everything.

mod frame;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use frame::{Codec, LinkError};

use crate::config::{Limits, Policy, ServicePort};
use crate::function::Function;
use crate::name::{InstanceId, ProxyId, ServiceId};
use crate::route::Route;

/// A service that has requests is reported this often. It is half the shortest idle period, so that
/// steady traffic never looks like idleness.
pub const REPORT_PERIOD: Duration = Duration::from_millis(500);

pub const BEAT_PERIOD: Duration = Duration::from_secs(1);
/// A link that carries nothing for this long counts as cut.
pub const SILENCE: Duration = Duration::from_secs(5);
/// For this long the owner stops no instance, for the sake of a proxy whose link is cut.
pub const ABSENCE: Duration = Duration::from_secs(30);
/// For this long after its last answered beat one of several proxies goes on using functions'
/// instances. It is shorter than [`ABSENCE`], after which their addresses may be other tenants',
/// and longer than a change of owner takes.
pub const SNAPSHOT_VALIDITY: Duration = Duration::from_secs(25);

/// These messages come from the controller. It answers `Hello` with `Roster`, `Limits`, `Pools`,
/// every service's `Snapshot`, and `Synced`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Down {
    /// This lists every proxy that may be serving. If the owner dies, the next learns from this
    /// whom to wait for.
    Roster(BTreeSet<ProxyId>),
    Limits(LinkSettings),
    /// This lists all the pools that are served, as `NAMESPACE/POOL`.
    Pools(BTreeSet<String>),
    Snapshot(Box<Snapshot>),
    /// The service is gone, and its last instance with it.
    Removed(ServiceId),
    /// The whole state has been sent. A service that was not in it is gone.
    Synced,
    /// This is the proxy's own beat, sent back.
    Beat(u64),
}

/// A controller gives its proxies these settings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkSettings {
    #[serde(flatten)]
    pub limits: Limits,
    /// The controller knows [`Up::Refused`]. One of an earlier release would cut the link at it.
    #[serde(default)]
    pub takes_refusals: bool,
}

impl From<Limits> for LinkSettings {
    fn from(limits: Limits) -> Self {
        Self { limits, takes_refusals: true }
    }
}

/// These messages come from the proxy, which opens with `Hello` and then says nothing but `Beat`
/// and `Draining` before `Synced`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Up {
    Hello(Hello),
    /// The proxy has applied everything up to the controller's `Synced`.
    Synced,
    Demand(Demand),
    /// These are some of the requests that have ended since the last beat.
    Served(Vec<(ServiceId, Served)>),
    /// Limits have refused or cut these requests since the last beat.
    Refused(Vec<RefusalCount>),
    /// The proxy accepts no more connections, and will exit when its requests have ended.
    Draining,
    /// A beat carries the time on the proxy's clock.
    Beat(u64),
    /// The proxy has exited. The controller beside it says this for it.
    Gone,
}

/// This says who a proxy is, and what it has from earlier connections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub proxy: ProxyId,
    pub is_draining: bool,
    /// This is the last roster that the proxy was sent, or else that of the proxy that it replaces.
    pub roster: BTreeSet<ProxyId>,
    pub holdings: Vec<Holding>,
}

/// A holding is an instance that is in a proxy's snapshot, or has requests from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub slots: u32,
    pub busy: u32,
}

/// A snapshot is all that a proxy needs to know about one service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub service: ServiceId,
    /// This grows with each snapshot from this controller.
    pub generation: u64,
    #[serde(flatten)]
    pub routes: RouteList,
    /// Another snapshot of the same change follows at once. Routes take effect only with the last, so that none is ever
    /// missing between two services, or leads to one that has yet to arrive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_followed: bool,
    pub policy: Policy,
    /// This is the most instances that the service may have.
    pub ceiling: u32,
    pub gate: Gate,
    /// These instances may be sent requests.
    pub endpoints: Vec<Endpoint>,
    /// These say how the instances' slots are divided. A proxy has none but these.
    pub shares: Vec<Share>,
    /// Each instance takes one request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_oneshot: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<ServicePort>,
    /// This says whether a database offered TLS when it last started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takes_tls: Option<bool>,
    /// The service cannot start for want of this one. With an open gate, that may still become ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dependency: Option<ServiceId>,
    /// The gateway is shutting down, and the service may call its dependencies until its last instance has exited.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_ports: bool,
    /// This is the service's group, if brief calls within that keep nothing awake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_group: Option<QuietGroup>,
}

/// These are a service's routes. Copying and comparing them costs nothing while they stay the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RouteList {
    /// These are no more than a host and a prefix.
    routes: Arc<[Route]>,
    /// The others travel apart, because a proxy that ignored their conditions would give them every request.
    #[serde(default, skip_serializing_if = "<[Route]>::is_empty")]
    long_routes: Arc<[Route]>,
}

impl RouteList {
    pub fn new(routes: &[Route]) -> Self {
        let (short, long): (Vec<_>, Vec<_>) = routes.iter().cloned().partition(Route::is_short);
        Self { routes: short.into(), long_routes: long.into() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter().chain(self.long_routes.iter())
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}

impl PartialEq for RouteList {
    fn eq(&self, other: &Self) -> bool {
        let is_same = |one: &Arc<[Route]>, other| Arc::ptr_eq(one, other) || one == other;
        is_same(&self.routes, &other.routes) && is_same(&self.long_routes, &other.long_routes)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuietGroup {
    pub id: ServiceId,
    /// The service's own instances call from these addresses.
    pub callers: Vec<IpAddr>,
}

impl Snapshot {
    /// Returns the service's own port that has this number.
    pub fn port(&self, number: u16) -> Option<&ServicePort> {
        self.ports.iter().find(|port| port.address.port() == number)
    }
}

/// A gate says whether waiting can help a request, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Open,
    Stopped,
    /// A release that has worked before failed to start, and its back-off is running. Or else a dependency has failed.
    StartFailed,
    /// A service that has never started failed to, and its back-off is running.
    NoGoodRelease,
    /// There is no room for even one instance.
    NoCapacity,
    /// The service is no longer in the configuration, and its instances are draining.
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub instance: InstanceId,
    pub address: SocketAddr,
    /// Each instance has its own protocol, because a rollout may change it.
    pub http2: bool,
}

/// A share says how many requests one proxy may have in flight on one instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub instance: InstanceId,
    pub proxy: ProxyId,
    pub slots: u32,
}

/// This describes one service as one proxy sees it. It is sent for every snapshot, at once when a
/// request finds no room, and twice a second while the service has requests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub service: ServiceId,
    /// This snapshot is in force, so no request will be sent to an instance that it leaves out.
    pub generation: u64,
    /// This many requests are in flight or held.
    pub requests: u32,
    pub held: u32,
    /// The report was made then, on the proxy's clock. When it arrives says little, since reports
    /// can bunch up.
    pub at_micros: u64,
    /// This is the integral of `requests` over time since the previous message, which counts
    /// requests that began and ended in between.
    pub request_micros: u64,
    /// This many requests have ended since the last report.
    #[serde(default)]
    pub ended: u32,
    /// The last request ended this long ago, if one has since the previous message.
    pub ended_micros_ago: Option<u64>,
    /// These instances have so many requests in flight, whether they are in the snapshot or not.
    pub busy: Vec<(InstanceId, u32)>,
    /// These instances refused a connection since the previous message, or could not be reached over a network.
    pub refused: Vec<InstanceId>,
    /// These are a function's instances in the snapshot that this proxy will never use again: a
    /// oneshot one that has had its request, or one that refused a connection and so may have lost
    /// its tenant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spent: Vec<InstanceId>,
    /// This is the function as its latest request described it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<Arc<Function>>,
    /// This many WebSockets and event streams are open beside the requests. Those of monitors are left out.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub streams: u32,
    /// These instances have such streams, whether they are in the snapshot or not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub streaming: Vec<Streaming>,
    /// These instances have answered, or failed to, since the previous message.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outcomes: Vec<(InstanceId, Outcomes)>,
    /// This many of the requests are TCP connections that are merely open. Bytes on them count as requests that ended.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub resting: u32,
    /// This says why the proxy cannot listen on the service's own port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Streaming {
    pub instance: InstanceId,
    /// None of the instance's streams has carried a message for this long.
    pub silent_micros: u64,
}

/// This says how an instance has done with its requests. Both may be true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    pub has_succeeded: bool,
    /// It has answered with a 5xx status, broken off, or not answered in time.
    pub has_failed: bool,
}

/// This says how many requests one limit has refused or cut.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusalCount {
    /// This names a service or a pool. There is none if the limit struck before routing.
    pub service: Option<String>,
    pub reason: String,
    /// These settings raise the limit.
    pub keys: Vec<String>,
    pub count: u64,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Demand {
    pub fn in_flight_on(&self, instance: InstanceId) -> u32 {
        self.busy.iter().find(|(id, _)| *id == instance).map_or(0, |busy| busy.1)
    }
}

/// This describes one request, without its query, headers or body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Served {
    /// The request ended then, in milliseconds since 1970.
    pub at: i64,
    pub method: String,
    pub path: String,
    pub status: u16,
    /// This is the request's `X-Rouse-Reason`, if the gateway answered or cut it.
    pub reason: Option<String>,
    pub duration_ms: f64,
    pub held_ms: Option<f64>,
}

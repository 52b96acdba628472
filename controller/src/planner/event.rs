//! Events go into the planner, and actions come out.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_shared::config::{Limits, Release, ReleaseId, Service};
use rouse_shared::function::Function;
use rouse_shared::link::{Demand, Endpoint, Hello, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

use super::coordinator::StackWake;
use super::model::{
    Failure, InstanceState, Obstacle, PersistedState, Placement, StackId, StackRooms,
};
use super::status::ServiceState;
use crate::capacity::ReplicaDemand;

#[derive(Clone, Debug)]
pub enum Event {
    /// This is the whole configuration. A service that is not in it is removed.
    Configured(Limits, Vec<Service>),
    /// This adds one service, or changes it.
    Added(Box<Service>),
    Removed(ServiceId),
    /// This comes before the adoption of a function's instance.
    Found(Arc<Function>),
    /// What is running at the start comes after the first configuration, and before the first plan.
    Adopted(Adopted),
    /// Someone else has started this instance. They may be about to start the rest of its group, in an order of
    /// their own, so it does not wake that.
    Appeared(Adopted),
    Observed(ServiceId, InstanceId, Observation),
    /// Something that Rouse does not manage is using the service directly, or with `None` nothing is any more.
    InUse(ServiceId, Option<String>),
    /// Traffic can reach the service without going through the gateway, for this reason, so it has to be awake. With
    /// `None` that has just ended.
    Bypassed(ServiceId, Option<String>),
    /// The platform cannot be reached, or can again. What is stopped meanwhile could not be woken, so nothing sleeps.
    PlatformAway(bool),
    /// This answers [`Action::Measure`].
    Measured(ServiceId, HashMap<InstanceId, Usage>),
    /// This answers [`Action::Measure`] when the platform has no such figures.
    Unmeasurable(ServiceId),
    /// This answers [`Action::AskIfBusy`], with whether any instance said that it is.
    BusyAnswered(ServiceId, bool),
    /// The time of day has jumped, so 1970 began at this moment instead.
    ClockSet(Instant),
    /// This is the output that goes with the service's last failure, where fetching it takes a
    /// while.
    LastLines(ServiceId, Vec<String>),
    /// This answers [`Action::Bid`] whenever the answer changes. It has `None` if the room sets the
    /// service no limit.
    Allowed(ServiceId, Option<Allowance>),
    /// The whole gateway is about to exit, and its instances with it.
    ShuttingDown,
    ProxyJoined {
        hello: Hello,
        /// The proxy is another gateway's.
        is_relayed: bool,
    },
    ProxyDraining(ProxyId),
    /// The proxy's link is cut, but it may still be serving.
    ProxyLost(ProxyId),
    /// The proxy has exited.
    ProxyLeft(ProxyId),
    Demand(ProxyId, Demand),
}

/// This is an instance that this planner did not ask for.
#[derive(Clone, Debug)]
pub struct Adopted {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub release: ReleaseId,
    pub state: InstanceState,
    pub address: Option<SocketAddr>,
    pub http2: bool,
    pub pid: Option<i32>,
    /// The instance occupies this port of a machine that it shares with the service's other instances.
    pub host_port: Option<u16>,
}

/// This is what an instance uses, as far as that could be read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu_milli: Option<f64>,
    pub memory_mib: Option<f64>,
}

/// An observation is what a platform sees of an instance.
#[derive(Clone, Debug)]
pub enum Observation {
    Launched {
        address: SocketAddr,
        pid: Option<i32>,
    },
    Placed(Placement),
    /// The instance is the container of this name.
    InContainer(String),
    /// The proxies are to know the instance by this id, which every owner would choose alike. It
    /// comes before `Ready`.
    KnownAs(InstanceId),
    /// Instances that have a number can only be stopped from the highest down.
    Numbered(u32),
    /// What keeps the instance from starting has changed. The platform goes on trying.
    Obstructed(Option<Obstacle>),
    /// This is why the instance is not yet found ready. It is worded to follow "it".
    Probed(String),
    /// The instance is a database, which offers TLS or does not. This comes before `Ready`.
    TakesTls(bool),
    Ready,
    /// The instance cannot serve for the moment, and may be `Ready` again. The cause is worded to follow "it".
    Interrupted(String),
    /// The instance runs, but no longer serves.
    Unhealthy(Failure),
    /// The instance has left its health checks unanswered for this long. It may only be busy, so the
    /// platform goes on asking, and reports this each time.
    Unresponsive(Duration),
    /// The instance ended, whether asked to or not, or could not be launched.
    Exited(Failure),
    /// Whoever owns the instance has stopped it on purpose, which is no failure.
    TakenDown,
    /// The instance is ending unasked, and the platform is starting this one in its place.
    ReplacedBy(InstanceId),
    /// The instance is a function's, and its pool has moved on to another release.
    Stale,
    /// The instance was a pool's, and is a function's now. This is as final as `Gone`.
    Claimed,
    /// Nothing of the instance is left. This is always the last observation of it.
    Gone,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Start(ServiceId, InstanceId, Arc<Release>),
    /// The platform is to find out whether the instance still serves, or try again at once with one that cannot start.
    Check(InstanceId),
    Measure(ServiceId, Vec<InstanceId>),
    /// These instances are to be asked at the service's `busy_check`.
    AskIfBusy(ServiceId, Vec<Endpoint>),
    Freeze(InstanceId),
    /// This comes before the snapshot that has the instance again.
    Thaw(InstanceId),
    Stop(InstanceId),
    Publish(Box<Snapshot>),
    Bid(ServiceId, Box<Bid>),
    /// Nothing is left of a removed service.
    Forget(ServiceId),
    Persist(ServiceId, PersistedState),
    Note(ServiceId, Note),
}

/// A bid is what a service asks of the room.
#[derive(Clone, Debug, PartialEq)]
pub struct Bid {
    pub replicas: ReplicaDemand,
    /// The service is a pool, which shares its room with its functions.
    pub is_pool: bool,
    pub most: u32,
    /// This many of the wanted instances are to prove a release beside the ones that serve.
    pub surge: u32,
    /// These are the names of its instances that are not draining.
    pub serving: Vec<String>,
    /// The service wants room only as part of one of these, if there are any.
    pub stacks: Vec<StackId>,
}

/// An allowance is what a service may have of the room. With a ceiling of 0 that is not a refusal,
/// room may be made for the service once it asks.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowance {
    pub ceiling: u32,
    pub is_refused: bool,
    /// An instance would not fit even if no other service had any.
    pub is_too_large: bool,
    /// The room of the instances with these names has gone to another service.
    pub displaced: Vec<String>,
    /// This has a verdict on each of the bid's stacks. It is `None` while the room is not known.
    pub stacks: Option<StackRooms>,
}

/// A note tells of something that is worth a line in the log, or a count.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Waking {
        reason: String,
        /// The service has waited since then for a turn, for room or for its dependencies.
        queued_since: Instant,
        with: Option<StackWake>,
    },
    Ready {
        instance: InstanceId,
        after: Duration,
    },
    Proven(ReleaseId),
    /// The release has failed its probation, and the last good one is back.
    RolledBack(ReleaseId),
    Failed {
        message: String,
        retry_in: Duration,
    },
    Obstructed {
        message: String,
    },
    Sleeping {
        reason: String,
    },
    DrainLimit(InstanceId),
    /// The service's state has changed, or the reason why it is not simply asleep or awake. Only a platform that shows
    /// states is told this.
    State(ServiceState, Option<String>),
}

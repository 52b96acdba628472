//! These types are the admin API's requests and responses.

mod activity;
mod convert;
mod lists;
mod monitors;
mod overview;
mod search;

use std::net::SocketAddr;

use rouse_shared::config::{Problem, Protocol};
use rouse_shared::name::ServiceId;
use rouse_shared::route::{self, Route};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use activity::{
    Activity, Runtime, Series, ServiceEvent, StackWake, StackWakeStep, Wake, what_runs,
};
pub use lists::{
    InstanceEntry, InstanceKind, InstancePage, PortEntry, PortPage, RouteEntry, RoutePage, Side,
    Stack, StackMember, StackPage,
};
pub use monitors::MonitorRule;
pub use overview::{Capacity, Freed, Holder, NodeUse, Overview, PoolSummary, Summary, Trouble};
pub use search::{Paging, Search};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// Local pools are among these services.
    pub services: Vec<ServiceStatus>,
    #[serde(default)]
    pub pools: Vec<PoolStatus>,
    /// These are the functions that have an instance or a request.
    #[serde(default)]
    pub functions: Vec<ServiceStatus>,
    /// Callers reach the services' hosts at this port.
    pub port: u16,
    /// This says whether that port speaks TLS.
    #[serde(default)]
    pub has_tls: bool,
    /// The plain listener redirects requests to HTTPS on this port. It is null if there is no redirect.
    #[serde(default)]
    pub redirect_port: Option<u16>,
    /// This many proxies are connected.
    pub proxies: usize,
    /// These say why the files on disk are not the configuration in force. There are none if they
    /// are.
    pub config_errors: Vec<Problem>,
    /// These say what is wrong with the platform, each with its remedy.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// This says whether the instances are pods, whose output Kubernetes keeps.
    #[serde(default)]
    pub has_pods: bool,
    /// This says whether the instances are Docker's containers, whose output the engine keeps.
    #[serde(default)]
    pub has_containers: bool,
    /// Limits have refused or cut these requests within the last hour.
    #[serde(default)]
    pub refusals: Vec<Refusals>,
}

impl Status {
    /// Returns the URLs at which a service takes an ordinary request, and then that of its own port.
    pub fn urls(&self, service: &ServiceStatus) -> Vec<String> {
        let own_port = service.listen.map(|address| service.protocol.url(address));
        route::urls(&service.routes, self.has_tls, self.port).chain(own_port).collect()
    }

    /// Returns the names of the services and the functions.
    pub fn names(&self) -> impl Iterator<Item = &ServiceId> + Clone {
        self.services.iter().chain(&self.functions).map(|service| &service.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    /// A pool is named `NAMESPACE/POOL`.
    pub name: String,
    /// This many instances are ready to be claimed.
    pub unassigned: usize,
    /// Functions are waiting for this many instances.
    pub waiting: usize,
    /// There is room for this many instances, assigned or not. It is null if the room sets no
    /// limit.
    #[serde(default)]
    pub ceiling: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServiceStatus {
    pub name: ServiceId,
    pub state: State,
    /// This says why the service is in that state, in plain words.
    pub reason: String,
    /// These are the hosts of `routes`.
    pub hosts: Vec<String>,
    pub routes: Vec<Route>,
    /// This service answers instead while this one is stopped or has failed.
    #[serde(default)]
    pub fallback: Option<ServiceId>,
    #[serde(default)]
    pub protocol: Protocol,
    /// The gateway listens here for this service alone.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub listen: Option<SocketAddr>,
    #[serde(default)]
    pub depends_on: Vec<ServiceId>,
    /// A group is named `APP/GROUP`.
    #[serde(default)]
    pub group: Option<String>,
    /// These are the dependents, and the members of its group, for whose sake the service is awake.
    #[serde(default)]
    pub kept_awake_by: Vec<ServiceId>,
    /// A TCP connection counts as one request, for as long as it is open.
    pub requests_in_flight: u32,
    pub requests_held: u32,
    /// This many WebSockets and event streams are open beside the requests.
    #[serde(default)]
    pub streams: u32,
    pub wanted: u32,
    pub ceiling: u32,
    pub instances: Vec<InstanceStatus>,
    /// This is the last release that became ready.
    pub release: Option<String>,
    /// This is the configured release, until it has become ready once.
    pub pending_release: Option<String>,
    /// If `release` dies or only fails now, the one before it comes back.
    #[serde(default)]
    pub on_probation: bool,
    pub last_failure: Option<Failure>,
    /// Limits have refused or cut these requests of the service within the last hour.
    #[serde(default)]
    pub refusals: Vec<Refusals>,
    /// These say what the platform cannot do for the service, each with its remedy.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub enum State {
    Sleeping,
    Waking,
    Running,
    Stopped,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InstanceStatus {
    pub id: String,
    pub state: InstanceState,
    /// The instance is ready, but paused until the next request.
    pub frozen: bool,
    /// The instance is ready, but out of routing until it is needed.
    #[serde(default)]
    pub spare: bool,
    pub release: String,
    pub pid: Option<i32>,
    #[schema(value_type = Option<String>)]
    pub address: Option<SocketAddr>,
    pub placement: Option<Placement>,
    /// On Docker, the instance is the container of this name.
    #[serde(default)]
    pub container: Option<String>,
    /// This says what keeps the instance from starting.
    pub obstacle: Option<String>,
    /// This says why the instance is not yet found ready.
    #[serde(default)]
    pub last_probe: Option<String>,
}

/// This counts the requests that one limit has refused or cut, since an hour in which it refused none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Refusals {
    /// This names a service or a pool. It is null for a limit that strikes before routing.
    pub service: Option<String>,
    /// This is the `X-Rouse-Reason` that the requests got.
    pub reason: String,
    /// These settings raise the limit.
    pub keys: Vec<String>,
    pub count: u64,
    /// The last of them was this long ago.
    pub seconds_ago: u64,
}

/// A placement names the pod that an instance is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Placement {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstanceState {
    Starting,
    Ready,
    Draining,
    Stopping,
}

impl InstanceStatus {
    pub const STATE_NAMES: [&str; 6] =
        ["starting", "ready", "frozen", "spare", "draining", "stopping"];

    pub fn state_name(&self) -> &'static str {
        match self.state {
            InstanceState::Starting => "starting",
            InstanceState::Ready if self.frozen => "frozen",
            InstanceState::Ready if self.spare => "spare",
            InstanceState::Ready => "ready",
            InstanceState::Draining => "draining",
            InstanceState::Stopping => "stopping",
        }
    }
}

/// An explanation says why a service has as many instances as it does.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    #[serde(flatten)]
    pub service: ServiceStatus,
    pub min_replicas: u32,
    /// This is null for "auto".
    pub max_replicas: Option<u32>,
    /// This lists what each rule asks for. The highest is followed, up to the ceiling.
    pub advice: Vec<Advice>,
    pub prewarm: Option<String>,
    /// This is the room for the service, or for a function's pool. It is null if the room sets no
    /// limit.
    pub room: Option<RoomReport>,
    /// This is the service's latest wake together with others.
    #[serde(default)]
    pub stack_wake: Option<StackWake>,
    /// The first of these rules that a request matches makes it a monitor's.
    #[serde(default)]
    pub monitors: Vec<MonitorRule>,
}

/// This says how many instances there is room for, beside what the other services want.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RoomReport {
    pub fit: u64,
    /// This many would fit if no other service of Rouse's had any.
    pub fit_alone: u64,
    /// One instance takes this much CPU.
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// This names what allows no more: a quota, or what binds on most nodes.
    pub bound_by: String,
    /// These name what the service asks for that the model leaves out, so that fewer may fit.
    pub not_modelled: Vec<String>,
    pub nodes: Vec<NodeReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeReport {
    pub node: String,
    pub replicas: u64,
    /// This names the resource or constraint that allows no more.
    pub bound_by: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Advice {
    pub instances: u32,
    pub reason: String,
    pub decides: bool,
}

/// A failure says how an instance ended when it should not have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub message: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// These are the last lines of the instance's output. They are the program's own text, and are
    /// never logged.
    pub last_lines: Vec<String>,
    /// The failure was this long ago. That is null if an earlier controller saw it.
    #[serde(default)]
    pub seconds_ago: Option<u64>,
    /// An instance has become ready since, and nothing needs mending.
    #[serde(default)]
    pub is_over: bool,
}

/// A command is what an operator can tell a service to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Stop,
    Resume,
    Wake,
    Sleep,
}

impl Command {
    pub const ALL: [Self; 4] = [Self::Wake, Self::Sleep, Self::Stop, Self::Resume];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Resume => "resume",
            Self::Wake => "wake",
            Self::Sleep => "sleep",
        }
    }
}

/// This is the query of a request for instances' output.
#[derive(Clone, Copy, Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// On Docker and Kubernetes, this keeps the response open for what is written later.
    #[serde(default)]
    pub follow: bool,
    /// This limits the output to its last lines. On Docker and Kubernetes, it applies to each container.
    pub tail: Option<u32>,
}

/// This is the body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: String,
}

//! What the admin API says, and what can be asked of it.

mod activity;
mod convert;
mod overview;

use std::net::SocketAddr;

use rouse_shared::config::Problem;
use rouse_shared::name::ServiceId;
use rouse_shared::route::Route;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use activity::{Activity, Happening, Runtime, Series, Wake};
pub use overview::{Capacity, Holder, NodeUse, Overview, Paging, PoolSummary, Search, Summary};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// Local pools among them.
    pub services: Vec<ServiceStatus>,
    #[serde(default)]
    pub pools: Vec<PoolStatus>,
    /// Those that have an instance or a request.
    #[serde(default)]
    pub functions: Vec<ServiceStatus>,
    /// The port at which callers reach the services' hosts.
    pub port: u16,
    /// Whether that speaks TLS.
    #[serde(default)]
    pub has_tls: bool,
    /// How many proxies are connected.
    pub proxies: usize,
    /// Why the files on disk are not the configuration in force; empty if they are.
    pub config_errors: Vec<Problem>,
    /// What is wrong with the platform, each with its remedy.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Whether the instances are pods, whose output Kubernetes keeps.
    #[serde(default)]
    pub has_pods: bool,
}

impl Status {
    pub fn url(&self, route: &Route) -> String {
        route.url(self.has_tls, self.port)
    }

    /// Of the services and the functions.
    pub fn names(&self) -> impl Iterator<Item = &ServiceId> + Clone {
        self.services.iter().chain(&self.functions).map(|it| &it.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    /// `NAMESPACE/POOL`.
    pub name: String,
    /// Ready to be claimed.
    pub unassigned: usize,
    /// Instances that functions are waiting for.
    pub waiting: usize,
    /// The most instances, assigned or not, that there is room for, if the room limits it.
    #[serde(default)]
    pub ceiling: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServiceStatus {
    pub name: ServiceId,
    pub state: State,
    /// Why it is in that state, in plain words.
    pub reason: String,
    /// Those of `routes`.
    pub hosts: Vec<String>,
    pub routes: Vec<Route>,
    pub requests_in_flight: u32,
    pub requests_held: u32,
    pub wanted: u32,
    pub ceiling: u32,
    pub instances: Vec<InstanceStatus>,
    /// The last release that became ready.
    pub release: Option<String>,
    /// The configured release, until it has become ready once.
    pub pending_release: Option<String>,
    pub last_failure: Option<Failure>,
    /// What the platform cannot do for it, each with its remedy.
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
    /// Ready, but paused until the next request.
    pub frozen: bool,
    /// Ready, but out of routing until it is needed.
    #[serde(default)]
    pub spare: bool,
    pub release: String,
    pub pid: Option<i32>,
    #[schema(value_type = Option<String>)]
    pub address: Option<SocketAddr>,
    pub placement: Option<Placement>,
    /// What keeps it from starting.
    pub obstacle: Option<String>,
}

/// The pod that an instance is.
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

/// Why a service has as many instances as it does.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    #[serde(flatten)]
    pub service: ServiceStatus,
    pub min_replicas: u32,
    /// `None` for "auto".
    pub max_replicas: Option<u32>,
    /// What each rule asks for. The highest is followed, up to the ceiling.
    pub advice: Vec<Advice>,
    pub prewarm: Option<String>,
    /// Of a function, its pool's. `None` if the room sets it no limit.
    pub room: Option<RoomReport>,
}

/// How many instances there is room for, beside what the other services want.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RoomReport {
    pub fit: u64,
    /// If no other service of Rouse's had any.
    pub fit_alone: u64,
    /// What one takes.
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// What allows no more: a quota, or what binds on most nodes.
    pub bound_by: String,
    /// What it asks for that the model leaves out, so that fewer may fit.
    pub not_modelled: Vec<String>,
    pub nodes: Vec<NodeReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeReport {
    pub node: String,
    pub replicas: u64,
    /// The resource or constraint that allows no more.
    pub bound_by: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Advice {
    pub instances: u32,
    pub reason: String,
    pub decides: bool,
}

/// How an instance came to a bad end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub message: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// The end of its output. This is the program's own text, and is never logged.
    pub last_lines: Vec<String>,
}

/// What an operator can tell a service to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Stop,
    Resume,
    Wake,
    Sleep,
}

impl Command {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Resume => "resume",
            Self::Wake => "wake",
            Self::Sleep => "sleep",
        }
    }
}

/// The query of a request for instances' output.
#[derive(Clone, Copy, Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// On Kubernetes: go on with what is written.
    #[serde(default)]
    pub follow: bool,
    /// Only the last lines; on Kubernetes, of each pod.
    pub tail: Option<u32>,
}

/// The body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: String,
}

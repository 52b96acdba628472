//! These types sum up all services, and all nodes.

use std::collections::BTreeMap;

use rouse_shared::config::Protocol;
use rouse_shared::name::ServiceId;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Paging, PoolStatus, State};

#[derive(Serialize, ToSchema)]
pub struct Overview {
    /// These are sorted by name, and include functions and local pools.
    pub services: Vec<Summary>,
    pub paging: Paging,
    /// These count all the services that match the text, whatever their state.
    pub counts: BTreeMap<State, usize>,
    pub pools: Vec<PoolSummary>,
    /// This is the time that all services together have spent asleep.
    pub saved_seconds: f64,
    /// This is the time that the same services have spent awake.
    pub awake_seconds: f64,
    /// Both have been counted since this moment, in milliseconds since 1970.
    pub since: i64,
    /// This many services can sleep, whatever the search. Pools and functions are not among them.
    pub can_sleep: usize,
    /// This many of those are asleep.
    pub asleep: usize,
    pub freed: Freed,
    /// These are the first ten troubles, failures first, whatever the search.
    pub troubles: Vec<Trouble>,
    pub trouble_count: usize,
    /// These concern the whole installation.
    pub warnings: Vec<String>,
}

/// The sleeping services would request this much if they were awake.
#[derive(Default, Serialize, ToSchema)]
pub struct Freed {
    /// This many of them say what they request, and only those count.
    pub services: usize,
    pub cpu_milli: u64,
    pub memory_bytes: u64,
}

/// A trouble is a failure, a warning about a service, or a limit that has refused requests within the last hour.
#[derive(Serialize, ToSchema)]
pub struct Trouble {
    /// This names a service or a pool. It is null for a limit that strikes before routing.
    pub service: Option<String>,
    /// The name is that of something in the list of services. A pool on Kubernetes is not.
    pub is_service: bool,
    pub text: String,
}

#[derive(Serialize, ToSchema)]
pub struct Summary {
    pub name: ServiceId,
    pub state: State,
    pub reason: String,
    pub protocol: Protocol,
    pub ready: usize,
    pub ceiling: u32,
    /// This many requests are in flight or held.
    pub requests: u32,
    /// This is the time spent asleep. It is null until the service has run, and for a pool or a function.
    pub saved_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct PoolSummary {
    #[serde(flatten)]
    pub pool: PoolStatus,
    pub state: State,
    pub functions: usize,
    /// The pool's functions have this many ready instances.
    pub assigned: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Capacity {
    pub nodes: Vec<NodeUse>,
    pub paging: Paging,
    /// The one node is this machine's budget.
    pub is_local: bool,
}

#[derive(Serialize, ToSchema)]
pub struct NodeUse {
    pub name: String,
    /// The node has this much for instances, less the headroom.
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// Rouse's own holders come first.
    pub holders: Vec<Holder>,
}

#[derive(Debug, Default, PartialEq, Serialize, ToSchema)]
pub struct Holder {
    /// This names a service or a pool of Rouse's own, or else a namespace.
    pub name: String,
    pub is_own: bool,
    pub instances: u32,
    pub cpu_milli: u64,
    pub memory_bytes: u64,
}

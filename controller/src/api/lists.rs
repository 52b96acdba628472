//! These types list the stacks, the routes, the ports and the instances of all services.

use std::net::SocketAddr;

use rouse_shared::config::Protocol;
use rouse_shared::name::ServiceId;
use rouse_shared::route::Route;
use serde::Serialize;
use utoipa::ToSchema;

use super::{InstanceStatus, Paging, State, Summary};

#[derive(Serialize, ToSchema)]
pub struct StackPage {
    pub stacks: Vec<Stack>,
    pub paging: Paging,
}

/// These services are joined by dependencies and groups.
#[derive(Serialize, ToSchema)]
pub struct Stack {
    /// These are its first 50 services, with dependencies before what depends on them.
    pub members: Vec<StackMember>,
    pub member_count: usize,
    /// This many of all its services are asleep.
    pub asleep: usize,
}

#[derive(Serialize, ToSchema)]
pub struct StackMember {
    #[serde(flatten)]
    pub service: Summary,
    pub depends_on: Vec<ServiceId>,
    pub group: Option<ServiceId>,
}

#[derive(Serialize, ToSchema)]
pub struct RoutePage {
    /// These are sorted by host. Of those of one host that match a request, the first gets it.
    pub routes: Vec<RouteEntry>,
    pub paging: Paging,
}

#[derive(Serialize, ToSchema)]
pub struct RouteEntry {
    pub url: String,
    pub route: Route,
    pub sides: Vec<Side>,
}

/// A side is a service that gets some or all of a route's requests.
#[derive(Serialize, ToSchema)]
pub struct Side {
    pub service: ServiceId,
    pub state: State,
    /// This is its part of the requests, from 0 to 1.
    pub share: f64,
    pub fallback: Option<ServiceId>,
}

#[derive(Serialize, ToSchema)]
pub struct PortPage {
    /// These are sorted by number.
    pub ports: Vec<PortEntry>,
    pub paging: Paging,
}

/// The gateway listens at this port for one service.
#[derive(Serialize, ToSchema)]
pub struct PortEntry {
    #[schema(value_type = String)]
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// On a port that several databases share, these lead to this one.
    pub databases: Vec<String>,
    /// With none, anyone may connect.
    pub allowed_networks: Vec<String>,
    pub service: Summary,
}

#[derive(Serialize, ToSchema)]
pub struct InstancePage {
    pub kind: InstanceKind,
    /// These are sorted by service.
    pub instances: Vec<InstanceEntry>,
    pub paging: Paging,
}

/// This says what an instance is on the gateway's platform.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstanceKind {
    Process,
    Container,
    Pod,
}

#[derive(Serialize, ToSchema)]
pub struct InstanceEntry {
    pub service: ServiceId,
    pub state: State,
    /// This names the program and the image, or someone else's container or workload.
    pub runs: String,
    /// This is null for someone else's container or workload that is not running.
    pub instance: Option<InstanceStatus>,
}

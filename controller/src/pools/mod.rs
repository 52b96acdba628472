//! These are pools: instances that wait to be claimed, one by one, for functions.
//!
//! The planner starts and stops a function's instances like any others. The [`Broker`] turns each such
//! start into a claim on a pool's member, and passes on what is seen of the member as observations of the
//! instance. A platform only has to claim and release.

mod assign;
mod broker;
mod key;
mod planned;
mod queue;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::ReleaseId;
use rouse_shared::function::Function;
use rouse_shared::name::InstanceId;

pub use assign::Assigner;
pub use broker::Broker;
pub use key::{KeyError, SigningKey};

use crate::planner::{Observation, Obstacle, Placement};

/// This follows "it" in the failure of a member that went away during its claim.
pub const ENDED_EARLY: &str = "ended just as it was assigned";

/// A platform says this about pools, which it names `NAMESPACE/POOL`.
///
/// If the planner fills a pool, as it does a service, only `Claimed` and `Found` are needed. The rest
/// follows from the planner's own actions and observations.
pub enum PoolReport {
    /// The pool exists, and its functions are served.
    Added(String),
    Removed(String),
    /// The member can be claimed. Members with a higher rank are claimed first.
    Offered {
        pool: String,
        member: InstanceId,
        rank: u64,
    },
    /// The member can no longer be claimed.
    Withdrawn {
        pool: String,
        member: InstanceId,
    },
    /// This answers a claim.
    Claimed(InstanceId, ClaimOutcome),
    /// The member was assigned to a function before this controller took over.
    Found(Box<FoundMember>),
    /// A member that is assigned has become `Unhealthy`, `Stale` or `Gone`.
    Observed(InstanceId, Observation),
}

pub enum ClaimOutcome {
    Assigned(Assignment),
    /// Someone else was first, or the member changed. It is not claimed again unless it is offered again.
    Lost,
    /// No claim can be made at present, so the pool's claims pause.
    Blocked(Blockage),
    /// The member is claimed, and of no use. The cause is worded to follow "it".
    Failed(String),
}

/// A member that has been assigned serves from here.
pub struct Assignment {
    pub address: SocketAddr,
    /// The proxies know the instance by this id, which the next controller must give it too.
    pub known_as: InstanceId,
    pub pid: Option<i32>,
    pub placement: Option<Placement>,
    pub container: Option<String>,
}

pub struct Blockage {
    /// Operators are warned with this.
    pub cause: String,
    /// The functions that wait are given this.
    pub obstacle: Obstacle,
    pub retry_in: Duration,
}

pub struct FoundMember {
    pub member: InstanceId,
    pub function: Arc<Function>,
    pub assignment: Assignment,
    /// The member runs this release of its pool, if that is a pool which the planner fills.
    pub release: Option<ReleaseId>,
}

/// The broker asks this of a platform.
#[derive(Debug, PartialEq)]
pub enum PoolCommand {
    Claim(InstanceId, Arc<Function>),
    Release(InstanceId),
}

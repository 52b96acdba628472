//! These types are what the planner can tell of a service.

use rouse_shared::config::{ReleaseId, Service};
use rouse_shared::name::ServiceId;

use super::model::Failure;
use super::service::Instance;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceState {
    Sleeping,
    Waking,
    Running,
    Stopped,
    Failed,
}

#[derive(Debug)]
pub struct ServiceStatus<'a> {
    pub spec: &'a Service,
    pub state: ServiceState,
    /// The reason says in plain words why the service is in that state.
    pub reason: String,
    /// This counts the requests that are in flight or held.
    pub requests: u32,
    pub held: u32,
    pub streams: u32,
    pub wanted: u32,
    pub ceiling: u32,
    pub instances: &'a [Instance],
    /// This is the last release that became ready.
    pub release: Option<ReleaseId>,
    /// This is the configured release, until it has become ready once.
    pub pending_release: Option<ReleaseId>,
    /// The last good release comes back if that one fails now.
    pub is_on_probation: bool,
    /// Something needs mending, though an earlier release may be running.
    pub is_failing: bool,
    pub last_failure: Option<&'a Failure>,
    /// These are the dependents and the members of its group for whose sake the service is awake.
    pub kept_awake_by: Vec<ServiceId>,
}

/// An explanation says why a service has as many instances as it does.
pub struct Explanation<'a> {
    pub status: ServiceStatus<'a>,
    pub advice: Vec<Advice>,
    pub prewarm: Option<String>,
}

/// Each scaling rule advises a number of instances.
#[derive(Debug)]
pub struct Advice {
    pub instances: u32,
    pub reason: String,
    pub decides: bool,
}

#[derive(Clone, Copy)]
pub struct InstanceCount {
    /// Instances that are stopping are not counted.
    pub instances: u32,
    pub ceiling: u32,
    /// A service is asleep if it has no instance and is neither stopped nor failed. A pool or a
    /// function has `None`.
    pub is_asleep: Option<bool>,
}

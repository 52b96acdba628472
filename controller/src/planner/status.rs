//! These types are what the planner can tell of a service.

use std::time::Duration;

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
    pub last_failure: Option<LastFailure<'a>>,
    /// The service has been waiting this long to start its first instance.
    pub queued_for: Option<Duration>,
    /// These are the dependents and the members of its group for whose sake the service is awake.
    pub kept_awake_by: Vec<ServiceId>,
}

#[derive(Clone, Copy, Debug)]
pub struct LastFailure<'a> {
    pub failure: &'a Failure,
    /// This is `None` if the failure was in an earlier controller's time.
    pub age: Option<Duration>,
    /// An instance has become ready since, and nothing needs mending.
    pub is_over: bool,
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
    pub is_starting: bool,
    pub is_ready: bool,
    /// Pools and functions do not sleep.
    pub can_sleep: bool,
    /// The service is neither stopped nor failing.
    pub would_wake: bool,
}

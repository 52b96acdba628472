//! These types say what one service is, and what it has been doing. Times are in milliseconds since
//! 1970.

use std::collections::BTreeMap;

use rouse_shared::config::{Program, Release, Service};
use rouse_shared::link::Served;
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// This is what a service has been doing lately. Each list has the latest first.
#[derive(Serialize, ToSchema)]
pub struct Activity {
    pub runtime: Runtime,
    pub urls: Vec<String>,
    /// These are the commands that would be refused now, each with the reason.
    pub refused_commands: BTreeMap<String, String>,
    /// This is the time that the service has spent asleep. It is null until it has run, and for a pool or a function.
    pub saved_seconds: Option<f64>,
    /// The service has been waiting this long to begin its next wake.
    pub queued_ms: Option<f64>,
    pub series: Series,
    pub wakes: Vec<Wake>,
    pub events: Vec<ServiceEvent>,
    /// These are a sample of the requests, of up to ten a second.
    pub requests: Vec<Served>,
}

#[derive(Serialize, ToSchema)]
pub struct Runtime {
    /// This names the program, source file, image, workload or pool. Arguments are left out, since
    /// one may be a secret.
    pub runs: String,
    pub node: Option<String>,
    pub architecture: Option<String>,
    /// These are a pod's CPU and memory.
    pub requests: Option<String>,
    pub healthcheck: Option<String>,
    pub max_concurrency: u32,
    pub queue_depth: u32,
    pub idle_seconds: f64,
    pub startup_timeout_seconds: f64,
    pub request_timeout_seconds: Option<f64>,
    pub freeze_seconds: Option<f64>,
}

/// Each list has one value per step, oldest first. The last step is still running.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Series {
    pub step_seconds: u32,
    /// These count the requests that were admitted, and ended in each step.
    pub requests: Vec<u32>,
    /// These count the most instances at once in each step.
    pub instances: Vec<u32>,
    pub ceiling: Vec<u32>,
}

/// A wake is a start from no instances. A stage that is not over yet is null.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Wake {
    pub at: i64,
    pub reason: String,
    /// This stage lasts from when an instance is wanted until its start has a turn, room and its dependencies.
    pub queued_ms: f64,
    /// This stage lasts until the process runs, the pod has an address, or the pool has an
    /// instance.
    pub launch_ms: Option<f64>,
    /// This stage lasts until the instance is ready.
    pub start_ms: Option<f64>,
    /// The first stage that is null has lasted this long so far, or lasted this long until the wake ended in it.
    pub unfinished_ms: Option<f64>,
    pub is_underway: bool,
    pub has_failed: bool,
}

/// This is one wake of several services, which depend on each other or are in one group.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StackWake {
    pub at: i64,
    /// These are in the order in which they began. A service that was awake already is not among them.
    pub steps: Vec<StackWakeStep>,
}

/// Both times count from the beginning of the whole wake.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StackWakeStep {
    pub service: ServiceId,
    pub reason: String,
    /// Until then the service waited for a turn, for room, or for its dependencies.
    pub began_ms: f64,
    /// The service became ready or failed then. This is null while it is starting.
    pub ended_ms: Option<f64>,
    pub has_failed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Happening)]
pub struct ServiceEvent {
    pub at: i64,
    pub text: String,
    pub is_warning: bool,
}

impl Runtime {
    pub fn of(Service { release, policy, scaling, .. }: &Service) -> Self {
        let pod = release.pod.as_ref();
        Self {
            runs: what_runs(release),
            node: pod.and_then(|pod| pod.node_name.clone()),
            architecture: pod.and_then(|pod| pod.architecture.clone()),
            requests: pod
                .map(|pod| format!("{} CPU, {} memory", pod.cpu.request, pod.memory.request)),
            healthcheck: release
                .healthcheck
                .as_ref()
                .and_then(|path| path.split('?').next())
                .map(String::from),
            max_concurrency: policy.max_concurrency,
            queue_depth: policy.queue_depth,
            idle_seconds: scaling.idle.as_secs_f64(),
            startup_timeout_seconds: policy.startup_timeout.as_secs_f64(),
            request_timeout_seconds: policy.request_timeout.map(|timeout| timeout.as_secs_f64()),
            freeze_seconds: scaling.freeze.map(|delay| delay.as_secs_f64()),
        }
    }
}

/// Names a release's program, without its arguments, and its image.
pub fn what_runs(release: &Release) -> String {
    let program = match &release.program {
        Program::Command(words) => words.first().cloned(),
        Program::Source(source) => Some(source.file_name().into()),
        Program::Workload { workload, .. } => Some(workload.to_string()),
        Program::Container { name, .. } => Some(format!("container {name}")),
        Program::Function(function) => Some(format!("pool {}", function.pool())),
        Program::External(external) => {
            let command = external.start_command.as_ref().and_then(|words| words.first());
            let command = command.map_or("something else", String::as_str);
            Some(format!("{command} at {}", external.address))
        }
        Program::Image => None,
    };
    let image = release.pod.as_ref().map(|pod| pod.image.clone());
    Vec::from_iter(program.into_iter().chain(image)).join(" in ")
}

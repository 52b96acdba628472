//! These are the planner's own words for instances, failures and commands. The admin API and the
//! stored formats convert from these, so changing one of them here changes neither.

use std::collections::BTreeMap;
use std::sync::Arc;

use rouse_shared::config::{Release, ReleaseId};
use rouse_shared::name::ServiceId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstanceState {
    Starting,
    Ready,
    /// The instance is out of routing, and its requests are being waited for.
    Draining,
    Stopping,
}

/// A placement says where an instance runs, on a platform that gives its instances names.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub namespace: String,
    /// The allocator knows the instance by this name.
    pub name: String,
    pub container: String,
    pub node: Option<String>,
}

/// A failure says how an instance ended when it should not have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    /// The message is worded to follow "it".
    pub message: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// These are the last lines that the program printed. They are its own text, and are never logged.
    pub last_lines: Vec<String>,
}

/// An obstacle keeps an instance from starting, while the platform goes on trying.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub failure: Failure,
    pub severity: Severity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Nothing is wrong with the service, so this is not remembered as its last failure.
    Delay,
    Transient,
    /// Waiting will not help a request.
    Fatal,
}

/// A stack is named after the service or the group that has a reason of its own to be awake.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StackId {
    Service(ServiceId),
    Group(ServiceId),
}

/// This says whether there is room for one instance of each of a stack's members, from the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum StackRoom {
    #[default]
    Granted,
    /// The allocator has yet to answer.
    Undecided,
    Denied,
    /// It would not fit even if no other service had any instance.
    TooLarge,
}

pub type StackRooms = Arc<BTreeMap<StackId, StackRoom>>;

/// An operator can give a service these commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Stop,
    Resume,
    Wake,
    Sleep,
}

/// These are the reasons for which a command cannot be followed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CommandError {
    #[error("there is no such service; `rouse status` lists them")]
    Unknown,
    #[error("its settings say suspended = true; remove that line, label or annotation")]
    Suspended,
    #[error("it was stopped by hand; use `rouse resume` first")]
    Stopped,
    #[error("min_replicas keeps it awake; set that to 0, or use `rouse stop`")]
    HasMinimum,
    #[error("it is only an address, with no stop_command; `rouse stop` turns its requests away")]
    AlwaysThere,
    #[error("traffic can reach it without Rouse: {0}")]
    Bypassed(String),
    #[error("it is within its awake_hours; use `rouse stop`")]
    WithinHours,
    #[error("{0} is awake and depends on it; put that to sleep first, or use `rouse stop`")]
    HasDependent(ServiceId),
    #[error("it sleeps together with {0}, and that cannot: {1}")]
    OfMember(ServiceId, Box<Self>),
    #[error(
        "a function exists only for its requests; it can be put to sleep, and its pool stopped"
    )]
    OfFunction,
}

/// This much of a service's state outlasts the controller.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PersistedState {
    pub stopped: bool,
    /// This is the last release that was trusted.
    pub good: Option<Arc<Release>>,
    /// This release has failed its probation, as the message says.
    pub rejected: Option<(ReleaseId, String)>,
    /// `prewarm` learns from these gaps between requests. They are in seconds, oldest first.
    pub gaps: Vec<f64>,
    /// With `prewarm`, this is when the last request ended, in milliseconds since 1970.
    pub quiet_since: Option<u64>,
    /// This says whether a database offered TLS when it last started.
    pub takes_tls: Option<bool>,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// Describes the exit of a program whose instance was in the given state.
    pub fn of_exit(exit_status: Option<i32>, signal: Option<i32>, state: InstanceState) -> Self {
        let how = match (exit_status, signal) {
            (Some(code), _) => format!("exited with status {code}"),
            (_, Some(signal)) => format!("was killed by signal {signal}"),
            _ => "exited".into(),
        };
        let when =
            if state == InstanceState::Starting { "while starting" } else { "while running" };
        let has_detached = exit_status == Some(0) && state == InstanceState::Starting;
        let advice = if has_detached { "; a program must stay in the foreground" } else { "" };
        Self { exit_status, signal, ..Self::new(format!("{how} {when}{advice}")) }
    }
}

impl Obstacle {
    pub fn delay(message: impl Into<String>) -> Self {
        Self { failure: Failure::new(message), severity: Severity::Delay }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self { failure: Failure::new(message), severity: Severity::Transient }
    }

    pub fn fatal(message: impl Into<String>) -> Self {
        Self { failure: Failure::new(message), severity: Severity::Fatal }
    }
}

impl PersistedState {
    /// A service that is removed and comes back is new, except that a manual stop still holds.
    pub fn after_removal(&self) -> Self {
        Self { stopped: self.stopped, ..Self::default() }
    }
}

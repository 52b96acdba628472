//! This is all that passes between a service and the coordinator.

use std::time::Instant;

use rouse_shared::name::ServiceId;

use crate::capacity::Rank;
use crate::planner::model::{StackId, StackRoom, StackRooms};
use crate::planner::start_queue::Turn;

/// A service states these after each of its plans.
#[derive(Clone, Default, PartialEq)]
pub struct Needs {
    pub turn: Turn,
    pub wakefulness: Wakefulness,
    pub condition: Condition,
    /// An instance is starting or ready.
    pub is_up: bool,
    pub has_instances: bool,
    /// An instance has been told to exit because the service is going to sleep.
    pub is_exiting: bool,
    /// This is the service's own claim to room.
    pub rank: Option<Rank>,
    /// This is `None` if the room sets the service no limit.
    pub rooms: Option<StackRooms>,
}

/// This says whether a service has a reason of its own to be awake.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wakefulness {
    #[default]
    Asleep,
    /// The reason is none for the rest of its group, as when it only proves a release.
    Alone,
    WithGroup,
}

/// This is a service as its dependents see it, from the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Ready,
    #[default]
    NotReady,
    /// Its last start failed, and it may be tried again.
    Doubtful,
    /// Waiting for it is of no use at present.
    Failed,
    Stopped,
}

/// A service follows these in its next plan. The default is that of one which stands alone.
#[derive(Clone, Default, PartialEq)]
pub struct Directives {
    /// A service may wake, and a function may replace a stale instance.
    pub has_turn: bool,
    /// The service is to be awake for this one's sake.
    pub keeper: Option<Keeper>,
    /// A dependent still has instances, so nothing may take this service's last one away.
    pub must_stay: bool,
    /// No instance may start before this dependency is ready.
    pub blocker: Option<Blocker>,
    pub group_phase: GroupPhase,
    /// The service is part of these stacks, all of which should be awake.
    pub stacks: Vec<StackId>,
    /// These two are the best that any of those stacks has.
    pub room: StackRoom,
    pub rank: Option<Rank>,
    pub wake: Option<StackWake>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Keeper {
    Dependent(ServiceId),
    GroupMember(ServiceId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub service: ServiceId,
    pub condition: Condition,
}

/// Members may call each other as they shut down. That wakes whoever is called, but not the whole group, which would
/// otherwise never sleep.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum GroupPhase {
    #[default]
    Listening,
    Exiting,
    ListeningSince(Instant),
}

/// This is a wake of several services that is going on.
#[derive(Clone, Debug, PartialEq)]
pub struct StackWake {
    pub stack: StackId,
    pub began: Instant,
    pub is_awaited: bool,
}

impl GroupPhase {
    pub fn heeds_request(self, at: Instant) -> bool {
        match self {
            Self::Listening => true,
            Self::Exiting => false,
            Self::ListeningSince(since) => at > since,
        }
    }
}

impl Blocker {
    /// Says whether a dependent is to give up. One that is serving outlasts a dependency's crash, as it would
    /// without Rouse.
    pub fn ends_dependent(&self, is_serving: bool) -> bool {
        self.condition == Condition::Stopped || (self.condition == Condition::Failed && !is_serving)
    }
}

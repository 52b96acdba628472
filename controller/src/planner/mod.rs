//! The planner decides what should run, without I/O and without a clock of its own.
//!
//! Tell the [`Planner`] what happened with [`Planner::handle`], ask it what to do with
//! [`Planner::plan`], and call that again by [`Planner::next_deadline`]. It knows no platform and no
//! API: [`Action`]s go out and [`Event`]s come back.
//!
//! It has three levels. `fleet` routes events and keeps the deadlines, `coordinator` holds the rules
//! that span services, and `service` plans one service from its parts.

mod alarm;
mod claims;
mod coordinator;
mod event;
mod fleet;
mod model;
mod proxies;
mod service;
mod start_queue;
mod status;
#[cfg(test)]
mod tests;

pub use claims::Claims;
pub use coordinator::StackWake;
pub use event::{Action, Adopted, Allowance, Bid, Event, Note, Observation, Usage};
pub use fleet::Planner;
pub use model::{
    Command, CommandError, Failure, InstanceState, Obstacle, PersistedState, Placement, Severity,
    StackId, StackRoom, StackRooms,
};
pub use service::Instance;
pub use status::{Advice, Explanation, InstanceCount, LastFailure, ServiceState, ServiceStatus};

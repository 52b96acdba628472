//! This is the boundary between the controller and whatever runs instances.
//!
//! A controller calls [`Platform::connect`], waits in [`Ownership::acquire`] until it is the owner, and
//! then calls [`Takeover::take_over`] for the [`Parts`] that the driver works with.
//!
//! The driver calls those parts on its own thread, so their plain methods must not block. They begin
//! the work, and report what comes of it to the [`Inbox`].

pub mod assignment;
pub mod budget;
pub mod environment;
pub mod expand;
mod inbox;
pub mod output;
pub mod persisted;
pub mod probe;
pub mod secrets;
pub mod shutdown;
pub mod usage;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use rouse_shared::config::{Config, Release, Service};
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

pub use inbox::{Inbox, Report};

use crate::allocator::{Allocator, RoomSource};
use crate::api::{InstanceKind, LogQuery};
use crate::planner::{Note, PersistedState, Placement};
use crate::pools::Assigner;
use crate::warnings::Warnings;

/// The message names the cause and the fix.
pub type PlatformError = Box<dyn std::error::Error + Send + Sync>;

#[async_trait]
pub trait Platform: Send + Sync {
    /// Gets ready to talk to the platform, and changes nothing on it. This comes before a controller
    /// that is being replaced is told to go, so it should fail if anything is wrong with the settings.
    async fn connect(
        &self,
        owner: &watch::Sender<Owner>,
        warnings: &Warnings,
    ) -> Result<Connection, PlatformError>;

    /// Says why a service would not start, if `rouse check` can know that. It may block.
    fn why_unstartable(&self, _service: &Service) -> Option<String> {
        None
    }

    /// Ends the instances that must not outlast the gateway, and returns when they are gone. The caller
    /// holds the state directory's lock. `hurry` cuts their grace short.
    async fn stop_instances(&self, _hurry: &CancellationToken) -> io::Result<()> {
        Ok(())
    }

    /// Gives back what Rouse has borrowed, and tells `on_each` how that went. With `is_alone`, the caller holds the
    /// state directory's lock, so no controller of that directory is running.
    async fn restore(
        &self,
        _is_alone: bool,
        _on_each: &(dyn Fn(Restored) + Sync),
    ) -> Result<Restoration, PlatformError> {
        Err("only containers and workloads are restored; pass --platform docker or --platform kubernetes".into())
    }
}

pub struct Restored {
    pub name: String,
    /// This says what has become of it. A failure is worded to follow "it".
    pub outcome: Result<String, String>,
}

pub struct Restoration {
    /// This says what a gateway that is still running will do next.
    pub notice: Option<String>,
}

/// Every controller has these parts, whether or not it is the owner.
pub struct Connection {
    pub ownership: Box<dyn Ownership>,
    pub room: Box<dyn RoomSource>,
    pub logs: Arc<dyn Logs>,
    pub takeover: Box<dyn Takeover>,
}

/// This says whose planner is in charge.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Unknown,
    This,
    /// Another controller is the owner, and listens for its peers at this address.
    Other(SocketAddr),
}

/// Of all the controllers of an installation, one at a time plans and writes.
#[async_trait]
pub trait Ownership: Send {
    /// Returns when this controller is the owner. Until then it publishes [`Owner::Other`], if it can.
    async fn acquire(&mut self);

    /// Keeps this controller the owner, and returns only when it no longer is.
    async fn keep(&mut self) -> PlatformError;

    /// Lets the next owner begin at once.
    async fn release(&mut self);
}

/// A platform that one machine has to itself needs no more than the lock on the state directory.
pub struct SoleOwner;

#[async_trait]
impl Ownership for SoleOwner {
    async fn acquire(&mut self) {}

    async fn keep(&mut self) -> PlatformError {
        std::future::pending().await
    }

    async fn release(&mut self) {}
}

#[async_trait]
pub trait Takeover: Send {
    /// Reads what is stored and what is running. Before it returns, it reports the configuration and
    /// then every instance that it found, in one batch, so that no plan starts them a second time.
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError>;
}

/// The owner gives its platform this.
pub struct Context {
    pub config: Config,
    pub inbox: Inbox,
    pub allocator: Allocator,
    /// There is an assigner if there are pools.
    pub assigner: Option<Assigner>,
}

/// Only the owner has these parts. One value may be several of them.
pub struct Parts {
    /// These two are what earlier controllers stored.
    pub persisted_states: HashMap<ServiceId, PersistedState>,
    pub history: Option<Vec<u8>>,
    pub discovery: Arc<dyn Discovery>,
    pub instances: Arc<dyn Instances>,
    pub pools: Arc<dyn PoolMembers>,
    pub store: Arc<dyn StateStore>,
}

/// The planner learns of services through the platform, which may know more than the files do.
pub trait Discovery: Send + Sync {
    /// Reports `Event::Configured`, and tells the allocator what each service's instances take.
    fn configure(&self, config: Config);
}

/// Instances are started and stopped here, and each is reported as `Event::Observed` until it is `Gone`.
///
/// A function's instance is not started but claimed, and is named here by its id as a pool's member.
#[async_trait]
pub trait Instances: Send + Sync {
    fn start(&self, service: ServiceId, instance: InstanceId, release: Arc<Release>);

    fn stop(&self, instance: InstanceId);

    /// Finds out whether an instance that has refused a connection still serves.
    fn check(&self, instance: InstanceId);

    /// Reports `Event::Measured` or `Event::Unmeasurable`, or nothing if the figures are only late.
    fn measure(&self, service: ServiceId, instances: Vec<InstanceId>);

    /// Pauses an instance. Only a platform that says it can is asked to.
    fn freeze(&self, _instance: InstanceId) {}

    /// Resumes an instance. The snapshot that routes to it again is sent as soon as this returns.
    fn thaw(&self, _instance: InstanceId) {}

    /// Lets the platform show its own users what the planner has to say about a service.
    fn announce(&self, _service: &ServiceId, _note: &Note) {}

    /// Says whether that should include each change of a service's state.
    fn shows_states(&self) -> bool {
        false
    }

    /// Returns once no start can still take effect. The controller is about to exit.
    async fn close(&self) {}
}

/// The members of pools are claimed and released here. [`crate::pools`] decides which and when.
pub trait PoolMembers: Send + Sync {
    /// Makes a member the function's, so that no other claim on it can succeed, and tells it so. Every
    /// call is answered by one `PoolReport::Claimed`.
    fn claim(&self, member: InstanceId, function: Arc<Function>);

    /// Ends a member that has been claimed, or that turns out to be. It never returns to its pool.
    fn release(&self, member: InstanceId);

    /// Says how many unclaimed members there is room for, in a pool that the planner does not fill.
    fn limit(&self, _pool: &str, _unclaimed: Option<u32>) {}
}

/// The error says why a service's state could not be stored.
pub type Confirmation = oneshot::Sender<Result<(), String>>;

/// Services' states and the dashboard's history are stored here, and read back by the next takeover.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// A write that fails is tried again until a newer one takes its place.
    fn save(&self, service: ServiceId, persisted: PersistedState);

    /// Answers once everything that was saved of the service is stored, or has failed to be.
    fn confirm(&self, service: ServiceId, answer: Confirmation);

    /// Says for how long changes to the history are gathered before it is saved. With `None` it never is.
    fn history_delay(&self) -> Option<Duration> {
        None
    }

    /// Replaces the stored history.
    fn save_history(&self, _document: String) {}

    /// Waits for the last writes. The controller is about to exit.
    async fn flush(&self);
}

/// What instances have printed is read here.
pub trait Logs: Send + Sync {
    /// Only a process's output is in the state directory. Any other can be read only through the platform.
    fn instance_kind(&self) -> InstanceKind;

    /// The error says what is wrong with the query.
    fn read(
        &self,
        service: ServiceId,
        query: LogQuery,
        instances: Box<dyn InstanceList>,
    ) -> Result<BoxStream<'static, Vec<u8>>, &'static str>;
}

/// This lists one service's instances, for a platform that keeps each one's output apart.
#[async_trait]
pub trait InstanceList: Send + Sync {
    /// Returns those that have been launched, or `None` once the service is gone.
    async fn launched(&self) -> Option<Vec<(InstanceId, Placement)>>;
}

//! This is a controller apart from its process: it becomes the owner, takes its platform over, and
//! runs the driver on it. The simulation runs this too, with its own platform and connections.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_shared::config::{Config, Server};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::allocator::{Allocator, AllocatorTask};
use crate::driver::{self, Driver, DriverHandle, DriverInput};
use crate::link::{Links, LocalProxies, OwnerConnector};
use crate::metrics::Metrics;
use crate::planner::Planner;
use crate::platform::{
    Connection, Context, Inbox, Logs, Owner, Ownership, Platform, PlatformError, Takeover,
};
use crate::pools::{Assigner, Broker};
use crate::warnings::Warnings;

pub struct Controller {
    /// Proxies' connections are handed to this. It also leads to the driver.
    pub links: Links,
    pub allocator: Allocator,
    pub metrics: Metrics,
    pub logs: Arc<dyn Logs>,
    server: Server,
    inputs: mpsc::UnboundedReceiver<DriverInput>,
    owner: watch::Sender<Owner>,
    ownership: Box<dyn Ownership>,
    takeover: Box<dyn Takeover>,
}

/// A controller needs this once it is the owner.
pub struct Startup {
    /// This returns the configuration as it is by then, and sends the driver every later one.
    pub config: Box<dyn FnOnce(DriverHandle) -> Config + Send>,
    pub assigner: Option<Assigner>,
    /// This is the beginning of 1970 on the driver's clock.
    pub epoch: Instant,
    /// This says whether other gateways may be serving. It begins as this gateway's previous controller left it.
    pub has_peers: watch::Sender<bool>,
}

impl Controller {
    /// The caller runs the allocator's task. One of several gateways has a `connector` to the others.
    pub async fn connect(
        server: &Server,
        platform: &dyn Platform,
        connector: Option<Arc<dyn OwnerConnector>>,
    ) -> Result<(Self, Option<AllocatorTask>), PlatformError> {
        let warnings = Warnings::default();
        let owner = watch::Sender::new(Owner::Unknown);
        let Connection { ownership, room, logs, takeover } =
            platform.connect(&owner, &warnings).await?;
        let (driver, inputs) = DriverHandle::new();
        let report = {
            let driver = driver.clone();
            move |changes| driver.send(DriverInput::Allocated(changes))
        };
        let (allocator, task) = Allocator::new(&server.capacity, room, warnings.clone(), report);
        let links = Links {
            driver,
            owner: owner.subscribe(),
            connector,
            local_proxies: LocalProxies::default(),
            warnings,
        };
        let controller = Self {
            links,
            allocator,
            metrics: Metrics::new()?,
            logs,
            server: server.clone(),
            inputs,
            owner,
            ownership,
            takeover,
        };
        Ok((controller, task))
    }

    /// Returns when `stopping` is cancelled, or with an error when another controller has become the owner.
    pub async fn run(
        self,
        startup: Startup,
        stopping: &CancellationToken,
    ) -> Result<(), PlatformError> {
        let Self {
            links, allocator, metrics, server, inputs, owner, mut ownership, takeover, ..
        } = self;
        tokio::select! {
            biased;
            () = stopping.cancelled() => return Ok(()),
            never = note_other_owner(owner.subscribe(), &startup.has_peers) => match never {},
            () = ownership.acquire() => {}
        }

        let work = async {
            let driver = links.driver.clone();
            let config = (startup.config)(driver.clone());
            let inbox = Inbox::new(move |reports| driver.send(DriverInput::Reports(reports)));
            let context = Context {
                config,
                inbox: inbox.clone(),
                allocator: allocator.clone(),
                assigner: startup.assigner,
            };
            let Some(parts) = stopping.run_until_cancelled(takeover.take_over(context)).await
            else {
                return Ok(());
            };
            let mut parts = parts?;
            let instances = parts.instances.clone();
            let store = parts.store.clone();

            let persisted_states = std::mem::take(&mut parts.persisted_states);
            let broker = Broker::new(&persisted_states, links.warnings.clone());
            let drain_limit = Duration::from_secs(server.drain_seconds.into());
            let now = driver::now();
            let mut planner =
                Planner::new(persisted_states, drain_limit, fastrand::u64(..), startup.epoch, now)
                    .with_pools(server.pools.clone());
            if links.connector.is_some() {
                planner = planner.among_gateways(*startup.has_peers.borrow(), now);
            }
            if instances.shows_states() {
                planner = planner.noting_states();
            }
            let mut driver = Driver::new(
                planner,
                broker,
                parts,
                inbox,
                allocator,
                metrics,
                links.warnings.clone(),
            );

            owner.send_replace(Owner::This);
            info!(admin = %server.admin_listen, state_dir = %server.state_dir.path().display(), "controller started");
            stopping.run_until_cancelled(driver.run(inputs, startup.has_peers)).await;
            driver.close();
            instances.close().await;
            store.flush().await;
            Ok(())
        };
        let outcome = tokio::select! {
            biased;
            lost = ownership.keep() => return Err(lost),
            outcome = work => outcome,
        };
        ownership.release().await;
        outcome
    }
}

/// A gateway that has seen another one own the installation knows that it is not alone.
async fn note_other_owner(
    mut owner: watch::Receiver<Owner>,
    has_peers: &watch::Sender<bool>,
) -> Infallible {
    if owner.wait_for(|owner| matches!(owner, Owner::Other(_))).await.is_ok() {
        has_peers.send_replace(true);
    }
    std::future::pending().await
}

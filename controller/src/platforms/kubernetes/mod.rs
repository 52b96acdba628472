//! This is the Kubernetes platform: an instance is one life of one pod's container.
//!
//! Kubernetes schedules, restarts and stores. Rouse writes a Deployment for each release and the
//! scale of what it runs, watches pods, and gives the proxy their addresses. One task, the
//! [`operator`], owns all that is known; everything that waits for the API runs beside it.

mod api;
pub mod autofission;
mod borrowed;
mod cache;
mod client;
mod gateways;
mod handle;
mod history;
mod identity;
mod installation;
mod inventory;
mod lease;
mod list_watch;
mod logs;
mod monitor;
mod notices;
mod operator;
mod opt_in;
mod opt_in_request;
mod pod;
mod pools;
pub mod render;
mod restore;
mod room;
mod services;
mod slice;
mod standby;
mod state;
mod surroundings;
mod target;
mod usage;
mod watch;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rouse_shared::config::{self, Server};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::allocator::Allocator;
use crate::platform::{
    Connection, Context, Inbox, Owner, Ownership, Parts, Platform, PlatformError, Restoration,
    Restored, Takeover,
};
use crate::warnings::Warnings;
use api::Api;
use handle::Handle;
use installation::InstallationInfo;
use lease::Lease;
use operator::{Operator, OperatorInput};
use pools::PoolWatcher;
use restore::Restore;
use room::ClusterRoom;
use standby::Standby;

/// A controller that is exiting waits this long for each of its last writes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "found no Kubernetes credentials ({0}); set KUBECONFIG, or run Rouse in a pod that has its service account's token"
    )]
    Credentials(String),
    #[error("{0}; this controller has stopped writing, and exits")]
    LeaseLost(String),
    #[error(
        "a later release of Rouse wrote the ConfigMap {0}; run that release, or use another `installation`"
    )]
    LaterRelease(String),
    #[error("{0}; or set skip_forbidden_namespaces")]
    Forbidden(String),
}

pub struct Kubernetes {
    server: Server,
    settings: config::Kubernetes,
}

/// This is a cluster that has not been asked anything yet.
struct Cluster {
    api: Api,
    install: InstallationInfo,
    server: Server,
    warnings: Warnings,
}

impl Kubernetes {
    pub fn new(server: &Server, settings: &config::Kubernetes) -> Self {
        Self { server: server.clone(), settings: settings.clone() }
    }

    async fn reach(&self) -> Result<(kube::Client, InstallationInfo), Error> {
        let unusable = |cause: &dyn std::error::Error| Error::Credentials(cause.to_string());
        let credentials = kube::Config::infer().await.map_err(|cause| unusable(&cause))?;
        let install = InstallationInfo::new(
            &self.server,
            &self.settings,
            credentials.default_namespace.clone(),
        );
        Ok((client::from_config(credentials).map_err(|cause| unusable(&cause))?, install))
    }
}

#[async_trait]
impl Platform for Kubernetes {
    async fn connect(
        &self,
        owner: &tokio::sync::watch::Sender<Owner>,
        warnings: &Warnings,
    ) -> Result<Connection, PlatformError> {
        let Self { server, settings } = self;
        let (client, install) = self.reach().await?;
        let mut lease =
            Lease::new(client.clone(), &install, Some(&server.state_dir), warnings.clone());
        if let Some(peering) = &settings.peering {
            lease.among_gateways(peering.listen, owner.clone());
        }
        let api = Api::new(client.clone(), lease.term());
        Ok(Connection {
            ownership: Box::new(Candidate {
                lease,
                standby: Standby::new(client.clone(), install.clone()),
            }),
            room: Box::new(ClusterRoom::new(client)),
            logs: Arc::new(api.clone()),
            takeover: Box::new(Cluster {
                api,
                install,
                server: server.clone(),
                warnings: warnings.clone(),
            }),
        })
    }

    async fn restore(
        &self,
        is_alone: bool,
        on_each: &(dyn Fn(Restored) + Sync),
    ) -> Result<Restoration, PlatformError> {
        let (client, install) = self.reach().await?;
        let state_dir = is_alone.then_some(&self.server.state_dir);
        let lease = Lease::new(client.clone(), &install, state_dir, Warnings::default());
        let pool_namespaces =
            self.server.pools.as_ref().map_or(&[][..], |pools| &pools.function_namespaces);
        Restore { api: Api::without_lease(client), install, pool_namespaces, on_each }
            .run(lease)
            .await
    }
}

/// This is a controller that is the owner, or would be.
struct Candidate {
    lease: Lease,
    standby: Standby,
}

#[async_trait]
impl Ownership for Candidate {
    async fn acquire(&mut self) {
        tokio::select! {
            biased;
            () = self.lease.acquire() => {}
            () = self.standby.run() => {}
        }
    }

    async fn keep(&mut self) -> PlatformError {
        Error::LeaseLost(self.lease.keep().await).into()
    }

    async fn release(&mut self) {
        let _ = timeout(EXIT_TIMEOUT, self.lease.release()).await;
    }
}

#[async_trait]
impl Takeover for Cluster {
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError> {
        let Self { api, install, server, warnings } = *self;
        let Context { config, inbox, allocator, assigner } = context;
        let (sender, inputs) = mpsc::unbounded_channel();
        let handles = Handles { api, warnings, inbox, allocator, operator: OperatorHandle(sender) };

        let (stored, history) = state::load(&handles, &install).await?;
        let mut operator = Operator::new(handles.clone(), install.clone(), server, config, stored);
        // What is not wanted would be deleted.
        if let Some(document) = &history {
            operator.want_history(document.clone());
        }
        let persisted_states = operator.persisted_states();
        let (started, has_started) = oneshot::channel();
        let mut tasks = vec![AbortOnDropHandle::new(tokio::spawn(operator.run(inputs, started)))];
        has_started.await?;

        let mut pools = None;
        if let Some(assigner) = assigner {
            let mut watcher =
                PoolWatcher::new(handles.clone(), assigner, install.installation.clone());
            watcher.read_all().await?;
            pools = Some(watcher.context.clone());
            tasks.push(AbortOnDropHandle::new(tokio::spawn(watcher.run())));
        }
        let handle = Arc::new(Handle::new(handles.operator, pools, tasks));
        Ok(Parts {
            persisted_states,
            history: history.map(String::into_bytes),
            discovery: handle.clone(),
            instances: handle.clone(),
            pools: handle.clone(),
            store: handle,
        })
    }
}

/// Everything else reaches the operator through this.
#[derive(Clone)]
struct OperatorHandle(mpsc::UnboundedSender<OperatorInput>);

impl OperatorHandle {
    /// An input is lost only when the operator has ended.
    fn send(&self, input: OperatorInput) {
        let _ = self.0.send(input);
    }
}

/// A task of this platform talks to everything else through these.
#[derive(Clone)]
struct Handles {
    api: Api,
    warnings: Warnings,
    /// This inbox is the driver's.
    inbox: Inbox,
    allocator: Allocator,
    operator: OperatorHandle,
}

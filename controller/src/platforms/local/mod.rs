//! This is the local platform: an instance is a program that listens on a loopback port, with all that it starts.
//!
//! Instances do not depend on the controller. Each runs under a shim of its own, and has
//! a record in the state directory by which the next controller adopts it.

mod account;
mod cgroup;
mod child;
mod external;
mod group;
mod launch;
mod listening;
mod meter;
mod monitor;
mod output;
mod port;
mod processes;
mod record;
mod shim;
mod survivors;
mod tree;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use rouse_shared::config::{Server, Service};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::platform::budget::Budget;
use crate::platform::shutdown::dependents_first;
use crate::platform::{
    Connection, Context, Owner, Parts, Platform, PlatformError, SoleOwner, Takeover, persisted,
};
use crate::task::unblock;
use crate::warnings::Warnings;
use output::OutputFiles;
use processes::Processes;
use record::RecordFile;
pub use shim::run_if_shim;

pub struct Local {
    server: Server,
    budget: Budget,
}

struct LocalTakeover {
    server: Server,
    budget: Budget,
}

impl Local {
    pub fn new(server: &Server) -> Self {
        Self { server: server.clone(), budget: Budget::new(&server.capacity) }
    }
}

#[async_trait]
impl Platform for Local {
    async fn connect(
        &self,
        _: &watch::Sender<Owner>,
        _: &Warnings,
    ) -> Result<Connection, PlatformError> {
        let budget = self.budget.clone();
        Ok(Connection {
            ownership: Box::new(SoleOwner),
            room: Box::new(budget.clone()),
            logs: Arc::new(OutputFiles(self.server.state_dir.clone())),
            takeover: Box::new(LocalTakeover { server: self.server.clone(), budget }),
        })
    }

    fn why_unstartable(&self, service: &Service) -> Option<String> {
        let release = &service.release;
        launch::missing_program(release)
            .or_else(|| account::Account::find(release.user.as_deref()?).err())
            .or_else(|| self.budget.why_too_large(service))
    }

    async fn stop_instances(&self, hurry: &CancellationToken) -> io::Result<()> {
        let state_dir = &self.server.state_dir;
        let running = survivors::find(state_dir)?;
        for batch in dependents_first(running, |(record, _)| (&record.service, &record.depends_on))
        {
            let stop = async |(record, tree)| {
                RecordFile::new(record, state_dir).terminate(tree, hurry).await
            };
            join_all(batch.into_iter().map(stop)).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Takeover for LocalTakeover {
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError> {
        let state_dir = self.server.state_dir.clone();
        let (persisted_states, history, survivors) = unblock(move || {
            io::Result::Ok((
                persisted::load_state(&state_dir)?,
                persisted::load_history(&state_dir),
                processes::find_survivors(&state_dir)?,
            ))
        })
        .await?;
        let processes =
            Processes::take_over(&self.server, self.budget, context, &persisted_states, survivors)?;
        Ok(Parts {
            persisted_states,
            history,
            discovery: Arc::new(processes.clone()),
            instances: Arc::new(processes.clone()),
            pools: Arc::new(processes.clone()),
            store: Arc::new(processes),
        })
    }
}

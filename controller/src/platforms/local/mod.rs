//! This is the local platform: an instance is a process group that listens on a loopback port.
//!
//! Instances do not depend on the controller. They write to files rather than pipes, and each has
//! a record in the state directory by which the next controller adopts it.

mod activation;
mod assignment;
mod group;
mod launch;
mod meter;
mod monitor;
mod output;
mod persisted;
mod port;
mod processes;
mod record;
mod secrets;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use rouse_shared::config::{Release, Server};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::platform::budget::Budget;
use crate::platform::{
    Connection, Context, Owner, Parts, Platform, PlatformError, SoleOwner, Takeover,
};
use crate::task::unblock;
use crate::warnings::Warnings;
use output::OutputFiles;
use processes::Processes;
use record::{InstanceRecord, RecordFile};

pub struct Local {
    server: Server,
}

struct LocalTakeover {
    server: Server,
    budget: Budget,
}

impl Local {
    pub fn new(server: &Server) -> Self {
        Self { server: server.clone() }
    }
}

#[async_trait]
impl Platform for Local {
    async fn connect(
        &self,
        _: &watch::Sender<Owner>,
        _: &Warnings,
    ) -> Result<Connection, PlatformError> {
        let budget = Budget::new(&self.server.capacity);
        Ok(Connection {
            ownership: Box::new(SoleOwner),
            room: Box::new(budget.clone()),
            logs: Arc::new(OutputFiles(self.server.state_dir.clone())),
            takeover: Box::new(LocalTakeover { server: self.server.clone(), budget }),
        })
    }

    fn why_unstartable(&self, release: &Release) -> Option<String> {
        launch::missing_program(release)
    }

    async fn stop_instances(&self, hurry: &CancellationToken) -> io::Result<()> {
        let state_dir = &self.server.state_dir;
        let stops =
            InstanceRecord::survivors(state_dir)?.into_iter().map(|(record, group)| async move {
                RecordFile::new(record, state_dir).terminate(group, hurry).await;
            });
        join_all(stops).await;
        Ok(())
    }
}

#[async_trait]
impl Takeover for LocalTakeover {
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError> {
        let state_dir = self.server.state_dir.clone();
        let (persisted_states, survivors) = unblock(move || {
            io::Result::Ok((
                persisted::load_state(&state_dir)?,
                processes::find_survivors(&state_dir)?,
            ))
        })
        .await?;
        let processes =
            Processes::take_over(&self.server, self.budget, context, &persisted_states, survivors)?;
        Ok(Parts {
            persisted_states,
            discovery: Arc::new(processes.clone()),
            instances: Arc::new(processes.clone()),
            pools: Arc::new(processes.clone()),
            store: Arc::new(processes),
        })
    }
}

//! This is the Docker platform: an instance is one run of one container.
//!
//! The container is either someone else's, which `labels` finds and `borrowed` starts and stops, or one that `made`
//! makes from an image. A `monitor` follows both kinds alike. `events` says when to look at a container again,
//! `discovery` keeps the services current, and every call goes through `engine`.

mod activity;
mod borrowed;
mod changes;
mod container;
mod discovery;
mod durable;
mod engine;
mod events;
mod health_command;
mod inspections;
mod instances;
mod labels;
mod leaving;
mod location;
mod logs;
mod made;
mod monitor;
mod prerequisites;
mod record;
mod shared;
mod takeover;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bollard::models::SystemInfo;
use rouse_shared::config::{self, Server};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::platform::budget::Budget;
use crate::platform::{
    Connection, Owner, Platform, PlatformError, Restoration, Restored, SoleOwner,
};
use crate::warnings::Warnings;
use durable::DurableState;
use engine::Engine;
use location::GatewayLocation;
use logs::ContainerLogs;
use record::Record;
use takeover::DockerTakeover;

pub struct Docker {
    server: Server,
    settings: config::Docker,
}

impl Docker {
    pub fn new(server: &Server, settings: &config::Docker) -> Self {
        Self { server: server.clone(), settings: settings.clone() }
    }

    async fn survey_engine(&self) -> Result<(Engine, SystemInfo, GatewayLocation), String> {
        let engine = Engine::connect(self.settings.host.as_deref()).await?;
        // A proxy before the socket may keep this to itself.
        let info =
            engine.call(|client| async move { client.info().await }).await.unwrap_or_default();
        let location = GatewayLocation::find(&engine, &info, self.settings.connect_to).await;
        Ok((engine, info, location))
    }
}

#[async_trait]
impl Platform for Docker {
    async fn connect(
        &self,
        _: &watch::Sender<Owner>,
        warnings: &Warnings,
    ) -> Result<Connection, PlatformError> {
        let (engine, info, location) = self.survey_engine().await?;
        // The room is that of the engine's machine, whatever limits Rouse's own container has.
        let budget = match info.ncpu.zip(info.mem_total) {
            Some((cores, bytes)) => Budget::of_machine(
                &self.server.capacity,
                cores.unsigned_abs(),
                bytes.unsigned_abs(),
            ),
            None => Budget::new(&self.server.capacity),
        };
        let logs = ContainerLogs::default();
        Ok(Connection {
            ownership: Box::new(SoleOwner),
            room: Box::new(budget.clone()),
            logs: Arc::new(logs.clone()),
            takeover: Box::new(DockerTakeover {
                server: self.server.clone(),
                settings: self.settings.clone(),
                engine,
                location: Arc::new(location),
                budget,
                logs,
                warnings: warnings.clone(),
            }),
        })
    }

    async fn stop_instances(&self, hurry: &CancellationToken) -> io::Result<()> {
        let state_dir = &self.server.state_dir;
        let records = Record::read_all(state_dir)?;
        let has_own = records.iter().any(|record| !record.is_borrowed);
        let has_borrowed = records.iter().any(|record| record.is_borrowed);
        let stop = async {
            let engine = Engine::connect(self.settings.host.as_deref()).await?;
            let owner = made::Owner::new(&self.settings, state_dir);
            Ok::<_, String>(
                leaving::stop_instances(&engine, &owner, records, state_dir, hurry).await?,
            )
        };
        let Err(cause) = stop.await else { return Ok(()) };
        if has_borrowed {
            warn!(%cause, "a frozen container stays paused; `rouse restore` resumes it");
        }
        if has_own {
            let message = format!("Rouse's containers are left for its next start: {cause}");
            return Err(io::Error::other(message));
        }
        Ok(())
    }

    async fn restore(
        &self,
        is_alone: bool,
        on_each: &(dyn Fn(Restored) + Sync),
    ) -> Result<Restoration, PlatformError> {
        let (engine, _, location) = self.survey_engine().await?;
        let durable = DurableState::open(&self.server.state_dir).await?;
        leaving::restore(&engine, &location, &durable, is_alone, on_each).await?;
        let notice = "Rouse is running, and will put them to sleep again; to leave it, stop it and repeat this";
        Ok(Restoration { notice: (!is_alone).then(|| notice.into()) })
    }
}

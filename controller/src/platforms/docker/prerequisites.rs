//! This keeps the conditions of Compose's `depends_on`, for containers that are no services of Rouse's.

use std::future::pending;
use std::time::Duration;

use tokio::time::timeout;

use super::changes::Changes;
use super::container::{Container, Health};
use super::engine::{Engine, EngineError};
use super::health_command::DirectCheck;
use super::labels::{Condition, Prerequisite};
use super::location::GatewayLocation;
use super::logs;
use super::shared::Shared;
use crate::planner::{Failure, InstanceState};
use crate::platform::environment::SecretValues;
use crate::platform::probe::Probe;

/// A container is inspected this often while nothing is announced of it, as for `rouse restore`, which follows no events.
const POLL_PERIOD: Duration = Duration::from_millis(500);

pub struct Waiter<'a> {
    pub engine: &'a Engine,
    pub location: &'a GatewayLocation,
    pub changes: &'a Changes,
}

impl<'a> Waiter<'a> {
    pub fn of(shared: &'a Shared) -> Self {
        Self { engine: &shared.engine, location: &shared.location, changes: &shared.changes }
    }

    /// Starts a prerequisite unless it runs, and returns when it is in its condition. A job that has succeeded is
    /// started only if `is_due` says so. The failure is that of its dependent.
    pub async fn meet(
        &self,
        prerequisite: &Prerequisite,
        is_due: impl Fn() -> bool,
    ) -> Result<(), Failure> {
        let Prerequisite { container: id, name, condition, .. } = prerequisite;
        let refused = |cause: EngineError| {
            Failure::new(format!("needs the container {name}, which cannot be started: {cause}"))
        };
        // One that has been removed meanwhile is no dependency any more.
        let Some(found) = self.engine.inspect(id).await.map_err(refused)? else { return Ok(()) };
        if *condition == Condition::Completed && found.has_succeeded() && !is_due() {
            return Ok(());
        }
        if !found.has_processes() {
            self.engine.start(id).await.map_err(refused)?;
        }
        let ended = match condition {
            Condition::Started => None,
            Condition::Completed => {
                self.until(id, |now| !now.has_processes()).await.filter(|now| !now.has_succeeded())
            }
            Condition::Healthy => match self.engine.inspect(id).await.map_err(refused)? {
                Some(running) => tokio::select! {
                    () = self.until_healthy(&running, true) => None,
                    ended = self.until(id, |now| !now.has_processes()) => ended,
                },
                None => None,
            },
        };
        let Some(ended) = ended else { return Ok(()) };
        let output = logs::last_output(self.engine, &ended.id).await;
        let failure = ended.failure(InstanceState::Ready);
        Err(Failure {
            message: format!("needs the container {name}, which {}", failure.message),
            last_lines: SecretValues::default().last_lines_of(&output),
            ..Failure::default()
        })
    }

    /// Returns when Docker calls a running container healthy, or if `may_ask` when Rouse has asked the same as its check
    /// would.
    pub async fn until_healthy(&self, container: &Container, may_ask: bool) {
        let is_healthy = |now: &Container| {
            now.has_processes() && matches!(now.health, None | Some(Health::Healthy))
        };
        if is_healthy(container) {
            return;
        }
        let by_docker = async {
            if self.until(&container.id, is_healthy).await.is_none() {
                pending().await
            }
        };
        let directly = async {
            if let Some(check) =
                DirectCheck::of(&container.definition.health_command).filter(|_| may_ask)
                && let Ok(target) =
                    self.location.target(self.engine, container, check.port, None).await
            {
                return Probe { is_forwarded: target.is_published, ..check.probe(target.address) }
                    .until_pass(|_| {})
                    .await;
            }
            pending().await
        };
        tokio::select! {
            () = by_docker => {}
            () = directly => {}
        }
    }

    /// Returns the container once that holds of it, or `None` once it has been removed or cannot be seen.
    async fn until(&self, id: &str, holds: impl Fn(&Container) -> bool) -> Option<Container> {
        let mut changes = self.changes.subscribe(id);
        loop {
            match self.engine.inspect(id).await {
                Ok(Some(now)) if holds(&now) => return Some(now),
                Ok(None) | Err(EngineError::Away) => return None,
                Ok(Some(_)) | Err(_) => {
                    let _ = timeout(POLL_PERIOD, changes.changed()).await;
                }
            }
        }
    }
}

//! This is what is done without a controller: ending Rouse's own containers, and giving other people's back.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use rouse_shared::state_dir::StateDir;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::changes::Changes;
use super::container::Container;
use super::durable::DurableState;
use super::engine::{Engine, EngineError};
use super::labels::{self, Prerequisite};
use super::location::GatewayLocation;
use super::logs;
use super::made::{self, Networks, Owner};
use super::prerequisites::Waiter;
use super::record::{Record, Stage};
use crate::platform::shutdown::dependents_first;
use crate::platform::{PlatformError, Restored};

/// `rouse restore` waits this long for the dependencies of one container.
const DEPENDENCY_TIMEOUT: Duration = Duration::from_secs(300);

/// Stops and removes every container that this gateway has made, each after those that depend on it. Other people's stay
/// as they are, except that none stays paused.
pub async fn stop_instances(
    engine: &Engine,
    owner: &Owner,
    records: Vec<Record>,
    state_dir: &StateDir,
    hurry: &CancellationToken,
) -> Result<(), EngineError> {
    let (borrowed, made): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|record| record.is_borrowed);
    for record in borrowed {
        if engine.inspect(&record.container).await?.is_some_and(|found| found.is_paused()) {
            engine.set_paused(&record.container, false).await?;
        }
        // The next controller must not send requests to one that is still exiting.
        if record.stage != Stage::Stopping {
            record.remove(state_dir);
        }
    }
    for batch in dependents_first(made, |record| (&record.service, &record.depends_on)) {
        let end = async |record: Record| {
            let record = Record { stage: Stage::Stopping, ..record };
            let _ = record.save(state_dir);
            hurry
                .run_until_cancelled(engine.stop(&record.container, record.grace_seconds))
                .await
                .transpose()?;
            logs::keep(engine, &record.container, &record.service, state_dir).await;
            made::remove(engine, &record.container).await?;
            record.remove(state_dir);
            Ok(())
        };
        join_all(batch.into_iter().map(end))
            .await
            .into_iter()
            .collect::<Result<(), EngineError>>()?;
    }
    // These have lost their records.
    for stray in engine.list(Some(&owner.filter())).await? {
        if owner.instance_of(&stray.name, &stray.labels).is_some() {
            made::end_stray(engine, &stray.id, hurry).await?;
        }
    }
    Networks::remove_own(engine, owner).await;
    Ok(())
}

/// Starts the containers that Rouse has stopped, each after its dependencies.
pub async fn restore(
    engine: &Engine,
    location: &GatewayLocation,
    durable: &DurableState,
    may_forget: bool,
    on_each: &(dyn Fn(Restored) + Sync),
) -> Result<(), PlatformError> {
    let containers = inspect_all(engine).await?;
    let prerequisites = labels::prerequisites_of_all(&Vec::from_iter(&containers));
    let waiter = Waiter { engine, location, changes: &Changes::default() };
    let stopped = durable.stopped();
    let mut asleep: Vec<(&Container, &Vec<Prerequisite>)> = containers
        .iter()
        .filter(|container| stopped.contains(&container.id) && !container.is_running())
        .filter_map(|container| Some((container, prerequisites.get(&container.id)?)))
        .collect();
    // A container has more prerequisites than any of them has.
    asleep.sort_by_key(|(container, prerequisites)| (prerequisites.len(), container.name()));
    let mut failed = HashSet::new();
    for (container, prerequisites) in asleep {
        let outcome = start(&waiter, container, prerequisites).await.map(|()| "started".into());
        failed.extend(outcome.is_err().then_some(&container.id));
        on_each(Restored { name: container.name().into(), outcome });
    }
    if may_forget {
        durable.change(|entries| entries.stopped.retain(|id| failed.contains(id))).await;
    }
    Ok(())
}

/// The error is worded to follow "it".
async fn start(
    waiter: &Waiter<'_>,
    container: &Container,
    prerequisites: &[Prerequisite],
) -> Result<(), String> {
    let refused = |cause| format!("could not be started: {cause}");
    if container.is_paused() {
        return waiter.engine.set_paused(&container.id, false).await.map_err(refused);
    }
    for prerequisite in prerequisites {
        let met = timeout(DEPENDENCY_TIMEOUT, waiter.meet(prerequisite, || false)).await;
        let met = met.map_err(|_| {
            format!("needs the container {}, which is not ready after 5 minutes", prerequisite.name)
        })?;
        met.map_err(|failure| failure.message)?;
    }
    waiter.engine.start(&container.id).await.map_err(refused)
}

async fn inspect_all(engine: &Engine) -> Result<Vec<Container>, EngineError> {
    let mut containers = Vec::new();
    for listed in engine.list(None).await? {
        containers.extend(engine.inspect(&listed.id).await?);
    }
    Ok(containers)
}

//! This is the life of an instance that is someone else's container. Rouse only starts, stops, pauses and resumes it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::Service;
use rouse_shared::name::InstanceId;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until, timeout};

use super::container::Container;
use super::engine::CONFLICT;
use super::labels::{Borrowed, Catalog, Condition, Prerequisite};
use super::monitor::{Ending, Monitor, Readiness};
use super::prerequisites::Waiter;
use super::record::{Record, Stage};
use crate::planner::{Failure, Observation};
use crate::platform::environment::SecretValues;
use crate::platform::probe::Probe;

/// A start that has found its container being replaced looks again after at most this long.
const RETRY_PERIOD: Duration = Duration::from_millis(250);

/// An instance holds on to the jobs that were run for it, so that they are not run again for its siblings.
type Jobs = Vec<Arc<OnceCell<()>>>;

/// Returns the record of an instance that has no container yet.
pub fn new_record(service: &Service, instance: InstanceId) -> Record {
    Record {
        service: service.id.clone(),
        instance,
        release: service.release.id(),
        container: String::new(),
        is_borrowed: true,
        stage: Stage::Starting,
        started_at: None,
        probe: None,
        grace_seconds: service.release.grace_seconds(),
        depends_on: Vec::new(),
    }
}

/// Starts one of the service's containers, and follows it.
pub async fn start(mut monitor: Monitor) {
    let mut jobs = Jobs::new();
    match launch(&mut monitor, &mut jobs).await {
        Ok(Some(container)) => follow(&mut monitor, &container, true).await,
        Ok(None) => {}
        Err(failure) => monitor.report(Observation::Exited(failure)),
    }
    drop(jobs);
    monitor.finish().await;
}

/// Follows a container that was found running.
pub async fn adopt(mut monitor: Monitor, container: Container) {
    let prerequisites = borrowed(&monitor).map(|borrowed| borrowed.prerequisites);
    let jobs: Jobs = prerequisites
        .iter()
        .flatten()
        .map(|job| monitor.shared.registry.lock().job(&job.container))
        .collect();
    for job in &jobs {
        let _ = job.set(());
    }
    follow(&mut monitor, &container, false).await;
    drop(jobs);
    monitor.finish().await;
}

fn borrowed(monitor: &Monitor) -> Option<Borrowed> {
    monitor.shared.catalog().borrowed.get(&monitor.record.service).cloned()
}

/// Returns the container once it has been started, or `None` if the instance was stopped first.
async fn launch(monitor: &mut Monitor, jobs: &mut Jobs) -> Result<Option<Container>, Failure> {
    let asked_at = Instant::now();
    let (shared, stop) = (monitor.shared.clone(), monitor.control.stop.clone());
    let mut registry_changes = shared.registry_changes.subscribe();
    loop {
        let Some(borrowed) = stop.run_until_cancelled(until_settled(monitor)).await else {
            return Ok(None);
        };
        let borrowed = borrowed.filter(|borrowed| !borrowed.containers.is_empty());
        let borrowed =
            borrowed.ok_or_else(|| Failure::new("could not be started: it has no container"))?;
        for prerequisite in &borrowed.prerequisites {
            if !stop.is_cancelled() {
                meet(monitor, prerequisite, asked_at, jobs).await?;
            }
        }
        if stop.is_cancelled() {
            return Ok(None);
        }
        if let Some(id) = take_container(monitor) {
            monitor.record.container = id.clone();
            let started = shared.launches.track_future(start_container(monitor, &id)).await;
            match started.map_err(|cause| Failure::new(format!("could not be started: {cause}")))? {
                Some(container) => return Ok(Some(container)),
                None => *monitor.control.container.lock() = None,
            }
            shared.inspect_again(&id);
        }
        let _ = timeout(RETRY_PERIOD, registry_changes.changed()).await;
    }
}

/// Waits until nobody else is changing the service's project, and returns what the service then has.
async fn until_settled(monitor: &Monitor) -> Option<Borrowed> {
    loop {
        let borrowed = borrowed(monitor)?;
        let Some(busy_until) = busy_until(monitor, &borrowed) else { return Some(borrowed) };
        monitor.report(Observation::Probed(
            "waits until the changes to its Compose project are over".into(),
        ));
        sleep_until(busy_until.min(Instant::now() + RETRY_PERIOD)).await;
    }
}

fn busy_until(monitor: &Monitor, borrowed: &Borrowed) -> Option<Instant> {
    monitor.shared.registry.lock().activity.busy_until(borrowed.project.as_deref()?, Instant::now())
}

async fn meet(
    monitor: &Monitor,
    prerequisite: &Prerequisite,
    asked_at: Instant,
    jobs: &mut Jobs,
) -> Result<(), Failure> {
    let Prerequisite { container, name, condition, runs_once } = prerequisite;
    let shared = &monitor.shared;
    monitor.report(Observation::Probed(format!("waits for the container {name}")));
    let is_due =
        || !runs_once && !shared.registry.lock().activity.has_exited_since(container, asked_at);
    let waiter = Waiter::of(shared);
    if *condition != Condition::Completed {
        return monitor
            .control
            .stop
            .run_until_cancelled(waiter.meet(prerequisite, is_due))
            .await
            .unwrap_or(Ok(()));
    }
    // A job is seen through even if the instance is no longer wanted, since the instance keeps its database awake.
    let job = shared.registry.lock().job(container);
    jobs.push(job.clone());
    job.get_or_try_init(|| waiter.meet(prerequisite, is_due)).await.copied()
}

/// Takes the first of the service's containers that no other instance has, unless its project is being changed again.
fn take_container(monitor: &Monitor) -> Option<String> {
    let borrowed = borrowed(monitor).filter(|borrowed| busy_until(monitor, borrowed).is_none())?;
    let registry = monitor.shared.registry.lock();
    let taken = registry.taken();
    let free = borrowed.containers.into_iter().find(|id| !taken.contains(id))?;
    *monitor.control.container.lock() = Some(free.clone());
    Some(free)
}

/// Returns `None` if the container has been removed, or is being.
async fn start_container(monitor: &Monitor, id: &str) -> Result<Option<Container>, String> {
    let engine = &monitor.shared.engine;
    let (started, ()) = tokio::join!(engine.start(id), monitor.save(monitor.record.clone()));
    match (started, engine.inspect(id).await?) {
        (_, None) => Ok(None),
        (Ok(()), Some(container)) if !container.is_paused() => Ok(Some(container)),
        (_, Some(paused)) if paused.is_paused() => {
            engine.set_paused(id, false).await?;
            Ok(engine.inspect(id).await?)
        }
        (Err(refusal), _) if refusal.status() != Some(CONFLICT) => Err(refusal.into()),
        _ => Ok(None),
    }
}

async fn follow(monitor: &mut Monitor, container: &Container, is_own_start: bool) {
    let readiness = prepare(monitor, container, is_own_start);
    let ending = match monitor.record.stage {
        Stage::Stopping => Ending::Asked,
        _ => monitor.follow(container, &readiness).await,
    };
    let shared = monitor.shared.clone();
    let was_signalled = shared.was_signalled(container);
    match ending {
        Ending::Asked if borrowed(monitor).is_some() => stop(monitor, container).await,
        // It is no service any more, and so is left running.
        Ending::Asked => monitor.resume().await,
        // A member of a group that has no port may be a task, which is not to be run over and over.
        Ending::Exited(now)
            if !was_signalled && now.has_succeeded() && monitor.record.probe.is_none() =>
        {
            monitor.report(Observation::Ready);
            monitor.control.stop.cancelled().await;
        }
        Ending::Exited(now) if !was_signalled => {
            let failure =
                monitor.failure(&now, monitor.record.stage, &SecretValues::default()).await;
            monitor.report(Observation::Exited(failure));
            // Its restart policy would otherwise keep it running while the service sleeps.
            stop(monitor, container).await;
        }
        Ending::Exited(_) | Ending::Removed | Ending::Paused => {
            monitor.report(Observation::TakenDown);
            shared.durable.forget_stopped(&container.id).await;
        }
    }
}

/// Completes the record for a container, and says what it takes for that to be ready.
fn prepare(monitor: &mut Monitor, container: &Container, is_own_start: bool) -> Readiness {
    let catalog = monitor.shared.catalog();
    let record = &mut monitor.record;
    let Some((service, borrowed)) =
        catalog.service(&record.service).zip(catalog.borrowed.get(&record.service))
    else {
        return Readiness::default();
    };
    record.container = container.id.clone();
    record.grace_seconds = container.definition.stop_seconds.unwrap_or(record.grace_seconds);
    if record.stage == Stage::Starting {
        let probe = |port| {
            Probe::of_release(
                &service.release,
                &service.probe_hosts(),
                (Ipv4Addr::UNSPECIFIED, port).into(),
            )
        };
        record.probe = borrowed.port.map(probe);
    }
    Readiness {
        network: borrowed.network.clone(),
        may_be_out_of_reach: is_only_for_others(service, &catalog),
        must_be_healthy: borrowed.must_be_healthy,
        is_own_start,
        ready_after: if is_own_start { borrowed.ready_after } else { Duration::ZERO },
        pin: None,
    }
}

/// A database is often on a network that only its application has.
fn is_only_for_others(service: &Service, catalog: &Catalog) -> bool {
    let has_entrance = service.routes.len() > 1 || service.ports.iter().any(|port| !port.is_auto);
    let is_dependency = catalog.services.iter().any(|other| other.depends_on.contains(&service.id));
    (service.routes.is_empty() || is_dependency) && !has_entrance
}

/// The container is noted as stopped first, so that `rouse restore` knows of it whatever becomes of this controller.
async fn stop(monitor: &mut Monitor, container: &Container) {
    monitor.shared.durable.note_stopped(&container.id).await;
    monitor.shared.registry.lock().activity.begin_own_stop(&container.id);
    monitor.stop_container().await;
}

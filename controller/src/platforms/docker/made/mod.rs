//! This is the life of an instance whose container Rouse makes: one container for each start, removed after its stop.

mod archive;
mod image;
mod network;
mod owner;
mod spec;
mod strays;
mod volumes;

use std::net::Ipv4Addr;
use std::sync::Arc;

use bollard::Docker as Client;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{CreateContainerOptions, RemoveContainerOptions};
use rouse_shared::config::{Release, Service};
use rouse_shared::name::InstanceId;
use tracing::warn;

pub use network::{Network, Networks, Purpose};
pub use owner::Owner;
pub use strays::{end_if_stray, end_stray};

use super::container::Container;
use super::durable::Pin;
use super::engine::{CONFLICT, Engine, EngineError, unless_missing};
use super::logs;
use super::monitor::{Ending, Monitor, Readiness};
use super::record::{Record, Stage};
use crate::planner::{Failure, Observation, Obstacle};
use crate::platform::budget::{Reservation, Start};
use crate::platform::environment::SecretValues;
use crate::platform::probe::Probe;
use crate::task::unblock;
use spec::{Payload, Spec};

pub fn new_record(service: &Service, instance: InstanceId, owner: &Owner) -> Record {
    let release = &service.release;
    let port = release.pod.as_ref().map_or(0, |pod| pod.port);
    Record {
        service: service.id.clone(),
        instance,
        release: release.id(),
        container: owner.container_name(&service.id, instance),
        is_borrowed: false,
        stage: Stage::Starting,
        started_at: None,
        probe: Some(Probe::of_release(
            release,
            &service.probe_hosts(),
            (Ipv4Addr::UNSPECIFIED, port).into(),
        )),
        grace_seconds: release.grace_seconds(),
        depends_on: service.depends_on.clone(),
    }
}

/// Takes an instance from the wait for room to the removal of its container.
pub async fn start(mut monitor: Monitor, release: Arc<Release>, purpose: Purpose) {
    let reserve =
        monitor.shared.budget.reserve(start_of(&monitor.record), |seen| monitor.report(seen));
    let Some(reservation) = monitor.control.stop.run_until_cancelled(reserve).await else {
        return monitor.finish().await;
    };
    let mut hidden = SecretValues::default();
    match launch(&monitor, &release, purpose, &mut hidden).await {
        Ok(Some(container)) => follow(&mut monitor, &container, &hidden).await,
        Ok(None) => {}
        Err(cause) => {
            let message = format!("could not be started: {}", hidden.hide_in(&cause));
            monitor.report(Observation::Exited(Failure::new(message)));
        }
    }
    end(monitor, reservation).await;
}

/// Follows a container that an earlier controller made.
pub async fn adopt(mut monitor: Monitor, container: Container, reservation: Reservation) {
    follow(&mut monitor, &container, &SecretValues::default()).await;
    end(monitor, reservation).await;
}

pub fn start_of(record: &Record) -> Start {
    Start { service: record.service.clone(), instance: record.instance, release: record.release }
}

/// Removes a container that Rouse has made. Its only volumes without a name are those that hold its `files`.
pub async fn remove(engine: &Engine, container: &str) -> Result<(), EngineError> {
    let options = RemoveContainerOptions { v: true, force: true, link: false };
    let remove = |client: Client| {
        let options = options.clone();
        async move { client.remove_container(container, Some(options)).await }
    };
    match unless_missing(engine.call(remove).await) {
        // It is being removed already.
        Err(refusal) if refusal.status() == Some(CONFLICT) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Returns the container once it has been started, or `None` if the instance was stopped first.
async fn launch(
    monitor: &Monitor,
    release: &Arc<Release>,
    purpose: Purpose,
    hidden: &mut SecretValues,
) -> Result<Option<Container>, String> {
    let Monitor { shared, control, record } = monitor;
    let (own_release, secrets_dir) = (release.clone(), shared.secrets_dir.clone());
    let payload = unblock(move || Payload::gather(&own_release, &secrets_dir)).await?;
    *hidden = SecretValues::of(release, &payload.variables);

    let prepare = async {
        let on_pull = |is_pulling: bool| {
            monitor.report(Observation::Obstructed(
                is_pulling.then(|| Obstacle::delay("is pulling its image")),
            ));
        };
        strays::until_none(shared, &record.service).await;
        let pin = shared.durable.pin_of(&record.service, record.release);
        let image =
            image::find(&shared.engine, release, pin.as_ref(), &shared.secrets_dir, on_pull)
                .await?;
        Ok::<_, String>((image, shared.networks.ensure(&shared.engine, purpose).await?))
    };
    let Some(prepared) = control.stop.run_until_cancelled(prepare).await else { return Ok(None) };
    let (image, network) = prepared?;
    // The gateway's ports follow a network that has had to be made again.
    if network.is_new {
        shared.add_to_backlog(|backlog| backlog.needs_list = true);
    }
    let public_key = shared
        .assigner
        .as_ref()
        .filter(|_| purpose == Purpose::Pools)
        .map(|assigner| assigner.key.public_pem());
    let spec = Spec {
        record,
        release,
        payload: &payload,
        image: &image,
        network: &network,
        purpose,
        public_key,
        owner: &shared.owner,
    };
    volumes::check_files(&spec)?;
    // Only its image says that a service such as Redis keeps data. Discovery then keeps its releases apart.
    let has_image_volumes = purpose == Purpose::Services && !image.volumes.is_empty();
    if has_image_volumes && !shared.durable.has_image_volumes(&record.service) {
        shared.durable.note_image_volumes(&record.service).await;
        shared.add_to_backlog(|backlog| backlog.needs_list = true);
    }
    monitor.save(record.clone()).await;
    let container = shared.launches.track_future(create_and_start(&shared.engine, &spec)).await?;
    *control.container.lock() = Some(container.id.clone());
    Ok(Some(container))
}

async fn create_and_start(engine: &Engine, spec: &Spec<'_>) -> Result<Container, String> {
    let name = &spec.record.container;
    volumes::prepare(engine, spec).await?;
    create(engine, name, &spec.body()?).await?;
    for (directory, tar) in spec.archives()? {
        archive::upload(engine, name, &directory, tar).await?;
    }
    engine.start(name).await?;
    engine.inspect(name).await?.ok_or_else(|| "someone else has removed its container".into())
}

async fn create(
    engine: &Engine,
    name: &str,
    body: &ContainerCreateBody,
) -> Result<(), EngineError> {
    let create = |client: Client| async move {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        client.create_container(Some(options), body.clone()).await
    };
    match engine.call(create).await {
        // The name is this instance's alone, so an earlier try has got through.
        Err(refusal) if refusal.status() == Some(CONFLICT) => Ok(()),
        outcome => outcome.map(drop),
    }
}

async fn follow(monitor: &mut Monitor, container: &Container, hidden: &SecretValues) {
    let ending = match monitor.record.stage {
        Stage::Stopping => Ending::Asked,
        _ => {
            let Record { service, release, .. } = monitor.record.clone();
            let digest = container
                .label(spec::DIGEST_LABEL)
                .map(String::from)
                .filter(|digest| !digest.is_empty());
            let pin = Pin { service, release, image_id: container.image_id.clone(), digest };
            monitor.follow(container, &Readiness { pin: Some(pin), ..Readiness::default() }).await
        }
    };
    let stage = monitor.record.stage;
    let ended = match ending {
        Ending::Exited(ended) if !ended.has_processes() => Some(*ended),
        Ending::Removed => None,
        // One that someone else has restarted is stopped in good order too.
        Ending::Asked | Ending::Paused | Ending::Exited(_) => {
            monitor.stop_container().await;
            monitor.shared.engine.inspect(&container.id).await.ok().flatten()
        }
    };
    let Some(ended) = ended else {
        return monitor.report(Observation::Exited(Failure::new(
            "had its container removed by someone else",
        )));
    };
    monitor.report(Observation::Exited(monitor.failure(&ended, stage, hidden).await));
    *monitor.control.container.lock() = None;
    logs::keep(
        &monitor.shared.impatient_engine,
        &ended.id,
        &monitor.record.service,
        &monitor.shared.state_dir,
    )
    .await;
}

/// The planner hears that the instance is gone before it hears of any that gets its room.
async fn end(monitor: Monitor, reservation: Reservation) {
    if let Err(cause) = remove(&monitor.shared.engine, &monitor.record.container).await {
        warn!(service = %monitor.record.service, %cause, "cannot remove a container");
    }
    monitor.finish().await;
    drop(reservation);
}

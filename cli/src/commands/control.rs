//! This implements `rouse stop`, `resume`, `wake` and `sleep`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rouse_controller::api::{Command, InstanceState, ServiceStatus, State};

use super::status;
use crate::args::{ControlArgs, Output};
use crate::client::Client;
use crate::terminal::{self, Progress, plain};

const POLL: Duration = Duration::from_millis(10);
/// Under steady traffic, a moment without requests may never come.
const SLEEP_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn run(config: &Path, target: &ControlArgs, command: Command) -> Result<()> {
    let client = Client::locate(config, &target.gateway)?;
    let id = client.find(&target.name).await?;
    let attempt = format!("cannot {} {id}", command.name());
    let mut service = client.command(&id, command).await.context(attempt.clone())?;
    let began = Instant::now();
    let mut progress = Progress::begin();
    while !target.no_wait && !is_settled(command, &service) {
        if command == Command::Sleep && service.wanted > 0 && began.elapsed() > SLEEP_TIMEOUT {
            bail!(
                "{id} still has requests; it will sleep when they end, or `rouse stop` turns them away"
            );
        }
        progress.show(&plain(&format!("{id}: {}", awaited(&service))));
        tokio::time::sleep(POLL).await;
        service = match client.service(&id).await {
            // A function that sleeps no longer exists.
            Err(_) if id.is_function() => ServiceStatus {
                state: State::Sleeping,
                reason: "the next request claims an instance".into(),
                instances: Vec::new(),
                ..service
            },
            status => status?,
        };
    }
    drop(progress);
    if command == Command::Wake && !target.no_wait && !is_serving(&service) {
        if let Some(failure) = status::failure(&service) {
            terminal::say(&failure);
        }
        bail!("{attempt}: {}", service.reason);
    }
    match target.format.output {
        Output::Json => terminal::say_json(&service)?,
        Output::Text => terminal::say(&format!(
            "{id}: {} ({})",
            terminal::state(service.state),
            plain(&service.reason)
        )),
    }
    Ok(())
}

fn awaited(service: &ServiceStatus) -> String {
    let Some(instance) = service.instances.last() else { return service.reason.clone() };
    match (instance.state, &instance.obstacle, instance.address) {
        (InstanceState::Starting, Some(obstacle), _) => format!("its instance {obstacle}"),
        (InstanceState::Starting, _, None) => "launching an instance".into(),
        (InstanceState::Starting, _, Some(address)) => format!("waiting until {address} is ready"),
        (InstanceState::Stopping, ..) => "waiting for its instance to exit".into(),
        _ => "waiting for its requests to end".into(),
    }
}

/// Says whether the command has had its effect, or can no longer have it.
fn is_settled(command: Command, service: &ServiceStatus) -> bool {
    match command {
        Command::Resume => true,
        Command::Stop => service.instances.is_empty() || service.state != State::Stopped,
        Command::Wake => is_serving(service) || service.state != State::Waking,
        // Kubernetes goes on trying the pod of a release that cannot start.
        Command::Sleep => service.instances.iter().all(|instance| {
            service.last_failure.is_some()
                && service.pending_release.as_ref() == Some(&instance.release)
        }),
    }
}

fn is_serving(service: &ServiceStatus) -> bool {
    service.instances.iter().any(|instance| instance.state == InstanceState::Ready)
}

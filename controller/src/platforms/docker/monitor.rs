//! A monitor follows one run of a container, whoever made it: until it is ready, through its pauses, and to its end.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::container::{Container, Health};
use super::durable::Pin;
use super::logs;
use super::prerequisites::Waiter;
use super::record::{Record, Stage};
use super::shared::{Control, Shared};
use crate::planner::{Event, Failure, Observation, Obstacle};
use crate::platform::environment::SecretValues;
use crate::platform::probe::{self, Probe, ProbeError};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub struct Monitor {
    pub shared: Arc<Shared>,
    pub control: Arc<Control>,
    pub record: Record,
}

/// This is what it takes for a container to be ready, beyond passing the record's probe.
#[derive(Default)]
pub struct Readiness {
    pub network: Option<String>,
    /// Only other containers need to reach this one, so it is ready without a probe if Rouse cannot.
    pub may_be_out_of_reach: bool,
    pub must_be_healthy: bool,
    /// Rouse has started this run itself.
    pub is_own_start: bool,
    pub ready_after: Duration,
    /// The release keeps to this image once the container is ready, unless it has one already.
    pub pin: Option<Pin>,
}

pub enum Ending {
    /// The planner wants the instance stopped.
    Asked,
    /// The run is over, and the container is like this now.
    Exited(Box<Container>),
    Removed,
    /// Someone else has paused a container of theirs.
    Paused,
}

impl Monitor {
    pub fn report(&self, observation: Observation) {
        self.shared.inbox.send(Event::Observed(
            self.record.service.clone(),
            self.record.instance,
            observation,
        ));
    }

    /// Runs `life`, and meanwhile keeps an outage of the engine from being held against a start.
    pub async fn excusing_outages(
        shared: &Shared,
        record: &Record,
        life: impl Future<Output = ()>,
    ) {
        let report = |obstacle| {
            shared.inbox.send(Event::Observed(
                record.service.clone(),
                record.instance,
                Observation::Obstructed(obstacle),
            ));
        };
        let excuse = async {
            loop {
                shared.engine.until_away(true).await;
                report(Some(Obstacle::delay(
                    "waits for the Docker engine, which cannot be reached",
                )));
                shared.engine.until_away(false).await;
                report(None);
            }
        };
        tokio::select! {
            () = life => {}
            () = excuse => {}
        }
    }

    /// Serving matters more than being adoptable, so a record that cannot be written is only warned of.
    pub async fn save(&self, record: Record) {
        let state_dir = self.shared.state_dir.clone();
        if let Err(cause) = self.control.disk.run(move || record.save(&state_dir)).await {
            warn!(service = %self.record.service, %cause, "cannot write an instance's record in the state directory");
        }
    }

    /// Returns when the run is over, or is to be ended. The container is as it was found after its start.
    pub async fn follow(&mut self, container: &Container, readiness: &Readiness) -> Ending {
        self.report(Observation::InContainer(container.name().into()));
        let mut record = self.record.clone();
        record.started_at = Some(container.started_at);
        let ending = tokio::select! {
            biased;
            () = self.control.stop.cancelled() => Ending::Asked,
            ending = self.follow_container(container) => ending,
            never = self.follow_health(&mut record, container, readiness) => never,
        };
        self.record = record;
        ending
    }

    /// Returns when the container has no processes left. The record says so first, or the next controller could send
    /// requests to a program that is exiting.
    pub async fn stop_container(&mut self) {
        self.record.stage = Stage::Stopping;
        self.save(self.record.clone()).await;
        let Record { container, grace_seconds, service, .. } = &self.record;
        self.resume().await;
        while let Err(cause) = self.shared.engine.stop(container, *grace_seconds).await {
            warn!(%service, %cause, "cannot stop a container; trying again");
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Undoes a pause of Rouse's own, even one that was still on its way.
    pub async fn resume(&self) {
        let engine = &self.shared.engine;
        if let Ok(Some(found)) = engine.inspect(&self.record.container).await
            && found.is_paused()
        {
            let _ = engine.set_paused(&found.id, false).await;
        }
    }

    /// Says how a run has ended, with the end of its output.
    pub async fn failure(
        &self,
        container: &Container,
        stage: Stage,
        hidden: &SecretValues,
    ) -> Failure {
        let output = logs::last_output(&self.shared.impatient_engine, &container.id).await;
        Failure { last_lines: hidden.last_lines_of(&output), ..container.failure(stage.into()) }
    }

    /// This is the last thing that is done for an instance.
    pub async fn finish(self) {
        let (record, state_dir) = (self.record.clone(), self.shared.state_dir.clone());
        self.control.stop.cancel();
        self.control.disk.run(move || record.remove(&state_dir)).await;
        self.shared.registry.lock().controls.remove(&self.record.instance);
        if self.record.is_borrowed {
            // Even one that has no container may have kept discovery from taking in one that runs.
            let container = self.control.container.lock().take();
            self.shared.add_to_backlog(|backlog| backlog.containers.extend(container));
            self.shared.registry_changes.send_replace(());
        }
        self.report(Observation::Gone);
    }

    /// Pauses and resumes the container as the planner wishes, until the run is over.
    async fn follow_container(&self, container: &Container) -> Ending {
        let mut changes = self.shared.changes.subscribe(&container.id);
        changes.mark_changed();
        let mut frozen = self.control.frozen.subscribe();
        frozen.mark_changed();
        let mut is_paused = container.is_paused();
        loop {
            tokio::select! {
                biased;
                _ = frozen.changed() => {
                    let is_wanted = *frozen.borrow_and_update();
                    if is_wanted != is_paused && self.set_paused(container, is_wanted).await {
                        is_paused = is_wanted;
                    }
                }
                _ = changes.changed() => match self.shared.engine.inspect(&container.id).await {
                    Ok(None) => return Ending::Removed,
                    Ok(Some(now)) if !now.has_processes() || now.started_at != container.started_at => {
                        return Ending::Exited(Box::new(now));
                    }
                    Ok(Some(now)) if now.is_paused() && !is_paused && self.record.is_borrowed => return Ending::Paused,
                    Ok(Some(_)) => {}
                    Err(_) => {
                        sleep(RETRY_PERIOD).await;
                        changes.mark_changed();
                    }
                },
            }
        }
    }

    /// Says whether that worked.
    async fn set_paused(&self, container: &Container, is_paused: bool) -> bool {
        if is_paused && self.record.is_borrowed {
            self.shared.durable.note_stopped(&container.id).await;
        }
        let refusal = self.shared.engine.set_paused(&container.id, is_paused).await.err();
        let warning = refusal
            .as_ref()
            .map(|cause| format!("it cannot be frozen or thawed ({cause}); remove freeze_seconds"));
        self.shared.warnings.set(Some(&self.record.service), "freezing", warning);
        refusal.is_none()
    }

    /// Reports when the instance becomes ready, and when it no longer is.
    async fn follow_health(
        &self,
        record: &mut Record,
        container: &Container,
        readiness: &Readiness,
    ) -> Ending {
        if record.stage == Stage::Starting {
            record.probe = self.until_ready(container, readiness).await;
            record.stage = Stage::Ready;
            if let Some(pin) = &readiness.pin {
                self.shared.durable.change(|entries| entries.add_pin(pin)).await;
            }
            *self.control.address.lock() = record.probe.as_ref().map(|probe| probe.address);
            self.report(Observation::Ready);
            self.save(record.clone()).await;
        }
        let Some(mut probe) = record.probe.clone() else { return pending().await };
        loop {
            let error = self.until_unhealthy(container, &mut probe).await;
            self.report_trouble(container, Observation::Unhealthy(Failure::new(error.to_string())));
            // Someone else's container cannot be replaced, so it is waited for.
            if !record.is_borrowed {
                return pending().await;
            }
            probe.until_pass(|error| self.report(Observation::Probed(error.to_string()))).await;
            self.report(Observation::Ready);
        }
    }

    /// Returns the probe that has passed, if there is a port to ask at.
    async fn until_ready(&self, container: &Container, readiness: &Readiness) -> Option<Probe> {
        let mut probe = self.locate(container, readiness).await;
        if let Some(probe) = &mut probe {
            self.report(Observation::Launched { address: probe.address, pid: None });
            probe.until_pass(|error| self.report(Observation::Probed(error.to_string()))).await;
            if let Some(takes_tls) = probe.takes_tls().await {
                self.report(Observation::TakesTls(takes_tls));
            }
        }
        if readiness.must_be_healthy && container.health.is_some() {
            self.report(Observation::Probed("has not passed its Docker health check yet".into()));
            // Whoever else has just started it is likely waiting for Docker's own verdict, and it must not sleep before that.
            let may_ask = readiness.is_own_start || container.health != Some(Health::Starting);
            Waiter::of(&self.shared).until_healthy(container, may_ask).await;
        }
        if !readiness.ready_after.is_zero() {
            self.report(Observation::Probed("is waiting out sablier.ready-after".into()));
            sleep(readiness.ready_after).await;
        }
        probe
    }

    /// Returns the record's probe, aimed at where the container can be reached.
    async fn locate(&self, container: &Container, readiness: &Readiness) -> Option<Probe> {
        let Shared { engine, location, .. } = &*self.shared;
        let probe = self.record.probe.clone()?;
        let port = probe.address.port();
        let mut latest = None;
        loop {
            let container = latest.as_ref().unwrap_or(container);
            match location.target(engine, container, port, readiness.network.as_deref()).await {
                Ok(target) => {
                    if latest.is_some() {
                        self.report(Observation::Obstructed(None));
                    }
                    return Some(Probe {
                        address: target.address,
                        is_forwarded: target.is_published,
                        ..probe
                    });
                }
                // A container that has exited has no address, and its end is about to be reported.
                Err(_) if !container.has_processes() => return pending().await,
                Err(_) if readiness.may_be_out_of_reach => return None,
                Err(cause) if latest.is_none() => {
                    self.report(Observation::Obstructed(Some(Obstacle::fatal(cause))))
                }
                Err(_) => {}
            }
            sleep(RETRY_PERIOD).await;
            latest = Some(
                engine.inspect(&container.id).await.ok().flatten().unwrap_or(container.clone()),
            );
        }
    }

    /// A program that shuts down in good order stops serving well before it exits. That is no failure if its owner
    /// has signalled it. The signal alone changes nothing, since it may not have been meant to end the program.
    fn report_trouble(&self, container: &Container, trouble: Observation) {
        self.report(if self.shared.was_signalled(container) {
            Observation::Interrupted("has stopped serving since someone else signalled it".into())
        } else {
            trouble
        });
    }

    async fn until_unhealthy(&self, container: &Container, probe: &mut Probe) -> ProbeError {
        let address = probe.address;
        let on_silence =
            |silent_for| self.report_trouble(container, Observation::Unresponsive(silent_for));
        // Someone else's container that the planner has taken out for its silence is waited for.
        let on_recovery = || {
            if self.record.is_borrowed {
                self.report(Observation::Ready);
            }
        };
        let mut frozen = self.control.frozen.subscribe();
        loop {
            // A frozen instance answers nothing, so a check that a pause interrupts does not count.
            let is_frozen = *frozen.borrow_and_update();
            tokio::select! {
                biased;
                _ = frozen.changed() => {}
                error = probe.until_unhealthy(on_silence, on_recovery), if !is_frozen => return error,
                () = probe::until_closed(address, &self.control.check), if !is_frozen => return ProbeError::Closed,
            }
        }
    }
}

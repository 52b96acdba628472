//! This is the Docker platform as the driver sees it. Each instance has a task, and these methods only signal those.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::Docker as Client;
use bollard::models::ContainerStatsResponse;
use bollard::query_parameters::StatsOptions;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use rouse_shared::config::{Config, Release, Service};
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::timeout;

use super::borrowed;
use super::made::{self, Purpose};
use super::monitor::Monitor;
use super::record::{Record, Stage};
use super::shared::{Control, Shared};
use crate::planner::{Adopted, Event, InstanceState, PersistedState, Usage};
use crate::platform::assignment::AssignmentRecord;
use crate::platform::persisted::{HISTORY_DELAY, StateWriter};
use crate::platform::{Confirmation, Discovery, Instances, PoolMembers, StateStore};
use crate::pools::{Assignment, ClaimOutcome, ENDED_EARLY, PoolReport};

/// A controller that is exiting waits this long for containers that are being made or started.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Containers {
    pub shared: Arc<Shared>,
    pub state_writer: StateWriter,
}

/// Gives an instance its task.
pub fn spawn<Life: Future<Output = ()> + Send + 'static>(
    monitor: Monitor,
    life: impl FnOnce(Monitor) -> Life,
) {
    let (shared, record) = (monitor.shared.clone(), monitor.record.clone());
    let life = life(monitor);
    shared.clone().spawn(async move { Monitor::excusing_outages(&shared, &record, life).await });
}

pub fn adopted(record: &Record, state: InstanceState) -> Adopted {
    let probe = record.probe.as_ref();
    Adopted {
        service: record.service.clone(),
        instance: record.instance,
        release: record.release,
        state,
        address: probe.map(|probe| probe.address).filter(|_| record.stage == Stage::Ready),
        http2: probe.is_some_and(|probe| probe.http2),
        pid: None,
        host_port: None,
    }
}

impl Containers {
    fn set_frozen(&self, instance: InstanceId, is_frozen: bool) {
        if let Some(control) = self.shared.control(instance) {
            control.frozen.send_replace(is_frozen);
        }
    }

    async fn usage(&self, control: &Control) -> Option<Usage> {
        let container = &control.container.lock().clone()?;
        let read = |client: Client| async move {
            pin!(client.stats(container, Some(StatsOptions { stream: false, one_shot: true })))
                .try_next()
                .await
        };
        let ContainerStatsResponse { cpu_stats, memory_stats, .. } =
            self.shared.impatient_engine.call(read).await.ok()??;
        let nanoseconds = cpu_stats?.cpu_usage?.total_usage?;
        let memory = memory_stats?;
        // As on Kubernetes, files that are merely cached do not count. The name is that of cgroups v1, or else v2.
        let details = memory.stats.unwrap_or_default();
        let cached = details
            .get("total_inactive_file")
            .or(details.get("inactive_file"))
            .copied()
            .unwrap_or(0);
        Some(control.gauge.record(
            Duration::from_nanos(nanoseconds).as_secs_f64(),
            memory.usage?.saturating_sub(cached),
        ))
    }

    async fn assign(&self, member: InstanceId, function: &Function) -> Result<Assignment, String> {
        let Shared { state_dir, assigner, owner, .. } = &*self.shared;
        let control = self.shared.control(member);
        let address = control.as_ref().and_then(|control| *control.address.lock());
        let (Some(control), Some(address), Some(assigner)) = (control, address, assigner) else {
            return Err(ENDED_EARLY.into());
        };
        let name = owner.container_name(&control.service, member);
        let path = Record::assignment_of(member, state_dir);
        let assignment = assigner.assign(function, &name, address);
        AssignmentRecord::keep_around(assignment, function, &path, &control.disk, &control.stop)
            .await?;
        Ok(Assignment {
            address,
            known_as: member,
            pid: None,
            placement: None,
            container: Some(name),
        })
    }
}

impl Discovery for Containers {
    fn configure(&self, config: Config) {
        self.shared.add_to_backlog(|backlog| backlog.config = Some(config));
    }
}

#[async_trait]
impl Instances for Containers {
    fn start(&self, id: ServiceId, instance: InstanceId, release: Arc<Release>) {
        let shared = self.shared.clone();
        let control = shared.registry.lock().register(&id, instance, None);
        // A service that has been removed may still be started again, for a dependent that is on its way out.
        let configured =
            shared.catalog().service(&id).cloned().unwrap_or_else(|| Service::unconfigured(id));
        let service = Service { release: Release::clone(&release), ..configured };
        if release.is_borrowed() {
            spawn(
                Monitor { record: borrowed::new_record(&service, instance), shared, control },
                borrowed::start,
            );
        } else {
            let purpose = if service.is_pool { Purpose::Pools } else { Purpose::Services };
            let monitor = Monitor {
                record: made::new_record(&service, instance, &shared.owner),
                shared,
                control,
            };
            spawn(monitor, |monitor| made::start(monitor, release, purpose));
        }
    }

    fn stop(&self, instance: InstanceId) {
        if let Some(control) = self.shared.control(instance) {
            control.stop.cancel();
        }
    }

    fn check(&self, instance: InstanceId) {
        if let Some(control) = self.shared.control(instance) {
            control.check.notify_one();
        }
    }

    fn measure(&self, service: ServiceId, instances: Vec<InstanceId>) {
        let containers = self.clone();
        self.shared.spawn(async move {
            let measure = async |instance| {
                Some((instance, containers.usage(&*containers.shared.control(instance)?).await?))
            };
            let usage: HashMap<_, _> =
                join_all(instances.into_iter().map(measure)).await.into_iter().flatten().collect();
            containers.shared.inbox.send(Event::Measured(service, usage));
        });
    }

    fn freeze(&self, instance: InstanceId) {
        self.set_frozen(instance, true);
    }

    /// The kernel accepts connections for a paused container, so a request that comes before it has resumed only waits.
    fn thaw(&self, instance: InstanceId) {
        self.set_frozen(instance, false);
    }

    async fn close(&self) {
        self.shared.launches.close();
        let _ = timeout(LAUNCH_TIMEOUT, self.shared.launches.wait()).await;
        self.shared.closed.cancel();
    }
}

impl PoolMembers for Containers {
    fn claim(&self, member: InstanceId, function: Arc<Function>) {
        let containers = self.clone();
        self.shared.spawn(async move {
            let outcome = containers
                .assign(member, &function)
                .await
                .map_or_else(ClaimOutcome::Failed, ClaimOutcome::Assigned);
            containers.shared.inbox.send(PoolReport::Claimed(member, outcome));
        });
    }

    fn release(&self, member: InstanceId) {
        self.stop(member);
    }
}

#[async_trait]
impl StateStore for Containers {
    /// Only the good release and the configured one keep their images. One that has been turned down gets a fresh look
    /// at its tag when it is tried again.
    fn save(&self, service: ServiceId, persisted: PersistedState) {
        let configured =
            self.shared.catalog().service(&service).map(|service| service.release.id());
        let rejected = persisted.rejected.as_ref().map(|(release, _)| *release);
        let kept = [
            persisted.good.as_ref().map(|good| good.id()),
            configured.filter(|id| Some(*id) != rejected),
        ];
        let own_service = service.clone();
        self.shared.spawn(self.shared.durable.change(move |entries| {
            entries
                .pins
                .retain(|pin| pin.service != own_service || kept.contains(&Some(pin.release)));
        }));
        self.state_writer.write(service, persisted);
    }

    fn confirm(&self, service: ServiceId, answer: Confirmation) {
        self.state_writer.confirm(service, answer);
    }

    fn history_delay(&self) -> Option<Duration> {
        Some(HISTORY_DELAY)
    }

    fn save_history(&self, document: String) {
        self.state_writer.write_history(document);
    }

    async fn flush(&self) {
        self.state_writer.finish().await;
        self.shared.durable.change(|_| {}).await;
    }
}

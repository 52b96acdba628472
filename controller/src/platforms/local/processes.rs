//! This is the local platform as the driver sees it. Each process has a task, and these methods
//! only signal those.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_shared::config::{Config, Release, Server};
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::StateDir;
use rustix::process::Signal;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tracing::info;

use super::group::Group;
use super::launch::Launch;
use super::monitor::{Control, InstanceMonitor};
use super::record::InstanceRecord;
use super::survivors;
use super::tree::ProcessTree;
use super::{cgroup, meter};
use crate::allocator::Allocator;
use crate::planner::{Adopted, Event, Failure, InstanceState, Observation, PersistedState};
use crate::platform::assignment::{AssignmentRecord, FoundClaim};
use crate::platform::budget::{Budget, Reservation, Start};
use crate::platform::persisted::{HISTORY_DELAY, StateWriter};
use crate::platform::{
    Confirmation, Context, Discovery, Inbox, Instances, PoolMembers, Report, StateStore,
};
use crate::pools::{Assigner, Assignment, ClaimOutcome, ENDED_EARLY, FoundMember, PoolReport};
use crate::task::unblock;

/// A controller that is exiting waits this long for launches that a stalled disk holds up.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Processes(Arc<Shared>);

struct Shared {
    state_dir: StateDir,
    secrets_dir: PathBuf,
    parent_cgroup: Option<PathBuf>,
    inbox: Inbox,
    allocator: Allocator,
    budget: Budget,
    assigner: Option<Assigner>,
    state_writer: StateWriter,
    launches: TaskTracker,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// This has every instance that is not yet gone.
    controls: BTreeMap<InstanceId, Arc<Control>>,
    pools: HashSet<ServiceId>,
    /// This has the hosts that each service's health check may carry.
    hosts: HashMap<ServiceId, Vec<String>>,
    dependencies: HashMap<ServiceId, Vec<ServiceId>>,
    /// This has each service's last release that became ready.
    proven: HashMap<ServiceId, Arc<Release>>,
}

/// An earlier controller left this process running.
pub struct Survivor {
    monitor: InstanceMonitor,
    claim: FoundClaim,
}

/// Reads the state directory, and so may block.
pub fn find_survivors(state_dir: &StateDir) -> io::Result<Vec<Survivor>> {
    let survivor = |(record, tree): (InstanceRecord, ProcessTree)| Survivor {
        claim: AssignmentRecord::read(&InstanceRecord::assignment_of(record.instance, state_dir)),
        monitor: InstanceMonitor::for_adopted(record, tree, state_dir),
    };
    Ok(survivors::find(state_dir)?.into_iter().map(survivor).collect())
}

impl Processes {
    /// Reports the configuration, and what an earlier controller left running.
    pub fn take_over(
        server: &Server,
        budget: Budget,
        Context { config, inbox, allocator, assigner }: Context,
        persisted_states: &HashMap<ServiceId, PersistedState>,
        survivors: Vec<Survivor>,
    ) -> io::Result<Self> {
        let proven = persisted_states
            .iter()
            .filter_map(|(id, persisted)| Some((id.clone(), persisted.good.clone()?)));
        let processes = Self(Arc::new(Shared {
            state_dir: server.state_dir.clone(),
            secrets_dir: server.secrets_dir.clone(),
            parent_cgroup: server.cgroups.then(cgroup::own).flatten(),
            inbox,
            allocator,
            budget,
            assigner,
            state_writer: StateWriter::start(server.state_dir.clone(), persisted_states.clone())?,
            launches: TaskTracker::new(),
            registry: Mutex::new(Registry { proven: proven.collect(), ..Registry::default() }),
        }));
        let mut reports = vec![Report::Event(processes.apply_config(config))];
        let mut monitors = Vec::new();
        for Survivor { mut monitor, claim } in survivors {
            reports.extend(processes.describe_survivor(&mut monitor, claim));
            monitors.push(monitor);
        }
        processes.0.inbox.send_all(reports);
        for monitor in monitors {
            processes.adopt(monitor);
        }
        Ok(processes)
    }

    fn apply_config(&self, config: Config) -> Event {
        let pools = config.services.iter().filter(|service| service.is_pool);
        let mut registry = self.0.registry.lock();
        registry.pools = pools.map(|pool| pool.id.clone()).collect();
        registry.hosts = config
            .services
            .iter()
            .map(|service| (service.id.clone(), service.probe_hosts()))
            .collect();
        let dependents = config.services.iter().filter(|service| !service.depends_on.is_empty());
        registry.dependencies =
            dependents.map(|service| (service.id.clone(), service.depends_on.clone())).collect();
        drop(registry);
        self.0.budget.configure(&config.services, &self.0.allocator);
        Event::Configured(config.limits, config.services)
    }

    /// A process whose assignment is in doubt is nobody's. It is not reported, and its monitor ends
    /// it.
    fn describe_survivor(
        &self,
        monitor: &mut InstanceMonitor,
        claim: FoundClaim,
    ) -> Option<Report> {
        let pid = monitor.tree.group.map(Group::id);
        let record = &mut monitor.file.record;
        let address = record.probe.address;
        info!(service = %record.service, instance = %record.instance, pid, "adopted");
        let may_serve = self.0.assigner.is_some() && record.state != InstanceState::Stopping;
        match claim {
            FoundClaim::None => Some(Report::Event(Event::Adopted(Adopted {
                service: record.service.clone(),
                instance: record.instance,
                release: record.release,
                state: record.state,
                address: Some(address),
                http2: record.probe.http2,
                pid,
                host_port: Some(address.port()).filter(|_| !record.is_external),
            }))),
            FoundClaim::Assigned(function) if may_serve => {
                record.state = InstanceState::Ready;
                Some(Report::Pool(PoolReport::Found(Box::new(FoundMember {
                    member: record.instance,
                    function: Arc::new(function),
                    assignment: Assignment {
                        address,
                        known_as: record.instance,
                        pid,
                        placement: None,
                        container: None,
                    },
                    release: Some(record.release),
                }))))
            }
            FoundClaim::Assigned(_) | FoundClaim::InDoubt => {
                record.state = InstanceState::Stopping;
                None
            }
        }
    }

    fn adopt(&self, monitor: InstanceMonitor) {
        let InstanceRecord { service, instance, release, .. } = &monitor.file.record;
        let start = Start { service: service.clone(), instance: *instance, release: *release };
        let control = self.register(start.instance);
        let reservation = self.0.budget.adopt(start.clone());
        control.attach(&monitor);
        let processes = self.clone();
        tokio::spawn(async move {
            monitor.run(&control, |seen| processes.report(&start, seen)).await;
            processes.finish(&start, Some(reservation));
        });
    }

    /// Takes an instance from the wait for room to the end of its last process.
    async fn run_instance(self, start: Start, release: Arc<Release>, control: Arc<Control>) {
        let report = |seen| self.report(&start, seen);
        let reserve = self.0.budget.reserve(start.clone(), report);
        let Some(reservation) = control.stop.run_until_cancelled(reserve).await else {
            return self.finish(&start, None);
        };
        if self.0.launches.is_closed() {
            return;
        }
        let launch = self.prepare_launch(&start, release);
        match self.0.launches.track_future(unblock(move || launch.spawn())).await {
            Ok(monitor) => {
                control.attach(&monitor);
                report(monitor.launched());
                monitor.run(&control, report).await;
            }
            Err(cause) => {
                report(Observation::Exited(Failure::new(format!("could not be started: {cause}"))))
            }
        }
        self.finish(&start, Some(reservation));
    }

    fn prepare_launch(&self, start: &Start, release: Arc<Release>) -> Launch {
        let registry = self.0.registry.lock();
        let is_pool = registry.pools.contains(&start.service);
        let assigner = self.0.assigner.as_ref().filter(|_| is_pool);
        Launch {
            service: start.service.clone(),
            instance: start.instance,
            state_dir: self.0.state_dir.clone(),
            secrets_dir: self.0.secrets_dir.clone(),
            public_key: assigner.map(|assigner| assigner.key.public_pem()),
            // A pool is worth something only if its instances are really up.
            is_proven: !is_pool && registry.proven.get(&start.service) == Some(&release),
            release,
            hosts: registry.hosts.get(&start.service).cloned().unwrap_or_default(),
            parent_cgroup: self.0.parent_cgroup.clone(),
            depends_on: registry.dependencies.get(&start.service).cloned().unwrap_or_default(),
        }
    }

    async fn assign(&self, member: InstanceId, function: &Function) -> Result<Assignment, String> {
        let control = self.control(member);
        let process = control.as_ref().and_then(|control| control.process());
        let (Some(control), Some(process), Some(assigner)) = (&control, process, &self.0.assigner)
        else {
            return Err(ENDED_EARLY.into());
        };
        let (name, address) = (member.to_string(), *process.address.lock());
        let path = InstanceRecord::assignment_of(member, &self.0.state_dir);
        let assignment = assigner.assign(function, &name, address);
        AssignmentRecord::keep_around(assignment, function, &path, &process.disk, &control.stop)
            .await?;
        Ok(Assignment {
            address,
            known_as: member,
            pid: process.group.map(Group::id),
            placement: None,
            container: None,
        })
    }

    fn register(&self, instance: InstanceId) -> Arc<Control> {
        self.0.registry.lock().controls.entry(instance).or_default().clone()
    }

    fn control(&self, instance: InstanceId) -> Option<Arc<Control>> {
        self.0.registry.lock().controls.get(&instance).cloned()
    }

    fn report(&self, start: &Start, observation: Observation) {
        self.0.inbox.send(Event::Observed(start.service.clone(), start.instance, observation));
    }

    /// The planner hears that the instance is gone before it hears of any that gets its room.
    fn finish(&self, start: &Start, reservation: Option<Reservation>) {
        self.0.registry.lock().controls.remove(&start.instance);
        self.report(start, Observation::Gone);
        drop(reservation);
    }

    /// The signal is sent from here, so that it is on its way before the next snapshot is.
    fn signal_pause(&self, instance: InstanceId, signal: Signal) {
        if let Some(control) = self.control(instance)
            && let Some(process) = control.process()
            && let Some(group) = process.group
        {
            group.signal(signal);
            control.frozen.send_replace(signal == Signal::STOP);
        }
    }
}

impl Discovery for Processes {
    fn configure(&self, config: Config) {
        self.0.inbox.send(self.apply_config(config));
    }
}

#[async_trait]
impl Instances for Processes {
    fn start(&self, service: ServiceId, instance: InstanceId, release: Arc<Release>) {
        let start = Start { service, instance, release: release.id() };
        tokio::spawn(self.clone().run_instance(start, release, self.register(instance)));
    }

    fn stop(&self, instance: InstanceId) {
        if let Some(control) = self.control(instance) {
            control.stop.cancel();
        }
    }

    fn check(&self, instance: InstanceId) {
        if let Some(control) = self.control(instance) {
            control.check.notify_one();
        }
    }

    fn measure(&self, service: ServiceId, instances: Vec<InstanceId>) {
        let meter_of =
            |instance| Some((instance, self.control(instance)?.process()?.meter.clone()));
        let meters = instances.into_iter().filter_map(meter_of).collect();
        let inbox = self.0.inbox.clone();
        tokio::task::spawn_blocking(move || {
            inbox.send(Event::Measured(service, meter::read_all(meters)))
        });
    }

    fn freeze(&self, instance: InstanceId) {
        self.signal_pause(instance, Signal::STOP);
    }

    fn thaw(&self, instance: InstanceId) {
        self.signal_pause(instance, Signal::CONT);
    }

    /// A process that began after the state directory was swept would be left behind.
    async fn close(&self) {
        self.0.launches.close();
        self.0.registry.lock().controls.values().for_each(|control| control.closed.cancel());
        let _ = timeout(LAUNCH_TIMEOUT, self.0.launches.wait()).await;
    }
}

impl PoolMembers for Processes {
    fn claim(&self, member: InstanceId, function: Arc<Function>) {
        let processes = self.clone();
        tokio::spawn(async move {
            let outcome = match processes.assign(member, &function).await {
                Ok(assignment) => ClaimOutcome::Assigned(assignment),
                Err(cause) => ClaimOutcome::Failed(cause),
            };
            processes.0.inbox.send(PoolReport::Claimed(member, outcome));
        });
    }

    fn release(&self, member: InstanceId) {
        self.stop(member);
    }
}

#[async_trait]
impl StateStore for Processes {
    fn save(&self, service: ServiceId, persisted: PersistedState) {
        let proven = &mut self.0.registry.lock().proven;
        match &persisted.good {
            Some(good) => proven.insert(service.clone(), good.clone()),
            None => proven.remove(&service),
        };
        self.0.state_writer.write(service, persisted);
    }

    fn confirm(&self, service: ServiceId, answer: Confirmation) {
        self.0.state_writer.confirm(service, answer);
    }

    fn history_delay(&self) -> Option<Duration> {
        Some(HISTORY_DELAY)
    }

    fn save_history(&self, document: String) {
        self.0.state_writer.write_history(document);
    }

    async fn flush(&self) {
        self.0.state_writer.finish().await;
    }
}

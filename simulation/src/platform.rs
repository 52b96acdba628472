//! This is a platform whose instances are the simulation's programs. It uses nothing but the public
//! boundary, and so is also the smallest example of one.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use rouse_controller::allocator::Allocator;
use rouse_controller::api::{InstanceKind, LogQuery};
use rouse_controller::planner::{
    Adopted, Event, Failure, InstanceState, Observation, PersistedState,
};
use rouse_controller::platform::budget::{Budget, Reservation, Start};
use rouse_controller::platform::{
    Confirmation, Connection, Context, Discovery, Inbox, InstanceList, Instances, Logs, Owner,
    Parts, Platform, PlatformError, PoolMembers, Report, StateStore, Takeover,
};
use rouse_controller::pools::{Assignment, ClaimOutcome, FoundMember, PoolReport};
use rouse_controller::warnings::Warnings;
use rouse_shared::config::{Capacity, Config, Release};
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::lease::{Lease, LeaseRecord};
use crate::network::Switch;
use crate::process::{Process, delay};
use crate::program::{Machine, Phase, Program};

/// One controller process has this.
pub struct Simulated {
    pub machine: Arc<Machine>,
    pub capacity: Capacity,
    pub lease: LeaseRecord,
    pub gateway: usize,
    pub api: Switch,
    pub process: Process,
}

#[derive(Clone)]
struct Connected {
    machine: Arc<Machine>,
    lease: Lease,
    budget: Budget,
    process: Process,
}

#[derive(Clone)]
struct Owned {
    platform: Connected,
    inbox: Inbox,
    allocator: Allocator,
    stops: Arc<Mutex<BTreeMap<InstanceId, CancellationToken>>>,
}

#[async_trait]
impl Platform for Simulated {
    async fn connect(
        &self,
        owner: &watch::Sender<Owner>,
        _: &Warnings,
    ) -> Result<Connection, PlatformError> {
        let lease = Lease {
            record: self.lease.clone(),
            gateway: self.gateway,
            api: self.api.clone(),
            owner: owner.clone(),
        };
        let budget = Budget::new(&self.capacity);
        let connected = Connected {
            machine: self.machine.clone(),
            lease: lease.clone(),
            budget: budget.clone(),
            process: self.process.clone(),
        };
        Ok(Connection {
            ownership: Box::new(lease),
            room: Box::new(budget),
            logs: Arc::new(connected.clone()),
            takeover: Box::new(connected),
        })
    }
}

impl Logs for Connected {
    fn instance_kind(&self) -> InstanceKind {
        InstanceKind::Process
    }

    fn read(
        &self,
        _: ServiceId,
        _: LogQuery,
        _: Box<dyn InstanceList>,
    ) -> Result<BoxStream<'static, Vec<u8>>, &'static str> {
        Ok(stream::empty().boxed())
    }
}

#[async_trait]
impl Takeover for Connected {
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError> {
        delay(100).await;
        self.lease.until_writable().await;
        let Context { config, inbox, allocator, .. } = context;
        let persisted_states = self.machine.stored.lock().clone().into_iter().collect();
        self.machine.programs.lock().retain(|_, program| program.phase() != Phase::Exited);
        let survivors = self.machine.programs.lock().clone();
        let owned = Owned { platform: *self, inbox, allocator, stops: Arc::default() };

        let mut reports = vec![owned.take_in(config).into()];
        for (id, program) in survivors {
            reports.extend(owned.adopt(id, program));
        }
        owned.inbox.send_all(reports);
        let owned = Arc::new(owned);
        Ok(Parts {
            persisted_states,
            history: None,
            discovery: owned.clone(),
            instances: owned.clone(),
            pools: owned.clone(),
            store: owned,
        })
    }
}

impl Owned {
    fn take_in(&self, config: Config) -> Event {
        self.platform.budget.configure(&config.services, &self.allocator);
        Event::Configured(config.limits, config.services)
    }

    fn adopt(&self, id: InstanceId, program: Arc<Program>) -> Option<Report> {
        program.state.change(|state| state.is_frozen = false);
        let start =
            Start { service: program.service.clone(), instance: id, release: program.release.id() };
        let stop = self.stop_token(id);
        let state = match program.phase() {
            Phase::Starting => InstanceState::Starting,
            Phase::Listening => InstanceState::Ready,
            Phase::Exiting | Phase::Exited => InstanceState::Stopping,
        };
        let report = match program.state.read(|state| state.claim.clone()) {
            None => Some(Report::Event(Event::Adopted(Adopted {
                service: start.service.clone(),
                instance: id,
                release: start.release,
                state,
                address: Some(program.address()),
                http2: false,
                pid: None,
                host_port: None,
            }))),
            Some((function, true)) if state == InstanceState::Ready => {
                let found = FoundMember {
                    member: id,
                    function,
                    assignment: assignment(id, &program),
                    release: Some(start.release),
                };
                Some(Report::Pool(PoolReport::Found(Box::new(found))))
            }
            Some(_) => {
                stop.cancel();
                None
            }
        };
        let reservation = self.platform.budget.adopt(start.clone());
        self.platform.process.spawn(self.clone().follow(start, program, reservation));
        report
    }

    /// Reports on a program until it has exited, and terminates it when asked.
    async fn follow(self, start: Start, program: Arc<Program>, _reservation: Reservation) {
        let report_ready = async {
            if program.phase() == Phase::Starting {
                program.state.until(|state| state.phase != Phase::Starting).await;
                self.report(&start, Observation::Ready).await;
            }
            std::future::pending().await
        };
        let terminate = async {
            self.stop_token(start.instance).cancelled().await;
            self.write().await;
            self.platform.machine.terminate(&program);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = program.state.until(|state| state.phase == Phase::Exited) => {}
            () = terminate => {}
            () = report_ready => {}
        }
        self.report(&start, Observation::Exited(Failure::new("exited"))).await;
        self.platform.machine.programs.lock().remove(&start.instance);
        self.finish(&start).await;
    }

    async fn finish(&self, start: &Start) {
        self.stops.lock().remove(&start.instance);
        self.report(start, Observation::Gone).await;
    }

    async fn report(&self, start: &Start, observation: Observation) {
        delay(5).await;
        self.platform.lease.api.until_on().await;
        self.inbox.send(Event::Observed(start.service.clone(), start.instance, observation));
    }

    async fn write(&self) {
        delay(10).await;
        self.platform.lease.until_writable().await;
    }

    fn stop_token(&self, instance: InstanceId) -> CancellationToken {
        self.stops.lock().entry(instance).or_default().clone()
    }

    fn program(&self, instance: InstanceId) -> Option<Arc<Program>> {
        self.platform.machine.programs.lock().get(&instance).cloned()
    }

    fn set_frozen(&self, instance: InstanceId, is_frozen: bool) {
        if let Some(program) = self.program(instance) {
            program.state.change(|state| state.is_frozen = is_frozen);
        }
    }
}

fn assignment(member: InstanceId, program: &Program) -> Assignment {
    Assignment {
        address: program.address(),
        known_as: member,
        pid: None,
        placement: None,
        container: None,
    }
}

impl Discovery for Owned {
    fn configure(&self, config: Config) {
        self.inbox.send(self.take_in(config));
    }
}

impl Instances for Owned {
    fn start(&self, service: ServiceId, instance: InstanceId, release: Arc<Release>) {
        let owned = self.clone();
        let stop = self.stop_token(instance);
        let start = Start { service, instance, release: release.id() };
        self.platform.process.spawn(async move {
            let report =
                |seen| owned.inbox.send(Event::Observed(start.service.clone(), instance, seen));
            let reserve = owned.platform.budget.reserve(start.clone(), report);
            let Some(reservation) = stop.run_until_cancelled(reserve).await else {
                return owned.finish(&start).await;
            };
            owned.write().await;
            let program = owned.platform.machine.launch(instance, start.service.clone(), release);
            report(Observation::Launched { address: program.address(), pid: None });
            owned.clone().follow(start, program, reservation).await;
        });
    }

    fn stop(&self, instance: InstanceId) {
        if let Some(stop) = self.stops.lock().get(&instance) {
            stop.cancel();
        }
    }

    /// A program here refuses connections only when it is exiting, which is reported anyway.
    fn check(&self, _: InstanceId) {}

    fn measure(&self, service: ServiceId, _: Vec<InstanceId>) {
        self.inbox.send(Event::Unmeasurable(service));
    }

    fn freeze(&self, instance: InstanceId) {
        self.set_frozen(instance, true);
    }

    fn thaw(&self, instance: InstanceId) {
        self.set_frozen(instance, false);
    }
}

impl PoolMembers for Owned {
    fn claim(&self, member: InstanceId, function: Arc<Function>) {
        let owned = self.clone();
        self.platform.process.spawn(async move {
            owned.write().await;
            let mut outcome = ClaimOutcome::Failed("did not answer its assignment".into());
            if let Some(program) = owned.program(member) {
                program.state.change(|state| state.claim = Some((function.clone(), false)));
                let is_accepted = owned.platform.machine.assign(&program, function.clone()).await;
                if is_accepted {
                    owned.write().await;
                    program.state.change(|state| state.claim = Some((function, true)));
                    outcome = ClaimOutcome::Assigned(assignment(member, &program));
                }
            }
            owned.inbox.send(PoolReport::Claimed(member, outcome));
        });
    }

    fn release(&self, member: InstanceId) {
        self.stop(member);
    }
}

#[async_trait]
impl StateStore for Owned {
    fn save(&self, service: ServiceId, persisted: PersistedState) {
        let Connected { machine, lease, process, .. } = self.platform.clone();
        process.spawn(async move {
            lease.until_writable().await;
            machine.stored.lock().insert(service, persisted);
        });
    }

    fn confirm(&self, _: ServiceId, answer: Confirmation) {
        let lease = self.platform.lease.clone();
        self.platform.process.spawn(async move {
            lease.until_writable().await;
            let _ = answer.send(Ok(()));
        });
    }

    async fn flush(&self) {
        self.write().await;
    }
}

//! This is a proxy, a link and a platform, each of which moves only when a test says so.

mod platform;
mod proxy;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use rouse_shared::config::{Config, Document, Documents, Overrides, Release};
use rouse_shared::link::{Demand, Gate, Outcomes, REPORT_PERIOD, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

use crate::planner::*;
use platform::address;

pub fn id(name: &str) -> ServiceId {
    ServiceId::new("test", name).unwrap()
}

/// Returns a service's tables. A different `version` is a different release.
pub fn service(name: &str, version: u32, keys: &str, serverless: &str) -> String {
    format!(
        "[services.{name}]\ncommand = [\"v{version}\"]\n{keys}\n[services.{name}.serverless]\n{serverless}\n"
    )
}

pub struct Process {
    pub service: ServiceId,
    pub release: Release,
    pub state: InstanceState,
    pub is_frozen: bool,
}

#[derive(Clone)]
pub struct Request {
    pub service: ServiceId,
    /// This says where the request is in flight, and since when. It is `None` while the request is
    /// held.
    pub on: Option<(InstanceId, Instant)>,
}

pub struct World {
    epoch: Instant,
    pub now: Instant,
    pub planner: Planner,
    config: Config,
    persisted_states: HashMap<ServiceId, PersistedState>,
    restarts: u64,
    pub notes: Vec<Note>,

    pub processes: BTreeMap<InstanceId, Process>,
    pub starts: usize,
    /// Every instance is measured to use this. It is `None` if measuring gets no answer.
    pub usage: Option<Usage>,
    /// These services say so when they are asked whether they are busy.
    pub busy: Vec<ServiceId>,

    link: Option<ProxyId>,
    down: VecDeque<Snapshot>,
    up: VecDeque<Demand>,

    snapshots: BTreeMap<ServiceId, Snapshot>,
    pub requests: Vec<Request>,
    pub refused: Vec<Gate>,
    /// For each service with something unreported, this holds when a request last ended, and the
    /// time integral.
    unreported: BTreeMap<ServiceId, (Option<Instant>, Duration)>,
    outcomes: Vec<(InstanceId, Outcomes)>,
    report_at: Instant,
}

pub fn check(text: &str) -> Config {
    let main = Document { path: "/rouse.toml".into(), text: format!("name = \"test\"\n{text}") };
    Config::check(&Documents { main, apps: vec![] }, &Overrides::default()).unwrap()
}

impl World {
    pub fn new(text: &str) -> Self {
        let now = Instant::now();
        let mut world = Self {
            now,
            planner: Planner::new(HashMap::new(), Duration::ZERO, 0, now, now),
            config: check(text),
            persisted_states: HashMap::new(),
            restarts: 0,
            notes: vec![],
            processes: BTreeMap::new(),
            starts: 0,
            usage: None,
            busy: Vec::new(),
            epoch: now,
            link: None,
            down: VecDeque::new(),
            up: VecDeque::new(),
            snapshots: BTreeMap::new(),
            requests: vec![],
            refused: vec![],
            unreported: BTreeMap::new(),
            outcomes: vec![],
            report_at: now + REPORT_PERIOD,
        };
        world.restart_controller();
        world.deliver();
        world
    }

    /// Returns a world in which every service is proven and asleep.
    pub fn asleep(text: &str) -> Self {
        let mut world = Self::new(text);
        world.run_smoothly(Duration::from_secs(1));
        // A dependency takes the command only after its dependents have.
        for _ in 0..3 {
            for service in world.config.services.clone() {
                let _ = world.command(service.id.service(), Command::Sleep);
            }
        }
        world.run_smoothly(Duration::from_secs(1));
        world.starts = 0;
        world
    }

    pub fn configure(&mut self, text: &str) {
        self.config = check(text);
        self.send(Event::Configured(self.config.limits, self.config.services.clone()));
    }

    pub fn restart_controller(&mut self) {
        self.link = None;
        self.restarts += 1;
        self.planner = Planner::new(
            self.persisted_states.clone(),
            Duration::from_secs(60),
            self.restarts << 32,
            self.epoch,
            self.now,
        );
        self.planner
            .handle(Event::Configured(self.config.limits, self.config.services.clone()), self.now);
        for (&instance, process) in &mut self.processes {
            process.is_frozen = false;
            let service = process.service.clone();
            let release = process.release.id();
            let state = process.state;
            let adopted = Adopted {
                service,
                instance,
                release,
                state,
                address: Some(address(instance, process)),
                http2: false,
                pid: Some(1),
                host_port: Some(address(instance, process).port()),
            };
            self.planner.handle(Event::Adopted(adopted), self.now);
        }
        self.act();
    }

    pub fn command(&mut self, name: &str, command: Command) -> Result<(), CommandError> {
        let outcome = self.planner.command(&id(name), command, self.now);
        self.act();
        outcome
    }

    pub fn status(&self, name: &str) -> ServiceStatus<'_> {
        self.planner.status(&id(name), self.now).unwrap()
    }

    pub fn send(&mut self, event: Event) {
        self.planner.handle(event, self.now);
        self.act();
    }

    fn act(&mut self) {
        let mut readings = Vec::new();
        for action in self.planner.plan(self.now) {
            match action {
                Action::Start(service, instance, release) => {
                    self.launch(service, instance, Release::clone(&release))
                }
                Action::Stop(instance) => self.signal(instance).state = InstanceState::Stopping,
                Action::Freeze(instance) => self.signal(instance).is_frozen = true,
                Action::Thaw(instance) => {
                    self.processes.get_mut(&instance).unwrap().is_frozen = false
                }
                Action::Measure(service, instances) => {
                    let of_each =
                        |usage| instances.into_iter().map(|instance| (instance, usage)).collect();
                    readings
                        .extend(self.usage.map(|usage| Event::Measured(service, of_each(usage))));
                }
                Action::AskIfBusy(service, _) => {
                    readings
                        .push(Event::BusyAnswered(service.clone(), self.busy.contains(&service)));
                }
                Action::Publish(snapshot) => self.down.extend(self.link.map(|_| *snapshot)),
                Action::Persist(service, persisted) => {
                    self.persisted_states.insert(service, persisted);
                }
                Action::Note(_, note) => self.notes.push(note),
                Action::Check(_) | Action::Forget(_) | Action::Bid(..) => {}
            }
        }
        for event in readings {
            self.send(event);
        }
    }

    /// Moves the clock, and nothing but what the clock itself sets off.
    pub fn tick(&mut self, period: Duration) {
        let end = self.now + period;
        while self.now < end {
            let next = self.planner.next_deadline().unwrap_or(end).min(end).min(self.report_at);
            for request in &self.requests {
                self.unreported.entry(request.service.clone()).or_default().1 += next - self.now;
            }
            self.now = next;
            let is_overdue = |request: &Request| {
                request.on.is_some_and(|(_, since)| {
                    self.snapshots[&request.service]
                        .policy
                        .request_timeout
                        .is_some_and(|limit| next - since >= limit)
                })
            };
            let overdue: Vec<usize> = (0..self.requests.len())
                .filter(|&index| is_overdue(&self.requests[index]))
                .collect();
            for index in overdue.into_iter().rev() {
                self.finish(index);
            }
            if self.now == self.report_at {
                self.report_at += REPORT_PERIOD;
                for service in self.unreported.clone().keys() {
                    self.report(service);
                }
            }
            self.act();
        }
    }

    /// Lets time pass with a working link.
    pub fn wait(&mut self, period: Duration) {
        self.in_steps(period, |_| {});
    }

    /// Lets time pass while programs start and stop promptly.
    pub fn run_smoothly(&mut self, period: Duration) {
        self.in_steps(period, |world| {
            for instance in world.in_state(InstanceState::Stopping) {
                world.exit(instance);
            }
            while let Some(&starting) = world.in_state(InstanceState::Starting).first() {
                world.become_ready(starting);
            }
        });
    }

    fn in_steps(&mut self, period: Duration, step: impl Fn(&mut Self)) {
        let end = self.now + period;
        loop {
            self.deliver();
            step(self);
            self.deliver();
            if self.now == end {
                return;
            }
            self.tick(Duration::from_millis(100).min(end - self.now));
        }
    }
}

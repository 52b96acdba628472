//! This is a proxy, a link and a platform, each of which moves only when a test says so.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use rouse_shared::config::{Config, Document, Documents, Overrides, Release};
use rouse_shared::link::{Demand, Gate, Hello, Holding, Outcomes, REPORT_PERIOD, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

use crate::planner::*;

const PROXY: ProxyId = ProxyId(1);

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

    // The controller.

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

    // The platform.

    fn launch(&mut self, service: ServiceId, instance: InstanceId, release: Release) {
        let port = release.local_port;
        assert!(
            port.is_none()
                || self.processes.values().all(|process| process.release.local_port != port),
            "port taken"
        );
        let process = Process {
            service: service.clone(),
            release,
            state: InstanceState::Starting,
            is_frozen: false,
        };
        let launched = Observation::Launched { address: address(instance, &process), pid: None };
        self.planner.handle(Event::Observed(service, instance, launched), self.now);
        self.processes.insert(instance, process);
        self.starts += 1;
    }

    /// Checks the first law, that nothing is stopped or frozen under a request, or while it could
    /// be sent one.
    fn signal(&mut self, instance: InstanceId) -> &mut Process {
        assert!(self.in_flight_on(instance) == 0, "stopped under a request");
        let mut known =
            self.snapshots.values().chain(&self.down).flat_map(|snapshot| &snapshot.endpoints);
        assert!(known.all(|endpoint| endpoint.instance != instance), "stopped while in routing");
        self.processes.get_mut(&instance).unwrap()
    }

    pub fn in_state(&self, state: InstanceState) -> Vec<InstanceId> {
        self.processes
            .iter()
            .filter(|(_, process)| process.state == state)
            .map(|(id, _)| *id)
            .collect()
    }

    /// Returns the program's name of each instance in that state, oldest first.
    pub fn versions(&self, state: InstanceState) -> String {
        let version = |id| {
            format!("{:?}", self.processes[id].release.program)
                .replace(|c: char| !c.is_numeric(), "")
        };
        self.in_state(state).iter().map(version).collect()
    }

    /// Returns the names of the services that have an instance in that state, in order.
    pub fn names(&self, state: InstanceState) -> String {
        let name = |id| self.processes[id].service.service();
        Vec::from_iter(BTreeSet::from_iter(self.in_state(state).iter().map(name))).join(" ")
    }

    pub fn instance_of(&self, name: &str) -> InstanceId {
        *self.processes.iter().find(|(_, process)| process.service == id(name)).unwrap().0
    }

    pub fn snapshot(&self, name: &str) -> &Snapshot {
        &self.snapshots[&id(name)]
    }

    pub fn become_ready(&mut self, instance: InstanceId) {
        let process = self.processes.get_mut(&instance).unwrap();
        process.state = InstanceState::Ready;
        let service = process.service.clone();
        self.send(Event::Observed(service, instance, Observation::Ready));
    }

    pub fn exit(&mut self, instance: InstanceId) {
        let service = self.processes.remove(&instance).unwrap().service;
        while let Some(broken) =
            self.requests.iter().position(|request| request.on.is_some_and(|on| on.0 == instance))
        {
            self.finish(broken);
        }
        self.send(Event::Observed(
            service.clone(),
            instance,
            Observation::Exited(Failure::new("exited")),
        ));
        self.send(Event::Observed(service, instance, Observation::Gone));
    }

    pub fn become_unhealthy(&mut self, instance: InstanceId) {
        let service = self.processes[&instance].service.clone();
        self.send(Event::Observed(service, instance, Observation::Unhealthy(Failure::new("ill"))));
    }

    // The link.

    pub fn cut_link(&mut self) {
        self.down.clear();
        self.up.clear();
        if let Some(proxy) = self.link.take() {
            self.send(Event::ProxyLost(proxy));
        }
    }

    pub fn connect(&mut self) {
        if self.link.is_none() {
            let hello = Hello { proxy: PROXY, holdings: self.holdings(), ..Hello::default() };
            self.send(Event::ProxyJoined { hello, is_relayed: false });
            self.link = Some(PROXY);
            self.down.clear();
            self.up.clear();
            // Those that are not sent again are gone, and acknowledge nothing.
            for snapshot in self.snapshots.values_mut() {
                snapshot.gate = Gate::Removed;
                snapshot.endpoints = vec![];
                snapshot.generation = 0;
            }
            let whole: Vec<Snapshot> = self.planner.snapshots().cloned().collect();
            self.snapshots
                .extend(whole.into_iter().map(|snapshot| (snapshot.service.clone(), snapshot)));
            for snapshot in self.snapshots.clone().into_values() {
                self.apply(snapshot);
            }
        }
    }

    pub fn deliver_down(&mut self) -> bool {
        let message = self.down.pop_front().filter(|_| self.link.is_some());
        message.map(|snapshot| self.apply(snapshot)).is_some()
    }

    pub fn deliver_up(&mut self) -> bool {
        let message = self.link.zip(self.up.pop_front());
        message.map(|(proxy, demand)| self.send(Event::Demand(proxy, demand))).is_some()
    }

    /// Delivers everything that either side has to say.
    pub fn deliver(&mut self) {
        self.connect();
        for _ in 0..10_000 {
            if !(self.deliver_down() | self.deliver_up()) {
                return;
            }
        }
        panic!("the proxy and the controller never stop talking");
    }

    // The proxy.

    fn apply(&mut self, snapshot: Snapshot) {
        let service = snapshot.service.clone();
        self.snapshots.insert(service.clone(), snapshot);
        self.serve(&service);
        self.report(&service);
    }

    fn holdings(&self) -> Vec<Holding> {
        let of_each = self.snapshots.values().flat_map(|snapshot| {
            snapshot.endpoints.iter().map(|endpoint| Holding {
                service: snapshot.service.clone(),
                instance: endpoint.instance,
                slots: share(snapshot, endpoint.instance),
                busy: self.in_flight_on(endpoint.instance),
            })
        });
        of_each.collect()
    }

    pub fn arrive(&mut self, name: &str) {
        let service = id(name);
        let Some(snapshot) = self.snapshots.get(&service) else { return };
        if self.of(&service).count() < snapshot.policy.most_requests(snapshot.ceiling) as usize {
            self.requests.push(Request { service: service.clone(), on: None });
            self.serve(&service);
            if self.of(&service).any(|request| request.on.is_none()) {
                self.report(&service);
            }
        }
    }

    pub fn finish(&mut self, index: usize) {
        let Request { service, on } = self.requests.remove(index);
        self.unreported.entry(service.clone()).or_default().0 = Some(self.now);
        self.serve(&service);
        let is_routed = |instance| {
            self.snapshots[&service].endpoints.iter().any(|endpoint| endpoint.instance == instance)
        };
        if on.is_some_and(|(instance, _)| !is_routed(instance) && self.in_flight_on(instance) == 0)
        {
            self.report(&service);
        }
    }

    /// Sends a request to the only service, whose instance answers it well or with a 5xx.
    pub fn exchange(&mut self, name: &str, is_success: bool) {
        self.arrive(name);
        let (instance, _) = self.requests[0].on.unwrap();
        self.outcomes
            .push((instance, Outcomes { has_succeeded: is_success, has_failed: !is_success }));
        self.finish(0);
    }

    pub fn finish_in_flight(&mut self) {
        while let Some(index) = self.requests.iter().position(|request| request.on.is_some()) {
            self.finish(index);
        }
    }

    pub fn held(&self) -> usize {
        self.requests.iter().filter(|request| request.on.is_none()).count()
    }

    pub fn in_flight_on(&self, instance: InstanceId) -> u32 {
        self.requests.iter().filter(|request| request.on.is_some_and(|on| on.0 == instance)).count()
            as u32
    }

    fn of(&self, service: &ServiceId) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |request| request.service == *service)
    }

    fn serve(&mut self, service: &ServiceId) {
        let snapshot = self.snapshots[service].clone();
        while let Some(index) = self
            .requests
            .iter()
            .position(|request| request.service == *service && request.on.is_none())
        {
            if snapshot.gate != Gate::Open {
                self.requests.remove(index);
                self.refused.push(snapshot.gate);
                self.unreported.entry(service.clone()).or_default();
                continue;
            }
            let listening = snapshot
                .endpoints
                .iter()
                .map(|endpoint| endpoint.instance)
                .filter(|instance| self.processes.contains_key(instance));
            let with_room = listening
                .filter(|&instance| self.in_flight_on(instance) < share(&snapshot, instance));
            let Some(free) = with_room.min_by_key(|&instance| self.in_flight_on(instance)) else {
                break;
            };
            assert!(
                self.processes[&free].state == InstanceState::Ready
                    && !self.processes[&free].is_frozen
            );
            self.requests[index].on = Some((free, self.now));
        }
    }

    fn report(&mut self, service: &ServiceId) {
        let (ended, integral) = self.unreported.remove(service).unwrap_or_default();
        let busy: BTreeMap<_, _> = self
            .of(service)
            .filter_map(|request| request.on)
            .map(|(on, _)| (on, self.in_flight_on(on)))
            .collect();
        self.up.push_back(Demand {
            service: service.clone(),
            generation: self.snapshots[service].generation,
            requests: self.of(service).count() as u32,
            held: self.of(service).filter(|request| request.on.is_none()).count() as u32,
            at_micros: (self.now - self.epoch).as_micros() as u64,
            request_micros: integral.as_micros() as u64,
            ended: 0,
            ended_micros_ago: ended.map(|at| (self.now - at).as_micros() as u64),
            busy: busy.into_iter().collect(),
            refused: vec![],
            spent: vec![],
            function: None,
            streams: 0,
            streaming: Vec::new(),
            outcomes: std::mem::take(&mut self.outcomes),
            resting: 0,
            port_error: None,
        });
    }

    // Time.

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

fn share(snapshot: &Snapshot, instance: InstanceId) -> u32 {
    snapshot.shares.iter().find(|share| share.instance == instance).map_or(0, |share| share.slots)
}

fn address(instance: InstanceId, process: &Process) -> SocketAddr {
    let ip = Ipv6Addr::from_bits(instance.0.into());
    (ip, process.release.local_port.unwrap_or(1)).into()
}

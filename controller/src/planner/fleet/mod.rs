//! The planner routes each event to the services that it concerns, and knows which must be planned
//! again and when.

mod commands;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use rouse_shared::config::{Limits, Pools, Service};
use rouse_shared::function::Function;
use rouse_shared::link::{Demand, Hello, Holding, Snapshot};
use rouse_shared::name::{ProxyId, ServiceId};

use super::alarm::Alarm;
use super::coordinator::Coordinator;
use super::event::{Action, Event};
use super::model::PersistedState;
use super::proxies::Proxies;
use super::service::{Lifecycle, PlanContext};
use super::status::{Explanation, InstanceCount, ServiceStatus};

/// The map has a fixed seed, so that the same events give the same plans.
type ByName<T> = HashMap<ServiceId, T, FixedState>;

/// Related services settle within a few rounds of plans. This only keeps a mistake from holding up everything else.
const MOST_ROUNDS: usize = 64;

/// An event or a deadline costs one service's plan, and those of its relatives that it concerns, however many
/// services there are.
pub struct Planner {
    services: ByName<Box<Lifecycle>>,
    /// These belong to services that are not configured at present.
    persisted_states: HashMap<ServiceId, PersistedState>,
    limits: Limits,
    drain_limit: Duration,
    proxies: Proxies,
    coordinator: Coordinator,
    /// The coordinator has yet to hear of a change to who depends on whom.
    has_new_relations: bool,
    is_shutting_down: bool,
    is_platform_away: bool,
    notes_states: bool,
    pools: Option<Arc<Pools>>,
    /// A proxy knows these functions, and nothing is needed for them.
    unused_functions: Vec<ServiceId>,
    /// These were decided in the course of a command, and go out with the next plan.
    undelivered: Vec<Action>,
    changed: BTreeSet<ServiceId>,
    deadlines: BTreeSet<(Instant, ServiceId)>,
    deadline_of: ByName<Instant>,
    next_instance: u64,
    last_generation: u64,
    epoch: Instant,
}

impl Planner {
    /// Instances are numbered from `seed`, which must be random for their ids to be unique.
    /// `epoch` is the beginning of 1970 on the clock that `now` is read from.
    pub fn new(
        persisted_states: HashMap<ServiceId, PersistedState>,
        drain_limit: Duration,
        seed: u64,
        epoch: Instant,
        now: Instant,
    ) -> Self {
        let mut coordinator = Coordinator::default();
        coordinator.set_max_starts(Limits::default().max_starts);
        Self {
            services: ByName::default(),
            persisted_states,
            limits: Limits::default(),
            drain_limit,
            proxies: Proxies::alone(now),
            coordinator,
            has_new_relations: false,
            is_shutting_down: false,
            is_platform_away: false,
            notes_states: false,
            pools: None,
            unused_functions: Vec::new(),
            undelivered: Vec::new(),
            changed: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            deadline_of: ByName::default(),
            next_instance: seed,
            last_generation: 0,
            epoch,
        }
    }

    /// Gives the planner the pools' settings. Without them, it knows no functions.
    pub fn with_pools(mut self, pools: Option<Pools>) -> Self {
        self.coordinator
            .set_max_replacements(pools.as_ref().map_or(0, |pools| pools.max_replacements));
        Self { pools: pools.map(Arc::new), ..self }
    }

    /// Makes this an owner that other gateways' proxies report to as well. `has_peers` says that some are known to exist.
    pub fn among_gateways(self, has_peers: bool, now: Instant) -> Self {
        Self { proxies: Proxies::among_gateways(has_peers, now), ..self }
    }

    /// Has each change of a service's state noted.
    pub fn noting_states(self) -> Self {
        Self { notes_states: true, ..self }
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Configured(limits, services) => self.configure(limits, services),
            Event::Added(spec) => self.configure_one(*spec),
            Event::Removed(id) => {
                self.has_new_relations |= self.has_split(&id);
                self.change(&id, Lifecycle::remove);
            }
            Event::Found(function) => self.add_function(&function),
            Event::Adopted(adopted) => {
                self.proxies.expect_unnamed(now);
                if !self.services.contains_key(&adopted.service) {
                    self.add(Service::unconfigured(adopted.service.clone())).remove();
                }
                self.change(&adopted.service, |service| service.adopt(&adopted, now));
            }
            Event::Appeared(appeared) => {
                self.change(&appeared.service, |service| service.take_in(&appeared, now));
            }
            Event::InUse(id, user) => {
                self.change(&id, |service| service.set_direct_user(user, now))
            }
            Event::Bypassed(id, cause) => {
                self.change(&id, |service| service.set_bypass(cause, now))
            }
            Event::PlatformAway(is_away) => {
                self.is_platform_away = is_away;
                self.replan_all();
            }
            Event::Observed(id, instance, observation) => {
                self.change(&id, |service| service.observe(instance, observation, now));
            }
            Event::Demand(proxy, demand) => self.on_demand(proxy, demand, now),
            Event::Measured(id, usage) => {
                self.change(&id, |service| service.on_usage(Some(&usage), now))
            }
            Event::Unmeasurable(id) => self.change(&id, |service| service.on_usage(None, now)),
            Event::BusyAnswered(id, is_busy) => {
                self.change(&id, |service| service.on_busy_answer(is_busy, now))
            }
            Event::ClockSet(epoch) => {
                self.epoch = epoch;
                self.replan_all();
            }
            Event::Allowed(id, allowance) => {
                self.change(&id, |service| service.on_allowance(allowance))
            }
            Event::LastLines(id, lines) => self.change(&id, |service| service.on_last_lines(lines)),
            Event::ShuttingDown => {
                self.is_shutting_down = true;
                self.replan_all();
            }
            Event::ProxyJoined { hello, is_relayed } => {
                self.on_proxy_joined(&hello, is_relayed, now)
            }
            Event::ProxyDraining(proxy) => {
                self.proxies.drain(proxy);
                self.replan_all();
            }
            Event::ProxyLost(proxy) => {
                self.proxies.lose(proxy, now);
                self.change_all(|service| service.on_proxy_lost(proxy, now));
            }
            Event::ProxyLeft(proxy) => {
                self.proxies.forget(proxy, now);
                self.change_all(|service| service.on_proxy_lost(proxy, now));
            }
        }
    }

    pub fn plan(&mut self, now: Instant) -> Vec<Action> {
        let has_expired = self.proxies.expire(now);
        if has_expired {
            self.replan_all();
        }
        let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
        self.changed.extend(due.map(|(_, id)| id.clone()));
        let unused = self.unused_functions.drain(..).filter(|id| !self.services.contains_key(id));
        let mut actions: Vec<Action> =
            self.undelivered.drain(..).chain(unused.map(Action::Forget)).collect();
        self.settle(now, &mut actions);
        while let Some(unblocked) = self.coordinator.unblock_next(now) {
            self.changed.extend(unblocked);
            self.settle(now, &mut actions);
        }
        actions
    }

    /// Plans the services that have changed, and then those whose directives that changes, until none is left.
    fn settle(&mut self, now: Instant, actions: &mut Vec<Action>) {
        for _ in 0..MOST_ROUNDS {
            if std::mem::take(&mut self.has_new_relations) {
                let specs = self.services.values().map(|service| service.spec());
                let needs_of = |id: &ServiceId| {
                    self.services.get(id).map(|service| service.needs().clone()).unwrap_or_default()
                };
                self.changed.extend(self.coordinator.relate(specs, needs_of));
            }
            self.changed.extend(self.coordinator.redirect(now));
            if self.changed.is_empty() {
                return;
            }
            // Removed services go last, so that a host that has moved is never without an owner.
            let changed = std::mem::take(&mut self.changed).into_iter();
            let (removed, others): (Vec<_>, Vec<_>) = changed
                .partition(|id| self.services.get(id).is_some_and(|service| service.is_removed()));
            let earlier = actions.len();
            for id in &others {
                self.plan_service(id, now, actions);
            }
            join_snapshots(&mut actions[earlier..]);
            for id in &removed {
                self.plan_service(id, now, actions);
            }
        }
        debug_assert!(false, "the plans do not settle");
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines
            .first()
            .map(|(deadline, _)| *deadline)
            .into_iter()
            .chain(self.proxies.next_deadline())
            .min()
    }

    /// Returns every proxy that may be serving.
    pub fn roster(&self) -> BTreeSet<ProxyId> {
        self.proxies.roster()
    }

    /// Says whether other gateways have been serving, and may still be.
    pub fn has_peers(&self) -> bool {
        self.proxies.has_peers()
    }

    /// Returns the beginning of 1970, on the clock that `now` is read from.
    pub fn epoch(&self) -> Instant {
        self.epoch
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Returns what has been published, for a proxy that has just connected.
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.services.values().filter_map(|service| service.published())
    }

    pub fn status(&self, id: &ServiceId, now: Instant) -> Option<ServiceStatus<'_>> {
        self.services.get(id).map(|service| self.status_of(service, now))
    }

    pub fn explain(&self, id: &ServiceId, now: Instant) -> Option<Explanation<'_>> {
        self.services.get(id).map(|service| service.explain(self.status_of(service, now)))
    }

    pub fn spec(&self, id: &ServiceId) -> Option<&Service> {
        self.services.get(id).map(|service| service.spec())
    }

    /// Returns the settings of every service, in no order.
    pub fn specs(&self) -> impl Iterator<Item = &Service> {
        self.services.values().map(|service| service.spec())
    }

    pub fn instance_count(&self, id: &ServiceId) -> Option<InstanceCount> {
        self.services.get(id).map(|service| service.instance_count())
    }

    /// Returns the status of every service, in no order.
    pub fn statuses(&self, now: Instant) -> impl Iterator<Item = ServiceStatus<'_>> {
        self.services.values().map(move |service| self.status_of(service, now))
    }

    /// Returns all that is joined to a service by dependencies and groups, with dependencies first.
    pub fn relatives(&self, id: &ServiceId) -> impl Iterator<Item = &ServiceId> {
        self.coordinator.relatives(id)
    }

    fn status_of<'a>(&self, service: &'a Lifecycle, now: Instant) -> ServiceStatus<'a> {
        ServiceStatus {
            kept_awake_by: self.coordinator.keepers(&service.spec().id),
            ..service.status(now)
        }
    }

    fn on_demand(&mut self, proxy: ProxyId, demand: Demand, now: Instant) {
        let id = demand.service.clone();
        if !self.services.contains_key(&id)
            && let Some(function) = &demand.function
        {
            if demand.requests > 0 {
                self.add_function(function);
            } else {
                self.unused_functions.push(id.clone());
            }
        }
        self.change(&id, |service| service.on_demand(proxy, demand, now));
    }

    fn on_proxy_joined(&mut self, hello: &Hello, is_relayed: bool, now: Instant) {
        self.proxies.join(hello, is_relayed, now);
        let mut holdings: HashMap<&ServiceId, Vec<&Holding>> = HashMap::new();
        for holding in &hello.holdings {
            holdings.entry(&holding.service).or_default().push(holding);
        }
        self.change_all(|service| {
            let own = holdings.get(&service.spec().id).map_or(&[][..], Vec::as_slice);
            service.on_proxy_joined(hello, own, now);
        });
    }

    fn configure(&mut self, limits: Limits, specs: Vec<Service>) {
        self.limits = limits;
        self.has_new_relations = true;
        self.coordinator.set_max_starts(limits.max_starts);
        let configured: HashSet<&ServiceId> = specs.iter().map(|spec| &spec.id).collect();
        for (id, service) in &mut self.services {
            if !id.is_function() && !configured.contains(id) {
                service.remove();
                self.changed.insert(id.clone());
            }
        }
        for spec in specs {
            self.configure_one(spec);
        }
    }

    fn configure_one(&mut self, spec: Service) {
        let was_related = self.coordinator.is_related(&spec.id) || self.has_split(&spec.id);
        self.has_new_relations |=
            was_related || spec.names_others() || spec.sides().next().is_some();
        match self.services.get_mut(&spec.id) {
            Some(service) if *service.spec() == spec && !service.is_removed() => {}
            Some(service) => {
                self.changed.insert(spec.id.clone());
                service.configure(spec);
            }
            None => {
                self.add(spec);
            }
        }
    }

    /// A split changes how its sides follow their groups, even if the service that has it is in none.
    fn has_split(&self, id: &ServiceId) -> bool {
        self.services.get(id).is_some_and(|service| service.spec().sides().next().is_some())
    }

    fn add_function(&mut self, function: &Function) {
        if let Some(pools) = self.pools.clone()
            && !self.services.contains_key(&function.id())
        {
            self.add(pools.service(function)).make_function(pools);
        }
    }

    fn add(&mut self, spec: Service) -> &mut Lifecycle {
        let persisted = self.persisted_states.remove(&spec.id).unwrap_or_default();
        self.changed.insert(spec.id.clone());
        self.services
            .entry(spec.id.clone())
            .or_insert(Box::new(Lifecycle::new(spec, persisted, self.epoch)))
    }

    /// Changes a service, if there is one of that name, and has it planned again.
    fn change(&mut self, id: &ServiceId, change: impl FnOnce(&mut Lifecycle)) {
        if let Some(service) = self.services.get_mut(id) {
            self.changed.insert(id.clone());
            change(service);
        }
    }

    fn change_all(&mut self, change: impl Fn(&mut Lifecycle)) {
        for service in self.services.values_mut() {
            change(service);
        }
        self.replan_all();
    }

    fn replan_all(&mut self) {
        self.changed.extend(self.services.keys().cloned());
    }

    fn plan_service(&mut self, id: &ServiceId, now: Instant, actions: &mut Vec<Action>) {
        let Some(service) = self.services.get_mut(id) else { return };
        let mut context = PlanContext {
            alarm: Alarm::at(now),
            proxies: &self.proxies,
            directives: self.coordinator.directives(id),
            next_instance: &mut self.next_instance,
            last_generation: &mut self.last_generation,
            drain_limit: self.drain_limit,
            epoch: self.epoch,
            is_shutting_down: self.is_shutting_down,
            is_platform_away: self.is_platform_away,
        };
        service.plan(&mut context, actions);
        self.coordinator.update(id, service.needs());
        if !id.is_function() {
            self.coordinator.note_work(id, service.is_at_work());
            let note = self.notes_states.then(|| service.take_new_state(&mut context.alarm));
            actions.extend(note.flatten().map(|note| Action::Note(id.clone(), note)));
        }

        if let Some(old) = self.deadline_of.remove(id) {
            self.deadlines.remove(&(old, id.clone()));
        }
        if service.has_ended(&mut context.alarm) {
            self.forget(id, actions);
        } else if let Some(next) = context.alarm.next {
            self.deadline_of.insert(id.clone(), next);
            self.deadlines.insert((next, id.clone()));
        }
    }

    fn forget(&mut self, id: &ServiceId, actions: &mut Vec<Action>) {
        let Some(service) = self.services.remove(id) else { return };
        self.has_new_relations |= self.coordinator.is_related(id);
        self.coordinator.note_work(id, false);
        let persisted = service.persisted().after_removal();
        if !id.is_function() {
            actions.push(Action::Persist(id.clone(), persisted.clone()));
        }
        actions.push(Action::Forget(id.clone()));
        if persisted.stopped {
            self.persisted_states.insert(id.clone(), persisted);
        }
        if self.services.len() < self.services.capacity() / 8 {
            self.services.shrink_to_fit();
            self.deadline_of.shrink_to_fit();
        }
    }
}

/// Marks the snapshots among these actions as one change, whose routes a proxy puts into force together.
fn join_snapshots(actions: &mut [Action]) {
    let snapshots = actions.iter_mut().filter_map(|action| match action {
        Action::Publish(snapshot) => Some(snapshot),
        _ => None,
    });
    for snapshot in snapshots.rev().skip(1) {
        snapshot.is_followed = true;
    }
}

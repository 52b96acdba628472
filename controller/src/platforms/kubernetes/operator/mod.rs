//! The one task that owns what is known of the cluster. It never waits for the API server.

mod actions;
mod enrolment;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::{Config, Server, Workload};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

pub use actions::Request;

use super::api::{Fault, Kind};
use super::cache::Cache;
use super::inventory::Outcome;
use super::keeper::Verdict;
use super::notices::{Notice, Notices};
use super::opt_in::OptIns;
use super::render::label;
use super::services::Services;
use super::state::{self, State};
use super::target::Groundwork;
use super::watch::{News, Source};
use super::{Home, Reach};
use crate::allocator::Party;
use crate::planner::{Adopted, Event, Memory, Observation};
use crate::platform::Confirmation;
use crate::timer;

pub enum Input {
    Configured(Box<Config>),
    Request(Request),
    Confirm(ServiceId, Confirmation),
    News(Source, News),
    Verdict(InstanceId, Verdict),
    /// This answers a target's write.
    Written(Workload, Result<Option<(u32, u64)>, Fault>),
    /// The inventory has finished its work on a name.
    Stocked(String, Outcome),
    /// This is answered when nothing is left to store.
    Finish(oneshot::Sender<()>),
}

pub struct Operator {
    reach: Reach,
    server: Server,
    watch_namespaces: Vec<String>,
    cache: Cache,
    services: Services,
    opt_ins: OptIns,
    notices: Notices,
    workload_of: HashMap<InstanceId, Workload>,
    deadlines: BTreeSet<(Instant, Workload)>,
    /// This says why a service is waking, until the start that follows.
    waking: Option<Notice>,
    confirmations: Vec<(String, Confirmation)>,
    finishing: Option<oneshot::Sender<()>>,
}

impl Operator {
    pub fn new(
        reach: Reach,
        home: Home,
        server: Server,
        watch_namespaces: Vec<String>,
        config: Config,
        stored: HashMap<ServiceId, State>,
    ) -> Self {
        let earlier = stored.values().filter_map(|state| state.opt_in.clone());
        let earlier =
            earlier.filter(|(workload, _)| watch_namespaces.contains(&workload.namespace));
        let opt_ins = OptIns::new(&config, &server, earlier);
        let mut operator = Self {
            notices: Notices::start(reach.clone()),
            services: Services::new(home, reach.clone()),
            cache: Cache::default(),
            workload_of: HashMap::new(),
            deadlines: BTreeSet::new(),
            waking: None,
            confirmations: Vec::new(),
            finishing: None,
            reach,
            server,
            watch_namespaces,
            opt_ins,
        };
        let in_files =
            config.services.iter().chain(operator.opt_ins.accepted().map(|(.., service)| service));
        let configured: HashSet<ServiceId> = in_files.map(|service| service.id.clone()).collect();
        for (service, mut state) in stored {
            if !configured.contains(&service) {
                state.memory = state.memory.after_removal();
            }
            operator.services.change(&service, |record| record.state = state);
        }
        operator.configure(config);
        operator
    }

    pub fn memories(&self) -> HashMap<ServiceId, Memory> {
        self.services
            .records()
            .map(|(id, record)| (id.clone(), record.state.memory.clone()))
            .collect()
    }

    /// Nothing is written, and the planner is told nothing, until all that runs has been seen.
    pub async fn run(
        mut self,
        mut inputs: mpsc::UnboundedReceiver<Input>,
        started: oneshot::Sender<()>,
    ) {
        let home = self.services.home.namespace.clone();
        let is_needed_by_all =
            |source: &Source| source.namespace == home && source.kind != Kind::StatefulSet;
        while !self.cache.has_heard_from_all(is_needed_by_all) {
            let Some(input) = inputs.recv().await else { return };
            self.handle(input);
        }
        self.settle();
        let _ = started.send(());
        let mut batch = Vec::new();
        loop {
            let soonest = self.deadlines.first().map(|(at, _)| *at);
            let deadline = soonest.into_iter().chain(self.services.inventory.next_deadline()).min();
            timer::receive(&mut inputs, &mut batch, 1024, deadline).await;
            for input in batch.drain(..) {
                self.handle(input);
            }
            self.settle();
        }
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Configured(config) => self.reconfigure(*config),
            Input::Request(request) => self.carry_out(request),
            Input::Confirm(service, answer) => {
                self.confirmations.push((state::name(&self.services.home, &service), answer))
            }
            Input::News(source, news) => {
                if source.namespace == self.services.home.namespace {
                    self.services.inventory.hear(source.kind, &news);
                }
                if self.cache.hear(&source, news) {
                    let all = self.services.targets.keys().chain(self.cache.workloads());
                    let concerned: Vec<_> = all
                        .filter(|workload| workload.namespace == source.namespace)
                        .cloned()
                        .collect();
                    self.cache.changed.extend(concerned);
                }
            }
            Input::Verdict(instance, verdict) => {
                if let Some(target) = self.target_of(instance) {
                    target.on_health_report(instance, verdict);
                }
            }
            Input::Written(workload, outcome) => {
                let notice = self
                    .services
                    .targets
                    .get_mut(&workload)
                    .and_then(|target| target.written(outcome));
                if let Some(notice) = notice {
                    self.record(&workload, notice);
                }
                self.services.changed.insert(workload);
            }
            Input::Stocked(name, outcome) => {
                self.services.inventory.finish(&name, outcome);
                self.services.changed.insert(self.services.home.workload(name));
            }
            Input::Finish(done) => self.finishing = Some(done),
        }
    }

    /// Acts on everything that has been handled.
    fn settle(&mut self) {
        while !self.cache.changed.is_empty() {
            // Of those that claim a host at once, the older workload is first.
            let mut changed = Vec::from_iter(std::mem::take(&mut self.cache.changed));
            changed.sort_by_cached_key(|workload| {
                (self.cache.workload(workload).map(|seen| seen.created.clone()), workload.clone())
            });
            for workload in changed {
                self.review(workload);
            }
        }
        while self.deadlines.first().is_some_and(|(at, _)| *at <= Instant::now()) {
            self.services.changed.extend(self.deadlines.pop_first().map(|(_, workload)| workload));
        }
        for workload in &std::mem::take(&mut self.services.changed) {
            self.settle_target(workload);
        }
        self.describe_services();
        self.tell_planner();

        let Services { inventory, home, .. } = &mut self.services;
        for (name, _) in &self.confirmations {
            inventory.hurry(name, home, &self.reach);
        }
        inventory.work(home, &self.reach);
        let is_answerable = |(name, _): &mut (String, _)| {
            inventory.is_settled(name) || inventory.fault(name).is_some()
        };
        for (name, answer) in self.confirmations.extract_if(.., is_answerable) {
            let _ = answer
                .send(inventory.fault(&name).map_or(Ok(()), |fault| Err(fault.message.clone())));
        }
        // Dropping the sender answers it.
        if inventory.is_idle() {
            self.finishing = None;
        }
    }

    fn settle_target(&mut self, workload: &Workload) {
        let Services { targets, inventory, home, events, .. } = &mut self.services;
        let Some(target) = targets.get_mut(workload) else { return };
        if target.is_owned && !target.is_empty() {
            inventory.hurry(&workload.name, home, &self.reach);
        }
        let groundwork = match target.is_owned && !inventory.is_settled(&workload.name) {
            true => Groundwork::Pending(inventory.fault(&workload.name)),
            false => Groundwork::Done,
        };
        self.deadlines.remove(&(target.deadline.unwrap_or_else(Instant::now), workload.clone()));
        let told = events.len();
        target.settle(self.cache.about(workload), groundwork, &self.notices, events);
        for event in &events[told..] {
            if let Event::Adopted(Adopted { instance, .. })
            | Event::Observed(_, _, Observation::ReplacedBy(instance)) = event
            {
                self.workload_of.insert(*instance, workload.clone());
            }
        }
        if target.is_retired && target.is_empty() {
            return self.services.remove(workload);
        }
        if let Some(deadline) = target.deadline {
            self.deadlines.insert((deadline, workload.clone()));
        }
    }

    fn describe_services(&mut self) {
        for service in std::mem::take(&mut self.services.reshaped) {
            let template = self.services.measure_of(&service).and_then(|(workload, target)| {
                let template = self.cache.workload(workload)?.template.clone()?;
                Some(if target.is_owned {
                    Arc::new(template.without_selecting(label::RELEASE))
                } else {
                    template
                })
            });
            self.reach.allotter.describe(Party::Service(service), template);
        }
    }

    fn tell_planner(&mut self) {
        for event in &self.services.events {
            if let Event::Observed(_, instance, Observation::Gone) = event {
                self.workload_of.remove(instance);
            }
        }
        self.reach.inbox.send_all(std::mem::take(&mut self.services.events));
    }

    fn record(&self, workload: &Workload, notice: Notice) {
        if let Some(seen) = self.cache.workload(workload) {
            self.notices.record(workload, seen, notice);
        }
    }
}

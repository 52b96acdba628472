//! This is the one task that owns what is known of the cluster. It never waits for the API server.

mod actions;
mod borrowing;
mod registration;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::{Config, Server, Service, Workload};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::Instant;

pub use actions::OperatorRequest;

use super::api::{ApiError, Kind};
use super::borrowed::{GatewayPorts, WritesDone};
use super::cache::Cache;
use super::inventory::ApplyOutcome;
use super::lease::RESTORED;
use super::monitor::HealthReport;
use super::notices::{Notice, Notices};
use super::opt_in::OptIns;
use super::render::label;
use super::services::Services;
use super::state::{self, StoredService};
use super::target::Prerequisites;
use super::watch::{WatchEvent, WatchSource};
use super::{Handles, InstallationInfo};
use crate::allocator::Consumer;
use crate::planner::{Adopted, Event, Observation, PersistedState};
use crate::platform::Confirmation;
use crate::timer;
use borrowing::Borrowing;

/// The installation's own objects are of these kinds.
const OWN_KINDS: [Kind; 4] = [Kind::ConfigMap, Kind::NetworkPolicy, Kind::Deployment, Kind::Pod];
/// So many borrowed workloads are written to at once, so that a thousand leave the API server room for wakes.
const MOST_WRITERS: usize = 16;

pub enum OperatorInput {
    Configured(Box<Config>),
    Request(OperatorRequest),
    Confirm(ServiceId, Confirmation),
    WatchEvent(WatchSource, WatchEvent),
    HealthReport(InstanceId, HealthReport),
    /// This answers a target's write.
    Written(Workload, Result<Option<(u32, u64)>, ApiError>),
    /// The inventory has finished its work on a name.
    Applied(String, ApplyOutcome),
    WritesDone(Workload, WritesDone),
    /// The Services of a workload that is being given back no longer lead to the gateway.
    Released(Workload),
    GivenBack(Workload),
    /// This is answered when nothing is left to store.
    Finish(oneshot::Sender<()>),
}

pub struct Operator {
    handles: Handles,
    server: Server,
    cache: Cache,
    services: Services,
    opt_ins: OptIns,
    /// These are the services of the files that are not someone else's workload.
    own_services: Vec<Service>,
    borrowings: BTreeMap<Workload, Borrowing>,
    gateway_ports: GatewayPorts,
    writer_turns: Arc<Semaphore>,
    /// These borrowed workloads have to be reviewed then.
    reviews: BTreeSet<(Instant, Workload)>,
    /// These wait to write until their state, of this name, has been stored.
    awaiting_state: HashMap<String, Workload>,
    /// The planner has yet to be sent the whole list of services, and is told of no single one until then.
    is_catalog_due: bool,
    /// `rouse restore` has marked the Lease.
    is_restoring: bool,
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
        handles: Handles,
        install: InstallationInfo,
        server: Server,
        config: Config,
        stored: HashMap<ServiceId, StoredService>,
    ) -> Self {
        let earlier = stored.values().filter_map(|state| state.opt_in.clone());
        let earlier = earlier.filter(|(workload, _)| {
            install.namespace_selector.is_some()
                || install.watch_namespaces.contains(&workload.namespace)
        });
        let opt_ins = OptIns::new(&config, &server, earlier);
        let mut operator = Self {
            notices: Notices::start(handles.clone()),
            cache: Cache::new(install.clone()),
            services: Services::new(install, handles.clone()),
            own_services: Vec::new(),
            borrowings: BTreeMap::new(),
            gateway_ports: GatewayPorts::default(),
            writer_turns: Arc::new(Semaphore::new(MOST_WRITERS)),
            reviews: BTreeSet::new(),
            awaiting_state: HashMap::new(),
            is_catalog_due: true,
            is_restoring: false,
            workload_of: HashMap::new(),
            deadlines: BTreeSet::new(),
            waking: None,
            confirmations: Vec::new(),
            finishing: None,
            handles,
            server,
            opt_ins,
        };
        let in_files = config
            .services
            .iter()
            .chain(operator.opt_ins.accepted().map(|(.., annotated)| &annotated.service));
        let configured: HashSet<ServiceId> = in_files.map(|service| service.id.clone()).collect();
        for (service, mut state) in stored {
            if !configured.contains(&service) {
                state.persisted = state.persisted.after_removal();
            }
            for record in &state.borrowed {
                operator.take_over(&service, record.clone());
            }
            operator.services.change(&service, |record| record.state = state);
        }
        operator.configure(config);
        operator
    }

    pub fn persisted_states(&self) -> HashMap<ServiceId, PersistedState> {
        self.services
            .records()
            .map(|(id, record)| (id.clone(), record.state.persisted.clone()))
            .collect()
    }

    /// Nothing is written, and the planner is told nothing, until all that runs has been seen.
    pub async fn run(
        mut self,
        mut inputs: mpsc::UnboundedReceiver<OperatorInput>,
        started: oneshot::Sender<()>,
    ) {
        let install = self.services.install.namespace.clone();
        let is_needed_by_all =
            |source: &WatchSource| source.namespace == install && OWN_KINDS.contains(&source.kind);
        while !self.cache.is_synced(is_needed_by_all) {
            let Some(input) = inputs.recv().await else { return };
            self.handle(input);
        }
        self.settle();
        let _ = started.send(());
        let mut batch = Vec::new();
        let mut term = self.handles.api.term.clone();
        loop {
            let soonest = [self.deadlines.first(), self.reviews.first()]
                .into_iter()
                .flatten()
                .map(|(at, _)| *at);
            let deadline = soonest.chain(self.services.inventory.next_deadline()).min();
            tokio::select! {
                () = timer::receive(&mut inputs, &mut batch, 1024, deadline) => {}
                Ok(_) = term.wait_for(|term| term.is_restored != self.is_restoring) => {}
            }
            for input in batch.drain(..) {
                self.handle(input);
            }
            self.settle();
        }
    }

    fn handle(&mut self, input: OperatorInput) {
        match input {
            OperatorInput::Configured(config) => self.reconfigure(*config),
            OperatorInput::Request(request) => self.carry_out(request),
            OperatorInput::Confirm(service, answer) => {
                self.confirmations.push((state::name(&self.services.install, &service), answer))
            }
            OperatorInput::WatchEvent(source, watch_event) => {
                if source.namespace == self.services.install.namespace {
                    self.services.inventory.on_watch_event(source.kind, &watch_event);
                }
                self.cache.on_watch_event(&source, watch_event);
            }
            OperatorInput::HealthReport(instance, health) => {
                if let Some(target) = self.target_of(instance) {
                    target.on_health_report(instance, health);
                }
            }
            OperatorInput::Written(workload, outcome) => {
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
            OperatorInput::Applied(name, outcome) => {
                self.services.inventory.finish(&name, outcome);
                self.cache.mark_changed(self.awaiting_state.remove(&name));
                self.services.changed.insert(self.services.install.workload(name));
            }
            OperatorInput::WritesDone(workload, outcome) => {
                if let Some(borrowing) = self.borrowings.get_mut(&workload) {
                    borrowing.borrowed.writer.finish(outcome, Instant::now());
                    self.cache.mark_changed([workload]);
                }
            }
            OperatorInput::Released(workload) => self.on_released(workload),
            OperatorInput::GivenBack(workload) => self.on_given_back(workload),
            OperatorInput::Finish(done) => self.finishing = Some(done),
        }
    }

    /// Acts on everything that has been handled.
    fn settle(&mut self) {
        self.follow_restoring();
        while self.reviews.first().is_some_and(|(at, _)| *at <= Instant::now()) {
            self.cache.mark_changed(self.reviews.pop_first().map(|(_, workload)| workload));
        }
        loop {
            // Of those that claim a host at once, the older workload is first.
            let changed =
                self.cache.take_changed(self.services.targets.keys().chain(self.borrowings.keys()));
            if changed.is_empty() {
                break;
            }
            for workload in changed {
                self.review(workload);
            }
        }
        self.send_catalog();
        while self.deadlines.first().is_some_and(|(at, _)| *at <= Instant::now()) {
            self.services.changed.extend(self.deadlines.pop_first().map(|(_, workload)| workload));
        }
        for workload in &std::mem::take(&mut self.services.changed) {
            self.settle_target(workload);
            self.services.pin_image(workload);
        }
        self.describe_services();
        self.report_to_planner();

        let Services { inventory, install, .. } = &mut self.services;
        for (name, _) in &self.confirmations {
            inventory.apply_now(name, install, &self.handles);
        }
        inventory.work(install, &self.handles);
        let is_answerable = |(name, _): &mut (String, _)| {
            inventory.is_paused || inventory.is_settled(name) || inventory.api_error(name).is_some()
        };
        for (name, answer) in self.confirmations.extract_if(.., is_answerable) {
            let failure = match inventory.api_error(&name) {
                Some(api_error) => Some(api_error.message.clone()),
                None => {
                    inventory.is_paused.then(|| "nothing is stored after `rouse restore`".into())
                }
            };
            let _ = answer.send(failure.map_or(Ok(()), Err));
        }
        // Dropping the sender answers it.
        if inventory.is_idle() {
            self.finishing = None;
        }
    }

    fn follow_restoring(&mut self) {
        let is_restoring = self.handles.api.term.borrow().is_restored;
        if std::mem::replace(&mut self.is_restoring, is_restoring) == is_restoring {
            return;
        }
        let InstallationInfo { namespace, installation, .. } = &self.services.install;
        let warning = format!(
            "`rouse restore` has given everything back, so nothing sleeps and nothing is made; uninstall Rouse, \
             or run `kubectl --namespace {namespace} annotate lease {installation} {RESTORED}-`"
        );
        self.handles.warnings.set(None, "restored", is_restoring.then_some(warning));
        self.services.inventory.is_paused = is_restoring;
        self.cache.mark_namespace_changed("");
    }

    fn settle_target(&mut self, workload: &Workload) {
        let Services { targets, inventory, install, events, .. } = &mut self.services;
        let Some(target) = targets.get_mut(workload) else { return };
        if target.is_owned && !target.is_empty() {
            inventory.apply_now(&workload.name, install, &self.handles);
        }
        if let Some(borrowing) = self.borrowings.get(workload) {
            target.rights = borrowing.borrowed.rights();
        }
        let prerequisites = match target.is_owned && !inventory.is_settled(&workload.name) {
            true => Prerequisites::Pending(inventory.api_error(&workload.name)),
            false => Prerequisites::Done,
        };
        self.deadlines.remove(&(target.deadline.unwrap_or_else(Instant::now), workload.clone()));
        let told = events.len();
        target.settle(self.cache.about(workload), prerequisites, &self.notices, events);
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
            let template =
                self.services.workload_for_sizing(&service).and_then(|(workload, target)| {
                    let template = self.cache.workload(workload)?.template.clone()?;
                    Some(if target.is_owned {
                        Arc::new(template.without_selecting(label::RELEASE))
                    } else {
                        template
                    })
                });
            self.handles.allocator.describe(Consumer::Service(service), template);
        }
    }

    fn report_to_planner(&mut self) {
        for event in &self.services.events {
            if let Event::Observed(_, instance, Observation::Gone) = event {
                self.workload_of.remove(instance);
            }
        }
        self.handles.inbox.send_all(std::mem::take(&mut self.services.events));
    }

    fn record(&self, workload: &Workload, notice: Notice) {
        if let Some(observed) = self.cache.workload(workload) {
            self.notices.record(workload, observed, notice);
        }
    }
}

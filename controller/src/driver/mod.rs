//! This is the one task that owns the planner. It feeds it, gives it the time, and routes each of
//! its actions to the proxies, the allocator, the pools' broker or a part of the platform. It never
//! blocks.

mod handle;
mod history_schedule;
mod notes;
mod proxies;
mod refusals;

use std::collections::BTreeMap;
use std::time::Instant;

use rouse_shared::config::Problem;
use rouse_shared::link::{Down, Hello, Up};
use rouse_shared::name::ServiceId;
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

pub use handle::{DriverHandle, DriverInput};
pub use proxies::LinkId;

use crate::allocator::{Allocator, Changes};
use crate::api::{PoolStatus, Refusals, ServiceStatus};
use crate::history::History;
use crate::metrics::Metrics;
use crate::planner::{Action, Command, CommandError, Event, Observation, Planner};
use crate::platform::{Confirmation, Inbox, Parts, Report, probe};
use crate::pools::{Broker, PoolCommand};
use crate::timer;
use crate::warnings::Warnings;
use history_schedule::HistorySchedule;
use proxies::{LinkedProxies, ProxyLink};
use refusals::RefusalLog;

/// The driver plans after at most this many inputs.
const MOST_PER_PLAN: usize = 256;

pub struct Driver {
    planner: Planner,
    broker: Broker,
    platform: Parts,
    /// What the driver finds out by itself comes back through this, like a platform's reports.
    inbox: Inbox,
    allocator: Allocator,
    proxies: LinkedProxies,
    pool_ceilings: BTreeMap<String, u32>,
    config_errors: Vec<Problem>,
    history: History,
    history_schedule: HistorySchedule,
    refusals: RefusalLog,
    metrics: Metrics,
    warnings: Warnings,
}

/// Returns the time on Tokio's clock, which a simulation can pause.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl Driver {
    pub(crate) fn new(
        planner: Planner,
        broker: Broker,
        mut platform: Parts,
        inbox: Inbox,
        allocator: Allocator,
        metrics: Metrics,
        warnings: Warnings,
    ) -> Self {
        let mut history = History::new(planner.epoch(), now());
        if let Some(document) = platform.history.take() {
            history.restore(&document);
        }
        Self {
            history,
            history_schedule: HistorySchedule::new(platform.store.history_delay()),
            planner,
            broker,
            platform,
            inbox,
            allocator,
            proxies: LinkedProxies::default(),
            pool_ceilings: BTreeMap::new(),
            config_errors: Vec::new(),
            refusals: RefusalLog::default(),
            metrics,
            warnings,
        }
    }

    /// Runs until it is dropped, which can only happen with every plan carried out. It keeps `has_peers` up to date.
    pub(crate) async fn run(
        &mut self,
        mut inputs: mpsc::UnboundedReceiver<DriverInput>,
        has_peers: watch::Sender<bool>,
    ) {
        let mut batch = Vec::new();
        loop {
            self.act();
            if *has_peers.borrow() != self.planner.has_peers() {
                has_peers.send_replace(self.planner.has_peers());
            }
            self.save_history_if_due(now());
            let deadlines = [
                self.planner.next_deadline(),
                self.broker.next_deadline(),
                self.history_schedule.due(),
            ];
            let deadline = deadlines.into_iter().flatten().min();
            timer::receive(&mut inputs, &mut batch, MOST_PER_PLAN, deadline.map(Into::into)).await;
            for input in batch.drain(..) {
                self.handle(input);
            }
        }
    }

    /// Hands the platform the last of the history. The controller is about to exit.
    pub(crate) fn close(mut self) {
        self.history.close(now());
        if self.history.has_unsaved_changes() && self.platform.store.history_delay().is_some() {
            self.save_history();
        }
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub(crate) fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    pub(crate) fn history(&self) -> &History {
        &self.history
    }

    /// Says why the files on disk are not the configuration in force.
    pub fn config_errors(&self) -> &[Problem] {
        &self.config_errors
    }

    pub fn refusals(&self) -> impl Iterator<Item = Refusals> {
        self.refusals.list(now())
    }

    pub fn with_refusals(&self, service: ServiceStatus) -> ServiceStatus {
        ServiceStatus { refusals: self.refusals.about(&service.name, now()), ..service }
    }

    /// Returns how many proxies are connected and know every service.
    pub fn proxies(&self) -> usize {
        self.proxies.synced()
    }

    pub fn pools(&self) -> Vec<PoolStatus> {
        let with_ceiling = |pool: PoolStatus| PoolStatus {
            ceiling: self.pool_ceilings.get(&pool.name).copied(),
            ..pool
        };
        self.broker.statuses().map(with_ceiling).collect()
    }

    /// Carries out an operator's command. `stored` is answered if the command has to outlast the controller.
    pub fn command(
        &mut self,
        service: &ServiceId,
        command: Command,
        stored: Confirmation,
    ) -> Result<(), CommandError> {
        self.planner.command(service, command, now())?;
        self.history.record_command(service, command, now());
        self.act();
        if matches!(command, Command::Stop | Command::Resume) {
            self.platform.store.confirm(service.clone(), stored);
        }
        Ok(())
    }

    /// Has services that depend on others stop as soon as their requests have ended.
    pub fn begin_shutdown(&mut self) {
        self.planner.handle(Event::ShuttingDown, now());
        self.act();
    }

    fn save_history_if_due(&mut self, now: Instant) {
        if self.history.has_unsaved_changes() {
            self.history_schedule.note_change(now);
        }
        if self.history_schedule.due().is_some_and(|due| due <= now) {
            self.save_history();
        }
    }

    fn save_history(&mut self) {
        let document = self.history.save(|service| self.planner.spec(service).is_some());
        self.history_schedule.note_save(document.as_ref().map_or(0, String::len));
        match document {
            Ok(document) => self.platform.store.save_history(document),
            Err(error) => warn!(%error, "cannot encode the history"),
        }
    }

    fn handle(&mut self, input: DriverInput) {
        let now = now();
        match input {
            DriverInput::Reports(reports) => {
                for report in reports {
                    match report {
                        Report::Event(event) => self.broker.on_event(event, now),
                        Report::Pool(report) => self.broker.on_report(report, now),
                    }
                }
                self.pass_on_events(now);
            }
            DriverInput::Allocated(changes) => self.on_allocation(changes, now),
            DriverInput::Reloaded(config) => self.platform.discovery.configure(*config),
            DriverInput::ConfigErrors(errors) => self.config_errors = errors,
            DriverInput::Linked(id, hello, outbox) => {
                self.on_link(ProxyLink { id, outbox, is_synced: false }, hello, now)
            }
            DriverInput::Message(id, message) => self.on_message(id, message, now),
            DriverInput::Unlinked(id) => {
                if self.proxies.get_mut(id).is_some() {
                    self.proxies.remove(id.proxy);
                    self.planner.handle(Event::ProxyLost(id.proxy), now);
                }
            }
            DriverInput::Question(question) => {
                self.act();
                question(self);
            }
        }
    }

    /// Gives the planner what has passed through the broker, and says whether there was anything.
    fn pass_on_events(&mut self, now: Instant) -> bool {
        let events = self.broker.take_events(now);
        let has_any = !events.is_empty();
        for event in events {
            match &event {
                Event::Configured(limits, _) => {
                    self.proxies.broadcast(&Down::Limits((*limits).into()))
                }
                Event::Observed(service, _, Observation::Launched { .. }) => {
                    self.history.record_launch(service, now)
                }
                Event::ClockSet(epoch) => self.history.set_epoch(*epoch),
                _ => {}
            }
            self.planner.handle(event, now);
        }
        has_any
    }

    fn on_allocation(&mut self, changes: Changes, now: Instant) {
        for (service, allowance) in changes.services {
            self.planner.handle(Event::Allowed(service, allowance), now);
        }
        for (pool, ceiling) in changes.pools {
            self.platform.pools.limit(&pool, ceiling.map(|ceiling| ceiling.unassigned));
            match ceiling {
                Some(ceiling) => self.pool_ceilings.insert(pool, ceiling.total),
                None => self.pool_ceilings.remove(&pool),
            };
        }
    }

    fn on_link(&mut self, link: ProxyLink, hello: Hello, now: Instant) {
        // The plan comes first, so that the proxy is never sent what its coming makes unsafe to use.
        self.proxies.remove(hello.proxy);
        self.planner.handle(Event::ProxyJoined { hello, is_relayed: link.id.is_relayed }, now);
        self.act();
        let snapshots =
            self.planner.snapshots().map(|snapshot| Down::Snapshot(Box::new(snapshot.clone())));
        self.proxies.add(link, Down::Limits(self.planner.limits().into()), snapshots);
    }

    fn on_message(&mut self, id: LinkId, message: Up, now: Instant) {
        let is_linked = self.proxies.contains(id.proxy);
        match (message, self.proxies.get_mut(id)) {
            // An old connection cannot speak for a proxy that has made a new one.
            (Up::Gone, None) if is_linked => {}
            (Up::Gone, _) => {
                self.proxies.remove(id.proxy);
                self.planner.handle(Event::ProxyLeft(id.proxy), now);
            }
            (Up::Hello(_), _) | (_, None) => {}
            (Up::Synced, Some(link)) => link.is_synced = true,
            (Up::Beat(said_at), Some(link)) => {
                link.send(Down::Beat(said_at));
                self.refusals.flush(now);
            }
            (Up::Refused(counts), _) => self.refusals.record(counts, now),
            (Up::Served(requests), _) => {
                for (service, request) in requests {
                    self.history.record_request(&service, request, now);
                }
            }
            (Up::Demand(demand), _) => {
                self.history.record_demand(&demand, now);
                self.planner.handle(Event::Demand(id.proxy, demand), now);
            }
            (Up::Draining, _) => self.planner.handle(Event::ProxyDraining(id.proxy), now),
        }
    }

    /// Plans and carries out the plan, until the broker has nothing more to tell the planner.
    fn act(&mut self) {
        let now = now();
        loop {
            for removed in self.proxies.set_pools(self.broker.served()) {
                self.metrics.forget(&removed);
            }
            let actions = self.planner.plan(now);
            self.proxies.set_roster(self.planner.roster());
            self.history.record_plan(&actions, &self.planner, now);
            for action in actions {
                if let Some(action) = self.broker.on_action(action, now) {
                    self.carry_out(action);
                }
            }
            for command in self.broker.take_commands(now) {
                match command {
                    PoolCommand::Claim(member, function) => {
                        self.platform.pools.claim(member, function)
                    }
                    PoolCommand::Release(member) => self.platform.pools.release(member),
                }
            }
            let has_news = self.pass_on_events(now);
            if !has_news {
                return;
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        let instances = &self.platform.instances;
        match action {
            Action::Start(service, instance, release) => {
                instances.start(service, instance, release)
            }
            Action::Stop(instance) => instances.stop(instance),
            Action::Check(instance) => instances.check(instance),
            Action::Measure(service, measured) => instances.measure(service, measured),
            Action::AskIfBusy(service, endpoints) => {
                let Some(spec) = self.planner.spec(&service) else { return };
                let is_busy = probe::is_any_busy(spec, &endpoints);
                let inbox = self.inbox.clone();
                tokio::spawn(
                    async move { inbox.send(Event::BusyAnswered(service, is_busy.await)) },
                );
            }
            Action::Freeze(instance) => instances.freeze(instance),
            Action::Thaw(instance) => instances.thaw(instance),
            Action::Publish(snapshot) => self.proxies.broadcast(&Down::Snapshot(snapshot)),
            Action::Bid(service, bid) => self.allocator.bid(service, bid),
            Action::Persist(service, persisted) => self.platform.store.save(service, persisted),
            Action::Note(service, note) => {
                notes::log(&self.metrics, &service, &note);
                instances.announce(&service, &note);
            }
            Action::Forget(service) => {
                if !service.is_function() {
                    info!(%service, "removed");
                    self.metrics.forget(service.as_str());
                }
                self.warnings.forget(&service);
                self.allocator.forget(service.clone());
                self.proxies.broadcast(&Down::Removed(service));
            }
        }
    }
}

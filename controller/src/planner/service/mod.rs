//! This is one service's lifecycle, made of parts that each own their state.
//!
//! This file takes in settings, commands and traffic, and `observe` takes in what the platform sees.
//! `plan` decides what follows from it all, and `status` describes the result.

mod activity;
mod bid;
mod busy;
mod division;
mod function;
mod health;
mod idleness;
mod instance;
mod instances;
mod observe;
mod outbox;
mod plan;
mod prewarm;
mod probation;
mod relations;
mod release_state;
mod rollout;
mod scaling;
mod slot_shares;
mod start;
mod status;
mod traffic;
mod trust;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use rouse_shared::config::{Pools, Service};
use rouse_shared::link::{Demand, Hello, Holding, RouteList, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId};

pub use instance::Instance;
pub use plan::PlanContext;

use super::coordinator::{Directives, Needs};
use super::event::{Action, Allowance, Note, Usage};
use super::model::{Command, CommandError, Failure, PersistedState, StackRoom};
use bid::Bidder;
use busy::BusyWatch;
use division::SlotDivider;
use function::FunctionState;
use idleness::Idleness;
use instances::InstanceSet;
use outbox::Outbox;
use rollout::Rollout;
use scaling::Scaling;
use traffic::Traffic;

pub struct Lifecycle {
    spec: Service,
    /// These are the routes of `spec`, as each snapshot has them.
    routes: RouteList,
    is_removed: bool,
    is_stopped: bool,
    is_shutting_down: bool,
    /// This says which releases run.
    rollout: Rollout,
    /// These say whether the service should be awake.
    idleness: Idleness,
    busy: BusyWatch,
    is_within_hours: bool,
    /// What keeps the service awake also keeps the rest of its group awake.
    speaks_for_group: bool,
    /// This names something that uses the service without going through the gateway.
    direct_user: Option<String>,
    /// This says why traffic can get round the gateway, so that the service's idleness cannot be known.
    bypass: Option<String>,
    /// This says how many instances it should have.
    scaling: Scaling,
    /// This asks for room, and says how many instances it may have.
    bidder: Bidder,
    instances: InstanceSet,
    traffic: Traffic,
    slots: SlotDivider,
    /// Only a function has this part.
    function: Option<Box<FunctionState>>,
    /// So many instances in a row have exited in good order, at once and without answering anything.
    empty_runs: u32,
    takes_tls: Option<bool>,
    /// The service has wanted a first instance since then, and has not been able to start it.
    queued_since: Option<Instant>,
    /// These are from the last plan.
    directives: Directives,
    needs: Needs,
    noted_state: Option<Note>,
    outbox: Outbox,
}

impl Lifecycle {
    /// `epoch` is the beginning of 1970, from which stored times are counted.
    pub fn new(spec: Service, persisted: PersistedState, epoch: Instant) -> Self {
        let mut lifecycle = Self {
            is_removed: false,
            is_stopped: persisted.stopped,
            is_shutting_down: false,
            idleness: Idleness::new(&persisted, &spec.scaling, epoch),
            busy: BusyWatch::default(),
            is_within_hours: false,
            speaks_for_group: false,
            direct_user: None,
            bypass: None,
            noted_state: None,
            takes_tls: persisted.takes_tls,
            directives: Directives::default(),
            rollout: Rollout::new(persisted.good, persisted.rejected),
            scaling: Scaling::default(),
            bidder: Bidder::default(),
            instances: InstanceSet::default(),
            traffic: Traffic::default(),
            slots: SlotDivider::default(),
            function: None,
            empty_runs: 0,
            queued_since: None,
            needs: Needs::default(),
            outbox: Outbox::new(spec.id.clone()),
            routes: RouteList::new(&spec.routes),
            spec,
        };
        lifecycle.begin_rollout();
        lifecycle
    }

    /// Makes the service a function, whose callers describe it and whose pool supplies it.
    pub fn make_function(&mut self, pools: Arc<Pools>) {
        self.function = Some(Box::new(FunctionState::new(pools)));
    }

    pub fn spec(&self) -> &Service {
        &self.spec
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// Returns the latest snapshot.
    pub fn published(&self) -> Option<&Snapshot> {
        self.outbox.published()
    }

    pub fn persisted(&self) -> PersistedState {
        PersistedState {
            stopped: self.is_stopped,
            good: self.rollout.good().map(|good| good.release.clone()),
            rejected: self.rollout.rejected().cloned(),
            gaps: self.idleness.gaps().to_vec(),
            quiet_since: self.idleness.quiet_since_millis().filter(|_| self.spec.scaling.prewarm),
            takes_tls: self.takes_tls,
        }
    }

    pub fn configure(&mut self, spec: Service) {
        let is_new_release = spec.release != self.spec.release;
        let is_new_strategy = spec.update_strategy != self.spec.update_strategy;
        self.routes = RouteList::new(&spec.routes);
        self.spec = spec;
        self.is_removed = false;
        self.bidder.bid_again();
        self.idleness.update_forecast(&self.spec.scaling);
        if is_new_release {
            self.begin_rollout();
        } else if is_new_strategy {
            self.allow_retry();
        }
    }

    /// The service stays until its instances have drained.
    pub fn remove(&mut self) {
        self.is_removed = true;
        self.spec.routes.clear();
        self.routes = RouteList::default();
        self.bypass = None;
    }

    pub fn check_command(&self, command: Command) -> Result<(), CommandError> {
        let is_function = self.spec.id.is_function();
        match command {
            _ if self.is_removed => Err(CommandError::Unknown),
            Command::Stop | Command::Resume | Command::Wake if is_function => {
                Err(CommandError::OfFunction)
            }
            Command::Resume | Command::Wake if self.spec.suspended => Err(CommandError::Suspended),
            Command::Wake if self.is_stopped => Err(CommandError::Stopped),
            Command::Sleep if self.spec.is_always_there() => Err(CommandError::AlwaysThere),
            Command::Sleep if self.spec.scaling.min_replicas > 0 && !is_function => {
                Err(CommandError::HasMinimum)
            }
            Command::Sleep if let Some(cause) = &self.bypass => {
                Err(CommandError::Bypassed(cause.clone()))
            }
            Command::Sleep if self.is_within_hours && !self.is_halted() => {
                Err(CommandError::WithinHours)
            }
            _ => Ok(()),
        }
    }

    /// Follows a command that has passed [`Self::check_command`].
    pub fn command(&mut self, command: Command, now: Instant) {
        match command {
            Command::Stop | Command::Resume => {
                self.is_stopped = command == Command::Stop;
                self.persist();
            }
            Command::Wake => {
                self.idleness.ask_to_wake(now);
                self.speaks_for_group = true;
            }
            Command::Sleep => self.idleness.ask_to_sleep(),
        }
        self.idleness.expect_nothing();
        // Whoever asks has probably just mended what was wrong.
        if matches!(command, Command::Resume | Command::Wake) {
            self.allow_retry();
        }
    }

    pub fn on_demand(&mut self, proxy: ProxyId, mut demand: Demand, now: Instant) {
        if let Some(function) = &mut self.function {
            if let Some(description) = demand.function.take() {
                function.describe(description, &self.spec);
            }
            self.take_out_spent_instances(&demand.spent, now);
        }
        self.record_activity(&demand, now);
        self.record_outcomes(&demand, now);
        for instance in self.instances.ready() {
            if demand.refused.contains(&instance.known_as) {
                self.outbox.push(Action::Check(instance.id));
            }
        }
        division::record_report(&mut self.instances, proxy, &demand);
        if let Some(sample) = self.traffic.record_report(proxy, demand) {
            self.scaling.record_load(proxy, sample, &self.spec, now);
        }
    }

    /// `usage` is `None` if the platform has no such figures.
    pub fn on_usage(&mut self, usage: Option<&HashMap<InstanceId, Usage>>, now: Instant) {
        match usage {
            Some(usage) => self.scaling.record_usage(usage, &self.instances, &self.spec, now),
            None => self.scaling.do_without_usage(),
        }
        if self.busy.record_usage(usage, now).is_some()
            && self.busy.cpu_above_limit(&self.spec).is_some()
        {
            self.record_work(now);
        }
    }

    pub fn on_busy_answer(&mut self, is_busy: bool, now: Instant) {
        self.busy.record_answer(is_busy, now);
    }

    /// The idle period starts again when the user has gone, as it does after a request.
    pub fn set_direct_user(&mut self, user: Option<String>, now: Instant) {
        self.direct_user = user;
        self.idleness.restart_idle_period(now);
    }

    /// What went round the gateway is unknown, so the idle period starts again.
    pub fn set_bypass(&mut self, cause: Option<String>, now: Instant) {
        self.bypass = cause;
        self.idleness.restart_idle_period(now);
    }

    /// Says whether an instance is working on a request.
    pub fn is_at_work(&self) -> bool {
        self.traffic.requests() > self.traffic.held() + self.traffic.resting()
    }

    pub fn on_allowance(&mut self, allowance: Option<Allowance>) {
        self.bidder.set_allowance(allowance);
    }

    pub fn on_last_lines(&mut self, last_lines: Vec<String>) {
        if let Some(failure) = self.rollout.last_failure_mut() {
            failure.last_lines = last_lines;
        }
    }

    /// `holdings` are the slots that the proxy has of this service from earlier connections.
    pub fn on_proxy_joined(&mut self, hello: &Hello, holdings: &[&Holding], now: Instant) {
        self.on_proxy_lost(hello.proxy, now);
        division::record_holdings(&mut self.instances, hello.proxy, holdings, &self.spec);
    }

    /// What the proxy last said no longer holds, and what it did since may never be heard.
    pub fn on_proxy_lost(&mut self, proxy: ProxyId, now: Instant) {
        self.traffic.forget(proxy);
        // A oneshot instance may have had its request from that proxy, which can no longer say so.
        if self.spec.is_oneshot() {
            for instance in self.instances.iter_mut() {
                if instance.slot_shares.of(proxy).held > 0 {
                    instance.retire(now);
                }
            }
        }
        self.forget_history(now);
    }

    /// Part of the service's history is missing, so its idle period and its windows start again.
    fn forget_history(&mut self, now: Instant) {
        self.idleness.restart_idle_period(now);
        self.scaling.forget_history(now);
    }

    fn take_out_spent_instances(&mut self, spent: &[InstanceId], now: Instant) {
        for index in 0..self.instances.len() {
            if !spent.contains(&self.instances[index].known_as) {
                continue;
            }
            if self.spec.is_oneshot() {
                self.instances[index].retire(now);
            } else {
                self.mark_failed(index, Failure::new("refused a connection"), now);
            }
        }
    }

    fn persist(&mut self) {
        self.outbox.push(Action::Persist(self.spec.id.clone(), self.persisted()));
    }

    fn is_told_to_halt(&self) -> bool {
        self.is_removed || self.is_stopped || self.spec.suspended
    }

    /// A service outlasts its dependents, whatever it has been told.
    fn is_halted(&self) -> bool {
        self.is_told_to_halt() && !self.directives.must_stay
    }

    fn ceiling(&self) -> u32 {
        let is_stack_denied = self.directives.room >= StackRoom::Denied;
        let must_stay = self.directives.must_stay || self.bypass.is_some();
        self.round_to_owners_size(
            self.bidder.ceiling(&self.spec, is_stack_denied).max(must_stay.into()),
        )
    }

    /// A service that its owner sizes has all of its instances or none, so any other count becomes that.
    fn round_to_owners_size(&self, count: u32) -> u32 {
        if count == 0 || !self.spec.scaling.is_sized_by_owner {
            return count;
        }
        let present = self.instances.count(|instance| instance.is_up() || instance.can_return());
        present.max(self.spec.scaling.awake_replicas)
    }

    fn has_requests(&self) -> bool {
        let requests = self.traffic.requests().saturating_sub(self.traffic.resting());
        self.idleness.live_requests(requests, self.traffic.held()) > 0
    }

    /// Says whether the service's requests wait for room that others have, and take turns at it.
    fn waits_for_room(&self) -> bool {
        self.spec.policy.queue_depth > 0 && !self.spec.id.is_function()
    }

    fn is_refused_room(&self) -> bool {
        let can_wait = self.waits_for_room();
        let is_stack_refused = match self.directives.room {
            StackRoom::Granted | StackRoom::Undecided => false,
            StackRoom::Denied => !can_wait,
            StackRoom::TooLarge => true,
        };
        (is_stack_refused || self.bidder.is_refused(can_wait))
            && !self.instances.any(Instance::is_ready)
    }
}

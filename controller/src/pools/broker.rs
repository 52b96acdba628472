//! This is the state machine of pools, for every platform. It does no I/O.
//!
//! ```text
//! offered --> being claimed --> assigned --> released --> gone
//! ```
//!
//! A member goes one way only. One whose assignment is in doubt is released, and never offered again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use rouse_shared::config::Release;
use rouse_shared::name::{InstanceId, ServiceId};
use tracing::warn;

use super::planned::PlannedPools;
use super::queue::{WaitQueue, Waiter};
use super::{
    Assignment, Blockage, ClaimOutcome, ENDED_EARLY, FoundMember, PoolCommand, PoolReport,
};
use crate::api::PoolStatus;
use crate::planner::{Action, Adopted, Event, Failure, InstanceState, Observation, PersistedState};
use crate::warnings::Warnings;

#[derive(Default)]
pub struct Broker {
    pools: BTreeMap<String, Pool>,
    planned: PlannedPools,
    /// This has every member from its claim until it is gone.
    claims: BTreeMap<InstanceId, Claim>,
    /// This has every instance of a function, with its member once it has one.
    instances: BTreeMap<InstanceId, (ServiceId, Option<InstanceId>)>,
    /// These pools may have claims to make.
    changed: BTreeSet<String>,
    /// These pools make no claims until their time.
    paused: BTreeMap<String, Instant>,
    events: Vec<Event>,
    commands: Vec<PoolCommand>,
    warnings: Warnings,
}

#[derive(Default)]
struct Pool {
    is_served: bool,
    /// These can be claimed. They are in the order in which they came, each with its rank.
    free: Vec<(InstanceId, u64)>,
    queue: WaitQueue,
    /// The last claim was blocked like this.
    blockage: Option<Blockage>,
}

enum Claim {
    Pending(Waiter),
    Assigned(Waiter),
    /// No instance has the member any more.
    Released,
}

impl Broker {
    /// `persisted_states` give the good release of each pool that the planner fills.
    pub fn new(persisted_states: &HashMap<ServiceId, PersistedState>, warnings: Warnings) -> Self {
        let mut broker = Self { warnings, ..Self::default() };
        for (service, persisted) in persisted_states {
            broker.on_persisted_state(service, persisted);
        }
        broker
    }

    /// Takes in an event on its way from the platform to the planner.
    pub fn on_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Observed(_, member, observation) if self.claims.contains_key(&member) => {
                return self.on_observation(member, observation);
            }
            Event::Measured(function, usage) if function.is_function() => {
                let by_instance = usage.into_iter().filter_map(|(member, usage)| {
                    Some((self.claims.get(&member)?.waiter()?.instance, usage))
                });
                return self.events.push(Event::Measured(function, by_instance.collect()));
            }
            Event::Configured(_, ref services) => {
                let reports = self.planned.configure(services);
                self.on_reports(reports, now);
            }
            Event::Adopted(ref adopted) if self.planned.is_pool(&adopted.service) => {
                self.planned.add(&adopted.service, adopted.instance, adopted.release);
                if adopted.state == InstanceState::Ready {
                    let offer = self.planned.on_ready(adopted.instance);
                    self.on_reports(offer, now);
                }
            }
            Event::Observed(_, member, Observation::Ready) => {
                let offer = self.planned.on_ready(member);
                self.on_reports(offer, now);
            }
            Event::Observed(
                _,
                member,
                Observation::Unhealthy(_) | Observation::Exited(_) | Observation::Gone,
            ) => {
                let withdrawal = self.planned.remove(member);
                self.on_reports(withdrawal, now);
            }
            _ => {}
        }
        self.events.push(event);
    }

    /// Takes in an action on its way from the planner, and returns what is left for the platform.
    pub fn on_action(&mut self, action: Action, now: Instant) -> Option<Action> {
        match action {
            Action::Start(function, instance, release) if function.is_function() => {
                let description = release.function()?.clone();
                self.instances.insert(instance, (function.clone(), None));
                self.pool(function.label()).queue.join(Waiter::new(instance, description.into()));
                None
            }
            Action::Start(ref pool, member, ref release) if self.planned.is_pool(pool) => {
                self.planned.add(pool, member, release.id());
                Some(action)
            }
            Action::Stop(instance) if self.instances.contains_key(&instance) => {
                self.stop(instance);
                None
            }
            // The planner has yet to hear that this one has left its pool.
            Action::Stop(member) if self.claims.contains_key(&member) => None,
            Action::Stop(member) => {
                let withdrawal = self.planned.remove(member);
                self.on_reports(withdrawal, now);
                Some(action)
            }
            Action::Check(instance) => self.member_of(instance).map(Action::Check),
            Action::Measure(service, instances) => {
                let members = instances.into_iter().filter_map(|instance| self.member_of(instance));
                Some(Action::Measure(service, members.collect()))
            }
            Action::Persist(ref service, ref persisted) if self.planned.is_pool(service) => {
                let reports = self.on_persisted_state(service, persisted);
                self.on_reports(reports, now);
                Some(action)
            }
            _ => Some(action),
        }
    }

    pub fn on_report(&mut self, report: PoolReport, now: Instant) {
        match report {
            PoolReport::Added(pool) => self.pool(&pool).is_served = true,
            PoolReport::Removed(pool) => self.pool(&pool).is_served = false,
            PoolReport::Offered { member, .. } if self.claims.contains_key(&member) => {}
            PoolReport::Offered { pool, member, rank } => {
                let free = &mut self.pool(&pool).free;
                match free.iter_mut().find(|(known, _)| *known == member) {
                    Some(offer) => offer.1 = rank,
                    None => free.push((member, rank)),
                }
            }
            PoolReport::Withdrawn { pool, member } => {
                self.pool(&pool).free.retain(|(free, _)| *free != member)
            }
            PoolReport::Claimed(member, outcome) => self.on_claimed(member, outcome, now),
            PoolReport::Found(found) => self.adopt(*found, now),
            PoolReport::Observed(member, observation) => self.on_observation(member, observation),
        }
    }

    /// Makes the claims that can be made, and returns everything that the platform is to do.
    pub fn take_commands(&mut self, now: Instant) -> Vec<PoolCommand> {
        self.changed
            .extend(self.paused.extract_if(.., |_, until| *until <= now).map(|(pool, _)| pool));
        for pool in std::mem::take(&mut self.changed) {
            self.serve(&pool, now);
        }
        std::mem::take(&mut self.commands)
    }

    /// Returns everything that the planner is to be told, in order.
    pub fn take_events(&mut self, now: Instant) -> Vec<Event> {
        while let Some(refill) = self.planned.next_refill(now) {
            self.events.push(refill);
        }
        std::mem::take(&mut self.events)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.paused.values().copied().chain(self.planned.next_deadline()).min()
    }

    pub fn served(&self) -> impl Iterator<Item = &String> {
        self.pools.iter().filter(|(_, pool)| pool.is_served).map(|(name, _)| name)
    }

    /// The ceilings are not the broker's to know, and are left out.
    pub fn statuses(&self) -> impl Iterator<Item = PoolStatus> {
        self.pools.iter().filter(|(_, pool)| pool.is_served).map(|(name, pool)| PoolStatus {
            name: name.clone(),
            unassigned: pool.free.len(),
            waiting: pool.queue.len(),
            ceiling: None,
        })
    }

    /// Returns a pool, which will be served again.
    fn pool(&mut self, name: &str) -> &mut Pool {
        self.changed.insert(name.into());
        self.pools.entry(name.into()).or_default()
    }

    /// Returns what the platform calls an instance, unless that is still waiting for a member.
    fn member_of(&self, instance: InstanceId) -> Option<InstanceId> {
        self.instances.get(&instance).map_or(Some(instance), |(_, member)| *member)
    }

    fn on_reports(&mut self, reports: impl IntoIterator<Item = PoolReport>, now: Instant) {
        for report in reports {
            self.on_report(report, now);
        }
    }

    fn on_persisted_state(
        &mut self,
        pool: &ServiceId,
        persisted: &PersistedState,
    ) -> Vec<PoolReport> {
        match &persisted.good {
            Some(good) => self.planned.set_good_release(pool, good.id()),
            None => Vec::new(),
        }
    }

    /// Gives free members to those who wait, and tells the rest why they still do.
    fn serve(&mut self, name: &str, now: Instant) {
        let Some(pool) = self.pools.get_mut(name) else { return };
        while !self.paused.contains_key(name)
            && let Some(best) = pool.best_offer()
            && let Some(waiter) = pool.queue.next()
        {
            let (member, _) = pool.free.remove(best);
            self.instances.insert(waiter.instance, (waiter.function.clone(), Some(member)));
            self.commands.push(PoolCommand::Claim(member, waiter.description.clone()));
            self.claims.insert(member, Claim::Pending(waiter));
            self.planned.on_claim(member, now);
        }
        let blockage =
            pool.blockage.as_ref().filter(|_| pool.queue.len() > 0 && !pool.free.is_empty());
        let warning = blockage.map(|blockage| blockage.cause.clone());
        self.warnings.set(None, &format!("claims from {name}"), warning);
        self.events.extend(match blockage {
            Some(blockage) => pool.queue.obstruct(blockage.obstacle.clone()),
            None => pool.queue.wait(),
        });
        if !pool.is_served && pool.queue.len() == 0 && pool.free.is_empty() {
            self.pools.remove(name);
        }
    }

    fn on_claimed(&mut self, member: InstanceId, outcome: ClaimOutcome, now: Instant) {
        let Some(Claim::Pending(waiter)) = self.claims.get(&member) else {
            // A member that was released before its claim failed is not Rouse's, and is never reported gone.
            if matches!(outcome, ClaimOutcome::Lost | ClaimOutcome::Blocked(_)) {
                self.claims.remove(&member);
            }
            return;
        };
        let waiter = waiter.clone();
        let name = waiter.function.label().to_owned();
        self.paused.remove(&name);
        self.pool(&name).blockage = None;
        match outcome {
            ClaimOutcome::Assigned(assignment) => {
                self.report_assignment(&waiter, assignment);
                self.events.push(waiter.event(Observation::Ready));
                self.assign(member, waiter, now);
            }
            ClaimOutcome::Lost => self.put_back(member, waiter),
            ClaimOutcome::Blocked(blockage) => {
                self.paused.insert(name.clone(), now + blockage.retry_in);
                self.pool(&name).blockage = Some(blockage);
                self.put_back(member, waiter);
            }
            ClaimOutcome::Failed(cause) => self.retry(member, waiter, Failure::new(cause)),
        }
    }

    fn on_observation(&mut self, member: InstanceId, observation: Observation) {
        let is_gone = matches!(observation, Observation::Gone);
        match (self.claims.get(&member), observation) {
            (Some(Claim::Assigned(waiter)), observation) => {
                self.events.push(waiter.event(observation))
            }
            (
                Some(Claim::Pending(waiter)),
                Observation::Unhealthy(failure) | Observation::Exited(failure),
            ) => {
                self.retry(member, waiter.clone(), failure);
            }
            (Some(Claim::Pending(waiter)), Observation::Gone) => {
                self.retry(member, waiter.clone(), Failure::new(ENDED_EARLY));
            }
            _ => {}
        }
        if is_gone {
            self.planned.remove(member);
            if let Some(Claim::Assigned(waiter)) = self.claims.remove(&member) {
                self.instances.remove(&waiter.instance);
            }
        }
    }

    fn adopt(&mut self, found: FoundMember, now: Instant) {
        let FoundMember { member, function, assignment, release } = found;
        let waiter = Waiter::new(member, function.clone());
        if let Some(release) = release
            && let Ok(pool) = function.pool().parse()
        {
            self.planned.add(&pool, member, release);
        }
        let adopted = Adopted {
            service: waiter.function.clone(),
            instance: waiter.instance,
            release: Release::of_function((*function).clone()).id(),
            state: InstanceState::Ready,
            address: Some(assignment.address),
            http2: false,
            pid: assignment.pid,
            host_port: None,
        };
        self.events.extend([Event::Found(function), Event::Adopted(adopted)]);
        self.report_assignment(&waiter, assignment);
        self.assign(member, waiter, now);
    }

    fn report_assignment(&mut self, waiter: &Waiter, assignment: Assignment) {
        let Assignment { address, known_as, pid, placement, container } = assignment;
        self.events.extend(container.map(|name| waiter.event(Observation::InContainer(name))));
        self.events.extend(placement.map(|placement| waiter.event(Observation::Placed(placement))));
        self.events.push(waiter.event(Observation::Launched { address, pid }));
        self.events.push(waiter.event(Observation::KnownAs(known_as)));
    }

    fn assign(&mut self, member: InstanceId, waiter: Waiter, now: Instant) {
        self.instances.insert(waiter.instance, (waiter.function.clone(), Some(member)));
        self.claims.insert(member, Claim::Assigned(waiter));
        let staleness = self.planned.on_assigned(member);
        self.on_reports(staleness, now);
    }

    /// The claim did not happen, so the instance keeps its place at the head of the queue.
    fn put_back(&mut self, member: InstanceId, waiter: Waiter) {
        self.claims.remove(&member);
        self.instances.insert(waiter.instance, (waiter.function.clone(), None));
        self.pool(waiter.function.clone().label()).queue.put_back(waiter);
    }

    /// The member is of no use. The instance tries another, or fails if it has tried enough.
    fn retry(&mut self, member: InstanceId, waiter: Waiter, failure: Failure) {
        warn!(service = %waiter.function, %member, cause = failure.message, "an assignment failed");
        self.release(member);
        let Waiter { instance, .. } = waiter;
        let function = waiter.function.clone();
        let ending = self.pool(function.label()).queue.retry(waiter, failure);
        if ending.is_empty() {
            self.instances.insert(instance, (function, None));
        } else {
            self.instances.remove(&instance);
            self.events.extend(ending);
        }
    }

    fn stop(&mut self, instance: InstanceId) {
        let Some((function, member)) = self.instances.get(&instance).cloned() else { return };
        match member {
            // The instance is gone for the planner when its member is.
            Some(member) if matches!(self.claims.get(&member), Some(Claim::Assigned(_))) => {
                return self.commands.push(PoolCommand::Release(member));
            }
            Some(member) => self.release(member),
            None => {
                self.pool(function.label()).queue.leave(&function, instance);
            }
        }
        self.instances.remove(&instance);
        self.events.push(Event::Observed(function, instance, Observation::Gone));
    }

    fn release(&mut self, member: InstanceId) {
        self.claims.insert(member, Claim::Released);
        self.commands.push(PoolCommand::Release(member));
    }
}

impl Pool {
    /// Returns the index of the member that came first among those with the highest rank.
    fn best_offer(&self) -> Option<usize> {
        let highest = self.free.iter().map(|(_, rank)| *rank).max()?;
        self.free.iter().position(|(_, rank)| *rank == highest)
    }
}

impl Claim {
    fn waiter(&self) -> Option<&Waiter> {
        match self {
            Self::Pending(waiter) | Self::Assigned(waiter) => Some(waiter),
            Self::Released => None,
        }
    }
}

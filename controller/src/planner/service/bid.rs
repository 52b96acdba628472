//! The bidder knows what a service asks of the room, and what it may have of it.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rouse_shared::config::Service;

use super::instances::InstanceSet;
use super::outbox::Outbox;
use super::scaling::Reason;
use super::{Instance, Lifecycle, PlanContext};
use crate::capacity::{Rank, ReplicaDemand};
use crate::planner::alarm::Alarm;
use crate::planner::event::{Action, Allowance, Bid};
use crate::planner::model::{InstanceState, StackId, StackRooms};

/// Of busy services that queue for the same room, one waits this long before it may take the room from
/// another, and then has it for at least as long.
const TURN: Duration = Duration::from_secs(5);
/// A proof comes after every service that has ever had a request.
const FOR_PROOF: Rank = Rank::Idle(Reverse(None));

#[derive(Default)]
pub struct Bidder {
    /// Requests have been held since then, with no instance ready.
    waiting_since: Option<Instant>,
    last_bid: Option<Bid>,
    /// This is `None` if the room sets the service no limit.
    allowance: Option<Allowance>,
}

/// A service would like this, if there were room for all.
struct DesiredReplicas {
    wanted: u32,
    /// So many of those are to prove a release beside the ones that serve.
    surge: u32,
    /// So many, the surge included, are for a proof alone.
    optional: u32,
    rank: Rank,
    stacks: Vec<StackId>,
}

impl Lifecycle {
    pub(super) fn bid(&mut self, context: &mut PlanContext<'_>) {
        let alarm = &mut context.alarm;
        let is_proving = self.is_proving(alarm);
        let is_serving = self.instances.any(Instance::is_ready);
        let surge = u32::from((is_proving && is_serving) || self.standby().is_some());
        let count = self.count_without_ceiling();
        let wanted = count.max(is_proving.into()) + surge;
        let has_own_reason = self.spec.scaling.min_replicas > 0
            || self.is_within_hours
            || self.bypass.is_some()
            || !(self.idleness.is_only_proving() || self.is_only_kept());
        let is_only_proving = count == 0 || !has_own_reason;
        let has_stack_to_keep = self.spec.scaling.min_replicas > 0 && self.spec.names_others();
        let keeps_its_room = self.spec.is_pool
            || self.is_within_hours
            || has_stack_to_keep
            || context.proxies.lacks_reports();

        let is_waiting = self.traffic.held() > 0 && !is_serving;
        self.bidder.waiting_since =
            is_waiting.then(|| self.bidder.waiting_since.unwrap_or(alarm.now));
        let is_at_work = self.has_requests()
            || self.bypass.is_some()
            || self.scaling.reason() == Reason::SaysBusy;
        let own_rank = match self.idleness.rank(is_at_work, alarm) {
            _ if is_only_proving => FOR_PROOF,
            Rank::Idle(_) if keeps_its_room => Rank::RecentlyBusy,
            Rank::Busy => self.rank_among_busy(alarm),
            rank => rank,
        };
        self.needs.rank = Some(own_rank);
        // The members of a stack stand and fall together, so each has the rank of the one that it is awake for.
        let stacks_rank = self.directives.rank.filter(|_| count > 0).unwrap_or(FOR_PROOF);
        let rank = own_rank.min(stacks_rank);
        let optional = if is_only_proving && stacks_rank == FOR_PROOF { wanted } else { surge };
        let desired = DesiredReplicas {
            wanted,
            surge,
            optional,
            rank,
            stacks: self.directives.stacks.clone(),
        };
        self.bidder.bid(desired, &self.spec, &self.instances, &mut self.outbox);
    }

    /// A busy service keeps the room that it has. But if its requests can wait, it takes turns with others
    /// whose requests can, and its turn is at least as long as its start.
    fn rank_among_busy(&self, alarm: &mut Alarm) -> Rank {
        let takes_turns = self.waits_for_room();
        let turn = TURN.max(self.idleness.start_took());
        let is_entitled = self.instances.iter().any(|instance| {
            instance.is_underway()
                || (instance.is_ready()
                    && (!takes_turns || alarm.poll(instance.since + turn).is_pending()))
        });
        match self.bidder.waiting_since {
            _ if is_entitled => Rank::Entitled,
            Some(since) if takes_turns && alarm.poll(since + TURN).is_ready() => {
                Rank::Overdue(since)
            }
            _ => Rank::Busy,
        }
    }

    /// Returns how many instances the service would have if there were room for all.
    fn count_without_ceiling(&self) -> u32 {
        let requests = self.traffic.requests();
        let advised = self.scaling.advised();
        let count = if self.is_halted() {
            0
        } else if self.spec.is_oneshot() {
            requests
        } else if advised == 0 {
            0
        } else if requests >= self.spec.policy.most_requests(self.ceiling()) {
            // What is over the limit is turned away, and so never shows in the load.
            advised.max(self.ceiling() + 1)
        } else {
            advised.saturating_add(self.spec.scaling.spare)
        };
        count.min(self.spec.scaling.max_replicas)
    }
}

impl Bidder {
    pub fn set_allowance(&mut self, allowance: Option<Allowance>) {
        self.allowance = allowance;
    }

    /// Has the next bid sent even if it is the same as the last.
    pub fn bid_again(&mut self) {
        self.last_bid = None;
    }

    /// Returns the most instances that the service may have, not counting those of a rollout. A
    /// service's minimum is asked for even without room, and waits for it.
    pub fn ceiling(&self, spec: &Service, is_stack_denied: bool) -> u32 {
        let most = spec.scaling.max_replicas;
        let least =
            if spec.is_pool || spec.id.is_function() { 0 } else { spec.scaling.min_replicas };
        let allowed = if is_stack_denied {
            Some(0)
        } else {
            self.allowance.as_ref().map(|allowance| allowance.ceiling)
        };
        allowed.map_or(most, |allowed| allowed.max(least).min(most))
    }

    pub fn stack_rooms(&self) -> Option<StackRooms> {
        self.allowance.as_ref()?.stacks.clone()
    }

    /// A service that `can_wait` is refused only room that it could never have.
    pub fn is_refused(&self, can_wait: bool) -> bool {
        let allowance = self.allowance.as_ref();
        allowance
            .is_some_and(|allowance| allowance.is_refused && (allowance.is_too_large || !can_wait))
    }

    pub fn wants_room(&self) -> bool {
        self.last_bid.as_ref().is_some_and(|bid| bid.replicas.wanted > 0)
    }

    /// Returns the names of the instances whose room has gone to another service.
    pub fn displaced(&self) -> &[String] {
        self.allowance.as_ref().map_or(&[], |allowance| &allowance.displaced)
    }

    /// Sends a bid if it differs from the last.
    fn bid(
        &mut self,
        desired: DesiredReplicas,
        spec: &Service,
        instances: &InstanceSet,
        outbox: &mut Outbox,
    ) {
        let DesiredReplicas { wanted, surge, optional, rank, stacks } = desired;
        let least = match wanted {
            _ if spec.id.is_function() => 0,
            // Rouse could not make room by taking some of these instances away.
            2.. if spec.scaling.is_sized_by_owner && instances.any(Instance::is_up) => wanted,
            _ => spec.scaling.min_replicas.min(wanted),
        };
        let has = instances.count(|instance| {
            instance.state != InstanceState::Stopping && instance.obstacle.is_none()
        });
        let up = instances.iter().filter(|instance| instance.is_up());
        let bid = Bid {
            replicas: ReplicaDemand {
                least,
                needed: if matches!(rank, Rank::Idle(_)) { least } else { wanted },
                wanted,
                optional,
                has,
                weight: spec.scaling.weight,
                rank,
            },
            is_pool: spec.is_pool,
            most: spec.scaling.max_replicas,
            surge,
            stacks,
            serving: up
                .filter_map(|instance| Some(instance.placement.as_ref()?.name.clone()))
                .collect(),
        };
        if self.last_bid.as_ref() != Some(&bid) {
            outbox.push(Action::Bid(spec.id.clone(), Box::new(bid.clone())));
            self.last_bid = Some(bid);
        }
    }
}

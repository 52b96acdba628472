//! The bidder knows what a service asks of the room, and what it may have of it.

use rouse_shared::config::Service;

use super::instances::InstanceSet;
use super::outbox::Outbox;
use crate::capacity::{Rank, ReplicaDemand};
use crate::planner::event::{Action, Allowance, Bid};
use crate::planner::model::InstanceState;

#[derive(Default)]
pub struct Bidder {
    last_bid: Option<Bid>,
    /// This is `None` if the room sets the service no limit.
    allowance: Option<Allowance>,
}

/// A service would like this, if there were room for all.
pub struct DesiredReplicas {
    pub wanted: u32,
    /// So many of those are to prove a release beside the ones that serve.
    pub surge: u32,
    pub rank: Rank,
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
    pub fn ceiling(&self, spec: &Service) -> u32 {
        let most = spec.scaling.max_replicas;
        let least =
            if spec.is_pool || spec.id.is_function() { 0 } else { spec.scaling.min_replicas };
        self.allowance.as_ref().map_or(most, |allowance| allowance.ceiling.max(least).min(most))
    }

    pub fn is_refused(&self) -> bool {
        self.allowance.as_ref().is_some_and(|allowance| allowance.is_refused)
    }

    pub fn wants_room(&self) -> bool {
        self.last_bid.as_ref().is_some_and(|bid| bid.replicas.wanted > 0)
    }

    /// Returns the names of the instances whose room has gone to another service.
    pub fn displaced(&self) -> &[String] {
        self.allowance.as_ref().map_or(&[], |allowance| &allowance.displaced)
    }

    /// Sends a bid if it differs from the last.
    pub fn bid(
        &mut self,
        desired: DesiredReplicas,
        spec: &Service,
        instances: &InstanceSet,
        outbox: &mut Outbox,
    ) {
        let DesiredReplicas { wanted, surge, rank } = desired;
        let least = if spec.id.is_function() { 0 } else { spec.scaling.min_replicas.min(wanted) };
        let has = instances.count(|instance| {
            instance.state != InstanceState::Stopping && instance.obstacle.is_none()
        });
        let up = instances.iter().filter(|instance| instance.is_up());
        let bid = Bid {
            replicas: ReplicaDemand {
                least,
                needed: if matches!(rank, Rank::Idle(_)) { least } else { wanted },
                wanted,
                has,
                weight: spec.scaling.weight,
                rank,
            },
            is_pool: spec.is_pool,
            most: spec.scaling.max_replicas,
            surge,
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

//! These are pools that the planner fills, as it would a service. What a platform would otherwise
//! report of a pool is derived here from the planner's own events and actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rouse_shared::config::{ReleaseId, Service};
use rouse_shared::name::{InstanceId, ServiceId};

use super::PoolReport;
use crate::planner::{Event, Observation};

/// Starting the next instance takes a core, so the request that is held for the claim goes first.
const REFILL_DELAY: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct PlannedPools {
    configured: BTreeSet<ServiceId>,
    /// This has each pool's last release that became ready.
    good: BTreeMap<ServiceId, ReleaseId>,
    members: BTreeMap<InstanceId, PlannedMember>,
    /// The planner is told of each claim when its time comes.
    refills: VecDeque<(Instant, ServiceId, InstanceId)>,
}

struct PlannedMember {
    pool: ServiceId,
    release: ReleaseId,
    phase: MemberPhase,
}

#[derive(Clone, Copy, PartialEq)]
enum MemberPhase {
    Starting,
    Free,
    Claimed,
}

impl PlannedPools {
    pub fn configure(&mut self, services: &[Service]) -> Vec<PoolReport> {
        let pools = services.iter().filter(|service| service.is_pool);
        let earlier =
            std::mem::replace(&mut self.configured, pools.map(|pool| pool.id.clone()).collect());
        let removed =
            earlier.difference(&self.configured).map(|pool| PoolReport::Removed(pool.to_string()));
        removed
            .chain(self.configured.iter().map(|pool| PoolReport::Added(pool.to_string())))
            .collect()
    }

    /// What was claimed from an earlier release is stale, and what is free of it is claimed last.
    pub fn set_good_release(&mut self, pool: &ServiceId, release: ReleaseId) -> Vec<PoolReport> {
        if self.good.insert(pool.clone(), release) == Some(release) {
            return Vec::new();
        }
        let members = self.members.iter().filter(|(_, member)| member.pool == *pool);
        members.filter_map(|(id, _)| self.describe(*id)).collect()
    }

    pub fn is_pool(&self, service: &ServiceId) -> bool {
        self.configured.contains(service)
    }

    pub fn add(&mut self, pool: &ServiceId, id: InstanceId, release: ReleaseId) {
        self.members.insert(
            id,
            PlannedMember { pool: pool.clone(), release, phase: MemberPhase::Starting },
        );
    }

    pub fn on_ready(&mut self, id: InstanceId) -> Option<PoolReport> {
        self.members.get_mut(&id)?.phase = MemberPhase::Free;
        self.describe(id)
    }

    /// The member has failed, is being stopped, or is gone.
    pub fn remove(&mut self, id: InstanceId) -> Option<PoolReport> {
        let member = self.members.remove(&id)?;
        Some(PoolReport::Withdrawn { pool: member.pool.to_string(), member: id })
    }

    pub fn on_claim(&mut self, id: InstanceId, now: Instant) {
        if let Some(member) = self.members.get(&id) {
            self.refills.push_back((now + REFILL_DELAY, member.pool.clone(), id));
        }
    }

    pub fn on_assigned(&mut self, id: InstanceId) -> Option<PoolReport> {
        self.members.get_mut(&id)?.phase = MemberPhase::Claimed;
        self.describe(id)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.refills.front().map(|(at, ..)| *at)
    }

    /// Returns the next event that tells the planner of a claim, if one is due.
    pub fn next_refill(&mut self, now: Instant) -> Option<Event> {
        let (_, pool, id) = self.refills.pop_front_if(|(at, ..)| *at <= now)?;
        Some(Event::Observed(pool, id, Observation::Claimed))
    }

    fn describe(&self, id: InstanceId) -> Option<PoolReport> {
        let member = self.members.get(&id)?;
        let is_current = self.good.get(&member.pool).is_none_or(|good| *good == member.release);
        match member.phase {
            MemberPhase::Free => Some(PoolReport::Offered {
                pool: member.pool.to_string(),
                member: id,
                rank: is_current.into(),
            }),
            MemberPhase::Claimed if !is_current => {
                Some(PoolReport::Observed(id, Observation::Stale))
            }
            MemberPhase::Starting | MemberPhase::Claimed => None,
        }
    }
}

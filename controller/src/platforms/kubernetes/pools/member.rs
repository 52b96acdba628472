//! This is one pod of a pool: what is seen of it, and the calls that claim and delete it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rouse_shared::function::Function;
use rouse_shared::name::InstanceId;
use tokio::time::Instant;
use tracing::{info, warn};

use super::claim::{self, Chosen, ClaimResult};
use super::observed::{ClaimState, PodClaim, PoolPod};
use super::{PodKey, PoolInput, PoolWatcher};
use crate::planner::{Failure, Observation, Placement};
use crate::platforms::kubernetes::identity::known_as;
use crate::pools::{Assignment, Blockage, ClaimOutcome, ENDED_EARLY, FoundMember, PoolReport};

/// A tenant's pod that is not ready is kept for this long, since a kubelet that restarts says so of all its pods.
const UNREADY_GRACE: Duration = Duration::from_secs(15);

pub struct PoolMember {
    id: InstanceId,
    observed: PoolPod,
    written: LastWrite,
    /// The pod is on offer, as one of this revision of its Deployment.
    offered: Option<u64>,
    first_seen: Instant,
}

/// This is what this controller has done to a pod, which the watch may not show yet.
enum LastWrite {
    Nothing,
    /// A claim failed on this version of the pod.
    Contested(String),
    Claiming {
        is_released: bool,
    },
    Assigned(Assigned),
    /// The driver is told when the deletion is seen.
    Deleting,
    /// The pod is gone or going, and nobody waits to hear that.
    Ended,
}

/// A pod was like this when it was assigned, and serves its function for as long as it stays so.
struct Assigned {
    address: SocketAddr,
    exits: u32,
    replica_set: String,
    is_stale: bool,
    has_failed: bool,
    unready_since: Option<Instant>,
}

impl PoolMember {
    pub fn assigned_at(&self) -> Option<Timestamp> {
        match &self.observed.claim_state {
            ClaimState::Claimed(claim) => claim.assigned_at,
            ClaimState::Unclaimed | ClaimState::Other => None,
        }
    }

    /// Returns the pod as a claim needs it, if it is free.
    fn choose(&self, key: &PodKey) -> Option<Chosen> {
        let is_unclaimed = matches!(
            (&self.written, &self.observed.claim_state),
            (LastWrite::Nothing, ClaimState::Unclaimed)
        );
        let (container, address) = self.observed.server().filter(|_| is_unclaimed)?;
        Some(Chosen {
            member: self.id,
            key: key.clone(),
            uid: self.observed.uid.clone(),
            version: self.observed.version.clone(),
            replica_set: self.observed.pod.as_ref()?.parent.clone(),
            address,
            exits: container.exits,
        })
    }

    /// Notes the pod as assigned, if it serves, and returns where.
    fn assign(&mut self, (namespace, name): &PodKey, replica_set: String) -> Option<Assignment> {
        let (container, address) = self.observed.server()?;
        let placement = Placement {
            namespace: namespace.clone(),
            name: name.clone(),
            container: container.name.clone(),
            node: self.observed.pod.as_ref()?.node.clone(),
        };
        let exits = container.exits;
        self.written = LastWrite::Assigned(Assigned {
            address,
            exits,
            replica_set,
            is_stale: false,
            has_failed: false,
            unready_since: None,
        });
        Some(Assignment {
            container: None,
            address,
            known_as: known_as(&self.observed.uid, exits),
            pid: None,
            placement: Some(placement),
        })
    }
}

impl PoolWatcher {
    pub(super) fn observe_pod(&mut self, key: PodKey, observed: Option<PoolPod>) {
        let is_same = |old: &PoolMember| {
            observed
                .as_ref()
                .is_some_and(|new| new.uid == old.observed.uid && new.pool == old.observed.pool)
        };
        if self.members.get(&key).is_some_and(|old| !is_same(old)) {
            self.mark_ended(&key);
            self.review_offer(&key);
            if let Some(old) = self.members.remove(&key) {
                self.keys.remove(&old.id);
                self.pool(&old.observed.pool).pods.remove(&key.1);
            }
        }
        let Some(observed) = observed else { return };
        self.pool(&observed.pool).pods.insert(key.1.clone());
        self.changed_members.insert(key.clone());
        if let Some(member) = self.members.get_mut(&key) {
            member.observed = observed;
        } else {
            let id = InstanceId(fastrand::u64(..));
            self.keys.insert(id, key.clone());
            self.members.insert(
                key,
                PoolMember {
                    id,
                    observed,
                    written: LastWrite::Nothing,
                    offered: None,
                    first_seen: Instant::now(),
                },
            );
        }
    }

    pub(super) fn review(&mut self, key: &PodKey, now: Instant) {
        let Some(member) = self.members.get_mut(key) else { return };
        if matches!(&member.written, LastWrite::Contested(version) if *version != member.observed.version)
        {
            member.written = LastWrite::Nothing;
        }
        if matches!(member.observed.claim_state, ClaimState::Unclaimed) {
            let pool = &member.observed.pool;
            let mistake = "its pods have no such port as skipper/port names, or none at all; declare it in the container's `ports`";
            let warning =
                member.observed.lacks_port().then(|| format!("the pool {pool}: {mistake}"));
            self.context.handles.warnings.set(None, &format!("port of {pool}"), warning);
        }
        match (&member.written, member.observed.claim_state.clone()) {
            _ if member.observed.is_ending() => self.mark_ended(key),
            (LastWrite::Assigned(_), _) => self.review_assigned(key, now),
            (LastWrite::Nothing, ClaimState::Claimed(claim)) => self.review_found(key, claim, now),
            _ => {}
        }
        self.review_offer(key);
    }

    pub(super) fn begin_claim(&mut self, id: InstanceId, function: Arc<Function>) {
        let member = self.keys.get(&id).and_then(|key| Some((key, self.members.get_mut(key)?)));
        let chosen = member.and_then(|(key, member)| {
            member.offered = None;
            let chosen = member.choose(key)?;
            member.written = LastWrite::Claiming { is_released: false };
            Some(chosen)
        });
        let Some(chosen) = chosen else {
            return self.reports.push(PoolReport::Claimed(id, ClaimOutcome::Lost));
        };
        // The address is in use again, so whichever pod had it is gone, seen or not.
        if let Some(earlier) = self.addresses.get(&chosen.address).cloned() {
            self.delete(&earlier);
            self.mark_ended(&earlier);
        }
        let context = self.context.clone();
        tokio::spawn(async move {
            let outcome = claim::take(&context, &chosen, &function).await;
            context.send(PoolInput::Claimed(Box::new(chosen), outcome));
        });
    }

    pub(super) fn finish_claim(&mut self, chosen: Chosen, outcome: ClaimResult) {
        let id = chosen.member;
        let key = chosen.key.clone();
        let member = self.members.get_mut(&key).filter(|member| {
            member.id == id && matches!(member.written, LastWrite::Claiming { .. })
        });
        let Some(member) = member else {
            let outcome = match outcome {
                ClaimResult::Lost | ClaimResult::ApiError(_) => ClaimOutcome::Lost,
                ClaimResult::Assigned => ClaimOutcome::Failed(ENDED_EARLY.into()),
                ClaimResult::Failed(cause) => ClaimOutcome::Failed(cause),
            };
            let is_claimed = matches!(outcome, ClaimOutcome::Failed(_));
            self.reports.push(PoolReport::Claimed(id, outcome));
            if is_claimed {
                self.reports.push(PoolReport::Observed(id, Observation::Gone));
            }
            return;
        };

        let pool = self.pools.entry(member.observed.pool.clone()).or_default();
        self.changed_pools.insert(member.observed.pool.clone());
        self.changed_members.insert(key.clone());
        pool.failures =
            if matches!(outcome, ClaimResult::ApiError(_)) { pool.failures + 1 } else { 0 };
        let is_wanted = matches!(member.written, LastWrite::Claiming { is_released: false });
        let is_intact = member.observed.server().is_some_and(|(container, address)| {
            container.exits == chosen.exits && address == chosen.address
        });
        let outcome = match outcome {
            ClaimResult::Assigned
                if is_wanted
                    && is_intact
                    && let Some(assignment) = member.assign(&key, chosen.replica_set.clone()) =>
            {
                pool.note_claim(Instant::now());
                self.addresses.insert(chosen.address, key.clone());
                let context = self.context.clone();
                tokio::spawn(async move { claim::note_ready(&context, &chosen).await });
                ClaimOutcome::Assigned(assignment)
            }
            ClaimResult::Assigned => ClaimOutcome::Failed(ENDED_EARLY.into()),
            ClaimResult::Failed(cause) => ClaimOutcome::Failed(cause),
            ClaimResult::Lost => {
                member.written = LastWrite::Contested(chosen.version);
                ClaimOutcome::Lost
            }
            ClaimResult::ApiError(api_error) => {
                member.written = LastWrite::Nothing;
                let retry_in = api_error.pause(pool.failures);
                ClaimOutcome::Blocked(Blockage {
                    obstacle: api_error.obstacle(),
                    retry_in,
                    cause: api_error.message,
                })
            }
        };
        if matches!(outcome, ClaimOutcome::Failed(_)) {
            self.delete(&key);
        }
        self.reports.push(PoolReport::Claimed(id, outcome));
    }

    /// A pod whose claim was lost is someone else's, and is left alone.
    pub(super) fn release(&mut self, id: InstanceId) {
        let Some(key) = self.keys.get(&id).cloned() else { return };
        match self.members.get_mut(&key).map(|member| &mut member.written) {
            Some(LastWrite::Claiming { is_released }) => *is_released = true,
            Some(LastWrite::Assigned(_)) => self.delete(&key),
            _ => {}
        }
    }

    fn delete(&mut self, key: &PodKey) {
        let Some(member) = self.members.get_mut(key) else { return };
        if let LastWrite::Assigned(assigned) =
            std::mem::replace(&mut member.written, LastWrite::Deleting)
        {
            self.addresses.remove(&assigned.address);
        }
        let context = self.context.clone();
        let key = key.clone();
        let uid = member.observed.uid.clone();
        tokio::spawn(async move { claim::delete(&context, &key, &uid).await });
    }

    /// Takes note that the pod is gone, or going.
    fn mark_ended(&mut self, key: &PodKey) {
        let Some(member) = self.members.get_mut(key) else { return };
        let earlier = std::mem::replace(&mut member.written, LastWrite::Ended);
        if let LastWrite::Assigned(assigned) = &earlier {
            self.addresses.remove(&assigned.address);
        }
        if matches!(earlier, LastWrite::Assigned(_) | LastWrite::Deleting) {
            self.reports.push(PoolReport::Observed(member.id, Observation::Gone));
        }
    }

    /// The newest revision's pods rank highest, and among those chance decides, so that two claimants
    /// seldom choose alike.
    fn review_offer(&mut self, key: &PodKey) {
        let Some(member) = self.members.get_mut(key) else { return };
        let pool = member.observed.pool.clone();
        let revision = member.choose(key).map(|chosen| {
            let set = self.pools.get(&pool).and_then(|pool| pool.sets.get(&chosen.replica_set));
            set.map_or(0, |set| set.revision)
        });
        if std::mem::replace(&mut member.offered, revision) == revision {
            return;
        }
        self.reports.push(match revision {
            Some(revision) => PoolReport::Offered {
                pool,
                member: member.id,
                rank: revision << 32 | u64::from(fastrand::u32(..)),
            },
            None => PoolReport::Withdrawn { pool, member: member.id },
        });
    }

    fn review_assigned(&mut self, key: &PodKey, now: Instant) {
        let Some(PoolMember { id, observed, written: LastWrite::Assigned(assigned), .. }) =
            self.members.get_mut(key)
        else {
            return;
        };
        let is_intact = observed.running_server().is_some_and(|(container, address)| {
            container.exits == assigned.exits && address == assigned.address
        });
        let mut observe = |observation| self.reports.push(PoolReport::Observed(*id, observation));
        let failure = match (observed.server(), assigned.unready_since) {
            _ if !is_intact => Some("has exited, and so lost its assignment"),
            _ if assigned.has_failed => None,
            (Some(_), unready_since) => {
                assigned.unready_since = None;
                if unready_since.is_some() {
                    observe(Observation::Ready);
                }
                None
            }
            (None, None) => {
                assigned.unready_since = Some(now);
                self.member_deadlines.insert((now + UNREADY_GRACE, key.clone()));
                observe(Observation::Interrupted("is not ready at the moment".into()));
                None
            }
            (None, Some(since)) => (now >= since + UNREADY_GRACE).then_some("is no longer ready"),
        };
        if let Some(failure) = failure
            && !assigned.has_failed
        {
            assigned.has_failed = true;
            self.reports
                .push(PoolReport::Observed(*id, Observation::Unhealthy(Failure::new(failure))));
        }
        let is_stale = self
            .pools
            .get(&observed.pool)
            .is_some_and(|pool| pool.has_moved_on_from(&assigned.replica_set));
        if is_stale && !assigned.is_stale {
            assigned.is_stale = true;
            self.reports.push(PoolReport::Observed(*id, Observation::Stale));
        }
    }

    /// Adopts or deletes a pod that was claimed before this controller began, or by Skipper beside it.
    fn review_found(&mut self, key: &PodKey, claim: PodClaim, now: Instant) {
        let Some(member) = self.members.get_mut(key) else { return };
        let is_lost = member
            .observed
            .running_server()
            .is_some_and(|(container, _)| claim.is_lost_by(container));
        let was_assigned = claim.function.is_some();
        if !is_lost
            && let Some(function) = claim.function
            && let Some(assignment) = member.assign(key, claim.replica_set)
        {
            info!(service = %function.id(), instance = %member.id, pod = key.1, "adopted");
            self.addresses.insert(assignment.address, key.clone());
            let found = FoundMember { member: member.id, function, assignment, release: None };
            self.reports.push(PoolReport::Found(Box::new(found)));
            return self.review_assigned(key, now);
        }

        // Whoever claimed it may still be assigning it, and its clock may be wrong.
        let limit = 2 * self.context.assigner.settings.assign_timeout;
        let age = claim
            .assigned_at
            .and_then(|at| Duration::try_from(Timestamp::now().duration_since(at)).ok());
        let left = limit.saturating_sub(age.unwrap_or_default().max(now - member.first_seen));
        let left =
            if was_assigned { UNREADY_GRACE.saturating_sub(now - member.first_seen) } else { left };
        if is_lost || left.is_zero() {
            warn!(
                pool = member.observed.pool,
                pod = key.1,
                "deleting a pod that is claimed but has no working assignment"
            );
            self.delete(key);
        } else {
            self.member_deadlines.insert((now + left, key.clone()));
        }
    }
}

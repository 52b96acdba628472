//! This decides which of a workload's pods is which of the planner's instances. It does no I/O.
//!
//! The planner asks for instances one by one, but Kubernetes is only told a number, and makes and
//! replaces pods as it sees fit. So an instance is a place in that number, which the next free pod
//! fills. When a pod is lost its place remains, and the planner is told of a successor.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::Port;
use rouse_shared::name::InstanceId;

use super::member::{Health, Member};
use crate::planner::Failure;
use crate::planner::InstanceState;
use crate::planner::{Observation, Obstacle, Severity};
use crate::platform::probe::ProbeError;
use crate::platforms::kubernetes::cache::Pods;
use crate::platforms::kubernetes::pod::{BackOff, ObservedPod};

#[derive(Default)]
pub struct Roster {
    pub port: Option<Port>,
    /// Only a StatefulSet has this. Its pods are not interchangeable.
    pub first_ordinal: Option<u32>,
    /// The count is sure to keep this many pods. One that turns up beyond that is about to be
    /// deleted.
    pub places: Option<u32>,
    pub members: Vec<Member>,
    /// Several pods in a row have been given up, so an image that cannot be pulled is no passing trouble.
    pub has_failed_to_pull: bool,
    /// No instance may have these pods, which are keyed by uid.
    pub excluded: HashMap<String, Exclusion>,
    /// These are for the planner, in order.
    pub observations: Vec<(InstanceId, Observation)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion {
    /// The count has been lowered to remove the pod.
    ScaledAway,
    /// The pod was stopped because it does not serve.
    Unhealthy,
}

impl Roster {
    pub fn wanted(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_wanted)
    }

    pub fn member(&mut self, id: InstanceId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.id == id)
    }

    /// Returns the pods that are alive, and belong to no instance that is wanted.
    pub fn surplus<'a>(&self, pods: &'a Pods) -> Vec<&'a Arc<ObservedPod>> {
        let held: HashSet<&str> =
            self.wanted().filter_map(|member| Some(member.pod.as_ref()?.uid.as_str())).collect();
        pods.values().filter(|pod| !pod.is_ending && !held.contains(pod.uid.as_str())).collect()
    }

    pub fn add(&mut self, id: InstanceId) {
        let ordinal = self.first_ordinal.and_then(|_| {
            let taken: HashSet<u32> = self.wanted().filter_map(|member| member.ordinal).collect();
            (0..).find(|ordinal| !taken.contains(ordinal))
        });
        self.register(Member::new(id, ordinal));
    }

    /// `may_replace` is false for someone else's pods, which Rouse cannot have replaced.
    pub fn stop(&mut self, id: InstanceId, may_replace: bool) {
        let Some(member) = self.member(id).filter(|member| member.is_wanted) else { return };
        member.is_wanted = false;
        if may_replace
            && !member.is_serving()
            && let Some(pod) = member.pod.clone()
        {
            self.excluded.insert(pod.uid.clone(), Exclusion::Unhealthy);
        }
    }

    /// Takes note that an instance's pod has passed its probes.
    pub fn pass(&mut self, id: InstanceId) {
        let port = self.port.clone();
        let Some(member) = self.member(id).filter(|member| member.is_wanted) else { return };
        member.mark_up(Health::Passed { has_served: member.has_served() }, port.as_ref());
    }

    /// Tells the planner something that changes nothing here.
    pub fn pass_on(&mut self, id: InstanceId, observation: Observation) {
        if self.member(id).is_some_and(|member| member.is_wanted) {
            self.observations.push((id, observation));
        }
    }

    pub fn fail(&mut self, id: InstanceId, failure: Failure) {
        let Some(member) = self.member(id).filter(|member| member.is_wanted) else { return };
        member.health = Health::Failing;
        member.obstacle = None;
        self.observations.push((id, Observation::Unhealthy(failure)));
    }

    /// Takes note that an instance's pod does not answer attempts to connect.
    pub fn mark_unreachable(&mut self, id: InstanceId) {
        let Some(member) = self.member(id).filter(|member| member.is_wanted) else { return };
        let cause = ProbeError::Unreachable.to_string();
        member.is_out_of_reach = member.has_served();
        let observation = if member.is_serving() {
            member.health = Health::Failing;
            Observation::Interrupted(cause)
        } else {
            Observation::Probed(cause)
        };
        self.observations.push((id, observation));
    }

    /// Ends the instances whose pods the count's owner has scaled away.
    pub fn give_up_lost_places(&mut self) {
        let Some(places) = self.places.filter(|places| *places > 0) else { return };
        let mut excess = self.wanted().count().saturating_sub(places as usize);
        let is_lost = |member: &mut Member| {
            let is_beyond = member.ordinal.map_or(excess > 0, |ordinal| ordinal >= places);
            let is_lost = is_beyond && member.is_wanted && member.pod.is_none();
            excess = excess.saturating_sub(is_lost.into());
            is_lost
        };
        let lost = self.members.extract_if(.., is_lost);
        self.observations.extend(lost.map(|member| (member.id, Observation::Gone)));
    }

    /// Returns the pods that are no instance's, and of which their parent has yet to delete some.
    pub fn excess(&self, pods: &Pods) -> Vec<Arc<ObservedPod>> {
        let crowded = self.crowded(pods);
        self.surplus(pods)
            .into_iter()
            .filter(|pod| crowded.contains(pod.parent.as_str()))
            .cloned()
            .collect()
    }

    pub fn mark_scaled_away(&mut self, pods: &[Arc<ObservedPod>]) {
        for pod in pods {
            self.excluded.entry(pod.uid.clone()).or_insert(Exclusion::ScaledAway);
        }
    }

    /// Gives up every instance, and leaves their pods as they are.
    pub fn release_all(&mut self) {
        self.observations
            .extend(self.members.drain(..).map(|member| (member.id, Observation::Gone)));
    }

    /// Brings every member up to date with the pods.
    pub fn settle(&mut self, pods: &Pods) {
        let alive: HashSet<&str> =
            pods.values().filter(|pod| !pod.is_ending).map(|pod| pod.uid.as_str()).collect();
        self.excluded.retain(|uid, _| alive.contains(uid.as_str()));
        for member in std::mem::take(&mut self.members) {
            self.follow(member, pods);
        }
        self.fill_places(pods);
        self.admit(pods);
    }

    /// `without_pod` is why no pod is being made, if that is known.
    pub fn review_obstacles(&mut self, without_pod: Option<&Obstacle>) {
        for member in self.members.iter_mut().filter(|member| member.is_wanted) {
            let obstacle = match &member.pod {
                _ if member.is_serving() => None,
                Some(pod) if pod.back_off == Some(BackOff::Pull) && self.has_failed_to_pull => {
                    let obstacle = member.find_obstacle(pod, self.port.as_ref());
                    obstacle.map(|obstacle| Obstacle { severity: Severity::Fatal, ..obstacle })
                }
                Some(pod) => member.find_obstacle(pod, self.port.as_ref()),
                None => without_pod.cloned(),
            };
            if member.obstacle != obstacle {
                member.obstacle = obstacle.clone();
                self.observations.push((member.id, Observation::Obstructed(obstacle)));
            }
        }
    }

    /// Returns the parents that have more pods than the count.
    fn crowded<'a>(&self, pods: &'a Pods) -> HashSet<&'a str> {
        let mut sizes: HashMap<&str, u32> = HashMap::new();
        for pod in pods.values().filter(|pod| !pod.is_ending) {
            *sizes.entry(&pod.parent).or_default() += 1;
        }
        sizes.retain(|_, size| self.places.is_some_and(|places| *size > places));
        sizes.into_keys().collect()
    }

    /// Lets the pods that have passed their probes serve. None begins to while its ReplicaSet has
    /// one to delete, for the choice may fall on it.
    fn admit(&mut self, pods: &Pods) {
        let is_waiting =
            |member: &Member| member.is_wanted && matches!(member.health, Health::Passed { .. });
        if !self.members.iter().any(is_waiting) {
            return;
        }
        let crowded = self.crowded(pods);
        let is_at_risk = |member: &Member| {
            member.ordinal.is_none()
                && member.pod.as_ref().is_some_and(|pod| crowded.contains(pod.parent.as_str()))
        };
        for member in
            self.members.iter_mut().filter(|member| is_waiting(member) && !is_at_risk(member))
        {
            member.health = Health::Serving;
            member.obstacle = None;
            self.observations.extend(member.identity(self.port.as_ref()));
            self.observations.push((member.id, Observation::Ready));
        }
    }

    fn register(&mut self, member: Member) {
        if let Some(ordinal) = member.ordinal {
            self.observations.push((member.id, Observation::Numbered(ordinal)));
        }
        self.members.push(member);
    }

    /// Puts a member back as its pod now is, or its successor, or both, or neither.
    fn follow(&mut self, mut member: Member, pods: &Pods) {
        let had_pod = member.pod.is_some();
        member.pod = member
            .pod
            .and_then(|old| pods.get(&old.name).filter(|pod| pod.uid == old.uid).cloned());
        let is_lost = had_pod && member.pod.as_ref().is_none_or(|pod| pod.is_ending);
        let container = member.server(self.port.as_ref()).map(|(container, _)| container.clone());
        let crashed = container.filter(|container| {
            member.health != Health::Starting && !is_lost && container.exits > member.earlier_exits
        });

        if member.is_wanted && (is_lost || crashed.is_some()) {
            let mut successor = Member::new(InstanceId(fastrand::u64(..)), member.ordinal);
            if let Some(container) = crashed {
                self.observations.push((
                    member.id,
                    Observation::Exited(container.failure(InstanceState::Ready)),
                ));
                successor.pod = member.pod.take();
                successor.earlier_exits = container.exits;
            }
            member.is_wanted = false;
            self.observations.push((member.id, Observation::ReplacedBy(successor.id)));
            self.register(successor);
        }
        if member.is_wanted || member.pod.is_some() {
            self.members.push(member);
        } else {
            self.observations.push((member.id, Observation::Gone));
        }
    }

    /// Gives pods to the instances that lack one, the best first. A pod whose instance was stopped
    /// is free again until the count is lowered to remove it.
    fn fill_places(&mut self, pods: &Pods) {
        if self.wanted().all(|member| member.pod.is_some()) {
            return;
        }
        let mut free = self.surplus(pods);
        free.retain(|pod| !self.excluded.contains_key(&pod.uid));
        free.sort_by_key(|pod| (pod.stage, pod.deletion_cost));
        let spent_lives: HashMap<String, u32> =
            (self.members.iter().filter(|member| !member.is_wanted))
                .filter_map(|member| {
                    Some((
                        member.pod.as_ref()?.uid.clone(),
                        member.earlier_exits + u32::from(member.has_served()),
                    ))
                })
                .collect();
        let mut taken = HashSet::new();
        let filled = self.wanted().filter(|member| member.pod.is_some()).count();
        for member in
            self.members.iter_mut().filter(|member| member.is_wanted && member.pod.is_none())
        {
            if self.places.is_some_and(|places| filled + taken.len() >= places as usize) {
                break;
            }
            let ordinal = member.ordinal.zip(self.first_ordinal).map(|(own, first)| own + first);
            let Some(best) =
                free.iter().rposition(|pod| ordinal.is_none() || pod.ordinal() == ordinal)
            else {
                continue;
            };
            let pod = free.remove(best);
            let running =
                pod.server(self.port.as_ref()).filter(|(container, _)| container.is_running);
            // A life that has served is no failure to start, however late its end is reported.
            let own =
                running.map_or(0, |(container, _)| container.exits + u32::from(pod.is_ready()));
            member.earlier_exits = own.max(spent_lives.get(&pod.uid).copied().unwrap_or(0));
            member.pod = Some(pod.clone());
            taken.insert(&pod.uid);
        }
        let is_succeeded = |member: &mut Member| {
            !member.is_wanted && member.pod.as_ref().is_some_and(|pod| taken.contains(&pod.uid))
        };
        self.observations.extend(
            self.members.extract_if(.., is_succeeded).map(|member| (member.id, Observation::Gone)),
        );
    }
}

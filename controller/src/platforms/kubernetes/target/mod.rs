//! One Deployment or StatefulSet that Rouse scales, and the instances that are its pods.

mod count;
mod member;
mod roster;
mod scale;
#[cfg(test)]
mod tests;
mod trouble;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use rouse_shared::config::{ReleaseId, Workload, WorkloadKind};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::Instant;
use tracing::info;

use super::api::Fault;
use super::cache::{Knowledge, Pods};
use super::keeper::{Charge, Keeper, Manner, Verdict};
use super::notices::{Notice, Notices};
use super::pod::Pod;
use super::workload::Role;
use super::{Reach, logs};
use crate::planner::{Adopted, Event, Observation};
use crate::planner::{Failure, InstanceState, Placement};
use count::Count;
use member::Standing;
use roster::Roster;
use scale::Step;

/// A count can be set to billions. The planner keeps a thousand instances at most.
const MOST_ADOPTED: usize = 5000;

pub struct Target {
    pub service: ServiceId,
    pub release: ReleaseId,
    /// Rouse made the workload, for this release.
    pub is_owned: bool,
    /// No instance of the workload will be started again.
    pub is_retired: bool,
    /// This is recorded when the count next leaves or reaches zero.
    pub announcement: Option<Notice>,
    charge: Arc<Charge>,
    roster: Roster,
    count: Count,
    tended: HashMap<InstanceId, Tended>,
    /// This is the last step, until its effect is overdue.
    last_step: Option<(Step, Instant)>,
    /// The workload has had fewer pods than its count since then, for no known reason.
    filling_since: Option<Instant>,
    pub deadline: Option<Instant>,
}

/// This is a wanted instance that has a pod, and what the planner has been told of that.
struct Tended {
    keeper: Keeper,
    node: Option<String>,
    has_address: bool,
}

/// This says whether the objects that a workload's pods need are there.
pub enum Groundwork<'a> {
    Done,
    Pending(Option<&'a Fault>),
}

impl Target {
    pub fn new(
        workload: Workload,
        service: ServiceId,
        release: ReleaseId,
        manner: Manner,
        is_owned: bool,
        reach: Reach,
    ) -> Self {
        let first_ordinal = (workload.kind == WorkloadKind::StatefulSet).then_some(0);
        Self {
            service,
            release,
            is_owned,
            is_retired: false,
            announcement: None,
            roster: Roster { port: manner.port.clone(), first_ordinal, ..Roster::default() },
            charge: Arc::new(Charge { workload, manner, reach }),
            count: Count::default(),
            tended: HashMap::new(),
            last_step: None,
            filling_since: None,
            deadline: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.roster.members.is_empty()
    }

    pub fn pod_of(&self, instance: InstanceId) -> Option<&Pod> {
        self.roster.members.iter().find(|member| member.id == instance)?.pod.as_deref()
    }

    pub fn start(&mut self, instance: InstanceId) {
        self.roster.add(instance);
    }

    pub fn stop(&mut self, instance: InstanceId) {
        self.roster.stop(instance, self.is_owned);
        self.tended.remove(&instance);
    }

    pub fn check(&self, instance: InstanceId) {
        if let Some(tended) = self.tended.get(&instance) {
            tended.keeper.check();
        }
    }

    pub fn let_go(mut self, events: &mut Vec<Event>) {
        self.roster.let_go();
        self.pass_on_news(events);
        self.warn(None);
    }

    pub fn on_health_report(&mut self, instance: InstanceId, verdict: Verdict) {
        match verdict {
            Verdict::Serves => self.roster.pass(instance),
            Verdict::Fails(miss) => self.roster.fail(instance, Failure::new(miss)),
            Verdict::Hint(obstacle) => {
                if let Some(member) = self.roster.member(instance) {
                    member.hint = Some(obstacle);
                }
            }
        }
    }

    /// Tells the planner what has changed, and begins the next write.
    pub fn settle(
        &mut self,
        knowledge: Knowledge<'_>,
        groundwork: Groundwork<'_>,
        notices: &Notices,
        events: &mut Vec<Event>,
    ) {
        let now = Instant::now();
        let (seen, pods) = match knowledge {
            Knowledge::Known(seen, pods) => (seen, pods),
            Knowledge::Unknown(fault) => {
                self.roster.settle(&Pods::new());
                self.roster.review_obstacles(fault.map(Fault::obstacle).as_ref());
                return self.pass_on_news(events);
            }
        };
        // Someone else's object may have the name.
        let seen = seen.filter(|seen| self.is_owned == matches!(seen.role, Role::Owned(_)));
        let pods = if seen.is_none() { &Pods::new() } else { pods };
        self.roster.first_ordinal =
            self.roster.first_ordinal.map(|_| seen.map_or(0, |seen| seen.first_ordinal));

        let was_set_by_another = self.count.see(seen, now);
        if was_set_by_another || self.overdue_at().is_some_and(|at| at <= now) {
            self.forget_last_step();
        }
        self.roster.places = self.count.least();
        self.roster.settle(pods);
        if was_set_by_another {
            self.adopt(pods, events);
            self.expect_deletions(pods, now);
        }
        let without_pod = self.report(seen, &groundwork, notices);
        self.roster.review_obstacles(without_pod.as_ref());
        self.pass_on_news(events);
        self.tend(events);

        let is_filling = without_pod.is_none()
            && self.count.known().is_some_and(|known| scale::is_filling(pods, known));
        self.filling_since = is_filling.then(|| self.filling_since.unwrap_or(now));
        let next_write = seen
            .filter(|seen| !seen.deletes_claims)
            .and_then(|seen| self.write(seen, pods, matches!(groundwork, Groundwork::Done), now));
        let deadlines = [next_write, self.overdue_at(), self.count.peace_at()];
        self.deadline = deadlines.into_iter().flatten().filter(|deadline| *deadline > now).min();
    }

    /// Whoever raises the count has started instances, and the planner decides what becomes of them.
    fn adopt(&mut self, pods: &Pods, events: &mut Vec<Event>) {
        self.pass_on_news(events);
        let missing =
            (self.count.known().unwrap_or(0) as usize).saturating_sub(self.roster.wanted().count());
        let found: Vec<InstanceId> =
            (0..missing.min(MOST_ADOPTED)).map(|_| InstanceId(fastrand::u64(..))).collect();
        for id in &found {
            self.roster.add(*id);
        }
        self.roster.settle(pods);
        let Manner { port, http2, .. } = &self.charge.manner;
        for member in self.roster.members.iter_mut().filter(|member| found.contains(&member.id)) {
            let address = member.server(port.as_ref()).and_then(|(_, address)| address);
            if address.is_some() && member.pod.as_ref().is_some_and(|pod| pod.is_ready()) {
                member.rise(Standing::Serving, port.as_ref());
            }
            let pod = member.pod.as_ref().map(|pod| pod.name.as_str());
            info!(service = %self.service, instance = %member.id, pod, "adopted");
            events.push(Event::Adopted(Adopted {
                service: self.service.clone(),
                instance: member.id,
                release: self.release,
                state: if member.is_serving() {
                    InstanceState::Ready
                } else {
                    InstanceState::Starting
                },
                address,
                http2: *http2,
                pid: None,
                host_port: None,
            }));
            self.roster.news.extend(member.identity(port.as_ref()));
        }
    }

    fn pass_on_news(&mut self, events: &mut Vec<Event>) {
        let news = std::mem::take(&mut self.roster.news);
        for (index, (instance, observation)) in news.iter().enumerate() {
            // The output of a container that has exited is with the pod, which its successor has.
            let has_pod_now = match (observation, news.get(index + 1)) {
                (Observation::Exited(_), Some((_, Observation::ReplacedBy(successor)))) => {
                    Some(successor)
                }
                (Observation::Obstructed(Some(obstacle)), _)
                    if obstacle.failure.exit_status.is_some() =>
                {
                    Some(instance)
                }
                _ => None,
            };
            if let Observation::ReplacedBy(successor) = observation {
                info!(service = %self.service, %instance, %successor, "its pod or container has ended");
            }
            if let Some(placement) =
                has_pod_now.and_then(|holder| self.placement(self.pod_of(*holder)?))
            {
                logs::quote_last_lines(self.charge.reach.clone(), self.service.clone(), placement);
            }
            events.push(Event::Observed(self.service.clone(), *instance, observation.clone()));
        }
    }

    /// Gives each wanted instance that has a pod a monitor, and tells the planner where it is.
    fn tend(&mut self, events: &mut Vec<Event>) {
        let mut before = std::mem::take(&mut self.tended);
        for member in self.roster.wanted() {
            let Some(pod) = &member.pod else { continue };
            let mut tell = |observation| {
                events.push(Event::Observed(self.service.clone(), member.id, observation))
            };
            let known = before.remove(&member.id);
            if known.as_ref().is_none_or(|known| known.node != pod.node)
                && let Some(placement) = self.placement(pod)
            {
                tell(Observation::Placed(placement));
            }
            let address = member.server(self.roster.port.as_ref()).and_then(|(_, address)| address);
            if let Some(address) =
                address.filter(|_| !known.as_ref().is_some_and(|known| known.has_address))
            {
                tell(Observation::Launched { address, pid: None });
            }
            let start =
                || Keeper::start(member.id, pod.clone(), member.is_serving(), self.charge.clone());
            let keeper = known.map_or_else(start, |known| known.keeper);
            keeper.show(pod);
            self.tended.insert(
                member.id,
                Tended { keeper, node: pod.node.clone(), has_address: address.is_some() },
            );
        }
    }

    fn placement(&self, pod: &Pod) -> Option<Placement> {
        let server = pod.server(self.roster.port.as_ref()).map(|(container, _)| container);
        Some(Placement {
            namespace: self.charge.workload.namespace.clone(),
            name: pod.name.clone(),
            container: server.or(pod.containers.first())?.name.clone(),
            node: pod.node.clone(),
        })
    }
}

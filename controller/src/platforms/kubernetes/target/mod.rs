//! This is one Deployment or StatefulSet that Rouse scales, and the instances that are its pods.

mod count;
mod member;
mod problems;
mod replace;
mod roster;
mod scale;
#[cfg(test)]
mod tests;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use rouse_shared::config::{Port, ReleaseId, Workload, WorkloadKind};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::Instant;
use tracing::info;

use super::api::ApiError;
use super::cache::{Pods, WorkloadLookup};
use super::monitor::{HealthReport, MonitorContext, PodMonitor, ProbeSpec};
use super::notices::{Notice, Notices, RecentWarnings};
use super::pod::ObservedPod;
use super::workload::Role;
use super::{Handles, logs};
use crate::planner::{Adopted, Event, Observation};
use crate::planner::{Failure, InstanceState, Placement};
use count::ReplicaCount;
use member::Health;
use replace::Replacements;
use roster::Roster;
use scale::ScaleWrite;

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
    pub rights: Rights,
    /// This is the digest of the image that the first pod to serve has run.
    pub proven_digest: Option<Box<str>>,
    pub recent_warnings: RecentWarnings,
    replacements: Replacements,
    monitor_context: Arc<MonitorContext>,
    roster: Roster,
    count: ReplicaCount,
    monitored: HashMap<InstanceId, MonitoredPod>,
    /// This is the last step, until its effect is overdue.
    last_step: Option<(ScaleWrite, Instant)>,
    /// The workload has had fewer pods than its count since then, for no known reason.
    filling_since: Option<Instant>,
    pub deadline: Option<Instant>,
}

/// This says how far Rouse may change a workload's count.
#[derive(Clone, Copy, Default)]
pub struct Rights {
    /// With this, the count is someone else's, and Rouse only goes between zero and so many.
    pub owners_size: Option<u32>,
    /// The count that was found has yet to be stored, and would be lost.
    pub must_not_shrink: bool,
}

/// This is a wanted instance that has a pod, and what the planner has been told of that.
struct MonitoredPod {
    monitor: PodMonitor,
    node: Option<String>,
    has_address: bool,
}

/// This says whether the objects that a workload's pods need are there.
pub enum Prerequisites<'a> {
    Done,
    Pending(Option<&'a ApiError>),
}

impl Target {
    pub fn new(
        workload: Workload,
        service: ServiceId,
        release: ReleaseId,
        probe_spec: ProbeSpec,
        handles: Handles,
    ) -> Self {
        let first_ordinal = (workload.kind == WorkloadKind::StatefulSet).then_some(0);
        Self {
            service,
            release,
            is_owned: probe_spec.is_owned,
            is_retired: false,
            announcement: None,
            rights: Rights::default(),
            proven_digest: None,
            recent_warnings: RecentWarnings::default(),
            replacements: Replacements::default(),
            roster: Roster { port: probe_spec.port.clone(), first_ordinal, ..Roster::default() },
            monitor_context: Arc::new(MonitorContext { workload, probe_spec, handles }),
            count: ReplicaCount::default(),
            monitored: HashMap::new(),
            last_step: None,
            filling_since: None,
            deadline: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.roster.members.is_empty()
    }

    pub fn is_asleep(&self) -> bool {
        self.is_empty() && self.count.is_surely_zero()
    }

    pub fn port(&self) -> Option<&Port> {
        self.roster.port.as_ref()
    }

    pub fn pod_of(&self, instance: InstanceId) -> Option<&ObservedPod> {
        self.roster.members.iter().find(|member| member.id == instance)?.pod.as_deref()
    }

    pub fn start(&mut self, instance: InstanceId) {
        self.roster.add(instance);
    }

    pub fn stop(&mut self, instance: InstanceId) {
        self.roster.stop(instance, self.is_owned);
        self.monitored.remove(&instance);
    }

    pub fn check(&mut self, instance: InstanceId) {
        if self.roster.member(instance).is_some_and(|member| member.obstacle.is_some()) {
            self.replacements.hurry();
        }
        if let Some(monitored) = self.monitored.get(&instance) {
            monitored.monitor.check();
        }
    }

    pub fn release_all(mut self, events: &mut Vec<Event>) {
        self.roster.release_all();
        self.report_observations(events);
        self.warn(None);
    }

    pub fn on_health_report(&mut self, instance: InstanceId, health: HealthReport) {
        match health {
            HealthReport::TakesTls(takes_tls) => {
                self.roster.pass_on(instance, Observation::TakesTls(takes_tls))
            }
            HealthReport::Probed(result) => {
                self.roster.pass_on(instance, Observation::Probed(result))
            }
            HealthReport::Silent(time) => {
                self.roster.pass_on(instance, Observation::Unresponsive(time))
            }
            HealthReport::Unreachable => self.roster.mark_unreachable(instance),
            HealthReport::Serves => self.roster.pass(instance),
            HealthReport::Fails(failure) => self.roster.fail(instance, Failure::new(failure)),
            HealthReport::Hint(obstacle) => {
                if let Some(member) = self.roster.member(instance) {
                    member.hint = Some(obstacle);
                }
            }
        }
    }

    /// Tells the planner what has changed, and begins the next write.
    pub fn settle(
        &mut self,
        lookup: WorkloadLookup<'_>,
        prerequisites: Prerequisites<'_>,
        notices: &Notices,
        events: &mut Vec<Event>,
    ) {
        let now = Instant::now();
        let (observed, pods) = match lookup {
            WorkloadLookup::Known(observed, pods) => (observed, pods),
            WorkloadLookup::Unknown(api_error) => {
                self.roster.settle(&Pods::new());
                self.roster.review_obstacles(api_error.map(ApiError::obstacle).as_ref());
                return self.report_observations(events);
            }
        };
        // Someone else's object may have the name.
        let observed =
            observed.filter(|observed| self.is_owned == matches!(observed.role, Role::Owned(_)));
        let pods = if observed.is_none() { &Pods::new() } else { pods };
        self.roster.first_ordinal = self
            .roster
            .first_ordinal
            .map(|_| observed.map_or(0, |observed| observed.first_ordinal));

        let was_set_by_another =
            self.count.observe(observed, self.rights.owners_size.is_some(), now);
        if was_set_by_another || self.overdue_at().is_some_and(|at| at <= now) {
            self.forget_last_step();
        }
        self.roster.places = self.count.least();
        self.roster.settle(pods);
        if self.rights.owners_size.is_some() && !self.count.is_in_doubt() {
            self.roster.give_up_lost_places();
        }
        if was_set_by_another {
            self.adopt(pods, events);
            self.expect_deletions(pods, now);
        }
        let without_pod = self.report(observed, &prerequisites, notices);
        self.roster.has_failed_to_pull = self.replacements.have_failed();
        self.roster.review_obstacles(without_pod.as_ref());
        self.report_observations(events);
        self.update_monitors(events);

        if self.proven_digest.is_none() {
            let serving = self.roster.wanted().filter(|member| member.is_serving());
            self.proven_digest =
                serving.filter_map(|member| member.pod.as_ref()?.image_digest.clone()).next();
        }

        let is_filling = without_pod.is_none()
            && self.count.known().is_some_and(|known| scale::is_filling(pods, known));
        self.filling_since = is_filling.then(|| self.filling_since.unwrap_or(now));
        let next_write =
            observed.filter(|observed| !observed.deletes_claims).and_then(|observed| {
                self.write(observed, pods, matches!(prerequisites, Prerequisites::Done), now)
            });
        let next_replacement = self.replace_stuck_pods(now);
        let deadlines =
            [next_write, next_replacement, self.overdue_at(), self.count.contest_ends_at()];
        self.deadline = deadlines.into_iter().flatten().filter(|deadline| *deadline > now).min();
    }

    /// Whoever raises the count has started instances, and the planner decides what becomes of them.
    fn adopt(&mut self, pods: &Pods, events: &mut Vec<Event>) {
        self.report_observations(events);
        let missing =
            (self.count.known().unwrap_or(0) as usize).saturating_sub(self.roster.wanted().count());
        let found: Vec<InstanceId> =
            (0..missing.min(MOST_ADOPTED)).map(|_| InstanceId(fastrand::u64(..))).collect();
        for id in &found {
            self.roster.add(*id);
        }
        self.roster.settle(pods);
        let ProbeSpec { port, http2, .. } = &self.monitor_context.probe_spec;
        for member in self.roster.members.iter_mut().filter(|member| found.contains(&member.id)) {
            let address = member.server(port.as_ref()).and_then(|(_, address)| address);
            if address.is_some() && member.pod.as_ref().is_some_and(|pod| pod.is_ready()) {
                member.mark_up(Health::Serving, port.as_ref());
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
            self.roster.observations.extend(member.identity(port.as_ref()));
        }
    }

    fn report_observations(&mut self, events: &mut Vec<Event>) {
        let observations = std::mem::take(&mut self.roster.observations);
        for (index, (instance, observation)) in observations.iter().enumerate() {
            // The output of a container that has exited is with the pod, which its successor has.
            let has_pod_now = match (observation, observations.get(index + 1)) {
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
                logs::report_last_lines(
                    self.monitor_context.handles.clone(),
                    self.service.clone(),
                    placement,
                );
            }
            events.push(Event::Observed(self.service.clone(), *instance, observation.clone()));
        }
    }

    /// Gives each wanted instance that has a pod a monitor, and tells the planner where it is.
    fn update_monitors(&mut self, events: &mut Vec<Event>) {
        let mut before = std::mem::take(&mut self.monitored);
        for member in self.roster.wanted() {
            let Some(pod) = &member.pod else { continue };
            let mut report = |observation| {
                events.push(Event::Observed(self.service.clone(), member.id, observation))
            };
            let known = before.remove(&member.id);
            if known.as_ref().is_none_or(|known| known.node != pod.node)
                && let Some(placement) = self.placement(pod)
            {
                report(Observation::Placed(placement));
            }
            let address = member.server(self.roster.port.as_ref()).and_then(|(_, address)| address);
            if let Some(address) =
                address.filter(|_| !known.as_ref().is_some_and(|known| known.has_address))
            {
                report(Observation::Launched { address, pid: None });
            }
            let start = || {
                PodMonitor::start(
                    member.id,
                    pod.clone(),
                    member.is_serving(),
                    self.monitor_context.clone(),
                )
            };
            let monitor = known.map_or_else(start, |known| known.monitor);
            monitor.update(pod);
            self.monitored.insert(
                member.id,
                MonitoredPod { monitor, node: pod.node.clone(), has_address: address.is_some() },
            );
        }
    }

    fn placement(&self, pod: &ObservedPod) -> Option<Placement> {
        let server = pod.server(self.roster.port.as_ref()).map(|(container, _)| container);
        Some(Placement {
            namespace: self.monitor_context.workload.namespace.clone(),
            name: pod.name.clone(),
            container: server.or(pod.containers.first())?.name.clone(),
            node: pod.node.clone(),
        })
    }
}

//! This carries out what the planner asks for.

use std::collections::HashMap;

use rouse_shared::config::{ReleaseId, Workload};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::Instant;

use super::Operator;
use crate::planner::{Event, Failure, Observation, PersistedState, ServiceState};
use crate::platforms::kubernetes::history;
use crate::platforms::kubernetes::notices::Notice;
use crate::platforms::kubernetes::target::Target;
use crate::platforms::kubernetes::usage::{self, Batch};

/// The driver asks this of the operator.
pub enum OperatorRequest {
    Start(ServiceId, InstanceId, ReleaseId),
    Stop(InstanceId),
    Check(InstanceId),
    Measure(ServiceId, Vec<InstanceId>),
    Save(ServiceId, PersistedState),
    SaveHistory(String),
    /// The notice is about the start that follows.
    AnnounceWake(Notice),
    AnnounceSleep(ServiceId, Notice),
    /// The notice is about a start that is not going well.
    Warn(ServiceId, Notice),
    ShowState(ServiceId, ServiceState, Option<String>),
}

impl Operator {
    pub(super) fn carry_out(&mut self, request: OperatorRequest) {
        match request {
            OperatorRequest::Start(service, instance, release) => {
                self.start(service, instance, release)
            }
            OperatorRequest::Stop(instance) => {
                if let Some(target) = self.target_of(instance) {
                    target.stop(instance);
                }
            }
            OperatorRequest::Check(instance) => {
                if let Some(target) = self.target_of(instance) {
                    target.check(instance);
                }
            }
            OperatorRequest::Measure(service, instances) => self.measure(service, &instances),
            OperatorRequest::Save(service, persisted) => {
                self.services.change(&service, |record| record.state.persisted = persisted)
            }
            OperatorRequest::SaveHistory(document) => self.want_history(document),
            OperatorRequest::AnnounceWake(notice) => self.waking = Some(notice),
            OperatorRequest::AnnounceSleep(service, notice) => {
                if let Some(good) = self.services.good_release(&service)
                    && let Some((_, target)) = self.services.target_of(&service, good)
                {
                    target.announcement = Some(notice);
                }
            }
            OperatorRequest::Warn(service, notice) => self.warn_once(&service, Some(notice)),
            OperatorRequest::ShowState(service, state, reason) => {
                self.show_state(&service, state, reason)
            }
        }
    }

    pub fn want_history(&mut self, document: String) {
        let install = &self.services.install;
        self.services
            .inventory
            .want(&history::name(install), vec![history::object(install, document)]);
    }

    /// Records a warning on the service's newest workload, unless that has just had the same. `None` says that all is
    /// well again.
    fn warn_once(&mut self, service: &ServiceId, notice: Option<Notice>) {
        let release = self.services.record(service).and_then(|record| record.configured.as_ref());
        let Some(release) = release.map(|release| release.id()) else { return };
        let Some((workload, target)) = self.services.target_of(service, release) else { return };
        let workload = workload.clone();
        if let Some(notice) = target.recent_warnings.note(notice) {
            self.record(&workload, notice);
        }
    }

    fn show_state(&mut self, service: &ServiceId, state: ServiceState, reason: Option<String>) {
        let status =
            reason.map_or(format!("{state:?}"), |reason| format!("{state:?}: {reason:.600}"));
        match state {
            ServiceState::Failed => self.warn_once(service, Some(Notice::failure(status.clone()))),
            ServiceState::Running | ServiceState::Sleeping => self.warn_once(service, None),
            ServiceState::Waking | ServiceState::Stopped => {}
        }
        let release = self.services.record(service).and_then(|record| record.configured.as_ref());
        if let Some(workload) = release.and_then(|release| release.workload())
            && let Some(borrowing) = self.borrowings.get_mut(workload)
        {
            borrowing.borrowed.writer.show(status, Instant::now());
            self.cache.mark_changed([workload.clone()]);
        }
    }

    fn start(&mut self, service: ServiceId, instance: InstanceId, release: ReleaseId) {
        let waking = self.waking.take();
        if let Some((workload, target)) = self.services.target_of(&service, release) {
            target.start(instance);
            target.announcement = waking.or(target.announcement.take());
            self.workload_of.insert(instance, workload.clone());
            return;
        }
        // Or else the planner has not yet heard that the release is no longer wanted.
        let is_wanted = self.services.good_release(&service) == Some(release);
        let failure =
            is_wanted.then(|| Failure::new("cannot be started: its workload is another service's"));
        let end = failure.map(Observation::Exited).into_iter().chain([Observation::Gone]);
        self.services
            .events
            .extend(end.map(|observation| Event::Observed(service.clone(), instance, observation)));
    }

    pub(super) fn target_of(&mut self, instance: InstanceId) -> Option<&mut Target> {
        let workload = self.workload_of.get(&instance)?;
        self.services.changed.insert(workload.clone());
        self.services.targets.get_mut(workload)
    }

    fn measure(&self, service: ServiceId, instances: &[InstanceId]) {
        let mut batches: HashMap<&Workload, Batch> = HashMap::new();
        for &instance in instances {
            if let Some(workload) = self.workload_of.get(&instance)
                && let Some(observed) = self.cache.workload(workload)
                && let Some(target) = self.services.targets.get(workload)
                && let Some(pod) = target.pod_of(instance)
            {
                let batch = batches.entry(workload).or_insert_with(|| Batch {
                    namespace: workload.namespace.clone(),
                    selector: observed.selector.clone(),
                    instances: HashMap::new(),
                });
                batch.instances.insert(pod.name.clone(), instance);
            }
        }
        tokio::spawn(usage::measure(
            self.handles.clone(),
            service,
            batches.into_values().collect(),
        ));
    }
}

//! These are each service's releases as workloads: which are needed, and what is left of those that
//! are not.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rouse_shared::config::{Port, Program, Release, ReleaseId, Workload};
use rouse_shared::name::ServiceId;

use super::inventory::Inventory;
use super::monitor::ProbeSpec;
use super::pod::NO_PORT;
use super::render::RenderedObject;
use super::state::{self, StoredService};
use super::target::Target;
use super::workload::Owned;
use super::{Handles, InstallationInfo, render};
use crate::planner::Event;

pub struct Services {
    pub install: InstallationInfo,
    handles: Handles,
    records: HashMap<ServiceId, ServiceRecord>,
    pub targets: HashMap<Workload, Target>,
    pub inventory: Inventory,
    /// These targets have to be settled.
    pub changed: HashSet<Workload>,
    /// These services' pods may have become different.
    pub reshaped: HashSet<ServiceId>,
    /// These are for the planner, in order.
    pub events: Vec<Event>,
}

#[derive(Default)]
pub struct ServiceRecord {
    /// This is `None` once the service is removed.
    pub configured: Option<Arc<Release>>,
    /// A health check carries one of these.
    pub hosts: Vec<String>,
    pub state: StoredService,
    /// This NetworkPolicy lets the callers of a workload's Services reach the gateway.
    pub gateway_policy: Option<RenderedObject>,
    workloads: BTreeSet<Workload>,
}

impl Services {
    pub fn new(install: InstallationInfo, handles: Handles) -> Self {
        Self {
            install,
            handles,
            records: HashMap::new(),
            targets: HashMap::new(),
            inventory: Inventory::default(),
            changed: HashSet::new(),
            reshaped: HashSet::new(),
            events: Vec::new(),
        }
    }

    pub fn records(&self) -> impl Iterator<Item = (&ServiceId, &ServiceRecord)> {
        self.records.iter()
    }

    pub fn record(&self, service: &ServiceId) -> Option<&ServiceRecord> {
        self.records.get(service)
    }

    /// Changes what is known of a service, and brings its workloads into line.
    pub fn change(&mut self, service: &ServiceId, change: impl FnOnce(&mut ServiceRecord)) {
        let record = self.records.entry(service.clone()).or_default();
        change(record);
        self.reshaped.insert(service.clone());
        let releases = [&record.configured, &record.state.persisted.good];
        let is_in_use = |id| releases.into_iter().flatten().any(|release| release.id() == id);
        record.state.digests.retain(|(release, _)| is_in_use(*release));
        let mut objects = record.state.objects(&self.install, service);
        objects.extend(record.gateway_policy.clone());
        self.inventory.want(&state::name(&self.install, service), objects);

        // The last good release is woken until the configured one has proved itself.
        let configured = record.configured.clone();
        let needs_proof = configured.as_ref().is_some_and(|release| release.workload().is_none());
        let good = record.state.persisted.good.clone().filter(|_| needs_proof);
        let known = record.workloads.clone();
        let needed: Vec<Workload> = [(configured, true), (good, false)]
            .into_iter()
            .filter_map(|(release, is_configured)| self.need(service, &*release?, is_configured))
            .collect();
        for workload in known.iter().filter(|workload| !needed.contains(workload)) {
            self.retire(service, workload);
        }
        self.remove_if_blank(service);
    }

    /// Holds a good release to the image that has proven it. That changes its pods' template, and so waits until it has
    /// no pods.
    pub fn pin_image(&mut self, workload: &Workload) {
        let Some(target) = self.targets.get_mut(workload).filter(|target| target.is_asleep())
        else {
            return;
        };
        let Some(record) = self.records.get(&target.service) else { return };
        let good = record.state.persisted.good.clone().filter(|good| good.id() == target.release);
        let is_pinned = record.state.digests.iter().any(|(release, _)| *release == target.release);
        let Some((good, digest)) =
            good.filter(|_| !is_pinned && !target.is_retired).zip(target.proven_digest.clone())
        else {
            return;
        };
        let service = target.service.clone();
        let objects = render::objects_with_digest(&self.install, &service, &good, Some(&digest));
        self.inventory.want(&workload.name, objects);
        self.change(&service, |record| record.state.digests.push((good.id(), digest.into())));
    }

    /// Takes on a Deployment of this installation's that no release accounts for, to drain it.
    pub fn inherit(&mut self, workload: &Workload, Owned { service, release, http2, .. }: &Owned) {
        if !self.targets.contains_key(workload) {
            let probe_spec = ProbeSpec { http2: *http2, is_owned: true, ..ProbeSpec::default() };
            self.add(workload, service, *release, probe_spec);
            self.retire(service, workload);
        }
    }

    pub fn target_of(
        &mut self,
        service: &ServiceId,
        release: ReleaseId,
    ) -> Option<(&Workload, &mut Target)> {
        let workloads = &self.records.get(service)?.workloads;
        let workload = workloads.iter().find(|workload| {
            self.targets.get(workload).is_some_and(|target| target.release == release)
        })?;
        self.changed.insert(workload.clone());
        Some((workload, self.targets.get_mut(workload)?))
    }

    pub fn good_release(&self, service: &ServiceId) -> Option<ReleaseId> {
        Some(self.records.get(service)?.state.persisted.good.as_ref()?.id())
    }

    /// Returns the workload by which a service's room is judged: its good release's, or else its
    /// new one's.
    pub fn workload_for_sizing(&self, service: &ServiceId) -> Option<(&Workload, &Target)> {
        let good = self.good_release(service);
        let targets = self
            .records
            .get(service)?
            .workloads
            .iter()
            .filter_map(|workload| self.targets.get_key_value(workload));
        targets
            .filter(|(_, target)| !target.is_retired)
            .max_by_key(|(_, target)| Some(target.release) == good)
    }

    /// Forgets a target, and has what Rouse made for it deleted.
    pub fn remove(&mut self, workload: &Workload) {
        let Some(target) = self.targets.remove(workload) else { return };
        let service = target.service.clone();
        if target.is_owned {
            self.inventory.want(&workload.name, Vec::new());
        }
        target.release_all(&mut self.events);
        self.records.entry(service.clone()).or_default().workloads.remove(workload);
        self.remove_if_blank(&service);
    }

    fn need(
        &mut self,
        service: &ServiceId,
        release: &Release,
        is_configured: bool,
    ) -> Option<Workload> {
        let id = release.id();
        let workload = release.workload().cloned().unwrap_or_else(|| {
            self.install.workload(render::name(&self.install, service, &id.to_string()))
        });
        let record = self.records.get(service)?;
        let hosts = record.hosts.clone();
        let digest = record
            .state
            .digests
            .iter()
            .find(|(release, _)| *release == id)
            .map(|(_, digest)| digest.clone());
        let port = match &release.program {
            Program::Workload { port: None, .. }
                if hosts.is_empty() && release.protocol.is_http() =>
            {
                Some(Port::Number(NO_PORT))
            }
            Program::Workload { port, .. } => port.clone(),
            _ => None,
        };
        match self.targets.get_mut(&workload) {
            Some(target)
                if target.service == *service
                    && target.release == id
                    && target.port() == port.as_ref() =>
            {
                if !target.is_retired {
                    return Some(workload);
                }
                target.is_retired = false;
            }
            // Another service names it now, or it is one of Rouse's own.
            Some(target) if !is_configured || target.is_owned => return None,
            _ => {
                let probe_spec = ProbeSpec {
                    port,
                    http2: release.http2,
                    release: render::is_beyond_kubelet(release).then(|| release.clone()),
                    hosts,
                    is_owned: release.workload().is_none(),
                };
                self.add(&workload, service, id, probe_spec);
            }
        }
        if release.workload().is_none() {
            let objects =
                render::objects_with_digest(&self.install, service, release, digest.as_deref());
            self.inventory.want(&workload.name, objects);
        }
        Some(workload)
    }

    fn add(
        &mut self,
        workload: &Workload,
        service: &ServiceId,
        release: ReleaseId,
        probe_spec: ProbeSpec,
    ) {
        self.remove(workload);
        let target = Target::new(
            workload.clone(),
            service.clone(),
            release,
            probe_spec,
            self.handles.clone(),
        );
        self.targets.insert(workload.clone(), target);
        self.records.entry(service.clone()).or_default().workloads.insert(workload.clone());
        self.changed.insert(workload.clone());
    }

    /// Rouse's own pods drain first. Someone else's are left running, as they were found.
    fn retire(&mut self, service: &ServiceId, workload: &Workload) {
        match self.targets.get_mut(workload).filter(|target| target.service == *service) {
            Some(target) if target.is_owned => {
                target.is_retired = true;
                self.inventory.leave_alone(&workload.name);
                self.changed.insert(workload.clone());
            }
            Some(_) => self.remove(workload),
            None => {}
        }
    }

    fn remove_if_blank(&mut self, service: &ServiceId) {
        let is_blank = |record: &ServiceRecord| {
            record.configured.is_none()
                && record.workloads.is_empty()
                && record.state == StoredService::default()
        };
        if self.records.get(service).is_some_and(is_blank) {
            self.records.remove(service);
        }
    }
}

//! This decides what has to be written to a workload, its Services and their EndpointSlices, and writes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::Workload;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::stand_in::{StandIns, key_of, service_in};
use super::survey::{RoutableService, WorkloadContext};
use super::{BorrowRecord, Bypass, selector};
use crate::backoff;
use crate::platforms::kubernetes::api::{Api, ApiError, Kind, Scope};
use crate::platforms::kubernetes::operator::OperatorInput;
use crate::platforms::kubernetes::render::label;
use crate::platforms::kubernetes::slice::{self, Slice, SlicePort};
use crate::platforms::kubernetes::workload::{FOUND_REPLICAS, STATUS};
use crate::platforms::kubernetes::{Handles, InstallationInfo};

/// A state has to last this long to be shown, so that a quick wake is one write and never in the way of another.
const STATUS_DELAY: Duration = Duration::from_secs(1);
/// A write is not made again for this long, which the watch may take to show it.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// A selector that someone has put back is changed again only after this long, and then twice as long each time.
const FIRST_REVERT_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_REVERT_PAUSE: Duration = Duration::from_mins(1024);
/// A selector that had been left alone for this long was put back by a deploy, and not by a tool that fights for it.
const FORGIVEN_AFTER: Duration = Duration::from_secs(3600);
const LONGEST_REFUSAL_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Writer {
    /// This is what the workload's annotation should say, and since when.
    status: Option<(String, Instant)>,
    planned: Vec<Write>,
    is_busy: bool,
    last_done: Option<(Vec<Write>, Instant)>,
    failures: u32,
    retry_at: Option<Instant>,
    pub api_error: Option<ApiError>,
    /// These are keyed by uid.
    selectors: HashMap<String, SelectorHistory>,
}

#[derive(Default)]
struct SelectorHistory {
    /// Any later version of the Service that is not redirected has been changed back by someone else.
    redirected_after: Option<u64>,
    redirected_since: Option<Instant>,
    reverts: u32,
    left_alone_until: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
enum Write {
    ApplySlice(Slice),
    Redirect { service: String, uid: String, version: u64 },
    Release { service: String },
    DeleteSlice { name: String, uid: String },
    Annotate(Value),
}

/// This says which writes were made, and why the rest were not.
pub struct WritesDone {
    done: Vec<Write>,
    api_error: Option<ApiError>,
}

impl Writer {
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn has_work(&self) -> bool {
        !self.is_busy && !self.planned.is_empty()
    }

    pub fn show(&mut self, status: String, now: Instant) {
        self.status = Some((status, now));
    }

    /// What becomes of the Services from here on is not a revert.
    pub fn forget_services(&mut self) {
        self.selectors.clear();
        self.planned.clear();
    }

    /// Returns when there may be more to write.
    pub(super) fn plan(
        &mut self,
        context: WorkloadContext<'_>,
        services: &[RoutableService<'_>],
        stand_ins: &StandIns,
        record: &BorrowRecord,
        is_borrowed: &dyn Fn(&Workload) -> bool,
        now: Instant,
    ) -> Option<Instant> {
        self.selectors.retain(|uid, _| services.iter().any(|service| service.observed.uid == *uid));
        let surroundings = context.surroundings();
        let mut writes = Vec::new();
        let mut wanted_slices = Vec::new();
        for service in services {
            let slices = slices_for(service, context, record);
            let has_endpoints = slices.iter().all(|slice| !slice.addresses.is_empty());
            for slice in slices {
                let name = slice.name();
                if surroundings.slices.get(&name).is_none_or(|observed| observed.slice != slice) {
                    writes.push(Write::ApplySlice(slice));
                }
                wanted_slices.push(name);
            }
            if self.should_redirect(service, now) && has_endpoints {
                let (uid, version) = (service.observed.uid.clone(), service.observed.version);
                writes.push(Write::Redirect { service: service.name.into(), uid, version });
            }
        }
        for (name, service) in
            surroundings.services.iter().filter(|(_, service)| service.is_redirected)
        {
            let was_ours = record.ports.keys().any(|key| service_in(key) == name)
                || context.services().any(|(own, _)| own == name);
            if !was_ours || services.iter().any(|kept| kept.name == name) {
                continue;
            }
            let others: Vec<&Workload> = context.others_selected_by(service).collect();
            let has_moved = context.services().all(|(own, _)| own != name)
                && matches!(others[..], [other] if is_borrowed(other));
            if !has_moved {
                writes.push(Write::Release { service: name.clone() });
            }
        }
        let tag = slice::tag_of(context.install, context.workload);
        for (name, observed) in
            surroundings.slices.iter().filter(|(_, observed)| observed.slice.tag == tag)
        {
            let is_spreading = stand_ins.has_port_for(&observed.slice.service)
                && services.iter().all(|kept| kept.name != observed.slice.service);
            if !wanted_slices.contains(name) && !is_spreading {
                writes.push(Write::DeleteSlice { name: name.clone(), uid: observed.uid.clone() });
            }
        }
        let status_due_at = self.plan_annotations(context, record, &mut writes, now);

        self.last_done.take_if(|(_, at)| now >= *at + WATCH_LAG);
        let count = writes.len();
        writes
            .retain(|write| self.last_done.as_ref().is_none_or(|(done, _)| !done.contains(write)));
        let shown_by =
            self.last_done.as_ref().filter(|_| writes.len() < count).map(|(_, at)| *at + WATCH_LAG);
        if count == 0 && !self.is_busy {
            self.api_error = None;
        }
        let retry_at = self.retry_at.filter(|at| now < *at);
        let is_ending = surroundings.selected.as_ref().is_some_and(|namespace| namespace.is_ending);
        self.planned = if retry_at.is_some() || is_ending { Vec::new() } else { writes };
        let revert_pauses = self.selectors.values().filter_map(|history| history.left_alone_until);
        [status_due_at, shown_by, retry_at]
            .into_iter()
            .flatten()
            .chain(revert_pauses)
            .filter(|at| now < *at)
            .min()
    }

    /// Returns when a status that is not yet shown will be.
    fn plan_annotations(
        &self,
        context: WorkloadContext<'_>,
        record: &BorrowRecord,
        writes: &mut Vec<Write>,
        now: Instant,
    ) -> Option<Instant> {
        let marks = context.observed.marks()?;
        let mut annotations = json!({});
        if let Some(count) = record.count().filter(|count| marks.found_replicas != Some(*count)) {
            annotations[FOUND_REPLICAS] = count.to_string().into();
        }
        let new_status =
            self.status.as_ref().filter(|(status, _)| marks.status.as_ref() != Some(status));
        let due_at = new_status.map(|(_, since)| *since + STATUS_DELAY);
        if let Some((status, _)) = new_status.filter(|_| due_at <= Some(now)) {
            annotations[STATUS] = status.as_str().into();
        }
        if annotations != json!({}) {
            writes.push(Write::Annotate(annotations));
        }
        due_at
    }

    fn should_redirect(&mut self, service: &RoutableService<'_>, now: Instant) -> bool {
        let history = self.selectors.entry(service.observed.uid.clone()).or_default();
        let version = service.observed.version;
        if service.observed.is_redirected {
            history.redirected_after = Some(version);
            history.redirected_since.get_or_insert(now);
            history.left_alone_until = None;
            return false;
        }
        if history.redirected_after.take_if(|after| version > *after).is_some() {
            if history.redirected_since.take().is_some_and(|since| now >= since + FORGIVEN_AFTER) {
                history.reverts = 0;
            }
            let pause = backoff::doubled(FIRST_REVERT_PAUSE, history.reverts, LONGEST_REVERT_PAUSE);
            history.left_alone_until = Some(now + pause);
            history.reverts += 1;
        }
        history.left_alone_until.take_if(|until| now >= *until);
        history.redirected_after.is_none() && history.left_alone_until.is_none()
    }

    pub(super) fn why_not_redirected(&self, service: &RoutableService<'_>) -> Bypass {
        let name = service.name;
        let history = self.selectors.get(&service.observed.uid);
        match &self.api_error {
            _ if history.is_some_and(|history| history.left_alone_until.is_some()) => {
                Bypass::Other(format!(
                    "something has taken {0} out of the selector of the Service {name}, so its callers reach the pods directly; \
                 add `{0}: gateway` to the selector in its manifest, or have the tool that applies that ignore it",
                    label::VIA
                ))
            }
            Some(api_error) if api_error.is_refusal() => Bypass::Other(format!(
                "the Service {name} cannot be led through the gateway: {}",
                api_error.message
            )),
            _ => Bypass::InTransit("its Services do not lead through the gateway yet"),
        }
    }

    /// Begins the planned writes. `turns` limits how many workloads are written to at once.
    pub fn begin(
        &mut self,
        workload: &Workload,
        install: &InstallationInfo,
        handles: &Handles,
        turns: &Arc<Semaphore>,
    ) {
        self.is_busy = true;
        let writes = std::mem::take(&mut self.planned);
        let (workload, handles, turns) = (workload.clone(), handles.clone(), turns.clone());
        let installation = install.installation.clone();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let mut outcome = WritesDone { done: Vec::new(), api_error: None };
            for write in writes {
                if let Err(api_error) = write.make(&handles.api, &workload, &installation).await {
                    outcome.api_error = Some(api_error);
                    break;
                }
                outcome.done.push(write);
            }
            handles.operator.send(OperatorInput::WritesDone(workload, outcome));
        });
    }

    pub fn finish(&mut self, WritesDone { done, api_error }: WritesDone, now: Instant) {
        self.is_busy = false;
        for write in &done {
            if let Write::Redirect { uid, version, .. } = write {
                self.selectors
                    .entry(uid.clone())
                    .or_default()
                    .redirected_after
                    .get_or_insert(*version);
            }
        }
        self.last_done = Some((done, now));
        self.failures = if api_error.is_some() { self.failures + 1 } else { 0 };
        self.retry_at =
            api_error.as_ref().map(|api_error| now + pause_after(api_error, self.failures));
        // The watch is about to bring whatever has changed or gone.
        self.api_error =
            api_error.filter(|api_error| !api_error.is_conflict() && !api_error.is_about_deleted());
    }
}

/// No request waits for these writes, and there may be a thousand of them that are refused alike.
pub(super) fn pause_after(api_error: &ApiError, failures: u32) -> Duration {
    match api_error.is_refusal() {
        true => backoff::doubled(Duration::from_millis(250), failures, LONGEST_REFUSAL_PAUSE),
        false => api_error.pause(failures),
    }
}

fn slices_for(
    service: &RoutableService<'_>,
    context: WorkloadContext<'_>,
    record: &BorrowRecord,
) -> Vec<Slice> {
    let ports = service.observed.ports.iter().filter_map(|port| {
        let number = *record.ports.get(&key_of(service.name, &port.name))?;
        Some(SlicePort { name: port.name.clone(), number, app_protocol: port.app_protocol.clone() })
    });
    let slices = service.observed.families.iter().map(|&family| Slice {
        service: service.name.into(),
        service_uid: service.observed.uid.clone(),
        tag: slice::tag_of(context.install, context.workload),
        family,
        addresses: context.gateways().ready_addresses(family),
        ports: ports.clone().collect(),
    });
    slices.collect()
}

impl Write {
    async fn make(
        &self,
        api: &Api,
        workload: &Workload,
        installation: &str,
    ) -> Result<(), ApiError> {
        let namespace = workload.namespace.as_str();
        let slices = Scope::of(Kind::EndpointSlice, namespace);
        match self {
            Self::ApplySlice(slice) => {
                api.apply(slices, &slice.name(), &slice.manifest(installation)).await.map(drop)
            }
            Self::Redirect { service, version, .. } => {
                selector::redirect(api, namespace, service, *version).await
            }
            Self::Release { service } => selector::release(api, namespace, service).await,
            Self::DeleteSlice { name, uid } => api.delete(slices, name, uid).await,
            Self::Annotate(annotations) => {
                annotate(
                    api,
                    Scope::of(workload.kind.into(), namespace),
                    &workload.name,
                    annotations,
                )
                .await
            }
        }
    }
}

/// The status subresource takes annotations too. With the right to patch the object itself, Rouse could run anything.
pub(super) async fn annotate(
    api: &Api,
    scope: Scope<'_>,
    name: &str,
    annotations: &Value,
) -> Result<(), ApiError> {
    api.merge(scope.under("status"), name, &json!({ "metadata": { "annotations": annotations } }))
        .await
        .map(drop)
}

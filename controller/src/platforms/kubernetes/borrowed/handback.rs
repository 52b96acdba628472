//! This gives a workload back as it was found, for the operator and for `rouse restore`.
//!
//! It reads the cluster itself, and each step is safe to repeat. The pods come first, so that a Service is never left
//! without endpoints that answer.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use rouse_shared::config::{Workload, WorkloadKind};
use serde_json::json;
use tokio::time::{Instant, sleep};

pub use super::selector::release;

use super::stand_in::service_in;
use super::writes::{self, annotate};
use super::{BorrowRecord, SPREADING};
use crate::platforms::kubernetes::api::{Api, ApiError, Kind, Scope};
use crate::platforms::kubernetes::render::label;
use crate::platforms::kubernetes::slice::{self, ObservedSlice};
use crate::platforms::kubernetes::surroundings::ObservedService;
use crate::platforms::kubernetes::workload::{FOUND_REPLICAS, ObservedWorkload, STATUS};
use crate::platforms::kubernetes::{InstallationInfo, pod};

/// A workload that does not become ready is given back after this long all the same.
const READY_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(500);

pub struct Handback {
    pub api: Api,
    pub install: InstallationInfo,
    pub record: BorrowRecord,
    /// A gateway holds and forwards the Services' traffic meanwhile, so that none need be lost.
    pub is_gateway_serving: bool,
}

impl Handback {
    /// Tries until it has succeeded. `on_error` is told each time why it has not.
    pub async fn persist(&self, on_released: impl Fn() + Sync, on_error: impl Fn(&ApiError)) {
        for failures in 1.. {
            let Err(api_error) = self.run(&on_released).await else { return };
            on_error(&api_error);
            sleep(writes::pause_after(&api_error, failures)).await;
        }
    }

    /// Returns the count that the workload has afterwards, if it exists. `on_released` is called when the Services no
    /// longer lead to the gateway.
    pub async fn run(&self, on_released: &(dyn Fn() + Sync)) -> Result<Option<u32>, ApiError> {
        let Workload { namespace, .. } = &self.record.workload;
        let observed = self.read_workload().await?;
        let mut count = None;
        if let Some(observed) = &observed {
            count = Some(self.restore_count(observed).await?);
        }
        if !self.record.ports.is_empty() {
            let slices = self.read_slices().await?;
            if self.is_gateway_serving && count > Some(0) {
                self.until_ready().await?;
            }
            for service in self.read_redirected_services(&slices).await? {
                unless_deleted(release(&self.api, namespace, &service).await)?;
            }
            if self.is_gateway_serving && count.is_some() {
                sleep(SPREADING).await;
            }
            for observed in &slices {
                let scope = Scope::of(Kind::EndpointSlice, namespace);
                self.api.delete(scope, &observed.slice.name(), &observed.uid).await?;
            }
            on_released();
            if self.is_gateway_serving && count.is_some() {
                sleep(SPREADING).await;
            }
        }
        match observed {
            Some(_) => unless_deleted(self.remove_annotations().await).map(|()| count),
            None => Ok(None),
        }
    }

    /// A count that someone else has set since is theirs, and one that serves is never taken to zero.
    async fn restore_count(&self, observed: &ObservedWorkload) -> Result<u32, ApiError> {
        let BorrowRecord { workload, found, is_inherited, .. } = &self.record;
        let recorded =
            found.as_ref().filter(|(uid, _)| *uid == observed.uid).map(|(_, count)| *count);
        let found = recorded.or(observed.marks().and_then(|marks| marks.found_replicas));
        let count = match (observed.replicas, found) {
            (0, found) => found.unwrap_or((*is_inherited).into()),
            (_, Some(found @ 1..))
                if observed.other_writer.is_none() && !observed.deletes_claims =>
            {
                found
            }
            (replicas, _) => replicas,
        };
        if count == observed.replicas {
            return Ok(count);
        }
        let scope = Scope::of(workload.kind.into(), &workload.namespace).under("scale");
        match self.api.merge(scope, &workload.name, &json!({ "spec": { "replicas": count } })).await
        {
            // In a namespace that is no longer selected, the chart lets Rouse do no more than wake a workload.
            Err(api_error) if api_error.is_refusal() && observed.replicas > 0 => {
                Ok(observed.replicas)
            }
            outcome => unless_deleted(outcome.map(drop)).map(|()| count),
        }
    }

    async fn until_ready(&self) -> Result<(), ApiError> {
        let deadline = Instant::now() + READY_TIMEOUT;
        let is_waking =
            |observed: ObservedWorkload| observed.ready_replicas == 0 && observed.replicas > 0;
        while Instant::now() < deadline && self.read_workload().await?.is_some_and(is_waking) {
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Kubernetes copies a Deployment's annotations to its ReplicaSets, and never removes them there.
    async fn remove_annotations(&self) -> Result<(), ApiError> {
        let Workload { namespace, kind, name } = &self.record.workload;
        let none = json!({ FOUND_REPLICAS: null, STATUS: null });
        let Some(observed) = self.read_workload().await? else { return Ok(()) };
        if observed
            .marks()
            .is_some_and(|marks| marks.found_replicas.is_some() || marks.status.is_some())
        {
            annotate(&self.api, Scope::of((*kind).into(), namespace), name, &none).await?;
            // The Deployment's controller may be making one last copy.
            sleep(POLL).await;
        }
        if *kind != WorkloadKind::Deployment {
            return Ok(());
        }
        let scope = Scope::of(Kind::ReplicaSet, namespace);
        let sets =
            match self.api.list(scope, &ListParams::default().labels(&observed.selector)).await {
                // Whoever has granted no right to them has granted none to annotate.
                Err(api_error) if api_error.is_refusal() => Vec::new(),
                listed => listed?,
            };
        let has_copies = |set: &&DynamicObject| {
            pod::parent(&set.metadata).is_some_and(|owner| owner.uid == observed.uid)
                && [FOUND_REPLICAS, STATUS].iter().any(|key| set.annotations().contains_key(*key))
        };
        for set in sets.iter().filter(has_copies) {
            unless_deleted(annotate(&self.api, scope, &set.name_any(), &none).await)?;
        }
        Ok(())
    }

    async fn read_workload(&self) -> Result<Option<ObservedWorkload>, ApiError> {
        let Workload { namespace, kind, name } = &self.record.workload;
        let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
        let mut found = self.api.list(Scope::of((*kind).into(), namespace), &by_name).await?;
        let read = found
            .pop()
            .and_then(|object| ObservedWorkload::of_any(*kind, object, &self.install.installation));
        Ok(read.map(|(_, observed)| observed))
    }

    async fn read_slices(&self) -> Result<Vec<ObservedSlice>, ApiError> {
        let workload = &self.record.workload;
        let own = format!("{}={}", label::WORKLOAD, slice::tag_of(&self.install, workload));
        let scope = Scope::of(Kind::EndpointSlice, &workload.namespace);
        let found = self.api.list(scope, &ListParams::default().labels(&own)).await?;
        Ok(found
            .into_iter()
            .filter_map(|object| ObservedSlice::of(object.try_parse().ok()?))
            .collect())
    }

    async fn read_redirected_services(
        &self,
        slices: &[ObservedSlice],
    ) -> Result<Vec<String>, ApiError> {
        let recorded = self.record.ports.keys().map(|key| service_in(key));
        let names: BTreeSet<&str> =
            recorded.chain(slices.iter().map(|own| own.slice.service.as_str())).collect();
        let mut redirected =
            redirected_services(&self.api, &self.record.workload.namespace).await?;
        redirected.retain(|name| names.contains(name.as_str()));
        Ok(redirected)
    }
}

/// Returns the names of a namespace's Services that lead through a gateway.
pub async fn redirected_services(api: &Api, namespace: &str) -> Result<Vec<String>, ApiError> {
    let services = api.list(Scope::of(Kind::Service, namespace), &ListParams::default()).await?;
    let name_if_redirected = |object: DynamicObject| {
        let name = object.name_any();
        ObservedService::of(object.try_parse().ok()?)?.is_redirected.then_some(name)
    };
    Ok(services.into_iter().filter_map(name_if_redirected).collect())
}

fn unless_deleted(outcome: Result<(), ApiError>) -> Result<(), ApiError> {
    outcome.or_else(|api_error| if api_error.is_about_deleted() { Ok(()) } else { Err(api_error) })
}

//! This implements `rouse restore`: every workload is given back, and all that the installation has made is removed.
//!
//! A gateway that is running is told so through the Lease. It then goes on waking and forwarding, but takes nothing
//! over and lets nothing sleep, so that no request is lost meanwhile. With none running, this holds the Lease itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use rouse_shared::config::{Workload, WorkloadKind};
use serde_json::json;
use tokio::time::sleep;

use super::api::{Api, ApiError, Kind, Scope};
use super::borrowed::BorrowRecord;
use super::borrowed::handback::{self, Handback};
use super::lease::{Lease, RESTORED};
use super::pools::{POOL, is_claimed_by};
use super::render::label;
use super::workload::ObservedWorkload;
use super::{InstallationInfo, state};
use crate::platform::{PlatformError, Restoration, Restored};

/// Each mostly waits for its pods, and some of those for each other.
const WORKLOADS_AT_ONCE: usize = 256;
const DELETIONS_AT_ONCE: usize = 16;
const POLL: Duration = Duration::from_millis(200);
/// The writes that an owner has begun are over this long after it has seen the annotation.
const LAST_WRITES: Duration = Duration::from_secs(1);

pub struct Restore<'a> {
    pub api: Api,
    pub install: InstallationInfo,
    pub pool_namespaces: &'a [String],
    pub on_each: &'a (dyn Fn(Restored) + Sync),
}

impl Restore<'_> {
    pub async fn run(&self, mut lease: Lease) -> Result<Restoration, PlatformError> {
        let is_gateway_serving = tokio::select! {
            acknowledged = self.until_acknowledged() => acknowledged.map(|()| true)?,
            () = lease.acquire() => false,
        };
        let InstallationInfo { namespace, installation, .. } = &self.install;
        if is_gateway_serving {
            sleep(LAST_WRITES).await;
            self.give_all_back(true).await?;
        } else {
            tokio::select! {
                done = self.give_all_back(false) => done?,
                lost = lease.keep() => return Err(lost.into()),
            }
        }

        // A gateway that is only restarting must find the annotation, or it would take everything again.
        let gateways = format!("{}={installation}", label::GATEWAY);
        let is_gateway_left =
            is_gateway_serving || !self.list(Kind::Pod, namespace, &gateways).await?.is_empty();
        if is_gateway_left {
            self.mark_lease().await?;
            lease.release().await;
        } else if let Some(found) = self.api.get(self.leases(), installation).await? {
            self.delete(Kind::Lease, vec![found]).await?;
        }
        let notice = format!(
            "Rouse is running, and lets nothing sleep until it is uninstalled; to go on with it instead, run \
             `kubectl --namespace {namespace} annotate lease {installation} {RESTORED}-`"
        );
        Ok(Restoration { notice: is_gateway_left.then_some(notice) })
    }

    /// Returns when the Lease has been renewed with the annotation on it. It never does if nobody holds the Lease.
    async fn until_acknowledged(&self) -> Result<(), ApiError> {
        let renewal = |lease: &DynamicObject| lease.data["spec"]["renewTime"].clone();
        let mut marked_at = None;
        loop {
            let found = self.api.get(self.leases(), &self.install.installation).await?;
            match found.filter(|lease| lease.data["spec"]["holderIdentity"] != "") {
                Some(lease) if marked_at.as_ref().is_some_and(|at| *at != renewal(&lease)) => {
                    return Ok(());
                }
                Some(_) if marked_at.is_none() => {
                    marked_at = Some(renewal(&self.mark_lease().await?))
                }
                _ => {}
            }
            sleep(POLL).await;
        }
    }

    /// The chart's ConfigMap becomes the Lease's owner. Helm deletes that only after the gateway's rights, so the Lease
    /// then goes and cannot be made again.
    async fn mark_lease(&self) -> Result<DynamicObject, ApiError> {
        let InstallationInfo { namespace, installation, .. } = &self.install;
        let mut patch = json!({ "metadata": { "annotations": { RESTORED: "true" } } });
        if let Some(owner) =
            self.api.get(Scope::of(Kind::ConfigMap, namespace), installation).await?
        {
            patch["metadata"]["ownerReferences"] = json!([{ "apiVersion": "v1", "kind": "ConfigMap", "name": installation, "uid": owner.uid() }]);
        }
        self.api.merge(self.leases(), installation, &patch).await
    }

    /// What Rouse remembers is deleted only when every workload is back, so that a second run can finish the first.
    async fn give_all_back(&self, is_gateway_serving: bool) -> Result<(), PlatformError> {
        let InstallationInfo { namespace: home, installation, .. } = &self.install;
        let stored = state::decode_all(state::list(&self.api, &self.install).await?)?;
        let recorded = stored.into_values().flat_map(|state| state.borrowed);
        let mut records: BTreeMap<Workload, BorrowRecord> =
            recorded.map(|record| (record.workload.clone(), record)).collect();
        let namespaces = self.namespaces().await?;
        for namespace in &namespaces {
            for workload in self.annotated_workloads(namespace).await? {
                records.entry(workload.clone()).or_insert_with(|| BorrowRecord::new(workload));
            }
        }
        let handbacks: Vec<_> = records
            .into_values()
            .map(|record| self.give_back(record, is_gateway_serving))
            .collect();
        let outcomes: Vec<bool> =
            stream::iter(handbacks).buffer_unordered(WORKLOADS_AT_ONCE).collect().await;
        if outcomes.contains(&false) {
            return Err(
                "some workloads could not be given back; mend the causes above, and repeat this"
                    .into(),
            );
        }

        let ours = format!("{}={installation}", label::INSTALLATION);
        // These are the Services of which the record has been lost.
        for namespace in &namespaces {
            for service in handback::redirected_services(&self.api, namespace).await? {
                handback::release(&self.api, namespace, &service).await?;
            }
            self.delete(
                Kind::EndpointSlice,
                self.list(Kind::EndpointSlice, namespace, &ours).await?,
            )
            .await?;
        }
        for namespace in self.pool_namespaces {
            let mut pods = self.list(Kind::Pod, namespace, POOL).await?;
            pods.retain(|pod| is_claimed_by(pod, installation));
            self.delete(Kind::Pod, pods).await?;
        }
        let made = format!("{ours},{}=rouse", label::MANAGED_BY);
        for kind in [Kind::Deployment, Kind::NetworkPolicy, Kind::ConfigMap] {
            self.delete(kind, self.list(kind, home, &made).await?).await?;
        }
        Ok(())
    }

    /// Says whether it has succeeded.
    async fn give_back(&self, record: BorrowRecord, is_gateway_serving: bool) -> bool {
        let name = record.workload.to_string();
        let handback = Handback {
            api: self.api.clone(),
            install: self.install.clone(),
            record,
            is_gateway_serving,
        };
        let outcome = match handback.run(&|| {}).await {
            Ok(None) => return true,
            Ok(Some(count)) => Ok(format!("given back, with a count of {count}")),
            Err(api_error) => Err(format!("could not be given back: {}", api_error.message)),
        };
        let has_succeeded = outcome.is_ok();
        (self.on_each)(Restored { name, outcome });
        has_succeeded
    }

    /// Returns the namespaces in which workloads may opt in.
    async fn namespaces(&self) -> Result<BTreeSet<String>, ApiError> {
        let mut namespaces = BTreeSet::from_iter(self.install.watch_namespaces.iter().cloned());
        if let Some(selector) = &self.install.namespace_selector {
            namespaces.extend(
                self.list(Kind::Namespace, "", selector).await?.iter().map(ResourceExt::name_any),
            );
        }
        Ok(namespaces)
    }

    async fn annotated_workloads(&self, namespace: &str) -> Result<Vec<Workload>, ApiError> {
        let mut workloads = Vec::new();
        for kind in [WorkloadKind::Deployment, WorkloadKind::StatefulSet] {
            let listed = self.list(kind.into(), namespace, "").await?.into_iter();
            let read = listed.filter_map(|object| {
                ObservedWorkload::of_any(kind, object, &self.install.installation)
            });
            let annotated = read.filter(|(_, observed)| {
                observed.marks().is_some_and(|marks| marks.found_replicas.is_some())
            });
            workloads.extend(annotated.map(|(workload, _)| workload));
        }
        Ok(workloads)
    }

    async fn list(
        &self,
        kind: Kind,
        namespace: &str,
        labels: &str,
    ) -> Result<Vec<DynamicObject>, ApiError> {
        self.api.list(Scope::of(kind, namespace), &ListParams::default().labels(labels)).await
    }

    async fn delete(&self, kind: Kind, objects: Vec<DynamicObject>) -> Result<(), ApiError> {
        let delete = async |object: DynamicObject| {
            let namespace = object.namespace().unwrap_or_default();
            self.api
                .delete(
                    Scope::of(kind, &namespace),
                    &object.name_any(),
                    &object.uid().unwrap_or_default(),
                )
                .await
        };
        let deletions: Vec<_> = objects.into_iter().map(&delete).collect();
        let outcomes: Vec<_> =
            stream::iter(deletions).buffer_unordered(DELETIONS_AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }

    fn leases(&self) -> Scope<'_> {
        Scope::of(Kind::Lease, &self.install.namespace)
    }
}

//! This is a controller while another holds the Lease.
//!
//! An owner that dies keeps the Lease for some seconds more, and nobody would take its gateway out of the
//! EndpointSlices until then. So every controller removes the addresses of gateways that are not ready. That needs no
//! Lease, because any owner would write the same.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use kube::runtime::watcher::Event;
use serde_json::json;
use tokio::time::sleep;
use tracing::{info, warn};

use super::InstallationInfo;
use super::api::{Api, ApiError, Kind, Scope};
use super::gateways::GatewayPod;
use super::list_watch::ListWatch;
use super::render::label;
use super::slice::{self, ObservedSlice};

const WRITES_AT_ONCE: usize = 32;
/// A slice that the owner writes at the same moment is read again, so many times.
const ATTEMPTS: u32 = 3;
const RELIST_PAUSE: Duration = Duration::from_secs(1);

pub struct Standby {
    api: Api,
    install: InstallationInfo,
}

impl Standby {
    pub fn new(client: kube::Client, install: InstallationInfo) -> Self {
        Self { api: Api::without_lease(client), install }
    }

    /// Never returns.
    pub async fn run(&self) {
        let InstallationInfo { namespace, installation, .. } = &self.install;
        let pods = kube::Api::<Pod>::namespaced(self.api.client.clone(), namespace);
        let labels = format!("{}={installation}", label::GATEWAY);
        let mut gateways = ListWatch::new(Scope::of(Kind::Pod, namespace), pods, Some(&labels));
        let mut ready: HashMap<String, Vec<IpAddr>> = HashMap::new();
        let mut listed = BTreeSet::new();
        loop {
            let lost: Vec<IpAddr> = match gateways.next().await {
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::Apply(pod) | Event::InitApply(pod)) => {
                    listed.insert(pod.name_any());
                    match GatewayPod::of(&pod, installation).filter(|gateway| gateway.is_ready) {
                        Some(gateway) => {
                            ready.insert(pod.name_any(), gateway.addresses);
                            continue;
                        }
                        None => ready.remove(&pod.name_any()).unwrap_or_default(),
                    }
                }
                Ok(Event::Delete(pod)) => {
                    listed.remove(&pod.name_any());
                    ready.remove(&pod.name_any()).unwrap_or_default()
                }
                Ok(Event::InitDone) => ready
                    .extract_if(|name, _| !listed.contains(name))
                    .flat_map(|(_, lost)| lost)
                    .collect(),
                Err(_) => {
                    sleep(RELIST_PAUSE).await;
                    continue;
                }
            };
            if !lost.is_empty() {
                self.remove_everywhere(&lost).await;
            }
        }
    }

    async fn remove_everywhere(&self, lost: &[IpAddr]) {
        let watched = self.install.watch_namespaces.iter().map(|name| self.install.watch_for(name));
        let everywhere = self.install.namespace_selector.as_ref().map(|_| String::new());
        for namespace in BTreeSet::from_iter(watched.chain(everywhere)) {
            for attempt in 1..=ATTEMPTS {
                match self.remove(lost, &namespace).await {
                    Ok(()) => break,
                    Err(api_error) if attempt == ATTEMPTS => {
                        warn!(
                            cause = api_error.message,
                            "cannot take a gateway out of the EndpointSlices"
                        )
                    }
                    Err(api_error) => sleep(api_error.pause(attempt)).await,
                }
            }
        }
    }

    async fn remove(&self, lost: &[IpAddr], namespace: &str) -> Result<(), ApiError> {
        let ours = format!("{}={}", label::INSTALLATION, self.install.installation);
        let scope = Scope::of(Kind::EndpointSlice, namespace);
        let slices = self.api.list(scope, &ListParams::default().labels(&ours)).await?;
        let writes: Vec<_> =
            slices.into_iter().map(|object| self.remove_from(object, lost)).collect();
        let outcomes: Vec<_> =
            stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        let count = outcomes.iter().filter(|outcome| **outcome == Ok(true)).count();
        if count > 0 {
            info!(address = %lost[0], count, "took a gateway that is not ready out of EndpointSlices");
        }
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Says whether the slice had any of the addresses.
    async fn remove_from(&self, object: DynamicObject, lost: &[IpAddr]) -> Result<bool, ApiError> {
        let metadata = object.metadata.clone();
        let Some(observed) = object.try_parse().ok().and_then(ObservedSlice::of) else {
            return Ok(false);
        };
        let mut addresses = observed.slice.addresses;
        if !lost.iter().any(|address| addresses.contains(address)) {
            return Ok(false);
        }
        addresses.retain(|address| !lost.contains(address));
        let patch = json!({
            "metadata": { "resourceVersion": metadata.resource_version },
            "endpoints": slice::endpoints(&addresses),
        });
        let scope =
            Scope::of(Kind::EndpointSlice, metadata.namespace.as_deref().unwrap_or_default());
        self.api
            .merge(scope, &metadata.name.clone().unwrap_or_default(), &patch)
            .await
            .map(|_| true)
    }
}

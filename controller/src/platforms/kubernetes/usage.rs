//! This is pods' CPU and memory, from `metrics.k8s.io`.

use std::collections::HashMap;

use futures_util::future::try_join_all;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::quantity::parse_milli;

use super::Handles;
use super::api::{ApiError, Kind, Scope};
use crate::planner::{Event, Usage};

/// This is the topic of the warning that there are no figures.
pub const TOPIC: &str = "usage";

/// A batch is the pods of one workload that are to be measured.
pub struct Batch {
    pub namespace: String,
    pub selector: String,
    /// These are keyed by the pod's name.
    pub instances: HashMap<String, InstanceId>,
}

/// Where the API is only failing, nothing is said, and the planner keeps the count as the HPA does.
pub async fn measure(handles: Handles, service: ServiceId, batches: Vec<Batch>) {
    let outcome = try_join_all(batches.iter().map(|batch| read(&handles, batch))).await;
    let warning = outcome.as_ref().err().map(|api_error| match api_error.code {
        404 => "the cluster has no metrics.k8s.io, so only requests scale this service; install metrics-server for its CPU and memory targets".into(),
        _ => format!("CPU and memory cannot be read from metrics.k8s.io: {}", api_error.message),
    });
    handles.warnings.set(Some(&service), TOPIC, warning);
    match outcome {
        Ok(usage) => {
            handles.inbox.send(Event::Measured(service, usage.into_iter().flatten().collect()))
        }
        Err(api_error) if api_error.is_refusal() => {
            handles.inbox.send(Event::Unmeasurable(service))
        }
        Err(_) => {}
    }
}

async fn read(handles: &Handles, batch: &Batch) -> Result<Vec<(InstanceId, Usage)>, ApiError> {
    let scope = Scope::of(Kind::PodMetrics, &batch.namespace);
    let pods = handles.api.list(scope, &ListParams::default().labels(&batch.selector)).await?;
    let usage = |pod: &DynamicObject| Usage {
        cpu_milli: total_milli(pod, "cpu"),
        memory_mib: total_milli(pod, "memory").map(|milli| milli / 1000.0 / f64::from(1 << 20)),
    };
    Ok(pods
        .iter()
        .filter_map(|pod| Some((*batch.instances.get(&pod.name_any())?, usage(pod))))
        .collect())
}

/// Adds up a resource over all the pod's containers.
fn total_milli(pod: &DynamicObject, resource: &str) -> Option<f64> {
    let containers = pod.data["containers"].as_array()?.iter();
    containers
        .map(|container| Some(parse_milli(container["usage"][resource].as_str()?)? as f64))
        .sum()
}

//! These are the calls that take a pod from its pool, and that give it up.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use rouse_shared::function::Function;
use rouse_shared::name::InstanceId;
use serde_json::json;
use tokio::time::sleep;

use super::observed::{ASSIGNED_AT, EXITS, FUNCTION, READY_AT, REPLICA_SET, TENANT};
use super::{PodKey, PoolContext};
use crate::platforms::kubernetes::api::{ApiError, Kind, Scope};
use crate::platforms::kubernetes::render::label;

/// This is a pod as it was when it was chosen.
#[derive(Clone)]
pub struct Chosen {
    pub member: InstanceId,
    pub key: PodKey,
    pub uid: String,
    pub version: String,
    pub replica_set: String,
    pub address: SocketAddr,
    pub exits: u32,
}

pub enum ClaimResult {
    Assigned,
    /// Someone else was first, or the pod changed.
    Lost,
    /// If the claim arrived after all, the pod is cleaned up as a stuck one.
    ApiError(ApiError),
    /// The pod is claimed, and of no use.
    Failed(String),
}

/// Claims and assigns a pod. The version makes the patch fail if anyone has touched the pod since
/// it was seen unclaimed.
pub async fn take(context: &PoolContext, pod: &Chosen, function: &Function) -> ClaimResult {
    let annotations = json!({
        FUNCTION: function.to_json(),
        REPLICA_SET: pod.replica_set,
        ASSIGNED_AT: now(),
        EXITS: pod.exits.to_string(),
        label::INSTALLATION: context.installation,
    });
    let patch = json!({ "metadata": { "resourceVersion": pod.version, "labels": { TENANT: function.tenant }, "annotations": annotations } });
    match context.handles.api.merge(Scope::of(Kind::Pod, &pod.key.0), &pod.key.1, &patch).await {
        Ok(_) => context
            .assigner
            .assign(function, &pod.key.1, pod.address)
            .await
            .map_or_else(ClaimResult::Failed, |()| ClaimResult::Assigned),
        Err(ApiError { code: 404 | 409, .. }) => ClaimResult::Lost,
        Err(api_error) => ClaimResult::ApiError(api_error),
    }
}

/// Marks a pod as assigned. Without this, the next controller would take it for a stuck one.
pub async fn note_ready(context: &PoolContext, pod: &Chosen) {
    // The request that is held goes first.
    sleep(Duration::from_millis(20)).await;
    let patch = json!({ "metadata": { "uid": pod.uid, "annotations": { READY_AT: now() } } });
    for failures in 1.. {
        match context.handles.api.merge(Scope::of(Kind::Pod, &pod.key.0), &pod.key.1, &patch).await
        {
            Err(api_error) if !api_error.is_refusal() => sleep(api_error.pause(failures)).await,
            _ => return,
        }
    }
}

/// Deletes a claimed pod. Nothing else will, since its ReplicaSet has released it.
pub async fn delete(context: &PoolContext, (namespace, name): &PodKey, uid: &str) {
    for failures in 1.. {
        let api_error =
            context.handles.api.delete(Scope::of(Kind::Pod, namespace), name, uid).await.err();
        context.handles.warnings.set(
            None,
            &format!("deleting in {namespace}"),
            api_error.as_ref().map(|api_error| api_error.message.clone()),
        );
        let Some(api_error) = api_error else { return };
        sleep(api_error.pause(failures)).await;
    }
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

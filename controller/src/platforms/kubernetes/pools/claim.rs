//! The calls that take a pod from its pool, and that give it up.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use rouse_shared::function::Function;
use rouse_shared::name::InstanceId;
use serde_json::json;
use tokio::time::sleep;

use super::seen::{ASSIGNED_AT, EXITS, FUNCTION, READY_AT, REPLICA_SET, TENANT};
use super::{Context, Key};
use crate::platforms::kubernetes::api::{Fault, Kind, Scope};
use crate::platforms::kubernetes::render::label;

/// This is a pod as it was when it was chosen.
#[derive(Clone)]
pub struct Chosen {
    pub member: InstanceId,
    pub key: Key,
    pub uid: String,
    pub version: String,
    pub replica_set: String,
    pub address: SocketAddr,
    pub exits: u32,
}

pub enum Outcome {
    Assigned,
    /// Someone else was first, or the pod changed.
    Lost,
    /// If the claim arrived after all, the pod is cleaned up as a stuck one.
    Fault(Fault),
    /// The pod is claimed, and of no use.
    Failed(String),
}

/// Claims and assigns a pod. The version makes the patch fail if anyone has touched the pod since
/// it was seen unclaimed.
pub async fn take(context: &Context, pod: &Chosen, function: &Function) -> Outcome {
    let annotations = json!({
        FUNCTION: function.to_json(),
        REPLICA_SET: pod.replica_set,
        ASSIGNED_AT: now(),
        EXITS: pod.exits.to_string(),
        label::INSTALLATION: context.installation,
    });
    let patch = json!({ "metadata": { "resourceVersion": pod.version, "labels": { TENANT: function.tenant }, "annotations": annotations } });
    match context.reach.api.merge(Scope::of(Kind::Pod, &pod.key.0), &pod.key.1, &patch).await {
        Ok(_) => context
            .assigner
            .assign(function, &pod.key.1, pod.address)
            .await
            .map_or_else(Outcome::Failed, |()| Outcome::Assigned),
        Err(Fault { code: 404 | 409, .. }) => Outcome::Lost,
        Err(fault) => Outcome::Fault(fault),
    }
}

/// Marks a pod as assigned. Without this, the next controller would take it for a stuck one.
pub async fn note_ready(context: &Context, pod: &Chosen) {
    // The request that is held goes first.
    sleep(Duration::from_millis(20)).await;
    let patch = json!({ "metadata": { "uid": pod.uid, "annotations": { READY_AT: now() } } });
    for failures in 1.. {
        match context.reach.api.merge(Scope::of(Kind::Pod, &pod.key.0), &pod.key.1, &patch).await {
            Err(fault) if !fault.is_refusal() => sleep(fault.pause(failures)).await,
            _ => return,
        }
    }
}

/// Deletes a claimed pod. Nothing else will, since its ReplicaSet has released it.
pub async fn delete(context: &Context, (namespace, name): &Key, uid: &str) {
    for failures in 1.. {
        let fault =
            context.reach.api.delete(Scope::of(Kind::Pod, namespace), name, uid).await.err();
        context.reach.warnings.set(
            None,
            &format!("deleting in {namespace}"),
            fault.as_ref().map(|fault| fault.message.clone()),
        );
        let Some(fault) = fault else { return };
        sleep(fault.pause(failures)).await;
    }
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

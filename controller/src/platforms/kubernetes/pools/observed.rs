//! These are Skipper's labels and annotations, and what Rouse reads of a pool's pods and
//! ReplicaSets.

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use rouse_shared::config::Port;
use rouse_shared::function::Function;

use crate::platforms::kubernetes::pod::{self, Container, ObservedPod};
use crate::platforms::kubernetes::render::label;

pub const POOL: &str = "skipper/deployment";
pub const TENANT: &str = "skipper/tenant";
pub const FUNCTION: &str = "skipper/function";
pub const REPLICA_SET: &str = "skipper/replica-set";
pub const ASSIGNED_AT: &str = "skipper/assigned-at";
pub const READY_AT: &str = "skipper/ready-at";
const PORT: &str = "skipper/port";
/// This annotation says how often the pod's container had exited when it was claimed.
pub const EXITS: &str = "rouse/exits";
/// These annotations are on a pool's Deployment, whose ReplicaSets inherit them.
const BOUNDS: [&str; 2] = ["rouse/min-size", "rouse/max-size"];
const LARGEST_POOL: u32 = 1000;

pub enum PoolObject {
    Pod(Box<PoolPod>),
    Set(PoolSet),
}

#[derive(Clone)]
pub struct PoolPod {
    /// A pool is named `NAMESPACE/POOL`.
    pub pool: String,
    pub uid: String,
    pub version: String,
    /// This is `None` if the pod will never run again.
    pub pod: Option<ObservedPod>,
    port: Option<Port>,
    pub claim_state: ClaimState,
}

#[derive(Clone)]
pub enum ClaimState {
    /// The pod has no tenant, and is owned by a ReplicaSet.
    Unclaimed,
    /// This installation has claimed the pod, or Skipper has.
    Claimed(PodClaim),
    /// The pod is not Rouse's to use or to delete.
    Other,
}

#[derive(Clone)]
pub struct PodClaim {
    /// This is `None` unless the assignment is complete, and agrees with the pod's labels.
    pub function: Option<Arc<Function>>,
    pub replica_set: String,
    pub assigned_at: Option<Timestamp>,
    exits: Option<u32>,
}

#[derive(Clone)]
pub struct PoolSet {
    pub pool: String,
    pub replicas: u32,
    pub revision: u64,
    /// This is the ReplicaSet's Deployment, with the bounds within which Rouse sizes that.
    pub sizing: Option<Result<(String, u32, u32), String>>,
}

/// Says whether a pod of a pool has a tenant, and is this installation's to delete.
pub fn is_claimed_by(pod: &impl ResourceExt, installation: &str) -> bool {
    let annotations = pod.annotations();
    pod.labels().contains_key(TENANT)
        && annotations.contains_key(ASSIGNED_AT)
        && annotations.get(label::INSTALLATION).is_none_or(|claimant| claimant == installation)
}

impl PoolObject {
    pub fn of_pod(whole: core::Pod, installation: &str) -> Option<Self> {
        let labels = whole.labels();
        let annotations = whole.annotations();
        let pool = format!("{}/{}", whole.namespace()?, labels.get(POOL)?);
        let is_owned = pod::parent(&whole.metadata).is_some_and(|owner| owner.kind == "ReplicaSet");
        let claim_state = match (labels.get(TENANT), annotations.get(ASSIGNED_AT)) {
            (None, _) if is_owned => ClaimState::Unclaimed,
            (Some(tenant), Some(at)) if is_claimed_by(&whole, installation) => {
                let function = annotations
                    .get(READY_AT)
                    .and(annotations.get(FUNCTION))
                    .and_then(|json| Function::parse(json.as_bytes()).ok());
                ClaimState::Claimed(PodClaim {
                    function: function
                        .filter(|function| function.tenant == *tenant && function.pool() == pool)
                        .map(Arc::new),
                    replica_set: annotations.get(REPLICA_SET).cloned().unwrap_or_default(),
                    assigned_at: at.parse().ok(),
                    exits: annotations.get(EXITS).and_then(|exits| exits.parse().ok()),
                })
            }
            _ => ClaimState::Other,
        };
        let port = annotations.get(PORT).map(|port| port.trim()).filter(|port| !port.is_empty());
        let port =
            port.map(|port| port.parse().map_or_else(|_| Port::Name(port.into()), Port::Number));
        let uid = whole.uid()?;
        let version = whole.resource_version()?;
        Some(Self::Pod(Box::new(PoolPod {
            pool,
            uid,
            version,
            port,
            claim_state,
            pod: ObservedPod::of(whole),
        })))
    }

    pub fn of_replica_set(set: ReplicaSet) -> Option<Self> {
        let annotations = set.annotations();
        let bounds =
            BOUNDS.map(|key| annotations.get(key).map(|bound| bound.trim().parse::<u32>().ok()));
        let sizing = pod::parent(&set.metadata).filter(|_| bounds != [None, None]).map(|deployment| match bounds {
            [Some(Some(least)), Some(Some(most))] if 0 < least && least <= most && most <= LARGEST_POOL => Ok((deployment.name.clone(), least, most)),
            _ => Err(format!("{} and {} must both be numbers from 1 to {LARGEST_POOL}, in that order of size", BOUNDS[0], BOUNDS[1])),
        });
        Some(Self::Set(PoolSet {
            pool: format!("{}/{}", set.namespace()?, set.labels().get(POOL)?),
            replicas: set.spec.as_ref()?.replicas.unwrap_or(1).unsigned_abs(),
            revision: annotations
                .get("deployment.kubernetes.io/revision")
                .and_then(|revision| revision.parse().ok())
                .unwrap_or(0),
            sizing,
        }))
    }
}

impl PoolPod {
    /// Returns the pod's container and address, while it is ready and not being deleted.
    pub fn server(&self) -> Option<(&Container, SocketAddr)> {
        self.running_server().filter(|_| self.pod.as_ref().is_some_and(ObservedPod::is_ready))
    }

    /// Returns the same of a pod that may not be ready.
    pub fn running_server(&self) -> Option<(&Container, SocketAddr)> {
        let pod = self.pod.as_ref().filter(|pod| !pod.is_ending)?;
        let (container, port) = pod.server(self.port.as_ref())?;
        Some((container, SocketAddr::new(pod.ip?, port)))
    }

    pub fn is_ending(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.is_ending)
    }

    pub fn lacks_port(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.server(self.port.as_ref()).is_none())
    }
}

impl PodClaim {
    /// Says whether the container has restarted since the claim. Skipper notes no count, so for its
    /// pods the two clocks have to be compared.
    pub fn is_lost_by(&self, container: &Container) -> bool {
        match self.exits {
            Some(exits) => container.exits != exits,
            None => {
                container.exits > 0
                    && container
                        .started_at
                        .zip(self.assigned_at)
                        .is_none_or(|(started, assigned)| started > assigned)
            }
        }
    }
}

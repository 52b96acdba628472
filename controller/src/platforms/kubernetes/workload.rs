//! Rouse keeps only these few fields of a Deployment or StatefulSet.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use kube::api::DynamicObject;
use rouse_shared::config::{Annotations, PREFIX, Port, ReleaseId, Workload, WorkloadKind};
use rouse_shared::name::ServiceId;

use super::api::MANAGER;
use super::pod::{self, Container, Readiness};
use super::pools::POOL;
use super::render::{self, label};
use crate::capacity::Template;
use crate::planner::Obstacle;

/// This says why a workload that [deletes its claims](ObservedWorkload::deletes_claims) is refused, and what to
/// do about it.
pub const DELETES_CLAIMS: &str = "persistentVolumeClaimRetentionPolicy.whenScaled is Delete, so \
    scaling down would delete its volumes' data; set it to Retain";

/// Rouse writes these two annotations: the count that it has found, and the workload's state.
pub const FOUND_REPLICAS: &str = "rouse/found-replicas";
pub const STATUS: &str = "rouse/status";

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedWorkload {
    pub uid: String,
    pub version: u64,
    pub created: Option<Time>,
    pub replicas: u32,
    /// This names whoever else has a say in `replicas`.
    pub other_writer: Option<String>,
    pub first_ordinal: u32,
    /// Kubernetes deletes the PersistentVolumeClaims of any pod that is scaled away.
    pub deletes_claims: bool,
    /// This matches the workload's pods, and perhaps more.
    pub selector: String,
    /// This says why the workload's pods cannot be created.
    pub obstacle: Option<Obstacle>,
    pub role: Role,
    pub ready_replicas: u32,
    pub pod_labels: Labels,
    /// These are the TCP ports that the pods declare, with their names.
    pub ports: Vec<(Option<String>, u16)>,
    /// A readiness probe asks at this port.
    pub probed_port: Option<u16>,
    /// A StatefulSet names the headless Service that gives its pods their DNS names.
    pub governing_service: Option<String>,
    pub template: Option<Arc<Template>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Foreign(Marks),
    Owned(Owned),
}

/// This is what someone else's workload says to Rouse, and what Rouse has noted on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    /// This is the value of the label that opts it in.
    pub enabled: Option<String>,
    pub settings: Annotations,
    /// An operator of this kind of object has made the workload, and may set its count.
    pub controller: Option<String>,
    pub found_replicas: Option<u32>,
    pub status: Option<String>,
}

impl Default for Role {
    fn default() -> Self {
        Self::Foreign(Marks::default())
    }
}

/// This is a release of this installation's.
#[derive(Clone, Debug, PartialEq)]
pub struct Owned {
    pub service: ServiceId,
    pub release: ReleaseId,
    pub http2: bool,
    pub digest: String,
}

impl ObservedWorkload {
    pub fn of_deployment(deployment: Deployment, installation: &str) -> Option<(Workload, Self)> {
        let spec = deployment.spec?;
        let status = deployment.status.unwrap_or_default();
        let ready_replicas = status.ready_replicas.unwrap_or(0).unsigned_abs();
        let conditions = status.conditions.unwrap_or_default();
        let refusal = conditions
            .into_iter()
            .find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
        let obstacle = refusal.and_then(|condition| condition.message).map(|cause| {
            let message = format!("cannot be created: {cause:.500}");
            if cause.contains("exceeded quota") {
                Obstacle::transient(message)
            } else {
                Obstacle::fatal(message)
            }
        });
        let (workload, observed) = Self::of(
            WorkloadKind::Deployment,
            deployment.metadata,
            spec.replicas,
            spec.selector,
            &spec.template,
            installation,
        )?;
        Some((workload, Self { obstacle, ready_replicas, ..observed }))
    }

    pub fn of_stateful_set(set: StatefulSet, installation: &str) -> Option<(Workload, Self)> {
        let spec = set.spec?;
        let first_ordinal =
            spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0).unsigned_abs();
        let deletes_claims = spec
            .persistent_volume_claim_retention_policy
            .is_some_and(|policy| policy.when_scaled.as_deref() == Some("Delete"));
        let (workload, observed) = Self::of(
            WorkloadKind::StatefulSet,
            set.metadata,
            spec.replicas,
            spec.selector,
            &spec.template,
            installation,
        )?;
        let ready_replicas =
            set.status.and_then(|status| status.ready_replicas).unwrap_or(0).unsigned_abs();
        let governing_service = spec.service_name;
        Some((
            workload,
            Self { first_ordinal, deletes_claims, ready_replicas, governing_service, ..observed },
        ))
    }

    pub fn of_any(
        kind: WorkloadKind,
        object: DynamicObject,
        installation: &str,
    ) -> Option<(Workload, Self)> {
        match kind {
            WorkloadKind::Deployment => Self::of_deployment(object.try_parse().ok()?, installation),
            WorkloadKind::StatefulSet => {
                Self::of_stateful_set(object.try_parse().ok()?, installation)
            }
        }
    }

    /// Returns `None` for one of Rouse's own.
    pub fn marks(&self) -> Option<&Marks> {
        match &self.role {
            Role::Foreign(marks) => Some(marks),
            Role::Owned(_) => None,
        }
    }

    /// Returns a port's number, or `None` for a name that the pods do not declare.
    pub fn number_of(&self, port: &Port) -> Option<u16> {
        match port {
            Port::Number(number) => Some(*number),
            Port::Name(name) => {
                let declared =
                    self.ports.iter().find(|(declared, _)| declared.as_ref() == Some(name));
                declared.map(|(_, number)| *number)
            }
        }
    }

    fn of(
        kind: WorkloadKind,
        metadata: ObjectMeta,
        replicas: Option<i32>,
        selector: LabelSelector,
        template: &PodTemplateSpec,
        installation: &str,
    ) -> Option<(Workload, Self)> {
        let labels = || {
            selector
                .match_labels
                .iter()
                .flatten()
                .map(|(key, value)| (key.as_str(), value.as_str()))
        };
        let other_writer = metadata.managed_fields.iter().flatten().find(|entry| {
            let has_replicas = entry
                .fields_v1
                .as_ref()
                .is_some_and(|fields| fields.0["f:spec"].get("f:replicas").is_some());
            has_replicas && entry.manager.as_deref() != Some(MANAGER)
        });
        let containers = template.spec.iter().flat_map(|spec| &spec.containers);
        let containers: Vec<Container> =
            containers.map(|spec| Container::of(spec.clone(), None)).collect();
        let probed_port = containers.iter().find_map(|container| match container.readiness {
            Readiness::Probed { port, .. } => Some(port),
            Readiness::WhenRunning | Readiness::Opaque => None,
        });
        let observed = Self {
            pod_labels: template
                .metadata
                .as_ref()
                .and_then(|metadata| metadata.labels.clone())
                .unwrap_or_default(),
            ports: containers.into_iter().flat_map(|container| container.ports).collect(),
            probed_port,
            version: version(&metadata),
            replicas: replicas.unwrap_or(1).unsigned_abs(),
            other_writer: other_writer.and_then(|entry| entry.manager.clone()),
            selector: labels()
                .map(|(key, value)| format!("{key}={value}"))
                .collect::<Vec<_>>()
                .join(","),
            template: Template::of_workload(metadata.namespace.as_ref()?, labels(), template)
                .map(Arc::new),
            role: Role::of(&metadata, installation),
            uid: metadata.uid?,
            created: metadata.creation_timestamp,
            ..Self::default()
        };
        Some((Workload { namespace: metadata.namespace?, kind, name: metadata.name? }, observed))
    }
}

/// Returns the resource version as a number. Later changes to an object have higher ones.
pub fn version(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Role {
    fn of(metadata: &ObjectMeta, installation: &str) -> Self {
        let label = |key| metadata.labels.as_ref()?.get(key);
        let annotations = || metadata.annotations.iter().flatten();
        let owned = || {
            Some(Self::Owned(Owned {
                digest: render::digest_of(metadata, installation)?,
                service: ServiceId::new(label(label::APP)?, label(label::SERVICE)?).ok()?,
                release: ReleaseId(u64::from_str_radix(label(label::RELEASE)?, 16).ok()?),
                http2: annotations().any(|(key, _)| key == render::HTTP2),
            }))
        };
        if let Some(owned) = owned() {
            return owned;
        }
        // A pool, a gateway and another installation's release are scaled by other rules.
        let is_exempt =
            [label::INSTALLATION, label::GATEWAY].into_iter().any(|key| label(key).is_some())
                || (label(POOL).is_some() && label(label::ENABLED).is_none());
        let annotation = |key| metadata.annotations.as_ref()?.get(key);
        Self::Foreign(Marks {
            enabled: if is_exempt { Some("false".into()) } else { label(label::ENABLED).cloned() },
            settings: settings_in(metadata),
            controller: pod::parent(metadata).map(|owner| owner.kind.clone()),
            found_replicas: annotation(FOUND_REPLICAS).and_then(|count| count.parse().ok()),
            status: annotation(STATUS).cloned(),
        })
    }
}

/// Returns the annotations that are Rouse's to read, without those that it writes.
pub fn settings_in(metadata: &ObjectMeta) -> Annotations {
    let mut annotations = metadata.annotations.clone().unwrap_or_default();
    annotations.retain(|key, _| key.starts_with(PREFIX) && key != FOUND_REPLICAS && key != STATUS);
    annotations
}

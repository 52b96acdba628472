//! Rouse keeps only these few fields of a Deployment or StatefulSet.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use rouse_shared::config::{PREFIX, ReleaseId, Workload, WorkloadKind};
use rouse_shared::name::ServiceId;

use super::api::MANAGER;
use super::render::{self, label};
use crate::capacity::Template;
use crate::planner::Obstacle;

/// This says why a workload that [deletes its claims](ObservedWorkload::deletes_claims) is refused, and what to
/// do about it.
pub const DELETES_CLAIMS: &str = "persistentVolumeClaimRetentionPolicy.whenScaled is Delete, so \
    scaling down would delete its volumes' data; set it to Retain";

pub type Annotations = BTreeMap<String, String>;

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
    pub template: Option<Arc<Template>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Unmanaged,
    /// The workload has the label, with this value.
    OptedIn(String, Annotations),
    Owned(Owned),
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
        let conditions = deployment.status.and_then(|status| status.conditions).unwrap_or_default();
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
        Some((workload, Self { obstacle, ..observed }))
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
        Some((workload, Self { first_ordinal, deletes_claims, ..observed }))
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
        let observed = Self {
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
        match (label(label::INSTALLATION), label(label::ENABLED)) {
            (Some(_), _) => owned().unwrap_or_default(),
            (None, Some(value)) if value != "false" => {
                let ours = annotations().filter(|(key, _)| key.starts_with(PREFIX));
                Self::OptedIn(
                    value.clone(),
                    ours.map(|(key, value)| (key.clone(), value.clone())).collect(),
                )
            }
            (None, _) => Self::Unmanaged,
        }
    }
}

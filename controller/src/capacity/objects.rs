//! These are the fields that are read of each kind of object, and what is kept of them.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::amounts::{Amounts, Quantity};
use super::constraints::Taint;
use super::labels::Labels;
use super::pod::PodSpec;

#[derive(Default, Deserialize)]
#[serde(
    default,
    bound(deserialize = "Spec: Deserialize<'de> + Default, Status: Deserialize<'de> + Default")
)]
pub struct Object<Spec, Status = IgnoredAny> {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: CompactString,
    pub namespace: CompactString,
    pub uid: CompactString,
    pub resource_version: CompactString,
    pub labels: Option<Labels>,
    pub annotations: Option<FunctionAnnotations>,
    pub deletion_timestamp: Option<IgnoredAny>,
}

/// These are the annotations that are read of a Function.
#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct FunctionAnnotations {
    #[serde(rename = "autoscaling.fission.io/calculated-maxscale")]
    pub max_scale: Option<String>,
    #[serde(rename = "autoscaling.fission.io/ready-nodes")]
    pub ready_nodes: Option<String>,
    #[serde(rename = "rouse/weight")]
    pub weight: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: Amounts,
    pub limits: Amounts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    unschedulable: bool,
    taints: Option<Vec<Taint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    allocatable: Amounts,
    conditions: Option<Vec<Condition>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

#[derive(Default, PartialEq)]
pub struct Node {
    pub labels: Labels,
    pub allocatable: Amounts,
    /// The node is Ready, and is not being deleted.
    pub is_up: bool,
    pub is_cordoned: bool,
    /// These are the taints that keep pods away.
    pub taints: Vec<Taint>,
}

impl From<Object<NodeSpec, NodeStatus>> for Node {
    fn from(Object { metadata, spec, status }: Object<NodeSpec, NodeStatus>) -> Self {
        let is_ready = status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.r#type == "Ready" && condition.status == "True");
        let mut taints = spec.taints.unwrap_or_default();
        taints.retain(|taint| matches!(taint.effect.as_str(), "NoSchedule" | "NoExecute"));
        // The scheduler treats a cordon as this taint, whether or not it is there yet.
        let cordon = Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            value: String::new(),
            effect: "NoSchedule".into(),
        };
        if spec.unschedulable {
            taints.push(cordon);
        }
        Self {
            labels: metadata.labels.unwrap_or_default(),
            allocatable: status.allocatable,
            is_up: is_ready && metadata.deletion_timestamp.is_none(),
            is_cordoned: spec.unschedulable,
            taints,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuotaSpec {
    hard: BTreeMap<String, Quantity>,
    scopes: Option<Vec<IgnoredAny>>,
    scope_selector: Option<IgnoredAny>,
}

#[derive(PartialEq)]
pub struct Quota {
    /// These are each resource's limit.
    pub hard: Vec<(String, u64)>,
    pub has_scopes: bool,
}

impl From<Object<QuotaSpec>> for Quota {
    fn from(Object { spec, .. }: Object<QuotaSpec>) -> Self {
        Self {
            hard: spec.hard.iter().map(|(name, hard)| (name.clone(), hard.of(name))).collect(),
            has_scopes: spec.scopes.is_some_and(|scopes| !scopes.is_empty())
                || spec.scope_selector.is_some(),
        }
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LimitRange {
    pub limits: Vec<LimitDefaults>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LimitDefaults {
    pub r#type: String,
    pub default: Amounts,
    pub default_request: Amounts,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct FissionEnvironment {
    pub resources: Option<Resources>,
    pub runtime: EnvironmentRuntime,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct EnvironmentRuntime {
    pub podspec: Option<PodSpec>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct FissionFunction {
    pub environment: Reference,
    pub resources: Option<Resources>,
    pub podspec: Option<PodSpec>,
    #[serde(rename = "InvokeStrategy")]
    pub strategy: InvokeStrategy,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub name: CompactString,
    pub namespace: Option<CompactString>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct InvokeStrategy {
    pub execution_strategy: ExecutionStrategy,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExecutionStrategy {
    pub executor_type: String,
    pub min_scale: u32,
    pub max_scale: i64,
}

/// Reads a field that may be null, which then has its default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

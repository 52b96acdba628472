//! Constraints are what a pod asks of its node, apart from room.

use compact_str::CompactString;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::labels::Labels;
use super::objects::{Node, or_default};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    pub node_name: Option<String>,
    pub node_selector: Labels,
    /// One of these terms must hold.
    pub node_terms: Option<Vec<NodeTerm>>,
    pub tolerations: Vec<Toleration>,
    /// These match the pods that it may not share a topology domain with.
    pub anti_affinity_terms: Vec<PodTerm>,
    pub host_ports: Vec<HostPort>,
    pub priority: i32,
    pub priority_class: Option<CompactString>,
    /// The scheduler is making room for the pod on this node.
    pub nominated_node: Option<CompactString>,
    /// These name the fields that it also sets and that the model leaves out.
    pub unmodelled: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    #[serde(deserialize_with = "or_default")]
    pub node_affinity: Required<NodeTerms>,
    #[serde(deserialize_with = "or_default")]
    pub pod_affinity: Required<Vec<IgnoredAny>>,
    #[serde(deserialize_with = "or_default")]
    pub pod_anti_affinity: Required<Vec<PodTerm>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Required<T> {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<T>,
}

impl<T> Default for Required<T> {
    fn default() -> Self {
        Self { required: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerms {
    pub node_selector_terms: Vec<NodeTerm>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodTerm {
    pub topology_key: Box<str>,
    label_selector: Option<Selector>,
    namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: CompactString,
    operator: CompactString,
    value: CompactString,
    effect: CompactString,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostPort {
    pub host_port: u16,
    #[serde(rename = "hostIP")]
    host_ip: Option<Box<str>>,
    protocol: Option<Box<str>>,
}

impl Constraints {
    /// Says whether it matters which other pods are on the node.
    pub fn minds_neighbours(&self) -> bool {
        !self.anti_affinity_terms.is_empty() || !self.host_ports.is_empty()
    }

    /// Says whether some node might not suit the pod.
    pub fn restricts_nodes(&self) -> bool {
        self.minds_neighbours()
            || self.node_name.is_some()
            || self.node_terms.is_some()
            || !self.node_selector.is_empty()
    }

    /// Returns the constraint that rules this node out, if any does.
    pub fn excludes(&self, name: &str, Node { labels, taints, .. }: &Node) -> Option<&'static str> {
        let is_tolerated =
            |taint: &Taint| self.tolerations.iter().any(|toleration| toleration.tolerates(taint));
        if self.node_name.as_ref().is_some_and(|wanted| wanted != name) {
            Some("nodeName")
        } else if !labels.includes(&self.node_selector) {
            Some("nodeSelector")
        } else if self
            .node_terms
            .as_ref()
            .is_some_and(|terms| !terms.iter().any(|term| term.matches(name, labels)))
        {
            Some("node affinity")
        } else {
            (!taints.iter().all(is_tolerated)).then_some("a taint")
        }
    }
}

impl NodeTerm {
    /// An empty term matches no node.
    fn matches(&self, name: &str, labels: &Labels) -> bool {
        *self != Self::default()
            && self.match_expressions.iter().all(|requirement| requirement.holds_in(labels))
            && self.match_fields.iter().all(|requirement| requirement.holds_for(Some(name)))
    }
}

impl PodTerm {
    /// Says whether the term concerns only pods of its own pod's namespace.
    pub fn is_within_own_namespace(&self) -> bool {
        self.namespaces.is_empty() && self.namespace_selector.is_none()
    }

    /// `own_namespace` is the namespace of the pod that has this term. Namespaces' labels are not
    /// read, so a selector of them is taken to match all.
    pub fn matches(&self, own_namespace: &str, namespace: &str, labels: &Labels) -> bool {
        let is_listed = if self.namespaces.is_empty() {
            namespace == own_namespace
        } else {
            self.namespaces.iter().any(|listed| listed == namespace)
        };
        let selects = |selector: &Selector| {
            labels.includes(&selector.match_labels)
                && selector.match_expressions.iter().all(|requirement| requirement.holds_in(labels))
        };
        (is_listed || self.namespace_selector.is_some())
            && self.label_selector.as_ref().is_some_and(selects)
    }
}

impl Requirement {
    fn holds_in(&self, labels: &Labels) -> bool {
        self.holds_for(labels.get(&self.key))
    }

    fn holds_for(&self, value: Option<&str>) -> bool {
        let is_listed =
            || value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let numbers = || value?.parse::<i64>().ok().zip(self.values.first()?.parse::<i64>().ok());
        match self.operator.as_str() {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
            "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
            _ => false,
        }
    }
}

impl Toleration {
    /// Says whether this is one of the two that the API server gives every pod.
    pub fn is_default(&self) -> bool {
        matches!(&*self.key, "node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable")
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

impl HostPort {
    pub fn collides_with(&self, other: &Self) -> bool {
        let protocol = |port: &Self| port.protocol.clone().unwrap_or("TCP".into());
        let address =
            |port: &Self| port.host_ip.clone().filter(|ip| !matches!(&**ip, "" | "0.0.0.0"));
        self.host_port == other.host_port
            && protocol(self) == protocol(other)
            && address(self).zip(address(other)).is_none_or(|(own, theirs)| own == theirs)
    }
}

//! This reads `workload`: a Deployment or StatefulSet that someone else owns, and Rouse only
//! scales.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::reader::Entry;
use crate::name::{is_dns_label, is_object_name};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Workload {
    pub namespace: String,
    pub kind: WorkloadKind,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
}

/// This names a container's port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Port {
    Number(u16),
    Name(String),
}

impl Workload {
    pub(super) fn read(entry: &Entry<'_>) -> Option<Self> {
        let fix = "write \"NAMESPACE/deployment/NAME\" or \"NAMESPACE/statefulset/NAME\"";
        entry.parsed(Self::parse, fix)
    }

    fn parse(text: &str) -> Option<Self> {
        let [namespace, kind, name] = text.split('/').collect::<Vec<_>>()[..] else { return None };
        let kind = match kind.to_ascii_lowercase().as_str() {
            "deployment" | "deployments" | "deploy" => WorkloadKind::Deployment,
            "statefulset" | "statefulsets" | "sts" => WorkloadKind::StatefulSet,
            _ => return None,
        };
        (is_dns_label(namespace) && is_object_name(name)).then(|| Self {
            namespace: namespace.into(),
            kind,
            name: name.into(),
        })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            WorkloadKind::Deployment => "deployment",
            WorkloadKind::StatefulSet => "statefulset",
        };
        write!(f, "{}/{kind}/{}", self.namespace, self.name)
    }
}

impl Port {
    pub(super) fn read(entry: &Entry<'_>) -> Option<Self> {
        if !entry.raw().is_str() {
            return entry.number(1..=u16::MAX).map(Self::Number);
        }
        let is_name = |name: &str| is_dns_label(name) && name.contains(char::is_alphabetic);
        let fix = "use a number without quotes, or the name of a container's port";
        entry.parsed(|name| is_name(name).then(|| Self::Name(name.into())), fix)
    }
}

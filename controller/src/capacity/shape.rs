//! A shape describes one replica: what it takes, what it asks of its node, and which such pods
//! exist already.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize;

use super::amounts::Amounts;
use super::constraints::Constraints;
use super::labels::Labels;
use super::objects::{Object, Resources};
use super::pod::PodSpec;
use super::quota;
use super::room::{Model, Placed, Room};

pub struct Shape<'a> {
    pub namespace: &'a str,
    pub labels: Labels,
    pub request: Amounts,
    pub limit: Amounts,
    pub constraints: Constraints,
    /// These replicas exist. Their room is counted as free, and the first are the last to lose it.
    pub own: Vec<Placed<'a>>,
}

/// This says whose constraints count when a shape's own differ from those of its pods.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prefer {
    /// The pods may be of an earlier template.
    Stated,
    Pods,
}

/// A template says what a workload's pods will be, before there is one to look at.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    pub namespace: String,
    /// The workload's pods are known by these labels.
    pub selector: Labels,
    labels: Labels,
    spec: Option<PodSpec>,
    /// A pool's pods have this label once they are claimed.
    claimed_label: Option<&'static str>,
}

impl Template {
    pub fn of_workload<'a>(
        namespace: &str,
        selector: impl Iterator<Item = (&'a str, &'a str)>,
        template: &PodTemplateSpec,
    ) -> Option<Self> {
        let Object::<PodSpec> { metadata, spec, .. } =
            Object::deserialize(serde_json::to_value(template).ok()?).ok()?;
        let labels = metadata.labels.unwrap_or_default();
        let selector = Some(Labels::from_iter(selector)).filter(|labels| !labels.is_empty());
        let selector = selector.unwrap_or_else(|| labels.clone());
        Some(Self {
            namespace: namespace.into(),
            selector,
            labels,
            spec: Some(spec),
            claimed_label: None,
        })
    }

    /// Returns the template with one label left out of its selector, so that it covers all of a
    /// service's releases.
    pub fn without_selecting(&self, key: &str) -> Self {
        Self {
            selector: self.selector.iter().filter(|(own, _)| *own != key).collect(),
            ..self.clone()
        }
    }

    /// Describes a pool by the label of its pods. All else is learned from those.
    pub fn of_pool(namespace: &str, label: (&str, &str), claimed_label: &'static str) -> Self {
        Self {
            namespace: namespace.into(),
            selector: Labels::from_iter([label]),
            claimed_label: Some(claimed_label),
            ..Self::default()
        }
    }

    /// Says whether a pod waits in its pool to be claimed.
    pub(crate) fn is_unclaimed(&self, placed: &Placed<'_>) -> bool {
        !placed.pod.is_ending
            && self.claimed_label.is_some_and(|label| placed.pod.labels.get(label).is_none())
    }

    pub fn of_request(cpu_milli: u64, memory_bytes: u64) -> Self {
        Self {
            spec: Some(PodSpec::requesting(Amounts::new(cpu_milli, memory_bytes))),
            ..Self::default()
        }
    }

    /// Returns the CPU and memory that the template itself requests, without a namespace's defaults.
    pub fn stated_request(&self) -> Option<(u64, u64)> {
        let Amounts { cpu, memory, .. } =
            self.spec.as_ref()?.admitted(&Resources::default()).requests;
        (cpu > 0 || memory > 0).then_some((cpu, memory))
    }

    /// Returns `None` if there is neither a spec nor a pod to go by.
    pub fn shape<'a>(&'a self, room: &Room<'_>, own: Vec<Placed<'a>>) -> Option<Shape<'a>> {
        let blank = PodSpec::default();
        let is_blank = self.spec.is_none();
        let spec = self.spec.as_ref().unwrap_or(&blank);
        let defaults = quota::defaults(room, &self.namespace);
        let Resources { requests, limits } = spec.admitted(&defaults);
        let mut shape = Shape {
            namespace: &self.namespace,
            labels: self.labels.clone(),
            request: requests,
            limit: limits,
            constraints: spec.constraints(),
            own,
        };
        shape.learn_from_pods(room.model, if is_blank { Prefer::Pods } else { Prefer::Stated });
        (!is_blank || !shape.own.is_empty()).then_some(shape)
    }
}

impl Shape<'_> {
    /// Adds what only a pod shows: what is injected, and which priority its class stands for.
    pub(super) fn learn_from_pods(&mut self, model: Model, constraints: Prefer) {
        let is_exact = model == Model::Scheduler;
        let seen = || {
            self.own
                .iter()
                .filter(|placed| {
                    is_exact
                        || placed.node.is_some()
                        || (model.sees_pending_pods() && placed.pod.node.is_none())
                })
                .map(|placed| placed.pod)
        };
        for pod in seen() {
            self.request.raise_to(&pod.request);
            self.limit.raise_to(&pod.limit);
        }
        if let Some((labels, found)) =
            seen().find_map(|pod| Some((&pod.labels, pod.constraints.as_deref()?)))
        {
            if constraints == Prefer::Pods {
                self.labels = labels.clone();
                self.constraints =
                    Constraints { node_name: self.constraints.node_name.take(), ..found.clone() };
            }
            self.constraints.priority = found.priority;
            self.constraints.tolerations.extend_from_slice(&found.tolerations);
        }
        if !is_exact {
            self.request = Amounts::new(self.request.cpu, self.request.memory);
        }
    }

    /// Returns what the replica asks for that the model leaves out, so that fewer may fit.
    pub fn not_modelled(&self, room: &Room<'_>) -> Vec<&'static str> {
        let is_ignored = room.model != Model::Scheduler && self.constraints.restricts_nodes();
        let more = [
            quota::has_scoped_quota(room.view, self.namespace)
                .then_some("a ResourceQuota with scopes"),
            is_ignored.then_some("its scheduling constraints, which the scheduler model knows"),
        ];
        self.constraints.unmodelled.iter().copied().chain(more.into_iter().flatten()).collect()
    }
}

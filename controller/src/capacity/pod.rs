//! These are the fields that are read of a pod, and what it takes of its node.

use compact_str::CompactString;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::amounts::Amounts;
use super::constraints::{Affinity, Constraints, HostPort, Selector, Toleration};
use super::labels::Labels;
use super::objects::{Object, Resources, or_default};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: Option<CompactString>,
    containers: Option<Vec<ContainerSpec>>,
    init_containers: Option<Vec<ContainerSpec>>,
    resources: Option<Resources>,
    overhead: Amounts,
    node_selector: Option<Labels>,
    affinity: Option<Box<Affinity>>,
    tolerations: Option<Vec<Toleration>>,
    priority: i32,
    priority_class_name: Option<CompactString>,
    scheduler_name: Option<CompactString>,
    scheduling_gates: Option<Vec<IgnoredAny>>,
    topology_spread_constraints: Option<Vec<Spread>>,
    resource_claims: Option<Vec<IgnoredAny>>,
    volumes: Option<Vec<Volume>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerSpec {
    name: CompactString,
    #[serde(deserialize_with = "or_default")]
    resources: Resources,
    restart_policy: Option<CompactString>,
    ports: Option<Vec<HostPort>>,
    /// In a status, this is what the node has granted, which differs during a resize.
    allocated_resources: Amounts,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spread {
    when_unsatisfiable: CompactString,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: CompactString,
    nominated_node_name: Option<CompactString>,
    container_statuses: Option<Vec<ContainerSpec>>,
    init_container_statuses: Option<Vec<ContainerSpec>>,
}

#[derive(PartialEq)]
pub struct PodFootprint {
    pub labels: Labels,
    pub node: Option<CompactString>,
    pub request: Amounts,
    /// The scheduler counts this instead while the pod is being resized, and still has more than it
    /// asks for.
    pub held: Option<Box<Amounts>>,
    pub limit: Amounts,
    pub is_ending: bool,
    /// These leave out the node that the pod has been given. Most pods have a node and ask nothing,
    /// so they have `None`.
    pub constraints: Option<Box<Constraints>>,
}

impl PodFootprint {
    /// Fission's pods name their Function with this label.
    pub const FUNCTION: &str = "functionUid";

    /// Returns `None` for a pod that has ended.
    pub fn of(Object { metadata, spec, status }: Object<PodSpec, PodStatus>) -> Option<Self> {
        if matches!(&*status.phase, "Succeeded" | "Failed") {
            return None;
        }
        let statuses =
            || status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
        let held = |container: &ContainerSpec| {
            let mut held = container.resources.requests.clone();
            for status in statuses().filter(|status| status.name == container.name) {
                held.raise_to(&status.resources.requests);
                held.raise_to(&status.allocated_resources);
            }
            held
        };
        let labels = metadata.labels.unwrap_or_default();
        let matters = spec.node_name.is_none()
            || spec.has_constraints()
            || labels.get(Self::FUNCTION).is_some();
        let whole = spec.resources.clone().unwrap_or_default();
        let request = spec.total(|container| container.resources.requests.clone(), &whole.requests);
        Some(Self {
            held: Some(spec.total(held, &whole.requests))
                .filter(|held| *held != request)
                .map(Box::new),
            request,
            limit: spec.total(|container| container.resources.limits.clone(), &whole.limits),
            is_ending: metadata.deletion_timestamp.is_some(),
            constraints: matters.then(|| {
                let nominated_node =
                    status.nominated_node_name.clone().filter(|name| !name.is_empty());
                Box::new(Constraints { node_name: None, nominated_node, ..spec.constraints() })
            }),
            node: spec.node_name.filter(|name| !name.is_empty()),
            labels,
        })
    }

    pub fn nominated_node(&self) -> Option<&str> {
        self.constraints.as_ref()?.nominated_node.as_deref()
    }

    pub fn priority_class(&self) -> Option<&str> {
        self.constraints.as_ref()?.priority_class.as_deref()
    }
}

impl PodSpec {
    pub fn requesting(overhead: Amounts) -> Self {
        Self { overhead, ..Self::default() }
    }

    /// Returns what the pod will have once the API server has filled in what its containers leave
    /// out.
    pub fn admitted(&self, defaults: &Resources) -> Resources {
        let whole = self.resources.clone().unwrap_or_default();
        let request = |container: &ContainerSpec| {
            container
                .resources
                .requests
                .clone()
                .or(&container.resources.limits)
                .or(&defaults.requests)
        };
        Resources {
            requests: self.total(request, &whole.requests),
            limits: self.total(
                |container| container.resources.limits.clone().or(&defaults.limits),
                &whole.limits,
            ),
        }
    }

    /// Says whether the pod asks anything of its node. Nearly every pod tolerates, for a while, a
    /// node that has stopped answering. That does not count.
    fn has_constraints(&self) -> bool {
        self.priority != 0
            || self.affinity.is_some()
            || self.node_selector.as_ref().is_some_and(|selector| !selector.is_empty())
            || self.topology_spread_constraints.is_some()
            || self.tolerations.iter().flatten().any(|toleration| !toleration.is_default())
            || self
                .containers
                .iter()
                .flatten()
                .flat_map(|container| container.ports.iter().flatten())
                .any(|port| port.host_port > 0)
    }

    /// An init container runs alone, but for the sidecars that were started before it.
    fn total(&self, of: impl Fn(&ContainerSpec) -> Amounts, whole: &Amounts) -> Amounts {
        let mut running = Amounts::default();
        let mut peak = Amounts::default();
        for container in self.init_containers.iter().flatten() {
            let mut with_sidecars = of(container);
            with_sidecars.add(&running);
            peak.raise_to(&with_sidecars);
            if container.restart_policy.as_deref() == Some("Always") {
                running = with_sidecars;
            }
        }
        for container in self.containers.iter().flatten() {
            running.add(&of(container));
        }
        running.raise_to(&peak);
        running.raise_to(whole);
        running.add(&self.overhead);
        running
    }

    pub fn constraints(&self) -> Constraints {
        let affinity = self.affinity.clone().unwrap_or_default();
        let anti_affinity_terms = affinity.pod_anti_affinity.required.unwrap_or_default();
        let ports =
            self.containers.iter().flatten().flat_map(|container| container.ports.iter().flatten());
        let has =
            |list: &Option<Vec<IgnoredAny>>| list.as_ref().is_some_and(|list| !list.is_empty());
        let unmodelled = [
            ("podAffinity", has(&affinity.pod_affinity.required)),
            (
                "podAntiAffinity.namespaceSelector",
                anti_affinity_terms.iter().any(|term| {
                    term.namespace_selector
                        .as_ref()
                        .is_some_and(|selector| *selector != Selector::default())
                }),
            ),
            (
                "topologySpreadConstraints",
                self.topology_spread_constraints
                    .iter()
                    .flatten()
                    .any(|spread| &*spread.when_unsatisfiable == "DoNotSchedule"),
            ),
            (
                "persistent volumes",
                self.volumes
                    .iter()
                    .flatten()
                    .any(|volume| volume.persistent_volume_claim.or(volume.ephemeral).is_some()),
            ),
            ("resourceClaims", has(&self.resource_claims)),
            ("schedulingGates", has(&self.scheduling_gates)),
            (
                "schedulerName",
                self.scheduler_name
                    .as_deref()
                    .is_some_and(|name| !matches!(name, "" | "default-scheduler")),
            ),
        ];
        Constraints {
            node_name: self.node_name.as_deref().filter(|name| !name.is_empty()).map(String::from),
            node_selector: self.node_selector.clone().unwrap_or_default(),
            node_terms: affinity.node_affinity.required.map(|terms| terms.node_selector_terms),
            tolerations: self.tolerations.clone().unwrap_or_default(),
            anti_affinity_terms,
            host_ports: ports.filter(|port| port.host_port > 0).cloned().collect(),
            priority: self.priority,
            priority_class: self.priority_class_name.clone(),
            nominated_node: None,
            unmodelled: unmodelled
                .into_iter()
                .filter_map(|(name, is_used)| is_used.then_some(name))
                .collect(),
        }
    }
}

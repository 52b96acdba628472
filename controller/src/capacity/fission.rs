//! This is the ceiling of each of Fission's Functions that has opted in.

use std::collections::BTreeMap;
use std::slice;

use foldhash::HashMap;
use rouse_shared::config::MOST_WEIGHT;
use serde::Serialize;
use serde_json::{Value, json};

use super::amounts::{Amounts, Quantity};
use super::constraints::Constraints;
use super::fit::{NodeReplicas, TallyCache};
use super::labels::Labels;
use super::objects::{FissionEnvironment, FissionFunction, Metadata};
use super::packing::Packing;
use super::pod::{PodFootprint, PodSpec};
use super::quota;
use super::room::{Model, Placed, Room};
use super::shape::{Prefer, Shape};
use super::share::{Rank, ReplicaDemand, Shares};
use super::view::View;

const MOST_SCALE: u32 = i32::MAX as u32;

pub struct Settings {
    pub model: Model,
    /// The ceilings fit together, instead of each being what would fit alone.
    pub fair_share: bool,
    /// This much of each node's CPU and memory is left unused.
    pub headroom_percent: u8,
    /// This is the request of the container that Fission adds to every replica.
    pub fetcher_cpu: Quantity,
    pub fetcher_memory: Quantity,
    pub managed_label: String,
    pub managed_value: String,
    /// A Function with a pod of any other PriorityClass is an error, since that pod would not yield.
    pub runtime_priority_class: Option<String>,
    /// This names the Function, as `NAMESPACE/NAME`, whose ceiling is to be given node by node.
    pub explain: Option<String>,
}

impl Settings {
    /// Returns the label selector of the Functions that have opted in.
    pub fn selection(&self) -> String {
        format!("{}={}", self.managed_label, self.managed_value)
    }

    fn manages(&self, metadata: &Metadata) -> bool {
        let value = metadata.labels.as_ref().and_then(|labels| labels.get(&self.managed_label));
        value == Some(&self.managed_value) && metadata.deletion_timestamp.is_none()
    }
}

pub type CeilingResult = Result<Ceiling, String>;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Ceiling {
    pub max_scale: u32,
    /// This is the MaxScale that the Function has now.
    pub current: i64,
    /// There is room for this many replicas. `max_scale` is never below 1 or the Function's
    /// MinScale.
    pub fit: u64,
    pub ready_nodes: usize,
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// This names what allows no more: a quota, or what binds on most nodes.
    pub bound_by: String,
    /// These name what the Function asks for that the model leaves out, so that fewer may fit.
    pub not_modelled: Vec<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Vec<NodeReplicas>>,
    /// This patch sets the ceiling. There is none if it is already set.
    #[serde(skip)]
    pub patch: Option<Value>,
}

/// Returns each Function's ceiling by `NAMESPACE/NAME`. Where the room cannot be known, every
/// Function has that error.
pub fn calculate(view: &View, settings: &Settings) -> BTreeMap<String, CeilingResult> {
    let room = Room::of(view, settings.model, settings.headroom_percent);
    let no_nodes = room
        .nodes
        .is_empty()
        .then(|| "no node is Ready and open to pods, so nothing is changed".into());
    let obstacle = view.flaw().map(|flaw| format!("the room is not known: {flaw}")).or(no_nodes);
    let mut pods_of: HashMap<&str, Vec<Placed<'_>>> = HashMap::default();
    for placed in &room.pods {
        if let Some(uid) = placed.pod.labels.get(PodFootprint::FUNCTION) {
            pods_of.entry(uid).or_default().push(*placed);
        }
    }

    let mut results = BTreeMap::new();
    let mut functions = Vec::new();
    let mut shapes = Vec::new();
    let mut demands = Vec::new();
    for (metadata, spec) in
        view.functions.values().filter(|(metadata, _)| settings.manages(metadata))
    {
        let name = format!("{}/{}", metadata.namespace, metadata.name);
        let own = pods_of.get(metadata.uid.as_str()).cloned().unwrap_or_default();
        let read =
            obstacle.as_ref().map_or(spec.as_ref(), Err).map_err(String::clone).and_then(|spec| {
                let function =
                    ManagedFunction { settings, room: &room, name: name.clone(), metadata, spec };
                let parts = function
                    .check_priority_class(&own)
                    .and_then(|()| Ok((function.replicas(&own)?, function.shape(own)?)));
                Ok((function, parts.map_err(|cause| format!("Function {name}: {cause}"))?))
            });
        match read {
            Ok((function, (replicas, shape))) => {
                functions.push(function);
                demands.push(replicas);
                shapes.push(shape);
            }
            Err(cause) => {
                results.insert(name, Err(cause));
            }
        }
    }
    let shares = settings.fair_share.then(|| Shares::of(&room, &shapes, &demands));
    let mut known = TallyCache::default();
    for (index, (function, shape)) in functions.into_iter().zip(&shapes).enumerate() {
        let ceiling = match &shares {
            Some(shares) => function.ceiling(&shares.packing, index, &mut known),
            None => function.ceiling(&Packing::new(&room, slice::from_ref(shape)), 0, &mut known),
        };
        results.insert(function.name, Ok(ceiling));
    }
    results
}

struct ManagedFunction<'a> {
    settings: &'a Settings,
    room: &'a Room<'a>,
    name: String,
    metadata: &'a Metadata,
    spec: &'a FissionFunction,
}

impl<'a> ManagedFunction<'a> {
    fn ceiling<'t>(
        &self,
        packing: &Packing<'t>,
        index: usize,
        known: &mut TallyCache<'t>,
    ) -> Ceiling {
        let shape = &packing.shapes[index];
        let fit = packing.fit(index, known);
        let strategy = &self.spec.strategy.execution_strategy;
        let max_scale =
            fit.replicas.max(strategy.min_scale.into()).clamp(1, MOST_SCALE.into()) as u32;
        let is_explained = self.settings.explain.as_ref() == Some(&self.name);
        Ceiling {
            max_scale,
            current: strategy.max_scale,
            fit: fit.replicas,
            ready_nodes: self.room.nodes.len(),
            cpu_milli: shape.request.cpu,
            memory_bytes: shape.request.memory,
            not_modelled: shape.not_modelled(self.room),
            patch: self.patch(max_scale, self.room.nodes.len()),
            nodes: is_explained.then(|| packing.by_node(index)),
            bound_by: fit.bound_by,
        }
    }

    fn check_priority_class(&self, own: &[Placed<'_>]) -> Result<(), String> {
        let Some(expected) = self.settings.runtime_priority_class.as_deref() else { return Ok(()) };
        match own.iter().find(|placed| placed.pod.priority_class() != Some(expected)) {
            Some(Placed { namespace, name, .. }) => Err(format!(
                "its pod {namespace}/{name} lacks the PriorityClass {expected}; \
                 name that in Fission's runtimePodSpec, and restart the executor and the pod"
            )),
            None => Ok(()),
        }
    }

    /// Fission does not say what a Function would like. One that runs is taken to need what its
    /// autoscaler could ask for next, and all to want whatever is left.
    fn replicas(&self, own: &[Placed<'_>]) -> Result<ReplicaDemand, String> {
        const STRATEGY: &str = "spec.InvokeStrategy.ExecutionStrategy";
        let strategy = &self.spec.strategy.execution_strategy;
        if strategy.executor_type != "newdeploy" {
            return Err(format!(
                "{STRATEGY}.ExecutorType: only newdeploy has a MaxScale; use that, or remove the label"
            ));
        } else if strategy.max_scale < 1 {
            return Err(format!("{STRATEGY}.MaxScale: must be at least 1"));
        }
        let weight =
            self.metadata.annotations.as_ref().and_then(|annotations| annotations.weight.as_ref());
        let weight = weight
            .filter(|_| self.settings.fair_share)
            .map_or(Some(1), |text| text.trim().parse().ok());
        let has = own.iter().filter(|placed| !placed.pod.is_ending).count() as u32;
        Ok(ReplicaDemand {
            optional: 0,
            least: strategy.min_scale.max(1),
            needed: if has == 0 { 0 } else { has + has.max(4) },
            wanted: MOST_SCALE,
            has,
            weight: weight.filter(|weight| (1..=MOST_WEIGHT).contains(weight)).ok_or(format!(
                "metadata.annotations.rouse/weight: use a whole number from 1 to {MOST_WEIGHT}"
            ))?,
            rank: Rank::Busy,
        })
    }

    fn shape(&self, own: Vec<Placed<'a>>) -> Result<Shape<'a>, String> {
        let environment = self.environment()?;
        // Fission may run its pods in a namespace of its own.
        let namespace =
            own.first().map_or(self.metadata.namespace.as_str(), |placed| placed.namespace);
        let [stated, inherited] = [&self.spec.resources, &environment.resources]
            .map(|resources| resources.clone().unwrap_or_default());
        let defaults = quota::defaults(self.room, namespace);
        let stated_limit = stated.limits.or(&inherited.limits);
        let mut request =
            stated.requests.or(&inherited.requests).or(&stated_limit).or(&defaults.requests);
        if let Some(missing) =
            ["cpu", "memory"].into_iter().find(|resource| request.get(resource) == 0)
        {
            return Err(format!(
                "spec.resources.requests.{missing}: neither it nor its Environment has a request or a limit; set one"
            ));
        }
        let fetcher = Amounts::new(
            self.settings.fetcher_cpu.of("cpu"),
            self.settings.fetcher_memory.of("memory"),
        );
        let mut limit = stated_limit.or(&defaults.limits);
        request.add(&fetcher);
        limit.add(&defaults.limits.or(&fetcher));
        let constraints =
            declared_constraints(self.spec.podspec.as_ref(), environment.runtime.podspec.as_ref());
        let mut shape =
            Shape { namespace, labels: self.labels(), request, limit, constraints, own };
        // Fission's own settings add to what is declared.
        shape.learn_from_pods(self.room.model, Prefer::Pods);
        Ok(shape)
    }

    fn environment(&self) -> Result<&FissionEnvironment, String> {
        let reference = &self.spec.environment;
        let namespace = reference
            .namespace
            .as_ref()
            .filter(|namespace| !namespace.is_empty())
            .unwrap_or(&self.metadata.namespace);
        match self.room.view.environments.get(&(namespace.clone(), reference.name.clone())) {
            Some(found) => found.as_ref().map_err(String::clone),
            None => Err(format!(
                "spec.environment: there is no Environment {namespace}/{}; create it",
                reference.name
            )),
        }
    }

    /// Returns the labels that Fission will give the Function's pods.
    fn labels(&self) -> Labels {
        let Metadata { name, namespace, uid, labels, .. } = self.metadata;
        let added = [
            ("functionName", name),
            ("functionNamespace", namespace),
            (PodFootprint::FUNCTION, uid),
            ("environmentName", &self.spec.environment.name),
        ];
        added
            .map(|(key, value)| (key, value.as_str()))
            .into_iter()
            .chain(labels.iter().flat_map(Labels::iter))
            .collect()
    }

    /// Returns the patch, if one is needed. Its version makes it fail if the Function has changed
    /// since it was read.
    fn patch(&self, max_scale: u32, nodes: usize) -> Option<Value> {
        let current = self.metadata.annotations.clone().unwrap_or_default();
        let [calculated, nodes] = [max_scale.to_string(), nodes.to_string()].map(Some);
        let is_so = self.spec.strategy.execution_strategy.max_scale == i64::from(max_scale)
            && current.max_scale == calculated
            && current.ready_nodes == nodes;
        (!is_so).then(|| {
            let annotations = json!({ "autoscaling.fission.io/calculated-maxscale": calculated, "autoscaling.fission.io/ready-nodes": nodes });
            json!({
                "metadata": { "resourceVersion": self.metadata.resource_version, "annotations": annotations },
                "spec": { "InvokeStrategy": { "ExecutionStrategy": { "MaxScale": max_scale } } },
            })
        })
    }
}

/// Merges the constraints. The Function's own win where only one can hold, and the rest are added
/// together.
fn declared_constraints(own: Option<&PodSpec>, inherited: Option<&PodSpec>) -> Constraints {
    let [own, mut all] =
        [own, inherited].map(|spec| spec.map(PodSpec::constraints).unwrap_or_default());
    all.node_selector = own.node_selector.iter().chain(all.node_selector.iter()).collect();
    all.tolerations.extend(own.tolerations);
    all.anti_affinity_terms.extend(own.anti_affinity_terms);
    all.host_ports.extend(own.host_ports);
    all.unmodelled.extend(own.unmodelled);
    Constraints {
        node_name: own.node_name.or(all.node_name),
        node_terms: own.node_terms.or(all.node_terms),
        ..all
    }
}

//! This is the room on each node: as it is, and as it would be with some pods gone and others
//! added.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::amounts::Amounts;
use super::constraints::Constraints;
use super::objects::Node;
use super::pending;
use super::pod::PodFootprint;
use super::quota::RemainingQuotas;
use super::view::{ObjectKey, View};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Model {
    /// This model counts CPU, memory and pod slots, on the nodes that any pod may use.
    Autofission {
        include_tainted_nodes: bool,
        /// Pods that wait for a node are given their room first.
        reserve_pending: bool,
    },
    /// This model counts what the scheduler would bind.
    Scheduler,
}

#[derive(Clone, Copy)]
pub struct Placed<'a> {
    /// This is the pod's index among the room's pods.
    pub index: usize,
    pub namespace: &'a str,
    pub name: &'a str,
    pub pod: &'a PodFootprint,
    /// This is the index of the pod's node, if it is on one that counts.
    pub node: Option<usize>,
}

pub struct Room<'a> {
    pub view: &'a View,
    pub model: Model,
    /// These are the nodes that count, in the order of their names.
    pub nodes: Vec<NodeRoom<'a>>,
    /// The pods are in the order of their namespaces and names.
    pub pods: Vec<Placed<'a>>,
    /// These pods have a host port or anti-affinity.
    pub(super) with_neighbour_rules: Vec<(Placed<'a>, &'a Constraints)>,
    /// These pods wait for a node. The highest priority comes first.
    pub(super) waiting: Vec<(Placed<'a>, &'a Constraints)>,
    pub(super) quotas: RemainingQuotas<'a>,
}

pub struct NodeRoom<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    /// This is what the node can allocate, less the headroom.
    pub total: Amounts,
    pub(super) slots: u64,
    used: NodeUsage,
}

#[derive(Clone, Default)]
struct NodeUsage {
    amounts: Amounts,
    pods: u64,
}

/// A draft holds changes to a room, and leaves the room itself as it is.
#[derive(Clone)]
pub struct Draft<'a> {
    nodes: &'a [NodeRoom<'a>],
    changed: HashMap<usize, NodeUsage>,
}

impl<'a> Room<'a> {
    pub fn of(view: &'a View, model: Model, headroom_percent: u8) -> Self {
        let counting = view.nodes.iter().filter(|(_, node)| node.is_up && model.counts(node));
        let mut nodes: Vec<NodeRoom<'a>> = counting
            .map(|((_, name), node)| NodeRoom::empty(name, node, headroom_percent))
            .collect();
        let numbers: HashMap<&str, usize> = nodes.iter().map(|node| node.name).zip(0..).collect();
        let place = |index, (namespace, name): &'a ObjectKey, pod: &'a PodFootprint| {
            let node = pod.node.as_deref().and_then(|node_name| numbers.get(node_name).copied());
            Placed { index, namespace, name, pod, node }
        };
        let pods: Vec<Placed<'a>> =
            view.pods.iter().zip(0..).map(|((key, pod), index)| place(index, key, pod)).collect();
        for (placed, node) in pods.iter().filter_map(|placed| Some((placed, placed.node?))) {
            nodes[node].used.add(model.request(placed.pod));
        }
        if let Model::Autofission { reserve_pending: true, .. } = model {
            for (node, request) in pending::reservations(&nodes, &pods) {
                nodes[node].used.add(request);
            }
        }

        let is_exact = model == Model::Scheduler;
        let constrained = pods.iter().filter(|_| is_exact);
        let (mut waiting, mut with_neighbour_rules): (Vec<_>, Vec<_>) = constrained
            .filter_map(|placed| Some((*placed, placed.pod.constraints.as_deref()?)))
            .partition(|(placed, _)| placed.pod.node.is_none());
        with_neighbour_rules.retain(|(_, constraints)| constraints.minds_neighbours());
        waiting.retain(|(placed, _)| !placed.pod.is_ending);
        waiting.sort_by_key(|(_, constraints)| Reverse(constraints.priority));
        let quotas = if is_exact { RemainingQuotas::of(view) } else { RemainingQuotas::default() };
        Self { view, model, nodes, pods, with_neighbour_rules, waiting, quotas }
    }

    pub fn pods_in(&self, namespace: &str) -> &[Placed<'a>] {
        let from_there =
            &self.pods[self.pods.partition_point(|placed| placed.namespace < namespace)..];
        &from_there[..from_there.partition_point(|placed| placed.namespace == namespace)]
    }

    pub(super) fn draft(&self) -> Draft<'_> {
        Draft { nodes: &self.nodes, changed: HashMap::default() }
    }
}

impl Model {
    pub const AUTOFISSION: Self =
        Self::Autofission { include_tainted_nodes: false, reserve_pending: false };

    /// Says whether pods that have no node yet count for anything.
    pub(super) fn sees_pending_pods(self) -> bool {
        !matches!(self, Self::Autofission { reserve_pending: false, .. })
    }

    pub(super) fn request(self, pod: &PodFootprint) -> &Amounts {
        pod.held.as_deref().filter(|_| self == Self::Scheduler).unwrap_or(&pod.request)
    }

    fn counts(self, node: &Node) -> bool {
        match self {
            Self::Autofission { include_tainted_nodes, .. } => {
                !node.is_cordoned && (include_tainted_nodes || node.taints.is_empty())
            }
            Self::Scheduler => true,
        }
    }
}

impl<'a> NodeRoom<'a> {
    fn empty(name: &'a str, node: &'a Node, headroom_percent: u8) -> Self {
        let usable = |amount: u64| {
            (u128::from(amount) * u128::from(100 - headroom_percent.min(100)) / 100) as u64
        };
        let mut total = node.allocatable.clone();
        total.cpu = usable(total.cpu);
        total.memory = usable(total.memory);
        Self { name, node, slots: total.get("pods"), total, used: NodeUsage::default() }
    }
}

impl Draft<'_> {
    pub fn changed(&self) -> impl Iterator<Item = usize> {
        self.changed.keys().copied()
    }

    pub fn add(&mut self, node: usize, request: &Amounts) {
        self.usage_mut(node).add(request);
    }

    pub fn remove(&mut self, node: usize, request: &Amounts) {
        let usage = self.usage_mut(node);
        usage.amounts.subtract(request);
        usage.pods = usage.pods.saturating_sub(1);
    }

    /// Returns how many more of these a node has room for, and which resource runs out.
    pub fn takes<'r>(&self, node: usize, request: &'r Amounts) -> (u64, &'r str) {
        self.takes_within(&self.nodes[node].total, node, request)
    }

    pub fn takes_one_in_its_headroom(&self, node: usize, request: &Amounts) -> bool {
        self.takes_within(&self.nodes[node].node.allocatable, node, request).0 > 0
    }

    /// Returns what is free on all nodes together, and the free pod slots.
    pub fn free(&self) -> (Amounts, u64) {
        let mut all = NodeUsage::default();
        for (node, room) in self.nodes.iter().enumerate() {
            let mut free = room.total.clone();
            let used = self.usage(node);
            free.subtract(&used.amounts);
            all.amounts.add(&free);
            all.pods = all.pods.saturating_add(room.slots.saturating_sub(used.pods));
        }
        (all.amounts, all.pods)
    }

    fn takes_within<'r>(
        &self,
        total: &Amounts,
        node: usize,
        request: &'r Amounts,
    ) -> (u64, &'r str) {
        let used = self.usage(node);
        let slots = self.nodes[node].slots.saturating_sub(used.pods);
        let by_resource = request.times_between(&used.amounts, total);
        by_resource.filter(|(count, _)| *count < slots).unwrap_or((slots, "pod slots"))
    }

    fn usage(&self, node: usize) -> &NodeUsage {
        self.changed.get(&node).unwrap_or(&self.nodes[node].used)
    }

    fn usage_mut(&mut self, node: usize) -> &mut NodeUsage {
        self.changed.entry(node).or_insert_with(|| self.nodes[node].used.clone())
    }
}

impl NodeUsage {
    fn add(&mut self, request: &Amounts) {
        self.amounts.add(request);
        self.pods += 1;
    }
}

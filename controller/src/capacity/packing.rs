//! A packing simulates the scheduler. It takes some shapes' pods out of a room, and places their
//! replicas on nodes one at a time. With one shape and nothing placed, it says how many of that fit
//! alone.

use foldhash::HashSet;

use super::amounts::Amounts;
use super::anti_affinity::AntiAffinity;
use super::fit::{Fit, NodeFit, NodeReplicas, Tally, TallyCache};
use super::quota::RemainingQuotas;
use super::room::{Draft, Model, Placed, Room};
use super::shape::Shape;

/// The methods name a shape by its index in `shapes`.
#[derive(Clone)]
pub struct Packing<'a> {
    pub room: &'a Room<'a>,
    pub shapes: &'a [Shape<'a>],
    pub draft: Draft<'a>,
    quotas: RemainingQuotas<'a>,
    anti_affinity: Vec<AntiAffinity<'a>>,
    /// These shapes have a host port or anti-affinity.
    with_neighbour_rules: Vec<usize>,
    /// This holds the node of each replica of each shape.
    placements: Vec<Vec<usize>>,
}

impl<'a> Packing<'a> {
    pub fn new(room: &'a Room<'a>, shapes: &'a [Shape<'a>]) -> Self {
        let is_exact = room.model == Model::Scheduler;
        let mut packing = Self {
            room,
            shapes,
            draft: room.draft(),
            quotas: room.quotas.part(shapes.iter().map(|shape| shape.namespace)),
            anti_affinity: shapes.iter().map(|shape| AntiAffinity::none(room, shape)).collect(),
            with_neighbour_rules: (0..shapes.len())
                .filter(|index| is_exact && shapes[*index].constraints.minds_neighbours())
                .collect(),
            placements: vec![Vec::new(); shapes.len()],
        };
        let mut gone = HashSet::default();
        for Placed { namespace, pod, node, .. } in
            shapes.iter().flat_map(|shape| &shape.own).filter(|placed| gone.insert(placed.index))
        {
            if let Some(node) = node {
                packing.draft.remove(*node, room.model.request(pod));
            }
            packing.quotas.refund(namespace, &pod.request, &pod.limit);
        }
        if is_exact {
            let stays = |placed: &Placed<'_>| !gone.contains(&placed.index);
            for rules in &mut packing.anti_affinity {
                rules.note_pods(stays);
            }
            packing.place_higher_priority(stays);
        }
        packing
    }

    pub fn placed_count(&self, index: usize) -> u32 {
        self.placements[index].len() as u32
    }

    /// Says whether a new replica may go there, with the room that `draft` leaves.
    pub fn admits(&self, index: usize, node: usize, draft: &Draft<'_>) -> bool {
        draft.takes(node, &self.shapes[index].request).0 > 0
            && self.excludes(index, node, &self.anti_affinity[index]).is_none()
    }

    /// Says whether a pod may stay where it is. What would keep a new one away does not drive it
    /// out, and headroom does not take the only one.
    pub fn keeps(&self, index: usize, node: usize, request: &Amounts) -> bool {
        self.draft.takes(node, request).0 > 0
            || (self.placements[index].is_empty()
                && self.draft.takes_one_in_its_headroom(node, request))
    }

    pub fn is_within_quota(&self, index: usize, request: &Amounts, limit: &Amounts) -> bool {
        self.quotas
            .tightest(self.shapes[index].namespace, request, limit)
            .is_none_or(|(most, _)| most > 0)
    }

    pub fn place(&mut self, index: usize, node: usize, request: &Amounts, limit: &Amounts) {
        let shape = &self.shapes[index];
        self.placements[index].push(node);
        self.draft.add(node, request);
        self.quotas.charge(shape.namespace, request, limit);
        if self.with_neighbour_rules.binary_search(&index).is_ok() {
            for rules in &mut self.anti_affinity {
                rules.note_replica(node, shape);
            }
        } else {
            for other in &self.with_neighbour_rules {
                self.anti_affinity[*other].note_replica(node, shape);
            }
        }
    }

    /// Returns the `replicas` of [`Self::fit`], counted no further than `most`.
    pub fn count(&self, index: usize, most: u32) -> u32 {
        let most = self.cut_to_quota(index, most);
        let mut count = u64::from(self.placed_count(index));
        let mut nodes = self.further(index);
        while count < most.into()
            && let Some(node) = nodes.next()
        {
            count = count.saturating_add(node.replicas);
        }
        count.min(most.into()) as u32
    }

    pub fn cut_to_quota(&self, index: usize, count: u32) -> u32 {
        self.quota(index).map_or(count, |(most, _)| most.min(count.into()) as u32)
    }

    /// Counts the replicas that are placed, and those that could follow if no other shape's did.
    pub fn fit(&self, index: usize, known: &mut TallyCache<'a>) -> Fit {
        let is_unhindered = self.anti_affinity[index].is_open()
            && self.with_neighbour_rules.binary_search(&index).is_err();
        let tally = if is_unhindered {
            self.tally_changes(index, known)
        } else {
            self.further(index).collect()
        };
        let Fit { replicas, bound_by } = tally.fit();
        let replicas = replicas.saturating_add(self.placed_count(index).into());
        let (replicas, bound_by) =
            self.quota(index).filter(|(most, _)| *most < replicas).unwrap_or((replicas, bound_by));
        Fit { replicas, bound_by }
    }

    /// Counts as [`Self::fit`] does, for each node and whatever a quota says.
    pub fn by_node(&self, index: usize) -> Vec<NodeReplicas> {
        let mut nodes: Vec<NodeReplicas> = self.further(index).map(NodeReplicas::from).collect();
        for node in &self.placements[index] {
            nodes[*node].replicas = nodes[*node].replicas.saturating_add(1);
        }
        nodes
    }

    /// Looks only at the nodes on which this packing differs from its room.
    fn tally_changes(&self, index: usize, known: &mut TallyCache<'a>) -> Tally<'a> {
        let anti_affinity = &self.anti_affinity[index];
        let unchanged = self.room.draft();
        let all = || {
            (0..self.room.nodes.len())
                .map(|node| self.on_node(index, node, &unchanged, anti_affinity))
                .collect()
        };
        let mut tally = known.of(&self.shapes[index], all);
        for node in self.draft.changed() {
            tally.remove(&self.on_node(index, node, &unchanged, anti_affinity));
            tally.add(&self.on_node(index, node, &self.draft, anti_affinity));
        }
        tally
    }

    fn quota(&self, index: usize) -> Option<(u64, String)> {
        let Shape { namespace, request, limit, .. } = &self.shapes[index];
        let (further, quota_limit) = self.quotas.tightest(namespace, request, limit)?;
        Some((further.saturating_add(self.placed_count(index).into()), quota_limit.to_string()))
    }

    fn further(&self, index: usize) -> impl Iterator<Item = NodeFit<'a>> {
        let shape = &self.shapes[index];
        let mut anti_affinity = self.anti_affinity[index].clone();
        let may_exclude_itself = self.with_neighbour_rules.binary_search(&index).is_ok();
        (0..self.room.nodes.len()).map(move |node| {
            let mut fit = self.on_node(index, node, &self.draft, &anti_affinity);
            if fit.replicas > 0 && may_exclude_itself {
                anti_affinity.note_replica(node, shape);
                if let Some(why) = anti_affinity.excludes(node) {
                    fit.replicas = 1;
                    fit.bound_by = why;
                }
            }
            fit
        })
    }

    fn on_node(
        &self,
        index: usize,
        node: usize,
        draft: &Draft<'_>,
        anti_affinity: &AntiAffinity<'_>,
    ) -> NodeFit<'a> {
        let (replicas, bound_by) = match self.excludes(index, node, anti_affinity) {
            Some(why) => (0, why),
            None => draft.takes(node, &self.shapes[index].request),
        };
        NodeFit { node: self.room.nodes[node].name, replicas, bound_by }
    }

    fn excludes(
        &self,
        index: usize,
        node: usize,
        anti_affinity: &AntiAffinity<'_>,
    ) -> Option<&'static str> {
        let room = Some(&self.room.nodes[node]).filter(|_| self.room.model == Model::Scheduler)?;
        self.shapes[index]
            .constraints
            .excludes(room.name, room.node)
            .or_else(|| anti_affinity.excludes(node))
    }

    /// Pods that wait with a higher priority get their room first, each on the first node that has it.
    fn place_higher_priority(&mut self, stays: impl Fn(&Placed<'_>) -> bool) {
        let lowest =
            self.shapes.iter().map(|shape| shape.constraints.priority).min().unwrap_or(i32::MAX);
        let ahead =
            self.room.waiting.iter().take_while(|(_, constraints)| constraints.priority > lowest);
        // A workload's pods are alike and in a row, so the next need not look at the same nodes again.
        let mut last = None;
        let mut from = 0;
        for (placed, constraints) in ahead.filter(|(placed, _)| stays(placed)) {
            let request = &placed.pod.request;
            if last.replace((request, constraints)) != Some((request, constraints)) {
                from = 0;
            }
            let nodes = &self.room.nodes;
            let has_room = |node: &usize| {
                self.draft.takes(*node, request).0 > 0
                    && constraints.excludes(nodes[*node].name, nodes[*node].node).is_none()
            };
            from = (from..nodes.len()).find(has_room).unwrap_or(nodes.len());
            if from < nodes.len() {
                self.draft.add(from, request);
            }
        }
    }
}

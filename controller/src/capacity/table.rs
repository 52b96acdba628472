//! A packing simulates the scheduler. It takes some shapes' pods out of a room, and places their
//! replicas on nodes one at a time. With one shape and nothing placed, it says how many of that fit
//! alone.

use foldhash::HashSet;

use super::amounts::Amounts;
use super::fences::Fences;
use super::fit::{Fit, NodeFit, Tallies, Tally};
use super::quota::Ledger;
use super::room::{Draft, Model, Placed, Room};
use super::shape::Shape;
use crate::api::NodeReport;

/// The methods name a shape by its index in `shapes`.
#[derive(Clone)]
pub struct Table<'a> {
    pub room: &'a Room<'a>,
    pub shapes: &'a [Shape<'a>],
    pub draft: Draft<'a>,
    quotas: Ledger<'a>,
    fences: Vec<Fences<'a>>,
    /// These shapes have a host port or anti-affinity.
    particular: Vec<usize>,
    /// This holds the node of each replica of each shape.
    seats: Vec<Vec<usize>>,
}

impl<'a> Table<'a> {
    pub fn new(room: &'a Room<'a>, shapes: &'a [Shape<'a>]) -> Self {
        let is_exact = room.model == Model::Scheduler;
        let mut table = Self {
            room,
            shapes,
            draft: room.draft(),
            quotas: room.quotas.part(shapes.iter().map(|shape| shape.namespace)),
            fences: shapes.iter().map(|shape| Fences::none(room, shape)).collect(),
            particular: (0..shapes.len())
                .filter(|index| is_exact && shapes[*index].constraints.is_particular())
                .collect(),
            seats: vec![Vec::new(); shapes.len()],
        };
        let mut gone = HashSet::default();
        for Placed { namespace, pod, node, .. } in
            shapes.iter().flat_map(|shape| &shape.own).filter(|placed| gone.insert(placed.index))
        {
            if let Some(node) = node {
                table.draft.remove(*node, room.model.request(pod));
            }
            table.quotas.refund(namespace, &pod.request, &pod.limit);
        }
        if is_exact {
            let stays = |placed: &Placed<'_>| !gone.contains(&placed.index);
            for rules in &mut table.fences {
                rules.note_pods(stays);
            }
            table.seat_those_ahead(stays);
        }
        table
    }

    pub fn seated(&self, who: usize) -> u32 {
        self.seats[who].len() as u32
    }

    /// Says whether a new replica may go there, with the room that `draft` leaves.
    pub fn admits(&self, who: usize, node: usize, draft: &Draft<'_>) -> bool {
        draft.takes(node, &self.shapes[who].request).0 > 0
            && self.bar(who, node, &self.fences[who]).is_none()
    }

    /// Says whether a pod may stay where it is. What would keep a new one away does not drive it
    /// out, and headroom does not take the only one.
    pub fn keeps(&self, who: usize, node: usize, request: &Amounts) -> bool {
        self.draft.takes(node, request).0 > 0
            || (self.seats[who].is_empty() && self.draft.takes_one_in_its_headroom(node, request))
    }

    pub fn is_within_quota(&self, who: usize, request: &Amounts, limit: &Amounts) -> bool {
        self.quotas
            .tightest(self.shapes[who].namespace, request, limit)
            .is_none_or(|(most, _)| most > 0)
    }

    pub fn seat(&mut self, who: usize, node: usize, request: &Amounts, limit: &Amounts) {
        let shape = &self.shapes[who];
        self.seats[who].push(node);
        self.draft.add(node, request);
        self.quotas.charge(shape.namespace, request, limit);
        if self.particular.binary_search(&who).is_ok() {
            for rules in &mut self.fences {
                rules.note_replica(node, shape);
            }
        } else {
            for other in &self.particular {
                self.fences[*other].note_replica(node, shape);
            }
        }
    }

    /// Returns the `replicas` of [`Self::fit`], counted no further than `most`.
    pub fn count(&self, who: usize, most: u32) -> u32 {
        let most = self.cut_to_quota(who, most);
        let mut count = u64::from(self.seated(who));
        let mut nodes = self.further(who);
        while count < most.into()
            && let Some(node) = nodes.next()
        {
            count = count.saturating_add(node.replicas);
        }
        count.min(most.into()) as u32
    }

    pub fn cut_to_quota(&self, who: usize, count: u32) -> u32 {
        self.quota(who).map_or(count, |(most, _)| most.min(count.into()) as u32)
    }

    /// Counts the replicas that are placed, and those that could follow if no other shape's did.
    pub fn fit(&self, who: usize, known: &mut Tallies<'a>) -> Fit {
        let is_unhindered =
            self.fences[who].is_open() && self.particular.binary_search(&who).is_err();
        let tally = if is_unhindered {
            self.tally_changes(who, known)
        } else {
            self.further(who).collect()
        };
        let Fit { replicas, bound_by } = tally.fit();
        let replicas = replicas.saturating_add(self.seated(who).into());
        let (replicas, bound_by) =
            self.quota(who).filter(|(most, _)| *most < replicas).unwrap_or((replicas, bound_by));
        Fit { replicas, bound_by }
    }

    /// Counts as [`Self::fit`] does, for each node and whatever a quota says.
    pub fn by_node(&self, who: usize) -> Vec<NodeReport> {
        let mut nodes: Vec<NodeReport> = self.further(who).map(NodeReport::from).collect();
        for node in &self.seats[who] {
            nodes[*node].replicas = nodes[*node].replicas.saturating_add(1);
        }
        nodes
    }

    /// Looks only at the nodes on which this packing differs from its room.
    fn tally_changes(&self, who: usize, known: &mut Tallies<'a>) -> Tally<'a> {
        let fences = &self.fences[who];
        let unchanged = self.room.draft();
        let all = || {
            (0..self.room.nodes.len())
                .map(|node| self.on_node(who, node, &unchanged, fences))
                .collect()
        };
        let mut tally = known.of(&self.shapes[who], all);
        for node in self.draft.changed() {
            tally.remove(&self.on_node(who, node, &unchanged, fences));
            tally.add(&self.on_node(who, node, &self.draft, fences));
        }
        tally
    }

    fn quota(&self, who: usize) -> Option<(u64, String)> {
        let Shape { namespace, request, limit, .. } = &self.shapes[who];
        let (further, line) = self.quotas.tightest(namespace, request, limit)?;
        Some((further.saturating_add(self.seated(who).into()), line.to_string()))
    }

    fn further(&self, who: usize) -> impl Iterator<Item = NodeFit<'a>> {
        let shape = &self.shapes[who];
        let mut fences = self.fences[who].clone();
        let may_bar_itself = self.particular.binary_search(&who).is_ok();
        (0..self.room.nodes.len()).map(move |node| {
            let mut fit = self.on_node(who, node, &self.draft, &fences);
            if fit.replicas > 0 && may_bar_itself {
                fences.note_replica(node, shape);
                if let Some(why) = fences.bar(node) {
                    fit.replicas = 1;
                    fit.bound_by = why;
                }
            }
            fit
        })
    }

    fn on_node(
        &self,
        who: usize,
        node: usize,
        draft: &Draft<'_>,
        fences: &Fences<'_>,
    ) -> NodeFit<'a> {
        let (replicas, bound_by) = match self.bar(who, node, fences) {
            Some(why) => (0, why),
            None => draft.takes(node, &self.shapes[who].request),
        };
        NodeFit { node: self.room.nodes[node].name, replicas, bound_by }
    }

    fn bar(&self, who: usize, node: usize, fences: &Fences<'_>) -> Option<&'static str> {
        let room = Some(&self.room.nodes[node]).filter(|_| self.room.model == Model::Scheduler)?;
        self.shapes[who].constraints.excludes(room.name, room.node).or_else(|| fences.bar(node))
    }

    /// Pods that wait with a higher priority get their room first, each on the first node that has it.
    fn seat_those_ahead(&mut self, stays: impl Fn(&Placed<'_>) -> bool) {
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

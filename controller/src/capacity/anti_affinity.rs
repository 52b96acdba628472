//! These are the nodes that are closed to a replica because of its neighbours, by host ports and
//! anti-affinity.

use foldhash::HashSet;

use super::constraints::{Constraints, PodTerm};
use super::labels::Labels;
use super::room::{Placed, Room};
use super::shape::Shape;

#[derive(Clone)]
pub struct AntiAffinity<'a> {
    room: &'a Room<'a>,
    shape: &'a Shape<'a>,
    /// On these nodes, one of the replica's host ports is taken.
    nodes: HashSet<usize>,
    /// Each of these node labels stands for a topology domain that is closed to the replica.
    domains: HashSet<(&'a str, &'a str)>,
}

impl<'a> AntiAffinity<'a> {
    pub fn none(room: &'a Room<'a>, shape: &'a Shape<'a>) -> Self {
        Self { room, shape, nodes: HashSet::default(), domains: HashSet::default() }
    }

    /// Takes note of the pods that exist, as far as they stay.
    pub fn note_pods(&mut self, stays: impl Fn(&Placed<'_>) -> bool) {
        let room = self.room;
        for (placed, theirs) in &room.with_neighbour_rules {
            if let Some(node) =
                placed.node.filter(|_| self.may_conflict_with(theirs) && stays(placed))
            {
                self.note_rules_of(node, placed.namespace, theirs);
            }
        }
        for term in &self.shape.constraints.anti_affinity_terms {
            let own_namespace = self.shape.namespace;
            let within = if term.is_within_own_namespace() {
                room.pods_in(own_namespace)
            } else {
                &room.pods
            };
            let avoided = within.iter().filter(|placed| {
                term.matches(own_namespace, placed.namespace, &placed.pod.labels) && stays(placed)
            });
            for node in avoided.filter_map(|placed| placed.node) {
                self.close(node, term);
            }
        }
    }

    /// Takes note of another replica. Anti-affinity holds both ways: against the pods that a
    /// replica avoids, and against those that avoid it.
    pub fn note_replica(&mut self, node: usize, neighbour: &Shape<'_>) {
        self.note_rules_of(node, neighbour.namespace, &neighbour.constraints);
        let Shape { namespace, constraints, .. } = self.shape;
        let avoids =
            |term: &&PodTerm| term.matches(namespace, neighbour.namespace, &neighbour.labels);
        for term in constraints.anti_affinity_terms.iter().filter(avoids) {
            self.close(node, term);
        }
    }

    pub fn is_open(&self) -> bool {
        self.nodes.is_empty() && self.domains.is_empty()
    }

    pub fn excludes(&self, node: usize) -> Option<&'static str> {
        if self.nodes.contains(&node) {
            return Some("a host port");
        }
        let is_closed = !self.domains.is_empty()
            && self.labels(node).iter().any(|label| self.domains.contains(&label));
        is_closed.then_some("pod anti-affinity")
    }

    fn may_conflict_with(&self, theirs: &Constraints) -> bool {
        !theirs.anti_affinity_terms.is_empty() || !self.shape.constraints.host_ports.is_empty()
    }

    fn note_rules_of(&mut self, node: usize, own_namespace: &str, theirs: &Constraints) {
        let Shape { namespace, labels, constraints, .. } = self.shape;
        if theirs
            .host_ports
            .iter()
            .any(|taken| constraints.host_ports.iter().any(|port| port.collides_with(taken)))
        {
            self.nodes.insert(node);
        }
        let against_us = theirs
            .anti_affinity_terms
            .iter()
            .filter(|term| term.matches(own_namespace, namespace, labels));
        for term in against_us {
            self.close(node, term);
        }
    }

    fn close(&mut self, node: usize, term: &PodTerm) {
        self.domains.extend(self.labels(node).entry(&term.topology_key));
    }

    fn labels(&self, node: usize) -> &'a Labels {
        &self.room.nodes[node].node.labels
    }
}

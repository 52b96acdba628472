//! This keeps room for ordinary pods that wait for a node, so that Functions do not grow into it.

use std::cmp::Reverse;

use super::amounts::Amounts;
use super::pod::PodFootprint;
use super::room::{NodeRoom, Placed};

/// This is what a node would have free without any Function's pods. Of two nodes, the smaller is
/// the tighter fit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Free {
    cpu: u64,
    memory: u64,
    slots: u64,
}

impl Free {
    fn holds(self, request: &Amounts) -> bool {
        self.slots > 0 && self.cpu >= request.cpu && self.memory >= request.memory
    }

    fn take(&mut self, request: &Amounts) {
        self.cpu = self.cpu.saturating_sub(request.cpu);
        self.memory = self.memory.saturating_sub(request.memory);
        self.slots = self.slots.saturating_sub(1);
    }
}

/// Returns a node's index and a request for each waiting pod that would fit once Functions made way.
/// The largest chooses first, and takes the node that it was nominated for, or else the tightest.
pub fn reservations<'a>(nodes: &[NodeRoom<'_>], pods: &[Placed<'a>]) -> Vec<(usize, &'a Amounts)> {
    let empty = |node: &NodeRoom<'_>| Free {
        cpu: node.total.cpu,
        memory: node.total.memory,
        slots: node.slots,
    };
    let mut free: Vec<Free> = nodes.iter().map(empty).collect();
    let mut waiting = Vec::new();
    for placed in
        pods.iter().filter(|placed| placed.pod.labels.get(PodFootprint::FUNCTION).is_none())
    {
        match placed.node {
            Some(node) => free[node].take(&placed.pod.request),
            None if placed.pod.node.is_none() => waiting.push(placed.pod),
            None => {}
        }
    }
    waiting.sort_by_key(|pod| Reverse((pod.request.cpu, pod.request.memory)));

    let reserve = |pod: &'a PodFootprint| {
        let is_meant =
            |node: &usize| pod.nominated_node().is_none_or(|name| name == nodes[*node].name);
        let fitting =
            (0..nodes.len()).filter(is_meant).filter(|node| free[*node].holds(&pod.request));
        let node = fitting.min_by_key(|node| free[*node])?;
        free[node].take(&pod.request);
        Some((node, &pod.request))
    };
    waiting.into_iter().filter_map(reserve).collect()
}

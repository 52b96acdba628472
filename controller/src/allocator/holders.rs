//! This reports who has each node's room.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::allocation::{AllocatorState, Consumer, ConsumerList};
use crate::api::{Capacity, Holder, NodeUse, Search};
use crate::capacity::Room;

/// The key says whether a holder is someone else's, and then gives its name.
type Holders<'a> = BTreeMap<(bool, &'a str), Holder>;

impl AllocatorState {
    /// Reports who has each node's room. A local instance is no pod, so it is counted from its
    /// service's bid.
    pub fn holders(&self, room: &Room<'_>, search: &Search, is_one_machine: bool) -> Capacity {
        let (page, paging) = search.page_of(
            room.nodes.iter().enumerate().filter(|(_, node)| search.is_in(node.name)).collect(),
        );
        let mut nodes: BTreeMap<usize, Holders<'_>> =
            page.map(|(index, _)| (index, Holders::new())).collect();
        let mut add = |node, name, is_own: bool, instances: u32, (cpu, memory): (u64, u64)| {
            let Some(holders) = nodes.get_mut(&node).filter(|_| instances > 0) else { return };
            let holder = holders.entry((!is_own, name)).or_insert_with(|| Holder {
                name: String::from(name),
                is_own,
                ..Holder::default()
            });
            holder.instances += instances;
            holder.cpu_milli =
                holder.cpu_milli.saturating_add(cpu.saturating_mul(instances.into()));
            holder.memory_bytes =
                holder.memory_bytes.saturating_add(memory.saturating_mul(instances.into()));
        };
        let ConsumerList { consumers, shapes, demands } = self.list_consumers(room);
        let mut owners = HashMap::default();
        for (((consumer, _), shape), replicas) in consumers.iter().zip(&shapes).zip(demands) {
            let name = match consumer {
                Consumer::Service(id) => id.as_str(),
                Consumer::Pool(name) => name,
            };
            owners.extend(shape.own.iter().map(|placed| (placed.index, name)));
            if is_one_machine {
                let is_own = true;
                add(0, name, is_own, replicas.has, (shape.request.cpu, shape.request.memory));
            }
        }
        for (placed, node) in room.pods.iter().filter_map(|placed| Some((placed, placed.node?))) {
            let owner = owners.get(&placed.index);
            let request = &placed.pod.request;
            add(
                node,
                owner.map_or(placed.namespace, |name| name),
                owner.is_some(),
                1,
                (request.cpu, request.memory),
            );
        }
        let report = |(index, holders): (usize, Holders<'_>)| {
            let node = &room.nodes[index];
            NodeUse {
                name: node.name.into(),
                cpu_milli: node.total.cpu,
                memory_bytes: node.total.memory,
                holders: holders.into_values().collect(),
            }
        };
        Capacity {
            nodes: nodes.into_iter().map(report).collect(),
            paging,
            is_local: is_one_machine,
        }
    }
}

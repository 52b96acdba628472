//! This turns bids into ceilings, without I/O.
//!
//! The room is shared among consumers. A pool is one consumer with all its functions, however many they
//! are, and they then share its ceiling among themselves by the same rule.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use rouse_shared::name::ServiceId;

use super::stacks::StackAdmission;
use crate::api::RoomReport;
use crate::capacity::{
    Model, Placed, Rank, ReplicaDemand, Room, Shape, Shares, TallyCache, Template, View,
};

use crate::planner::{Allowance, Bid, StackId, StackRoom};

/// A pool has no maximum of its own.
const LARGEST_POOL: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Consumer {
    Service(ServiceId),
    /// A pool is named `NAMESPACE/POOL`.
    Pool(String),
}

#[derive(Default)]
pub struct AllocatorState {
    pub bids: BTreeMap<ServiceId, Bid>,
    pub templates: BTreeMap<Consumer, Arc<Template>>,
}

#[derive(Default)]
pub struct Allocation {
    pub services: BTreeMap<ServiceId, Allowance>,
    pub pools: BTreeMap<String, PoolCeiling>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoolCeiling {
    pub total: u32,
    /// This is what the functions' instances leave of the total.
    pub unassigned: u32,
}

/// These are one consumer's bids. A pool on Kubernetes makes none of its own.
#[derive(Default)]
pub(super) struct Bids<'a> {
    own: Option<(&'a ServiceId, &'a Bid)>,
    functions: Vec<(&'a ServiceId, &'a Bid)>,
}

/// These are the consumers whose instances' size is known. Each has the same index in all three
/// lists.
#[derive(Default)]
pub(super) struct ConsumerList<'a> {
    pub consumers: Vec<(&'a Consumer, Bids<'a>)>,
    pub shapes: Vec<Shape<'a>>,
    pub demands: Vec<ReplicaDemand>,
}

impl AllocatorState {
    /// Computes every ceiling. `beyond` is how many instances more than fit each consumer may ask
    /// for.
    pub fn allocation(&self, room: &Room<'_>, beyond: u32) -> Allocation {
        let ConsumerList { consumers, shapes, demands } = self.list_consumers(room);
        let mut members: BTreeMap<&StackId, Vec<usize>> = BTreeMap::new();
        // A cluster that grows makes its room for the pods that it sees waiting, so there no stack is held back.
        for (index, (_, bids)) in consumers.iter().enumerate().filter(|_| beyond == 0) {
            for stack in bids.own.iter().flat_map(|(_, bid)| &bid.stacks) {
                members.entry(stack).or_default().push(index);
            }
        }
        let (shares, verdicts) =
            StackAdmission { room, shapes: &shapes, demands: &demands, members }.run();
        // Only someone who has been promised a place, and has not got it yet, is kept waiting.
        let waiting = |index: usize| shares.packing.placed_count(index) > demands[index].has;
        let how_many_wait = (0..consumers.len()).filter(|index| waiting(*index)).count();
        let is_room_needed =
            (0..consumers.len()).any(|index| waiting(index) && !demands[index].is_all_optional());
        let mut allocation = Allocation::default();
        for (index, (consumer, bids)) in consumers.iter().enumerate() {
            match (consumer, bids.own) {
                (Consumer::Service(id), Some((_, bid))) => {
                    let mut allowance = allowance(&shares, index, bid, beyond);
                    let verdict = |stack: &StackId| match verdicts.get(stack) {
                        Some(StackRoom::Denied) if allowance.is_too_large => {
                            (stack.clone(), StackRoom::TooLarge)
                        }
                        verdict => (stack.clone(), verdict.copied().unwrap_or_default()),
                    };
                    allowance.stacks = Some(Arc::new(bid.stacks.iter().map(verdict).collect()));
                    // A proof that has begun does not give way to another proof. Their pods are seen late,
                    // so each could be stopped for the sake of the other.
                    let is_proving = bid.replicas.is_all_optional() && bid.replicas.has > 0;
                    if is_proving && !is_room_needed && !allowance.is_too_large {
                        allowance.ceiling = allowance.ceiling.max(1);
                    }
                    allocation.services.insert(id.clone(), allowance);
                }
                (Consumer::Pool(name), _) => {
                    let total = ceiling(&shares, index, LARGEST_POOL, beyond);
                    // Its Deployment refills it whatever Rouse wants, with the very room that is given up.
                    let must_yield =
                        demands[index].has > total && how_many_wait > usize::from(waiting(index));
                    let reserved =
                        if must_yield && bids.own.is_none() { demands[index].least } else { 0 };
                    allocation.divide(name, bids, total, reserved, &shares.displaced[index]);
                }
                (Consumer::Service(_), None) => {}
            }
        }
        allocation
    }

    pub fn explain(&self, room: &Room<'_>, service: &ServiceId) -> Option<RoomReport> {
        let wanted = Consumer::of(service, self.bids.get(service)?.is_pool);
        let ConsumerList { consumers, shapes, demands } = self.list_consumers(room);
        let index = consumers.iter().position(|(consumer, _)| **consumer == wanted)?;
        let shares = Shares::of(room, &shapes, &demands);
        let known = &mut TallyCache::default();
        let fit = shares.packing.fit(index, known);
        let shape = &shapes[index];
        Some(RoomReport {
            fit: fit.replicas,
            fit_alone: shares.empty.fit(index, known).replicas,
            cpu_milli: shape.request.cpu,
            memory_bytes: shape.request.memory,
            not_modelled: shape.not_modelled(room).into_iter().map(String::from).collect(),
            nodes: shares.packing.by_node(index).into_iter().map(Into::into).collect(),
            bound_by: fit.bound_by,
        })
    }

    pub(super) fn list_consumers<'a>(&'a self, room: &Room<'a>) -> ConsumerList<'a> {
        let mut all: BTreeMap<Consumer, Bids<'a>> = BTreeMap::new();
        for (id, bid) in &self.bids {
            let bids = all.entry(Consumer::of(id, bid.is_pool)).or_default();
            if id.is_function() {
                bids.functions.push((id, bid));
            } else {
                bids.own = Some((id, bid));
            }
        }
        let mut list = ConsumerList::default();
        for ((consumer, template), mut own) in
            self.templates.iter().zip(self.pods_by_template(room))
        {
            let bids = all.remove(consumer).unwrap_or_default();
            let is_unassigned = |placed: &Placed<'_>| template.is_unclaimed(placed);
            let serving: HashSet<&str> =
                bids.all().flat_map(|bid| &bid.serving).map(String::as_str).collect();
            own.sort_by_cached_key(|placed| {
                (!is_unassigned(placed), !serving.contains(placed.name))
            });
            let mut replicas =
                bids.replicas(own.iter().filter(|placed| is_unassigned(placed)).count() as u32);
            if !template.selector.is_empty() {
                replicas.has = own
                    .iter()
                    .filter(|placed| placed.node.is_some() && !placed.pod.is_ending)
                    .count() as u32;
            }
            if let Some(shape) = template.shape(room, own) {
                list.consumers.push((consumer, bids));
                list.shapes.push(shape);
                list.demands.push(replicas);
            }
        }
        list
    }

    /// Returns each template's pods, in the order of the templates. A pod is matched only against
    /// those that share a label with it.
    fn pods_by_template<'a>(&self, room: &Room<'a>) -> Vec<Vec<Placed<'a>>> {
        type Index<'t> = HashMap<(&'t str, &'t str), Vec<(usize, &'t Template)>>;
        let mut namespaces: HashMap<&str, Index<'_>> = HashMap::default();
        for (number, template) in self.templates.values().enumerate() {
            let index = namespaces.entry(&template.namespace).or_default();
            let rarest =
                template.selector.iter().min_by_key(|label| index.get(label).map_or(0, Vec::len));
            if let Some(label) = rarest {
                index.entry(label).or_default().push((number, template));
            }
        }
        let mut found = vec![Vec::new(); self.templates.len()];
        for (namespace, index) in &namespaces {
            for placed in room.pods_in(namespace) {
                let labels = &placed.pod.labels;
                let mut candidates = labels.iter().filter_map(|label| index.get(&label)).flatten();
                if let Some((number, _)) =
                    candidates.find(|(_, template)| labels.includes(&template.selector))
                {
                    found[*number].push(*placed);
                }
            }
        }
        found
    }
}

impl Consumer {
    /// A function shares its pool's part of the room.
    pub fn of(service: &ServiceId, is_pool: bool) -> Self {
        if is_pool || service.is_function() {
            Self::Pool(service.label().into())
        } else {
            Self::Service(service.clone())
        }
    }
}

impl Bids<'_> {
    fn all(&self) -> impl Iterator<Item = &Bid> {
        self.own.iter().chain(&self.functions).map(|(_, bid)| *bid)
    }

    /// Adds up the bids. `fixed` is how many of the consumer's pods are not Rouse's to take away.
    fn replicas(&self, fixed: u32) -> ReplicaDemand {
        let sum = |part: fn(&ReplicaDemand) -> u32| {
            self.all().map(|bid| part(&bid.replicas)).fold(fixed, u32::saturating_add)
        };
        ReplicaDemand {
            least: sum(|demand| demand.least),
            needed: sum(|demand| demand.needed),
            wanted: sum(|demand| demand.wanted),
            optional: self.all().map(|bid| bid.replicas.optional).sum(),
            has: sum(|demand| demand.has),
            weight: self.own.map_or(1, |(_, bid)| bid.replicas.weight),
            rank: self.all().map(|bid| bid.replicas.rank).min().unwrap_or(Rank::RecentlyBusy),
        }
    }
}

impl Allocation {
    /// Returns the allocation for while the room is not known, in which nothing is lowered and
    /// nobody is turned away.
    pub fn without_room(&self) -> Self {
        let open = |allowance: &Allowance| Allowance {
            ceiling: allowance.ceiling.max(1),
            is_refused: false,
            is_too_large: false,
            displaced: Vec::new(),
            stacks: None,
        };
        Self {
            services: self
                .services
                .iter()
                .map(|(id, allowance)| (id.clone(), open(allowance)))
                .collect(),
            pools: self.pools.clone(),
        }
    }

    fn divide(
        &mut self,
        pool: &str,
        bids: &Bids<'_>,
        total: u32,
        reserved: u32,
        displaced: &[Placed<'_>],
    ) {
        let view = View::of_one_node("", 0, 0, total.saturating_sub(reserved).into());
        let slot = Template::of_request(0, 0);
        let room = Room::of(&view, Model::AUTOFISSION, 0);
        let shapes: Vec<Shape<'_>> =
            bids.functions.iter().filter_map(|_| slot.shape(&room, Vec::new())).collect();
        let demands: Vec<ReplicaDemand> =
            bids.functions.iter().map(|(_, bid)| bid.replicas).collect();
        let shares = Shares::of(&room, &shapes, &demands);
        let displaced: HashSet<&str> = displaced.iter().map(|placed| placed.name).collect();
        for (index, (id, bid)) in bids.functions.iter().enumerate() {
            let displaced = bid
                .serving
                .iter()
                .filter(|name| displaced.contains(name.as_str()))
                .cloned()
                .collect();
            self.services.insert(
                (*id).clone(),
                Allowance { displaced, ..allowance(&shares, index, bid, 0) },
            );
        }
        let assigned = demands
            .iter()
            .enumerate()
            .map(|(index, demand)| demand.has.min(shares.packing.placed_count(index)))
            .sum();
        let unassigned = total.saturating_sub(assigned);
        self.pools.insert(pool.into(), PoolCeiling { total, unassigned });
        if let Some((id, bid)) = bids.own {
            let allowance = Allowance {
                ceiling: unassigned.min(bid.most),
                is_refused: false,
                is_too_large: false,
                displaced: Vec::new(),
                stacks: None,
            };
            self.services.insert(id.clone(), allowance);
        }
    }
}

fn allowance(shares: &Shares<'_>, index: usize, bid: &Bid, beyond: u32) -> Allowance {
    let total = ceiling(shares, index, bid.most + bid.surge, beyond);
    let is_denied = bid.replicas.rank <= Rank::Busy && shares.packing.placed_count(index) == 0;
    let is_too_large = total == 0 && shares.empty.count(index, 1) == 0;
    Allowance {
        ceiling: total.saturating_sub(bid.surge).max(total.min(1)),
        is_refused: is_too_large || (total == 0 && is_denied),
        is_too_large,
        displaced: shares.displaced[index].iter().map(|placed| placed.name.into()).collect(),
        stacks: None,
    }
}

/// Returns a consumer's share plus what nobody wants. A pod cannot move, so one that is in
/// another's way has to have gone before its successor may come.
fn ceiling(shares: &Shares<'_>, index: usize, most: u32, beyond: u32) -> u32 {
    let placed = shares.packing.shapes[index]
        .own
        .iter()
        .filter(|placed| placed.node.is_some() && !placed.pod.is_ending);
    let fitting = match shares.displaced[index].len() {
        0 => shares.packing.count(index, most),
        displaced => shares.packing.count(index, most.min((placed.count() - displaced) as u32)),
    };
    shares.packing.cut_to_quota(index, most.min(fitting + beyond))
}

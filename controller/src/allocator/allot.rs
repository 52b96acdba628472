//! This turns bids into ceilings, without I/O.
//!
//! The room is shared among consumers. A pool is one consumer with all its functions, however many they
//! are, and they then share its ceiling among themselves by the same rule.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use rouse_shared::name::ServiceId;

use crate::api::RoomReport;
use crate::capacity::{
    Appetite, Model, Placed, Rank, Room, Shape, Shares, Tallies, Template, View,
};

use crate::planner::{Allowance, Bid};

/// A pool has no maximum of its own.
const LARGEST_POOL: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Service(ServiceId),
    /// A pool is named `NAMESPACE/POOL`.
    Pool(String),
}

#[derive(Default)]
pub struct Books {
    pub bids: BTreeMap<ServiceId, Bid>,
    pub templates: BTreeMap<Party, Arc<Template>>,
}

#[derive(Default)]
pub struct Allotment {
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
pub(super) struct Lineup<'a> {
    pub parties: Vec<(&'a Party, Bids<'a>)>,
    pub shapes: Vec<Shape<'a>>,
    pub appetites: Vec<Appetite>,
}

impl Books {
    /// Computes every ceiling. `beyond` is how many instances more than fit each consumer may ask
    /// for.
    pub fn allot(&self, room: &Room<'_>, beyond: u32) -> Allotment {
        let Lineup { parties, shapes, appetites } = self.line_up(room);
        let shares = Shares::of(room, &shapes, &appetites);
        // Only someone who has been promised a place, and has not got it yet, is kept waiting.
        let waiting = |who: usize| shares.table.seated(who) > appetites[who].has;
        let how_many_wait = (0..parties.len()).filter(|who| waiting(*who)).count();
        let mut allotment = Allotment::default();
        for (who, (party, bids)) in parties.iter().enumerate() {
            match (party, bids.own) {
                (Party::Service(id), Some((_, bid))) => {
                    allotment.services.insert(id.clone(), allowance(&shares, who, bid, beyond));
                }
                (Party::Pool(name), _) => {
                    let total = ceiling(&shares, who, LARGEST_POOL, beyond);
                    // Its Deployment refills it whatever Rouse wants, with the very room that is given up.
                    let must_yield =
                        appetites[who].has > total && how_many_wait > usize::from(waiting(who));
                    let reserved =
                        if must_yield && bids.own.is_none() { appetites[who].least } else { 0 };
                    allotment.divide(name, bids, total, reserved, &shares.displaced[who]);
                }
                (Party::Service(_), None) => {}
            }
        }
        allotment
    }

    pub fn explain(&self, room: &Room<'_>, service: &ServiceId) -> Option<RoomReport> {
        let wanted = Party::of(service, self.bids.get(service)?.is_pool);
        let Lineup { parties, shapes, appetites } = self.line_up(room);
        let who = parties.iter().position(|(party, _)| **party == wanted)?;
        let shares = Shares::of(room, &shapes, &appetites);
        let known = &mut Tallies::default();
        let fit = shares.table.fit(who, known);
        let shape = &shapes[who];
        Some(RoomReport {
            fit: fit.replicas,
            fit_alone: shares.empty.fit(who, known).replicas,
            cpu_milli: shape.request.cpu,
            memory_bytes: shape.request.memory,
            not_modelled: shape.not_modelled(room).into_iter().map(String::from).collect(),
            nodes: shares.table.by_node(who),
            bound_by: fit.bound_by,
        })
    }

    pub(super) fn line_up<'a>(&'a self, room: &Room<'a>) -> Lineup<'a> {
        let mut all: BTreeMap<Party, Bids<'a>> = BTreeMap::new();
        for (id, bid) in &self.bids {
            let bids = all.entry(Party::of(id, bid.is_pool)).or_default();
            if id.is_function() {
                bids.functions.push((id, bid));
            } else {
                bids.own = Some((id, bid));
            }
        }
        let mut lineup = Lineup::default();
        for ((party, template), mut own) in self.templates.iter().zip(self.pods_by_template(room)) {
            let bids = all.remove(party).unwrap_or_default();
            let is_unassigned = |placed: &Placed<'_>| template.is_unclaimed(placed);
            let serving: HashSet<&str> =
                bids.all().flat_map(|bid| &bid.serving).map(String::as_str).collect();
            own.sort_by_cached_key(|placed| {
                (!is_unassigned(placed), !serving.contains(placed.name))
            });
            let mut appetite =
                bids.appetite(own.iter().filter(|placed| is_unassigned(placed)).count() as u32);
            if !template.selector.is_empty() {
                appetite.has = own
                    .iter()
                    .filter(|placed| placed.node.is_some() && !placed.pod.is_ending)
                    .count() as u32;
            }
            if let Some(shape) = template.shape(room, own) {
                lineup.parties.push((party, bids));
                lineup.shapes.push(shape);
                lineup.appetites.push(appetite);
            }
        }
        lineup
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

impl Party {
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
    fn appetite(&self, fixed: u32) -> Appetite {
        let sum = |part: fn(&Appetite) -> u32| {
            self.all().map(|bid| part(&bid.appetite)).fold(fixed, u32::saturating_add)
        };
        Appetite {
            least: sum(|demand| demand.least),
            needed: sum(|demand| demand.needed),
            wanted: sum(|demand| demand.wanted),
            has: sum(|demand| demand.has),
            weight: self.own.map_or(1, |(_, bid)| bid.appetite.weight),
            rank: self.all().map(|bid| bid.appetite.rank).min().unwrap_or(Rank::RecentlyBusy),
        }
    }
}

impl Allotment {
    /// Returns the allocation for while the room is not known, in which nothing is lowered and
    /// nobody is turned away.
    pub fn unjudged(&self) -> Self {
        let open = |allowance: &Allowance| Allowance {
            ceiling: allowance.ceiling.max(1),
            is_refused: false,
            displaced: Vec::new(),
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
        let room = Room::of(&view, Model::Autofission { include_tainted_nodes: false }, 0);
        let shapes: Vec<Shape<'_>> =
            bids.functions.iter().filter_map(|_| slot.shape(&room, Vec::new())).collect();
        let appetites: Vec<Appetite> = bids.functions.iter().map(|(_, bid)| bid.appetite).collect();
        let shares = Shares::of(&room, &shapes, &appetites);
        let displaced: HashSet<&str> = displaced.iter().map(|placed| placed.name).collect();
        for (who, (id, bid)) in bids.functions.iter().enumerate() {
            let displaced = bid
                .serving
                .iter()
                .filter(|name| displaced.contains(name.as_str()))
                .cloned()
                .collect();
            self.services
                .insert((*id).clone(), Allowance { displaced, ..allowance(&shares, who, bid, 0) });
        }
        let assigned = appetites
            .iter()
            .enumerate()
            .map(|(who, demand)| demand.has.min(shares.table.seated(who)))
            .sum();
        let unassigned = total.saturating_sub(assigned);
        self.pools.insert(pool.into(), PoolCeiling { total, unassigned });
        if let Some((id, bid)) = bids.own {
            let allowance = Allowance {
                ceiling: unassigned.min(bid.most),
                is_refused: false,
                displaced: Vec::new(),
            };
            self.services.insert(id.clone(), allowance);
        }
    }
}

fn allowance(shares: &Shares<'_>, who: usize, bid: &Bid, beyond: u32) -> Allowance {
    let total = ceiling(shares, who, bid.most + bid.surge, beyond);
    let is_denied = bid.appetite.rank == Rank::Busy && shares.table.seated(who) == 0;
    Allowance {
        ceiling: total.saturating_sub(bid.surge).max(total.min(1)),
        is_refused: total == 0 && (is_denied || shares.empty.count(who, 1) == 0),
        displaced: shares.displaced[who].iter().map(|placed| placed.name.into()).collect(),
    }
}

/// Returns a consumer's share plus what nobody wants. A pod cannot move, so one that is in
/// another's way has to have gone before its successor may come.
fn ceiling(shares: &Shares<'_>, who: usize, most: u32, beyond: u32) -> u32 {
    let placed = shares.table.shapes[who]
        .own
        .iter()
        .filter(|placed| placed.node.is_some() && !placed.pod.is_ending);
    let fitting = match shares.displaced[who].len() {
        0 => shares.table.count(who, most),
        displaced => shares.table.count(who, most.min((placed.count() - displaced) as u32)),
    };
    shares.table.cut_to_quota(who, most.min(fitting + beyond))
}

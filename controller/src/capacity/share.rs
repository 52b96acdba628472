//! Sharing a room: dominant-resource fairness (Ghodsi et al., NSDI 2011), in whole replicas that each
//! have to fit on one node.
//!
//! All the sharers' pods are taken out, and replicas are placed one at a time, the next always for
//! whoever has the smallest share. A replica that exists is placed where it is; a new one where
//! there is room today; and only failing that, where another sharer's pod would have to go.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::time::Instant;

use super::amounts::Amounts;
use super::room::{Draft, Placed, Room};
use super::shape::Shape;
use super::table::Table;

/// This is several times the pod slots of the largest cluster that Kubernetes supports.
const MOST_SEATS: usize = 2_000_000;

/// Everybody's `least` is served first, then everybody's `needed`, and then the `wanted`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Appetite {
    pub least: u32,
    pub needed: u32,
    pub wanted: u32,
    /// Of two with equal shares, the one that already has the replica keeps it.
    pub has: u32,
    pub weight: u32,
    pub rank: Rank,
}

/// First replicas are placed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Busy,
    RecentlyBusy,
    /// It holds when the service was last busy.
    Idle(Reverse<Option<Instant>>),
}

pub struct Shares<'a> {
    /// The first packing has no replica placed, and the second has all.
    pub empty: Table<'a>,
    pub table: Table<'a>,
    /// For each shape, these are its pods whose room has gone to others.
    pub displaced: Vec<Vec<Placed<'a>>>,
}

impl<'a> Shares<'a> {
    /// Shares out the room. The shapes' order settles the last ties.
    pub fn of(room: &'a Room<'a>, shapes: &'a [Shape<'a>], appetites: &[Appetite]) -> Self {
        let empty = Table::new(room, shapes);
        let mut seating = Seating::at(&empty);
        seating.fill(appetites);
        // A newcomer took the first room that was not yet spoken for, perhaps of a pod within its
        // share. Now that the shares are known, those pods can be placed first.
        if seating.has_displaced {
            let share = |(who, demand): (usize, &Appetite)| Appetite {
                wanted: seating.table.seated(who),
                ..*demand
            };
            let shares: Vec<Appetite> = appetites.iter().enumerate().map(share).collect();
            let mut gentler = Seating::at(&empty);
            for (who, share) in shares.iter().enumerate() {
                while gentler.table.seated(who) < share.wanted && gentler.keep_one(who) {}
            }
            gentler.fill(&shares);
            if shares
                .iter()
                .enumerate()
                .all(|(who, share)| gentler.table.seated(who) == share.wanted)
            {
                seating = gentler;
            }
        }
        let displaced = seating.displaced();
        Self { empty, table: seating.table, displaced }
    }
}

struct Seating<'a> {
    table: Table<'a>,
    /// This is the room with every pod still in it, and the new replicas too.
    crowded: Draft<'a>,
    sharers: Vec<Sharer<'a>>,
    has_displaced: bool,
}

struct Sharer<'a> {
    /// These are its pods that have not been considered, and those that have lost their room.
    pods: std::slice::Iter<'a, Placed<'a>>,
    passed_over: Vec<Placed<'a>>,
    /// These are the first nodes that may still have room: without displacing a pod, and at all.
    next_node: [usize; 2],
}

impl<'a> Seating<'a> {
    fn at(empty: &Table<'a>) -> Self {
        let sharer = |shape: &'a Shape<'a>| Sharer {
            pods: shape.own.iter(),
            passed_over: Vec::new(),
            next_node: [0; 2],
        };
        Self {
            table: empty.clone(),
            crowded: empty.room.draft(),
            sharers: empty.shapes.iter().map(sharer).collect(),
            has_displaced: false,
        }
    }

    fn fill(&mut self, appetites: &[Appetite]) {
        let (free, slots) = self.table.draft.free();
        let parts: Vec<Fraction> = self
            .table
            .shapes
            .iter()
            .map(|shape| dominant_part(&shape.request, &free, slots))
            .collect();
        let place_in_line = |who: usize, seated: u32| {
            let Appetite { least, needed, wanted, has, weight, rank } = appetites[who];
            let Fraction(part, whole) = parts[who];
            let share = Fraction(part * u128::from(seated), whole * u128::from(weight.max(1)));
            let first = (seated == 0).then_some(rank);
            (seated < wanted).then_some(Reverse((
                seated >= least,
                seated >= needed,
                share,
                first,
                seated >= has,
                who,
            )))
        };
        let mut line: BinaryHeap<_> = (0..appetites.len())
            .filter_map(|who| place_in_line(who, self.table.seated(who)))
            .collect();
        for _ in 0..MOST_SEATS {
            let Some(Reverse((.., who))) = line.pop() else { break };
            if self.keep_one(who) || self.add_one(who) {
                line.extend(place_in_line(who, self.table.seated(who)));
            }
        }
    }

    fn keep_one(&mut self, who: usize) -> bool {
        let sharer = &mut self.sharers[who];
        for placed in sharer.pods.by_ref().filter(|placed| !placed.pod.is_ending) {
            let Some(node) = placed.node else { continue };
            let request = self.table.room.model.request(placed.pod);
            let limit = &placed.pod.limit;
            if self.table.keeps(who, node, request)
                && self.table.is_within_quota(who, request, limit)
            {
                self.table.seat(who, node, request, limit);
                return true;
            }
            sharer.passed_over.push(*placed);
        }
        false
    }

    fn add_one(&mut self, who: usize) -> bool {
        let Shape { request, limit, .. } = &self.table.shapes[who];
        let Self { table, crowded, sharers, .. } = &mut *self;
        if !table.is_within_quota(who, request, limit) {
            return false;
        }
        let nodes = table.room.nodes.len();
        let mut search = |pass: usize, draft: &Draft<'_>| {
            let next = &mut sharers[who].next_node[pass];
            let has_room = |node: &usize| {
                table.admits(who, *node, draft) && table.admits(who, *node, &table.draft)
            };
            *next = (*next..nodes).find(has_room).unwrap_or(nodes);
            (*next < nodes).then_some((*next, pass > 0))
        };
        let Some((node, displaces)) = search(0, crowded).or_else(|| search(1, &table.draft)) else {
            return false;
        };
        self.has_displaced |= displaces;
        self.crowded.add(node, request);
        self.table.seat(who, node, request, limit);
        true
    }

    /// Returns the pods that were not placed and could not stay even for a while.
    fn displaced(&mut self) -> Vec<Vec<Placed<'a>>> {
        let mut draft = self.table.draft.clone();
        let model = self.table.room.model;
        let mut must_go = |placed: &Placed<'_>| {
            let Some(node) = placed.node.filter(|_| !placed.pod.is_ending) else { return false };
            let can_stay = draft.takes(node, model.request(placed.pod)).0 > 0;
            if can_stay {
                draft.add(node, model.request(placed.pod));
            }
            !can_stay
        };
        let of_sharer = |sharer: &mut Sharer<'a>| {
            sharer
                .passed_over
                .drain(..)
                .chain(sharer.pods.by_ref().copied())
                .filter(&mut must_go)
                .collect()
        };
        self.sharers.iter_mut().map(of_sharer).collect()
    }
}

/// Returns the largest part of any one resource that a replica takes.
fn dominant_part(request: &Amounts, free: &Amounts, slots: u64) -> Fraction {
    let part = |amount: u64, whole: u64| Fraction(amount.into(), whole.max(1).into());
    request.iter().map(|(name, amount)| part(amount, free.get(name))).fold(part(1, slots), Ord::max)
}

/// Fractions are compared exactly, unless that overflows.
#[derive(Clone, Copy)]
struct Fraction(u128, u128);

impl Ord for Fraction {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.0.checked_mul(other.1), other.0.checked_mul(self.1)) {
            (Some(own), Some(theirs)) => own.cmp(&theirs),
            _ => (self.0 as f64 / self.1 as f64).total_cmp(&(other.0 as f64 / other.1 as f64)),
        }
    }
}

impl PartialOrd for Fraction {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Fraction {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Fraction {}

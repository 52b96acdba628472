//! This shares a room: dominant-resource fairness (Ghodsi et al., NSDI 2011), in whole replicas
//! that each have to fit on one node.
//!
//! All the shapes' pods are taken out, and replicas are placed one at a time, the next always for
//! whoever has the smallest share. A replica that exists is placed where it is; a new one where
//! there is room today; and only failing that, where another shape's pod would have to go.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::time::Instant;

use super::amounts::Amounts;
use super::packing::Packing;
use super::room::{Draft, Placed, Room};
use super::shape::Shape;

/// This is several times the pod slots of the largest cluster that Kubernetes supports.
const MOST_PLACEMENTS: usize = 2_000_000;

/// Everybody's `least` is served first, then everybody's `needed`, and then the `wanted`. The last
/// `optional` of those get only the room that nobody else wants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplicaDemand {
    pub least: u32,
    pub needed: u32,
    pub wanted: u32,
    pub optional: u32,
    /// Of two with equal shares, the one that already has the replica keeps it.
    pub has: u32,
    pub weight: u32,
    pub rank: Rank,
}

impl ReplicaDemand {
    /// Says whether replicas are wanted, but only in room that nobody else wants.
    pub fn is_all_optional(&self) -> bool {
        self.wanted > 0 && self.optional == self.wanted
    }
}

/// First replicas are placed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// The service is busy, and has room that it need not give up yet.
    Entitled,
    /// The service has waited for room since then, which is long enough.
    Overdue(Instant),
    Busy,
    RecentlyBusy,
    /// It holds when the service was last busy.
    Idle(Reverse<Option<Instant>>),
}

pub struct Shares<'a> {
    /// The first packing has no replica placed, and the second has all.
    pub empty: Packing<'a>,
    pub packing: Packing<'a>,
    /// For each shape, these are its pods whose room has gone to others.
    pub displaced: Vec<Vec<Placed<'a>>>,
}

impl<'a> Shares<'a> {
    /// Shares out the room. The shapes' order settles the last ties.
    pub fn of(room: &'a Room<'a>, shapes: &'a [Shape<'a>], demands: &[ReplicaDemand]) -> Self {
        let empty = Packing::new(room, shapes);
        let mut packer = FairPacking::at(&empty);
        packer.fill(demands);
        // A newcomer took the first room that was not yet spoken for, perhaps of a pod within its
        // share. Now that the shares are known, those pods can be placed first.
        if packer.has_displaced {
            let share = |(index, demand): (usize, &ReplicaDemand)| ReplicaDemand {
                wanted: packer.packing.placed_count(index),
                optional: 0,
                ..*demand
            };
            let shares: Vec<ReplicaDemand> = demands.iter().enumerate().map(share).collect();
            let mut gentler = FairPacking::at(&empty);
            for (index, share) in shares.iter().enumerate() {
                while gentler.packing.placed_count(index) < share.wanted && gentler.keep_one(index)
                {
                }
            }
            gentler.fill(&shares);
            if shares
                .iter()
                .enumerate()
                .all(|(index, share)| gentler.packing.placed_count(index) == share.wanted)
            {
                packer = gentler;
            }
        }
        let displaced = packer.displaced();
        Self { empty, packing: packer.packing, displaced }
    }
}

struct FairPacking<'a> {
    packing: Packing<'a>,
    /// This is the room with every pod still in it, and the new replicas too.
    crowded: Draft<'a>,
    cursors: Vec<ShapeCursor<'a>>,
    has_displaced: bool,
}

struct ShapeCursor<'a> {
    /// These are its pods that have not been considered, and those that have lost their room.
    pods: std::slice::Iter<'a, Placed<'a>>,
    passed_over: Vec<Placed<'a>>,
    /// These are the first nodes that may still have room: without displacing a pod, and at all.
    next_node: [usize; 2],
}

impl<'a> FairPacking<'a> {
    fn at(empty: &Packing<'a>) -> Self {
        let cursor = |shape: &'a Shape<'a>| ShapeCursor {
            pods: shape.own.iter(),
            passed_over: Vec::new(),
            next_node: [0; 2],
        };
        Self {
            packing: empty.clone(),
            crowded: empty.room.draft(),
            cursors: empty.shapes.iter().map(cursor).collect(),
            has_displaced: false,
        }
    }

    fn fill(&mut self, demands: &[ReplicaDemand]) {
        let (free, slots) = self.packing.draft.free();
        let parts: Vec<Fraction> = self
            .packing
            .shapes
            .iter()
            .map(|shape| dominant_part(&shape.request, &free, slots))
            .collect();
        let priority_of = |index: usize, placed_count: u32| {
            let ReplicaDemand { least, needed, wanted, optional, has, weight, rank } =
                demands[index];
            let Fraction(part, whole) = parts[index];
            let share =
                Fraction(part * u128::from(placed_count), whole * u128::from(weight.max(1)));
            let first = (placed_count == 0).then_some(rank);
            (placed_count < wanted).then_some(Reverse((
                placed_count >= wanted.saturating_sub(optional),
                placed_count >= least,
                placed_count >= needed,
                share,
                first,
                placed_count >= has,
                index,
            )))
        };
        let mut line: BinaryHeap<_> = (0..demands.len())
            .filter_map(|index| priority_of(index, self.packing.placed_count(index)))
            .collect();
        for _ in 0..MOST_PLACEMENTS {
            let Some(Reverse((.., index))) = line.pop() else { break };
            if self.keep_one(index) || self.add_one(index) {
                line.extend(priority_of(index, self.packing.placed_count(index)));
            }
        }
    }

    fn keep_one(&mut self, index: usize) -> bool {
        let cursor = &mut self.cursors[index];
        for placed in cursor.pods.by_ref().filter(|placed| !placed.pod.is_ending) {
            let Some(node) = placed.node else { continue };
            let request = self.packing.room.model.request(placed.pod);
            let limit = &placed.pod.limit;
            if self.packing.keeps(index, node, request)
                && self.packing.is_within_quota(index, request, limit)
            {
                self.packing.place(index, node, request, limit);
                return true;
            }
            cursor.passed_over.push(*placed);
        }
        false
    }

    fn add_one(&mut self, index: usize) -> bool {
        let Shape { request, limit, .. } = &self.packing.shapes[index];
        let Self { packing, crowded, cursors, .. } = &mut *self;
        if !packing.is_within_quota(index, request, limit) {
            return false;
        }
        let nodes = packing.room.nodes.len();
        let mut search = |pass: usize, draft: &Draft<'_>| {
            let next = &mut cursors[index].next_node[pass];
            let has_room = |node: &usize| {
                packing.admits(index, *node, draft) && packing.admits(index, *node, &packing.draft)
            };
            *next = (*next..nodes).find(has_room).unwrap_or(nodes);
            (*next < nodes).then_some((*next, pass > 0))
        };
        let Some((node, displaces)) = search(0, crowded).or_else(|| search(1, &packing.draft))
        else {
            return false;
        };
        self.has_displaced |= displaces;
        self.crowded.add(node, request);
        self.packing.place(index, node, request, limit);
        true
    }

    /// Returns the pods that were not placed and could not stay even for a while.
    fn displaced(&mut self) -> Vec<Vec<Placed<'a>>> {
        let mut draft = self.packing.draft.clone();
        let model = self.packing.room.model;
        let mut must_go = |placed: &Placed<'_>| {
            let Some(node) = placed.node.filter(|_| !placed.pod.is_ending) else { return false };
            let can_stay = draft.takes(node, model.request(placed.pod)).0 > 0;
            if can_stay {
                draft.add(node, model.request(placed.pod));
            }
            !can_stay
        };
        let of_cursor = |cursor: &mut ShapeCursor<'a>| {
            cursor
                .passed_over
                .drain(..)
                .chain(cursor.pods.by_ref().copied())
                .filter(&mut must_go)
                .collect()
        };
        self.cursors.iter_mut().map(of_cursor).collect()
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

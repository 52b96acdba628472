//! This gives a stack its room as a whole or not at all, so that two stacks cannot each hold half of what both need.

use std::collections::BTreeMap;

use crate::capacity::{Rank, ReplicaDemand, Room, Shape, Shares};
use crate::planner::{StackId, StackRoom};

/// Each try shares out the whole room again. The stacks beyond these are tried when the ones before them have gone.
const MOST_TRIED: usize = 16;

pub struct StackAdmission<'a, 'b> {
    pub room: &'a Room<'a>,
    pub shapes: &'a [Shape<'a>],
    pub demands: &'b [ReplicaDemand],
    /// This has each stack's members, by their index in those two lists.
    pub members: BTreeMap<&'b StackId, Vec<usize>>,
}

impl<'a, 'b> StackAdmission<'a, 'b> {
    /// Shares out the room, and returns a verdict on each stack. The members of one that is denied take none of it.
    pub fn run(&self) -> (Shares<'a>, BTreeMap<&'b StackId, StackRoom>) {
        let mut shares = Shares::of(self.room, self.shapes, self.demands);
        let (mut granted, mut short): (Vec<&StackId>, Vec<&StackId>) =
            self.members.keys().partition(|stack| self.fits(stack, &shares));
        let mut verdicts: BTreeMap<_, _> =
            short.iter().map(|stack| (*stack, StackRoom::Denied)).collect();
        // For one service alone, its ceiling says it all.
        short.sort_by_key(|stack| (self.members[stack].len() == 1, self.rank(stack)));
        if short.iter().any(|stack| self.members[stack].len() > 1) {
            shares = self.share_among(&granted, true);
            for stack in short.into_iter().take(MOST_TRIED) {
                let with_it = [&granted[..], &[stack]].concat();
                let tried = self.share_among(&with_it, true);
                if with_it.iter().all(|stack| self.fits(stack, &tried)) {
                    (granted, shares) = (with_it, tried);
                } else if !self.fits(stack, &self.share_among(&[stack], false)) {
                    verdicts.insert(stack, StackRoom::TooLarge);
                }
            }
        }
        verdicts.extend(granted.into_iter().map(|stack| (stack, StackRoom::Granted)));
        (shares, verdicts)
    }

    fn fits(&self, stack: &StackId, shares: &Shares<'_>) -> bool {
        let has_room = |&index: &usize| {
            self.demands[index].wanted == 0 || shares.packing.placed_count(index) > 0
        };
        self.members[stack].iter().all(has_room)
    }

    fn rank(&self, stack: &StackId) -> Option<Rank> {
        // A member that is shared has the rank of the best of its stacks, so the worst is this one's own.
        self.members[stack].iter().map(|index| self.demands[*index].rank).max()
    }

    /// Shares the room among some stacks, and `with_others` also among all that is in no stack and every minimum.
    fn share_among(&self, stacks: &[&StackId], with_others: bool) -> Shares<'a> {
        let mut demands = self.demands.to_vec();
        let cut_to = |demand: &mut ReplicaDemand, count| {
            *demand = ReplicaDemand {
                least: count,
                needed: count,
                wanted: count,
                optional: 0,
                ..*demand
            };
        };
        if with_others {
            for &index in self.members.values().flatten() {
                cut_to(&mut demands[index], self.demands[index].least);
            }
        } else {
            demands.iter_mut().for_each(|demand| cut_to(demand, 0));
        }
        for &index in stacks.iter().flat_map(|stack| &self.members[stack]) {
            demands[index] = self.demands[index];
        }
        Shares::of(self.room, self.shapes, &demands)
    }
}

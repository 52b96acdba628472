//! A stack is a service or a group that has a reason of its own to be awake, with all that it needs.
//!
//! It takes one turn under `max_starts`, and gets its room as a whole. Stacks overlap where they share a dependency.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::Graph;
use super::messages::{Condition, Needs, Wakefulness};
use crate::capacity::Rank;
use crate::planner::model::{StackId, StackRoom};
use crate::planner::start_queue::{Turn, Urgency};

pub struct Stack {
    pub id: StackId,
    /// These are the members that have a reason of their own.
    pub roots: Vec<usize>,
    pub members: BTreeSet<usize>,
    /// These members' dependencies are not woken, or only the one that is named.
    pub narrowed: BTreeMap<usize, Vec<usize>>,
}

/// This is what stacks are made from. Each list has an entry for each node of the graph.
pub struct Situation<'a> {
    pub graph: &'a Graph,
    pub needs: &'a [Needs],
    /// This has the dependency that is most in each service's way, direct or not, and its condition.
    pub blockers: Vec<Option<(Condition, usize)>>,
}

impl<'a> Situation<'a> {
    pub fn new(graph: &'a Graph, needs: &'a [Needs]) -> Self {
        let mut blockers: Vec<Option<(Condition, usize)>> = Vec::with_capacity(needs.len());
        for node in &graph.nodes {
            let in_the_way = |&dependency: &usize| {
                let own = (needs[dependency].condition, dependency);
                match (own.0, blockers[dependency]) {
                    (_, Some(behind @ (Condition::Stopped, _))) => Some(behind),
                    (Condition::Ready, _) => None,
                    (condition, Some(behind)) if behind.0 > condition => Some(behind),
                    _ => Some(own),
                }
            };
            let worst = node.dependencies.iter().filter_map(in_the_way).max();
            blockers.push(worst);
        }
        Self { graph, needs, blockers }
    }

    pub fn stacks(&self) -> Vec<Stack> {
        let mut roots: BTreeMap<StackId, Vec<usize>> = BTreeMap::new();
        for (index, node) in self.graph.nodes.iter().enumerate() {
            let id = match (self.needs[index].wakefulness, node.group) {
                (Wakefulness::Asleep, _) => continue,
                (Wakefulness::WithGroup, Some(group)) => {
                    StackId::Group(self.graph.groups[group].id.clone())
                }
                _ => StackId::Service(node.id.clone()),
            };
            roots.entry(id).or_default().push(index);
        }
        let mut stacks: Vec<Stack> =
            roots.into_iter().map(|(id, roots)| self.stack(id, roots)).collect();

        // A dependency may have to start again while the last of its dependents is still on its way out.
        let covered: BTreeSet<usize> =
            stacks.iter().flat_map(|stack| &stack.members).copied().collect();
        for (index, node) in self.graph.nodes.iter().enumerate() {
            if self.needs[index].turn != Turn::Unneeded && !covered.contains(&index) {
                let id = StackId::Service(node.id.clone());
                let narrowed = BTreeMap::from([(index, Vec::new())]);
                stacks.push(Stack { id, roots: vec![index], members: [index].into(), narrowed });
            }
        }
        stacks
    }

    fn stack(&self, id: StackId, roots: Vec<usize>) -> Stack {
        let is_awaited = self.urgency_of(&roots).is_some_and(|urgency| urgency <= Urgency::Asked);
        let narrow = |index: usize| match (self.needs[index].condition, self.blockers[index]) {
            (Condition::Stopped, _) | (_, Some((Condition::Stopped, _))) => Some(Vec::new()),
            (Condition::Ready, _) => None,
            (_, Some((Condition::Failed, _))) => Some(Vec::new()),
            // With nobody waiting, the rest is not woken again and again for a dependency that keeps failing.
            (_, Some((Condition::Doubtful, culprit))) if !is_awaited => Some(vec![culprit]),
            _ => None,
        };
        let unopened = match id {
            StackId::Service(_) => roots.first().and_then(|root| self.graph.nodes[*root].group),
            StackId::Group(_) => None,
        };
        let members = self.graph.reach(&roots, unopened, narrow);
        let narrowed = members.iter().filter_map(|&index| Some((index, narrow(index)?))).collect();
        Stack { id, roots, members, narrowed }
    }

    fn urgency_of<'m>(&self, members: impl IntoIterator<Item = &'m usize>) -> Option<Urgency> {
        members.into_iter().filter_map(|index| self.needs[*index].turn.urgency()).min()
    }

    /// Says whether a member is not ready yet, and may still become so.
    pub fn awaits_member(&self, stack: &Stack) -> bool {
        let mut conditions = stack.members.iter().map(|index| self.needs[*index].condition);
        conditions.any(|condition| matches!(condition, Condition::NotReady | Condition::Doubtful))
    }

    pub fn room_of(&self, stack: &Stack) -> StackRoom {
        // For one service alone, its ceiling says it all.
        if stack.members.len() == 1 {
            return StackRoom::Granted;
        }
        let verdicts = stack.members.iter().filter_map(|index| self.needs[*index].rooms.as_ref());
        let room = verdicts
            .map(|rooms| rooms.get(&stack.id).copied().unwrap_or(StackRoom::Undecided))
            .max();
        room.unwrap_or_default()
    }

    pub fn rank_of(&self, stack: &Stack, has_turn: bool) -> Option<Rank> {
        let rank = stack.roots.iter().filter_map(|root| self.needs[*root].rank).min()?;
        // A member that waits for its dependencies has no instance yet by which to hold on to its room.
        Some(if has_turn && rank <= Rank::Busy { Rank::Entitled } else { rank })
    }

    /// Returns a stack's need of a turn. The members that are `covered` start under another stack's.
    pub fn turn_of(&self, stack: &Stack, is_holder: bool, covered: &BTreeSet<usize>) -> Turn {
        let is_starting = |index: &usize| matches!(self.needs[*index].turn, Turn::InUse(_));
        let has_room = self.room_of(stack) == StackRoom::Granted;
        let could_start = |index: &usize| {
            has_room
                && matches!(self.needs[*index].turn, Turn::Wanted(_))
                && self.blockers[*index].is_none()
        };
        let can_make_progress =
            stack.members.iter().any(|index| is_starting(index) || could_start(index));
        let own = || stack.members.difference(covered);
        match self.urgency_of(own()).filter(|_| can_make_progress) {
            None => Turn::Unneeded,
            Some(urgency) if is_holder || own().any(is_starting) => Turn::InUse(urgency),
            Some(urgency) => Turn::Wanted(urgency),
        }
    }
}

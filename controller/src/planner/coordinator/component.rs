//! A component works out the directives of some related services, from the needs of all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rouse_shared::name::ServiceId;

use super::graph::Graph;
use super::messages::{Blocker, Directives, GroupPhase, Keeper, Needs, StackWake, Wakefulness};
use super::stack::{Situation, Stack};
use crate::planner::model::StackId;
use crate::planner::start_queue::{StartQueue, Turn, Urgency};

/// The first three lists have an entry for each node of the graph.
pub struct Component {
    graph: Graph,
    needs: Vec<Needs>,
    directives: Vec<Directives>,
    keepers: Vec<Keepers>,
    group_phases: Vec<GroupPhase>,
    /// These stacks have been waking since then. No other has a turn, or is in line for one.
    waking: BTreeMap<StackId, Instant>,
}

#[derive(Clone, Default)]
struct Keepers {
    dependents: BTreeSet<usize>,
    /// The service keeps the rest of its group awake.
    keeps_group: bool,
}

impl Component {
    pub fn new(graph: Graph, needs_of: impl Fn(&ServiceId) -> Needs) -> Self {
        Self {
            needs: graph.nodes.iter().map(|node| needs_of(&node.id)).collect(),
            directives: vec![Directives::default(); graph.nodes.len()],
            keepers: vec![Keepers::default(); graph.nodes.len()],
            group_phases: vec![GroupPhase::default(); graph.groups.len()],
            waking: BTreeMap::new(),
            graph,
        }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn directives(&self, index: usize) -> &Directives {
        &self.directives[index]
    }

    /// Says whether the needs are new.
    pub fn update(&mut self, index: usize, needs: &Needs) -> bool {
        let is_new = self.needs[index] != *needs;
        self.needs[index].clone_from(needs);
        is_new
    }

    /// Returns the stacks that are waking, and since when.
    pub fn into_wakes(self) -> BTreeMap<StackId, Instant> {
        self.waking
    }

    /// Takes over a wake from the component that this one replaces.
    pub fn continue_wake(&mut self, stack: StackId, began: Instant) {
        self.waking.insert(stack, began);
    }

    /// Works out every directive again, and returns the services whose own have changed.
    pub fn redirect(&mut self, starts: &mut StartQueue, now: Instant) -> Vec<ServiceId> {
        let situation = Situation::new(&self.graph, &self.needs);
        let stacks = situation.stacks();
        let mut directives = vec![Directives::default(); self.needs.len()];
        self.waking =
            direct_stacks(&situation, &stacks, &self.waking, starts, &mut directives, now);
        self.keepers = find_keepers(&situation, &stacks);
        let blockers = situation.blockers;
        self.follow_groups(now);

        for (index, (node, directives)) in self.graph.nodes.iter().zip(&mut directives).enumerate()
        {
            let name = |other: usize| self.graph.nodes[other].id.clone();
            directives.blocker = blockers[index]
                .map(|(condition, other)| Blocker { service: name(other), condition });
            let dependent =
                self.keepers[index].dependents.first().map(|other| Keeper::Dependent(name(*other)));
            directives.keeper = dependent
                .or_else(|| self.members_keeping(index).next().map(name).map(Keeper::GroupMember));
            directives.must_stay = self.needs[index].has_instances
                && node.dependents.iter().any(|dependent| self.needs[*dependent].has_instances);
            directives.group_phase =
                node.group.map(|group| self.group_phases[group]).unwrap_or_default();
        }
        let earlier = std::mem::replace(&mut self.directives, directives);
        self.graph
            .names((0..earlier.len()).filter(|index| earlier[*index] != self.directives[*index]))
    }

    pub fn keepers(&self, index: usize) -> Vec<ServiceId> {
        let dependents = self.keepers[index].dependents.iter().copied();
        self.graph.names(BTreeSet::from_iter(dependents.chain(self.members_keeping(index))))
    }

    pub fn awake_dependent(&self, index: usize) -> Option<ServiceId> {
        let group = self.graph.group_of(index);
        let mut dependents = group.iter().flat_map(|member| &self.keepers[*member].dependents);
        let awake = dependents
            .find(|other| !group.contains(other) && !self.directives[**other].stacks.is_empty())?;
        Some(self.graph.nodes[*awake].id.clone())
    }

    fn members_keeping(&self, index: usize) -> impl Iterator<Item = usize> {
        let node = &self.graph.nodes[index];
        let group = node.group.filter(|_| !node.is_on_own_share);
        let members = group.into_iter().flat_map(|group| &self.graph.groups[group].members);
        members.copied().filter(move |other| *other != index && self.keepers[*other].keeps_group)
    }

    fn follow_groups(&mut self, now: Instant) {
        for (group, phase) in self.graph.groups.iter().zip(&mut self.group_phases) {
            let is_awake = group.members.iter().any(|member| self.keepers[*member].keeps_group);
            if !is_awake && group.members.iter().any(|member| self.needs[*member].is_exiting) {
                *phase = GroupPhase::Exiting;
            } else if *phase == GroupPhase::Exiting {
                *phase = GroupPhase::ListeningSince(now);
            }
        }
    }
}

/// Gives each service what follows from its stacks, and puts those in line. Returns the ones that are waking.
fn direct_stacks(
    situation: &Situation<'_>,
    stacks: &[Stack],
    were_waking: &BTreeMap<StackId, Instant>,
    starts: &mut StartQueue,
    directives: &mut [Directives],
    now: Instant,
) -> BTreeMap<StackId, Instant> {
    let mut waking = BTreeMap::new();
    let mut covered = BTreeSet::new();
    // A shared dependency starts under the turn of a stack that has one, and of the largest such.
    let mut in_order: Vec<&Stack> = stacks.iter().collect();
    in_order.sort_by_key(|stack| {
        (!starts.is_held_by(&stack.id), std::cmp::Reverse(stack.members.len()))
    });
    for stack in in_order {
        let turn = situation.turn_of(stack, starts.is_held_by(&stack.id), &covered);
        let has_turn = matches!(turn, Turn::InUse(_));
        starts.update(&stack.id, turn);
        // A stack needs no turn while it waits for room, a node or a slow start, but its wake goes on.
        let is_waking = turn != Turn::Unneeded || situation.awaits_member(stack);
        let wake = is_waking.then(|| StackWake {
            stack: stack.id.clone(),
            began: *waking
                .entry(stack.id.clone())
                .or_insert(were_waking.get(&stack.id).copied().unwrap_or(now)),
            is_awaited: turn.urgency() == Some(Urgency::Awaited),
        });
        let room = situation.room_of(stack);
        let rank = situation.rank_of(stack, has_turn);
        for &member in &stack.members {
            let directives = &mut directives[member];
            directives.room =
                if directives.stacks.is_empty() { room } else { directives.room.min(room) };
            directives.stacks.push(stack.id.clone());
            directives.rank = directives.rank.into_iter().chain(rank).min();
            directives.has_turn |= has_turn;
            directives.wake = directives.wake.take().or_else(|| wake.clone());
            covered.extend(has_turn.then_some(member));
        }
    }
    for ended in were_waking.keys().filter(|stack| !waking.contains_key(stack)) {
        starts.update(ended, Turn::Unneeded);
    }
    for directives in directives {
        directives.stacks.sort();
    }
    waking
}

fn find_keepers(situation: &Situation<'_>, stacks: &[Stack]) -> Vec<Keepers> {
    let Situation { graph, needs, .. } = situation;
    let mut keepers = vec![Keepers::default(); needs.len()];
    for stack in stacks {
        let own_group = stack.roots.first().and_then(|root| graph.nodes[*root].group);
        for &member in &stack.members {
            for &dependency in
                stack.narrowed.get(&member).unwrap_or(&graph.nodes[member].dependencies)
            {
                keepers[dependency].dependents.insert(member);
                keepers[dependency].keeps_group |= ![own_group, graph.nodes[member].group]
                    .contains(&graph.nodes[dependency].group);
            }
        }
    }
    // Whatever it is wanted for, a service has its dependencies for as long as it runs.
    for (index, node) in graph.nodes.iter().enumerate() {
        keepers[index].keeps_group |= needs[index].wakefulness == Wakefulness::WithGroup;
        for &dependency in &node.dependencies {
            if needs[index].is_up || (needs[index].has_instances && needs[dependency].has_instances)
            {
                keepers[dependency].dependents.insert(index);
            }
        }
    }
    keepers
}

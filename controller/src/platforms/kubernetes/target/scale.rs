//! This is the next write that brings a workload's pods nearer to its roster. It does no I/O.
//!
//! Growing is one write. Shrinking has to make the ReplicaSet delete the pods that were drained.
//! It gives up pods by their [`PodStage`](crate::platforms::kubernetes::pod::PodStage), and only then by their deletion cost,
//! so a pod that serves ahead of its Ready condition would go before a drained one that has it.
//! It also chooses some time after the write, when any pod may have moved on. The count is therefore
//! lowered only when every pod that may have requests is Ready, which no other can outrank.

use std::sync::Arc;

use super::member::Member;
use super::roster::Roster;
use crate::platforms::kubernetes::cache::Pods;
use crate::platforms::kubernetes::pod::ObservedPod;

#[derive(Clone, Debug, PartialEq)]
pub enum ScaleWrite {
    /// This gives the pods a deletion cost.
    Mark(Vec<Arc<ObservedPod>>, i32),
    /// This sets the count, which removes these pods.
    Scale(u32, Vec<Arc<ObservedPod>>),
}

/// Returns the next write. `is_in_doubt` says that an unanswered write may have changed the count
/// from `known`.
pub fn next(roster: &Roster, pods: &Pods, known: u32, is_in_doubt: bool) -> Option<ScaleWrite> {
    let surplus: Vec<Arc<ObservedPod>> = roster.surplus(pods).into_iter().cloned().collect();
    let set = |replicas, scaled_away| {
        (replicas != known || is_in_doubt).then_some(ScaleWrite::Scale(replicas, scaled_away))
    };
    if let Some(first) = roster.first_ordinal {
        let replicas = roster
            .wanted()
            .filter_map(|member| member.ordinal)
            .max()
            .map_or(0, |highest| highest + 1);
        let scaled_away = surplus
            .into_iter()
            .filter(|pod| pod.ordinal().is_some_and(|ordinal| ordinal >= first + replicas));
        return set(replicas, scaled_away.collect());
    }

    let wanted = roster.wanted().count() as u32;
    let excluded =
        surplus.iter().filter(|pod| roster.excluded.contains_key(&pod.uid)).count() as u32;
    // An excluded pod would count towards a higher number, and so be kept. It has to go first.
    let replicas = if excluded > 0 {
        roster.wanted().filter(|member| member.pod.is_some()).count() as u32
    } else {
        wanted
    };
    if replicas >= known {
        return set(replicas, Vec::new());
    }
    if replicas == 0 {
        return set(0, surplus);
    }
    if !is_choice_certain(roster, &surplus, known >= wanted + excluded) {
        return set(known.max(wanted + excluded), Vec::new());
    }
    // Below every pod that stays, even one that was marked once and then needed after all.
    let lowest = roster
        .wanted()
        .filter_map(|member| Some(member.pod.as_ref()?.deletion_cost))
        .fold(0, i32::min);
    let unmarked: Vec<_> =
        surplus.iter().filter(|pod| pod.deletion_cost >= lowest).cloned().collect();
    match lowest.checked_sub(1) {
        Some(cost) if !unmarked.is_empty() => Some(ScaleWrite::Mark(unmarked, cost)),
        _ => set(replicas, surplus),
    }
}

/// Returns the next write for a workload that its owner sizes, which has `size` pods when it wakes.
pub fn next_beside_owner(
    roster: &Roster,
    pods: &Pods,
    known: u32,
    is_in_doubt: bool,
    size: u32,
) -> Option<ScaleWrite> {
    if known > 0 && roster.wanted().next().is_some() {
        return is_in_doubt.then(|| ScaleWrite::Scale(known, Vec::new()));
    }
    Some(match next(roster, pods, known, is_in_doubt)? {
        ScaleWrite::Scale(1.., _) => ScaleWrite::Scale(size, Vec::new()),
        write => write,
    })
}

/// Says whether the count has yet to produce all its pods. Lowering it now would remove one that is
/// not known, and that could be in service by the time that it is deleted.
pub fn is_filling(pods: &Pods, known: u32) -> bool {
    pods.values().filter(|pod| !pod.is_ending).count() < known as usize
}

/// Says whether the ReplicaSet would delete the surplus pods. A pod that is stuck may be taken
/// instead: nothing is lost, and it may be waiting for the room. One that is starting is spared
/// where that can be foreseen, and otherwise [waits](Roster::settle).
fn is_choice_certain(
    roster: &Roster,
    surplus: &[Arc<ObservedPod>],
    has_room_for_all: bool,
) -> bool {
    let is_exposed = |member: &Member| {
        member.has_served() && member.pod.as_ref().is_some_and(|pod| !pod.is_ready())
    };
    if roster.wanted().any(is_exposed) {
        return false;
    }
    let Some(furthest) = surplus.iter().max_by_key(|pod| pod.stage) else { return true };
    let outranks = |member: &Member| match &member.pod {
        Some(pod) => pod.stage >= furthest.stage,
        None => !has_room_for_all,
    };
    // During a Deployment's own rollout, it shares the change out among its ReplicaSets.
    let mut all = surplus.iter().chain(roster.wanted().filter_map(|member| member.pod.as_ref()));
    all.all(|pod| pod.parent == furthest.parent)
        && roster.wanted().filter(|member| member.obstacle.is_none()).all(outranks)
}

//! These tests cover the roster and the writes it leads to, against a model ReplicaSet that acts
//! when it is told to.

use std::collections::VecDeque;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rouse_shared::name::InstanceId;

use super::roster::Roster;
use super::scale::{ScaleWrite, is_filling, next};
use crate::planner::Observation;
use crate::platforms::kubernetes::cache::Pods;
use crate::platforms::kubernetes::pod::{Container, Exit, ObservedPod, PodStage};

#[derive(Default)]
struct World {
    roster: Roster,
    pods: Pods,
    replicas: u32,
    /// These are the counts that the ReplicaSet has yet to hear of, and the last that it has.
    unheard: VecDeque<u32>,
    heard: u32,
    made: u64,
}

#[derive(Clone, Debug)]
enum Move {
    Start,
    Stop(Index),
    /// The pod moves on by one stage.
    Advance(Index),
    /// The pod passes Rouse's probe, which it can from `Running` on.
    Serve(Index),
    /// The pod's container exits, and is no longer Ready.
    Crash(Index),
    Evict(Index),
    Vanish(Index),
    Write,
    Reconcile,
}

impl World {
    fn alive(&self) -> Vec<Arc<ObservedPod>> {
        self.pods.values().filter(|pod| !pod.is_ending).cloned().collect()
    }

    fn change(&mut self, pod: &ObservedPod, change: impl FnOnce(&mut ObservedPod)) {
        change(Arc::make_mut(self.pods.get_mut(&pod.name).unwrap()));
    }

    fn write(&mut self) {
        let Some(step) = next(&self.roster, &self.pods, self.replicas, false) else { return };
        match step {
            ScaleWrite::Mark(pods, cost) => {
                for pod in &pods {
                    self.change(pod, |changed| changed.deletion_cost = cost);
                }
            }
            ScaleWrite::Scale(replicas, _)
                if replicas < self.replicas && is_filling(&self.pods, self.replicas) => {}
            ScaleWrite::Scale(replicas, scaled_away) => {
                self.unheard.push_back(replicas);
                self.replicas = replicas;
                self.roster.mark_scaled_away(&scaled_away);
            }
        }
    }

    /// Ties go against Rouse: a pod that serves is taken first.
    fn reconcile(&mut self) {
        self.heard = self.unheard.pop_front().unwrap_or(self.heard);
        let mut alive = self.alive();
        let serves = |pod: &ObservedPod| {
            self.roster.wanted().any(|member| {
                member.has_served() && member.pod.as_ref().is_some_and(|own| own.uid == pod.uid)
            })
        };
        alive.sort_by_key(|pod| (pod.stage, pod.deletion_cost, !serves(pod)));
        let excess = &alive[..alive.len().saturating_sub(self.heard as usize)];
        assert!(
            !excess.iter().any(|pod| serves(pod)),
            "the ReplicaSet took a pod that may have requests"
        );
        for pod in excess {
            self.change(pod, |changed| changed.is_ending = true);
        }
        for _ in alive.len()..self.heard as usize {
            self.made += 1;
            let name = self.made.to_string();
            let containers = vec![Container {
                ports: vec![(None, 80)],
                is_running: true,
                ..Container::default()
            }];
            self.pods.insert(
                name.clone(),
                Arc::new(ObservedPod {
                    uid: name.clone(),
                    name,
                    containers,
                    ..ObservedPod::default()
                }),
            );
        }
    }

    fn make(&mut self, step: Move) {
        let pick = |index: Index, among: Vec<Arc<ObservedPod>>| {
            (!among.is_empty()).then(|| index.get(&among).clone())
        };
        let wanted: Vec<InstanceId> = self.roster.wanted().map(|member| member.id).collect();
        match step {
            Move::Start => self.roster.add(InstanceId(fastrand::u64(..))),
            Move::Stop(_) | Move::Serve(_) if wanted.is_empty() => {}
            Move::Stop(index) => self.roster.stop(*index.get(&wanted), true),
            Move::Serve(index) => {
                let id = *index.get(&wanted);
                if self
                    .roster
                    .member(id)
                    .unwrap()
                    .pod
                    .as_ref()
                    .is_some_and(|pod| pod.stage >= PodStage::Running)
                {
                    self.roster.pass(id);
                }
            }
            Move::Advance(index) => {
                let later = |stage| {
                    [PodStage::Pending, PodStage::Running]
                        .into_iter()
                        .find(|next| *next > stage)
                        .unwrap_or(PodStage::Ready)
                };
                if let Some(pod) = pick(index, self.alive()) {
                    self.change(&pod, |changed| changed.stage = later(changed.stage));
                }
            }
            Move::Crash(index) => {
                let running =
                    self.alive().into_iter().filter(|pod| pod.stage >= PodStage::Running).collect();
                if let Some(pod) = pick(index, running) {
                    self.change(&pod, |changed| {
                        changed.stage = PodStage::Running;
                        changed.containers[0].exits += 1;
                    });
                }
            }
            // One that met a lowering on its way could not be told from that lowering's effect.
            Move::Evict(_) if !self.unheard.is_empty() => {}
            Move::Evict(index) => {
                if let Some(pod) = pick(index, self.alive()) {
                    self.change(&pod, |changed| changed.is_ending = true);
                }
            }
            Move::Vanish(index) => {
                let ending = self.pods.values().filter(|pod| pod.is_ending).cloned().collect();
                pick(index, ending).and_then(|pod| self.pods.remove(&pod.name));
            }
            Move::Write => self.write(),
            Move::Reconcile => self.reconcile(),
        }
        self.roster.places = Some(self.replicas);
        self.roster.settle(&self.pods);
    }
}

fn step() -> impl Strategy<Value = Move> {
    prop_oneof![
        4 => Just(Move::Start),
        3 => any::<Index>().prop_map(Move::Stop),
        10 => any::<Index>().prop_map(Move::Advance),
        5 => any::<Index>().prop_map(Move::Serve),
        1 => any::<Index>().prop_map(Move::Crash),
        1 => any::<Index>().prop_map(Move::Evict),
        2 => any::<Index>().prop_map(Move::Vanish),
        6 => Just(Move::Write),
        4 => Just(Move::Reconcile),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 5000, ..Config::default() })]

    #[test]
    fn the_replica_set_never_takes_a_serving_pod_and_in_the_end_each_instance_has_one_of_its_own(moves in vec(step(), 0..120)) {
        let mut world = World::default();
        for step in moves { world.make(step); }
        let wanted = world.roster.wanted().count();

        for _ in 0..30 {
            world.pods.retain(|_, pod| !pod.is_ending);
            for pod in &world.alive() { world.change(pod, |changed| changed.stage = PodStage::Ready); }
            for step in [Move::Reconcile, Move::Write] { world.make(step); }
        }
        let mut held: Vec<&str> = world.roster.members.iter().filter_map(|member| Some(member.pod.as_ref()?.name.as_str())).collect();
        held.sort_unstable();
        prop_assert_eq!(held, world.pods.keys().collect::<Vec<_>>());
        prop_assert_eq!((world.roster.members.len(), world.replicas as usize), (wanted, wanted));
        prop_assert_eq!(next(&world.roster, &world.pods, world.replicas, false), None);
    }
}

#[test]
fn a_pod_that_is_first_seen_after_the_count_was_lowered_is_not_used() {
    let mut world = World { heard: 1, ..World::default() };
    world.reconcile();
    world.roster.add(InstanceId(1));
    for (places, has_pod) in [(0, false), (1, true)] {
        world.roster.places = Some(places);
        world.roster.settle(&world.pods);
        assert_eq!(world.roster.members[0].pod.is_some(), has_pod);
    }
}

impl World {
    /// Returns a world with one instance, whose pod runs.
    fn running() -> (Self, Arc<ObservedPod>) {
        let mut world = Self::default();
        world.roster.add(InstanceId(1));
        for step in [Move::Write, Move::Reconcile] {
            world.make(step);
        }
        let pod = world.alive().remove(0);
        world.change(&pod, |changed| changed.stage = PodStage::Running);
        (world, pod)
    }

    /// Has the pod's container exit, and says whether the planner is told of a failure.
    fn is_exit_reported(&mut self, pod: &ObservedPod) -> bool {
        self.change(pod, |changed| {
            let container = &mut changed.containers[0];
            container.is_running = false;
            container.last_exit = Some(Exit::default());
            container.exits += 1;
        });
        self.is_failure_told()
    }

    fn is_failure_told(&mut self) -> bool {
        self.roster.settle(&self.pods);
        self.roster.review_obstacles(None);
        (self.roster.observations.drain(..)).any(|(_, observation)| {
            matches!(observation, Observation::Exited(_) | Observation::Obstructed(Some(_)))
        })
    }
}

#[test]
fn the_end_of_a_life_that_served_is_not_held_against_the_next_wake_but_the_one_after_it_is() {
    let (mut world, pod) = World::running();
    world.roster.pass(InstanceId(1));
    assert!(!world.is_failure_told());
    world.roster.stop(InstanceId(1), true);
    world.roster.add(InstanceId(2));
    assert!(!world.is_failure_told());
    assert_eq!([(); 2].map(|()| world.is_exit_reported(&pod)), [false, true]);
}

#[test]
fn a_failed_start_is_not_counted_again_as_a_crash_when_the_next_one_succeeds() {
    let (mut world, pod) = World::running();
    assert!(world.is_exit_reported(&pod));
    world.roster.pass(InstanceId(1));
    assert!(!world.is_failure_told() && world.roster.members[0].is_serving());
    assert!(world.is_exit_reported(&pod));
}

#[test]
fn a_wake_does_not_use_a_pod_that_the_last_owner_has_scaled_away() {
    let (mut world, pod) = World::running();
    world.roster = Roster { places: Some(0), ..Roster::default() };
    world.replicas = 0;
    world.heard = 0;
    world.roster.mark_scaled_away(&world.roster.excess(&world.pods));
    world.roster.add(InstanceId(2));
    for step in [Move::Write, Move::Reconcile, Move::Write, Move::Reconcile] {
        world.make(step);
    }
    assert_ne!(world.roster.members[0].pod.as_ref().unwrap().uid, pod.uid);
}

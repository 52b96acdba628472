//! These tests cover the rules together: growing, shrinking, freezing and prewarming.

use std::time::Duration;

use super::world::{World, id, service};
use crate::planner::InstanceState::{Draining, Ready, Starting};
use crate::planner::Usage;
use crate::planner::{Command, ServiceState};

const MOMENT: Duration = Duration::from_millis(100);
const ELASTIC: &str = "max_replicas = 10\nmax_concurrency = 10\nqueue_depth = 100\nrequest_timeout_seconds = \"unlimited\"";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Returns a world with this many requests, which go on until the test ends them.
fn loaded(more: &str, requests: usize) -> World {
    let mut world = World::asleep(&service("api", 1, "", &format!("{ELASTIC}\n{more}")));
    for _ in 0..requests {
        world.arrive("api");
    }
    world.deliver();
    world
}

fn wanted(world: &World) -> u32 {
    world.status("api").wanted
}

#[test]
fn waiting_requests_get_their_instances_at_once_and_the_windows_then_add_headroom() {
    let mut world = loaded("", 42);
    assert_eq!(world.in_state(Starting).len(), 5);
    world.run_smoothly(seconds(4));
    assert_eq!(world.in_state(Ready).len(), 6);
    assert_eq!(
        world.status("api").reason,
        "42.0 requests at once over 60 s, at 7.0 per instance, need 6"
    );
}

#[test]
fn when_load_ends_the_count_falls_to_one_and_only_the_idle_period_takes_it_to_none() {
    let mut world = loaded("", 56);
    world.run_smoothly(seconds(120));
    world.finish_in_flight();
    let counts = [2, 28, 40, 229, 2].map(|period| {
        world.run_smoothly(seconds(period));
        world.processes.len()
    });
    assert_eq!(counts, [8, 5, 1, 1, 0]);
}

#[test]
fn the_ceiling_caps_the_count_and_the_explanation_keeps_what_was_asked_for() {
    let world = loaded("", 200);
    let explanation = world.planner.explain(&id("api"), world.now).unwrap();
    let deciding: Vec<_> = explanation
        .advice
        .iter()
        .filter(|advice| advice.decides)
        .map(|advice| advice.instances)
        .collect();
    assert_eq!((world.starts, explanation.status.wanted, deciding), (10, 10, vec![20]));
}

#[test]
fn shrinking_takes_the_idle_instances_whichever_is_busy() {
    for busy in 0..3 {
        let mut world = loaded("stable_window_seconds = 4\ntarget_concurrency = 10", 30);
        world.run_smoothly(seconds(1));
        let survivor = world.in_state(Ready)[busy];
        let last = world
            .requests
            .iter()
            .find(|request| request.on.unwrap().0 == survivor)
            .unwrap()
            .clone();
        world.requests = vec![last];
        world.run_smoothly(seconds(20));
        assert_eq!(Vec::from_iter(world.processes.keys().copied()), [survivor]);
    }
}

#[test]
fn an_instance_that_must_go_while_busy_drains_and_comes_back_if_it_is_needed_again() {
    let mut world = loaded("stable_window_seconds = 4\ntarget_concurrency = 10", 20);
    world.run_smoothly(seconds(1));
    world.requests.dedup_by_key(|request| request.on);
    world.run_smoothly(seconds(20));
    assert_eq!(
        (world.in_state(Ready).len(), world.status("api").instances[1].state),
        (2, Draining)
    );
    for _ in 0..15 {
        world.arrive("api");
    }
    world.deliver();
    assert_eq!((world.held(), world.starts), (0, 2));
}

#[test]
fn a_new_controller_keeps_the_count_for_a_whole_window_however_little_load_it_sees() {
    let mut world = loaded("", 35);
    world.run_smoothly(seconds(100));
    world.requests.truncate(1);
    world.restart_controller();
    world.tick(seconds(4));
    world.run_smoothly(seconds(59));
    assert_eq!(world.processes.len(), 5);
    world.run_smoothly(seconds(10));
    assert_eq!(world.processes.len(), 1);
}

#[test]
fn the_highest_metric_wins_and_one_that_cannot_be_read_lets_the_count_grow_but_not_shrink() {
    let targets = "target_cpu_usage_milli = 100\ntarget_memory_usage_mib = 100\ndownscale_stabilization_seconds = 1";
    let usage = |cpu_milli, memory_mib| Some(Usage { cpu_milli, memory_mib });
    let mut world = loaded(targets, 1);
    world.usage = usage(Some(200.0), Some(300.0));
    world.run_smoothly(seconds(1));
    assert_eq!(wanted(&world), 3);

    for unreadable in [usage(None, Some(1.0)), usage(None, None), None] {
        world.usage = unreadable;
        world.run_smoothly(seconds(600));
        assert_eq!(wanted(&world), 3);
    }
    world.usage = usage(None, Some(200.0));
    world.run_smoothly(seconds(15));
    assert_eq!(wanted(&world), 6);
    world.usage = usage(Some(1.0), Some(1.0));
    // The next reading, and then two halvings.
    world.run_smoothly(seconds(15 + 4));
    assert_eq!(wanted(&world), 1);
}

#[test]
fn an_idle_instance_is_frozen_resumes_for_a_request_and_in_the_end_sleeps() {
    let mut world = World::asleep(&service("api", 1, "", "freeze_seconds = 5"));
    let is_frozen = |world: &World| world.processes.values().all(|process| process.is_frozen);
    for _ in 0..2 {
        world.arrive("api");
        world.run_smoothly(Duration::ZERO);
        assert_eq!((world.held(), world.starts), (0, 1));
        world.finish(0);
        world.wait(seconds(5) - MOMENT);
        assert!(!is_frozen(&world));
        world.wait(2 * MOMENT);
        assert!(is_frozen(&world));
    }
    world.run_smoothly(seconds(295));
    assert_eq!(world.status("api").state, ServiceState::Sleeping);
}

/// Sends one request every ten minutes, and returns how many found the service asleep.
fn visit(world: &mut World, times: usize) -> usize {
    let visit = |_| {
        world.arrive("api");
        let was_cold = world.held();
        world.run_smoothly(Duration::ZERO);
        world.finish(0);
        world.run_smoothly(seconds(600));
        was_cold
    };
    (0..times).map(visit).sum()
}

#[test]
fn prewarm_learns_a_rhythm_sleeps_early_wakes_in_time_and_remembers_across_a_restart() {
    let mut world = World::asleep(&service("api", 1, "", "prewarm = true"));
    assert_eq!((visit(&mut world, 11), visit(&mut world, 2)), (11, 0));

    world.arrive("api");
    world.finish(0);
    world.run_smoothly(seconds(31));
    assert_eq!(world.status("api").state, ServiceState::Sleeping);
    world.restart_controller();
    world.run_smoothly(seconds(560));
    assert_eq!(world.status("api").state, ServiceState::Sleeping);
    world.run_smoothly(seconds(9));
    assert_eq!(visit(&mut world, 1), 0);

    // The request that was expected does not come.
    world.run_smoothly(seconds(60));
    let starts = world.starts;
    world.run_smoothly(seconds(3000));
    assert_eq!((world.status("api").state, world.starts), (ServiceState::Sleeping, starts));
}

#[test]
fn an_operator_overrules_an_expectation() {
    let mut world = World::asleep(&service("api", 1, "", "prewarm = true"));
    visit(&mut world, 11);
    assert_eq!(world.status("api").state, ServiceState::Running);
    world.command("api", Command::Sleep).unwrap();
    world.run_smoothly(seconds(1));
    assert_eq!(world.status("api").state, ServiceState::Sleeping);
}

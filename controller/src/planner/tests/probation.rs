//! These tests cover how a release that has become ready earns trust, or loses it.

use std::time::Duration;

use super::world::{World, service};
use crate::planner::InstanceState::{Ready, Starting, Stopping};
use crate::planner::{Command, ServiceState};

const MOMENT: Duration = Duration::from_millis(100);
const PROBATION: Duration = Duration::from_secs(10);
const RECREATE: &str = "update_strategy = \"recreate\"";

/// Returns a world in which release 1 has served, and release 2 has just become ready.
fn on_probation(keys: &str) -> World {
    let mut world = World::new(&service("api", 1, keys, ""));
    world.run_smoothly(MOMENT);
    world.exchange("api", true);
    world.wait(Duration::from_secs(2));
    world.configure(&service("api", 2, keys, ""));
    world.run_smoothly(MOMENT);
    assert!(world.status("api").is_on_probation);
    world
}

/// Returns the release that a request is sent to.
fn serving(world: &mut World) -> String {
    world.arrive("api");
    world.run_smoothly(MOMENT);
    let (instance, _) = world.requests[0].on.unwrap();
    world.finish(0);
    format!("{:?}", world.processes[&instance].release.program)
        .replace(|c: char| !c.is_numeric(), "")
}

#[test]
fn a_release_that_dies_on_probation_gives_way_to_the_instance_that_stood_by() {
    let mut world = on_probation("");
    assert_eq!(serving(&mut world), "2");
    world.exit(world.in_state(Ready)[1]);
    assert_eq!((serving(&mut world), world.starts), ("1".into(), 2));
}

#[test]
fn a_release_that_only_fails_is_turned_down_and_one_that_ever_succeeds_is_trusted() {
    for (ever_succeeds, expected) in [(false, "1"), (true, "2")] {
        let mut world = on_probation("");
        world.exchange("api", false);
        world.exchange("api", ever_succeeds);
        world.exchange("api", false);
        world.run_smoothly(PROBATION + MOMENT);
        assert_eq!(world.versions(Ready), expected);
        assert!(!world.status("api").is_on_probation);
    }
}

#[test]
fn a_release_that_was_turned_down_is_tried_again_only_when_an_operator_asks() {
    let mut world = on_probation("");
    world.exit(world.in_state(Ready)[1]);
    world.run_smoothly(Duration::from_secs(400));
    world.restart_controller();
    world.run_smoothly(Duration::from_secs(400));
    assert_eq!((world.starts, world.status("api").state), (2, ServiceState::Failed));
    assert_eq!(serving(&mut world), "1");

    world.command("api", Command::Wake).unwrap();
    world.run_smoothly(PROBATION + MOMENT);
    assert_eq!(world.versions(Ready), "2");
}

#[test]
fn a_release_that_dies_after_its_probation_is_restarted_as_it_is() {
    let mut world = on_probation("");
    world.run_smoothly(PROBATION);
    world.exit(world.in_state(Ready)[0]);
    assert_eq!(serving(&mut world), "2");
}

#[test]
fn a_controller_that_restarts_during_a_probation_still_has_the_good_release() {
    let mut world = on_probation("");
    world.restart_controller();
    world.run_smoothly(MOMENT);
    world.exit(*world.in_state(Ready).last().unwrap());
    assert_eq!(serving(&mut world), "1");
}

#[test]
fn with_recreate_no_two_instances_exist_at_once_on_the_way_there_or_back() {
    let mut world = World::new(&service("api", 1, RECREATE, "min_replicas = 1"));
    world.run_smoothly(MOMENT);
    world.configure(&service("api", 2, RECREATE, "min_replicas = 1"));
    world.wait(Duration::from_secs(30));
    world.arrive("api");
    assert_eq!((world.versions(Stopping), world.processes.len(), world.held()), ("1".into(), 1, 1));

    world.exit(world.in_state(Stopping)[0]);
    world.become_ready(world.in_state(Starting)[0]);
    world.deliver();
    world.finish(0);
    world.become_unhealthy(world.in_state(Ready)[0]);
    world.wait(Duration::from_secs(30));
    assert_eq!((world.versions(Stopping), world.processes.len()), ("2".into(), 1));
    assert_eq!(serving(&mut world), "1");
}

#[test]
fn a_proof_sleeps_when_it_has_passed_unless_a_request_came_meanwhile() {
    for (is_visited, expected) in [(false, ServiceState::Sleeping), (true, ServiceState::Running)] {
        let mut world = World::asleep(&service("api", 1, "", ""));
        world.configure(&service("api", 2, "", ""));
        world.run_smoothly(Duration::from_secs(5));
        if is_visited {
            world.exchange("api", true);
        }
        world.run_smoothly(Duration::from_secs(6));
        let status = world.status("api");
        assert_eq!((status.state, status.pending_release), (expected, None));
    }
}

//! These tests cover proofs and rollouts.

use std::time::Duration;

use super::world::{World, service};
use crate::planner::InstanceState::{Ready, Starting};
use crate::planner::ServiceState;

const MOMENT: Duration = Duration::from_millis(100);
const THREE: &str = "min_replicas = 3\nmax_replicas = 3";

fn running(keys: &str, serverless: &str) -> World {
    let mut world = World::new(&service("api", 1, keys, serverless));
    world.run_smoothly(MOMENT);
    world
}

#[test]
fn a_release_proves_itself_once_and_the_pass_outlasts_the_controller() {
    let mut world = running("", "");
    assert_eq!(world.starts, 1);
    world.run_smoothly(Duration::from_secs(301));
    world.restart_controller();
    world.run_smoothly(MOMENT);
    assert_eq!((world.starts, world.status("api").state), (1, ServiceState::Sleeping));
}

#[test]
fn old_instances_leave_one_for_one_as_new_ones_become_ready() {
    let mut world = running("", THREE);
    world.configure(&service("api", 2, "", THREE));
    assert_eq!(world.versions(Starting), "2");
    for serving in ["112", "122", "1222"] {
        world.become_ready(world.in_state(Starting)[0]);
        world.deliver();
        assert_eq!(world.versions(Ready), serving);
    }
    // The last one stands by, out of routing, until the probation is over.
    assert_eq!(
        world.status("api").instances.iter().filter(|instance| instance.is_ready()).count(),
        3
    );
    world.wait(Duration::from_secs(10));
    assert_eq!(world.versions(Ready), "222");
}

#[test]
fn a_release_that_never_becomes_ready_displaces_nothing_and_the_good_one_is_still_restarted() {
    let mut world = running("", THREE);
    world.configure(&service("api", 2, "", THREE));
    world.wait(Duration::from_secs(120));
    assert_eq!(world.versions(Ready), "111");
    assert!(world.status("api").reason.contains("previous one stays in service"));
    world.exit(world.in_state(Ready)[0]);
    assert_eq!(world.versions(Starting), "1");
}

#[test]
fn going_back_to_the_good_release_just_ends_the_attempt() {
    let mut world = running("", "");
    world.configure(&service("api", 2, "", ""));
    world.configure(&service("api", 1, "", ""));
    world.run_smoothly(MOMENT);
    assert_eq!((world.versions(Ready), world.starts), ("1".into(), 2));
    assert_eq!(world.status("api").pending_release, None);
}

#[test]
fn going_back_in_the_middle_of_a_rollout_keeps_the_old_instances_that_are_left() {
    let mut world = running("", THREE);
    world.configure(&service("api", 2, "", THREE));
    world.become_ready(world.in_state(Starting)[0]);
    world.deliver();
    world.configure(&service("api", 1, "", THREE));
    world.run_smoothly(MOMENT);
    assert_eq!((world.versions(Ready), world.status("api").pending_release), ("111".into(), None));
}

#[test]
fn a_held_request_waits_for_the_new_release_and_falls_back_if_that_fails_or_hangs() {
    for hangs in [false, true] {
        let mut world = World::asleep(&service("api", 1, "", ""));
        world.configure(&service("api", 2, "", ""));
        world.arrive("api");
        world.wait(Duration::from_secs(29));
        assert_eq!(world.versions(Starting), "2");
        if hangs {
            world.wait(Duration::from_secs(1));
        } else {
            world.exit(world.in_state(Starting)[0]);
        }
        world.become_ready(*world.in_state(Starting).last().unwrap());
        world.deliver();
        assert_eq!((world.versions(Ready), world.held(), world.refused.len()), ("1".into(), 0, 0));
    }
}

#[test]
fn with_a_fixed_port_a_broken_release_interrupts_the_good_one_only_once() {
    let mut world = running("local_port = 3000", "min_replicas = 1");
    world.configure(&service("api", 2, "local_port = 3000", "min_replicas = 1"));
    world.deliver();
    world.exit(*world.processes.keys().next().unwrap());
    assert_eq!(world.versions(Starting), "2");
    world.exit(world.in_state(Starting)[0]);
    world.run_smoothly(Duration::from_secs(600));
    assert_eq!((world.versions(Ready), world.starts), ("1".into(), 3));
}

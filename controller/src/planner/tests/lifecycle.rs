//! These tests cover waking, sleeping, failing and taking turns.

use std::time::Duration;

use rouse_shared::link::Gate;

use super::world::{World, service};
use crate::planner::InstanceState::{Ready, Starting, Stopping};
use crate::planner::{Command, ServiceState};
use crate::planner::{CommandError, Note};

const MOMENT: Duration = Duration::from_millis(100);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn api(serverless: &str) -> String {
    service("api", 1, "", serverless)
}

/// Returns a world with one instance, which has just served a request.
fn awake(serverless: &str) -> World {
    let mut world = World::asleep(&api(serverless));
    world.arrive("api");
    world.run_smoothly(Duration::ZERO);
    world.finish(0);
    world
}

#[test]
fn a_request_starts_an_instance_and_is_served_without_any_time_passing() {
    let mut world = World::asleep(&api(""));
    world.arrive("api");
    world.deliver();
    assert_eq!(world.status("api").state, ServiceState::Waking);
    world.become_ready(world.in_state(Starting)[0]);
    world.deliver();
    assert_eq!((world.held(), world.requests.len(), world.starts), (0, 1, 1));
}

#[test]
fn the_idle_period_runs_from_the_end_of_the_last_request() {
    let mut world = awake("request_timeout_seconds = 1000");
    world.arrive("api");
    world.wait(seconds(900) + MOMENT);
    world.finish(0);
    world.wait(seconds(300) - MOMENT);
    assert_eq!(world.status("api").state, ServiceState::Running);
    world.run_smoothly(2 * MOMENT);
    assert_eq!(world.status("api").state, ServiceState::Sleeping);
}

#[test]
fn a_request_that_the_controller_had_not_heard_of_puts_a_draining_instance_back() {
    let mut world = awake("idle_seconds = 10");
    world.wait(seconds(10) - MOMENT);
    world.tick(MOMENT);
    world.arrive("api");
    world.wait(seconds(1));
    assert_eq!((world.in_state(Ready).len(), world.starts, world.status("api").wanted), (1, 1, 1));
}

#[test]
fn a_request_after_the_signal_gets_a_new_instance_once_the_only_one_has_gone() {
    let mut world = awake("idle_seconds = 10");
    world.wait(seconds(11));
    world.arrive("api");
    world.deliver();
    assert_eq!(
        (world.in_state(Stopping).len(), world.in_state(Starting).len(), world.held()),
        (1, 0, 1)
    );
    world.exit(world.in_state(Stopping)[0]);
    assert_eq!(world.in_state(Starting).len(), 1);
}

#[test]
fn an_instance_that_never_finishes_exiting_holds_up_the_next_only_for_its_grace() {
    let mut world = awake("idle_seconds = 10");
    world.wait(seconds(11));
    world.arrive("api");
    world.wait(seconds(15));
    assert_eq!((world.in_state(Stopping).len(), world.in_state(Starting).len()), (1, 1));
}

#[test]
fn without_a_proxy_silence_is_not_idleness() {
    let mut world = awake("idle_seconds = 10");
    world.wait(seconds(1));
    world.cut_link();
    world.tick(seconds(1000));
    world.wait(seconds(10) - MOMENT);
    assert_eq!(world.in_state(Ready).len(), 1);
    world.wait(2 * MOMENT);
    assert_eq!(world.in_state(Stopping).len(), 1);
}

#[test]
fn failed_starts_back_off_up_to_half_a_minute_and_traffic_does_not_hurry_them() {
    let mut world = World::new(&api(""));
    let mut pauses = Vec::new();
    for _ in 0..8 {
        world.exit(world.in_state(Starting)[0]);
        let failed = world.now;
        while world.in_state(Starting).is_empty() {
            world.deliver();
            world.arrive("api");
            world.wait(MOMENT);
        }
        pauses.push((world.now - failed).as_secs_f64());
    }
    assert_eq!(pauses, [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0]);
    assert!(world.refused.iter().all(|gate| *gate == Gate::NoGoodRelease) && world.held() == 0);
}

#[test]
fn one_crash_is_made_good_at_once_but_a_crash_loop_backs_off_and_ends_with_the_idle_period() {
    let mut world = awake("idle_seconds = 20");
    world.exit(world.in_state(Ready)[0]);
    assert_eq!(world.in_state(Starting).len(), 1);
    for _ in 0..600 {
        world.run_smoothly(MOMENT);
        for instance in world.in_state(Ready) {
            world.exit(instance);
        }
    }
    assert!((5..=8).contains(&world.starts), "{}", world.starts);
    assert_eq!((world.status("api").state, world.status("api").wanted), (ServiceState::Failed, 0));
}

#[test]
fn a_start_that_never_ends_gives_up_its_turn_and_is_then_given_up() {
    let hung = service("a", 1, "", "startup_timeout_seconds = 5");
    let mut world = World::new(&(hung + &service("b", 1, "", "[limits]\nmax_starts = 1")));
    world.wait(seconds(5) - MOMENT);
    assert_eq!(world.starts, 1);
    world.wait(MOMENT);
    assert_eq!(world.starts, 2);
    world.wait(seconds(30));
    assert_eq!(world.in_state(Stopping).len(), 1);
    assert!(world.status("a").reason.contains("not ready after 35 s"));
}

#[test]
fn services_that_keep_failing_leave_a_turn_free_for_a_request() {
    let mut world = World::asleep(&service("good", 1, "", ""));
    world.configure(&["good", "x", "y"].map(|name| service(name, 1, "", "")).concat());
    for instance in world.in_state(Starting) {
        world.exit(instance);
    }
    world.wait(seconds(2));
    assert_eq!(world.in_state(Starting).len(), 1);
    world.arrive("good");
    world.deliver();
    assert_eq!(world.status("good").instances.len(), 1);
}

#[test]
fn a_manual_stop_beats_the_minimum_and_outlasts_the_controller() {
    let mut world = World::new(&api("min_replicas = 2\nmax_replicas = 2"));
    world.run_smoothly(seconds(1000));
    assert_eq!(world.in_state(Ready).len(), 2);
    assert_eq!(world.command("api", Command::Sleep), Err(CommandError::HasMinimum));

    world.command("api", Command::Stop).unwrap();
    world.restart_controller();
    world.run_smoothly(seconds(1));
    world.arrive("api");
    assert_eq!((world.processes.len(), &world.refused[..]), (0, &[Gate::Stopped][..]));

    world.command("api", Command::Resume).unwrap();
    world.run_smoothly(MOMENT);
    assert_eq!(world.in_state(Ready).len(), 2);
}

#[test]
fn a_late_report_on_a_removed_service_does_not_speak_for_its_successor() {
    let mut world = awake("");
    world.command("api", Command::Sleep).unwrap();
    world.run_smoothly(seconds(1));
    world.configure("");
    world.deliver_down();
    world.configure(&api(""));
    world.become_ready(world.in_state(Starting)[0]);
    world.command("api", Command::Stop).unwrap();
    world.deliver_up();
    assert_eq!(world.in_state(Stopping), []);
    world.deliver();
    assert_eq!(world.in_state(Stopping).len(), 1);
}

#[test]
fn a_service_that_was_removed_while_no_controller_ran_is_drained() {
    let mut world = awake("");
    world.arrive("api");
    world.configure("");
    world.restart_controller();
    world.run_smoothly(seconds(30));
    assert_eq!(world.processes.len(), 1);
    world.finish(0);
    world.run_smoothly(MOMENT);
    assert!(world.processes.is_empty() && world.planner.statuses(world.now).next().is_none());
    assert!(!world.notes.iter().any(|note| matches!(note, Note::DrainLimit(_))));
}

//! These tests cover what keeps a service awake besides its requests.

use std::time::Duration;

use super::world::{World, id, service};
use crate::planner::InstanceState::Ready;
use crate::planner::{Command, CommandError, Event, Usage};

const SECOND: Duration = Duration::from_secs(1);

fn awake(text: &str) -> World {
    let mut world = World::asleep(text);
    world.command("api", Command::Wake).unwrap();
    world.run_smoothly(SECOND);
    world
}

fn using(cpu_milli: f64) -> Option<Usage> {
    Some(Usage { cpu_milli: Some(cpu_milli), memory_mib: None })
}

#[test]
fn cpu_above_the_limit_keeps_a_service_awake_through_pauses_shorter_than_its_idle_period() {
    let mut world = awake(&service("api", 1, "", "idle_seconds = 20\nbusy_cpu_milli = 100"));
    for _ in 0..5 {
        world.usage = using(3.0);
        world.run_smoothly(9 * SECOND);
        world.usage = using(150.0);
        world.run_smoothly(6 * SECOND);
    }
    assert_eq!(
        (&*world.status("api").reason, world.starts),
        ("it uses 150 millicores, and busy_cpu_milli is 100", 1)
    );
    world.usage = using(100.0);
    world.run_smoothly(21 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn a_service_whose_cpu_is_never_reported_sleeps_in_the_end() {
    let mut world = awake(&service("api", 1, "", "idle_seconds = 5\nbusy_cpu_milli = 100"));
    world.run_smoothly(60 * SECOND);
    assert_eq!(world.names(Ready), "api");
    world.run_smoothly(61 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn a_member_that_says_it_is_busy_keeps_its_group_and_its_dependency_awake() {
    let text = service("api", 1, "group = \"all\"", "idle_seconds = 10")
        + &service(
            "worker",
            1,
            "group = \"all\"\ndepends_on = [\"db\"]",
            "idle_seconds = 2\nbusy_check = \"/busy\"",
        )
        + &service("db", 1, "", "idle_seconds = 2");
    let mut world = awake(&text);
    world.run_smoothly(5 * SECOND);
    world.busy = vec![id("worker")];
    world.run_smoothly(100 * SECOND);
    assert_eq!((world.names(Ready), world.starts), ("api db worker".into(), 3));
    assert_eq!(world.status("api").kept_awake_by, [id("worker")]);
    world.busy.clear();
    world.run_smoothly(2 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn a_service_is_awake_within_its_hours_and_is_woken_by_a_request_outside_them() {
    // The world begins at midnight in UTC, which is 05:30 in this zone.
    let hours = "idle_seconds = 10\nawake_hours = [\"05:40-06:00\"]\ntime_zone = \"Asia/Kolkata\"";
    let mut world = World::asleep(&service("api", 1, "", hours));
    let mut is_awake_after = |seconds: u32| {
        world.tick((seconds - 1) * SECOND);
        world.run_smoothly(SECOND);
        !world.processes.is_empty()
    };
    assert_eq!([597, 2, 1198, 2].map(&mut is_awake_after), [false, true, true, false]);
    world.arrive("api");
    world.run_smoothly(SECOND);
    world.finish_in_flight();
    world.run_smoothly(11 * SECOND);
    assert_eq!((world.processes.len(), world.starts), (0, 2));

    world.planner.handle(Event::ClockSet(world.now - 700 * SECOND), world.now);
    world.run_smoothly(SECOND);
    assert_eq!(world.status("api").reason, "kept awake by awake_hours");
    assert_eq!(world.command("api", Command::Sleep), Err(CommandError::WithinHours));
}

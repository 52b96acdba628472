//! These tests cover instances that someone else also starts, stops and uses, and a platform that is away.

use std::time::Duration;

use rouse_shared::name::InstanceId;

use super::world::{Process, World, id};
use crate::planner::InstanceState::{Ready, Starting};
use crate::planner::{Adopted, Event, Observation, ServiceState};

const SECOND: Duration = Duration::from_secs(1);

/// Returns a world of `web` and `db`, which are one group.
fn group(serverless: &str) -> World {
    let service = |name| {
        format!(
            "[services.{name}]\ncontainer = \"{name}\"\ngroup = \"all\"\n[services.{name}.serverless]\nidle_seconds = 10\n{serverless}\n"
        )
    };
    World::asleep(&format!("server.platform = \"docker\"\n{}{}", service("web"), service("db")))
}

impl World {
    fn start_by_hand(&mut self, name: &str) {
        let (service, instance) = (id(name), InstanceId(u64::MAX));
        let release = self.status(name).spec.release.clone();
        let appeared = Adopted {
            service: service.clone(),
            instance,
            release: release.id(),
            state: Starting,
            address: Some(([127, 0, 0, 1], 1).into()),
            http2: false,
            pid: None,
            host_port: None,
        };
        self.processes
            .insert(instance, Process { service, release, state: Starting, is_frozen: false });
        self.send(Event::Appeared(appeared));
        self.run_smoothly(SECOND);
    }
}

#[test]
fn what_someone_else_starts_wakes_no_other_member_and_sleeps_after_its_idle_period() {
    let mut world = group("");
    world.start_by_hand("db");
    world.run_smoothly(8 * SECOND);
    assert_eq!((world.names(Ready), world.starts), ("db".into(), 0));
    world.run_smoothly(3 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn what_someone_else_stops_has_not_failed_and_stays_down_until_a_request_comes() {
    let mut world = group("");
    world.start_by_hand("web");
    let instance = world.instance_of("web");
    world.processes.clear();
    for observation in [Observation::TakenDown, Observation::Gone] {
        world.send(Event::Observed(id("web"), instance, observation));
    }
    world.run_smoothly(SECOND);
    let status = world.status("web");
    assert_eq!(
        (status.state, status.last_failure.is_some(), world.starts),
        (ServiceState::Sleeping, false, 0)
    );
    world.arrive("web");
    world.run_smoothly(SECOND);
    assert_eq!(world.names(Ready), "db web");
}

#[test]
fn a_service_in_direct_use_is_neither_frozen_nor_stopped_until_an_idle_period_after_that() {
    let mut world = group("freeze_seconds = 2");
    world.start_by_hand("db");
    world.send(Event::InUse(id("db"), Some("the container backup".into())));
    world.run_smoothly(60 * SECOND);
    assert!(world.status("db").reason.starts_with("the container backup depends on it"));
    assert!(world.processes.values().all(|process| !process.is_frozen) && world.starts == 0);
    world.send(Event::InUse(id("db"), None));
    world.run_smoothly(9 * SECOND);
    assert_eq!(world.processes.len(), 1);
    world.run_smoothly(2 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn nothing_is_frozen_or_stopped_while_the_platform_is_away() {
    let mut world = group("freeze_seconds = 2");
    world.start_by_hand("web");
    world.send(Event::PlatformAway(true));
    world.run_smoothly(60 * SECOND);
    world.arrive("web");
    assert_eq!(world.held(), 0);
    world.finish_in_flight();
    world.run_smoothly(60 * SECOND);
    world.send(Event::PlatformAway(false));
    world.run_smoothly(SECOND);
    assert!(world.processes.is_empty());
}

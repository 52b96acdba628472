//! These tests cover dependencies and groups.

use std::time::{Duration, Instant};

use rouse_shared::link::Gate;

use super::world::{World, id, service};
use crate::planner::InstanceState::{Ready, Starting, Stopping};
use crate::planner::{
    Allowance, Command, CommandError, Event, Note, Observation, Obstacle, ServiceState, StackWake,
};

const SECOND: Duration = Duration::from_secs(1);
const SHOP: [(&str, &str); 3] =
    [("web", "depends_on = [\"db\", \"cache\"]"), ("db", ""), ("cache", "")];
const GROUP: [(&str, &str); 3] =
    [("a", "group = \"all\""), ("b", "group = \"all\""), ("c", "group = \"all\"")];
const SPLIT: &str = "[[routes]]\nhosts = [\"shop.test\"]\nservices = { a = 9, b = 1 }\n";

fn file(services: &[(&str, &str)]) -> String {
    let services = services.iter().map(|(name, keys)| service(name, 1, keys, "idle_seconds = 10"));
    format!("limits.max_starts = 1\n{}", services.collect::<String>())
}

impl World {
    fn call(&mut self, name: &str) {
        self.arrive(name);
        self.deliver();
    }

    /// Sends a request, and sees it through.
    fn visit(&mut self, name: &str) {
        self.arrive(name);
        self.run_smoothly(SECOND / 5);
        self.finish_in_flight();
        assert_eq!(self.held(), 0);
    }

    fn finish_start(&mut self, name: &str) {
        self.become_ready(self.instance_of(name));
        self.deliver();
    }

    fn end(&mut self, name: &str) {
        self.exit(self.instance_of(name));
        self.deliver();
    }

    fn obstruct(&mut self, name: &str, obstacle: Option<Obstacle>) {
        let observation = Observation::Obstructed(obstacle);
        self.send(Event::Observed(id(name), self.instance_of(name), observation));
    }

    /// Returns, for each service that has woken since the last call, when its stack began to.
    fn take_stack_wakes(&mut self) -> Vec<Instant> {
        let began = |note| match note {
            Note::Waking { with: Some(StackWake { began, .. }), .. } => Some(began),
            _ => None,
        };
        self.notes.drain(..).filter_map(began).collect()
    }
}

#[test]
fn dependencies_start_together_under_one_turn_and_their_dependent_when_the_last_is_ready() {
    let mut world = World::asleep(&file(&[&SHOP[..], &[("other", "")]].concat()));
    world.call("web");
    world.call("other");
    assert_eq!(world.names(Starting), "cache db");
    world.finish_start("db");
    assert_eq!(world.names(Starting), "cache");
    assert_eq!(world.status("web").reason, "waiting for its dependency test/cache");
    world.finish_start("cache");
    assert_eq!(world.names(Starting), "web");
    world.finish_start("web");
    assert_eq!(world.names(Starting), "other");
    assert_eq!(world.status("db").reason, "kept awake by test/web, which depends on it");
}

#[test]
fn a_shared_dependency_stops_only_when_its_last_dependent_has_exited() {
    let mut world = World::asleep(&file(&[
        ("a", "depends_on = [\"db\"]"),
        ("b", "depends_on = [\"db\"]"),
        ("db", ""),
    ]));
    world.visit("a");
    world.run_smoothly(5 * SECOND);
    world.visit("b");
    assert_eq!(world.status("db").kept_awake_by, [id("a"), id("b")]);
    world.run_smoothly(7 * SECOND);
    assert_eq!(world.names(Ready), "b db");
    world.wait(60 * SECOND);
    assert_eq!((world.names(Stopping), world.names(Ready)), ("b".into(), "db".into()));
    world.end("b");
    assert_eq!((world.names(Stopping), world.starts), ("db".into(), 3));
}

#[test]
fn when_a_dependency_fails_its_name_is_given_and_nothing_of_the_stack_stays_up() {
    let mut world =
        World::asleep(&file(&[&SHOP[..], &[("front", "depends_on = [\"web\"]")]].concat()));
    world.call("front");
    world.finish_start("cache");
    world.end("db");
    assert_eq!(
        (&world.refused[..], &world.snapshot("front").dependency),
        (&[Gate::StartFailed][..], &Some(id("db")))
    );
    world.run_smoothly(60 * SECOND);
    assert_eq!((world.processes.len(), world.starts), (0, 2));
    let status = world.status("front");
    assert_eq!(
        (status.state, &*status.reason),
        (ServiceState::Failed, "its dependency test/db has failed")
    );

    world.visit("front");
    assert_eq!(world.names(Ready), "cache db front web");
}

#[test]
fn an_operators_wake_tries_a_failed_dependency_again_without_waiting_out_its_pause() {
    let mut world = World::asleep(&file(&SHOP));
    world.call("web");
    world.end("db");
    assert_eq!(world.snapshot("web").gate, Gate::StartFailed);
    world.command("web", Command::Wake).unwrap();
    assert_eq!(world.status("web").state, ServiceState::Waking);
    world.run_smoothly(SECOND / 5);
    assert_eq!(world.names(Ready), "cache db web");
}

#[test]
fn a_minimum_retries_a_failing_dependency_without_waking_the_others_each_time() {
    let text = file(&SHOP[1..]);
    let mut world = World::asleep(&text);
    world.configure(&(text + &service("web", 1, SHOP[0].1, "min_replicas = 1")));
    world.deliver();
    world.finish_start("cache");
    world.end("db");
    world.end("cache");
    for _ in 0..5 {
        world.wait(31 * SECOND);
        assert_eq!((world.names(Starting), world.processes.len()), ("db".into(), 1));
        world.end("db");
    }
    world.run_smoothly(31 * SECOND);
    assert_eq!(world.names(Ready), "cache db web");
}

#[test]
fn a_dependent_that_serves_outlasts_the_crash_of_its_dependency_which_comes_back() {
    let mut world = World::asleep(&file(&SHOP));
    world.visit("web");
    world.end("db");
    world.end("db");
    assert_eq!((world.names(Ready), world.snapshot("web").gate), ("cache web".into(), Gate::Open));
    world.run_smoothly(2 * SECOND);
    assert_eq!(world.names(Ready), "cache db web");
}

#[test]
fn stopping_a_dependency_stops_its_dependents_first() {
    let mut world = World::asleep(&file(&SHOP));
    world.visit("web");
    assert_eq!(world.command("db", Command::Sleep), Err(CommandError::HasDependent(id("web"))));
    world.command("db", Command::Stop).unwrap();
    world.wait(SECOND);
    assert_eq!((world.names(Stopping), world.snapshot("db").gate), ("web".into(), Gate::Open));
    assert_eq!(world.status("web").reason, "its dependency test/db is stopped");
    world.end("web");
    assert_eq!(
        (world.names(Stopping), world.snapshot("db").gate),
        ("cache db".into(), Gate::Stopped)
    );
    world.command("db", Command::Resume).unwrap();
    world.run_smoothly(SECOND);
    world.visit("web");
}

#[test]
fn a_stack_that_is_removed_goes_in_order() {
    let mut world = World::asleep(&file(&SHOP));
    world.visit("web");
    world.configure("");
    world.wait(SECOND);
    assert!(world.names(Stopping) == "web" && world.snapshot("db").ports.len() == 1);
    world.run_smoothly(SECOND);
    assert_eq!((world.processes.len(), world.planner.statuses(world.now).count()), (0, 0));
}

#[test]
fn a_wake_is_seen_through_a_slow_dependency_when_its_caller_has_left() {
    let mut world = World::asleep(&file(&SHOP));
    world.call("web");
    world.finish(0);
    world.wait(30 * SECOND);
    world.run_smoothly(SECOND);
    assert_eq!((world.names(Ready), world.starts), ("cache db web".into(), 3));
}

/// Wakes the shop, and calls `interrupt` while the dependencies are starting.
fn assert_is_one_wake(interrupt: impl FnOnce(&mut World)) {
    let mut world = World::asleep(&file(&SHOP));
    world.take_stack_wakes();
    let began = world.now;
    world.call("web");
    world.wait(SECOND);
    interrupt(&mut world);
    world.run_smoothly(SECOND);
    assert_eq!(world.take_stack_wakes(), [began; 3]);
}

#[test]
fn a_stacks_wake_goes_on_while_its_instances_wait_for_a_node() {
    assert_is_one_wake(|world| {
        for obstacle in [Some(Obstacle::transient("cannot be scheduled")), None] {
            world.obstruct("db", obstacle.clone());
            world.obstruct("cache", obstacle);
            world.wait(SECOND);
        }
    });
}

#[test]
fn a_stacks_wake_goes_on_while_its_room_is_undecided() {
    assert_is_one_wake(|world| {
        let without_verdict = Allowance {
            ceiling: 1,
            is_refused: false,
            is_too_large: false,
            displaced: Vec::new(),
            stacks: Some(Default::default()),
        };
        world.send(Event::Allowed(id("web"), Some(without_verdict)));
        world.run_smoothly(SECOND);
        assert_eq!(world.names(Ready), "cache db");
        world.send(Event::Allowed(id("web"), None));
    });
}

#[test]
fn a_stacks_wake_goes_on_through_a_reload_that_adds_another_stack() {
    assert_is_one_wake(|world| {
        let suspended = "group = \"other\"\nsuspended = true";
        world.configure(&file(&[&SHOP[..], &[("a", suspended), ("b", suspended)]].concat()));
    });
}

#[test]
fn a_dependency_that_comes_back_after_a_crash_begins_a_new_wake() {
    let mut world = World::asleep(&file(&SHOP));
    world.visit("web");
    world.take_stack_wakes();
    world.wait(SECOND);
    let crashed = world.now;
    world.end("db");
    world.run_smoothly(2 * SECOND);
    assert!(matches!(world.take_stack_wakes()[..], [began] if began >= crashed));
}

#[test]
fn a_group_starts_at_one_moment_and_sleeps_when_its_last_member_is_idle() {
    let mut world = World::asleep(&file(&GROUP));
    world.call("b");
    assert_eq!(world.names(Starting), "a b c");
    world.visit("b");
    world.run_smoothly(8 * SECOND);
    world.visit("c");
    let generation = world.snapshot("b").generation;
    world.run_smoothly(9 * SECOND);
    assert_eq!((world.names(Ready), world.snapshot("b").generation), ("a b c".into(), generation));
    assert_eq!(world.status("a").kept_awake_by, [id("c")]);
    world.wait(2 * SECOND);
    assert_eq!(world.names(Stopping), "a b c");
}

#[test]
fn a_call_from_a_member_that_is_shutting_down_does_not_wake_the_group_again() {
    let mut world = World::asleep(&file(&GROUP));
    world.visit("a");
    world.command("a", Command::Sleep).unwrap();
    world.wait(SECOND);
    world.end("b");
    world.call("b");
    world.finish_start("b");
    world.finish_in_flight();
    world.run_smoothly(2 * SECOND);
    assert_eq!(world.names(Ready), "b");

    world.visit("b");
    world.run_smoothly(SECOND);
    assert_eq!(world.names(Ready), "a b c");
}

#[test]
fn the_sides_of_a_split_wake_their_group_but_sleep_on_their_own_share() {
    let mut world = World::asleep(&(file(&GROUP) + SPLIT));
    world.visit("c");
    assert_eq!(world.names(Ready), "c");
    world.run_smoothly(60 * SECOND);
    world.call("a");
    assert_eq!(world.names(Starting), "a c");
    world.visit("a");
    world.run_smoothly(8 * SECOND);
    world.visit("b");
    world.run_smoothly(4 * SECOND);
    assert_eq!(world.names(Ready), "b c");
    assert_eq!(world.status("c").kept_awake_by, [id("b")]);
    world.run_smoothly(10 * SECOND);
    assert!(world.processes.is_empty());
}

#[test]
fn a_member_follows_its_group_again_when_a_service_outside_it_no_longer_splits_with_it() {
    let services = file(&[("a", ""), GROUP[1], GROUP[2]]);
    let mut world = World::asleep(&services);
    let plain = world.planner.spec(&id("a")).unwrap().clone();
    let mut splitting = plain.clone();
    splitting.routes[0].services = [(id("a"), 1), (id("b"), 1)].into();
    for ending in [Event::Added(plain.into()), Event::Removed(id("a"))] {
        world.planner.handle(Event::Added(splitting.clone().into()), world.now);
        world.run_smoothly(60 * SECOND);
        world.visit("c");
        assert_eq!(world.names(Ready), "c");
        world.planner.handle(ending, world.now);
        world.run_smoothly(SECOND);
        assert_eq!(world.names(Ready), "b c");
    }
}

#[test]
fn proving_one_member_leaves_the_others_asleep() {
    let mut world = World::asleep(&file(&GROUP));
    world.configure(&file(&GROUP).replacen("v1", "v2", 1));
    world.run_smoothly(SECOND);
    assert_eq!(world.names(Ready), "a");
}

//! These tests cover what holds after any order of events.
//!
//! The model platform checks at every signal that no request is on the instance or could be sent
//! to it. After the events, the world turns kind, and every held request must get its answer.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::world::{World, service};
use crate::planner::{Command, InstanceState, ServiceState};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// A new planner that hears from no proxy for five seconds takes it that there is none.
const LONGEST_OUTAGE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
enum Step {
    Arrive(&'static str),
    Finish(Index),
    DeliverDown,
    DeliverUp,
    Deliver,
    BecomeReady(Index),
    FinishStopping(Index),
    Crash(Index),
    BecomeUnhealthy(Index),
    Tick(u64),
    Wait(u64),
    Command(&'static str, Command),
    Configure(String),
    CutLink,
    Connect,
    RestartController,
}

fn configuration() -> impl Strategy<Value = String> {
    let one = |name: &'static str, port: u16| {
        (0..8u32, 1..3u32, 0..6u32, 1..4u32, any::<bool>()).prop_map(move |(kind, version, least, most, tight)| {
            let (keys, most) = if kind < 2 { (format!("local_port = {port}"), 1) } else { (String::new(), most) };
            let serverless = format!(
                "min_replicas = {}\nmax_replicas = {most}\nmax_concurrency = {}\nqueue_depth = 2\n\
                 idle_seconds = 2\nstartup_timeout_seconds = 6\nrequest_timeout_seconds = 20\n\
                 stable_window_seconds = 4\nfreeze_seconds = {}",
                least.saturating_sub(3).min(most),
                if tight { 1 } else { 3 },
                f64::from(kind % 3) / 2.0,
            );
            if kind == 7 { String::new() } else { service(name, version, &keys, &serverless) }
        })
    };
    (one("a", 3001), one("b", 3002), one("c", 3003), 1..3u32)
        .prop_map(|(a, b, c, starts)| format!("{a}{b}{c}[limits]\nmax_starts = {starts}"))
}

fn step() -> impl Strategy<Value = Step> {
    let commands =
        vec![Command::Stop, Command::Resume, Command::Resume, Command::Wake, Command::Sleep];
    prop_oneof![
        8 => select(&NAMES[..]).prop_map(Step::Arrive),
        5 => any::<Index>().prop_map(Step::Finish),
        5 => Just(Step::DeliverDown),
        5 => Just(Step::DeliverUp),
        3 => Just(Step::Deliver),
        7 => any::<Index>().prop_map(Step::BecomeReady),
        3 => any::<Index>().prop_map(Step::FinishStopping),
        1 => any::<Index>().prop_map(Step::Crash),
        1 => any::<Index>().prop_map(Step::BecomeUnhealthy),
        4 => (1..2500u64).prop_map(Step::Tick),
        1 => (1..40_000u64).prop_map(Step::Wait),
        3 => (select(&NAMES[..]), select(commands)).prop_map(|(name, command)| Step::Command(name, command)),
        1 => configuration().prop_map(Step::Configure),
        1 => Just(Step::CutLink),
        2 => Just(Step::Connect),
        1 => Just(Step::RestartController),
    ]
}

fn take(world: &mut World, step: Step, outage: &mut Duration) {
    let pick = |index: Index, among: Vec<_>| (!among.is_empty()).then(|| *index.get(&among));
    let mut on = |index, state, act: fn(&mut World, _)| {
        pick(index, world.in_state(state)).map(|instance| act(world, instance))
    };
    match step {
        Step::BecomeReady(index) => {
            on(index, InstanceState::Starting, World::become_ready);
        }
        Step::FinishStopping(index) => {
            on(index, InstanceState::Stopping, World::exit);
        }
        Step::BecomeUnhealthy(index) => {
            on(index, InstanceState::Ready, World::become_unhealthy);
        }
        Step::Crash(index) => {
            if let Some(instance) = pick(index, world.processes.keys().copied().collect()) {
                world.exit(instance);
            }
        }
        Step::Arrive(name) => world.arrive(name),
        Step::Finish(_) if world.requests.is_empty() => {}
        Step::Finish(index) => world.finish(index.index(world.requests.len())),
        Step::DeliverDown => {
            world.deliver_down();
        }
        Step::DeliverUp => {
            world.deliver_up();
        }
        Step::Deliver => world.deliver(),
        Step::Tick(ms) => {
            let period = Duration::from_millis(ms);
            *outage += period;
            if *outage > LONGEST_OUTAGE {
                world.deliver();
                *outage = period;
            }
            world.tick(period);
        }
        Step::Wait(ms) => world.wait(Duration::from_millis(ms)),
        Step::Command(name, command) => {
            let _ = world.command(name, command);
        }
        Step::Configure(text) => world.configure(&text),
        Step::CutLink => world.cut_link(),
        Step::Connect => world.connect(),
        Step::RestartController => world.restart_controller(),
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Config::default() })]

    #[test]
    fn no_order_of_events_stops_an_instance_under_a_request_or_strands_a_held_one(
        first in configuration(),
        steps in vec(step(), 0..200),
    ) {
        let mut world = World::new(&first);
        let mut outage = Duration::ZERO;
        for step in steps {
            take(&mut world, step, &mut outage);
        }

        // Model requests wait for ever, so only the planner can end a hold. It gets one back-off.
        for _ in 0..32 {
            world.run_smoothly(Duration::from_secs(1));
            world.finish_in_flight();
        }
        prop_assert_eq!(world.held(), 0);

        // A release that has failed its probation waits for an operator, and then has another.
        for name in NAMES {
            let _ = world.command(name, Command::Wake);
        }
        world.run_smoothly(Duration::from_secs(20));
        for service in world.planner.statuses(world.now) {
            let minimum = service.spec.scaling.min_replicas;
            let expected = if service.state == ServiceState::Stopped { 0 } else { minimum };
            prop_assert_eq!(service.instances.len(), expected as usize, "{:#?}", service);
        }
        let starts = world.starts;
        world.run_smoothly(Duration::from_secs(40));
        prop_assert_eq!(world.starts, starts);
    }
}

//! These tests cover the broker's answers to what only a shared cluster does: lost races and
//! refused claims.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_shared::config::Release;
use rouse_shared::function::Function;
use rouse_shared::name::InstanceId;

use super::*;
use crate::planner::{Action, Event};

const INSTANCE: InstanceId = InstanceId(100);

pub fn function(tenant: &str) -> Arc<Function> {
    let json = serde_json::json!({ "namespace": "a", "deployment": "b", "tenant": tenant, "scale": { "max_instances": 1 } });
    Function::parse(json.to_string().as_bytes()).unwrap().into()
}

/// Returns a broker that wants one instance of a pool whose members 1 to 9 are ranked in that
/// order.
fn broker(now: Instant) -> Broker {
    let mut broker = Broker::default();
    broker.on_report(PoolReport::Added("a/b".into()), now);
    for rank in 1..=9 {
        broker.on_report(
            PoolReport::Offered { pool: "a/b".into(), member: InstanceId(rank), rank },
            now,
        );
    }
    let release = Arc::new(Release::of_function((*function("t")).clone()));
    assert_eq!(broker.on_action(Action::Start(function("t").id(), INSTANCE, release), now), None);
    broker
}

fn claim(member: u64) -> PoolCommand {
    PoolCommand::Claim(InstanceId(member), function("t"))
}

fn observations(broker: &mut Broker, now: Instant) -> Vec<String> {
    let name = |event| match event {
        Event::Observed(_, INSTANCE, seen) => {
            format!("{seen:?}").split(['(', ' ']).next().unwrap().to_owned()
        }
        other => format!("{other:?}"),
    };
    broker.take_events(now).into_iter().map(name).collect()
}

#[test]
fn lost_races_cost_no_attempt_and_release_nothing() {
    let now = Instant::now();
    let mut broker = broker(now);
    for member in (1..=9).rev() {
        assert_eq!(broker.take_commands(now), [claim(member)]);
        broker.on_report(PoolReport::Claimed(InstanceId(member), ClaimOutcome::Lost), now);
    }
    assert_eq!(broker.take_commands(now), []);
    assert_eq!(observations(&mut broker, now), ["Obstructed"]);
}

#[test]
fn each_member_that_fails_is_released_and_the_sixth_fails_the_instance() {
    let now = Instant::now();
    let mut broker = broker(now);
    let mut commands = broker.take_commands(now);
    for member in (4..=9).rev() {
        assert_eq!(commands.last(), Some(&claim(member)));
        broker.on_report(
            PoolReport::Claimed(InstanceId(member), ClaimOutcome::Failed("no".into())),
            now,
        );
        commands = broker.take_commands(now);
        assert_eq!(commands[0], PoolCommand::Release(InstanceId(member)));
    }
    assert_eq!(commands.len(), 1);
    assert_eq!(observations(&mut broker, now), ["Exited", "Gone"]);
}

#[test]
fn a_blocked_claim_pauses_the_pool_for_as_long_as_it_says() {
    let now = Instant::now();
    let mut broker = broker(now);
    broker.take_commands(now);
    let retry_in = Duration::from_secs(5);
    let blockage = Blockage { cause: "no".into(), obstacle: Obstacle::fatal("no"), retry_in };
    broker.on_report(PoolReport::Claimed(InstanceId(9), ClaimOutcome::Blocked(blockage)), now);
    assert_eq!(broker.take_commands(now), []);
    assert_eq!(broker.next_deadline(), Some(now + retry_in));
    assert_eq!(broker.take_commands(now + retry_in), [claim(8)]);
}

#[test]
fn a_member_whose_instance_was_stopped_during_its_claim_is_released_and_never_serves() {
    let now = Instant::now();
    let mut broker = broker(now);
    broker.take_commands(now);
    broker.on_action(Action::Stop(INSTANCE), now);
    let address = ([127, 0, 0, 1], 1).into();
    let assignment = Assignment {
        address,
        known_as: InstanceId(9),
        pid: None,
        placement: None,
        container: None,
    };
    broker.on_report(PoolReport::Claimed(InstanceId(9), ClaimOutcome::Assigned(assignment)), now);
    assert_eq!(broker.take_commands(now), [PoolCommand::Release(InstanceId(9))]);
    assert_eq!(observations(&mut broker, now), ["Gone"]);
}

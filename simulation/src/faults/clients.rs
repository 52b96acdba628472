//! These are clients that send bursts of numbered requests, and never send one again.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use rouse_loadtest::faults::{Call, CallOutcome, POOL, Target};
use rouse_proxy::headless::Destination;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Run, SERVICES};
use crate::gateway::Response;
use crate::program::Work;

/// This is beyond every deadline and the longest pause together.
const HUNG_AFTER: Duration = Duration::from_secs(120);
/// With nothing left to excuse a failure, each client sends this many more bursts.
const CALM_BURSTS: u32 = 2;

/// Returns each client's target. The first service has more clients than slots.
pub fn targets() -> impl Iterator<Item = Target> {
    let service = |number| Target::Service(format!("s{number}"));
    let tenant = |(name, is_oneshot): (&str, bool)| {
        let header = json!({ "namespace": "default", "deployment": POOL, "tenant": name, "oneshot": is_oneshot, "scale": { "max_instances": 2 } });
        Target::Tenant { name: name.into(), is_oneshot, header: header.to_string() }
    };
    let services = [0, 0, 0, 1, 1].into_iter().chain(0..SERVICES).map(service);
    services.chain([("t0", false), ("t0", false), ("t1", false), ("t2", true)].map(tenant))
}

pub async fn call(run: Rc<Run>, client: usize, target: Target) -> Vec<Call> {
    let installation = &run.installation;
    let mut calls = Vec::new();
    let mut calm_bursts = 0;
    while calm_bursts < CALM_BURSTS {
        // The pause is around the idle period, so that requests cross with going to sleep.
        sleep(Duration::from_millis(fastrand::u64(500..5000))).await;
        calm_bursts += u32::from(run.is_calm.get());
        let gateway = fastrand::usize(..installation.gateways.len());
        for _ in 0..fastrand::u32(1..=3) {
            let destination = match &target {
                Target::Service(name) => Destination::Host(format!("{name}.test.localhost")),
                Target::Tenant { header, .. } => Destination::Function(header.clone()),
            };
            // Now and then a request outlasts the idle period.
            let millis = if fastrand::u8(..8) == 0 { 1500 } else { fastrand::u64(..300) };
            let path = format!("/{client}-{}", calls.len());
            let work =
                Work { path: path.clone(), takes: Duration::from_millis(millis), flag: None };
            let began = installation.machine.now();
            let pending = installation.gateways[gateway].send(destination, work);
            let outcome = match timeout(HUNG_AFTER, pending.response()).await {
                Ok(Response::Answered { answer, .. }) => {
                    CallOutcome::Answered { pid: answer.pid.into(), path: path.clone() }
                }
                Ok(Response::Refused(refused)) => CallOutcome::Refused(refused.reason.into()),
                Ok(Response::Broken) => CallOutcome::Broken(ErrorKind::ConnectionReset),
                Err(_) => CallOutcome::Hung,
            };
            // Without this, rounding could make a request seem to end just short of its deadline.
            let ended = installation.machine.now() + 1e-6;
            calls.push(Call { path, target: target.clone(), gateway, began, ended, outcome });
        }
    }
    calls
}

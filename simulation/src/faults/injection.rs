//! These are the faults. Each runs on a task of its own, so any may strike in the middle of any
//! other.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rouse_loadtest::faults::{InjectedFault, Victim};
use tokio::time::sleep;

use super::{Run, SERVICES, settings};
use crate::gateway::Gateway;
use crate::program::{Phase, Program};
use crate::world::{Installation, eventually};

/// A proxy that is silent for 10 s forfeits its slots, and the limits are then no longer promised.
const OUT_OF_TOUCH: Duration = Duration::from_secs(9);
/// A service is refused for at most this long after its first or second failed start.
const BACK_OFF: Duration = Duration::from_millis(1500);
const SUPERVISION_PERIOD: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillController,
    PauseController,
    KillProxy,
    PauseProxy,
    KillInstance,
    PauseInstance,
    Reload,
    Upgrade,
    KillOwner,
    PauseOwner,
    CutApi,
    CutPeers,
}

const ALL: [Fault; 12] = [
    Fault::KillController,
    Fault::PauseController,
    Fault::KillProxy,
    Fault::PauseProxy,
    Fault::KillInstance,
    Fault::PauseInstance,
    Fault::Reload,
    Fault::Upgrade,
    Fault::KillOwner,
    Fault::PauseOwner,
    Fault::CutApi,
    Fault::CutPeers,
];

/// Injects a fault that the seed chooses, and returns once the installation has recovered.
pub async fn inject(run: Rc<Run>) {
    let installation = &run.installation;
    let machine = &installation.machine;
    let fault = fastrand::choice(ALL).unwrap();
    let holder = installation.lease.lock().map(|(holder, _)| holder);
    let number = match (fault, holder) {
        (Fault::KillOwner | Fault::PauseOwner, Some(holder)) => holder,
        _ => fastrand::usize(..installation.gateways.len()),
    };
    let gateway = &installation.gateways[number];
    // The longest outlast the lease.
    let longest = if fastrand::u8(..6) == 0 { 20_000 } else { 3_000 };
    let length = Duration::from_millis(fastrand::u64(200..longest));
    let program = fastrand::choice(machine.alive());

    let began = machine.now();
    let mut victim = Victim::Nothing;
    match fault {
        Fault::KillController => kill_controller(gateway),
        Fault::KillProxy | Fault::KillOwner => {
            if matches!(fault, Fault::KillOwner) {
                kill_controller(gateway);
            }
            if let Some(proxy) = gateway.proxy() {
                proxy.process.kill();
            }
            victim = Victim::Gateway(number);
            // A gateway that has lost its machine comes back only after a while.
            if matches!(fault, Fault::KillOwner) {
                gateway.api.turn_off_for(length).await;
            }
        }
        Fault::PauseController | Fault::PauseOwner => {
            if let Some(controller) = gateway.controller() {
                controller.process.pause(length).await;
            }
        }
        Fault::PauseProxy => {
            if let Some(proxy) = gateway.proxy() {
                proxy.process.pause(length).await;
            }
        }
        Fault::KillInstance => {
            if let Some(program) = program {
                victim = kill_instance(installation, &program);
            }
        }
        Fault::PauseInstance => {
            if let Some(program) = program {
                program.state.change(|state| state.pauses += 1);
                sleep(length.min(Duration::from_secs(2))).await;
                program.state.change(|state| state.pauses -= 1);
            }
        }
        Fault::Reload => {
            run.versions.borrow_mut()[fastrand::usize(..=SERVICES)] += 1;
            installation.reload(&settings(&run.versions.borrow()));
        }
        Fault::Upgrade => gateway.upgrade().await,
        Fault::CutApi => gateway.api.turn_off_for(length).await,
        Fault::CutPeers => gateway.peers.turn_off_for(length).await,
    }

    // What is lost with a gateway is excused only until that gateway is back.
    let has_recovered = async || match victim {
        Victim::Gateway(_) => gateway.proxy().is_some_and(|running| running.proxy.is_linked()),
        Victim::Instance { .. } | Victim::Start { .. } | Victim::Nothing => installation.is_whole(),
    };
    eventually("it has recovered", has_recovered).await;
    if matches!(victim, Victim::Start { .. }) {
        // The back-off begins when the owner hears of the failure, for which it must run and reach the platform.
        await_current_snapshots(installation).await;
        eventually("the owner reaches the platform", async || {
            installation.owner().is_some_and(|owner| owner.api.is_on())
        })
        .await;
        sleep(BACK_OFF).await;
        await_current_snapshots(installation).await;
    }
    run.injected_faults.borrow_mut().push(InjectedFault {
        fault: format!("{fault:?}"),
        began,
        ended: machine.now(),
        victim,
    });
}

/// Returns when every proxy has what the owner has decided by now, which a paused owner has yet to
/// publish. An answer to a beat may overtake the plan that follows it, but a second one cannot.
async fn await_current_snapshots(installation: &Installation) {
    for _ in 0..2 {
        let began = tokio::time::Instant::now();
        let is_answered = |gateway: &Arc<Gateway>| {
            gateway.proxy().is_some_and(|running| running.proxy.silence() < began.elapsed())
        };
        eventually("every proxy has been answered", async || {
            installation.gateways.iter().all(is_answered)
        })
        .await;
    }
}

fn kill_instance(installation: &Installation, instance: &Program) -> Victim {
    instance.advance_to(Phase::Exited);
    let program = instance.service.service().to_owned();
    let pid = i64::from(instance.pid);
    let journals = installation.machine.journals.lock();
    let has_served =
        journals[&program].iter().any(|line| line["pid"] == pid && line["event"] == "request");
    if has_served { Victim::Instance { program, pid } } else { Victim::Start { program, pid } }
}

fn kill_controller(gateway: &Arc<Gateway>) {
    if let Some(controller) = gateway.controller() {
        controller.process.kill();
    }
}

/// Restarts what has died, as `rouse up` does. It also notes each time that one of several proxies is out
/// of touch for so long that it counts as lost.
pub async fn supervise(run: Rc<Run>) {
    let installation = &run.installation;
    loop {
        sleep(SUPERVISION_PERIOD).await;
        for (number, gateway) in installation.gateways.iter().enumerate() {
            gateway.revive().await;
            let proxies = gateway.all_proxies();
            let is_silent = proxies.iter().any(|running| running.proxy.silence() > OUT_OF_TOUCH);
            if is_silent && (installation.gateways.len() > 1 || proxies.len() > 1) {
                note_out_of_touch(&run, number);
            }
        }
    }
}

fn note_out_of_touch(run: &Run, gateway: usize) {
    let now = run.installation.machine.now();
    let until_next_look = now + SUPERVISION_PERIOD.as_secs_f64() * 1.5;
    let victim = Victim::Gateway(gateway);
    let fault = "OutOfTouch".to_owned();
    let mut injected_faults = run.injected_faults.borrow_mut();
    match injected_faults
        .iter_mut()
        .find(|known| known.fault == fault && known.victim == victim && known.ended >= now)
    {
        Some(ongoing) => ongoing.ended = until_next_look,
        None => injected_faults.push(InjectedFault {
            fault,
            began: now,
            ended: until_next_look,
            victim,
        }),
    }
}

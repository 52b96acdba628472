//! These are the faults. Only processes that the run started, or that those did, are ever
//! signalled.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rouse_testkit::process::{self, Signal};
use rouse_testkit::{eventually, now};
use rustix::process::{Pid, kill_process};

use super::Platform;
use super::testbed::{Gateway, Testbed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillController,
    PauseController,
    KillProxy,
    PauseProxy,
    KillInstance,
    PauseInstance,
    Reload,
    Upgrade,
    /// This kills the owner's whole gateway, which comes back once another has taken over.
    KillOwner,
    PauseOwner,
    CutApi,
    CutEngine,
}

#[derive(Clone, Debug)]
pub struct InjectedFault {
    /// This names the kind of fault.
    pub fault: String,
    pub began: f64,
    pub ended: f64,
    pub victim: Victim,
}

/// A victim was killed, and so may lose its requests.
#[derive(Clone, Debug, PartialEq)]
pub enum Victim {
    Nothing,
    Gateway(usize),
    Instance {
        program: String,
        pid: i64,
    },
    /// This instance was not known to be ready yet, so its start has failed and its service backs off.
    Start {
        program: String,
        pid: i64,
    },
}

impl Fault {
    pub const SPARING: [Self; 3] = [Self::KillInstance, Self::PauseInstance, Self::Reload];

    pub fn possible(platform: &Platform) -> Vec<Self> {
        let anywhere = [
            Self::KillController,
            Self::PauseController,
            Self::KillProxy,
            Self::PauseProxy,
            Self::Upgrade,
        ];
        let of_platform: &[Self] = match platform {
            Platform::Local => &[],
            Platform::Docker(_) => &[Self::CutEngine],
            Platform::Kubernetes(_) => &[Self::KillOwner, Self::PauseOwner, Self::CutApi],
        };
        [&anywhere[..], &Self::SPARING, of_platform].concat()
    }

    /// Returns once the gateways have recovered.
    pub fn inject(
        self,
        testbed: &mut Testbed,
        duration: Duration,
        random: &mut Rng,
    ) -> InjectedFault {
        let any = random.usize(..testbed.gateways.len());
        let owner = testbed.owner();
        let controller = testbed.gateways[any].part("controller");
        let proxy = testbed.gateways[any].part("proxy");
        let instance = instance(testbed, random);
        let began = now();
        let mut victim = Victim::Nothing;
        match (self, instance) {
            (Self::KillController, _) => kill(controller),
            (Self::PauseController, _) => pause(controller, duration),
            (Self::KillProxy, _) => {
                kill(proxy);
                victim = Victim::Gateway(any);
            }
            // Past 10 s its slots go to the other, and the limit is no longer promised.
            (Self::PauseProxy, _) => pause(proxy, duration.min(Duration::from_secs(8))),
            (Self::KillInstance, (program, pid)) => {
                kill(pid);
                victim = Victim::Instance { program, pid: pid.into() };
            }
            (Self::PauseInstance, (_, pid)) => pause(pid, duration.min(Duration::from_secs(2))),
            (Self::Reload, _) => testbed.change_service(random.usize(..)),
            (Self::Upgrade, _) => {
                testbed.gateways[any].site.rouse("upgrade");
            }
            (Self::KillOwner, _) => {
                let gateway = &mut testbed.gateways[owner];
                let parts = process::children(gateway.up.pid());
                gateway.up.signal(Signal::STOP);
                for part in parts {
                    kill(part);
                }
                gateway.up.signal(Signal::KILL);
                gateway.up.exit_status();
                testbed.owner();
                testbed.gateways[owner].up = testbed.gateways[owner].site.up();
                victim = Victim::Gateway(owner);
            }
            (Self::PauseOwner, _) => pause(testbed.gateways[owner].part("controller"), duration),
            (Self::CutEngine, _) => {
                let socket = testbed.gateways[any].site.socket_proxy();
                socket.set_open(false);
                sleep(duration);
                socket.set_open(true);
            }
            (Self::CutApi, _) => {
                for gateway in &testbed.gateways {
                    gateway.site.access().set_open(false);
                }
                sleep(duration);
                for gateway in &testbed.gateways {
                    gateway.site.access().set_open(true);
                }
            }
        }
        testbed.await_recovery();
        InjectedFault { fault: format!("{self:?}"), began, ended: now(), victim }
    }
}

impl Gateway {
    /// Returns the id of a gateway's proxy or controller, once the ones that an upgrade replaced
    /// have gone.
    pub fn part(&self, name: &str) -> i32 {
        let mut found = None;
        eventually("there is one proxy and one controller", || {
            // Counted first: one that is found may be the old one, and be gone when they are counted.
            let are_settled = process::children(self.up.pid()).len() == 2;
            found = self.up.child(name).filter(|_| are_settled);
            found.is_some()
        });
        found.unwrap_or_default()
    }
}

/// Returns the instance that a random program's latest request went to, if that still runs.
fn instance(testbed: &Testbed, random: &mut Rng) -> (String, i32) {
    let mut found = None;
    eventually("an instance is running", || {
        let app = &testbed.apps[random.usize(..testbed.apps.len())];
        let latest = app.events("request").pop().and_then(|request| request["pid"].as_i64());
        found = latest
            .map(|pid| pid as i32)
            .filter(|pid| app.runs_as(*pid))
            .map(|pid| (app.name.clone(), pid));
        found.is_some()
    });
    found.unwrap_or_default()
}

fn kill(pid: i32) {
    send(pid, Signal::KILL);
    eventually("it is dead", || !process::is_alive(pid));
}

fn pause(pid: i32, duration: Duration) {
    send(pid, Signal::STOP);
    sleep(duration);
    send(pid, Signal::CONT);
}

/// An instance may have just gone to sleep.
fn send(pid: i32, signal: Signal) {
    let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, signal));
}

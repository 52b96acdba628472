//! This is the programs behind the gateway. They keep a journal, in the form that the test
//! application does.
//!
//! A program is no kinder than a real one: on SIGTERM it drops the requests that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rouse_controller::planner::PersistedState;
use rouse_shared::config::Release;
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::process::{Process, Watched, delay};

/// This is all that exists apart from the gateways, and so outlasts them.
pub struct Machine {
    began: Instant,
    /// A test sets flags, on which programs wait: `hold` before they listen, `ponder` before they answer
    /// an assignment, and a request's own before they answer that. `hold-NAME` holds one service, and with
    /// `fail-NAME` it exits instead of listening.
    pub flags: Watched<BTreeSet<String>>,
    pub programs: Mutex<BTreeMap<InstanceId, Arc<Program>>>,
    pub stored: Mutex<BTreeMap<ServiceId, PersistedState>>,
    /// Each service or pool has a journal, under the last part of its name.
    pub journals: Mutex<BTreeMap<String, Vec<Value>>>,
    pub refused_connections: Mutex<u32>,
    last_pid: Mutex<u32>,
    kernel: Process,
}

pub struct Program {
    pub pid: u32,
    pub service: ServiceId,
    pub release: Arc<Release>,
    pub state: Watched<State>,
}

#[derive(Default)]
pub struct State {
    pub phase: Phase,
    /// Pauses and a freeze may overlap.
    pub pauses: u32,
    pub is_frozen: bool,
    /// The platform notes a claim here before the program is told, and says when that is complete.
    pub claim: Option<(Arc<Function>, bool)>,
    assigned: Vec<Arc<Function>>,
    in_flight: u32,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Phase {
    #[default]
    Starting,
    Listening,
    Exiting,
    Exited,
}

/// A request asks this of a program.
#[derive(Clone, Default)]
pub struct Work {
    pub path: String,
    pub takes: Duration,
    /// It also waits for as long as this flag is set.
    pub flag: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub pid: u32,
    /// The program has been assigned these functions.
    pub assigned: Vec<Arc<Function>>,
}

impl Machine {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            began: Instant::now(),
            flags: Watched::default(),
            programs: Mutex::default(),
            stored: Mutex::default(),
            journals: Mutex::default(),
            refused_connections: Mutex::default(),
            last_pid: Mutex::default(),
            kernel: Process::start(),
        })
    }

    /// Returns the seconds since the simulation began.
    pub fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    pub fn epoch(&self) -> std::time::Instant {
        self.began.into_std()
    }

    pub fn alive(&self) -> Vec<Arc<Program>> {
        self.programs
            .lock()
            .values()
            .filter(|program| program.phase() != Phase::Exited)
            .cloned()
            .collect()
    }

    pub fn launch(
        self: &Arc<Self>,
        id: InstanceId,
        service: ServiceId,
        release: Arc<Release>,
    ) -> Arc<Program> {
        *self.last_pid.lock() += 1;
        let pid = *self.last_pid.lock();
        let program = Arc::new(Program { pid, service, release, state: Watched::default() });
        self.programs.lock().insert(id, program.clone());
        self.note(&program, json!({ "event": "start" }));
        let machine = self.clone();
        let starting = program.clone();
        self.kernel.spawn(async move {
            delay(400).await;
            machine.until_cleared("hold").await;
            let name = starting.service.service();
            machine.until_cleared(&format!("hold-{name}")).await;
            let fails = machine.flags.read(|flags| flags.contains(&format!("fail-{name}")));
            starting.advance_to(if fails { Phase::Exited } else { Phase::Listening });
        });
        program
    }

    /// Sends SIGTERM. The program exits a moment later, or after its `EXIT_DELAY` in seconds.
    pub fn terminate(&self, program: &Arc<Program>) {
        if program.phase() >= Phase::Exiting {
            return;
        }
        self.note(program, json!({ "event": "term" }));
        program.advance_to(Phase::Exiting);
        let exit_delay =
            program.release.env.get("EXIT_DELAY").map_or(0, |seconds| seconds.parse().unwrap());
        let program = program.clone();
        self.kernel.spawn(async move {
            delay(50).await;
            sleep(Duration::from_secs(exit_delay)).await;
            program.advance_to(Phase::Exited);
        });
    }

    /// Says whether the program has accepted the assignment.
    pub async fn assign(&self, program: &Program, function: Arc<Function>) -> bool {
        program.until_running().await;
        if program.phase() != Phase::Listening {
            return false;
        }
        self.note(program, json!({ "event": "assign", "function": { "tenant": function.tenant } }));
        program.state.change(|state| state.assigned.push(function));
        delay(20).await;
        self.until_cleared("ponder").await;
        program.phase() == Phase::Listening
    }

    /// Returns the program at an address, unless connections to it are refused.
    pub fn connect(&self, address: SocketAddr) -> Option<Arc<Program>> {
        let programs = self.programs.lock();
        let is_there = |program: &&Arc<Program>| {
            program.address() == address && program.phase() == Phase::Listening
        };
        let program = programs.values().find(is_there).cloned();
        *self.refused_connections.lock() += u32::from(program.is_none());
        program
    }

    /// Returns `None` if the program breaks off. It goes on with a request whose sender has gone.
    pub async fn serve(self: &Arc<Self>, program: Arc<Program>, work: Work) -> Option<Answer> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        let machine = self.clone();
        self.kernel.spawn(async move {
            let serve = async {
                program.until_running().await;
                let in_flight = program.state.change(|state| {
                    state.in_flight += 1;
                    state.in_flight
                });
                machine.note(
                    &program,
                    json!({ "event": "request", "path": work.path, "in_flight": in_flight }),
                );
                sleep(work.takes).await;
                if let Some(flag) = &work.flag {
                    machine.until_cleared(flag).await;
                }
                program.until_running().await;
                program.state.change(|state| {
                    state.in_flight -= 1;
                    Answer { pid: program.pid, assigned: state.assigned.clone() }
                })
            };
            tokio::select! {
                biased;
                () = program.state.until(|state| state.phase >= Phase::Exiting) => {}
                reply = serve => { let _ = answer.send(reply); }
            }
        });
        answered.await.ok()
    }

    async fn until_cleared(&self, flag: &str) {
        self.flags.until(|flags| !flags.contains(flag)).await;
    }

    fn note(&self, program: &Program, mut line: Value) {
        line["pid"] = program.pid.into();
        line["time"] = self.now().into();
        self.journals.lock().entry(program.service.service().into()).or_default().push(line);
    }
}

impl Program {
    /// No address is used twice.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::from_bits(self.pid), 80).into()
    }

    pub fn phase(&self) -> Phase {
        self.state.read(|state| state.phase)
    }

    pub fn advance_to(&self, phase: Phase) {
        self.state.change(|state| {
            if phase > state.phase {
                state.phase = phase;
            }
        });
    }

    async fn until_running(&self) {
        self.state
            .until(|state| (state.pauses == 0 && !state.is_frozen) || state.phase >= Phase::Exiting)
            .await;
    }
}

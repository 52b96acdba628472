//! A monitor is the task that follows one instance from its launch to the end of its last process.

use std::future::pending;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rouse_shared::state_dir::StateDir;
use rustix::process::Signal;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::child::ShimChild;
use super::group::{Group, ProcessId};
use super::listening;
use super::meter::UsageMeter;
use super::output::OutputLog;
use super::port::PortReservation;
use super::record::{InstanceRecord, ReadyWhen, RecordFile};
use super::tree::ProcessTree;
use crate::planner::{Failure, InstanceState, Observation};
use crate::platform::probe::{self, Probe, ProbeError};
use crate::task::{BlockingQueue, unblock};

/// Held requests should not share the machine with a write. Until the record has the pid, the instance
/// can be found by its environment.
const BEFORE_WRITING: Duration = Duration::from_millis(5);

/// The platform reaches an instance's task through this.
#[derive(Default)]
pub struct Control {
    pub check: Notify,
    pub frozen: watch::Sender<bool>,
    pub stop: CancellationToken,
    /// The controller is exiting, so it is for whatever comes next to run a stop command.
    pub closed: CancellationToken,
    process: OnceLock<Process>,
}

/// This is known of an instance once it has been launched.
pub struct Process {
    /// This changes if the program turns out to listen on `::1`.
    pub address: Mutex<SocketAddr>,
    pub group: Option<Group>,
    pub meter: Arc<UsageMeter>,
    /// The instance's files in the state directory are written through this, and so in order.
    pub disk: BlockingQueue,
}

pub struct InstanceMonitor {
    pub file: RecordFile,
    pub tree: ProcessTree,
    /// An adopted instance's shim is no child, so how its program ends cannot be known.
    child: Option<ShimChild>,
    output: OutputLog,
    port: Option<PortReservation>,
}

impl Control {
    pub fn attach(&self, monitor: &InstanceMonitor) {
        self.process.get_or_init(|| Process {
            address: monitor.file.record.probe.address.into(),
            group: monitor.tree.group,
            meter: Arc::new(UsageMeter::of(monitor.tree.clone())),
            disk: monitor.file.disk.clone(),
        });
    }

    pub fn process(&self) -> Option<&Process> {
        self.process.get()
    }
}

impl InstanceMonitor {
    /// A service that is always there has no child, and one at an `address` no port of Rouse's.
    pub fn for_launched(
        mut record: InstanceRecord,
        child: Option<ShimChild>,
        output: OutputLog,
        port: Option<PortReservation>,
        state_dir: &StateDir,
    ) -> Self {
        let pid = child.as_ref().map(|child| child.program_pid);
        // The group of a start command may empty unwatched, and its number then become another's.
        let group = pid.filter(|_| !record.is_external).and_then(Group::led_by);
        let tree = ProcessTree {
            group,
            shim: child.as_ref().and_then(ShimChild::id),
            cgroup: record.cgroup.clone(),
        };
        record.leader =
            if record.is_external { tree.shim.clone() } else { pid.and_then(ProcessId::of) };
        let file = RecordFile::new(record, state_dir);
        Self { file, tree, child, output, port }
    }

    pub fn for_adopted(record: InstanceRecord, tree: ProcessTree, state_dir: &StateDir) -> Self {
        let output = OutputLog::of(&record.service, state_dir);
        let port = PortReservation::claim(record.probe.address.port())
            .ok()
            .filter(|_| !record.is_external);
        Self { file: RecordFile::new(record, state_dir), tree, child: None, output, port }
    }

    pub fn launched(&self) -> Observation {
        launched(self.file.record.probe.address, &self.tree)
    }

    /// Returns when nothing of the instance is left, and its port is free for another.
    pub async fn run(self, control: &Control, report: impl Fn(Observation)) {
        let Self { mut file, tree, mut child, output, port: _port } = self;
        let output = Arc::new(output);
        let has_shim = file.record.has_shim;
        let is_external = file.record.is_external;
        let life = async {
            let leader = file.record.leader.clone();
            let mut exit = pin!(async {
                if is_external {
                    failure_of_start_command(child.as_mut()).await
                } else {
                    exit(child.as_mut(), leader, tree.shim.clone()).await
                }
            });
            let mut ended = None;
            if file.record.state != InstanceState::Stopping {
                tokio::select! {
                    // The exit comes first, since whoever has the port after it would pass the probe.
                    biased;
                    status = &mut exit => ended = Some(status),
                    () = control.stop.cancelled() => {}
                    () = follow_health(&mut file, &tree, control, &report) => {}
                }
            }
            control.stop.cancel();
            let state = file.record.state;
            let report_exit = async {
                let status = match ended {
                    Some(status) => status,
                    None if is_external => return,
                    None => exit.await,
                };
                let output = output.clone();
                report(Observation::Exited(unblock(move || failure(status, state, &output)).await));
            };
            // All else goes with the program.
            let terminate = async {
                if control.frozen.send_replace(false) {
                    tree.signal_strays(&[Signal::CONT]).await;
                }
                file.terminate(tree.clone(), &CancellationToken::new()).await;
            };
            tokio::join!(biased; report_exit, terminate);
        };
        tokio::select! {
            biased;
            () = control.closed.cancelled(), if is_external => return,
            () = life => {}
            never = output.keep_capped(), if !has_shim => match never {},
        }
        if let Some(child) = child {
            child.reap().await;
        }
    }
}

fn launched(address: SocketAddr, tree: &ProcessTree) -> Observation {
    Observation::Launched { address, pid: tree.group.map(Group::id) }
}

/// Without its shim a program can print nothing, so the end of either is the end of the instance.
async fn exit(
    child: Option<&mut ShimChild>,
    program: Option<ProcessId>,
    shim: Option<ProcessId>,
) -> Option<ExitStatus> {
    if let Some(child) = child {
        return child.program_exit().await;
    }
    let program = program?;
    let shim = shim.unwrap_or(program.clone());
    tokio::select! {
        () = program.exited() => None,
        () = shim.exited() => None,
    }
}

/// A start command that succeeds has only handed the service over to whatever runs it.
async fn failure_of_start_command(child: Option<&mut ShimChild>) -> Option<ExitStatus> {
    if let Some(child) = child
        && let Some(status) = child.program_exit().await.filter(|status| !status.success())
    {
        return Some(status);
    }
    pending().await
}

/// Reports when the instance becomes ready, and when it no longer is. It never returns.
async fn follow_health(
    file: &mut RecordFile,
    tree: &ProcessTree,
    control: &Control,
    report: &impl Fn(Observation),
) {
    let mut probe = file.record.probe.clone();
    if file.record.state == InstanceState::Starting {
        let InstanceRecord { readiness, is_external, .. } = file.record;
        {
            let mut ready = pin!(async {
                match readiness {
                    ReadyWhen::Probed if is_external => {
                        report(Observation::Probed(format!(
                            "does not answer at {} yet",
                            probe.address
                        )));
                        probe
                            .until_pass(|error| report(Observation::Probed(error.to_string())))
                            .await;
                    }
                    ReadyWhen::Probed => until_probed(&mut probe, tree, control, report).await,
                    ReadyWhen::Accepts => probe.until_accepted().await,
                    ReadyWhen::Presumed => {}
                }
            });
            if timeout(BEFORE_WRITING, &mut ready).await.is_err() {
                // A write that has begun goes on by itself, so the probe need not wait for it.
                tokio::select! {
                    biased;
                    () = file.update(InstanceState::Starting) => ready.await,
                    () = &mut ready => {}
                }
            }
        }
        if let Some(takes_tls) = probe.takes_tls().await {
            report(Observation::TakesTls(takes_tls));
        }
        file.record.probe = probe.clone();
        file.record.state = InstanceState::Ready;
        report(Observation::Ready);
        sleep(BEFORE_WRITING).await;
        file.update(InstanceState::Ready).await;
    }
    let address = probe.address;
    let mut frozen = control.frozen.subscribe();
    let mut was_frozen = false;
    let failure = loop {
        // The group has been signalled already. Finding the strays takes too long for that.
        let is_frozen = *frozen.borrow_and_update();
        if is_frozen != std::mem::replace(&mut was_frozen, is_frozen) {
            tree.signal_strays(if is_frozen { &[Signal::STOP] } else { &[Signal::CONT] }).await;
        }
        // A frozen instance answers nothing, so a check that a pause interrupts does not count.
        let on_silence = |silent_for| report(Observation::Unresponsive(silent_for));
        tokio::select! {
            biased;
            _ = frozen.changed() => {}
            failure = probe.until_unhealthy(on_silence, || {}), if !is_frozen => break failure,
            () = probe::until_closed(address, &control.check), if !is_frozen => break ProbeError::Closed,
        }
    };
    report(Observation::Unhealthy(Failure::new(failure.to_string())));
    pending().await
}

/// Returns when the probe passes, at its own address or on `::1`.
async fn until_probed(
    probe: &mut Probe,
    tree: &ProcessTree,
    control: &Control,
    report: &impl Fn(Observation),
) {
    let on_error = |error: &ProbeError| report(Observation::Probed(error.to_string()));
    let elsewhere =
        listening::until_on_ipv6(tree, probe.address, |result| report(Observation::Probed(result)));
    probe.address = tokio::select! {
        biased;
        () = probe.until_pass(on_error) => return,
        address = Box::pin(elsewhere) => address,
    };
    if let Some(process) = control.process() {
        *process.address.lock() = probe.address;
    }
    report(launched(probe.address, tree));
    probe.until_pass(on_error).await;
}

fn failure(status: Option<ExitStatus>, state: InstanceState, output: &OutputLog) -> Failure {
    let code = status.and_then(|status| status.code());
    let signal = status.and_then(|status| status.signal());
    Failure { last_lines: output.last_lines(), ..Failure::of_exit(code, signal, state) }
}

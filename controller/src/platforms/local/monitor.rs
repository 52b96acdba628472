//! A monitor is the task that follows one instance from its launch to the end of its last process.

use std::future::pending;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rouse_shared::state_dir::StateDir;
use rustix::process::Signal;
use tokio::process::Child;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::group::{Group, Leader};
use super::meter::UsageMeter;
use super::output::OutputLog;
use super::port::PortReservation;
use super::record::{InstanceRecord, ReadyWhen, RecordFile};
use crate::planner::{Failure, InstanceState, Observation};
use crate::platform::probe::ProbeError;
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
    process: OnceLock<Process>,
}

/// This is known of an instance once it has been launched.
pub struct Process {
    pub address: SocketAddr,
    pub group: Group,
    pub meter: Arc<UsageMeter>,
    /// The instance's files in the state directory are written through this, and so in order.
    pub disk: BlockingQueue,
}

pub struct InstanceMonitor {
    pub file: RecordFile,
    pub group: Group,
    /// An adopted instance is no child, so how it ends cannot be known.
    child: Option<Child>,
    output: OutputLog,
    port: Option<PortReservation>,
}

impl Control {
    pub fn attach(&self, monitor: &InstanceMonitor) {
        self.process.get_or_init(|| Process {
            address: monitor.file.record.probe.address,
            group: monitor.group,
            meter: Arc::new(UsageMeter::of(monitor.group)),
            disk: monitor.file.disk.clone(),
        });
    }

    pub fn process(&self) -> Option<&Process> {
        self.process.get()
    }
}

impl InstanceMonitor {
    pub fn for_child(
        mut record: InstanceRecord,
        child: Child,
        output: OutputLog,
        port: PortReservation,
        state_dir: &StateDir,
    ) -> Option<Self> {
        let group = Group::led_by(child.id()?.cast_signed())?;
        record.leader = Leader::of(group.id());
        let file = RecordFile::new(record, state_dir);
        Some(Self { file, group, child: Some(child), output, port: Some(port) })
    }

    pub fn for_adopted(record: InstanceRecord, group: Group, state_dir: &StateDir) -> Self {
        // It may have been frozen.
        group.signal(Signal::CONT);
        let output = OutputLog::of(&record.service, state_dir);
        let port = PortReservation::claim(record.probe.address.port()).ok();
        Self { file: RecordFile::new(record, state_dir), group, child: None, output, port }
    }

    pub fn launched(&self) -> Observation {
        Observation::Launched {
            address: self.file.record.probe.address,
            pid: Some(self.group.id()),
        }
    }

    /// Returns when nothing of the instance is left, and its port is free for another.
    pub async fn run(self, control: &Control, report: impl Fn(Observation)) {
        let Self { mut file, group, child, output, port: _port } = self;
        let output = Arc::new(output);
        let mut exit = pin!(exit(child, file.record.leader.clone()));
        let life = async {
            let mut ended = None;
            if file.record.state != InstanceState::Stopping {
                tokio::select! {
                    // The exit comes first, since whoever has the port after it would pass the probe.
                    biased;
                    status = &mut exit => ended = Some(status),
                    () = control.stop.cancelled() => {}
                    () = follow_health(&mut file, control, &report) => {}
                }
            }
            control.stop.cancel();
            let state = file.record.state;
            let report_exit = async {
                let status = match ended {
                    Some(status) => status,
                    None => exit.await,
                };
                let output = output.clone();
                report(Observation::Exited(unblock(move || failure(status, state, &output)).await));
            };
            // The rest of the group goes with its leader.
            let unhurried = CancellationToken::new();
            tokio::join!(biased; report_exit, file.terminate(group, &unhurried));
        };
        tokio::select! {
            () = life => {}
            never = output.keep_capped() => match never {},
        }
        unblock(move || output.cap()).await;
    }
}

async fn exit(child: Option<Child>, leader: Option<Leader>) -> Option<ExitStatus> {
    if let Some(mut child) = child {
        return child.wait().await.ok();
    }
    leader?.exited().await;
    None
}

/// Reports when the instance becomes ready, and when it no longer is. It never returns.
async fn follow_health(file: &mut RecordFile, control: &Control, report: &impl Fn(Observation)) {
    let probe = file.record.probe.clone();
    if file.record.state == InstanceState::Starting {
        let readiness = file.record.readiness;
        let mut ready = pin!(async {
            match readiness {
                ReadyWhen::Probed => probe.until_pass().await,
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
        file.record.state = InstanceState::Ready;
        report(Observation::Ready);
        sleep(BEFORE_WRITING).await;
        file.update(InstanceState::Ready).await;
    }
    let mut frozen = control.frozen.subscribe();
    let failure = loop {
        // A frozen instance answers nothing, so a check that a pause interrupts does not count.
        let is_running = !*frozen.borrow_and_update();
        tokio::select! {
            biased;
            _ = frozen.changed() => {}
            failure = probe.until_unhealthy(), if is_running => break failure,
            () = probe.until_refusing(&control.check), if is_running => break ProbeError::Closed,
        }
    };
    report(Observation::Unhealthy(Failure::new(failure.to_string())));
    pending().await
}

fn failure(status: Option<ExitStatus>, state: InstanceState, output: &OutputLog) -> Failure {
    let code = status.and_then(|status| status.code());
    let signal = status.and_then(|status| status.signal());
    Failure { last_lines: output.last_lines(), ..Failure::of_exit(code, signal, state) }
}

//! A record is what the state directory holds about one instance: enough to adopt it, or to end it.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rouse_shared::config::{ReleaseId, StopSignal};
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::{self, StateDir};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::external::StopCommand;
use super::group::ProcessId;
use super::tree::ProcessTree;
use crate::planner::InstanceState;
use crate::platform::probe::Probe;
use crate::store::{self, Durability};
use crate::task::BlockingQueue;

#[derive(Clone, Serialize, Deserialize)]
pub struct InstanceRecord {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub release: ReleaseId,
    #[serde(with = "InstanceStateFormat")]
    pub state: InstanceState,
    pub probe: Probe,
    #[serde(default)]
    pub readiness: ReadyWhen,
    pub grace_seconds: u32,
    /// This is absent at first, because the record is written before the program is started, so
    /// that no crash can leave a process without one. For a start command it is the shim.
    pub leader: Option<ProcessId>,
    #[serde(default)]
    pub stop_signal: StopSignal,
    /// An earlier release of Rouse started its programs itself.
    #[serde(default)]
    pub has_shim: bool,
    /// The instance has this cgroup, if that could be made.
    #[serde(default)]
    pub cgroup: Option<PathBuf>,
    /// The instance's files are here, if it runs as a user who cannot enter the state directory.
    #[serde(default)]
    pub files_dir: Option<PathBuf>,
    /// When the gateway exits, the instances of these services are stopped after this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<ServiceId>,
    /// Something else runs the instance, so it lasts whether or not any of its processes are here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_external: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_command: Option<StopCommand>,
}

/// This says when a new instance counts as ready.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadyWhen {
    #[default]
    Probed,
    /// This and the next are for a program that is handed its socket. It is ready when it takes a
    /// connection; or at once, since the socket keeps requests until it does.
    Accepts,
    Presumed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "InstanceState", rename_all = "snake_case")]
enum InstanceStateFormat {
    Starting,
    Ready,
    Draining,
    Stopping,
}

/// This keeps a record current on disk, without blocking.
pub struct RecordFile {
    pub record: InstanceRecord,
    pub disk: BlockingQueue,
    state_dir: StateDir,
}

impl RecordFile {
    pub fn new(record: InstanceRecord, state_dir: &StateDir) -> Self {
        Self { record, disk: BlockingQueue::default(), state_dir: state_dir.clone() }
    }

    pub async fn update(&mut self, state: InstanceState) {
        self.record.state = state;
        if let Err(error) = self.on_disk(InstanceRecord::save).await {
            warn!(service = %self.record.service, %error, "cannot update an instance's record");
        }
    }

    /// Runs any stop command, and then sends the stop signal, and SIGKILL after the grace period. It returns when nothing of the instance is left.
    pub async fn terminate(&mut self, mut tree: ProcessTree, hurry: &CancellationToken) {
        self.update(InstanceState::Stopping).await;
        if let Some(command) = self.record.stop_command.clone()
            && let Err(cause) = Box::pin(command.run(&self.record, &self.state_dir, hurry)).await
        {
            warn!(service = %self.record.service, cause, "its stop_command did not work, so the service may still be running");
        }
        let grace = Duration::from_secs(self.record.grace_seconds.into());
        let pid = tree.group.map(|group| group.id());
        let is_gone = tokio::select! {
            () = tree.stop(self.record.stop_signal.signal(), grace) => true,
            () = sleep(grace) => false,
            () = hurry.cancelled() => false,
        };
        if !is_gone {
            warn!(service = %self.record.service, pid, "still running after its stop signal; sending SIGKILL");
            tree.kill().await;
        }
        self.on_disk(InstanceRecord::remove).await;
    }

    async fn on_disk<T: Send + 'static>(&self, work: fn(&InstanceRecord, &StateDir) -> T) -> T {
        let record = self.record.clone();
        let state_dir = self.state_dir.clone();
        self.disk.run(move || work(&record, &state_dir)).await
    }
}

impl InstanceRecord {
    pub fn read_all(state_dir: &StateDir) -> io::Result<Vec<Self>> {
        let mut paths = state_dir::list(&directory(state_dir))?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.iter().filter_map(|path| store::read(path).transpose()).collect()
    }

    pub fn save(&self, state_dir: &StateDir) -> io::Result<()> {
        store::write(&self.path(state_dir), self, Durability::Crash)
    }

    /// Whatever cannot be removed now is found dead, and tried again, by the next controller.
    pub fn remove(&self, state_dir: &StateDir) {
        if let Some(cgroup) = &self.cgroup {
            let _ = fs::remove_dir(cgroup);
        }
        let _ = fs::remove_dir_all(self.files(state_dir));
        let _ = fs::remove_file(self.path(state_dir));
        let _ = fs::remove_file(Self::assignment_of(self.instance, state_dir));
        let _ = fs::remove_file(self.stop_marker(state_dir));
    }

    /// Returns the empty file that notes that the instance's stop command has been begun.
    pub fn stop_marker(&self, state_dir: &StateDir) -> PathBuf {
        directory(state_dir).join(format!("{}.stopping", self.instance))
    }

    /// Returns the directory of the files that the instance was given.
    pub fn files(&self, state_dir: &StateDir) -> PathBuf {
        self.files_dir
            .clone()
            .unwrap_or_else(|| directory(state_dir).join(self.instance.to_string()))
    }

    /// Returns the file that notes that an instance of a pool has been claimed.
    pub fn assignment_of(instance: InstanceId, state_dir: &StateDir) -> PathBuf {
        directory(state_dir).join(format!("{instance}.function"))
    }

    fn path(&self, state_dir: &StateDir) -> PathBuf {
        directory(state_dir).join(format!("{}.json", self.instance))
    }
}

fn directory(state_dir: &StateDir) -> PathBuf {
    state_dir.path().join("instances")
}

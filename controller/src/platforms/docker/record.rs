//! Each instance has a record in the state directory, by which the next controller adopts it.
//!
//! A container's labels cannot change, so they could not say that it has been told to stop or has been given a tenant.

use std::fs;
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use rouse_shared::config::ReleaseId;
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::{self, StateDir};
use serde::{Deserialize, Serialize};

use crate::planner::InstanceState;
use crate::platform::probe::Probe;
use crate::store::{self, Durability};

const DIRECTORY: &str = "containers";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub release: ReleaseId,
    /// This is the name of a container that Rouse makes, or the id of someone else's.
    pub container: String,
    pub is_borrowed: bool,
    pub stage: Stage,
    /// The instance is the run of the container that began then.
    pub started_at: Option<Timestamp>,
    /// Until the instance is ready, the address may have only the container's own port.
    pub probe: Option<Probe>,
    pub grace_seconds: u32,
    pub depends_on: Vec<ServiceId>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Starting,
    Ready,
    Stopping,
}

impl Record {
    /// This and the next two block.
    pub fn read_all(state_dir: &StateDir) -> io::Result<Vec<Self>> {
        let paths = state_dir::list(&state_dir.path().join(DIRECTORY))?;
        let records = paths
            .iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        records.filter_map(|path| store::read(path).transpose()).collect()
    }

    pub fn save(&self, state_dir: &StateDir) -> io::Result<()> {
        store::write(&path_of(self.instance, state_dir), self, Durability::Crash)
    }

    pub fn remove(&self, state_dir: &StateDir) {
        let _ = fs::remove_file(path_of(self.instance, state_dir));
        let _ = fs::remove_file(Self::assignment_of(self.instance, state_dir));
    }

    pub fn assignment_of(instance: InstanceId, state_dir: &StateDir) -> PathBuf {
        path_of(instance, state_dir).with_extension("assignment")
    }
}

fn path_of(instance: InstanceId, state_dir: &StateDir) -> PathBuf {
    state_dir.path().join(DIRECTORY).join(format!("{instance}.json"))
}

impl From<Stage> for InstanceState {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Starting => Self::Starting,
            Stage::Ready => Self::Ready,
            Stage::Stopping => Self::Stopping,
        }
    }
}

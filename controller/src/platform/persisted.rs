//! This keeps each service's [`PersistedState`] and the dashboard's history on disk, without making the planner
//! wait for the disk.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::StateDir;
use tokio::sync::oneshot;
use tracing::{debug, error};

use crate::planner::PersistedState;
use crate::platform::Confirmation;
use crate::store::{self, Durability, StateDocument};

const FILE: &str = "memory.json";
const HISTORY_FILE: &str = "history.json";
pub const HISTORY_DELAY: Duration = Duration::from_secs(1);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub fn load_state(state_dir: &StateDir) -> io::Result<HashMap<ServiceId, PersistedState>> {
    let mut persisted_states = HashMap::new();
    for id in state_dir.stored_services()? {
        if let Some(StateDocument(persisted)) = store::read(&state_dir.service(&id).join(FILE))? {
            persisted_states.insert(id, persisted);
        }
    }
    Ok(persisted_states)
}

pub fn load_history(state_dir: &StateDir) -> Option<Vec<u8>> {
    fs::read(state_dir.path().join(HISTORY_FILE)).ok()
}

/// This writes services' states in order, on a thread of its own.
#[derive(Clone)]
pub struct StateWriter(mpsc::Sender<WriteJob>);

enum WriteJob {
    Write(ServiceId, PersistedState),
    WriteHistory(String),
    Confirm(Option<ServiceId>, Confirmation),
}

impl StateWriter {
    /// `stored` is what is on disk already.
    pub fn start(
        state_dir: StateDir,
        stored: HashMap<ServiceId, PersistedState>,
    ) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        std::thread::Builder::new()
            .name("state-writer".into())
            .spawn(move || work(&state_dir, stored, inbox))?;
        Ok(Self(jobs))
    }

    pub fn write(&self, service: ServiceId, persisted: PersistedState) {
        let _ = self.0.send(WriteJob::Write(service, persisted));
    }

    pub fn write_history(&self, document: String) {
        let _ = self.0.send(WriteJob::WriteHistory(document));
    }

    /// Answers after every write so far, with why the last one for `service` failed, if it did.
    pub fn confirm(&self, service: ServiceId, answer: Confirmation) {
        let _ = self.0.send(WriteJob::Confirm(Some(service), answer));
    }

    /// Waits for every write so far.
    pub async fn finish(&self) {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(WriteJob::Confirm(None, answer));
        let _ = answered.await;
    }
}

/// A write that fails, as on a full disk, is tried again until it succeeds or a newer one takes its place.
/// If the directory is deleted and made anew, everything is written again.
fn work(
    state_dir: &StateDir,
    mut latest: HashMap<ServiceId, PersistedState>,
    inbox: mpsc::Receiver<WriteJob>,
) {
    // While this is open, no new directory can have its inode.
    let open = || File::open(state_dir.path()).ok();
    let mut directory = open();
    let write = |service: &ServiceId, persisted: &PersistedState| {
        let path = state_dir.service(service).join(FILE);
        store::write(&path, &StateDocument(persisted.clone()), Durability::PowerCut)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    let mut unwritten: HashMap<ServiceId, (PersistedState, String)> = HashMap::new();
    let mut next_retry = Instant::now() + RETRY_PERIOD;
    loop {
        match inbox.recv_timeout(next_retry.saturating_duration_since(Instant::now())) {
            Ok(WriteJob::Write(service, persisted)) => {
                unwritten.remove(&service);
                if persisted == PersistedState::default() {
                    latest.remove(&service);
                } else {
                    latest.insert(service.clone(), persisted.clone());
                }
                if let Err(cause) = write(&service, &persisted) {
                    error!(%service, cause, "cannot save the service's state; trying again every second");
                    unwritten.insert(service, (persisted, cause));
                }
            }
            // The next change brings another attempt. A directory that has been deleted is not made again for this alone.
            Ok(WriteJob::WriteHistory(document)) => {
                let path = state_dir.path().join(HISTORY_FILE);
                if let Err(error) = store::replace(&path, document.as_bytes(), Durability::Crash) {
                    debug!(%error, "cannot save the history");
                }
            }
            Ok(WriteJob::Confirm(service, answer)) => {
                unwritten.retain(|service, (persisted, _)| write(service, persisted).is_err());
                let failed = service.and_then(|service| unwritten.get(&service));
                let _ = answer.send(failed.map_or(Ok(()), |(_, cause)| Err(cause.clone())));
            }
            Err(RecvTimeoutError::Timeout) => {
                next_retry = Instant::now() + RETRY_PERIOD;
                let old_inode = directory.as_ref().and_then(|old| Some(old.metadata().ok()?.ino()));
                if state_dir.path().metadata().is_ok_and(|now| Some(now.ino()) != old_inode) {
                    directory = open();
                    let lost = |(service, persisted): (&ServiceId, &PersistedState)| {
                        (
                            service.clone(),
                            (persisted.clone(), "the state directory was deleted".into()),
                        )
                    };
                    unwritten = latest.iter().map(lost).collect();
                }
                unwritten.retain(|service, (persisted, _)| write(service, persisted).is_err())
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

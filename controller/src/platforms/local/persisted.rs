//! This keeps each service's [`PersistedState`] on disk, without making the planner wait for the
//! disk.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::StateDir;
use tokio::sync::oneshot;
use tracing::error;

use crate::planner::PersistedState;
use crate::platform::Confirmation;
use crate::store::{self, Durability, StateDocument};

const FILE: &str = "memory.json";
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

/// This writes services' states in order, on a thread of its own.
#[derive(Clone)]
pub struct StateWriter(mpsc::Sender<WriteJob>);

enum WriteJob {
    Write(ServiceId, PersistedState),
    Confirm(Option<ServiceId>, Confirmation),
}

impl StateWriter {
    pub fn start(state_dir: StateDir) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        std::thread::Builder::new()
            .name("state-writer".into())
            .spawn(move || work(&state_dir, inbox))?;
        Ok(Self(jobs))
    }

    pub fn write(&self, service: ServiceId, persisted: PersistedState) {
        let _ = self.0.send(WriteJob::Write(service, persisted));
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
fn work(state_dir: &StateDir, inbox: mpsc::Receiver<WriteJob>) {
    let write = |service: &ServiceId, persisted: &PersistedState| {
        let path = state_dir.service(service).join(FILE);
        store::write(&path, &StateDocument(persisted.clone()), Durability::PowerCut)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    let mut unwritten: HashMap<ServiceId, (PersistedState, String)> = HashMap::new();
    loop {
        match inbox.recv_timeout(if unwritten.is_empty() { Duration::MAX } else { RETRY_PERIOD }) {
            Ok(WriteJob::Write(service, persisted)) => {
                unwritten.remove(&service);
                if let Err(cause) = write(&service, &persisted) {
                    error!(%service, cause, "cannot save the service's state; trying again every second");
                    unwritten.insert(service, (persisted, cause));
                }
            }
            Ok(WriteJob::Confirm(service, answer)) => {
                unwritten.retain(|service, (persisted, _)| write(service, persisted).is_err());
                let failed = service.and_then(|service| unwritten.get(&service));
                let _ = answer.send(failed.map_or(Ok(()), |(_, cause)| Err(cause.clone())));
            }
            Err(RecvTimeoutError::Timeout) => {
                unwritten.retain(|service, (persisted, _)| write(service, persisted).is_err())
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

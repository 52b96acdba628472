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

use crate::planner::Memory;
use crate::platform::Confirmation;
use crate::store::{self, Outlast, StoredMemory};

const FILE: &str = "memory.json";
const RETRY_PERIOD: Duration = Duration::from_secs(1);

pub fn recall(state_dir: &StateDir) -> io::Result<HashMap<ServiceId, Memory>> {
    let mut memories = HashMap::new();
    for id in state_dir.stored_services()? {
        if let Some(StoredMemory(memory)) = store::read(&state_dir.service(&id).join(FILE))? {
            memories.insert(id, memory);
        }
    }
    Ok(memories)
}

/// This writes services' states in order, on a thread of its own.
#[derive(Clone)]
pub struct Scribe(mpsc::Sender<Job>);

enum Job {
    Write(ServiceId, Memory),
    Confirm(Option<ServiceId>, Confirmation),
}

impl Scribe {
    pub fn start(state_dir: StateDir) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        std::thread::Builder::new()
            .name("state-writer".into())
            .spawn(move || work(&state_dir, inbox))?;
        Ok(Self(jobs))
    }

    pub fn write(&self, service: ServiceId, memory: Memory) {
        let _ = self.0.send(Job::Write(service, memory));
    }

    /// Answers after every write so far, with why the last one for `service` failed, if it did.
    pub fn confirm(&self, service: ServiceId, answer: Confirmation) {
        let _ = self.0.send(Job::Confirm(Some(service), answer));
    }

    /// Waits for every write so far.
    pub async fn finish(&self) {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Job::Confirm(None, answer));
        let _ = answered.await;
    }
}

/// A write that fails, as on a full disk, is tried again until it succeeds or a newer one takes its place.
fn work(state_dir: &StateDir, inbox: mpsc::Receiver<Job>) {
    let write = |service: &ServiceId, memory: &Memory| {
        let path = state_dir.service(service).join(FILE);
        store::write(&path, &StoredMemory(memory.clone()), Outlast::PowerCut)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    let mut unwritten: HashMap<ServiceId, (Memory, String)> = HashMap::new();
    loop {
        match inbox.recv_timeout(if unwritten.is_empty() { Duration::MAX } else { RETRY_PERIOD }) {
            Ok(Job::Write(service, memory)) => {
                unwritten.remove(&service);
                if let Err(cause) = write(&service, &memory) {
                    error!(%service, cause, "cannot save the service's state; trying again every second");
                    unwritten.insert(service, (memory, cause));
                }
            }
            Ok(Job::Confirm(service, answer)) => {
                unwritten.retain(|service, (memory, _)| write(service, memory).is_err());
                let failed = service.and_then(|service| unwritten.get(&service));
                let _ = answer.send(failed.map_or(Ok(()), |(_, cause)| Err(cause.clone())));
            }
            Err(RecvTimeoutError::Timeout) => {
                unwritten.retain(|service, (memory, _)| write(service, memory).is_err())
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

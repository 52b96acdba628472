//! This file in the state directory has what must outlast every instance: which containers Rouse has
//! stopped, which image each release was proven with, and which services have volumes that no file names.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rouse_shared::config::ReleaseId;
use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::StateDir;
use serde::{Deserialize, Serialize};
use tracing::error;

use crate::store::{self, Durability};
use crate::task::{BlockingQueue, unblock};

#[derive(Clone)]
pub struct DurableState {
    path: PathBuf,
    entries: Arc<Mutex<Entries>>,
    /// This is what the file has.
    written: Arc<Mutex<Entries>>,
    disk: BlockingQueue,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries {
    /// Rouse has stopped or paused these containers of other people's, by id, and nobody else has stopped them since.
    pub stopped: BTreeSet<String>,
    pub pins: Vec<Pin>,
    /// Each of these has been given a volume for a `VOLUME` of its image. Like the volume, the entry is never removed.
    pub with_image_volumes: BTreeSet<ServiceId>,
}

/// A tag may move, so a release keeps to the image that it first became ready with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub service: ServiceId,
    pub release: ReleaseId,
    pub image_id: String,
    /// The image can be pulled again by this reference. One that never was in a registry has none.
    pub digest: Option<String>,
}

impl Entries {
    pub fn add_pin(&mut self, pin: &Pin) {
        if self.pin_of(&pin.service, pin.release).is_none() {
            self.pins.push(pin.clone());
        }
    }

    fn pin_of(&self, service: &ServiceId, release: ReleaseId) -> Option<&Pin> {
        self.pins.iter().find(|pin| pin.service == *service && pin.release == release)
    }
}

impl DurableState {
    pub async fn open(state_dir: &StateDir) -> io::Result<Self> {
        let path = state_dir.path().join("docker.json");
        let own_path = path.clone();
        let entries: Entries = unblock(move || store::read(&own_path)).await?.unwrap_or_default();
        Ok(Self {
            path,
            written: Arc::new(entries.clone().into()),
            entries: Arc::new(entries.into()),
            disk: BlockingQueue::default(),
        })
    }

    pub fn stopped(&self) -> BTreeSet<String> {
        self.entries.lock().stopped.clone()
    }

    pub async fn note_stopped(&self, container_id: &str) {
        let note = |entries: &mut Entries| {
            entries.stopped.insert(container_id.into());
        };
        self.change(note).await;
    }

    pub async fn forget_stopped(&self, container_id: &str) {
        self.change(|entries| entries.stopped.retain(|id| id != container_id)).await;
    }

    pub fn pin_of(&self, service: &ServiceId, release: ReleaseId) -> Option<Pin> {
        self.entries.lock().pin_of(service, release).cloned()
    }

    pub fn has_image_volumes(&self, service: &ServiceId) -> bool {
        self.entries.lock().with_image_volumes.contains(service)
    }

    pub async fn note_image_volumes(&self, service: &ServiceId) {
        let note = |entries: &mut Entries| {
            entries.with_image_volumes.insert(service.clone());
        };
        self.change(note).await;
    }

    /// Makes the change at once. The future writes it, and a write that fails is made up for by the next.
    pub fn change<Change: FnOnce(&mut Entries)>(
        &self,
        change: Change,
    ) -> impl Future<Output = ()> + use<Change> {
        change(&mut self.entries.lock());
        let durable = self.clone();
        async move {
            if *durable.entries.lock() != *durable.written.lock() {
                durable.disk.clone().run(move || durable.write()).await;
            }
        }
    }

    fn write(&self) {
        let entries = self.entries.lock().clone();
        match store::write(&self.path, &entries, Durability::PowerCut) {
            Ok(()) => *self.written.lock() = entries,
            Err(cause) => {
                error!(file = %self.path.display(), %cause, "cannot save what has been stopped and pinned")
            }
        }
    }
}

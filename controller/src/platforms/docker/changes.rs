//! A task that follows a container learns here that it is worth inspecting again.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub struct Changes(Mutex<HashMap<String, watch::Sender<()>>>);

impl Changes {
    /// Subscribe before inspecting, so that no change falls between the two.
    pub fn subscribe(&self, container_id: &str) -> watch::Receiver<()> {
        let mut senders = self.0.lock();
        senders.retain(|_, sender| !sender.is_closed());
        senders.entry(container_id.into()).or_default().subscribe()
    }

    pub fn announce(&self, container_id: &str) {
        if let Some(sender) = self.0.lock().get(container_id) {
            sender.send_replace(());
        }
    }

    pub fn announce_all(&self) {
        for sender in self.0.lock().values() {
            sender.send_replace(());
        }
    }
}

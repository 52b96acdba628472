//! This stores whether other gateways have been serving beside this one.
//!
//! A gateway that is restarted takes its Lease back at once, and its new proxy can name no others. Without this
//! record it could not tell being alone from being cut off from gateways that still use their slots.

use std::io;

use rouse_shared::state_dir::StateDir;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::store::{self, Durability};
use crate::task::unblock;

const FILE: &str = "peers.json";

#[derive(Default, Serialize, Deserialize)]
struct PeerRecord {
    has_peers: bool,
}

/// Returns what the previous controller has stored. Whatever is sent through the result is stored in turn.
pub fn open_peer_record(state_dir: &StateDir) -> io::Result<watch::Sender<bool>> {
    let path = state_dir.path().join(FILE);
    let stored: PeerRecord = store::read(&path)?.unwrap_or_default();
    let (has_peers, mut changes) = watch::channel(stored.has_peers);
    tokio::spawn(async move {
        while changes.changed().await.is_ok() {
            let record = PeerRecord { has_peers: *changes.borrow_and_update() };
            let own_path = path.clone();
            let written = unblock(move || store::write(&own_path, &record, Durability::PowerCut));
            if let Err(cause) = written.await {
                warn!(file = %path.display(), %cause, "cannot save whether there are other gateways");
            }
        }
    });
    Ok(has_peers)
}

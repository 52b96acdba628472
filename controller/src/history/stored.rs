//! The history is stored as one document, which is small enough for a ConfigMap.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use jiff::Timestamp;
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tracing::warn;

use super::uptime::{Phase, Uptime};
use super::{History, Recent, time_of_day};
use crate::store;

/// A ConfigMap holds 1 MiB.
pub(super) const MOST_BYTES: usize = 900 << 10;

#[derive(Serialize, Deserialize)]
struct Document<U, R> {
    since: Timestamp,
    uptimes: BTreeMap<ServiceId, U>,
    recent: BTreeMap<ServiceId, R>,
}

impl History {
    /// Goes on with what an earlier controller stored. Nothing depends on that, so one that cannot be read is left out.
    pub fn restore(&mut self, document: &[u8]) {
        let Ok(Document::<Uptime, Recent> { since, uptimes, recent }) = store::decode(document)
        else {
            return warn!(
                "the stored history is damaged or of a later release; beginning a new one"
            );
        };
        self.since = since;
        for (id, uptime) in uptimes {
            self.services.entry(id).or_default().uptime = Some(uptime);
        }
        for (id, recent) in recent {
            self.services.entry(id).or_default().recent = recent;
        }
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.has_unsaved_changes
    }

    /// Stops counting time as asleep or awake, since the controller is about to exit.
    pub fn close(&mut self, now: Instant) {
        let at = time_of_day(self.epoch, now);
        for uptime in self.services.values_mut().filter_map(|history| history.uptime.as_mut()) {
            self.has_unsaved_changes |= uptime.enter(Phase::Uncounted, at);
        }
    }

    /// Returns the document to store, and forgets the services that no longer `exist`. If not everything fits, the uptimes
    /// come first, and then the rest of the services that were active last.
    pub fn save(&mut self, exists: impl Fn(&ServiceId) -> bool) -> serde_json::Result<String> {
        self.has_unsaved_changes = false;
        self.services.retain(|id, _| exists(id));
        let mut services = Vec::from_iter(&self.services);
        services.sort_unstable_by_key(|(id, history)| (Reverse(history.recent.changed_at), *id));

        let mut room = MOST_BYTES;
        let uptimes =
            services.iter().filter_map(|(id, history)| Some((*id, history.uptime.as_ref()?)));
        let uptimes = encode_while_there_is_room(uptimes, &mut room)?;
        let recent = services.iter().map(|(id, history)| (*id, &history.recent));
        let recent = encode_while_there_is_room(recent, &mut room)?;
        store::encode(&Document { since: self.since, uptimes, recent })
    }
}

fn encode_while_there_is_room<'a>(
    entries: impl Iterator<Item = (&'a ServiceId, impl Serialize)>,
    room: &mut usize,
) -> serde_json::Result<BTreeMap<ServiceId, Box<RawValue>>> {
    let mut encoded = BTreeMap::new();
    for (id, entry) in entries {
        let json = to_raw_value(&entry)?;
        let Some(left) = room.checked_sub(id.as_str().len() + json.get().len() + r#""":,"#.len())
        else {
            break;
        };
        *room = left;
        encoded.insert(id.clone(), json);
    }
    Ok(encoded)
}

//! These are the other proxies that share this one's instances.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use std::time::Duration;

use arc_swap::ArcSwap;
use rouse_shared::link::SNAPSHOT_VALIDITY;
use rouse_shared::name::ProxyId;

use crate::clock;

pub struct PeerProxies {
    pub own: ProxyId,
    roster: ArcSwap<BTreeSet<ProxyId>>,
    /// The proxy said the last thing that the owner has answered at this time on [`clock`].
    answered: AtomicU64,
}

impl PeerProxies {
    /// `roster` is that of the proxy that this one replaces.
    pub fn new(roster: BTreeSet<ProxyId>) -> Self {
        Self {
            own: ProxyId(fastrand::u64(..)),
            roster: ArcSwap::from_pointee(roster),
            answered: clock::now().into(),
        }
    }

    pub fn roster(&self) -> BTreeSet<ProxyId> {
        BTreeSet::clone(&self.roster.load())
    }

    pub fn set_roster(&self, roster: BTreeSet<ProxyId>) {
        self.roster.store(Arc::new(roster));
    }

    pub fn note_answer(&self, said_at: u64) {
        self.answered.store(said_at, Relaxed);
    }

    /// Says whether the other proxies may have gone on without this one, so that its snapshots are
    /// no longer true.
    pub fn may_be_left_behind(&self) -> bool {
        self.roster.load().len() > 1 && self.silence() > SNAPSHOT_VALIDITY
    }

    /// Returns how long ago the proxy said the last thing that the owner has answered.
    pub fn silence(&self) -> Duration {
        Duration::from_micros(clock::now().saturating_sub(self.answered.load(Relaxed)))
    }
}

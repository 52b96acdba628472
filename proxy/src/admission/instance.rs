//! This is one instance's slots.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rouse_shared::link::{Endpoint, Outcomes, Streaming};
use tokio::net::TcpStream;

use super::sync::{AtomicBool, AtomicU32, AtomicU64};
use crate::transport::{ConnectionPool, Http2Pool};

/// The instance is not in the snapshot in force.
const RETIRED: u64 = 1 << 31;
/// The instance is left alone for a moment, because connecting to it failed.
const RESTING: u64 = 1 << 30;
/// The instance is never to be used again, whatever a snapshot says.
const SPENT: u64 = 1 << 29;
const COUNT: u64 = SPENT - 1;
/// Above the count and the flags is this proxy's share of the slots.
const SHARE_SHIFT: u32 = 32;
const BELOW_SHARE: u64 = (1 << SHARE_SHIFT) - 1;

/// An instance outlives snapshots, so that a swap cannot lose its count.
///
/// The flags and the share are in one word with the count. A request that still reads the previous
/// snapshot therefore either took its slot before the instance was retired or the share lowered,
/// and shows in the count that is reported afterwards, or fails to take one.
pub struct Instance {
    pub endpoint: Endpoint,
    pub pool: Arc<ConnectionPool<TcpStream>>,
    pub http2_pool: Arc<Http2Pool>,
    word: AtomicU64,
    /// Taking a slot adds this to the word.
    taken: u64,
    /// These streams have no slot. The last message on any of them was at that time.
    pub streams: AtomicU32,
    pub last_message: AtomicU64,
    /// These two say what has happened since the last report.
    has_succeeded: AtomicBool,
    has_failed: AtomicBool,
}

impl Instance {
    pub fn new(endpoint: Endpoint, is_oneshot: bool) -> Self {
        Self {
            endpoint,
            pool: Arc::default(),
            http2_pool: Arc::default(),
            word: AtomicU64::new(0),
            taken: if is_oneshot { SPENT + 1 } else { 1 },
            streams: AtomicU32::new(0),
            last_message: AtomicU64::new(0),
            has_succeeded: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        }
    }

    pub fn in_flight(&self) -> u32 {
        (self.word.load(SeqCst) & COUNT) as u32
    }

    /// A request counts as a stream before it gives up its slot, so this must be read after
    /// [`Self::in_flight`].
    pub fn streaming(&self, now: u64) -> Option<Streaming> {
        (self.streams.load(SeqCst) > 0).then(|| Streaming {
            instance: self.endpoint.instance,
            silent_micros: now.saturating_sub(self.last_message.load(SeqCst)),
        })
    }

    pub fn note_outcome(&self, is_success: bool) {
        let flag = if is_success { &self.has_succeeded } else { &self.has_failed };
        // Most requests only read, so threads do not contend for the flag.
        if !flag.load(SeqCst) {
            flag.store(true, SeqCst);
        }
    }

    pub fn take_outcomes(&self) -> Option<Outcomes> {
        let has_succeeded = self.has_succeeded.swap(false, SeqCst);
        let has_failed = self.has_failed.swap(false, SeqCst);
        (has_succeeded || has_failed).then_some(Outcomes { has_succeeded, has_failed })
    }

    pub fn has_anything_to_report(&self) -> bool {
        self.in_flight() > 0
            || self.streams.load(SeqCst) > 0
            || self.has_succeeded.load(SeqCst)
            || self.has_failed.load(SeqCst)
    }

    pub fn share(&self) -> u32 {
        (self.word.load(SeqCst) >> SHARE_SHIFT) as u32
    }

    /// With a flag set, what is below the share is more than any share.
    pub fn take(&self) -> bool {
        let taken = |word| (word & BELOW_SHARE < word >> SHARE_SHIFT).then(|| word + self.taken);
        self.word.fetch_update(SeqCst, SeqCst, taken).is_ok()
    }

    /// Frees a slot, and says whether the controller waits to hear of it: that was a retired
    /// instance's last request, or the slot is no longer this proxy's.
    pub fn give_back(&self) -> bool {
        let word = self.word.fetch_sub(1, SeqCst);
        if word & RETIRED == 0 { word & COUNT > word >> SHARE_SHIFT } else { word & COUNT == 1 }
    }

    pub fn is_spent(&self) -> bool {
        self.word.load(SeqCst) & SPENT != 0
    }

    pub fn takes_more(&self) -> bool {
        self.word.load(SeqCst) & (RETIRED | SPENT) == 0
    }

    pub fn spend(&self) {
        self.word.fetch_or(SPENT, SeqCst);
    }

    /// Notes that the instance is in the snapshot, which gives this proxy so many of its slots.
    pub fn allow(&self, slots: u32) {
        self.set_share(u64::from(slots).min(COUNT), 0);
        self.set_pools_open(true);
    }

    pub fn retire(&self) {
        self.set_share(0, RETIRED);
        self.set_pools_open(false);
    }

    fn set_pools_open(&self, is_open: bool) {
        self.pool.set_open(is_open);
        self.http2_pool.idle.set_open(is_open);
    }

    /// Says whether this changed anything.
    pub fn set_resting(&self, resting: bool) -> bool {
        let word = &self.word;
        let before =
            if resting { word.fetch_or(RESTING, SeqCst) } else { word.fetch_and(!RESTING, SeqCst) };
        (before & RESTING != 0) != resting
    }

    fn set_share(&self, slots: u64, retired: u64) {
        let changed = |word| Some(word & BELOW_SHARE & !RETIRED | retired | slots << SHARE_SHIFT);
        let _ = self.word.fetch_update(SeqCst, SeqCst, changed);
    }
}

//! This follows the permits that keep their service awake only while they are in use: those of TCP connections, and those
//! of calls within a group. They count against the same limits as any request.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::service::Service;
use crate::clock;

/// Calls within a group are work, and not a poll or a health check, once they have gone on for this long.
const LASTING_MICROS: u64 = 1_000_000;

/// These are one service's counts of such permits.
#[derive(Default)]
pub struct UsageCounts {
    open: AtomicU32,
    /// These are not merely open: they are held, being answered, or in a transaction.
    working: AtomicU32,
    working_for_group: AtomicU32,
    /// That has been above zero since this time.
    group_work_began: AtomicU64,
}

impl UsageCounts {
    pub fn open(&self) -> u32 {
        self.open.load(SeqCst)
    }

    pub fn working(&self, now: u64) -> u32 {
        let for_group = self.working_for_group.load(SeqCst);
        let has_lasted = now.saturating_sub(self.group_work_began.load(SeqCst)) >= LASTING_MICROS;
        self.working.load(SeqCst) + if has_lasted { for_group } else { 0 }
    }
}

pub struct Usage {
    service: Arc<Service>,
    is_working: bool,
    is_within_group: bool,
}

impl Usage {
    /// A permit begins by working, since it needs an instance.
    pub(super) fn new(service: Arc<Service>, is_within_group: bool) -> Self {
        let mut usage = Self { service, is_working: false, is_within_group };
        usage.set_working(true);
        usage.service.usage.open.fetch_add(1, SeqCst);
        usage
    }

    /// A member may connect before the gateway knows its address, or while its target is still asleep.
    pub fn mark_within_group(&mut self) {
        if !self.is_within_group {
            let was_working = self.is_working;
            self.set_working(false);
            self.is_within_group = true;
            self.set_working(was_working);
        }
    }

    /// Starts the service's idle period again, as the end of a request does.
    pub fn note_activity(&self, at: u64) {
        if !self.is_within_group {
            self.service.unreported.ended.store(at, SeqCst);
        }
    }

    pub fn set_working(&mut self, is_working: bool) {
        let counts = &self.service.usage;
        let count = if self.is_within_group { &counts.working_for_group } else { &counts.working };
        match (std::mem::replace(&mut self.is_working, is_working), is_working) {
            (false, true) => {
                if self.is_within_group && count.load(SeqCst) == 0 {
                    counts.group_work_began.store(clock::now(), SeqCst);
                }
                count.fetch_add(1, SeqCst);
            }
            (true, false) => {
                // In this order, every report shows the one or the other.
                self.note_activity(clock::now());
                count.fetch_sub(1, SeqCst);
            }
            _ => {}
        }
    }
}

/// This comes after the permit has left the service's load, so that no report takes one that is ending for a request.
impl Drop for Usage {
    fn drop(&mut self) {
        self.service.usage.open.fetch_sub(1, SeqCst);
    }
}

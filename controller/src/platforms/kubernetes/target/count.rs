//! A workload's replica count: what it is, whether Rouse may write it now, and who else does.

use std::time::Duration;

use tokio::time::Instant;

use crate::platforms::kubernetes::api::Fault;
use crate::platforms::kubernetes::workload::Seen;

/// A write that stands this long was not fought over.
const TRUCE: Duration = Duration::from_secs(600);
/// Once may be a person. Twice is a rival.
const STRIKES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A wake cannot wait that long.
const PAUSE_AT_ZERO: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Count {
    /// With the version that had it. `None` while the workload is not known to exist.
    known: Option<(u32, u64)>,
    /// Sent without an answer, so any of them may yet turn up.
    unconfirmed: Vec<u32>,
    is_writing: bool,
    failures: u32,
    pub fault: Option<Fault>,
    retry_at: Option<Instant>,
    /// Of the last write, until someone undoes it.
    written_at: Option<Instant>,
    strikes: u32,
    /// The name under which the count was last undone.
    pub rival: Option<String>,
    struck_at: Option<Instant>,
}

impl Count {
    pub fn known(&self) -> Option<u32> {
        self.known.map(|(replicas, _)| replicas)
    }

    /// The lowest that it may be.
    pub fn least(&self) -> Option<u32> {
        self.unconfirmed.iter().copied().chain(self.known()).min()
    }

    /// Whether the count may be something other than what is known.
    pub fn is_in_doubt(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn is_contested(&self) -> bool {
        self.strikes >= STRIKES
    }

    /// Says whether someone else has set the count, as they have when it is first seen.
    pub fn see(&mut self, seen: Option<&Seen>, now: Instant) -> bool {
        if self.written_at.or(self.struck_at).is_some_and(|at| now >= at + TRUCE) {
            (self.written_at, self.struck_at, self.strikes) = (None, None, 0);
        }
        let Some(&Seen { replicas, version, .. }) = seen else {
            (self.known, self.written_at) = (None, None);
            return false;
        };
        // The watch lags behind the answer to a write.
        if self.known.is_some_and(|(_, known)| version <= known) {
            return false;
        }
        let before = self.known.replace((replicas, version)).map(|(replicas, _)| replicas);
        let is_foreign =
            before.is_none() || (before != Some(replicas) && !self.unconfirmed.contains(&replicas));
        if is_foreign && (self.written_at.take().is_some() || self.is_writing) {
            (self.strikes, self.struck_at) = (self.strikes + 1, Some(now));
            self.rival = seen.and_then(|it| it.rival.clone());
        }
        is_foreign
    }

    /// When the next write may begin; `None` while one is under way.
    pub fn free_at(&self, now: Instant) -> Option<Instant> {
        let pause = match self.known() {
            Some(0) => PAUSE_AT_ZERO,
            _ => (FIRST_PAUSE * (1 << self.strikes.saturating_sub(STRIKES).min(8)))
                .min(LONGEST_PAUSE),
        };
        let truce = self.struck_at.filter(|_| self.is_contested()).map(|at| at + pause);
        (!self.is_writing).then(|| truce.max(self.retry_at).unwrap_or(now))
    }

    /// When the rival is taken to have given up.
    pub fn peace_at(&self) -> Option<Instant> {
        self.written_at.or(self.struck_at).filter(|_| self.is_contested()).map(|at| at + TRUCE)
    }

    /// `replicas` is `None` for a write that only prepares for a change.
    pub fn begin(&mut self, replicas: Option<u32>) {
        self.is_writing = true;
        self.unconfirmed.extend(replicas.filter(|it| !self.unconfirmed.contains(it)));
    }

    /// Takes the count and version that a change was answered with.
    pub fn finish(&mut self, outcome: Result<Option<(u32, u64)>, Fault>, now: Instant) {
        self.is_writing = false;
        let fault = outcome.as_ref().err();
        // One conflict is no trouble to report: the watch is about to bring the newer version.
        self.fault = fault.filter(|fault| !fault.is_conflict() || self.failures > 0).cloned();
        self.failures = if outcome.is_err() { self.failures + 1 } else { 0 };
        self.retry_at = fault.map(|fault| now + fault.pause(self.failures));
        match outcome {
            Ok(Some(written)) => {
                self.known =
                    self.known.map(|known| if known.1 > written.1 { known } else { written });
                self.written_at = Some(now);
                self.unconfirmed.clear();
            }
            Err(fault) if fault.had_no_effect() => self.unconfirmed.clear(),
            Ok(None) | Err(_) => {}
        }
    }
}

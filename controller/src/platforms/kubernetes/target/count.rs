//! A workload's replica count: what it is, whether Rouse may write it now, and who else does.

use std::time::Duration;

use tokio::time::Instant;

use crate::platforms::kubernetes::api::Fault;
use crate::platforms::kubernetes::workload::Seen;

/// A write that stands this long was not contested.
const TRUCE: Duration = Duration::from_secs(600);
/// A count that is undone once may be a person's doing. One that is undone twice has another
/// writer.
const STRIKES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A wake cannot wait as long as other writes.
const PAUSE_AT_ZERO: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Count {
    /// This is the count, with the version that had it. It is `None` while the workload is not
    /// known to exist.
    known: Option<(u32, u64)>,
    /// These counts were sent without an answer, so any of them may yet turn up.
    unconfirmed: Vec<u32>,
    is_writing: bool,
    failures: u32,
    pub fault: Option<Fault>,
    retry_at: Option<Instant>,
    /// This is the time of the last write, until someone undoes it.
    written_at: Option<Instant>,
    strikes: u32,
    /// The count was last undone by the field manager of this name.
    pub rival: Option<String>,
    struck_at: Option<Instant>,
}

impl Count {
    pub fn known(&self) -> Option<u32> {
        self.known.map(|(replicas, _)| replicas)
    }

    /// Returns the lowest that the count may be.
    pub fn least(&self) -> Option<u32> {
        self.unconfirmed.iter().copied().chain(self.known()).min()
    }

    /// Says whether the count may be something other than what is known.
    pub fn is_in_doubt(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn is_contested(&self) -> bool {
        self.strikes >= STRIKES
    }

    /// Takes in the workload, and says whether someone else has set the count, as they have when it
    /// is first seen.
    pub fn see(&mut self, seen: Option<&Seen>, now: Instant) -> bool {
        if self.written_at.or(self.struck_at).is_some_and(|at| now >= at + TRUCE) {
            self.written_at = None;
            self.struck_at = None;
            self.strikes = 0;
        }
        let Some(&Seen { replicas, version, .. }) = seen else {
            self.known = None;
            self.written_at = None;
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
            self.strikes += 1;
            self.struck_at = Some(now);
            self.rival = seen.and_then(|seen| seen.rival.clone());
        }
        is_foreign
    }

    /// Returns when the next write may begin, or `None` while one is under way.
    pub fn free_at(&self, now: Instant) -> Option<Instant> {
        let pause = match self.known() {
            Some(0) => PAUSE_AT_ZERO,
            _ => (FIRST_PAUSE * (1 << self.strikes.saturating_sub(STRIKES).min(8)))
                .min(LONGEST_PAUSE),
        };
        let truce = self.struck_at.filter(|_| self.is_contested()).map(|at| at + pause);
        (!self.is_writing).then(|| truce.max(self.retry_at).unwrap_or(now))
    }

    /// Returns when the other writer is taken to have given up.
    pub fn peace_at(&self) -> Option<Instant> {
        self.written_at.or(self.struck_at).filter(|_| self.is_contested()).map(|at| at + TRUCE)
    }

    /// `replicas` is `None` for a write that only prepares for a change.
    pub fn begin(&mut self, replicas: Option<u32>) {
        self.is_writing = true;
        self.unconfirmed.extend(replicas.filter(|replicas| !self.unconfirmed.contains(replicas)));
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

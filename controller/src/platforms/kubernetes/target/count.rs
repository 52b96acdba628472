//! This is a workload's replica count: what it is, whether Rouse may write it now, and who else
//! does.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff;
use crate::platforms::kubernetes::api::ApiError;
use crate::platforms::kubernetes::workload::ObservedWorkload;

/// A write that stands this long was not contested.
const CONTEST_MEMORY: Duration = Duration::from_secs(600);
/// A count that is undone once may be a person's doing. One that is undone twice has another
/// writer.
const OVERWRITES_TO_CONTEST: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A wake cannot wait as long as other writes.
const PAUSE_AT_ZERO: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ReplicaCount {
    /// This is the count, with the version that had it. It is `None` while the workload is not
    /// known to exist.
    known: Option<(u32, u64)>,
    /// These counts were sent without an answer, so any of them may yet turn up.
    unconfirmed: Vec<u32>,
    is_writing: bool,
    failures: u32,
    pub api_error: Option<ApiError>,
    retry_at: Option<Instant>,
    /// This is the time of the last write, until someone undoes it.
    written_at: Option<Instant>,
    overwrites: u32,
    /// The count was last undone by the field manager of this name.
    pub other_writer: Option<String>,
    overwritten_at: Option<Instant>,
}

impl ReplicaCount {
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

    pub fn is_surely_zero(&self) -> bool {
        self.known() == Some(0) && !self.is_in_doubt()
    }

    pub fn is_contested(&self) -> bool {
        self.overwrites >= OVERWRITES_TO_CONTEST
    }

    /// Takes in the workload, and says whether someone else has set the count, as they have when it
    /// is first seen. Where the size `is_owners`, only a change to or from zero undoes Rouse's work.
    pub fn observe(
        &mut self,
        observed: Option<&ObservedWorkload>,
        is_owners: bool,
        now: Instant,
    ) -> bool {
        if self.written_at.or(self.overwritten_at).is_some_and(|at| now >= at + CONTEST_MEMORY) {
            self.written_at = None;
            self.overwritten_at = None;
            self.overwrites = 0;
        }
        let Some(&ObservedWorkload { replicas, version, .. }) = observed else {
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
        let is_resizing = is_owners && replicas > 0 && before != Some(0);
        if is_foreign && !is_resizing && (self.written_at.take().is_some() || self.is_writing) {
            self.overwrites += 1;
            self.overwritten_at = Some(now);
            self.other_writer = observed.and_then(|observed| observed.other_writer.clone());
        }
        is_foreign
    }

    /// Returns when the next write may begin, or `None` while one is under way.
    pub fn free_at(&self, now: Instant) -> Option<Instant> {
        let pause = match self.known() {
            Some(0) => PAUSE_AT_ZERO,
            _ => {
                let times = self.overwrites.saturating_sub(OVERWRITES_TO_CONTEST);
                backoff::doubled(FIRST_PAUSE, times, LONGEST_PAUSE)
            }
        };
        let paused_until = self.overwritten_at.filter(|_| self.is_contested()).map(|at| at + pause);
        (!self.is_writing).then(|| paused_until.max(self.retry_at).unwrap_or(now))
    }

    /// Returns when the other writer is taken to have given up.
    pub fn contest_ends_at(&self) -> Option<Instant> {
        self.written_at
            .or(self.overwritten_at)
            .filter(|_| self.is_contested())
            .map(|at| at + CONTEST_MEMORY)
    }

    /// `replicas` is `None` for a write that only prepares for a change.
    pub fn begin(&mut self, replicas: Option<u32>) {
        self.is_writing = true;
        self.unconfirmed.extend(replicas.filter(|replicas| !self.unconfirmed.contains(replicas)));
    }

    /// Takes the count and version that a change was answered with.
    pub fn finish(&mut self, outcome: Result<Option<(u32, u64)>, ApiError>, now: Instant) {
        self.is_writing = false;
        let api_error = outcome.as_ref().err();
        // One conflict is no trouble to report: the watch is about to bring the newer version.
        self.api_error =
            api_error.filter(|api_error| !api_error.is_conflict() || self.failures > 0).cloned();
        self.failures = if outcome.is_err() { self.failures + 1 } else { 0 };
        self.retry_at = api_error.map(|api_error| now + api_error.pause(self.failures));
        match outcome {
            Ok(Some(written)) => {
                self.known =
                    self.known.map(|known| if known.1 > written.1 { known } else { written });
                self.written_at = Some(now);
                self.unconfirmed.clear();
            }
            Err(api_error) if api_error.had_no_effect() => self.unconfirmed.clear(),
            Ok(None) | Err(_) => {}
        }
    }
}

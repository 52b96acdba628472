//! A rollout decides which of a service's releases should run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_shared::config::{Release, ReleaseId, Service, UpdateStrategy};

use super::instances::InstanceSet;
use super::probation::Probation;
use super::release_state::ReleaseState;
use crate::planner::alarm::Alarm;
use crate::planner::model::Failure;

pub struct Rollout {
    /// This is the last release that was trusted.
    good: Option<ReleaseState>,
    /// This is the configured release, until it is trusted.
    candidate: Option<ReleaseState>,
    /// The candidate has become ready, and serves in the good one's place.
    probation: Option<Probation>,
    /// This release has failed its probation, for this reason. Trying it again would cost more requests, so
    /// that waits for an operator.
    rejected: Option<(ReleaseId, String)>,
    last_failure: Option<Failure>,
    failed_at: Option<Instant>,
    has_started_since_failure: bool,
}

/// One plan runs these releases.
#[derive(Default)]
pub struct Releases {
    /// The candidate gets one instance, to prove itself.
    pub proving: Option<ReleaseId>,
    /// This release gets as many instances as are wanted.
    pub serving: Option<ReleaseId>,
    /// No instance of another release may keep the fixed port of one of those.
    pub fixed_ports: Vec<(ReleaseId, u16)>,
    /// No instance of any other release may stay.
    pub is_exclusive: bool,
}

impl Rollout {
    pub fn new(good: Option<Arc<Release>>, rejected: Option<(ReleaseId, String)>) -> Self {
        let good = good.map(ReleaseState::new);
        Self {
            good,
            candidate: None,
            probation: None,
            rejected,
            last_failure: None,
            failed_at: None,
            has_started_since_failure: false,
        }
    }

    /// Returns the last release that became ready and has not been turned down.
    pub fn current(&self) -> Option<&ReleaseState> {
        if self.is_on_probation() { self.candidate() } else { self.good() }
    }

    /// Returns the candidate, unless that is the current release.
    pub fn pending(&self) -> Option<&ReleaseState> {
        self.candidate().filter(|_| !self.is_on_probation())
    }

    pub fn rejected(&self) -> Option<&(ReleaseId, String)> {
        self.rejected.as_ref()
    }

    pub fn is_on_probation(&self) -> bool {
        self.probation.is_some()
    }

    pub fn is_probation_running(&self) -> bool {
        self.probation.as_ref().is_some_and(Probation::is_running)
    }

    pub fn probation_mut(&mut self) -> Option<(ReleaseId, &mut Probation)> {
        Some((self.candidate.as_ref()?.id, self.probation.as_mut()?))
    }

    /// Returns the probation, if this release is on it.
    pub fn probation_of(&mut self, release: ReleaseId) -> Option<&mut Probation> {
        self.probation_mut().filter(|(id, _)| *id == release).map(|(_, probation)| probation)
    }

    pub fn blameless_on_probation(&self) -> Option<ReleaseId> {
        self.probation.as_ref().filter(|probation| !probation.has_only_failed())?;
        self.candidate().map(|candidate| candidate.id)
    }

    pub fn good(&self) -> Option<&ReleaseState> {
        self.good.as_ref()
    }

    pub fn candidate(&self) -> Option<&ReleaseState> {
        self.candidate.as_ref()
    }

    pub fn last_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref()
    }

    pub fn last_failure_mut(&mut self) -> Option<&mut Failure> {
        self.last_failure.as_mut()
    }

    pub fn failed_at(&self) -> Option<Instant> {
        self.failed_at
    }

    pub fn has_started_since_failure(&self) -> bool {
        self.has_started_since_failure
    }

    /// Says where to look if the release is one that someone else owns, whose instances Rouse cannot replace.
    pub fn how_to_inspect(&self, release: ReleaseId) -> Option<&'static str> {
        self.good().filter(|good| good.id == release)?.release.how_to_inspect()
    }

    /// Makes a release the candidate, unless it is the good one.
    pub fn begin(&mut self, release: &Release, id: ReleaseId) {
        let is_proven = self.good().is_some_and(|good| good.id == id);
        self.candidate = (!is_proven).then(|| ReleaseState::new(Arc::new(release.clone())));
        self.probation = None;
        self.rejected.take_if(|(rejected, _)| *rejected != id || is_proven);
        self.last_failure = self.rejected().map(|(_, message)| Failure::new(message));
    }

    /// Lets the release serve, if it is the candidate.
    pub fn begin_probation(&mut self, release: ReleaseId) {
        if self.rejected.is_none() && self.pending().is_some_and(|pending| pending.id == release) {
            self.probation = Some(Probation::default());
            self.last_failure = None;
        }
    }

    /// Turns the candidate down, for the last failure.
    pub fn reject(&mut self) {
        self.probation = None;
        let message = self.last_failure().map(|failure| failure.message.clone());
        self.rejected =
            self.candidate().map(|candidate| (candidate.id, message.unwrap_or_default()));
    }

    /// Makes a release the good one if it is the candidate, and says whether it was.
    pub fn promote(&mut self, release: ReleaseId) -> bool {
        let Some(proven) = self.candidate.take_if(|candidate| candidate.id == release) else {
            return false;
        };
        self.good = Some(proven);
        self.probation = None;
        self.rejected = None;
        self.last_failure = None;
        true
    }

    /// Notes that an instance has become ready, and says whether its release has no failures against it.
    pub fn record_start(&mut self, release: ReleaseId) -> bool {
        self.has_started_since_failure = true;
        let Some(release_state) = self.state_mut(release) else { return false };
        release_state.started();
        release_state.failures == 0
    }

    /// Holds a failure against its release, and returns the pause before the next attempt. `served`
    /// is for how long the instance had been ready, if it had.
    pub fn record_failure(
        &mut self,
        release: ReleaseId,
        failure: Failure,
        served: Option<Duration>,
        now: Instant,
    ) -> Duration {
        self.show_failure(failure, now);
        match (self.state_mut(release), served) {
            (Some(release_state), Some(served)) => release_state.crashed(served, now),
            (Some(release_state), None) => release_state.failed_to_start(now),
            (None, _) => Duration::ZERO,
        }
    }

    /// Shows a failure to operators without holding it against a release.
    pub fn show_failure(&mut self, failure: Failure, now: Instant) {
        self.last_failure = Some(failure);
        self.failed_at = Some(now);
        self.has_started_since_failure = false;
    }

    pub fn retry_now(&mut self, strategy: UpdateStrategy) {
        // Otherwise these would not be tried while the good release is awake.
        if (self.rejected.take().is_some() || self.is_exclusive(strategy))
            && let Some(candidate) = &mut self.candidate
        {
            candidate.reset_failures();
        }
        for release_state in self.good.iter_mut().chain(&mut self.candidate) {
            release_state.retry_now();
        }
    }

    /// A service that has gone to sleep in good order starts afresh.
    pub fn reset_failures(&mut self) {
        if let Some(good) = &mut self.good {
            good.reset_failures();
        }
    }

    /// Returns the pending release, unless trying it again would take the place of one that works.
    pub fn release_to_prove(&self, strategy: UpdateStrategy, wanted: u32) -> Option<ReleaseId> {
        let pending = self.pending().filter(|_| self.rejected.is_none())?;
        let would_displace = self.is_exclusive(strategy) && pending.failures > 0 && wanted > 0;
        (!would_displace).then_some(pending.id)
    }

    /// Adds the release that serves to the one that is being proven, if any is.
    pub fn choose(
        &self,
        proving: Option<ReleaseId>,
        instances: &InstanceSet,
        spec: &Service,
        alarm: &mut Alarm,
    ) -> Releases {
        let serving = match (self.current(), self.pending()) {
            (Some(good), Some(pending)) if proving.is_some() => {
                let timeout = spec.policy.startup_timeout;
                let may_serve = !self.is_exclusive(spec.update_strategy)
                    && should_serve_meanwhile(good, pending, instances, timeout, alarm);
                may_serve.then_some(good.id)
            }
            (current, _) => current.map(|current| current.id),
        };
        let release_states = self.candidate.iter().chain(&self.good);
        let chosen = release_states
            .filter(|release_state| [proving, serving].contains(&Some(release_state.id)));
        let fixed_ports = chosen.filter_map(|release_state| {
            Some((release_state.id, release_state.release.local_port?))
        });
        let is_exclusive = spec.update_strategy == UpdateStrategy::Recreate;
        Releases { proving, serving, fixed_ports: fixed_ports.collect(), is_exclusive }
    }

    /// Says whether there are two releases, which cannot run side by side.
    fn is_exclusive(&self, strategy: UpdateStrategy) -> bool {
        let Some((good, candidate)) = self.good().zip(self.candidate()) else { return false };
        let port = candidate.release.local_port;
        strategy == UpdateStrategy::Recreate || (port.is_some() && port == good.release.local_port)
    }

    fn state_mut(&mut self, release: ReleaseId) -> Option<&mut ReleaseState> {
        self.good
            .iter_mut()
            .chain(&mut self.candidate)
            .find(|release_state| release_state.id == release)
    }
}

/// Requests wait for the first try of a new release rather than wake the old one, unless that try is slow.
fn should_serve_meanwhile(
    good: &ReleaseState,
    candidate: &ReleaseState,
    instances: &InstanceSet,
    startup_timeout: Duration,
    alarm: &mut Alarm,
) -> bool {
    let is_slow = instances.iter().any(|instance| {
        instance.release == candidate.id
            && instance.is_starting()
            && (instance.obstacle.is_some()
                || alarm.poll(instance.since + startup_timeout / 2).is_ready())
    });
    let is_in_service =
        instances.any(|instance| instance.release == good.id && instance.is_ready());
    candidate.failures > 0 || is_slow || is_in_service
}

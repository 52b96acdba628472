//! A rollout decides which of a service's releases should run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rouse_shared::config::{Release, ReleaseId, Workload};

use super::instances::InstanceSet;
use super::release_state::ReleaseState;
use crate::planner::alarm::Alarm;
use crate::planner::model::Failure;

pub struct Rollout {
    /// This is the last release that became ready.
    good: Option<ReleaseState>,
    /// This is the configured release, until it has become ready.
    candidate: Option<ReleaseState>,
    last_failure: Option<Failure>,
}

/// One plan runs these releases.
#[derive(Default)]
pub struct Releases {
    /// The candidate gets one instance, to prove itself.
    pub proving: Option<ReleaseId>,
    /// The good release gets as many instances as are wanted.
    pub serving: Option<ReleaseId>,
    /// No instance of another release may keep the fixed port of one of those.
    pub fixed_ports: Vec<(ReleaseId, u16)>,
}

impl Rollout {
    pub fn new(good: Option<Arc<Release>>) -> Self {
        Self { good: good.map(ReleaseState::new), candidate: None, last_failure: None }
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

    /// Returns the workload if the release is one that someone else runs, whose instances Rouse
    /// cannot replace.
    pub fn borrowed_workload(&self, release: ReleaseId) -> Option<&Workload> {
        self.good().filter(|good| good.id == release)?.release.workload()
    }

    /// Makes a release the candidate, unless it is the good one, and returns its id.
    pub fn begin(&mut self, release: &Release) -> ReleaseId {
        let id = release.id();
        let is_proven = self.good().is_some_and(|good| good.id == id);
        self.candidate = (!is_proven).then(|| ReleaseState::new(Arc::new(release.clone())));
        self.last_failure = None;
        id
    }

    /// Makes a release the good one if it is the candidate, and says whether it was.
    pub fn promote(&mut self, release: ReleaseId) -> bool {
        let Some(proven) = self.candidate.take_if(|candidate| candidate.id == release) else {
            return false;
        };
        self.good = Some(proven);
        self.last_failure = None;
        true
    }

    /// Notes that an instance has become ready, and says whether its release has no failures against it.
    pub fn record_start(&mut self, release: ReleaseId) -> bool {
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
        self.last_failure = Some(failure);
        match (self.state_mut(release), served) {
            (Some(release_state), Some(served)) => release_state.crashed(served, now),
            (Some(release_state), None) => release_state.failed_to_start(now),
            (None, _) => Duration::ZERO,
        }
    }

    /// Shows a failure to operators without holding it against a release.
    pub fn record_obstacle(&mut self, failure: Failure) {
        self.last_failure = Some(failure);
    }

    pub fn retry_now(&mut self) {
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

    /// Returns the candidate, unless trying it would take its fixed port from a release that works.
    pub fn release_to_prove(&self, instances: &InstanceSet, wanted: u32) -> Option<ReleaseId> {
        let candidate = self.candidate()?;
        let is_underway =
            instances.any(|instance| instance.release == candidate.id && instance.is_starting());
        let would_displace = self.shares_one_port() && candidate.failures > 0 && wanted > 0;
        (is_underway || !would_displace).then_some(candidate.id)
    }

    /// Adds the release that serves to the one that is being proven, if any is.
    pub fn choose(
        &self,
        proving: Option<ReleaseId>,
        instances: &InstanceSet,
        startup_timeout: Duration,
        alarm: &mut Alarm,
    ) -> Releases {
        let serving = match (self.good(), self.candidate()) {
            (Some(good), Some(candidate)) if proving.is_some() => {
                let may_serve = !self.shares_one_port()
                    && should_serve_meanwhile(good, candidate, instances, startup_timeout, alarm);
                may_serve.then_some(good.id)
            }
            (good, _) => good.map(|good| good.id),
        };
        let tracks = self.candidate.iter().chain(&self.good);
        let chosen =
            tracks.filter(|release_state| [proving, serving].contains(&Some(release_state.id)));
        let fixed_ports = chosen.filter_map(|release_state| {
            Some((release_state.id, release_state.release.local_port?))
        });
        Releases { proving, serving, fixed_ports: fixed_ports.collect() }
    }

    fn shares_one_port(&self) -> bool {
        let port = |release_state: Option<&ReleaseState>| release_state?.release.local_port;
        port(self.candidate()).is_some() && port(self.candidate()) == port(self.good())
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

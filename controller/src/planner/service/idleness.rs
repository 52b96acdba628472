//! This decides whether a service should be awake.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rouse_shared::config::Scaling;

use super::prewarm::{self, Forecast};
use super::scaling::Reason;
use crate::capacity::Rank;
use crate::planner::alarm::Alarm;
use crate::planner::model::PersistedState;

/// Short requests are rarely in flight when a report is made. Traffic that has gone on this long,
/// with no gap as long, counts as if they were.
const STEADY: Duration = Duration::from_secs(1);
/// After this long without a request, a service's room may go to another's growth. Before that, it
/// may go only to another's first instance.
const YIELDS_AFTER: Duration = Duration::from_secs(5);

pub struct Idleness {
    /// The idle period starts here. It is `None` while the service is asleep.
    active_at: Option<Instant>,
    /// Nobody has asked for the service since it was started to prove a release.
    is_only_proving: bool,
    /// The program has exited by itself, so any requests still reported in flight are over.
    has_finished: bool,
    /// An operator's request stays until it has been met.
    asked: Option<ManualRequest>,
    /// The service has had requests without a gap since then.
    streak_from: Option<Instant>,
    /// The last request ended then. An operator's command clears this, and with it any expectation.
    quiet_since: Option<Instant>,
    gaps: Vec<f64>,
    forecast: Option<Forecast>,
    start_took: Duration,
    epoch: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum ManualRequest {
    Wake,
    Sleep,
}

/// A service should be awake or asleep, for a reason.
#[derive(Clone, Copy)]
pub enum WakeDecision {
    Awake(Reason),
    Asleep(Reason),
}

/// These facts about the rest of the service bear on its idleness.
pub struct IdlenessInputs {
    pub has_requests: bool,
    pub has_streams: bool,
    pub has_connections: bool,
    pub is_on_probation: bool,
    /// The first instance is on its way.
    pub is_waking: bool,
    /// There may be requests that no proxy has reported.
    pub lacks_reports: bool,
}

impl Idleness {
    pub fn new(persisted: &PersistedState, settings: &Scaling, epoch: Instant) -> Self {
        let since_epoch = persisted.quiet_since.map(Duration::from_millis);
        let mut idleness = Self {
            active_at: None,
            is_only_proving: false,
            has_finished: false,
            asked: None,
            streak_from: None,
            quiet_since: since_epoch.and_then(|elapsed| epoch.checked_add(elapsed)),
            gaps: persisted.gaps.iter().copied().filter(|gap| (0.0..1e9).contains(gap)).collect(),
            forecast: None,
            start_took: Duration::ZERO,
            epoch,
        };
        idleness.update_forecast(settings);
        idleness
    }

    pub fn active_at(&self) -> Option<Instant> {
        self.active_at
    }

    pub fn is_asked_to_wake(&self) -> bool {
        self.asked == Some(ManualRequest::Wake)
    }

    pub fn is_asked_to_sleep(&self) -> bool {
        self.asked == Some(ManualRequest::Sleep)
    }

    pub fn gaps(&self) -> &[f64] {
        &self.gaps
    }

    pub fn quiet_since_millis(&self) -> Option<u64> {
        self.quiet_since.map(|at| (at - self.epoch).as_millis() as u64)
    }

    pub fn ask_to_wake(&mut self, now: Instant) {
        self.asked = Some(ManualRequest::Wake);
        self.mark_active(now);
    }

    pub fn ask_to_sleep(&mut self) {
        self.asked = Some(ManualRequest::Sleep);
    }

    /// Ends an operator's request to wake, because it has been met or has failed.
    pub fn finish_wake(&mut self) {
        self.asked.take_if(|asked| *asked == ManualRequest::Wake);
    }

    pub fn expect_nothing(&mut self) {
        self.quiet_since = None;
    }

    pub fn mark_active(&mut self, now: Instant) {
        self.active_at = Some(now);
        self.is_only_proving = false;
        self.has_finished = false;
    }

    /// The service stays awake only for its probation, unless a request comes meanwhile.
    pub fn mark_proving(&mut self, now: Instant) {
        self.mark_active(now);
        self.is_only_proving = true;
    }

    pub fn is_only_proving(&self) -> bool {
        self.is_only_proving
    }

    pub fn mark_finished(&mut self) {
        self.mark_asleep();
        self.has_finished = true;
    }

    /// Returns how many of the reported `requests`, of which some are `held`, still need an instance.
    pub fn live_requests(&self, requests: u32, held: u32) -> u32 {
        if self.has_finished { held } else { requests }
    }

    pub fn start_took(&self) -> Duration {
        self.start_took
    }

    /// After this, only a new request or an operator wakes the service.
    pub fn mark_asleep(&mut self) {
        self.active_at = None;
        self.asked = None;
        self.is_only_proving = false;
    }

    /// A service that is asleep stays so.
    pub fn restart_idle_period(&mut self, now: Instant) {
        if self.active_at.is_some() {
            self.active_at = Some(now);
        }
    }

    /// Notes that the service had requests at that time, which keeps it awake if it is.
    pub fn record_requests(&mut self, at: Instant, is_serving: bool) {
        if is_serving && self.active_at.is_some_and(|before| at <= before + STEADY) {
            self.streak_from.get_or_insert(at);
        } else {
            self.streak_from = None;
        }
        self.active_at = self.active_at.map(|before| before.max(at));
        self.is_only_proving = false;
    }

    /// Ends the gap since the last request, and says whether `prewarm` has learned from it.
    pub fn learn_gap(&mut self, ended_at: Instant, settings: &Scaling) -> bool {
        let began_at = self.quiet_since;
        self.quiet_since = began_at.max(Some(ended_at));
        let Some(began_at) = began_at.filter(|_| settings.prewarm) else { return false };
        let has_learned = prewarm::learn(&mut self.gaps, ended_at - began_at, settings.idle);
        if has_learned {
            self.update_forecast(settings);
        }
        has_learned
    }

    pub fn record_start(&mut self, took: Duration, settings: &Scaling) {
        self.start_took = took;
        self.update_forecast(settings);
    }

    pub fn update_forecast(&mut self, settings: &Scaling) {
        self.forecast = if settings.prewarm {
            prewarm::forecast(&self.gaps, settings.idle, self.start_took)
        } else {
            None
        };
    }

    pub fn decide(
        &self,
        settings: &Scaling,
        inputs: &IdlenessInputs,
        alarm: &mut Alarm,
    ) -> WakeDecision {
        let expectation = self.expectation(alarm);
        let idle = match (&self.forecast, self.quiet_since) {
            _ if self.is_only_proving => settings.idle.min(settings.probation),
            (Some(forecast), Some(_)) => Duration::from_secs_f64(forecast.linger),
            _ => settings.idle,
        };
        if inputs.has_requests {
            return WakeDecision::Awake(Reason::Requests);
        }
        match (self.asked, expectation) {
            (Some(ManualRequest::Wake), _) => return WakeDecision::Awake(Reason::WakeAsked),
            (Some(ManualRequest::Sleep), _) => return WakeDecision::Asleep(Reason::SleepAsked),
            (None, Some(expected @ WakeDecision::Awake(_))) => return expected,
            (None, _) => {}
        }
        let Some(active_at) = self.active_at else {
            return expectation.unwrap_or(WakeDecision::Asleep(Reason::NoRequests));
        };
        let mut is_within = |period| alarm.poll(active_at + period).is_pending();
        if inputs.lacks_reports {
            WakeDecision::Awake(Reason::NoProxy)
        } else if inputs.has_streams && settings.stream_idle.is_none_or(&mut is_within) {
            WakeDecision::Awake(Reason::Streams)
        } else if inputs.has_connections && settings.stream_idle.is_none_or(&mut is_within) {
            WakeDecision::Awake(Reason::Connections(settings.stream_idle))
        } else if inputs.is_waking || is_within(idle) {
            // A start is seen through, or a program slower than its idle period would never be up.
            WakeDecision::Awake(if self.is_only_proving {
                Reason::Proving
            } else {
                Reason::RecentlyActive(idle)
            })
        } else if inputs.is_on_probation {
            WakeDecision::Awake(Reason::Proving)
        } else if self.is_only_proving {
            expectation.unwrap_or(WakeDecision::Asleep(Reason::Proven))
        } else {
            expectation.unwrap_or(WakeDecision::Asleep(Reason::Idle(idle)))
        }
    }

    /// Ranks the service's claim to room by its own traffic, which `has_requests` says is going on.
    pub fn rank(&self, has_requests: bool, alarm: &mut Alarm) -> Rank {
        if has_requests || self.is_asked_to_wake() {
            return Rank::Busy;
        }
        let Some(active_at) = self.active_at.filter(|_| !self.is_only_proving) else {
            return Rank::Idle(Reverse(None));
        };
        let is_steady = self.streak_from.is_some_and(|from| active_at >= from + STEADY);
        if is_steady && alarm.poll(active_at + STEADY).is_pending() {
            Rank::Busy
        } else if alarm.poll(active_at + YIELDS_AFTER).is_pending() {
            Rank::RecentlyBusy
        } else {
            Rank::Idle(Reverse(Some(active_at)))
        }
    }

    pub fn explain_prewarm(&self) -> String {
        let learned = format!("gaps between requests learned: {}", self.gaps.len());
        match &self.forecast {
            Some(Forecast { linger, expected }) => format!(
                "{learned}; it stays {linger:.0} s after a request, and is awake again from {:.0} s to {:.0} s after it",
                expected.start(),
                expected.end(),
            ),
            None => {
                format!("{learned}; no pattern does better than idle_seconds yet, so that applies")
            }
        }
    }

    /// Says whether the next request is expected now or only later. `None` means that none is expected.
    fn expectation(&self, alarm: &mut Alarm) -> Option<WakeDecision> {
        let quiet_since = self.quiet_since?;
        let expected = &self.forecast.as_ref()?.expected;
        let from = Duration::from_secs_f64(*expected.start());
        let until = Duration::from_secs_f64(*expected.end());
        if alarm.poll(quiet_since + from).is_pending() {
            Some(WakeDecision::Asleep(Reason::NotExpected(from)))
        } else if alarm.poll(quiet_since + until).is_pending() {
            Some(WakeDecision::Awake(Reason::Expected(until)))
        } else {
            None
        }
    }
}

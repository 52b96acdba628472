//! This says what each service has been doing, for people to look at. Nothing is decided from it. It takes a few
//! kilobytes per service, and is stored so that the next controller can go on with it.

mod series;
mod stored;
#[cfg(test)]
mod tests;
mod uptime;
mod wakes;

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;
use jiff::Timestamp;
use rouse_shared::link::{Demand, Served};
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};

use crate::api::{Series, ServiceEvent, StackWake, Wake};
use crate::planner::{Action, Command, InstanceCount, Note, Planner};
use series::Buckets;
pub use uptime::TimeSpent;
use uptime::{Phase, Uptime};
use wakes::{Outcome, Wakes};

/// This many wakes, events and requests are kept of each service.
const MOST_KEPT: usize = 20;

pub struct History {
    /// This is the beginning of 1970 on the driver's clock.
    epoch: Instant,
    since: Timestamp,
    services: HashMap<ServiceId, ServiceHistory>,
    has_unsaved_changes: bool,
}

#[derive(Default)]
struct ServiceHistory {
    /// Only a service that can sleep has this, and only once it has run.
    uptime: Option<Uptime>,
    recent: Recent,
}

#[derive(Default, Serialize, Deserialize)]
struct Recent {
    changed_at: Timestamp,
    buckets: Buckets,
    wakes: Wakes,
    events: VecDeque<ServiceEvent>,
    requests: VecDeque<Served>,
}

/// This is what a service has been doing lately. Each list has the latest first.
pub struct RecentActivity {
    pub series: Series,
    pub wakes: Vec<Wake>,
    pub events: Vec<ServiceEvent>,
    pub requests: Vec<Served>,
}

impl History {
    pub fn new(epoch: Instant, now: Instant) -> Self {
        let since = time_of_day(epoch, now);
        Self { epoch, since, services: HashMap::default(), has_unsaved_changes: false }
    }

    /// Follows the time of day, which has jumped.
    pub fn set_epoch(&mut self, epoch: Instant) {
        self.epoch = epoch;
    }

    /// Records a plan. The planner's counts are those at the end of it, so they are read after all its notes.
    pub fn record_plan(&mut self, actions: &[Action], planner: &Planner, now: Instant) {
        for action in actions {
            match action {
                Action::Note(service, note) => self.record_note(service, note, now),
                Action::Forget(service) => {
                    self.has_unsaved_changes |= self.services.remove(service).is_some()
                }
                _ => {}
            }
        }
        for action in actions {
            let service = match action {
                Action::Note(service, _) | Action::Start(service, ..) => service,
                Action::Publish(snapshot) => &snapshot.service,
                _ => continue,
            };
            if let Some(count) = planner.instance_count(service) {
                self.record_count(service, count, now);
            }
        }
    }

    pub fn record_demand(&mut self, demand: &Demand, now: Instant) {
        if demand.ended > 0 && self.services.contains_key(&demand.service) {
            let (recent, at) = self.change(&demand.service, now);
            recent.buckets.count_requests(demand.ended, at);
        }
    }

    pub fn record_request(&mut self, id: &ServiceId, served: Served, now: Instant) {
        if self.services.contains_key(id) {
            push_latest(&mut self.change(id, now).0.requests, served);
        }
    }

    pub fn record_launch(&mut self, id: &ServiceId, now: Instant) {
        if self.services.contains_key(id) {
            let (recent, at) = self.change(id, now);
            recent.wakes.launch(at);
        }
    }

    pub fn record_command(&mut self, id: &ServiceId, command: Command, now: Instant) {
        let text = match command {
            Command::Stop => "Told to stop",
            Command::Resume => "Told to resume",
            Command::Wake => "Told to wake",
            Command::Sleep => "Told to sleep",
        };
        let (recent, at) = self.change(id, now);
        recent.add_event(text.into(), at);
    }

    /// Returns the moment at which the first controller began this history, in milliseconds since 1970.
    pub fn since(&self) -> i64 {
        self.since.as_millisecond()
    }

    pub fn time_spent(&self, id: &ServiceId, now: Instant) -> Option<TimeSpent> {
        Some(self.services.get(id)?.uptime.as_ref()?.spent(time_of_day(self.epoch, now)))
    }

    pub fn recent(&self, id: &ServiceId, now: Instant) -> RecentActivity {
        let blank = Recent::default();
        let recent = self.services.get(id).map_or(&blank, |history| &history.recent);
        let at = time_of_day(self.epoch, now);
        RecentActivity {
            series: recent.buckets.series(at),
            wakes: recent.wakes.describe(at),
            events: recent.events.clone().into(),
            requests: recent.requests.clone().into(),
        }
    }

    /// Returns a service's latest wake together with any of its `relatives`.
    pub fn stack_wake<'a>(
        &self,
        id: &ServiceId,
        relatives: impl Iterator<Item = &'a ServiceId>,
    ) -> Option<StackWake> {
        let wakes_of = |id: &'a ServiceId| Some((id, &self.services.get(id)?.recent.wakes));
        let all: Vec<_> = relatives.filter_map(wakes_of).collect();
        self.services.get(id)?.recent.wakes.latest_with(&all)
    }

    fn record_note(&mut self, id: &ServiceId, note: &Note, now: Instant) {
        if matches!(note, Note::State(..)) {
            return;
        }
        let epoch = self.epoch;
        let (recent, at) = self.change(id, now);
        match note {
            Note::Waking { reason, queued_since, with } => {
                let stack = with.as_ref().map(|wake| (&wake.stack, time_of_day(epoch, wake.began)));
                recent.wakes.begin(reason, time_of_day(epoch, *queued_since), stack, at);
                recent.add_event(format!("Waking: {reason}"), at);
            }
            Note::Ready { after, .. } => {
                recent.wakes.end(Outcome::Ready, at);
                recent
                    .add_event(format!("An instance is ready after {} ms", after.as_millis()), at);
            }
            Note::Failed { message, .. } => {
                recent.wakes.end(Outcome::Failed, at);
                recent.add_warning(format!("An instance {message}"), at);
            }
            Note::Proven(release) => recent.add_event(format!("Release {release} is proven"), at),
            Note::RolledBack(release) => recent.add_warning(
                format!("Release {release} failed on probation, and the last good one is back"),
                at,
            ),
            Note::Obstructed { message } => {
                recent.add_warning(format!("An instance {message}"), at)
            }
            Note::Sleeping { reason } => recent.add_event(format!("Going to sleep: {reason}"), at),
            Note::DrainLimit(_) => {
                recent.add_warning("An instance was stopped at the drain limit".into(), at)
            }
            Note::State(..) => {}
        }
    }

    fn record_count(&mut self, id: &ServiceId, count: InstanceCount, now: Instant) {
        let at = time_of_day(self.epoch, now);
        let ServiceHistory { uptime, recent } = self.services.entry(id.clone()).or_default();
        if !count.is_starting {
            recent.wakes.end(Outcome::BrokenOff, at);
        }
        if count.can_sleep && count.is_ready {
            uptime.get_or_insert_with(|| Uptime::new(at));
        }
        let has_new_phase =
            uptime.as_mut().is_some_and(|uptime| uptime.enter(Phase::of(count), at));
        let has_new_size = recent.buckets.set_size(count.instances, count.ceiling, at);
        self.has_unsaved_changes |= has_new_phase || has_new_size;
    }

    /// Returns what is about to change, and the time of day.
    fn change(&mut self, id: &ServiceId, now: Instant) -> (&mut Recent, Timestamp) {
        let at = time_of_day(self.epoch, now);
        let recent = &mut self.services.entry(id.clone()).or_default().recent;
        recent.changed_at = at;
        self.has_unsaved_changes = true;
        (recent, at)
    }
}

impl Recent {
    fn add_event(&mut self, text: String, at: Timestamp) {
        let event = ServiceEvent { at: at.as_millisecond(), text, is_warning: false };
        push_latest(&mut self.events, event);
    }

    fn add_warning(&mut self, text: String, at: Timestamp) {
        let event = ServiceEvent { at: at.as_millisecond(), text, is_warning: true };
        push_latest(&mut self.events, event);
    }
}

fn time_of_day(epoch: Instant, moment: Instant) -> Timestamp {
    Timestamp::UNIX_EPOCH.checked_add(moment - epoch).unwrap_or(Timestamp::MAX)
}

/// Returns the seconds from one time of day to a later one. That is never negative, though the clock may be set back.
fn seconds_between(earlier: Timestamp, later: Timestamp) -> f64 {
    later.duration_since(earlier).as_secs_f64().max(0.0)
}

fn push_latest<T>(latest: &mut VecDeque<T>, item: T) {
    latest.truncate(MOST_KEPT - 1);
    latest.push_front(item);
}

//! This says what each service has been doing, for people to look at. Nothing is decided from it,
//! and it is kept in memory only, within a few kilobytes per service.

mod series;
mod stack_wake;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;
use rouse_shared::link::{Demand, Served};
use rouse_shared::name::ServiceId;

use crate::api::{Activity, Runtime, ServiceEvent, StackWake, Wake};
use crate::planner::{Action, Command, InstanceCount, Note, Planner};
use series::Buckets;
use stack_wake::Part;

/// This many wakes, events and requests are kept of each service.
const MOST_KEPT: usize = 20;

pub struct History {
    began: Instant,
    /// This is the same moment, in milliseconds since 1970.
    pub since: i64,
    services: HashMap<ServiceId, ServiceHistory>,
}

#[derive(Default)]
struct ServiceHistory {
    buckets: Buckets,
    wakes: VecDeque<Wake>,
    /// These are the service's parts in its latest wakes together with others.
    parts: VecDeque<Part>,
    events: VecDeque<ServiceEvent>,
    requests: VecDeque<Served>,
    /// A request has been held since then, with no instance coming.
    awaited: Option<Instant>,
    /// The latest wake entered its present stage then.
    stage: Option<Instant>,
    instances: u32,
    /// This is the time spent asleep. It is `None` for a pool or a function.
    saved: Option<Duration>,
    asleep_since: Option<Instant>,
}

impl History {
    pub fn new(now: Instant) -> Self {
        Self { began: now, since: Timestamp::now().as_millisecond(), services: HashMap::default() }
    }

    /// Records an action that the planner has just decided on.
    pub fn record(&mut self, action: &Action, planner: &Planner, now: Instant) {
        let service = match action {
            Action::Forget(service) => return self.forget(service),
            Action::Note(service, note) => {
                self.note(service, note, now);
                service
            }
            Action::Start(service, ..) => service,
            Action::Publish(snapshot) => &snapshot.service,
            _ => return,
        };
        if let Some(count) = planner.instance_count(service) {
            self.set_instance_count(service, count, now);
        }
    }

    fn set_instance_count(&mut self, id: &ServiceId, count: InstanceCount, now: Instant) {
        let history = self.services.entry(id.clone()).or_default();
        history.buckets.set_size(count.instances, count.ceiling, now - self.began);
        history.saved = count.is_asleep.map(|_| history.saved(now).unwrap_or_default());
        history.instances = count.instances;
        history.asleep_since = (count.is_asleep == Some(true)).then_some(now);
    }

    pub fn record_demand(&mut self, demand: &Demand, now: Instant) {
        if let Some(history) = self.services.get_mut(&demand.service) {
            history.buckets.count_requests(demand.ended, now - self.began);
            history.awaited =
                (demand.held > 0 && history.instances == 0).then(|| history.awaited.unwrap_or(now));
        }
    }

    pub fn record_request(&mut self, id: &ServiceId, served: Served) {
        if let Some(history) = self.services.get_mut(id) {
            push_latest(&mut history.requests, served);
        }
    }

    pub fn note_launch(&mut self, id: &ServiceId, now: Instant) {
        if let Some(ServiceHistory { wakes, stage: Some(stage), .. }) = self.services.get_mut(id)
            && let Some(wake) = wakes.front_mut().filter(|wake| wake.launch_ms.is_none())
        {
            wake.launch_ms = Some(milliseconds(now - std::mem::replace(stage, now)));
        }
    }

    pub fn note_command(&mut self, id: &ServiceId, command: Command) {
        let text = match command {
            Command::Stop => "Told to stop",
            Command::Resume => "Told to resume",
            Command::Wake => "Told to wake",
            Command::Sleep => "Told to sleep",
        };
        self.services.entry(id.clone()).or_default().add_event(text.into());
    }

    fn note(&mut self, id: &ServiceId, note: &Note, now: Instant) {
        let history = self.services.entry(id.clone()).or_default();
        match note {
            Note::Waking { reason, with } => {
                if let Some(wake) = with {
                    push_latest(&mut history.parts, Part::begin(wake, reason, now));
                }
                let queued_ms = milliseconds(now - history.awaited.take().unwrap_or(now));
                let at = Timestamp::now().as_millisecond();
                push_latest(
                    &mut history.wakes,
                    Wake {
                        at,
                        reason: reason.clone(),
                        queued_ms,
                        launch_ms: None,
                        start_ms: None,
                        has_failed: false,
                    },
                );
                history.stage = Some(now);
                history.add_event(format!("Waking: {reason}"));
            }
            Note::Ready { after, .. } => {
                history.end_part(false, now);
                history.end_wake(|wake, stage| wake.start_ms = Some(milliseconds(now - stage)));
                history.add_event(format!("An instance is ready after {} ms", after.as_millis()));
            }
            Note::Failed { message, .. } => {
                history.end_part(true, now);
                history.end_wake(|wake, _| wake.has_failed = true);
                history.add_warning(format!("An instance {message}"));
            }
            Note::Proven(release) => history.add_event(format!("Release {release} is proven")),
            Note::RolledBack(release) => history.add_warning(format!(
                "Release {release} failed on probation, and the last good one is back"
            )),
            Note::Obstructed { message } => history.add_warning(format!("An instance {message}")),
            Note::Sleeping { reason } => history.add_event(format!("Going to sleep: {reason}")),
            Note::State(..) => {}
            Note::DrainLimit(_) => {
                history.add_warning("An instance was stopped at the drain limit".into())
            }
        }
    }

    fn forget(&mut self, id: &ServiceId) {
        self.services.remove(id);
    }

    /// Returns a service's latest wake together with any of its `relatives`.
    pub fn stack_wake<'a>(
        &self,
        id: &ServiceId,
        relatives: impl Iterator<Item = &'a ServiceId>,
    ) -> Option<StackWake> {
        let parts_of = |id: &'a ServiceId| Some((id, &self.services.get(id)?.parts));
        let all: Vec<_> = relatives.filter_map(parts_of).collect();
        self.services.get(id)?.parts.iter().find_map(|own| own.timeline(&all))
    }

    pub fn saved_seconds(&self, id: &ServiceId, now: Instant) -> Option<f64> {
        Some(self.services.get(id)?.saved(now)?.as_secs_f64())
    }

    pub fn activity(
        &self,
        id: &ServiceId,
        runtime: Runtime,
        urls: Vec<String>,
        now: Instant,
    ) -> Activity {
        let blank = ServiceHistory::default();
        let history = self.services.get(id).unwrap_or(&blank);
        Activity {
            runtime,
            urls,
            saved_seconds: self.saved_seconds(id, now),
            series: history.buckets.series(now - self.began),
            wakes: history.wakes.clone().into(),
            events: history.events.clone().into(),
            requests: history.requests.clone().into(),
        }
    }
}

impl ServiceHistory {
    fn saved(&self, now: Instant) -> Option<Duration> {
        Some(self.saved? + (now - self.asleep_since.unwrap_or(now)))
    }

    fn add_event(&mut self, text: String) {
        let at = Timestamp::now().as_millisecond();
        push_latest(&mut self.events, ServiceEvent { at, text, is_warning: false });
    }

    fn add_warning(&mut self, text: String) {
        let at = Timestamp::now().as_millisecond();
        push_latest(&mut self.events, ServiceEvent { at, text, is_warning: true });
    }

    fn end_part(&mut self, has_failed: bool, now: Instant) {
        if let Some(part) = self.parts.front_mut().filter(|_| self.stage.is_some()) {
            part.end(has_failed, now);
        }
    }

    fn end_wake(&mut self, end: impl FnOnce(&mut Wake, Instant)) {
        if let Some((stage, wake)) = self.stage.take().zip(self.wakes.front_mut()) {
            end(wake, stage);
        }
    }
}

fn push_latest<T>(latest: &mut VecDeque<T>, item: T) {
    latest.truncate(MOST_KEPT - 1);
    latest.push_front(item);
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use rouse_shared::name::InstanceId;

    use super::*;

    #[test]
    fn a_wake_is_split_into_its_stages_and_only_time_asleep_counts_as_saved() {
        let (began, id): (_, ServiceId) = (Instant::now(), "a/b".parse().unwrap());
        let mut history = History::new(began);
        let at = |seconds| began + Duration::from_secs(seconds);
        let count = |instances, is_asleep| InstanceCount {
            instances,
            ceiling: 1,
            is_asleep: Some(is_asleep),
        };
        let held = serde_json::json!({ "service": id, "generation": 1, "requests": 1, "held": 1, "at_micros": 0, "request_micros": 0, "busy": [], "refused": [] });
        history.set_instance_count(&id, count(0, true), at(0));
        for second in [10, 11] {
            history.record_demand(&serde_json::from_value(held.clone()).unwrap(), at(second));
        }
        history.note(&id, &Note::Waking { reason: "asked".into(), with: None }, at(12));
        history.set_instance_count(&id, count(1, false), at(12));
        history.note_launch(&id, at(15));
        history.note(&id, &Note::Ready { instance: InstanceId(1), after: Duration::ZERO }, at(19));
        let wake = &history.services[&id].wakes[0];
        assert_eq!(
            (wake.queued_ms, wake.launch_ms, wake.start_ms),
            (2000.0, Some(3000.0), Some(4000.0))
        );

        history.set_instance_count(&id, count(0, true), at(100));
        assert_eq!(history.saved_seconds(&id, at(105)), Some(17.0));
    }
}

//! What each service has been doing, for people to look at. Nothing is decided from it, and it is
//! kept in memory only, within a few kilobytes per service.

mod series;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;
use rouse_shared::link::{Demand, Served};
use rouse_shared::name::ServiceId;

use crate::api::{Activity, Happening, Runtime, Wake};
use crate::planner::{Action, Command, Headcount, Note, Planner};
use series::Steps;

/// This many wakes, events and requests are kept of each service.
const MOST_KEPT: usize = 20;

pub struct History {
    began: Instant,
    /// This is the same moment, in milliseconds since 1970.
    pub since: i64,
    services: HashMap<ServiceId, Story>,
}

#[derive(Default)]
struct Story {
    steps: Steps,
    wakes: VecDeque<Wake>,
    events: VecDeque<Happening>,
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
        if let Some(count) = planner.headcount(service) {
            self.set_headcount(service, count, now);
        }
    }

    fn set_headcount(&mut self, id: &ServiceId, count: Headcount, now: Instant) {
        let story = self.services.entry(id.clone()).or_default();
        story.steps.set_size(count.instances, count.ceiling, now - self.began);
        story.saved = count.is_asleep.map(|_| story.saved(now).unwrap_or_default());
        story.instances = count.instances;
        story.asleep_since = (count.is_asleep == Some(true)).then_some(now);
    }

    pub fn hear_demand(&mut self, demand: &Demand, now: Instant) {
        if let Some(story) = self.services.get_mut(&demand.service) {
            story.steps.count_requests(demand.ended, now - self.began);
            story.awaited =
                (demand.held > 0 && story.instances == 0).then(|| story.awaited.unwrap_or(now));
        }
    }

    pub fn hear_served(&mut self, id: &ServiceId, served: Served) {
        if let Some(story) = self.services.get_mut(id) {
            keep(&mut story.requests, served);
        }
    }

    pub fn note_launch(&mut self, id: &ServiceId, now: Instant) {
        if let Some(Story { wakes, stage: Some(stage), .. }) = self.services.get_mut(id)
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
        self.services.entry(id.clone()).or_default().tell(text.into());
    }

    fn note(&mut self, id: &ServiceId, note: &Note, now: Instant) {
        let story = self.services.entry(id.clone()).or_default();
        match note {
            Note::Waking { reason } => {
                let queued_ms = milliseconds(now - story.awaited.take().unwrap_or(now));
                let at = Timestamp::now().as_millisecond();
                keep(
                    &mut story.wakes,
                    Wake {
                        at,
                        reason: reason.clone(),
                        queued_ms,
                        launch_ms: None,
                        start_ms: None,
                        has_failed: false,
                    },
                );
                story.stage = Some(now);
                story.tell(format!("Waking: {reason}"));
            }
            Note::Ready { after, .. } => {
                story.end_wake(|wake, stage| wake.start_ms = Some(milliseconds(now - stage)));
                story.tell(format!("An instance is ready after {} ms", after.as_millis()));
            }
            Note::Failed { message, .. } => {
                story.end_wake(|wake, _| wake.has_failed = true);
                story.add_warning(format!("An instance {message}"));
            }
            Note::Proven(release) => story.tell(format!("Release {release} is proven")),
            Note::Obstructed { message } => story.add_warning(format!("An instance {message}")),
            Note::Sleeping { reason } => story.tell(format!("Going to sleep: {reason}")),
            Note::DrainLimit(_) => {
                story.add_warning("An instance was stopped at the drain limit".into())
            }
        }
    }

    fn forget(&mut self, id: &ServiceId) {
        self.services.remove(id);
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
        let blank = Story::default();
        let story = self.services.get(id).unwrap_or(&blank);
        Activity {
            runtime,
            urls,
            saved_seconds: self.saved_seconds(id, now),
            series: story.steps.series(now - self.began),
            wakes: story.wakes.clone().into(),
            events: story.events.clone().into(),
            requests: story.requests.clone().into(),
        }
    }
}

impl Story {
    fn saved(&self, now: Instant) -> Option<Duration> {
        Some(self.saved? + (now - self.asleep_since.unwrap_or(now)))
    }

    fn tell(&mut self, text: String) {
        let at = Timestamp::now().as_millisecond();
        keep(&mut self.events, Happening { at, text, is_warning: false });
    }

    fn add_warning(&mut self, text: String) {
        let at = Timestamp::now().as_millisecond();
        keep(&mut self.events, Happening { at, text, is_warning: true });
    }

    fn end_wake(&mut self, end: impl FnOnce(&mut Wake, Instant)) {
        if let Some((stage, wake)) = self.stage.take().zip(self.wakes.front_mut()) {
            end(wake, stage);
        }
    }
}

fn keep<T>(latest: &mut VecDeque<T>, item: T) {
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
        let count =
            |instances, is_asleep| Headcount { instances, ceiling: 1, is_asleep: Some(is_asleep) };
        let held = serde_json::json!({ "service": id, "generation": 1, "requests": 1, "held": 1, "at_micros": 0, "request_micros": 0, "busy": [], "refused": [] });
        history.set_headcount(&id, count(0, true), at(0));
        for second in [10, 11] {
            history.hear_demand(&serde_json::from_value(held.clone()).unwrap(), at(second));
        }
        history.note(&id, &Note::Waking { reason: "asked".into() }, at(12));
        history.set_headcount(&id, count(1, false), at(12));
        history.note_launch(&id, at(15));
        history.note(&id, &Note::Ready { instance: InstanceId(1), after: Duration::ZERO }, at(19));
        let wake = &history.services[&id].wakes[0];
        assert_eq!(
            (wake.queued_ms, wake.launch_ms, wake.start_ms),
            (2000.0, Some(3000.0), Some(4000.0))
        );

        history.set_headcount(&id, count(0, true), at(100));
        assert_eq!(history.saved_seconds(&id, at(105)), Some(17.0));
    }
}

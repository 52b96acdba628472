//! This remembers what others are doing to their containers, so that Rouse keeps out of their way.
//!
//! `docker compose up` and `down` take several steps for each container. A start by Rouse between two of them would
//! bring back what is being removed, and could make the command fail. This does no I/O.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::events::ContainerEvent;
use super::labels::project_of;

/// Whoever has been changing a project is taken to have finished after this long.
const QUIET: Duration = Duration::from_secs(1);
/// A container that has been signalled is waited for this long. The signal may not have been meant to end it.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);
/// These signals have programs reload or reopen their logs: SIGHUP, SIGUSR1 and SIGUSR2.
const HARMLESS_SIGNALS: [&str; 3] = ["1", "10", "12"];

/// Each map is by container id.
#[derive(Default)]
pub struct Activity {
    own_stops: HashSet<String>,
    signalled_at: HashMap<String, Timestamp>,
    exited_at: HashMap<String, Instant>,
    /// A container of this project is being changed until that time.
    busy: HashMap<String, (String, Instant)>,
}

impl Activity {
    /// Notes that the signals which a container gets next are Rouse's own.
    pub fn begin_own_stop(&mut self, container: &str) {
        self.own_stops.insert(container.into());
    }

    pub fn record(&mut self, event: &ContainerEvent, now: Instant) {
        let ContainerEvent { container, attributes, .. } = event;
        self.busy.retain(|_, (_, until)| now < *until);
        let signal = attributes.get("signal").map_or("", String::as_str);
        let busy_for = match event.action.as_str() {
            "kill" if self.own_stops.contains(container) || HARMLESS_SIGNALS.contains(&signal) => {
                None
            }
            "kill" => {
                self.signalled_at.insert(container.clone(), event.at);
                Some(EXIT_PATIENCE)
            }
            "die" => {
                self.exited_at.insert(container.clone(), now);
                self.busy.contains_key(container).then_some(QUIET)
            }
            "start" => {
                self.own_stops.remove(container);
                None
            }
            "destroy" => {
                self.own_stops.remove(container);
                self.signalled_at.remove(container);
                self.exited_at.remove(container);
                Some(QUIET)
            }
            "create" | "rename" => Some(QUIET),
            _ => None,
        };
        if let Some((period, project)) = busy_for.zip(project_of(attributes)) {
            self.busy.insert(container.clone(), (project.into(), now + period));
        }
    }

    /// Returns until when the containers of a Compose project had better be left alone.
    pub fn busy_until(&self, project: &str, now: Instant) -> Option<Instant> {
        let own = self.busy.values().filter(|(other, _)| other == project);
        own.map(|(_, until)| *until).max().filter(|until| now < *until)
    }

    /// Says whether someone else has told the run that began at `started_at` to end.
    pub fn was_signalled(&self, container: &str, started_at: Timestamp) -> bool {
        self.signalled_at.get(container).is_some_and(|at| *at > started_at)
    }

    pub fn has_exited_since(&self, container: &str, since: Instant) -> bool {
        self.exited_at.get(container).is_some_and(|at| *at >= since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(action: &str, signal: &str, second: i64) -> ContainerEvent {
        let attributes = [
            ("com.docker.compose.project", "shop"),
            ("com.docker.compose.oneoff", "False"),
            ("signal", signal),
        ];
        ContainerEvent {
            container: "web".into(),
            action: action.into(),
            at: Timestamp::from_second(second).unwrap(),
            attributes: attributes.map(|(name, value)| (name.into(), value.into())).into(),
        }
    }

    #[test]
    fn a_project_is_left_alone_from_someone_elses_signal_until_a_moment_after_the_exit() {
        let (mut activity, now) = (Activity::default(), Instant::now());
        activity.record(&event("kill", "15", 20), now);
        assert_eq!(activity.busy_until("shop", now), Some(now + EXIT_PATIENCE));
        assert_eq!(activity.busy_until("blog", now), None);
        activity.record(&event("die", "", 21), now);
        assert_eq!(activity.busy_until("shop", now), Some(now + QUIET));
        assert_eq!(activity.busy_until("shop", now + QUIET), None);

        let was_signalled =
            |second| activity.was_signalled("web", Timestamp::from_second(second).unwrap());
        assert_eq!([was_signalled(10), was_signalled(30)], [true, false]);
    }

    #[test]
    fn a_reload_a_crash_and_rouses_own_stop_are_nobody_elses_work() {
        let (mut activity, now) = (Activity::default(), Instant::now());
        activity.record(&event("kill", "1", 20), now);
        activity.record(&event("die", "", 21), now);
        activity.begin_own_stop("web");
        activity.record(&event("kill", "15", 22), now);
        assert_eq!(activity.busy_until("shop", now), None);
        assert!(!activity.was_signalled("web", Timestamp::UNIX_EPOCH));

        activity.record(&event("start", "", 23), now);
        activity.record(&event("kill", "15", 24), now);
        assert!(activity.was_signalled("web", Timestamp::UNIX_EPOCH));
    }
}

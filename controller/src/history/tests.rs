//! These tests cover the history on a clock of their own.

use std::sync::LazyLock;
use std::time::Duration;

use rouse_shared::name::InstanceId;

use super::*;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

const ASLEEP: InstanceCount = InstanceCount {
    instances: 0,
    ceiling: 1,
    is_starting: false,
    is_ready: false,
    can_sleep: true,
    would_wake: true,
};
const STARTING: InstanceCount = InstanceCount { instances: 1, is_starting: true, ..ASLEEP };
const RUNNING: InstanceCount = InstanceCount { instances: 1, is_ready: true, ..ASLEEP };
const STOPPED: InstanceCount = InstanceCount { would_wake: false, ..ASLEEP };

fn at(seconds: u64) -> Instant {
    *EPOCH + Duration::from_secs(seconds)
}

fn begin() -> (History, ServiceId) {
    (History::new(*EPOCH, at(0)), "a/b".parse().unwrap())
}

fn wake(history: &mut History, id: &ServiceId, queued: u64, began: u64) {
    let note = Note::Waking { reason: "asked".into(), queued_since: at(queued), with: None };
    history.record_note(id, &note, at(began));
    history.record_count(id, STARTING, at(began));
}

fn become_ready(history: &mut History, id: &ServiceId, second: u64) {
    let note = Note::Ready { instance: InstanceId(1), after: Duration::ZERO };
    history.record_note(id, &note, at(second));
    history.record_count(id, RUNNING, at(second));
}

fn restarted(history: &mut History, second: u64) -> History {
    let mut next = History::new(*EPOCH, at(second));
    next.restore(history.save(|_| true).unwrap().as_bytes());
    next
}

fn spent(asleep_seconds: f64, awake_seconds: f64) -> Option<TimeSpent> {
    Some(TimeSpent { asleep_seconds, awake_seconds })
}

#[test]
fn a_wake_is_split_into_its_stages_and_the_one_that_it_is_in_grows_until_it_ends() {
    let (mut history, id) = begin();
    let stages = |history: &History, second| {
        let wake = history.recent(&id, at(second)).wakes.remove(0);
        (wake.queued_ms, wake.launch_ms, wake.start_ms, wake.unfinished_ms, wake.is_underway)
    };
    wake(&mut history, &id, 10, 12);
    assert_eq!(stages(&history, 13), (2000.0, None, None, Some(1000.0), true));
    history.record_launch(&id, at(15));
    assert_eq!(stages(&history, 17), (2000.0, Some(3000.0), None, Some(2000.0), true));
    become_ready(&mut history, &id, 19);
    assert_eq!(stages(&history, 99), (2000.0, Some(3000.0), Some(4000.0), None, false));

    wake(&mut history, &id, 100, 100);
    history.record_count(&id, STOPPED, at(107));
    assert_eq!(stages(&history, 200), (0.0, None, None, Some(7000.0), false));
}

#[test]
fn time_counts_as_saved_only_once_a_service_has_run_and_while_a_request_would_wake_it() {
    let (mut history, id) = begin();
    history.record_count(&id, ASLEEP, at(0));
    wake(&mut history, &id, 50, 50);
    assert_eq!(history.time_spent(&id, at(59)), None);

    become_ready(&mut history, &id, 60);
    history.record_count(&id, ASLEEP, at(100));
    history.record_count(&id, STOPPED, at(105));
    assert_eq!(history.time_spent(&id, at(1000)), spent(5.0, 40.0));
}

#[test]
fn the_next_controller_goes_on_with_everything_and_time_after_an_orderly_exit_does_not_count() {
    let (mut history, id) = begin();
    wake(&mut history, &id, 1, 2);
    become_ready(&mut history, &id, 10);
    history.record_count(&id, ASLEEP, at(20));
    let shown = |history: &History| {
        let RecentActivity { series, wakes, events, .. } = history.recent(&id, at(40));
        serde_json::json!([series, wakes, events, history.since()])
    };

    let after_kill = restarted(&mut history, 30);
    assert_eq!(shown(&after_kill), shown(&history));
    assert_eq!(after_kill.time_spent(&id, at(40)), spent(20.0, 10.0));

    history.close(at(25));
    let mut after_exit = restarted(&mut history, 30);
    after_exit.record_count(&id, ASLEEP, at(30));
    assert_eq!(after_exit.time_spent(&id, at(40)), spent(15.0, 10.0));
}

#[test]
fn a_plan_that_changes_nothing_leaves_nothing_to_save() {
    let (mut history, id) = begin();
    become_ready(&mut history, &id, 1);
    assert!(history.has_unsaved_changes());
    history.save(|_| true).unwrap();
    history.record_count(&id, RUNNING, at(5000));
    assert!(!history.has_unsaved_changes());
}

#[test]
fn what_does_not_fit_is_the_detail_of_the_services_that_have_been_quiet_longest() {
    let (mut history, _) = begin();
    let ids: Vec<ServiceId> =
        (0..3000).map(|number| format!("a/s{number}").parse().unwrap()).collect();
    for (second, id) in (0..).zip(&ids) {
        wake(&mut history, id, second, second);
        become_ready(&mut history, id, second);
    }
    let size = history.save(|_| true).unwrap().len();
    assert!(size.abs_diff(stored::MOST_BYTES) < 1024, "{size}");
    let next = restarted(&mut history, 3000);
    let wakes = |id| next.recent(id, at(3000)).wakes.len();
    assert_eq!((wakes(&ids[0]), wakes(&ids[2999])), (0, 1));
    assert!(ids.iter().all(|id| next.time_spent(id, at(3000)).is_some()));
}

#[test]
fn a_document_that_is_cut_short_or_of_a_later_version_begins_a_new_history() {
    let (mut history, id) = begin();
    become_ready(&mut history, &id, 1);
    let whole = history.save(|_| true).unwrap();
    for document in [&whole[..whole.len() / 2], &whole.replace("\"version\":1", "\"version\":2")] {
        let mut next = History::new(*EPOCH, at(7));
        next.restore(document.as_bytes());
        assert_eq!((next.since(), next.time_spent(&id, at(9))), (7000, None));
    }
}

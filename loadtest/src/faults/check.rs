//! This compares what the clients saw with what the programs wrote down.

use std::collections::HashMap;

use serde_json::Value;

use super::CheckReport;
use super::clients::{Call, CallOutcome};
use super::injection::{InjectedFault, Victim};
use super::testbed::{POOL, REQUEST_TIMEOUT, SLOTS, STARTUP_TIMEOUT, Target};

/// A program goes on with the requests of a gateway that has died, for at most this long.
const ORPHANS_TIME: f64 = 2.0;

/// This is a request's arrival at a program.
struct Delivery<'a> {
    program: &'a str,
    pid: i64,
    time: f64,
    /// These are every tenant that the process had been assigned by then.
    tenants: Vec<&'a str>,
    earlier_requests: usize,
    in_flight: u64,
    was_told_to_stop: bool,
}

#[derive(Default)]
struct ProcessHistory<'a> {
    tenants: Vec<&'a str>,
    requests: usize,
    was_told_to_stop: bool,
}

pub fn compare(
    calls: &[Call],
    journals: &[(String, Vec<Value>)],
    injected_faults: &[InjectedFault],
    report: &mut CheckReport,
) {
    let mut runs = runs(journals, report);
    for injected in injected_faults {
        report.count(format!("fault {}", injected.fault));
    }
    for call in calls {
        let runs = runs.remove(call.path.as_str()).unwrap_or_default();
        match delivery_violation(call, &runs, injected_faults)
            .map_or_else(|| ending(call, runs.first(), injected_faults), Err)
        {
            Ok(ending) => report.count(format!("requests {ending}")),
            Err(wrong) => {
                let Call { path, gateway, began, ended, outcome, target } = call;
                let before = injected_faults.iter().rfind(|injected| injected.began <= *ended);
                let pids = Vec::from_iter(runs.iter().map(|run| run.pid));
                report.violations.push(format!(
                    "{wrong}: {path} to {} by gateway {gateway}, {began:.3} to {ended:.3}, {outcome:?}, run by {pids:?}, after {before:?}",
                    target.name()
                ));
            }
        }
    }
    report.violations.extend(runs.keys().map(|path| format!("nobody sent it: {path}")));
}

fn runs<'a>(
    journals: &'a [(String, Vec<Value>)],
    report: &mut CheckReport,
) -> HashMap<&'a str, Vec<Delivery<'a>>> {
    let mut runs: HashMap<_, Vec<_>> = HashMap::new();
    for (program, journal) in journals {
        let mut histories: HashMap<i64, ProcessHistory<'_>> = HashMap::new();
        for line in journal {
            let pid = line["pid"].as_i64().unwrap_or_default();
            let history = histories.entry(pid).or_default();
            match line["event"].as_str() {
                Some("start") => {
                    report.count("instances started");
                    *history = ProcessHistory::default();
                }
                Some("assign") => history.tenants.extend(line["function"]["tenant"].as_str()),
                Some("term") => history.was_told_to_stop = true,
                Some("request") => {
                    runs.entry(line["path"].as_str().unwrap_or_default()).or_default().push(
                        Delivery {
                            program,
                            pid,
                            time: line["time"].as_f64().unwrap_or_default(),
                            tenants: history.tenants.clone(),
                            earlier_requests: history.requests,
                            in_flight: line["in_flight"].as_u64().unwrap_or_default(),
                            was_told_to_stop: history.was_told_to_stop,
                        },
                    );
                    history.requests += 1;
                }
                _ => {}
            }
        }
    }
    runs
}

/// Finds a fault in the delivery that no injected fault excuses.
fn delivery_violation(
    call: &Call,
    runs: &[Delivery<'_>],
    injected_faults: &[InjectedFault],
) -> Option<&'static str> {
    let run = match runs {
        [] => {
            return matches!(call.outcome, CallOutcome::Answered { .. })
                .then_some("answered without running");
        }
        [run] => run,
        _ => return Some("ran twice"),
    };
    let has_orphans = |injected: &InjectedFault| {
        matches!(injected.victim, Victim::Gateway(_))
            && (injected.began..injected.ended + ORPHANS_TIME).contains(&run.time)
    };
    let violations = [
        (run.program != call.target.program(), "reached the wrong service"),
        (run.program == POOL && run.tenants != [call.target.name()], "reached the wrong tenant"),
        (
            matches!(call.target, Target::Tenant { is_oneshot: true, .. })
                && run.earlier_requests > 0,
            "shared a oneshot instance",
        ),
        (
            matches!(&call.outcome, CallOutcome::Answered { pid, path } if (*pid, path) != (run.pid, &call.path)),
            "got another's answer",
        ),
        (run.was_told_to_stop, "reached an instance that was being stopped"),
        (
            run.program != POOL
                && run.in_flight > SLOTS.into()
                && !injected_faults.iter().any(has_orphans),
            "was over the instance's limit",
        ),
    ];
    violations.into_iter().find_map(|(holds, wrong)| holds.then_some(wrong))
}

fn ending(
    call: &Call,
    run: Option<&Delivery<'_>>,
    injected_faults: &[InjectedFault],
) -> Result<&'static str, &'static str> {
    let mut meanwhile = injected_faults
        .iter()
        .filter(|injected| injected.began <= call.ended && call.began <= injected.ended)
        .map(|injected| &injected.victim);
    // One that was still in the instance's socket is in no journal.
    let is_own_instance = |victim: &Victim| matches!(victim, Victim::Instance { program, pid } | Victim::Start { program, pid } if program == call.target.program() && run.is_none_or(|run| run.pid == *pid));
    let is_own_start = |victim: &Victim| matches!(victim, Victim::Start { program, .. } if program == call.target.program());
    let took = call.ended - call.began;
    let reason =
        if let CallOutcome::Refused(reason) = &call.outcome { reason.as_str() } else { "" };
    match (&call.outcome, reason) {
        (CallOutcome::Answered { .. }, _) => Ok("answered"),
        (CallOutcome::Hung, _) => Err("hung"),
        (_, "start_timeout" | "request_timeout") if meanwhile.clone().next().is_none() => {
            Err("timed out with nothing wrong")
        }
        (_, "start_timeout") if took >= STARTUP_TIMEOUT => Ok("past a deadline"),
        (_, "request_timeout") if took >= REQUEST_TIMEOUT => Ok("past a deadline"),
        (CallOutcome::Broken(_), _) | (_, "unavailable")
            if meanwhile.clone().any(|victim| *victim == Victim::Gateway(call.gateway)) =>
        {
            Ok("lost with their gateway")
        }
        (_, "start_failed" | "unavailable") if meanwhile.clone().any(is_own_start) => {
            Ok("refused after a failed start")
        }
        (CallOutcome::Broken(_), _) | (_, "upstream_failed") if meanwhile.any(is_own_instance) => {
            Ok("lost with their instance")
        }
        _ => Err("failed without cause"),
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use serde_json::json;

    use super::*;

    /// Returns the violations of one request to `target`, when the program `program` wrote these
    /// lines and gateway 1 was killed.
    fn violations(
        target: &Target,
        outcome: CallOutcome,
        program: &str,
        lines: &[&Value],
    ) -> Vec<String> {
        let call = Call {
            path: "/1".into(),
            target: target.clone(),
            gateway: 0,
            began: 1.0,
            ended: 2.0,
            outcome,
        };
        let injected = InjectedFault {
            fault: "KillProxy".into(),
            began: 1.5,
            ended: 1.6,
            victim: Victim::Gateway(1),
        };
        let journal = lines.iter().copied().cloned().collect();
        let mut report = CheckReport::default();
        compare(&[call], &[(program.into(), journal)], &[injected], &mut report);
        report
            .violations
            .iter()
            .map(|violation| violation.split(':').next().unwrap().into())
            .collect()
    }

    #[test]
    fn a_request_that_waits_out_its_deadline_while_no_fault_is_going_on_is_a_violation() {
        let outcome = CallOutcome::Refused("start_timeout".into());
        let call = Call {
            path: "/1".into(),
            target: Target::Service("a".into()),
            gateway: 0,
            began: 0.0,
            ended: STARTUP_TIMEOUT,
            outcome,
        };
        let pause = InjectedFault {
            fault: "PauseOwner".into(),
            began: 1.0,
            ended: 2.0,
            victim: Victim::Nothing,
        };
        assert_eq!(ending(&call, None, &[pause]), Ok("past a deadline"));
        assert_eq!(ending(&call, None, &[]), Err("timed out with nothing wrong"));
    }

    #[test]
    fn each_broken_promise_is_found_and_a_clean_log_passes() {
        let service = Target::Service("a".into());
        let oneshot = Target::Tenant { name: "t".into(), is_oneshot: true, header: String::new() };
        let ok = |pid| CallOutcome::Answered { pid, path: "/1".into() };
        let request = |path, in_flight| json!({ "event": "request", "pid": 7, "path": path, "in_flight": in_flight, "time": 1.1 });
        let assign =
            |tenant| json!({ "event": "assign", "pid": 7, "function": { "tenant": tenant } });
        let ran = &request("/1", 1);
        let term = &json!({ "event": "term", "pid": 7 });

        assert!(violations(&service, ok(7), "a", &[ran]).is_empty());
        assert!(violations(&oneshot, ok(7), POOL, &[&assign("t"), ran]).is_empty());
        assert_eq!(violations(&service, ok(7), "a", &[ran, ran]), ["ran twice"]);
        assert_eq!(violations(&service, ok(7), "a", &[]), ["answered without running"]);
        assert_eq!(violations(&service, ok(7), "b", &[ran]), ["reached the wrong service"]);
        assert_eq!(violations(&service, ok(8), "a", &[ran]), ["got another's answer"]);
        assert_eq!(
            violations(&service, ok(7), "a", &[term, ran]),
            ["reached an instance that was being stopped"]
        );
        assert_eq!(
            violations(&service, ok(7), "a", &[&request("/1", 3)]),
            ["was over the instance's limit"]
        );
        assert_eq!(
            violations(&oneshot, ok(7), POOL, &[&assign("u"), ran]),
            ["reached the wrong tenant"]
        );
        assert_eq!(
            violations(&oneshot, ok(7), POOL, &[&assign("t"), &request("/0", 1), ran]),
            ["shared a oneshot instance", "nobody sent it"]
        );
        assert_eq!(violations(&service, CallOutcome::Hung, "a", &[]), ["hung"]);
        for failure in [
            CallOutcome::Broken(ErrorKind::ConnectionReset),
            CallOutcome::Refused("start_timeout".into()),
        ] {
            assert_eq!(violations(&service, failure, "a", &[]), ["failed without cause"]);
        }
    }
}

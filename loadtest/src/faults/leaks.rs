//! This checks what must be gone once the traffic has ended, and once the gateways have.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rouse_testkit::process::{self, Signal};

use super::CheckReport;
use super::testbed::{POOL_SIZE, Testbed};

/// A gateway that was killed is waited for for half a minute before anything sleeps.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Listeners, links, watches and idle connections to the API server come to fewer than this.
const MOST_DESCRIPTORS: usize = 64;
const MOST_GROWTH_KIB: u64 = 8 * 1024;

/// This measures one of the gateways' processes.
pub struct ResourceUse {
    name: String,
    pid: i32,
    descriptors: usize,
    resident_kib: u64,
}

impl ResourceUse {
    pub fn of(testbed: &Testbed) -> Vec<Self> {
        let parts = testbed.gateways.iter().enumerate().flat_map(|(index, gateway)| {
            let pids = [
                ("up", gateway.up.pid()),
                ("proxy", gateway.part("proxy")),
                ("controller", gateway.part("controller")),
            ];
            pids.map(|(name, pid)| (format!("gateway {index}'s {name}"), pid))
        });
        parts
            .map(|(name, pid)| Self {
                name,
                pid,
                descriptors: process::descriptors(pid),
                resident_kib: process::resident_kib(pid),
            })
            .collect()
    }
}

pub fn check_rest(testbed: &Testbed, before: &[ResourceUse], report: &mut CheckReport) {
    report.violations.extend(settle(|| {
        wake_failed_services(testbed);
        leftovers(testbed, before)
    }));
    report.notes.extend(before.iter().zip(ResourceUse::of(testbed)).map(|(before, after)| {
        format!(
            "{}: {} to {} KiB, {} to {} descriptors",
            after.name,
            before.resident_kib,
            after.resident_kib,
            before.descriptors,
            after.descriptors
        )
    }));
}

pub fn check_exit(mut testbed: Testbed, report: &mut CheckReport) {
    for gateway in &mut testbed.gateways {
        let parts = process::children(gateway.up.pid());
        gateway.up.signal(Signal::TERM);
        if !gateway.up.exit_status().success() || parts.into_iter().any(process::is_alive) {
            report.violations.push("a gateway did not exit cleanly".into());
        }
    }
    if testbed.is_one_machine && instances(&testbed) > 0 {
        report.violations.push("an instance outlived the gateway".into());
    }
    if let Some(sandbox) = &testbed.gateways[0].site.sandbox {
        let left =
            ["container", "volume"].into_iter().filter(|kind| !sandbox.list(kind).is_empty());
        report.violations.extend(left.map(|kind| format!("a {kind} outlived the gateway")));
        if sandbox.remove_networks() > 0 {
            report.violations.push("a network outlived the gateway".into());
        }
        let stuck = sandbox.list("network").into_iter();
        report
            .notes
            .extend(stuck.map(|id| format!("the engine lets nobody remove the network {id}")));
    }
}

/// Returns what `find` still finds when it has been given time.
fn settle(find: impl Fn() -> Vec<String>) -> Vec<String> {
    let began = Instant::now();
    loop {
        match find() {
            found if found.is_empty() || began.elapsed() > TIMEOUT => return found,
            _ => std::thread::sleep(Duration::from_millis(250)),
        }
    }
}

/// A service whose instance was killed last thing, or on probation, reads Failed until it has run again.
fn wake_failed_services(testbed: &Testbed) {
    let site = &testbed.gateways[0].site;
    for app in testbed.apps.iter().filter(|app| site.status(&app.name)["state"] == "Failed") {
        site.run(&format!("wake {} --no-wait", app.name));
    }
}

fn leftovers(testbed: &Testbed, before: &[ResourceUse]) -> Vec<String> {
    let mut found = Vec::new();
    let mut expect = |what: &str, count: usize, wanted: u32| {
        if count != wanted as usize {
            found.push(format!("{count} {what}, not {wanted}"));
        }
    };
    for site in testbed.gateways.iter().map(|gateway| &gateway.site) {
        for gauge in [
            "rouse_requests_in_flight",
            "rouse_requests_held",
            "rouse_connections",
            "rouse_instances",
        ] {
            expect(gauge, site.metric(gauge, &[]) as usize, 0);
        }
        let status = site.api("status");
        let asleep = status["services"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|service| service["state"] == "Sleeping");
        expect("services asleep", asleep.count(), testbed.apps.len() as u32 - 1);
        expect("functions", status["functions"].as_array().map_or(0, Vec::len), 0);
    }
    expect("processes", instances(testbed), POOL_SIZE);
    if let Some(sandbox) = &testbed.gateways[0].site.sandbox {
        expect("containers", sandbox.list("container").len(), POOL_SIZE);
    }
    if !testbed.is_one_machine {
        let installation = testbed.gateways[0].site.installation();
        expect("services' pods", installation.list("pods").len(), 0);
        expect(
            "pools' pods",
            installation.list(&format!("pods --namespace {}", installation.shop)).len(),
            POOL_SIZE,
        );
    }
    for (before, after) in before.iter().zip(ResourceUse::of(testbed)) {
        let violations = [
            (after.pid != before.pid, "ended by itself"),
            (after.descriptors > MOST_DESCRIPTORS, "keeps descriptors"),
            (after.resident_kib > before.resident_kib + MOST_GROWTH_KIB, "keeps memory"),
        ];
        found.extend(
            violations
                .into_iter()
                .filter(|check| check.0)
                .map(|(_, wrong)| format!("{} {wrong}", after.name)),
        );
    }
    found
}

/// In a long run the kernel gives out process ids again, so a journal may have one twice.
fn instances(testbed: &Testbed) -> usize {
    let living =
        testbed.apps.iter().flat_map(|app| app.pids().into_iter().filter(|pid| app.runs_as(*pid)));
    BTreeSet::from_iter(living).len()
}

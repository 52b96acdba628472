//! What must be gone once the traffic has ended, and once the gateways have.

use std::time::{Duration, Instant};

use rouse_testkit::process::{self, Signal};

use super::Verdict;
use super::stage::{POOL_SIZE, Stage};

/// A gateway that was killed is waited for for half a minute before anything sleeps.
const PATIENCE: Duration = Duration::from_secs(60);
/// Listeners, links, watches and idle connections to the API server come to fewer than this.
const MOST_DESCRIPTORS: usize = 64;
const MOST_GROWTH_KIB: u64 = 8 * 1024;

/// This measures one of the gateways' processes.
pub struct Footprint {
    name: String,
    pid: i32,
    descriptors: usize,
    resident_kib: u64,
}

impl Footprint {
    pub fn of(stage: &Stage) -> Vec<Self> {
        let parts = stage.gateways.iter().enumerate().flat_map(|(index, gateway)| {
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

pub fn check_rest(stage: &Stage, before: &[Footprint], verdict: &mut Verdict) {
    verdict.violations.extend(settle(|| leftovers(stage, before)));
    verdict.footprints.extend(before.iter().zip(Footprint::of(stage)).map(|(before, after)| {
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

pub fn check_exit(mut stage: Stage, verdict: &mut Verdict) {
    for gateway in &mut stage.gateways {
        let parts = process::children(gateway.up.pid());
        gateway.up.signal(Signal::TERM);
        if !gateway.up.exit_status().success() || parts.into_iter().any(process::is_alive) {
            verdict.violations.push("a gateway did not exit cleanly".into());
        }
    }
    if stage.is_local && instances(&stage) > 0 {
        verdict.violations.push("an instance outlived the gateway".into());
    }
}

/// Returns what `find` still finds when it has been given time.
fn settle(find: impl Fn() -> Vec<String>) -> Vec<String> {
    let began = Instant::now();
    loop {
        match find() {
            found if found.is_empty() || began.elapsed() > PATIENCE => return found,
            _ => std::thread::sleep(Duration::from_millis(250)),
        }
    }
}

fn leftovers(stage: &Stage, before: &[Footprint]) -> Vec<String> {
    let mut found = Vec::new();
    let mut expect = |what: &str, count: usize, wanted: u32| {
        if count != wanted as usize {
            found.push(format!("{count} {what}, not {wanted}"));
        }
    };
    for site in stage.gateways.iter().map(|gateway| &gateway.site) {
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
        expect("services asleep", asleep.count(), stage.apps.len() as u32 - 1);
        expect("functions", status["functions"].as_array().map_or(0, Vec::len), 0);
    }
    expect("processes", instances(stage), POOL_SIZE);
    if !stage.is_local {
        let installation = stage.gateways[0].site.installation();
        expect("services' pods", installation.list("pods").len(), 0);
        expect(
            "pools' pods",
            installation.list(&format!("pods --namespace {}", installation.shop)).len(),
            POOL_SIZE,
        );
    }
    for (before, after) in before.iter().zip(Footprint::of(stage)) {
        let wrongs = [
            (after.pid != before.pid, "ended by itself"),
            (after.descriptors > MOST_DESCRIPTORS, "keeps descriptors"),
            (after.resident_kib > before.resident_kib + MOST_GROWTH_KIB, "keeps memory"),
        ];
        found.extend(
            wrongs
                .into_iter()
                .filter(|check| check.0)
                .map(|(_, wrong)| format!("{} {wrong}", after.name)),
        );
    }
    found
}

fn instances(stage: &Stage) -> usize {
    stage
        .apps
        .iter()
        .map(|app| app.pids().into_iter().filter(|pid| app.runs_as(*pid)).count())
        .sum()
}

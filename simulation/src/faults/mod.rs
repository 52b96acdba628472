//! This is the fault run, for a thousand seeds. Numbered requests go to services and tenants that
//! keep falling asleep, while faults strike, several at a time. The soak's checker then compares
//! the logs.

mod clients;
mod injection;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use rouse_controller::driver;
use rouse_loadtest::faults::{
    Call, CheckReport, InjectedFault, POOL, POOL_SIZE, REQUEST_TIMEOUT, SLOTS, STARTUP_TIMEOUT,
    compare,
};
use serde_json::Value;
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::world::{Installation, eventually, simulate};

const SERVICES: usize = 3;
const FAULTS: usize = 8;
/// This is longer than anything that may keep an instance: an absent proxy, and then an idle period.
const COMING_TO_REST: Duration = Duration::from_secs(45);

struct Run {
    installation: Arc<Installation>,
    /// A service or the pool gets a new release when its number changes.
    versions: RefCell<[u32; SERVICES + 1]>,
    injected_faults: RefCell<Vec<InjectedFault>>,
    /// The faults are over, and the installation has recovered.
    is_calm: Cell<bool>,
}

/// This is everything that a run has seen.
struct Record {
    calls: Vec<Call>,
    journals: Vec<(String, Vec<Value>)>,
    injected_faults: Vec<InjectedFault>,
    leftovers: Vec<String>,
}

/// The first service has one instance, so that gateways contend for its slots. The last one freezes.
fn settings(versions: &[u32; SERVICES + 1]) -> String {
    let limits = format!(
        "startup_timeout_seconds = {STARTUP_TIMEOUT}, request_timeout_seconds = {REQUEST_TIMEOUT}"
    );
    let mut text = format!(
        "pools = {{ {limits}, heartbeat_timeout = 1, scale_interval = 1, hpa_downscale_stabilization = 2, \
         local.{POOL} = {{ command = [\"v{}\"], size = {POOL_SIZE} }} }}\n",
        versions[SERVICES]
    );
    for (number, version) in versions[..SERVICES].iter().enumerate() {
        let freeze = if number == SERVICES - 1 { 0.3 } else { 0.0 };
        text += &format!(
            "services.s{number} = {{ command = [\"v{version}\"], serverless = {{ {limits}, max_concurrency = {SLOTS}, \
             queue_depth = 20, max_replicas = {}, idle_seconds = 1, stable_window_seconds = 2, freeze_seconds = {freeze} }} }}\n",
            number + 1
        );
    }
    text
}

fn run(seed: u64) -> Record {
    simulate(seed, async || {
        let versions = [0; _];
        let installation = Installation::start(fastrand::usize(1..=3), &settings(&versions)).await;
        let run = Rc::new(Run {
            installation,
            versions: versions.into(),
            injected_faults: RefCell::default(),
            is_calm: Cell::new(false),
        });
        spawn_local(injection::supervise(run.clone()));
        let clients: Vec<_> = clients::targets()
            .enumerate()
            .map(|(number, target)| spawn_local(clients::call(run.clone(), number, target)))
            .collect();

        let mut tasks = Vec::new();
        for _ in 0..FAULTS {
            sleep(Duration::from_millis(fastrand::u64(..2500))).await;
            tasks.push(spawn_local(injection::inject(run.clone())));
        }
        for task in tasks {
            task.await.unwrap();
        }
        eventually("the installation has recovered", async || run.installation.is_whole()).await;
        run.is_calm.set(true);
        let calls = join_all(clients).await.into_iter().flat_map(Result::unwrap).collect();

        let leftovers = await_rest(&run.installation).await;
        let journals = run.installation.machine.journals.lock().clone().into_iter().collect();
        Record { calls, journals, injected_faults: run.injected_faults.take(), leftovers }
    })
}

/// Waits until only the pool's own instances are left, and returns what else is if that never happens.
async fn await_rest(installation: &Installation) -> Vec<String> {
    let began = tokio::time::Instant::now();
    loop {
        sleep(Duration::from_secs(2)).await;
        let is_idle = |driver: &mut driver::Driver| {
            let statuses = driver.planner().statuses(driver::now());
            let busy = statuses.filter(|status| {
                let expected = if status.spec.is_pool { POOL_SIZE as usize } else { 0 };
                status.spec.id.is_function()
                    || status.requests > 0
                    || status.instances.len() != expected
            });
            busy.map(|status| {
                format!("left behind: {} is {:?}, {}", status.spec.id, status.state, status.reason)
            })
            .collect()
        };
        let mut leftovers: Vec<String> = installation.ask(is_idle).await;
        let programs = installation.machine.alive().len();
        if programs != POOL_SIZE as usize {
            leftovers.push(format!("left behind: {programs} programs"));
        }
        if leftovers.is_empty() || began.elapsed() > COMING_TO_REST {
            return leftovers;
        }
    }
}

fn check(record: &Record) -> CheckReport {
    let mut report = CheckReport { violations: record.leftovers.clone(), ..CheckReport::default() };
    compare(&record.calls, &record.journals, &record.injected_faults, &mut report);
    report
}

/// `SEEDS=17` runs one seed, and `SEEDS=0..100000` many.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..1000 };
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    }
}

#[test]
fn no_seed_loses_repeats_or_misdelivers_a_request_or_leaves_anything_behind() {
    let seeds = seeds();
    let next_seed = AtomicU64::new(seeds.start);
    let work = || {
        let own = std::iter::repeat_with(|| next_seed.fetch_add(1, Relaxed))
            .take_while(|seed| seeds.contains(seed));
        let check_seed = |seed| {
            let record = std::panic::catch_unwind(|| run(seed))
                .unwrap_or_else(|_| panic!("seed {seed} broke down"));
            let mut report = check(&record);
            if !report.violations.is_empty() {
                report.notes =
                    record.injected_faults.iter().map(|injected| format!("{injected:?}")).collect();
            }
            (seed, report)
        };
        own.map(check_seed).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    let reports: BTreeMap<u64, CheckReport> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for (what, count) in reports.values().flat_map(|report| &report.counts) {
        *counts.entry(what).or_default() += count;
    }
    println!("{counts:#?}");
    let failed: Vec<&u64> = reports
        .iter()
        .filter(|(_, report)| !report.violations.is_empty())
        .map(|(seed, _)| seed)
        .collect();
    if let Some(first) = failed.first() {
        panic!(
            "{} seeds fail: {failed:?}\nSEEDS={first} repeats this:\n{}",
            failed.len(),
            reports[first]
        );
    }
    assert!(counts["requests answered"] > 50 * reports.len());
}

#[test]
fn one_seed_fixes_every_request_every_fault_and_their_times() {
    let trace = |seed| {
        let Record { calls, journals, injected_faults, .. } = run(seed);
        format!("{calls:?} {journals:?} {injected_faults:?}")
    };
    for seed in 0..20 {
        assert!(trace(seed) == trace(seed), "seed {seed} ran in two ways");
    }
    assert!(trace(0) != trace(1));
}

#[test]
fn faults_overlap_in_most_runs() {
    let has_overlap = |seed: &u64| {
        let injected_faults = run(*seed).injected_faults;
        let is_within = |inner: &InjectedFault, outer: &InjectedFault| {
            outer.began < inner.began && inner.began < outer.ended
        };
        injected_faults
            .iter()
            .any(|inner| injected_faults.iter().any(|outer| is_within(inner, outer)))
    };
    assert!((0..10).filter(has_overlap).count() >= 8);
}

//! This is the fault run: numbered requests to services and tenants that keep falling asleep, while
//! one part after another is killed, paused, cut off, reloaded or upgraded. Then the logs are
//! compared.

mod check;
mod clients;
mod injection;
mod leaks;
mod testbed;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rouse_testkit::cluster::Cluster;
use rouse_testkit::docker::Sandbox;

pub use check::compare;
pub use clients::{Call, CallOutcome};
pub use injection::{InjectedFault, Victim};
pub use testbed::{POOL, POOL_SIZE, REQUEST_TIMEOUT, SLOTS, STARTUP_TIMEOUT, Target};

use injection::Fault;
use leaks::ResourceUse;
use testbed::Testbed;

const MOST_SHOWN: usize = 30;

#[derive(Clone)]
pub enum Platform {
    Local,
    Docker(Arc<Sandbox>),
    Kubernetes(Arc<Cluster>),
}

pub struct Plan<'a> {
    pub binary: &'a Path,
    /// On Kubernetes, there are two gateways.
    pub platform: Platform,
    pub seed: u64,
    /// Every fault happens at least once, however short this is.
    pub length: Duration,
}

#[derive(Default)]
pub struct CheckReport {
    pub violations: Vec<String>,
    /// These say how many requests ended in each way, how often each fault happened, and so on.
    pub counts: BTreeMap<String, usize>,
    pub notes: Vec<String>,
}

pub fn run(plan: &Plan<'_>) -> CheckReport {
    let mut random = Rng::with_seed(plan.seed);
    let mut report = CheckReport::default();
    let mut testbed = Testbed::start(plan);
    let addresses = testbed.addresses();
    let targets = testbed.targets.clone();
    let is_over = AtomicBool::new(false);
    let mut injected_faults = Vec::new();
    let (calls, before) = std::thread::scope(|scope| {
        let ending = EndOnDrop(&is_over);
        let clients: Vec<_> = (targets.iter().chain(&targets).enumerate())
            .map(|(number, target)| {
                let random = random.fork();
                let addresses = &addresses;
                let is_over = &is_over;
                scope.spawn(move || clients::call(number, target, addresses, random, is_over))
            })
            .collect();
        // A leak shows only in a process that lives on, so the last third spares the gateways'.
        let all = Fault::possible(&plan.platform);
        injected_faults.extend(inject_faults(&mut testbed, &all, plan.length * 2 / 3, &mut random));
        let before = ResourceUse::of(&testbed);
        injected_faults.extend(inject_faults(
            &mut testbed,
            &Fault::SPARING,
            plan.length / 3,
            &mut random,
        ));
        drop(ending);
        (
            Vec::from_iter(clients.into_iter().flat_map(|client| {
                client.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })),
            before,
        )
    });
    leaks::check_rest(&testbed, &before, &mut report);
    let journals = testbed.journals();
    check::compare(&calls, &journals, &injected_faults, &mut report);
    if !report.violations.is_empty() {
        testbed.keep_logs(&injected_faults, &mut report);
    }
    leaks::check_exit(testbed, &mut report);
    report
}

/// Injects each of `faults` in a random order, and again, until `length` has passed.
fn inject_faults(
    testbed: &mut Testbed,
    faults: &[Fault],
    length: Duration,
    random: &mut Rng,
) -> Vec<InjectedFault> {
    let began = Instant::now();
    let mut injected_faults = Vec::new();
    let mut deck = Vec::new();
    while injected_faults.len() < faults.len() || began.elapsed() < length {
        if deck.is_empty() {
            deck = faults.to_vec();
            random.shuffle(&mut deck);
        }
        std::thread::sleep(Duration::from_millis(random.u64(300..2000)));
        // The longest pauses outlast the Lease, which a short run has no time for.
        let longest =
            if length > Duration::from_secs(60) && random.u8(..4) == 0 { 20_000 } else { 3_000 };
        let duration = Duration::from_millis(random.u64(200..longest));
        injected_faults
            .extend(deck.pop().map(|fault| fault.inject(testbed, duration, &mut random.fork())));
    }
    injected_faults
}

/// This ends the clients even when the run breaks down.
struct EndOnDrop<'a>(&'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl CheckReport {
    fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.counts.iter().try_for_each(|(what, count)| writeln!(f, "- {what}: {count}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
        writeln!(f, "\n{} violations", self.violations.len())?;
        self.violations
            .iter()
            .take(MOST_SHOWN)
            .try_for_each(|violation| writeln!(f, "- {violation}"))
    }
}

//! These are the machine's cores, and what processes use of them.

use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};
use rouse_testkit::process::Running;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use wait4::Wait4;

pub fn describe() -> Result<String> {
    let cpus = CpuInfo::current()?;
    // A virtual machine may give every generation of a processor the same name.
    let generation = cpus.get_field(0, "cpu family").zip(cpus.get_field(0, "model"));
    let generation = generation.map(|(family, model)| format!(" (family {family}, model {model})"));
    Ok(format!(
        "{} cores of {}{}, {} GiB, Linux {}",
        cores()?.len(),
        cpus.model_name(0).unwrap_or("an unknown processor"),
        generation.unwrap_or_default(),
        Meminfo::current()?.mem_total.div_ceil(1 << 30),
        std::fs::read_to_string("/proc/sys/kernel/osrelease")?
            .split('-')
            .next()
            .unwrap_or_default()
            .trim(),
    ))
}

/// Returns one core for what is measured, and one for the load and the backend.
pub fn two_cores() -> Result<[usize; 2]> {
    cores()?.first_chunk().copied().context("this benchmark needs two cores")
}

/// Returns the cores that the program was started with, which [`on_cores`] does not change.
fn cores() -> Result<Vec<usize>> {
    static ALLOWED: LazyLock<rustix::io::Result<CpuSet>> =
        LazyLock::new(|| sched_getaffinity(None));
    let allowed = (*ALLOWED)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Whatever `start` starts is confined to `core`.
pub fn on_core<T>(core: usize, start: impl FnOnce() -> T) -> Result<T> {
    on_cores(&[core], start)
}

pub fn on_cores<T>(cores: &[usize], start: impl FnOnce() -> T) -> Result<T> {
    let before = sched_getaffinity(None)?;
    let mut only = CpuSet::new();
    cores.iter().for_each(|core| only.set(*core));
    sched_setaffinity(None, &only)?;
    let started = start();
    sched_setaffinity(None, &before)?;
    Ok(started)
}

/// Returns the proxy and the controller of a `rouse up`.
pub fn proxy_and_controller(up: &Running) -> Result<Vec<i32>> {
    ["proxy", "controller"]
        .into_iter()
        .map(|role| up.child(role).context("Rouse is not running"))
        .collect()
}

/// Returns the time on a core so far, in user and kernel mode, of the threads that exist now.
pub fn cpu_time(pids: &[i32]) -> Result<Duration> {
    let mut nanos = 0;
    for &pid in pids {
        for thread in Process::new(pid)?.tasks()? {
            nanos += thread?.schedstat()?.sum_exec_runtime;
        }
    }
    Ok(Duration::from_nanos(nanos))
}

/// Returns how long a core has had nothing to do so far.
pub fn idle_time(core: usize) -> Result<Duration> {
    let times = KernelStats::current()?.cpu_time;
    Ok(times.get(core).context("a core has gone offline")?.idle_duration())
}

/// Pages that the processes share, such as the binary's, count once for each.
pub fn resident_mib(pids: &[i32]) -> f64 {
    pids.iter().map(|&pid| rouse_testkit::process::resident_kib(pid)).sum::<u64>() as f64 / 1024.0
}

/// Pages that the processes share count once in all.
pub fn proportional_mib(pids: &[i32]) -> f64 {
    let bytes = |&pid: &i32| {
        let rollup = procfs::process::Process::new(pid).ok()?.smaps_rollup().ok()?;
        rollup.memory_map_rollup.0.first()?.extension.map.get("Pss").copied()
    };
    pids.iter().filter_map(bytes).sum::<u64>() as f64 / f64::from(1 << 20)
}

/// This is what a program cost from its start to its end.
pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_mib: f64,
}

/// A child's peak memory counts what its parent had when it forked, so a fresh process is the parent.
pub fn cost_of(command: &mut Command) -> Result<Cost> {
    let mut meter = Command::new(std::env::current_exe()?);
    meter.arg("--meter").arg(command.get_program()).args(command.get_args());
    meter.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    let output = meter.output()?;
    let figures = serde_json::from_slice(&output.stdout);
    let [seconds, cpu_seconds, peak_mib] =
        figures.with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
    Ok(Cost { seconds, cpu_seconds, peak_mib })
}

/// Runs a program, and prints its cost.
pub fn meter(program: &str, arguments: &[String]) -> Result<()> {
    let began = Instant::now();
    let outcome = Command::new(program).args(arguments).stdout(Stdio::null()).spawn()?.wait4()?;
    ensure!(outcome.status.success(), "{program} failed");
    let cpu = outcome.rusage.utime + outcome.rusage.stime;
    println!(
        "{:?}",
        [
            began.elapsed().as_secs_f64(),
            cpu.as_secs_f64(),
            outcome.rusage.maxrss as f64 / f64::from(1 << 20)
        ]
    );
    Ok(())
}

/// Whatever `sides` there are, each round takes them all and begins with another, so that none always
/// follows the same one. A first round, to warm up, is left out. The result has each side's rounds.
pub fn interleave<T>(
    sides: usize,
    rounds: u32,
    mut measure: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<Vec<T>> = (0..sides).map(|_| Vec::new()).collect();
    for round in 0..=rounds as usize {
        for side in (0..sides).map(|turn| (turn + round) % sides) {
            let result = measure(side)?;
            if round > 0 {
                results[side].push(result);
            }
        }
    }
    Ok(results)
}

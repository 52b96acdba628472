//! This is the fault run at length, with the `rouse` that was built beside this program.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use rouse_loadtest::faults::{self, Plan};
use rouse_testkit::cluster::Cluster;
use rouse_testkit::docker::Sandbox;

#[derive(Parser)]
struct Args {
    /// Where to run; all at once if none is named
    platforms: Vec<Platform>,
    /// It chooses the faults, their order and the traffic; a new one by default
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(..=86_400))]
    seconds: u64,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Platform {
    Local,
    Docker,
    Kubernetes,
}

fn main() -> Result<()> {
    let Args { platforms, seed, seconds } = Args::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Seed {seed}, {seconds} seconds.");
    let binary = std::env::current_exe()?.with_file_name("rouse");
    let run = |platform| -> Result<()> {
        let missing = "a program is missing; use `make soak`";
        let parts = match platform {
            Platform::Local => faults::Platform::Local,
            Platform::Docker => faults::Platform::Docker(Sandbox::new().context(missing)?),
            Platform::Kubernetes => faults::Platform::Kubernetes(Arc::new(
                Cluster::start(&["one", "two"]).context(missing)?,
            )),
        };
        let report = faults::run(&Plan {
            binary: &binary,
            platform: parts,
            seed,
            length: Duration::from_secs(seconds),
        });
        println!("\n## {platform:?}\n\n{report}");
        ensure!(report.violations.is_empty(), "a promise was broken on {platform:?}");
        Ok(())
    };
    let platforms = if platforms.is_empty() { Platform::value_variants() } else { &platforms };
    std::thread::scope(|scope| {
        let runs: Vec<_> =
            platforms.iter().map(|platform| scope.spawn(|| run(*platform))).collect();
        runs.into_iter().try_for_each(|run| run.join().ok().context("the run broke down")?)
    })
}

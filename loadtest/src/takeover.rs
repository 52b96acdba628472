//! This measures losing the owner of two gateways: how long a wake at the other waits, and what
//! warm traffic sees.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rouse_testkit::cluster::{Cluster, Installation};
use rouse_testkit::process::{self, Signal};
use serde_json::json;

use crate::program;
use crate::report::{self, Sample};

const ROUNDS: usize = 3;
const LEASE_SECONDS: f64 = 15.0;

pub fn run() -> Result<()> {
    let cluster =
        Arc::new(Cluster::start(&["one"]).context("a program is missing; use `make bench`")?);
    for (manner, signal, goal) in
        [("is killed", Signal::KILL, LEASE_SECONDS + 2.0), ("exits", Signal::TERM, 2.0)]
    {
        let rounds: Vec<_> = (0..ROUNDS).map(|_| round(&cluster, signal)).collect::<Result<_>>()?;
        let waits: Sample = rounds.iter().map(|round| round.0).collect();
        let (answers, errors) =
            rounds.iter().fold((0, 0), |sum, round| (sum.0 + round.1, sum.1 + round.2));
        report::goal(
            &format!(
                "when the owner {manner}, a wake within {goal} s and no error in warm traffic"
            ),
            format!("{} s, {errors} errors in {answers} requests", waits.with_range(2)),
            waits.quantile(1.0) <= goal && errors == 0,
        );
    }
    Ok(())
}

/// Returns the wake's seconds, the warm requests meanwhile, and how many of those failed.
fn round(cluster: &Arc<Cluster>, signal: Signal) -> Result<(f64, usize, usize)> {
    let installation = Installation::new(cluster.clone(), json!({}));
    let [owner, other] =
        [crate::site()?, crate::site()?].map(|site| site.on(installation.clone()).with_peers("s"));
    let command = program::command()?;
    let services = ["warm", "cold"].map(|name| {
        format!("[services.{name}]\nimage = \"unused\"\ncommand = {command:?}\nserverless = {{}}\n")
    });
    for site in &[&owner, &other] {
        site.configure(&services.concat());
    }
    let parts = ["proxy", "controller"].map(|part| owner.spawn(&mut owner.command(part)));
    owner.put_to_sleep("cold");
    let _up = other.up();
    other.get_host("warm.test.localhost");

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let warm = scope.spawn(|| {
            let request = || {
                std::thread::sleep(Duration::from_millis(2));
                (!is_over.load(Relaxed)).then(|| other.get_host("warm.test.localhost").status)
            };
            Vec::from_iter(std::iter::from_fn(request).take(30_000))
        });
        let began = Instant::now();
        for part in &parts {
            process::signal(part.pid(), signal);
        }
        // A wake that the old owner still sees to would show nothing.
        rouse_testkit::eventually("the owner has gone", || {
            parts.iter().all(|part| !process::is_alive(part.pid()))
        });
        let response = other.get_host("cold.test.localhost");
        let waited = began.elapsed();
        is_over.store(true, Relaxed);
        ensure!(response.status == 200 && response.was_held(), "it was not woken");
        let statuses = warm.join().ok().context("a warm request broke")?;
        Ok((
            waited.as_secs_f64(),
            statuses.len(),
            statuses.iter().filter(|status| **status != 200).count(),
        ))
    })
}

//! These are many services: what their number does to a request and to a change, and how fast they
//! can wake.

pub mod controller;

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Result, ensure};
use rouse_testkit::http::head;
use rouse_testkit::process::Running;
use rouse_testkit::{Site, eventually};

use crate::load::Load;
use crate::report::{self, Sample};
use crate::testbed::{self, Round, SMALL_BODY};
use crate::{Effort, machine};

const ALWAYS_AWAKE: bool = false;
const SLEEPY: bool = true;
const FEW: u32 = 10;
const MANY: u32 = 10_000;

/// This is the real proxy, linked to the real planner on a platform that starts nothing.
struct Fleet {
    running: [Running; 2],
    site: Site,
}

impl Fleet {
    fn start(services: u32, are_sleepy: bool, backend: SocketAddr) -> Result<Self> {
        let site = crate::site()?;
        let mut controller = Command::new(std::env::current_exe()?);
        site.configure("schema_version = 1");
        site.write(".rouse/unused", "");
        controller
            .current_dir(site.path(""))
            .arg("--plan")
            .arg(serde_json::to_string(&(services, are_sleepy, backend))?);
        let running = [
            machine::on_core(machine::two_cores()?[1], || site.spawn(&mut controller))?,
            machine::on_core(machine::two_cores()?[0], || site.spawn(&mut site.command("proxy")))?,
        ];
        eventually("they are linked", || site.metric("rouse_link_up", &[]) == 1.0);
        Ok(Self { running, site })
    }

    /// Sends requests to the first `services` in turn.
    fn measure(&self, services: u32, connections: usize, seconds: f64) -> Result<Round> {
        let requests = (0..services)
            .map(|number| head("GET", &controller::host(number), "/", "").into())
            .collect();
        let load = Load { requests, connections, ..Load::of("", SMALL_BODY.len()) };
        Round::of(&self.running.each_ref().map(Running::pid), || {
            load.run(self.site.listen, seconds)
        })
    }
}

pub fn run(Effort { rounds, seconds, .. }: Effort) -> Result<()> {
    let (backend, _nginx, _directory) = testbed::start_backend()?;

    let few = Fleet::start(FEW, ALWAYS_AWAKE, backend)?;
    let many = Fleet::start(MANY, ALWAYS_AWAKE, backend)?;
    let requests = machine::interleave(2, 2 * rounds + 1, |side| {
        [&few, &many][side].measure(FEW, 64, seconds)
    })?;
    let spread = machine::interleave(2, rounds, |side| {
        [&few, &many][side].measure([FEW, MANY][side], 64, seconds)
    })?;
    drop((few, many));
    let few = Fleet::start(FEW, SLEEPY, backend)?;
    let many = Fleet::start(MANY, SLEEPY, backend)?;
    let changes = machine::interleave(2, rounds, |side| {
        [&few, &many][side].measure([FEW, MANY][side], 2, seconds)
    })?;
    let wakes = machine::interleave(1, rounds, |_| many.measure(MANY, 64, seconds))?.remove(0);
    ensure!(
        wakes.iter().all(|round| round.load.held == round.load.requests),
        "not every request was a wake"
    );

    let per_wake = |round: &Round| round.cpu_seconds * 1e6 / round.load.held;
    let compare = |title: &str, sides: &[Vec<Round>], cost: &dyn Fn(&Round) -> f64| {
        let ratio: Sample =
            sides[0].iter().zip(&sides[1]).map(|(few, many)| cost(many) / cost(few)).collect();
        let side = |index: usize| Sample::from_iter(sides[index].iter().map(cost)).with_range(1);
        ([title.into(), side(0), side(1), ratio.with_range(2)], ratio.median())
    };
    let rows = [
        compare("A request, to one of ten", &requests, &Round::cpu_micros),
        compare("A request, to each in turn", &spread, &Round::cpu_micros),
        compare("One service's wake and sleep", &changes, &per_wake),
    ];
    let [request, _, change] = rows.each_ref().map(|row| row.1);
    report::table(
        "CPU µs of proxy and planner: median (range)",
        ["", "10 services", "10,000 services", "Ratio"],
        rows.map(|row| row.0),
    );
    report::goal("a request within 5%", format!("{request:.2} times"), request <= 1.05);
    report::goal("a change within 2 times", format!("{change:.2} times"), change <= 2.0);
    let rate: Sample = wakes.iter().map(|round| round.load.per_second()).collect();
    let measured = format!(
        "{}, at {} CPU µs each",
        rate.with_range(0),
        Sample::from_iter(wakes.iter().map(per_wake)).with_range(0)
    );
    report::goal("10,000 wakes per second", measured, rate.median() >= 10_000.0);
    Ok(())
}

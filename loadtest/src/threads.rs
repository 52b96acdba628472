//! This measures what a second thread adds to the cost of a request.
//!
//! Two threads need two cores, so here the generator and the backend share those with the proxy, however many threads
//! it has. HAProxy's threads are measured in the same way, to tell what that does from what Rouse does.

use anyhow::Result;

use crate::peers::HAPROXY;
use crate::report::{self, Sample};
use crate::testbed::{Backend, Contender, Round, Setup, Testbed};
use crate::traffic::Traffic;
use crate::{Effort, machine};

pub fn run(Effort { rounds, seconds, .. }: Effort) -> Result<()> {
    let start = |threads: usize| {
        let setup = Setup { shares_cores: true, ..Setup::plain(Backend::Nginx) };
        let more = format!("[server]\nthreads = {threads}");
        let mut testbed = Testbed::start(setup, "min_replicas = 1", &more)?;
        testbed.add(&HAPROXY, setup, threads)?;
        Result::<_>::Ok(testbed)
    };
    let testbeds = [start(1)?, start(2)?];
    let sides: Vec<&Contender> = testbeds.iter().flat_map(|testbed| &testbed.contenders).collect();
    let load = Traffic::Small.load();
    let measure = |side: usize| {
        let clients = load.connect(sides[side].addresses.plain)?;
        machine::on_cores(&machine::two_cores()?, || {
            Round::on_any_core(&sides[side].pids, || clients.run(seconds))
        })?
    };
    let results = machine::interleave(sides.len(), rounds, measure)?;
    let (with_one, with_two) = results.split_at(sides.len() / 2);
    let cost = |rounds: &[Round]| Sample::from_iter(rounds.iter().map(Round::cpu_micros));
    let ratio = |side: usize| {
        let pairs = with_two[side].iter().zip(&with_one[side]);
        Sample::from_iter(pairs.map(|(two, one)| two.cpu_micros() / one.cpu_micros()))
    };
    let row = |side: usize| {
        let [one, two] = [with_one, with_two].map(|results| cost(&results[side]).with_range(1));
        [sides[side].name.into(), one, two, ratio(side).with_range(2)]
    };
    report::table(
        &format!("CPU µs per small GET: median (range) of {rounds} rounds"),
        ["Proxy", "One thread", "Two threads", "Ratio"],
        (0..with_one.len()).map(row),
    );
    let ratio = ratio(0);
    report::goal("two threads within 10% of one", ratio.with_range(2), ratio.median() <= 1.1);
    Ok(())
}

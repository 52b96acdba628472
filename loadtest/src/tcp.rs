//! This measures what Rouse and HAProxy spend on carrying TCP. The bytes happen to be HTTP, which neither reads.

use anyhow::Result;

use crate::load::Load;
use crate::report::{self, Sample};
use crate::testbed::{LARGE_BYTES, Round, SMALL_BODY, Testbed, get};
use crate::warm::advantage;
use crate::{Effort, machine};

pub fn run(Effort { rounds, seconds, .. }: Effort) -> Result<()> {
    let testbed = Testbed::for_tcp()?;
    let kinds = [
        ("Round trips", Load::of(get("/", ""), SMALL_BODY.len())),
        ("Bulk, in pieces of 1 MiB", Load::of(get("/large", ""), LARGE_BYTES)),
        (
            "Connections of one round trip",
            Load::of(get("/", "Connection: close\r\n"), SMALL_BODY.len()),
        ),
    ];
    let mut rows = Vec::new();
    let mut ratios = Vec::new();
    for (title, load) in &kinds {
        let measure = |side: usize| {
            let contender = &testbed.contenders[side];
            Round::of(&contender.pids, || load.run(contender.address, seconds))
        };
        let results = machine::interleave(testbed.contenders.len(), rounds, measure)?;
        let cost = |side: usize| {
            Sample::from_iter(results[side].iter().map(Round::cpu_micros)).with_range(1)
        };
        let (_, ratio) = advantage(&results, &[1, 2]);
        rows.push([title.to_string(), cost(0), cost(1), cost(2), ratio.with_range(2)]);
        ratios.push((title, ratio));
    }
    let name = |side: usize| testbed.contenders[side].name.as_str();
    let heads = ["Traffic", name(0), name(1), name(2), "Per CPU-second, times the better HAProxy"];
    report::table(
        &format!("TCP, in CPU µs for each: median (range) of {rounds} rounds"),
        heads,
        rows,
    );
    for (title, ratio) in &ratios[..2] {
        report::goal(
            &format!("{title}: as much per CPU-second as HAProxy"),
            ratio.with_range(2),
            ratio.median() >= 1.0,
        );
    }
    Ok(())
}

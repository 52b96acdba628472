//! This is latency under an open loop: beside the peers at a steady rate, and under overload.

use anyhow::{Result, ensure};
use rouse_testkit::http::head;

use crate::load::Load;
use crate::peers::{HAPROXY, NGINX};
use crate::report::{self, Sample};
use crate::testbed::{Backend, Round, SMALL_BODY, Setup, Testbed, get};
use crate::{Effort, machine, program};

/// These are enough that a request which is due seldom has to wait for one.
const CONNECTIONS: usize = 256;
const SLOTS: u32 = 2;

pub fn run(effort: Effort) -> Result<()> {
    steady(effort)?;
    refusals(effort)
}

fn sample(rounds: &[Round], figure: impl Fn(&Round) -> f64) -> Sample {
    rounds.iter().map(figure).collect()
}

fn p99(round: &Round) -> f64 {
    round.load.latencies_ms.quantile(0.99)
}

fn steady(Effort { rounds, seconds, .. }: Effort) -> Result<()> {
    let testbed = Testbed::with_peers(Setup::plain(Backend::Nginx), &[NGINX, HAPROXY])?;
    let closed = Load::of(get("/", ""), SMALL_BODY.len());
    let peak = machine::interleave(1, 3, |_| {
        Round::of(&[], || closed.run(testbed.contenders[1].addresses.plain, seconds))
    })?;
    let rate = sample(&peak[0], |round| round.load.per_second()).median() / 2.0;
    let open = Load { rate: Some(rate), connections: CONNECTIONS, ..closed };
    let sides: Vec<_> = testbed
        .contenders
        .iter()
        .map(|contender| (contender.name, contender.addresses.plain, &contender.pids[..]))
        .chain([("None", testbed.backend, &[][..])])
        .collect();
    let measure = |side: usize| Round::of(sides[side].2, || open.run(sides[side].1, seconds));
    // Twice the rounds, since a percentile is noisier than a mean.
    let results = machine::interleave(sides.len(), 2 * rounds + 1, measure)?;
    let direct = sample(&results[sides.len() - 1], p99).median();
    let added = |side: usize| sample(&results[side], p99).median() - direct;
    let row = |side: usize| {
        let rounds = &results[side];
        let median = sample(rounds, |round| round.load.latencies_ms.median());
        [
            sides[side].0.into(),
            median.with_deciles(2),
            sample(rounds, p99).with_deciles(2),
            format!("{:.2}", added(side)),
            sample(rounds, Round::cpu_micros).with_deciles(1),
        ]
    };
    let title = format!(
        "At {rate:.0} requests/s, half of nginx's peak: median (10th to 90th percentile) of {} rounds",
        results[0].len()
    );
    report::table(
        &title,
        ["Proxy", "p50 ms", "p99 ms", "p99 added", "CPU µs/request"],
        (0..sides.len()).map(row),
    );
    report::goal(
        "no more added to p99 than nginx",
        format!("{:.2} ms against {:.2} ms", added(0), added(1)),
        added(0) <= added(1),
    );
    Ok(())
}

fn refusals(Effort { rounds, seconds, .. }: Effort) -> Result<()> {
    let command = [
        vec!["taskset".into(), "-c".into(), machine::two_cores()?[1].to_string()],
        program::command()?,
    ]
    .concat();
    let service = |name: &str, work_ms: u32, slots: u32| {
        format!(
            "[services.{name}]\ncommand = {command:?}\nenv.WORK_MS = \"{work_ms}\"\nserverless = {{ min_replicas = 1, max_concurrency = {slots}, request_timeout_seconds = 3600 }}\n"
        )
    };
    let testbed = Testbed::with_rouse_alone(
        "min_replicas = 1",
        &(service("slow", 1, SLOTS) + &service("full", 3_600_000, 1)),
    )?;
    let site = &testbed.site;
    let rouse = &testbed.contenders[0];
    let to = |name: &str| head("GET", &format!("{name}.test.localhost"), "/", "");
    for name in &["slow", "full"] {
        site.await_ready(name, 1);
    }
    let mut occupant = site.connect();
    occupant.send(to("full"));
    rouse_testkit::eventually("it is full", || site.metric("rouse_requests_in_flight", &[]) == 1.0);

    let answered = |name: &str, status| Load {
        status,
        ..Load::of(to(name), site.connect().send(to(name)).response().body.len())
    };
    let loads = [answered("api", 200), answered("absent", 404), answered("full", 429)];
    let costs = machine::interleave(loads.len(), rounds, |side| {
        Round::of(&rouse.pids, || loads[side].run(rouse.addresses.plain, seconds))
    })?;
    let costs = [0, 1, 2].map(|side| sample(&costs[side], Round::cpu_micros));
    let title = format!("CPU µs per request: median (range) of {rounds} rounds");
    report::table(
        &title,
        ["Forwarded", "Refused with 404", "Refused with 429"],
        [costs.each_ref().map(|cost| cost.with_range(1))],
    );
    let share = costs[1].median().max(costs[2].median()) / costs[0].median();
    report::goal("refusing is cheaper than forwarding", format!("{share:.2} of it"), share < 1.0);

    let slow = Load { connections: SLOTS as usize, may_be_busy: true, ..answered("slow", 200) };
    let capacity = Round::of(&[], || slow.run(rouse.addresses.plain, seconds))?.load.per_second();
    let loads = [0.5, 10.0].map(|times| Load {
        rate: Some(times * capacity),
        connections: CONNECTIONS,
        ..slow.clone()
    });
    let results = machine::interleave(2, rounds, |side| {
        Round::of(&[], || loads[side].run(rouse.addresses.plain, seconds))
    })?;
    ensure!(
        results[1].iter().all(|round| round.load.busy > 0.8 * round.load.requests),
        "it was not overloaded"
    );
    let row = |(title, rounds): (&str, &Vec<Round>)| {
        let admitted =
            sample(rounds, |round| (round.load.requests - round.load.busy) / round.load.seconds);
        [
            title.into(),
            sample(rounds, |round| round.load.per_second()).with_range(0),
            admitted.with_range(0),
            sample(rounds, p99).with_range(2),
        ]
    };
    let title =
        format!("A service with {SLOTS} slots that takes 1 ms: median (range) of {rounds} rounds");
    report::table(
        &title,
        ["Load", "Sent/s", "Admitted/s", "Their p99 ms"],
        ["Half its capacity", "Ten times"].into_iter().zip(&results).map(row),
    );
    let ratio = sample(&results[1], p99).median() / sample(&results[0], p99).median();
    report::goal(
        "p99 within 2 times under tenfold overload",
        format!("{ratio:.2} times"),
        ratio <= 2.0,
    );
    Ok(())
}

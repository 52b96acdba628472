//! This measures what each proxy spends on forwarding to a running backend, for several kinds of
//! traffic.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::report::{self, Sample};
use crate::testbed::{Round, Testbed};
use crate::traffic::Traffic;
use crate::{Effort, chart, machine};

const COLUMNS: [&str; 5] = ["Rouse", "nginx", "HAProxy", "Traefik", "Bare Pingora"];

/// This is what the proxies made of one kind of traffic. Rouse is the first of the sides.
struct Comparison {
    traffic: Traffic,
    sides: Vec<Side>,
}

struct Side {
    name: &'static str,
    version: String,
    rounds: Vec<Round>,
    resident_mib: f64,
}

pub fn run(kinds: &[Traffic], effort: Effort, chart_file: Option<&Path>) -> Result<()> {
    let all = kinds.iter().map(|kind| Comparison::of(*kind, effort)).collect::<Result<Vec<_>>>()?;
    print_costs(&all, effort.rounds)?;
    print_paces(&all)?;
    for comparison in &all {
        let (title, goal) = comparison.traffic.describe();
        let rival = comparison.rival()?;
        let times = comparison.advantage_over(rival);
        let goal_text = format!("{title}: {goal} times {}'s requests per CPU-second", rival.name);
        report::goal(&goal_text, times.with_range(2), times.median() >= goal);
    }
    let Some(file) = chart_file else { return Ok(()) };
    let bars = |comparison: &Comparison| {
        let sides = COLUMNS[..4].iter().filter_map(|name| comparison.best_of(&[name]));
        let bars = sides.map(|side| (side.name, 1.0 / side.cost().median()));
        (comparison.traffic.describe().0, bars.collect())
    };
    chart::write(file, &Vec::from_iter(all.iter().map(bars)))
}

impl Comparison {
    fn of(traffic: Traffic, Effort { rounds, seconds, .. }: Effort) -> Result<Self> {
        let testbed = Testbed::with_peers(traffic.setup(), traffic.peers())?;
        let measure = |side: usize| traffic.measure(&testbed, &testbed.contenders[side], seconds);
        let results = machine::interleave(testbed.contenders.len(), rounds, measure)?;
        // A tunnel counts as one request, whatever it carries.
        if !matches!(traffic, Traffic::Websocket | Traffic::Tcp | Traffic::TcpBulk) {
            let sent: f64 = results[0].iter().map(|round| round.load.requests).sum();
            let counted = testbed.site.metric("rouse_requests_total", &["200"]);
            ensure!(counted >= sent, "Rouse's metrics missed requests");
        }
        let sides = testbed.contenders.iter().zip(results).map(|(contender, rounds)| Side {
            name: contender.name,
            version: contender.version.clone(),
            rounds,
            resident_mib: machine::resident_mib(&contender.pids),
        });
        Ok(Self { traffic, sides: sides.collect() })
    }

    fn best_of(&self, names: &[&str]) -> Option<&Side> {
        let sides = self.sides.iter().filter(|side| names.contains(&side.name));
        sides.min_by(|one, other| one.cost().median().total_cmp(&other.cost().median()))
    }

    fn rival(&self) -> Result<&Side> {
        self.best_of(&["nginx", "HAProxy"]).context("no peer has run")
    }

    /// Compares round by round, so that a slow spell of the machine affects both sides alike.
    fn advantage_over(&self, peer: &Side) -> Sample {
        let pairs = peer.rounds.iter().zip(&self.sides[0].rounds);
        pairs.map(|(theirs, ours)| theirs.cpu_micros() / ours.cpu_micros()).collect()
    }
}

impl Side {
    fn sample(&self, figure: fn(&Round) -> f64) -> Sample {
        self.rounds.iter().map(figure).collect()
    }

    fn cost(&self) -> Sample {
        self.sample(Round::cpu_micros)
    }
}

fn print_costs(all: &[Comparison], rounds: u32) -> Result<()> {
    let sides = || all.iter().flat_map(|comparison| &comparison.sides);
    let columns =
        Vec::from_iter(COLUMNS.iter().filter_map(|name| sides().find(|side| side.name == *name)));
    let names =
        Vec::from_iter(columns.iter().map(|side| format!("{} {}", side.name, side.version)));
    let mut heads = vec!["Traffic", "Times the better of nginx and HAProxy"];
    heads.extend(names.iter().map(|name| name.trim_end()));
    let row = |comparison: &Comparison| {
        let times = comparison.advantage_over(comparison.rival()?);
        let mut row = vec![comparison.traffic.describe().0.into(), times.with_range(2)];
        let sides = columns.iter().map(|column| comparison.best_of(&[column.name]));
        row.extend(sides.map(|side| side.map_or(String::new(), |side| side.cost().with_range(1))));
        Ok(row)
    };
    let title = format!("CPU µs per request: median (range) of {rounds} rounds");
    report::wide_table(&title, &heads, all.iter().map(row).collect::<Result<Vec<_>>>()?);
    Ok(())
}

/// Prints what shows whether the proxies or their surroundings set the pace.
fn print_paces(all: &[Comparison]) -> Result<()> {
    let mut rows = Vec::new();
    for comparison in all {
        for side in [&comparison.sides[0], comparison.rival()?] {
            let figures = [
                side.sample(|round| round.load.per_second()).median(),
                side.sample(|round| 100.0 * round.cpu_seconds / round.load.seconds).median(),
                side.sample(|round| 100.0 - 100.0 * round.spare_seconds / round.load.seconds)
                    .median(),
                side.resident_mib,
            ];
            let mut row = vec![comparison.traffic.describe().0.to_owned(), side.name.into()];
            row.extend(figures.map(|figure| format!("{figure:.0}")));
            rows.push(row);
        }
    }
    let heads =
        ["Traffic", "Proxy", "Requests/s", "% of its core", "% of the load's core", "Memory MiB"];
    report::wide_table("What sets the pace: medians", &heads, rows);
    Ok(())
}

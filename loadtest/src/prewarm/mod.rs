//! These are cold starts against instance-seconds, for fixed idle periods and for `prewarm`.

mod simulator;
mod traffic;

use anyhow::Result;

use crate::report;
use simulator::{Cost, simulate};
use traffic::Traffic;

const DAYS: u32 = 14;
const SEEDS: u64 = 20;
const DEFAULT: &str = "idle_seconds = 300";
const PREWARM: &str = "prewarm = true";

pub fn run() -> Result<()> {
    let mut rows = Vec::new();
    let mut shares = Vec::new();
    for traffic in Traffic::ALL {
        let default = total(traffic, DEFAULT, SEEDS)?;
        for policy in ["idle_seconds = 60", DEFAULT, "idle_seconds = 1800", PREWARM] {
            let cost = total(traffic, policy, SEEDS)?;
            let cold = cost.cold as f64 / default.cold as f64;
            let time = cost.instance_seconds / default.instance_seconds;

            rows.push([
                traffic.name().into(),
                format!("`{policy}`"),
                cost.requests.to_string(),
                format!("{} ({cold:.2})", cost.cold),
                format!("{:.0} ({time:.2})", cost.instance_seconds),
            ]);
            if policy == PREWARM {
                shares.push((traffic, cold, time));
            }
        }
    }
    let title = format!(
        "Cold starts and instance-seconds over {DAYS} days of synthetic traffic, for {SEEDS} seeds (as a share of the default's)"
    );
    report::table(
        &title,
        ["Traffic", "Policy", "Requests", "Cold starts", "Instance-seconds"],
        rows,
    );
    for (traffic, cold, time) in shares {
        let measured = format!("{cold:.3} of the cold starts at {time:.3} of the instance-seconds");
        match traffic {
            Traffic::Periodic => report::goal(
                "on periodic traffic, a fifth of the cold starts at no more instance-seconds",
                measured,
                cold <= 0.2 && time <= 1.0,
            ),
            Traffic::Random => {
                report::goal("on random traffic, no worse", measured, cold <= 1.0 && time <= 1.0)
            }
            Traffic::Bursty | Traffic::RandomBursts => {}
        }
    }
    Ok(())
}

fn total(traffic: Traffic, policy: &str, seeds: u64) -> Result<Cost> {
    let length = f64::from(DAYS) * 86_400.0;
    (0..seeds).try_fold(Cost::default(), |sum, seed| {
        let cost = simulate(policy, &traffic.arrivals(seed, length), length)?;
        Ok(Cost {
            requests: sum.requests + cost.requests,
            cold: sum.cold + cost.cold,
            instance_seconds: sum.instance_seconds + cost.instance_seconds,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nothing here is timed, so unlike the other benchmarks' goals these hold on any machine.
    #[test]
    fn prewarm_saves_most_cold_starts_on_periodic_traffic_and_costs_nothing_on_random() {
        for (traffic, share) in [(Traffic::Periodic, 5), (Traffic::Random, 1)] {
            let [fixed, learned] =
                [DEFAULT, PREWARM].map(|policy| total(traffic, policy, 4).unwrap());
            assert!(
                learned.cold * share <= fixed.cold
                    && learned.instance_seconds <= fixed.instance_seconds,
                "{learned:?} against {fixed:?}"
            );
        }
    }
}

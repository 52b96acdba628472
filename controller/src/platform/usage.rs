//! This turns readings of an instance's CPU time and memory into its usage.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::planner::Usage;

/// The kernel counts CPU time in hundredths of a second, so over less than this a rate means little.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);

/// This keeps the previous reading. The first one has no rate, which also leaves out what starting cost.
#[derive(Default)]
pub struct UsageGauge(Mutex<Option<Reading>>);

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_seconds: f64,
    cores: Option<f64>,
}

impl UsageGauge {
    /// `cpu_seconds` is all that the instance has used so far.
    pub fn record(&self, cpu_seconds: f64, memory_bytes: u64) -> Usage {
        let at = Instant::now();
        let mut previous = self.0.lock();
        let reading =
            previous.filter(|previous| at - previous.at < SHORTEST_INTERVAL).unwrap_or_else(|| {
                let rate = previous
                    .map(|then| (cpu_seconds - then.cpu_seconds) / (at - then.at).as_secs_f64());
                // The total falls when a process ends that none of the others waits for.
                Reading { at, cpu_seconds, cores: rate.filter(|rate| *rate >= 0.0) }
            });
        *previous = Some(reading);
        Usage {
            cpu_milli: reading.cores.map(|cores| cores * 1000.0),
            memory_mib: Some(memory_bytes as f64 / f64::from(1 << 20)),
        }
    }
}

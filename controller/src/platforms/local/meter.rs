//! This is the CPU and memory that an instance's processes use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs::process::{Process, Stat};
use rouse_shared::name::InstanceId;

use super::tree::{ProcessTable, ProcessTree};
use crate::planner::Usage;

/// The kernel counts CPU time in hundredths of a second, so over less than this a rate means little.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);

pub struct UsageMeter {
    tree: ProcessTree,
    /// This is the previous reading of CPU seconds. The first reading has no rate, which also
    /// leaves out what starting cost.
    previous: Mutex<Option<Reading>>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_seconds: f64,
    cores: Option<f64>,
}

#[derive(Default)]
struct Total {
    cpu_seconds: f64,
    bytes: u64,
}

/// Measures the instances. It blocks for one look at every process.
pub fn read_all(meters: Vec<(InstanceId, Arc<UsageMeter>)>) -> HashMap<InstanceId, Usage> {
    let table = ProcessTable::read();
    let usage = |(id, meter): (InstanceId, Arc<UsageMeter>)| {
        let members = meter.tree.members(&table);
        let mut total = Total::default();
        for stat in &members {
            total.add(stat);
        }
        (!members.is_empty()).then(|| (id, meter.usage(&total)))
    };
    meters.into_iter().filter_map(usage).collect()
}

impl UsageMeter {
    pub fn of(tree: ProcessTree) -> Self {
        Self { tree, previous: Mutex::default() }
    }

    fn usage(&self, total: &Total) -> Usage {
        let at = Instant::now();
        let mut previous = self.previous.lock();
        let reading =
            previous.filter(|previous| at - previous.at < SHORTEST_INTERVAL).unwrap_or_else(|| {
                let rate = previous.map(|then| {
                    (total.cpu_seconds - then.cpu_seconds) / (at - then.at).as_secs_f64()
                });
                // The total falls when a member ends that none of the others waits for.
                Reading {
                    at,
                    cpu_seconds: total.cpu_seconds,
                    cores: rate.filter(|rate| *rate >= 0.0),
                }
            });
        *previous = Some(reading);
        Usage {
            cpu_milli: reading.cores.map(|cores| cores * 1000.0),
            memory_mib: Some(total.bytes as f64 / f64::from(1 << 20)),
        }
    }
}

impl Total {
    fn add(&mut self, stat: &Stat) {
        // With its children that have ended, so that a server which forks per request is seen.
        let ticks = stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs();
        self.cpu_seconds += ticks as f64 / procfs::ticks_per_second() as f64;
        // The proportional size, or pages that forked workers share would count once for each.
        let proportional = || {
            Process::new(stat.pid)
                .ok()?
                .smaps_rollup()
                .ok()?
                .memory_map_rollup
                .0
                .first()?
                .extension
                .map
                .get("Pss")
                .copied()
        };
        self.bytes += proportional().unwrap_or(stat.rss * procfs::page_size());
    }
}

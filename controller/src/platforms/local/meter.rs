//! This is the CPU and memory that an instance's processes use.

use std::collections::HashMap;
use std::sync::Arc;

use procfs::process::{Process, Stat};
use rouse_shared::name::InstanceId;

use super::tree::{ProcessTable, ProcessTree};
use crate::planner::Usage;
use crate::platform::usage::UsageGauge;

pub struct UsageMeter {
    tree: ProcessTree,
    gauge: UsageGauge,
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
        (!members.is_empty()).then(|| (id, meter.gauge.record(total.cpu_seconds, total.bytes)))
    };
    meters.into_iter().filter_map(usage).collect()
}

impl UsageMeter {
    pub fn of(tree: ProcessTree) -> Self {
        Self { tree, gauge: UsageGauge::default() }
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

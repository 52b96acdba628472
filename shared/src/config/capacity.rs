//! `[capacity]`: how the room that is left limits the services. And what an instance takes of it locally.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::platform::Platform;
use super::pod::Pod;
use super::reader::Table;
use super::values::choice;
use crate::quantity::parse_milli;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub model: CapacityModel,
    /// Of each node's CPU and memory, or of the budget.
    pub headroom_percent: u8,
    /// One instance more than fits may be asked for, so that a node is added.
    pub cluster_autoscaler: bool,
    /// The local budget. `None` is the machine's.
    pub cpu_milli: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
pub enum CapacityModel {
    /// What the scheduler would bind
    Scheduler,
    /// CPU, memory and pod slots of the nodes without taints
    Autofission,
    /// Only max_replicas limits a service
    None,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, Args)]
pub struct CapacityOverrides {
    /// How the room for instances is judged
    #[arg(long, env = "ROUSE_CAPACITY_MODEL", value_name = "MODEL")]
    pub capacity_model: Option<CapacityModel>,
}

/// What one local instance counts for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// The file gives its size, or asks for as many as fit. Otherwise it counts only against a
    /// budget that the file gives, since a guess would turn away programs that need next to nothing.
    pub is_stated: bool,
}

impl Capacity {
    pub(super) fn read(root: &Table<'_>, flags: &CapacityOverrides, platform: &Platform) -> Self {
        let table = root.get("capacity").and_then(|entry| entry.table());
        let get = |key| table.as_ref().and_then(|table| table.get(key));
        let budget = |key, per_unit, fix| {
            let entry = get(key)?;
            let amount = |text: &str| amount(text, per_unit).filter(|it| *it > 0);
            match entry.raw().is_str() {
                true => entry.parsed(amount, fix),
                false => amount(&entry.real(0.001..=1e18)?.to_string()),
            }
        };
        let model = get("model").and_then(|it| choice(&it));
        let capacity = Self {
            model: flags.capacity_model.or(model).unwrap_or(CapacityModel::Scheduler),
            headroom_percent: get("headroom_percent").and_then(|it| it.number(0..=99)).unwrap_or(0),
            cluster_autoscaler: get("cluster_autoscaler").and_then(|it| it.flag()).unwrap_or(false)
                && !platform.capabilities().has_machine_budget,
            cpu_milli: budget(
                "cpu",
                1,
                "use a number of cores above zero, such as \"4\" or \"1500m\"",
            ),
            memory_bytes: budget("memory", 1000, "use an amount above zero, such as \"8Gi\""),
        };
        table.inspect(Table::finish);
        capacity
    }
}

impl Footprint {
    pub(super) fn of(pod: &Pod, is_stated: bool) -> Self {
        Self {
            cpu_milli: amount(&pod.cpu.request, 1).unwrap_or(u64::MAX),
            memory_bytes: amount(&pod.memory.request, 1000).unwrap_or(u64::MAX),
            is_stated,
        }
    }
}

/// `per_unit` is how many thousandths make one of the result.
fn amount(text: &str, per_unit: u128) -> Option<u64> {
    parse_milli(text)?.div_ceil(per_unit).try_into().ok()
}

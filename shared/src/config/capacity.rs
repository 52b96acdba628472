//! This reads `[capacity]`: how the room that is left limits the services. And what an instance
//! takes of it locally.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::platform::Platform;
use super::pod::PodConfig;
use super::reader::Table;
use super::setting::kinds::{Optional, choice, custom, shape, shown_by_name, switch, whole};
use super::setting::settings;
use super::{InstallationTables, Overrides, units};
use crate::quantity::parse_milli;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub model: CapacityModel,
    /// This much of each node's CPU and memory, or of the budget, is left unused.
    pub headroom_percent: u8,
    /// One instance more than fits may be asked for, so that a node is added.
    pub cluster_autoscaler: bool,
    /// This is the local budget. `None` stands for the machine's.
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

shown_by_name!(CapacityModel);

settings! {
    pub(super) struct CapacitySettings {
        /// The room for instances is judged by this model.
        model: CapacityModel = choice().or(CapacityModel::Scheduler).flag_named("capacity-model"),
        /// This share of each node's CPU and memory, or of the local budget, is left alone.
        headroom_percent: u8 = whole(0..=99).or(0),
        /// In a cluster, a service may ask for one instance more than fits, so that a node is added.
        cluster_autoscaler: bool = switch().or(false).flag(),
        /// The local budget has this many cores, such as `"4"` or `"1500m"`. By default it has the machine's.
        cpu: Option<u64> = budget(millicores, "use a number of cores above zero, such as \"4\" or \"1500m\""),
        /// The local budget has this much memory, such as `"8Gi"`. By default it has the machine's.
        memory: Option<u64> = budget(memory_bytes, "use an amount above zero, such as \"8Gi\""),
    }
}

/// A footprint is what one local instance counts for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// The file gives the instance's size, or asks for as many as fit. Otherwise it counts only
    /// against a budget that the file gives, since a guess would turn away programs that need next
    /// to nothing.
    pub is_stated: bool,
}

impl Capacity {
    pub(super) fn read(root: &Table<'_>, flags: &Overrides, platform: &Platform) -> Self {
        let settings = Table::with(InstallationTables::capacity(root), |table| {
            CapacitySettings::read(table, flags)
        });
        Self {
            model: settings.model,
            headroom_percent: settings.headroom_percent,
            cluster_autoscaler: settings.cluster_autoscaler
                && !platform.capabilities().has_machine_budget,
            cpu_milli: settings.cpu,
            memory_bytes: settings.memory,
        }
    }
}

fn budget(parse: fn(&str) -> Option<u64>, fix: &'static str) -> Optional<u64> {
    let parse = move |text: &str| parse(text).filter(|amount| *amount > 0);
    custom(shape(json!({ "type": ["string", "number"] })), move |entry| {
        if entry.raw().is_str() {
            entry.parsed(parse, fix)
        } else {
            parse(&entry.real(0.001..=1e18)?.to_string())
        }
    })
}

impl Footprint {
    pub(super) fn of(pod: &PodConfig, is_stated: bool) -> Self {
        Self {
            cpu_milli: millicores(&pod.cpu.request).unwrap_or(u64::MAX),
            memory_bytes: memory_bytes(&pod.memory.request).unwrap_or(u64::MAX),
            is_stated,
        }
    }
}

fn millicores(text: &str) -> Option<u64> {
    parse_milli(text)?.try_into().ok()
}

fn memory_bytes(text: &str) -> Option<u64> {
    parse_milli(&units::memory_quantity(text)?)?.div_ceil(1000).try_into().ok()
}

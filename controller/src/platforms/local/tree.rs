//! This finds, signals and ends every process that an instance has started.
//!
//! Most are in the program's process group. The rest, here called strays, are known as descendants of the
//! shim, or as members of the cgroup.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use procfs::process::Stat;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::cgroup;
use super::group::{Group, ProcessId, living};
use crate::task::unblock;

/// A shim needs this long to notice that it has no children left, and to exit.
const SHIMS_TIME: Duration = Duration::from_millis(20);
const KILL_PERIOD: Duration = Duration::from_millis(100);

/// An instance that an earlier release of Rouse started has only its group.
#[derive(Clone)]
pub struct ProcessTree {
    pub group: Option<Group>,
    pub shim: Option<ProcessId>,
    pub cgroup: Option<PathBuf>,
}

/// This is one look at every process, which blocks.
pub struct ProcessTable {
    stats: HashMap<i32, Stat>,
    by_parent: HashMap<i32, Vec<i32>>,
    by_group: HashMap<i32, Vec<i32>>,
}

impl ProcessTable {
    pub fn read() -> Self {
        let mut table =
            Self { stats: HashMap::new(), by_parent: HashMap::new(), by_group: HashMap::new() };
        for (_, stat) in living() {
            table.by_parent.entry(stat.ppid).or_default().push(stat.pid);
            table.by_group.entry(stat.pgrp).or_default().push(stat.pid);
            table.stats.insert(stat.pid, stat);
        }
        table
    }

    fn children_of(&self, pid: i32) -> &[i32] {
        self.by_parent.get(&pid).map_or(&[], Vec::as_slice)
    }
}

impl ProcessTree {
    /// Returns every process but the shim.
    pub fn members<'a>(&self, table: &'a ProcessTable) -> Vec<&'a Stat> {
        let mut unvisited: Vec<i32> =
            self.cgroup.as_deref().map(cgroup::members).unwrap_or_default();
        if let Some(shim) = self.shim.as_ref().filter(|shim| shim.is_alive()) {
            unvisited.extend(table.children_of(shim.pid()));
        }
        if let Some(in_group) = self.group.and_then(|group| table.by_group.get(&group.id())) {
            unvisited.extend(in_group);
        }
        let mut members = BTreeMap::new();
        while let Some(pid) = unvisited.pop() {
            if let Some(stat) = table.stats.get(&pid)
                && members.insert(pid, stat).is_none()
            {
                unvisited.extend(table.children_of(pid));
            }
        }
        members.into_values().collect()
    }

    pub fn signal_group(&self, signal: Signal) {
        if let Some(group) = self.group {
            group.signal(signal);
        }
    }

    /// Signals the strays, and says how many there were.
    pub fn signal_strays_in(&self, table: &ProcessTable, signals: &[Signal]) -> usize {
        let mut strays = self.members(table);
        strays.retain(|stat| self.group.is_none_or(|group| group.id() != stat.pgrp));
        for stray in strays.iter().map(|stat| ProcessId::of_stat(stat)) {
            for &signal in signals {
                stray.signal(signal);
            }
        }
        strays.len()
    }

    pub async fn signal_strays(&self, signals: &'static [Signal]) -> usize {
        let tree = self.clone();
        unblock(move || tree.signal_strays_in(&ProcessTable::read(), signals)).await
    }

    /// Asks the instance to exit, and returns when nothing of it is left.
    ///
    /// Strays are asked only after the group has gone, or has had half of its grace, because the program may
    /// stop them itself, or need them until it has exited.
    pub async fn stop(&mut self, signal: Signal, grace: Duration) {
        self.signal_group(signal);
        // A paused process would not see it.
        self.signal_group(Signal::CONT);
        let _ = timeout(grace / 2, self.group_emptied()).await;
        if timeout(SHIMS_TIME, self.emptied()).await.is_err() {
            self.signal_strays(&[Signal::TERM, Signal::CONT]).await;
            self.emptied().await;
        }
    }

    pub async fn kill(&mut self) {
        let mut has_had_strays = true;
        loop {
            self.signal_group(Signal::KILL);
            if let Some(cgroup) = &self.cgroup {
                cgroup::kill(cgroup);
            }
            // A shim that outlasts all its children is stuck, as on a stalled disk.
            if let Some(shim) =
                self.shim.as_ref().filter(|_| !has_had_strays && self.group.is_none())
            {
                shim.signal(Signal::KILL);
            }
            has_had_strays = self.signal_strays(&[Signal::KILL]).await > 0;
            if timeout(KILL_PERIOD, self.emptied()).await.is_ok() {
                return;
            }
        }
    }

    /// An empty group is forgotten, because its number may then become another's.
    async fn group_emptied(&mut self) {
        if let Some(group) = self.group {
            group.emptied().await;
            self.group = None;
        }
    }

    async fn emptied(&mut self) {
        self.group_emptied().await;
        if let Some(shim) = &self.shim {
            shim.exited().await;
        }
        while self.cgroup.as_deref().is_some_and(|cgroup| !cgroup::members(cgroup).is_empty()) {
            sleep(SHIMS_TIME).await;
        }
    }
}

//! This finds and signals a process or a process group of an instance, and never another's.

use std::ffi::OsStr;
use std::sync::LazyLock;
use std::time::Duration;

use procfs::process::{Process, Stat, all_processes};
use rouse_shared::name::InstanceId;
use rustix::process::{
    Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open, test_kill_process_group,
};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;
use tokio::time::sleep;

use crate::task::unblock;

/// This variable holds an instance's id in each of its processes.
pub const MARK: &str = "ROUSE_INSTANCE";

/// A pid is used again; together with its start time and the boot it names one process for ever.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pid: i32,
    start_ticks: u64,
    boot: String,
}

impl ProcessId {
    pub fn of(pid: i32) -> Option<Self> {
        Process::new(pid).ok()?.stat().ok().filter(is_alive).as_ref().map(Self::of_stat)
    }

    pub fn of_stat(stat: &Stat) -> Self {
        static BOOT: LazyLock<String> =
            LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default());
        Self { pid: stat.pid, start_ticks: stat.starttime, boot: BOOT.clone() }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Signals the process, unless its id has become another's.
    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| self.is_alive()) {
            let _ = kill_process(pid, signal);
        }
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    /// Waits for a process that is not this one's child, and so cannot be reaped here.
    pub async fn exited(&self) {
        // A pidfd becomes readable at the exit, and Tokio waits for that as it would on a pipe.
        let pidfd =
            Pid::from_raw(self.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        if let Some(Ok(exit)) = pidfd.map(pipe::Receiver::from_owned_fd_unchecked)
            && self.is_alive()
            && exit.readable().await.is_ok()
        {
            return;
        }
        while self.is_alive() {
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// The kernel gives a group's number to no other process while the group has a member. It is
/// therefore safe to signal for as long as it has been watched and found not to be empty.
#[derive(Clone, Copy)]
pub struct Group(Pid);

impl Group {
    pub fn led_by(pid: i32) -> Option<Self> {
        // To `kill`, group 1 means every process.
        Some(pid).filter(|&pid| pid > 1).and_then(Pid::from_raw).map(Self)
    }

    /// Returns the group of a recorded instance, if it still has one.
    ///
    /// Where the leader is gone, or a crash came before it was recorded, the group is recognised by
    /// the mark in a member's environment. Of several such groups, the program's own is the oldest.
    pub fn find(leader: Option<&ProcessId>, instance: InstanceId) -> Option<Self> {
        if let Some(leader) = leader.filter(|leader| leader.is_alive()) {
            return Self::led_by(leader.pid);
        }
        let id = instance.to_string();
        let is_marked = |process: &Process| {
            process
                .environ()
                .is_ok_and(|env| env.get(OsStr::new(MARK)).is_some_and(|mark| *mark == *id))
        };
        living()
            .filter(|(_, stat)| stat.pgrp == leader.map_or(stat.pid, |leader| leader.pid))
            .filter(|(process, _)| is_marked(process))
            .map(|(_, stat)| (stat.starttime, stat.pgrp))
            .min()
            .and_then(|(_, group)| Self::led_by(group))
    }

    pub fn id(self) -> i32 {
        self.0.as_raw_pid()
    }

    pub fn signal(self, signal: Signal) {
        // Fails if the group is empty, which is what every signal here is for.
        let _ = kill_process_group(self.0, signal);
    }

    pub async fn emptied(self) {
        let mut pause = Duration::from_millis(1);
        while test_kill_process_group(self.0).is_ok() {
            if pause > Duration::from_millis(16) && unblock(move || self.has_only_zombies()).await {
                return;
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }

    /// A dead process stays in its group until it is reaped, which some containers' init never
    /// does. Only a look at every process tells, so that is not the first thing to try.
    fn has_only_zombies(self) -> bool {
        let is_member = |stat: &Stat| stat.pgrp == self.id() && is_alive(stat);
        let leader_lives = || {
            Process::new(self.id())
                .and_then(|leader| leader.stat())
                .is_ok_and(|stat| is_member(&stat))
        };
        !leader_lives() && !living().any(|(_, stat)| is_member(&stat))
    }
}

/// A process whose first thread has ended shows as a zombie, but its other threads run on.
fn is_alive(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1
}

pub fn living() -> impl Iterator<Item = (Process, Stat)> {
    let with_stat =
        |process: Process| process.stat().ok().filter(is_alive).map(|stat| (process, stat));
    all_processes().into_iter().flatten().flatten().filter_map(with_stat)
}

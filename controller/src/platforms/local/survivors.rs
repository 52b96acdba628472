//! This finds what earlier controllers have left running.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;

use procfs::process::Process;
use rouse_shared::name::InstanceId;
use rouse_shared::state_dir::StateDir;
use rustix::process::{Signal, geteuid};

use super::cgroup;
use super::group::{Group, ProcessId, living};
use super::record::InstanceRecord;
use super::shim::{self, Identity};
use super::tree::{ProcessTable, ProcessTree};
use crate::planner::InstanceState;

/// Returns the instances that still have processes or need none, none of them frozen any more. The records of the others
/// are removed. It blocks.
pub fn find(state_dir: &StateDir) -> io::Result<Vec<(InstanceRecord, ProcessTree)>> {
    let mut shims = running_shims();
    let mut found = Vec::new();
    for record in InstanceRecord::read_all(state_dir)? {
        let shim = shims.remove(&record.instance).map(|(shim, _)| shim);
        found.push((record, shim));
    }
    // These have lost their records, and with them any note of a tenant, so they can only be ended.
    for (shim, identity) in
        shims.into_values().filter(|(_, identity)| identity.state_dir == *state_dir)
    {
        found.push((
            InstanceRecord { state: InstanceState::Stopping, ..identity.record },
            Some(shim),
        ));
    }

    let table = ProcessTable::read();
    let mut survivors = Vec::new();
    for (mut record, shim) in found {
        // All that is in the cgroup will be ended, so a record is not believed about any but its own.
        record.cgroup.take_if(|path| !path.ends_with(cgroup::name(record.instance)));
        let group = (!record.is_external)
            .then(|| Group::find(record.leader.as_ref(), record.instance))
            .flatten();
        let cgroup = record.cgroup.clone().filter(|cgroup| !cgroup::members(cgroup).is_empty());
        if group.is_none() && shim.is_none() && cgroup.is_none() && !record.is_external {
            record.remove(state_dir);
            continue;
        }
        record.leader = record.leader.or_else(|| ProcessId::of(group?.id()));
        let has_lost_shim = record.has_shim && shim.is_none();
        let has_ended = if record.is_external {
            // A start command that is not known to have run may never have.
            record.state == InstanceState::Starting && record.leader.is_none()
        } else {
            has_lost_shim || !record.leader.as_ref().is_some_and(ProcessId::is_alive)
        };
        if has_ended {
            record.state = InstanceState::Stopping;
        }
        let tree = ProcessTree { group, shim, cgroup };
        tree.signal_group(Signal::CONT);
        tree.signal_strays_in(&table, &[Signal::CONT]);
        survivors.push((record, tree));
    }
    Ok(survivors)
}

/// Returns this user's shims. Those of other containers are left out, since their state directories may have
/// the same path.
fn running_shims() -> HashMap<InstanceId, (ProcessId, Identity)> {
    let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let own_namespace = namespace("self");
    let identity_of = |process: &Process| -> Option<Identity> {
        let is_ours = process.uid().ok()? == geteuid().as_raw()
            && namespace(&process.pid.to_string()) == own_namespace;
        let environment = process.environ().ok().filter(|_| is_ours)?;
        serde_json::from_slice(environment.get(OsStr::new(Identity::VARIABLE))?.as_encoded_bytes())
            .ok()
    };
    living()
        .filter(|(_, stat)| stat.comm.as_bytes() == shim::NAME.to_bytes())
        .filter_map(|(process, stat)| {
            let identity = identity_of(&process).filter(|identity| !identity.is_stop_command)?;
            Some((identity.record.instance, (ProcessId::of_stat(&stat), identity)))
        })
        .collect()
}

//! An instance gets a cgroup of version 2 below Rouse's own, where Rouse may make one. No process can leave
//! it unprivileged, and it still knows them if the shim is killed. It sets no limits.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::Process;
use rouse_shared::name::InstanceId;
use rustix::fs::{Access, access};

/// Returns the directory of this process's cgroup, if it may be written.
pub fn own() -> Option<PathBuf> {
    let process = Process::myself().ok()?;
    let cgroup = process.cgroups().ok()?.into_iter().find(|cgroup| cgroup.hierarchy == 0)?;
    let mount = process.mountinfo().ok()?.into_iter().find(|mount| mount.fs_type == "cgroup2")?;
    let directory =
        mount.mount_point.join(Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok()?);
    access(&directory, Access::WRITE_OK).is_ok().then_some(directory)
}

/// Returns the name of an instance's cgroup.
pub fn name(instance: InstanceId) -> String {
    format!("rouse-{instance}")
}

pub fn members(cgroup: &Path) -> Vec<i32> {
    let list = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Kills every member at once, so that none can fork its way out. Linux has this from 5.14 on.
pub fn kill(cgroup: &Path) {
    let _ = fs::write(cgroup.join("cgroup.kill"), "1");
}

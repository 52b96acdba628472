//! These are the processes that `rouse up` starts. They are known by id alone, which survives an
//! `exec`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::Result;
use rouse_shared::config::{KeySource, Overrides, Server};
use rouse_shared::handover::ListenerHandoff;
use rouse_shared::state_dir::Socket;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::Upgrade;
use crate::commands::serve::ChildConfig;

const RUNNING_PROGRAM: &str = "/proc/self/exe";

#[derive(Clone, Copy, PartialEq)]
pub enum ChildKind {
    Proxy,
    Controller,
}

impl ChildKind {
    pub fn name(self) -> &'static str {
        if self == Self::Proxy { "proxy" } else { "controller" }
    }

    pub fn socket(self) -> Socket {
        if self == Self::Proxy { Socket::Proxy } else { Socket::Controller }
    }
}

/// A child must be forgotten once it has been reaped. Until then its id cannot become another
/// process's.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Child(pub i32);

impl Child {
    pub fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.0) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Returns the settings that the child was started with, by whichever release.
    pub fn settings(self) -> Option<Server> {
        let environment = std::fs::read(format!("/proc/{}/environ", self.0)).ok()?;
        let start = format!("{}=", ChildConfig::VARIABLE);
        let text = environment
            .split(|&byte| byte == 0)
            .find_map(|entry| entry.strip_prefix(start.as_bytes()))?;
        serde_json::from_value(
            serde_json::from_slice::<serde_json::Value>(text).ok()?["server"].take(),
        )
        .ok()
    }

    /// Returns `None` while the child runs.
    pub fn reap(self) -> Option<ExitStatus> {
        match waitpid(Some(Pid::from_raw(self.0)?), WaitOptions::NOHANG) {
            Ok(ended) => ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw())),
            Err(_) => Some(ExitStatus::default()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum StartMode {
    Fresh,
    /// The child takes over the listeners of one that is running.
    Upgrade,
}

pub struct Launcher {
    /// A new release will be found at this path.
    pub program: PathBuf,
    config: PathBuf,
    overrides: Overrides,
    /// The ports for requests stay open here while no proxy runs, so that connections wait for the next one.
    pub ports: ListenerHandoff,
    /// This is empty unless the key was given as text.
    key: String,
}

/// Returns the path by which this program was invoked, since that may be a link which an upgrade
/// points elsewhere.
pub fn own_path() -> io::Result<PathBuf> {
    let invoked = std::env::args_os().next().and_then(|name| which::which(name).ok());
    invoked
        .filter(|path| is_running_program(path))
        .map_or_else(std::env::current_exe, std::path::absolute)
}

fn is_running_program(path: &Path) -> bool {
    let identity =
        |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(path) == identity(RUNNING_PROGRAM.as_ref())
}

impl Launcher {
    pub fn new(
        program: PathBuf,
        config: &Path,
        mut overrides: Overrides,
        ports: ListenerHandoff,
    ) -> Result<Self> {
        let key = overrides.take(KeySource::FLAG).unwrap_or_default();
        Ok(Self { program, config: std::path::absolute(config)?, overrides, ports, key })
    }

    /// Starts a child of this release, even if the file has been replaced.
    pub fn start(&self, kind: ChildKind, mode: StartMode, server: &Server) -> io::Result<Child> {
        let child_config = ChildConfig {
            supervisor: getpid().as_raw_pid(),
            server: server.clone(),
            overrides: self.overrides.clone(),
        };
        let (mut input, stdin) = UnixStream::pair()?;
        match (kind, mode) {
            (ChildKind::Controller, _) => input.write_all(self.key.as_bytes())?,
            (ChildKind::Proxy, StartMode::Fresh) => self.ports.send(&input, &BTreeSet::new())?,
            (ChildKind::Proxy, StartMode::Upgrade) => {}
        }
        let file = if is_running_program(&self.program) {
            &self.program
        } else {
            Path::new(RUNNING_PROGRAM)
        };
        // In a group of its own, so that Ctrl-C reaches only this process, which knows the order.
        let child = Command::new(file)
            .arg0(&self.program)
            .args([kind.name(), "--config"])
            .arg(&self.config)
            .args((mode == StartMode::Upgrade).then_some("--upgrade"))
            .env(ChildConfig::VARIABLE, serde_json::to_string(&child_config)?)
            .env_remove(KeySource::VARIABLE)
            .env_remove(Upgrade::VARIABLE)
            .env_remove("NOTIFY_SOCKET")
            .stdin(OwnedFd::from(stdin))
            .process_group(0)
            .spawn()?;
        Ok(Child(child.id().cast_signed()))
    }
}

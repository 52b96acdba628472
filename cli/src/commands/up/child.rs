//! These are the processes that `rouse up` starts. They are known by id alone, which survives an
//! `exec`.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::Result;
use rouse_shared::config::{KeySource, Overrides, Server};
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
    child_config: String,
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
        server: &Server,
        mut overrides: Overrides,
    ) -> Result<Self> {
        let key = overrides.take(KeySource::FLAG);
        let child_config =
            ChildConfig { supervisor: getpid().as_raw_pid(), server: server.clone(), overrides };
        Ok(Self {
            program,
            config: std::path::absolute(config)?,
            child_config: serde_json::to_string(&child_config)?,
            key: key.unwrap_or_default(),
        })
    }

    /// Starts a child of this release, even if the file has been replaced.
    pub fn start(&self, kind: ChildKind, mode: StartMode) -> io::Result<Child> {
        let file = if is_running_program(&self.program) {
            &self.program
        } else {
            Path::new(RUNNING_PROGRAM)
        };
        // In a group of its own, so that Ctrl-C reaches only this process, which knows the order.
        let mut child = Command::new(file)
            .arg0(&self.program)
            .args([kind.name(), "--config"])
            .arg(&self.config)
            .args((mode == StartMode::Upgrade).then_some("--upgrade"))
            .env(ChildConfig::VARIABLE, &self.child_config)
            .env_remove(KeySource::VARIABLE)
            .env_remove(Upgrade::VARIABLE)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()?;
        if let Some(mut input) = child.stdin.take().filter(|_| kind == ChildKind::Controller) {
            // If this fails the child has died, which is seen when it is reaped.
            let _ = input.write_all(self.key.as_bytes());
        }
        Ok(Child(child.id().cast_signed()))
    }
}

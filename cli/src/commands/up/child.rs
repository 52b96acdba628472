//! The processes that `rouse up` starts. They are known by id alone, which survives an `exec`.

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

use super::Succession;
use crate::commands::serve::Briefing;

const RUNNING_PROGRAM: &str = "/proc/self/exe";

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Proxy,
    Controller,
}

impl Part {
    pub fn name(self) -> &'static str {
        if self == Self::Proxy { "proxy" } else { "controller" }
    }

    pub fn socket(self) -> Socket {
        if self == Self::Proxy { Socket::Proxy } else { Socket::Controller }
    }
}

/// To be forgotten once it has been reaped. Until then its id cannot become a stranger's.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Child(pub i32);

impl Child {
    pub fn signal(self, signal: Signal) {
        let _ = Pid::from_raw(self.0).map(|pid| kill_process(pid, signal));
    }

    /// `None` while it runs.
    pub fn reap(self) -> Option<ExitStatus> {
        match waitpid(Some(Pid::from_raw(self.0)?), WaitOptions::NOHANG) {
            Ok(ended) => ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw())),
            Err(_) => Some(ExitStatus::default()),
        }
    }
}

pub struct Launcher {
    /// Where a new release will be found.
    pub program: PathBuf,
    config: PathBuf,
    briefing: String,
    /// Empty unless it was given as text.
    key: String,
}

/// As it was invoked, since that may be a link which an upgrade points elsewhere.
pub fn own_path() -> io::Result<PathBuf> {
    let invoked = std::env::args_os().next().and_then(|it| which::which(it).ok());
    invoked
        .filter(|it| is_running_program(it))
        .map_or_else(std::env::current_exe, std::path::absolute)
}

fn is_running_program(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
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
        let briefing =
            Briefing { supervisor: getpid().as_raw_pid(), server: server.clone(), overrides };
        Ok(Self {
            program,
            config: std::path::absolute(config)?,
            briefing: serde_json::to_string(&briefing)?,
            key: key.unwrap_or_default(),
        })
    }

    /// It is of this release, even if the file has been replaced.
    pub fn start(&self, part: Part, is_upgrade: bool) -> io::Result<Child> {
        let file = if is_running_program(&self.program) {
            &self.program
        } else {
            Path::new(RUNNING_PROGRAM)
        };
        // In a group of its own, so that Ctrl-C reaches only this process, which knows the order.
        let mut child = Command::new(file)
            .arg0(&self.program)
            .args([part.name(), "--config"])
            .arg(&self.config)
            .args(is_upgrade.then_some("--upgrade"))
            .env(Briefing::VARIABLE, &self.briefing)
            .env_remove(KeySource::VARIABLE)
            .env_remove(Succession::VARIABLE)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()?;
        if let Some(mut input) = child.stdin.take().filter(|_| part == Part::Controller) {
            // If this fails the child has died, which is seen when it is reaped.
            let _ = input.write_all(self.key.as_bytes());
        }
        Ok(Child(child.id().cast_signed()))
    }
}

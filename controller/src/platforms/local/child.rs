//! This starts an instance's shim, and hears from it.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use tokio::io::AsyncBufReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use super::group::ProcessId;
use super::port::BINDING;
use super::shim::{self, Identity, ProgramSpec, ShimReport};

/// This is a shim that this controller started, and so the only kind that can say how its program ended.
pub struct ShimChild {
    pub program_pid: i32,
    child: Child,
    reports: tokio::io::BufReader<pipe::Receiver>,
}

/// This is a shim that has yet to be told what to run. It exits if this is dropped.
pub struct WaitingShim {
    child: Child,
    orders: PipeWriter,
    reports: PipeReader,
}

impl WaitingShim {
    /// Returns while the shim is still being loaded, which takes about as long as preparing its program does.
    pub fn start(identity: &Identity) -> io::Result<Self> {
        let (stdin, orders) = io::pipe()?;
        let (reports, stdout) = io::pipe()?;
        // This is the running release, even if its file has been replaced.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(OsStr::from_bytes(shim::NAME.to_bytes()))
            .current_dir("/")
            .env_clear()
            .env(Identity::VARIABLE, serde_json::to_string(identity)?)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(std::process::Stdio::null());
        let _binding = BINDING.lock();
        Ok(Self { child: command.spawn()?, orders, reports })
    }

    /// Blocks until the program runs. The error is why it does not.
    pub fn run(self, spec: &ProgramSpec) -> io::Result<ShimChild> {
        let Self { child, mut orders, reports } = self;
        orders.write_all(&serde_json::to_vec(spec)?)?;
        drop(orders);
        match first_report(&reports) {
            Some(ShimReport::Started { pid }) => {
                let reports = tokio::io::BufReader::with_capacity(
                    64,
                    pipe::Receiver::from_owned_fd(reports.into())?,
                );
                Ok(ShimChild { program_pid: pid, child, reports })
            }
            Some(ShimReport::Failed(cause)) => Err(io::Error::other(cause)),
            _ => Err(io::Error::other("its shim has died")),
        }
    }
}

impl ShimChild {
    pub fn id(&self) -> Option<ProcessId> {
        ProcessId::of(self.child.id()?.cast_signed())
    }

    /// Returns when the program has exited, or without a status when the shim has been killed.
    pub async fn program_exit(&mut self) -> Option<ExitStatus> {
        let mut line = String::new();
        self.reports.read_line(&mut line).await.ok()?;
        match serde_json::from_str(&line) {
            Ok(ShimReport::Exited { wait_status }) => Some(ExitStatus::from_raw(wait_status)),
            _ => None,
        }
    }

    pub async fn reap(mut self) {
        let _ = self.child.wait().await;
    }
}

/// Reads no further than the end of the line, since the next report may already follow it.
fn first_report(reports: &PipeReader) -> Option<ShimReport> {
    let mut line = String::new();
    BufReader::with_capacity(1, reports).read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

//! A shim is the small process between the controller and one instance's program, as containerd has one
//! between itself and a container. It lives exactly as long as anything of the instance does.
//!
//! It is the subreaper of whatever the program starts, so a daemon that leaves its group can still be
//! found. It holds the program's standard input open, and keeps its output to a size. None of that could be
//! left to the controller, which may be restarted under a running instance. It decides nothing.

mod output;
mod spawn;

use std::ffi::{CStr, OsString};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use rouse_shared::state_dir::StateDir;
use rustix::io::Errno;
use rustix::process::{WaitOptions, getpid, set_child_subreaper, setsid, wait};
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::record::InstanceRecord;
pub use output::CAP_BYTES;
use output::OutputPump;

/// The name leaves "rouse" out, so that `pkill rouse` spares the shims as it spares the programs.
pub const NAME: &CStr = c"instance-shim";

/// This is in the shim's environment, where a later controller can read it even if the state directory is
/// lost. It is passed between releases, so it only ever gains fields.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub state_dir: StateDir,
    pub record: InstanceRecord,
    /// The shim runs the instance's stop command, which a later controller must leave alone.
    #[serde(default)]
    pub is_stop_command: bool,
}

/// This says what to run. It holds secrets, and so comes on the shim's standard input.
#[derive(Serialize, Deserialize)]
pub struct ProgramSpec {
    pub path: OsString,
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    pub env: Vec<(String, OsString)>,
    /// The program is handed a socket that listens here.
    pub socket: Option<SocketAddr>,
    pub account: Option<Account>,
    pub cgroup: Option<PathBuf>,
    pub output: [PathBuf; 2],
}

/// The shim writes these to its standard output, one to a line.
#[derive(Serialize, Deserialize)]
pub enum ShimReport {
    Started {
        pid: i32,
    },
    Failed(String),
    /// All that the program printed before this is in the file.
    Exited {
        wait_status: i32,
    },
}

impl Identity {
    pub const VARIABLE: &str = "ROUSE_SHIM";
}

/// Runs as a shim if this process was started as one, and returns `None` otherwise. This must be called
/// before any thread is started.
pub fn run_if_shim() -> Option<ExitCode> {
    std::env::args_os().next().filter(|name| name.as_encoded_bytes() == NAME.to_bytes())?;
    Some(match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(&ShimReport::Failed(error.to_string()));
            ExitCode::FAILURE
        }
    })
}

fn run() -> io::Result<()> {
    rustix::thread::set_name(NAME)?;
    setsid()?;
    set_child_subreaper(Some(getpid()))?;
    let spec: ProgramSpec = serde_json::from_reader(io::stdin().lock())?;
    let outcome = supervise(&spec);
    if let Some(cgroup) = &spec.cgroup {
        // If this fails there was none, or it is still in use and the controller removes it.
        let _ = std::fs::remove_dir(cgroup);
    }
    outcome
}

/// Starts the program, and returns when it and all its descendants have gone.
fn supervise(spec: &ProgramSpec) -> io::Result<()> {
    let program = spawn::spawn(spec)?;
    rouse_shared::signals::block();
    report(&ShimReport::Started { pid: program.pid.as_raw_pid() });
    let pump = OutputPump::start(program.output, spec.output.clone())?;
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == program.pid => {
                pump.catch_up();
                report(&ShimReport::Exited { wait_status: status.as_raw() });
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => break,
        }
    }
    pump.catch_up();
    drop(program.input);
    Ok(())
}

/// Nobody listens once the controller that started the shim has gone.
fn report(report: &ShimReport) {
    let _ = writeln!(io::stdout(), "{}", serde_json::to_string(report).unwrap_or_default());
}

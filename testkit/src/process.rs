//! These are processes that a test starts, and the programs that it needs.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::eventually;

/// This is the interpreter itself, since a version manager's shim takes longer than Python does.
pub static PYTHON: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().into()
});

/// Finds a program that the test needs. Without it the test fails in CI, and is skipped by name
/// elsewhere.
pub fn program(name: &str) -> Option<PathBuf> {
    let found = which::which(name).ok();
    if found.is_none() {
        assert!(std::env::var_os("CI").is_none(), "{name} is not installed");
        skip(&format!("{name} is not installed"));
    }
    found
}

/// Says that the test is skipped, past the test harness, which would swallow the message of one that passes.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// Returns a free port on a loopback address of its own, where nothing else will take it meanwhile.
pub fn free_address() -> SocketAddr {
    free_listener().local_addr().unwrap()
}

/// Returns such a port, still bound. Binding [`free_address`] again at once can fail, because a
/// child that another thread has forked meanwhile keeps the first socket open until it runs its
/// program.
pub fn free_listener() -> TcpListener {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
    TcpListener::bind((ip, 0)).unwrap()
}

/// The process is ended when this is dropped.
pub struct Running(Child);

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .spawn()
                .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")),
        )
    }

    pub fn pid(&self) -> i32 {
        self.0.id().cast_signed()
    }

    pub fn signal(&mut self, sent: Signal) {
        if !self.has_exited() {
            signal(self.pid(), sent);
        }
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> ExitStatus {
        eventually("the process exits", || self.has_exited());
        self.0.wait().unwrap()
    }

    /// Asks the process to end, and waits until it has. Dropping it would kill a Rouse that takes
    /// more than a second, with whatever it had yet to write.
    #[track_caller]
    pub fn stop(mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit_status()
    }

    /// Returns the living child that has `argument` on its command line.
    pub fn child(&self, argument: &str) -> Option<i32> {
        let has_argument = |pid: &i32| {
            let words = procfs::process::Process::new(*pid).and_then(|process| process.cmdline());
            words.is_ok_and(|words| words.iter().any(|word| word == argument))
        };
        children(self.pid()).into_iter().find(has_argument)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // To Rouse a second SIGTERM means "now".
        for (signal, seconds) in [(Signal::TERM, 1), (Signal::TERM, 10), (Signal::KILL, 10)] {
            self.signal(signal);
            let deadline = Instant::now() + Duration::from_secs(seconds);
            while !self.has_exited() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

/// Signals a process, which must be one that the caller started, or that those did.
pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn children(parent: i32) -> Vec<i32> {
    let stats =
        procfs::process::all_processes().unwrap().flatten().flat_map(|process| process.stat());
    stats.filter(|stat| stat.ppid == parent).map(|stat| stat.pid).collect()
}

/// Returns the kernel's letter for what a process is doing, if it exists.
pub fn state(pid: i32) -> Option<char> {
    Some(procfs::process::Process::new(pid).ok()?.stat().ok()?.state)
}

/// Returns when a process began, in the kernel's ticks since the machine started.
pub fn start_ticks(pid: i32) -> u64 {
    procfs::process::Process::new(pid).unwrap().stat().unwrap().starttime
}

pub fn is_alive(pid: i32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

/// Says whether every thread has stopped, and so none is still in a system call.
pub fn is_paused(pid: i32) -> bool {
    let threads = procfs::process::Process::new(pid).unwrap().tasks().unwrap();
    threads.flatten().flat_map(|thread| thread.stat()).all(|stat| stat.state == 'T')
}

/// Says whether every thread has exited, and so has closed the process's descriptors.
pub fn has_ended(pid: i32) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.ok().is_none_or(|stat| stat.state == 'Z' && stat.num_threads == 1)
}

pub fn resident_kib(pid: i32) -> u64 {
    procfs::process::Process::new(pid).unwrap().status().unwrap().vmrss.unwrap()
}

pub fn descriptors(pid: i32) -> usize {
    procfs::process::Process::new(pid).unwrap().fd_count().unwrap()
}

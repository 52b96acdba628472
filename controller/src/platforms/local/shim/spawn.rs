//! This starts the program from the shim, which has only one thread and so may do anything after a fork.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, setsid};

use super::ProgramSpec;

/// By systemd's convention, a program finds its listening socket here.
const FIRST_DESCRIPTOR: RawFd = 3;
/// The kernel cuts the backlog down to its own limit.
const BACKLOG: i32 = 65_535;
/// This is from linux/sched.h. The `libc` crate has it in a type that is too small for it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub struct RunningProgram {
    pub pid: Pid,
    /// Some servers exit when their standard input ends, so this is kept open.
    pub input: PipeWriter,
    pub output: PipeReader,
}

/// Returns once the program has been executed. The error is why it could not be.
pub fn spawn(spec: &ProgramSpec) -> io::Result<RunningProgram> {
    // The socket comes first, so that nothing else that the child needs has its descriptor's number.
    let socket = spec.socket.map(listen).transpose()?;
    let (stdin, input) = io::pipe()?;
    let (output, stdout) = io::pipe()?;
    let (mut failures, mut failure) = io::pipe()?;
    let cgroup = spec.cgroup.as_ref().and_then(|path| File::open(path).ok());

    let Some(pid) = fork(cgroup.as_ref())? else {
        let Err(error) = execute(spec, stdin, stdout, socket.as_ref());
        let _ = write!(failure, "{error}");
        std::process::exit(127);
    };
    // The program now has the only copies, so the port closes with it, and so does this pipe.
    drop((socket, stdin, stdout, failure));
    let mut cause = String::new();
    failures.read_to_string(&mut cause)?;
    if !cause.is_empty() {
        rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty())?;
        return Err(io::Error::other(cause));
    }
    Ok(RunningProgram { pid, input, output })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = TcpListener::bind(address).map_err(|cause| {
        io::Error::other(format!("cannot hand it a socket at {address}: {cause}"))
    })?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Returns the child's id, or `None` in the child.
///
/// A process is born into its cgroup because moving it there would cost every start an RCU grace period,
/// which is many milliseconds. Where the kernel or a sandbox refuses that, it goes without.
fn fork(cgroup: Option<&File>) -> io::Result<Option<Pid>> {
    #[expect(unsafe_code, reason = "the standard library has neither `fork` nor `clone3`")]
    // SAFETY: this process has one thread, so the child's copy of its memory is consistent. The arguments of
    // `clone3` outlive the call, and with no stack among them it returns twice as `fork` does.
    let pid = unsafe {
        let into_cgroup = cgroup.map(|cgroup| {
            // This is `struct clone_args`, whose first, fifth and last fields matter here.
            let mut arguments = [0_u64; 11];
            arguments[0] = CLONE_INTO_CGROUP;
            arguments[4] = libc::SIGCHLD as u64;
            arguments[10] = cgroup.as_raw_fd() as u64;
            libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) as i32
        });
        into_cgroup.filter(|pid| *pid >= 0).unwrap_or_else(|| libc::fork())
    };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(pid)) }
}

/// Turns the child into the program, and returns only if that fails.
fn execute(
    spec: &ProgramSpec,
    stdin: PipeReader,
    stdout: PipeWriter,
    socket: Option<&TcpListener>,
) -> io::Result<std::convert::Infallible> {
    // A session, and not only a group: the kernel sends SIGHUP to a group that is orphaned while a member
    // is stopped, as a frozen instance is, unless it has a session of its own.
    setsid()?;
    if let Some(account) = &spec.account {
        // Otherwise the program could not open /dev/stdout.
        std::os::unix::fs::fchown(&stdout, Some(account.uid), None)?;
        std::os::unix::fs::fchown(&stdin, Some(account.uid), None)?;
        account.assume()?;
    }
    let mut command = Command::new(&spec.path);
    command
        .args(&spec.arguments)
        .current_dir(&spec.directory)
        .env_clear()
        .envs(spec.env.iter().map(|(name, value)| (name, value)))
        .stdin(stdin)
        .stderr(stdout.try_clone()?)
        .stdout(stdout);
    if let Some(socket) = socket {
        pass_on(socket)?;
        let pid = std::process::id().to_string();
        command.envs([("LISTEN_FDS", "1"), ("LISTEN_FDNAMES", "http"), ("LISTEN_PID", &pid)]);
    }
    Err(command.exec())
}

fn pass_on(socket: &TcpListener) -> io::Result<()> {
    #[expect(unsafe_code, reason = "the standard library cannot choose a descriptor's number")]
    // SAFETY: the descriptor that is replaced is the socket itself, or one that nothing here owns.
    let has_failed = unsafe {
        libc::dup2(socket.as_raw_fd(), FIRST_DESCRIPTOR) < 0
            || libc::fcntl(FIRST_DESCRIPTOR, libc::F_SETFD, 0) < 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

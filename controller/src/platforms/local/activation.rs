//! This is socket activation, by systemd's convention: the program finds its listening socket as
//! descriptor 3, with `LISTEN_FDS=1`, and its own pid in `LISTEN_PID`.

use std::ffi::{CString, OsStr};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;

use tokio::process::Command;

const FIRST_DESCRIPTOR: RawFd = 3;
const OWN_PID: &str = "LISTEN_PID=";
/// The kernel cuts the backlog down to its own limit.
const BACKLOG: i32 = 65_535;

/// Makes the program inherit a listening socket. This must be called last, on a command whose
/// environment was cleared. The socket is closed here when the command is dropped, so that the port
/// closes with the program.
///
/// A pid is known only after the fork, and by then the standard library has fixed the environment.
/// So this makes the `exec` itself, from lists that it has prepared.
pub fn hand_socket_to(command: &mut Command, address: SocketAddr) -> io::Result<()> {
    let socket = TcpListener::bind(address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    let plain = command
        .env("LISTEN_FDS", "1")
        .env("LISTEN_FDNAMES", "http")
        .env_remove("LISTEN_PID")
        .as_std();
    let text = |parts: &[&OsStr]| CString::new(parts.join(OsStr::new("=")).as_bytes());
    let words = std::iter::once(plain.get_program()).chain(plain.get_args());
    let words: Vec<CString> = words.map(|word| text(&[word])).collect::<Result<_, _>>()?;
    let variables = plain.get_envs().filter_map(|(name, value)| Some(text(&[name, value?])));
    let variables: Vec<CString> = variables.collect::<Result<_, _>>()?;
    // As numbers, because pointers may not be sent to another thread. Each ends in a null.
    let mut word_list = vec![0; words.len() + 1];
    let mut variable_list = vec![0; variables.len() + 2];

    let exec = move || {
        let mut own_pid = [0; 32];
        write!(&mut own_pid[..], "{OWN_PID}{}", std::process::id())?;
        point_to(&mut word_list, words.iter().map(|word| word.as_ptr().cast()));
        point_to(
            &mut variable_list,
            variables.iter().map(|variable| variable.as_ptr().cast()).chain([own_pid.as_ptr()]),
        );
        #[expect(unsafe_code, reason = "the standard library cannot give a child its own pid")]
        // SAFETY: both lists end in a null, and point to texts that end in one and outlive the call. What
        // had descriptor 3 is this child's copy of something that the `exec` would have closed.
        unsafe {
            if libc::dup2(socket.as_raw_fd(), FIRST_DESCRIPTOR) >= 0
                && libc::fcntl(FIRST_DESCRIPTOR, libc::F_SETFD, 0) >= 0
            {
                libc::execve(
                    words[0].as_ptr(),
                    word_list.as_ptr().cast(),
                    variable_list.as_ptr().cast(),
                );
            }
        }
        Err(io::Error::last_os_error())
    };
    #[expect(unsafe_code, reason = "it has to run between fork and exec")]
    // SAFETY: it makes system calls and writes to memory that it has, and neither allocates nor locks.
    unsafe {
        command.pre_exec(exec);
    }
    Ok(())
}

fn point_to(list: &mut [usize], texts: impl Iterator<Item = *const u8>) {
    for (place, text) in list.iter_mut().zip(texts) {
        *place = text.expose_provenance();
    }
}

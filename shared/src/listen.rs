//! This binds a TCP listener, with a failure that says which setting to change, and notices peers
//! that vanish.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

/// Linux takes no longer period than this.
const LONGEST_PROBE_PERIOD: Duration = Duration::from_secs(32_767);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} ({key}): {}", explain(.cause))]
pub struct ListenError {
    pub(crate) key: String,
    pub(crate) address: SocketAddr,
    pub(crate) cause: io::Error,
}

/// Binds `address`, the value of the setting `key`, ready to be handed to Tokio. Its connections inherit
/// `TCP_NODELAY`.
pub fn bind(key: &str, address: SocketAddr) -> Result<TcpListener, ListenError> {
    let bound = TcpListener::bind(address).and_then(|listener| {
        listener.set_nonblocking(true)?;
        sockopt::set_tcp_nodelay(&listener, true)?;
        Ok(listener)
    });
    bound.map_err(|cause| ListenError { key: key.into(), address, cause })
}

/// Says whether the kernel is to keep each new connection until its client has sent something, or for a second. The
/// process is then woken once for a connection and its first request, and not for each.
pub fn defer_accept(listener: &TcpListener, is_deferred: bool) -> io::Result<()> {
    let seconds = libc::c_int::from(is_deferred);
    #[expect(unsafe_code, reason = "neither std, rustix nor socket2 has this option")]
    // SAFETY: the descriptor is open, and the pointer is to a value of the stated size that outlives the call.
    let outcome = unsafe {
        libc::setsockopt(
            listener.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_DEFER_ACCEPT,
            (&raw const seconds).cast(),
            size_of_val(&seconds) as libc::socklen_t,
        )
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Has the kernel end a connection whose peer takes nothing for `timeout`, or has vanished for that
/// long. Connections inherit this from their listener, so it costs them nothing.
pub fn limit_stalls(listener: impl AsFd, timeout: Duration) -> io::Result<()> {
    sockopt::set_tcp_user_timeout(&listener, timeout.as_millis().min(i32::MAX as u128) as u32)?;
    set_keepalive(listener, timeout)
}

/// Has the kernel probe a quiet connection, so that it fails about `timeout` after its peer has
/// vanished. Three probes must go unanswered, so that one lost packet ends nothing.
pub fn set_keepalive(socket: impl AsFd, timeout: Duration) -> io::Result<()> {
    let in_range = |period: Duration| period.clamp(Duration::from_secs(1), LONGEST_PROBE_PERIOD);
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, in_range(timeout / 2))?;
    sockopt::set_tcp_keepintvl(&socket, in_range(timeout / 6))?;
    Ok(sockopt::set_tcp_keepcnt(&socket, 3)?)
}

fn explain(cause: &io::Error) -> String {
    match cause.kind() {
        ErrorKind::AddrInUse => {
            "the port is already in use; stop the program that has it, or choose another port"
        }
        ErrorKind::AddrNotAvailable => {
            "this machine does not have that address; use one that it has, or 0.0.0.0 for all"
        }
        ErrorKind::PermissionDenied => {
            "the port is privileged; choose one above 1023, or grant CAP_NET_BIND_SERVICE"
        }
        _ => return cause.to_string(),
    }
    .into()
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn a_connection_inherits_no_delay_from_its_listener() {
        let listener = bind("listen", ([127, 0, 0, 1], 0).into()).unwrap();
        listener.set_nonblocking(false).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(listener.accept().unwrap().0.nodelay().unwrap());
    }
}

//! This opens a connection to an instance.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use rouse_shared::listen::set_keepalive;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Each attempt gets this long, in milliseconds.
///
/// On loopback a handshake ends at once, unless the instance's backlog is full, as Python's five
/// places are when held requests are released together. The kernel would try again only after a
/// whole second.
const LOOPBACK_TIMEOUTS: &[u64] = &[5, 10, 20, 40, 80, 160, 320, 640];
/// These apply where a round trip takes time of its own.
const NETWORK_TIMEOUTS: &[u64] = &[100, 200, 400, 800, 1600];

/// A connection to an instance whose machine has vanished fails after about this long.
const VANISHED_AFTER: Duration = Duration::from_secs(30);

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let is_loopback = address.ip().is_loopback();
    let attempts = if is_loopback { LOOPBACK_TIMEOUTS } else { NETWORK_TIMEOUTS };
    for limit in attempts.iter().copied().map(Duration::from_millis) {
        let Ok(outcome) = timeout(limit, TcpStream::connect(address)).await else { continue };
        let stream = outcome?;
        // With nobody listening on a loopback port, the kernel can connect a socket to itself.
        if stream.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        if !is_loopback {
            set_keepalive(&stream, VANISHED_AFTER)?;
        }
        return Ok(stream);
    }
    Err(ErrorKind::TimedOut.into())
}

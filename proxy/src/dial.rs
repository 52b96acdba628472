//! Opening a connection to an instance.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pingora::connectors::L4Connect;
use pingora::protocols::l4::socket::SocketAddr;
use pingora::protocols::l4::stream::Stream;
use pingora::protocols::l4::virt::VirtualSocketStream;
use pingora::{Error, ErrorType, Result};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::duplex::InstanceSocket;
use crate::progress::Progress;
use crate::transport::pool::ConnectionPool;

/// How long each attempt gets, in milliseconds.
///
/// On loopback a handshake ends at once, unless the instance's backlog is full, as Python's five
/// places are when held requests are released together. The kernel would try again only after a
/// whole second.
const LOOPBACK_PATIENCE: &[u64] = &[5, 10, 20, 40, 80, 160, 320, 640];
/// The same where a round trip takes time of its own.
const NETWORK_PATIENCE: &[u64] = &[100, 200, 400, 800, 1600];

#[derive(Debug)]
pub struct Dialer {
    /// The exchange, if it needs a [`crate::duplex`] connection.
    pub duplex: Option<Arc<Progress>>,
    /// The lane's. A program that serves one connection at a time would not look past one of those.
    pub idle: Arc<ConnectionPool>,
}

#[async_trait]
impl L4Connect for Dialer {
    async fn connect(&self, address: &SocketAddr) -> Result<Stream> {
        let Some(&address) = address.as_inet() else { return Error::err(ErrorType::SocketError) };
        let socket = match self.idle.take(Instant::now()) {
            Some(socket) => Ok(socket),
            None => dial(address).await,
        };
        let stream = socket.and_then(|socket| match &self.duplex {
            Some(progress) => Ok(VirtualSocketStream::new(Box::new(InstanceSocket::new(
                socket,
                progress.clone(),
            )?))
            .into()),
            None => Ok(socket.into()),
        });
        stream.map_err(|cause| match cause.kind() {
            ErrorKind::ConnectionRefused => Error::new(ErrorType::ConnectRefused),
            _ => Error::new(ErrorType::ConnectError),
        })
    }
}

pub async fn dial(address: std::net::SocketAddr) -> io::Result<TcpStream> {
    let attempts = if address.ip().is_loopback() { LOOPBACK_PATIENCE } else { NETWORK_PATIENCE };
    for patience in attempts.iter().copied().map(Duration::from_millis) {
        if let Ok(outcome) = timeout(patience, TcpStream::connect(address)).await {
            let stream = outcome?;
            // With nobody listening on a loopback port, the kernel can connect a socket to itself.
            if stream.local_addr()? == address {
                return Err(ErrorKind::ConnectionRefused.into());
            }
            return Ok(stream);
        }
    }
    Err(ErrorKind::TimedOut.into())
}

//! This is a listener: Pingora accepts, and each connection that the limits allow is served until
//! it ends.

mod connection;
mod handshake;
mod proxy_header;

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use pingora::protocols::GetSocketDigest;
use pingora::protocols::l4::listener::Listener;
use rouse_shared::config::FrontProxy;
use rouse_shared::listen::limit_stalls;
use rustix::process::{Resource, getrlimit};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use proxy_header::ProxyHeader;

use crate::dispatch::Dispatcher;
use crate::policy::{Gateway, Peer, Refusal};
use crate::transport::{Socket, Wire};

/// A refused connection lingers so that its client can read the answer. Past this many, it is only closed.
const MAX_BEING_REFUSED: u64 = 256;
/// The kernel cuts the backlog down to its own limit.
const BACKLOG: i32 = 65_535;
const ACCEPT_RETRY_PERIOD: Duration = Duration::from_millis(250);

/// All of a listener's connections share this.
pub struct ListenerContext {
    pub dispatcher: Dispatcher,
    pub front: Arc<FrontProxy>,
    pub tls: Option<TlsAcceptor>,
}

/// This counts a connection until it is dropped.
pub struct OpenConnection(&'static Gateway);

/// This says what the limit on connections leaves for a new one.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    ToServe,
    ToRefuse,
    None,
}

impl OpenConnection {
    pub fn new(gateway: &'static Gateway) -> (Self, Room) {
        let (may_be_served, may_be_refused) = connection_limits(gateway);
        let others = gateway.metrics.connections.get().unsigned_abs();
        gateway.metrics.connections.inc();
        let room = match others.checked_sub(may_be_served) {
            None => Room::ToServe,
            Some(being_refused) if being_refused < may_be_refused => Room::ToRefuse,
            Some(_) => Room::None,
        };
        (Self(gateway), room)
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.metrics.connections.dec();
    }
}

/// Returns how many connections may be served, and how many more may linger while they are refused.
/// The descriptors that are left are for instances, pipes and the metrics listener.
fn connection_limits(gateway: &Gateway) -> (u64, u64) {
    let limits = gateway.limits();
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let by_memory = gateway.memory.fit(&limits) as u64;
    let served = u64::from(limits.max_connections).min(descriptors / 4 * 3).min(by_memory);
    (served, MAX_BEING_REFUSED.min(descriptors / 32))
}

/// Serves an HTTP connection that has been accepted, if the limits allow.
pub async fn serve_connection(socket: Socket, peer: Arc<Peer>, listener: Arc<ListenerContext>) {
    let gateway = listener.dispatcher.gateway;
    let (_open, room) = OpenConnection::new(gateway);
    match room {
        Room::ToServe => connection::serve(socket, peer, &listener).await,
        Room::ToRefuse if listener.tls.is_none() => {
            let refusal = Refusal::TooManyConnections;
            Box::pin(connection::refuse(Wire::new(socket), refusal, &peer, &listener)).await;
        }
        Room::ToRefuse | Room::None => gateway.count_refusal(None, Refusal::TooManyConnections),
    }
}

/// Serves until `shutdown` is cancelled and the last connection has ended.
///
/// The socket arrives bound because Pingora, left to bind, retries a taken port for half a minute
/// and then panics.
pub async fn serve(
    socket: TcpListener,
    listener: ListenerContext,
    shutdown: CancellationToken,
) -> io::Result<()> {
    // A predecessor may have bound the socket without these.
    rustix::net::listen(&socket, BACKLOG)?;
    rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
    let gateway = listener.dispatcher.gateway;
    let accepting = tokio::net::TcpListener::from_std(socket.try_clone()?)?.into();
    let connections = TaskTracker::new();
    tokio::select! {
        biased;
        () = shutdown.cancelled() => {}
        outcome = follow_stall_timeout(socket, gateway) => outcome?,
        () = accept_all(accepting, Arc::new(listener), &connections) => {}
    }
    connections.close();
    connections.wait().await;
    Ok(())
}

/// Pingora's own loop is not used, since its task for a connection is larger than all else that an idle one holds.
async fn accept_all(socket: Listener, listener: Arc<ListenerContext>, connections: &TaskTracker) {
    let mut peer = Arc::new(Peer::new(None, &listener.front));
    loop {
        let stream = match socket.accept().await {
            Ok(stream) => stream,
            Err(error) => {
                pause_after(&error).await;
                continue;
            }
        };
        let digest = stream.get_socket_digest();
        let address =
            digest.and_then(|digest| Some(digest.peer_addr()?.as_inet()?.ip().to_canonical()));
        // Behind another proxy, every connection has the same peer.
        if peer.address != address {
            peer = Arc::new(Peer::new(address, &listener.front));
        }
        let socket = Socket::Accepted(Box::new(stream));
        connections.spawn(serve_connection(socket, peer.clone(), listener.clone()));
    }
}

/// Waits until accepting is worth another try. Mostly the process is out of descriptors, which passes.
pub async fn pause_after(error: &io::Error) {
    if error.kind() != ErrorKind::ConnectionAborted {
        sleep(ACCEPT_RETRY_PERIOD).await;
    }
}

async fn follow_stall_timeout(socket: TcpListener, gateway: &Gateway) -> io::Result<()> {
    loop {
        let changed = gateway.limits_changed.notified();
        limit_stalls(&socket, gateway.stall_timeout())?;
        changed.await;
    }
}

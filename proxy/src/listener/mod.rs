//! This is a listener: Pingora accepts, and each connection that the limits allow is served until
//! it ends.

mod connection;
mod handshake;
mod proxy_header;

use std::io;
use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use pingora::apps::ServerApp;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::protocols::Stream;
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::{Service, listening};
use rouse_shared::config::FrontProxy;
use rouse_shared::listen::limit_stalls;
use rustix::process::{Resource, getrlimit};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

pub use proxy_header::ProxyHeader;

use crate::dispatch::Dispatcher;
use crate::policy::{Gateway, Peer, Refusal};
use crate::transport::{Socket, Wire};

/// A refused connection lingers so that its client can read the answer. Past this many, it is only closed.
const MAX_BEING_REFUSED: u64 = 256;

/// All of a listener's connections share this.
pub struct ListenerContext {
    pub dispatcher: Dispatcher,
    pub front: Arc<FrontProxy>,
    pub tls: Option<TlsAcceptor>,
}

struct App {
    listener: Arc<ListenerContext>,
    /// Each connection's task has the app from the moment that it is accepted.
    _in_use: oneshot::Sender<()>,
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

#[async_trait]
impl ServerApp for App {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        let digest = stream.get_socket_digest();
        let address = digest.and_then(|digest| Some(digest.peer_addr()?.as_inet()?.ip()));
        let peer = Peer::new(address, &self.listener.front);
        serve_connection(Socket::Client(stream.into_any().downcast().ok()?), peer, &self.listener)
            .await;
        None
    }
}

/// Serves an HTTP connection that has been accepted, if the limits allow.
pub async fn serve_connection(socket: Socket, peer: Peer, listener: &Arc<ListenerContext>) {
    let gateway = listener.dispatcher.gateway;
    let (_open, room) = OpenConnection::new(gateway);
    match room {
        Room::ToServe => connection::serve(Wire::new(socket), peer, listener).await,
        Room::ToRefuse if listener.tls.is_none() => {
            let refusal = Refusal::TooManyConnections;
            Box::pin(connection::refuse(Wire::new(socket), refusal, &peer, listener)).await;
        }
        Room::ToRefuse | Room::None => gateway.count_refusal(None, Refusal::TooManyConnections),
    }
}

/// Serves until `shutdown` is set and the last connection has ended.
///
/// The socket arrives bound because Pingora, left to bind, retries a taken port for half a minute
/// and then panics.
pub async fn serve(
    socket: TcpListener,
    listener: ListenerContext,
    shutdown: ShutdownWatch,
) -> io::Result<()> {
    const NAME: &str = "requests";
    let gateway = listener.dispatcher.gateway;
    let (_in_use, unused) = oneshot::channel();
    let app = App { listener: Arc::new(listener), _in_use };
    let mut service = listening::Service::new(NAME.into(), app);
    // Connections have buffers of their own, and a splice must not overtake bytes in Pingora's.
    service.add_listener(ListenerConfig::tcp(NAME).l4_buffer(L4BufferSettings::unbuffered()));
    let mut sockets = Fds::new();
    sockets.add(NAME.into(), socket.try_clone()?.into_raw_fd());
    tokio::select! {
        biased;
        outcome = follow_stall_timeout(socket, gateway) => outcome?,
        () = service.start_service(Some(Arc::new(Mutex::new(sockets))), shutdown, 1) => {}
    }
    let _ = unused.await;
    Ok(())
}

async fn follow_stall_timeout(socket: TcpListener, gateway: &Gateway) -> io::Result<()> {
    loop {
        let changed = gateway.limits_changed.notified();
        limit_stalls(&socket, gateway.stall_timeout())?;
        changed.await;
    }
}

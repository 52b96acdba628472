//! A listener: Pingora accepts, and each connection is served until it ends or drains.

use std::io;
use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use pingora::apps::ServerApp;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::protocols::Stream;
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::{Service, listening};
use rouse_shared::config::Front;
use rustix::net::sockopt::set_tcp_user_timeout;
use rustix::process::{Resource, getrlimit};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

use crate::forward::Proxy;
use crate::http1::{self, Client};
use crate::policy::gateway::Gateway;
use crate::policy::refusal::Refusal;

/// Longer than the usual load balancers keep an idle connection (60 to 600 s), so that they are the
/// ones to close it, and no request is sent just as it closes.
pub const KEEP_ALIVE: Duration = Duration::from_secs(620);

/// Enough for a head and a small body to leave in one packet.
const WRITE_BUFFER_BYTES: usize = 4096;

/// A refused connection lingers so that its client can read the answer. Past this many, it is only closed.
const MOST_BEING_REFUSED: i64 = 256;

/// Which listener a request came in by. Only the pools' one lets a header choose a tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum ListenerKind {
    Services,
    Pools,
}

/// What all of a listener's connections share.
pub struct ListenerContext {
    pub gateway: &'static Gateway,
    pub door: ListenerKind,
    pub has_lane: bool,
    pub proxy: Arc<Proxy>,
    pub front: Front,
    pub tls: Option<TlsAcceptor>,
}

struct App {
    entrance: Arc<ListenerContext>,
    /// The rest are for instances, and for refusing.
    descriptors_for_clients: u64,
    /// Each connection's task has the app from the moment that it is accepted.
    _in_use: oneshot::Sender<()>,
}

/// Counts a connection until it is dropped.
struct Open(&'static Gateway);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.metrics.connections.dec();
    }
}

#[async_trait]
impl ServerApp for App {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        shutdown: &ShutdownWatch,
    ) -> Option<Stream> {
        let gateway = self.entrance.gateway;
        let limit = self.descriptors_for_clients.min(gateway.limits().max_connections.into());
        let excess = gateway.metrics.connections.get().saturating_sub_unsigned(limit);
        gateway.metrics.connections.inc();
        let _open = Open(gateway);
        if excess < 0 {
            http1::serve(stream, &self.entrance, shutdown).await;
        } else if excess < MOST_BEING_REFUSED && self.entrance.tls.is_none() {
            Box::pin(Client::new(stream).turn_away(Refusal::TooManyConnections, gateway)).await;
        } else {
            gateway.unrouted.record_refusal(Refusal::TooManyConnections);
        }
        None
    }
}

/// Serves until `shutdown` is set and the last connection has ended.
///
/// The socket arrives bound because Pingora, left to bind, retries a taken port for half a minute
/// and then panics.
pub async fn serve(
    socket: TcpListener,
    entrance: ListenerContext,
    shutdown: ShutdownWatch,
) -> io::Result<()> {
    const NAME: &str = "requests";
    let (gateway, (_in_use, unused)) = (entrance.gateway, oneshot::channel());
    let descriptors_for_clients = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4 * 3;
    let app = App { entrance: Arc::new(entrance), descriptors_for_clients, _in_use };
    let mut service = listening::Service::new(NAME.into(), app);
    // Connections read into buffers of their own.
    service.add_listener(
        ListenerConfig::tcp(NAME).l4_buffer(L4BufferSettings::new(0, WRITE_BUFFER_BYTES)),
    );
    let mut sockets = Fds::new();
    sockets.add(NAME.into(), socket.try_clone()?.into_raw_fd());
    tokio::select! {
        biased;
        outcome = limit_slow_readers(socket, gateway) => outcome?,
        () = service.start_service(Some(Arc::new(Mutex::new(sockets))), shutdown, 1) => {}
    }
    let _ = unused.await;
    Ok(())
}

/// The kernel ends a connection whose client takes nothing for this long. Connections inherit the
/// option from the listener, so it costs them nothing.
async fn limit_slow_readers(socket: TcpListener, gateway: &Gateway) -> io::Result<()> {
    loop {
        let changed = gateway.limits_changed.notified();
        set_tcp_user_timeout(
            &socket,
            gateway.stall_timeout().as_millis().min(i32::MAX as u128) as u32,
        )?;
        changed.await;
    }
}

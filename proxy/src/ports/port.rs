//! This listens at one address, for one service or for several databases.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use rouse_shared::config::Protocol;
use rouse_shared::listen::{self, limit_stalls, set_keepalive};
use rouse_shared::name::ServiceId;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{Connections, postgres, tcp};
use crate::admission::Service;
use crate::listener::{self, OpenConnection, Room};
use crate::policy::{ConnectionContext, OwnPort, Peer, Refusal};
use crate::transport::{Socket, Wire};

const BACKLOG: i32 = 4096;
const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// A connection whose client's machine has vanished fails after about this long.
const VANISHED_AFTER: Duration = Duration::from_secs(60);

pub struct Port {
    address: SocketAddr,
    state: Mutex<State>,
    closed: CancellationToken,
}

struct State {
    /// Nothing keeps a copy for long, so the address is free as soon as the port is closed.
    socket: Option<Arc<TcpListener>>,
    /// This says why there is no socket.
    error: Option<String>,
    /// The latest comes last. While a reload moves the port from one service to another, it has both.
    services: Vec<Arc<Service>>,
    /// Cancelling this has the HTTP connections closed as soon as they are idle.
    closing: CancellationToken,
}

impl Port {
    /// Tries to listen before it returns, and goes on trying if it cannot.
    pub fn open(
        address: SocketAddr,
        inherited: Option<std::net::TcpListener>,
        service: Arc<Service>,
        connections: Connections,
    ) -> Arc<Self> {
        let socket = inherited.and_then(|socket| TcpListener::from_std(socket).ok()).map(Arc::new);
        let state = State {
            socket,
            error: None,
            services: vec![service],
            closing: CancellationToken::new(),
        };
        let port =
            Arc::new(Self { address, state: state.into(), closed: CancellationToken::new() });
        port.try_to_listen();
        let running = port.clone();
        tokio::spawn(
            async move { running.closed.run_until_cancelled(running.run(connections)).await },
        );
        port
    }

    pub fn add(&self, service: Arc<Service>) {
        let mut state = self.state.lock();
        if state.error.is_some() {
            service.set_port_error(state.error.clone());
        }
        state.services.retain(|known| known.id != service.id);
        state.services.push(service);
    }

    /// Returns how many services are left.
    pub fn remove(&self, id: &ServiceId) -> usize {
        let services = &mut self.state.lock().services;
        services.retain(|service| service.id != *id);
        services.len()
    }

    pub fn socket(&self) -> Option<Arc<TcpListener>> {
        self.state.lock().socket.clone()
    }

    pub fn set_closing(&self, is_closing: bool) {
        let closing = &mut self.state.lock().closing;
        if is_closing {
            closing.cancel();
        } else if closing.is_cancelled() {
            *closing = CancellationToken::new();
        }
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.set_closing(true);
        self.state.lock().socket = None;
    }

    /// Says whether the port is listening now, and has the services report it.
    fn try_to_listen(&self) -> bool {
        let mut state = self.state.lock();
        if state.socket.is_some() || self.closed.is_cancelled() {
            return true;
        }
        let bound = bind(self.address);
        let error = bound.as_ref().err().map(ToString::to_string);
        for service in state.services.iter().filter(|_| error != state.error) {
            match &error {
                Some(cause) => {
                    warn!(service = %service.id, cause, "cannot open the service's port; trying on")
                }
                None => {
                    info!(service = %service.id, address = %self.address, "the service's port is open")
                }
            }
            service.set_port_error(error.clone());
        }
        state.socket = bound.ok().map(Arc::new);
        state.error = error;
        state.socket.is_some()
    }

    async fn run(&self, connections: Connections) {
        while !self.try_to_listen() {
            sleep(RETRY_PERIOD).await;
        }
        // Until then, some of the databases that share the port may be unknown.
        connections.listener.dispatcher.gateway.synced().await;
        loop {
            let accept = poll_fn(|cx| match &self.state.lock().socket {
                Some(socket) => socket.poll_accept(cx),
                None => Poll::Pending,
            });
            match accept.await {
                Ok((stream, client)) => self.serve(stream, client, &connections),
                Err(error) => listener::pause_after(&error).await,
            }
        }
    }

    fn serve(&self, stream: TcpStream, client: SocketAddr, connections: &Connections) {
        let state = self.state.lock();
        let Some(latest) = state.services.last().cloned() else { return };
        let view = latest.view();
        let port = view.snapshot.port(self.address.port());
        let Some(port) = port.filter(|port| port.is_meant_for(client.ip(), self.address)) else {
            return;
        };
        let peer = Peer::new(Some(client.ip()), &connections.listener.front).on_port(OwnPort {
            service: latest.id.clone(),
            number: self.address.port(),
            stand_in: port.stand_in,
            closing: state.closing.clone(),
        });
        let services = state.services.clone();
        drop(state);
        match port.protocol {
            Protocol::Http => connections.serve_http(stream, peer, latest),
            protocol => connections.serve_bytes(stream, peer, services, protocol),
        }
    }
}

impl Connections {
    fn serve_http(&self, stream: TcpStream, peer: Peer, service: Arc<Service>) {
        let connections = self.clone();
        self.http.spawn(async move {
            let gateway = connections.listener.dispatcher.gateway;
            // A port's name says what it speaks, but not whether that is within TLS.
            if peer.stand_in().is_some() && begins_with_tls(&stream, gateway.head_timeout()).await {
                return connections.serve_bytes(stream, peer, vec![service], Protocol::Tcp);
            }
            let _ = limit_stalls(&stream, gateway.stall_timeout());
            let socket = Socket::Accepted(Box::new(stream.into()));
            listener::serve_connection(socket, Arc::new(peer), connections.listener).await;
        });
    }

    /// Only databases share a port. Otherwise the last of the `services` has it.
    fn serve_bytes(
        &self,
        stream: TcpStream,
        peer: Peer,
        services: Vec<Arc<Service>>,
        protocol: Protocol,
    ) {
        let gateway = self.listener.dispatcher.gateway;
        let Some(latest) = services.last().cloned() else { return };
        let (open, room) = OpenConnection::new(gateway);
        if room != Room::ToServe {
            let refusal = Refusal::TooManyConnections;
            ConnectionContext::turn_down(gateway, Some(&latest), &peer, refusal);
            return;
        }
        let client = Wire::new(Socket::Tcp(stream));
        self.tcp.spawn(async move {
            let _open = open;
            if protocol == Protocol::Postgres {
                Box::pin(postgres::serve(client, &peer, &services, gateway)).await;
            } else {
                tcp::serve(client, &peer, &latest, gateway).await;
            }
        });
    }
}

async fn begins_with_tls(stream: &TcpStream, patience: Duration) -> bool {
    const HANDSHAKE_RECORD: u8 = 0x16;
    let mut first = [0];
    let _ = timeout(patience, stream.peek(&mut first)).await;
    first == [HANDSHAKE_RECORD]
}

/// Connections inherit these options. A TCP client that takes nothing is not cut off, as one of HTTP would be,
/// because it may be a worker that has stopped reading on purpose.
fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = listen::bind("the service's `listen`", address).map_err(io::Error::other)?;
    rustix::net::listen(&socket, BACKLOG)?;
    set_keepalive(&socket, VANISHED_AFTER)?;
    TcpListener::from_std(socket)
}

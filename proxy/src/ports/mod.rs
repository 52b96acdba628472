//! These are the services' own ports, which open and close as snapshots name them.
//!
//! `port` listens on one. `tcp` holds a connection until it has an instance, and `session` carries its bytes from
//! then on. `postgres` and `transactions` add what the gateway knows of that protocol.

mod port;
mod postgres;
mod session;
mod tcp;
mod transactions;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use rouse_shared::handover;
use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::{Socket, StateDir};
use tokio_util::task::TaskTracker;
use tracing::warn;

pub use transactions::Transactions;

use crate::listener::ListenerContext;
use port::Port;

#[derive(Clone)]
pub struct Ports {
    table: Arc<Mutex<Table>>,
    connections: Connections,
}

#[derive(Default)]
struct Table {
    ports: HashMap<SocketAddr, Arc<Port>>,
    addresses: HashMap<ServiceId, Vec<SocketAddr>>,
    /// These come from the proxy that this one replaces, and no snapshot has named them yet.
    inherited: HashMap<SocketAddr, TcpListener>,
    is_closed: bool,
}

/// Every port hands its connections to this.
#[derive(Clone)]
struct Connections {
    listener: Arc<ListenerContext>,
    http: TaskTracker,
    tcp: TaskTracker,
}

impl Ports {
    /// `listener` serves the ports that speak HTTP.
    pub fn new(listener: ListenerContext, inherited: Vec<TcpListener>) -> Self {
        let by_address = |socket: TcpListener| Some((socket.local_addr().ok()?, socket));
        let inherited = inherited.into_iter().filter_map(by_address).collect();
        Self {
            table: Arc::new(Mutex::new(Table { inherited, ..Table::default() })),
            connections: Connections {
                listener: Arc::new(listener),
                http: TaskTracker::new(),
                tcp: TaskTracker::new(),
            },
        }
    }

    /// Opens, moves or closes a service's ports, after its snapshot has changed or it has been removed. This comes
    /// before the service's next report, so the controller can rely on a port of which that says nothing bad.
    pub fn follow(&self, id: &ServiceId) {
        let service = self.connections.listener.dispatcher.gateway.service(id);
        let mut table = self.table.lock();
        let view = service.as_ref().filter(|_| !table.is_closed).map(|service| service.view());
        let wanted: Vec<(SocketAddr, bool)> = (view.iter().flat_map(|view| &view.snapshot.ports))
            .flat_map(|port| {
                let is_closing = port.stand_in.is_some_and(|stand_in| stand_in.is_closing);
                port.addresses().into_iter().map(move |address| (address, is_closing))
            })
            .collect();
        for (address, is_closing) in &wanted {
            if let Some(port) = table.ports.get(address) {
                port.set_closing(*is_closing);
            }
        }
        let wanted: Vec<SocketAddr> = wanted.into_iter().map(|(address, _)| address).collect();
        if table.addresses.get(id).map_or(&[][..], Vec::as_slice) == wanted {
            return;
        }
        let Table { ports, addresses, inherited, .. } = &mut *table;
        let earlier = addresses.remove(id).unwrap_or_default();
        for address in earlier.iter().filter(|address| !wanted.contains(address)) {
            if let Some(port) = ports.get(address)
                && port.remove(id) == 0
            {
                port.close();
                ports.remove(address);
            }
        }
        let Some(service) = service else { return };
        service.set_port_error(None);
        for &address in &wanted {
            match ports.get(&address) {
                Some(port) => port.add(service.clone()),
                None => {
                    let socket = inherited.remove(&address);
                    let port =
                        Port::open(address, socket, service.clone(), self.connections.clone());
                    ports.insert(address, port);
                }
            }
        }
        if !wanted.is_empty() {
            addresses.insert(id.clone(), wanted);
        }
    }

    /// Closes the ports that the controller's whole state has not named.
    pub fn finish_sync(&self) {
        let known: Vec<ServiceId> = self.table.lock().addresses.keys().cloned().collect();
        for id in &known {
            self.follow(id);
        }
        self.table.lock().inherited.clear();
    }

    /// Gives the ports to each proxy that asks, and goes on listening on them.
    pub async fn offer(self, state_dir: StateDir) {
        let listening = state_dir.listen(Socket::Ports);
        let Ok(mut listener) = listening.inspect_err(|error| warn!(%error, "cannot listen in the state directory, so an upgrade will close the services' ports for a moment")) else { return };
        loop {
            let successor = listener.accept().await;
            let sockets: Vec<_> =
                self.table.lock().ports.values().filter_map(|port| port.socket()).collect();
            if let Err(error) = handover::send_ports(successor, &sockets) {
                warn!(%error, "cannot hand over the services' ports");
            }
        }
    }

    /// Accepts no more, for good. The connections that are open go on.
    pub fn close(&self) {
        let mut table = self.table.lock();
        for port in table.ports.values() {
            port.close();
        }
        *table = Table { is_closed: true, ..Table::default() };
        self.connections.http.close();
        self.connections.tcp.close();
    }

    /// This and the next return only after [`Self::close`].
    pub async fn http_connections_ended(&self) {
        self.connections.http.wait().await;
    }

    pub async fn tcp_connections_ended(&self) {
        self.connections.tcp.wait().await;
    }
}

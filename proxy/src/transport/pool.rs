//! This is one instance's idle connections. They belong to it and go with it, so none can lead to
//! the next program that has its address.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

/// Connections that the instance has closed are looked for this often, if none expires sooner.
const SWEEP_PERIOD: Duration = Duration::from_secs(5);

pub trait Reusable: Send + 'static {
    /// Says whether an idle connection can still carry a request, as far as is known without waiting.
    fn is_usable(&mut self) -> bool;
}

pub struct ConnectionPool<Connection>(Mutex<IdleConnections<Connection>>);

struct IdleConnections<Connection> {
    /// The last to come is the first to be used, so that spare ones do expire.
    connections: VecDeque<IdleConnection<Connection>>,
    has_sweeper: bool,
    is_open: bool,
}

struct IdleConnection<Connection> {
    connection: Connection,
    /// The connection leads to this one of the instance's ports.
    port: u16,
    expiry: Instant,
}

impl<Connection> Default for ConnectionPool<Connection> {
    fn default() -> Self {
        let idle =
            IdleConnections { connections: VecDeque::new(), has_sweeper: false, is_open: true };
        Self(Mutex::new(idle))
    }
}

impl<Connection: Reusable> ConnectionPool<Connection> {
    pub fn take(&self, port: u16, now: Instant) -> Option<Connection> {
        let mut latest_first = std::iter::from_fn(|| {
            let connections = &mut self.0.lock().connections;
            connections.remove(connections.iter().rposition(|idle| idle.port == port)?)
        });
        latest_first.find_map(|mut idle| idle.is_usable(now).then_some(idle.connection))
    }

    pub fn put(self: &Arc<Self>, connection: Connection, port: u16, idle_timeout: Duration) {
        let expiry = Instant::now() + idle_timeout;
        let mut idle = self.0.lock();
        if !idle.is_open || idle_timeout.is_zero() {
            return;
        }
        idle.connections.push_back(IdleConnection { connection, port, expiry });
        if !std::mem::replace(&mut idle.has_sweeper, true) {
            tokio::spawn(sweep(Arc::downgrade(self), expiry));
        }
    }

    /// A pool that is not open keeps no connection.
    pub fn set_open(&self, is_open: bool) {
        let mut idle = self.0.lock();
        idle.is_open = is_open;
        if !is_open {
            idle.connections.clear();
        }
    }
}

async fn sweep(pool: Weak<ConnectionPool<impl Reusable>>, mut next_expiry: Instant) -> Option<()> {
    loop {
        sleep_until(next_expiry.min(Instant::now() + SWEEP_PERIOD)).await;
        let pool = pool.upgrade()?;
        let now = Instant::now();
        let mut idle = pool.0.lock();
        idle.connections.retain_mut(|entry| entry.is_usable(now));
        idle.has_sweeper = !idle.connections.is_empty();
        next_expiry = idle.connections.front()?.expiry;
    }
}

impl<Connection: Reusable> IdleConnection<Connection> {
    fn is_usable(&mut self, now: Instant) -> bool {
        now < self.expiry && self.connection.is_usable()
    }
}

impl Reusable for TcpStream {
    /// Asks the kernel only if that has said that something happened on the connection.
    fn is_usable(&mut self) -> bool {
        self.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

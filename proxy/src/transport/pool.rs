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

#[derive(Debug, Default)]
pub struct ConnectionPool(Mutex<IdleConnections>);

#[derive(Debug, Default)]
struct IdleConnections {
    /// The last to come is the first to be used, so that spare ones do expire.
    connections: VecDeque<IdleConnection>,
    has_sweeper: bool,
}

#[derive(Debug)]
struct IdleConnection {
    stream: TcpStream,
    /// The connection leads to this one of the instance's ports.
    port: u16,
    expiry: Instant,
}

impl ConnectionPool {
    pub fn take(&self, port: u16, now: Instant) -> Option<TcpStream> {
        let mut latest_first = std::iter::from_fn(|| {
            let connections = &mut self.0.lock().connections;
            connections.remove(connections.iter().rposition(|idle| idle.port == port)?)
        });
        latest_first.find(|idle| is_usable(idle, now)).map(|idle| idle.stream)
    }

    pub fn put(self: &Arc<Self>, stream: TcpStream, port: u16, expiry: Instant) {
        let mut idle = self.0.lock();
        idle.connections.push_back(IdleConnection { stream, port, expiry });
        if !std::mem::replace(&mut idle.has_sweeper, true) {
            tokio::spawn(sweep(Arc::downgrade(self), expiry));
        }
    }

    pub fn clear(&self) {
        self.0.lock().connections.clear();
    }
}

async fn sweep(pool: Weak<ConnectionPool>, mut next_expiry: Instant) -> Option<()> {
    loop {
        sleep_until(next_expiry.min(Instant::now() + SWEEP_PERIOD)).await;
        let pool = pool.upgrade()?;
        let now = Instant::now();
        let mut idle = pool.0.lock();
        idle.connections.retain(|entry| is_usable(entry, now));
        idle.has_sweeper = !idle.connections.is_empty();
        next_expiry = idle.connections.front()?.expiry;
    }
}

/// Asks the kernel only if that has said that something happened on the connection.
fn is_usable(
    IdleConnection { stream: connection, expiry, .. }: &IdleConnection,
    now: Instant,
) -> bool {
    now < *expiry
        && connection.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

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
    /// Each has the time at which it expires. The last to come is the first to be used, so that spare ones do expire.
    connections: VecDeque<(TcpStream, Instant)>,
    has_sweeper: bool,
}

impl ConnectionPool {
    pub fn take(&self, now: Instant) -> Option<TcpStream> {
        let mut latest_first = std::iter::from_fn(|| self.0.lock().connections.pop_back());
        latest_first.find(|entry| is_usable(entry, now)).map(|(connection, _)| connection)
    }

    pub fn put(self: &Arc<Self>, connection: TcpStream, expiry: Instant) {
        let mut idle = self.0.lock();
        idle.connections.push_back((connection, expiry));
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
        next_expiry = idle.connections.front()?.1;
    }
}

/// Asks the kernel only if that has said that something happened on the connection.
fn is_usable((connection, expiry): &(TcpStream, Instant), now: Instant) -> bool {
    now < *expiry
        && connection.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

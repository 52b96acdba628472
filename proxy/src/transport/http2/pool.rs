//! This lends one instance's HTTP/2 connections to requests.
//!
//! Small requests that arrive together form a batch: they share a connection, and leave in one write. A connection is
//! lent again only when its whole batch has ended. So a gateway at ease gives each request a connection of its own,
//! and a busy one still spreads its requests over the processes that accept an instance's connections.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;
use h2::client::ResponseFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Http2Connection;
use crate::transport::ConnectionPool;

#[derive(Default)]
pub struct Http2Pool {
    pub idle: Arc<ConnectionPool<Http2Connection>>,
    /// The next small request may be able to join this batch.
    latest: Mutex<Weak<Batch>>,
}

/// This says where a request goes, and which connections it may use.
#[derive(Clone)]
pub struct Http2Destination {
    pub pool: Arc<Http2Pool>,
    pub address: SocketAddr,
    /// With no time at all, a connection carries one request and is closed.
    pub idle_timeout: Duration,
}

/// A batch is the requests that have one connection. Each holds it, and the last gives the connection back.
pub struct Batch {
    destination: Http2Destination,
    /// The batch began in this turn of its connection, and takes no request in a later one.
    turn: usize,
    state: Mutex<BatchState>,
}

struct BatchState {
    /// This is taken only when the batch is dropped.
    connection: Option<Http2Connection>,
    free_places: usize,
    is_last_on_connection: bool,
}

impl Http2Destination {
    /// Finds a request its place on a connection that is open.
    pub fn find_place(&self, is_small: bool) -> Option<Arc<Batch>> {
        let latest = is_small.then(|| self.pool.latest.lock().upgrade()).flatten();
        latest.filter(|batch| batch.take_place(self.address)).or_else(|| {
            let connection = self.pool.idle.take(self.address.port(), Instant::now())?;
            Some(self.begin_batch(connection, is_small))
        })
    }

    pub fn begin_batch(&self, connection: Http2Connection, is_small: bool) -> Arc<Batch> {
        let is_shared = is_small && !self.idle_timeout.is_zero();
        let free_places = if is_shared { connection.max_streams().saturating_sub(1) } else { 0 };
        let batch = Arc::new(Batch {
            destination: self.clone(),
            turn: connection.turn(),
            state: Mutex::new(BatchState {
                connection: Some(connection),
                free_places,
                is_last_on_connection: false,
            }),
        });
        if free_places > 0 {
            *self.pool.latest.lock() = Arc::downgrade(&batch);
        }
        batch
    }
}

impl Batch {
    fn take_place(&self, address: SocketAddr) -> bool {
        let mut state = self.state.lock();
        let has_place = state.free_places > 0
            && self.destination.address == address
            && state.connection.as_ref().is_some_and(|connection| connection.turn() == self.turn);
        state.free_places -= usize::from(has_place);
        has_place
    }

    /// Queues a request's head. Returns nothing if the connection takes no more requests.
    pub fn send(
        &self,
        request: http::Request<()>,
        ends_stream: bool,
    ) -> Option<(ResponseFuture, SendStream<Bytes>)> {
        let mut state = self.state.lock();
        let sent = state.connection.as_mut()?.sender.send_request(request, ends_stream).ok();
        state.is_last_on_connection |= sent.is_none();
        sent
    }

    /// Has the connection closed after this batch. Servers close one on which many requests are cancelled, and that
    /// must not let one client cut the requests of others.
    pub fn note_cancellation(&self) {
        self.state.lock().is_last_on_connection = true;
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let Http2Destination { pool, address, idle_timeout } = &self.destination;
        let state = self.state.get_mut();
        if let Some(connection) = state.connection.take().filter(|_| !state.is_last_on_connection) {
            pool.idle.put(connection, address.port(), *idle_timeout);
        }
    }
}

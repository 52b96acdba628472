//! This is an HTTP/2 connection to an instance.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use h2::client::{Builder, Connection, SendRequest};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::GatheringSocket;
use crate::transport::pool::Reusable;
use crate::transport::{Socket, connect};

/// A connection carries at most this many requests at once.
const MAX_STREAMS: u32 = 16;
/// An instance may send this much of a response before the client takes it.
const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
/// The `h2` crate closes a connection whose unread frames cost it more than this, at up to 256 bytes for a small one.
/// Messages that are streamed have a frame each, and a whole window of them can arrive at once.
const FRAME_BUDGET_BYTES: usize = STREAM_WINDOW_BYTES as usize * 256;
/// At most this much of a request's body waits for the socket.
const SEND_BUFFER_BYTES: usize = 64 * 1024;
/// An HTTP/1 instance has the same limit.
const MAX_HEAD_BYTES: u32 = 1 << 20;
/// An instance gets this long to take what is still queued on a connection that has been dropped.
const CLOSING_GRACE: Duration = Duration::from_secs(10);

pub struct Http2Connection {
    pub(super) sender: SendRequest<Bytes>,
    /// The task that reads and writes the socket has run this often.
    turns: Arc<AtomicUsize>,
    _in_use: oneshot::Sender<()>,
}

impl Http2Connection {
    pub async fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = GatheringSocket::new(Socket::Tcp(connect(address).await?), BytesMut::new());
        // The connection's window covers every stream's, so a client that reads slowly stalls no other.
        let handshake = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(1)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS)
            .data_frame_budget(FRAME_BUDGET_BYTES)
            .max_send_buffer_size(SEND_BUFFER_BYTES)
            .max_header_list_size(MAX_HEAD_BYTES)
            .handshake(socket.clone());
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        let turns = Arc::new(AtomicUsize::new(0));
        let (_in_use, unused) = oneshot::channel();
        tokio::spawn(drive(connection, socket, turns.clone(), unused));
        Ok(Self { sender, turns, _in_use })
    }

    /// Returns a number that changes whenever the connection has had the chance to write what was queued.
    pub(super) fn turn(&self) -> usize {
        self.turns.load(Relaxed)
    }

    /// Returns how many requests the connection may carry at once. That is one until the instance has stated its limit.
    pub(super) fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams().min(MAX_STREAMS as usize)
    }
}

async fn drive(
    mut connection: Connection<GatheringSocket>,
    socket: GatheringSocket,
    turns: Arc<AtomicUsize>,
    unused: oneshot::Receiver<()>,
) {
    let mut in_turns = poll_fn(|cx| {
        turns.fetch_add(1, Relaxed);
        let end = connection.poll_unpin(cx).map(drop);
        // A socket that fails a write fails the next read too, but first gives up the responses that it has.
        let _ = socket.poll_send(cx);
        end
    });
    tokio::select! {
        biased;
        () = &mut in_turns => {}
        _ = unused => drop(timeout(CLOSING_GRACE, in_turns).await),
    }
}

impl Reusable for Http2Connection {
    /// A connection on which the instance has sent a GOAWAY is not usable.
    fn is_usable(&mut self) -> bool {
        let readiness = self.sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(readiness, Poll::Ready(Ok(())))
    }
}

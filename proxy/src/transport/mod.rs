//! This moves bytes: sockets, buffers, pipes, and connections to instances. Nothing here decides
//! anything.

mod budget;
mod connect;
mod hangup;
mod http2;
mod pipe;
mod pool;
mod socket;
mod wire;

use std::io;
use std::task::{Context, Poll};

pub use budget::{Budget, Reservation};
pub use connect::connect;
pub use hangup::{Hangup, HangupWatch};
pub use http2::{
    Batch, GatheringSocket, Http2Body, Http2Connection, Http2Destination, Http2Pool, send_piece,
};
pub use pool::ConnectionPool;
pub use socket::Socket;
pub use wire::Wire;

use crate::message::{Malformed, Piece};

/// This is one end of an exchange, from which one body is read while another is written.
///
/// The two directions never wait for each other: a write only queues its piece, and whoever feeds
/// the stream reads no more until a flush is ready. So each direction holds one piece at most.
pub trait BodyStream: Send {
    /// Reads the next piece. It is not called again after the last one.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>>;

    /// Queues a piece. The one before it must have been flushed.
    fn write(&mut self, piece: Piece);

    /// Sends all that is queued, and is ready once none of it is left in the proxy's memory.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Returns the HTTP/1 connection, if pieces go straight to one and come straight from it.
    fn wire(&mut self) -> Option<&mut Wire>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadError {
    /// The connection or the stream has been reset.
    Broken,
    Malformed(Malformed),
}

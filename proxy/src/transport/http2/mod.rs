//! This is what HTTP/2 needs beneath a request: the body of a stream, gathered writes, and connections to instances.

mod body;
mod connection;
mod pool;
mod socket;

pub use body::{Http2Body, send_piece};
pub use connection::Http2Connection;
pub use pool::{Batch, Http2Destination, Http2Pool};
pub use socket::GatheringSocket;

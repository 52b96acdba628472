//! This is what HTTP/2 needs beneath a request: the body of a stream, and connections to instances.

mod body;
mod connection;
mod pool;

pub use body::{Http2Body, send_piece};
pub use connection::Http2Connection;
pub use pool::{Batch, Http2Destination, Http2Pool};

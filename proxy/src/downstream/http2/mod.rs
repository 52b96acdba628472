//! These are HTTP/2 clients: chosen in the TLS handshake, or in cleartext with prior knowledge.
//!
//! The connection is made from Pingora's options, but its streams are used as the `h2` crate gives
//! them. Pingora's own session hides a request's trailers, cannot be read while it is written, and
//! turns some requests down without a reason.

mod connection;
mod head;
mod meter;
mod stream;

pub use connection::Http2Connection;

//! The request path: route, admit, hold, forward, count.
//!
//! The proxy starts nothing and decides nothing about instances. It serves from the snapshots that
//! the controller last sent, and reports the demand that it sees.

mod admission;

mod clock;
mod dial;
mod duplex;
mod exchange;
mod forward;
mod policy;
mod telemetry;
mod transport;

mod handshake;

mod heads;
mod health;

mod http1;
mod http2;

mod lane;
mod layer;
mod link;
mod listener;

mod progress;

mod request;

mod server;

pub use server::{Error, check_access_log, run};

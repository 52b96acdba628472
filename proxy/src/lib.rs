//! This is the request path: route, admit, hold, forward, count.
//!
//! The proxy starts nothing and decides nothing about instances. It serves from the snapshots that
//! the controller last sent, and reports the demand that it sees.
//!
//! A request goes through these modules in turn. Each uses only those that come after it in the
//! list, and a test holds them to that.
//!
//! | Module | Its job |
//! |---|---|
//! | `headless` | The proxy without sockets, for the simulation |
//! | `server`, `link`, `health` | The process, its link to the controller, and the metrics listener |
//! | `ports` | The services' own ports, and the TCP and PostgreSQL connections on them |
//! | `listener` | Accepting connections, within their limits; the PROXY header; TLS |
//! | `dispatch` | Admitting a request, holding it, and choosing its engine; or answering it |
//! | `pingora` | `ProxyHttp`, the engine for `fast_lane = false` |
//! | `relay` | The two body pumps and the tunnel; the usual engine |
//! | `downstream` | HTTP/1 and HTTP/2 clients, as one interface |
//! | `policy` | Routes, header rules, deadlines, refusals and the request's record |
//! | `admission` | Permits, slots and the queue |
//! | `telemetry` | Metrics, the access log and traces |
//! | `transport` | Sockets, buffers, pipes and pools of connections |
//! | `http1` | The HTTP/1 codec, without I/O |
//! | `message`, `clock` | Heads and pieces of bodies; time |

mod admission;
mod clock;
mod dispatch;
mod downstream;
pub mod headless;
mod health;
mod http1;
#[cfg(test)]
mod layers;
mod link;
mod listener;
mod message;
mod pingora;
mod policy;
mod ports;
mod relay;
mod server;
mod telemetry;
mod transport;

pub use server::{Error, check_access_log, run};

/// These parsers face the network, and are exported for the fuzz targets.
pub mod parsers {
    pub use crate::http1::*;
    pub use crate::listener::ProxyHeader;
    pub use crate::message::*;
    pub use crate::ports::Transactions;
}

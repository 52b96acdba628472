//! This says what the gateway decides about a request, whichever protocol brings it and whichever
//! engine forwards it. Nothing here touches a socket or knows of Pingora.

mod answer;
mod caller;
mod connection;
mod context;
pub mod deadlines;
mod forwarding;
mod functions;
mod gateway;
mod groups;
pub mod headers;
mod hold;
mod ids;
pub mod memory;
mod peer;
mod peer_proxies;
mod record;
mod refusal;
mod rerouting;
mod reserved;
mod routes;
pub mod streams;

pub use answer::Answer;
pub use connection::ConnectionContext;
pub use context::RequestContext;
pub use gateway::Gateway;
pub use peer::{ListenerKind, OwnPort, Peer};
pub use peer_proxies::PeerProxies;
pub use refusal::Refusal;

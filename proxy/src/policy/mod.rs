//! What the gateway decides about a request.
pub mod answer;
pub mod caller;
pub mod context;
pub mod functions;
pub mod gateway;
pub mod headers;
pub mod hold;
pub mod peer_proxies;
pub mod record;
pub mod refusal;
pub mod reserved;
pub mod routes;

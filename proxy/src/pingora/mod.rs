//! This is Pingora's `ProxyHttp` as an engine. It serves every instance when `fast_lane = false`.
//!
//! It is given a request that has been admitted and rewritten, through a session of Rouse's own
//! ([`session`]), so no rule exists a second time in its hooks ([`hooks`]). To an HTTP/1 instance it
//! speaks over a connection from that instance's one pool ([`socket`]).
//!
//! This leans on what Pingora does and not only on what it promises, so its version is pinned.
//! `tests.rs` has a test for each such reliance.

mod channel;
mod heads;
mod hooks;
mod session;
mod socket;
#[cfg(test)]
mod tests;
mod upstream;

pub use hooks::ProxyHttpEngine;

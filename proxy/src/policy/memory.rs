//! This is the memory that clients can make the proxy hold outside an admitted request.
//!
//! What an admitted request holds is bounded by `max_requests`. Everything else that can grow is
//! reserved here first. Each use has a budget of its own, so that running out of one leaves the rest.
//! The section on memory in docs/reference/limits.md adds it all up.

use rouse_shared::config::Limits;
use rustix::process::{Resource, getrlimit};

use crate::transport::Budget;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// A connection takes this much before TLS or HTTP/2. That is its own state, a small unfinished
/// head in a buffer of up to twice its size, and a copy of the request line.
const CONNECTION_BYTES: usize = 8 * KIB + 3 * SMALL_HEAD_BYTES;
/// An unfinished head up to this size needs no reservation, so ordinary requests are always read.
pub const SMALL_HEAD_BYTES: usize = 4 * KIB;
/// This covers the buffers of rustls, at their largest.
pub const TLS_SESSION_BYTES: usize = 96 * KIB;
/// The task that delivers the end of a response takes this much, beside those bytes.
pub const DELIVERY_BYTES: usize = 4 * KIB;

pub struct MemoryBudgets {
    /// This covers heads that have begun to arrive and are not small.
    pub heads: Budget,
    /// This covers the ends of responses, and the gateway's own answers, that a client has yet to
    /// take.
    pub deliveries: Budget,
    /// This covers the state of TLS sessions and HTTP/2 connections.
    pub sessions: Budget,
    /// This covers the wide receive windows that `ProxyHttp` needs for two-way streams to HTTP/2 instances.
    pub windows: Budget,
}

impl MemoryBudgets {
    pub fn new() -> Self {
        Self {
            heads: Budget::new(32 * MIB),
            deliveries: Budget::new(16 * MIB),
            sessions: Budget::new(0),
            windows: Budget::new(0),
        }
    }

    /// Fits the budgets to the settings and to the process's address-space limit, either of which
    /// can change at any time. Returns how many connections that limit has room for.
    pub fn fit(&self, limits: &Limits) -> usize {
        let limit = getrlimit(Resource::As).current.and_then(|bytes| usize::try_from(bytes).ok());
        let address_space = limit.unwrap_or(usize::MAX);
        let sessions = (limits.max_connections as usize).saturating_mul(256 * KIB);
        self.sessions.set_capacity(sessions.max(64 * MIB).min(address_space / 4));
        self.windows.set_capacity((1024 * MIB).min(address_space / 8));
        address_space / 4 / CONNECTION_BYTES
    }
}

//! This reads `[limits]`: what the whole installation may take on. A change applies at once.

use serde::{Deserialize, Serialize};

use super::Overrides;
use super::setting::kinds::{bytes, whole};
use super::setting::settings;
use super::values::{COUNTS, SECONDS};

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct Limits {
        /// All files together may have this many services.
        max_services: u32 = whole(COUNTS).or(512).flag(),
        /// This many requests may be in flight or held. `rouse check` warns if one service could take them all.
        max_requests: u32 = whole(COUNTS).or(128).flag(),
        /// This many services may wake at once. Those with a waiting request go first.
        max_starts: u32 = whole(COUNTS).or(2).flag(),
        /// A request's body may be this large, whether its length is declared or it is chunked.
        max_body_bytes: u64 = bytes().or(4 << 20).flag(),
        /// A client may take this long over a request's line and headers. A new connection has as long
        /// for its first request.
        head_timeout_seconds: u32 = whole(SECONDS).or(10).flag(),
        /// For this long a client may send none of its body, take none of its response, or answer no TCP keepalive.
        stall_timeout_seconds: u32 = whole(SECONDS).or(30).flag(),
        /// Clients may have this many connections, on both listeners together. With `max_requests`, this
        /// bounds the proxy's memory.
        max_connections: u32 = whole(COUNTS).or(20_000).flag(),
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::read(None, &Overrides::default())
    }
}

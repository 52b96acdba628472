//! This reads `[limits]`: what the whole installation may take on. A change applies at once.

use serde::{Deserialize, Serialize};

use super::setting::kinds::{ByProfile, bytes, switch, whole, whole_seconds};
use super::setting::settings;
use super::values::{COUNTS, SECONDS};
use super::{Overrides, Profile};

const MAX_BODY_BYTES: u64 = 4 << 20;

/// [`LimitsSettings`] describes each of these. They travel on the link, so later ones have a default.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_services: u32,
    pub max_requests: u32,
    #[serde(default)]
    pub max_streams: u32,
    #[serde(default)]
    pub fair_share: bool,
    pub max_starts: u32,
    pub max_body_bytes: u64,
    pub head_timeout_seconds: u32,
    pub stall_timeout_seconds: u32,
    pub max_connections: u32,
}

settings! {
    #[derive(Clone, Debug, PartialEq)]
    pub(super) struct LimitsSettings {
        /// All files together may have this many services.
        max_services: ByProfile<u32> = whole(COUNTS).or_by_profile(512, 4096).flag(),
        /// This many requests may be in flight or held. `rouse check` warns if one service or tenant could take them all.
        max_requests: ByProfile<u32> = whole(COUNTS).or_by_profile(128, 8192).flag(),
        /// This many WebSockets and event streams may be open, of services that count them apart from requests.
        max_streams: u32 = whole(COUNTS).or(8192).flag(),
        /// A service or tenant gets another of those places only while it has fewer than are still free.
        fair_share: ByProfile<bool> = switch().or_by_profile(false, true).flag(),
        /// This many services may wake at once for requests that are waiting. Other starts do not hold those up.
        max_starts: ByProfile<u32> = whole(COUNTS).or_by_profile(2, 16).flag(),
        /// A request's body may be this large, whether its length is declared or it is chunked.
        max_body_bytes: Option<u64> =
            bytes().showing(&MAX_BODY_BYTES).showing_in_app(&String::from("unlimited")).flag(),
        /// A client may take this long over a request's line and headers. A new connection has as long
        /// for its first request.
        head_timeout_seconds: u32 = whole_seconds(SECONDS).or(10).flag(),
        /// For this long a client may send none of its body, take none of its response, or answer no TCP keepalive.
        stall_timeout_seconds: u32 = whole_seconds(SECONDS).or(30).flag(),
        /// Clients may have this many connections, on both listeners together. With `max_requests`, this
        /// bounds the proxy's memory.
        max_connections: u32 = whole(COUNTS).or(20_000).flag(),
    }
}

impl LimitsSettings {
    pub fn under(self, profile: Profile) -> Limits {
        Limits {
            max_services: self.max_services.under(profile),
            max_requests: self.max_requests.under(profile),
            max_streams: self.max_streams,
            fair_share: self.fair_share.under(profile),
            max_starts: self.max_starts.under(profile),
            // A service with the `app` profile lifts this for itself, so that its neighbours keep it.
            max_body_bytes: self.max_body_bytes.unwrap_or(MAX_BODY_BYTES),
            head_timeout_seconds: self.head_timeout_seconds,
            stall_timeout_seconds: self.stall_timeout_seconds,
            max_connections: self.max_connections,
        }
    }
}

impl Limits {
    /// Returns how many of the gateway's places a service must leave free, if it has `own` of them.
    pub fn reserved_for_others(&self, own: u32) -> u32 {
        if self.fair_share { own } else { 0 }
    }
}

impl Default for Limits {
    fn default() -> Self {
        LimitsSettings::read(None, &Overrides::default()).under(Profile::Function)
    }
}

//! This relays one request and its response, between a client and the instance that has been
//! chosen.
//!
//! The head goes out with whatever has come of the body. Then two pumps run at once under one set of
//! deadlines, one for each direction, and after a 101 they give way to a tunnel. For a request that
//! has arrived whole the first pump ends at once, and all of it costs a read and a write on each side.
//!
//! [`Http1Instance`] and [`Http2Instance`] speak to the instance themselves. The other [`Upstream`] is Pingora's `ProxyHttp`.

mod direction;
mod download;
mod exchange;
mod http1;
mod http2;
mod transfer;
mod tunnel;
mod upload;
mod upstream;

use std::io;

pub use direction::{Direction, DirectionStatus};
pub use exchange::Exchange;
pub use http1::Http1Instance;
pub use http2::{Http2Instance, http2_target};
pub use tunnel::Tunnel;
pub use upload::Upload;
pub use upstream::{Upstream, UpstreamError};

use crate::policy::Refusal;

/// This says why an exchange has not ended with a whole response.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    ClientLeft,
    /// The client is told this if no response has begun. Otherwise the response is cut.
    Refused(Refusal),
    /// No connection was made, so nothing has been delivered.
    NotConnected {
        was_refused: bool,
    },
    /// The instance has said that it did not process the request.
    NotProcessed,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Only writes to the client are left to fail with this.
impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::ClientLeft
    }
}

//! This is the instance's side of a request, as one interface for both engines.

use std::task::{Context, Poll};

use h2::Reason;

use crate::message::{BadResponse, ResponseHead};
use crate::transport::{BodyStream, Wire};

/// An upstream is made with the request's head queued. The request's body is written to it, and
/// after the final head the response's body is read from it.
pub trait Upstream: BodyStream {
    /// Reads the next head: any number of interim ones, and then the final one.
    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, UpstreamError>>;

    /// This is ready when an instance that has sent its whole response takes no more of the
    /// request.
    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Says whether the request could come back undelivered after a part of its body has been written.
    fn may_return_request(&self) -> bool;

    /// Says whether the response, once it has been read whole, lets its connection carry another request.
    fn keeps_alive(&self) -> bool;

    /// Returns the HTTP/1 connection to the instance, if there is one.
    fn into_wire(self) -> Option<Wire>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UpstreamError {
    NotConnected { was_refused: bool },
    NotProcessed,
    BadResponse(BadResponse),
}

impl UpstreamError {
    /// Two of HTTP/2's errors promise that the instance has not processed the request (RFC 9113, 8.7). The
    /// `h2` crate gives a graceful GOAWAY as the error only of the streams above its last stream id.
    pub fn of_http2(cause: &h2::Error) -> Self {
        let is_refused = cause.is_reset() && cause.reason() == Some(Reason::REFUSED_STREAM);
        let is_left_out = cause.is_go_away() && cause.reason() == Some(Reason::NO_ERROR);
        if cause.is_remote() && (is_refused || is_left_out) {
            Self::NotProcessed
        } else {
            Self::BadResponse(BadResponse("a broken stream"))
        }
    }
}

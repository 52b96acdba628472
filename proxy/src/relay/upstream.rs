//! This is the instance's side of a request, as one interface for both engines.

use std::task::{Context, Poll};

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

//! This is the client's side of a request, as one interface for HTTP/1 and HTTP/2.

mod http1;
mod http2;

use std::io;
use std::task::{Context, Poll, Waker};

pub use http1::{Http1Client, Incoming};
pub use http2::Http2Connection;

use crate::message::ResponseHead;
use crate::transport::{BodyStream, Reservation};

/// The request's body is read from the downstream, and the response is written to it. Dropping it,
/// or closing its connection, cuts a response that has not been flushed whole in a way that the
/// client can tell.
pub trait Downstream: BodyStream {
    /// Queues an interim head, or the final one. It goes out with the next flush.
    fn write_head(&mut self, head: &ResponseHead);

    /// Says whether the final head has been queued, so that no other response can follow.
    fn has_responded(&self) -> bool;

    /// Sends as much of the queued piece as it must to be able to hand the rest to the socket at once.
    fn poll_room(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Leaves the last piece, for which there is [room](Self::poll_room), to a connection that can deliver it by
    /// itself. That keeps the `reservation` for as long as it takes. Any other returns it, and has yet to be flushed.
    fn hand_over(&mut self, reservation: Reservation) -> io::Result<Option<Reservation>> {
        Ok(Some(reservation))
    }

    /// Sends what is queued if the client takes it at once. If it does not, none of it is kept.
    fn flush_without_waiting(&mut self) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    /// Throws away what has come of the request's body, since nobody will read it.
    fn discard_body(&mut self);

    /// This is ready when the client has left. It is for the times when its body is not being read.
    fn poll_disconnect(&mut self, cx: &mut Context<'_>, phase: Phase) -> Poll<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Held,
    Forwarded,
}

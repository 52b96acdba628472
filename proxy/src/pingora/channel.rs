//! This says what an exchange shares with the session, the hooks and the socket that Pingora calls.
//!
//! Pingora's future runs on the exchange's own task, and only when the exchange polls it. So the
//! lock is never contended, and whatever waits here needs no waker: it is polled again anyway.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::socket::Http1Connection;
use crate::message::{Piece, ResponseHead};
use crate::relay::UpstreamError;

pub type SharedChannel = Arc<Mutex<Channel>>;

#[derive(Default)]
pub struct Channel {
    /// Pingora is to take this piece of the request's body next.
    pub request_piece: Option<Piece>,
    /// Pingora has read these heads of the response, and the exchange has yet to take them.
    pub heads: VecDeque<ResponseHead>,
    pub pieces: VecDeque<Piece>,
    pub has_response_ended: bool,
    /// The error is reported once all that came before it has been taken.
    pub error: Option<UpstreamError>,
    /// There is none if the instance speaks HTTP/2, for Pingora pools those connections itself.
    pub connection: Option<Http1Connection>,
}

impl Channel {
    pub fn has_untaken_response(&self) -> bool {
        !self.heads.is_empty() || !self.pieces.is_empty()
    }
}

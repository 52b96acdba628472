//! These are HTTP messages, in one form for every version of the protocol.
//!
//! A head never holds the headers that frame its body. It has the body's length instead, and each
//! encoder frames the body anew, so no framing can leak from one connection into another.

mod fields;
mod malformed;
mod request;
mod response;

use bytes::Bytes;

pub use fields::{Fields, is, is_any, parse_decimal};
pub use malformed::{BadResponse, Malformed};
pub use request::{BodyLength, RequestHead};
pub use response::ResponseHead;

/// A piece is a part of a body. Only the last one may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Piece {
    pub data: Bytes,
    pub is_last: bool,
    /// Only the last piece has trailers.
    pub trailers: Option<Box<Fields>>,
}

impl Piece {
    pub fn new(data: Bytes, is_last: bool) -> Self {
        Self { data, is_last, trailers: None }
    }

    pub fn partial(data: Bytes) -> Self {
        Self { data, is_last: false, trailers: None }
    }

    pub fn last(data: Bytes, trailers: Option<Fields>) -> Self {
        Self { data, is_last: true, trailers: trailers.map(Box::new) }
    }
}

//! This finds a body's content and its end, and frames it again.

use std::fmt::Write;

use bytes::{Bytes, BytesMut};

use super::chunked::ChunkDecoder;
use super::head::encode_fields;
use crate::message::{BodyLength, Malformed, Piece};

/// Content up to this size is copied beside its framing, so that one plain write sends it all.
const COPY_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum BodyDecoder {
    /// This many bytes are still to come.
    Length(u64),
    Chunked(Box<ChunkDecoder>),
    /// The body ends with the connection, as a tunnel's bytes do too.
    UntilClose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyEncoder {
    /// The head has stated the length. There is no place for trailers.
    Length,
    Chunked,
    /// Closing the connection ends the body.
    UntilClose,
    /// The message has no body, whatever it is given.
    Discard,
}

impl BodyDecoder {
    pub fn of_request(length: BodyLength) -> Self {
        match length {
            BodyLength::None => Self::Length(0),
            BodyLength::Exact(length) => Self::Length(length),
            BodyLength::Unknown => Self::chunked(),
        }
    }

    pub fn chunked() -> Self {
        Self::Chunked(Box::default())
    }

    pub fn is_complete(&self) -> bool {
        match self {
            Self::Length(left) => *left == 0,
            Self::Chunked(chunks) => chunks.is_complete(),
            Self::UntilClose => false,
        }
    }

    /// Takes what belongs to the body off the front of `unread`. Returns nothing if more is needed.
    pub fn decode(&mut self, unread: &mut BytesMut) -> Result<Option<Piece>, Malformed> {
        let piece = match self {
            Self::Length(left) => {
                let count = (*left).min(unread.len() as u64);
                *left -= count;
                Piece::new(take(unread, count as usize), *left == 0)
            }
            Self::Chunked(chunks) => chunks.decode(unread)?,
            Self::UntilClose => Piece::new(take(unread, unread.len()), false),
        };
        Ok((piece.is_last || !piece.data.is_empty()).then_some(piece))
    }

    /// Returns the last piece if the body may end with the connection.
    pub fn decode_close(&mut self) -> Result<Piece, Malformed> {
        if *self != Self::UntilClose {
            return Err(Malformed::Truncated);
        }
        *self = Self::Length(0);
        Ok(Piece::last(Bytes::new(), None))
    }
}

/// Taking everything leaves `unread` without an allocation, so a quiet connection holds no buffer.
fn take(unread: &mut BytesMut, count: usize) -> Bytes {
    if count == unread.len() {
        std::mem::take(unread).freeze()
    } else if count == 0 {
        Bytes::new()
    } else {
        unread.split_to(count).freeze()
    }
}

impl BodyEncoder {
    pub fn of_request(length: BodyLength) -> Self {
        if length == BodyLength::Unknown { Self::Chunked } else { Self::Length }
    }

    /// Frames a piece. What is to be sent is `before`, then the bytes returned, then `after`.
    pub fn encode(self, piece: Piece, before: &mut BytesMut, after: &mut BytesMut) -> Bytes {
        let Piece { mut data, is_last, trailers } = piece;
        if self == Self::Discard {
            return Bytes::new();
        }
        let is_chunk = self == Self::Chunked && !data.is_empty();
        if is_chunk {
            // Writing to a buffer cannot fail.
            let _ = write!(before, "{:X}\r\n", data.len());
        }
        let after = if data.len() <= COPY_BYTES {
            before.extend_from_slice(&std::mem::take(&mut data));
            before
        } else {
            after
        };
        if is_chunk {
            after.extend_from_slice(b"\r\n");
        }
        if self == Self::Chunked && is_last {
            after.extend_from_slice(b"0\r\n");
            if let Some(trailers) = trailers {
                encode_fields(&trailers, after);
            }
            after.extend_from_slice(b"\r\n");
        }
        data
    }
}

//! This is what the targets for the HTTP/1 codec share.

use std::slice::Chunks;

use bytes::BytesMut;
use rouse_proxy::parsers::{BodyDecoder, BodyEncoder, Malformed, Piece};

/// These are bytes that arrive in parts of one size.
pub struct Input<'a> {
    parts: Chunks<'a, u8>,
    unread: BytesMut,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], step: usize) -> Self {
        Self { parts: bytes.chunks(step), unread: BytesMut::new() }
    }

    /// Feeds a decoder until it has a result. Returns nothing if the bytes end first.
    pub fn decode<T, E>(
        &mut self,
        mut decode: impl FnMut(&mut BytesMut) -> Result<Option<T>, E>,
    ) -> Option<Result<T, E>> {
        loop {
            if let Some(result) = decode(&mut self.unread).transpose() {
                return Some(result);
            }
            self.unread.extend_from_slice(self.parts.next()?);
        }
    }

    /// Reads a whole body, as one piece.
    pub fn body(&mut self, mut decoder: BodyDecoder) -> Result<Piece, Malformed> {
        let mut content = Vec::new();
        loop {
            let piece = self.decode(|unread| decoder.decode(unread));
            let piece = piece.unwrap_or_else(|| decoder.decode_close())?;
            content.extend_from_slice(&piece.data);
            if piece.is_last {
                return Ok(Piece { data: content.into(), ..piece });
            }
        }
    }

    pub fn is_used_up(&self) -> bool {
        self.unread.is_empty() && self.parts.len() == 0
    }
}

pub fn write_body(encoder: BodyEncoder, body: &Piece, wire: &mut BytesMut) {
    let mut after = BytesMut::new();
    let content = encoder.encode(body.clone(), wire, &mut after);
    wire.extend_from_slice(&content);
    wire.extend_from_slice(&after);
}

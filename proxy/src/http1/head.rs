//! This says what the heads of requests and responses have in common.

use bytes::BytesMut;

use crate::message::Fields;

pub const MAX_HEADERS: usize = 256;

/// This finds the end of a head as its bytes arrive, looking at each byte once. A head is parsed
/// only when it is whole, so a peer that trickles one costs no more than a peer that does not.
#[derive(Default)]
pub struct HeadScanner {
    scanned: usize,
}

impl HeadScanner {
    /// Returns the length of the head that `bytes` begins with, if it is all there. Until it is,
    /// each call must pass the same bytes as the last, and perhaps more.
    pub fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let start = self.scanned.min(bytes.len());
        let end = memchr::memchr_iter(b'\n', &bytes[start..])
            .map(|offset| start + offset)
            .find(|&newline| matches!(bytes[..newline], [.., b'\n'] | [.., b'\n', b'\r']));
        self.scanned = if end.is_some() { 0 } else { bytes.len() };
        end.map(|newline| newline + 1)
    }
}

pub fn encode_field(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>, out: &mut BytesMut) {
    out.extend_from_slice(name.as_ref());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value.as_ref());
    out.extend_from_slice(b"\r\n");
}

pub fn encode_fields(fields: &Fields, out: &mut BytesMut) {
    for part in fields.wire_parts() {
        out.extend_from_slice(part);
    }
}

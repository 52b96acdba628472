//! Judging a request's head before anything acts on it.

use std::mem::MaybeUninit;

use super::framing::{Chunks, Framing};
use crate::policy::headers;
use crate::policy::refusal::Refusal;

const MAX_BYTES: usize = 64 * 1024;
/// As many as Pingora takes.
pub const MAX_HEADERS: usize = 256;

#[derive(Debug, PartialEq)]
pub struct Head {
    pub length: usize,
    pub framing: Framing,
    pub is_http_10: bool,
    /// The method is HEAD.
    pub wants_no_body: bool,
    pub asks_for_upgrade: bool,
}

impl Head {
    /// The head at the start of `bytes`, if it is all there. The first `seen` bytes are known not
    /// to hold it, which saves parsing them again for every byte of a client that trickles.
    pub fn find(bytes: &[u8], seen: usize) -> Result<Option<Self>, Refusal> {
        let within_limit = &bytes[..bytes.len().min(MAX_BYTES)];
        match if may_end_head(within_limit, seen) { Self::parse(within_limit)? } else { None } {
            None if bytes.len() >= MAX_BYTES => Err(Refusal::HeadersTooLarge),
            head => Ok(head),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
        let mut request = httparse::Request::new(&mut []);
        let length = match request.parse_with_uninit_headers(bytes, &mut headers) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) => return Ok(None),
            Err(httparse::Error::TooManyHeaders) => return Err(Refusal::HeadersTooLarge),
            Err(_) => return Err(Refusal::BadRequest),
        };
        let target = request.path.unwrap_or_default();
        if !(target.starts_with('/') || target == "*" || target.contains("://")) {
            return Err(Refusal::BadRequest);
        }
        let is_http_10 = request.version == Some(0);
        let framing = framing(request.headers, is_http_10).ok_or(Refusal::BadRequest)?;
        let is_upgrade = |it: &httparse::Header<'_>| {
            it.name.eq_ignore_ascii_case("upgrade") && it.value.eq_ignore_ascii_case(b"websocket")
        };
        Ok(Some(Self {
            length,
            framing,
            is_http_10,
            wants_no_body: request.method == Some("HEAD"),
            asks_for_upgrade: request.headers.iter().any(is_upgrade),
        }))
    }
}

/// Whether it is worth parsing bytes of which the first `seen` hold no whole head.
pub fn may_end_head(bytes: &[u8], seen: usize) -> bool {
    let news = bytes.get(seen.saturating_sub(2)..).unwrap_or_default();
    seen == 0
        || news.windows(2).any(|it| it == b"\n\n")
        || news.windows(3).any(|it| it == b"\n\r\n")
}

/// A body is framed by one plain length or by chunks alone. RFC 9112 lets a recipient repair some
/// other forms, but a proxy in front may have repaired them differently.
fn framing(headers: &[httparse::Header<'_>], is_http_10: bool) -> Option<Framing> {
    let mut framing = None;
    for header in headers {
        let stated = if header.name.eq_ignore_ascii_case("content-length") {
            Framing::Length(headers::number(header.value)?)
        } else if header.name.eq_ignore_ascii_case("transfer-encoding") {
            (header.value.eq_ignore_ascii_case(b"chunked") && !is_http_10)
                .then_some(Framing::Chunked(Chunks::default()))?
        } else {
            continue;
        };
        if framing.replace(stated).is_some() {
            return None;
        }
    }
    Some(framing.unwrap_or(Framing::Length(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head_of(length: usize) -> Vec<u8> {
        format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(length - 23)).into()
    }

    #[test]
    fn the_limit_is_exactly_64_kib() {
        assert_eq!(Head::find(&head_of(65_536), 0).unwrap().unwrap().length, 65_536);
        assert_eq!(Head::find(&head_of(65_537), 0), Err(Refusal::HeadersTooLarge));
    }

    #[test]
    fn a_head_that_arrives_byte_by_byte_is_found_at_its_last_byte() {
        let bytes = head_of(40);
        for length in 1..=bytes.len() {
            assert_eq!(Head::find(&bytes[..length], length - 1).unwrap().is_some(), length == 40);
        }
    }
}

//! This reads a request's head from a client, and writes it to an instance.

use bytes::{Buf, BytesMut};
use compact_str::{CompactString, ToCompactString};
use http::{Method, Version};
use httparse::{EMPTY_HEADER, Header, Status};

use super::head::{HeadScanner, MAX_HEADERS, decode_fields, encode_field, encode_fields};
use crate::message::{BodyLength, Fields, Malformed, RequestHead, is, is_any, parse_decimal};

const MAX_HEAD_BYTES: usize = 64 * 1024;
/// A head with no more headers than this is parsed on the stack.
const USUAL_HEADERS: usize = 32;
/// A TLS handshake begins with this byte.
const TLS_HANDSHAKE: u8 = 0x16;
/// This much room is reserved beside a head's fields, for its framing and a short body.
const SPARE_BYTES: usize = 128;

#[derive(Default)]
pub struct RequestDecoder {
    scanner: HeadScanner,
    /// This much of an unfinished request line has been searched for its end.
    line_scanned: usize,
    /// This is the request line, once it is whole.
    line: Option<RequestLine>,
}

struct RequestLine {
    length: usize,
    method: Method,
    target: Vec<u8>,
    version: Version,
}

impl RequestDecoder {
    /// Takes a head off the front of `unread`, if it is all there.
    pub fn decode(&mut self, unread: &mut BytesMut) -> Result<Option<RequestHead>, Malformed> {
        if self.line.is_none() {
            self.line = self.decode_line(unread)?;
        }
        let bytes = &unread[..unread.len().min(MAX_HEAD_BYTES)];
        let end = if self.line.is_some() { self.scanner.find_end(bytes) } else { None };
        let Some((end, line)) = end.and_then(|end| Some((end, self.line.take()?))) else {
            let is_too_large = bytes.len() == MAX_HEAD_BYTES;
            return if is_too_large { Err(Malformed::HeadTooLarge) } else { Ok(None) };
        };
        let fields = parse_fields(&bytes[line.length..end])?;
        unread.advance(end);
        let body = body_length(&fields, line.version)?;
        if line.method == Method::CONNECT {
            return Err(Malformed::Connect);
        }
        let target = origin_form(line.target, &fields)?;
        RequestHead::new(line.method, target, line.version, fields, body).map(Some)
    }

    /// The line is checked as soon as it is there, so that another protocol is refused at once.
    fn decode_line(&mut self, unread: &mut BytesMut) -> Result<Option<RequestLine>, Malformed> {
        // Some clients send a line end after a body. It begins no request.
        let blanks = unread.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        unread.advance(blanks);
        match unread.first() {
            Some(&TLS_HANDSHAKE) => return Err(Malformed::TlsOnPlainPort),
            Some(first) if !first.is_ascii_graphic() => return Err(Malformed::RequestLine),
            _ => {}
        }
        let bytes = &unread[..unread.len().min(MAX_HEAD_BYTES)];
        let start = std::mem::take(&mut self.line_scanned).min(bytes.len());
        let Some(offset) = memchr::memchr(b'\n', &bytes[start..]) else {
            self.line_scanned = bytes.len();
            return Ok(None);
        };
        parse_line(&bytes[..=start + offset]).map(Some)
    }
}

/// The target may hold any byte but a space or a control character. That is more than RFC 3986
/// allows, but clients send quotes, braces and Latin-1 unescaped, and servers take them.
fn parse_line(line: &[u8]) -> Result<RequestLine, Malformed> {
    let text = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
    let (first_space, last_space) = memchr::memchr(b' ', text)
        .zip(memchr::memrchr(b' ', text))
        .filter(|(first, last)| first < last)
        .ok_or(Malformed::RequestLine)?;
    let method = Method::from_bytes(&text[..first_space]).or(Err(Malformed::RequestLine))?;
    let version = match &text[last_space + 1..] {
        b"HTTP/1.1" => Version::HTTP_11,
        b"HTTP/1.0" => Version::HTTP_10,
        _ => return Err(Malformed::Version),
    };
    let target = &text[first_space + 1..last_space];
    if target.iter().any(|byte| *byte == b' ' || byte.is_ascii_control()) {
        return Err(Malformed::Target);
    }
    Ok(RequestLine { length: line.len(), method, target: target.into(), version })
}

/// Parses header lines up to and including the blank one.
pub(super) fn parse_fields<'a>(bytes: &'a [u8]) -> Result<Fields, Malformed> {
    let parse = |room: &mut [Header<'a>]| match httparse::parse_headers(bytes, room) {
        Ok(Status::Complete((_, headers))) => Ok(decode_fields(headers, bytes)),
        Err(httparse::Error::TooManyHeaders) => Err(Malformed::HeadTooLarge),
        Ok(Status::Partial) | Err(_) => Err(Malformed::Header),
    };
    parse(&mut [EMPTY_HEADER; USUAL_HEADERS])
        .or_else(|_| parse(&mut vec![EMPTY_HEADER; MAX_HEADERS]))
}

/// A body is framed by one plain length or by chunks alone. RFC 9112 lets a recipient repair some
/// other forms, but a proxy in front may have repaired them differently.
fn body_length(fields: &Fields, version: Version) -> Result<BodyLength, Malformed> {
    let mut length = BodyLength::None;
    for (name, value) in fields.iter() {
        if is(name, "content-length") {
            let stated = parse_decimal(value).filter(|_| length == BodyLength::None);
            length = BodyLength::Exact(stated.ok_or(Malformed::Length)?);
        } else if is(name, "transfer-encoding") {
            if matches!(length, BodyLength::Exact(_)) {
                return Err(Malformed::Length);
            }
            if !is(value, "chunked") || length != BodyLength::None || version == Version::HTTP_10 {
                return Err(Malformed::TransferEncoding);
            }
            length = BodyLength::Unknown;
        }
    }
    Ok(length)
}

/// Reduces a whole URL to its path and query, since many small servers would take it for a path.
/// A fragment is dropped, since servers disagree about whether it is a part of the path.
fn origin_form(mut target: Vec<u8>, fields: &Fields) -> Result<Vec<u8>, Malformed> {
    if let Some(fragment) = memchr::memchr(b'#', &target) {
        target.truncate(fragment);
    }
    if target.starts_with(b"/") || target == b"*" {
        return Ok(target);
    }
    let scheme_end = memchr::memmem::find(&target, b"://")
        .filter(|&end| is_any(&target[..end], &["http", "https", "ws", "wss"]))
        .ok_or(Malformed::Target)?;
    let rest = &target[scheme_end + "://".len()..];
    let (authority, path) = rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
    if fields.value("host").is_some_and(|host| !host.eq_ignore_ascii_case(authority)) {
        return Err(Malformed::HostMismatch);
    }
    Ok(if path.starts_with(b"/") { path.into() } else { [b"/", path].concat() })
}

/// Returns the parts of the line that begins the request to an instance.
pub fn request_line(head: &RequestHead) -> [&[u8]; 4] {
    [head.method.as_str().as_bytes(), b" ", &head.target, b" HTTP/1.1\r\n"]
}

/// Returns the headers that frame the request to an instance, and say what becomes of the connection.
pub fn connection_fields(
    head: &RequestHead,
    keeps_alive: bool,
) -> impl Iterator<Item = (&'static str, CompactString)> {
    let framing = match head.body {
        BodyLength::None => None,
        BodyLength::Exact(length) => Some(("Content-Length", length.to_compact_string())),
        BodyLength::Unknown => Some(("Transfer-Encoding", "chunked".into())),
    };
    let upgrade = head.upgrade.as_ref().map(|to| ("Upgrade", CompactString::from_utf8_lossy(to)));
    let connection = match upgrade {
        Some(_) => Some(("Connection", "Upgrade".into())),
        None if keeps_alive => None,
        None => Some(("Connection", "close".into())),
    };
    framing.into_iter().chain(upgrade).chain(connection)
}

pub fn encode_request(head: &RequestHead, keeps_alive: bool, out: &mut BytesMut) {
    out.reserve(head.target.len() + head.fields.wire_bytes() + SPARE_BYTES);
    for part in request_line(head) {
        out.extend_from_slice(part);
    }
    encode_fields(&head.fields, out);
    for (name, value) in connection_fields(head, keeps_alive) {
        encode_field(name, value, out);
    }
    out.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: impl AsRef<[u8]>) -> Result<Option<RequestHead>, Malformed> {
        RequestDecoder::default().decode(&mut bytes.as_ref().into())
    }

    fn head_of(length: usize) -> String {
        format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(length - 23))
    }

    #[test]
    fn the_limit_is_exactly_64_kib() {
        assert!(decode(head_of(65_536)).unwrap().is_some());
        assert_eq!(decode(head_of(65_537)), Err(Malformed::HeadTooLarge));
        assert_eq!(decode("G".repeat(65_536)), Err(Malformed::HeadTooLarge));
    }

    #[test]
    fn a_head_that_arrives_byte_by_byte_is_found_at_its_last_byte() {
        for head in [head_of(40), "\r\nGET / HTTP/1.0\r\n\r\n".into(), "GET / HTTP/1.1\n\n".into()]
        {
            let mut decoder = RequestDecoder::default();
            let mut unread = BytesMut::new();
            for (byte, count) in head.bytes().zip(1..) {
                unread.extend_from_slice(&[byte]);
                assert_eq!(decoder.decode(&mut unread).unwrap().is_some(), count == head.len());
            }
            assert!(unread.is_empty());
        }
    }

    #[test]
    fn another_protocol_is_refused_without_waiting_for_a_blank_line() {
        assert_eq!(decode(b"\x16"), Err(Malformed::TlsOnPlainPort));
        assert_eq!(decode(b"\0\0\0\x08"), Err(Malformed::RequestLine));
        assert_eq!(decode("SSH-2.0-OpenSSH\r\n"), Err(Malformed::RequestLine));
    }
}

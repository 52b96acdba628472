//! This reads a response's head from an instance, and writes it to a client.

use std::mem::MaybeUninit;

use bytes::{Buf, BytesMut};
use compact_str::ToCompactString;
use http::{Method, StatusCode};
use httparse::{ParserConfig, Status};

use super::body::{BodyDecoder, BodyEncoder};
use super::head::{HeadScanner, MAX_HEADERS, decode_fields, encode_field, encode_fields};
use crate::message::{BadResponse, ResponseHead, is};

/// Pingora has the same limit.
const MAX_HEAD_BYTES: usize = 1 << 20;
/// This much room is reserved beside a head's fields, for its framing and a short body.
const SPARE_BYTES: usize = 256;
const MALFORMED: BadResponse = BadResponse("a malformed head");

#[derive(Default)]
pub struct ResponseDecoder {
    scanner: HeadScanner,
}

#[derive(Debug, PartialEq)]
pub struct DecodedResponse {
    pub head: ResponseHead,
    pub body: BodyDecoder,
    /// The connection may carry another request once the body has ended.
    pub keeps_alive: bool,
}

impl ResponseDecoder {
    /// Takes the head of a response to a request of this method off the front of `unread`, if it is all there.
    pub fn decode(
        &mut self,
        unread: &mut BytesMut,
        method: &Method,
    ) -> Result<Option<DecodedResponse>, BadResponse> {
        let blanks = unread.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        unread.advance(blanks);
        if unread.iter().zip(b"HTTP/1.").any(|(byte, wanted)| byte != wanted) {
            return Err(MALFORMED);
        }
        let bytes = &unread[..unread.len().min(MAX_HEAD_BYTES)];
        let Some(end) = self.scanner.find_end(bytes) else {
            let is_too_large = bytes.len() == MAX_HEAD_BYTES;
            return if is_too_large { Err(BadResponse("a head over 1 MiB")) } else { Ok(None) };
        };
        let response = parse(&bytes[..end], method)?;
        unread.advance(end);
        Ok(Some(response))
    }
}

fn parse(bytes: &[u8], method: &Method) -> Result<DecodedResponse, BadResponse> {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let outcome = ParserConfig::default()
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .parse_response_with_uninit_headers(&mut parsed, bytes, &mut headers);
    let (Ok(Status::Complete(_)), Some(code)) = (outcome, parsed.code) else {
        return Err(MALFORMED);
    };
    let status = StatusCode::from_u16(code).or(Err(MALFORMED))?;
    let status_line_end = memchr::memchr(b'\n', bytes).ok_or(MALFORMED)?;
    let fields = decode_fields(parsed.headers, &bytes[status_line_end + 1..]);

    let is_chunked =
        fields.list("transfer-encoding").last().is_some_and(|last| is(last, "chunked"));
    let is_http_11 = parsed.version == Some(1);
    let is_persistent = !fields.list_has("connection", "close")
        && (is_http_11 || (fields.list_has("connection", "keep-alive") && !is_chunked));
    let head = ResponseHead::new(status, parsed.reason.unwrap_or_default(), fields)?;
    let body = match head.length {
        _ if !head.has_body(method) => BodyDecoder::Length(0),
        Some(length) => BodyDecoder::Length(length),
        None if is_chunked => BodyDecoder::chunked(),
        None => BodyDecoder::UntilClose,
    };
    let keeps_alive = is_persistent && body != BodyDecoder::UntilClose;
    Ok(DecodedResponse { head, body, keeps_alive })
}

/// Writes a head whose body will be framed by `encoder`, with `more` headers after its own.
pub fn encode_response(
    head: &ResponseHead,
    encoder: BodyEncoder,
    more: &[(&str, &[u8])],
    out: &mut BytesMut,
) {
    out.reserve(head.fields.wire_bytes() + SPARE_BYTES);
    for part in ["HTTP/1.1 ", head.status.as_str(), " ", &head.reason, "\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    encode_fields(&head.fields, out);
    if let Some(length) = head.length {
        encode_field("Content-Length", length.to_compact_string(), out);
    }
    if encoder == BodyEncoder::Chunked {
        encode_field("Transfer-Encoding", "chunked", out);
    }
    for (name, value) in more {
        encode_field(name, value, out);
    }
    out.extend_from_slice(b"\r\n");
}

//! This is the head of a response.

use compact_str::CompactString;
use http::{Method, StatusCode};

use super::{BadResponse, Fields, is, parse_decimal};

#[derive(Clone, Debug, PartialEq)]
pub struct ResponseHead {
    pub status: StatusCode,
    pub reason: CompactString,
    /// The fields hold a `Transfer-Encoding` only for codings other than `chunked`, such as `gzip`.
    pub fields: Fields,
    /// This is the stated length. A response to HEAD, or a 304, states that of a body which it does
    /// not have.
    pub length: Option<u64>,
}

impl ResponseHead {
    /// Takes the framing out of `fields`, by the rules of RFC 9112, 6.3.
    ///
    /// A length that is repeated becomes one. HTTP/1 clients bear with the repetition, but an HTTP/2
    /// client would reset the stream.
    pub fn new(status: StatusCode, reason: &str, mut fields: Fields) -> Result<Self, BadResponse> {
        let is_coded = fields.value("transfer-encoding").is_some();
        let length = if is_coded { None } else { stated_length(&fields)? };
        let codings = if is_coded { codings_besides_chunked(&fields)? } else { Vec::new() };
        fields.remove(&["content-length", "transfer-encoding"]);
        if !codings.is_empty() {
            fields.push("Transfer-Encoding", codings);
        }
        let may_state_length = !status.is_informational() && status != StatusCode::NO_CONTENT;
        Ok(Self {
            status,
            reason: reason.into(),
            fields,
            length: length.filter(|_| may_state_length),
        })
    }

    /// Makes the head of one of the gateway's own responses.
    pub fn of_status(status: StatusCode) -> Self {
        let reason = status.canonical_reason().unwrap_or_default().into();
        Self { status, reason, fields: Fields::default(), length: None }
    }

    /// Says whether another head follows this one.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    /// Says whether the rest of a request is still delivered if this response ends before it does.
    /// A server may accept an upload and go on reading it, but one that turns it down wants no more.
    pub fn wants_rest_of_request(&self) -> bool {
        self.status.is_success()
    }

    /// Says whether a body follows, if this answers a request of that method.
    pub fn has_body(&self, method: &Method) -> bool {
        !(self.status.is_informational()
            || matches!(self.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
            || method == Method::HEAD)
    }
}

fn stated_length(fields: &Fields) -> Result<Option<u64>, BadResponse> {
    let mut stated = None;
    for value in fields.values("content-length") {
        for item in value.split(|&byte| byte == b',') {
            let length = parse_decimal(item.trim_ascii());
            if length.is_none() || stated.is_some_and(|earlier| Some(earlier) != length) {
                return Err(BadResponse("an unclear length"));
            }
            stated = length;
        }
    }
    Ok(stated)
}

fn codings_besides_chunked(fields: &Fields) -> Result<Vec<u8>, BadResponse> {
    let mut codings: Vec<&[u8]> = fields.list("transfer-encoding").collect();
    codings.pop_if(|last| is(last, "chunked"));
    if codings.iter().any(|coding| is(coding, "chunked")) {
        return Err(BadResponse("chunks inside another coding"));
    }
    codings.retain(|coding| !is(coding, "identity"));
    Ok(codings.join(&b", "[..]))
}

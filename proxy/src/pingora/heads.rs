//! This converts heads to and from Pingora's types.

use bytes::Bytes;
use http::header::TE;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use pingora::http::{RequestHeader, ResponseHeader};

use crate::http1::connection_fields;
use crate::message::{BadResponse, BodyLength, Fields, RequestHead, ResponseHead};

/// The `http` crate refuses these in a path, or in a query. Bytes outside ASCII are escaped too.
const REFUSED_IN_PATH: &AsciiSet = &CONTROLS.add(b'<').add(b'>').add(b'`');
const REFUSED_IN_QUERY: &AsciiSet = &CONTROLS.add(b'<').add(b'>').add(b'"');

pub fn http1_request(request: &RequestHead, reuse: bool) -> pingora::Result<RequestHeader> {
    // The socket writes the real request line, since Pingora's type cannot hold every target.
    let mut header = with_fields(request, b"/")?;
    for (name, value) in connection_fields(request, reuse) {
        header.append_header(name, value.as_bytes())?;
    }
    Ok(header)
}

pub fn http2_request(request: &RequestHead) -> pingora::Result<RequestHeader> {
    let mut header = with_fields(request, &uri_target(&request.target))?;
    if let BodyLength::Exact(length) = request.body {
        header.append_header("content-length", length)?;
    }
    if request.accepts_trailers {
        header.append_header(TE, "trailers")?;
    }
    Ok(header)
}

fn with_fields(request: &RequestHead, target: &[u8]) -> pingora::Result<RequestHeader> {
    let count = request.fields.iter().count();
    let mut header = RequestHeader::build(request.method.clone(), target, Some(count + 2))?;
    for (name, value) in request.fields.iter() {
        header.append_header(Bytes::copy_from_slice(name), value)?;
    }
    Ok(header)
}

/// Returns the target as it is if HTTP/2's library can carry it, and otherwise percent-encoded.
fn uri_target(target: &[u8]) -> Vec<u8> {
    if http::uri::PathAndQuery::try_from(target).is_ok() {
        return target.into();
    }
    let (path, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
    let parts =
        percent_encode(path, REFUSED_IN_PATH).chain(percent_encode(query, REFUSED_IN_QUERY));
    parts.flat_map(str::bytes).collect()
}

pub fn response(header: &ResponseHeader) -> Result<ResponseHead, BadResponse> {
    let fields = if header.has_case() {
        let mut fields = Fields::default();
        for (name, value) in header.case_header_iter() {
            fields.push(name.as_slice(), value);
        }
        fields
    } else {
        Fields::from(&header.headers)
    };
    ResponseHead::new(header.status, header.get_reason_phrase().unwrap_or_default(), fields)
}

//! This converts heads to and from Pingora's types.

use bytes::Bytes;
use http::header::TE;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::{Error, ErrorType};

use crate::http1::connection_fields;
use crate::message::{BadResponse, BodyLength, Fields, RequestHead, ResponseHead};
use crate::relay::http2_target;

pub fn http1_request(request: &RequestHead, reuse: bool) -> pingora::Result<RequestHeader> {
    // The socket writes the real request line, since Pingora's type cannot hold every target.
    let mut header = with_fields(request, b"/")?;
    for (name, value) in connection_fields(request, reuse) {
        header.append_header(name, value.as_bytes())?;
    }
    Ok(header)
}

pub fn http2_request(request: &RequestHead) -> pingora::Result<RequestHeader> {
    let target =
        http2_target(&request.target).ok_or_else(|| Error::new(ErrorType::InvalidHTTPHeader))?;
    let mut header = with_fields(request, target.as_str().as_bytes())?;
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

//! This converts the heads of an exchange with an HTTP/2 instance to and from the `h2` crate's types.

use http::header::{CONTENT_LENGTH, HOST, TE};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Request, Uri, Version, response};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::message::{BadResponse, BodyLength, Fields, RequestHead, ResponseHead};

/// The `http` crate refuses these in a path, or in a query. Bytes outside ASCII are escaped too.
const REFUSED_IN_PATH: &AsciiSet = &CONTROLS.add(b'<').add(b'>').add(b'`');
const REFUSED_IN_QUERY: &AsciiSet = &CONTROLS.add(b'<').add(b'>').add(b'"');

/// Returns nothing for a request that HTTP/2 cannot carry, as one without a host.
pub fn encode_request(head: &RequestHead) -> Option<Request<()>> {
    let uri = Uri::builder()
        .scheme(Scheme::HTTP)
        .authority(head.authority())
        .path_and_query(http2_target(&head.target)?);
    let mut request = Request::new(());
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = uri.build().ok()?;
    *request.version_mut() = Version::HTTP_2;
    let headers = request.headers_mut();
    *headers = head.fields.to_header_map();
    headers.remove(HOST);
    if let BodyLength::Exact(length) = head.body {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    if head.accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    Some(request)
}

/// Returns the target as it is if HTTP/2's library can carry it, and otherwise percent-encoded.
pub fn http2_target(target: &[u8]) -> Option<PathAndQuery> {
    PathAndQuery::try_from(target).ok().or_else(|| {
        let (path, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
        let parts =
            percent_encode(path, REFUSED_IN_PATH).chain(percent_encode(query, REFUSED_IN_QUERY));
        String::from_iter(parts).try_into().ok()
    })
}

pub fn decode_response(head: &response::Parts) -> Result<ResponseHead, BadResponse> {
    let reason = head.status.canonical_reason().unwrap_or_default();
    ResponseHead::new(head.status, reason, Fields::from(&head.headers))
}

//! The rules of `headers`, applied to Pingora's heads, and what only those need.

use http::header::{CONNECTION, COOKIE, EXPECT, TE, TRAILER, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version};
use pingora::Result;
use pingora::http::{RequestHeader, ResponseHeader};

use crate::policy::context::RequestContext;
use crate::policy::headers::{self, ResponseFilter};
use crate::request::{Peer, of_absolute_target};

pub fn expects_continue(request: &RequestHeader) -> bool {
    request.version != Version::HTTP_10 && has(request, &EXPECT, "100-continue")
}

pub fn asks_for_websocket(request: &RequestHeader) -> bool {
    request.version == Version::HTTP_11 && has(request, &UPGRADE, "websocket")
}

pub fn prepare_request(
    request: &mut RequestHeader,
    original: &RequestHeader,
    passage: &RequestContext,
    peer: &Peer,
) -> Result<()> {
    // Many small servers would take an absolute target for a path.
    if let Some(target) = of_absolute_target(request) {
        let slash: &[u8] = if target.starts_with(b"/") { b"" } else { b"/" };
        request.set_raw_path(&[slash, target].concat())?;
    }
    // HTTP/2 sends each cookie as a header of its own; HTTP/1 allows one (RFC 9113, 8.2.3).
    if original.version == Version::HTTP_2 && request.version != Version::HTTP_2 {
        let cookies: Vec<&[u8]> =
            request.headers.get_all(COOKIE).iter().map(|it| it.as_bytes()).collect();
        if cookies.len() > 1 {
            request.insert_header(COOKIE, cookies.join(&b"; "[..]))?;
        }
    }
    // Pingora has dealt with these, and a WebSocket or gRPC needs what it has left of them.
    let is_pingoras = |name: &HeaderName| [CONNECTION, UPGRADE, TE, TRAILER].contains(name);
    for name in names(&request.headers, |it| {
        headers::stops_in_request(it.as_ref(), passage, peer) && !is_pingoras(it)
    }) {
        request.remove_header(&name);
    }
    let mut outcome = Ok(());
    headers::forward(original, passage, peer, |name, parts| {
        request
            .append_header(name, parts.concat())
            .err()
            .into_iter()
            .for_each(|it| outcome = Err(it));
    });
    outcome
}

pub fn prepare_response(
    response: &mut ResponseHeader,
    client: Version,
    passage: &RequestContext,
) -> Result<()> {
    if response.status != StatusCode::SWITCHING_PROTOCOLS {
        let filter = ResponseFilter::new(
            response.headers.get_all(CONNECTION).iter().map(HeaderValue::as_bytes),
            passage.door,
        );
        for name in names(&response.headers, |it| filter.stops(it.as_ref())) {
            response.remove_header(&name);
        }
        // HTTP/1.0 has no chunks; closing the connection ends the body instead.
        if client == Version::HTTP_10 {
            response.remove_header(&TRANSFER_ENCODING);
        }
        response.set_version(Version::HTTP_11);
    }
    response.remove_header(headers::REQUEST_ID);
    let mut outcome = Ok(());
    headers::report(passage, |name, value| {
        response.append_header(name, value).err().into_iter().for_each(|it| outcome = Err(it));
    });
    outcome
}

fn has(request: &RequestHeader, name: &HeaderName, value: &str) -> bool {
    request.headers.get(name).is_some_and(|it| headers::is(it.as_bytes(), value))
}

fn names(headers: &HeaderMap, is_wanted: impl Fn(&HeaderName) -> bool) -> Vec<HeaderName> {
    headers.keys().filter(|it| is_wanted(it)).cloned().collect()
}

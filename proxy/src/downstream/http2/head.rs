//! This converts heads from and to the `h2` crate's types.

use http::header::{CONTENT_LENGTH, COOKIE, DATE, HOST};
use http::request::Parts;
use http::{Response, Version};
use pingora::protocols::http::date::get_cached_date;

use crate::message::{BodyLength, Fields, Malformed, RequestHead, ResponseHead, parse_decimal};

/// `has_ended` says that the stream has ended with its head.
pub fn decode_request(parts: Parts, has_ended: bool) -> Result<RequestHead, Malformed> {
    let Parts { method, uri, mut headers, .. } = parts;
    // HTTP/2 may send each cookie as a header of its own, but HTTP/1 allows one (RFC 9113, 8.2.3).
    let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(AsRef::as_ref).collect();
    let joined_cookies = (cookies.len() > 1).then(|| cookies.join(&b"; "[..]));
    if joined_cookies.is_some() {
        headers.remove(COOKIE);
    }
    let mut fields = Fields::from(&headers);
    if let Some(cookies) = joined_cookies {
        fields.push(COOKIE, cookies);
    }
    match (uri.authority(), headers.get(HOST)) {
        (Some(authority), None) => fields.push("Host", authority.as_str()),
        (Some(authority), Some(host))
            if !host.as_bytes().eq_ignore_ascii_case(authority.as_str().as_bytes()) =>
        {
            return Err(Malformed::HostMismatch);
        }
        (None, None) => return Err(Malformed::Host),
        (_, Some(_)) => {}
    }
    // The `h2` crate has checked that all stated lengths agree, and holds the stream to them.
    let body = match headers.get(CONTENT_LENGTH) {
        Some(length) => {
            BodyLength::Exact(parse_decimal(length.as_bytes()).ok_or(Malformed::Length)?)
        }
        None if has_ended => BodyLength::None,
        None => BodyLength::Unknown,
    };
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    RequestHead::new(method, target.into(), Version::HTTP_2, fields, body)
}

pub fn encode_response(head: &ResponseHead) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = head.status;
    let headers = response.headers_mut();
    *headers = head.fields.to_header_map();
    if let Some(length) = head.length {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    if !head.is_interim() {
        headers.insert(DATE, get_cached_date());
    }
    response
}

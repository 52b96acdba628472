//! A request as it goes to an instance.

use std::time::Duration;

use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::policy::headers::{self, is};
use crate::request::{Peer, Request};

/// For what the gateway adds to a head.
const SPARE_BYTES: usize = 256;

pub struct Outgoing {
    pub wire: Vec<u8>,
    /// The method is HEAD.
    pub wants_no_body: bool,
    /// From the service's policy, as it was when the request came.
    pub timeout: Option<Duration>,
    pub reuse_for: Duration,
}

/// Whether there is nothing in a head that needs `ProxyHttp`'s judgement. Its framing is the caller's to check.
pub fn is_plain(request: &impl Request) -> bool {
    let is_usual = |byte: &u8| {
        byte.is_ascii_graphic() && !matches!(byte, b'"' | b'#' | b'<' | b'>' | b'`' | b'\\')
    };
    let is_special = |(name, value): (&[u8], &[u8])| {
        is(name, "expect")
            || is(name, "upgrade")
            || (is(name, "connection") && !is(value, "keep-alive") && !is(value, "close"))
    };
    request.target().starts_with(b"/")
        && request.target().iter().all(is_usual)
        && headers::is_plain_host(request.authority())
        && request.method() != "CONNECT"
        && !request.fields().any(is_special)
}

impl Outgoing {
    /// The error is what to answer instead. `size` is about that of the whole request. HTTP/2 sends each
    /// cookie as a header of its own, and HTTP/1 allows one (RFC 9113, 8.2.3).
    pub fn admit(
        passage: &mut RequestContext,
        request: &impl Request,
        peer: &Peer,
        body: &[u8],
        size: usize,
        join_cookies: bool,
    ) -> Result<Self, Answer> {
        let view = passage.admit(request, peer)?.permit.service().view();
        let policy = &view.snapshot.policy;
        let mut wire = Vec::with_capacity(size + SPARE_BYTES);
        let mut write = |parts: &[&[u8]]| parts.iter().for_each(|it| wire.extend_from_slice(it));
        write(&[
            request.method().as_bytes(),
            b" ",
            request.target(),
            b" HTTP/1.1\r\nHost: ",
            request.authority(),
        ]);
        for (name, value) in request.fields() {
            if !(is(name, "host")
                || headers::stops_in_request(name, passage, peer)
                || (join_cookies && is(name, "cookie")))
            {
                write(&[b"\r\n", name, b": ", value]);
            }
        }
        if join_cookies {
            let before = std::iter::once(&b"\r\nCookie: "[..]).chain(std::iter::repeat(&b"; "[..]));
            request
                .values("cookie")
                .zip(before)
                .for_each(|(cookie, before)| write(&[before, cookie]));
        }
        headers::forward(request, passage, peer, |name, value| {
            write(&[b"\r\n", name.as_bytes(), b": "]);
            write(value);
        });
        if policy.upstream_idle.is_zero() {
            write(&[b"\r\nConnection: close"]);
        }
        write(&[b"\r\n\r\n", body]);
        Ok(Self {
            wire,
            wants_no_body: request.method() == "HEAD",
            timeout: policy.request_timeout,
            reuse_for: policy.upstream_idle,
        })
    }
}

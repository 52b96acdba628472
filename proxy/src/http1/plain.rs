//! An HTTP/1.1 client on the lane.

use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll};

use bytes::Buf;
use http::StatusCode;
use httparse::Header;
use pingora::protocols::http::date::get_cached_date;
use tokio::io::AsyncWriteExt;

use super::client::Client;
use super::head::MAX_HEADERS;
use crate::lane::{self, Ending, Front, Outgoing};
use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::policy::gateway::Gateway;
use crate::policy::headers::is;
use crate::request::{Peer, Request};

/// How far past a held request its client is read, to see it leave.
const READ_AHEAD: usize = 64 * 1024;
const USUAL_HEAD_BYTES: usize = 512;

struct Parsed<'a> {
    method: &'a str,
    target: &'a [u8],
    host: &'a [u8],
    headers: &'a [Header<'a>],
}

impl Request for Parsed<'_> {
    fn method(&self) -> &str {
        self.method
    }

    fn authority(&self) -> &[u8] {
        self.host
    }

    fn target(&self) -> &[u8] {
        self.target
    }

    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers.iter().map(|it| (it.name.as_bytes(), it.value))
    }
}

pub struct Plain<'a> {
    client: &'a mut Client,
    gateway: &'a Gateway,
    /// Of the request, while it is still among the client's unread bytes.
    length: usize,
    wants_no_body: bool,
    pub keeps_alive: bool,
    pub ending: Ending,
    /// What goes before the next piece of the body.
    head: Vec<u8>,
}

impl<'a> Plain<'a> {
    /// Admits the request that is the first `length` unread bytes; `None` if it is not one for the lane.
    pub fn admit(
        client: &'a mut Client,
        length: usize,
        passage: &mut RequestContext,
        peer: &Peer,
    ) -> Option<(Self, Result<Outgoing, Answer>)> {
        let (mut headers, mut parsed) =
            ([MaybeUninit::uninit(); MAX_HEADERS], httparse::Request::new(&mut []));
        let bytes = client.unread.get(..length)?;
        let httparse::Status::Complete(head) =
            parsed.parse_with_uninit_headers(bytes, &mut headers).ok()?
        else {
            return None;
        };
        let hostless = Parsed {
            method: parsed.method?,
            target: parsed.path?.as_bytes(),
            host: b"",
            headers: parsed.headers,
        };
        let request = Parsed { host: hostless.only_value("host")?, ..hostless };
        if !lane::is_plain(&request) {
            return None;
        }
        let outgoing = Outgoing::admit(passage, &request, peer, &bytes[head..], length, false);
        let keeps_alive = !request.values("connection").any(|it| is(it, "close"));
        let (wants_no_body, ending) = (request.method == "HEAD", Ending::WithHead);
        Some((
            Self {
                client,
                gateway: passage.gateway,
                length,
                wants_no_body,
                keeps_alive,
                ending,
                head: Vec::new(),
            },
            outgoing,
        ))
    }
}

impl Front for Plain<'_> {
    fn poll_departure(&mut self, cx: &mut Context<'_>, is_held: bool) -> Poll<()> {
        match is_held {
            true => self.client.poll_end(cx, self.length + READ_AHEAD).map(drop),
            false => self.client.poll_departure(cx).map(drop),
        }
    }

    fn commit(&mut self) {
        self.client.discard(std::mem::take(&mut self.length));
    }

    fn begin(&mut self, status: u16, reason: Option<&str>) {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        let reason = reason.or(status.canonical_reason()).unwrap_or_default();
        self.head.clear();
        self.head.reserve(USUAL_HEAD_BYTES);
        ["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"]
            .iter()
            .for_each(|it| self.head.extend_from_slice(it.as_bytes()));
    }

    fn add(&mut self, name: &[u8], value: &[u8]) {
        [name, b": ", value, b"\r\n"].iter().for_each(|it| self.head.extend_from_slice(it));
    }

    fn end_head(&mut self, ending: Ending) {
        self.ending = ending;
        if ending == (Ending::Chunks { announce: true }) {
            self.add(b"Transfer-Encoding", b"chunked");
        }
        if ending != Ending::WithHead {
            self.keeps_alive &=
                !matches!(ending, Ending::Close | Ending::Stated { then_close: true })
                    && !self.gateway.is_draining();
            self.add(b"Date", get_cached_date().as_bytes());
            self.add(b"Connection", if self.keeps_alive { b"keep-alive" } else { b"close" });
        }
        self.head.extend_from_slice(b"\r\n");
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        (!self.client.is_encrypted).then(|| self.client.socket())
    }

    async fn send(&mut self, data: &[u8], is_last: bool) -> io::Result<()> {
        let data = if self.wants_no_body { &[] } else { data };
        let mut tail: &[u8] = b"";
        if matches!(self.ending, Ending::Chunks { .. }) {
            tail = if is_last { b"\r\n0\r\n\r\n" } else { b"\r\n" };
            match data.len() {
                0 => tail = &tail[2..],
                length => write!(self.head, "{length:X}\r\n")?,
            }
        }
        if is_last && !self.keeps_alive {
            self.client.hold_back_until_close();
        }
        let stream = &mut self.client.stream;
        stream.write_all_buf(&mut Buf::chain(&self.head[..], data).chain(tail)).await?;
        self.head.clear();
        stream.flush().await
    }
}

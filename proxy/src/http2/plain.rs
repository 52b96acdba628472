//! An HTTP/2 stream on the lane.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderName, HeaderValue};
use pingora::http::ResponseHeader;
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::HttpSession;

use crate::lane::{self, Ending, Front, Outgoing};
use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::request::{Peer, Request};

const USUAL_HEAD_BYTES: usize = 512;
const USUAL_HEADERS: usize = 8;

pub struct Plain<'a> {
    stream: &'a mut HttpSession,
    wants_no_body: bool,
    /// `None` for an interim one, which Pingora would not send either.
    head: Option<Box<ResponseHeader>>,
    is_final: bool,
}

impl<'a> Plain<'a> {
    /// `None` if the request is not one for the lane, as none with a body is.
    pub fn admit(
        stream: &'a mut ServerSession,
        passage: &mut RequestContext,
        peer: &Peer,
    ) -> Option<(Self, Result<Outgoing, Answer>)> {
        let ServerSession::H2(stream) = stream else { return None };
        let request = stream.req_header();
        if !stream.is_body_empty() || request.headers.contains_key(HOST) || !lane::is_plain(request)
        {
            return None;
        }
        let outgoing = Outgoing::admit(passage, request, peer, &[], USUAL_HEAD_BYTES, true);
        Some((
            Self { wants_no_body: request.method() == "HEAD", stream, head: None, is_final: false },
            outgoing,
        ))
    }
}

impl Front for Plain<'_> {
    fn poll_departure(&mut self, cx: &mut Context<'_>, _: bool) -> Poll<()> {
        pin!(self.stream.idle()).poll(cx).map(drop)
    }

    fn commit(&mut self) {}

    fn begin(&mut self, status: u16, _: Option<&str>) {
        self.is_final = status >= 200;
        self.head = ResponseHeader::build_no_case(status, Some(USUAL_HEADERS))
            .ok()
            .filter(|_| self.is_final)
            .map(Box::new);
    }

    fn add(&mut self, name: &[u8], value: &[u8]) {
        if let (Some(head), Ok(name), Ok(value)) =
            (&mut self.head, HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
        {
            // It fails only past 32,768 headers.
            let _ = head.append_header(name, value);
        }
    }

    fn end_head(&mut self, _: Ending) {}

    async fn send(&mut self, data: &[u8], is_last: bool) -> io::Result<()> {
        let data = if self.wants_no_body { &[] } else { data };
        let mut is_ended = false;
        if let Some(head) = self.head.take() {
            is_ended = is_last && data.is_empty();
            self.stream.write_response_header(head, is_ended).map_err(io::Error::other)?;
        }
        if self.is_final && !is_ended && (is_last || !data.is_empty()) {
            self.stream
                .write_body(Bytes::copy_from_slice(data), is_last)
                .await
                .map_err(io::Error::other)?;
        }
        Ok(())
    }
}

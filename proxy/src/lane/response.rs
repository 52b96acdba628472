//! An instance's response head, read as leniently as Pingora reads it.

use std::mem::MaybeUninit;

use httparse::{Header, ParserConfig, Status};

use super::{Ending, Front};
use crate::http1::{Framing, may_end_head};
use crate::policy::context::RequestContext;
use crate::policy::headers::{self, ResponseFilter, is};

/// Pingora's.
const MAX_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 256;

pub struct Head {
    pub length: usize,
    pub status: u16,
    /// `None` if the body ends with the connection.
    pub framing: Option<Framing>,
    pub keeps_alive: bool,
}

pub struct Garbled(pub &'static str);

impl Head {
    /// Gives `front` the head at the start of `bytes`, if it is all there. The first `seen` bytes are
    /// known not to hold it.
    pub fn pass_on(
        bytes: &[u8],
        seen: usize,
        wants_no_body: bool,
        passage: &RequestContext,
        front: &mut impl Front,
    ) -> Result<Option<Self>, Garbled> {
        let (mut headers, mut response) =
            ([MaybeUninit::uninit(); MAX_HEADERS], httparse::Response::new(&mut []));
        let mut parser = ParserConfig::default();
        parser
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true);
        let parsed = may_end_head(bytes, seen)
            .then(|| parser.parse_response_with_uninit_headers(&mut response, bytes, &mut headers));
        let (length, status) = match (parsed.unwrap_or(Ok(Status::Partial)), response.code) {
            (Ok(Status::Partial), _) if bytes.len() < MAX_BYTES => return Ok(None),
            (Ok(Status::Complete(length)), Some(status @ (100 | 102..))) => (length, status),
            _ => return Err(Garbled("a malformed head")),
        };
        let fields = Fields(response.headers);
        let has_coding = fields.values("transfer-encoding").next().is_some();
        let (framing, ending) = match status {
            ..200 => (Some(Framing::Length(0)), Ending::WithHead),
            _ => fields.framing(has_coding, wants_no_body || matches!(status, 204 | 304))?,
        };

        front.begin(status, response.reason);
        let filter = ResponseFilter::new(fields.values("connection"), passage.door);
        let is_left_out = |name: &[u8]| {
            (has_coding && is(name, "content-length"))
                || (status >= 200 && (filter.stops(name) || is(name, "date")))
        };
        for Header { name, value } in fields.0.iter().filter(|it| !is_left_out(it.name.as_bytes()))
        {
            match value.contains(&b'\n') {
                true => front.add(name.as_bytes(), &unfolded(value)),
                false => front.add(name.as_bytes(), value),
            }
        }
        if status >= 200 {
            headers::report(passage, |name, value| front.add(name.as_bytes(), value.as_bytes()));
        }
        front.end_head(ending);

        let says = |word| headers::tokens(fields.values("connection")).any(|it| is(it, word));
        let may_last = response.version == Some(1) || (says("keep-alive") && !has_coding);
        Ok(Some(Self {
            length,
            status,
            framing,
            keeps_alive: may_last && framing.is_some() && !says("close"),
        }))
    }
}

struct Fields<'a>(&'a [Header<'a>]);

impl Fields<'_> {
    fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value)
    }

    /// RFC 9112, 6.3.
    fn framing(
        &self,
        has_coding: bool,
        is_bodiless: bool,
    ) -> Result<(Option<Framing>, Ending), Garbled> {
        let mut lengths = headers::tokens(self.values("content-length"))
            .filter(|_| !has_coding)
            .map(headers::number);
        let length = lengths.next().map(|first| first.filter(|_| lengths.all(|it| it == first)));
        let length = length.map(|it| it.ok_or(Garbled("an unclear length"))).transpose()?;
        let is_chunked = || {
            headers::tokens(self.values("transfer-encoding"))
                .last()
                .is_some_and(|it| is(it, "chunked"))
        };
        Ok(match if is_bodiless { Some(0) } else { length } {
            Some(length) => (Some(Framing::Length(length)), Ending::Stated { then_close: false }),
            None if !has_coding => (None, Ending::Chunks { announce: true }),
            None if is_chunked() => {
                (Some(Framing::Chunked(Default::default())), Ending::Chunks { announce: false })
            }
            None => (None, Ending::Close),
        })
    }
}

fn unfolded(value: &[u8]) -> Vec<u8> {
    let lines =
        value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|it| !it.is_empty());
    lines.collect::<Vec<_>>().join(&b' ')
}

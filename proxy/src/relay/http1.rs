//! This speaks HTTP/1 to an instance.

use std::io;
use std::task::{Context, Poll, ready};

use http::Method;

use super::{Upstream, UpstreamError};
use crate::http1::{BodyEncoder, ResponseDecoder, encode_request};
use crate::message::{BadResponse, Piece, RequestHead, ResponseHead};
use crate::transport::{BodyStream, ReadError, Wire};

pub struct Http1Instance {
    wire: Wire,
    method: Method,
    decoder: ResponseDecoder,
    keeps_alive: bool,
}

impl Http1Instance {
    /// Without `reuse`, the instance is asked to close the connection after its response.
    pub fn new(mut wire: Wire, request: &RequestHead, reuse: bool) -> Self {
        encode_request(request, reuse, wire.outbox());
        wire.encoder = BodyEncoder::of_request(request.body);
        let method = request.method.clone();
        Self { wire, method, decoder: ResponseDecoder::default(), keeps_alive: false }
    }
}

impl BodyStream for Http1Instance {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        self.wire.poll_read(cx)
    }

    fn write(&mut self, piece: Piece) {
        self.wire.write(piece);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.wire.poll_flush(cx)
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        Some(&mut self.wire)
    }
}

impl Upstream for Http1Instance {
    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, UpstreamError>> {
        loop {
            let decoded = self.decoder.decode(&mut self.wire.unread, &self.method);
            if let Some(response) = decoded.map_err(UpstreamError::BadResponse)? {
                self.wire.decoder = response.body;
                self.keeps_alive = response.keeps_alive;
                return Poll::Ready(Ok(response.head));
            }
            if !matches!(ready!(self.wire.poll_fill(cx, usize::MAX)), Ok(1..)) {
                return Poll::Ready(Err(UpstreamError::BadResponse(BadResponse("no answer"))));
            }
        }
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.wire.poll_fill(cx, 1).map(|_| self.keeps_alive = false)
    }

    fn may_return_request(&self) -> bool {
        false
    }

    fn keeps_alive(&self) -> bool {
        self.keeps_alive
    }

    fn into_wire(self) -> Option<Wire> {
        Some(self.wire)
    }
}

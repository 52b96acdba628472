//! This is the connection to an HTTP/1 instance, as Pingora sees it.
//!
//! Pingora reads nothing from a socket while it waits to write to it, which would deadlock any echo
//! once the buffers are full. So here a write never waits: it is queued, and the exchange offers no
//! more of the body until that has gone. In turn nothing is read while the client has yet to take
//! what was read before.

use std::fmt;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::Buf;
use http::StatusCode;
use pingora::connectors::L4Connect;
use pingora::protocols::l4::socket::SocketAddr;
use pingora::protocols::l4::stream::Stream;
use pingora::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::channel::SharedChannel;
use crate::http1::{HeadScanner, request_line};
use crate::message::{RequestHead, ResponseHead};
use crate::transport::{BodyStream, Wire};

/// Pingora queues up to ten reads, so they are kept smaller than the relay's.
const READ_BYTES: usize = 16 * 1024;

pub struct Http1Connection {
    pub wire: Wire,
    /// Pingora has found that the connection could carry another request.
    pub is_reusable: bool,
    /// This is written in the place of Pingora's own.
    request_line: Option<Vec<u8>>,
    /// This is there while the next head may be a 101.
    upgrade: Option<UpgradeState>,
    has_write_failed: bool,
}

/// The bytes after a 101 belong to the tunnel, so Pingora is given one head at a time and no more.
enum UpgradeState {
    /// The scanner looks through a copy of what Pingora has been given of the head.
    Reading(HeadScanner, Vec<u8>),
    Paused,
}

impl UpgradeState {
    fn reading() -> Self {
        Self::Reading(HeadScanner::default(), Vec::new())
    }
}

impl Http1Connection {
    pub fn new(wire: Wire, request: &RequestHead) -> Self {
        Self {
            wire,
            is_reusable: false,
            request_line: Some(request_line(request).concat()),
            upgrade: request.upgrade.is_some().then(UpgradeState::reading),
            has_write_failed: false,
        }
    }

    /// The exchange has taken this head.
    pub fn note_head(&mut self, head: &ResponseHead) {
        if self.upgrade.is_some() && head.status != StatusCode::SWITCHING_PROTOCOLS {
            self.upgrade = head.is_interim().then(UpgradeState::reading);
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_write_failed {
            self.has_write_failed = ready!(self.wire.poll_flush(cx)).is_err();
        }
        Poll::Ready(if self.has_write_failed { Err(ErrorKind::BrokenPipe.into()) } else { Ok(()) })
    }

    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.wire.poll_fill(cx, 1).map(|_| self.is_reusable = false)
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if matches!(self.upgrade, Some(UpgradeState::Paused)) {
            return Poll::Pending;
        }
        if self.wire.unread.is_empty() {
            ready!(self.wire.poll_fill(cx, READ_BYTES))?;
        }
        let unread = &mut self.wire.unread;
        let mut count = unread.len().min(buffer.remaining());
        if let Some(UpgradeState::Reading(scanner, head)) = &mut self.upgrade {
            head.extend_from_slice(&unread[..count]);
            if let Some(end) = scanner.find_end(head) {
                count -= head.len() - end;
                self.upgrade = Some(UpgradeState::Paused);
            }
        }
        buffer.put_slice(&unread[..count]);
        unread.advance(count);
        Poll::Ready(Ok(()))
    }

    fn write(&mut self, mut bytes: &[u8]) {
        // Pingora writes the whole head at once.
        if let Some(line) = self.request_line.take() {
            self.wire.outbox().extend_from_slice(&line);
            bytes = &bytes[memchr::memchr(b'\n', bytes).map_or(0, |newline| newline + 1)..];
        }
        self.wire.outbox().extend_from_slice(bytes);
    }
}

/// This is both the way to connect, and the socket that comes of that.
#[derive(Clone)]
pub struct ChannelSocket(pub SharedChannel);

#[async_trait]
impl L4Connect for ChannelSocket {
    async fn connect(&self, _: &SocketAddr) -> pingora::Result<Stream> {
        Ok(VirtualSocketStream::new(Box::new(self.clone())).into())
    }
}

impl AsyncRead for ChannelSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut channel = self.0.lock();
        let has_ended = channel.has_response_ended;
        let is_held_back = channel.has_untaken_response();
        let connection = channel.connection.as_mut().ok_or(ErrorKind::NotConnected)?;
        if has_ended {
            // Pingora reads after a response only to check a connection that it would pool. It is
            // told that this one is closed, since the instance's own pool takes it.
            connection.is_reusable = true;
            return Poll::Ready(Ok(()));
        }
        if is_held_back { Poll::Pending } else { connection.poll_read(cx, buffer) }
    }
}

impl AsyncWrite for ChannelSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().connection.as_mut().ok_or(ErrorKind::NotConnected)?.write(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Closing is left to the exchange.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl VirtualSocket for ChannelSocket {
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for ChannelSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ChannelSocket")
    }
}

//! This is an HTTP/1 connection, to a client or an instance: a socket with the codec on it.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use rustix::net::SendFlags;
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;

use super::pipe::Pipe;
use super::socket::MAX_READ_BYTES;
use super::{BodyStream, ReadError, Socket};
use crate::http1::{BodyDecoder, BodyEncoder};
use crate::message::Piece;

/// For the rest of a body that is shorter, a pipe saves nothing.
const MIN_SPLICE_BYTES: u64 = 32 * 1024;

pub struct Wire {
    pub socket: Socket,
    /// These bytes have been read from the socket and not yet decoded.
    pub unread: BytesMut,
    pub decoder: BodyDecoder,
    pub encoder: BodyEncoder,
    unsent: Unsent,
}

/// This is what is queued for the socket, in the order in which it goes.
#[derive(Default)]
struct Unsent {
    /// This holds heads, framing and short content.
    before: BytesMut,
    content: Bytes,
    after: BytesMut,
    pipe: Option<Pipe>,
    /// Something has been queued since the last flush that was completed.
    needs_flush: bool,
    needs_shutdown: bool,
    precedes_close: bool,
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            unread: BytesMut::new(),
            decoder: BodyDecoder::Length(0),
            encoder: BodyEncoder::Length,
            unsent: Unsent::default(),
        }
    }

    /// Reads up to `most` more bytes into `unread`, and says how many: 0 at the end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<usize>> {
        let bytes = ready!(self.socket.poll_bytes(cx, most))?;
        let count = bytes.len();
        if self.unread.is_empty() {
            self.unread = bytes;
        } else {
            self.unread.extend_from_slice(&bytes);
        }
        Poll::Ready(Ok(count))
    }

    /// Returns the buffer in which a head, or other bytes that need no framing, are queued.
    pub fn outbox(&mut self) -> &mut BytesMut {
        self.unsent.needs_flush = true;
        &mut self.unsent.before
    }

    /// The connection will be closed as soon as what is queued has been sent, so the two may leave in one packet.
    pub fn note_close_follows(&mut self) {
        self.unsent.precedes_close = true;
    }

    /// From here on, bytes [pass](Self::poll_pass_to) as they are until their sender closes.
    pub fn become_tunnel(&mut self) {
        self.socket.unwrap_client();
        self.decoder = BodyDecoder::UntilClose;
        self.encoder = BodyEncoder::UntilClose;
    }

    /// Sends a tunnel's next bytes straight on to `sink`, which has been flushed, and queues there
    /// what it does not take at once. Says how many there were: 0 at the end of the stream.
    /// `inspect` sees them once they are on their way.
    #[inline]
    pub fn poll_pass_to(
        &mut self,
        sink: &mut Self,
        mut inspect: impl FnMut(&[u8]),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        let mut pass = |bytes: &mut BytesMut| {
            // If sending fails, it does so again when the queue is flushed.
            let sent = sink.socket.try_send(bytes).and_then(Result::ok).unwrap_or(0);
            if sent < bytes.len() {
                sink.outbox().extend_from_slice(&bytes[sent..]);
            }
            inspect(bytes);
            bytes.len()
        };
        if self.unread.is_empty() {
            self.socket.poll_lend(cx, MAX_READ_BYTES, pass)
        } else {
            Poll::Ready(Ok(pass(&mut std::mem::take(&mut self.unread))))
        }
    }

    /// Says whether much of the body is still to come, and can pass to `sink` unchanged.
    pub fn can_splice_to(&self, sink: &Self) -> bool {
        let least = self.unread.len() as u64 + MIN_SPLICE_BYTES;
        matches!(self.decoder, BodyDecoder::Length(left) if left >= least)
            && sink.encoder == BodyEncoder::Length
            && !self.socket.is_encrypted()
            && !sink.socket.is_encrypted()
    }

    /// Has the kernel queue more of such a body on `sink`. Returns the piece that was read before that and so goes
    /// first, with the length of both. Returns nothing if the body must be read in the ordinary way just now.
    pub fn splice_to(&mut self, sink: &mut Self) -> Option<(Piece, usize)> {
        let BodyDecoder::Length(left) = &mut self.decoder else { return None };
        let in_socket = left.checked_sub(self.unread.len() as u64)?;
        let length = self.unread.len() + sink.queue_from(&self.socket, in_socket)?;
        *left -= length as u64;
        Some((Piece::new(std::mem::take(&mut self.unread).freeze(), *left == 0), length))
    }

    /// Does the same for a tunnel between two plain sockets.
    pub fn splice_tunnel_to(&mut self, sink: &mut Self) -> Option<usize> {
        sink.queue_from(&self.socket, u64::MAX)
    }

    fn queue_from(&mut self, source: &Socket, most: u64) -> Option<usize> {
        let pipe = self.unsent.pipe.insert(Pipe::fill_from(source.as_fd(), most)?);
        self.unsent.needs_flush = true;
        Some(pipe.length())
    }

    /// Returns a client's socket that has just been accepted, with the unread bytes back in it for TLS to read.
    pub fn rewind(mut self) -> Socket {
        if let Socket::Accepted(stream) = &mut self.socket {
            stream.rewind(&self.unread);
        }
        self.socket
    }

    /// Frees the buffers, with whatever is in them.
    pub fn into_socket(self) -> Socket {
        self.socket
    }

    /// Returns the connection to an instance, unless that has sent more than it was asked for.
    pub fn into_reusable(self) -> Option<TcpStream> {
        match self.socket {
            Socket::Tcp(stream) if self.unread.is_empty() => Some(stream),
            _ => None,
        }
    }

    /// Sends what is queued in memory.
    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Unsent { before, content, after, pipe, precedes_close, .. } = &mut self.unsent;
        // These bytes can share a packet with what follows at once.
        let is_followed = *precedes_close || pipe.is_some();
        let flags = if is_followed { SendFlags::MORE } else { SendFlags::empty() };
        while !(before.is_empty() && content.is_empty() && after.is_empty()) {
            let is_in_one_part = content.is_empty() && after.is_empty();
            let sent = is_in_one_part.then(|| self.socket.try_send_with(before, flags));
            let written = match sent.flatten() {
                Some(written) => written,
                None => {
                    let parts = [&before[..], content, after].map(IoSlice::new);
                    ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, &parts))
                }
            };
            match written? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count if count == before.len() => before.clear(),
                count => Buf::chain(&mut *before, &mut *content).chain(&mut *after).advance(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Sends all that is queued, and frees its buffers.
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_send(cx))?;
            let Some(mut pipe) = self.unsent.pipe.take() else { break };
            match pipe.drain_into(self.socket.as_fd()) {
                // Only an ordinary write can ask to be woken when the socket has room again.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.unsent.content = pipe.read_some()?;
                }
                outcome => outcome?,
            }
            self.unsent.pipe = pipe.unless_empty();
        }
        // TLS may hold bytes back until it is flushed.
        if self.socket.is_encrypted() {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
        }
        if self.unsent.needs_shutdown {
            ready!(Pin::new(&mut self.socket).poll_shutdown(cx))?;
        }
        self.unsent = Unsent::default();
        Poll::Ready(Ok(()))
    }
}

impl BodyStream for Wire {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, ReadError>> {
        loop {
            if let Some(piece) =
                self.decoder.decode(&mut self.unread).map_err(ReadError::Malformed)?
            {
                return Poll::Ready(Ok(piece));
            }
            // A read that is cut short tells Tokio that the socket is empty, hence the one byte more.
            let most = match self.decoder {
                BodyDecoder::Length(left) => left.min(MAX_READ_BYTES as u64) as usize + 1,
                _ => MAX_READ_BYTES,
            };
            if ready!(self.poll_fill(cx, most)).or(Err(ReadError::Broken))? == 0 {
                return Poll::Ready(self.decoder.decode_close().map_err(ReadError::Malformed));
            }
        }
    }

    fn write(&mut self, piece: Piece) {
        let Unsent { before, content, after, needs_flush, needs_shutdown, .. } = &mut self.unsent;
        *needs_flush = true;
        *needs_shutdown = piece.is_last && self.encoder == BodyEncoder::UntilClose;
        *content = self.encoder.encode(piece, before, after);
    }

    #[inline]
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent.needs_flush { self.poll_drain(cx) } else { Poll::Ready(Ok(())) }
    }

    fn wire(&mut self) -> Option<&mut Wire> {
        Some(self)
    }
}

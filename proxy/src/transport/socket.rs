//! This is a connection to a client or an instance, with or without TLS.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, BytesMut};
use pingora::protocols::l4::stream::Stream;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use tokio_util::io::poll_read_buf;

/// This is the most that one read takes, and so the most that one direction of a request holds.
pub const MAX_READ_BYTES: usize = 64 * 1024;
/// A shorter read is copied out of the thread's buffer, so that it does not keep all of that alive.
const HAND_OVER_BYTES: usize = 16 * 1024;

thread_local! {
    /// Bytes nearly always leave in the poll in which they came. So a thread's connections take turns
    /// with one buffer, which stays in the processor's cache, and a quiet connection needs none.
    static READ_BUFFER: RefCell<BytesMut> = RefCell::new(BytesMut::new());
}

pub enum Socket {
    /// Pingora has accepted this connection.
    Accepted(Box<Stream>),
    Tls(Box<TlsStream<Self>>),
    /// This is a connection to an instance, or a client's that has been [unwrapped](Self::unwrap_client).
    Tcp(TcpStream),
}

impl Socket {
    pub fn is_encrypted(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// Takes a client's connection out of Pingora's wrapper, if a descriptor can be spared for a moment. The wrapper
    /// times every read and takes 800 bytes, so this pays for a connection that lasts beyond one request.
    pub fn unwrap_client(&mut self) {
        match self {
            Self::Accepted(_) => {
                let duplicate = self.as_fd().try_clone_to_owned();
                if let Ok(stream) = duplicate.and_then(|owned| TcpStream::from_std(owned.into())) {
                    *self = Self::Tcp(stream);
                }
            }
            Self::Tls(stream) => stream.get_mut().0.unwrap_client(),
            Self::Tcp(_) => {}
        }
    }

    /// Reads up to `most` bytes. None at all means that the peer has closed its sending side.
    pub fn poll_bytes(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<BytesMut>> {
        self.poll_lend(cx, most, |bytes| match bytes.len() {
            HAND_OVER_BYTES.. => bytes.split(),
            _ => BytesMut::from(&bytes[..]),
        })
    }

    /// Reads as [`Self::poll_bytes`] does, but only lends the bytes to `consume`.
    #[inline]
    pub fn poll_lend<T>(
        &mut self,
        cx: &mut Context<'_>,
        most: usize,
        consume: impl FnOnce(&mut BytesMut) -> T,
    ) -> Poll<io::Result<T>> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            buffer.clear();
            buffer.reserve(MAX_READ_BYTES);
            let mut room = (&mut *buffer).limit(most.min(MAX_READ_BYTES));
            match ready!(poll_read_buf(Pin::new(self), cx, &mut room)) {
                // Many clients close without TLS's own notice. HTTP's framing shows what is missing.
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => Poll::Ready(Err(error)),
                _ => Poll::Ready(Ok(consume(buffer))),
            }
        })
    }

    /// Hands the kernel what it takes at once, or returns nothing if an ordinary write is needed.
    /// A socket nearly always has room, and asking Tokio first costs a few percent of a request.
    #[inline]
    pub fn try_send(&self, bytes: &[u8]) -> Option<io::Result<usize>> {
        self.try_send_with(bytes, SendFlags::empty())
    }

    #[inline]
    pub(super) fn try_send_with(
        &self,
        bytes: &[u8],
        flags: SendFlags,
    ) -> Option<io::Result<usize>> {
        if self.is_encrypted() {
            return None;
        }
        match send(self, bytes, flags | SendFlags::NOSIGNAL) {
            Err(Errno::WOULDBLOCK) => None,
            outcome => Some(outcome.map_err(io::Error::from)),
        }
    }

    fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match self {
            Self::Accepted(stream) => &mut **stream,
            Self::Tls(stream) => &mut **stream,
            Self::Tcp(stream) => stream,
        })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let accepted = match self {
            Self::Accepted(stream) => stream,
            Self::Tls(stream) => return stream.get_ref().0.as_fd(),
            Self::Tcp(stream) => return stream.as_fd(),
        };
        #[expect(unsafe_code, reason = "Pingora exposes the descriptor only as a number")]
        // SAFETY: an accepted stream owns a real socket, which the borrow of `self` keeps open.
        unsafe {
            BorrowedFd::borrow_raw(accepted.as_raw_fd())
        }
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Accepted(stream) => Pin::new(&mut **stream).poll_read(cx, buffer),
            Self::Tls(stream) => Pin::new(stream).poll_read(cx, buffer),
            Self::Tcp(stream) => Pin::new(stream).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().writer().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match parts {
            // `send` costs the kernel less than `writev`, which passes through its file layer.
            [only] => self.poll_write(cx, only),
            _ => self.get_mut().writer().poll_write_vectored(cx, parts),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().writer().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().writer().poll_shutdown(cx)
    }
}

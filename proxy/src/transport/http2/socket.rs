//! This lets the frames of many streams leave in one write.
//!
//! The `h2` crate writes and flushes after every DATA frame of more than 256 bytes. Here those writes are gathered,
//! and the connection's task sends them at the end of its turn.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::transport::Socket;

/// This is as much as one TLS record holds.
const MAX_GATHERED_BYTES: usize = 16 * 1024;

/// One clone is given to `h2`, and the task that polls that keeps another.
#[derive(Clone)]
pub struct GatheringSocket(Arc<Mutex<State>>);

struct State {
    socket: Socket,
    /// These bytes were read before the connection was known to speak HTTP/2.
    unread: BytesMut,
    gathered: BytesMut,
    /// The last write had to wait, so `h2` has more than is gathered here.
    is_writer_waiting: bool,
}

impl GatheringSocket {
    pub fn new(socket: Socket, unread: BytesMut) -> Self {
        let state = State { socket, unread, gathered: BytesMut::new(), is_writer_waiting: false };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Sends what has been gathered. This must follow each poll of `h2`, and is ready if all that it had has left.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_send(cx))?;
        // An earlier wait has asked for the wake-up with which `h2` goes on.
        if state.is_writer_waiting { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl State {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.gathered))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count if count == self.gathered.len() => self.gathered = BytesMut::new(),
                count => self.gathered.advance(count),
            }
        }
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_gather(
        &mut self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        if self.gathered.len() + length > MAX_GATHERED_BYTES {
            ready!(self.poll_send(cx))?;
        }
        if length > MAX_GATHERED_BYTES {
            return Pin::new(&mut self.socket).poll_write_vectored(cx, parts);
        }
        self.gathered.reserve(length);
        parts.iter().for_each(|part| self.gathered.extend_from_slice(part));
        Poll::Ready(Ok(length))
    }
}

impl AsyncRead for GatheringSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let State { socket, unread, .. } = &mut *self.0.lock();
        if unread.is_empty() {
            return Pin::new(socket).poll_read(cx, buffer);
        }
        buffer.put_slice(&unread.split_to(unread.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GatheringSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        let written = state.poll_gather(cx, parts);
        state.is_writer_waiting = written.is_pending();
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_send(cx))?;
        Pin::new(&mut state.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use rustix::net::sockopt::set_socket_send_buffer_size;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    async fn pair() -> (GatheringSocket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        near.set_nodelay(true).unwrap();
        set_socket_send_buffer_size(&near, 64 * 1024).unwrap();
        let (far, _) = listener.accept().await.unwrap();
        (GatheringSocket::new(Socket::Tcp(near), BytesMut::new()), far)
    }

    #[tokio::test]
    async fn small_writes_wait_for_the_end_of_the_turn_however_often_they_are_flushed() {
        let (mut socket, mut far) = pair().await;
        for frame in ["one", "two"] {
            socket.write_all(frame.as_bytes()).await.unwrap();
            socket.flush().await.unwrap();
        }
        // This overtakes the frames only if they have not left.
        socket.0.lock().socket.try_send(b"first").unwrap().unwrap();
        poll_fn(|cx| socket.poll_send(cx)).await.unwrap();
        let mut received = [0; 11];
        far.read_exact(&mut received).await.unwrap();
        assert_eq!(&received, b"firstonetwo");
    }

    #[tokio::test]
    async fn writes_of_every_size_arrive_in_order_through_a_full_socket_and_a_shutdown() {
        let (mut socket, mut far) = pair().await;
        let sizes = [9, 300, MAX_GATHERED_BYTES, 1, MAX_GATHERED_BYTES + 1, 9000, 9000, 70_000, 5];
        let frames = Vec::from_iter((0..180).map(|n| vec![n as u8; sizes[n % sizes.len()]]));
        let write = async {
            for frame in &frames {
                socket.write_all(frame).await.unwrap();
                assert!(socket.0.lock().gathered.len() <= MAX_GATHERED_BYTES);
            }
            socket.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        let ((), read) = tokio::join!(write, far.read_to_end(&mut received));
        read.unwrap();
        assert!(received == frames.concat());
    }
}

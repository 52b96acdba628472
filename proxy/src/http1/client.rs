//! A client's socket, with the bytes that have been read from it but not yet used.

use std::future::pending;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use pingora::protocols::Stream;
use pingora::protocols::l4::stream::Stream as Socket;
use pingora_proxy::Session;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep, timeout};

use super::REFUSAL_TIMEOUT;
use crate::policy::answer::Answer;
use crate::policy::gateway::Gateway;
use crate::policy::record::RequestRecord;
use crate::policy::refusal::Refusal;

const READ_BYTES: usize = 4096;
/// How long the rest of a refused request is read and thrown away.
const LINGER: Duration = Duration::from_secs(2);

/// A client that closes its sending side has usually left, but tools such as netcat do so and then
/// wait for the answer. The instance gets this long to give one.
const HALF_CLOSE_GRACE: Duration = Duration::from_millis(250);

pub struct Client {
    pub stream: Stream,
    pub unread: BytesMut,
    pub is_encrypted: bool,
    /// In its TLS handshake.
    pub has_chosen_http2: bool,
    half_closed: Option<Pin<Box<Sleep>>>,
}

impl Client {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            unread: BytesMut::new(),
            is_encrypted: false,
            has_chosen_http2: false,
            half_closed: None,
        }
    }

    pub fn encrypted(stream: Stream, has_chosen_http2: bool) -> Self {
        Self { is_encrypted: true, has_chosen_http2, ..Self::new(stream) }
    }

    /// The stream with the unread bytes back in it; `None` if it cannot take them, as under TLS.
    pub fn rewind(self) -> Option<Stream> {
        if self.unread.is_empty() {
            return Some(self.stream);
        }
        let mut socket = self.stream.into_any().downcast::<Socket>().ok()?;
        socket.rewind(&self.unread);
        Some(socket)
    }

    /// Reads more into `unread`; 0 at the end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.unread.capacity() - self.unread.len() < READ_BYTES / 4 {
            self.unread.reserve(READ_BYTES);
        }
        tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.unread)
    }

    /// Drops unread bytes, and a buffer that has grown for them.
    pub fn discard(&mut self, count: usize) {
        self.unread.advance(count);
        if count > READ_BYTES && self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
    }

    /// Ready at the end of the stream. It reads no further once more than `most` bytes are unread.
    pub fn poll_end(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<()>> {
        while self.unread.len() <= most {
            if ready!(self.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }

    /// Ready when a client whose request is being served has left. A pipelined request stays unread.
    pub fn poll_departure(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.half_closed.is_none() {
            ready!(self.poll_end(cx, 0))?;
        }
        self.half_closed
            .get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_GRACE)))
            .as_mut()
            .poll(cx)
            .map(Ok)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// For a request that has not got as far as being routed.
    pub async fn turn_away(self, refusal: Refusal, gateway: &Gateway) {
        RequestRecord::begin().record(Some(&refusal.into()), "", gateway);
        self.refuse(refusal, "", true).await;
    }

    /// Answers where Pingora does not, and closes.
    pub async fn refuse(mut self, refusal: Refusal, request_id: &str, with_body: bool) {
        let Ok((head, body)) = Answer::from(refusal).into_response(request_id) else { return };
        let mut wire = BytesMut::from(format!("HTTP/1.1 {}\r\n", head.status).as_bytes());
        head.header_to_h1_wire(&mut wire);
        wire.extend_from_slice(b"Connection: close\r\n\r\n");
        if with_body {
            wire.extend_from_slice(&body);
        }
        if let Ok(Ok(())) = timeout(REFUSAL_TIMEOUT, self.send(&wire)).await {
            self.close(true).await;
        }
    }

    /// Closing a socket that has unread data resets it, and the client may lose the response. So if
    /// the client may be `still_sending`, it gets a moment to notice and stop.
    pub async fn close(mut self, still_sending: bool) {
        let closed = timeout(REFUSAL_TIMEOUT, AsyncWriteExt::shutdown(&mut self.stream)).await;
        if still_sending && matches!(closed, Ok(Ok(()))) {
            let mut discarded = vec![0; 4 * READ_BYTES];
            let drain = async { while let Ok(1..) = self.stream.read(&mut discarded).await {} };
            let _ = timeout(LINGER, drain).await;
        }
    }

    /// The last bytes and the close then leave in one packet.
    pub fn hold_back_until_close(&self) {
        let _ = rustix::net::sockopt::set_tcp_cork(self.socket(), true);
    }

    /// For a client that has sent nothing more. Were the socket only dropped, a byte that came just
    /// then would reset it, and what has been held back would be lost.
    pub fn close_at_once(self) {
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Write);
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        socket(&self.stream)
    }

    /// Closes with a reset, the only way to say that a body which ends at the close is not whole.
    pub fn reset(self) {
        let _ = rustix::net::sockopt::set_socket_linger(self.socket(), Some(Duration::ZERO));
    }
}

fn socket(stream: &Stream) -> BorrowedFd<'_> {
    #[expect(unsafe_code, reason = "Pingora exposes the descriptor only as a number")]
    // SAFETY: a stream's id is its open socket, which the borrow of the stream keeps open.
    unsafe {
        BorrowedFd::borrow_raw(stream.id())
    }
}

/// Ends when the client of a held request hangs up. It reads nothing: a second descriptor of the
/// socket is watched for the close, which the kernel reports even behind unread bytes.
pub async fn departure(session: &mut Session) {
    let watch = |socket: OwnedFd| TcpStream::from_std(socket.into());
    let socket = session.stream().map(|stream| socket(stream).try_clone_to_owned().and_then(watch));
    if let Some(Ok(socket)) = socket {
        while let Ok(readiness) = socket.ready(Interest::READABLE).await {
            if readiness.is_read_closed() {
                return;
            }
            // More of the body came. Calling it "nothing" is how Tokio is told to wait for news.
            let _ = socket
                .try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
    }
    // With no descriptor to spare, the hold's deadline is what frees the request's place.
    pending().await
}

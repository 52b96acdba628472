//! This notices that a peer has gone, without reading what it has sent.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::io::Interest;
use tokio::net::TcpStream;

#[derive(Clone, Copy, PartialEq)]
pub enum Hangup {
    /// The peer has closed its sending side, or the connection has failed.
    Closed,
    /// The connection has been reset or has timed out.
    Failed,
}

/// This watches a second descriptor of a socket, on which the kernel reports a hangup even behind
/// unread bytes.
#[derive(Default)]
pub struct HangupWatch(Option<(Hangup, Fuse<BoxFuture<'static, ()>>)>);

impl HangupWatch {
    pub fn poll(&mut self, socket: BorrowedFd<'_>, kind: Hangup, cx: &mut Context<'_>) -> Poll<()> {
        self.0.take_if(|(watched, _)| *watched != kind);
        let (_, hangup) = self
            .0
            .get_or_insert_with(|| (kind, watch(socket.try_clone_to_owned(), kind).boxed().fuse()));
        if hangup.is_terminated() { Poll::Ready(()) } else { hangup.poll_unpin(cx) }
    }
}

async fn watch(socket: io::Result<OwnedFd>, kind: Hangup) {
    let Ok(socket) = socket.and_then(|socket| TcpStream::from_std(socket.into())) else {
        // With no descriptor to spare, the request's deadline is what frees its place.
        return pending().await;
    };
    if kind == Hangup::Failed {
        let _ = socket.ready(Interest::ERROR).await;
        return;
    }
    while socket.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
        // More bytes came. Saying that a read would block is how Tokio is told to wait for news.
        let _ = socket.try_io(Interest::READABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
    }
}

//! Sending a request once, and passing its response on as it comes.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::buffer::Buffer;
use super::response::{Garbled, Head};
use super::splice::{Splice, WORTHWHILE_BYTES};
use super::{Front, Outgoing};
use crate::http1::Framing;
use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::policy::refusal::Refusal;

const TOO_SHORT: &str = "a body that ends too soon";

pub enum Fault {
    ClientLeft,
    /// What the gateway answers, if it still can.
    Gateway(Answer),
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Gateway(refusal.into())
    }
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::ClientLeft
    }
}

pub struct Relay<'a, F> {
    pub passage: &'a mut RequestContext,
    pub front: &'a mut F,
    pub request: &'a Outgoing,
    /// The client may have a part of a response, so no other can follow.
    pub has_begun: bool,
}

impl<F: Front> Relay<'_, F> {
    pub async fn run(&mut self, mut connection: TcpStream) -> Result<(), Fault> {
        // An instance that has stopped reading may still have answered.
        let was_taken = connection.write_all(&self.request.wire).await.is_ok();
        let mut buffer = Buffer::default();
        let Head { status, mut framing, keeps_alive, .. } =
            self.final_head(&mut connection, &mut buffer).await?;
        let mut is_closed = false;
        loop {
            let unread = buffer.unread();
            let (used, length) = match &mut framing {
                Some(framing) => {
                    framing.decode(unread).ok_or_else(|| self.broken("malformed chunks"))?
                }
                None => (unread.len(), unread.len()),
            };
            self.passage.note_status(status);
            self.passage.note_bytes(length);
            self.has_begun = true;
            if framing.map_or(is_closed, |it| it.is_complete()) {
                self.finish(connection, keeps_alive && was_taken && used == unread.len());
                return Ok(self.front.send(&unread[..length], true).await?);
            }
            self.front.send(&unread[..length], false).await?;
            buffer.advance(used);
            if let Some(Framing::Length(left @ WORTHWHILE_BYTES..)) = framing
                && let Some(splice) = self.front.socket().and_then(Splice::to)
            {
                drop(buffer);
                return Box::pin(self.splice(splice, connection, left, keeps_alive && was_taken))
                    .await;
            }
            is_closed = self.read(|cx| buffer.poll_fill(&mut connection, cx)).await? == 0;
            if is_closed && framing.is_some() {
                return Err(self.broken(TOO_SHORT));
            }
        }
    }

    /// Interim ones are sent on meanwhile.
    async fn final_head(
        &mut self,
        connection: &mut TcpStream,
        buffer: &mut Buffer,
    ) -> Result<Head, Fault> {
        let mut seen = 0;
        loop {
            if buffer.unread().len() == seen
                && self.read(|cx| buffer.poll_fill(connection, cx)).await? == 0
            {
                return Err(self.broken("no answer"));
            }
            let found = Head::pass_on(
                buffer.unread(),
                seen,
                self.request.wants_no_body,
                self.passage,
                self.front,
            );
            let Some(head) = found.map_err(|Garbled(cause)| self.broken(cause))? else {
                seen = buffer.unread().len();
                continue;
            };
            buffer.advance(head.length);
            if head.status >= 200 {
                return Ok(head);
            }
            self.has_begun = true;
            self.front.send(&[], false).await?;
            (self.has_begun, seen) = (false, 0);
        }
    }

    /// The rest of a body of which `left` bytes are still to come.
    async fn splice(
        &mut self,
        mut splice: Splice,
        connection: TcpStream,
        mut left: u64,
        is_reusable: bool,
    ) -> Result<(), Fault> {
        loop {
            let count = self.read(|cx| splice.poll_fill(&connection, left, cx)).await?;
            self.passage.note_bytes(count);
            left -= count as u64;
            if count == 0 {
                return Err(self.broken(TOO_SHORT));
            } else if left == 0 {
                self.finish(connection, is_reusable);
                return Ok(splice.drain().await?);
            }
            splice.drain().await?;
        }
    }

    /// Waits for the instance, unless the client leaves first.
    async fn read(
        &mut self,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Result<usize, Fault> {
        let read = poll_fn(|cx| match poll(cx) {
            Poll::Pending => self.front.poll_departure(cx, false).map(|()| None),
            read => read.map(Some),
        });
        read.await.ok_or(Fault::ClientLeft)?.map_err(|_| self.broken("a broken connection"))
    }

    /// The instance has said all that it will.
    fn finish(&mut self, connection: TcpStream, is_reusable: bool) {
        let period = self.request.reuse_for;
        if let Some(slot) = self.passage.slot.as_ref().filter(|_| is_reusable && !period.is_zero())
        {
            slot.keep(connection, period);
        }
        self.passage.settle();
    }

    fn broken(&self, cause: &str) -> Fault {
        self.passage.note_failure(cause);
        Refusal::UpstreamFailed.into()
    }
}

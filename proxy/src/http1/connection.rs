//! One connection's requests, one after another.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Buf;
use futures_util::FutureExt;
use pingora::protocols::Stream;
use pingora::protocols::http::ServerSession;
use pingora::server::ShutdownWatch;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout_at};

use super::REFUSAL_TIMEOUT;
use super::client::Client;
use super::framing::Framing;
use super::head::Head;
use super::lent::{Lent, Loan};
use super::plain::Plain;
use crate::duplex::Backlog;
use crate::lane::{self, Ending, Outcome};
use crate::layer::Layer;
use crate::listener::{KEEP_ALIVE, ListenerContext};
use crate::policy::context::RequestContext;
use crate::policy::gateway::Gateway;
use crate::policy::refusal::Refusal;
use crate::progress::{Progress, Step};
use crate::request::Peer;
use crate::{clock, forward, handshake, http2};

const MAX_LANE_BODY_BYTES: u64 = 64 * 1024;

struct Connection<'a> {
    entrance: &'a ListenerContext,
    peer: Peer,
    shutdown: &'a ShutdownWatch,
    /// One wait for all its requests, since beginning one takes a lock. `None` once it is over.
    dismissal: Option<Pin<&'a mut (dyn Future<Output = Duration> + Send)>>,
    timer: Pin<&'a mut Sleep>,
    /// For the next request, or for the rest of its head.
    deadline: Instant,
}

/// How a connection that carries no further request is ended.
enum End {
    Close,
    Reset,
}

pub async fn serve(stream: Stream, entrance: &Arc<ListenerContext>, shutdown: &ShutdownWatch) {
    let deadline = Instant::now() + head_timeout(entrance.gateway);
    let address = stream.get_socket_digest().and_then(|it| Some(it.peer_addr()?.as_inet()?.ip()));
    let (mut client, mut peer) = (Client::new(stream), Peer::new(address, &entrance.front));
    if entrance.front.proxy_protocol || entrance.tls.is_some() {
        let handshake = async {
            tokio::select! {
                greeted = timeout_at(deadline, handshake::hear(client, peer, entrance)) => greeted.ok()?,
                () = async { sleep(*entrance.gateway.drain.wait().await).await } => None,
            }
        };
        let Some(greeted) = Box::pin(handshake).await else { return };
        (client, peer) = greeted;
    }
    let dismissal = pin!(entrance.gateway.drain.wait().map(|it| *it));
    let mut connection = Connection {
        entrance,
        peer,
        shutdown,
        dismissal: Some(dismissal),
        timer: pin!(sleep_until(deadline)),
        deadline,
    };
    match connection.begins_http2(&mut client).await {
        Some(true) => {
            let Some(stream) = client.rewind() else { return };
            return Box::pin(http2::serve(stream, entrance, connection.peer, shutdown)).await;
        }
        Some(false) => {}
        None => return,
    }
    // What is boxed is rare or slow anyway, and would otherwise take room in every idle connection.
    loop {
        let head = match connection.next_head(&mut client).await {
            Ok(Some(head)) => head,
            Ok(None) => return,
            Err(refusal) => return Box::pin(client.turn_away(refusal, entrance.gateway)).await,
        };
        let mut passage = RequestContext::new(entrance.gateway, entrance.door);
        match connection.try_lane(&mut client, &head, &mut passage).await {
            Some(Continue(())) => {}
            Some(Break(end)) => {
                passage.settle();
                return match end {
                    End::Close if client.unread.is_empty() && !client.is_encrypted => {
                        client.close_at_once()
                    }
                    End::Close => Box::pin(client.close(true)).await,
                    End::Reset => client.reset(),
                };
            }
            None => match Box::pin(connection.exchange(client, head, passage)).await {
                Some(kept_alive) => client = kept_alive,
                None => return,
            },
        }
        connection.deadline = Instant::now() + *entrance.gateway.drain.get().unwrap_or(&KEEP_ALIVE);
    }
}

fn head_timeout(gateway: &Gateway) -> Duration {
    Duration::from_secs(gateway.limits().head_timeout_seconds.into())
}

impl Connection<'_> {
    /// Reads for as long as what has arrived could still become HTTP/2's preface. `None` if the
    /// connection ends with nothing sent; whatever else ends the reading, [`Self::next_head`] meets it again.
    async fn begins_http2(&mut self, client: &mut Client) -> Option<bool> {
        if client.is_encrypted {
            return Some(client.has_chosen_http2);
        }
        while client.unread.len() < http2::PREFACE.len()
            && http2::PREFACE.starts_with(&client.unread)
        {
            if !matches!(self.read_more(client).await, Ok(true)) {
                return (!client.unread.is_empty()).then_some(false);
            }
        }
        Some(client.unread.starts_with(http2::PREFACE))
    }

    /// False if the connection is over. Between requests, its deadline ends it quietly.
    async fn read_more(&mut self, client: &mut Client) -> Result<bool, Refusal> {
        let begun = !client.unread.is_empty();
        poll_fn(|cx| {
            if clock::poll_until(self.timer.as_mut(), self.deadline, cx).is_ready() {
                return Poll::Ready(if begun { Err(Refusal::HeadTimeout) } else { Ok(false) });
            }
            let read = client.poll_fill(cx);
            if let Some(dismissal) = self.dismissal.as_mut().filter(|_| read.is_pending() && !begun)
                && let Poll::Ready(drain) = dismissal.as_mut().poll(cx)
            {
                (self.dismissal, self.deadline) = (None, self.deadline.min(Instant::now() + drain));
                cx.waker().wake_by_ref();
            }
            read.map(|it| Ok(matches!(it, Ok(1..))))
        })
        .await
    }

    /// `None` if the connection ends between requests.
    async fn next_head(&mut self, client: &mut Client) -> Result<Option<Head>, Refusal> {
        let mut seen = 0;
        loop {
            // Some clients send a line end after a body. It begins no request.
            let blank =
                client.unread.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
            client.unread.advance(blank);
            if !client.unread.is_empty() {
                if let Some(head) = Head::find(&client.unread, seen)? {
                    // What has arrived of the body is judged now, before it can wake anything.
                    { head.framing }.advance(&client.unread[head.length..])?;
                    return Ok(Some(head));
                }
                if std::mem::replace(&mut seen, client.unread.len()) == 0 {
                    self.deadline = Instant::now() + head_timeout(self.entrance.gateway);
                }
            }
            if !self.read_more(client).await? {
                return Ok(None);
            }
        }
    }

    /// `None` if the request is not one for the lane, and is still unread.
    async fn try_lane(
        &mut self,
        client: &mut Client,
        head: &Head,
        passage: &mut RequestContext,
    ) -> Option<ControlFlow<End>> {
        let body = match head.framing {
            Framing::Length(body @ ..=MAX_LANE_BODY_BYTES)
                if self.entrance.has_lane && !head.is_http_10 =>
            {
                body
            }
            _ => return None,
        };
        let length = head.length + body as usize;
        // The rest of the body is not waited for: the request has to be admitted, and count, meanwhile.
        while client.unread.len() < length {
            client.unread.reserve(length - client.unread.len());
            poll_fn(|cx| Poll::Ready(matches!(client.poll_fill(cx), Poll::Ready(Ok(1..)))))
                .await
                .then_some(())?;
        }
        let (mut front, request) = Plain::admit(client, length, passage, &self.peer)?;
        match lane::serve(passage, request, &mut front, self.timer.as_mut()).await {
            Outcome::HandOver => None,
            Outcome::Answered if front.keeps_alive => Some(Continue(())),
            Outcome::Cut if front.ending == Ending::Close => Some(Break(End::Reset)),
            Outcome::Answered | Outcome::Cut => Some(Break(End::Close)),
        }
    }

    /// Has Pingora handle one request. Returns the client if it may send another.
    async fn exchange(
        &mut self,
        mut client: Client,
        head: Head,
        passage: RequestContext,
    ) -> Option<Client> {
        let head_bytes = client.unread.split_to(head.length);
        let progress = Arc::new(Progress::default());
        if head.asks_for_upgrade || !head.framing.is_small(&client.unread) {
            progress.reach(Step::Duplex);
        }
        let loan =
            Loan { client, framing: head.framing, backlog: Backlog::new(Step::ClientCongested) };
        let (lent, returned) =
            Lent::new(loan, progress.clone(), self.entrance.gateway.stall_timeout());
        let mut session = ServerSession::new_http1(lent.into_stream());
        session.set_pipelined_prefix(head_bytes);

        let mut reusable = forward::request(
            &self.entrance.proxy,
            session,
            passage,
            &self.peer,
            &progress,
            self.timer.as_mut(),
            self.shutdown,
        )
        .await;
        let Loan { mut client, framing, backlog } = returned.await.ok()?;
        if progress.reached(Step::Duplex) && !progress.reached(Step::TimedOut) {
            if progress.reached(Step::Upgraded) {
                progress.set_deadline(Some(Instant::now() + REFUSAL_TIMEOUT));
            }
            let sent =
                progress.within_deadline(self.timer.as_mut(), client.send(&backlog.bytes)).await;
            reusable &= matches!(sent, Some(Ok(())));
        }

        if reusable && framing.is_complete() {
            return Some(client);
        } else if !progress.reached(Step::Seen) {
            client.turn_away(Refusal::BadRequest, self.entrance.gateway).await;
        } else if progress.reached(Step::TimedOut) && !progress.reached(Step::Answering) {
            client
                .refuse(
                    Refusal::RequestTimeout,
                    progress.request_id.get().map_or("", |it| it),
                    !head.wants_no_body,
                )
                .await;
        } else if head.is_http_10
            && (progress.reached(Step::TimedOut) || !progress.reached(Step::Complete))
        {
            client.reset();
        } else {
            let still_sending = !framing.is_complete() || !client.unread.is_empty();
            client.close(still_sending).await;
        }
        None
    }
}

//! The fast lane: a plain request that has arrived whole, to an instance that speaks HTTP/1.
//!
//! It has none of `ProxyHttp`'s generality, and costs little more than its four system calls. Routing,
//! admission, header rules and metrics are the same code as off it. Anything else goes to `ProxyHttp`
//! before a byte is sent on.

mod buffer;
mod outgoing;
mod relay;
mod response;
mod splice;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

pub use outgoing::{Outgoing, is_plain};

use crate::policy::answer::Answer;
use crate::policy::context::RequestContext;
use crate::policy::refusal::Refusal;
use crate::{clock, dial, http1};
use relay::{Fault, Relay};

/// The client's side of one request, in whichever protocol.
pub trait Front {
    /// Ready when the client has left.
    fn poll_departure(&mut self, cx: &mut Context<'_>, is_held: bool) -> Poll<()>;

    /// The request is the lane's for good, so what was read of it is no longer needed.
    fn commit(&mut self);

    /// Begins a head, in the place of any that has not been sent. `Date` and `Connection` are left to it.
    fn begin(&mut self, status: u16, reason: Option<&str>);

    fn add(&mut self, name: &[u8], value: &[u8]);

    fn end_head(&mut self, ending: Ending);

    /// If the bytes of a body may be written to it as they are.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// With the head, if that has not gone yet.
    fn send(&mut self, data: &[u8], is_last: bool) -> impl Future<Output = io::Result<()>> + Send;
}

/// How the client is to tell where a response ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// It is an interim one.
    WithHead,
    /// The head says so; and with `then_close`, the connection ends there too.
    Stated {
        then_close: bool,
    },
    /// With `announce`, the head does not yet say that there are chunks.
    Chunks {
        announce: bool,
    },
    Close,
}

pub enum Outcome {
    Answered,
    /// The client has left, or has only a part of the response.
    Cut,
    /// The instance speaks HTTP/2. The passage has its slot, and nothing has been sent.
    HandOver,
}

/// Takes a request that [`Outgoing::admit`] has judged to its end.
pub async fn serve(
    passage: &mut RequestContext,
    request: Result<Outgoing, Answer>,
    front: &mut impl Front,
    mut timer: Pin<&mut Sleep>,
) -> Outcome {
    let (outcome, has_begun, was_admitted) = match request {
        Err(answer) => (Err(Fault::Gateway(answer)), false, false),
        Ok(request) => match connect(passage, front).await {
            Ok(None) => return Outcome::HandOver,
            Ok(Some((connection, now))) => {
                front.commit();
                let mut relay = Relay { passage, front, request: &request, has_begun: false };
                let deadline = request.timeout.map(|it| now + it);
                let outcome =
                    clock::within(timer.as_mut(), deadline, pin!(relay.run(connection))).await;
                (
                    outcome.unwrap_or_else(|| Err(Refusal::RequestTimeout.into())),
                    relay.has_begun,
                    true,
                )
            }
            Err(fault) => (Err(fault), false, true),
        },
    };
    let answer = match outcome {
        Ok(()) => return Outcome::Answered,
        Err(Fault::ClientLeft) => return Outcome::Cut,
        Err(Fault::Gateway(answer)) => passage.answer.insert(answer).clone(),
    };
    passage.settle();
    if has_begun {
        return Outcome::Cut;
    }
    front.commit();
    front.begin(answer.status, None);
    answer.fields(&passage.tags.request_id, |name, value| {
        front.add(name.as_bytes(), value.as_bytes())
    });
    front.end_head(Ending::Stated { then_close: was_admitted });
    let deadline = Instant::now() + http1::REFUSAL_TIMEOUT;
    match clock::within(timer, Some(deadline), pin!(front.send(&answer.body, true))).await {
        Some(Ok(())) => Outcome::Answered,
        _ => Outcome::Cut,
    }
}

/// Holds the request until it has a slot and a connection, and says when that was. `None` if the
/// instance is not one for the lane.
async fn connect(
    passage: &mut RequestContext,
    front: &mut impl Front,
) -> Result<Option<(TcpStream, Instant)>, Fault> {
    loop {
        let held = passage.hold(poll_fn(|cx| front.poll_departure(cx, true))).await;
        let slot = held.ok_or(Fault::ClientLeft)?.map_err(Fault::Gateway)?;
        let (endpoint, now) = (slot.endpoint(), Instant::now());
        if endpoint.http2 {
            return Ok(None);
        } else if let Some(connection) = slot.pool().take(now) {
            return Ok(Some((connection, now)));
        }
        match Box::pin(dial::dial(endpoint.address))
            .await
            .and_then(|it| it.set_nodelay(true).map(|()| it))
        {
            Ok(connection) => return Ok(Some((connection, Instant::now()))),
            Err(cause) => passage.connect_failed(cause.kind() == ErrorKind::ConnectionRefused)?,
        }
    }
}

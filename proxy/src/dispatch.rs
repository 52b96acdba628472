//! This says what becomes of a request: it is admitted, held and given to its instance's engine, or
//! else the gateway answers it.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::Pin;
use std::sync::Arc;

use tokio::time::Sleep;

use crate::downstream::{Downstream, Phase};
use crate::message::{Piece, RequestHead};
use crate::pingora::ProxyHttpEngine;
use crate::policy::memory::DELIVERY_BYTES;
use crate::policy::{Answer, Gateway, ListenerKind, Peer, Refusal, RequestContext};
use crate::relay::{Exchange, Failure, Http1Instance, Http2Instance, Tunnel, Upload};
use crate::transport::{self, Reservation, Socket, Wire};

/// A dispatcher takes one listener's requests to the instances.
pub struct Dispatcher {
    pub gateway: &'static Gateway,
    listener: ListenerKind,
    /// Instances are served by the relay, and not by `ProxyHttp`.
    has_fast_lane: bool,
    proxy_http: ProxyHttpEngine,
}

/// This is a request that holds a permit, with its head as the instance is to get it. Both parts
/// are boxed, since it is moved often and would otherwise take room in every idle connection.
pub struct AdmittedRequest {
    context: Box<RequestContext>,
    head: Box<RequestHead>,
}

/// This is what is left to do for a request once it has been forwarded, or could not be.
pub enum Dispatched {
    Finished,
    Reply(Reply),
    /// The client has been sent a 101.
    Tunnel(Tunnel),
}

/// This is one of the gateway's own answers, which is queued for the client and has yet to be
/// flushed.
#[must_use]
pub struct Reply {
    /// No permit counts the reply, so without this it may not wait for the client.
    reservation: Option<Reservation>,
}

impl Dispatcher {
    pub fn new(gateway: &'static Gateway, listener: ListenerKind, has_fast_lane: bool) -> Self {
        Self { gateway, listener, has_fast_lane, proxy_http: ProxyHttpEngine::new() }
    }

    /// Lets a request in, or answers it. This never waits, so a request that is not let in holds nothing.
    pub fn admit(
        &self,
        head: Result<Box<RequestHead>, Refusal>,
        peer: &Arc<Peer>,
        client: &mut impl Downstream,
    ) -> Result<AdmittedRequest, Reply> {
        let mut context = Box::new(RequestContext::new(self.gateway, self.listener));
        let admitted = head.map_err(Answer::from).and_then(|mut head| {
            context.admit(&mut head, peer)?;
            Ok(head)
        });
        match admitted {
            Ok(head) => Ok(AdmittedRequest { context, head }),
            Err(answer) => Err(Reply::queue(answer, &mut context, client)),
        }
    }

    /// Answers a connection that has not got as far as a request.
    pub fn refuse(&self, refusal: Refusal, client: &mut impl Downstream) -> Reply {
        Reply::queue(refusal.into(), &mut RequestContext::new(self.gateway, self.listener), client)
    }

    /// Holds a request until it has a slot and forwards it, again if it was not processed. Another service may step
    /// in until something has been sent.
    pub async fn forward(
        &self,
        mut request: AdmittedRequest,
        client: &mut impl Downstream,
        mut timer: Pin<&mut Sleep>,
    ) -> Dispatched {
        let AdmittedRequest { context, head } = &mut request;
        let mut upload = Upload::new(head);
        let answer = loop {
            let disconnect = poll_fn(|cx| client.poll_disconnect(cx, Phase::Held));
            match context.hold(disconnect).await {
                Some(Ok(())) => {}
                Some(Err(answer)) => match context.reroute(answer, head) {
                    Ok(()) => continue,
                    Err(answer) => break answer,
                },
                None => return Dispatched::Finished,
            }
            let attempt = self.attempt(context, head, client, &mut upload, timer.as_mut()).await;
            let may_go_on = match attempt {
                Ok(Some(instance)) => {
                    return Dispatched::Tunnel(Tunnel::new(request.context, instance));
                }
                Ok(None) | Err(Failure::ClientLeft) => return Dispatched::Finished,
                Err(Failure::Refused(refusal)) => Err(refusal),
                Err(_) if !upload.can_be_repeated() => Err(Refusal::NotProcessed),
                Err(Failure::NotConnected { was_refused }) => context.connect_failed(was_refused),
                Err(Failure::NotProcessed) => context.left_unprocessed(),
            };
            if let Err(answer) = may_go_on.or_else(|refusal| context.reroute(refusal.into(), head))
            {
                break answer;
            }
        };
        if client.has_responded() {
            context.settle_with(&answer);
            return Dispatched::Finished;
        }
        Dispatched::Reply(Reply::queue(answer, context, client))
    }

    /// Offers the request to the instance on which it has a slot. Configuration alone chooses the
    /// engine, so an instance has one engine and one pool of connections.
    ///
    /// Returns the connection to the instance if that has switched protocols.
    async fn attempt(
        &self,
        context: &mut RequestContext,
        head: &RequestHead,
        client: &mut impl Downstream,
        upload: &mut Upload,
        timer: Pin<&mut Sleep>,
    ) -> Result<Option<Box<Wire>>, Failure> {
        let slot = context.slot().ok_or(Failure::ClientLeft)?;
        let endpoint = slot.endpoint();
        let idle_timeout = slot.idle_timeout();
        let reuse = !idle_timeout.is_zero();
        let proxy_http = if endpoint.http2 {
            if self.has_fast_lane {
                let instance = Http2Instance::new(slot.http2_destination(), head);
                return Exchange::new(context, head, client, upload, timer).run(instance).await;
            }
            self.proxy_http.to_http2(endpoint, head, idle_timeout, &self.gateway.memory.windows)
        } else {
            let connection = match slot.take_connection() {
                Some(connection) => connection,
                None => Box::pin(transport::connect(endpoint.address)).await.map_err(|cause| {
                    Failure::NotConnected {
                        was_refused: cause.kind() == ErrorKind::ConnectionRefused,
                    }
                })?,
            };
            let wire = Wire::new(Socket::Tcp(connection));
            if self.has_fast_lane {
                let instance = Http1Instance::new(wire, head, reuse);
                return Exchange::new(context, head, client, upload, timer).run(instance).await;
            }
            self.proxy_http.to_http1(endpoint, wire, head, reuse)
        };
        if context.is_first_attempt() {
            self.gateway.metrics.off_lane.inc();
        }
        Box::pin(Exchange::new(context, head, client, upload, timer).run(proxy_http)).await
    }
}

impl Reply {
    fn queue(answer: Answer, context: &mut RequestContext, client: &mut impl Downstream) -> Self {
        context.settle_with(&answer);
        let (head, body) = answer.into_response(context);
        let reservation = context.gateway.memory.deliveries.reserve(DELIVERY_BYTES + body.len());
        client.discard_body();
        client.write_head(&head);
        client.write(Piece::last(body, None));
        Self { reservation }
    }

    pub fn may_wait(&self) -> bool {
        self.reservation.is_some()
    }

    /// A client that takes nothing is cut off after `stall_timeout_seconds`, as with any response.
    pub async fn send(self, client: &mut impl Downstream) {
        if self.may_wait() {
            let _ = poll_fn(|cx| client.poll_flush(cx)).await;
        } else {
            client.flush_without_waiting();
        }
    }
}

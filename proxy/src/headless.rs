//! These are the proxy without sockets: its real link, routing and admission, for the simulation to
//! drive.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::{Method, Version};
use rouse_shared::config::Pools;
use rouse_shared::function;
use rouse_shared::name::ProxyId;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use crate::link::Link;
use crate::message::{BodyLength, Fields, RequestHead};
use crate::policy::{Answer, Gateway, ListenerKind, Peer, PeerProxies, Refusal, RequestContext};
use crate::telemetry::metrics::Metrics;
use crate::{clock, health};

#[derive(Clone, Copy)]
pub struct Proxy(&'static Gateway);

/// A request is for the service at a host, or for the function that a header describes.
pub enum Destination {
    Host(String),
    Function(String),
}

/// This is a request that has been admitted. Dropping it gives its permit and its slot back.
pub struct Request(RequestContext);

/// The gateway gives this answer in a service's place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Refused {
    pub status: u16,
    pub reason: &'static str,
}

/// Starts the process's clock, which must happen before any runtime's clock is paused.
pub fn start_clock() {
    clock::now();
}

impl Proxy {
    /// Returns the proxy and its end of the link, which calls `connect` for each connection. `roster` is
    /// that of the proxy that this one replaces. As in a real process, the proxy is never freed.
    pub fn new<S: AsyncRead + AsyncWrite + Unpin>(
        pools: Option<Pools>,
        roster: BTreeSet<ProxyId>,
        connect: impl Fn() -> io::Result<S>,
    ) -> prometheus::Result<(Self, impl Future<Output = ()>)> {
        let (report_requests, requested_reports) = mpsc::unbounded_channel();
        let gateway = Gateway::new(
            Metrics::new()?,
            None,
            None,
            pools,
            PeerProxies::new(roster),
            report_requests,
        );
        let gateway = Box::leak(Box::new(gateway));
        Ok((Self(gateway), Link::new(gateway, None, requested_reports).run(connect, Path::new(""))))
    }

    /// Returns once the whole state has arrived for the first time.
    pub async fn synced(self) {
        self.0.synced().await;
    }

    pub fn is_linked(self) -> bool {
        self.0.metrics.link_up.get() == 1
    }

    /// Returns how long ago the proxy said the last thing that the owner has answered.
    pub fn silence(self) -> Duration {
        self.0.peer_proxies.silence()
    }

    pub fn roster(self) -> BTreeSet<ProxyId> {
        self.0.peer_proxies.roster()
    }

    pub fn drain(self) {
        let _ = self.0.drain.set(Duration::ZERO);
    }

    /// Returns what Prometheus would scrape.
    pub fn metrics(self) -> String {
        health::render(self.0).unwrap_or_default()
    }

    pub fn admit(self, destination: &Destination) -> Result<Request, Refused> {
        let mut fields = Fields::with_capacity(2, 256);
        let listener = match destination {
            Destination::Host(host) => {
                fields.push("host", host);
                ListenerKind::Services
            }
            Destination::Function(header) => {
                fields.push("host", "localhost");
                fields.push(function::HEADER, header);
                ListenerKind::Pools
            }
        };
        let mut request = Request(RequestContext::new(self.0, listener));
        let admitted =
            RequestHead::new(Method::GET, "/".into(), Version::HTTP_11, fields, BodyLength::None)
                .map_err(|cause| Refusal::Malformed(cause).into())
                .and_then(|mut head| {
                    request.0.admit(&mut head, &Arc::new(Peer::new(None, &Arc::default())))
                });
        admitted.map_err(|answer| request.refuse(answer))?;
        Ok(request)
    }
}

impl Request {
    /// Waits for a slot, and returns its instance's address.
    pub async fn hold(&mut self) -> Result<SocketAddr, Refused> {
        if let Some(Err(answer)) = self.0.hold(std::future::pending()).await {
            return Err(self.refuse(answer));
        }
        let address = self.0.slot().map(|slot| slot.endpoint().address);
        address.ok_or_else(|| self.fail())
    }

    /// The instance has refused the connection. Unless this fails, the request may be held again.
    pub fn connection_refused(&mut self) -> Result<(), Refused> {
        self.0.connect_failed(true).map_err(|refusal| self.refuse(refusal.into()))
    }

    pub fn request_timeout(&self) -> Option<Duration> {
        self.0.request_timeout()
    }

    pub fn was_held(&self) -> bool {
        self.0.held().is_some()
    }

    pub fn answer(&mut self, status: u16) {
        self.0.note_status(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY));
        self.0.settle();
    }

    /// The instance has broken off.
    pub fn fail(&mut self) -> Refused {
        self.refuse(Refusal::UpstreamFailed.into())
    }

    pub fn time_out(&mut self) -> Refused {
        self.refuse(Refusal::RequestTimeout.into())
    }

    fn refuse(&mut self, answer: Answer) -> Refused {
        self.0.settle_with(&answer);
        Refused { status: answer.status, reason: answer.reason }
    }
}

//! This asks an instance whether it serves.

mod busy;
mod forwarded;
mod postgres;
mod redirect;
mod tcp;

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rouse_shared::config::{HealthCheckOptions, Protocol, Release};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

pub use busy::is_any_busy;

use crate::timer;

const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_micros(150);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A health check is work for the program, so these pauses are longer than those between knocks at its port.
const SHORTEST_CHECK_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_CHECK_PAUSE: Duration = Duration::from_millis(500);
const MAX_BODY_BYTES: usize = 1 << 20;

// Once an instance is ready.
const RECHECK_PERIOD: Duration = Duration::from_secs(1);
/// A program may refuse connections for this long, as some do while they reload.
const REFUSING_LIMIT: Duration = Duration::from_secs(1);

/// This is gRPC's standard health check. A message is a flag byte, a length and protobuf; in the
/// answer, field 1 is the status, and 1 is SERVING.
pub const GRPC_CHECK: &str = "/grpc.health.v1.Health/Check";
const GRPC_EMPTY_MESSAGE: &[u8] = &[0, 0, 0, 0, 0];
const GRPC_SERVING: &[u8] = &[0, 0, 0, 0, 2, 0x08, 1];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub address: SocketAddr,
    /// Without a path, accepting a connection is a pass.
    pub healthcheck: Option<String>,
    #[serde(default)]
    pub http2: bool,
    /// The check carries one of these as its `Host`, or after them the address.
    #[serde(default)]
    pub hosts: Vec<String>,
    /// This says which of those the program last accepted.
    #[serde(default)]
    pub host_index: usize,
    #[serde(default, skip_serializing_if = "HealthCheckOptions::is_default")]
    pub options: HealthCheckOptions,
    #[serde(default, skip_serializing_if = "Protocol::is_http")]
    pub protocol: Protocol,
    /// A forwarder accepts connections at the address whether or not the program listens, as at a port that Docker
    /// has published.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_forwarded: bool,
    /// The answer is judged by a kubelet's rules: a redirect to the same host is followed, and the time limit is fixed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_kubelets: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ProbeError {
    #[error("refuses connections")]
    Closed,
    #[error(
        "does not answer attempts to connect; its node may be lost, or a network policy may keep the gateway out"
    )]
    Unreachable,
    #[error("does not answer its health check in time")]
    Silent,
    #[error("answers its health check with something other than HTTP")]
    Garbled,
    #[error("answers its health check with status {0}")]
    Status(u16),
    #[error("does not answer its gRPC health check with SERVING")]
    NotServing,
    #[error("does not take logins yet")]
    TakesNoLogins,
    #[error("does not answer as PostgreSQL would")]
    NotPostgres,
    #[error("does not give the answer that its health check expects")]
    Unexpected,
}

impl Probe {
    /// Returns a probe that only connects.
    pub fn of_port(address: SocketAddr) -> Self {
        let options = HealthCheckOptions::default();
        Self {
            address,
            healthcheck: None,
            http2: false,
            hosts: Vec::new(),
            host_index: 0,
            options,
            protocol: Protocol::default(),
            is_forwarded: false,
            is_kubelets: false,
        }
    }

    pub fn of_release(release: &Release, hosts: &[String], address: SocketAddr) -> Self {
        Self {
            healthcheck: release.healthcheck.clone(),
            http2: release.http2,
            hosts: hosts.to_vec(),
            options: release.healthcheck_options.clone(),
            protocol: release.protocol,
            ..Self::of_port(address)
        }
    }

    /// Returns at the first pass. `report` is told whenever the program's answer is wrong in a new way.
    ///
    /// The pause is a share of the time so far, so a program that is quick is seen within a millisecond or
    /// two, and one that is slow is not hammered.
    pub async fn until_pass(&mut self, report: impl Fn(&ProbeError)) {
        let began = Instant::now();
        let mut opened = None;
        let mut time_limit = FIRST_TIMEOUT
            .max(self.options.timeout_seconds.map_or(Duration::ZERO, |_| self.options.timeout()));
        let mut reported = ProbeError::Closed;
        loop {
            if self.is_kubelets {
                time_limit = self.options.timeout();
            }
            let Err(error) = self.ask(time_limit).await else { return };
            let pause = match error {
                ProbeError::Closed => (began.elapsed() / 256).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
                ProbeError::Garbled
                | ProbeError::Status(_)
                | ProbeError::NotServing
                | ProbeError::NotPostgres
                | ProbeError::Unexpected => {
                    let open_for = opened.get_or_insert_with(Instant::now).elapsed();
                    (open_for / 3).clamp(SHORTEST_CHECK_PAUSE, LONGEST_CHECK_PAUSE)
                }
                // A database is usually a moment from ready, and turning a login down is little work for it.
                ProbeError::TakesNoLogins => {
                    let open_for = opened.get_or_insert_with(Instant::now).elapsed();
                    (open_for / 8).clamp(SHORTEST_CHECK_PAUSE, LONGEST_CHECK_PAUSE)
                }
                ProbeError::Unreachable => LONGEST_PAUSE,
                // With a fixed limit, a health check that is merely slow could never pass.
                ProbeError::Silent => {
                    time_limit = time_limit.max((time_limit * 2).min(LONGEST_TIMEOUT));
                    SHORTEST_PAUSE
                }
            };
            if error != reported {
                report(&error);
                reported = error;
            }
            timer::pause(pause).await;
        }
    }

    /// Returns when the program has accepted a connection that sends nothing, and has closed or
    /// answered it. This is for a port that was open before its program ran, so that connecting
    /// proves nothing.
    pub async fn until_accepted(&self) {
        let knock = async || {
            let mut stream = TcpStream::connect(self.address).await?;
            stream.shutdown().await?;
            stream.read(&mut [0]).await
        };
        while knock().await.is_err() {
            timer::pause(LONGEST_PAUSE).await;
        }
    }

    /// Asks once. A program that does not know a host answers 4xx, so then the other hosts are tried.
    pub async fn ask(&mut self, time_limit: Duration) -> Result<(), ProbeError> {
        let choices = if self.options.host.is_some() { 1 } else { self.hosts.len() + 1 };
        let mut outcome = Ok(());
        for _ in 0..choices {
            // Boxed, because most probes spend their lives not asking.
            outcome = Box::pin(self.attempt(Instant::now() + time_limit)).await;
            if self.is_forwarded {
                outcome = outcome.map_err(forwarded::reinterpret);
            }
            if !matches!(outcome, Err(ProbeError::Status(400..500))) {
                break;
            }
            self.host_index = (self.host_index + 1) % choices;
        }
        outcome
    }

    /// Returns when an instance that was ready has failed its health check several times in a row.
    ///
    /// Silence may only mean that it is busy. `on_silence` is told each time how long that has lasted, and
    /// `on_recovery` is called at the pass that ends it.
    pub async fn until_unhealthy(
        &mut self,
        on_silence: impl Fn(Duration),
        on_recovery: impl Fn(),
    ) -> ProbeError {
        if !self.has_healthcheck() {
            return std::future::pending().await;
        }
        let mut failures = 0;
        let mut passed_at = Instant::now();
        loop {
            timer::next(if failures == 0 { self.options.interval() } else { RECHECK_PERIOD }).await;
            let Err(error) = self.ask(self.options.timeout()).await else {
                if failures == self.options.failure_threshold() {
                    on_recovery();
                }
                failures = 0;
                passed_at = Instant::now();
                continue;
            };
            failures = self.options.failure_threshold().min(failures + 1);
            match error {
                _ if failures < self.options.failure_threshold() => {}
                ProbeError::Silent | ProbeError::Unreachable => on_silence(passed_at.elapsed()),
                error => return error,
            }
        }
    }

    /// Says whether accepting a connection is all that a pass takes.
    pub fn only_connects(&self) -> bool {
        !self.has_healthcheck() && self.protocol != Protocol::Postgres
    }

    fn has_healthcheck(&self) -> bool {
        self.healthcheck.is_some() || self.options.expect.is_some()
    }

    /// Asks a database that is ready whether it offers TLS. Anything else has no answer.
    pub async fn takes_tls(&self) -> Option<bool> {
        if self.protocol != Protocol::Postgres {
            return None;
        }
        timeout(FIRST_TIMEOUT, postgres::takes_tls(self.address)).await.ok()?.ok()
    }

    fn host(&self) -> String {
        let host = self.options.host.as_ref().or(self.hosts.get(self.host_index));
        host.cloned().unwrap_or_else(|| self.address.to_string())
    }

    async fn attempt(&self, deadline: Instant) -> Result<(), ProbeError> {
        // On loopback, a connection that is not answered only shows a full backlog.
        let is_remote = !self.address.ip().is_loopback();
        let unanswered = if is_remote { ProbeError::Unreachable } else { ProbeError::Silent };
        let stream = timeout_at(deadline, self.connect()).await.unwrap_or(Err(unanswered))?;
        timeout_at(deadline, self.exchange(stream)).await.unwrap_or(Err(ProbeError::Silent))
    }

    async fn connect(&self) -> Result<TcpStream, ProbeError> {
        let stream = TcpStream::connect(self.address).await.map_err(|_| ProbeError::Closed)?;
        // With nobody listening on a loopback port, the kernel can connect a socket to itself.
        if stream.local_addr().is_ok_and(|own| own == self.address) {
            return Err(ProbeError::Closed);
        }
        Ok(stream)
    }

    async fn exchange(&self, stream: TcpStream) -> Result<(), ProbeError> {
        if self.protocol == Protocol::Postgres {
            return postgres::try_login(stream).await;
        }
        if let Some(expected) = &self.options.expect {
            return tcp::converse(
                stream,
                self.options.send.as_deref().unwrap_or_default(),
                expected,
            )
            .await;
        }
        let Some(path) = &self.healthcheck else {
            return if self.is_forwarded { forwarded::knock(stream, self).await } else { Ok(()) };
        };
        let mut response = self.request(stream, path).await.map_err(|_| ProbeError::Garbled)?;
        if self.is_kubelets {
            response = redirect::follow(self, path, response).await?;
        }
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES).collect();
        if self.is_grpc() {
            return body
                .await
                .is_ok_and(|body| body.to_bytes() == GRPC_SERVING)
                .then_some(())
                .ok_or(ProbeError::NotServing);
        }
        // Read to the end, or the program would log a broken pipe.
        tokio::spawn(timeout(FIRST_TIMEOUT, body));
        match head.status.as_u16() {
            200..400 => Ok(()),
            status => Err(ProbeError::Status(status)),
        }
    }

    fn is_grpc(&self) -> bool {
        self.http2 && self.healthcheck.as_deref() == Some(GRPC_CHECK)
    }

    async fn request(
        &self,
        stream: TcpStream,
        path: &str,
    ) -> Result<Response<Incoming>, Box<dyn std::error::Error + Send + Sync>> {
        stream.set_nodelay(true)?;
        let request = Request::builder().header(USER_AGENT, "rouse-probe");
        if !self.http2 {
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(timeout(LONGEST_TIMEOUT.max(self.options.timeout()), connection));
            let request = request.uri(path).header(HOST, self.host()).header(CONNECTION, "close");
            return Ok(sender.send_request(request.body(Full::<Bytes>::default())?).await?);
        }
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(timeout(LONGEST_TIMEOUT.max(self.options.timeout()), connection));
        let request = request.uri(format!("http://{}{path}", self.host()));
        let request = if self.is_grpc() {
            let request = request
                .method(Method::POST)
                .header(CONTENT_TYPE, "application/grpc")
                .header(TE, "trailers");
            request.body(Full::new(Bytes::from_static(GRPC_EMPTY_MESSAGE)))
        } else {
            request.body(Full::default())
        };
        Ok(sender.send_request(request?).await?)
    }
}

/// Returns when the instance at `address` was suspected of taking no connections, and goes on so. It is
/// [`ProbeError::Closed`] or [`ProbeError::Unreachable`].
pub async fn until_refusing(address: SocketAddr, suspected: &Notify) -> ProbeError {
    let mut probe = Probe::of_port(address);
    loop {
        suspected.notified().await;
        if timeout(REFUSING_LIMIT, probe.until_pass(|_| {})).await.is_ok() {
            continue;
        }
        match probe.ask(REFUSING_LIMIT).await {
            Ok(()) => {}
            Err(ProbeError::Unreachable) => return ProbeError::Unreachable,
            Err(_) => return ProbeError::Closed,
        }
    }
}

/// Does the same for an instance on the gateway's own machine, which can be too busy to answer but not out of reach.
pub async fn until_closed(address: SocketAddr, suspected: &Notify) {
    while until_refusing(address, suspected).await != ProbeError::Closed {}
}

//! This asks an instance whether it serves.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::timer;

const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_micros(150);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const MAX_BODY_BYTES: usize = 1 << 20;

// Once an instance is ready.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const RECHECK_PERIOD: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const FAILURE_THRESHOLD: u32 = 3;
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
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ProbeError {
    #[error("refuses connections")]
    Closed,
    #[error("does not answer its health check in time")]
    Silent,
    #[error("answers its health check with something other than HTTP")]
    Garbled,
    #[error("answers its health check with status {0}")]
    Status(u16),
    #[error("does not answer its gRPC health check with SERVING")]
    NotServing,
}

impl Probe {
    /// Returns at the first pass.
    ///
    /// The pause is a small share of the time so far, so a program that is quick is seen within a
    /// millisecond and one that is slow is not hammered. The share is larger once the port is
    /// open, since from then on the program has to answer each time.
    pub async fn until_pass(&self) {
        let began = Instant::now();
        let mut opened = None;
        let mut time_limit = FIRST_TIMEOUT;
        loop {
            let pause = match self.ask(time_limit).await {
                Ok(()) => return,
                Err(ProbeError::Closed) => began.elapsed() / 256,
                Err(ProbeError::Garbled | ProbeError::Status(_) | ProbeError::NotServing) => {
                    opened.get_or_insert_with(Instant::now).elapsed() / 32
                }
                // With a fixed limit, a health check that is merely slow could never pass.
                Err(ProbeError::Silent) => {
                    time_limit = (time_limit * 2).min(LONGEST_TIMEOUT);
                    Duration::ZERO
                }
            };
            timer::pause(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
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

    /// Returns when the instance was suspected of refusing connections, and goes on doing so.
    pub async fn until_refusing(&self, suspected: &Notify) {
        let port_only = Self { healthcheck: None, ..self.clone() };
        loop {
            suspected.notified().await;
            if timeout(REFUSING_LIMIT, port_only.until_pass()).await.is_err() {
                return;
            }
        }
    }

    async fn ask(&self, time_limit: Duration) -> Result<(), ProbeError> {
        // Boxed, because most probes spend their lives not asking.
        timeout(time_limit, Box::pin(self.exchange())).await.unwrap_or(Err(ProbeError::Silent))
    }

    /// Returns when an instance that was ready has failed its health check several times in a row.
    pub async fn until_unhealthy(&self) -> ProbeError {
        if self.healthcheck.is_none() {
            return std::future::pending().await;
        }
        let mut failures = 0;
        loop {
            timer::next(if failures == 0 { CHECK_PERIOD } else { RECHECK_PERIOD }).await;
            match self.ask(CHECK_TIMEOUT).await {
                Ok(()) => failures = 0,
                Err(failure) if failures + 1 == FAILURE_THRESHOLD => return failure,
                Err(_) => failures += 1,
            }
        }
    }

    async fn exchange(&self) -> Result<(), ProbeError> {
        let stream = TcpStream::connect(self.address).await.map_err(|_| ProbeError::Closed)?;
        // With nobody listening on a loopback port, the kernel can connect a socket to itself.
        if stream.local_addr().is_ok_and(|own| own == self.address) {
            return Err(ProbeError::Closed);
        }
        let Some(path) = &self.healthcheck else { return Ok(()) };
        let (head, body) =
            self.request(stream, path).await.map_err(|_| ProbeError::Garbled)?.into_parts();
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
            tokio::spawn(timeout(LONGEST_TIMEOUT, connection));
            let request = request
                .uri(path)
                .header(HOST, self.address.to_string())
                .header(CONNECTION, "close");
            return Ok(sender.send_request(request.body(Full::<Bytes>::default())?).await?);
        }
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(timeout(LONGEST_TIMEOUT, connection));
        let request = request.uri(format!("http://{}{path}", self.address));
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

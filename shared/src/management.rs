//! This serves the metrics, admin and peer listeners, within limits that leave the rest of the
//! process its descriptors and memory.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::listen::limit_stalls;

const MAX_CONNECTIONS: u64 = 128;
/// One listener takes no more than this fraction of the open-file limit.
const SHARE_OF_DESCRIPTORS: u64 = 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A head may take this long, counted from the connection's start or from its last response.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 64 * 1024;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// This says when a connection's latest request came, if it has had one.
type LastRequest = Arc<Mutex<Option<Instant>>>;

#[derive(Clone)]
struct ManagementServer {
    tls: Option<TlsAcceptor>,
    routes: Router,
    stopping: CancellationToken,
}

/// Serves routes, which are given each connection's peer address, on a task of their own. Once
/// `stopping` is cancelled, the port is closed and each connection ends after its response.
pub fn serve(
    socket: std::net::TcpListener,
    tls: Option<Arc<ServerConfig>>,
    routes: Router,
    stopping: CancellationToken,
) -> io::Result<()> {
    limit_stalls(&socket, STALL_TIMEOUT)?;
    let server =
        ManagementServer { tls: tls.map(TlsAcceptor::from), routes, stopping: stopping.clone() };
    tokio::spawn(stopping.run_until_cancelled_owned(server.accept(TcpListener::from_std(socket)?)));
    Ok(())
}

impl ManagementServer {
    /// At the limit a new connection takes the place of an old one, so that silent connections
    /// cannot keep a health check out.
    async fn accept(self, mut listener: TcpListener) {
        let mut open: Vec<(LastRequest, JoinHandle<io::Result<()>>)> = Vec::new();
        loop {
            let (stream, peer) = Listener::accept(&mut listener).await;
            open.retain(|(_, task)| !task.is_finished());
            let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            if open.len() as u64 >= (descriptors / SHARE_OF_DESCRIPTORS).clamp(1, MAX_CONNECTIONS) {
                // The oldest that has never sent a request goes first, and then the longest idle.
                let least_used = (0..open.len()).min_by_key(|&index| *open[index].0.lock());
                let (_, task) = open.remove(least_used.unwrap_or_default());
                task.abort();
                let _ = task.await;
            }
            let last_request = LastRequest::default();
            let task = tokio::spawn(self.clone().serve(stream, peer, last_request.clone()));
            open.push((last_request, task));
            // A request that is already there is read before a burst of others can displace it.
            tokio::task::yield_now().await;
        }
    }

    async fn serve(
        self,
        stream: TcpStream,
        peer: SocketAddr,
        last_request: LastRequest,
    ) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let stream = match &self.tls {
            Some(tls) => Either::Right(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??),
            None => Either::Left(stream),
        };
        let routes = TowerToHyperService::new(self.routes);
        let service = service_fn(|mut request: http::Request<Incoming>| {
            *last_request.lock() = Some(Instant::now());
            request.extensions_mut().insert(ConnectInfo(peer));
            routes.call(request)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let mut connection = pin!(connection);
        let outcome = match self.stopping.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        outcome.map_err(io::Error::other)
    }
}

//! This is the proxy as a process: its threads, its listeners and its signals.
//!
//! Pingora's own `Server` is not used, because on SIGTERM it sleeps out its whole grace period.

use std::io;
use std::net::TcpListener;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::{self, FrontProxy, Listener, Server, Tls};
use rouse_shared::handover::{self, InheritedListeners};
use rouse_shared::listen::{ListenError, defer_accept};
use rouse_shared::management;
use rouse_shared::signals::StopSignals;
use rouse_shared::state_dir::Socket;
use rouse_shared::tls::{self, TlsError};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::admission::Service;
use crate::dispatch::Dispatcher;
use crate::link::Link;
use crate::listener::ListenerContext;
use crate::policy::{Gateway, ListenerKind, PeerProxies};
use crate::ports::Ports;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::trace::Tracer;
use crate::{health, listener};

/// A new proxy waits this long for its first snapshots before it answers without them.
const FIRST_SYNC_WAIT: Duration = Duration::from_secs(1);
/// If another proxy is serving meanwhile, a new one waits this long before it gives up.
const SUCCESSORS_SYNC_WAIT: Duration = Duration::from_secs(30);
/// Closing an idle connection can cross with a request. So one that is in use gets this long to send
/// another, whose response says that it is the last.
const IDLE_GRACE: Duration = Duration::from_secs(1);
const IDLE_GRACE_WHEN_REPLACED: Duration = Duration::from_secs(5);
/// The port is closed during a shutdown, so streams that have been silent for this long are not waited for.
const STREAM_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("cannot open {path} (server.access_log): {cause}; name a file that Rouse may write")]
    AccessLog { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(
        "no controller has sent snapshots, so the running proxy goes on; upgrade the controller first"
    )]
    NoController,
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Says whether the user must change what they asked for, so that trying again is of no use.
    pub fn is_misuse(&self) -> bool {
        matches!(self, Self::Listen(_) | Self::Tls(_) | Self::AccessLog { .. })
    }
}

/// Runs the proxy until SIGTERM or SIGINT or until another takes its place, and then until its
/// requests have ended. It begins with the listeners that it has `inherited`, and binds the rest.
pub fn run(server: &Server, inherited: InheritedListeners) -> Result<(), Error> {
    // Pingora's coarse timers need a thread that wakes a hundred times a second for ever, which is
    // most of what an idle gateway would cost. This sends every timeout of a second or more to Tokio.
    pingora::time::fast_timeout::set_fast_timeout_to_tokio_threshold(Some(Duration::ZERO));
    let runtime = runtime(server.threads)?;
    let outcome = runtime.block_on(serve(server, inherited));
    runtime.shutdown_background();
    outcome
}

/// Fails as [`run`] would if the access log cannot be written.
pub fn check_access_log(server: &Server) -> Result<(), Error> {
    open_access_log(&server.access_log, &Metrics::new()?).map(drop)
}

fn runtime(threads: u32) -> io::Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    match if threads == 0 { cores } else { threads as usize } {
        1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

async fn serve(server: &Server, mut inherited: InheritedListeners) -> Result<(), Error> {
    let mut stop = StopSignals::new()?;
    let hangups = signal(SignalKind::hangup())?;
    let metrics = Metrics::new()?;
    let access_log = open_access_log(&server.access_log, &metrics)?;
    let tracer = server
        .tracing
        .as_ref()
        .map(|settings| Tracer::start(settings, metrics.traces_lost.clone()))
        .transpose()?;
    let peer_proxies = PeerProxies::new(inherited.roster.clone());
    let (report_requests, requested_reports) = mpsc::unbounded_channel();
    // It lasts as long as the process, and every request would otherwise count itself in and out of it.
    let gateway: &Gateway = Box::leak(Box::new(Gateway::new(
        metrics,
        access_log,
        tracer,
        server.pools.clone(),
        peer_proxies,
        report_requests,
    )));
    let stop_accepting = CancellationToken::new();
    let replaced = CancellationToken::new();

    let listeners = request_listeners(server, gateway, &mut inherited)?;
    let metrics_port = inherited.listener("server.metrics_listen", server.metrics_listen)?;
    let metrics_tls = tls::for_listener(server, Listener::Metrics)?;
    let ports = services_ports(server, gateway, inherited.has_predecessor())?;

    let state_dir = server.state_dir.clone();
    let link = Link::new(gateway, Some(ports.clone()), requested_reports);
    tokio::spawn(async move {
        let connect = || state_dir.connect(Socket::Link);
        link.run(connect, state_dir.path()).await;
    });
    tokio::spawn(reopen_access_log(hangups, gateway));
    // Connections go to the predecessor meanwhile, or wait in the backlog, which is better than being refused.
    match inherited.has_predecessor() {
        true => {
            timeout(SUCCESSORS_SYNC_WAIT, gateway.synced()).await.or(Err(Error::NoController))?
        }
        false => {
            let _ = timeout(FIRST_SYNC_WAIT, gateway.synced()).await;
        }
    }
    let handoff = inherited.take_over();
    let offering_ports = tokio::spawn(ports.clone().offer(server.state_dir.clone()));
    management::serve(metrics_port, metrics_tls, health::router(gateway), replaced.clone())?;
    let mut serving = JoinSet::from_iter(
        listeners
            .into_iter()
            .map(|(socket, context)| listener::serve(socket, context, stop_accepting.clone())),
    );
    info!(listen = %server.listen, metrics = %server.metrics_listen, "proxy started");

    let idle_grace = tokio::select! {
        () = stop.recv() => IDLE_GRACE,
        () = handoff.offer(&server.state_dir, Socket::Proxy, || gateway.peer_proxies.roster()) => {
            replaced.cancel();
            IDLE_GRACE_WHEN_REPLACED
        }
        Some(ended) = serving.join_next() => return Err(ended.map_or_else(io::Error::other, |result| result.err().unwrap_or(io::ErrorKind::NotConnected.into())).into()),
    };
    info!("draining");
    let _ = gateway.drain.set(idle_grace);
    stop_accepting.cancel();
    offering_ports.abort();
    let drain_limit = Duration::from_secs(server.drain_seconds.into());
    let drained = async {
        if replaced.is_cancelled() {
            drain_beside_successor(serving, &ports, gateway, drain_limit).await;
        } else {
            drain_for_shutdown(serving, &ports, gateway).await;
        }
    };
    tokio::select! {
        () = drained => {}
        () = sleep(drain_limit) => {
            warn!("drain_seconds has passed; cutting the requests that remain");
        }
        () = stop.recv() => warn!("told again to stop; cutting the requests that remain"),
    }
    if let Some(log) = &gateway.access_log {
        log.flush();
    }
    if let Some(tracer) = &gateway.tracer {
        tracer.flush().await;
    }
    Ok(())
}

fn request_listeners(
    server: &Server,
    gateway: &'static Gateway,
    inherited: &mut InheritedListeners,
) -> Result<Vec<(TcpListener, ListenerContext)>, Error> {
    let context = |kind, front: &FrontProxy, tls: Option<Arc<ServerConfig>>| ListenerContext {
        dispatcher: Dispatcher::new(gateway, kind, server.fast_lane),
        front: Arc::new(front.clone()),
        tls: tls.map(Into::into),
    };
    let mut listeners = vec![(
        inherited.listener("server.listen", server.listen)?,
        context(
            ListenerKind::Services,
            &server.front,
            tls::for_listener(server, Listener::Services)?,
        ),
    )];
    if let Some(Tls { plain_listen: Some(address), redirect_port, .. }) = server.tls {
        let kind = redirect_port.map_or(ListenerKind::Services, ListenerKind::Redirect);
        listeners.push((
            inherited.listener("tls.plain_listen", address)?,
            context(kind, &server.front, None),
        ));
    }
    if let Some(pools) = &server.pools {
        listeners.push((
            inherited.listener("pools.listen", pools.listen)?,
            context(
                ListenerKind::Pools,
                &FrontProxy::default(),
                tls::for_listener(server, Listener::Pools)?,
            ),
        ));
    }
    // A predecessor may have had the other setting.
    for (socket, _) in &listeners {
        defer_accept(socket, server.defer_accept)?;
    }
    Ok(listeners)
}

fn services_ports(
    server: &Server,
    gateway: &'static Gateway,
    has_predecessor: bool,
) -> io::Result<Ports> {
    let inherited =
        if has_predecessor { handover::ask_for_ports(&server.state_dir)? } else { Vec::new() };
    // Services call each other on these, so there is neither TLS nor a PROXY header.
    let listener = ListenerContext {
        dispatcher: Dispatcher::new(gateway, ListenerKind::Services, server.fast_lane),
        front: Arc::new(FrontProxy { proxy_protocol: false, ..server.front.clone() }),
        tls: None,
    };
    Ok(Ports::new(listener, inherited))
}

/// The successor takes the new connections, so those that are open are left alone for most of the time that there is.
async fn drain_beside_successor(
    serving: JoinSet<io::Result<()>>,
    ports: &Ports,
    gateway: &'static Gateway,
    limit: Duration,
) {
    ports.close();
    tokio::spawn(async move {
        sleep(limit / 4 * 3).await;
        gateway.dismiss_connections();
    });
    tokio::join!(serving.join_all(), ports.http_connections_ended(), ports.tcp_connections_ended());
}

/// The requests that are still running may need their dependencies, so the services' own ports close last.
async fn drain_for_shutdown(serving: JoinSet<io::Result<()>>, ports: &Ports, gateway: &Gateway) {
    let requests_ended = async {
        serving.join_all().await;
        dependents_exited(gateway).await;
        ports.close();
        ports.http_connections_ended().await;
    };
    tokio::select! {
        () = requests_ended => {}
        () = only_silent_streams_left(gateway) => info!("closing the streams that remain, which are silent"),
    }
    dependents_exited(gateway).await;
    ports.close();
    gateway.dismiss_connections();
    ports.tcp_connections_ended().await;
}

async fn dependents_exited(gateway: &Gateway) {
    // A silent stream that counts as a request keeps its service up for as long as this proxy is.
    let is_exiting = |service: &Arc<Service>| {
        let snapshot = &service.view().snapshot;
        snapshot.needs_ports && (service.requests() == (0, 0) || snapshot.routes.is_empty())
    };
    while gateway.metrics.link_up.get() == 1 && gateway.services().iter().any(is_exiting) {
        sleep(STREAM_GRACE / 100).await;
    }
}

async fn only_silent_streams_left(gateway: &Gateway) {
    sleep(STREAM_GRACE).await;
    while !gateway.has_only_silent_streams(STREAM_GRACE) {
        sleep(STREAM_GRACE / 20).await;
    }
}

fn open_access_log(
    setting: &config::AccessLog,
    metrics: &Metrics,
) -> Result<Option<AccessLog>, Error> {
    let path = match setting {
        config::AccessLog::Off => return Ok(None),
        config::AccessLog::Stdout => None,
        config::AccessLog::File(path) => Some(path.clone()),
    };
    AccessLog::open(path.clone(), metrics.access_lines_lost.clone())
        .map(Some)
        .map_err(|cause| Error::AccessLog { path: path.unwrap_or_default(), cause })
}

async fn reopen_access_log(mut hangups: Signal, gateway: &'static Gateway) {
    while hangups.recv().await.is_some() {
        tokio::task::spawn_blocking(move || gateway.access_log.as_ref().map(AccessLog::reopen));
    }
}

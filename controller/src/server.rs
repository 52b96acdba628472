//! The controller as a process: what it owns, what it listens on, and how it ends.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::{Duration, Instant, UNIX_EPOCH};

use rouse_shared::config::{self, Listener, Server};
use rouse_shared::handover::{self, Bequest, Estate};
use rouse_shared::listen::ListenError;
use rouse_shared::management;
use rouse_shared::name::ServiceId;
use rouse_shared::signals::StopSignals;
use rouse_shared::state_dir::Socket;
use rouse_shared::tls::{self, TlsError};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::admin::{Admin, Token, TokenError};
use crate::ceilings::{Allotter, Budget, Source};
use crate::driver::{Driver, Inbox, Input};
use crate::kubernetes::{self, Cluster};
use crate::link::{Exit, Links, Neighbours, Owner, PeerError, Peers};
use crate::local::{self, Local, Scribe};
use crate::metrics::Metrics;
use crate::owner::{Lock, OwnerError, Role};
use crate::planner::{Memory, Planner};
use crate::platform::Platform;
use crate::pools::{Assigner, Key, KeyError};
use crate::reload::{Latest, Loaded};
use crate::warnings::Warnings;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Owner(#[from] OwnerError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::Error),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Handover(#[from] handover::Error),
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Runs the controller until SIGTERM or SIGINT, or until another takes its place. `server` is given
/// apart from the configuration because a controller that is restarted must come back where its proxy
/// expects it. With `is_upgrade`, it takes the place of one that is running.
pub async fn run(server: &Server, loaded: Loaded, is_upgrade: bool) -> Result<(), Error> {
    let state_dir = &server.state_dir;
    let (stop, hangups) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    let mut estate =
        if is_upgrade { Estate::ask(state_dir, Socket::Controller)? } else { Estate::default() };
    // Whatever could fail comes before a predecessor is told to go.
    let early_lock =
        (!estate.has_predecessor()).then(|| Lock::take(state_dir, Role::Controller)).transpose()?;
    let admin_port = estate.listener("server.admin_listen", server.admin_listen)?;
    let admin_tls = tls::for_listener(server, Listener::Admin)?;
    let peer_port = server
        .peering()
        .map(|it| estate.listener("kubernetes.peer_listen", it.listen))
        .transpose()?;
    let peers = server.peering().map(|it| Peers::read(&it.secret_file)).transpose()?;
    let token = Token::for_server(server)?;
    let key = Key::for_server(server, loaded.config.key.as_ref())?;
    let assigner = server.pools.clone().zip(key).map(|(settings, key)| Assigner { settings, key });
    let (warnings, owner) = (Warnings::default(), watch::Sender::new(Owner::Unknown));
    let cluster = match &server.platform {
        config::Platform::Local => None,
        config::Platform::Kubernetes(settings) => {
            Some(Cluster::connect(server, settings, &owner, &warnings).await?)
        }
    };
    let bequest = estate.take_over();
    let _lock = match early_lock {
        Some(lock) => lock,
        None => Lock::inherit(state_dir, Role::Controller).await?,
    };

    let (inbox, inputs) = Inbox::new();
    let room = cluster.as_ref().map_or_else(
        || Source::Machine(Budget::of(&server.capacity)),
        |it| Source::Cluster(it.api().client),
    );
    let allotter = Allotter::start(&server.capacity, room, inbox.clone(), warnings.clone())?;
    let links = Links {
        inbox: inbox.clone(),
        owner: owner.subscribe(),
        peers,
        neighbours: Neighbours::default(),
        warnings,
    };
    let admin = Admin {
        links: links.clone(),
        allotter: allotter.clone(),
        metrics: Metrics::new()?,
        server: server.clone().into(),
        token,
        cluster: cluster.as_ref().map(Cluster::api),
        public_key: assigner.as_ref().map(|it| it.key.public_pem()),
    };
    let (stopping, hurry) = (CancellationToken::new(), CancellationToken::new());
    management::serve(admin_port, admin_tls, admin.tcp_router(), stopping.clone())?;
    if let Some((port, peers)) = peer_port.zip(links.peers.as_ref()) {
        management::serve(port, Some(peers.server.clone()), admin.peer_router(), stopping.clone())?;
    }
    tokio::spawn(
        axum::serve(state_dir.listen(Socket::Admin)?, admin.socket_router()).into_future(),
    );
    tokio::spawn(links.clone().serve(state_dir.listen(Socket::Link)?));
    tokio::spawn(await_end(stop, bequest, server.clone(), links, stopping.clone(), hurry.clone()));

    let config = Latest::follow(loaded, server.clone(), hangups);
    let work = Work { server, metrics: admin.metrics, owner: &owner, inputs, hurry: &hurry };
    match cluster {
        None => {
            let (memories, scribe) = (local::recall(state_dir)?, Scribe::start(state_dir.clone())?);
            let config = config.hand_to(inbox.clone());
            let platform = Local::take_over(
                server,
                config,
                &memories,
                assigner,
                scribe.clone(),
                inbox,
                allotter,
            )?;
            let exit = work.drive(platform, memories).await;
            scribe.finish().await;
            if exit == Some(Exit::LeaveInstances) {
                info!("a proxy is still serving; leaving the instances for the next controller");
            } else {
                local::stop_all(state_dir, &hurry).await?;
            }
            Ok(())
        }
        // Pods are Kubernetes' to keep, and outlast any gateway.
        Some(cluster) => {
            let drive = async |platform, memories| _ = work.drive(platform, memories).await;
            Ok(cluster.own(config, assigner, inbox, allotter, &stopping, drive).await?)
        }
    }
}

/// Decides when the controller exits, and what becomes of the instances.
async fn await_end(
    mut stop: StopSignals,
    bequest: Bequest,
    server: Server,
    links: Links,
    stopping: CancellationToken,
    hurry: CancellationToken,
) {
    let is_replaced = tokio::select! {
        () = stop.recv() => false,
        () = bequest.offer(&server.state_dir, Socket::Controller, BTreeSet::new) => true,
    };
    let orderly = async {
        let exit =
            if is_replaced { Exit::LeaveInstances } else { links.neighbours.parting().await };
        links.inbox.send(Input::Shutdown(exit));
        stopping.cancel();
        std::future::pending::<()>().await
    };
    tokio::select! {
        () = orderly => {}
        () = stop.recv() => [&stopping, &hurry].into_iter().for_each(CancellationToken::cancel),
    }
}

/// What is left to do once a platform has been taken over.
struct Work<'a> {
    server: &'a Server,
    metrics: Metrics,
    owner: &'a watch::Sender<Owner>,
    inputs: UnboundedReceiver<Input>,
    hurry: &'a CancellationToken,
}

impl Work<'_> {
    /// `None` if it was hurried.
    async fn drive(
        self,
        platform: impl Platform + 'static,
        memories: HashMap<ServiceId, Memory>,
    ) -> Option<Exit> {
        let Self { server, metrics, owner, inputs, hurry } = self;
        let drain_limit = Duration::from_secs(server.drain_seconds.into());
        let now = Instant::now();
        let epoch =
            UNIX_EPOCH.elapsed().ok().and_then(|since| now.checked_sub(since)).unwrap_or(now);
        let planner = Planner::new(memories, drain_limit, fastrand::u64(..), epoch, now)
            .with_pools(server.pools.clone())
            .among_gateways(server.peering().is_some(), now);
        owner.send_replace(Owner::This);
        info!(admin = %server.admin_listen, state_dir = %server.state_dir.path().display(), "controller started");
        hurry
            .run_until_cancelled(Driver::new(planner, Box::new(platform), metrics).run(inputs))
            .await
    }
}

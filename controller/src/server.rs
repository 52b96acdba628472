//! This is the controller as a process: what it listens on, and how it ends.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use rouse_shared::config::{Listener, Loaded, Server};
use rouse_shared::handover::{self, InheritedListeners, ListenerHandoff};
use rouse_shared::listen::ListenError;
use rouse_shared::management;
use rouse_shared::signals::StopSignals;
use rouse_shared::state_dir::{Socket, StateDir};
use rouse_shared::tls::{self, TlsError};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::admin::{Admin, Token, TokenError};
use crate::allocator::AllocatorTask;
use crate::controller::{Controller, Startup};
use crate::driver::{DriverHandle, DriverInput};
use crate::link::{ExitPlan, LocalProxies, OwnerConnector, PeerError, Peers, open_peer_record};
use crate::lock::{Lock, LockRole, OwnerError};
use crate::planner::Event;
use crate::platform::PlatformError;
use crate::platforms;
use crate::pools::{Assigner, KeyError, SigningKey};
use crate::reload::LiveConfig;

const CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Owner(#[from] OwnerError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0}")]
    Platform(PlatformError),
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
    Io(#[from] io::Error),
}

impl Error {
    /// Says whether the user must change what they asked for, so that trying again is of no use.
    pub fn is_misuse(&self) -> bool {
        !matches!(self, Self::Platform(_) | Self::Handover(_) | Self::Io(_))
    }
}

/// This says whether and how the controller is to exit.
#[derive(Default)]
struct Shutdown {
    exit: OnceLock<ExitPlan>,
    stopping: CancellationToken,
    /// A second signal has come, so instances get no grace.
    hurry: CancellationToken,
}

/// Runs the controller until SIGTERM or SIGINT, or until another takes its place. `server` is given
/// apart from the configuration because a controller that is restarted must come back where its proxy
/// expects it. With `is_upgrade`, it takes the place of one that is running.
pub async fn run(server: &Server, loaded: Loaded, is_upgrade: bool) -> Result<(), Error> {
    let state_dir = &server.state_dir;
    let signals = StopSignals::new()?;
    let hangups = signal(SignalKind::hangup())?;
    let mut inherited = if is_upgrade {
        InheritedListeners::ask(state_dir, Socket::Controller)?
    } else {
        InheritedListeners::default()
    };

    // Whatever could fail comes before a predecessor is told to go.
    let early_lock = (!inherited.has_predecessor())
        .then(|| Lock::take(state_dir, LockRole::Controller))
        .transpose()?;
    let admin_port = inherited.listener("server.admin_listen", server.admin_listen)?;
    let admin_tls = tls::for_listener(server, Listener::Admin)?;
    let peering = match server.peering() {
        Some(peering) => {
            let port = inherited.listener("kubernetes.peer_listen", peering.listen)?;
            Some((port, Peers::read(&peering.secret_file)?))
        }
        None => None,
    };
    let peers = peering.as_ref().map(|(_, peers)| peers.clone());
    let token = Token::for_server(server)?;
    let key = SigningKey::for_server(server, loaded.config.key.as_ref())?;
    let assigner = server.pools.clone().zip(key).map(|(settings, key)| Assigner { settings, key });
    let platform = platforms::choose(server);
    let connector = peers.clone().map(|peers| Arc::new(peers) as Arc<dyn OwnerConnector>);
    let (controller, allocator) =
        Controller::connect(server, &*platform, connector).await.map_err(Error::Platform)?;

    let handoff = inherited.take_over();
    let lock = match early_lock {
        Some(lock) => lock,
        None => Lock::inherit(state_dir, LockRole::Controller).await?,
    };
    tokio::spawn(lock.keep());
    let has_peers = match peering {
        Some(_) => open_peer_record(state_dir)?,
        None => watch::Sender::new(false),
    };
    if let Some(allocator) = allocator {
        run_on_own_thread(allocator)?;
    }
    let admin = Admin {
        links: controller.links.clone(),
        allocator: controller.allocator.clone(),
        metrics: controller.metrics.clone(),
        logs: controller.logs.clone(),
        server: server.clone().into(),
        peers,
        token,
        public_key: assigner.as_ref().map(|assigner| assigner.key.public_pem()),
    };
    let shutdown = Arc::new(Shutdown::default());
    management::serve(admin_port, admin_tls, admin.tcp_router(), shutdown.stopping.clone())?;
    if let Some((port, peers)) = peering {
        management::serve(
            port,
            Some(peers.server),
            admin.peer_router(),
            shutdown.stopping.clone(),
        )?;
    }
    tokio::spawn(
        axum::serve(state_dir.listen(Socket::Admin)?, admin.socket_router()).into_future(),
    );
    tokio::spawn(controller.links.clone().serve(state_dir.listen(Socket::Link)?));
    let local_proxies = controller.links.local_proxies.clone();
    tokio::spawn(shutdown.clone().follow(signals, handoff, state_dir.clone(), local_proxies));

    let live_config = LiveConfig::follow(loaded, server.clone(), hangups);
    let startup = Startup {
        config: Box::new(|driver| live_config.hand_to(driver)),
        assigner,
        epoch: epoch(),
        has_peers,
    };
    tokio::spawn(follow_clock(startup.epoch, controller.links.driver.clone()));
    controller.run(startup, &shutdown.stopping).await.map_err(Error::Platform)?;
    if shutdown.exit.get() == Some(&ExitPlan::LeaveInstances) {
        info!("a proxy is still serving; leaving the instances for the next controller");
    } else {
        platform.stop_instances(&shutdown.hurry).await?;
    }
    Ok(())
}

impl Shutdown {
    /// Decides when the controller exits, and what becomes of the instances.
    async fn follow(
        self: Arc<Self>,
        mut signals: StopSignals,
        handoff: ListenerHandoff,
        state_dir: StateDir,
        local_proxies: LocalProxies,
    ) {
        let is_replaced = tokio::select! {
            () = signals.recv() => false,
            () = handoff.offer(&state_dir, Socket::Controller, BTreeSet::new) => true,
        };
        let orderly = async {
            let exit = if is_replaced {
                ExitPlan::LeaveInstances
            } else {
                local_proxies.wait_for_exit().await
            };
            self.exit.get_or_init(|| exit);
            self.stopping.cancel();
            std::future::pending::<()>().await
        };
        tokio::select! {
            () = orderly => {}
            () = signals.recv() => {}
        }
        self.stopping.cancel();
        self.hurry.cancel();
    }
}

/// In a large cluster one allocation takes long enough to be felt in a wake.
fn run_on_own_thread(allocator: AllocatorTask) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new()
        .name("allocator".into())
        .spawn(move || runtime.block_on(allocator.run()))?;
    Ok(())
}

/// The planner's clock stands still while the machine is suspended, and does not follow when the time of day is set.
async fn follow_clock(mut known: Instant, driver: DriverHandle) {
    loop {
        tokio::time::sleep(CLOCK_CHECK_PERIOD).await;
        let current = epoch();
        if current.max(known) - current.min(known) > Duration::from_secs(1) {
            known = current;
            driver.send(DriverInput::Reports(vec![Event::ClockSet(current).into()]));
        }
    }
}

fn epoch() -> Instant {
    let now = Instant::now();
    UNIX_EPOCH.elapsed().ok().and_then(|since| now.checked_sub(since)).unwrap_or(now)
}

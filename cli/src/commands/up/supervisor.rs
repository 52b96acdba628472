//! This keeps one proxy and one controller running, replaces them, and stops them in order.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rouse_shared::config::Server;
use rouse_shared::handover::{self, InheritedListeners, ListenerHandoff};
use rouse_shared::signals::StopSignals;
use rouse_shared::state_dir::StateDir;
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::child::{Child, ChildKind, Launcher, StartMode};
use super::upgrade::{Children, Upgrade, UpgradeResult};
use crate::client::Client;

/// A child that lived this long is restarted at once; otherwise the pauses grow up to it.
const STABLE_AFTER: Duration = Duration::from_secs(2);
/// This is longer than a successor takes to give up by itself.
const SUCCESSORS_TIME: Duration = Duration::from_secs(40);
const SHUTDOWN_NOTICE_TIME: Duration = Duration::from_secs(2);

pub struct Supervisor {
    launcher: Launcher,
    state_dir: StateDir,
    /// These are in the order in which they are stopped: the proxy's held requests may still need a
    /// wake.
    slots: [ChildSlot; 2],
    /// These have been replaced, and exit when their requests have ended.
    retiring: Vec<Child>,
    /// Once the supervisor is stopping, it will exit with this.
    ending: Option<Result<()>>,
    /// Both children have come up. Until then, one that gives up would only do so again.
    started: CancellationToken,
    hurry: CancellationToken,
    exits: unix::Signal,
    hangups: unix::Signal,
}

struct ChildSlot {
    kind: ChildKind,
    /// A child that dies comes back with these settings.
    server: Server,
    child: Option<Child>,
    /// The child began then, or the next one is to.
    begins: Instant,
    pause: Duration,
    is_stopping: bool,
}

impl Supervisor {
    pub fn new(
        launcher: Launcher,
        server: &Server,
        started: CancellationToken,
        hurry: CancellationToken,
    ) -> io::Result<Self> {
        let slot = |kind| ChildSlot {
            kind,
            server: server.clone(),
            child: None,
            begins: Instant::now(),
            pause: Duration::ZERO,
            is_stopping: false,
        };
        Ok(Self {
            launcher,
            state_dir: server.state_dir.clone(),
            slots: [ChildKind::Proxy, ChildKind::Controller].map(slot),
            retiring: Vec::new(),
            ending: None,
            started,
            hurry,
            exits: signal(SignalKind::child())?,
            hangups: signal(SignalKind::hangup())?,
        })
    }

    /// Replaces the previous release's children, and then runs. One that cannot be replaced stays.
    pub async fn take_over(mut self, children: Children, stop: &mut StopSignals) -> Result<()> {
        let [proxy, controller] = &mut self.slots;
        proxy.child = children.proxy;
        controller.child = children.controller;
        self.retiring = children.retiring;
        self.started.cancel();
        // A proxy serves without a controller that it understands, so the controller goes first.
        let replaced = match self.replace(ChildKind::Controller).await {
            Ok(()) => self.replace(ChildKind::Proxy).await,
            failed => failed,
        };
        // A child that was not replaced keeps its own settings, since the new ones may be why.
        for slot in &mut self.slots {
            if let Some(server) = slot.child.and_then(Child::settings) {
                slot.server = server;
            }
        }
        let listeners = self.slots[ChildKind::Proxy as usize].server.request_listeners();
        let inherited = InheritedListeners::ask(&self.state_dir, ChildKind::Proxy.socket());
        self.launcher.ports =
            inherited.ok().and_then(|inherited| inherited.copy(listeners).ok()).unwrap_or_default();
        match &replaced {
            Ok(()) => info!(version = env!("CARGO_PKG_VERSION"), "upgraded"),
            Err(error) => error!(%error, "the upgrade is incomplete"),
        }
        self.run(replaced.map_err(|error| error.to_string()), stop).await
    }

    async fn replace(&mut self, kind: ChildKind) -> Result<()> {
        let slot = &mut self.slots[kind as usize];
        let successor = self.launcher.start(slot.kind, StartMode::Upgrade, &slot.server)?;
        let deadline = Instant::now() + SUCCESSORS_TIME;
        while handover::current_owner(&self.state_dir, slot.kind.socket()) != Some(successor.0) {
            if let Some(status) = successor.reap() {
                bail!(
                    "the new {} ended ({status}), and the old one goes on; the gateway's log says why",
                    slot.kind.name()
                );
            } else if Instant::now() > deadline {
                successor.signal(Signal::KILL);
            }
            sleep(Duration::from_millis(5)).await;
        }
        self.retiring.extend(slot.child.replace(successor));
        Ok(())
    }

    /// Runs until every child has exited.
    pub async fn run(mut self, last_upgrade: UpgradeResult, stop: &mut StopSignals) -> Result<()> {
        let (requests, mut upgrades) = mpsc::channel(1);
        let upgrade = Upgrade {
            program: self.launcher.program.clone(),
            state_dir: self.state_dir.clone(),
            children: None,
        };
        let upgrade_server = tokio::spawn(upgrade.serve(last_upgrade, requests));
        loop {
            self.reap();
            self.stop_children();
            self.start_missing();
            if self.slots.iter().all(|slot| slot.is_stopping) && self.children().next().is_none() {
                return self.ending.unwrap_or(Ok(()));
            }
            let next_start =
                self.slots.iter().filter(|slot| slot.needs_child()).map(|slot| slot.begins).min();
            tokio::select! {
                biased;
                () = stop.recv() => if self.ending.is_some() {
                    self.hurry.cancel();
                } else {
                    info!("stopping once requests have ended; signal again to stop now");
                    let _ = sd_notify::notify(false, &[NotifyState::Stopping]);
                    self.ending = Some(Ok(()));
                    upgrade_server.abort();
                    self.tell_controller_of_shutdown().await;
                },
                _ = self.exits.recv() => {}
                _ = self.hangups.recv() => { for child in self.children() { child.signal(Signal::HUP); } },
                () = sleep_until(next_start.unwrap_or_else(Instant::now)), if next_start.is_some() => {}
                Some(request) = upgrades.recv(), if self.ending.is_none() && self.started.is_cancelled() => {
                    let [proxy, controller] = self.slots.each_ref().map(|slot| slot.child);
                    request.execute(Children { proxy, controller, retiring: self.retiring.clone() }).await;
                }
            }
        }
    }

    /// A controller that hears this in time stops each dependent while it can still reach its dependencies.
    async fn tell_controller_of_shutdown(&self) {
        if self.slots[ChildKind::Controller as usize]
            .server
            .platform
            .capabilities()
            .ends_with_gateway
        {
            let client = Client { state_dir: self.state_dir.clone() };
            let _ = timeout(SHUTDOWN_NOTICE_TIME, client.begin_shutdown()).await;
        }
    }

    fn children(&self) -> impl Iterator<Item = Child> {
        self.slots.iter().filter_map(|slot| slot.child).chain(self.retiring.iter().copied())
    }

    fn reap(&mut self) {
        self.retiring.retain(|child| child.reap().is_none());
        for slot in &mut self.slots {
            let Some(status) = slot.child.and_then(Child::reap) else { continue };
            slot.back_off();
            if !self.started.is_cancelled() && status.code().is_some_and(|code| code != 0) {
                slot.is_stopping = true;
                self.ending.get_or_insert(Err(anyhow!("the {} could not start", slot.kind.name())));
            } else if !slot.is_stopping {
                warn!(%status, "the {} exited; restarting it", slot.kind.name());
            }
        }
    }

    fn stop_children(&mut self) {
        let mut is_due = self.ending.is_some();
        if is_due {
            self.launcher.ports = ListenerHandoff::default();
        }
        for slot in &mut self.slots {
            if is_due && !slot.is_stopping {
                slot.is_stopping = true;
                if let Some(child) = slot.child {
                    child.signal(Signal::TERM);
                    child.signal(Signal::CONT);
                }
            }
            is_due &= slot.child.is_none() && self.retiring.is_empty();
        }
        if self.hurry.is_cancelled() {
            for slot in &mut self.slots {
                slot.is_stopping = true;
            }
            for child in self.children() {
                child.signal(Signal::KILL);
            }
        }
    }

    fn start_missing(&mut self) {
        for slot in
            self.slots.iter_mut().filter(|slot| slot.needs_child() && slot.begins <= Instant::now())
        {
            slot.begins = Instant::now();
            match self.launcher.start(slot.kind, StartMode::Fresh, &slot.server) {
                Ok(child) => slot.child = Some(child),
                Err(cause) => {
                    error!(%cause, "cannot run the {}; trying again", slot.kind.name());
                    slot.back_off();
                }
            }
        }
    }
}

impl ChildSlot {
    fn needs_child(&self) -> bool {
        self.child.is_none() && !self.is_stopping
    }

    fn back_off(&mut self) {
        self.pause = match self.begins.elapsed() {
            lived if lived >= STABLE_AFTER => Duration::ZERO,
            _ => (self.pause * 2).clamp(Duration::from_millis(20), STABLE_AFTER),
        };
        self.child = None;
        self.begins = Instant::now() + self.pause;
    }
}

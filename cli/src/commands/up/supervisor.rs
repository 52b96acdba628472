//! Keeping one proxy and one controller running, replacing them, and stopping them in order.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rouse_shared::handover;
use rouse_shared::signals::StopSignals;
use rouse_shared::state_dir::StateDir;
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::child::{Child, Launcher, Part, StartMode};
use super::succession::{Children, Outcome, Succession};

/// A child that lived this long is restarted at once; otherwise the pauses grow up to it.
const STABLE_AFTER: Duration = Duration::from_secs(2);
/// This is longer than a successor takes to give up by itself.
const SUCCESSORS_TIME: Duration = Duration::from_secs(40);

pub struct Supervisor {
    launcher: Launcher,
    state_dir: StateDir,
    /// These are in the order in which they are stopped: the proxy's held requests may still need a
    /// wake.
    posts: [Post; 2],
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

struct Post {
    part: Part,
    child: Option<Child>,
    /// The child began then, or the next one is to.
    begins: Instant,
    pause: Duration,
    is_dismissed: bool,
}

impl Supervisor {
    pub fn new(
        launcher: Launcher,
        state_dir: StateDir,
        started: CancellationToken,
        hurry: CancellationToken,
    ) -> io::Result<Self> {
        let post = |part| Post {
            part,
            child: None,
            begins: Instant::now(),
            pause: Duration::ZERO,
            is_dismissed: false,
        };
        Ok(Self {
            launcher,
            state_dir,
            posts: [Part::Proxy, Part::Controller].map(post),
            retiring: Vec::new(),
            ending: None,
            started,
            hurry,
            exits: signal(SignalKind::child())?,
            hangups: signal(SignalKind::hangup())?,
        })
    }

    /// Replaces the previous release's children, and then runs. One that cannot be replaced stays.
    pub async fn succeed(mut self, children: Children, stop: &mut StopSignals) -> Result<()> {
        let [proxy, controller] = &mut self.posts;
        proxy.child = children.proxy;
        controller.child = children.controller;
        self.retiring = children.retiring;
        self.started.cancel();
        // A proxy serves without a controller that it understands, so the controller goes first.
        let replaced = match self.replace(Part::Controller).await {
            Ok(()) => self.replace(Part::Proxy).await,
            failed => failed,
        };
        match &replaced {
            Ok(()) => info!(version = env!("CARGO_PKG_VERSION"), "upgraded"),
            Err(error) => error!(%error, "the upgrade is incomplete"),
        }
        self.run(replaced.map_err(|error| error.to_string()), stop).await
    }

    async fn replace(&mut self, part: Part) -> Result<()> {
        let post = &mut self.posts[part as usize];
        let successor = self.launcher.start(post.part, StartMode::Upgrade)?;
        let deadline = Instant::now() + SUCCESSORS_TIME;
        while handover::incumbent(&self.state_dir, post.part.socket()) != Some(successor.0) {
            if let Some(status) = successor.reap() {
                bail!(
                    "the new {} ended ({status}), and the old one goes on; the gateway's log says why",
                    post.part.name()
                );
            } else if Instant::now() > deadline {
                successor.signal(Signal::KILL);
            }
            sleep(Duration::from_millis(5)).await;
        }
        self.retiring.extend(post.child.replace(successor));
        Ok(())
    }

    /// Runs until every child has exited.
    pub async fn run(mut self, last_upgrade: Outcome, stop: &mut StopSignals) -> Result<()> {
        let (requests, mut upgrades) = mpsc::channel(1);
        let succession = Succession {
            program: self.launcher.program.clone(),
            state_dir: self.state_dir.clone(),
            children: None,
        };
        let desk = tokio::spawn(succession.serve(last_upgrade, requests));
        loop {
            self.reap();
            self.dismiss();
            self.fill_posts();
            if self.posts.iter().all(|post| post.is_dismissed) && self.children().next().is_none() {
                return self.ending.unwrap_or(Ok(()));
            }
            let next_start =
                self.posts.iter().filter(|post| post.is_vacant()).map(|post| post.begins).min();
            tokio::select! {
                biased;
                () = stop.recv() => if self.ending.is_some() {
                    self.hurry.cancel();
                } else {
                    info!("stopping once requests have ended; signal again to stop now");
                    let _ = sd_notify::notify(false, &[NotifyState::Stopping]);
                    self.ending = Some(Ok(()));
                    desk.abort();
                },
                _ = self.exits.recv() => {}
                _ = self.hangups.recv() => { for child in self.children() { child.signal(Signal::HUP); } },
                () = sleep_until(next_start.unwrap_or_else(Instant::now)), if next_start.is_some() => {}
                Some(request) = upgrades.recv(), if self.ending.is_none() && self.started.is_cancelled() => {
                    let [proxy, controller] = self.posts.each_ref().map(|post| post.child);
                    request.grant(Children { proxy, controller, retiring: self.retiring.clone() }).await;
                }
            }
        }
    }

    fn children(&self) -> impl Iterator<Item = Child> {
        self.posts.iter().filter_map(|post| post.child).chain(self.retiring.iter().copied())
    }

    fn reap(&mut self) {
        self.retiring.retain(|child| child.reap().is_none());
        for post in &mut self.posts {
            let Some(status) = post.child.and_then(Child::reap) else { continue };
            post.vacate();
            if !self.started.is_cancelled() && status.code().is_some_and(|code| code != 0) {
                post.is_dismissed = true;
                self.ending.get_or_insert(Err(anyhow!("the {} could not start", post.part.name())));
            } else if !post.is_dismissed {
                warn!(%status, "the {} exited; restarting it", post.part.name());
            }
        }
    }

    fn dismiss(&mut self) {
        let mut is_due = self.ending.is_some();
        for post in &mut self.posts {
            if is_due && !post.is_dismissed {
                post.is_dismissed = true;
                if let Some(child) = post.child {
                    child.signal(Signal::TERM);
                    child.signal(Signal::CONT);
                }
            }
            is_due &= post.child.is_none() && self.retiring.is_empty();
        }
        if self.hurry.is_cancelled() {
            for post in &mut self.posts {
                post.is_dismissed = true;
            }
            for child in self.children() {
                child.signal(Signal::KILL);
            }
        }
    }

    fn fill_posts(&mut self) {
        for post in
            self.posts.iter_mut().filter(|post| post.is_vacant() && post.begins <= Instant::now())
        {
            post.begins = Instant::now();
            match self.launcher.start(post.part, StartMode::Fresh) {
                Ok(child) => post.child = Some(child),
                Err(cause) => {
                    error!(%cause, "cannot run the {}; trying again", post.part.name());
                    post.vacate();
                }
            }
        }
    }
}

impl Post {
    fn is_vacant(&self) -> bool {
        self.child.is_none() && !self.is_dismissed
    }

    fn vacate(&mut self) {
        self.pause = match self.begins.elapsed() {
            lived if lived >= STABLE_AFTER => Duration::ZERO,
            _ => (self.pause * 2).clamp(Duration::from_millis(20), STABLE_AFTER),
        };
        self.child = None;
        self.begins = Instant::now() + self.pause;
    }
}

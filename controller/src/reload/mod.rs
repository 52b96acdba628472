//! This loads the configuration again on SIGHUP or when a file changes. What is not a whole and
//! valid configuration is reported, and changes nothing.

mod truncation;
mod watcher;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rouse_shared::config::{Config, Invalid, Loaded, Overrides, Problem, Server, Severity};
use rouse_shared::state_dir::StateDir;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tracing::{error, info, warn};

use crate::driver::{DriverHandle, DriverInput};
use crate::store::{self, Durability};
use crate::task::unblock;
use watcher::Watcher;

/// Returns the configuration that was last in force, for a controller that is restarted while the
/// files have a mistake in them.
pub fn load_last_good(state_dir: &StateDir, overrides: &Overrides) -> Option<Loaded> {
    Loaded::check(store::read(&last_good(state_dir)).ok()??, overrides).ok()
}

pub fn save_as_last_good(loaded: &Loaded, state_dir: &StateDir) -> io::Result<()> {
    store::write(&last_good(state_dir), &loaded.documents, Durability::Crash)
}

fn last_good(state_dir: &StateDir) -> PathBuf {
    state_dir.path().join("last-good-config.json")
}

/// This is what the files were last found to say.
#[derive(Clone)]
struct ReloadResult {
    in_force: Arc<Loaded>,
    rejected: Option<Invalid>,
}

/// This is the configuration, kept current from the start, so that a controller which has long
/// waited for the Lease does not take over with an old one.
pub struct LiveConfig(watch::Receiver<ReloadResult>);

impl LiveConfig {
    /// `server` has the settings that the processes started with.
    pub fn follow(loaded: Loaded, server: Server, hangups: Signal) -> Self {
        let in_force = Arc::new(loaded);
        let (results, latest) =
            watch::channel(ReloadResult { in_force: in_force.clone(), rejected: None });
        tokio::spawn(Reloader { in_force, server, rejected: None, results }.run(hangups));
        Self(latest)
    }

    /// Returns the configuration as it is now. The driver is told of every change from here on.
    pub fn hand_to(mut self, driver: DriverHandle) -> Config {
        let mut told = self.0.borrow().in_force.clone();
        let config = told.config.clone();
        tokio::spawn(async move {
            while self.0.changed().await.is_ok() {
                let ReloadResult { in_force, rejected } = self.0.borrow_and_update().clone();
                if !Arc::ptr_eq(&in_force, &told) {
                    driver.send(DriverInput::Reloaded(Ok(Box::new(in_force.config.clone()))));
                    told = in_force;
                }
                if let Some(rejected) = rejected {
                    driver.send(DriverInput::Reloaded(Err(rejected)));
                }
            }
        });
        config
    }
}

struct Reloader {
    in_force: Arc<Loaded>,
    server: Server,
    rejected: Option<Invalid>,
    results: watch::Sender<ReloadResult>,
}

impl Reloader {
    async fn run(mut self, mut hangups: Signal) {
        let mut watcher = Watcher::new();
        let mut is_asked = false;
        self.save().await;
        loop {
            // Watching comes before reading, so that no change falls between the two.
            let in_force = self.in_force.clone();
            watcher = unblock(move || {
                watcher.follow(&in_force);
                watcher
            })
            .await;
            let is_new = self.reload(std::mem::take(&mut is_asked)).await;
            if is_new {
                continue;
            }
            unblock(rouse_shared::heap::shrink).await;
            is_asked = tokio::select! {
                () = watcher.changed() => false,
                _ = hangups.recv() => true,
            };
        }
    }

    /// Reads the files, and says whether there is a new configuration.
    async fn reload(&mut self, is_asked: bool) -> bool {
        let in_force = self.in_force.clone();
        let loaded = unblock(move || in_force.read_again()).await;
        let loaded = loaded.and_then(|new| self.check_platform(new));
        let loaded = loaded.and_then(|new| match truncation::find(&self.in_force, &new) {
            Some(problem) if !is_asked => Err(problem.into()),
            _ => Ok(new),
        });
        match loaded {
            Ok(new) => {
                let is_new =
                    new.documents != self.in_force.documents || new.config != self.in_force.config;
                if self.rejected.take().is_some() || is_new || is_asked {
                    self.accept(new);
                    self.save().await;
                }
                is_new
            }
            Err(invalid) => {
                if is_asked || self.rejected.as_ref() != Some(&invalid) {
                    self.reject(invalid);
                }
                false
            }
        }
    }

    /// The services of one platform are of no use to the other.
    fn check_platform(&self, new: Loaded) -> Result<Loaded, Invalid> {
        if new.config.server.platform.name() == self.server.platform.name() {
            return Ok(new);
        }
        let message = "`platform` cannot change while Rouse runs";
        Err(Problem::of_file(new.documents.main.path, message, "restart Rouse").into())
    }

    fn accept(&mut self, new: Loaded) {
        let config = &new.config;
        for remark in
            config.remarks.iter().filter(|remark| !self.in_force.config.remarks.contains(remark))
        {
            match remark.severity {
                Severity::Notice => info!("{remark}"),
                _ => warn!("{remark}"),
            }
        }
        if self.server.needs_restart_for(&config.server) {
            warn!(
                "[server], [tls], [tracing], [capacity], [kubernetes] or [pools] has changed; restart Rouse or run `rouse upgrade` to apply that part"
            );
        }
        info!(services = config.services.len(), "configuration reloaded");
        self.in_force = Arc::new(new);
        self.results.send_replace(ReloadResult { in_force: self.in_force.clone(), rejected: None });
    }

    fn reject(&mut self, invalid: Invalid) {
        for problem in &invalid.0 {
            error!(%problem, "configuration not reloaded; the last good one stays in force");
        }
        self.results.send_modify(|result| result.rejected = Some(invalid.clone()));
        self.rejected = Some(invalid);
    }

    async fn save(&self) {
        let in_force = self.in_force.clone();
        let state_dir = self.server.state_dir.clone();
        if let Err(error) = unblock(move || save_as_last_good(&in_force, &state_dir)).await {
            warn!(%error, "cannot keep a copy of the configuration in the state directory");
        }
    }
}

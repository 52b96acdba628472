//! This loads the configuration again on SIGHUP or when a file changes. A mistake is reported, and what it
//! concerns stays as it was.

mod truncation;
mod watcher;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rouse_shared::config::{
    Config, Documents, Invalid, Loaded, Overrides, PlatformName, Problem, Server, Severity,
};
use rouse_shared::state_dir::StateDir;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tracing::{error, info, warn};

use crate::driver::{DriverHandle, DriverInput};
use crate::store::{self, Durability};
use crate::task::unblock;
use watcher::Watcher;

/// A mistake may be mended in a file that is not watched, because nothing in force names it.
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// Reads the files for a gateway that is starting. An application file with a mistake in it has its last
/// good text, or is left out.
pub fn load(path: &Path, overrides: &Overrides) -> Result<Loaded, Invalid> {
    Loaded::start(path, overrides, |config| last_good_documents(&config.server.state_dir))
}

/// Returns the configuration that was last in force, for a controller that is restarted while the
/// files have a mistake in them.
pub fn load_last_good(state_dir: &StateDir, overrides: &Overrides) -> Option<Loaded> {
    Loaded::restore(&last_good_documents(state_dir)?, overrides).ok()
}

fn last_good_documents(state_dir: &StateDir) -> Option<Documents> {
    store::read(&last_good(state_dir)).ok()?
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
    config: Arc<Config>,
    errors: Vec<Problem>,
}

/// This is the configuration, kept current from the start, so that a controller which has long
/// waited for the Lease does not take over with an old one.
pub struct LiveConfig(watch::Receiver<ReloadResult>);

impl LiveConfig {
    /// `server` has the settings that the processes started with.
    pub fn follow(loaded: Loaded, server: Server, hangups: Signal) -> Self {
        let first = ReloadResult { config: Arc::new(loaded.config.clone()), errors: Vec::new() };
        let (results, latest) = watch::channel(first);
        tokio::spawn(Reloader { in_force: Arc::new(loaded), server, results }.run(hangups));
        Self(latest)
    }

    /// Returns the configuration as it is now. The driver is told of every change from here on.
    pub fn hand_to(mut self, driver: DriverHandle) -> Config {
        let mut told = self.0.borrow().config.clone();
        let config = Config::clone(&told);
        tokio::spawn(async move {
            while self.0.changed().await.is_ok() {
                let ReloadResult { config, errors } = self.0.borrow_and_update().clone();
                if !Arc::ptr_eq(&config, &told) {
                    driver.send(DriverInput::Reloaded(Box::new(Config::clone(&config))));
                    told = config;
                }
                driver.send(DriverInput::ConfigErrors(errors));
            }
        });
        config
    }
}

struct Reloader {
    in_force: Arc<Loaded>,
    server: Server,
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
            let retry_after = (!self.results.borrow().errors.is_empty()).then_some(RETRY_PERIOD);
            is_asked = tokio::select! {
                () = watcher.changed(retry_after) => false,
                _ = hangups.recv() => true,
            };
        }
    }

    /// Reads the files, and says whether there is a new configuration.
    async fn reload(&mut self, is_asked: bool) -> bool {
        let in_force = self.in_force.clone();
        let platform = self.server.platform.name();
        let new = unblock(move || read_trusted(&in_force, platform, is_asked)).await;
        let is_new = new.documents != self.in_force.documents || new.config != self.in_force.config;
        let known = self.results.borrow().errors.clone();
        let errors = new.errors.clone();
        for problem in errors.iter().filter(|problem| is_asked || !known.contains(problem)) {
            error!(%problem, "configuration not reloaded; the last good one stays in force for what this concerns");
        }
        if is_new || (errors.is_empty() && (is_asked || !known.is_empty())) {
            self.accept(new);
            self.save().await;
        } else if errors != known {
            self.results.send_modify(|result| result.errors = errors);
        }
        is_new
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
                "`profile`, [server], [tls], [tracing], [capacity], [docker], [kubernetes] or [pools] has changed; restart Rouse or run `rouse upgrade` to apply that part"
            );
        }
        info!(services = config.services.len(), "configuration reloaded");
        self.results.send_replace(ReloadResult {
            config: Arc::new(config.clone()),
            errors: new.errors.clone(),
        });
        self.in_force = Arc::new(new);
    }

    async fn save(&self) {
        let in_force = self.in_force.clone();
        let state_dir = self.server.state_dir.clone();
        if let Err(error) = unblock(move || save_as_last_good(&in_force, &state_dir)).await {
            warn!(%error, "cannot keep a copy of the configuration in the state directory");
        }
    }
}

/// Reads the files, and refuses any that is valid but cannot be meant. SIGHUP vouches for one that looks
/// half-saved.
fn read_trusted(in_force: &Loaded, platform: PlatformName, is_asked: bool) -> Loaded {
    let mut distrusted = Vec::new();
    loop {
        let new = in_force.read_again(&distrusted);
        // The services of one platform are of no use to another.
        let other_platform = (new.config.server.platform.name() != platform).then(|| {
            let message = "`platform` cannot change while Rouse runs";
            Problem::of_file(&new.documents.main.path, message, "restart Rouse")
        });
        match other_platform.or_else(|| truncation::find(in_force, &new).filter(|_| !is_asked)) {
            Some(problem) if !distrusted.contains(&problem) => distrusted.push(problem),
            _ => return new,
        }
    }
}

//! This implements `rouse proxy` and `rouse controller`, on their own or as the children of
//! `rouse up`.

use std::path::Path;

use anyhow::{Context, Result};
use rouse_shared::config::Loaded;
use rouse_shared::config::{KeySource, Overrides, Server};
use rouse_shared::handover::InheritedListeners;
use rouse_shared::state_dir::Socket;
use rustix::process::{
    Resource, Rlimit, Signal, getppid, getrlimit, set_parent_process_death_signal, setrlimit,
};
use serde::{Deserialize, Serialize};

use super::check;
use crate::args::Serve;
use crate::{Misuse, logging, terminal};

/// `rouse up` tells its children this, so that one which it restarts comes back as it was, whatever
/// has happened to the file meanwhile. A key that was given as text is not in it, but on the
/// controller's standard input. The proxy's standard input brings its listeners.
#[derive(Serialize, Deserialize)]
pub struct ChildConfig {
    pub supervisor: i32,
    pub server: Server,
    pub overrides: Overrides,
}

impl ChildConfig {
    pub const VARIABLE: &str = "ROUSE_BRIEFING";

    /// Reads the configuration, and arranges to drain and exit if the supervisor is killed.
    fn receive() -> Result<Option<Self>> {
        let Ok(text) = std::env::var(Self::VARIABLE) else { return Ok(None) };
        let child_config: Self =
            serde_json::from_str(&text).context("`rouse up` is of another release; restart it")?;
        set_parent_process_death_signal(Some(Signal::TERM))?;
        anyhow::ensure!(
            getppid().is_some_and(|parent| parent.as_raw_pid() == child_config.supervisor),
            "`rouse up` has gone"
        );
        Ok(Some(child_config))
    }
}

pub fn proxy(path: &Path, Serve { upgrade, overrides }: &Serve) -> Result<()> {
    let (server, is_supervised) = match ChildConfig::receive()? {
        Some(child_config) => (child_config.server, true),
        None => (Loaded::start(path, overrides, |_| None)?.config.server, false),
    };
    let inherited = if *upgrade {
        InheritedListeners::ask(&server.state_dir, Socket::Proxy)?
    } else if is_supervised {
        InheritedListeners::receive(std::io::stdin())?
    } else {
        InheritedListeners::default()
    };
    let _log = logging::start(server.log_level, server.log_format)?;
    allow_open_files(1 << 20);
    rouse_proxy::run(&server, inherited)
        .map_err(|error| if error.is_misuse() { Misuse::of(error).into() } else { error.into() })
}

pub async fn controller(path: &Path, Serve { upgrade, overrides }: &Serve) -> Result<()> {
    let (server, loaded) = match ChildConfig::receive()? {
        // The files are read next, as a reload, so that a mistake in them changes nothing.
        Some(ChildConfig { server, mut overrides, .. }) => {
            let key = std::io::read_to_string(std::io::stdin())?;
            if !key.is_empty() {
                overrides.set(KeySource::FLAG, key);
            }
            let last_good = rouse_controller::load_last_good(&server.state_dir, &overrides);
            (server, last_good.map_or_else(|| rouse_controller::load(path, &overrides), Ok)?)
        }
        None => {
            let loaded = rouse_controller::load(path, overrides)?;
            let remarks = check::remarks(path, &loaded.config);
            terminal::unless_stuck(move || terminal::report(&remarks));
            (loaded.config.server.clone(), loaded)
        }
    };
    let _log = logging::start(server.log_level, server.log_format)?;
    // Instances inherit this one, and some programs close every possible descriptor as they start.
    allow_open_files(1 << 16);
    let outcome = rouse_controller::run(&server, loaded, *upgrade).await;
    outcome.map_err(|error| if error.is_misuse() { Misuse::of(error).into() } else { error.into() })
}

/// The usual soft limit of 1,024 is too low for a gateway. Where it cannot be raised, it stands.
fn allow_open_files(wanted: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = current.map(|current| current.max(wanted.min(maximum.unwrap_or(wanted))));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: raised, maximum });
}

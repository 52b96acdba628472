//! This implements `rouse restore`. It speaks to the platform itself, so it works when the gateway has gone.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};
use rouse_controller::platform::Restored;
use rouse_controller::{Lock, LockRole, platforms};
use rouse_shared::config::{Overrides, Platform, locate_state_dir};
use rouse_shared::state_dir::StateDir;

use crate::terminal::{self, count, plain};

pub async fn run(path: &Path, overrides: &Overrides) -> Result<()> {
    // A gateway that had no file, or whose file is broken by now, has left what it ran with.
    let loaded = rouse_controller::load(path, overrides).or_else(|invalid| {
        let given = overrides.clone().take("state-dir").map(|given| StateDir::new(given.into()));
        let state_dir = given.or(locate_state_dir(path).ok());
        state_dir
            .and_then(|state_dir| rouse_controller::load_last_good(&state_dir, overrides))
            .ok_or(invalid)
    })?;
    let server = &loaded.config.server;
    let lock = Lock::take(&server.state_dir, LockRole::Controller).ok();
    let [restored, failed] = [0, 0].map(AtomicUsize::new);
    let on_each = |Restored { name, outcome }| {
        let (counter, outcome) = match outcome {
            Ok(result) => (&restored, result),
            Err(failure) => (&failed, format!("it {failure}")),
        };
        counter.fetch_add(1, Relaxed);
        terminal::say(&plain(&format!("{name}: {outcome}")));
    };
    let restoration = platforms::choose(server)
        .restore(lock.is_some(), &on_each)
        .await
        .map_err(|error| anyhow!(error))?;
    let [restored, failed] = [restored, failed].map(AtomicUsize::into_inner);
    if restored + failed == 0 {
        terminal::say(&match &server.platform {
            Platform::Kubernetes(_) => "Nothing was left to give back.".into(),
            Platform::Docker(_) | Platform::Local => format!(
                "Nothing that the gateway of {} has stopped is asleep.",
                server.state_dir.path().display()
            ),
        });
    }
    if let Some(notice) = restoration.notice {
        terminal::report_notice(&notice);
    }
    ensure!(failed == 0, "{} could not be started", count(failed, "container"));
    Ok(())
}

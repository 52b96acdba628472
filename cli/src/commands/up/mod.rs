//! This implements `rouse up`, which runs the proxy and the controller, restarts either, and leaves
//! nothing behind.

mod announce;
mod child;
mod supervisor;
pub mod upgrade;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rouse_controller::{Lock, LockRole, SigningKey, platforms};
use rouse_shared::config::{Loaded, Overrides, Server, Service};
use rouse_shared::handover::{InheritedListeners, ListenerHandoff};
use rouse_shared::listen;
use rouse_shared::signals::{self, StopSignals};
use rouse_shared::state_dir::Socket;
use tokio_util::sync::CancellationToken;

use super::check;
use crate::{Misuse, logging, terminal};
use child::Launcher;
use supervisor::Supervisor;
use upgrade::Upgrade;

pub async fn run(path: &Path, overrides: Overrides) -> Result<()> {
    let mut stop = StopSignals::new()?;
    let upgrade = Upgrade::receive()?;
    let loaded = match &upgrade {
        None => rouse_controller::load(path, &overrides)?,
        Some(Upgrade { children: None, state_dir, .. }) => {
            let loaded = Loaded::read(path, &overrides)?;
            ensure!(
                loaded.config.server.state_dir == *state_dir,
                "state_dir has changed, and that takes a restart"
            );
            verify(&loaded).map_err(Misuse::of)?;
            ensure_ports_can_be_had(&loaded.config.server).map_err(Misuse::of)?;
            terminal::say(Upgrade::TRIAL_PASSED);
            return Ok(());
        }
        // The files may have been spoiled since the trial, and there is no way back.
        Some(Upgrade { state_dir, .. }) => Loaded::read(path, &overrides).or_else(|invalid| {
            rouse_controller::load_last_good(state_dir, &overrides).ok_or(invalid)
        })?,
    };
    let server = &loaded.config.server;
    tokio::spawn(Lock::take(&server.state_dir, LockRole::Supervisor).map_err(Misuse::of)?.keep());
    let mut ports = ListenerHandoff::default();
    if upgrade.is_none() {
        ensure_not_running(server).map_err(Misuse::of)?;
        ensure_named_ports_are_free(&loaded.config.services).map_err(Misuse::of)?;
        ports =
            InheritedListeners::default().copy(server.request_listeners()).map_err(Misuse::of)?;
        verify(&loaded).map_err(Misuse::of)?;
    }
    let remarks = check::remarks(path, &loaded.config);
    terminal::unless_stuck(move || terminal::report(&remarks));
    let _log = logging::start(server.log_level, server.log_format)?;
    if let Err(cause) = rouse_controller::save_as_last_good(&loaded, &server.state_dir) {
        tracing::warn!(%cause, "cannot write in the state directory; serving all the same");
    }

    let started = CancellationToken::new();
    let hurry = CancellationToken::new();
    let program =
        upgrade.as_ref().map_or_else(child::own_path, |upgrade| Ok(upgrade.program.clone()));
    let launcher =
        Launcher::new(program.context("cannot find this program's file")?, path, overrides, ports)?;
    let supervisor = Supervisor::new(launcher, server, started.clone(), hurry.clone())?;
    signals::unblock();
    let outcome = match upgrade.and_then(|upgrade| upgrade.children) {
        Some(children) => supervisor.take_over(children, &mut stop).await,
        None => {
            let announcement = async {
                announce::announce(server, &started).await;
                std::future::pending().await
            };
            tokio::select! {
                outcome = supervisor.run(Ok(()), &mut stop) => outcome,
                never = announcement => never,
            }
        }
    };
    // The controller has normally done this, but may have been dead or hurried.
    if let Ok(_controller) = Lock::take(&server.state_dir, LockRole::Controller) {
        let second_signal = async {
            stop.recv().await;
            hurry.cancel();
            std::future::pending().await
        };
        let platform = platforms::choose(server);
        tokio::select! {
            stopped = platform.stop_instances(&hurry) => stopped?,
            never = second_signal => never,
        }
    }
    outcome
}

fn ensure_not_running(server: &Server) -> Result<()> {
    let _controller = Lock::take(&server.state_dir, LockRole::Controller)?;
    InheritedListeners::default()
        .copy([server.proxy_listeners(), server.controller_listeners()].concat())?;
    Ok(())
}

/// A port that Rouse has chosen is nobody's mistake, so if that is taken, only its service fails.
fn ensure_named_ports_are_free(services: &[Service]) -> Result<()> {
    for Service { id, ports, .. } in services {
        for port in ports.iter().filter(|port| !port.is_auto) {
            listen::bind(&format!("`listen` of {id}"), port.address)?;
        }
    }
    Ok(())
}

/// Makes sure that each port is the running process's own, or free, before an upgrade changes anything.
fn ensure_ports_can_be_had(server: &Server) -> Result<()> {
    let ask = |socket| InheritedListeners::ask(&server.state_dir, socket);
    let _of_proxy = ask(Socket::Proxy)?.copy(server.proxy_listeners())?;
    ask(Socket::Controller)?.copy(server.controller_listeners())?;
    Ok(())
}

/// Makes sure that the children will find the files that they need.
fn verify(Loaded { config, .. }: &Loaded) -> Result<()> {
    check::credentials(config)?;
    SigningKey::for_server(&config.server, config.key.as_ref())?;
    Ok(rouse_proxy::check_access_log(&config.server)?)
}

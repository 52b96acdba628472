//! This implements `rouse check`.

use std::path::Path;

use anyhow::Result;
use rouse_controller::{Peers, SigningKey, Token, platforms};
use rouse_shared::config::Loaded;
use rouse_shared::config::{Config, Overrides, Problem, Severity};
use rouse_shared::tls;
use serde_json::json;

use crate::args::Output;
use crate::terminal::{self, count};

pub fn run(path: &Path, overrides: &Overrides, output: Output) -> Result<()> {
    let loaded = Loaded::read(path, overrides).and_then(|loaded| {
        credentials(&loaded.config).map_err(|cause| {
            Problem::of_file(path, cause.to_string(), "correct that file, or its name")
        })?;
        Ok(loaded)
    });
    if let (Err(invalid), Output::Json) = (&loaded, output) {
        terminal::say_json(&json!({ "ok": false, "problems": invalid.0, "services": [] }))?;
    }
    let config = loaded?.config;
    let remarks = remarks(path, &config);
    if output == Output::Json {
        let services = config.services.iter().map(|service| {
            let hosts: Vec<&String> = service.routes.iter().map(|route| &route.host).collect();
            let listen = service.ports.first().map(|port| port.address);
            json!({ "name": service.id, "hosts": hosts, "routes": service.routes, "listen": listen })
        });
        return terminal::say_json(
            &json!({ "ok": true, "problems": remarks, "services": services.collect::<Vec<_>>() }),
        );
    }
    terminal::report(&remarks);
    if config.server.platform.capabilities().has_containers {
        terminal::report_notice(
            "labels are read only by a running gateway; `rouse status` names any with a mistake",
        );
    }
    terminal::say(&format!(
        "{} is valid: {}",
        path.display(),
        count(config.services.len(), "service")
    ));
    Ok(())
}

/// Reads every key, certificate and secret that the configuration names.
pub fn credentials(config: &Config) -> Result<()> {
    if let Some(source) = &config.key {
        SigningKey::read(source)?;
    }
    if let Some(path) = &config.server.admin_token_file {
        Token::read(path)?;
    }
    if let Some(settings) = &config.server.tls {
        tls::check(settings)?;
    }
    if let Some(peering) = config.server.peering() {
        Peers::read(&peering.secret_file)?;
    }
    Ok(())
}

/// Returns the configuration's own remarks, and a warning for each program that this machine lacks.
pub fn remarks(path: &Path, config: &Config) -> Vec<Problem> {
    let platform = platforms::choose(&config.server);
    let missing = config.services.iter().filter_map(|service| {
        let message =
            format!("{} will not start: {}", service.id, platform.why_unstartable(service)?);
        let problem = Problem::of_file(path, message, "the other services run without it");
        Some(Problem { severity: Severity::Warning, ..problem })
    });
    config.remarks.iter().cloned().chain(missing).collect()
}

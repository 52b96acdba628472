//! This implements `rouse render`.

use std::path::Path;

use anyhow::Result;
use rouse_controller::platforms::render::{self, InstallationInfo};
use rouse_shared::config::Loaded;
use rouse_shared::config::{Overrides, Platform};
use serde_json::{Value, json};

use crate::args::Output;
use crate::terminal;

/// Reads the files as Kubernetes would have them, whatever their `platform`, and asks no cluster.
pub async fn run(path: &Path, mut overrides: Overrides, output: Output) -> Result<()> {
    overrides.set("platform", "kubernetes");
    let config = Loaded::read(path, &overrides)?.config;
    terminal::report(&config.remarks);
    let Platform::Kubernetes(settings) = &config.server.platform else { return Ok(()) };
    let install = InstallationInfo::find(&config.server, settings).await;
    let objects = config
        .services
        .iter()
        .flat_map(|service| render::objects(&install, &service.id, &service.release));
    let manifests: Vec<Value> = objects.map(|object| object.manifest).collect();
    if output == Output::Json {
        return terminal::say_json(
            &json!({ "apiVersion": "v1", "kind": "List", "items": manifests }),
        );
    }
    for manifest in &manifests {
        terminal::say(&format!(
            "---\n{}",
            serde_saphyr::to_string(manifest)?.strip_suffix('\n').unwrap_or_default()
        ));
    }
    Ok(())
}

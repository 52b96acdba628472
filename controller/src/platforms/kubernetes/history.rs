//! The dashboard's history is kept in one ConfigMap, where the next owner finds it whichever pod that is.

use std::time::Duration;

use serde_json::json;

use super::InstallationInfo;
use super::api::{Api, ApiError, Kind, Scope};
use super::render::{self, RenderedObject, label};

const KEY: &str = "history.json";

/// Under steady traffic the history changes all the time, so it is written at most this often.
pub const SAVE_DELAY: Duration = Duration::from_secs(10);

pub fn name(install: &InstallationInfo) -> String {
    format!("{}-history", install.installation)
}

pub fn object(install: &InstallationInfo, document: String) -> RenderedObject {
    let labels = json!({ label::INSTALLATION: install.installation, label::HISTORY: "true" });
    let manifest = json!({ "data": { KEY: document } });
    RenderedObject::new(Kind::ConfigMap, install, &name(install), labels, manifest)
}

pub async fn read(api: &Api, install: &InstallationInfo) -> Result<Option<String>, ApiError> {
    let found = api.get(Scope::of(Kind::ConfigMap, &install.namespace), &name(install)).await?;
    let own =
        found.filter(|found| render::digest_of(&found.metadata, &install.installation).is_some());
    Ok(own.and_then(|own| own.data["data"][KEY].as_str().map(String::from)))
}

//! Each service's persisted state is kept in a ConfigMap of its own.

use std::collections::HashMap;

use kube::ResourceExt;
use kube::api::ListParams;
use rouse_shared::config::Workload;
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::api::{Kind, Scope};
use super::render::{self, RenderedObject, label};
use super::workload::Annotations;
use super::{Error, Handles, InstallationInfo};
use crate::planner::PersistedState;
use crate::store::{self, StateFormat, Unreadable};

const KEY: &str = "state.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredService {
    #[serde(rename = "memory", with = "StateFormat")]
    pub persisted: PersistedState,
    /// These are the annotations in force, by which a workload keeps its hosts across a restart.
    pub opt_in: Option<(Workload, Annotations)>,
}

pub fn name(install: &InstallationInfo, service: &ServiceId) -> String {
    format!("{}-state", render::name(install, service, "state"))
}

impl StoredService {
    /// Returns the ConfigMap, or nothing while there is nothing to persist.
    pub fn objects(&self, install: &InstallationInfo, service: &ServiceId) -> Vec<RenderedObject> {
        let mut labels = render::labels(install, service);
        labels[label::STATE] = "true".into();
        let text = store::encode(self).ok().filter(|_| *self != Self::default());
        let object = |text| {
            RenderedObject::new(
                Kind::ConfigMap,
                install,
                &name(install, service),
                labels,
                json!({ "data": { KEY: text } }),
            )
        };
        text.map(object).into_iter().collect()
    }
}

/// Reads every service's state, waiting for the API server if need be.
pub async fn load_state(
    handles: &Handles,
    install: &InstallationInfo,
) -> Result<HashMap<ServiceId, StoredService>, Error> {
    let ours = format!("{}={},{}", label::INSTALLATION, install.installation, label::STATE);
    let mut failures = 0;
    let found = loop {
        let listed = handles
            .api
            .list(
                Scope::of(Kind::ConfigMap, &install.namespace),
                &ListParams::default().labels(&ours),
            )
            .await;
        handles.warnings.set(
            None,
            "state",
            listed.as_ref().err().map(|api_error| api_error.message.clone()),
        );
        failures += 1;
        match listed {
            Ok(found) => break found,
            Err(api_error) => tokio::time::sleep(api_error.pause(failures)).await,
        }
    };
    let mut states = HashMap::new();
    for object in found {
        let part = |key| object.labels().get(key).map_or("", String::as_str);
        let Ok(service) = ServiceId::new(part(label::APP), part(label::SERVICE)) else { continue };
        match store::decode(object.data["data"][KEY].as_str().unwrap_or_default().as_bytes()) {
            Ok(state) => {
                states.insert(service, state);
            }
            Err(Unreadable::OfLaterRelease) => return Err(Error::LaterRelease(object.name_any())),
            Err(Unreadable::Damaged) => {
                warn!(%service, config_map = object.name_any(), "what was remembered is damaged; going on without it")
            }
        }
    }
    Ok(states)
}

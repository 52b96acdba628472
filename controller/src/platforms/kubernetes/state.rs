//! Each service's persisted state is kept in a ConfigMap of its own.

use std::collections::HashMap;

use futures_util::future::try_join;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use rouse_shared::config::{Annotations, ReleaseId, Workload};
use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::api::{Api, ApiError, Kind, Scope};
use super::borrowed::BorrowRecord;
use super::render::{self, RenderedObject, label};
use super::{Error, Handles, InstallationInfo, history};
use crate::planner::PersistedState;
use crate::store::{self, StateFormat, Unreadable};

const KEY: &str = "state.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredService {
    #[serde(rename = "memory", with = "StateFormat")]
    pub persisted: PersistedState,
    /// These are the annotations in force, by which a workload keeps its hosts across a restart.
    pub opt_in: Option<(Workload, Annotations)>,
    /// These are the service's workload, and any earlier one that has yet to be given back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub borrowed: Vec<BorrowRecord>,
    /// These releases run the images with these digests, wherever their tags have moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<(ReleaseId, String)>,
}

pub fn name(install: &InstallationInfo, service: &ServiceId) -> String {
    format!("{}-state", render::name(install, service, "state"))
}

impl StoredService {
    /// A release that kept no record of its workloads has managed any that has none.
    fn migrated(mut self) -> Self {
        let of_release = self.persisted.good.as_ref().and_then(|good| good.workload());
        let workload = self.opt_in.as_ref().map(|(workload, _)| workload).or(of_release);
        if let Some(workload) = workload.filter(|_| self.borrowed.is_empty()) {
            self.borrowed
                .push(BorrowRecord { is_inherited: true, ..BorrowRecord::new(workload.clone()) });
        }
        self
    }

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

/// Reads every service's state and the history, waiting for the API server if need be.
pub async fn load(
    handles: &Handles,
    install: &InstallationInfo,
) -> Result<(HashMap<ServiceId, StoredService>, Option<String>), Error> {
    let mut failures = 0;
    loop {
        let read =
            try_join(list(&handles.api, install), history::read(&handles.api, install)).await;
        let cause = read.as_ref().err().map(|api_error| api_error.message.clone());
        handles.warnings.set(None, "state", cause);
        failures += 1;
        match read {
            Ok((found, history)) => return Ok((decode_all(found)?, history)),
            Err(api_error) => tokio::time::sleep(api_error.pause(failures)).await,
        }
    }
}

pub async fn list(api: &Api, install: &InstallationInfo) -> Result<Vec<DynamicObject>, ApiError> {
    let ours = format!("{}={},{}", label::INSTALLATION, install.installation, label::STATE);
    api.list(Scope::of(Kind::ConfigMap, &install.namespace), &ListParams::default().labels(&ours))
        .await
}

pub fn decode_all(found: Vec<DynamicObject>) -> Result<HashMap<ServiceId, StoredService>, Error> {
    let mut states = HashMap::new();
    for object in found {
        let part = |key| object.labels().get(key).map_or("", String::as_str);
        let Ok(service) = ServiceId::new(part(label::APP), part(label::SERVICE)) else { continue };
        match store::decode(object.data["data"][KEY].as_str().unwrap_or_default().as_bytes()) {
            Ok(state) => {
                states.insert(service, StoredService::migrated(state));
            }
            Err(Unreadable::OfLaterRelease) => return Err(Error::LaterRelease(object.name_any())),
            Err(Unreadable::Damaged) => {
                warn!(%service, config_map = object.name_any(), "what was remembered is damaged; going on without it")
            }
        }
    }
    Ok(states)
}

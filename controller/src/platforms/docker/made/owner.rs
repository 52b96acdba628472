//! This names and labels what one gateway makes, so that it never takes another's for its own.

use std::collections::HashMap;

use rouse_shared::config::Docker;
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::StateDir;
use sha2::{Digest, Sha256};

use crate::platforms::docker::container::Labels;

#[derive(Clone)]
pub struct Owner {
    installation: String,
    /// This has a hash of the state directory's path, so that two gateways of one machine differ without being told to.
    name: String,
}

impl Owner {
    pub const LABEL: &str = "rouse.owner";
    pub const SERVICE_LABEL: &str = "rouse.service";
    const INSTANCE_LABEL: &str = "rouse.instance";

    pub fn new(settings: &Docker, state_dir: &StateDir) -> Self {
        let hash = format!("{:x}", Sha256::digest(state_dir.path().as_os_str().as_encoded_bytes()));
        Self {
            installation: settings.installation.clone(),
            name: format!("{}-{hash:.8}", settings.installation),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn installation(&self) -> &str {
        &self.installation
    }

    /// The engine lists what this gateway has made by this filter.
    pub fn filter(&self) -> String {
        format!("{}={}", Self::LABEL, self.name)
    }

    pub fn labels(&self) -> HashMap<String, String> {
        let labels = [(Self::LABEL, &self.name), ("rouse.installation", &self.installation)];
        labels.map(|(label, value)| (label.into(), value.clone())).into()
    }

    pub fn labels_of(&self, service: &ServiceId, instance: InstanceId) -> HashMap<String, String> {
        let mut labels = self.labels();
        labels.insert(Self::SERVICE_LABEL.into(), service.to_string());
        labels.insert(Self::INSTANCE_LABEL.into(), instance.to_string());
        labels
    }

    pub fn container_name(&self, service: &ServiceId, instance: InstanceId) -> String {
        format!("{}-{}-{}-{instance}", self.installation, service.app(), service.service())
    }

    /// Returns the instance for which this gateway has made a container. The name must agree with the labels, because
    /// `docker commit` copies those into an image, and so to containers that are someone else's.
    pub fn instance_of(&self, name: &str, labels: &Labels) -> Option<InstanceId> {
        let instance =
            labels.get(Self::INSTANCE_LABEL).filter(|instance| name.contains(*instance))?;
        let is_own = labels.get(Self::LABEL) == Some(&self.name);
        u64::from_str_radix(instance, 16).ok().map(InstanceId).filter(|_| is_own)
    }

    /// A volume is named as Compose would name it in a project of the application's name. That does not depend on
    /// the state directory, since the data has to outlast it.
    pub fn volume_name(&self, app: &str, name: &str) -> String {
        match self.installation.as_str() {
            Docker::USUAL_INSTALLATION => format!("{app}_{name}"),
            installation => format!("{installation}_{app}_{name}"),
        }
    }
}

//! A warning says what is wrong at present and needs an operator. Each is logged once, and shown
//! until it ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rouse_shared::name::ServiceId;
use tracing::{info, warn};

/// A warning is about a service, or about the whole installation.
type Subject = Option<ServiceId>;

#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<BTreeMap<Subject, BTreeMap<String, String>>>>);

impl Warnings {
    /// Replaces or ends the warning on this topic, and says whether that is a change.
    pub fn set(&self, subject: Option<&ServiceId>, topic: &str, warning: Option<String>) -> bool {
        let mut all = self.0.lock();
        let topics = all.entry(subject.cloned()).or_default();
        let before = match &warning {
            Some(warning) => topics.insert(topic.into(), warning.clone()),
            None => topics.remove(topic),
        };
        if topics.is_empty() {
            all.remove(&subject.cloned());
        }
        let service = subject.map(ServiceId::as_str);
        match (&before, &warning) {
            _ if before == warning => return false,
            (_, Some(warning)) => warn!(service, "{warning}"),
            (was, None) => info!(service, was, "a warning has ended"),
        }
        true
    }

    pub fn about(&self, subject: Option<&ServiceId>) -> Vec<String> {
        let all = self.0.lock();
        let mut warnings: Vec<String> = all
            .get(&subject.cloned())
            .into_iter()
            .flat_map(|topics| topics.values().cloned())
            .collect();
        warnings.sort();
        warnings.dedup();
        warnings
    }

    pub fn forget(&self, service: &ServiceId) {
        self.0.lock().remove(&Some(service.clone()));
    }
}

//! This counts the requests that each limit refuses, until the controller has been told.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rouse_shared::link::RefusalCount;

/// This is a refusal's reason, and the settings that raise its limit.
type Limit = (&'static str, &'static [&'static str]);

/// The counts are by the service's label, which is empty before routing. No key comes from a request, so
/// they stay few however long the controller is away.
#[derive(Default)]
pub struct RefusalTally(Mutex<BTreeMap<String, BTreeMap<Limit, u64>>>);

impl RefusalTally {
    pub fn add(&self, service: &str, limit: Limit) {
        *self.0.lock().entry(service.into()).or_default().entry(limit).or_default() += 1;
    }

    pub fn take(&self) -> Vec<RefusalCount> {
        let mut counts = Vec::new();
        for (service, by_limit) in std::mem::take(&mut *self.0.lock()) {
            counts.extend(by_limit.into_iter().map(|((reason, keys), count)| RefusalCount {
                service: Some(service.clone()).filter(|label| !label.is_empty()),
                reason: reason.into(),
                keys: keys.iter().map(|&key| key.into()).collect(),
                count,
            }));
        }
        counts
    }
}

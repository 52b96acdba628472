//! This puts instances in the order in which they are stopped when the gateway itself stops.

use std::collections::HashSet;

use rouse_shared::name::ServiceId;

/// Splits `instances` into batches, so that nothing in a batch is needed by its own batch or a later one. `links` returns an
/// instance's service, and the services that it depends on.
pub fn dependents_first<T>(
    mut instances: Vec<T>,
    links: impl Fn(&T) -> (&ServiceId, &[ServiceId]),
) -> Vec<Vec<T>> {
    let mut batches = Vec::new();
    while !instances.is_empty() {
        let needed: HashSet<ServiceId> =
            instances.iter().flat_map(|instance| links(instance).1).cloned().collect();
        let unneeded: Vec<T> =
            instances.extract_if(.., |instance| !needed.contains(links(instance).0)).collect();
        // Instances from before and after a reload may depend on each other, and then all go together.
        batches.push(if unneeded.is_empty() { std::mem::take(&mut instances) } else { unneeded });
    }
    batches
}

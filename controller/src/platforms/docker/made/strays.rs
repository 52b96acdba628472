//! A stray is a container that this gateway has made and that no instance has, as when its record has been lost.

use std::sync::Arc;

use rouse_shared::name::ServiceId;
use tracing::warn;

use super::{Owner, remove};
use crate::platforms::docker::container::Container;
use crate::platforms::docker::shared::Shared;

/// A stray that does not say how long it needs to end gets this long.
const GRACE_SECONDS: u32 = 60;

/// Stops and removes a stray, unless that is being done already.
pub fn end_stray(shared: &Arc<Shared>, stray: Container) {
    let service = stray.label(Owner::SERVICE_LABEL).unwrap_or_default().into();
    if shared.registry.lock().strays.insert(stray.id.clone(), service).is_some() {
        return;
    }
    let own_shared = shared.clone();
    shared.spawn(async move {
        let Shared { engine, registry, registry_changes, .. } = &*own_shared;
        let stopped = engine.stop(&stray.id, stray.definition.stop_seconds.unwrap_or(GRACE_SECONDS)).await;
        if let Err(cause) = stopped.and(remove(engine, &stray.id).await) {
            warn!(container = stray.name(), %cause, "cannot remove a container that no instance has");
        }
        registry.lock().strays.remove(&stray.id);
        registry_changes.send_replace(());
    });
}

/// Returns when a service has no strays. One may be a database, whose volume two servers must never have at once.
pub async fn until_none(shared: &Shared, service: &ServiceId) {
    let name = service.to_string();
    let mut changes = shared.registry_changes.subscribe();
    let _ = changes
        .wait_for(|()| !shared.registry.lock().strays.values().any(|other| *other == name))
        .await;
}

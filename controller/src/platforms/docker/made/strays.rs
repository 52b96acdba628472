//! A stray is a container that this gateway has made and that no instance has, as when its record has been lost.

use std::sync::Arc;

use rouse_shared::name::ServiceId;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{Owner, remove};
use crate::platforms::docker::container::Summary;
use crate::platforms::docker::engine::{Engine, EngineError};
use crate::platforms::docker::shared::Shared;

/// A stray that does not say how long it needs to end gets this long.
const GRACE_SECONDS: u32 = 60;

/// Stops and removes a container if it is a stray, unless that is being done already.
pub fn end_if_stray(shared: &Arc<Shared>, Summary { id, name, labels }: Summary) {
    let instance = shared.owner.instance_of(&name, &labels);
    if instance.is_none_or(|instance| shared.control(instance).is_some()) {
        return;
    }
    let service = labels.get(Owner::SERVICE_LABEL).cloned().unwrap_or_default();
    if shared.registry.lock().strays.insert(id.clone(), service).is_some() {
        return;
    }
    let own_shared = shared.clone();
    shared.spawn(async move {
        let Shared { engine, registry, registry_changes, .. } = &*own_shared;
        if let Err(cause) = end_stray(engine, &id, &CancellationToken::new()).await {
            warn!(container = name, %cause, "cannot remove a container that no instance has");
        }
        registry.lock().strays.remove(&id);
        registry_changes.send_replace(());
    });
}

/// Stops and removes a stray. It gets its grace period unless there is a `hurry`.
pub async fn end_stray(
    engine: &Engine,
    id: &str,
    hurry: &CancellationToken,
) -> Result<(), EngineError> {
    let Some(stray) = engine.inspect(id).await? else { return Ok(()) };
    let stop = engine.stop(id, stray.definition.stop_seconds.unwrap_or(GRACE_SECONDS));
    let stopped = hurry.run_until_cancelled(stop).await.transpose();
    stopped.and(remove(engine, id).await)
}

/// Returns when a service has no strays. One may be a database, whose volume two servers must never have at once.
pub async fn until_none(shared: &Shared, service: &ServiceId) {
    let name = service.to_string();
    let mut changes = shared.registry_changes.subscribe();
    let _ = changes
        .wait_for(|()| !shared.registry.lock().strays.values().any(|other| *other == name))
        .await;
}

//! This adds Rouse's key to a Service's selector, and takes it out again.

use kube::ResourceExt;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::platforms::kubernetes::api::{Api, ApiError, Kind, MANAGER, Scope};
use crate::platforms::kubernetes::render::label;

/// Leaves the Service with only Rouse's endpoints, unless it has changed since `version`.
pub async fn redirect(
    api: &Api,
    namespace: &str,
    service: &str,
    version: u64,
) -> Result<(), ApiError> {
    let patch = json!({
        "metadata": { "resourceVersion": version.to_string() },
        "spec": { "selector": { label::VIA: "gateway" } },
    });
    change(api, namespace, service, &patch).await?;
    info!(namespace, service, "the Service leads through the gateway");
    Ok(())
}

/// Lets a Service select its pods again.
pub async fn release(api: &Api, namespace: &str, service: &str) -> Result<(), ApiError> {
    change(api, namespace, service, &json!({ "spec": { "selector": { label::VIA: null } } }))
        .await?;
    info!(namespace, service, "the Service leads to its pods again");
    Ok(())
}

/// Whoever changes one key of a selector becomes the manager of all of it. A server-side apply, as by Helm 4, would then
/// fail with a conflict, so Rouse gives that claim up at once.
async fn change(api: &Api, namespace: &str, service: &str, patch: &Value) -> Result<(), ApiError> {
    let services = Scope::of(Kind::Service, namespace);
    let changed = api.merge(services, service, patch).await?;
    let (own, others): (Vec<_>, Vec<_>) = changed
        .managed_fields()
        .iter()
        .partition(|entry| entry.manager.as_deref() == Some(MANAGER));
    if !own.is_empty() {
        let metadata =
            json!({ "resourceVersion": changed.resource_version(), "managedFields": others });
        if let Err(error) = api.merge(services, service, &json!({ "metadata": metadata })).await {
            warn!(namespace, service, %error, "a server-side apply of the Service may need --force-conflicts");
        }
    }
    Ok(())
}

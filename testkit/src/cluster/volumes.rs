//! This is a pod's volumes. Nothing can be mounted, so they are written under the pod's directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{ConfigMap, KeyToPath, Secret, ServiceAccount, Volume};
use kube::ResourceExt;
use kube::api::PostParams;
use serde_json::json;

use super::control_plane;
use super::node::Node;
use super::pod::RunningPod;

pub type Data = BTreeMap<String, Vec<u8>>;

/// The client libraries look here for a pod's credentials.
pub const CREDENTIALS: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Returns where a path in a container is.
pub fn real_path(running: &RunningPod, path: &str) -> PathBuf {
    running.directory.join("root").join(path.trim_start_matches('/'))
}

/// The error is worded as a kubelet words it.
pub async fn write(node: &Node, running: &RunningPod) -> Result<(), String> {
    if running.pod.annotations().contains_key(super::HOLLOW) {
        return Ok(());
    }
    let volumes = running.pod.spec.as_ref().unwrap().volumes.iter().flatten();
    for mount in
        running.containers().iter().flat_map(|container| container.volume_mounts.iter().flatten())
    {
        let volume = volumes.clone().find(|volume| volume.name == mount.name).unwrap();
        let failed =
            |cause| format!("MountVolume.SetUp failed for volume {:?} : {cause}", volume.name);
        let mut data = read(node, running, volume).await.map_err(failed)?;
        let root = real_path(running, &mount.mount_path);
        let files = match &mount.sub_path {
            Some(key) => vec![(
                root,
                data.remove(key)
                    .ok_or_else(|| failed(format!("references non-existent key: {key}")))?,
            )],
            None => {
                fs::create_dir_all(&root).unwrap();
                data.into_iter().map(|(key, bytes)| (root.join(key), bytes)).collect()
            }
        };
        for (path, bytes) in files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }
    Ok(())
}

pub async fn config_map(node: &Node, running: &RunningPod, name: &str) -> Result<Data, String> {
    let found = running
        .api::<ConfigMap>(node)
        .get(name)
        .await
        .map_err(|_| format!("configmap {name:?} not found"))?;
    Ok(found.data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes())).collect())
}

pub async fn secret(node: &Node, running: &RunningPod, name: &str) -> Result<Data, String> {
    let found = running
        .api::<Secret>(node)
        .get(name)
        .await
        .map_err(|_| format!("secret {name:?} not found"))?;
    Ok(found.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)).collect())
}

async fn read(node: &Node, running: &RunningPod, volume: &Volume) -> Result<Data, String> {
    let mut projected =
        volume.projected.iter().flat_map(|projection| projection.sources.iter().flatten());
    match (&volume.config_map, &volume.secret) {
        (Some(source), _) => {
            let data = config_map(node, running, &source.name).await?;
            let Some(items) = &source.items else { return Ok(data) };
            let at_its_path = |item: &KeyToPath| match data.get(&item.key) {
                Some(bytes) => Ok((item.path.clone(), bytes.clone())),
                None => Err(format!("configmap references non-existent config key: {}", item.key)),
            };
            items.iter().map(at_its_path).collect()
        }
        (_, Some(source)) => {
            secret(node, running, source.secret_name.as_deref().unwrap_or_default()).await
        }
        _ if projected.any(|source| source.service_account_token.is_some()) => {
            credentials(node, running).await
        }
        _ => Ok(Data::new()),
    }
}

/// Returns a pod's credentials as a kubeconfig, because the usual files cannot be put where a
/// program would look for them.
async fn credentials(node: &Node, running: &RunningPod) -> Result<Data, String> {
    let account =
        running.pod.spec.as_ref().unwrap().service_account_name.as_deref().unwrap_or("default");
    let accounts = running.api::<ServiceAccount>(node);
    let request = json!({ "spec": { "audiences": [] } });
    let granted: kube::Result<TokenRequest> =
        accounts.create_subresource("token", account, &PostParams::default(), &request).await;
    let token = json!(granted.map_err(|cause| cause.to_string())?)["status"]["token"].take();
    let mut kubeconfig = control_plane::kubeconfig_like(&node.kubeconfig, token.as_str().unwrap());
    kubeconfig["contexts"][0]["context"]["namespace"] = running.pod.namespace().into();
    if let Some((_, network)) = &running.link {
        control_plane::lead_through(&mut kubeconfig, network.api_server);
    }
    Ok(Data::from([("kubeconfig".into(), kubeconfig.to_string().into())]))
}

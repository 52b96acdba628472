//! This is the loopback node: it gives each pod that is bound to one of its Nodes a task of its
//! own.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::network::Network;
use super::pod::{self, RunningPod};
use super::registry::Registry;

/// This stands in for the kubelets of all the Nodes.
pub struct Node {
    pub client: Client,
    /// Each pod has a directory in this one, named by its uid.
    pub directory: PathBuf,
    /// A pod with a service account's token is pointed to this kubeconfig's server.
    pub kubeconfig: PathBuf,
    pub registry: Mutex<Registry>,
    /// The pods of these namespaces are on the pod network, and all others on loopback.
    pub networked: Mutex<HashMap<String, PodNetwork>>,
    /// These Nodes have no kubelet any more.
    pub lost: Mutex<HashSet<String>>,
    /// These are keyed by namespace and name.
    pub running_pods: Mutex<HashMap<(String, String), Arc<RunningPod>>>,
}

#[derive(Clone)]
pub struct PodNetwork {
    pub network: Arc<Network>,
    /// A pod's first address is its IPv6 one.
    pub prefers_ipv6: bool,
    /// Pods reach the API server here.
    pub api_server: SocketAddr,
}

/// Returns a Node whose kubelet answers at `server`.
pub fn manifest(name: &str, server: SocketAddr) -> Value {
    let room = json!({ "cpu": "1000", "memory": "4Ti", "pods": "10000" });
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let labels = json!({ "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture });
    let status = json!({
        "capacity": room,
        "allocatable": room,
        "conditions": [{ "type": "Ready", "status": "True" }],
        "addresses": [{ "type": "InternalIP", "address": server.ip() }],
        "daemonEndpoints": { "kubeletEndpoint": { "Port": server.port() } },
    });
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels }, "status": status })
}

impl Node {
    /// A pod's task is told of each change, and ends it at once when its sender is dropped.
    pub async fn run(self: Arc<Self>, names: HashSet<String>) {
        let mut pods: HashMap<String, watch::Sender<Pod>> = HashMap::new();
        let mut listed = HashSet::new();
        let mut events = pin!(
            watcher::watcher(Api::<Pod>::all(self.client.clone()), Default::default())
                .default_backoff()
        );
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(pod) | Event::InitApply(pod)) => {
                    let uid = pod.uid().unwrap();
                    listed.insert(uid.clone());
                    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
                    if let Some(known) = pods.get(&uid) {
                        known.send_replace(pod);
                    } else if node.is_some_and(|name| names.contains(name)) {
                        let (changes, changed) = watch::channel(pod);
                        tokio::spawn(pod::run(self.clone(), changed));
                        pods.insert(uid, changes);
                    }
                }
                Ok(Event::Delete(pod)) => {
                    pods.remove(&pod.uid().unwrap());
                }
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitDone) => pods.retain(|uid, _| listed.contains(uid)),
                // The watcher tries again by itself.
                Err(_) => {}
            }
        }
    }
}

//! These are the things that go wrong with nodes and registries, for tests to bring about.

use serde_json::{Value, json};

use super::{Cluster, Image};
use crate::process::{Signal, signal};

impl Cluster {
    pub fn change_image(&self, image: &str, change: impl FnOnce(&mut Image)) {
        change(self.node.registry.lock().unwrap().images.entry(image.into()).or_default());
    }

    /// Has a pod reported as not ready though nothing is wrong with it, as a kubelet does that has just restarted.
    pub fn set_blipping(&self, pod: &Value, is_blipping: bool) {
        let (node, running) = (self.node.clone(), self.running(pod));
        self.block_on(async move {
            running.report(&node, 0, |state| state.is_in_doubt = is_blipping).await
        });
    }

    /// Has a pod of the pod network answer no packet, or again.
    pub fn set_cut_off(&self, pod: &Value, is_cut_off: bool) {
        self.running(pod).link.as_ref().unwrap().0.set_cut_off(is_cut_off);
    }

    /// Kills all of a pod's containers at once.
    pub fn kill(&self, pod: &Value) {
        let groups: Vec<_> =
            self.running(pod).states.lock().unwrap().iter().map(|state| state.group).collect();
        for leader in groups.into_iter().flatten() {
            signal(leader, Signal::KILL);
        }
    }

    /// Cuts off a Node's pods, and has its kubelet report and end nothing more. The control plane does not know yet.
    pub fn lose_node(&self, name: &str) {
        self.node.lost.lock().unwrap().insert(name.into());
        let running_pods = self.node.running_pods.lock().unwrap();
        let on_it = running_pods.values().filter(|running| running.node_name() == name);
        for (link, _) in on_it.filter_map(|running| running.link.as_ref()) {
            link.set_cut_off(true);
        }
    }

    /// Marks a Node and its pods as the control plane does when it has missed its heartbeats for 50 s. The real
    /// controller then taints it.
    pub fn notice_lost_node(&self, name: &str) {
        let status =
            json!({ "status": { "conditions": [{ "type": "Ready", "status": "Unknown" }] } });
        self.kubectl(&format!("patch node {name} --subresource status --patch {status}"), "");
        let status =
            json!({ "status": { "conditions": [{ "type": "Ready", "status": "False" }] } });
        for pod in
            self.list(&format!("pods --all-namespaces --field-selector spec.nodeName={name}"))
        {
            let [namespace, name] =
                ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap());
            self.kubectl(
                &format!(
                    "--namespace {namespace} patch pod {name} --subresource status --patch {status}"
                ),
                "",
            );
        }
    }
}

//! This is one pod's life on the loopback node: started, probed, restarted, and in the end deleted.

use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::{Container, Event, Pod};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::container::{self, Process, StartFailure};
use super::network::PodLink;
use super::node::{Node, PodNetwork};
use super::status::{self, State};
use super::{probe, volumes};
use crate::process::{Signal, free_address};

/// A pod with this annotation is reported ready, and runs nothing.
pub const HOLLOW: &str = "loopback/hollow";
/// This stands for all namespaces where one is put on the pod network.
pub const EVERY_NAMESPACE: &str = "*";
/// A kubelet tries a container again at once, and then after this long, doubling. A pull has no try at once.
const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);
/// A container that has run for this long has no back-off.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_millis(500);

pub struct RunningPod {
    pub pod: Pod,
    /// The first is the pod's primary address.
    pub ips: Vec<IpAddr>,
    pub link: Option<(PodLink, PodNetwork)>,
    pub directory: PathBuf,
    /// These are in the order of the containers.
    pub states: Mutex<Vec<State>>,
    changed: watch::Receiver<Pod>,
    /// This lock makes reports arrive in order.
    reporting: tokio::sync::Mutex<()>,
}

pub async fn run(node: Arc<Node>, changed: watch::Receiver<Pod>) {
    let pod = changed.borrow().clone();
    let key = (pod.namespace().unwrap(), pod.name_any());
    let network_of = |namespace: &str| node.networked.lock().unwrap().get(namespace).cloned();
    let network = network_of(&key.0).or_else(|| network_of(EVERY_NAMESPACE));
    let link =
        tokio::task::spawn_blocking(|| network.map(|of| (of.network.add_pod(), of))).await.unwrap();
    let running = Arc::new(RunningPod {
        ips: match &link {
            Some((link, network)) if network.prefers_ipv6 => vec![link.ipv6, link.ipv4],
            Some((link, _)) => vec![link.ipv4, link.ipv6],
            None => vec![free_address().ip()],
        },
        link,
        directory: node.directory.join(pod.uid().unwrap()),
        states: Mutex::new(vec![State::default(); pod.spec.as_ref().unwrap().containers.len()]),
        reporting: Default::default(),
        changed,
        pod,
    });
    node.running_pods.lock().unwrap().insert(key.clone(), running.clone());
    let is_mounted = tokio::select! {
        biased;
        _ = running.deletion(&node) => false,
        () = running.mount(&node) => true,
    };
    if is_mounted {
        join_all((0..running.containers().len()).map(|index| running.run_container(&node, index)))
            .await;
    }
    node.running_pods
        .lock()
        .unwrap()
        .retain(|other, known| *other != key || !Arc::ptr_eq(known, &running));
    // A StatefulSet's next pod has the same name.
    let this_one = Preconditions { uid: running.pod.uid(), resource_version: None };
    let at_once = DeleteParams::default().grace_period(0).preconditions(this_one);
    while let Err(error) = running.api::<Pod>(&node).delete(&key.1, &at_once).await
        && is_transient(&error)
    {
        sleep(RETRY).await;
    }
}

impl RunningPod {
    pub fn ip(&self) -> IpAddr {
        self.ips[0]
    }

    pub fn node_name(&self) -> &str {
        self.pod.spec.as_ref().unwrap().node_name.as_deref().unwrap()
    }

    /// Returns the words that run a program in the pod's network.
    pub fn enter(&self) -> Vec<String> {
        self.link.iter().flat_map(|(link, _)| link.enter()).collect()
    }

    pub fn containers(&self) -> &[Container] {
        &self.pod.spec.as_ref().unwrap().containers
    }

    pub fn labels(&self) -> std::collections::BTreeMap<String, String> {
        self.changed.borrow().labels().clone()
    }

    /// Returns the file of what a container printed after one of its starts, which count from 1.
    pub fn log(&self, index: usize, start: u32) -> PathBuf {
        self.directory.join(format!("{}.{start}.log", self.containers()[index].name))
    }

    pub fn api<K>(&self, node: &Node) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(node.client.clone(), &self.pod.namespace().unwrap())
    }

    /// Waits for the pod's deletion and returns its grace, which is none if the pod is gone
    /// already. A node that is lost hears of nothing less.
    async fn deletion(&self, node: &Node) -> Duration {
        let mut changed = self.changed.clone();
        let is_heard = |pod: &Pod| pod.metadata.deletion_timestamp.is_some() && !self.is_lost(node);
        let deleted = changed.wait_for(is_heard).await;
        let grace = deleted.ok().and_then(|pod| pod.metadata.deletion_grace_period_seconds);
        Duration::from_secs(grace.unwrap_or(0).unsigned_abs())
    }

    fn is_lost(&self, node: &Node) -> bool {
        node.lost.lock().unwrap().contains(self.node_name())
    }

    /// As on a real node, what is missing is told only in an event, and the pod has no address yet.
    async fn mount(&self, node: &Node) {
        let mut told = None;
        while let Err(message) = volumes::write(node, self).await {
            if told.replace(message.clone()).as_ref() != Some(&message) {
                self.record(node, "Warning", "FailedMount", &message).await;
            }
            sleep(RETRY).await;
        }
    }

    async fn record(&self, node: &Node, severity: &str, reason: &str, message: &str) {
        let event = json!({
            "metadata": { "generateName": "kubelet." },
            "involvedObject": { "kind": "Pod", "namespace": self.pod.namespace(), "name": self.pod.name_any(), "uid": self.pod.uid() },
            "type": severity,
            "reason": reason,
            "message": message,
            "lastTimestamp": format!("{:.0}", jiff::Timestamp::now()),
        });
        let event: Event = serde_json::from_value(event).unwrap();
        let _ = self.api(node).create(&PostParams::default(), &event).await;
    }

    /// Returns when the pod has been deleted, and the container has ended.
    async fn run_container(&self, node: &Node, index: usize) {
        let mut process = None;
        let grace = tokio::select! {
            biased;
            grace = self.deletion(node) => grace,
            never = self.keep_running(node, index, &mut process) => match never {},
        };
        if let Some(mut process) = process {
            let hook = self.containers()[index]
                .lifecycle
                .clone()
                .and_then(|lifecycle| lifecycle.pre_stop?.sleep);
            let end = async {
                sleep(Duration::from_secs(hook.map_or(0, |action| action.seconds.unsigned_abs())))
                    .await;
                process.signal(Signal::TERM);
                process.child.wait().await
            };
            if timeout(grace, end).await.is_err() {
                process.signal(Signal::KILL);
                process.child.wait().await.unwrap();
            }
        }
        self.states.lock().unwrap()[index].group = None;
    }

    async fn keep_running(
        &self,
        node: &Node,
        index: usize,
        process: &mut Option<Process>,
    ) -> Infallible {
        if self.pod.annotations().contains_key(HOLLOW) {
            self.report(node, index, |state| {
                state.starts = 1;
                state.is_ready = true;
            })
            .await;
            return pending().await;
        }
        let mut failures: u32 = 0;
        loop {
            let digest = self.pull(node, index).await;
            let start = self.states.lock().unwrap()[index].starts + 1;
            let began = Instant::now();
            let exit = match container::start(node, self, index, start, &digest).await {
                Ok(started) => self.follow(node, index, process.insert(started), &digest).await,
                Err(StartFailure::Program(cause)) => {
                    json!({ "exitCode": 128, "reason": "StartError", "message": cause })
                }
                Err(StartFailure::Settings(cause)) => {
                    self.report_waiting(node, index, "CreateContainerConfigError", &cause).await;
                    sleep(FIRST_BACK_OFF).await;
                    continue;
                }
            };
            *process = None;
            self.report(node, index, |state| state.end(start, exit)).await;
            if self.pod.spec.as_ref().unwrap().restart_policy.as_deref() == Some("Never") {
                return pending().await;
            }
            failures = if began.elapsed() < FORGIVEN_AFTER { failures + 1 } else { 1 };
            if failures > 1 {
                let pause = back_off(failures - 1);
                let message = format!("back-off {pause:?} restarting failed container");
                self.report_waiting(node, index, "CrashLoopBackOff", &message).await;
                sleep(pause).await;
            }
        }
    }

    /// Returns the digest of the container's image, once the node has that.
    async fn pull(&self, node: &Node, index: usize) -> String {
        let container = &self.containers()[index];
        let registry = || node.registry.lock().unwrap();
        let image = container.image.as_deref().unwrap_or_default();
        let mut failures = 0;
        loop {
            if let Some(digest) = registry().present(container) {
                return digest;
            }
            if registry().image(container).is_slow {
                self.report_waiting(node, index, "ContainerCreating", "").await;
                self.record(node, "Normal", "Pulling", &format!("Pulling image {image:?}")).await;
            }
            while registry().image(container).is_slow {
                sleep(RETRY / 10).await;
            }
            let pulled = registry().pull(container);
            let cause = match pulled {
                Ok(digest) => return digest,
                Err(cause) => cause,
            };
            failures += 1;
            self.report_waiting(node, index, "ErrImagePull", &cause).await;
            sleep(2 * RETRY).await;
            let message = format!("Back-off pulling image {image:?}: ErrImagePull: {cause}");
            self.report_waiting(node, index, "ImagePullBackOff", &message).await;
            sleep(back_off(failures)).await;
        }
    }

    /// Probes the container until its process exits, and says how it did.
    async fn follow(
        &self,
        node: &Node,
        index: usize,
        process: &mut Process,
        digest: &str,
    ) -> Value {
        let container = &self.containers()[index];
        let is_unprobed = container.readiness_probe.is_none();
        let is_ready = is_unprobed && container.startup_probe.is_none();
        self.report(node, index, |state| state.begin(process.id(), digest, is_ready)).await;
        let readiness = async {
            let mut is_ready = is_ready;
            loop {
                if is_ready || !is_unprobed {
                    probe::until_not(is_ready, container.readiness_probe.as_ref(), self, container)
                        .await;
                }
                is_ready = !is_ready;
                self.report(node, index, |state| state.is_ready = is_ready).await;
            }
        };
        let until_dead = async {
            if probe::has_started(self, container).await {
                tokio::select! {
                    () = probe::until_not(true, container.liveness_probe.as_ref(), self, container) => {}
                    () = readiness => {}
                }
            }
        };
        let has_failed_probe = tokio::select! {
            _ = process.child.wait() => false,
            () = until_dead => true,
        };
        if has_failed_probe {
            process.signal(Signal::KILL);
        }
        let status = process.child.wait().await.unwrap();
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        json!({ "exitCode": code, "reason": if status.success() { "Completed" } else { "Error" } })
    }

    async fn report_waiting(&self, node: &Node, index: usize, reason: &str, message: &str) {
        self.report(node, index, |state| {
            state.waiting = Some(json!({ "reason": reason, "message": message }))
        })
        .await;
    }

    pub async fn report(&self, node: &Node, index: usize, change: impl FnOnce(&mut State)) {
        change(&mut self.states.lock().unwrap()[index]);
        let _in_turn = self.reporting.lock().await;
        let patch = Patch::Strategic(
            json!({ "metadata": { "uid": self.pod.uid() }, "status": status::of(self) }),
        );
        while !self.is_lost(node)
            && let Err(error) = self
                .api::<Pod>(node)
                .patch_status(&self.pod.name_any(), &PatchParams::default(), &patch)
                .await
            && is_transient(&error)
        {
            sleep(RETRY).await;
        }
    }
}

fn back_off(failures: u32) -> Duration {
    (FIRST_BACK_OFF * (1 << (failures - 1).min(8))).min(LONGEST_BACK_OFF)
}

/// Says whether an error is temporary. Anything else means that the pod is gone.
fn is_transient(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if (400..500).contains(&status.code))
}

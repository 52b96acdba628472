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
use tokio::time::{sleep, timeout};

use super::container::{self, Process};
use super::node::Node;
use super::{probe, volumes};
use crate::process::{Signal, free_address};

/// A pod with this annotation is reported ready, and runs nothing.
pub const HOLLOW: &str = "loopback/hollow";
/// A kubelet begins at ten seconds, and likewise doubles that with each exit.
const BACK_OFF: Duration = Duration::from_millis(500);

pub struct RunningPod {
    pub pod: Pod,
    pub ip: IpAddr,
    pub directory: PathBuf,
    /// These are in the order of the containers.
    pub states: Mutex<Vec<State>>,
    changed: watch::Receiver<Pod>,
    /// This lock makes reports arrive in order.
    reporting: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
pub struct State {
    /// This is the group of the container's process, while that runs.
    pub group: Option<i32>,
    pub starts: u32,
    started_at: Option<String>,
    is_ready: bool,
    waiting: Option<Value>,
    last_exit: Option<Value>,
}

pub async fn run(node: Arc<Node>, changed: watch::Receiver<Pod>) {
    let pod = changed.borrow().clone();
    let key = (pod.namespace().unwrap(), pod.name_any());
    let running = Arc::new(RunningPod {
        ip: free_address().ip(),
        directory: node.directory.join(pod.uid().unwrap()),
        states: Mutex::new(vec![State::default(); pod.spec.as_ref().unwrap().containers.len()]),
        reporting: Default::default(),
        changed,
        pod,
    });
    node.lives.lock().unwrap().insert(key.clone(), running.clone());
    let is_mounted = tokio::select! {
        biased;
        _ = running.deletion() => false,
        () = running.mount(&node) => true,
    };
    if is_mounted {
        join_all((0..running.containers().len()).map(|index| running.run_container(&node, index)))
            .await;
    }
    node.lives
        .lock()
        .unwrap()
        .retain(|other, known| *other != key || !Arc::ptr_eq(known, &running));
    // A StatefulSet's next pod has the same name.
    let this_one = Preconditions { uid: running.pod.uid(), resource_version: None };
    let at_once = DeleteParams::default().grace_period(0).preconditions(this_one);
    while let Err(error) = running.api::<Pod>(&node).delete(&key.1, &at_once).await
        && is_transient(&error)
    {
        sleep(BACK_OFF).await;
    }
}

impl RunningPod {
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
    /// already.
    async fn deletion(&self) -> Duration {
        let mut changed = self.changed.clone();
        let deleted = changed.wait_for(|pod| pod.metadata.deletion_timestamp.is_some()).await;
        let grace = deleted.ok().and_then(|pod| pod.metadata.deletion_grace_period_seconds);
        Duration::from_secs(grace.unwrap_or(0).unsigned_abs())
    }

    /// As on a real node, what is missing is told only in an event, and the pod has no address yet.
    async fn mount(&self, node: &Node) {
        let mut told = None;
        while let Err(message) = volumes::write(node, self).await {
            if told.replace(message.clone()).as_ref() != Some(&message) {
                let event = json!({
                    "metadata": { "generateName": "mount." },
                    "involvedObject": { "kind": "Pod", "namespace": self.pod.namespace(), "name": self.pod.name_any(), "uid": self.pod.uid() },
                    "type": "Warning",
                    "reason": "FailedMount",
                    "message": message,
                });
                let event: Event = serde_json::from_value(event).unwrap();
                let _ = self.api(node).create(&PostParams::default(), &event).await;
            }
            sleep(BACK_OFF).await;
        }
    }

    /// Returns when the pod has been deleted, and the container has ended.
    async fn run_container(&self, node: &Node, index: usize) {
        let mut process = None;
        let grace = tokio::select! {
            biased;
            grace = self.deletion() => grace,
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
        loop {
            let start = self.states.lock().unwrap()[index].starts + 1;
            match container::start(node, self, index, start).await {
                Ok(started) => {
                    let exit = self.follow_readiness(node, index, process.insert(started)).await;
                    *process = None;
                    let waiting = json!({ "reason": "CrashLoopBackOff", "message": "back-off restarting the failed container" });
                    let ended = State {
                        starts: start,
                        waiting: Some(waiting),
                        last_exit: Some(exit),
                        ..State::default()
                    };
                    self.report(node, index, |state| *state = ended).await;
                }
                Err((reason, message)) => {
                    self.report(node, index, |state| {
                        state.waiting = Some(json!({ "reason": reason, "message": message }))
                    })
                    .await;
                }
            }
            sleep(BACK_OFF * (1 << (start - 1).min(4))).await;
        }
    }

    /// Reports readiness until the process exits, and says how it did.
    async fn follow_readiness(&self, node: &Node, index: usize, process: &mut Process) -> Value {
        let container = &self.containers()[index];
        let group = Some(process.id());
        let is_ready = container.readiness_probe.is_none();
        self.report(node, index, |state| {
            *state = State {
                group,
                starts: state.starts + 1,
                started_at: Some(format!("{:.0}", jiff::Timestamp::now())),
                is_ready,
                waiting: None,
                ..state.clone()
            }
        })
        .await;
        let probe = async {
            let mut is_ready = is_ready;
            loop {
                probe::until_not(is_ready, container, self.ip).await;
                is_ready = !is_ready;
                self.report(node, index, |state| state.is_ready = is_ready).await;
            }
        };
        let status = tokio::select! {
            status = process.child.wait() => status.unwrap(),
            never = probe => never,
        };
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        json!({ "exitCode": code, "reason": if status.success() { "Completed" } else { "Error" } })
    }

    async fn report(&self, node: &Node, index: usize, change: impl FnOnce(&mut State)) {
        change(&mut self.states.lock().unwrap()[index]);
        let _in_turn = self.reporting.lock().await;
        let patch = Patch::Strategic(
            json!({ "metadata": { "uid": self.pod.uid() }, "status": self.status() }),
        );
        while let Err(error) = self
            .api::<Pod>(node)
            .patch_status(&self.pod.name_any(), &PatchParams::default(), &patch)
            .await
            && is_transient(&error)
        {
            sleep(BACK_OFF).await;
        }
    }

    fn status(&self) -> Value {
        let states = self.states.lock().unwrap().clone();
        let is_ready = if states.iter().all(|state| state.is_ready) { "True" } else { "False" };
        let of_container = |(container, state): (&Container, &State)| {
            let creating = (state.starts == 0).then(|| json!({ "reason": "ContainerCreating" }));
            json!({
                "name": container.name,
                "image": container.image,
                "imageID": "",
                "ready": state.is_ready,
                "restartCount": state.starts.saturating_sub(1),
                "state": state.waiting.clone().or(creating).map_or(json!({ "running": { "startedAt": state.started_at } }), |waiting| json!({ "waiting": waiting })),
                "lastState": { "terminated": state.last_exit },
            })
        };
        json!({
            "phase": if states.iter().all(|state| state.starts > 0) { "Running" } else { "Pending" },
            "podIP": self.ip,
            "podIPs": [{ "ip": self.ip }],
            "conditions": [{ "type": "ContainersReady", "status": is_ready }, { "type": "Ready", "status": is_ready }],
            "containerStatuses": self.containers().iter().zip(&states).map(of_container).collect::<Vec<_>>(),
        })
    }
}

/// Says whether an error is temporary. Anything else means that the pod is gone.
fn is_transient(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if (400..500).contains(&status.code))
}

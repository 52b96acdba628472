//! This is a pod's status, as a kubelet writes it.

use k8s_openapi::api::core::v1::Container;
use serde_json::{Value, json};

use super::pod::RunningPod;
use super::registry::tag_of;

/// This is the state of one container.
#[derive(Clone, Default)]
pub struct State {
    /// This is the group of the container's process, while that runs.
    pub group: Option<i32>,
    pub starts: u32,
    pub is_ready: bool,
    /// The kubelet has restarted, and has yet to probe the container again.
    pub is_in_doubt: bool,
    pub waiting: Option<Value>,
    started_at: Option<String>,
    digest: Option<String>,
    exit: Option<Value>,
    earlier_exit: Option<Value>,
}

impl State {
    pub fn begin(&mut self, group: i32, digest: &str, is_ready: bool) {
        *self = Self {
            group: Some(group),
            starts: self.starts + 1,
            is_ready,
            started_at: Some(format!("{:.0}", jiff::Timestamp::now())),
            digest: Some(digest.into()),
            earlier_exit: self.exit.take(),
            ..Self::default()
        };
    }

    pub fn end(&mut self, starts: u32, exit: Value) {
        let earlier_exit = self.exit.take().or(self.earlier_exit.take());
        *self = Self {
            starts,
            exit: Some(exit),
            earlier_exit,
            digest: self.digest.take(),
            ..Self::default()
        };
    }

    fn describe(&self, container: &Container) -> Value {
        let (state, last_exit) = match (&self.waiting, &self.exit) {
            (Some(waiting), exit) => (json!({ "waiting": waiting }), exit),
            (None, Some(exit)) => (json!({ "terminated": exit }), &self.earlier_exit),
            (None, None) if self.starts == 0 => {
                (json!({ "waiting": { "reason": "ContainerCreating" } }), &None)
            }
            (None, None) => {
                (json!({ "running": { "startedAt": self.started_at } }), &self.earlier_exit)
            }
        };
        let repository = tag_of(container).split(':').next().unwrap_or_default();
        json!({
            "name": container.name,
            "image": container.image,
            "imageID": self.digest.as_ref().map_or(String::new(), |digest| format!("{repository}@{digest}")),
            "ready": self.is_ready && !self.is_in_doubt,
            "restartCount": self.starts.saturating_sub(1),
            "state": state,
            "lastState": { "terminated": last_exit },
        })
    }
}

pub fn of(running: &RunningPod) -> Value {
    let states = running.states.lock().unwrap().clone();
    let is_ready = if states.iter().all(|state| state.is_ready && !state.is_in_doubt) {
        "True"
    } else {
        "False"
    };
    let runs_once = running.pod.spec.as_ref().unwrap().restart_policy.as_deref() == Some("Never");
    let exits: Option<Vec<&Value>> = states.iter().map(|state| state.exit.as_ref()).collect();
    let phase = match exits.filter(|_| runs_once) {
        Some(exits) if exits.iter().all(|exit| exit["exitCode"] == 0) => "Succeeded",
        Some(_) => "Failed",
        None if states.iter().all(|state| state.starts > 0) => "Running",
        None => "Pending",
    };
    let containers = running.containers().iter().zip(&states);
    json!({
        "phase": phase,
        "podIP": running.ip(),
        "podIPs": Value::from_iter(running.ips.iter().map(|ip| json!({ "ip": ip }))),
        "conditions": [{ "type": "ContainersReady", "status": is_ready }, { "type": "Ready", "status": is_ready }],
        "containerStatuses": Value::from_iter(containers.map(|(container, state)| state.describe(container))),
    })
}

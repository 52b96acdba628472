//! These are Kubernetes events on workloads. They are for people, so none is waited for or tried
//! again.

use std::collections::VecDeque;

use jiff::Timestamp;
use kube::api::DynamicObject;
use rouse_shared::config::Workload;
use serde_json::json;
use tokio::sync::mpsc;

use super::Handles;
use super::api::{Kind, MANAGER, Scope};
use super::workload::ObservedWorkload;

const MOST_WAITING: usize = 1024;
const SLEEP: &str = "HTTPIdleSleep";

#[derive(Clone, PartialEq)]
pub struct Notice {
    is_warning: bool,
    reason: &'static str,
    message: String,
}

impl Notice {
    pub fn wake(reason: &str) -> Self {
        Self { is_warning: false, reason: "HTTPIdleWake", message: format!("Waking: {reason}") }
    }

    pub fn sleep(reason: &str) -> Self {
        Self { is_warning: false, reason: SLEEP, message: format!("Sleeping: {reason}") }
    }

    pub fn accepted(message: String) -> Self {
        Self { is_warning: false, reason: "SettingsAccepted", message }
    }

    pub fn refused(message: String) -> Self {
        Self { is_warning: true, reason: "SettingsRefused", message }
    }

    pub fn contention(message: String) -> Self {
        Self { is_warning: true, reason: "ReplicasContested", message }
    }

    pub fn kept_awake(cause: &str) -> Self {
        Self {
            is_warning: true,
            reason: "KeptAwake",
            message: format!("It does not sleep, because {cause}"),
        }
    }

    pub fn failure(message: String) -> Self {
        Self { is_warning: true, reason: "WakeFailed", message }
    }

    pub fn delay(obstacle: &str) -> Self {
        Self { is_warning: true, reason: "WakeDelayed", message: format!("A pod {obstacle}") }
    }

    pub fn given_back() -> Self {
        let message =
            "Rouse no longer manages it, and gives back its replica count and its Services";
        Self { is_warning: false, reason: "Restored", message: message.into() }
    }

    pub fn is_of_sleep(&self) -> bool {
        self.reason == SLEEP
    }
}

/// These are the latest warnings about a wake, so that a crash loop does not repeat them for ever.
#[derive(Default)]
pub struct RecentWarnings(VecDeque<Notice>);

impl RecentWarnings {
    /// Returns the notice if it is new. After `None`, any is.
    pub fn note(&mut self, notice: Option<Notice>) -> Option<Notice> {
        const MOST_REMEMBERED: usize = 4;
        let Some(notice) = notice else {
            self.0 = VecDeque::new();
            return None;
        };
        if self.0.contains(&notice) {
            return None;
        }
        self.0.truncate(MOST_REMEMBERED - 1);
        self.0.push_front(notice.clone());
        Some(notice)
    }
}

pub struct Notices(mpsc::Sender<(String, DynamicObject)>);

impl Notices {
    pub fn start(handles: Handles) -> Self {
        let (sender, mut events) = mpsc::channel::<(String, DynamicObject)>(MOST_WAITING);
        tokio::spawn(async move {
            while let Some((namespace, event)) = events.recv().await {
                let api_error =
                    handles.api.create(Scope::of(Kind::Event, &namespace), &event).await.err();
                let refusal = api_error
                    .filter(|api_error| api_error.is_refusal() && !api_error.is_about_deleted())
                    .map(|api_error| api_error.message);
                handles.warnings.set(None, &format!("events in {namespace}"), refusal);
            }
        });
        Self(sender)
    }

    pub fn record(&self, workload: &Workload, observed: &ObservedWorkload, notice: Notice) {
        let Workload { namespace, kind, name } = workload;
        let now = Timestamp::now();
        let resource = Kind::from(*kind).resource();
        let time = format!("{now:.0}");
        let own_name = format!(
            "{}.{:x}",
            format!("{name:.200}").trim_end_matches(['-', '.']),
            now.as_nanosecond()
        );
        let event = DynamicObject::new(&own_name, &Kind::Event.resource()).data(json!({
            "involvedObject": { "apiVersion": resource.api_version, "kind": resource.kind, "namespace": namespace, "name": name, "uid": observed.uid },
            "type": if notice.is_warning { "Warning" } else { "Normal" },
            "reason": notice.reason,
            "message": format!("{:.1000}", notice.message),
            "source": { "component": MANAGER },
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }));
        let _ = self.0.try_send((namespace.clone(), event));
    }
}

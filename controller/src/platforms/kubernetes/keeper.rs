//! A monitor is a task that follows one instance's pod, and reports whether it serves.
//!
//! The kubelet asks every few seconds, and its verdict then has to travel. Where its question is
//! known, the monitor asks that itself, and takes whichever answer comes first.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, select_all};
use kube::api::ListParams;
use rouse_shared::config::{Port, Workload};
use rouse_shared::name::InstanceId;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Reach;
use super::api::{Kind, Scope};
use super::operator::Input;
use super::pod::Pod;
use crate::planner::Obstacle;
use crate::platform::probe::{Miss, Probe};

const EVENTS_PERIOD: Duration = Duration::from_secs(2);

/// This says how a workload's pods are probed.
#[derive(Clone, Default)]
pub struct Manner {
    pub port: Option<Port>,
    /// Rouse requests this path, besides what the kubelet requests.
    pub healthcheck: Option<String>,
    pub http2: bool,
}

pub enum Verdict {
    Serves,
    Fails(String),
    Hint(Obstacle),
}

/// A monitor's task ends when it is dropped.
pub struct Keeper {
    pod: watch::Sender<Arc<Pod>>,
    suspected: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

/// The monitors of one workload share this.
pub struct Charge {
    pub workload: Workload,
    pub manner: Manner,
    pub reach: Reach,
}

impl Keeper {
    pub fn start(
        instance: InstanceId,
        pod: Arc<Pod>,
        is_serving: bool,
        charge: Arc<Charge>,
    ) -> Self {
        let (pod, changes) = watch::channel(pod);
        let suspected = Arc::<Notify>::default();
        let watch = Watch { instance, pod: changes, suspected: suspected.clone(), charge };
        Self { pod, suspected, _task: AbortOnDropHandle::new(tokio::spawn(watch.run(is_serving))) }
    }

    pub fn show(&self, pod: &Arc<Pod>) {
        self.pod
            .send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, pod.clone()), pod));
    }

    /// Has the pod checked, because a proxy could not connect to it.
    pub fn check(&self) {
        self.suspected.notify_one();
    }
}

struct Watch {
    instance: InstanceId,
    pod: watch::Receiver<Arc<Pod>>,
    suspected: Arc<Notify>,
    charge: Arc<Charge>,
}

// The larger futures are boxed, so that the monitor of a pod that simply runs stays small.
impl Watch {
    async fn run(self, mut is_serving: bool) {
        tokio::select! {
            biased;
            _ = self.until(|pod| self.own_probe(pod).is_some()) => {}
            () = self.read_events().boxed() => {}
        }
        let Some(own) = self.own_probe(&self.pod.borrow()) else { return };
        loop {
            if !is_serving {
                self.until_ready(&own).boxed().await;
                self.tell(Verdict::Serves);
            }
            let miss = tokio::select! {
                miss = self.until_unready() => miss,
                miss = own.until_sick() => miss.to_string(),
                () = own.until_deaf(&self.suspected) => Miss::Closed.to_string(),
            };
            self.tell(Verdict::Fails(miss));
            is_serving = false;
        }
    }

    /// A pod without a readiness probe is ready before it listens, so the port is always tried.
    async fn until_ready(&self, own: &Probe) {
        let ahead = async {
            let probes =
                self.until(|pod| pod.probes().is_some()).await.probes().unwrap_or_default();
            join_all(probes.iter().map(Probe::until_pass)).await;
            own.healthcheck.is_none() && probes.iter().any(|probe| probe.address == own.address)
        };
        let has_answered = tokio::select! {
            biased;
            _ = self.until(Pod::is_ready) => false,
            has_answered = ahead => has_answered,
        };
        if !has_answered {
            own.until_pass().await;
        }
    }

    /// Until the kubelet has agreed that the pod is ready, it cannot say that it no longer is.
    async fn until_unready(&self) -> String {
        let probes = Some(self.pod.borrow().clone())
            .filter(|pod| !pod.is_ready())
            .and_then(|pod| pod.probes());
        if let Some(probes) = probes.filter(|probes| !probes.is_empty()) {
            tokio::select! {
                _ = self.until(Pod::is_ready) => {}
                (miss, ..) = select_all(probes.iter().map(|probe| probe.until_sick().boxed())) => return miss.to_string(),
            }
        }
        self.until(Pod::is_ready).await;
        self.until(|pod| !pod.is_ready()).await;
        "no longer passes its readiness probe".into()
    }

    /// Reports the warnings of a pod that is being created, and never returns.
    async fn read_events(&self) {
        let Charge { workload, reach, .. } = &*self.charge;
        loop {
            let uid = self.until(|pod| pod.is_being_created).await.uid.clone();
            sleep(EVENTS_PERIOD).await;
            let warnings =
                ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
            let events =
                reach.api.list(Scope::of(Kind::Event, &workload.namespace), &warnings).await;
            let mut events = events.unwrap_or_default();
            events.retain(|event| event.data["reason"] != "FailedScheduling");
            let Some(last) = events.iter().max_by_key(|event| event.data["lastTimestamp"].as_str())
            else {
                continue;
            };
            let [reason, said] =
                ["reason", "message"].map(|key| last.data[key].as_str().unwrap_or_default());
            let message = format!("cannot be set up ({reason}): {said:.500}");
            let is_missing = reason == "FailedMount"
                && (said.ends_with("not found") || said.contains("non-existent"));
            self.tell(Verdict::Hint(if is_missing {
                Obstacle::hopeless(format!(
                    "{message}; create what is missing, and it starts by itself"
                ))
            } else {
                Obstacle::passing(message)
            }));
        }
    }

    fn own_probe(&self, pod: &Pod) -> Option<Probe> {
        let Manner { port, healthcheck, http2 } = &self.charge.manner;
        let address = (pod.ip?, pod.server(port.as_ref())?.1).into();
        Some(Probe { address, healthcheck: healthcheck.clone(), http2: *http2 })
    }

    async fn until(&self, holds: impl Fn(&Pod) -> bool) -> Arc<Pod> {
        let found = self.pod.clone().wait_for(|pod| holds(pod)).await.map(|pod| pod.clone());
        match found {
            Ok(pod) => pod,
            Err(_) => pending().await,
        }
    }

    fn tell(&self, verdict: Verdict) {
        self.charge.reach.operator.send(Input::Verdict(self.instance, verdict));
    }
}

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
use rouse_shared::config::{Port, Release, Workload};
use rouse_shared::name::InstanceId;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Handles;
use super::api::{Kind, Scope};
use super::operator::OperatorInput;
use super::pod::{NO_PORT, ObservedPod};
use crate::planner::Obstacle;
use crate::platform::probe::{self, Probe, ProbeError};

const NO_LONGER_READY: &str = "no longer passes its readiness probe";
const EVENTS_PERIOD: Duration = Duration::from_secs(2);
/// A kubelet has this long to notice that a pod answers again.
const KUBELETS_DELAY: Duration = Duration::from_secs(15);

/// This says how a workload's pods are probed.
#[derive(Clone, Default)]
pub struct ProbeSpec {
    pub port: Option<Port>,
    pub http2: bool,
    /// Rouse asks this release's health check itself, besides what the kubelet asks.
    pub release: Option<Release>,
    pub hosts: Vec<String>,
    /// Rouse replaces a pod that fails, and so must not take a busy one for dead. Someone else's pod is
    /// only left out of routing for the time.
    pub is_owned: bool,
}

pub enum HealthReport {
    Probed(String),
    TakesTls(bool),
    Serves,
    Silent(Duration),
    /// Attempts to connect to the pod get no answer.
    Unreachable,
    Fails(String),
    Hint(Obstacle),
}

/// A monitor's task ends when it is dropped.
pub struct PodMonitor {
    pod: watch::Sender<Arc<ObservedPod>>,
    suspected: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

/// The monitors of one workload share this.
pub struct MonitorContext {
    pub workload: Workload,
    pub probe_spec: ProbeSpec,
    pub handles: Handles,
}

impl PodMonitor {
    pub fn start(
        instance: InstanceId,
        pod: Arc<ObservedPod>,
        is_serving: bool,
        monitor_context: Arc<MonitorContext>,
    ) -> Self {
        let (pod, changes) = watch::channel(pod);
        let suspected = Arc::<Notify>::default();
        let watch =
            MonitorTask { instance, pod: changes, suspected: suspected.clone(), monitor_context };
        Self { pod, suspected, _task: AbortOnDropHandle::new(tokio::spawn(watch.run(is_serving))) }
    }

    pub fn update(&self, pod: &Arc<ObservedPod>) {
        self.pod
            .send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, pod.clone()), pod));
    }

    /// Has the pod checked, because a proxy could not connect to it.
    pub fn check(&self) {
        self.suspected.notify_one();
    }
}

struct MonitorTask {
    instance: InstanceId,
    pod: watch::Receiver<Arc<ObservedPod>>,
    suspected: Arc<Notify>,
    monitor_context: Arc<MonitorContext>,
}

// The larger futures are boxed, so that the monitor of a pod that simply runs stays small.
impl MonitorTask {
    async fn run(self, is_serving: bool) {
        tokio::select! {
            () = self.follow(is_serving) => {}
            () = self.read_events() => {}
        }
    }

    async fn follow(&self, mut is_serving: bool) {
        if self.monitor_context.probe_spec.port == Some(Port::Number(NO_PORT)) {
            return self.follow_kubelet().boxed().await;
        }
        let pod = self.until(|pod| self.own_probe(pod).is_some()).await;
        let Some(mut own) = self.own_probe(&pod) else { return };
        drop(pod);
        let address = own.address;
        loop {
            if !is_serving {
                self.until_ready(&mut own).boxed().await;
                if let Some(takes_tls) = own.takes_tls().boxed().await {
                    self.report(HealthReport::TakesTls(takes_tls));
                }
                self.report(HealthReport::Serves);
            }
            self.report(tokio::select! {
                failure = self.until_unready().boxed() => HealthReport::Fails(failure),
                failure = self.until_unhealthy(&mut own) => HealthReport::Fails(failure),
                error = probe::until_refusing(address, &self.suspected) => match error {
                    ProbeError::Unreachable => HealthReport::Unreachable,
                    error => HealthReport::Fails(error.to_string()),
                },
            });
            is_serving = false;
        }
    }

    /// Only the kubelet can tell whether a pod without a port works.
    async fn follow_kubelet(&self) {
        loop {
            self.until(ObservedPod::is_ready).await;
            self.report(HealthReport::Serves);
            self.until(|pod| !pod.is_ready()).await;
            self.report(HealthReport::Fails(NO_LONGER_READY.into()));
        }
    }

    /// A pod without a readiness probe is ready before it listens, so the port is always tried.
    async fn until_ready(&self, own: &mut Probe) {
        let report = |error: &ProbeError| {
            self.report(match error {
                ProbeError::Unreachable => HealthReport::Unreachable,
                error => HealthReport::Probed(error.to_string()),
            })
        };
        let ahead = async {
            self.until(|pod| pod.probes().is_some()).await;
            let mut probes = self.kubelets_probes();
            join_all(probes.iter_mut().map(|probe| probe.until_pass(report))).await;
            own.only_connects() && probes.iter().any(|probe| probe.address == own.address)
        };
        let has_answered = tokio::select! {
            biased;
            _ = self.until(ObservedPod::is_ready) => false,
            has_answered = ahead => has_answered,
        };
        if !has_answered {
            own.until_pass(report).await;
        }
    }

    async fn until_unhealthy(&self, probe: &mut Probe) -> String {
        let is_silent = Notify::new();
        let on_silence = |silent_for| match self.monitor_context.probe_spec.is_owned {
            true => self.report(HealthReport::Silent(silent_for)),
            false => is_silent.notify_one(),
        };
        tokio::select! {
            failure = probe.until_unhealthy(on_silence, || {}) => failure.to_string(),
            () = is_silent.notified() => ProbeError::Silent.to_string(),
        }
    }

    /// Until the kubelet has agreed that the pod is ready, it cannot say that it no longer is.
    async fn until_unready(&self) -> String {
        let mut probes = self.kubelets_probes();
        if !self.pod.borrow().is_ready() && !probes.is_empty() {
            tokio::select! {
                _ = self.until(ObservedPod::is_ready) => {}
                (failure, ..) = select_all(probes.iter_mut().map(|probe| self.until_unhealthy(probe).boxed())) => return failure,
            }
        }
        loop {
            self.until(ObservedPod::is_ready).await;
            self.until(|pod| !pod.is_ready()).await;
            if !self.was_only_busy().await {
                return NO_LONGER_READY.into();
            }
        }
    }

    /// A kubelet does not say why a probe has failed. So this asks for as long as the pod is silent, and then
    /// says whether it is ready again.
    async fn was_only_busy(&self) -> bool {
        let probe =
            self.kubelets_probes().pop().filter(|_| self.monitor_context.probe_spec.is_owned);
        let Some(mut probe) = probe else { return false };
        let began = Instant::now();
        loop {
            match probe.ask(probe.options.timeout()).await {
                Err(ProbeError::Silent) => self.report(HealthReport::Silent(began.elapsed())),
                Err(_) => return false,
                Ok(()) => {
                    if timeout(
                        probe.options.interval() + KUBELETS_DELAY,
                        self.until(ObservedPod::is_ready),
                    )
                    .await
                    .is_ok()
                    {
                        return true;
                    }
                    if probe.ask(probe.options.timeout()).await != Err(ProbeError::Silent) {
                        return false;
                    }
                }
            }
        }
    }

    /// Rouse's own pods may be asked with any of their service's hosts. Someone else's are asked exactly as
    /// the kubelet asks them.
    fn kubelets_probes(&self) -> Vec<Probe> {
        let ProbeSpec { hosts, is_owned, .. } = &self.monitor_context.probe_spec;
        let mut probes = self.pod.borrow().probes().unwrap_or_default();
        for probe in probes.iter_mut().filter(|_| *is_owned) {
            probe.hosts = hosts.clone();
        }
        probes
    }

    /// Reports how the creation of a pod goes, and never returns.
    async fn read_events(&self) {
        let mut was_pulling = false;
        loop {
            let uid = self.until(|pod| pod.is_being_created).await.uid.clone();
            if timeout(EVENTS_PERIOD, self.until(|pod| !pod.is_being_created)).await.is_err() {
                was_pulling |= self.report_last_event(&uid).boxed().await;
            }
            if was_pulling && !self.pod.borrow().is_being_created {
                was_pulling = false;
                self.report(HealthReport::Probed("has pulled its image, and is starting".into()));
            }
        }
    }

    /// Says whether the pod is pulling an image.
    async fn report_last_event(&self, uid: &str) -> bool {
        let MonitorContext { workload, handles, .. } = &*self.monitor_context;
        let of_pod = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
        let events = handles.api.list(Scope::of(Kind::Event, &workload.namespace), &of_pod).await;
        let mut events = events.unwrap_or_default();
        events.retain(|event| {
            let reason = &event.data["reason"];
            reason == "Pulling" || (event.data["type"] == "Warning" && reason != "FailedScheduling")
        });
        let Some(last) = events.iter().max_by_key(|event| event.data["lastTimestamp"].as_str())
        else {
            return false;
        };
        let [reason, said] =
            ["reason", "message"].map(|key| last.data[key].as_str().unwrap_or_default());
        let message = format!("cannot be set up ({reason}): {said:.500}");
        self.report(match reason {
            "Pulling" => HealthReport::Probed(format!("is still pulling its image ({said:.300})")),
            "FailedMount" if said.ends_with("not found") || said.contains("non-existent") => {
                let fix = "create what is missing, and it starts by itself";
                HealthReport::Hint(Obstacle::fatal(format!("{message}; {fix}")))
            }
            _ => HealthReport::Hint(Obstacle::transient(message)),
        });
        reason == "Pulling"
    }

    fn own_probe(&self, pod: &ObservedPod) -> Option<Probe> {
        let ProbeSpec { port, release, hosts, .. } = &self.monitor_context.probe_spec;
        let address = (pod.ip?, pod.server(port.as_ref())?.1).into();
        Some(match release {
            Some(release) => Probe::of_release(release, hosts, address),
            None => Probe::of_port(address),
        })
    }

    async fn until(&self, holds: impl Fn(&ObservedPod) -> bool) -> Arc<ObservedPod> {
        let found = self.pod.clone().wait_for(|pod| holds(pod)).await.map(|pod| pod.clone());
        match found {
            Ok(pod) => pod,
            Err(_) => pending().await,
        }
    }

    fn report(&self, health: HealthReport) {
        self.monitor_context
            .handles
            .operator
            .send(OperatorInput::HealthReport(self.instance, health));
    }
}

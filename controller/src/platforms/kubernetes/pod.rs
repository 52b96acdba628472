//! Rouse keeps only these few fields of a pod, because a cluster's pods are most of a controller's
//! memory.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use rouse_shared::config::HealthCheckOptions;
use rouse_shared::config::{Port, Workload, WorkloadKind};

use super::render::label;
use crate::planner::Failure;
use crate::planner::InstanceState;
use crate::planner::Obstacle;
use crate::platform::probe::{GRPC_CHECK, Probe};

/// This stands for the port of a workload that nothing connects to, such as a queue's worker.
pub const NO_PORT: u16 = 0;

/// A ReplicaSet that shrinks deletes the pods with the lowest first, among those of one [`PodStage`].
pub const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ObservedPod {
    pub uid: String,
    pub name: String,
    /// This is the name of the pod's ReplicaSet or StatefulSet.
    pub parent: String,
    pub node: Option<String>,
    pub ip: Option<IpAddr>,
    pub stage: PodStage,
    /// Someone has deleted the pod.
    pub is_ending: bool,
    pub deletion_cost: i32,
    /// Something besides its containers' probes decides the pod's readiness.
    pub has_gates: bool,
    /// These leave out the init containers.
    pub containers: Vec<Container>,
    /// This is what keeps the pod from starting, apart from its containers' exits.
    pub obstacle: Option<Box<Obstacle>>,
    /// The pod's volumes, network or images are being set up. How that goes is told only in events.
    pub is_being_created: bool,
    /// Something has failed, and the kubelet waits up to five minutes before it tries again.
    pub back_off: Option<BackOff>,
    /// One of Rouse's own pods runs the image with this digest.
    pub image_digest: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackOff {
    Pull,
    Crash,
}

/// A ReplicaSet that shrinks gives pods up in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodStage {
    #[default]
    Unscheduled,
    Pending,
    Running,
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub name: String,
    pub ports: Vec<(Option<String>, u16)>,
    pub readiness: Readiness,
    pub is_running: bool,
    pub started_at: Option<Timestamp>,
    pub exits: u32,
    pub last_exit: Option<Exit>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Readiness {
    #[default]
    WhenRunning,
    Probed {
        port: u16,
        path: Option<String>,
        http2: bool,
        host: Option<String>,
        timeout_seconds: u32,
    },
    /// Only the kubelet can tell whether the container is ready.
    Opaque,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    status: i32,
    was_out_of_memory: bool,
    /// The runtime could not start the program at all, and says this.
    start_error: Option<Box<str>>,
}

impl ObservedPod {
    /// Returns `None` for a pod that has no workload, or will never run again.
    pub fn with_workload(pod: core::Pod) -> Option<(Workload, Self)> {
        let metadata = &pod.metadata;
        let parent = parent(metadata)?;
        let (kind, name) = match parent.kind.as_str() {
            "StatefulSet" => (WorkloadKind::StatefulSet, parent.name.as_str()),
            "ReplicaSet" => {
                let hash = metadata.labels.as_ref()?.get("pod-template-hash")?;
                (WorkloadKind::Deployment, parent.name.strip_suffix(hash)?.strip_suffix('-')?)
            }
            _ => return None,
        };
        let workload = Workload { namespace: metadata.namespace.clone()?, kind, name: name.into() };
        Some((workload, Self::of(pod)?))
    }

    /// Returns `None` for a pod that will never run again.
    pub fn of(pod: core::Pod) -> Option<Self> {
        let metadata = pod.metadata;
        let spec = pod.spec?;
        let status = pod.status.unwrap_or_default();
        let parent = parent(&metadata).map(|owner| owner.name.clone()).unwrap_or_default();
        let condition = |kind: &str| {
            status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
        };
        let stage = match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => return None,
            _ if spec.node_name.is_none() => PodStage::Unscheduled,
            Some("Running")
                if condition("Ready").is_some_and(|condition| condition.status == "True") =>
            {
                PodStage::Ready
            }
            Some("Running") => PodStage::Running,
            _ => PodStage::Pending,
        };
        let statuses =
            || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let waits = || {
            statuses()
                .filter_map(|status| Some((&status.name, status.state.as_ref()?.waiting.as_ref()?)))
        };
        let unscheduled = condition("PodScheduled")
            .filter(|condition| condition.status == "False")
            .map(|condition| {
                Obstacle::transient(format!(
                    "cannot be scheduled: {:.500}",
                    condition.message.as_deref().unwrap_or_default()
                ))
            });
        let has_sidecars = spec
            .init_containers
            .iter()
            .flatten()
            .any(|container| container.readiness_probe.is_some());
        let cost = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(DELETION_COST)?.parse().ok());
        let reasons = || waits().filter_map(|(_, waiting)| waiting.reason.as_deref());
        let back_off = reasons().find_map(|reason| match reason {
            "ErrImagePull" | "ImagePullBackOff" => Some(BackOff::Pull),
            "CrashLoopBackOff" => Some(BackOff::Crash),
            _ => None,
        });
        let is_own =
            metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(label::RELEASE));
        let first = spec.containers.first().zip(statuses().next()).filter(|_| is_own);
        Some(Self {
            back_off,
            image_digest: first
                .and_then(|(spec, status)| digest_of(spec.image.as_ref()?, &status.image_id)),
            uid: metadata.uid?,
            name: metadata.name?,
            parent,
            ip: status.pod_ip.as_ref().and_then(|ip| ip.parse().ok()),
            stage,
            is_ending: metadata.deletion_timestamp.is_some(),
            deletion_cost: cost.unwrap_or(0),
            has_gates: has_sidecars || spec.readiness_gates.is_some_and(|gates| !gates.is_empty()),
            containers: (spec.containers.into_iter())
                .map(|container| {
                    let status = statuses().find(|status| status.name == container.name);
                    Container::of(container, status)
                })
                .collect(),
            obstacle: unscheduled
                .or_else(|| waits().find_map(|(name, waiting)| obstacle(name, waiting)))
                .map(Box::new),
            is_being_created: stage == PodStage::Pending
                && (status.pod_ip.is_none()
                    || reasons().any(|reason| reason == "ContainerCreating")),
            node: spec.node_name,
        })
    }

    pub fn is_ready(&self) -> bool {
        self.stage == PodStage::Ready
    }

    /// Returns the ordinal of a StatefulSet's pod.
    pub fn ordinal(&self) -> Option<u32> {
        self.name.rsplit_once('-')?.1.parse().ok()
    }

    /// Returns the container that serves, and its port. A number need not be declared.
    pub fn server(&self, port: Option<&Port>) -> Option<(&Container, u16)> {
        let mut declared = self
            .containers
            .iter()
            .flat_map(|container| container.ports.iter().map(move |port| (container, port)));
        let found = declared.find(|(_, (name, number))| match port {
            Some(Port::Name(wanted)) => name.as_ref() == Some(wanted),
            Some(Port::Number(wanted)) => number == wanted,
            None => true,
        });
        match (found, port) {
            (Some((container, (_, number))), _) => Some((container, *number)),
            (None, Some(Port::Number(number))) => Some((self.containers.first()?, *number)),
            (None, _) => None,
        }
    }

    /// Returns the probes that the kubelet will run before it calls the pod ready, or `None` if
    /// only it can tell.
    pub fn probes(&self) -> Option<Vec<Probe>> {
        let ip = self.ip.filter(|_| !self.has_gates)?;
        let mut probes = Vec::new();
        for container in &self.containers {
            match &container.readiness {
                Readiness::Probed { port, path, http2, host, timeout_seconds } => {
                    probes.push(Probe {
                        is_kubelets: true,
                        healthcheck: path.clone(),
                        http2: *http2,
                        options: HealthCheckOptions {
                            host: host.clone(),
                            timeout_seconds: Some(*timeout_seconds),
                            ..HealthCheckOptions::default()
                        },
                        ..Probe::of_port(SocketAddr::new(ip, *port))
                    })
                }
                // Alone, it shows that it runs by accepting a connection.
                Readiness::WhenRunning if container.is_running || self.containers.len() == 1 => {}
                Readiness::WhenRunning | Readiness::Opaque => return None,
            }
        }
        Some(probes)
    }
}

impl Container {
    pub fn of(spec: core::Container, status: Option<&core::ContainerStatus>) -> Self {
        let is_tcp = |port: &&core::ContainerPort| {
            port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
        };
        let ports = spec.ports.iter().flatten().filter(is_tcp);
        let ports: Vec<_> = ports
            .filter_map(|port| Some((port.name.clone(), port.container_port.try_into().ok()?)))
            .collect();
        let state = status.and_then(|status| status.state.as_ref());
        let is_running = state.is_some_and(|state| state.running.is_some());
        let last_exit = [state, status.and_then(|status| status.last_state.as_ref())]
            .into_iter()
            .find_map(|state| state?.terminated.as_ref());
        let readiness = match (&spec.startup_probe, &spec.readiness_probe) {
            (None, None) => Readiness::WhenRunning,
            (None, Some(probe)) => Readiness::of(probe, &ports).unwrap_or(Readiness::Opaque),
            (Some(_), _) => Readiness::Opaque,
        };
        Self {
            name: spec.name,
            ports,
            readiness,
            is_running,
            started_at: state
                .and_then(|state| Some(state.running.as_ref()?.started_at.as_ref()?.0)),
            // The kubelet counts an exit only when it has started the container again.
            exits: status.map_or(0, |status| status.restart_count.unsigned_abs())
                + u32::from(!is_running && last_exit.is_some()),
            last_exit: last_exit.map(|terminated| Exit {
                status: terminated.exit_code,
                was_out_of_memory: terminated.reason.as_deref() == Some("OOMKilled"),
                start_error: (terminated.message.as_ref())
                    .filter(|_| {
                        matches!(
                            terminated.reason.as_deref(),
                            Some("StartError" | "ContainerCannotRun")
                        )
                    })
                    .map(|message| format!("{message:.500}").into()),
            }),
        }
    }

    pub fn failure(&self, state: InstanceState) -> Failure {
        let exit = self.last_exit.as_ref();
        if let Some(cause) = exit.and_then(|exit| exit.start_error.as_ref()) {
            return Failure::new(format!("cannot run its command (StartError): {cause}"));
        }
        let mut failure = Failure::of_exit(exit.map(|exit| exit.status), None, state);
        if exit.is_some_and(|exit| exit.was_out_of_memory) {
            failure.message += ", out of memory; raise its `size` or memory limit";
        }
        failure
    }
}

impl Readiness {
    /// Returns `None` unless Rouse can ask exactly what the kubelet would, and one pass is enough.
    fn of(probe: &core::Probe, ports: &[(Option<String>, u16)]) -> Option<Self> {
        let number = |port: &IntOrString| match port {
            IntOrString::Int(number) => u16::try_from(*number).ok(),
            IntOrString::String(name) => {
                Some(ports.iter().find(|(declared, _)| declared.as_ref() == Some(name))?.1)
            }
        };
        let headers = probe.http_get.as_ref().and_then(|get| get.http_headers.as_deref());
        let host = match headers.unwrap_or_default() {
            [] => None,
            [header] if header.name.eq_ignore_ascii_case("host") => Some(header.value.clone()),
            _ => return None,
        };
        let (port, path, http2) = match (&probe.http_get, &probe.tcp_socket, &probe.grpc) {
            _ if probe.success_threshold.is_some_and(|threshold| threshold > 1) => return None,
            (Some(get), ..) if get.host.is_none() && get.scheme.as_deref() != Some("HTTPS") => {
                let path = get.path.as_deref().unwrap_or_default();
                (number(&get.port)?, Some(format!("/{}", path.trim_start_matches('/'))), false)
            }
            (_, Some(socket), _) if socket.host.is_none() => (number(&socket.port)?, None, false),
            (.., Some(grpc)) if grpc.service.as_deref().is_none_or(str::is_empty) => {
                (grpc.port.try_into().ok()?, Some(GRPC_CHECK.into()), true)
            }
            _ => return None,
        };
        let timeout_seconds = probe.timeout_seconds.unwrap_or(1).unsigned_abs();
        Some(Self::Probed { port, path, http2, host, timeout_seconds })
    }
}

/// Returns the object that controls another.
pub fn parent(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

/// Makes an obstacle of the reason that the kubelet gives for a container that is not running.
fn obstacle(container: &str, waiting: &core::ContainerStateWaiting) -> Option<Obstacle> {
    let reason = waiting.reason.as_deref()?;
    let said = format!("({reason}): {:.500}", waiting.message.as_deref().unwrap_or_default());
    let message = match reason {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            format!(
                "cannot pull its image {said}; check the image's name and its registry credential"
            )
        }
        "CreateContainerConfigError" => {
            format!("cannot be set up {said}; create what is missing, and it starts by itself")
        }
        "CreateContainerError" | "RunContainerError" => format!("cannot run its command {said}"),
        "CrashLoopBackOff" => {
            format!("is in a crash loop: its container {container} keeps exiting")
        }
        _ => return None,
    };
    // A registry that has answered will answer the same again. Any other failure to pull may pass.
    let is_answer = |words| said.to_ascii_lowercase().contains(words);
    let may_pass = matches!(reason, "ErrImagePull" | "ImagePullBackOff")
        && !["not found", "manifest unknown", "denied", "unauthorized", "forbidden"]
            .into_iter()
            .any(is_answer);
    Some(if may_pass { Obstacle::transient(message) } else { Obstacle::fatal(message) })
}

/// Returns the digest by which a registry serves the image that a container runs. One that was loaded onto the node
/// has none, or one under another name.
fn digest_of(image: &str, image_id: &str) -> Option<Box<str>> {
    let (repository, digest) = image_id.split_once('@').filter(|_| !image.contains('@'))?;
    let name = image.rsplit('/').next()?.split(':').next();
    (repository.rsplit('/').next() == name).then(|| digest.into())
}

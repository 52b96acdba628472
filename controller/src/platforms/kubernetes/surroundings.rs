//! These are the objects beside a namespace's workloads that say how those are reached and sized. Only the fields that
//! are read are kept.

use std::collections::BTreeMap;

use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Namespace, Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use rouse_shared::config::{Annotations, Port, Workload, WorkloadKind};

use super::api::Kind;
use super::render::label;
use super::slice::{Family, ObservedSlice};
use super::workload::{self, Labels};

/// Each map is keyed by its objects' names.
#[derive(Default)]
pub struct Surroundings {
    /// A namespace has this if it matches `namespace_selector`.
    pub selected: Option<SelectedNamespace>,
    pub services: BTreeMap<String, ObservedService>,
    /// These are only Rouse's own.
    pub slices: BTreeMap<String, ObservedSlice>,
    autoscalers: BTreeMap<String, Autoscaler>,
    /// These leave Rouse's own out.
    pub policies: BTreeMap<String, NetworkPolicySpec>,
}

pub enum Neighbour {
    Namespace(SelectedNamespace),
    Service(ObservedService),
    Slice(ObservedSlice),
    Autoscaler(Autoscaler),
    Policy(NetworkPolicySpec),
}

pub struct SelectedNamespace {
    /// Otherwise only the workloads that have the label do.
    pub opts_in_all: bool,
    pub defaults: Annotations,
    pub is_ending: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedService {
    pub uid: String,
    pub version: u64,
    /// This leaves [`label::VIA`] out.
    pub selector: Labels,
    /// The selector has that label, so Kubernetes gives the Service no endpoints.
    pub is_redirected: bool,
    pub is_headless: bool,
    pub families: Vec<Family>,
    pub ports: Vec<ObservedPort>,
    /// This says why the gateway could not stand in for the pods, worded to follow the Service's name.
    pub flaw: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct ObservedPort {
    /// A Service's only port may have an empty name.
    pub name: String,
    pub number: u16,
    pub target: Port,
    pub app_protocol: Option<String>,
}

pub struct Autoscaler {
    kind: WorkloadKind,
    name: String,
    min_replicas: u32,
}

impl Surroundings {
    pub fn insert(&mut self, name: String, neighbour: Neighbour) {
        match neighbour {
            Neighbour::Namespace(selected) => self.selected = Some(selected),
            Neighbour::Service(service) => self.services.extend([(name, service)]),
            Neighbour::Slice(slice) => self.slices.extend([(name, slice)]),
            Neighbour::Autoscaler(autoscaler) => self.autoscalers.extend([(name, autoscaler)]),
            Neighbour::Policy(policy) => self.policies.extend([(name, policy)]),
        }
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        match kind {
            Kind::Namespace => self.selected = None,
            Kind::Service => drop(self.services.remove(name)),
            Kind::EndpointSlice => drop(self.slices.remove(name)),
            Kind::Autoscaler => drop(self.autoscalers.remove(name)),
            Kind::NetworkPolicy => drop(self.policies.remove(name)),
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.selected.is_none()
            && self.services.is_empty()
            && self.slices.is_empty()
            && self.autoscalers.is_empty()
            && self.policies.is_empty()
    }

    pub fn opts_in_all(&self) -> bool {
        self.selected.as_ref().is_some_and(|selected| selected.opts_in_all)
    }

    /// Returns the least count of the workload's HorizontalPodAutoscaler, if it has one.
    pub fn autoscalers_minimum(&self, workload: &Workload) -> Option<u32> {
        let mut all = self.autoscalers.values();
        let own = all.find(|autoscaler| {
            autoscaler.kind == workload.kind && autoscaler.name == workload.name
        });
        own.map(|autoscaler| autoscaler.min_replicas)
    }
}

/// Each of these returns the object's namespace too, or nothing for an object that does not matter.
impl Neighbour {
    pub fn of_namespace(namespace: Namespace) -> Option<(String, Self)> {
        let name = namespace.metadata.name.clone()?;
        // A broad selector must not put the cluster's own DNS to sleep.
        let is_exempt = name == "kube-system"
            || namespace.labels().get(label::ENABLED).is_some_and(|value| value == "false");
        let selected = SelectedNamespace {
            opts_in_all: !is_exempt,
            defaults: workload::settings_in(&namespace.metadata),
            is_ending: namespace.metadata.deletion_timestamp.is_some(),
        };
        Some((name, Self::Namespace(selected)))
    }

    pub fn of_service(service: Service) -> Option<(String, Self)> {
        Some((service.namespace()?, Self::Service(ObservedService::of(service)?)))
    }

    pub fn of_slice(slice: EndpointSlice) -> Option<(String, Self)> {
        Some((slice.namespace()?, Self::Slice(ObservedSlice::of(slice)?)))
    }

    pub fn of_autoscaler(autoscaler: HorizontalPodAutoscaler) -> Option<(String, Self)> {
        let spec = autoscaler.spec?;
        let kind = match spec.scale_target_ref.kind.as_str() {
            "Deployment" => WorkloadKind::Deployment,
            "StatefulSet" => WorkloadKind::StatefulSet,
            _ => return None,
        };
        let min_replicas = spec.min_replicas.unwrap_or(1).unsigned_abs();
        let read = Autoscaler { kind, name: spec.scale_target_ref.name, min_replicas };
        Some((autoscaler.metadata.namespace?, Self::Autoscaler(read)))
    }

    pub fn of_policy(policy: NetworkPolicy) -> Option<(String, Self)> {
        Some((policy.metadata.namespace?, Self::Policy(policy.spec?)))
    }
}

impl ObservedService {
    /// Returns `None` for a Service that selects no pods of its own accord.
    pub fn of(service: Service) -> Option<Self> {
        let spec = service.spec.filter(|spec| spec.type_.as_deref() != Some("ExternalName"))?;
        let flaw = flaw_of(&spec);
        let mut selector = spec.selector?;
        let is_redirected = selector.remove(label::VIA).is_some();
        let ports = spec.ports.into_iter().flatten().filter_map(|port| {
            let number = port.port.try_into().ok()?;
            let target = match port.target_port {
                Some(IntOrString::String(name)) => Port::Name(name),
                Some(IntOrString::Int(target)) => Port::Number(target.try_into().ok()?),
                None => Port::Number(number),
            };
            let name = port.name.unwrap_or_default();
            Some(ObservedPort { name, number, target, app_protocol: port.app_protocol })
        });
        let observed = Self {
            version: workload::version(&service.metadata),
            uid: service.metadata.uid?,
            selector,
            is_redirected,
            is_headless: spec.cluster_ip.as_deref() == Some("None"),
            families: spec
                .ip_families
                .iter()
                .flatten()
                .filter_map(|name| Family::named(name))
                .collect(),
            ports: ports.collect(),
            flaw,
        };
        Some(observed).filter(|observed| !observed.selector.is_empty())
    }
}

fn flaw_of(spec: &ServiceSpec) -> Option<&'static str> {
    let is = |field: &Option<String>, value: &str| field.as_deref() == Some(value);
    let has_port = |protocol| spec.ports.iter().flatten().any(|port| is(&port.protocol, protocol));
    let flaws = [
        (
            is(&spec.cluster_ip, "None"),
            "is headless, so its callers connect to the pods themselves",
        ),
        (has_port("UDP"), "has a UDP port, and the gateway carries only TCP"),
        (has_port("SCTP"), "has an SCTP port, and the gateway carries only TCP"),
        (
            is(&spec.session_affinity, "ClientIP"),
            "has a sessionAffinity, which the gateway would not keep",
        ),
        (
            is(&spec.external_traffic_policy, "Local")
                || is(&spec.internal_traffic_policy, "Local"),
            "has the traffic policy Local, which the gateway would not keep",
        ),
        (
            spec.publish_not_ready_addresses == Some(true),
            "leads to pods that are not ready, and the gateway does not",
        ),
    ];
    flaws.into_iter().find_map(|(holds, flaw)| holds.then_some(flaw))
}

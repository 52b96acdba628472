//! This keeps the gateway from changing who can reach a workload. It does no I/O.
//!
//! Behind the gateway, every connection to a pod comes from the gateway. So what the workload's NetworkPolicies say of
//! its callers has to be said again of the gateway's port for it, and the gateway itself has to be let in.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use k8s_openapi::api::networking::v1::{
    IPBlock, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::gateway_ports::RANGE;
use crate::platforms::kubernetes::workload::{Labels, ObservedWorkload};

/// Kubernetes gives every namespace this label. It is the only one that Rouse is sure to know.
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// These are one namespace's policies.
#[derive(Clone, Copy)]
pub struct Policies<'a> {
    pub namespace: &'a str,
    pub specs: &'a BTreeMap<String, NetworkPolicySpec>,
}

/// This is one end of a connection.
pub struct Endpoint<'a> {
    pub namespace: &'a str,
    /// A gateway outside the cluster has none.
    pub labels: Option<&'a Labels>,
    pub addresses: &'a [IpAddr],
}

/// This says with whom a pod may have connections, in one direction and on one port.
#[derive(Clone, Debug, PartialEq)]
pub enum Peers {
    Anyone,
    /// Each of these names its namespace, so they mean the same in any policy.
    Only(Vec<NetworkPolicyPeer>),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Ingress,
    Egress,
}

type Rule<'a> = (&'a [NetworkPolicyPeer], &'a [NetworkPolicyPort]);

impl<'a> Policies<'a> {
    pub fn callers_of(self, workload: &ObservedWorkload, port: u16) -> Peers {
        self.peers(&workload.pod_labels, Direction::Ingress, |listed| {
            covers(listed, port, &workload.ports)
        })
    }

    /// Says whether a pod of this namespace may call a workload's port, and could not call the gateway instead.
    pub fn would_cut_off(
        self,
        caller: &Labels,
        workload: &ObservedWorkload,
        port: u16,
        gateway: &Endpoint<'_>,
    ) -> bool {
        let callee = Endpoint {
            namespace: self.namespace,
            labels: Some(&workload.pod_labels),
            addresses: &[],
        };
        let covers_all = |listed: &NetworkPolicyPort| {
            numbers_of(listed).is_some_and(|numbers| {
                numbers.contains(RANGE.start()) && numbers.contains(RANGE.end())
            })
        };
        !self.peers(caller, Direction::Egress, covers_all).include(gateway)
            && self
                .peers(caller, Direction::Egress, |listed| covers(listed, port, &workload.ports))
                .include(&callee)
    }

    /// Says whether a pod takes only the connections that some policy admits.
    pub fn isolate(self, pod: &Labels) -> bool {
        self.selecting(pod, Direction::Ingress).next().is_some()
    }

    /// Says whether nobody may connect to the gateway's ports for Services, unless a policy of Rouse's says so.
    pub fn close_ports_of(self, gateway: &Labels) -> bool {
        let covers_any = |listed: &NetworkPolicyPort| {
            numbers_of(listed).is_some_and(|numbers| {
                numbers.start() <= RANGE.end() && RANGE.start() <= numbers.end()
            })
        };
        self.peers(gateway, Direction::Ingress, covers_any) == Peers::Only(Vec::new())
    }

    fn peers(
        self,
        pod: &Labels,
        direction: Direction,
        is_port: impl Fn(&NetworkPolicyPort) -> bool,
    ) -> Peers {
        let mut policies = self.selecting(pod, direction).peekable();
        if policies.peek().is_none() {
            return Peers::Anyone;
        }
        let mut all = Vec::new();
        for (peers, ports) in policies.flat_map(|policy| rules(policy, direction)) {
            if !ports.is_empty() && !ports.iter().any(&is_port) {
                continue;
            }
            if peers.is_empty() {
                return Peers::Anyone;
            }
            all.extend(peers.iter().map(|peer| self.with_namespace(peer.clone())));
        }
        Peers::Only(all)
    }

    fn selecting(
        self,
        pod: &Labels,
        direction: Direction,
    ) -> impl Iterator<Item = &'a NetworkPolicySpec> {
        let name = if direction == Direction::Ingress { "Ingress" } else { "Egress" };
        self.specs.values().filter(move |policy| {
            policy.policy_types.iter().flatten().any(|listed| listed == name)
                && matches(policy.pod_selector.as_ref(), pod)
        })
    }

    /// A peer with only a pod selector means the pods of its policy's own namespace.
    fn with_namespace(self, mut peer: NetworkPolicyPeer) -> NetworkPolicyPeer {
        if peer.ip_block.is_none() && peer.namespace_selector.is_none() {
            let match_labels = Some(namespace_labels(self.namespace));
            peer.namespace_selector =
                Some(LabelSelector { match_labels, ..LabelSelector::default() });
        }
        peer
    }
}

impl Peers {
    pub fn include(&self, endpoint: &Endpoint<'_>) -> bool {
        let Self::Only(peers) = self else { return true };
        let is_selected = |peer: &NetworkPolicyPeer| {
            peer.ip_block.is_none()
                && endpoint.labels.is_some_and(|labels| matches(peer.pod_selector.as_ref(), labels))
                && matches(peer.namespace_selector.as_ref(), &namespace_labels(endpoint.namespace))
        };
        let is_in_a_block = |address: &IpAddr| {
            peers
                .iter()
                .filter_map(|peer| peer.ip_block.as_ref())
                .any(|block| contains(block, address))
        };
        peers.iter().any(is_selected)
            || (!endpoint.addresses.is_empty() && endpoint.addresses.iter().all(is_in_a_block))
    }
}

fn rules(policy: &NetworkPolicySpec, direction: Direction) -> Vec<Rule<'_>> {
    fn or_none<T>(list: &Option<Vec<T>>) -> &[T] {
        list.as_deref().unwrap_or_default()
    }
    match direction {
        Direction::Ingress => or_none(&policy.ingress)
            .iter()
            .map(|rule| (or_none(&rule.from), or_none(&rule.ports)))
            .collect(),
        Direction::Egress => or_none(&policy.egress)
            .iter()
            .map(|rule| (or_none(&rule.to), or_none(&rule.ports)))
            .collect(),
    }
}

/// Returns the TCP ports that an entry lists by number.
fn numbers_of(listed: &NetworkPolicyPort) -> Option<RangeInclusive<u16>> {
    if listed.protocol.as_deref().is_some_and(|protocol| protocol != "TCP") {
        return None;
    }
    match listed.port {
        None => Some(0..=u16::MAX),
        Some(IntOrString::Int(first)) => {
            Some(first.try_into().ok()?..=listed.end_port.unwrap_or(first).try_into().ok()?)
        }
        Some(IntOrString::String(_)) => None,
    }
}

fn covers(listed: &NetworkPolicyPort, port: u16, declared: &[(Option<String>, u16)]) -> bool {
    match &listed.port {
        Some(IntOrString::String(name)) => {
            listed.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
                && declared.contains(&(Some(name.clone()), port))
        }
        _ => numbers_of(listed).is_some_and(|numbers| numbers.contains(&port)),
    }
}

fn contains(block: &IPBlock, address: &IpAddr) -> bool {
    let has =
        |network: &String| network.parse::<IpNet>().is_ok_and(|network| network.contains(address));
    has(&block.cidr) && !block.except.iter().flatten().any(has)
}

/// An absent selector matches everything.
fn matches(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|selector| {
        Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
    })
}

fn namespace_labels(name: &str) -> Labels {
    Labels::from([(NAMESPACE_NAME.into(), name.into())])
}

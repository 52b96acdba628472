//! These are the gateways as the endpoints of workloads' Services.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::InstallationInfo;
use super::render::label;
use super::slice::Family;
use super::workload::Labels;

pub struct GatewayPod {
    pub addresses: Vec<IpAddr>,
    pub is_ready: bool,
    pub labels: Labels,
}

/// These are all the gateways of an installation.
pub struct Gateways<'a> {
    pub install: &'a InstallationInfo,
    pub pods: &'a BTreeMap<String, GatewayPod>,
}

impl GatewayPod {
    /// Returns `None` for any other pod, and for a gateway of a release that cannot stand in for workloads.
    pub fn of(pod: &Pod, installation: &str) -> Option<Self> {
        let labels = pod.labels();
        if labels.get(label::GATEWAY)? != installation || !labels.contains_key(label::ENDPOINT) {
            return None;
        }
        let status = pod.status.as_ref()?;
        let mut conditions = status.conditions.iter().flatten();
        let is_ready =
            conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
        Some(Self {
            addresses: status
                .pod_ips
                .iter()
                .flatten()
                .filter_map(|own| own.ip.parse().ok())
                .collect(),
            is_ready: is_ready && pod.metadata.deletion_timestamp.is_none(),
            labels: labels.clone(),
        })
    }
}

impl Gateways<'_> {
    /// Returns the addresses of the gateways that take traffic.
    pub fn ready_addresses(&self, family: Family) -> BTreeSet<IpAddr> {
        self.addresses(|pod| pod.is_ready)
            .filter(|address| Family::of(*address) == family)
            .collect()
    }

    pub fn all_addresses(&self) -> Vec<IpAddr> {
        self.addresses(|_| true).collect()
    }

    /// Says whether any gateway can be reached by this family, or could once it is ready.
    pub fn have(&self, family: Family) -> bool {
        self.addresses(|_| true).any(|address| Family::of(address) == family)
    }

    /// Returns nothing for a gateway that is not a pod.
    pub fn labels(&self) -> Option<&Labels> {
        self.pods.values().next().map(|pod| &pod.labels)
    }

    fn addresses(&self, is_counted: fn(&GatewayPod) -> bool) -> impl Iterator<Item = IpAddr> {
        let listen = self.install.listen;
        let of_pods =
            self.pods.values().filter(move |pod| is_counted(pod)).flat_map(|pod| &pod.addresses);
        let outside = self.install.outside_addresses.iter().filter(|_| self.pods.is_empty());
        // A socket on `::` takes both families.
        let is_listened_on = move |address: &IpAddr| {
            (listen.is_ipv6() && listen.is_unspecified())
                || (!listen.is_loopback() && Family::of(listen) == Family::of(*address))
        };
        of_pods.chain(outside).copied().filter(is_listened_on)
    }
}

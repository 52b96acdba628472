//! These are Rouse's own EndpointSlices, by which a workload's Service leads to the gateways.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use rouse_shared::config::Workload;
use serde_json::{Value, json};

use super::InstallationInfo;
use super::render::{self, label};

const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// Kubernetes' own controller leaves a slice alone if this label names another.
const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

/// This is all that a slice says.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: String,
    pub service_uid: String,
    /// This is the [`tag_of`] the workload whose traffic it is.
    pub tag: String,
    pub family: Family,
    pub addresses: BTreeSet<IpAddr>,
    pub ports: Vec<SlicePort>,
}

/// A Service's port is matched to this by name.
#[derive(Clone, Debug, PartialEq)]
pub struct SlicePort {
    pub name: String,
    pub number: u16,
    pub app_protocol: Option<String>,
}

pub struct ObservedSlice {
    pub uid: String,
    pub slice: Slice,
}

/// Returns a label value that stands for a workload, whose name may be too long for one, and for this installation.
pub fn tag_of(install: &InstallationInfo, workload: &Workload) -> String {
    format!(
        "{:.12}",
        render::hash(&format!("{} {} {workload}", install.namespace, install.installation))
    )
}

pub fn endpoints(addresses: &BTreeSet<IpAddr>) -> Value {
    let conditions = json!({ "ready": true, "serving": true, "terminating": false });
    addresses
        .iter()
        .map(|address| json!({ "addresses": [address], "conditions": conditions }))
        .collect()
}

impl Family {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Ipv4, Self::Ipv6].into_iter().find(|family| family.to_string() == name)
    }

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ipv4 { "IPv4" } else { "IPv6" })
    }
}

impl Slice {
    pub fn name(&self) -> String {
        format!("{}-rouse-{}-{}", self.service, self.tag, self.family).to_ascii_lowercase()
    }

    /// The Service owns the slice, so that it goes when that does.
    pub fn manifest(&self, installation: &str) -> Value {
        let ports = self.ports.iter().map(|port| {
            json!({ "name": port.name, "port": port.number, "protocol": "TCP", "appProtocol": port.app_protocol })
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": self.name(),
                "labels": {
                    SERVICE_NAME: self.service,
                    MANAGED_BY: "rouse",
                    label::INSTALLATION: installation,
                    label::WORKLOAD: self.tag,
                },
                "ownerReferences": [{ "apiVersion": "v1", "kind": "Service", "name": self.service, "uid": self.service_uid }],
            },
            "addressType": self.family.to_string(),
            "endpoints": endpoints(&self.addresses),
            "ports": Value::from_iter(ports),
        })
    }
}

impl ObservedSlice {
    pub fn of(object: EndpointSlice) -> Option<Self> {
        let ports = object.ports.iter().flatten().filter_map(|port| {
            Some(SlicePort {
                name: port.name.clone().unwrap_or_default(),
                number: port.port?.try_into().ok()?,
                app_protocol: port.app_protocol.clone(),
            })
        });
        let addresses = object.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
        let owner = object.owner_references().first();
        let slice = Slice {
            service: object.labels().get(SERVICE_NAME).cloned().unwrap_or_default(),
            service_uid: owner.map(|owner| owner.uid.clone()).unwrap_or_default(),
            tag: object.labels().get(label::WORKLOAD)?.clone(),
            family: Family::named(&object.address_type)?,
            addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
            ports: ports.collect(),
        };
        Some(Self { uid: object.metadata.uid?, slice })
    }
}

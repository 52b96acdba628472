//! This is an installation's place in the cluster.

use std::net::IpAddr;

use ipnet::IpNet;
use rouse_shared::config::{Kubernetes, Server, Workload, WorkloadKind};

/// This says where an installation keeps what it creates, and who may reach that.
#[derive(Clone, Debug)]
pub struct InstallationInfo {
    pub(super) namespace: String,
    pub(super) installation: String,
    pub(super) gateway_namespace: String,
    pub(super) gateway_addresses: Vec<IpNet>,
    pub(super) watch_namespaces: Vec<String>,
    pub(super) namespace_selector: Option<String>,
    /// The gateway's ports are at this address of its machine or pod.
    pub(super) listen: IpAddr,
    /// Pods reach a gateway that is not a pod itself at these addresses.
    pub(super) outside_addresses: Vec<IpAddr>,
}

impl InstallationInfo {
    /// Finds the installation without asking any server. Without credentials the namespace is
    /// `default`, as it is for kubectl.
    pub async fn find(server: &Server, settings: &Kubernetes) -> Self {
        let credentials = kube::Config::infer().await;
        Self::new(
            server,
            settings,
            credentials.map_or("default".into(), |config| config.default_namespace),
        )
    }

    /// Returns the Deployment of this name.
    pub(super) fn workload(&self, name: String) -> Workload {
        Workload { namespace: self.namespace.clone(), kind: WorkloadKind::Deployment, name }
    }

    /// Returns the namespace of the watch that reads this one. With a selector there may be hundreds, so one watch
    /// of each kind reads them all.
    pub(super) fn watch_for(&self, namespace: &str) -> String {
        let is_shared = self.namespace_selector.is_some() && namespace != self.namespace;
        if is_shared { String::new() } else { namespace.into() }
    }

    pub(super) fn new(server: &Server, settings: &Kubernetes, by_default: String) -> Self {
        let namespace = settings.namespace.clone().unwrap_or(by_default);
        let own_pod = kube::Config::incluster().ok();
        let advertised =
            Some(server.advertised.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
        let hosts = settings
            .gateway_addresses
            .iter()
            .filter(|network| network.prefix_len() == network.max_prefix_len());
        let mut outside_addresses: Vec<IpAddr> = hosts.map(IpNet::addr).collect();
        if outside_addresses.is_empty() {
            let named = settings.gateway_host.as_ref().and_then(|host| host.parse().ok());
            outside_addresses.extend(named.or(advertised));
        }
        outside_addresses.retain(|address| !address.is_loopback());
        Self {
            watch_namespaces: settings.watch_namespaces.clone(),
            namespace_selector: settings.namespace_selector.clone(),
            listen: server.listen.ip(),
            outside_addresses,
            gateway_namespace: own_pod.map_or(namespace.clone(), |config| config.default_namespace),
            namespace,
            installation: settings.installation.clone(),
            gateway_addresses: settings
                .gateway_addresses
                .iter()
                .copied()
                .chain(advertised.map(IpNet::from))
                .collect(),
        }
    }
}

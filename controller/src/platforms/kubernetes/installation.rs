//! This is an installation's place in the cluster.

use ipnet::IpNet;
use rouse_shared::config::{Kubernetes, Server, Workload, WorkloadKind};

/// This says where an installation keeps what it creates, and who may reach that.
#[derive(Clone, Debug)]
pub struct InstallationInfo {
    pub(super) namespace: String,
    pub(super) installation: String,
    pub(super) gateway_namespace: String,
    pub(super) gateway_addresses: Vec<IpNet>,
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

    pub(super) fn new(server: &Server, settings: &Kubernetes, by_default: String) -> Self {
        let namespace = settings.namespace.clone().unwrap_or(by_default);
        let own_pod = kube::Config::incluster().ok();
        let advertised =
            Some(server.advertised.ip()).filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
        Self {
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

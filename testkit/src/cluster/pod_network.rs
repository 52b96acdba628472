//! This puts namespaces on the pod network, and gives their Services addresses there.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::network::Network;
use super::node::PodNetwork;
use super::service_proxy::{ServicePort, ServiceProxy};
use super::{Cluster, relay};

#[derive(Clone)]
pub struct SharedNetwork {
    network: Arc<Network>,
    /// The API server and the Services are reached at this address of the machine's.
    api_server: SocketAddr,
    services: Arc<ServiceProxy>,
    _relay_switches: Arc<[watch::Sender<bool>; 2]>,
}

/// This is where pods and tests reach one port of a Service, in the place of its cluster IP.
pub struct ServiceAddress {
    pub address: SocketAddr,
    port: ServicePort,
    services: Arc<ServiceProxy>,
    serving: AbortHandle,
}

impl Cluster {
    /// Gives the namespace's future pods network namespaces, each with an IPv4 and an IPv6 address. Returns `None` if
    /// those cannot be made here.
    pub fn connect_namespace(&self, namespace: &str, prefers_ipv6: bool) -> Option<()> {
        let SharedNetwork { network, api_server, .. } = self.pod_network()?;
        self.node
            .networked
            .lock()
            .unwrap()
            .insert(namespace.into(), PodNetwork { network, prefers_ipv6, api_server });
        Some(())
    }

    /// Returns an address on the pod network for one gateway outside the cluster.
    pub fn add_machine_address(&self) -> Option<IpAddr> {
        Some(self.pod_network()?.network.add_machine_address())
    }

    /// The Service need not exist yet.
    pub fn service_address(
        &self,
        namespace: &str,
        service: &str,
        port_name: &str,
        is_ipv6: bool,
    ) -> ServiceAddress {
        let SharedNetwork { api_server, services, .. } = self.pod_network().unwrap();
        let listener = TcpListener::bind((api_server.ip(), 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let port = ServicePort {
            namespace: namespace.into(),
            service: service.into(),
            port_name: port_name.into(),
            is_ipv6,
        };
        let serving =
            self.runtime.spawn(services.clone().serve(listener, port.clone())).abort_handle();
        ServiceAddress { address, port, services, serving }
    }

    fn pod_network(&self) -> Option<SharedNetwork> {
        let mut shared = self.pod_network.lock();
        if shared.is_none() {
            let network = Arc::new(Network::new()?);
            let listener = TcpListener::bind((network.add_machine_address(), 0)).unwrap();
            let api_server = listener.local_addr().unwrap();
            let [is_open, is_delayed] = [true, false].map(watch::Sender::new);
            self.runtime.spawn(relay::run(
                listener,
                self.address(),
                is_open.subscribe(),
                is_delayed.subscribe(),
            ));
            let services = Arc::<ServiceProxy>::default();
            self.runtime.spawn(services.clone().follow(self.node.client.clone()));
            let _relay_switches = Arc::new([is_open, is_delayed]);
            *shared = Some(SharedNetwork { network, api_server, services, _relay_switches });
        }
        shared.clone()
    }
}

impl ServiceAddress {
    /// Returns where a new connection could go.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.services.endpoints(&self.port)
    }
}

impl Drop for ServiceAddress {
    fn drop(&mut self) {
        self.serving.abort();
    }
}

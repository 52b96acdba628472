//! This is a Kubernetes cluster without containers.
//!
//! etcd, the API server, the controller manager and the scheduler are the real programs, on
//! loopback. The loopback node stands in for the kubelet, and runs each container's command as a local
//! process. A pod has a loopback address of its own, or a network namespace where a test asks for that.
//! Resource limits, security contexts and network policy are not exercised.

mod admin;
mod audit;
mod chart;
mod container;
mod control_plane;
pub mod fission;
mod installation;
mod mishaps;
mod network;
mod node;
mod pod;
mod pod_network;
mod probe;
mod registry;
mod relay;
mod server;
mod service_proxy;
mod shared;
mod status;
mod volumes;

use std::collections::HashMap;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DeleteParams;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub use chart::{CHART, helm_with};
pub use installation::{Access, Installation, fresh_name};
pub use pod::{EVERY_NAMESPACE, HOLLOW};
pub use pod_network::ServiceAddress;
pub use registry::Image;

use crate::eventually;
use crate::process::program;
use admin::ServedKind;
use audit::AuditLog;
use control_plane::ControlPlane;
use node::Node;
use pod_network::SharedNetwork;

const PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl"];

/// Everything ends when this is dropped: first the pods, then the control plane.
pub struct Cluster {
    runtime: Runtime,
    node: Arc<Node>,
    node_server: SocketAddr,
    served_kinds: Mutex<HashMap<String, ServedKind>>,
    audit_log: AuditLog,
    /// This is made when a test first asks for it.
    pod_network: Mutex<Option<SharedNetwork>>,
    control_plane: ControlPlane,
    _directory: TempDir,
}

pub async fn connect(kubeconfig: &Path) -> kube::Client {
    let credentials = Kubeconfig::read_from(kubeconfig).unwrap();
    let config = Config::from_custom_kubeconfig(credentials, &KubeConfigOptions::default()).await;
    kube::Client::try_from(config.unwrap()).unwrap()
}

impl Cluster {
    /// Starts a cluster for a benchmark or a person; tests use [`Self::shared`] or [`Self::exclusive`].
    /// Returns `None` if a program is missing; see [`program`].
    pub fn start(nodes: &[&str]) -> Option<Self> {
        PROGRAMS.into_iter().try_for_each(|name| program(name).map(drop))?;
        let directory = tempfile::Builder::new().prefix("rouse-cluster-").tempdir().unwrap();
        let control_plane = ControlPlane::start(directory.path());
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let node_server = std::net::TcpListener::bind((control_plane.address.ip(), 0))
            .unwrap()
            .local_addr()
            .unwrap();
        let node = runtime.block_on(async {
            let kubeconfig = control_plane.file("admin");
            let client = connect(&kubeconfig).await;
            let node = Arc::new(Node {
                client,
                directory: control_plane.file("pods"),
                kubeconfig,
                registry: Default::default(),
                networked: Default::default(),
                lost: Default::default(),
                running_pods: Default::default(),
            });
            tokio::spawn(server::serve(
                node.clone(),
                node_server,
                control_plane.file("apiserver.crt"),
            ));
            tokio::spawn(node.clone().run(nodes.iter().map(|&name| name.into()).collect()));
            node
        });
        let cluster = Self {
            runtime,
            node,
            node_server,
            served_kinds: Mutex::default(),
            audit_log: AuditLog::new(control_plane.file("audit.log")),
            pod_network: Mutex::default(),
            control_plane,
            _directory: directory,
        };
        // This is the controller manager's work, and no pod can be made before it.
        eventually("the default service account exists", || {
            !cluster.list("serviceaccounts").is_empty()
        });
        cluster.register_nodes(nodes);
        Some(cluster)
    }

    /// Removes everything that takes or offers room, the metrics API and the chart's priority classes,
    /// and then registers these nodes.
    pub fn reset(&self, nodes: &[&str]) {
        let mut leftovers = vec![
            "deployments,statefulsets,replicasets,pods,nodes --all-namespaces",
            "priorityclasses --selector app.kubernetes.io/instance=rouse",
            "apiservices --field-selector metadata.name=v1beta1.metrics.k8s.io",
            "services --namespace kube-system --field-selector metadata.name=metrics",
        ];
        if self.served_kind("functions").is_some() {
            leftovers.push("functions --all-namespaces");
        }
        let at_once = DeleteParams::background().grace_period(0);
        let sweep = || {
            let objects: Vec<Value> = leftovers.iter().flat_map(|what| self.list(what)).collect();
            for object in &objects {
                self.delete(object, &at_once);
            }
            objects.len()
        };
        // The first sweep has no deadline, since a test may leave a thousand objects. Later ones find
        // what the controllers have made meanwhile.
        sweep();
        eventually("the cluster is empty", || sweep() == 0);
        self.node.lost.lock().unwrap().clear();
        self.register_nodes(nodes);
    }

    fn register_nodes(&self, names: &[&str]) {
        for name in names {
            self.create(&node::manifest(name, self.node_server));
        }
        // The controller manager removes the taint that a new node has.
        eventually("the nodes are untainted", || {
            self.list("nodes").iter().all(|node| node["spec"]["taints"].is_null())
        });
    }

    /// Registers the node as the server of `metrics.k8s.io`.
    pub fn serve_metrics(&self) {
        let service = json!({ "namespace": "kube-system", "name": "metrics", "port": self.node_server.port() });
        self.kubectl(
            &format!(
                "--namespace kube-system create service externalname metrics --external-name {}",
                self.node_server.ip()
            ),
            "",
        );
        self.apply(&json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": { "name": "v1beta1.metrics.k8s.io" },
            "spec": {
                "group": "metrics.k8s.io",
                "version": "v1beta1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "insecureSkipTLSVerify": true,
                "service": service,
            },
        }));
        self.kubectl("wait apiservice/v1beta1.metrics.k8s.io --for condition=Available", "");
    }

    /// Has containers of this image run this program.
    pub fn add_image(&self, image: &str, entry_point: &Path) {
        self.change_image(image, |image| image.entry_point = Some(entry_point.into()));
    }

    /// Returns where a path in one of a pod's volumes is.
    pub fn path_in(&self, pod: &Value, path: &str) -> PathBuf {
        volumes::real_path(&self.running(pod), path)
    }

    /// Returns what a container of a pod has printed since it last started.
    pub fn output_of(&self, pod: &Value, container: usize) -> String {
        let running = self.running(pod);
        let starts = running.states.lock().unwrap()[container].starts;
        std::fs::read_to_string(running.log(container, starts)).unwrap_or_default()
    }

    /// Returns the first process of a container that is running.
    pub fn process_of(&self, pod: &Value, container: usize) -> Option<i32> {
        self.running(pod).states.lock().unwrap()[container].group
    }

    fn running(&self, pod: &Value) -> Arc<pod::RunningPod> {
        let [namespace, name] =
            ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap().to_owned());
        self.node.running_pods.lock().unwrap()[&(namespace, name)].clone()
    }

    /// Returns an administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.control_plane.file("admin")
    }

    /// Returns the API server's address.
    pub fn address(&self) -> SocketAddr {
        self.control_plane.address
    }

    pub fn restart_api_server(&self) {
        self.control_plane.restart_api_server();
        self.audit_log.forget_unanswered();
    }

    /// Reports when a watcher that does nothing else is told of a pod of the namespace that has an
    /// address.
    pub fn watch_addresses(&self, namespace: &str) -> Receiver<Timestamp> {
        let kubeconfig = self.kubeconfig();
        let namespace = namespace.to_owned();
        let (times, received) = channel();
        let watch = async move {
            let pods = kube::Api::<Pod>::namespaced(connect(&kubeconfig).await, &namespace);
            let mut pods = pin!(watcher(pods, Default::default()).applied_objects());
            while let Some(Ok(pod)) = pods.next().await {
                if pod.status.is_some_and(|status| status.pod_ip.is_some())
                    && times.send(Timestamp::now()).is_err()
                {
                    return;
                }
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(watch)
        });
        received
    }

    /// Returns a service account's calls, from the audit log.
    pub fn calls_by(&self, user: &str) -> Vec<Value> {
        self.audit_log.calls_by(user)
    }

    /// Returns `kubectl` with these arguments, as an administrator.
    pub fn kubectl_command(&self, arguments: &str) -> Command {
        self.control_plane.kubectl(arguments)
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str, input: &str) -> String {
        let mut kubectl = self.control_plane.kubectl(arguments);
        let mut child = Command::spawn(
            kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        )
        .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "kubectl {arguments}: {}",
            String::from_utf8_lossy(&[output.stderr, output.stdout].concat())
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.kubectl("apply --filename -", &object.to_string());
    }
}

//! These tests cover Rouse as a cluster runs it: a Helm release whose gateways are pods, and callers that know only
//! Services. They look at it as kubectl would.

mod gateways;
mod leaving;
mod namespaces;
mod policies;
mod services;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use rouse_testkit::cluster::{Cluster, Installation, ServiceAddress, fresh_name};
use rouse_testkit::http::{self, Response};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::Workload;
use crate::Platform;

pub const IMAGE: &str = "example/rouse";

pub struct Release {
    pub site: Site,
}

impl Release {
    /// Returns `None` if a program is missing, or network namespaces cannot be made.
    fn new(values: Value) -> Option<Self> {
        let release = Self::uninstalled(false)?;
        release.helm("install", values);
        Some(release)
    }

    pub fn uninstalled(prefers_ipv6: bool) -> Option<Self> {
        let Platform::Kubernetes(cluster) = Platform::kubernetes()? else { return None };
        Self::on(cluster, fresh_name(), prefers_ipv6)
    }

    pub fn on(cluster: Arc<Cluster>, namespace: String, prefers_ipv6: bool) -> Option<Self> {
        cluster.add_image(&format!("{IMAGE}:test"), Path::new(env!("CARGO_BIN_EXE_rouse")));
        Some(Self {
            site: crate::site().beside(Installation::on_pod_network(
                cluster,
                namespace,
                prefers_ipv6,
            )?),
        })
    }

    /// Installs or upgrades, with the values of the install guide where these say nothing, and waits for the gateways.
    pub fn helm(&self, command: &str, values: Value) {
        let installation = self.installation();
        let mut all = json!({
            "image": { "repository": IMAGE, "tag": "test" },
            "replicaCount": 1,
            "profile": "app",
            "watchNamespaces": [installation.shop],
            "namespaceSelector": format!("previews={}", installation.namespace),
            "ceilings": { "enabled": false },
        });
        all.as_object_mut().unwrap().extend(values.as_object().unwrap().clone());
        let output = installation.helm(command, &all);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        installation.kubectl("rollout status deployment/rouse --timeout 60s");
    }

    pub fn installation(&self) -> &Installation {
        self.site.installation()
    }

    pub fn cluster(&self) -> &Cluster {
        &self.installation().cluster
    }

    pub fn gateways(&self) -> Vec<Value> {
        self.installation().list("pods --selector rouse/gateway")
    }

    /// Returns an address of the first gateway.
    pub fn gateway(&self, port: u16) -> SocketAddr {
        SocketAddr::new(
            self.gateways()[0]["status"]["podIP"].as_str().unwrap().parse().unwrap(),
            port,
        )
    }

    /// Returns a labelled Deployment of the watched namespace, which sleeps soon. It is not created yet.
    pub fn deployment(&self, name: &str, replicas: u32) -> Workload<'_> {
        Workload::new(&self.site, "Deployment", name, replicas)
            .opting_in(json!({ "rouse/idle-seconds": "2" }))
    }

    /// Adds or removes the label by which a namespace opts in.
    pub fn select(&self, namespace: &str, idle_seconds: Option<u32>) {
        let object = json!({ "kind": "Namespace", "metadata": { "name": namespace } });
        let metadata = json!({
            "labels": { "previews": idle_seconds.map(|_| &self.installation().namespace) },
            "annotations": { "rouse/idle-seconds": idle_seconds.map(|seconds| seconds.to_string()) },
        });
        self.cluster().patch(&object, &json!({ "metadata": metadata }));
    }

    /// Returns what people have written into a namespace, and what Kubernetes has made of that. Pods come and go.
    pub fn contents(&self, namespace: &str) -> BTreeMap<String, Value> {
        let kinds = "deployments,replicasets,statefulsets,services,endpointslices,networkpolicies,configmaps";
        let mut contents = BTreeMap::new();
        for object in self.cluster().list(&format!("--namespace {namespace} {kinds}")) {
            let Value::Object(metadata) = &object["metadata"] else { continue };
            let (name, content) = match object["kind"].as_str().unwrap() {
                "EndpointSlice" => (&object["metadata"]["labels"], json!(null)),
                _ => {
                    let parts =
                        ["uid", "labels", "annotations", "finalizers"].map(|key| metadata.get(key));
                    (&metadata["name"], json!([parts, object["spec"], object["data"]]))
                }
            };
            contents.insert(format!("{} {name}", object["kind"]), content);
        }
        contents
    }

    #[track_caller]
    pub fn assert_as_found(&self, namespace: &str, found: &BTreeMap<String, Value>) {
        let now = self.contents(namespace);
        assert_eq!(Vec::from_iter(now.keys()), Vec::from_iter(found.keys()));
        for (name, content) in found {
            assert_eq!(&now[name], content, "{name}");
        }
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        for pod in self.gateways().iter().filter(|_| std::thread::panicking()) {
            for container in [0, 1] {
                let output = self.cluster().output_of(pod, container);
                let lines: Vec<&str> = output.lines().collect();
                eprintln!(
                    "The end of a gateway's log:\n{}",
                    lines[lines.len().saturating_sub(40)..].join("\n")
                );
            }
        }
    }
}

/// Returns a Service's ports if it has only the one for the test application.
pub fn http_port() -> Value {
    json!([{ "name": "http", "port": 80, "targetPort": "web" }])
}

/// Asks for a path as a caller in the workload's own namespace does, by the short name.
#[track_caller]
pub fn call(service: &ServiceAddress, target: &str) -> Response {
    http::get_from(service.address, "web", target).unwrap()
}

/// Waits until new connections to a Service go to so many gateways, and to no pod.
#[track_caller]
pub fn await_gateways(service: &ServiceAddress, count: usize) {
    eventually(&format!("the Service leads to {count} gateways"), || {
        let endpoints = service.endpoints();
        endpoints.len() == count && endpoints.iter().all(|endpoint| endpoint.port() >= 10_000)
    });
}

#[track_caller]
pub fn await_pods(service: &ServiceAddress, count: usize) {
    eventually(&format!("the Service leads to {count} pods"), || {
        let endpoints = service.endpoints();
        endpoints.len() == count && endpoints.iter().all(|endpoint| endpoint.port() < 10_000)
    });
}

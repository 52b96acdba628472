//! This is someone else's Deployment or StatefulSet, which runs the test application.

use rouse_shared::link::ABSENCE;
use rouse_testkit::cluster::{Cluster, ServiceAddress};
use rouse_testkit::{App, Site, eventually, eventually_after};
use serde_json::{Value, json};

pub struct Workload<'a> {
    pub site: &'a Site,
    pub app: App,
    pub manifest: Value,
}

impl<'a> Workload<'a> {
    /// Returns a workload of the watched namespace that is not applied yet.
    pub fn new(site: &'a Site, kind: &str, name: &str, replicas: u32) -> Self {
        Self::of_app(site, site.app(name), &site.installation().shop, kind, name, replicas)
    }

    /// Returns a workload whose name other namespaces may have too.
    pub fn in_namespace(
        site: &'a Site,
        namespace: &str,
        kind: &str,
        name: &str,
        replicas: u32,
    ) -> Self {
        Self::of_app(
            site,
            site.app(&format!("{namespace}-{name}")),
            namespace,
            kind,
            name,
            replicas,
        )
    }

    fn of_app(
        site: &'a Site,
        app: App,
        namespace: &str,
        kind: &str,
        name: &str,
        replicas: u32,
    ) -> Self {
        let labels = json!({ "app": name });
        let container = json!({
            "name": "app",
            "image": "unused",
            "command": app.command(),
            "env": [{ "name": "PORT", "value": "3000" }],
            "ports": [{ "name": "web", "containerPort": 3000 }],
            "readinessProbe": { "httpGet": { "path": "/healthz", "port": "web" }, "periodSeconds": 1 },
        });
        let manifest = json!({
            "apiVersion": "apps/v1",
            "kind": kind,
            "metadata": { "name": name, "namespace": namespace },
            "spec": {
                "replicas": replicas,
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } },
            },
        });
        Self { site, app, manifest }
    }

    pub fn opting_in(mut self, annotations: Value) -> Self {
        self.manifest["metadata"]["labels"] = json!({ "rouse/enabled": "true" });
        self.manifest["metadata"]["annotations"] = annotations;
        self
    }

    pub fn container(&mut self) -> &mut Value {
        &mut self.manifest["spec"]["template"]["spec"]["containers"][0]
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.container()["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": name, "value": value }));
    }

    pub fn apply(&self) {
        self.cluster().apply(&self.manifest);
    }

    /// Creates the workload, and a Service of the same name with these ports.
    pub fn create_with_service(&self, ports: Value) {
        self.cluster().create(&self.kubernetes_service(ports));
        self.cluster().create(&self.manifest);
    }

    pub fn kubernetes_service(&self, ports: Value) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": self.name(), "namespace": self.namespace() },
            "spec": { "selector": { "app": self.name() }, "ports": ports },
        })
    }

    /// Returns where callers reach a port of its Service.
    pub fn address(&self, port_name: &str) -> ServiceAddress {
        self.cluster().service_address(self.namespace(), self.name(), port_name, false)
    }

    /// Returns the tables of a service that names the workload.
    pub fn service(&self, serverless: &str) -> String {
        let (name, namespace) = (self.name(), self.namespace());
        format!(
            "[services.{name}]\nworkload = \"{namespace}/{}\"\n[services.{name}.serverless]\n{serverless}\n",
            self.reference()
        )
    }

    pub fn name(&self) -> &str {
        self.manifest["metadata"]["name"].as_str().unwrap()
    }

    pub fn namespace(&self) -> &str {
        self.manifest["metadata"]["namespace"].as_str().unwrap()
    }

    /// Returns the workload's name as a service that has opted in.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    pub fn reference(&self) -> String {
        format!("{}/{}", self.manifest["kind"].as_str().unwrap(), self.name())
    }

    /// Runs `kubectl VERB KIND/NAME REST`.
    #[track_caller]
    pub fn kubectl(&self, verb: &str, rest: &str) -> String {
        self.cluster().kubectl(
            &format!("--namespace {} {verb} {} {rest}", self.namespace(), self.reference()),
            "",
        )
    }

    /// Returns the object of this kind that has the workload's name, or null.
    pub fn namesake(&self, kind: &str) -> Value {
        self.list(&format!("{kind} --field-selector metadata.name={}", self.name()))
            .pop()
            .unwrap_or_default()
    }

    pub fn object(&self) -> Value {
        self.namesake(self.manifest["kind"].as_str().unwrap())
    }

    pub fn spec(&self) -> Value {
        self.object()["spec"].take()
    }

    pub fn annotation(&self, key: &str) -> String {
        self.object()["metadata"]["annotations"][key].as_str().unwrap_or_default().into()
    }

    pub fn pods(&self) -> Vec<Value> {
        self.list(&format!("pods --selector app={}", self.name()))
    }

    #[track_caller]
    pub fn await_replicas(&self, count: u32) {
        eventually(&format!("{} has {count} replicas", self.id()), || {
            self.spec()["replicas"] == count
        });
    }

    #[track_caller]
    pub fn await_ready(&self, count: u32) {
        eventually(&format!("{} has {count} ready", self.id()), || {
            self.object()["status"]["readyReplicas"] == count
        });
    }

    /// The first of several gateways lets nothing sleep until any other would have reached it.
    #[track_caller]
    pub fn await_sleep(&self) {
        eventually_after(ABSENCE, &format!("{} sleeps", self.id()), || {
            self.spec()["replicas"] == 0 && self.pods().is_empty()
        });
    }

    /// Waits for what `kubectl describe` shows of its state.
    #[track_caller]
    pub fn await_status(&self, words: &str) {
        eventually(&format!("rouse/status says {words:?}"), || {
            self.annotation("rouse/status").contains(words)
        });
    }

    #[track_caller]
    pub fn await_event(&self, reason: &str, words: &str) {
        let about =
            format!("events --field-selector involvedObject.name={},reason={reason}", self.name());
        eventually(&format!("an event {reason} says {words:?}"), || {
            self.list(&about).iter().any(|event| event["message"].as_str().unwrap().contains(words))
        });
    }

    pub fn list(&self, what: &str) -> Vec<Value> {
        self.cluster().list(&format!("--namespace {} {what}", self.namespace()))
    }

    pub fn cluster(&self) -> &Cluster {
        &self.site.installation().cluster
    }
}

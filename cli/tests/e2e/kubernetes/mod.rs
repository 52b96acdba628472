//! These tests cover what only the Kubernetes platform does, under the chart's own RBAC.

mod chart;
mod claims;
mod faults;
mod gateways;
mod objects;
mod proxied;
mod starting;
mod whole_cluster;
mod workloads;

use rouse_testkit::cluster::Installation;
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use crate::Platform;

fn site() -> Option<Site> {
    Platform::kubernetes().map(|platform| platform.site())
}

/// Returns a site without ceilings, for which Rouse would read the whole cluster.
fn confined_site() -> Option<Site> {
    let Platform::Kubernetes(cluster) = Platform::kubernetes()? else { return None };
    Some(crate::site().on(Installation::new(cluster, json!({ "ceilings": { "enabled": false } }))))
}

/// This is someone else's Deployment or StatefulSet in the watched namespace, which runs the test
/// application.
struct Workload<'a> {
    site: &'a Site,
    app: App,
    manifest: Value,
}

impl<'a> Workload<'a> {
    /// Returns a workload that is not applied yet.
    fn new(site: &'a Site, kind: &str, name: &str, replicas: u32) -> Self {
        let (app, labels) = (site.app(name), json!({ "app": name }));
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
            "metadata": { "name": name, "namespace": site.installation().shop },
            "spec": {
                "replicas": replicas,
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } },
            },
        });
        Self { site, app, manifest }
    }

    fn opting_in(mut self, annotations: Value) -> Self {
        self.manifest["metadata"]["labels"] = json!({ "rouse/enabled": "true" });
        self.manifest["metadata"]["annotations"] = annotations;
        self
    }

    fn container(&mut self) -> &mut Value {
        &mut self.manifest["spec"]["template"]["spec"]["containers"][0]
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        self.container()["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": name, "value": value }));
    }

    fn apply(&self) {
        self.site.installation().cluster.apply(&self.manifest);
    }

    /// Returns the tables of a service that names the workload.
    fn service(&self, serverless: &str) -> String {
        let name = &self.app.name;
        let shop = &self.site.installation().shop;
        format!(
            "[services.{name}]\nworkload = \"{shop}/{}\"\n[services.{name}.serverless]\n{serverless}\n",
            self.reference()
        )
    }

    /// Returns the workload's name as a service that has opted in.
    fn id(&self) -> String {
        format!("{}/{}", self.site.installation().shop, self.app.name)
    }

    fn reference(&self) -> String {
        format!("{}/{}", self.manifest["kind"].as_str().unwrap(), self.app.name)
    }

    /// Runs `kubectl VERB KIND/NAME REST`.
    #[track_caller]
    fn kubectl(&self, verb: &str, rest: &str) -> String {
        let installation = self.site.installation();
        installation.kubectl(&format!(
            "--namespace {} {verb} {} {rest}",
            installation.shop,
            self.reference()
        ))
    }

    fn spec(&self) -> Value {
        serde_json::from_str::<Value>(&self.kubectl("get", "--output json")).unwrap()["spec"].take()
    }

    #[track_caller]
    fn await_replicas(&self, count: u32) {
        eventually(&format!("{} has {count} replicas", self.app.name), || {
            self.spec()["replicas"] == count
        });
    }

    fn pods(&self) -> Vec<Value> {
        let installation = self.site.installation();
        installation.list(&format!(
            "pods --namespace {} --selector app={}",
            installation.shop, self.app.name
        ))
    }

    #[track_caller]
    fn await_event(&self, reason: &str, words: &str) {
        let installation = self.site.installation();
        let about = format!("involvedObject.name={},reason={reason}", self.app.name);
        eventually(&format!("an event {reason} says {words:?}"), || {
            let events = installation.list(&format!(
                "events --namespace {} --field-selector {about}",
                installation.shop
            ));
            events.iter().any(|event| event["message"].as_str().unwrap().contains(words))
        });
    }
}

#[track_caller]
fn await_status(site: &Site, words: &str) {
    eventually(&format!("`rouse status` says {words:?}"), || {
        let status = site.run("status");
        (status.stdout + &status.stderr).contains(words)
    });
}

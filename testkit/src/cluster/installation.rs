//! This is Rouse's chart, installed in namespaces of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::Arc;

use k8s_openapi::ByteString;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Cluster, chart, control_plane, relay};
use crate::eventually;
use crate::process::free_listener;

/// The workloads in an installation's namespaces are deleted when it is dropped.
pub struct Installation {
    pub cluster: Arc<Cluster>,
    /// This namespace enforces the `restricted` Pod Security Standard.
    pub namespace: String,
    /// The chart is told to watch this second namespace: for pools if those are enabled, or else
    /// for workloads.
    pub shop: String,
    pub has_pools: bool,
    pub has_ceilings: bool,
    added_namespaces: Mutex<Vec<String>>,
}

/// These are the credentials of one of the chart's service accounts, for a Rouse outside the
/// cluster.
pub struct Access {
    pub kubeconfig: PathBuf,
    is_open: watch::Sender<bool>,
    is_delayed: watch::Sender<bool>,
}

impl Installation {
    /// Creates the chart's objects. Unless `values` say otherwise, no gateway runs in the cluster.
    pub fn new(cluster: Arc<Cluster>, values: Value) -> Arc<Self> {
        Self::in_namespace(cluster, fresh_name(), values)
    }

    pub fn in_namespace(cluster: Arc<Cluster>, namespace: String, mut values: Value) -> Arc<Self> {
        let installation = Self::prepare(cluster, namespace, &mut values);
        let cluster = &installation.cluster;
        for object in chart::render(&installation.namespace, &values, &cluster.kubeconfig()) {
            cluster.create(&object);
        }
        Arc::new(installation)
    }

    /// Does the same as a Helm release, which takes longer but can be upgraded and uninstalled.
    pub fn with_helm(cluster: Arc<Cluster>, mut values: Value) -> Arc<Self> {
        let installation = Self::prepare(cluster, fresh_name(), &mut values);
        let installed = installation.helm("install", &values);
        assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
        Arc::new(installation)
    }

    /// Makes the namespaces for a release whose gateways run in the cluster, and installs nothing yet. Returns `None`
    /// if there can be no pod network.
    pub fn on_pod_network(
        cluster: Arc<Cluster>,
        namespace: String,
        prefers_ipv6: bool,
    ) -> Option<Arc<Self>> {
        let installation = Self::prepare(cluster, namespace, &mut json!({}));
        for namespace in [&installation.namespace, &installation.shop] {
            installation.cluster.connect_namespace(namespace, prefers_ipv6)?;
        }
        Some(Arc::new(installation))
    }

    /// Makes a namespace on the pod network that the chart is not told of, and returns its name.
    pub fn add_namespace(&self, suffix: &str) -> String {
        let name = format!("{}-{suffix}", self.namespace);
        self.cluster.create(
            &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } }),
        );
        self.cluster.connect_namespace(&name, false);
        self.added_namespaces.lock().push(name.clone());
        name
    }

    /// Makes the namespaces, and adds them to the values.
    fn prepare(cluster: Arc<Cluster>, namespace: String, values: &mut Value) -> Self {
        let shop = format!("{namespace}-shop");
        let labelled = |name: &str, level: &str| json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": { "pod-security.kubernetes.io/enforce": level } } });
        cluster.create(&labelled(&namespace, "restricted"));
        cluster.create(&labelled(&shop, "baseline"));
        let has_pools = values["pools"]["enabled"] == true;
        match has_pools {
            true => values["pools"]["namespaces"] = json!([shop]),
            false => values["watchNamespaces"] = json!([shop]),
        }
        values["replicaCount"] = values["replicaCount"].as_u64().unwrap_or(0).into();
        let has_ceilings = values["ceilings"]["enabled"] != false;
        Self {
            cluster,
            namespace,
            shop,
            has_pools,
            has_ceilings,
            added_namespaces: Mutex::default(),
        }
    }

    /// Runs `helm COMMAND rouse CHART` with these values.
    pub fn helm(&self, command: &str, values: &Value) -> Output {
        chart::helm(command, &self.namespace, &values.to_string(), &self.cluster.kubeconfig())
    }

    pub fn uninstall(&self) {
        let output = self.helm("uninstall", &Value::Null);
        assert!(output.status.success(), "{output:?}");
    }

    /// Writes a kubeconfig into `directory`.
    pub fn access(&self, account: &str, directory: &Path) -> Access {
        let listener = free_listener();
        let mut kubeconfig = control_plane::kubeconfig_like(
            &self.cluster.kubeconfig(),
            &self.cluster.token(&self.namespace, account),
        );
        let api = self.cluster.address();
        control_plane::lead_through(&mut kubeconfig, listener.local_addr().unwrap());
        kubeconfig["contexts"][0]["context"]["namespace"] = self.namespace.as_str().into();
        let access = Access::through(directory.join("kubeconfig"));
        fs::write(&access.kubeconfig, kubeconfig.to_string()).unwrap();
        self.cluster.runtime.spawn(relay::run(
            listener,
            api,
            access.is_open.subscribe(),
            access.is_delayed.subscribe(),
        ));
        access
    }

    /// Runs `kubectl` as an administrator, in Rouse's namespace unless the arguments name another.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.cluster.kubectl(&format!("--namespace {} {arguments}", self.namespace), "")
    }

    /// Creates a namespace's only quota, and returns when it is in force. One that is made after its pods may
    /// be counted wrongly for minutes.
    #[track_caller]
    pub fn create_quota(&self, namespace: &str, name: &str, hard: &str) {
        self.cluster
            .kubectl(&format!("--namespace {namespace} create quota {name} --hard {hard}"), "");
        eventually("the quota is in force", || {
            let quotas = self.cluster.list(&format!("--namespace {namespace} resourcequotas"));
            ["hard", "used"].iter().all(|field| quotas[0]["status"][field].is_object())
        });
    }

    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        self.cluster.list(&format!("--namespace {} {what}", self.namespace))
    }

    /// Has the API server answer an account's writes to a resource, such as `deployments/scale`, with
    /// this status, until it is called with `None`.
    pub fn refuse(&self, account: &str, resource: &str, code: Option<u16>) {
        let Some(code) = code else {
            return drop(
                self.kubectl(&format!("delete validatingwebhookconfiguration {}", self.namespace)),
            );
        };
        let authority =
            ByteString(fs::read(self.cluster.control_plane.file("apiserver.crt")).unwrap());
        let is_meant = format!(
            "request.resource.resource == 'configmaps' ? request.dryRun && request.namespace == {0:?} \
             : request.userInfo.username == 'system:serviceaccount:{0}:{account}'",
            self.namespace
        );
        let webhook = json!({
            "name": "refuse.loopback.test",
            "clientConfig": { "url": format!("https://{}/refuse/{code}", self.cluster.node_server), "caBundle": authority },
            "rules": [{ "operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource, "configmaps"] }],
            "matchConditions": [{ "name": "meant", "expression": is_meant }],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        });
        self.cluster.apply(&json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": { "name": self.namespace },
            "webhooks": [webhook],
        }));
        // The server learns of it through a watch of its own.
        let trial =
            format!("--namespace {} create configmap trial --dry-run=server", self.namespace);
        eventually("the webhook is asked", || {
            !self.cluster.control_plane.kubectl(&trial).output().unwrap().status.success()
        });
    }

    /// Returns the service account, as the API server knows it.
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:rouse", self.namespace)
    }

    /// Returns every call that Rouse has made, from the audit log.
    pub fn calls(&self) -> Vec<Value> {
        self.cluster.calls_by(&self.user())
    }

    /// Returns Rouse's writes but those of the Lease, as `VERB RESOURCE[/SUBRESOURCE]`.
    pub fn writes(&self) -> Vec<String> {
        Self::writes_among(&self.calls())
    }

    /// Leaves out those of the dashboard's history too, which follow any activity at a time of their own.
    pub fn writes_but_history(&self) -> Vec<String> {
        let mut calls = self.calls();
        calls.retain(|call| call["objectRef"]["name"] != "rouse-history");
        Self::writes_among(&calls)
    }

    /// Returns how often Rouse has written a replica count.
    pub fn scalings(&self) -> usize {
        self.writes().iter().filter(|write| write.ends_with("/scale")).count()
    }

    fn writes_among(calls: &[Value]) -> Vec<String> {
        let name = |call: &Value| {
            let object = &call["objectRef"];
            let part = object["subresource"]
                .as_str()
                .map(|subresource| format!("/{subresource}"))
                .unwrap_or_default();
            Some(format!("{} {}{part}", call["verb"].as_str()?, object["resource"].as_str()?))
        };
        let is_other = |name: &String| {
            ["get ", "list ", "watch "].iter().any(|verb| name.starts_with(verb))
                || name.ends_with("leases")
        };
        calls.iter().filter_map(name).filter(|write| !is_other(write)).collect()
    }
}

pub fn fresh_name() -> String {
    format!("n{:08x}", fastrand::u32(..))
}

impl Drop for Installation {
    fn drop(&mut self) {
        // The namespaces stay, since deleting one costs the control plane hundreds of calls.
        let added = self.added_namespaces.lock();
        for namespace in [&self.namespace, &self.shop].into_iter().chain(added.iter()) {
            for plural in ["deployments", "statefulsets", "replicasets", "pods"] {
                self.cluster.delete_all(plural, namespace);
            }
        }
    }
}

impl Access {
    pub(crate) fn through(kubeconfig: PathBuf) -> Self {
        Self {
            kubeconfig,
            is_open: watch::Sender::new(true),
            is_delayed: watch::Sender::new(false),
        }
    }

    /// Bypasses the relay, which a benchmark should not measure. The way can then not be cut.
    pub fn make_direct(&self, cluster: &Cluster) {
        let mut kubeconfig: Value =
            serde_json::from_slice(&fs::read(&self.kubeconfig).unwrap()).unwrap();
        kubeconfig["clusters"][0]["cluster"]["server"] =
            format!("https://{}", cluster.address()).into();
        fs::write(&self.kubeconfig, kubeconfig.to_string()).unwrap();
    }

    /// Holds back what the API server sends on the watches that are open. Other calls are answered as usual.
    pub fn set_delayed(&self, is_delayed: bool) {
        self.is_delayed.send_replace(is_delayed);
    }

    /// Opens or cuts the way to the API server. Cutting it drops the connections that are open.
    pub fn set_open(&self, is_open: bool) {
        self.is_open.send_replace(is_open);
    }
}

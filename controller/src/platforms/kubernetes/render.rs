//! These are the objects that a release becomes.
//!
//! Each release has a Deployment of its own, whose template never changes. The planner then rolls
//! out by scaling one up and the other down, draining as it goes, which Kubernetes' own rollout
//! would not do.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use rouse_shared::config::{FileContent, PodConfig, Program, Release, Secret};
use rouse_shared::name::ServiceId;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::api::Kind;
pub use super::installation::InstallationInfo;
use crate::platform::expand::for_kubelet;
use crate::platform::probe::GRPC_CHECK;

pub(super) mod label {
    /// This label and [`MANAGED_BY`] make an object an installation's own.
    pub const INSTALLATION: &str = "rouse/installation";
    pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
    pub const APP: &str = "rouse/app";
    pub const SERVICE: &str = "rouse/service";
    pub const RELEASE: &str = "rouse/release";
    /// This label is on the ConfigMaps that hold persisted state.
    pub const STATE: &str = "rouse/state";
    /// This label is on the ConfigMap that holds the dashboard's history.
    pub const HISTORY: &str = "rouse/history";
    /// This label is on the gateway's own pods, with the installation's name.
    pub const GATEWAY: &str = "rouse/gateway";
    /// This label is on those of them that can be the endpoints of workloads' Services.
    pub const ENDPOINT: &str = "rouse/endpoint";
    /// This label is on workloads that opt in.
    pub const ENABLED: &str = "rouse/enabled";
    /// No pod has this label, so a Service that selects it has only the endpoints that Rouse gives it.
    pub const VIA: &str = "rouse/via";
    /// This label says which workload one of Rouse's EndpointSlices is for.
    pub const WORKLOAD: &str = "rouse/workload";
}

/// This annotation holds the digest of the object as it was rendered, so that one which is up to
/// date is never written.
const DIGEST: &str = "rouse/digest";
pub(super) const HTTP2: &str = "rouse/backend-http2";
const SOURCE_DIRECTORY: &str = "/rouse";
/// These are the private and link-local parts of each family's addresses. Clouds serve their metadata there.
const PRIVATE_NETWORKS: [(&str, &[&str]); 2] = [
    (
        "0.0.0.0/0",
        &["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"],
    ),
    ("::/0", &["fc00::/7", "fe80::/10"]),
];

#[derive(Clone, Debug, PartialEq)]
pub struct RenderedObject {
    pub(super) kind: Kind,
    pub(super) digest: String,
    pub manifest: Value,
}

impl RenderedObject {
    pub(super) fn new(
        kind: Kind,
        install: &InstallationInfo,
        name: &str,
        labels: Value,
        mut manifest: Value,
    ) -> Self {
        let resource = kind.resource();
        manifest["apiVersion"] = resource.api_version.into();
        manifest["kind"] = resource.kind.into();
        let metadata = &mut manifest["metadata"];
        metadata["name"] = name.into();
        metadata["namespace"] = install.namespace.as_str().into();
        metadata["labels"] = labels;
        metadata["labels"][label::MANAGED_BY] = "rouse".into();
        prune(&mut manifest);
        let digest = format!("{:.16}", hash(&manifest.to_string()));
        manifest["metadata"]["annotations"][DIGEST] = digest.as_str().into();
        Self { kind, digest, manifest }
    }
}

/// Returns `None` unless the object is this installation's.
pub(super) fn digest_of(metadata: &ObjectMeta, installation: &str) -> Option<String> {
    let has = |key, value: &str| {
        metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get(key))
            .is_some_and(|found| found == value)
    };
    let digest = metadata.annotations.as_ref().and_then(|annotations| annotations.get(DIGEST));
    (has(label::INSTALLATION, installation) && has(label::MANAGED_BY, "rouse"))
        .then(|| digest.cloned().unwrap_or_default())
}

/// Returns an object's name. The hash keeps `a-b/c` apart from `a/b-c`, and installations from each
/// other.
pub(super) fn name(install: &InstallationInfo, service: &ServiceId, part: &str) -> String {
    let hash = hash(&format!("{} {service} {part}", install.installation));
    format!("{}-{}-{hash:.8}", service.app(), service.service())
}

pub(super) fn labels(install: &InstallationInfo, service: &ServiceId) -> Value {
    json!({ label::INSTALLATION: install.installation, label::APP: service.app(), label::SERVICE: service.service() })
}

/// Returns a release's objects, which all have one name, in the order in which they are created.
/// Someone else's workload has none.
pub fn objects(
    install: &InstallationInfo,
    service: &ServiceId,
    release: &Release,
) -> Vec<RenderedObject> {
    objects_with_digest(install, service, release, None)
}

/// With a digest, the pods run exactly that image, wherever its tag has moved.
pub(super) fn objects_with_digest(
    install: &InstallationInfo,
    service: &ServiceId,
    release: &Release,
    digest: Option<&str>,
) -> Vec<RenderedObject> {
    let Some(pod) = &release.pod else { return Vec::new() };
    let id = release.id().to_string();
    let name = name(install, service, &id);
    let mut labels = labels(install, service);
    labels[label::RELEASE] = id.into();
    let files = Files::of(release, pod, &name);
    let mut deployment = json!({
        "metadata": { "annotations": release.http2.then(|| json!({ HTTP2: "true" })) },
        "spec": {
            "replicas": 0,
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": pod_spec(release, pod, &files) },
        },
    });
    if let Some(digest) = digest {
        let container = &mut deployment["spec"]["template"]["spec"]["containers"][0];
        container["image"] = format!("{}@{digest}", pod.image).into();
        container["imagePullPolicy"] = "IfNotPresent".into();
    }
    let parts = [
        (!files.texts.is_empty())
            .then(|| (Kind::ConfigMap, json!({ "immutable": true, "data": files.texts }))),
        Some((Kind::NetworkPolicy, network_policy(install, &labels, pod))),
        Some((Kind::Deployment, deployment)),
    ];
    parts
        .into_iter()
        .flatten()
        .map(|(kind, manifest)| RenderedObject::new(kind, install, &name, labels.clone(), manifest))
        .collect()
}

fn network_policy(install: &InstallationInfo, labels: &Value, pod: &PodConfig) -> Value {
    let gateway = json!({
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": install.gateway_namespace } },
        "podSelector": { "matchLabels": { label::GATEWAY: install.installation } },
    });
    let outside =
        install.gateway_addresses.iter().map(|network| json!({ "ipBlock": { "cidr": network } }));
    let from: Vec<Value> = [gateway].into_iter().chain(outside).collect();
    let mut spec = json!({
        "podSelector": { "matchLabels": labels },
        "policyTypes": ["Ingress"],
        "ingress": [{ "from": from, "ports": [{ "protocol": "TCP", "port": pod.port }] }],
    });
    if pod.has_only_public_egress {
        let public = PRIVATE_NETWORKS
            .map(|(all, private)| json!({ "ipBlock": { "cidr": all, "except": private } }));
        let dns = ["UDP", "TCP"].map(|protocol| json!({ "protocol": protocol, "port": 53 }));
        spec["policyTypes"] = json!(["Ingress", "Egress"]);
        spec["egress"] = json!([{ "to": public }, { "to": from }, { "ports": dns }]);
    }
    json!({ "spec": spec })
}

/// Returns a spec that meets the `restricted` Pod Security Standard.
fn pod_spec(release: &Release, pod: &PodConfig, files: &Files) -> Value {
    // Through the scheduler rather than `nodeName`, so that a full node is reported as one.
    let on_node = pod.node_name.as_ref().map(|node| {
        let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [node] }] });
        json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } })
    });
    json!({
        "containers": [container(release, pod, files)],
        "volumes": files.volumes,
        "affinity": on_node,
        "priorityClassName": pod.priority_class,
        "nodeSelector": pod.architecture.as_ref().map(|architecture| json!({ "kubernetes.io/arch": architecture })),
        "imagePullSecrets": pod.registry_credential.as_ref().map(|secret| json!([{ "name": secret }])),
        "terminationGracePeriodSeconds": release.grace_seconds() + pod.pre_stop_seconds.unwrap_or(0),
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": pod.run_as_user,
            "runAsGroup": pod.run_as_group,
            "fsGroup": pod.fs_group,
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    })
}

fn container(release: &Release, pod: &PodConfig, files: &Files) -> Value {
    let is_set_first = |name: &str| {
        matches!(name, "HOST" | "PORT")
            || release.secrets.contains_key(name)
            || release.links.contains_key(name)
    };
    let words = |words: &[String]| -> Vec<String> {
        words
            .iter()
            .map(|word| {
                for_kubelet(word, |name| is_set_first(name) || release.env.contains_key(name))
            })
            .collect()
    };
    let command = match &release.program {
        Program::Command(command) => words(command),
        Program::Source(source) => {
            vec![
                source.interpreter.clone(),
                for_kubelet(&format!("{SOURCE_DIRECTORY}/{}", source.file_name()), |_| false),
            ]
        }
        Program::Image
        | Program::Workload { .. }
        | Program::Container { .. }
        | Program::Function(_)
        | Program::External(_) => Vec::new(),
    };

    // The kubelet expands only the names that come before.
    let plain = |name: &str, value: &str| json!({ "name": name, "value": value });
    let host = if pod.listens_on_ipv6 { "::" } else { "0.0.0.0" };
    let mut env = vec![plain("HOST", host), plain("PORT", &pod.port.to_string())];
    const UNBUFFERED: &str = "PYTHONUNBUFFERED";
    if !is_set_first(UNBUFFERED) && !release.env.contains_key(UNBUFFERED) {
        env.push(plain(UNBUFFERED, "1"));
    }
    let is_overridden =
        |name: &str| release.secrets.contains_key(name) || release.env.contains_key(name);
    let links = release.links.iter().filter(|(name, _)| !is_overridden(name));
    env.extend(links.map(|(name, value)| plain(name, value)));
    env.extend(release.secrets.iter().filter_map(|(variable, secret)| {
        let (name, key) = reference(secret)?;
        Some(json!({ "name": variable, "valueFrom": { "secretKeyRef": { "name": name, "key": key } } }))
    }));
    env.extend(
        release.env.iter().map(|(name, value)| plain(name, &for_kubelet(value, is_set_first))),
    );

    let options = &release.healthcheck_options;
    let headers = options.host.as_ref().map(|host| json!([{ "name": "Host", "value": host }]));
    let mut probe = match release.healthcheck.as_deref() {
        Some(path) if !release.http2 => {
            json!({ "httpGet": { "path": path, "port": pod.port, "httpHeaders": headers } })
        }
        Some(GRPC_CHECK) => json!({ "grpc": { "port": pod.port } }),
        _ => json!({ "tcpSocket": { "port": pod.port } }),
    };
    probe["periodSeconds"] = options.interval_seconds.unwrap_or(2).into();
    probe["timeoutSeconds"] = options.timeout().as_secs().into();
    probe["failureThreshold"] = options.failures.into();
    json!({
        "name": "main",
        "image": pod.image,
        "command": command,
        "args": words(&release.args),
        "workingDir": release.working_dir,
        "env": env,
        "ports": [{ "name": "http", "containerPort": pod.port }],
        "readinessProbe": probe,
        "lifecycle": pod.pre_stop_seconds.map(|seconds| json!({ "preStop": { "sleep": { "seconds": seconds } } })),
        "resources": {
            "requests": { "cpu": pod.cpu.request, "memory": pod.memory.request },
            "limits": { "cpu": pod.cpu.limit, "memory": pod.memory.limit },
        },
        "volumeMounts": files.mounts,
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            "readOnlyRootFilesystem": pod.read_only_root_filesystem,
        },
    })
}

/// The kubelet's probes speak HTTP/1 or gRPC, so Rouse has to ask in any other way itself.
pub(super) fn is_beyond_kubelet(release: &Release) -> bool {
    release.pod.is_none()
        || !release.protocol.is_http()
        || (release.http2 && release.healthcheck.as_deref() != Some(GRPC_CHECK))
}

/// This is what is mounted into the container.
#[derive(Default)]
struct Files {
    /// This is the ConfigMap's data.
    texts: BTreeMap<String, String>,
    volumes: Vec<Value>,
    mounts: Vec<Value>,
}

impl Files {
    fn of(release: &Release, pod: &PodConfig, config_map: &str) -> Self {
        let mut files = Self::default();
        if let Program::Source(source) = &release.program {
            let path = format!("{SOURCE_DIRECTORY}/{}", source.file_name());
            files.add_text(config_map, &path, source.text.as_deref().unwrap_or_default(), 0o444);
        }
        for file in &release.files {
            let path = file.mount_path.to_string_lossy();
            match &file.content {
                FileContent::Text(text) => files.add_text(config_map, &path, text, file.mode),
                FileContent::Secret(secret) => {
                    let Some((name, key)) = reference(secret) else { continue };
                    files.add(&path, key, file.mode, "secret", json!({ "secretName": name }));
                }
            }
        }
        if pod.read_only_root_filesystem {
            files.volumes.push(json!({ "name": "tmp", "emptyDir": {} }));
            files.mounts.insert(0, json!({ "name": "tmp", "mountPath": "/tmp" }));
        }
        files
    }

    fn add_text(&mut self, config_map: &str, path: &str, text: &str, mode: u32) {
        let key = format!("file-{}", self.volumes.len());
        self.add(path, &key, mode, "configMap", json!({ "name": config_map }));
        self.texts.insert(key, text.into());
    }

    /// Naming the key makes a missing one an error. Otherwise it would be an empty directory.
    fn add(&mut self, path: &str, key: &str, mode: u32, kind: &str, mut source: Value) {
        let name = format!("file-{}", self.volumes.len());
        source["items"] = json!([{ "key": key, "path": key, "mode": mode }]);
        self.mounts
            .push(json!({ "name": name, "mountPath": path, "subPath": key, "readOnly": true }));
        self.volumes.push(json!({ "name": name, kind: source }));
    }
}

/// Returns a Secret's name and key. The configuration allows no other kind of secret on this
/// platform.
fn reference(secret: &Secret) -> Option<(&str, &str)> {
    match secret {
        Secret::Ref(reference) => Some(Secret::name_and_key(reference)),
        Secret::Env(_) | Secret::File(_) => None,
    }
}

/// Removes the nulls and empty lists that stand for what a release does not have.
fn prune(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| {
                !field.is_null() && field.as_array().is_none_or(|items| !items.is_empty())
            });
            for field in fields.values_mut() {
                prune(field);
            }
        }
        Value::Array(items) => {
            for item in items.iter_mut() {
                prune(item);
            }
        }
        _ => {}
    }
}

pub(super) fn hash(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

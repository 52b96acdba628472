//! These are Fission's two kinds of object, without Fission.

use serde_json::{Value, json};

use super::Cluster;

/// Defines Fission's two kinds, and makes the Environment `default/env`.
pub fn install(cluster: &Cluster) {
    for kind in ["Function", "Environment"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        cluster.apply(&json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.fission.io") },
            "spec": {
                "group": "fission.io",
                "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
            },
        }));
    }
    cluster.kubectl("wait crd --all --for condition=Established", "");
    cluster.apply(&json!({ "apiVersion": "fission.io/v1", "kind": "Environment", "metadata": { "name": "env" }, "spec": {} }));
}

pub fn function(namespace: &str, name: &str, resources: Value, podspec: Value) -> Value {
    json!({
        "apiVersion": "fission.io/v1",
        "kind": "Function",
        "metadata": { "namespace": namespace, "name": name, "labels": { "autoscaling.fission.io/cluster-capacity": "true" } },
        "spec": {
            "environment": { "namespace": "default", "name": "env" },
            "resources": resources,
            "podspec": podspec,
            "InvokeStrategy": { "ExecutionStrategy": { "ExecutorType": "newdeploy", "MinScale": 0, "MaxScale": 1 } },
        },
    })
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items) })
}

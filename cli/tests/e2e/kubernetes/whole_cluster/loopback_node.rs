//! These tests cover the loopback node itself, which stands in for the kubelet in all the other
//! tests.

use std::collections::BTreeSet;

use rouse_testkit::process::{PYTHON, is_alive};
use rouse_testkit::{App, eventually, http};
use serde_json::{Value, json};

use super::empty_cluster;

fn pod(name: &str, container: Value) -> Value {
    let mut pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": { "containers": [container] } });
    pod["spec"]["containers"][0]["name"] = "main".into();
    pod["spec"]["containers"][0]["image"] = "example/image".into();
    pod
}

#[test]
fn a_deployment_is_scheduled_served_probed_and_scaled_away_and_nothing_outlives_its_pod() {
    let Some(cluster) = empty_cluster(&["one", "two"]) else { return };
    let site = crate::site();
    let app = site.app("api");
    cluster.kubectl("create secret generic db --from-literal url=hush", "");
    cluster.kubectl(&format!("create configmap code --from-file {}", App::script("app.py")), "");
    let mut template = pod(
        "api",
        json!({
            "command": [*PYTHON, "-S", "/code/app.py", site.path("api")],
            "args": ["$(HOST):$(PORT) $$(PORT) $(UNKNOWN)"],
            "ports": [{ "name": "http", "containerPort": 8080 }],
            "env": [{ "name": "PORT", "value": "8080" }, { "name": "URL", "valueFrom": { "secretKeyRef": { "name": "db", "key": "url" } } }],
            "volumeMounts": [{ "name": "code", "mountPath": "/code" }],
            "readinessProbe": { "httpGet": { "path": "/healthz", "port": "http" }, "periodSeconds": 1 },
        }),
    );
    template["spec"]["volumes"] = json!([{ "name": "code", "configMap": { "name": "code" } }]);
    template["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "two" });
    let labels = json!({ "app": "api" });
    cluster.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": "api" },
        "spec": { "replicas": 2, "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": template["spec"] } },
    }));
    let await_ready = |count: u64| {
        eventually("the count is ready", || {
            cluster.list("deployments")[0]["status"]["readyReplicas"].as_u64().unwrap_or(0) == count
        });
    };
    await_ready(2);

    let ask = |pod: &Value| {
        let address = format!("{}:8080", pod["status"]["podIP"].as_str().unwrap());
        let response = http::get(address.parse().unwrap(), "/").unwrap();
        assert_eq!(
            (&pod["spec"]["nodeName"], &response.json()["env"]["URL"]),
            (&"two".into(), &"hush".into())
        );
        assert_eq!(response.json()["argv"][0], format!("{address} $(PORT) $(UNKNOWN)"));
        response.pid()
    };
    assert_eq!(cluster.list("pods").iter().map(ask).collect::<BTreeSet<_>>().len(), 2);
    app.set("sick");
    await_ready(0);

    cluster.kubectl("scale deployment api --replicas 1", "");
    eventually("one pod is gone", || cluster.list("pods").len() == 1);
    assert_eq!(
        (app.count("term"), app.pids().into_iter().filter(|&pid| is_alive(pid)).count()),
        (1, 1)
    );
    cluster.reset(&[]);
    eventually("the other is gone too", || !app.pids().into_iter().any(is_alive));
}

#[test]
fn a_pod_that_cannot_run_says_why_as_it_would_on_a_real_node_and_access_is_controlled() {
    let Some(cluster) = empty_cluster(&["one"]) else { return };
    let secret =
        json!([{ "name": "A", "valueFrom": { "secretKeyRef": { "name": "absent", "key": "a" } } }]);
    let cases = [
        ("crash", json!({ "command": ["sh", "-c", "exit 3"] }), "\"exitCode\":3"),
        ("loop", json!({ "command": ["false"] }), "back-off 10s restarting failed container"),
        ("command", json!({ "command": ["/no/such/program"] }), "StartError"),
        ("image", json!({}), "ImagePullBackOff"),
        ("secret", json!({ "command": ["true"], "env": secret }), "CreateContainerConfigError"),
        (
            "huge",
            json!({ "command": ["true"], "resources": { "requests": { "cpu": "2000" } } }),
            "Insufficient cpu",
        ),
    ];
    for (name, container, cause) in cases {
        cluster.apply(&pod(name, container));
        eventually(cause, || {
            cluster.list(&format!("pods --field-selector metadata.name={name}"))[0]["status"]
                .to_string()
                .contains(cause)
        });
    }
    let may = cluster
        .kubectl_command("auth can-i list pods --as system:serviceaccount:default:default")
        .output();
    assert_eq!(may.unwrap().stdout, b"no\n");
    cluster.kubectl("delete pods --all --timeout 30s", "");
}

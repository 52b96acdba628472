//! These tests cover the chart, and the image that it runs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rouse_testkit::cluster::{CHART, Installation};
use rouse_testkit::docker::{Sandbox, docker};
use rouse_testkit::{eventually, http};
use serde_json::{Value, json};

use super::installed::{IMAGE, Release};
use crate::Platform;
use crate::docker::image::build_image;

const DOCKERFILE: &str = include_str!("../../../../deploy/Dockerfile");

#[test]
fn the_account_may_do_nothing_with_secrets_nor_anything_but_scale_to_others_workloads() {
    let Some(site) = super::confined_site() else { return };
    let installation = site.installation();
    let may = |verb: &str, group: &str, resource: &str, namespace: &str| {
        let attributes =
            json!({ "verb": verb, "group": group, "resource": resource, "namespace": namespace });
        let review = json!({ "apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": { "user": installation.user(), "resourceAttributes": attributes } });
        installation
            .cluster
            .kubectl("create --filename - --output jsonpath={.status.allowed}", &review.to_string())
            == "true"
    };
    let own = installation.namespace.as_str();
    let shop = installation.shop.as_str();
    assert!(may("patch", "apps", "deployments", own) && may("list", "apps", "deployments", shop));
    assert!(
        !may("get", "", "secrets", own)
            && !may("create", "", "pods", own)
            && !may("list", "", "pods", "default")
    );
    assert!(
        !may("patch", "apps", "deployments", shop)
            && !may("delete", "", "pods", shop)
            && !may("list", "", "configmaps", shop)
    );
}

#[test]
fn every_option_gives_objects_that_the_server_accepts_and_a_wrong_value_is_refused_by_name() {
    let Some(Platform::Kubernetes(cluster)) = Platform::kubernetes() else { return };
    let installation = Installation::with_helm(cluster, json!({}));
    let any_fields = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    installation.cluster.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": "servicemonitors.monitoring.coreos.com" },
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": { "kind": "ServiceMonitor", "plural": "servicemonitors" },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": any_fields }],
        },
    }));
    installation
        .kubectl("wait crd/servicemonitors.monitoring.coreos.com --for condition=Established");
    let upgraded = installation.helm("upgrade --reuse-values", &json!({
        "ingress": { "enabled": true, "className": "haproxy", "hosts": ["*.Demo.test"], "tls": [{ "secretName": "tls" }], "annotations": { "a": "b" } },
        "serviceMonitor": { "enabled": true, "labels": { "release": "prometheus" } },
        "networkPolicy": { "from": [{ "ipBlock": { "cidr": "10.0.0.0/8" } }], "servicePorts": [5432] },
        "workloadNamespaces": [installation.namespace],
        "env": { "ROUSE_MAX_BODY_BYTES": 100_000_000 },
        "image": { "pullSecrets": ["pull"] },
        "nodeSelector": { "pool": "edge" },
        "tls": { "secret": "certificate", "listeners": ["services", "pools"], "moreSecrets": ["second"], "plainPort": 80, "redirect": true },
        "adminTokenSecret": "token",
        "podDisruptionBudget": { "maxUnavailable": "50%" },
        "tolerations": [{ "operator": "Exists" }],
    }));
    assert!(upgraded.status.success(), "{}", String::from_utf8_lossy(&upgraded.stderr));
    assert_eq!(installation.list("ingresses")[0]["spec"]["rules"][0]["host"], "*.demo.test");
    assert_eq!(installation.list("poddisruptionbudgets")[0]["spec"]["maxUnavailable"], "50%");
    assert!(
        String::from_utf8_lossy(&installation.helm("template", &json!({})).stdout)
            .contains("replicas: 2")
    );
    let monitor = installation.list("servicemonitors").remove(0)["spec"].take();
    let selector: Vec<String> = monitor["selector"]["matchLabels"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key}={}", value.as_str().unwrap()))
        .collect();
    let scraped = installation.list(&format!("services --selector {}", selector.join(",")));
    assert!(
        scraped.len() == 1
            && (0..2).all(|index| scraped[0]["spec"]["ports"][index]["name"]
                == monitor["endpoints"][index]["port"])
    );
    let pod = installation.list("deployments").remove(0)["spec"]["template"]["spec"].take();
    assert!(
        pod["containers"][0]["env"].to_string().contains("\"100000000\"")
            && pod["nodeSelector"]["pool"] == "edge"
    );

    let variables = pod["containers"][1]["env"].as_array().unwrap();
    let variable = |name: &str| {
        variables.iter().find(|variable| variable["name"] == name).unwrap()["value"]
            .as_str()
            .unwrap()
    };
    assert_eq!(
        ["CERTIFICATES", "PLAIN_LISTEN", "REDIRECT", "REDIRECT_PORT"]
            .map(|name| variable(&format!("ROUSE_TLS_{name}"))),
        ["/etc/rouse-tls-0/tls.crt:/etc/rouse-tls-0/tls.key", "0.0.0.0:8081", "true", "8082"]
    );
    assert!(variable("ROUSE_RESERVED_SECRETS").ends_with(",second"));
    let (name, namespace) = variable("ROUSE_GATEWAY_HOST").split_once('.').unwrap();
    let named = installation.list(&format!("services --field-selector metadata.name={name}"));
    assert_eq!(
        (named[0]["spec"]["clusterIP"].as_str(), namespace),
        (Some("None"), &*format!("{}.svc", installation.namespace))
    );
    let rules = installation.list("networkpolicies").remove(0)["spec"]["ingress"].take();
    let ports = json!([{ "port": 20000, "endPort": 29999, "protocol": "TCP" }, { "port": 5432, "protocol": "TCP" }]);
    assert!(
        rules
            .as_array()
            .unwrap()
            .contains(&json!({ "from": [{ "podSelector": {} }], "ports": ports })),
        "{rules}"
    );

    for (values, name) in [
        (json!({ "watchNamespace": ["a"] }), "watchNamespace"),
        (json!({ "replicaCount": -1 }), "replicaCount"),
        (json!({ "ingress": { "enabled": true } }), "ingress.hosts"),
        (json!({ "tls": { "plainPort": 80 } }), "set tls.secret"),
        (json!({ "tls": { "secret": "a", "redirect": true } }), "set tls.plainPort"),
    ] {
        let refused = installation.helm("template", &values);
        assert!(
            !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains(name),
            "{refused:?}"
        );
    }
}

#[test]
fn the_usual_values_reach_the_gateways_pod_and_its_files_may_be_in_directories() {
    let Some(release) = Release::uninstalled(false) else { return };
    let app = release.site.app("api");
    let digest = format!("sha256:{}", "a".repeat(64));
    release.helm(
        "install",
        json!({
            "config": "apps = [\"previews/*.toml\"]",
            "files": { "previews/one.toml": format!("name = \"test\"\n{}", app.service("", "")) },
            "image": { "repository": IMAGE, "tag": "test", "digest": digest },
            "ceilings": { "clusterAutoscaler": true },
        "service": { "port": 80 },
            "podLabels": { "team": "platform" },
            "serviceAccount": { "annotations": { "example.com/role": "a" } },
            "podSecurityContext": { "runAsUser": 1234, "fsGroup": "" },
            "extraVolumes": [{ "name": "more", "emptyDir": {} }],
            "extraVolumeMounts": [{ "name": "more", "mountPath": "/more" }],
        }),
    );
    let installation = release.installation();
    let service =
        release.cluster().service_address(&installation.namespace, "rouse", "http", false);
    eventually("the file's service answers", || {
        http::get_from(service.address, &app.host(), "/").is_some_and(|answer| answer.status == 200)
    });
    let named = |kinds| {
        installation.list(&format!("{kinds} --field-selector metadata.name=rouse")).remove(0)
    };
    assert_eq!(named("services")["spec"]["ports"][0]["port"], 80);
    assert_eq!(named("serviceaccounts")["metadata"]["annotations"]["example.com/role"], "a");
    let pod = release.gateways().remove(0);
    let (context, proxy) = (&pod["spec"]["securityContext"], &pod["spec"]["containers"][0]);
    assert!(
        pod["metadata"]["labels"]["team"] == "platform"
            && context["runAsUser"] == 1234
            && context["fsGroup"].is_null()
    );
    assert!(
        proxy["image"].as_str().unwrap().ends_with(&digest)
            && proxy["volumeMounts"].to_string().contains("/more")
    );

    let hopeful = json!({ "name": "ROUSE_CLUSTER_AUTOSCALER", "value": "true" });
    assert!(proxy["env"].as_array().unwrap().contains(&hopeful));

    // Under the app profile a pod outlives its eviction for a moment, so that it has left routing first.
    let own = installation.list("pods --selector rouse/installation").remove(0);
    assert_eq!(own["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"], 1);
    // Whoever only renders the chart and applies that would have the Job run at once.
    assert!(
        !String::from_utf8_lossy(&installation.helm("template", &json!({})).stdout)
            .contains("kind: Job")
    );
}

#[test]
fn the_dockerfile_agrees_with_the_chart_and_with_the_version_of_rust() {
    let after = |instruction: &str| {
        DOCKERFILE.lines().find_map(|line| line.strip_prefix(instruction)).unwrap()
    };
    let chart = |file: &str| fs::read_to_string(format!("{CHART}/{file}")).unwrap();
    assert!(after("ARG BUILD_IMAGE=rust:").starts_with(env!("CARGO_PKG_RUST_VERSION")));
    assert!(chart("Chart.yaml").contains(concat!("appVersion: ", env!("CARGO_PKG_VERSION"))));
    let (user, group) = after("USER ").split_once(':').unwrap();
    assert!(
        user != "0"
            && chart("templates/_helpers.tpl")
                .contains(&format!("\"runAsUser\" {user} \"runAsGroup\" {group}"))
    );
    for port in after("EXPOSE ").split(' ') {
        assert!(chart("templates/deployment.yaml").contains(&format!("containerPort: {port}")));
    }
}

/// The loopback node hands the chart's arguments and variables to a script, which runs the image with them on Docker.
#[test]
fn the_image_serves_as_the_charts_gateway_without_root_on_a_read_only_root_and_passes_its_probes() {
    let (Some(sandbox), Some(Platform::Kubernetes(cluster))) =
        (Sandbox::new(), Platform::kubernetes())
    else {
        return;
    };
    let mut site = crate::site();
    let image = build_image(&sandbox);
    let kubeconfig: Value =
        serde_json::from_slice(&fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    let authority = kubeconfig["clusters"][0]["cluster"]["certificate-authority"].as_str().unwrap();
    site.write(
        "runtime",
        format!(
            r#"#!/bin/sh
chmod 777 root/run/rouse
exec docker run --name="{0}-$1" --network=host --read-only --cap-drop=ALL --security-opt=no-new-privileges \
    --volume="$PWD/root:$PWD/root:ro" --volume="$ROUSE_STATE_DIR:$ROUSE_STATE_DIR" --volume={authority}:{authority}:ro \
    $(env | sed -En 's/^(ROUSE_[A-Z_]+|KUBECONFIG)=.*/--env=\1/p') {image} "$@"
"#,
            sandbox.name
        ),
    );
    fs::set_permissions(site.path("runtime"), Permissions::from_mode(0o755)).unwrap();
    cluster.add_image(&format!("{image}:latest"), &site.path("runtime"));
    let app = site.app("api");
    let config = format!("name = \"test\"\n{}", app.service("image = \"unused\"", ""));
    let values = json!({ "replicaCount": 1, "image": { "repository": image, "tag": "latest" }, "config": config });
    let installation = Installation::new(cluster, values);
    installation.kubectl("rollout status deployment/rouse --timeout 40s");

    let pod = installation.list("pods --selector rouse/gateway").remove(0);
    let at = |port: &Value| {
        format!("{}:{port}", pod["status"]["podIP"].as_str().unwrap()).parse().unwrap()
    };
    (site.listen, site.admin_listen) = (at(&json!(8082)), at(&json!(9083)));
    assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
    let mut probed = Vec::new();
    for container in pod["spec"]["containers"].as_array().unwrap() {
        let probes = ["readinessProbe", "livenessProbe"].map(|kind| &container[kind]["httpGet"]);
        for probe in probes.iter().filter(|probe| probe.is_object()) {
            let mut ports = container["ports"].as_array().unwrap().iter();
            let port = &ports.find(|port| port["name"] == probe["port"]).unwrap()["containerPort"];
            probed.push(http::get(at(port), probe["path"].as_str().unwrap()).unwrap().status);
        }
        let name = format!("{}-{}", sandbox.name, container["name"].as_str().unwrap());
        let pid = docker(["inspect", "--format={{.State.Pid}}", &name]).parse().unwrap();
        assert_eq!(procfs::process::Process::new(pid).unwrap().status().unwrap().euid, 65532);
    }
    assert_eq!(probed, [200; 3]);
}

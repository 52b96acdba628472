//! These tests cover NetworkPolicies. Nothing enforces those in the test cluster, so the tests read them.

use rouse_testkit::eventually;
use serde_json::{Value, json};

use super::{Release, Workload, await_gateways, http_port};

fn namespace_named(name: &str) -> Value {
    json!({ "matchLabels": { "kubernetes.io/metadata.name": name } })
}

#[test]
fn a_gateway_port_admits_only_those_whom_the_workloads_own_policy_admits() {
    let Some(release) = Release::new(json!({})) else { return };
    let installation = release.installation();
    let api = release.deployment("api", 1);
    let frontend = json!({ "podSelector": { "matchLabels": { "app": "frontend" } } });
    let gateway = json!({
        "namespaceSelector": namespace_named(&installation.namespace),
        "podSelector": { "matchLabels": { "rouse/gateway": "rouse" } },
    });
    let admit = |from: Value| {
        release.cluster().apply(&json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": { "name": "api", "namespace": api.namespace() },
            "spec": { "podSelector": { "matchLabels": { "app": "api" } }, "ingress": [{ "from": from }] },
        }));
    };
    admit(json!([frontend]));
    api.create_with_service(http_port());
    api.await_event(
        "SettingsRefused",
        "a NetworkPolicy keeps the gateway out; admit the pods with rouse/gateway=rouse",
    );
    assert_eq!(api.namesake("services")["spec"]["selector"], json!({ "app": "api" }));

    admit(json!([frontend, gateway]));
    let service = api.address("http");
    await_gateways(&service, 1);
    let port = u64::from(service.endpoints()[0].port());
    let rules_for_the_port = || {
        let policies = installation.list("networkpolicies");
        let rules =
            policies.iter().flat_map(|policy| policy["spec"]["ingress"].as_array()).flatten();
        let covers = |listed: &Value| {
            let first = listed["port"].as_u64().unwrap_or_default();
            (first..=listed["endPort"].as_u64().unwrap_or(first)).contains(&port)
        };
        let applying = rules
            .filter(|rule| rule["ports"].as_array().is_none_or(|ports| ports.iter().any(covers)));
        applying.map(|rule| rule["from"].clone()).collect::<Vec<_>>()
    };
    let mut in_its_namespace = frontend.clone();
    in_its_namespace["namespaceSelector"] = namespace_named(api.namespace());
    eventually("the rule is there", || {
        rules_for_the_port() == [json!([in_its_namespace, gateway])]
    });
    api.await_sleep();

    // Without the gateway's own policy, its port would be open to all.
    installation.kubectl("delete networkpolicy rouse");
    api.await_event("SettingsRefused", "through the gateway others could reach it");
    api.await_ready(1);
    eventually("the Service leads to its pod", || {
        service.endpoints().iter().map(|own| own.port()).eq([3000])
    });
}

#[test]
fn a_workload_is_refused_while_a_callers_egress_policy_would_cut_it_off() {
    let Some(release) = Release::new(json!({})) else { return };
    let api = release.deployment("api", 1);
    let frontend = Workload::new(&release.site, "Deployment", "frontend", 0);
    let allow = |egress: Value| {
        let selector = json!({ "matchLabels": { "app": "frontend" } });
        release.cluster().apply(&json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": { "name": "frontend", "namespace": api.namespace() },
            "spec": { "podSelector": selector, "policyTypes": ["Egress"], "egress": egress },
        }));
    };
    let to_api = json!({ "to": [{ "podSelector": { "matchLabels": { "app": "api" } } }], "ports": [{ "port": "web" }] });
    allow(json!([to_api]));
    frontend.apply();
    api.create_with_service(http_port());
    api.await_event("SettingsRefused", "would be out of reach for frontend");

    let to_gateway = json!({
        "to": [{ "namespaceSelector": namespace_named(&release.installation().namespace) }],
        "ports": [{ "port": 10000, "endPort": 19999 }],
    });
    allow(json!([to_api, to_gateway]));
    await_gateways(&api.address("http"), 1);
}

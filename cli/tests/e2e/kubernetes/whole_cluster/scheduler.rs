//! These tests cover the real scheduler as the judge of the scheduler model.
//!
//! Each seeded cluster is a few Nodes with a label of their own, and a namespace whose pods all
//! select that label, so that one control plane can hold them all.

use std::io::Write;

use fastrand::Rng;
use rouse_testkit::cluster::fission::{function, list};
use rouse_testkit::eventually;
use serde_json::{Value, json};

use super::fission_cluster;

const CLUSTERS: u64 = 60;
const GPU: &str = "example.com/gpu";

struct Seeded {
    name: String,
    quota: Option<Value>,
    /// These are the neighbours' pods, and perhaps a LimitRange.
    objects: Vec<Value>,
    nodes: Vec<Value>,
    resources: Value,
    podspec: Value,
}

impl Seeded {
    fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let name = format!("c{seed}");
        let nodes: Vec<Value> =
            (0..random.u32(2..5)).map(|number| node(random, &name, number)).collect();
        let mut sometimes = |value: Value| if random.u32(..4) == 0 { value } else { Value::Null };
        let averse = |labels: Value, key: &str| json!({ "labelSelector": { "matchLabels": labels }, "topologyKey": key });
        let required =
            |what: Value| json!({ "requiredDuringSchedulingIgnoredDuringExecution": what });
        let present = |values: &[Value]| {
            json!(values.iter().filter(|value| !value.is_null()).collect::<Vec<_>>())
        };

        let own = json!({ "functionName": "f" });
        let zones = json!({ "nodeSelectorTerms": [{ "matchExpressions": [{ "key": "zone", "operator": "NotIn", "values": ["z0"] }] }] });
        let aversions = [
            sometimes(averse(own.clone(), ["zone", "kubernetes.io/hostname"][seed as usize % 2])),
            sometimes(averse(json!({ "app": "n0" }), "zone")),
        ];
        let ports = present(&[sometimes(json!({ "containerPort": 80, "hostPort": 80 }))]);
        let mut podspec = json!({
            "nodeSelector": { "cluster": name },
            "tolerations": present(&[sometimes(json!({ "key": "special", "operator": "Exists" })), sometimes(json!({ "key": "special", "value": "a" }))]),
            "affinity": { "nodeAffinity": sometimes(required(zones)), "podAntiAffinity": required(present(&aversions)) },
            "containers": [{ "name": "c", "image": "absent", "ports": ports }],
        });
        let mut resources = json!({ "requests": { "cpu": "700m", "memory": "900Mi" } });
        for (resource, amount) in [(GPU, "1"), ("ephemeral-storage", "4Gi")] {
            if let amount @ Value::String(_) = sometimes(amount.into()) {
                resources["requests"][resource] = amount.clone();
                resources["limits"][resource] = amount;
            }
        }
        if let architecture @ Value::String(_) = sometimes("arm64".into()) {
            podspec["nodeSelector"]["kubernetes.io/arch"] = architecture;
        }

        let object = |kind: &str, own_name: &str, spec: Value| json!({ "apiVersion": "v1", "kind": kind, "metadata": { "namespace": name, "name": own_name }, "spec": spec });
        let mut objects = Vec::new();
        for (number, node) in nodes.iter().enumerate() {
            let ports = present(&[sometimes(json!({ "containerPort": 80, "hostPort": 80 }))]);
            let container = json!({ "name": "c", "image": "absent", "ports": ports, "resources": { "requests": { "cpu": "500m", "memory": "1Gi" } } });
            let aversion =
                sometimes(required(json!([averse(own.clone(), "kubernetes.io/hostname")])));
            let spec = json!({ "nodeName": node["metadata"]["name"], "containers": [container], "affinity": { "podAntiAffinity": aversion } });
            objects.push(object("Pod", &format!("neighbour{number}"), spec));
            objects[number]["metadata"]["labels"] = json!({ "app": format!("n{number}") });
        }
        let mut quota = None;
        if let hard @ Value::Object(_) = sometimes(
            [json!({ "pods": "6" }), json!({ "requests.cpu": "3500m" })][seed as usize % 2].clone(),
        ) {
            quota = Some(object("ResourceQuota", "quota", json!({ "hard": hard })));
        }
        if let defaults @ Value::Object(_) = sometimes(json!({ "cpu": "1100m" })) {
            resources["requests"].as_object_mut().unwrap().remove("cpu");
            objects.push(object(
                "LimitRange",
                "range",
                json!({ "limits": [{ "type": "Container", "defaultRequest": defaults }] }),
            ));
        }
        Self { name, quota, objects, nodes, resources, podspec }
    }

    fn replicas(&self, count: u64) -> Value {
        let labels = json!({ "functionName": "f" });
        let mut spec = self.podspec.clone();
        spec["containers"][0]["resources"] = self.resources.clone();
        let template = json!({ "metadata": { "labels": labels }, "spec": spec });
        json!({
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "metadata": { "namespace": self.name, "name": "f" },
            "spec": { "replicas": count, "selector": { "matchLabels": labels }, "template": template },
        })
    }
}

fn node(random: &mut Rng, cluster: &str, number: u32) -> Value {
    let name = format!("{cluster}-n{number}");
    let room = json!({ "cpu": random.u32(2..6), "memory": format!("{}Gi", random.u32(2..7)), "pods": random.u32(3..9), "ephemeral-storage": "10Gi", GPU: random.u32(..3) });
    let architecture = ["amd64", "arm64"][random.usize(..2)];
    let labels = json!({ "cluster": cluster, "kubernetes.io/hostname": name, "zone": format!("z{}", random.u32(..3)), "kubernetes.io/arch": architecture });
    let value = ["a", "b"][random.usize(..2)];
    let effect = ["NoSchedule", "PreferNoSchedule"][random.usize(..2)];
    let taints = Vec::from_iter(
        (random.u32(..3) == 0)
            .then(|| json!({ "key": "special", "value": value, "effect": effect })),
    );
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": name, "labels": labels },
        "spec": { "taints": taints, "unschedulable": random.u32(..12) == 0 },
        "status": { "capacity": room, "allocatable": room, "conditions": [{ "type": "Ready", "status": "True" }] },
    })
}

#[test]
fn asked_for_more_replicas_than_the_model_has_room_for_the_scheduler_binds_exactly_that_many() {
    let (Some(cluster), site) = (fission_cluster(&[]), crate::site()) else { return };
    let create = |items: Vec<Value>| {
        cluster.kubectl("create --validate=false --filename -", &list(items).to_string())
    };
    let all: Vec<Seeded> = (0..CLUSTERS).map(Seeded::new).collect();
    create(all.iter().map(|seeded| json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": seeded.name } })).collect());
    create(all.iter().flat_map(|seeded| seeded.nodes.clone()).collect());
    eventually("the namespaces have their accounts", || {
        let accounts = cluster.list("serviceaccounts --all-namespaces");
        all.iter().all(|seeded| {
            accounts.iter().any(|account| account["metadata"]["namespace"] == seeded.name)
        })
    });
    // Admission charges each pod to a quota that is already in force. A later quota is first counted
    // from the controller's cache, which may lack the newest pods, and stays short for minutes.
    create(all.iter().filter_map(|seeded| seeded.quota.clone()).collect());
    eventually("the quotas are in force", || {
        let quotas = cluster.list("resourcequotas --all-namespaces");
        quotas.iter().all(|quota| quota["status"]["used"].is_object())
    });
    create(
        all.iter()
            .flat_map(|seeded| {
                [
                    seeded.objects.clone(),
                    vec![function(
                        &seeded.name,
                        "f",
                        seeded.resources.clone(),
                        seeded.podspec.clone(),
                    )],
                ]
                .concat()
            })
            .collect(),
    );
    eventually("the nodes are open", || {
        !json!(cluster.list("nodes")).to_string().contains("node.kubernetes.io/not-ready")
    });

    let state = cluster
        .list("nodes,pods,functions,environments,resourcequotas,limitranges --all-namespaces");
    let fit = |seeded: &Seeded, model: &str| {
        let is_its_own = |object: &&Value| {
            object["kind"] == "Environment"
                || [&object["metadata"]["namespace"], &object["metadata"]["labels"]["cluster"]]
                    .iter()
                    .any(|name| **name == seeded.name)
        };
        site.write("state.json", list(state.iter().filter(is_its_own).cloned()).to_string());
        let flags = format!("--model {model} --fetcher-cpu-request 0 --fetcher-memory-request 0");
        let verdicts: Value = serde_json::from_str(
            &site.run(&format!("capacity --from state.json --output json {flags}")).stdout,
        )
        .unwrap();
        let verdict = &verdicts[format!("{}/f", seeded.name)];
        assert!(model != "scheduler" || verdict["fit"].is_u64(), "{verdict}");
        verdict["fit"].as_u64()
    };
    let expected: Vec<u64> = all.iter().map(|seeded| fit(seeded, "scheduler").unwrap()).collect();
    create(all.iter().zip(&expected).map(|(seeded, fit)| seeded.replicas(fit + 2)).collect());

    let mut bound = Vec::new();
    eventually("every replica is bound, unschedulable or over its quota", || {
        let sets = cluster.list("replicasets --all-namespaces");
        let pods = cluster.list("pods --all-namespaces --selector functionName=f");
        let settled = |seeded: &Seeded| {
            let is_here = |pod: &&Value| pod["metadata"]["namespace"] == seeded.name;
            let set = sets.iter().find(is_here)?;
            let count = |holds: fn(&Value) -> bool| {
                pods.iter().filter(is_here).filter(|pod| holds(pod)).count() as u64
            };
            let made = count(|_| true);
            let placed = count(|pod| pod["spec"]["nodeName"].is_string());
            let is_all = set["spec"]["replicas"] == made
                || (set["status"]["replicas"] == made
                    && set["status"].to_string().contains("exceeded quota"));
            (is_all
                && made
                    == placed + count(|pod| pod["status"].to_string().contains("Unschedulable")))
            .then_some(placed)
        };
        bound = all.iter().map_while(settled).collect();
        bound.len() == all.len()
    });
    assert_eq!(bound, expected);
    assert!(expected.iter().filter(|count| **count > 1).count() >= 15);

    let agreements = all
        .iter()
        .zip(&bound)
        .filter(|(seeded, bound)| fit(seeded, "autofission") == Some(**bound))
        .count();
    let _ = writeln!(
        std::io::stderr(),
        "The default model is right on {agreements} of these {CLUSTERS} clusters."
    );
}

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::{function, node, pod, settings};
use crate::capacity::*;

const ALL: u32 = u32::MAX;

/// Shares out one node. Each service is given as its CPU, memory, weight and how many it wants.
fn share(cpu: u64, memory: u64, slots: u64, services: &[(u64, u64, u32, u32)]) -> Vec<u32> {
    let view = View::of_one_node("n", cpu, memory, slots);
    let room = Room::of(&view, Model::Scheduler, 0);
    let templates =
        Vec::from_iter(services.iter().map(|service| Template::of_request(service.0, service.1)));
    let shapes =
        Vec::from_iter(templates.iter().map(|template| template.shape(&room, Vec::new()).unwrap()));
    let replicas = |&(.., weight, wanted): &(u64, u64, u32, u32)| ReplicaDemand {
        optional: 0,
        least: 0,
        needed: wanted,
        wanted,
        has: 0,
        weight,
        rank: Rank::Busy,
    };
    let shares = Shares::of(&room, &shapes, &Vec::from_iter(services.iter().map(replicas)));
    (0..services.len()).map(|index| shares.packing.placed_count(index)).collect()
}

#[test]
fn dominant_shares_are_made_equal_by_weight_and_what_one_leaves_goes_to_the_others() {
    assert_eq!(share(9, 18, 999, &[(1, 4, 1, ALL), (3, 1, 1, ALL)]), [3, 2]);
    assert_eq!(share(9, 18, 999, &[(1, 4, 1, ALL), (3, 1, 1, 1)]), [4, 1]);
    assert_eq!(share(12, 12, 999, &[(1, 1, 2, ALL), (1, 1, 1, ALL)]), [8, 4]);
    assert_eq!(share(0, 0, 10, &[(0, 0, 1, 2), (0, 0, 1, 4), (0, 0, 1, 10)]), [2, 4, 4]);
    assert_eq!(share(10, 0, 999, &[(4, 0, 1, ALL), (1, 0, 1, ALL)]), [1, 6]);
}

fn named(name: &str, cpu: u32, podspec: Value) -> Value {
    let mut function = function(podspec);
    function["metadata"]["name"] = name.into();
    function["metadata"]["uid"] = name.into();
    function["spec"]["resources"]["requests"]["cpu"] = cpu.into();
    function
}

fn results(items: &[Value], settings: &Settings) -> Vec<CeilingResult> {
    let environment =
        json!({ "kind": "Environment", "metadata": { "namespace": "a", "name": "env" } });
    let list = json!({ "items": items.iter().chain([&environment]).collect::<Vec<_>>() });
    calculate(&View::of_list(list.to_string().as_bytes()).unwrap(), settings)
        .into_values()
        .collect()
}

fn fair(items: &[Value], model: Model) -> Vec<u64> {
    results(items, &Settings { fair_share: true, ..settings(model) })
        .into_iter()
        .map(|result| result.unwrap().fit)
        .collect()
}

#[test]
fn functions_share_by_weight_and_one_that_runs_may_grow_at_the_cost_of_one_that_does_not() {
    let mut items = vec![node("n", 12), named("f", 1, Value::Null), named("g", 1, Value::Null)];
    assert_eq!(fair(&items, Model::AUTOFISSION), [6, 6]);
    items[1]["metadata"]["annotations"] = json!({ "rouse/weight": "2" });
    assert_eq!(fair(&items, Model::AUTOFISSION), [8, 4]);
    for number in 0..6 {
        items.push(pod(&format!("p{number}"), Some("n"), 1));
        items[number + 3]["metadata"]["labels"] = json!({ "functionUid": "g" });
    }
    assert_eq!(fair(&items, Model::AUTOFISSION), [1, 11]);

    items[1]["metadata"]["annotations"]["rouse/weight"] = "heavy".into();
    let all = results(&items, &Settings { fair_share: true, ..settings(Model::AUTOFISSION) });
    assert!(all[0].as_ref().unwrap_err().contains("a/f: metadata.annotations.rouse/weight"));
    assert_eq!(all[1].as_ref().unwrap().fit, 12);
}

#[test]
fn sharers_get_in_each_others_way_by_port_aversion_and_quota_too() {
    let port = json!({ "containers": [{ "ports": [{ "hostPort": 80 }] }] });
    let term = json!({ "topologyKey": "host", "labelSelector": { "matchLabels": { "functionName": "f" } } });
    let averse = json!({ "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } } });
    let quota = json!({ "kind": "ResourceQuota", "metadata": { "namespace": "a", "name": "q" }, "spec": { "hard": { "pods": 6 } } });
    let with = |more: &[Value]| {
        let mut nodes = ["m", "n"].map(|name| node(name, 4));
        for node in &mut nodes {
            node["metadata"]["labels"] = json!({ "host": node["metadata"]["name"] });
        }
        fair(&[&nodes, more].concat(), Model::Scheduler)
    };
    assert_eq!(with(&[named("f", 1, port.clone()), named("g", 1, port)]), [1, 1]);
    assert_eq!(with(&[named("f", 1, Value::Null), named("g", 1, averse)]), [4, 4]);
    assert_eq!(with(&[named("f", 1, Value::Null), named("g", 1, Value::Null), quota]), [3, 3]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn shared_ceilings_fit_together_on_each_node_leave_no_usable_room_and_ignore_the_order_of_the_input(
        sizes in vec(0..12u32, 1..5),
        requests in vec(1..5u32, 1..5),
        pods in vec((0..5usize, 0..5usize), 0..8),
        seed: u64,
    ) {
        let mut items = Vec::from_iter(sizes.iter().enumerate().map(|(number, cpu)| node(&format!("n{number}"), *cpu)));
        items.extend(requests.iter().enumerate().map(|(number, cpu)| named(&format!("f{number}"), *cpu, Value::Null)));
        for (number, (node, owner)) in pods.into_iter().enumerate().filter(|(_, pod)| pod.1 < requests.len()) {
            let mut pod = pod(&format!("p{number}"), Some(&format!("n{node}")), requests[owner]);
            pod["metadata"]["labels"] = json!({ "functionUid": format!("f{owner}") });
            items.push(pod);
        }
        let mut left = Vec::from_iter(sizes.iter().map(|size| i64::from(*size)));
        for (number, cpu) in requests.iter().enumerate() {
            let settings = Settings { fair_share: true, explain: Some(format!("a/f{number}")), ..settings(Model::Scheduler) };
            let ceiling = results(&items, &settings).remove(number).unwrap();
            let nodes = ceiling.nodes.unwrap();
            prop_assert_eq!(nodes.iter().map(|node| node.replicas).sum::<u64>(), ceiling.fit);
            for (left, node) in left.iter_mut().zip(nodes) { *left -= node.replicas as i64 * i64::from(*cpu); }
        }
        let smallest = i64::from(*requests.iter().min().unwrap());
        prop_assert!(left.iter().all(|free| (0..smallest).contains(free)), "{left:?}");
        let before = fair(&items, Model::Scheduler);
        fastrand::Rng::with_seed(seed).shuffle(&mut items);
        prop_assert_eq!(fair(&items, Model::Scheduler), before);
    }
}

mod sharing;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;

fn settings(model: Model) -> Settings {
    let none = "0".parse().unwrap();
    Settings {
        model,
        fair_share: false,
        headroom_percent: 0,
        fetcher_cpu: none,
        fetcher_memory: none,
        managed_label: "on".into(),
        managed_value: "yes".into(),
        runtime_priority_class: None,
        explain: None,
    }
}

fn ceiling_of(items: &[Value], settings: &Settings) -> CeilingResult {
    let environment =
        json!({ "kind": "Environment", "metadata": { "namespace": "a", "name": "env" } });
    let list = json!({ "items": items.iter().chain([&environment]).collect::<Vec<_>>() });
    calculate(&View::of_list(list.to_string().as_bytes()).unwrap(), settings).remove("a/f").unwrap()
}

fn node(name: &str, cpu: u32) -> Value {
    let status = json!({ "allocatable": { "cpu": cpu, "memory": "64Gi", "pods": 110 }, "conditions": [{ "type": "Ready", "status": "True" }] });
    json!({ "kind": "Node", "metadata": { "name": name }, "status": status })
}

fn pod(name: &str, node: Option<&str>, cpu: u32) -> Value {
    let containers = json!([{ "name": "c", "resources": { "requests": { "cpu": cpu } } }]);
    json!({ "kind": "Pod", "metadata": { "namespace": "a", "name": name }, "spec": { "nodeName": node, "containers": containers } })
}

/// Returns a Function whose replica takes one core.
fn function(podspec: Value) -> Value {
    json!({
        "kind": "Function",
        "metadata": { "namespace": "a", "name": "f", "uid": "u", "labels": { "on": "yes" } },
        "spec": {
            "environment": { "name": "env" },
            "resources": { "requests": { "cpu": "1", "memory": "1Mi" } },
            "podspec": podspec,
            "InvokeStrategy": { "ExecutionStrategy": { "ExecutorType": "newdeploy", "MaxScale": 1 } },
        },
    })
}

#[test]
fn the_scheduler_model_counts_a_resize_at_its_larger_size_and_seats_pods_of_higher_priority_first()
{
    let mut shrinking = pod("shrinking", Some("n"), 1);
    shrinking["status"] = json!({ "containerStatuses": [{ "name": "c", "resources": { "requests": { "cpu": "3" } } }] });
    let [mut urgent, mut huge, equal] =
        [("urgent", 2), ("huge", 99), ("equal", 1)].map(|(name, cpu)| pod(name, None, cpu));
    urgent["spec"]["priority"] = 1.into();
    huge["spec"]["priority"] = 1.into();
    let items = [node("n", 10), shrinking, urgent, huge, equal, function(Value::Null)];
    assert_eq!(
        [Model::AUTOFISSION, Model::Scheduler]
            .map(|model| ceiling_of(&items, &settings(model)).unwrap().fit),
        [9, 5]
    );
    assert_eq!(
        ceiling_of(&items, &Settings { headroom_percent: 20, ..settings(Model::AUTOFISSION) })
            .unwrap()
            .fit,
        7
    );
}

#[test]
fn room_is_reserved_for_waiting_pods_that_would_fit_if_functions_made_way() {
    let reserving =
        settings(Model::Autofission { include_tainted_nodes: false, reserve_pending: true });
    let fit = |pods: &[Value], settings| {
        let items = [&[node("small", 4), node("large", 8), function(Value::Null)], pods].concat();
        ceiling_of(&items, settings).unwrap().fit
    };
    let waiting = [pod("three", None, 3), pod("too-large", None, 9)];
    let plain = settings(Model::AUTOFISSION);
    assert_eq!([fit(&waiting, &plain), fit(&waiting, &reserving)], [12, 9]);

    // Another Function fills the small node. The pod is given that one, unless it is nominated.
    let mut filler = pod("filler", Some("small"), 4);
    filler["metadata"]["labels"] = json!({ "functionUid": "other" });
    let mut nominated = pod("three", None, 3);
    nominated["status"] = json!({ "nominatedNodeName": "large" });
    assert_eq!(fit(&[filler.clone(), pod("three", None, 3)], &reserving), 8);
    assert_eq!(fit(&[filler, nominated], &reserving), 5);

    // The Function's own waiting pod takes no room, but shows how large a replica is.
    let mut own = pod("own", None, 2);
    own["metadata"]["labels"] = json!({ "functionUid": "u" });
    assert_eq!(fit(&[own], &reserving), 6);
}

#[test]
fn a_function_whose_pod_lacks_the_runtime_priority_class_is_an_error() {
    let strict =
        Settings { runtime_priority_class: Some("elastic".into()), ..settings(Model::AUTOFISSION) };
    let with_class = |class: Value| {
        let mut own = pod("own", Some("n"), 1);
        own["metadata"]["labels"] = json!({ "functionUid": "u" });
        own["spec"]["priorityClassName"] = class;
        ceiling_of(&[node("n", 4), own, function(Value::Null)], &strict)
    };
    assert_eq!(with_class("elastic".into()).unwrap().fit, 4);
    for class in [Value::Null, "urgent".into()] {
        assert!(with_class(class).unwrap_err().contains("a/own lacks the PriorityClass elastic"));
    }
}

#[test]
fn what_is_not_modelled_is_named() {
    let spec = json!({ "topologySpreadConstraints": [{ "whenUnsatisfiable": "DoNotSchedule" }], "nodeSelector": { "a": "b" } });
    let quota = json!({ "kind": "ResourceQuota", "metadata": { "namespace": "a", "name": "q" }, "spec": { "scopes": ["BestEffort"] } });
    let items = [node("n", 4), quota, function(spec)];
    let [plain, exact] = [Model::AUTOFISSION, Model::Scheduler]
        .map(|model| ceiling_of(&items, &settings(model)).unwrap());
    assert_eq!(exact.not_modelled, ["topologySpreadConstraints", "a ResourceQuota with scopes"]);
    assert_eq!((exact.fit, exact.max_scale, exact.bound_by.as_str()), (0, 1, "nodeSelector"));
    assert!(plain.fit == 4 && plain.not_modelled[2].contains("scheduler model"));
}

#[test]
fn a_malformed_object_is_named_with_its_field_and_only_a_node_or_pod_stops_everything() {
    let mut other = function(Value::Null);
    let mut bad_pod = pod("p", Some("n"), 1);
    other["spec"]["resources"]["requests"]["cpu"] = "1 core".into();
    let error =
        ceiling_of(&[node("n", 4), other.clone()], &settings(Model::AUTOFISSION)).unwrap_err();
    assert!(
        error.starts_with("Function a/f: spec.resources.requests.cpu: expected a quantity"),
        "{error}"
    );

    other["metadata"]["name"] = "other".into();
    assert_eq!(
        ceiling_of(&[node("n", 4), other, function(Value::Null)], &settings(Model::AUTOFISSION))
            .unwrap()
            .fit,
        4
    );
    bad_pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = (-1).into();
    let error =
        ceiling_of(&[node("n", 4), bad_pod, function(Value::Null)], &settings(Model::AUTOFISSION))
            .unwrap_err();
    assert!(error.contains("Pod a/p: spec.containers[0].resources.requests.cpu"), "{error}");
    assert!(View::of_list(&br#"{"items": [{}]}"#[..]).err().unwrap().starts_with("items[0].kind"));
}

#[test]
fn a_list_is_read_in_pieces_however_it_was_saved_and_a_broken_one_says_where() {
    let mut items =
        Vec::from_iter((0..9000).map(|number| pod(&format!("p{number}"), Some("n"), 0)));
    items.push(node("n", 1));
    let text =
        format!("{:#}", json!({ "apiVersion": "v1", "count": 1, "items": items, "kind": "List" }));
    assert!(text.len() > 2 << 20);
    let wide = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        text.clone().into_bytes(),
        wide.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        wide.into_bytes(),
    ] {
        let view = View::of_list(&bytes[..]).unwrap();
        assert_eq!((view.pods.len(), view.nodes.len()), (9000, 1));
    }
    let broken = [
        (&text[..text.len() / 2], "ends too soon"),
        ("", "at byte 0: expected `{`"),
        ("{}", "has no `items`"),
        (r#"{"items": 7}"#, "at byte 10: expected `[`"),
        (r#"{"items": [{"kind": Pod}]}"#, "at byte 11"),
        (r#"{"items": []} {}"#, "more follows"),
    ];
    for (text, words) in broken {
        let error = View::of_list(text.as_bytes()).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn more_room_never_lowers_a_ceiling_and_the_order_of_the_input_does_not_matter(
        sizes in vec(0..12u32, 1..5),
        pods in vec((0..6usize, 0..5u32, any::<bool>()), 0..12),
        grown in 0..6usize,
        seed: u64,
    ) {
        let name = |number: usize| format!("n{number}");
        let mut items = vec![function(Value::Null)];
        for (number, (node, cpu, is_own)) in pods.into_iter().enumerate() {
            items.push(pod(&name(number), Some(&name(node)), if is_own { 1 } else { cpu }));
            items[number + 1]["metadata"]["labels"] = json!(is_own.then(|| json!({ "functionUid": "u" })));
        }
        items.extend(sizes.iter().enumerate().map(|(number, cpu)| node(&name(number), *cpu)));
        for settings in [Model::AUTOFISSION, Model::Scheduler].map(settings) {
            let before = ceiling_of(&items, &settings).unwrap();
let mut changed = items.clone();
            fastrand::Rng::with_seed(seed).shuffle(&mut changed);
            prop_assert_eq!(&ceiling_of(&changed, &settings).unwrap(), &before);
            changed.push(node(&name(grown), sizes.get(grown).unwrap_or(&0) + 3));
            prop_assert!(ceiling_of(&changed, &settings).unwrap().max_scale >= before.max_scale);
        }
    }
}

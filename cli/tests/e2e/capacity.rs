//! These tests cover `rouse capacity --from`, and the command's settings.

use rouse_testkit::cluster::fission::list;
use serde_json::{Value, json};

use crate::site;

/// Each case has a cluster's state, and the MaxScale that Autofission 0.0.5 wrote for it.
const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/capacity");

fn case(name: &str) -> (Value, String) {
    let case: Value =
        serde_json::from_slice(&std::fs::read(format!("{CASES}/{name}")).unwrap()).unwrap();
    let items = ["nodes", "pods", "environments", "functions"]
        .map(|kind| case[kind].as_array().unwrap().clone());
    (case, list(items.concat()).to_string())
}

#[test]
fn every_recorded_cluster_gets_the_ceilings_that_autofission_gave_it() {
    let site = site();
    let names: Vec<String> = std::fs::read_dir(CASES)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    assert_eq!(names.len(), 28);
    for name in names {
        let (case, state) = case(&name);
        site.write("state.json", state);
        let flags = case["settings"].as_object().unwrap().iter().map(|(key, value)| {
            match (key.replace('_', "-"), value) {
                (key, Value::Bool(is_on)) => format!("--{}{key}", if *is_on { "" } else { "no-" }),
                (key, text) => format!("--{key} {}", text.as_str().unwrap()),
            }
        });
        let outcome = site.run(&format!(
            "capacity --from state.json --output json {}",
            flags.collect::<Vec<_>>().join(" ")
        ));
        let mut found: Value = serde_json::from_str(&outcome.stdout).unwrap();
        for verdict in found.as_object_mut().unwrap().values_mut() {
            *verdict = if verdict["error"].is_string() {
                "error".into()
            } else {
                verdict["max_scale"].take()
            };
        }
        assert_eq!(found, case["expect"], "{name}");
        assert_eq!(outcome.code, i32::from(found.to_string().contains("\"error\"")), "{name}");
    }
}

#[test]
fn a_flag_beats_a_variable_an_empty_variable_is_none_and_a_wrong_one_is_refused_regardless() {
    let site = site();
    site.write("state.json", format!("\u{feff}{}", case("11-taints-excluded.json").1));
    let run = |flags: &str, variable: &str| {
        let mut command = site.command(&format!("capacity --from - --output json {flags}"));
        let output = command
            .env("AUTOFISSION_INCLUDE_TAINTED_NODES", variable)
            .stdin(std::fs::File::open(site.path("state.json")).unwrap())
            .output()
            .unwrap();
        json!([
            output.status.code(),
            serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["default/cpu-bound"]
                ["max_scale"]
        ])
    };
    assert_eq!(
        [run("", ""), run("--no-include-tainted-nodes", "True")],
        [json!([0, 24]), json!([0, 24])]
    );
    assert!(
        run("", "yes")[1].as_u64() > Some(24)
            && run("--include-tainted-nodes", "0") == run("", "yes")
    );
    assert_eq!(
        [run("--include-tainted-nodes", "maybe"), run("--interval-seconds 0", "")],
        [json!([2, null]), json!([2, null])]
    );

    let table =
        site.rouse("capacity --from state.json --model scheduler --explain default/cpu-bound");
    assert!(table.starts_with("FUNCTION") && table.contains("0    a taint"), "{table}");
    site.write("state.json", "nodes: []");
    let outcome = site.run("capacity --from state.json");
    assert!(outcome.code == 2 && outcome.stderr.contains("not a List in JSON"), "{outcome:?}");
}

//! These tests cover the commands, flags, variables, keys, routes, JSON fields, metrics and chart
//! values of a release, as one line each.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rouse_testkit::cluster::CHART;
use rouse_testkit::{Site, http};
use serde_json::Value;

use super::{checkout_to_record, read_json, recorded_site, recordings, save_recording};

type Lines = BTreeSet<String>;

#[test]
#[ignore = "it records a release"]
fn record() {
    let lines = describe(&recorded_site(), &checkout_to_record().join("deploy/chart"));
    save_recording("interface.txt", &Vec::from_iter(lines).join("\n"));
}

#[test]
fn every_released_command_flag_key_route_metric_and_chart_value_is_still_there() {
    let offered = describe(&crate::site(), Path::new(CHART));
    for folder in recordings() {
        let released = fs::read_to_string(folder.join("interface.txt")).unwrap();
        for kind in ["command", "key", "route", "field", "metric", "chart"] {
            assert!(released.lines().any(|line| line.starts_with(kind)), "no {kind} is recorded");
        }
        let missing: Vec<&str> = released.lines().filter(|line| !offered.contains(*line)).collect();
        assert!(missing.is_empty(), "{folder:?} had {missing:#?}");
    }
}

fn describe(site: &Site, chart: &Path) -> Lines {
    let mut lines = Lines::new();
    add_commands(site, &mut lines);
    let schema: Value = site.rouse("schema").parse().unwrap();
    add_schema("key ", &schema, &schema, &mut lines);
    let values = read_json(&chart.join("values.schema.json"));
    add_schema("chart ", &values, &values, &mut lines);

    let app = site.app("api");
    let pool = site.app("pool");
    site.configure(&format!(
        "{}[pools.local.echo]\ncommand = {:?}",
        app.service("", ""),
        pool.command()
    ));
    let _up = site.up();
    site.put_to_sleep("api");
    assert_eq!([site.get(&app, "/").status, site.get_host("nobody.test").status], [200, 404]);
    site.await_no_requests();
    add_routes(site, &mut lines);
    add_metrics(site, &mut lines);
    lines
}

fn add_commands(site: &Site, lines: &mut Lines) {
    let help = site.rouse("--help");
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = rows.map_while(|row| row.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        lines.insert(format!("command {command}"));
        let mut flag = String::new();
        for row in site.rouse(&format!("{command} -h")).lines().map(str::trim) {
            if row.starts_with('-') {
                for name in row
                    .split([' ', ',', '['])
                    .filter(|word| !word.is_empty())
                    .take_while(|word| word.starts_with('-'))
                {
                    flag = format!("command {command} {name}");
                    lines.insert(flag.clone());
                }
            }
            for note in
                row.split('[').skip(1).filter_map(|rest| rest.split_once(']')?.0.split_once(": "))
            {
                match note {
                    ("env", variable) => lines.extend(
                        variable.split('=').next().map(|name| format!("{flag} variable {name}")),
                    ),
                    ("possible values", values) => lines
                        .extend(values.split(", ").map(|value| format!("{flag} takes {value}"))),
                    ("default", value) => lines.extend([format!("{flag} default {value}")]),
                    _ => {}
                }
            }
        }
    }
}

/// Adds each property under `path` of a JSON Schema, with its default and the values that it lists.
fn add_schema(path: &str, schema: &Value, root: &Value, lines: &mut Lines) {
    if let Some(target) = schema["$ref"].as_str() {
        add_schema(path, root.pointer(&target[1..]).unwrap(), root, lines);
    }
    if let Some(default) = schema.get("default") {
        lines.insert(format!("{path} default {default}"));
    }
    for value in schema["enum"].as_array().into_iter().flatten() {
        lines.insert(format!("{path} takes {value}"));
    }
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let dot = if path.ends_with(' ') { "" } else { "." };
        let path = format!("{path}{dot}{name}");
        add_schema(&path, property, root, lines);
        lines.insert(path);
    }
    for inner in ["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key)) {
        add_schema(&format!("{path}.*"), inner, root, lines);
    }
    for alternatives in
        ["oneOf", "anyOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array())
    {
        for alternative in alternatives {
            add_schema(path, alternative, root, lines);
        }
    }
}

fn add_routes(site: &Site, lines: &mut Lines) {
    let openapi = site.api("openapi.json");
    for (path, methods) in openapi["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let route = format!("{method} /api/v1{path}");
            lines.insert(format!("route {route}"));
            for parameter in operation["parameters"].as_array().into_iter().flatten() {
                lines.insert(format!("route {route} parameter {}", parameter["name"]));
            }
            let answer = &operation["responses"]["200"]["content"]["application/json"]["schema"];
            add_schema(&format!("field {route} "), answer, &openapi, lines);
        }
    }
    for (listener, address) in [("metrics", site.metrics_listen), ("admin", site.admin_listen)] {
        for path in ["/", "/healthz", "/readyz", "/metrics"] {
            if http::get(address, path).unwrap().status == 200 {
                lines.insert(format!("route {listener} listener {path}"));
            }
        }
    }
}

fn add_metrics(site: &Site, lines: &mut Lines) {
    for address in [site.metrics_listen, site.admin_listen] {
        for row in http::get(address, "/metrics").unwrap().text().lines() {
            if let Some(name_and_type) = row.strip_prefix("# TYPE ") {
                lines.insert(format!("metric {name_and_type}"));
            } else if let Some((name, labels)) =
                row.split_once('{').filter(|_| !row.starts_with('#'))
            {
                let labels = labels.split(',').filter_map(|pair| Some(pair.split_once('=')?.0));
                lines.extend(labels.map(|label| format!("metric {name} label {label}")));
            }
        }
    }
}

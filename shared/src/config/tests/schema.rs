//! These tests hold what is generated from the declarations to what is really read, and to the
//! manual.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::config::{Config, Document, Documents, Overrides, reference, schema};

/// These are one of every table.
const TABLES: [&str; 23] = [
    "",
    "defaults",
    "server",
    "limits",
    "tls",
    "tls.certificates[0]",
    "routes[0]",
    "routes[0].affinity",
    "tracing",
    "docker",
    "kubernetes",
    "capacity",
    "pools",
    "pools.local.a",
    "pools.local.a.resources",
    "services.a",
    "services.a.healthcheck",
    "services.a.resources",
    "services.a.files.a",
    "services.a.secrets.A",
    "services.a.serverless",
    "services.a.serverless.affinity",
    "services.a.serverless.monitors[0]",
];

thread_local! {
    static KNOWN: RefCell<BTreeMap<String, BTreeSet<&'static str>>> = RefCell::default();
}

pub fn note(table: &str, keys: &[&'static str]) {
    KNOWN.with_borrow_mut(|known| known.entry(table.into()).or_default().extend(keys));
}

/// Says whether a file of every table, with `line` in one of them, has a value out of range.
fn is_out_of_range(table: &str, line: &str) -> bool {
    let section = |name: &str| {
        let heading = match name.strip_suffix("[0]") {
            Some(list) => format!("[[{list}]]"),
            None if name.is_empty() => "name = \"a\"".into(),
            None => format!("[{}]", name.replace("[0]", "")),
        };
        // An empty table of a service would count as absent.
        let filler = if name.matches('.').count() > 1 { "unknown = 1\n" } else { "" };
        format!("{heading}\n{filler}{}\n", if name == table { line } else { "" })
    };
    let main = Document { path: "/rouse.toml".into(), text: TABLES.map(section).concat() };
    let problems =
        Config::check(&Documents { main, apps: Vec::new() }, &Overrides::default()).unwrap_err().0;
    problems.iter().any(|problem| problem.message == "out of range")
}

fn properties(table: &str) -> serde_json::Map<String, Value> {
    let root = schema();
    let resolve = |schema: &Value| {
        schema["$ref"]
            .as_str()
            .map_or(schema, |reference| root.pointer(&reference[1..]).unwrap())
            .clone()
    };
    let schema =
        table.replace("[0]", ".0").split_terminator('.').fold(root.clone(), |schema, step| {
            let ways =
                [&schema["properties"][step], &schema["items"], &schema["additionalProperties"]];
            resolve(ways.into_iter().find(|way| way.is_object()).unwrap())
        });
    schema["properties"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, property)| (key.clone(), resolve(property)))
        .collect()
}

#[test]
fn the_schema_has_exactly_the_keys_that_are_read_and_their_upper_bounds() {
    is_out_of_range("", "");
    let known = KNOWN.take();
    assert_eq!(BTreeSet::from_iter(known.keys().map(String::as_str)), TABLES.into());
    for (table, keys) in known {
        let properties = properties(&table);
        assert_eq!(
            BTreeSet::from_iter(properties.keys().map(String::as_str)),
            keys,
            "in [{table}]"
        );
        for (key, schema) in properties {
            if let Some(most) = schema["maximum"].as_u64() {
                let verdicts = [most, most + 1]
                    .map(|number| is_out_of_range(&table, &format!("{key} = {number}")));
                assert_eq!(verdicts, [false, true], "{table}.{key}");
            }
        }
    }
}

#[test]
fn the_manuals_page_of_settings_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/settings.md");
    if std::env::var_os("REGENERATE").is_some() {
        std::fs::write(path, reference()).unwrap();
    }
    let page = std::fs::read_to_string(path).unwrap();
    assert!(page == reference(), "run `REGENERATE=1 cargo test --workspace page_of_settings`");
    for table in TABLES {
        for key in properties(table).keys() {
            assert!(page.contains(&format!("`{key}`")), "{table}.{key}");
        }
    }
}

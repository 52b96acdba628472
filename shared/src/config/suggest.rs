//! This says what the author of an unknown key may have meant.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;

/// For each key, this lists the tables that have it.
static TABLES_BY_KEY: LazyLock<HashMap<String, Vec<String>>> = LazyLock::new(|| {
    let schema = super::schema();
    let mut homes = HashMap::new();
    for (name, table) in schema["properties"].as_object().into_iter().flatten() {
        collect(&schema, table, name, &mut homes);
    }
    homes
});

fn collect(schema: &Value, node: &Value, table: &str, homes: &mut HashMap<String, Vec<String>>) {
    let target =
        node["$ref"].as_str().and_then(|reference| schema.pointer(reference.strip_prefix('#')?));
    let node = target.unwrap_or(node);
    for (key, inner) in node["properties"].as_object().into_iter().flatten() {
        homes.entry(key.clone()).or_default().push(format!("[{table}]"));
        collect(schema, inner, &format!("{table}.{key}"), homes);
    }
    if node["additionalProperties"].is_object() {
        collect(schema, &node["additionalProperties"], &format!("{table}.NAME"), homes);
    }
}

/// Suggests a fix for an unknown key. `known` are the keys of the table that it was found in.
pub(super) fn fix(unknown: &str, known: &[&str]) -> String {
    let name: String = unknown.to_lowercase().chars().take(64).collect();
    let nearest = known
        .iter()
        .map(|known| (strsim::jaro_winkler(&name, known), known))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let homes = TABLES_BY_KEY.get(&name).map(|tables| tables.join(" or "));
    match (nearest.map(|(likeness, key)| (likeness > 0.8, key)), homes) {
        (Some((true, key)), Some(homes)) if *key != name => {
            format!("did you mean `{key}`? `{name}` is a key of {homes}")
        }
        (Some((true, key)), _) => format!("did you mean `{key}`?"),
        (_, Some(homes)) => format!("remove it from here; it is a key of {homes}"),
        (Some((_, key)), None) => format!(
            "remove it, or move it to the table it belongs in; the nearest key here is `{key}`"
        ),
        (None, None) => "remove it".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::fix;

    #[test]
    fn a_key_in_the_wrong_table_is_told_its_own() {
        assert_eq!(fix("platform", &["networks"]), "remove it from here; it is a key of [server]");
        assert!(fix("idle_seconds", &["command"]).contains("[services.NAME.serverless]"));
        assert_eq!(fix("Platform", &["platform"]), "did you mean `platform`?");
    }
}

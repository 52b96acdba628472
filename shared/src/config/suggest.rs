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

/// These are other products' keys that people try, with what does their job here.
const FOREIGN: [(&[&str], &str); 7] = [
    (
        &["auth", "basic_auth", "basicauth", "forward_auth", "password"],
        "Rouse has no logins; put a proxy that has them in front, such as Caddy or HAProxy",
    ),
    (&["environment"], "variables go in `env`"),
    (&["cmd", "entrypoint", "exec", "run"], "the program goes in `command`"),
    (&["cwd", "dir", "directory", "workdir"], "the directory goes in `working_dir`"),
    (&["restart"], "remove it; Rouse restarts a program whenever it is needed"),
    (&["stop_grace_period"], "the time goes in `termination_grace_seconds`"),
    (&["session_duration", "idle_timeout"], "the time goes in `idle_seconds`, in `serverless`"),
];

/// Suggests a fix for an unknown key. `known` are the keys of the table that it was found in.
pub(super) fn fix(unknown: &str, known: &[&str]) -> String {
    let name: String = unknown.to_lowercase().replace('-', "_").chars().take(64).collect();
    let homes = TABLES_BY_KEY.get(&name).map(|tables| tables.join(" or "));
    let foreign = FOREIGN.iter().find(|(keys, _)| keys.contains(&name.as_str()));
    match (nearest(&name, known), homes, foreign) {
        (Some(key), Some(homes), _) if key != name => {
            format!("did you mean `{key}`? `{name}` is a key of {homes}")
        }
        (Some(key), ..) => format!("did you mean `{key}`?"),
        (None, Some(homes), _) => format!("remove it from here; it is a key of {homes}"),
        (None, None, Some((_, fix))) => (*fix).into(),
        (None, None, None) => {
            "remove it; docs/reference/settings.md and `rouse schema` list every key".into()
        }
    }
}

/// Returns a key that differs by a slip of the hand, or only by its unit.
pub(super) fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let distance = |key: &str| {
        let spellings = [(name, key), (without_unit(name), without_unit(key))];
        spellings.map(|(name, key)| strsim::damerau_levenshtein(name, key)).into_iter().min()
    };
    let allowed = (name.len() / 4).clamp(1, 3);
    let near = known.iter().filter_map(|key| Some((distance(key)?, *key)));
    near.filter(|(distance, _)| *distance <= allowed).min().map(|(_, key)| key)
}

fn without_unit(key: &str) -> &str {
    let units =
        ["seconds", "secs", "sec", "s", "ms", "minutes", "bytes", "size", "mb", "mib", "milli"];
    key.rsplit_once('_').filter(|(_, unit)| units.contains(unit)).map_or(key, |(stem, _)| stem)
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

    #[test]
    fn a_key_is_suggested_only_if_it_is_near() {
        let known = ["command", "public_tcp", "suspended", "idle_seconds", "max_replicas"];
        let slips = [
            ("comand", "command"),
            ("idle", "idle_seconds"),
            ("idle_minutes", "idle_seconds"),
            ("max-replica", "max_replicas"),
        ];
        for (slip, key) in slips {
            assert_eq!(fix(slip, &known), format!("did you mean `{key}`?"));
        }
        for stranger in ["basic_auth", "sticky", "max_retries", "comment"] {
            let fix = fix(stranger, &known);
            assert!(known.iter().all(|key| !fix.contains(key)), "{stranger}: {fix}");
        }
    }
}

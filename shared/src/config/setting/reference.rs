//! This is the manual's page of settings.

use std::collections::{HashSet, VecDeque};

use super::{Key, Shape};
use crate::config::root_keys;

const OPENING: &str = "# Settings

<!-- This page is generated from the declarations in shared/src/config. -->

This page lists every key of `rouse.toml`. [Configuration](configuration.md) explains how they work together.

Flags beat variables, which beat the file. In a service or a pool, an explicit 0 asks for the default unless
the key says what it means. A default marked `app` applies under [that profile](configuration.md#profiles).

A time is a number of seconds, or text with a unit such as `\"90s\"`, `\"10m\"` or `\"1h30m\"`. A size is a number
in the key's own unit, or text such as `\"512KiB\"` or `\"1GB\"`.
";

pub fn reference() -> String {
    let root = root_keys();
    let mut page = String::from(OPENING);
    let mut described = HashSet::new();
    let mut tables = VecDeque::from([(String::new(), "", &root[..])]);
    while let Some((path, description, keys)) = tables.pop_front() {
        page += &section(&path, description, keys);
        // The tables within this one come next, in their order. `[defaults]` has no keys of its own.
        let dot = if path.is_empty() { "" } else { "." };
        let inner = keys.iter().filter(|key| key.name != "defaults").filter_map(|key| {
            let (suffix, keys) = inner_table(&key.shape, &mut described)?;
            Some((format!("{path}{dot}{}{suffix}", key.name), key.description, keys))
        });
        tables = inner.chain(tables).collect();
    }
    page
}

/// Returns the table that a shape leads to, with what follows the key in its heading. A shared one is
/// returned only the first time.
fn inner_table<'a>(
    shape: &'a Shape,
    described: &mut HashSet<&'static str>,
) -> Option<(String, &'a [Key])> {
    match shape {
        Shape::Table(keys) => Some((String::new(), keys)),
        Shape::Map(entry) => {
            inner_table(entry, described).map(|(suffix, keys)| (format!(".NAME{suffix}"), keys))
        }
        Shape::List(inner) | Shape::Required(inner) | Shape::TextOr(inner) => {
            inner_table(inner, described)
        }
        Shape::Shared(name, shape) => {
            let is_first = described.insert(name);
            if is_first { inner_table(shape, described) } else { None }
        }
        Shape::Value { .. } | Shape::Ignored | Shape::Refused => None,
    }
}

fn section(path: &str, description: &str, keys: &[Key]) -> String {
    let mut text = match path {
        "" => "\n## Top level\n\n".to_owned(),
        path => format!("\n## `[{path}]`\n\n{description}\n\n"),
    };
    let has_flags = keys.iter().any(|key| key.flag.is_some());
    text += if has_flags {
        "| Key | Default | Values | Meaning | Flag and variable |\n|---|---|---|---|---|\n"
    } else {
        "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
    };
    for key in keys.iter().filter(|key| !matches!(key.shape, Shape::Ignored | Shape::Refused)) {
        let usual = key.default.iter().map(|default| format!("`{default}`"));
        let in_app = key.app_default.iter().map(|default| format!("app: `{default}`"));
        let default = usual.chain(in_app).collect::<Vec<_>>().join("; ");
        text += &format!(
            "| `{}` | {default} | {} | {} |",
            key.name,
            values(&key.shape),
            key.description
        );
        match &key.flag {
            Some(flag) => {
                text += &format!(" `--{}`, `{}` |", flag.long(key.name), flag.variable(key.name))
            }
            None if has_flags => text += " |",
            None => {}
        }
        text += "\n";
    }
    let ignored = names(keys, |shape| matches!(shape, Shape::Ignored));
    if !ignored.is_empty() {
        text += &format!(
            "\nThese keys of Hakopod's are accepted, with a notice that they have no effect: {ignored}.\n"
        );
    }
    let refused = names(keys, |shape| matches!(shape, Shape::Refused));
    if !refused.is_empty() {
        text += &format!("\nThese keys are refused, each with its reason: {refused}.\n");
    }
    text
}

fn names(keys: &[Key], has_shape: fn(&Shape) -> bool) -> String {
    let chosen = keys.iter().filter(|key| has_shape(&key.shape));
    chosen.map(|key| format!("`{}`", key.name)).collect::<Vec<_>>().join(", ")
}

fn values(shape: &Shape) -> String {
    match shape {
        Shape::Value { words, .. } => words.clone(),
        Shape::List(item) => match values(item) {
            words if words.is_empty() => "a list".into(),
            words if matches!(**item, Shape::Table(_)) => format!("a list, each {words}"),
            words => format!("a list of {words}"),
        },
        Shape::Shared(_, shape) | Shape::Required(shape) => values(shape),
        Shape::Table(_) | Shape::Map(_) => "a table".into(),
        Shape::TextOr(_) => "text, or a table".into(),
        Shape::Ignored | Shape::Refused => String::new(),
    }
}

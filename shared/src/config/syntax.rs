//! This says why a file is not TOML.

use super::document::Document;
use super::problem::Problem;
use super::reader::is_bare;

const COMPOSE: &str = "a Compose file";

pub(super) fn problem(document: &Document, cause: &toml::de::Error) -> Problem {
    let offset = cause.span().map_or(0, |span| span.start);
    let before = document.text.get(..offset).unwrap_or_default();
    let from_line = &document.text[before.rfind('\n').map_or(0, |end| end + 1)..];
    let line = from_line.lines().next().unwrap_or_default().trim_start_matches([' ', '\t']);
    let key = line.split_once(" =").map(|(key, _)| key.trim_end()).filter(|key| is_bare(key));
    let (message, fix) = match other_format(&document.text, line) {
        Some(COMPOSE) => (
            format!("this is {COMPOSE}, not TOML"),
            "give its services the label rouse.enabled=true, and run `rouse up --platform docker` without a file",
        ),
        Some(format) => (
            format!("this is {format}, not TOML"),
            "Rouse reads only its own file; `rouse init` writes one to start from",
        ),
        None => (format!("invalid TOML: {}", cause.message()), fix(line, cause.message())),
    };
    Problem {
        key: key.map(String::from),
        ..Problem::of_file(&document.path, message, fix).after(before)
    }
}

/// Names the format of a file that was never meant to be TOML. `line` is the first that is not TOML.
fn other_format(text: &str, line: &str) -> Option<&'static str> {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    if first != Some(line.trim()) {
        return None;
    }
    let has_line = |start: &str| text.lines().any(|line| line.starts_with(start));
    let has_toml_keys =
        text.lines().any(|line| line.split_once(" =").is_some_and(|(key, _)| is_bare(key)));
    if has_line("services:") {
        Some(COMPOSE)
    } else if has_line("apiVersion:") {
        Some("a Kubernetes manifest")
    } else if line.starts_with('{') {
        Some("JSON")
    } else if !has_toml_keys && (line.starts_with("---") || has_colon_for_equals(line)) {
        Some("YAML")
    } else {
        None
    }
}

fn has_colon_for_equals(line: &str) -> bool {
    line.split_once(':').is_some_and(|(key, _)| is_bare(key))
}

fn fix(line: &str, message: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’', '„']) {
        "use straight quotes instead of the curly ones"
    } else if line.contains(|c: char| !c.is_ascii() && (c.is_whitespace() || c == '\u{200b}')) {
        "use plain spaces; this line has another kind"
    } else if message.contains("duplicate") {
        "give each key and each table once"
    } else if has_colon_for_equals(line) {
        "write key = value, with = instead of a colon"
    } else if message.contains("escape") {
        "put text that has backslashes in 'single quotes'"
    } else {
        "correct the syntax here; text needs quotes, and so does a value with a unit"
    }
}

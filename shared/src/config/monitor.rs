//! This reads `[[services.NAME.serverless.monitors]]`: requests that neither wake a service nor
//! keep it awake.

use serde::{Deserialize, Serialize};

use super::Overrides;
use super::reader::{Entry, Table};
use super::setting::kinds::{text, token, whole};
use super::setting::settings;
use super::values::accept;

/// The rules are limited because each request is compared with every one.
const MOST_RULES: usize = 32;
const MAX_BODY_BYTES: usize = 2048;

/// A request matches if it meets every condition that is given. At least one is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Monitor {
    /// This is the whole path, or with a final `*` its beginning.
    pub path: Option<String>,
    /// This matches part of `User-Agent`, in any case.
    pub user_agent: Option<String>,
    /// This names a header that must be present, in lower case, and any value that it must have.
    pub header: Option<(String, Option<String>)>,

    /// The answer has this status while no instance is free.
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

settings! {
    pub(super) struct MonitorSettings {
        /// The request has this path, or with a final `*` one that begins so.
        path: Option<String> = text("PATH", path),
        /// Its `User-Agent` contains this, in any case.
        user_agent: Option<String> = text("TEXT", one_line),
        /// It has this header.
        header: Option<String> = token(),
        /// That header has exactly this value.
        header_value: Option<String> = text("TEXT", one_line),
        /// While no instance is free, the answer has this status.
        status: u16 = whole(200..=599).or(200),
        /// That answer has this type.
        content_type: String = text("TEXT", one_line).or("text/plain; charset=utf-8".into()),
        /// That answer has this body, of at most 2 KiB.
        body: String = text("TEXT", body).or("sleeping\n".into()),
    }
}

impl Monitor {
    pub(super) fn read_all(entry: &Entry<'_>) -> Option<Vec<Self>> {
        if !entry.raw().is_array() {
            return entry.error("expected a list of rules", "write [{ path = \"/healthz\" }]");
        }
        match entry.items()? {
            rules if rules.len() > MOST_RULES => {
                entry.error("has more than 32 rules", "merge some with `*`")
            }
            rules => {
                Some(rules.iter().filter_map(Entry::table).map(|rule| Self::read(&rule)).collect())
            }
        }
    }

    fn read(table: &Table<'_>) -> Self {
        let MonitorSettings { path, user_agent, header, header_value, status, content_type, body } =
            MonitorSettings::read(Some(table), &Overrides::default());
        let conditions =
            [MonitorSettings::path, MonitorSettings::user_agent, MonitorSettings::header];
        if MonitorSettings::header_value(table).is_some()
            && MonitorSettings::header(table).is_none()
        {
            table.refuse("has header_value but no header", "name the header");
        } else if conditions.iter().all(|condition| condition(table).is_none()) {
            table.refuse(
                "would match every request, so the service could never wake",
                "give a path, user_agent or header",
            );
        }
        table.finish();
        let header = header.map(|name| (name.to_ascii_lowercase(), header_value));
        Self { path, user_agent, header, status, content_type, body }
    }
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_path = |text: &str| {
        text.len() <= MAX_BODY_BYTES
            && text.starts_with('/')
            && !text.trim_end_matches('*').contains(['*', '?', '#', ' '])
    };
    accept(text, is_path, "use a path without a query, such as \"/healthz\" or \"/.well-known/*\"")
}

fn one_line(text: &str) -> Result<String, &'static str> {
    let is_line = |text: &str| {
        (1..=MAX_BODY_BYTES).contains(&text.len())
            && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
    };
    accept(text, is_line, "use one line of ASCII text")
}

fn body(text: &str) -> Result<String, &'static str> {
    accept(text, |text| text.len() <= MAX_BODY_BYTES, "use at most 2 KiB")
}

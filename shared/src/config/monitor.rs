//! This reads `[[services.NAME.serverless.monitors]]`: requests that neither wake a service nor
//! keep it awake.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Overrides;
use super::reader::{Entry, Table};
use super::setting::kinds::{list, text, token, whole};
use super::setting::settings;
use super::values::{accept, method, network};
use crate::route::Request;

/// The rules are limited because each request is compared with every one.
const MOST_RULES: usize = 32;
const MAX_BODY_BYTES: usize = 2048;

/// A request matches if it meets every condition that is given. At least one is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Monitor {
    /// This is the whole path. A `*` at its end stands for any ending, and one at its start for any beginning.
    pub path: Option<String>,
    /// The request has one of these methods, unless there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub methods: Vec<String>,
    /// The client is in one of these networks, unless there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<IpNet>,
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
        /// The request has this path. `"/status/*"` is any path that begins so, and `"*.ico"` any that ends so.
        path: Option<String> = text("PATH", path),
        /// It has one of these methods.
        methods: Option<Vec<String>> = list(method()),
        /// Its client is at one of these addresses, or in one of these networks.
        networks: Option<Vec<IpNet>> = list(text("NETWORK", network)),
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
    /// Says whether a request meets every condition but that on its client's network.
    pub fn matches_head(&self, request: &impl Request) -> bool {
        let is_path = |wanted: &String| match (wanted.strip_prefix('*'), wanted.strip_suffix('*')) {
            (Some(end), _) => request.path().ends_with(end.as_bytes()),
            (None, Some(start)) => request.path().starts_with(start.as_bytes()),
            (None, None) => request.path() == wanted.as_bytes(),
        };
        let is_agent = |part: &String| request.header_mentions("user-agent", part);
        let is_header = |(name, wanted): &(String, Option<String>)| match wanted {
            Some(wanted) => request.has_header(name, wanted),
            None => request.header_values(name).next().is_some(),
        };
        self.path.as_ref().is_none_or(is_path)
            && request.has_method_in(&self.methods)
            && self.user_agent.as_ref().is_none_or(is_agent)
            && self.header.as_ref().is_none_or(is_header)
    }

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
        let settings = MonitorSettings::read(Some(table), &Overrides::default());
        let conditions = [
            MonitorSettings::path,
            MonitorSettings::methods,
            MonitorSettings::networks,
            MonitorSettings::user_agent,
            MonitorSettings::header,
        ];
        if MonitorSettings::header_value(table).is_some()
            && MonitorSettings::header(table).is_none()
        {
            table.refuse("has header_value but no header", "name the header");
        } else if conditions.iter().all(|condition| condition(table).is_none()) {
            table.refuse(
                "would match every request, so the service could never wake",
                "give a path, methods, networks, user_agent or header",
            );
        }
        let lists = [MonitorSettings::methods(table), MonitorSettings::networks(table)];
        for entry in lists.into_iter().flatten().filter(Entry::is_empty) {
            entry.refuse("is empty", "list at least one, or remove it");
        }
        table.finish();
        Self {
            path: settings.path,
            methods: settings.methods.unwrap_or_default(),
            networks: settings.networks.unwrap_or_default(),
            user_agent: settings.user_agent,
            header: settings.header.map(|name| (name.to_ascii_lowercase(), settings.header_value)),
            status: settings.status,
            content_type: settings.content_type,
            body: settings.body,
        }
    }
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_path = |text: &str| {
        let literal = match text.strip_prefix('*') {
            Some(suffix) => suffix,
            None if text.starts_with('/') => text.trim_end_matches('*'),
            None => "",
        };
        (1..=MAX_BODY_BYTES).contains(&literal.len()) && !literal.contains(['*', '?', '#', ' '])
    };
    let fix = "use a path without a query, such as \"/healthz\", \"/.well-known/*\" or \"*.ico\"";
    accept(text, is_path, fix)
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

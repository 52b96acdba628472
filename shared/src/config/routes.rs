//! This reads `[[routes]]`, and the keys of a service that are its short form.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::Overrides;
use super::policy::Affinity;
use super::reader::{Entry, Position, Table};
use super::relations::Named;
use super::setting::kinds::{list, shape, switch, texts_shape};
use super::setting::{Key, Shape, settings};
use super::values::method;
use crate::host;
use crate::route::{MAX_PREFIX_BYTES, Origin, Route, comparable};

/// These are the Gateway API's limits for one rule of an HTTPRoute.
const MOST_SERVICES: usize = 16;
const MOST_HEADERS: usize = 16;
const MAX_HEADER_VALUE_BYTES: usize = 4096;
const MAX_WEIGHT: u32 = 1_000_000;

const HOST_FIX: &str = "use a bare host name such as api.example.com or *.example.com: \
                        no scheme, port or path, and international names as xn--";
const PATH_FIX: &str =
    "use whole path segments of at most 256 bytes, as clients send them, such as \"/api/v1\"";
const SERVICES_FIX: &str = "give each service a weight: services = { web = 90, web-next = 10 }";

settings! {
    /// A service's own table has these keys too.
    pub(super) struct PrefixSettings {
        /// The service gets the path without `path_prefix`, and the prefix in `X-Forwarded-Prefix`.
        strip_prefix: bool = switch().or(false),
    }
    by_hand {
        /// Only this part of `hosts` is meant: the path itself, and what is under it.
        path_prefix: shape(json!({ "type": "string", "pattern": "^/" })),
    }
}

settings! {
    struct RouteSettings {
        /// The request has one of these methods.
        methods: Option<Vec<String>> = list(method()),
        /// Requests with the same value of one header or cookie go to the same service.
        affinity: Option<Affinity> = Affinity::setting(),
        /// A client that lacks the cookie of `affinity` is given one, with a random value.
        set_cookie: bool = switch().or(false),
    }
    by_hand {
        /// The request is for one of these hosts. `*.example.com` is a wildcard.
        hosts: Shape::Required(Box::new(texts_shape())),
        /// The request has exactly this path. Use either this or `path_prefix`.
        path: shape(json!({ "type": "string", "pattern": "^/" })),
        /// The request has each of these headers, with exactly this value: `{ X-Canary = "1" }`.
        headers: Shape::Map(Box::new(shape(json!({ "type": "string" })))),
        /// These services share the requests by weight: `{ web = 90, web-next = 10 }`. A weight is from 0 to
        /// 1000000. A service of another application is `"APP/SERVICE"`.
        services: Shape::Required(Box::new(Shape::Map(Box::new(shape(
            json!({ "type": "integer", "minimum": 0, "maximum": MAX_WEIGHT })
        ))))),
    }
}

pub(super) fn keys() -> Vec<Key> {
    let mut keys: Vec<Key> =
        RouteSettings::keys().into_iter().chain(PrefixSettings::keys()).collect();
    let order = ["hosts", "path", "path_prefix", "methods", "headers", "services", "strip_prefix"];
    keys.sort_by_key(|key| order.iter().position(|name| *name == key.name).unwrap_or(order.len()));
    keys
}

/// This is one table of `[[routes]]`.
pub(super) struct DeclaredRoute<'a> {
    /// This is the route without a host.
    pub route: Route,
    pub hosts: Vec<(String, Position<'a>)>,
    pub services: Vec<Named<'a>>,
}

impl<'a> DeclaredRoute<'a> {
    /// Returns nothing if the table has a mistake. A service's short name is one of `app`.
    pub fn read(table: &Table<'a>, app: &str, origin: Origin) -> Option<Self> {
        let errors_before = table.error_count();
        let RouteSettings { methods, affinity, set_cookie } =
            RouteSettings::read(Some(table), &Overrides::default());
        if let Some(entry) = RouteSettings::methods(table).filter(Entry::is_empty) {
            entry.refuse("lists no method", "remove it to match every method");
        }
        if set_cookie
            && !matches!(affinity, Some(Affinity::Cookie(_)))
            && let Some(entry) = RouteSettings::set_cookie(table)
        {
            entry.refuse("has no cookie to set", "name one: affinity = { cookie = \"side\" }");
        }
        let weights = read_weights(table, app);
        let route = Route {
            methods: BTreeSet::from_iter(methods.unwrap_or_default()).into_iter().collect(),
            headers: read_headers(table),
            services: weights.iter().map(|(named, weight)| (named.id.clone(), *weight)).collect(),
            affinity,
            set_cookie,
            origin: Some(origin),
            ..read_path(table)
        };
        let hosts = read_hosts(table);
        table.finish();
        let services = weights.into_iter().map(|(named, _)| named).collect();
        (table.error_count() == errors_before).then_some(Self { route, hosts, services })
    }
}

/// Returns a route without a host, which has the table's `path_prefix` and `strip_prefix`.
pub(super) fn read_prefix(table: &Table<'_>) -> Route {
    let PrefixSettings { strip_prefix } = PrefixSettings::read(Some(table), &Overrides::default());
    let entry = PrefixSettings::path_prefix(table);
    let path = entry.as_ref().and_then(|entry| entry.parsed(parse_path, PATH_FIX));
    let prefix = path.unwrap_or_default().trim_end_matches('/');
    let has_no_prefix = entry.is_none() || path == Some("/");
    if let Some(entry) =
        PrefixSettings::strip_prefix(table).filter(|_| strip_prefix && has_no_prefix)
    {
        entry
            .refuse("has no prefix to strip", "add a `path_prefix` other than \"/\", or remove it");
    }
    Route {
        prefix: prefix.into(),
        strip_prefix: strip_prefix && !prefix.is_empty(),
        ..Route::default()
    }
}

/// Returns a host in the form that routes have.
pub(super) fn read_host(text: &str, position: &Position<'_>) -> Option<String> {
    let (wildcard, name) = text.split_at(if text.starts_with("*.") { 2 } else { 0 });
    match host::normalize(name) {
        Some(name) => Some(format!("{wildcard}{name}")),
        None => position.error("not a valid host name", HOST_FIX),
    }
}

fn read_hosts<'a>(table: &Table<'a>) -> Vec<(String, Position<'a>)> {
    let entry = RouteSettings::hosts(table).filter(|entry| !entry.is_empty());
    let entry =
        entry.or_else(|| table.missing("hosts", "list them: hosts = [\"shop.example.com\"]"));
    let items = entry.and_then(|entry| entry.items()).unwrap_or_default();
    let mut seen = BTreeSet::new();
    let hosts = items
        .iter()
        .filter_map(|item| Some((read_host(item.text()?, item)?, Position::clone(item))));
    hosts.filter(|(host, _)| seen.insert(host.clone())).collect()
}

fn read_path(table: &Table<'_>) -> Route {
    let by_prefix = read_prefix(table);
    let Some(entry) = RouteSettings::path(table) else { return by_prefix };
    if PrefixSettings::path_prefix(table).is_some() {
        entry.refuse("cannot be combined with `path_prefix`", "keep one of the two");
    }
    let path = entry.parsed(parse_path, PATH_FIX).unwrap_or_default();
    Route { prefix: path.into(), is_exact: true, ..Route::default() }
}

/// Takes a path that has no query, wildcard, dot segment or doubled slash.
fn parse_path(text: &str) -> Option<&str> {
    let segments = text.strip_suffix('/').unwrap_or(text);
    let is_segment = |segment: &str| {
        comparable(format!("/{segment}").as_bytes()) != b"/"
            && segment.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte))
    };
    (text.starts_with('/')
        && segments.len() <= MAX_PREFIX_BYTES
        && segments.split('/').skip(1).all(is_segment))
    .then_some(text)
}

fn read_headers(table: &Table<'_>) -> BTreeMap<String, String> {
    let mut headers = BTreeMap::new();
    let Some(listed) = RouteSettings::headers(table).and_then(|entry| entry.table()) else {
        return headers;
    };
    // No request can have a value with white space around it, since that is not part of a header's value.
    let is_value = |text: &&str| {
        text.len() <= MAX_HEADER_VALUE_BYTES
            && text.trim_ascii() == *text
            && !text.contains(char::is_control)
    };
    let fix = "use one line of at most 4096 bytes, without spaces around it";
    for (name, entry) in listed.entries() {
        if http::HeaderName::try_from(name).is_err() {
            entry.refuse("not a header's name", "give the name alone, without spaces or a colon");
        } else if let Some(value) = entry.parsed(|text| Some(text).filter(is_value), fix)
            && headers.insert(name.to_ascii_lowercase(), value.into()).is_some()
        {
            entry.refuse(
                "is also there in another case",
                "keep one; write two routes for two values",
            );
        }
    }
    if headers.len() > MOST_HEADERS {
        listed.refuse(format!("has more than {MOST_HEADERS} headers"), "match on fewer");
    }
    headers
}

fn read_weights<'a>(table: &Table<'a>, app: &str) -> Vec<(Named<'a>, u32)> {
    let listed = match RouteSettings::services(table).filter(|entry| !entry.is_empty()) {
        Some(entry) if entry.raw().is_table() => entry.table(),
        Some(entry) => entry.error("expected a table", SERVICES_FIX),
        None => table.missing("services", SERVICES_FIX),
    };
    let Some(listed) = listed else { return Vec::new() };
    if listed.entries().count() > MOST_SERVICES {
        listed.refuse(format!("has more than {MOST_SERVICES} services"), "remove some");
        return Vec::new();
    }
    let errors_before = table.error_count();
    let mut weights: Vec<(Named<'a>, u32)> = Vec::new();
    for (name, entry) in listed.entries() {
        let (Some(named), Some(weight)) =
            (Named::new(name, &entry, app), entry.number(0..=MAX_WEIGHT))
        else {
            continue;
        };
        if weights.iter().any(|(other, _)| other.id == named.id) {
            entry.refuse(format!("{} is listed twice", named.id), "keep one of its two names");
        }
        weights.push((named, weight));
    }
    if table.error_count() == errors_before && weights.iter().all(|(_, weight)| *weight == 0) {
        let names: Vec<&str> = weights.iter().map(|(named, _)| named.id.as_str()).collect();
        listed.refuse(
            format!(
                "the weights of {} sum to zero, so no service would get the requests",
                names.join(" and ")
            ),
            "give one of them a weight above 0, or remove the route",
        );
    }
    weights
}

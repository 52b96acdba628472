//! This is the part of `[services.NAME.serverless]` that the proxy applies.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::monitor::{Monitor, MonitorSettings};
use super::reader::{Entry, Table};
use super::setting::kinds::{
    ByProfile, Limit, Optional, bytes, custom, positive, real_seconds, seconds, shape, token, whole,
};
use super::setting::{Key, Shape, settings};
use super::{Overrides, Profile};
use crate::name::ServiceId;
use crate::text::{decode, read_limited};

pub(super) const MOST_REQUESTS: u32 = 1_000_000;
const MAX_PAGE_BYTES: u64 = 64 * 1024;

/// A policy says how a service's requests are admitted and forwarded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// This limit applies to each instance.
    pub max_concurrency: u32,
    pub queue_depth: u32,
    /// A request is held for at most this long.
    pub startup_timeout: Duration,
    /// This time runs from forwarding to the end of the response, or to a 101. `None` is no limit.
    pub request_timeout: Option<Duration>,
    /// Nothing of a request or its response may move for this long. `None` is no limit.
    #[serde(default)]
    pub silence_timeout: Option<Duration>,
    /// This many WebSockets and event streams may be open beside the requests. With 0 they are requests.
    #[serde(default)]
    pub max_streams: u32,
    /// This replaces the installation's limit.
    pub max_body_bytes: Option<u64>,
    /// An idle connection to an instance may be used again for this long.
    pub upstream_idle: Duration,
    pub affinity: Option<Affinity>,
    /// These are the monitor rules up to the first that has a method or a network.
    pub monitors: Vec<Monitor>,
    /// These are the rest. They travel apart, because a proxy that ignored those conditions would take every request for
    /// a monitor's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_monitors: Vec<Monitor>,
    pub waiting_page: Option<WaitingPage>,
    /// This service answers while no instance can be had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<ServiceId>,
}

/// This names the part of a request whose value chooses its instance, or its service on a route.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Affinity {
    Header(String),
    Cookie(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitingPage {
    BuiltIn,
    Own { path: std::path::PathBuf, html: String },
}

settings! {
    /// `[pools]` has these keys too.
    pub(super) struct HoldSettings {
        /// This many requests may wait beyond `max_concurrency` times the ceiling, and with 0 none. With a
        /// queue, requests also wait for room that another service has.
        queue_depth: ByProfile<u32> = whole(0..=MOST_REQUESTS).or_by_profile(0, 2048),
        /// A request is held for at most this long.
        startup_timeout_seconds: ByProfile<Duration> =
            seconds(3600).or_by_profile(Duration::from_secs(60), Duration::from_secs(120)),
        /// An idle connection to an instance is reused for this long, and with 0 never. Keep it below the
        /// program's own limit, so that the program never closes a connection just as a request is sent
        /// on it. Gunicorn's is 2 s, and Node's and uvicorn's 5 s.
        upstream_idle_seconds: Duration = real_seconds(3600.0).or(Duration::from_secs(1)),
    }
}

settings! {
    struct PolicySettings {
        /// An instance has at most this many requests in flight.
        max_concurrency: ByProfile<u32> = positive(MOST_REQUESTS).or_by_profile(16, 100),
        /// A request may take this long, from forwarding to the end of the response, or to the 101 of a
        /// WebSocket or other upgrade.
        request_timeout_seconds: ByProfile<Limit<Duration>> =
            seconds(86_400).or_unlimited().or_by_profile(Limit::At(Duration::from_secs(60)), Limit::Lifted),
        /// A request is cut when nothing of it or of its response has moved for this long.
        silence_timeout_seconds: ByProfile<Limit<Duration>> =
            seconds(86_400).or_unlimited().or_by_profile(Limit::Lifted, Limit::At(Duration::from_secs(600))),
        /// This many WebSockets and event streams may be open, without using the slots of requests and
        /// without their time limits. With 0 each counts as a request.
        max_streams: ByProfile<u32> = whole(0..=MOST_REQUESTS).or_by_profile(0, 2048),
        /// A request's body may be this large. By default the installation's limit applies, and under the
        /// `app` profile only one that is set.
        max_body_bytes: Option<Limit<u64>> = bytes().or_unlimited(),
        /// Browsers are shown a page while the service wakes: Rouse's own with `true`, or else this HTML file.
        waiting_page: Option<WaitingPage> =
            custom(shape(json!({ "type": ["boolean", "string"] })), WaitingPage::read).showing(&false),
        /// Requests with the same value of one header or cookie go to the same instance.
        affinity: Option<Affinity> = Affinity::setting(),
        /// A request that meets every condition of one of these rules neither wakes the service nor keeps it awake.
        monitors: Option<Vec<Monitor>> =
            custom(Shape::List(Box::new(Shape::Table(MonitorSettings::keys()))), Monitor::read_all),
    }
}

settings! {
    struct AffinitySettings {
        /// This header's value tells clients apart.
        header: Option<String> = token(),
        /// This cookie's value does instead.
        cookie: Option<String> = token(),
    }
}

pub(super) fn keys() -> Vec<Key> {
    PolicySettings::keys().into_iter().chain(HoldSettings::keys()).collect()
}

/// Reports the keys whose values are wrong in themselves.
pub(super) fn check_values(table: &Table<'_>) {
    Policy::read(Some(table), Profile::Function);
}

impl Default for Policy {
    fn default() -> Self {
        Self::read(None, Profile::Function)
    }
}

impl Policy {
    /// Returns how many requests may be in flight or held when `ceiling` instances are allowed.
    /// With none, a request still gets in to ask for room.
    pub fn most_requests(&self, ceiling: u32) -> u32 {
        self.max_concurrency.saturating_mul(ceiling.max(1)).saturating_add(self.queue_depth)
    }

    /// Returns the monitor rules, in the order of their file.
    pub fn monitor_rules(&self) -> impl Iterator<Item = &Monitor> {
        self.monitors.iter().chain(&self.later_monitors)
    }

    pub(super) fn read(table: Option<&Table<'_>>, profile: Profile) -> Self {
        let settings = PolicySettings::read(table, &Overrides::default());
        let hold = HoldSettings::read(table, &Overrides::default());
        let mut monitors = settings.monitors.unwrap_or_default();
        let is_later = |rule: &Monitor| !rule.methods.is_empty() || !rule.networks.is_empty();
        let later_monitors =
            monitors.split_off(monitors.iter().position(is_later).unwrap_or(monitors.len()));
        Self {
            max_concurrency: settings.max_concurrency.under(profile),
            queue_depth: hold.queue_depth.under(profile),
            startup_timeout: hold.startup_timeout_seconds.under(profile),
            request_timeout: settings.request_timeout_seconds.under(profile).into_option(),
            silence_timeout: settings.silence_timeout_seconds.under(profile).into_option(),
            max_streams: settings.max_streams.under(profile),
            max_body_bytes: settings
                .max_body_bytes
                .map(|limit| limit.into_option().unwrap_or(u64::MAX)),
            upstream_idle: hold.upstream_idle_seconds,
            affinity: settings.affinity,
            monitors,
            later_monitors,
            waiting_page: settings.waiting_page,
            fallback: None,
        }
    }

    pub(super) fn with_hold(hold: HoldSettings, profile: Profile) -> Self {
        Self {
            queue_depth: hold.queue_depth.under(profile),
            startup_timeout: hold.startup_timeout_seconds.under(profile),
            upstream_idle: hold.upstream_idle_seconds,
            ..Self::default()
        }
    }
}

impl Affinity {
    pub(super) fn setting() -> Optional<Self> {
        custom(Shape::Table(AffinitySettings::keys()), Self::read)
    }

    fn read(entry: &Entry<'_>) -> Option<Self> {
        let fix = "write { header = \"X-User\" } or { cookie = \"session\" }";
        if !entry.raw().is_table() {
            return entry.error("expected a table", fix);
        }
        let table = entry.table()?;
        let AffinitySettings { header, cookie } =
            AffinitySettings::read(Some(&table), &Overrides::default());
        table.finish();
        if AffinitySettings::header(&table).is_some() == AffinitySettings::cookie(&table).is_some()
        {
            return entry.error("needs exactly one of header and cookie", fix);
        }
        header.map(|name| Self::Header(name.to_ascii_lowercase())).or(cookie.map(Self::Cookie))
    }
}

impl WaitingPage {
    fn read(entry: &Entry<'_>) -> Option<Self> {
        if let Some(is_on) = entry.raw().as_bool() {
            return is_on.then_some(Self::BuiltIn);
        }
        let path = entry.path()?;
        entry.note_dependency(&path);
        let fix = "name a UTF-8 HTML file of at most 64 KiB, or write true for Rouse's own page";
        match read_limited(&path, MAX_PAGE_BYTES) {
            Ok(bytes) if bytes.len() as u64 > MAX_PAGE_BYTES => {
                entry.error("the page is too large", fix)
            }
            Ok(bytes) => match decode(&bytes) {
                Ok(html) => Some(Self::Own { path, html }),
                Err(_) => entry.error("the page is not Unicode text", fix),
            },
            Err(cause) => entry.error(format!("cannot read {}: {cause}", path.display()), fix),
        }
    }
}

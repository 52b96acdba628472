//! This decides who is asking, as far as a service's policy cares: it decides what a sleeping
//! service does.

use http::Method;
use rouse_shared::config::{Affinity, Monitor, Policy};

use crate::message::RequestHead;

/// The waiting page sends this header to learn when the service is ready.
const WAITING: &str = "x-rouse-waiting";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caller<'a> {
    /// A client wakes the service, and is held until it is served.
    Client,
    /// A monitor does not count, and gets the rule's answer unless an instance is free.
    Monitor(&'a Monitor),
    /// A browser wakes the service, and gets the waiting page if that takes a while.
    Browser,
    /// The waiting page is held like a client, but is then answered by the gateway, not forwarded.
    WaitingPage,
}

impl<'a> Caller<'a> {
    pub fn of(request: &RequestHead, policy: &'a Policy) -> Self {
        let has_page = policy.waiting_page.is_some() && request.method == Method::GET;
        match policy.monitors.iter().find(|rule| matches(rule, request)) {
            Some(rule) => Self::Monitor(rule),
            None if has_page && request.fields.value(WAITING).is_some() => Self::WaitingPage,
            None if has_page && is_navigation(request) => Self::Browser,
            None => Self::Client,
        }
    }
}

fn matches(rule: &Monitor, request: &RequestHead) -> bool {
    let is_path = |wanted: &String| match wanted.strip_suffix('*') {
        Some(start) => request.path().starts_with(start.as_bytes()),
        None => request.path() == wanted.as_bytes(),
    };
    rule.path.as_ref().is_none_or(is_path)
        && rule.user_agent.as_ref().is_none_or(|part| {
            request.fields.values("user-agent").any(|agent| contains(agent, part))
        })
        && rule.header.as_ref().is_none_or(|(name, wanted)| {
            request
                .fields
                .values(name)
                .any(|value| wanted.as_ref().is_none_or(|wanted| value == wanted.as_bytes()))
        })
}

/// Browsers say so outright only to HTTPS and localhost. Elsewhere, only a navigation asks for HTML.
fn is_navigation(request: &RequestHead) -> bool {
    match request.fields.value("sec-fetch-mode") {
        Some(mode) => mode == b"navigate",
        None => request.fields.value("accept").is_some_and(|accept| contains(accept, "text/html")),
    }
}

fn contains(text: &[u8], part: &str) -> bool {
    text.windows(part.len().max(1)).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
}

/// Returns the value that chooses the request's instance, if it has one.
pub fn affinity_key<'h>(request: &'h RequestHead, affinity: &Affinity) -> Option<&'h [u8]> {
    match affinity {
        Affinity::Header(name) => request.fields.values(name).next(),
        Affinity::Cookie(name) => request
            .fields
            .values("cookie")
            .flat_map(|line| line.split(|&byte| byte == b';'))
            .find_map(|cookie| {
                cookie.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
            }),
    }
}

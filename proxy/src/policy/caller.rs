//! This decides who is asking, as far as a service's policy cares: it decides what a sleeping
//! service does.

use http::Method;
use rouse_shared::config::{Monitor, Policy};
use rouse_shared::route::Request;

use super::{Peer, forwarding};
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
    pub fn of(request: &RequestHead, policy: &'a Policy, peer: &Peer) -> Self {
        let has_page = policy.waiting_page.is_some() && request.method == Method::GET;
        match policy.monitor_rules().find(|rule| matches(rule, request, peer)) {
            Some(rule) => Self::Monitor(rule),
            None if has_page && request.fields.value(WAITING).is_some() => Self::WaitingPage,
            None if has_page && is_navigation(request) => Self::Browser,
            None => Self::Client,
        }
    }
}

fn matches(rule: &Monitor, request: &RequestHead, peer: &Peer) -> bool {
    let is_path = |wanted: &String| match (wanted.strip_prefix('*'), wanted.strip_suffix('*')) {
        (Some(end), _) => request.path().ends_with(end.as_bytes()),
        (None, Some(start)) => request.path().starts_with(start.as_bytes()),
        (None, None) => request.path() == wanted.as_bytes(),
    };
    let is_agent =
        |part: &String| request.fields.values("user-agent").any(|agent| contains(agent, part));
    let is_header = |(name, wanted): &(String, Option<String>)| match wanted {
        Some(wanted) => request.has_header(name, wanted),
        None => request.fields.value(name).is_some(),
    };
    let is_in_networks = || {
        let client = forwarding::client_address(&request.fields, peer);
        client.is_some_and(|client| rule.networks.iter().any(|network| network.contains(&client)))
    };
    rule.path.as_ref().is_none_or(is_path)
        && (rule.methods.is_empty()
            || rule.methods.iter().any(|own| own == request.method.as_str()))
        && rule.user_agent.as_ref().is_none_or(is_agent)
        && rule.header.as_ref().is_none_or(is_header)
        && (rule.networks.is_empty() || is_in_networks())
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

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
    let is_in_networks = || {
        let client = forwarding::client_address(&request.fields, peer);
        client.is_some_and(|client| rule.networks.iter().any(|network| network.contains(&client)))
    };
    rule.matches_head(request) && (rule.networks.is_empty() || is_in_networks())
}

/// Browsers say so outright only to HTTPS and localhost. Elsewhere, only a navigation asks for HTML.
fn is_navigation(request: &RequestHead) -> bool {
    match request.fields.value("sec-fetch-mode") {
        Some(mode) => mode == b"navigate",
        None => request.header_mentions("accept", "text/html"),
    }
}

//! These are the values that several tables have. Each parser's error says what would be valid.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::setting::kinds::{Optional, text};
use crate::name::{is_dns_label, is_label_value, is_object_name};

pub(super) const COUNTS: RangeInclusive<u32> = 1..=1_000_000;
pub(super) const SECONDS: RangeInclusive<u32> = 1..=86_400;

pub(super) fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let fix = "use an IP address and a port, such as 127.0.0.1:8082";
    let (host, port) = text.rsplit_once(':').ok_or(fix)?;
    let host = match host.to_ascii_lowercase().as_str() {
        "" => "0.0.0.0",
        "localhost" => "127.0.0.1",
        _ => host,
    };
    format!("{host}:{port}").parse().map_err(|_| fix)
}

pub(super) fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

pub(super) fn network(text: &str) -> Result<IpNet, &'static str> {
    let single = || text.parse::<IpAddr>().ok().map(IpNet::from);
    let network = text.parse::<IpNet>().ok().map(|network| network.trunc());
    network.or_else(single).ok_or("use an address or a network, such as 10.0.0.10 or 10.0.0.0/24")
}

/// Methods are case-sensitive, but every one in use is in capitals.
pub(super) fn method() -> Optional<String> {
    text("METHOD", |text| match http::Method::try_from(text.to_ascii_uppercase().as_str()) {
        Ok(method) if text.len() <= 32 && text != "*" => Ok(method.to_string()),
        _ => Err("name one method, such as \"GET\""),
    })
}

pub(super) fn namespace(text: &str) -> Result<String, &'static str> {
    accept(text, is_dns_label, "use a namespace's name: lower-case letters, digits and hyphens")
}

/// Takes a selector as `kubectl --selector` does. One with no terms is refused, since it would match everything.
pub(super) fn label_selector(text: &str) -> Result<String, &'static str> {
    let is_word = |word: &str| {
        let (prefix, name) = word.split_once('/').unwrap_or(("none", word));
        is_object_name(prefix) && is_label_value(name)
    };
    let is_selector = |text: &str| {
        let mut words = text.split([',', '=', '!', '(', ')', ' ']).filter(|word| !word.is_empty());
        words.next().is_some_and(is_word) && words.all(is_word)
    };
    accept(text, is_selector, "use a label selector, such as \"rouse/enabled=true\"")
}

pub(super) fn object_name(text: &str, fix: &'static str) -> Result<String, &'static str> {
    accept(text, is_object_name, fix)
}

/// Applies Docker's rule for the names of containers, networks and volumes.
pub(super) fn docker_name(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    accept(
        text,
        is_name,
        "use a name as Docker lists it: letters, digits, dots, hyphens and underscores",
    )
}

pub(super) fn image(text: &str) -> Result<String, &'static str> {
    let is_image =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    accept(text, is_image, "name an image, without spaces, such as \"ghcr.io/example/api:1\"")
}

pub(super) fn accept<E>(text: &str, is_valid: impl Fn(&str) -> bool, fix: E) -> Result<String, E> {
    if is_valid(text) { Ok(text.into()) } else { Err(fix) }
}

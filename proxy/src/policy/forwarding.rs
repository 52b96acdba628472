//! These are the headers that tell an instance who the client is.

use std::net::{IpAddr, SocketAddr};

use super::{ListenerKind, Peer};
use crate::message::{Fields, is, is_any};

const FORWARDED: &str = "Forwarded";
pub const FORWARDED_FOR: &str = "X-Forwarded-For";
pub const FORWARDED_HOST: &str = "X-Forwarded-Host";
pub const FORWARDED_PROTO: &str = "X-Forwarded-Proto";
pub const FORWARDED_PREFIX: &str = "X-Forwarded-Prefix";
/// A proxy writes this for a client that has no address, as on a Unix socket.
const UNKNOWN: &str = "unknown";
const MAX_CHAIN_ENTRIES: usize = 8;
const MAX_CHAIN_BYTES: usize = 512;

/// Says whether a header claims something about the client.
pub fn describes_client(name: &[u8]) -> bool {
    const PREFIX: &str = "x-forwarded-";
    as_cgi_reads(name).take(PREFIX.len()).eq(PREFIX.bytes())
        || ["forwarded", "x-real-ip"].iter().any(|known| as_cgi_reads(name).eq(known.bytes()))
}

/// CGI and its descendants read `_` as `-`.
fn as_cgi_reads(name: &[u8]) -> impl Iterator<Item = u8> {
    name.iter().map(|byte| if *byte == b'_' { b'-' } else { byte.to_ascii_lowercase() })
}

pub fn rewrite(fields: &mut Fields, peer: &Peer, listener: ListenerKind) {
    if !peer.is_trusted {
        fields.remove_if(describes_client);
    }
    match listener {
        ListenerKind::Pools => fill_in(fields, peer),
        // Applications count the proxies in front of them, and were set up without this one.
        _ if peer.stand_in().is_some() => {}
        ListenerKind::Services | ListenerKind::Redirect(_) => append_peer(fields, peer),
    }
}

/// Applications build links and redirects from this header, so nothing that a client has put there may stay.
pub fn set_prefix(fields: &mut Fields, prefix: &str) {
    fields.remove_if(|name| as_cgi_reads(name).eq(as_cgi_reads(FORWARDED_PREFIX.as_bytes())));
    fields.push(FORWARDED_PREFIX, prefix);
}

/// Says whether the client used TLS, here or as far as a trusted proxy.
#[inline]
pub fn is_secure(fields: &Fields, peer: &Peer) -> bool {
    // Traefik writes `wss` for a WebSocket. Some proxies append, and then the client's comes first.
    let claimed = fields.list(FORWARDED_PROTO).next().filter(|_| peer.is_trusted);
    peer.is_secure || claimed.is_some_and(|proto| is_any(proto, &["https", "wss"]))
}

/// Returns the address that the last of the trusted proxies saw, going back from the peer.
pub fn client_address(fields: &Fields, peer: &Peer) -> Option<IpAddr> {
    let mut chain = plausible_chain(fields);
    let mut client = peer.address;
    while peer.front.trusts(client)
        && let Some(earlier) = chain.pop()
    {
        client = earlier.parse().ok().map(|address: IpAddr| address.to_canonical());
    }
    client
}

fn scheme(is_secure: bool) -> &'static str {
    if is_secure { "https" } else { "http" }
}

fn append_peer(fields: &mut Fields, peer: &Peer) {
    let is_secure = is_secure(fields, peer);
    let mut chain = plausible_chain(fields);
    fields.remove(&[FORWARDED_FOR, FORWARDED_PROTO]);
    if chain.is_empty() {
        fields.push(FORWARDED_FOR, &peer.text);
    } else {
        chain.push(peer.text.clone());
        fields.push(FORWARDED_FOR, chain.join(", "));
    }
    fields.push(FORWARDED_PROTO, scheme(is_secure));
}

/// Returns the part of the incoming chain that can be believed, with addresses alone and no ports.
///
/// Applications count trusted proxies from the right, so no entry may move relative to that end.
/// Text that is no address therefore takes all that is before it along, and `unknown` keeps its
/// place unless it comes first.
#[inline]
fn plausible_chain(fields: &Fields) -> Vec<String> {
    let bytes: usize = fields.values(FORWARDED_FOR).map(<[u8]>::len).sum();
    let mut chain = Vec::new();
    if !(1..=MAX_CHAIN_BYTES).contains(&bytes) {
        return chain;
    }
    for entry in fields.list(FORWARDED_FOR) {
        match parse_address(entry) {
            Some(address) => chain.push(address.to_string()),
            None if is(entry, UNKNOWN) && !chain.is_empty() => chain.push(UNKNOWN.into()),
            None => chain.clear(),
        }
    }
    if chain.len() > MAX_CHAIN_ENTRIES { Vec::new() } else { chain }
}

/// Azure's proxies and IIS add the port, and some put an IPv6 address in brackets.
fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let entry = str::from_utf8(entry).ok()?;
    let bare = entry.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(entry);
    bare.parse().ok().or_else(|| Some(entry.parse::<SocketAddr>().ok()?.ip()))
}

/// What a caller says of the client is passed on, and what it leaves out is filled in, as Skipper does.
fn fill_in(fields: &mut Fields, peer: &Peer) {
    let host = fields.value("host").filter(|host| is_plain_host(host)).map(<[u8]>::to_vec);
    let defaults = [
        (FORWARDED_FOR, Some(peer.text.as_bytes())),
        (FORWARDED_HOST, host.as_deref()),
        (FORWARDED_PROTO, Some(scheme(peer.is_secure).as_bytes())),
    ];
    for (name, value) in defaults {
        if let Some(value) = value.filter(|_| fields.value(name).is_none()) {
            fields.push(name, value);
        }
    }
    if fields.value(FORWARDED).is_none() {
        let forwarded = derive_forwarded(fields);
        fields.push(FORWARDED, forwarded);
    }
}

/// Says in RFC 7239's form what the older headers say. A value that would need an escape is left out.
fn derive_forwarded(fields: &Fields) -> String {
    let node = |entry| match parse_address(entry) {
        Some(IpAddr::V4(address)) => format!("for={address}"),
        Some(IpAddr::V6(address)) => format!("for=\"[{address}]\""),
        None => format!("for={UNKNOWN}"),
    };
    let mut nodes: Vec<String> =
        fields.list(FORWARDED_FOR).take(MAX_CHAIN_BYTES).map(node).collect();
    if nodes.is_empty() {
        nodes.push(node(b""));
    }
    let mut forwarded = nodes.join(", ");
    for (key, name) in [("host", FORWARDED_HOST), ("proto", FORWARDED_PROTO)] {
        if let Some(value) = fields.list(name).next().filter(|value| is_plain_host(value)) {
            let quote = if value.iter().any(|byte| b":[]".contains(byte)) { "\"" } else { "" };
            forwarded += &format!(";{key}={quote}{}{quote}", value.escape_ascii());
        }
    }
    forwarded
}

/// A plain host has no credentials in it, and nothing that would need an escape between quotes.
fn is_plain_host(authority: &[u8]) -> bool {
    !authority.is_empty()
        && authority.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(byte))
}

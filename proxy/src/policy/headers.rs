//! What the gateway changes in the heads that pass through it, on the lane and off it.

use std::net::IpAddr;

use compact_str::CompactString;
use rouse_shared::function;

use crate::listener::ListenerKind;
use crate::policy::context::RequestContext;
use crate::request::{Peer, Request};
use crate::telemetry::trace::{self, Context, Tracer};

pub const REQUEST_ID: &str = "X-Request-Id";
const MAX_ID_BYTES: usize = 128;
const FORWARDED: &str = "Forwarded";
const FORWARDED_PREFIX: &str = "x-forwarded-";
const FORWARDED_FOR: &str = "X-Forwarded-For";
const FORWARDED_HOST: &str = "X-Forwarded-Host";
const FORWARDED_PROTO: &str = "X-Forwarded-Proto";
const SKIPPERS_DURATION: &str = "X-Skipper-Get-Instance-Duration-Ms";
const MAX_FORWARDED_ADDRESSES: usize = 8;
const MAX_FORWARDED_BYTES: usize = 512;
/// Each header of a response is compared with each of these.
const MOST_NOMINATED: usize = 64;

/// They describe one connection, not the message.
const HOP_BY_HOP: [&str; 5] =
    ["connection", "keep-alive", "proxy-connection", "proxy-authenticate", "upgrade"];
const NOT_FOR_INSTANCE: [&str; 5] =
    ["proxy-authorization", "te", "trailer", "http2-settings", "expect"];

/// What a request is known by, in logs and traces on either side of the gateway.
#[derive(Default)]
pub struct RequestIds {
    pub request_id: CompactString,
    /// Without one, the caller's trace headers are passed on as they are.
    pub trace: Option<Box<Context>>,
}

impl RequestIds {
    pub fn of(request: &impl Request, peer: &Peer, tracer: Option<&Tracer>) -> Self {
        let is_plain = |id: &&[u8]| {
            (1..=MAX_ID_BYTES).contains(&id.len())
                && id.iter().all(|it| it.is_ascii_alphanumeric() || b"-_.:=+/@".contains(it))
        };
        let given = request.only_value(REQUEST_ID).filter(|_| peer.is_trusted).filter(is_plain);
        let random = fastrand::u64(..);
        let fresh: [u8; 16] =
            std::array::from_fn(|index| b"0123456789abcdef"[(random >> (4 * index)) as usize & 15]);
        Self {
            request_id: CompactString::from_utf8(given.unwrap_or(&fresh)).unwrap_or_default(),
            trace: tracer
                .and_then(|it| Context::of(request, peer.is_trusted, it.sample_ratio))
                .map(Box::new),
        }
    }

    fn replaces(&self, name: &[u8]) -> bool {
        is(name, REQUEST_ID)
            || self.trace.as_ref().is_some_and(|it| {
                is(name, trace::PARENT) || (it.parent.is_none() && is(name, trace::STATE))
            })
    }
}

pub fn is(name: &[u8], known: &str) -> bool {
    name.eq_ignore_ascii_case(known.as_bytes())
}

/// The items of a list that may be spread over several headers.
pub fn tokens<'a>(values: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = &'a [u8]> {
    values.flat_map(|line| line.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Digits and nothing else.
pub fn number(text: &[u8]) -> Option<u64> {
    let add = |sum: u64, byte: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into())
    };
    text.iter().try_fold(0, add).filter(|_| !text.is_empty())
}

/// With no credentials in it, and nothing that would need an escape between quotes.
pub fn is_plain_host(authority: &[u8]) -> bool {
    !authority.is_empty()
        && authority.iter().all(|it| it.is_ascii_alphanumeric() || b"-_.:[]".contains(it))
}

/// Whether a request's header is left out, or gives way to one that [`forward`] sets.
pub fn stops_in_request(name: &[u8], passage: &RequestContext, peer: &Peer) -> bool {
    let of_door: &[&str] = match passage.door {
        ListenerKind::Services => &[FORWARDED_FOR, FORWARDED_PROTO],
        ListenerKind::Pools => &[function::HEADER],
    };
    HOP_BY_HOP.iter().chain(&NOT_FOR_INSTANCE).chain(of_door).any(|it| is(name, it))
        || passage.tags.replaces(name)
        || (!peer.is_trusted && describes_client(name))
}

/// CGI and its descendants read `_` as `-`.
fn describes_client(name: &[u8]) -> bool {
    let usual =
        || name.iter().map(|byte| if *byte == b'_' { b'-' } else { byte.to_ascii_lowercase() });
    usual().take(FORWARDED_PREFIX.len()).eq(FORWARDED_PREFIX.bytes())
        || ["forwarded", "x-real-ip"].iter().any(|it| usual().eq(it.bytes()))
}

/// Has `add` add each header that tells the instance of the client, with its value in parts.
pub fn forward(
    request: &impl Request,
    RequestContext { door, tags, .. }: &RequestContext,
    peer: &Peer,
    mut add: impl FnMut(&'static str, &[&[u8]]),
) {
    add(REQUEST_ID, &[tags.request_id.as_bytes()]);
    if let Some(context) = &tags.trace {
        add(trace::PARENT, &[context.header().as_bytes()]);
    }
    let address = peer.text.as_bytes();
    let scheme: &[u8] = if peer.is_secure { b"https" } else { b"http" };
    if *door == ListenerKind::Services {
        let claims_https = peer.is_trusted && request.only_value(FORWARDED_PROTO) == Some(b"https");
        let chain = if peer.is_trusted { plausible_chain(request) } else { Vec::new() };
        add(FORWARDED_FOR, &[&chain, address]);
        return add(FORWARDED_PROTO, &[if claims_https { b"https" } else { scheme }]);
    }
    // What a trusted caller says of the client is passed on, and what it leaves out is filled in.
    let mut fill = |name, value: &[&[u8]]| {
        if request.value(name).is_none() {
            add(name, value);
        }
    };
    let host = Some(request.authority()).filter(|it| is_plain_host(it));
    let [open, close]: [&[u8]; 2] =
        if address.contains(&b':') { [b"\"[", b"]\""] } else { [b""; 2] };
    let quote: &[u8] = if host.is_some_and(|it| it.contains(&b':')) { b"\"" } else { b"" };
    let key: &[u8] = if host.is_some() { b";host=" } else { b"" };
    fill(
        FORWARDED,
        &[
            b"for=",
            open,
            address,
            close,
            key,
            quote,
            host.unwrap_or_default(),
            quote,
            b";proto=",
            scheme,
        ],
    );
    fill(FORWARDED_FOR, &[address]);
    host.into_iter().for_each(|host| fill(FORWARDED_HOST, &[host]));
    fill(FORWARDED_PROTO, &[scheme]);
}

/// The incoming chain, each address with a comma after it, if that is short and holds only addresses.
fn plausible_chain(request: &impl Request) -> Vec<u8> {
    let mut chain = Vec::new();
    let length: usize = request.values(FORWARDED_FOR).map(<[u8]>::len).sum();
    if (1..=MAX_FORWARDED_BYTES).contains(&length) {
        for (address, count) in tokens(request.values(FORWARDED_FOR)).zip(1..) {
            if count > MAX_FORWARDED_ADDRESSES
                || !str::from_utf8(address).is_ok_and(|it| it.parse::<IpAddr>().is_ok())
            {
                return Vec::new();
            }
            chain.extend(address.iter().chain(b", "));
        }
    }
    chain
}

/// Which of a response's headers are left out.
pub struct ResponseFilter<'a> {
    door: ListenerKind,
    /// Those that `Connection` declares hop-by-hop, except the ones that frame the body.
    nominated: Vec<&'a [u8]>,
}

impl<'a> ResponseFilter<'a> {
    pub fn new(connection: impl Iterator<Item = &'a [u8]>, door: ListenerKind) -> Self {
        let is_exempt = |token: &[u8]| {
            ["keep-alive", "close", "content-length", "transfer-encoding"]
                .iter()
                .any(|it| is(token, it))
        };
        Self {
            door,
            nominated: tokens(connection)
                .filter(|it| !is_exempt(it))
                .take(MOST_NOMINATED)
                .collect(),
        }
    }

    pub fn stops(&self, name: &[u8]) -> bool {
        HOP_BY_HOP.iter().any(|it| is(name, it))
            || is(name, REQUEST_ID)
            || (self.door == ListenerKind::Pools && is(name, SKIPPERS_DURATION))
            || self.nominated.iter().any(|it| it.eq_ignore_ascii_case(name))
    }
}

/// Has `add` add each header that tells the client its request's id, and how long it was held.
pub fn report(passage: &RequestContext, mut add: impl FnMut(&'static str, &str)) {
    let (held, door) = (passage.held(), passage.door);
    add(REQUEST_ID, &passage.tags.request_id);
    if let Some(held) = held {
        add("Server-Timing", &format!("wake;dur={:.1}", held.as_secs_f64() * 1000.0));
    }
    match (door, held) {
        (ListenerKind::Pools, Some(held)) => add(SKIPPERS_DURATION, &held.as_millis().to_string()),
        (ListenerKind::Pools, None) => add(SKIPPERS_DURATION, "0"),
        (ListenerKind::Services, _) => {}
    }
}

//! This says what the gateway changes in the heads and trailers that pass through it.

use http::{StatusCode, Version};
use rouse_shared::function;

use super::forwarding::{self, FORWARDED_FOR, FORWARDED_HOST, FORWARDED_PROTO};
use super::ids::REQUEST_ID;
use super::{ListenerKind, Peer, RequestContext};
use crate::message::{
    BadResponse, BodyLength, Fields, Malformed, Piece, RequestHead, ResponseHead, is, is_any,
};

const SKIPPERS_DURATION: &str = "X-Skipper-Get-Instance-Duration-Ms";
/// Each header is compared with each that `Connection` names, so there may be only so many.
const MAX_NOMINATED: usize = 64;

/// These describe one connection, not the message.
const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "proxy-authenticate", "te", "upgrade"];
const FRAMING: [&str; 2] = ["content-length", "transfer-encoding"];
/// These are meant for the gateway.
const NOT_FOR_INSTANCE: [&str; 3] = ["proxy-authorization", "http2-settings", "expect"];
/// By naming one of these in `Connection`, a client could have what a proxy in front has said dropped.
const PROTECTED: [&str; 4] = ["host", FORWARDED_FOR, FORWARDED_HOST, FORWARDED_PROTO];

/// Refuses a request that [`rewrite_request`] could not make safe.
pub(super) fn check_request(request: &RequestHead) -> Result<(), Malformed> {
    let mut nominated = request.fields.list("connection").enumerate();
    if nominated.any(|(index, name)| index >= MAX_NOMINATED || is_any(name, &PROTECTED)) {
        return Err(Malformed::ConnectionHeader);
    }
    Ok(())
}

/// Turns the head that a client sent into the one that an instance gets.
pub(super) fn rewrite_request(request: &mut RequestHead, context: &RequestContext, peer: &Peer) {
    if request.version == Version::HTTP_11 && request.fields.value("upgrade").is_some() {
        let protocols: Vec<&[u8]> =
            request.fields.list("upgrade").filter(|protocol| !is_h2c(protocol)).collect();
        request.upgrade = (!protocols.is_empty()).then(|| protocols.join(&b", "[..]));
    }
    // HTTP/2 can send trailers after a body of a stated length, but HTTP/1 only after chunks.
    if request.version == Version::HTTP_2
        && !request.body.is_empty()
        && request.fields.value("trailer").is_some()
    {
        request.body = BodyLength::Unknown;
    }
    remove_hop_by_hop(&mut request.fields);
    remove_those_for_gateway(&mut request.fields, context);
    context.ids.add_to(&mut request.fields);
    forwarding::rewrite(&mut request.fields, peer, context.listener);
}

fn remove_those_for_gateway(fields: &mut Fields, context: &RequestContext) {
    fields.remove(&FRAMING);
    fields.remove(&NOT_FOR_INSTANCE);
    context.ids.remove_replaced(fields);
    if context.listener == ListenerKind::Pools {
        fields.remove(&[function::HEADER]);
    }
}

/// Over a tunnel of HTTP/2, a client could send requests that no rule or limit of the gateway's sees.
fn is_h2c(protocol: &[u8]) -> bool {
    protocol.get(..3).is_some_and(|start| is(start, "h2c"))
        && protocol.get(3).is_none_or(|next| !next.is_ascii_alphanumeric())
}

/// Turns the head that an instance sent into the one that the client gets.
pub fn rewrite_response(
    response: &mut ResponseHead,
    request: &RequestHead,
    context: &RequestContext,
) -> Result<(), BadResponse> {
    let fields = &mut response.fields;
    let mut upgrade = None;
    if response.status == StatusCode::SWITCHING_PROTOCOLS {
        if request.upgrade.is_none() || fields.list("upgrade").any(is_h2c) {
            return Err(BadResponse("a switch of protocols that was not asked for"));
        }
        upgrade = Some(fields.list("upgrade").collect::<Vec<_>>().join(&b", "[..]));
    }
    remove_hop_by_hop(fields);
    fields.remove(&[REQUEST_ID, "date"]);
    if context.listener == ListenerKind::Pools {
        fields.remove(&[SKIPPERS_DURATION]);
    }
    if let Some(protocol) = upgrade {
        fields.push("Connection", "Upgrade");
        fields.push("Upgrade", protocol);
    }
    if !response.has_body(&request.method) {
        response.fields.remove(&["transfer-encoding"]);
    }
    if request.version != Version::HTTP_11 && response.fields.value("transfer-encoding").is_some() {
        return Err(BadResponse("a transfer coding that only HTTP/1.1 can carry"));
    }
    if !response.is_interim() {
        add_report(&mut response.fields, context);
    }
    Ok(())
}

/// Tells the client its request's id and how long that was held, and gives it the cookie that keeps it on its side.
fn add_report(fields: &mut Fields, context: &RequestContext) {
    fields.push(REQUEST_ID, &context.ids.request_id);
    if let Some(cookie) = context.set_cookie() {
        fields.push("Set-Cookie", cookie);
    }
    let held = context.held();
    if let Some(held) = held {
        fields.push("Server-Timing", format!("wake;dur={:.1}", held.as_secs_f64() * 1000.0));
    }
    if context.listener == ListenerKind::Pools {
        fields.push(SKIPPERS_DURATION, held.unwrap_or_default().as_millis().to_string());
    }
}

/// Some servers merge trailers into the headers, so a trailer may not say what a header could not.
/// A proxy in front checks only the headers, so no trailer may describe the client either.
pub fn filter_trailers(piece: &mut Piece, context: &RequestContext) {
    if let Some(trailers) = &mut piece.trailers {
        trailers.remove(&HOP_BY_HOP);
        trailers.remove(&["host", "trailer"]);
        trailers.remove_if(forwarding::describes_client);
        remove_those_for_gateway(trailers, context);
    }
}

/// Removes the standard hop-by-hop headers, and those that `Connection` declares to be such.
fn remove_hop_by_hop(fields: &mut Fields) {
    if fields.values("connection").all(|value| is_any(value, &["keep-alive", "close"])) {
        return fields.remove(&HOP_BY_HOP);
    }
    let nominated: Vec<Vec<u8>> = fields
        .list("connection")
        .filter(|name| !is(name, "close") && !is_any(name, &HOP_BY_HOP) && !is_any(name, &FRAMING))
        .take(MAX_NOMINATED)
        .map(<[u8]>::to_vec)
        .collect();
    fields.remove(&HOP_BY_HOP);
    for unwanted in nominated {
        fields.remove_if(|name| name.eq_ignore_ascii_case(&unwanted));
    }
}

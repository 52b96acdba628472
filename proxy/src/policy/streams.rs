//! This tells streams from requests. A stream is a tunnel, such as a WebSocket, or an event stream that a
//! client has subscribed to. It has no end of its own, and its client connects again if it is closed.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::{Method, StatusCode};

use super::Gateway;
use crate::admission::StreamPermit;
use crate::clock;
use crate::message::{RequestHead, ResponseHead};

const EVENTS: &[u8] = b"text/event-stream";

/// A gateway that is shutting down learns from this whether anything is still worth waiting for.
#[derive(Default)]
pub struct OpenStreams {
    /// This many streams hold a request's permit, because they have none of their own. TCP connections are among them.
    among_requests: AtomicU32,
    last_message: AtomicU64,
}

pub(super) struct OpenStream {
    gateway: &'static Gateway,
    permit: Option<StreamPermit>,
}

/// Says whether a request is likely to become a stream.
pub(super) fn is_asked_for(request: &RequestHead) -> bool {
    request.method == Method::GET
        && (request.fields.value("upgrade").is_some() || is_events(request.fields.value("accept")))
}

/// Events in answer to a POST are one response that comes in pieces, as a language model's does. That is
/// work, and so keeps its slot.
pub(super) fn begins_with(response: &ResponseHead, request: &RequestHead) -> bool {
    response.status == StatusCode::SWITCHING_PROTOCOLS
        || (response.length.is_none()
            && request.method == Method::GET
            && request.body.is_empty()
            && is_events(response.fields.value("content-type")))
}

fn is_events(media_type: Option<&[u8]>) -> bool {
    let start = media_type.and_then(|media_type| media_type.get(..EVENTS.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(EVENTS))
}

/// Says whether what was read of a tunnel is exactly one WebSocket ping or pong (RFC 6455, 5.5). Frames are
/// not followed, so a ping that arrives with something else counts as a message.
pub fn is_ping(bytes: &[u8]) -> bool {
    let [0x89 | 0x8a, second, rest @ ..] = bytes else { return false };
    let mask_bytes = if second & 0x80 == 0 { 0 } else { 4 };
    rest.len() == usize::from(second & 0x7f) + mask_bytes
}

/// Says whether a piece of an event stream has only comments, which servers send to keep it open.
pub fn is_comment(bytes: &[u8]) -> bool {
    let mut lines = bytes.split(|byte| matches!(byte, b'\n' | b'\r'));
    lines.all(|line| line.is_empty() || line.starts_with(b":"))
}

impl OpenStreams {
    pub(super) fn are_all_of(&self, requests: u32) -> bool {
        self.among_requests.load(Relaxed) >= requests
    }

    pub(super) fn have_been_silent_for(&self, silence: Duration) -> bool {
        let silent_micros = clock::now().saturating_sub(self.last_message.load(Relaxed));
        Duration::from_micros(silent_micros) >= silence
    }
}

impl OpenStream {
    pub fn new(gateway: &'static Gateway, permit: Option<StreamPermit>) -> Self {
        gateway.open_streams.among_requests.fetch_add(u32::from(permit.is_none()), Relaxed);
        Self { gateway, permit }
    }

    pub fn has_own_permit(&self) -> bool {
        self.permit.is_some()
    }

    pub fn note_message(&self) {
        if let Some(permit) = &self.permit {
            permit.note_message();
        }
        if self.gateway.is_draining() {
            self.gateway.open_streams.last_message.store(clock::now(), Relaxed);
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.gateway
            .open_streams
            .among_requests
            .fetch_sub(u32::from(self.permit.is_none()), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pings_and_comments_count_as_silence() {
        assert!(is_ping(b"\x89\x00") && is_ping(b"\x8a\x82maskhi") && is_ping(b"\x89\x02hi"));
        assert!(!is_ping(b"\x81\x02hi") && !is_ping(b"\x89\x00\x81\x02hi") && !is_ping(b"\x89"));
        assert!(is_comment(b": ping\r\n\r\n") && is_comment(b"\n"));
        assert!(!is_comment(b": ping\n\ndata: 1\n\n"));
    }
}

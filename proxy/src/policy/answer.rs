//! These are the responses that the gateway makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use http::StatusCode;
use rouse_shared::config::{Monitor, WaitingPage};
use rouse_shared::host;

use super::Refusal;
use super::RequestContext;
use super::ids::REQUEST_ID;
use crate::admission::Service;
use crate::message::{Malformed, RequestHead, ResponseHead};

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub reason: &'static str,
    /// The other answers are ones that the service's settings ask for.
    pub refusal: Option<Refusal>,
    content_type: Cow<'static, str>,
    body: Bytes,
    location: Option<Box<[u8]>>,
}

impl From<Refusal> for Answer {
    fn from(refusal: Refusal) -> Self {
        let (status, reason, text) = refusal.describe();
        Self { refusal: Some(refusal), ..Self::new(status, reason, PLAIN_TEXT, text) }
    }
}

impl Answer {
    fn new(
        status: u16,
        reason: &'static str,
        content_type: impl Into<Cow<'static, str>>,
        body: impl Into<Bytes>,
    ) -> Self {
        let content_type = content_type.into();
        Self { status, reason, refusal: None, content_type, body: body.into(), location: None }
    }

    /// Returns a refusal, with as much as a caller is told of the service's own trouble.
    pub fn refusing(service: &Service, refusal: impl Into<Refusal>) -> Self {
        let refusal = refusal.into();
        let mut answer = Self::from(refusal);
        if refusal == Refusal::DependencyFailed
            && let Some(name) = &service.view().snapshot.dependency
        {
            let text = format!(
                "The service depends on {name}, which is not available; `rouse status` says why.\n"
            );
            answer.body = text.into();
        }
        answer
    }

    /// Returns the answer as one line, for a protocol that has no status.
    pub fn summary(&self) -> String {
        format!("{}: {}", self.reason, String::from_utf8_lossy(&self.body).trim_end())
    }

    pub fn for_monitor(rule: &Monitor) -> Self {
        let body =
            if matches!(rule.status, 204 | 304) { Bytes::new() } else { rule.body.clone().into() };
        Self::new(rule.status, "asleep", rule.content_type.clone(), body)
    }

    /// The page is a 503, so that no cache or crawler takes it for the page that was asked for.
    pub fn waiting_page(page: &WaitingPage) -> Self {
        let html = match page {
            WaitingPage::BuiltIn => include_str!("../../pages/waiting.html"),
            WaitingPage::Own { html, .. } => html,
        };
        let body = format!(
            "{html}<noscript><meta http-equiv=\"refresh\" content=\"2\"></noscript>\n<script type=\"module\">\n{}</script>\n",
            include_str!("../../pages/reload.mjs"),
        );
        Self::new(503, "waking", "text/html; charset=utf-8", body)
    }

    /// This answers `GET /healthz` on the pool listener.
    pub fn healthy() -> Self {
        Self::new(200, "healthy", PLAIN_TEXT, "ok\n")
    }

    /// This is what the waiting page waits for.
    pub fn awake() -> Self {
        Self::new(204, "awake", "", "")
    }

    /// Sends the client to the same URL under HTTPS. A 308 keeps the method and the body.
    pub fn redirect(request: &RequestHead, https_port: u16) -> Self {
        let Some(host) = host::of_authority(request.authority()) else {
            return Refusal::Malformed(Malformed::Host).into();
        };
        let port = if https_port == 443 { String::new() } else { format!(":{https_port}") };
        let target = if request.target == b"*" { b"/" } else { &request.target[..] };
        let location = [format!("https://{host}{port}").as_bytes(), target].concat();
        Self {
            location: Some(location.into()),
            ..Self::new(308, "redirect", PLAIN_TEXT, "Use HTTPS.\n")
        }
    }

    pub fn into_response(self, context: &RequestContext) -> (ResponseHead, Bytes) {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        let mut head = ResponseHead::of_status(status);
        if !context.ids.request_id.is_empty() {
            head.fields.push(REQUEST_ID, &context.ids.request_id);
        }
        head.fields.push("X-Rouse-Reason", self.reason);
        head.fields.push("Cache-Control", "no-store");
        if let Some(location) = &self.location {
            head.fields.push("Location", location);
        }
        // The waiting page must come back to the side that it has woken.
        if let Some(cookie) = context.set_cookie() {
            head.fields.push("Set-Cookie", cookie);
        }
        if matches!(self.status, 429 | 503) {
            head.fields.push("Retry-After", "5");
        }
        if !matches!(self.status, 204 | 304) {
            head.fields.push("Content-Type", &*self.content_type);
            head.length = Some(self.body.len() as u64);
        }
        (head, self.body)
    }
}

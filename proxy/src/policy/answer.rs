//! These are the responses that the gateway makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use http::StatusCode;
use rouse_shared::config::{Monitor, WaitingPage};

use super::Refusal;
use super::RequestContext;
use super::ids::REQUEST_ID;
use crate::admission::Service;
use crate::message::ResponseHead;

#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub reason: &'static str,
    /// The other answers are ones that the service's settings ask for.
    pub refusal: Option<Refusal>,
    content_type: Cow<'static, str>,
    body: Bytes,
}

impl From<Refusal> for Answer {
    fn from(refusal: Refusal) -> Self {
        let (status, reason, text) = refusal.describe();
        let content_type = "text/plain; charset=utf-8".into();
        Self {
            status,
            reason,
            refusal: Some(refusal),
            content_type,
            body: Bytes::from_static(text.as_bytes()),
        }
    }
}

impl Answer {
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
        let content_type = rule.content_type.clone().into();
        Self { status: rule.status, reason: "asleep", refusal: None, content_type, body }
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
        Self {
            status: 503,
            reason: "waking",
            refusal: None,
            content_type: "text/html; charset=utf-8".into(),
            body: body.into(),
        }
    }

    /// This answers `GET /healthz` on the pool listener.
    pub fn healthy() -> Self {
        let content_type = "text/plain; charset=utf-8".into();
        let body = Bytes::from_static(b"ok\n");
        Self { status: 200, reason: "healthy", refusal: None, content_type, body }
    }

    /// This is what the waiting page waits for.
    pub fn awake() -> Self {
        Self {
            status: 204,
            reason: "awake",
            refusal: None,
            content_type: "".into(),
            body: Bytes::new(),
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

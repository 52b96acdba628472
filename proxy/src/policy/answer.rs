//! The responses that the gateway makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use pingora::http::ResponseHeader;
use rouse_shared::config::{Monitor, WaitingPage};

use crate::policy::headers::REQUEST_ID;
use crate::policy::refusal::Refusal;

#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub reason: &'static str,
    /// The other answers are ones that the service's settings ask for.
    pub refusal: Option<Refusal>,
    content_type: Cow<'static, str>,
    pub body: Bytes,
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
    pub fn for_monitor(rule: &Monitor) -> Self {
        let body =
            if matches!(rule.status, 204 | 304) { Bytes::new() } else { rule.body.clone().into() };
        let content_type = rule.content_type.clone().into();
        Self { status: rule.status, reason: "asleep", refusal: None, content_type, body }
    }

    /// A 503, so that no cache or crawler takes it for the page that was asked for.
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

    /// For `GET /healthz` on the pool listener.
    pub fn healthy() -> Self {
        let (content_type, body) =
            ("text/plain; charset=utf-8".into(), Bytes::from_static(b"ok\n"));
        Self { status: 200, reason: "healthy", refusal: None, content_type, body }
    }

    /// What the waiting page is waiting for.
    pub fn awake() -> Self {
        Self {
            status: 204,
            reason: "awake",
            refusal: None,
            content_type: "".into(),
            body: Bytes::new(),
        }
    }

    /// Has `add` add each header.
    pub fn fields(&self, request_id: &str, mut add: impl FnMut(&'static str, &str)) {
        if !request_id.is_empty() {
            add(REQUEST_ID, request_id);
        }
        add("X-Rouse-Reason", self.reason);
        add("Cache-Control", "no-store");
        if matches!(self.status, 429 | 503) {
            add("Retry-After", "5");
        }
        if !matches!(self.status, 204 | 304) {
            add("Content-Type", &self.content_type);
            add("Content-Length", &self.body.len().to_string());
        }
    }

    pub fn into_response(self, request_id: &str) -> pingora::Result<(ResponseHeader, Bytes)> {
        let (mut head, mut outcome) = (ResponseHeader::build(self.status, Some(7))?, Ok(()));
        self.fields(request_id, |name, value| {
            head.append_header(name, value).err().into_iter().for_each(|it| outcome = Err(it))
        });
        outcome.map(|()| (head, self.body))
    }
}

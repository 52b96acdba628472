//! This sends spans to an OTLP/HTTP receiver. No request waits for it: what cannot be sent is
//! counted as lost.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::percent_decode_str;
use prometheus::IntCounter;
use rouse_shared::config::Tracing;
use rouse_shared::tls;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tracing::warn;

use super::spans::attributes;

/// This is read here, and not with the settings, because it may hold a credential.
const HEADERS_VARIABLE: &str = "OTEL_EXPORTER_OTLP_HEADERS";
/// The backlog and the batch are both counted in requests.
const BACKLOG: usize = 2048;
const BATCH: usize = 256;
const GATHERING: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(5);
const MOST_ANSWER_BYTES: usize = 64 * 1024;

pub struct Tracer {
    pub sample_ratio: f64,
    messages: mpsc::Sender<Message>,
    lost: IntCounter,
}

enum Message {
    Spans(Vec<Value>),
    /// The sender is dropped once everything before it has been sent.
    Flush(#[expect(dead_code, reason = "dropping it is the answer")] oneshot::Sender<()>),
}

struct Exporter {
    settings: Tracing,
    headers: HeaderMap,
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    lost: IntCounter,
}

impl Tracer {
    pub fn start(settings: &Tracing, lost: IntCounter) -> io::Result<Self> {
        let builder = HttpsConnectorBuilder::new();
        // A machine need not have any certificates for a receiver without TLS.
        let builder = if settings.url.starts_with("https") {
            builder.with_provider_and_native_roots(tls::provider())?
        } else {
            let config = ClientConfig::builder_with_provider(tls::provider())
                .with_safe_default_protocol_versions();
            builder.with_tls_config(
                config
                    .map_err(io::Error::other)?
                    .with_root_certificates(RootCertStore::empty())
                    .with_no_client_auth(),
            )
        };
        let client = Client::builder(TokioExecutor::new())
            .build(builder.https_or_http().enable_http1().build());
        let headers = headers(&std::env::var(HEADERS_VARIABLE).unwrap_or_default());
        let headers = headers.ok_or_else(|| {
            io::Error::other(format!(
                "{HEADERS_VARIABLE} is malformed; write name=value,name=value"
            ))
        })?;
        let (messages, inbox) = mpsc::channel(BACKLOG);
        tokio::spawn(
            Exporter { settings: settings.clone(), headers, client, lost: lost.clone() }.run(inbox),
        );
        Ok(Self { sample_ratio: settings.sample_ratio, messages, lost })
    }

    pub fn send(&self, spans: impl FnOnce() -> Vec<Value>) {
        match self.messages.try_reserve() {
            Ok(place) => place.send(Message::Spans(spans())),
            Err(_) => self.lost.inc(),
        }
    }

    /// Waits, but not for ever, until everything so far is sent.
    pub async fn flush(&self) {
        let (done, sent) = oneshot::channel();
        if self.messages.try_send(Message::Flush(done)).is_ok() {
            let _ = timeout(TIMEOUT, sent).await;
        }
    }
}

impl Exporter {
    async fn run(self, mut inbox: mpsc::Receiver<Message>) {
        let mut batch = Vec::new();
        let mut complaint = None;
        while inbox.recv_many(&mut batch, BATCH).await > 0 {
            let requests = Vec::from_iter(batch.iter().filter_map(|message| {
                if let Message::Spans(spans) = message { Some(spans) } else { None }
            }));
            if !requests.is_empty() {
                let outcome = timeout(TIMEOUT, self.post(&requests))
                    .await
                    .unwrap_or_else(|late| Err(late.into()));
                let cause = outcome.err().map(|error| {
                    error.source().map_or_else(|| error.to_string(), ToString::to_string)
                });
                if let Some(cause) = &cause {
                    self.lost.inc_by(requests.len() as u64);
                    if complaint.as_ref() != Some(cause) {
                        warn!(
                            cause,
                            "cannot export spans; tracing.endpoint must be an OTLP/HTTP receiver, usually on port 4318"
                        );
                    }
                }
                complaint = cause;
            }
            batch.clear();
            if inbox.len() < BATCH {
                sleep(GATHERING).await;
            }
        }
    }

    async fn post(&self, requests: &[&Vec<Value>]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let resource = json!({ "service.name": self.settings.service_name, "service.version": env!("CARGO_PKG_VERSION") });
        let scope = json!({ "scope": { "name": "rouse" }, "spans": Vec::from_iter(requests.iter().copied().flatten()) });
        let body = json!({ "resourceSpans": [{ "resource": { "attributes": attributes(resource) }, "scopeSpans": [scope] }] });
        let mut request = Request::post(&self.settings.url)
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body.to_string()))?;
        request.headers_mut().extend(self.headers.clone());
        let (head, answer) = self.client.request(request).await?.into_parts();
        Limited::new(answer, MOST_ANSWER_BYTES).collect().await?;
        if head.status.is_success() {
            Ok(())
        } else {
            Err(format!("it answers {}", head.status).into())
        }
    }
}

fn headers(text: &str) -> Option<HeaderMap> {
    let header = |pair: &str| -> Option<(HeaderName, HeaderValue)> {
        let (name, value) = pair.split_once('=')?;
        Some((
            name.trim().parse().ok()?,
            percent_decode_str(value.trim()).decode_utf8().ok()?.parse().ok()?,
        ))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect()
}

//! This is one request's spans, in OTLP's JSON encoding.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::Context;
use crate::telemetry::access_log::LogLine;

const INTERNAL: u8 = 1;
const SERVER: u8 = 2;
const CLIENT: u8 = 3;
const ERROR: u8 = 2;
/// Only these methods name spans. Any other would let a client make up the names.
const METHODS: [&str; 8] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE"];

pub struct Trace {
    pub context: Context,
    /// The request's hold began with no instance.
    pub has_woken: bool,
    /// This says how long after its arrival the request got a slot, and where.
    pub forwarded: Option<(Duration, SocketAddr)>,
}

impl Trace {
    pub fn new(context: Context) -> Self {
        Self { context, has_woken: false, forwarded: None }
    }

    /// Returns the spans of a request that ends now.
    pub fn spans(
        &self,
        line: &LogLine<'_>,
        duration: Duration,
        held: Option<Duration>,
    ) -> Vec<Value> {
        let Context { trace, parent, span: forward } = self.context;
        let began = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(duration);
        let span = |name: &str,
                    kind: u8,
                    id: u64,
                    parent: Option<u64>,
                    [from, to]: [Duration; 2],
                    more: Value| {
            json!({
                "traceId": format!("{trace:032x}"),
                "spanId": format!("{id:016x}"),
                "parentSpanId": parent.map_or(String::new(), |id| format!("{id:016x}")),
                "name": name,
                "kind": kind,
                "startTimeUnixNano": (began + from).as_nanos().to_string(),
                "endTimeUnixNano": (began + to).as_nanos().to_string(),
                "attributes": attributes(more),
                "status": if kind != INTERNAL && line.status >= 500 { json!({ "code": ERROR }) } else { json!({}) },
            })
        };
        let [request, hold, wake] = [(); 3].map(|()| fastrand::u64(1..));
        let method = METHODS.into_iter().find(|known| *known == line.summary.method);
        let about = json!({
            "http.request.method": method.unwrap_or("_OTHER"),
            "http.response.status_code": line.status,
            "url.path": line.summary.path,
            "client.address": line.summary.client,
            "rouse.service": line.service,
            "rouse.reason": line.reason,
            "rouse.request_id": line.request_id,
        });
        let name =
            [method.unwrap_or("HTTP")].into_iter().chain(line.label).collect::<Vec<_>>().join(" ");
        let mut spans =
            vec![span(&name, SERVER, request, parent, [Duration::ZERO, duration], about)];
        if let Some(held) = held {
            spans.push(span(
                "hold",
                INTERNAL,
                hold,
                Some(request),
                [Duration::ZERO, held],
                Value::Null,
            ));
            if self.has_woken {
                let attributes = json!({ "rouse.service": line.service });
                spans.push(span(
                    "wake",
                    INTERNAL,
                    wake,
                    Some(hold),
                    [Duration::ZERO, held],
                    attributes,
                ));
            }
        }
        if let Some((after, address)) = self.forwarded {
            let instance = json!({ "server.address": address.ip(), "server.port": address.port() });
            spans.push(span(
                "forward",
                CLIENT,
                forward,
                Some(request),
                [after, duration],
                instance,
            ));
        }
        spans
    }
}

/// Encodes an object of texts and whole numbers. Nulls are left out.
pub fn attributes(object: Value) -> Vec<Value> {
    let typed = |(key, value): (&String, &Value)| match value {
        Value::String(text) => Some(json!({ "key": key, "value": { "stringValue": text } })),
        Value::Number(number) => {
            Some(json!({ "key": key, "value": { "intValue": number.to_string() } }))
        }
        _ => None,
    };
    object.as_object().into_iter().flatten().filter_map(typed).collect()
}

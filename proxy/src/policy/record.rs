//! The account of one request, which ends up in the metrics, and wherever else it is wanted, exactly once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rouse_shared::link::Served;

use crate::admission::Service;
use crate::policy::answer::Answer;
use crate::policy::gateway::Gateway;
use crate::policy::headers::RequestIds;
use crate::request::{Peer, Request};
use crate::telemetry::access_log::{LogLine, RequestSummary};
use crate::telemetry::trace::Trace;

/// nginx's status for a client that left before any answer.
const CLIENT_LEFT: u16 = 499;
const MOST_RECENT_CHARACTERS: usize = 200;

pub struct RequestRecord {
    pub began: Instant,
    pub service: Option<Arc<Service>>,
    /// Filled in only if something besides the metrics wants the request.
    summary: Option<Box<RequestSummary>>,
    is_recent: bool,
    pub trace: Option<Box<Trace>>,
    /// The status that an instance answered with.
    pub status: Option<u16>,
    pub bytes: u64,
    pub held: Option<Duration>,
}

impl RequestRecord {
    pub fn begin() -> Self {
        let (service, summary, is_recent, trace, status, bytes, held) = Default::default();
        Self { began: Instant::now(), service, summary, is_recent, trace, status, bytes, held }
    }

    /// Once it has been routed, or could not be.
    pub fn describe(
        &mut self,
        request: &impl Request,
        peer: &Peer,
        tags: &RequestIds,
        gateway: &Gateway,
    ) {
        self.is_recent = self.service.as_ref().is_some_and(|it| gateway.recent.wants(it));
        self.trace = tags.trace.as_deref().map(|it| Box::new(Trace::new(*it)));
        if self.is_recent || self.trace.is_some() || gateway.access_log.is_some() {
            self.summary = Some(Box::new(RequestSummary::new(
                peer.address,
                request.method(),
                request.authority(),
                request.path(),
            )));
        }
    }

    /// With a status, the gateway's own answer is why the response was cut.
    pub fn record(self, answer: Option<&Answer>, request_id: &str, gateway: &Gateway) {
        let duration = self.began.elapsed();
        let status = self.status.or(answer.map(|it| it.status)).unwrap_or(CLIENT_LEFT);
        let metrics = self.service.as_ref().map_or(&gateway.unrouted, |service| &*service.metrics);
        metrics.record(status, answer.and_then(|it| it.refusal), duration);
        if self.summary.is_none() && gateway.access_log.is_none() {
            return;
        }
        let (now, id) = (Timestamp::now(), self.service.as_ref().map(|it| &it.id));
        let milliseconds = |duration: Duration| duration.as_micros() as f64 / 1000.0;
        let line = LogLine {
            time: format!("{now:.3}"),
            service: id.map(|it| it.as_str()),
            label: id.map(|it| it.label()),
            request_id,
            trace_id: self.trace.as_ref().map(|it| format!("{:032x}", it.context.trace)),
            summary: self.summary.map(|summary| *summary).unwrap_or_default(),
            status,
            reason: answer.map(|it| it.reason),
            bytes: self.bytes,
            duration_ms: milliseconds(duration),
            held_ms: self.held.map(milliseconds),
        };
        if let Some(log) = &gateway.access_log {
            log.write(&line);
        }
        if let Some((tracer, trace)) = gateway.tracer.as_ref().zip(self.trace) {
            tracer.send(|| trace.spans(&line, duration, self.held));
        }
        if let Some(id) = id.filter(|_| self.is_recent) {
            let short = |text: &str| text.chars().take(MOST_RECENT_CHARACTERS).collect();
            let (method, path, reason) = (
                short(&line.summary.method),
                short(&line.summary.path),
                line.reason.map(String::from),
            );
            let LogLine { duration_ms, held_ms, .. } = line;
            gateway.recent.add(
                id.clone(),
                Served {
                    at: now.as_millisecond(),
                    method,
                    path,
                    status,
                    reason,
                    duration_ms,
                    held_ms,
                },
            );
        }
    }
}

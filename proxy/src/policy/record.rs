//! This is the record of one request, which ends up in the metrics, and wherever else it is wanted,
//! exactly once.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rouse_shared::link::Served;

use super::Answer;
use super::Gateway;
use super::ids::RequestIds;
use crate::admission::{Permit, Service};
use crate::telemetry::access_log::{LogLine, RequestSummary};
use crate::telemetry::trace::Trace;

/// This is nginx's status for a client that left before any answer.
const CLIENT_LEFT: u16 = 499;
const MOST_RECENT_CHARACTERS: usize = 200;

pub struct RequestRecord {
    began: Instant,
    service: Option<Arc<Service>>,
    /// This is filled in only if something besides the metrics wants the request.
    summary: Option<Box<RequestSummary>>,
    is_recent: bool,
    trace: Option<Box<Trace>>,
    /// An instance answered with this status.
    pub status: Option<u16>,
    pub bytes: u64,
    pub held: Option<Duration>,
}

impl RequestRecord {
    pub fn begin() -> Self {
        Self {
            began: Instant::now(),
            service: None,
            summary: None,
            is_recent: false,
            trace: None,
            status: None,
            bytes: 0,
            held: None,
        }
    }

    /// Notes what was asked, once the request has been routed or could not be.
    pub fn describe(
        &mut self,
        service: Option<Arc<Service>>,
        summary: impl FnOnce() -> RequestSummary,
        ids: &RequestIds,
        gateway: &Gateway,
    ) {
        self.is_recent = service
            .as_ref()
            .is_some_and(|service| gateway.recent.wants(Arc::as_ptr(service).addr()));
        self.service = service;
        self.trace = ids.trace.as_deref().map(|context| Box::new(Trace::new(*context)));
        if self.is_recent || self.trace.is_some() || gateway.access_log.is_some() {
            self.summary = Some(Box::new(summary()));
        }
    }

    pub fn service(&self) -> Option<&Arc<Service>> {
        self.service.as_ref()
    }

    /// The request has gone to another service, and counts as that one's.
    pub fn move_to(&mut self, service: &Arc<Service>) {
        self.service = Some(service.clone());
    }

    pub fn note_hold(&mut self, permit: &Permit) {
        self.held = permit.held();
        if let Some(trace) = &mut self.trace {
            trace.has_woken = permit.has_woken();
        }
    }

    pub fn note_forwarding(&mut self, instance: SocketAddr) {
        if let Some(trace) = &mut self.trace {
            trace.forwarded = Some((self.began.elapsed(), instance));
        }
    }

    /// If the instance had given a status, the gateway's own answer is why the response was cut.
    pub fn finish(self, answer: Option<&Answer>, request_id: &str, gateway: &Gateway) {
        let duration = self.began.elapsed();
        let status = self.status.or(answer.map(|answer| answer.status)).unwrap_or(CLIENT_LEFT);
        let metrics = self.service.as_ref().map_or(&gateway.unrouted, |service| &*service.metrics);
        metrics.record(status, duration);
        if let Some(refusal) = answer.and_then(|answer| answer.refusal) {
            gateway.count_refusal(self.service.as_deref(), refusal);
        }
        if self.summary.is_none() && gateway.access_log.is_none() {
            return;
        }
        let now = Timestamp::now();
        let id = self.service.as_ref().map(|service| &service.id);
        let milliseconds = |duration: Duration| duration.as_micros() as f64 / 1000.0;
        let line = LogLine {
            time: format!("{now:.3}"),
            service: id.map(|id| id.as_str()),
            label: id.map(|id| id.label()),
            request_id,
            trace_id: self.trace.as_ref().map(|trace| format!("{:032x}", trace.context.trace)),
            summary: self.summary.map(|summary| *summary).unwrap_or_default(),
            status,
            reason: answer.map(|answer| answer.reason),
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
            let method = short(&line.summary.method);
            let path = short(&line.summary.path);
            let reason = line.reason.map(String::from);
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

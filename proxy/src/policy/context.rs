//! This is one request's way through the gateway, whoever forwards it: routed, admitted, held and
//! counted.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use tokio::time::Instant;

use super::functions::Functions;
use super::hold::Admitted;
use super::ids::RequestIds;
use super::record::RequestRecord;
use super::rerouting::Rerouting;
use super::streams::{self, OpenStream};
use super::{Answer, Gateway, ListenerKind, Peer, Refusal, forwarding, headers, reserved};
use crate::admission::{Service, Slot, StreamPermit};
use crate::message::{Malformed, RequestHead, ResponseHead};
use crate::telemetry::access_log::RequestSummary;

/// This limits how often a request is offered that instances turn away unprocessed, and to how many
/// instances a function's request is offered. A service's goes on trying to connect until its
/// deadline.
const MAX_ATTEMPTS: u8 = 6;
/// An instance that turns a request away may only be retiring one connection. It is asked this often in a row.
const ATTEMPTS_IN_A_ROW: u8 = 2;

/// Dropping the context, at whatever point, settles the request.
pub struct RequestContext {
    pub gateway: &'static Gateway,
    pub(super) listener: ListenerKind,
    pub(super) ids: RequestIds,
    /// The record is taken when the request is settled.
    record: Option<RequestRecord>,
    slot: Option<Slot>,
    admitted: Option<Admitted>,
    rerouting: Rerouting,
    stream: Option<OpenStream>,
    failed_connections: u8,
    unprocessed_attempts: u8,
}

impl RequestContext {
    pub fn new(gateway: &'static Gateway, listener: ListenerKind) -> Self {
        Self {
            gateway,
            listener,
            ids: RequestIds::default(),
            record: Some(RequestRecord::begin()),
            slot: None,
            admitted: None,
            rerouting: Rerouting::default(),
            stream: None,
            failed_connections: 0,
            unprocessed_attempts: 0,
        }
    }

    /// Routes and admits a request, and rewrites its head for the instance. The error is what to answer instead.
    pub fn admit(&mut self, request: &mut RequestHead, peer: &Arc<Peer>) -> Result<(), Answer> {
        self.ids = RequestIds::of(&request.fields, peer, self.gateway.tracer.as_ref());
        let mut service = None;
        let admitted = self.route(request, peer, &mut service);
        if let Some(record) = &mut self.record {
            let summary = || {
                let path = self.rerouting.effects.sent_path.as_deref().unwrap_or(request.path());
                RequestSummary::new(
                    peer.address,
                    request.method.as_str(),
                    request.authority(),
                    path,
                )
            };
            record.describe(service, summary, &self.ids, self.gateway);
        }
        match admitted {
            Ok(admitted) => self.admitted = Some(admitted),
            Err(answer) => self.reroute(answer, request)?,
        }
        headers::rewrite_request(request, self, peer);
        self.rerouting.effects.announce_prefix(request);
        Ok(())
    }

    /// Admits a request of which nothing has been sent to another service, if one steps in for this answer. The error is
    /// the same answer.
    pub fn reroute(&mut self, answer: Answer, request: &mut RequestHead) -> Result<(), Answer> {
        let refusal = answer.refusal.filter(|refusal| Rerouting::may_follow(*refusal));
        let Some((refusal, record)) = refusal.zip(self.record.as_mut()) else { return Err(answer) };
        // The old permit goes first, or a full gateway would have no room for the new one.
        self.admitted = None;
        let elsewhere = |service| self.rerouting.admit(self.gateway, request, service, refusal);
        let admitted = record.service().and_then(elsewhere).ok_or(answer)?;
        record.move_to(admitted.permit.service());
        self.admitted = Some(admitted);
        Ok(())
    }

    /// Sets `service` as soon as that is known, so that a refusal is counted against it.
    fn route(
        &mut self,
        request: &mut RequestHead,
        peer: &Arc<Peer>,
        service: &mut Option<Arc<Service>>,
    ) -> Result<Admitted, Answer> {
        headers::check_request(request).map_err(Refusal::Malformed)?;
        let gateway = self.gateway;
        match (self.listener, &gateway.functions) {
            (ListenerKind::Pools, Some(functions)) => {
                return self.route_function(functions, request, peer, service);
            }
            (ListenerKind::Redirect(port), _) if !forwarding::is_secure(&request.fields, peer) => {
                return Err(Answer::redirect(request, port));
            }
            _ => self.rerouting.peer = Some(peer.clone()),
        }
        let service = service.insert(match &peer.own_port {
            Some(port) => gateway.service(&port.service).ok_or(Refusal::UnknownHost)?,
            None => gateway.route(request, peer, &mut self.rerouting.effects)?,
        });
        if peer.own_port.is_some() && !peer.may_use_port_of(service) {
            return Err(Refusal::NetworkNotAllowed.into());
        }
        let admitted = Admitted::new(gateway, service, request, peer);
        admitted.map_err(|refusal| Admitted::turn_down(service, request, peer, refusal))
    }

    fn route_function(
        &self,
        functions: &Functions,
        request: &RequestHead,
        peer: &Peer,
        service: &mut Option<Arc<Service>>,
    ) -> Result<Admitted, Answer> {
        let gateway = self.gateway;
        let path = request.path();
        let described = functions.describe(request).map_err(|refusal| match refusal {
            Refusal::BadFunction(_) if request.method == Method::GET && path == b"/healthz" => {
                Answer::healthy()
            }
            Refusal::UnknownPool if !gateway.is_synced() => Refusal::NoSnapshot.into(),
            refusal => refusal.into(),
        })?;
        if reserved::could_mean(path, &functions.settings.assign_path) {
            return Err(Refusal::ReservedPath.into());
        }
        let admit = |found: &Arc<Service>| {
            Admitted::new(gateway, service.insert(found.clone()), request, peer)
        };
        Ok(functions.enter(&described, admit)?)
    }

    /// Waits until the request has a slot. The error is what to answer instead, and nothing means that the client has left.
    pub async fn hold(
        &mut self,
        client_disconnect: impl Future<Output = ()>,
    ) -> Option<Result<(), Answer>> {
        let (admitted, record) = self.admitted.as_mut().zip(self.record.as_mut())?;
        let outcome = match self.slot.take().or_else(|| admitted.ready_slot()) {
            Some(slot) => Ok(slot),
            None => {
                // The wait is boxed, so that the many requests which never wait need no room for it.
                let outcome = tokio::select! {
                    biased;
                    outcome = Box::pin(admitted.wait()) => Some(outcome),
                    () = client_disconnect => None,
                };
                record.note_hold(&admitted.permit);
                outcome?
            }
        };
        Some(outcome.and_then(|slot| {
            record.note_forwarding(slot.endpoint().address);
            // The address may be another tenant's by now.
            if self.listener == ListenerKind::Pools
                && self.gateway.peer_proxies.may_be_left_behind()
            {
                return Err(Refusal::CutOff.into());
            }
            self.slot = Some(slot);
            Ok(())
        }))
    }

    pub fn slot(&self) -> Option<&Slot> {
        self.slot.as_ref()
    }

    /// Returns the cookie with which the response is to keep its client on this side of its route.
    pub(super) fn set_cookie(&self) -> Option<&str> {
        self.rerouting.effects.set_cookie.as_deref()
    }

    pub fn is_first_attempt(&self) -> bool {
        self.failed_connections == 0 && self.unprocessed_attempts == 0
    }

    /// Returns how long the request waited for its slot, if it had to.
    pub fn held(&self) -> Option<Duration> {
        self.record.as_ref()?.held
    }

    pub fn max_body_bytes(&self) -> u64 {
        self.admitted.as_ref().map_or(0, |admitted| admitted.max_body_bytes)
    }

    pub fn request_timeout(&self) -> Option<Duration> {
        self.slot.as_ref()?.view().snapshot.policy.request_timeout
    }

    pub fn silence_timeout(&self) -> Option<Duration> {
        self.slot.as_ref()?.view().snapshot.policy.silence_timeout
    }

    /// Nothing has been delivered, so the request may go on waiting. The error is why it does not.
    pub fn connect_failed(&mut self, was_refused: bool) -> Result<(), Refusal> {
        if let Some((slot, admitted)) = self.slot.take().zip(self.admitted.as_mut())
            && !admitted.permit.connect_failed(slot, was_refused)
        {
            return Err(Refusal::UpstreamFailed);
        }
        self.failed_connections = self.failed_connections.saturating_add(1);
        if self.listener == ListenerKind::Pools && self.failed_connections >= MAX_ATTEMPTS {
            return Err(Refusal::UpstreamFailed);
        }
        let deadline = self.admitted.as_ref().map(|admitted| admitted.permit.hold_deadline());
        deadline
            .filter(|deadline| Instant::now() < *deadline)
            .map(drop)
            .ok_or(Refusal::StartTimeout)
    }

    /// The instance has said that it did not process the request, so that may be sent again
    /// (RFC 9113, 8.7). The error is why it is not.
    pub fn left_unprocessed(&mut self) -> Result<(), Refusal> {
        self.unprocessed_attempts += 1;
        if self.unprocessed_attempts >= MAX_ATTEMPTS {
            return Err(Refusal::NotProcessed);
        }
        if self.unprocessed_attempts >= ATTEMPTS_IN_A_ROW
            && let Some(slot) = self.slot.take()
        {
            slot.unreachable(false);
        }
        Ok(())
    }

    /// Logs why forwarding failed. The cause is a fixed text, since an error's own may quote a head.
    pub fn upstream_failed(&self, cause: &'static str) -> Refusal {
        if let Some(admitted) = &self.admitted {
            tracing::debug!(service = %admitted.permit.service().id, cause, "forwarding failed");
        }
        Refusal::UpstreamFailed
    }

    /// Notes the status of the instance's response.
    pub fn note_status(&mut self, status: StatusCode) {
        if let Some(record) = &mut self.record {
            record.status = Some(status.as_u16());
        }
        if let Some(slot) = &self.slot {
            slot.note_outcome(!status.is_server_error());
        }
    }

    /// Notes the instance's response. If that begins a stream, the request's permit and slot are traded for
    /// a stream's place. Where none is to be had, the stream goes on as a request.
    pub fn note_response(&mut self, response: &ResponseHead, request: &RequestHead) {
        self.note_status(response.status);
        if streams::begins_with(response, request)
            && let Some((admitted, slot)) = self.admitted.as_ref().zip(self.slot.as_ref())
        {
            let permit = StreamPermit::take(&admitted.permit, slot, &self.gateway.limits());
            if permit.is_some() {
                self.slot = None;
                self.admitted = None;
            }
            self.stream = Some(OpenStream::new(self.gateway, permit));
        }
    }

    /// Says whether the request has become a stream that is free of a request's limits.
    pub fn has_stream_permit(&self) -> bool {
        self.stream.as_ref().is_some_and(OpenStream::has_own_permit)
    }

    /// If the request is a stream, notes that it has carried something, unless that `is_heartbeat`.
    pub fn note_message(&self, is_heartbeat: impl FnOnce() -> bool) {
        if let Some(stream) = &self.stream
            && !is_heartbeat()
        {
            stream.note_message();
        }
    }

    pub fn note_response_bytes(&mut self, bytes: usize) {
        if let Some(record) = &mut self.record {
            record.bytes += bytes as u64;
        }
    }

    /// Gives the request's slot and permit back, and records it.
    ///
    /// This comes before a response's last bytes go out: a client that has them may send its next
    /// request at once, on another connection, and must find its place free.
    pub fn settle(&mut self) {
        self.settle_as(None);
    }

    /// Settles a request that the gateway answers itself, or whose response it cuts for this reason.
    pub fn settle_with(&mut self, answer: &Answer) {
        // A client that gives up an upload is told so in case it listens, but it counts as one that left.
        let has_left = self.admitted.is_some()
            && answer.refusal == Some(Refusal::Malformed(Malformed::Truncated));
        if let Some(slot) = &self.slot
            && answer.refusal.is_some_and(Refusal::is_failure_of_instance)
        {
            slot.note_outcome(false);
        }
        self.settle_as(Some(answer).filter(|_| !has_left));
    }

    fn settle_as(&mut self, answer: Option<&Answer>) {
        self.stream = None;
        self.slot = None;
        self.admitted = None;
        if let Some(record) = self.record.take() {
            record.finish(answer, &self.ids.request_id, self.gateway);
        }
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        self.settle();
    }
}

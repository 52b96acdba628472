//! One request's way through the gateway, whoever forwards it: routed, admitted, held and counted.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::admission::{Service, Slot};
use crate::listener::ListenerKind;
use crate::policy::answer::Answer;
use crate::policy::gateway::Gateway;
use crate::policy::headers::RequestIds;
use crate::policy::hold::Admitted;
use crate::policy::record::RequestRecord;
use crate::policy::refusal::Refusal;
use crate::policy::reserved;
use crate::request::{Peer, Request};

/// How many instances a function's request is offered to. A service's goes on until its deadline.
const MOST_ATTEMPTS: u8 = 6;

/// Dropping it, at whatever point, settles its account.
pub struct RequestContext {
    pub gateway: &'static Gateway,
    pub door: ListenerKind,
    pub tags: RequestIds,
    visit: Option<RequestRecord>,
    pub slot: Option<Slot>,
    pub admitted: Option<Admitted>,
    /// What the gateway answers instead, or why it cuts the response.
    pub answer: Option<Answer>,
    failed_connections: u8,
}

impl RequestContext {
    pub fn new(gateway: &'static Gateway, door: ListenerKind) -> Self {
        Self {
            gateway,
            door,
            tags: RequestIds::default(),
            visit: None,
            slot: None,
            admitted: None,
            answer: None,
            failed_connections: 0,
        }
    }

    /// The error is what to answer instead.
    pub fn admit(&mut self, request: &impl Request, peer: &Peer) -> Result<&Admitted, Answer> {
        let mut visit = RequestRecord::begin();
        self.tags = RequestIds::of(request, peer, self.gateway.tracer.as_ref());
        let admitted = self.route(request, &mut visit);
        self.visit.insert(visit).describe(request, peer, &self.tags, self.gateway);
        Ok(self.admitted.insert(admitted?))
    }

    fn route(&self, request: &impl Request, visit: &mut RequestRecord) -> Result<Admitted, Answer> {
        let (gateway, authority, path) = (self.gateway, request.authority(), request.path());
        let Some(functions) =
            gateway.functions.as_ref().filter(|_| self.door == ListenerKind::Pools)
        else {
            let service = visit.service.insert(gateway.route(authority, path)?);
            return Ok(Admitted::new(gateway, service, request)?);
        };
        let described = functions.describe(request).map_err(|refusal| match refusal {
            Refusal::BadFunction(_) if request.method() == "GET" && path == b"/healthz" => {
                Answer::healthy()
            }
            Refusal::UnknownPool if !gateway.is_synced() => Refusal::NoSnapshot.into(),
            refusal => refusal.into(),
        })?;
        if reserved::could_mean(path, &functions.settings.assign_path) {
            return Err(Refusal::ReservedPath.into());
        }
        let admit = |service: &Arc<Service>| {
            Admitted::new(gateway, visit.service.insert(service.clone()), request)
        };
        Ok(functions.enter(&described, admit)?)
    }

    /// A slot, or the answer to give instead; `None` if the client leaves first. The body is not read.
    pub async fn hold(
        &mut self,
        departure: impl Future<Output = ()>,
    ) -> Option<Result<&Slot, Answer>> {
        let admitted = self.admitted.as_mut()?;
        let outcome = match self.slot.take().or_else(|| admitted.ready_slot()) {
            Some(slot) => Ok(slot),
            None => {
                // Boxed, so that the many requests which never wait need no room for it.
                let outcome = tokio::select! {
                    biased;
                    outcome = Box::pin(admitted.wait()) => Some(outcome),
                    () = departure => None,
                };
                if let Some(visit) = &mut self.visit {
                    visit.held = admitted.permit.held();
                    visit
                        .trace
                        .iter_mut()
                        .for_each(|it| it.has_woken = admitted.permit.has_woken());
                }
                outcome?
            }
        };
        if let (Some(RequestRecord { trace: Some(trace), began, .. }), Ok(slot)) =
            (&mut self.visit, &outcome)
        {
            trace.forwarded = Some((began.elapsed(), slot.endpoint().address));
        }
        Some(match outcome {
            // The address may be another tenant's by now.
            Ok(_)
                if self.door == ListenerKind::Pools
                    && self.gateway.peer_proxies.may_be_left_behind() =>
            {
                Err(Refusal::CutOff.into())
            }
            outcome => outcome.map(|slot| &*self.slot.insert(slot)),
        })
    }

    pub fn held(&self) -> Option<Duration> {
        self.visit.as_ref()?.held
    }

    /// Nothing has been delivered, so the request may go on waiting. The error is why it does not.
    pub fn connect_failed(&mut self, was_refused: bool) -> Result<(), Refusal> {
        if let Some(slot) = self.slot.take() {
            slot.unreachable(was_refused);
        }
        self.failed_connections = self.failed_connections.saturating_add(1);
        let in_time =
            self.admitted.as_ref().is_some_and(|it| Instant::now() < it.permit.hold_deadline());
        match self.door {
            ListenerKind::Pools if self.failed_connections >= MOST_ATTEMPTS => {
                Err(Refusal::UpstreamFailed)
            }
            _ => in_time.then_some(()).ok_or(Refusal::StartTimeout),
        }
    }

    /// Only the kind of failure, since an error's text may quote a head.
    pub fn note_failure(&self, cause: &str) {
        if let Some(admitted) = &self.admitted {
            tracing::debug!(service = %admitted.permit.service().id, cause, "forwarding failed");
        }
    }

    /// Of the instance's response.
    pub fn note_status(&mut self, status: u16) {
        self.visit.iter_mut().for_each(|visit| visit.status = Some(status));
    }

    pub fn note_bytes(&mut self, bytes: usize) {
        self.visit.iter_mut().for_each(|visit| visit.bytes += bytes as u64);
    }

    /// To be called before a response's last bytes go out: a client that has them may send its next
    /// request at once, on another connection, and must find its place free.
    pub fn settle(&mut self) {
        self.slot = None;
        self.admitted = None;
        if let Some(visit) = self.visit.take() {
            visit.record(self.answer.as_ref(), &self.tags.request_id, self.gateway);
        }
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        self.settle();
    }
}

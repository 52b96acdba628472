//! These are the guards that a request holds. Every way out of a request drops them, so none can
//! leak.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arc_swap::Guard;
use futures_util::FutureExt;
use rouse_shared::config::Limits;
use rouse_shared::link::{Endpoint, Snapshot};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::GatewayLoad;
use super::instance::Instance;
use super::queue::{AffinityKey, Ticket};
use super::report::ReportTrigger;
use super::service::Service;
use super::usage::Usage;
use super::view::View;
use crate::admission::Rejection;
use crate::clock;
use crate::transport::Http2Destination;

/// An instance is passed over for this long after connecting to it failed.
const REST: Duration = Duration::from_millis(50);
/// A port that readiness does not vouch for is tried this often. It may open late, but it may also never open.
const ATTEMPTS_ON_SIDE_PORT: u8 = 100;

/// A permit is a request's place within the gateway's and the service's limits.
#[must_use]
pub struct Permit {
    pub(super) service: Arc<Service>,
    pub(super) gateway_load: Arc<GatewayLoad>,
    /// The request is in the service's load, and so keeps the service awake.
    pub(super) counts: bool,
    /// With this, it is the permit's use that keeps the service awake, and not that it exists or has ended.
    pub usage: Option<Usage>,
    pub key: AffinityKey,
    pub port_choice: PortChoice,
    failures_on_side_port: u8,
    admitted: Instant,
    ticket: Option<Ticket>,
    held: Option<Duration>,
    has_woken: bool,
}

/// This says how a request is to reach its instance, where that differs from the instance's endpoint.
#[derive(Clone, Copy, Default)]
pub struct PortChoice {
    /// This is a side port: one of the instance's other than that at which it was found ready.
    pub port: Option<u16>,
    pub needs_http2: bool,
}

/// A slot is the right to have one request in flight on one instance.
#[must_use]
pub struct Slot {
    service: Arc<Service>,
    pub(super) instance: Arc<Instance>,
    port_choice: PortChoice,
}

impl Permit {
    pub(super) fn take(
        service: &Arc<Service>,
        snapshot: &Snapshot,
        gateway_load: &Arc<GatewayLoad>,
        limits: &Limits,
        counts: bool,
    ) -> Result<Self, Rejection> {
        let limit = snapshot.policy.most_requests(snapshot.ceiling);
        // Looked at first so that a flood on one full service takes no room from the others.
        let own = service.load.count();
        if counts && own >= limit {
            return Err(Rejection::ServiceBusy);
        }
        if !gateway_load.requests.take(limits.max_requests, limits.reserved_for_others(own)) {
            return Err(Rejection::GatewayBusy);
        }
        let admitted = Instant::now();
        if counts && !service.load.enter(limit, clock::micros(admitted)) {
            gateway_load.requests.give_back();
            return Err(Rejection::ServiceBusy);
        }
        if counts {
            service.request_report(ReportTrigger::Soon);
        }
        Ok(Self {
            service: service.clone(),
            gateway_load: gateway_load.clone(),
            counts,
            usage: None,
            key: None,
            port_choice: PortChoice::default(),
            failures_on_side_port: 0,
            admitted,
            ticket: None,
            held: None,
            has_woken: false,
        })
    }

    pub fn service(&self) -> &Arc<Service> {
        &self.service
    }

    pub fn follow_usage(&mut self, is_within_group: bool) {
        if self.counts && self.usage.is_none() {
            self.usage = Some(Usage::new(self.service.clone(), is_within_group));
        }
    }

    /// Returns how long the request waited for its slot, if it had to.
    pub fn held(&self) -> Option<Duration> {
        self.held
    }

    /// Says whether that wait began with no instance.
    pub fn has_woken(&self) -> bool {
        self.has_woken
    }

    /// Returns when the request has waited as long as it may.
    pub fn hold_deadline(&self) -> Instant {
        self.admitted + self.service.view().snapshot.policy.startup_timeout
    }

    /// Returns a slot, if one is free and nobody is ahead.
    pub fn free_slot(&self) -> Option<Slot> {
        self.service
            .free_slot(self.key.as_deref())
            .map(|slot| slot.with_port_choice(self.port_choice))
    }

    /// Returns a free slot, or the next one in turn. Dropping the future leaves the queue.
    pub async fn slot(&mut self) -> Result<Slot, Rejection> {
        if self.must_pause() {
            tokio::time::sleep(REST).await;
        }
        if let Some(slot) = self.free_slot() {
            return Ok(slot);
        }
        let service = &self.service;
        let waking = service.view().is_cold();
        let mut place = service
            .queue
            .join(*self.ticket.get_or_insert_with(|| service.queue.ticket()), self.key.clone());
        service.serve_queue();
        if let Some(Ok(answer)) = (&mut place.answer).now_or_never() {
            return answer.map(|slot| slot.with_port_choice(self.port_choice));
        }
        self.has_woken |= waking;
        service.ask_for_room();
        let answer = timeout_at(self.hold_deadline(), &mut place.answer).await;
        let held = *self.held.insert(self.admitted.elapsed());
        let slot = answer
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| service.view().rejection_at_deadline())??;
        if waking {
            service.metrics.record_wake(held);
        }
        Ok(slot.with_port_choice(self.port_choice))
    }

    /// Says whether the request has to wait a moment before it takes another slot.
    pub fn must_pause(&self) -> bool {
        self.failures_on_side_port > 0
    }

    /// Gives up a slot on whose instance no connection was made, and says whether the request may try again.
    ///
    /// A side port that refuses says nothing of the instance, so that goes on serving its other ports.
    pub fn connect_failed(&mut self, slot: Slot, was_refused: bool) -> bool {
        if was_refused && self.port_choice.port.is_some() {
            self.failures_on_side_port += 1;
        } else {
            slot.unreachable(was_refused);
        }
        self.failures_on_side_port < ATTEMPTS_ON_SIDE_PORT
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.gateway_load.requests.give_back();
        if !self.counts {
            return;
        }
        let now = clock::now();
        let Service { load, unreported, .. } = &*self.service;
        match &mut self.usage {
            Some(usage) => usage.set_working(false),
            None => unreported.ended.store(now, SeqCst),
        }
        unreported.ended_count.fetch_add(1, SeqCst);
        if load.leave(now) && unreported.owes_all_clear.swap(false, SeqCst) {
            self.service.request_report(ReportTrigger::Now);
        }
    }
}

impl Slot {
    /// `instance` has already counted it.
    pub(super) fn new(service: &Arc<Service>, instance: &Arc<Instance>) -> Self {
        if instance.is_spent() {
            service.request_report(ReportTrigger::Now);
        }
        Self {
            service: service.clone(),
            instance: instance.clone(),
            port_choice: PortChoice::default(),
        }
    }

    fn with_port_choice(mut self, port_choice: PortChoice) -> Self {
        self.port_choice = port_choice;
        self
    }

    pub fn endpoint(&self) -> Endpoint {
        let mut endpoint = self.instance.endpoint;
        if let Some(port) = self.port_choice.port {
            endpoint.address.set_port(port);
            endpoint.http2 = false;
        }
        endpoint.http2 |= self.port_choice.needs_http2;
        endpoint
    }

    /// Notes how the instance has done with the request, by which its release is judged.
    pub fn note_outcome(&self, is_success: bool) {
        self.instance.note_outcome(is_success);
    }

    /// Says whether the instance has left the snapshot, so that the controller waits for this slot.
    pub fn is_retired(&self) -> bool {
        !self.instance.takes_more()
    }

    pub fn view(&self) -> Guard<Arc<View>> {
        self.service.view()
    }

    /// Returns how long a connection to the instance may be idle and still be used again.
    pub fn idle_timeout(&self) -> Duration {
        self.view().snapshot.policy.upstream_idle
    }

    pub fn take_connection(&self) -> Option<TcpStream> {
        self.instance.pool.take(self.endpoint().address.port(), Instant::now())
    }

    /// Leaves a connection to the instance's next request, if it may have one.
    pub fn keep_connection(&self, connection: TcpStream) {
        self.instance.pool.put(connection, self.endpoint().address.port(), self.time_in_pool());
    }

    pub fn http2_destination(&self) -> Http2Destination {
        let pool = self.instance.http2_pool.clone();
        Http2Destination {
            pool,
            address: self.endpoint().address,
            idle_timeout: self.time_in_pool(),
        }
    }

    fn time_in_pool(&self) -> Duration {
        if self.instance.takes_more() { self.idle_timeout() } else { Duration::ZERO }
    }

    /// Gives the slot up because connecting failed. The instance is passed over for a moment, and the
    /// controller is told, which finds out whether it is coming back. On loopback it is told only if
    /// the instance `refused`, since silence there only means a full backlog.
    pub fn unreachable(self, refused: bool) {
        // Whatever listens there next has not been told the tenant, or has been told another.
        if refused && self.service.id.is_function() {
            self.instance.spend();
            return self.service.request_report(ReportTrigger::Now);
        }
        if !self.instance.set_resting(true) {
            return;
        }
        let service = self.service.clone();
        let instance = self.instance.clone();
        let mut unreported = self.service.unreported.refused.lock();
        let is_suspect = refused || !instance.endpoint.address.ip().is_loopback();
        if is_suspect && !unreported.contains(&instance.endpoint.instance) {
            unreported.push(instance.endpoint.instance);
            service.request_report(ReportTrigger::Now);
        }
        tokio::spawn(async move {
            tokio::time::sleep(REST).await;
            instance.set_resting(false);
            service.serve_queue();
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.instance.give_back() {
            self.service.request_report(ReportTrigger::Now);
        }
        self.service.serve_queue();
    }
}

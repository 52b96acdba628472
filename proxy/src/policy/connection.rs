//! This is one TCP connection's way through the gateway. It is admitted, held and counted as one request.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ids::RequestIds;
use super::record::RequestRecord;
use super::streams::OpenStream;
use super::{Answer, Gateway, Peer, Refusal};
use crate::admission::{Permit, Service, Slot};
use crate::clock;
use crate::telemetry::access_log::RequestSummary;

/// A connection that reached an instance is counted under this status, as nginx counts its streams.
const CARRIED: u16 = 200;

/// Dropping the context, at whatever point, settles the connection.
pub struct ConnectionContext {
    gateway: &'static Gateway,
    pub service: Arc<Service>,
    record: Option<RequestRecord>,
    slot: Option<Slot>,
    permit: Permit,
    /// This is the client's address, while the connection may yet turn out to be a call within a group.
    caller: Option<IpAddr>,
    _open: OpenStream,
}

impl ConnectionContext {
    /// Lets a connection in, or records that it was not. Nothing that is refused here wakes a service.
    pub fn admit(
        gateway: &'static Gateway,
        service: &Arc<Service>,
        peer: &Peer,
    ) -> Result<Self, Answer> {
        let permit = if peer.may_use_port_of(service) {
            gateway.admit(service, peer, true)
        } else {
            Err(Refusal::NetworkNotAllowed)
        };
        let mut permit =
            permit.map_err(|refusal| Self::turn_down(gateway, Some(service), peer, refusal))?;
        permit.port_choice.port = peer.stand_in().and_then(|stand_in| stand_in.target);
        permit.follow_usage(gateway.group_members.is_call_within(peer.address, service));
        Ok(Self {
            gateway,
            service: service.clone(),
            permit,
            caller: peer.address.filter(|_| service.view().snapshot.quiet_group.is_some()),
            record: Some(begin_record(gateway, Some(service), peer)),
            slot: None,
            _open: OpenStream::new(gateway, None),
        })
    }

    /// Records a connection that is not let in, and returns what its client may be told.
    pub fn turn_down(
        gateway: &Gateway,
        service: Option<&Arc<Service>>,
        peer: &Peer,
        refusal: Refusal,
    ) -> Answer {
        let answer =
            service.map_or_else(|| refusal.into(), |service| Answer::refusing(service, refusal));
        begin_record(gateway, service, peer).finish(Some(&answer), "", gateway);
        answer
    }

    /// Waits for a slot, and returns its instance's address.
    pub async fn hold(&mut self) -> Result<SocketAddr, Refusal> {
        let slot = self.permit.slot().await;
        if let Some(record) = &mut self.record {
            record.note_hold(&self.permit);
        }
        Ok(self.slot.insert(slot?).endpoint().address)
    }

    /// Nothing has been delivered, so the connection may go on waiting. The error is why it does not.
    pub fn connect_failed(&mut self, was_refused: bool) -> Result<(), Refusal> {
        if let Some(slot) = self.slot.take()
            && !self.permit.connect_failed(slot, was_refused)
        {
            return Err(Refusal::UpstreamFailed);
        }
        let has_time = Instant::now() < self.permit.hold_deadline();
        has_time.then_some(()).ok_or(Refusal::StartTimeout)
    }

    /// An instance that takes a connection has done well, as far as the gateway can tell.
    pub fn note_connected(&mut self) {
        if let Some((record, slot)) = self.record.as_mut().zip(self.slot.as_ref()) {
            record.status = Some(CARRIED);
            slot.note_outcome(true);
        }
    }

    pub fn note_instance_bytes(&mut self, count: usize) {
        if let Some(record) = &mut self.record {
            record.bytes += count as u64;
        }
    }

    pub fn note_activity(&mut self, at: Instant) {
        let Some(usage) = &mut self.permit.usage else { return };
        let members = &self.gateway.group_members;
        if self
            .caller
            .take_if(|caller| members.is_call_within(Some(*caller), &self.service))
            .is_some()
        {
            usage.mark_within_group();
        }
        usage.note_activity(clock::micros(at));
    }

    /// A connection that is working keeps its service awake, however long it is silent.
    pub fn set_working(&mut self, is_working: bool) {
        if let Some(usage) = &mut self.permit.usage {
            usage.set_working(is_working);
        }
    }

    /// Says whether an instance or the gateway is waiting for the connection to end.
    pub fn is_dismissed(&self) -> bool {
        self.slot.as_ref().is_some_and(Slot::is_retired) || self.gateway.dismissal.initialized()
    }

    pub fn silence_limit(&self) -> Option<Duration> {
        self.service.view().snapshot.ports.first()?.silence
    }

    /// Settles a connection that was let in and got no instance. Returns what its client may be told.
    pub fn refuse(mut self, refusal: Refusal) -> Answer {
        let answer = Answer::refusing(&self.service, refusal);
        self.finish(Some(&answer));
        answer
    }

    fn finish(&mut self, answer: Option<&Answer>) {
        if let Some(record) = self.record.take() {
            record.finish(answer, "", self.gateway);
        }
    }
}

impl Drop for ConnectionContext {
    fn drop(&mut self) {
        self.finish(None);
    }
}

fn begin_record(gateway: &Gateway, service: Option<&Arc<Service>>, peer: &Peer) -> RequestRecord {
    let mut record = RequestRecord::begin();
    let summary = || RequestSummary::new(peer.address, "TCP", b"", b"");
    record.describe(service.cloned(), summary, &RequestIds::default(), gateway);
    record
}

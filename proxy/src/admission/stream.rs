//! This is the place of a WebSocket or an event stream, which may stay open for days and so is counted
//! apart from requests.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rouse_shared::config::Limits;

use super::instance::Instance;
use super::permit::{Permit, Slot};
use super::report::ReportTrigger;
use super::{GatewayLoad, Rejection, Service};
use crate::clock;

#[must_use]
pub struct StreamPermit {
    service: Arc<Service>,
    instance: Arc<Instance>,
    gateway_load: Arc<GatewayLoad>,
    /// The stream keeps the service awake.
    counts: bool,
}

impl Service {
    /// Says whether one more stream would get a place, so that one that would not can be refused in time.
    pub fn check_stream(
        &self,
        gateway_load: &GatewayLoad,
        limits: &Limits,
    ) -> Result<(), Rejection> {
        let open = self.streams.load(SeqCst);
        if open >= self.view().snapshot.policy.max_streams {
            Err(Rejection::TooManyStreams)
        } else if gateway_load
            .streams
            .has_room(limits.max_streams, limits.reserved_for_others(open))
        {
            Ok(())
        } else {
            Err(Rejection::GatewayStreamsFull)
        }
    }
}

impl StreamPermit {
    /// Takes a place for a request that has become a stream. The caller drops its slot only afterwards, so
    /// that no report finds the instance with neither.
    pub fn take(permit: &Permit, slot: &Slot, limits: &Limits) -> Option<Self> {
        let Permit { service, gateway_load, counts, .. } = permit;
        let most = service.view().snapshot.policy.max_streams;
        let opened = |open| (open < most).then(|| open + 1);
        let open = service.streams.fetch_update(SeqCst, SeqCst, opened).ok()?;
        if !gateway_load.streams.take(limits.max_streams, limits.reserved_for_others(open)) {
            service.streams.fetch_sub(1, SeqCst);
            return None;
        }
        service.waking_streams.fetch_add(u32::from(*counts), SeqCst);
        slot.instance.streams.fetch_add(1, SeqCst);
        let stream = Self {
            service: service.clone(),
            instance: slot.instance.clone(),
            gateway_load: gateway_load.clone(),
            counts: *counts,
        };
        stream.note_message();
        service.request_report(ReportTrigger::Soon);
        Some(stream)
    }

    /// A message starts the service's idle period again, as the end of a request does.
    pub fn note_message(&self) {
        let now = clock::now();
        self.instance.last_message.store(now, SeqCst);
        if self.counts {
            self.service.unreported.ended.store(now, SeqCst);
        }
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        let Self { service, instance, .. } = &*self;
        self.gateway_load.streams.give_back();
        service.streams.fetch_sub(1, SeqCst);
        // A stream that is closed because its service is going to sleep must not keep that awake.
        if instance.takes_more() {
            self.note_message();
        }
        service.waking_streams.fetch_sub(u32::from(self.counts), SeqCst);
        let was_last = instance.streams.fetch_sub(1, SeqCst) == 1;
        let is_awaited = was_last && !instance.takes_more();
        service.request_report(if is_awaited { ReportTrigger::Now } else { ReportTrigger::Soon });
    }
}

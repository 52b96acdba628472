//! This finds another service for a request of which nothing has been sent yet: the fallback of one that has no instance
//! to offer, or the one that has taken over the route of a service that was removed.

use std::sync::Arc;

use rouse_shared::name::ServiceId;
use rouse_shared::route::MOST_IN_FALLBACK_CHAIN;

use super::caller::Caller;
use super::hold::Admitted;
use super::routes::RouteEffects;
use super::{Gateway, Peer, Refusal};
use crate::admission::Service;
use crate::message::RequestHead;

/// A request keeps this, so that it can be admitted again.
#[derive(Default)]
pub struct Rerouting {
    /// A request for a function has none, and stays with its function.
    pub peer: Option<Arc<Peer>>,
    pub effects: RouteEffects,
    /// These services have turned the request away.
    refusers: Vec<ServiceId>,
}

impl Rerouting {
    /// Says whether a request with this refusal might be served elsewhere.
    pub fn may_follow(refusal: Refusal) -> bool {
        refusal == Refusal::UnknownHost || refusal.is_lack_of_instance()
    }

    /// Admits a request that `service` has refused to the first of its successors that takes it.
    pub fn admit(
        &mut self,
        gateway: &Gateway,
        request: &mut RequestHead,
        service: &Arc<Service>,
        refusal: Refusal,
    ) -> Option<Admitted> {
        let (mut refuser, mut latest) = (service.clone(), refusal);
        loop {
            self.refusers.push(refuser.id.clone());
            let next = self.successor(gateway, request, &refuser, latest)?;
            if self.refusers.len() >= MOST_IN_FALLBACK_CHAIN || self.refusers.contains(&next.id) {
                return None;
            }
            let caller = self.peer.as_ref()?.without_port();
            match Admitted::new(gateway, &next, request, &caller) {
                Ok(admitted) => {
                    if refusal.is_lack_of_instance() {
                        service.metrics.record_fallback(refusal.reason());
                    }
                    return Some(admitted);
                }
                Err(refusal) => (refuser, latest) = (next, refusal),
            }
        }
    }

    fn successor(
        &mut self,
        gateway: &Gateway,
        request: &mut RequestHead,
        refuser: &Service,
        refusal: Refusal,
    ) -> Option<Arc<Service>> {
        let peer = self.peer.as_ref()?;
        if refusal == Refusal::UnknownHost && peer.own_port.is_none() {
            std::mem::take(&mut self.effects).undo(request);
            let service = gateway.route(request, peer, &mut self.effects).ok()?;
            self.effects.announce_prefix(request);
            return Some(service);
        }
        let view = refuser.view();
        let policy = &view.snapshot.policy;
        let fallback = policy.fallback.as_ref().filter(|_| refusal.is_lack_of_instance())?;
        // A monitor is there to notice that the service is down.
        let is_monitor = matches!(Caller::of(request, policy, peer), Caller::Monitor(_));
        if is_monitor { None } else { gateway.service(fallback) }
    }
}

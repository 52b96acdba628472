//! This admits a request, and holds it in the way that suits its caller.

use std::sync::Arc;
use std::time::Duration;

use http::Version;
use rouse_shared::route::Request;
use tokio::time::timeout;

use super::caller::Caller;
use super::{Answer, Gateway, Peer, Refusal, streams};
use crate::admission::{Permit, PortChoice, Service, Slot};
use crate::message::{BodyLength, RequestHead};

/// A wake that is over this soon is better waited for than announced.
const BEFORE_WAITING_PAGE: Duration = Duration::from_millis(300);

pub struct Admitted {
    pub permit: Permit,
    pub max_body_bytes: u64,
    hold_policy: HoldPolicy,
}

/// This says what becomes of a request that gets a slot, or does not get one soon.
enum HoldPolicy {
    Full,
    /// No slot at once means this answer.
    None(Box<Answer>),
    /// A browser gets the waiting page if a wake takes a while, and whenever it would be refused for now.
    UntilWaitingPage {
        is_cold: bool,
    },
    /// The request only wants to know that there is a slot.
    UntilAwake,
}

impl Admitted {
    /// Nothing that is refused here wakes a service.
    pub fn new(
        gateway: &Gateway,
        service: &Arc<Service>,
        request: &RequestHead,
        peer: &Peer,
    ) -> Result<Self, Refusal> {
        let view = service.view();
        let policy = &view.snapshot.policy;
        let max_body_bytes =
            policy.max_body_bytes.unwrap_or_else(|| gateway.limits().max_body_bytes);
        if matches!(request.body, BodyLength::Exact(length) if length > max_body_bytes) {
            return Err(Refusal::BodyTooLarge);
        }
        if policy.max_streams > 0 && streams::is_asked_for(request) {
            gateway.check_stream(service)?;
        }
        let hold_policy = match Caller::of(request, policy, peer) {
            Caller::Monitor(rule) => HoldPolicy::None(Box::new(Answer::for_monitor(rule))),
            Caller::Browser => HoldPolicy::UntilWaitingPage { is_cold: view.is_cold() },
            Caller::Client => HoldPolicy::Full,
            Caller::WaitingPage => HoldPolicy::UntilAwake,
        };
        let mut permit =
            gateway.admit(service, peer, !matches!(hold_policy, HoldPolicy::None(_)))?;
        if gateway.group_members.is_call_within(peer.address, service) {
            permit.follow_usage(true);
        }
        if let Some(stand_in) = peer.stand_in() {
            let needs_http2 = request.version == Version::HTTP_2;
            permit.port_choice = PortChoice { port: stand_in.target, needs_http2 };
        }
        permit.key = policy
            .affinity
            .as_ref()
            .and_then(|affinity| request.affinity_key(affinity))
            .map(Arc::from);
        Ok(Self { permit, max_body_bytes, hold_policy })
    }

    /// Returns the answer to a request that is not let in.
    pub fn turn_down(
        service: &Service,
        request: &RequestHead,
        peer: &Peer,
        refusal: Refusal,
    ) -> Answer {
        match Caller::of(request, &service.view().snapshot.policy, peer) {
            Caller::Browser => refuse_browser(service, refusal),
            _ => Answer::refusing(service, refusal),
        }
    }

    /// Returns a slot if that takes no waiting.
    pub fn ready_slot(&self) -> Option<Slot> {
        let must_wait =
            matches!(self.hold_policy, HoldPolicy::UntilAwake) || self.permit.must_pause();
        if must_wait { None } else { self.permit.free_slot() }
    }

    /// Waits for a slot. The error is what to answer instead.
    pub async fn wait(&mut self) -> Result<Slot, Answer> {
        let permit = &mut self.permit;
        match &self.hold_policy {
            HoldPolicy::Full => permit
                .slot()
                .await
                .map_err(|rejection| Answer::refusing(permit.service(), rejection)),
            HoldPolicy::None(answer) => permit.free_slot().ok_or_else(|| Answer::clone(answer)),
            HoldPolicy::UntilAwake => Err(match permit.slot().await {
                Ok(_) => Answer::awake(),
                Err(rejection) => Answer::refusing(permit.service(), rejection),
            }),
            HoldPolicy::UntilWaitingPage { is_cold } => {
                let page = permit.service().view().snapshot.policy.waiting_page.clone();
                let outcome = match page.filter(|_| *is_cold) {
                    Some(page) => timeout(BEFORE_WAITING_PAGE, permit.slot())
                        .await
                        .map_err(|_| Answer::waiting_page(&page))?,
                    None => permit.slot().await,
                };
                outcome.map_err(|rejection| refuse_browser(permit.service(), rejection.into()))
            }
        }
    }
}

/// A person cannot act on a refusal that will pass, and the waiting page tries again by itself.
fn refuse_browser(service: &Service, refusal: Refusal) -> Answer {
    let view = service.view();
    let Some(page) = view.snapshot.policy.waiting_page.as_ref().filter(|_| refusal.is_transient())
    else {
        return Answer::refusing(service, refusal);
    };
    let mut answer = Answer::waiting_page(page);
    answer.refusal = Some(refusal);
    // To a visitor who is one too many for a wake, it is still only a wake.
    if refusal != Refusal::ServiceBusy || !view.is_cold() {
        answer.reason = refusal.reason();
    }
    answer
}

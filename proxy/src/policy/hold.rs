//! This admits a request, and holds it in the way that suits its caller.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::Answer;
use super::Gateway;
use super::Refusal;
use super::caller::{self, Caller};
use crate::admission::{Permit, Service, Slot};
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
    UntilWaitingPage,
    /// The request only wants to know that there is a slot.
    UntilAwake,
}

impl Admitted {
    /// Nothing that is refused here wakes a service.
    pub fn new(
        gateway: &Gateway,
        service: &Arc<Service>,
        request: &RequestHead,
    ) -> Result<Self, Refusal> {
        let view = service.view();
        let policy = &view.snapshot.policy;
        let max_body_bytes =
            policy.max_body_bytes.unwrap_or_else(|| gateway.limits().max_body_bytes);
        if matches!(request.body, BodyLength::Exact(length) if length > max_body_bytes) {
            return Err(Refusal::BodyTooLarge);
        }
        let hold_policy = match Caller::of(request, policy) {
            Caller::Monitor(rule) => HoldPolicy::None(Box::new(Answer::for_monitor(rule))),
            Caller::Browser if view.is_cold() => HoldPolicy::UntilWaitingPage,
            Caller::Client | Caller::Browser => HoldPolicy::Full,
            Caller::WaitingPage => HoldPolicy::UntilAwake,
        };
        let mut permit = gateway.admit(service, !matches!(hold_policy, HoldPolicy::None(_)))?;
        permit.key = policy
            .affinity
            .as_ref()
            .and_then(|affinity| caller::affinity_key(request, affinity))
            .map(Arc::from);
        Ok(Self { permit, max_body_bytes, hold_policy })
    }

    /// Returns a slot if that takes no waiting.
    pub fn ready_slot(&self) -> Option<Slot> {
        (!matches!(self.hold_policy, HoldPolicy::UntilAwake)).then(|| self.permit.free_slot())?
    }

    /// Waits for a slot. The error is what to answer instead.
    pub async fn wait(&mut self) -> Result<Slot, Answer> {
        match &self.hold_policy {
            HoldPolicy::Full => {}
            HoldPolicy::None(answer) => {
                return self.permit.free_slot().ok_or_else(|| Answer::clone(answer));
            }
            HoldPolicy::UntilAwake => {
                return Err(self
                    .permit
                    .slot()
                    .await
                    .map_or_else(Answer::from, |_| Answer::awake()));
            }
            HoldPolicy::UntilWaitingPage => {
                if let Ok(outcome) = timeout(BEFORE_WAITING_PAGE, self.permit.slot()).await {
                    return Ok(outcome?);
                }
                if let Some(page) = &self.permit.service().view().snapshot.policy.waiting_page {
                    return Err(Answer::waiting_page(page));
                }
            }
        }
        Ok(self.permit.slot().await?)
    }
}

//! This is the platform as the driver sees it. Every call becomes a message to the operator or the
//! pools' watcher.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rouse_shared::config::{Config, Release};
use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::notices::Notice;
use super::operator::{OperatorInput, OperatorRequest};
use super::{EXIT_TIMEOUT, OperatorHandle, history, pools};
use crate::planner::{Note, PersistedState};
use crate::platform::{Confirmation, Discovery, Instances, PoolMembers, StateStore};

pub struct Handle {
    operator: OperatorHandle,
    pools: Option<Arc<pools::PoolContext>>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Handle {
    /// The tasks end when this is dropped.
    pub(super) fn new(
        operator: OperatorHandle,
        pools: Option<Arc<pools::PoolContext>>,
        tasks: Vec<AbortOnDropHandle<()>>,
    ) -> Self {
        Self { operator, pools, _tasks: tasks }
    }

    fn request(&self, request: OperatorRequest) {
        self.operator.send(OperatorInput::Request(request));
    }

    fn send_to_pools(&self, input: pools::PoolInput) {
        if let Some(pools) = &self.pools {
            pools.send(input);
        }
    }
}

impl Discovery for Handle {
    fn configure(&self, config: Config) {
        self.operator.send(OperatorInput::Configured(Box::new(config)));
    }
}

impl Instances for Handle {
    fn start(&self, service: ServiceId, instance: InstanceId, release: Arc<Release>) {
        self.request(OperatorRequest::Start(service, instance, release.id()));
    }

    fn stop(&self, instance: InstanceId) {
        self.request(OperatorRequest::Stop(instance));
    }

    fn check(&self, instance: InstanceId) {
        self.request(OperatorRequest::Check(instance));
    }

    fn measure(&self, service: ServiceId, instances: Vec<InstanceId>) {
        if service.is_function() {
            self.send_to_pools(pools::PoolInput::Measure(service, instances));
        } else {
            self.request(OperatorRequest::Measure(service, instances));
        }
    }

    fn announce(&self, service: &ServiceId, note: &Note) {
        match note {
            // A function has no workload to record an event on.
            _ if service.is_function() => {}
            Note::Waking { reason, .. } => {
                self.request(OperatorRequest::AnnounceWake(Notice::wake(reason)))
            }
            Note::Sleeping { reason } => {
                self.request(OperatorRequest::AnnounceSleep(service.clone(), Notice::sleep(reason)))
            }
            Note::Obstructed { message } => {
                self.request(OperatorRequest::Warn(service.clone(), Notice::delay(message)))
            }
            Note::State(state, reason) => {
                self.request(OperatorRequest::ShowState(service.clone(), *state, reason.clone()))
            }
            _ => {}
        }
    }

    fn shows_states(&self) -> bool {
        true
    }
}

impl PoolMembers for Handle {
    fn claim(&self, member: InstanceId, function: Arc<Function>) {
        self.send_to_pools(pools::PoolInput::Claim(member, function));
    }

    fn release(&self, member: InstanceId) {
        self.send_to_pools(pools::PoolInput::Release(member));
    }

    fn limit(&self, pool: &str, unclaimed: Option<u32>) {
        self.send_to_pools(pools::PoolInput::Ceiling(pool.into(), unclaimed));
    }
}

#[async_trait]
impl StateStore for Handle {
    fn save(&self, service: ServiceId, persisted: PersistedState) {
        self.request(OperatorRequest::Save(service, persisted));
    }

    fn confirm(&self, service: ServiceId, answer: Confirmation) {
        self.operator.send(OperatorInput::Confirm(service, answer));
    }

    fn history_delay(&self) -> Option<Duration> {
        Some(history::SAVE_DELAY)
    }

    fn save_history(&self, document: String) {
        self.request(OperatorRequest::SaveHistory(document));
    }

    async fn flush(&self) {
        let (done, is_done) = oneshot::channel();
        self.operator.send(OperatorInput::Finish(done));
        let _ = timeout(EXIT_TIMEOUT, is_done).await;
    }
}

//! The allocator gives Rouse's own services and pools their ceilings, from the room that is left.
//!
//! Services bid, platforms say what an instance is like, and the allocator answers whenever any of
//! that or the room changes. It runs on a thread of its own, and a wake that fits never waits for it.

mod allocation;
mod holders;
mod live_view;
mod stacks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_shared::config::{Capacity, CapacityModel};
use rouse_shared::name::ServiceId;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

pub use allocation::{Consumer, PoolCeiling};
pub use live_view::LiveView;

use crate::api::{self, RoomReport, Search};
use crate::capacity::{Model, Room, Template};
use crate::planner::{Allowance, Bid};
use crate::warnings::Warnings;
use allocation::{Allocation, AllocatorState};

/// One service's last request and another's first come together, and should be judged together.
const BATCH_DELAY: Duration = Duration::from_millis(2);
/// The allocator rests this many times as long as it worked, which keeps it to a tenth of a core.
const REST: u32 = 9;

/// A platform reports its room through this.
#[async_trait(?Send)]
pub trait RoomSource: Send {
    /// Says whether the room is one machine's budget, in which the platform lists no instances.
    fn is_one_machine(&self) -> bool;

    /// Fills in what the model reads of the room, and keeps it current until the future is dropped.
    async fn follow(&self, model: Model, room: &LiveView);
}

/// These allowances and ceilings have changed. `None` means that the room no longer sets a limit.
pub struct Changes {
    pub services: Vec<(ServiceId, Option<Allowance>)>,
    pub pools: Vec<(String, Option<PoolCeiling>)>,
}

type Question = Box<dyn FnOnce(&AllocatorState, &Room<'_>) + Send>;

enum AllocatorInput {
    Bid(ServiceId, Option<Box<Bid>>),
    Template(Consumer, Option<Arc<Template>>),
    /// A question is dropped unanswered while the room is not known.
    Question(Question),
}

/// Everything else reaches the allocator through this. What is sent before it runs is kept.
#[derive(Clone)]
pub struct Allocator {
    inputs: mpsc::UnboundedSender<AllocatorInput>,
    is_one_machine: bool,
    /// The dashboard reads these every second, which would keep the allocator's own thread from its work.
    requests: Arc<Mutex<HashMap<ServiceId, InstanceRequest>>>,
}

/// One instance of a service requests this much.
#[derive(Clone, Copy)]
pub struct InstanceRequest {
    pub cpu_milli: u64,
    pub memory_bytes: u64,
}

/// This is the allocator's own task, which has yet to be run.
pub struct AllocatorTask {
    inputs: mpsc::UnboundedReceiver<AllocatorInput>,
    source: Box<dyn RoomSource>,
    worker: Worker,
}

struct Worker {
    model: Model,
    settings: Capacity,
    state: AllocatorState,
    reported: Allocation,
    report: Box<dyn Fn(Changes) + Send>,
    warnings: Warnings,
}

impl Allocator {
    /// Returns the handle and its task. There is no task if the settings do without the room.
    pub fn new(
        settings: &Capacity,
        source: Box<dyn RoomSource>,
        warnings: Warnings,
        report: impl Fn(Changes) + Send + 'static,
    ) -> (Self, Option<AllocatorTask>) {
        let (sender, inputs) = mpsc::unbounded_channel();
        let handle = Self {
            inputs: sender,
            is_one_machine: source.is_one_machine(),
            requests: Arc::default(),
        };
        let model = match settings.model {
            CapacityModel::Scheduler => Model::Scheduler,
            CapacityModel::Autofission => Model::AUTOFISSION,
            CapacityModel::None => return (handle, None),
        };
        let worker = Worker {
            model,
            settings: settings.clone(),
            state: AllocatorState::default(),
            reported: Allocation::default(),
            report: Box::new(report),
            warnings,
        };
        (handle, Some(AllocatorTask { inputs, source, worker }))
    }

    pub fn bid(&self, service: ServiceId, bid: Box<Bid>) {
        self.send(AllocatorInput::Bid(service, Some(bid)));
    }

    pub fn forget(&self, service: ServiceId) {
        self.send(AllocatorInput::Bid(service, None));
    }

    /// Says what a consumer's instances are like. Without a template, the room sets it no limit.
    pub fn describe(&self, consumer: Consumer, template: Option<Arc<Template>>) {
        if let Consumer::Service(service) = &consumer {
            let mut requests = self.requests.lock();
            match template.as_ref().and_then(|template| template.stated_request()) {
                Some((cpu_milli, memory_bytes)) => {
                    requests.insert(service.clone(), InstanceRequest { cpu_milli, memory_bytes })
                }
                None => requests.remove(service),
            };
        }
        self.send(AllocatorInput::Template(consumer, template));
    }

    /// Returns what one instance of a service requests, if that is known.
    pub fn request_of(&self, service: &ServiceId) -> Option<InstanceRequest> {
        self.requests.lock().get(service).copied()
    }

    pub async fn explain(&self, service: ServiceId) -> Option<RoomReport> {
        self.ask(move |state, room| state.explain(room, &service)).await.flatten()
    }

    /// Returns `None` if the room is not known, or not looked at.
    pub async fn holders(&self, search: Search) -> Option<api::Capacity> {
        let is_one_machine = self.is_one_machine;
        self.ask(move |state, room| state.holders(room, &search, is_one_machine)).await
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&AllocatorState, &Room<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.send(AllocatorInput::Question(Box::new(|state, room| {
            let _ = answer.send(question(state, room));
        })));
        answered.await.ok()
    }

    fn send(&self, input: AllocatorInput) {
        let _ = self.inputs.send(input);
    }
}

impl AllocatorTask {
    /// Returns when every handle has been dropped.
    pub async fn run(self) {
        let room = LiveView::default();
        let model = self.worker.model;
        let follow = async {
            self.source.follow(model, &room).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = follow => {}
            () = self.worker.run(self.inputs, &room) => {}
        }
    }
}

impl Worker {
    async fn run(mut self, mut inputs: mpsc::UnboundedReceiver<AllocatorInput>, room: &LiveView) {
        let mut batch = Vec::new();
        loop {
            let mut has_changed = tokio::select! {
                biased;
                () = room.changed.notified() => true,
                count = inputs.recv_many(&mut batch, usize::MAX) => if count == 0 { return } else { false },
            };
            sleep(BATCH_DELAY).await;
            batch.extend(std::iter::from_fn(|| inputs.try_recv().ok()));
            let began = Instant::now();
            for input in std::mem::take(&mut batch) {
                has_changed |= self.handle(input, room);
            }
            if has_changed {
                self.allocate(room);
            }
            sleep(began.elapsed() * REST).await;
        }
    }

    /// Says whether the input could change any ceiling.
    fn handle(&mut self, input: AllocatorInput, room: &LiveView) -> bool {
        match input {
            AllocatorInput::Bid(service, Some(bid)) => {
                let counts =
                    self.state.templates.contains_key(&Consumer::of(&service, bid.is_pool));
                self.state.bids.insert(service, *bid);
                counts
            }
            AllocatorInput::Bid(service, None) => {
                self.state.bids.remove(&service);
                // If the service comes back, it will not know what it was told.
                self.reported.services.remove(&service).is_some()
            }
            AllocatorInput::Template(consumer, Some(template)) => {
                self.state.templates.insert(consumer, template.clone()) != Some(template)
            }
            AllocatorInput::Template(consumer, None) => {
                self.state.templates.remove(&consumer).is_some()
            }
            AllocatorInput::Question(question) => {
                self.in_room(room, |room| question(&self.state, room));
                false
            }
        }
    }

    fn allocate(&mut self, room: &LiveView) {
        let beyond = self.settings.cluster_autoscaler.into();
        let allocation = self
            .in_room(room, |room| self.state.allocation(room, beyond))
            .unwrap_or_else(|| self.reported.without_room());
        let services = changes(&self.reported.services, &allocation.services);
        let pools = changes(&self.reported.pools, &allocation.pools);
        if !services.is_empty() || !pools.is_empty() {
            (self.report)(Changes { services, pools });
        }
        self.reported = allocation;
    }

    /// Returns `None` while the room is not known.
    fn in_room<T>(&self, live: &LiveView, read: impl FnOnce(&Room<'_>) -> T) -> Option<T> {
        let completeness = live.completeness()?;
        let view = live.view.borrow();
        let room = Room::of(&view, self.model, self.settings.headroom_percent);
        let no_nodes = room.nodes.is_empty().then_some("no node is Ready");
        let cause = completeness.as_ref().err().map(String::as_str).or(view.flaw()).or(no_nodes);
        let warning = cause.map(|cause| {
            format!("the room that is left is not known, so ceilings do not follow it (model = \"none\" in [capacity] does without): {cause}")
        });
        self.warnings.set(None, "room", warning);
        cause.is_none().then(|| read(&room))
    }
}

fn changes<K: Ord + Clone, V: PartialEq + Clone>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> Vec<(K, Option<V>)> {
    let ended = old.keys().filter(|key| !new.contains_key(key)).map(|key| (key.clone(), None));
    let changed = new.iter().filter(|(key, value)| old.get(key) != Some(value));
    ended.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
}

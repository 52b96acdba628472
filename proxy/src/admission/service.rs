//! This is one service's live state. Snapshots come and go; the counts and the queue stay.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::{ArcSwapOption, Guard};
use rouse_shared::config::Limits;
use rouse_shared::function::Function;
use rouse_shared::link::{Demand, Gate, Holding, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

use tokio::sync::Notify;

use super::GatewayLoad;
use super::instance::Instance;
use super::load::Load;
use super::permit::{Permit, Slot};
use super::queue::Queue;
use super::report::{ReportRequests, ReportTrigger, Unreported};
use super::sync::{ArcSwap, AtomicU32, Mutex};
use super::usage::UsageCounts;
use super::view::View;
use crate::admission::Rejection;
use crate::clock;
use crate::telemetry::metrics::ServiceMetrics;

pub struct Service {
    pub id: ServiceId,
    pub metrics: Arc<ServiceMetrics>,
    /// This proxy's shares of a snapshot are under this id.
    proxy: ProxyId,
    /// This is what the latest request said of the function, if this is one.
    described: ArcSwapOption<Function>,
    view: ArcSwap<View>,
    pub(super) load: Load,
    /// This many streams are open, and this many of those are not a monitor's.
    pub(super) streams: AtomicU32,
    pub(super) waking_streams: AtomicU32,
    pub(super) usage: UsageCounts,
    /// TCP connections hear here that they may be in the way, as when their instance has left the snapshot.
    pub dismissals: Notify,
    port_error: ArcSwapOption<String>,
    pub(super) queue: Queue<Result<Slot, Rejection>>,
    pub(super) unreported: Unreported,
    /// These are the instances in the snapshot, and those out of it that may still have requests.
    instances: Mutex<HashMap<InstanceId, Arc<Instance>>>,
}

impl Service {
    pub fn new(
        snapshot: Snapshot,
        metrics: Arc<ServiceMetrics>,
        proxy: ProxyId,
        report_requests: &ReportRequests,
    ) -> Arc<Self> {
        let service = Arc::new(Self {
            id: snapshot.service.clone(),
            metrics,
            proxy,
            described: ArcSwapOption::empty(),
            view: ArcSwap::from_pointee(View::new(snapshot.clone(), Vec::new())),
            load: Load::default(),
            streams: AtomicU32::new(0),
            waking_streams: AtomicU32::new(0),
            usage: UsageCounts::default(),
            dismissals: Notify::new(),
            port_error: ArcSwapOption::empty(),
            queue: Queue::new(),
            unreported: Unreported::new(report_requests.clone()),
            instances: Mutex::default(),
        });
        // A function that only this proxy knows has nothing to report until a request is let in.
        if snapshot.generation > 0 {
            service.apply(snapshot);
        }
        service
    }

    pub fn view(&self) -> Guard<Arc<View>> {
        self.view.load()
    }

    /// Says whether the service has left the configuration, and is only draining.
    pub fn is_removed(&self) -> bool {
        self.view().snapshot.gate == Gate::Removed
    }

    /// Returns how many requests are in flight, and how many are held.
    pub fn requests(&self) -> (u32, u32) {
        let held = self.queue.len();
        (self.load.count().saturating_sub(held), held)
    }

    pub fn streams(&self) -> u32 {
        self.streams.load(SeqCst)
    }

    /// Sets the description, which goes out with the next report. A request always leads to one.
    pub fn describe_as(&self, function: &Arc<Function>) {
        if self
            .described
            .load()
            .as_ref()
            .is_none_or(|known| !Arc::ptr_eq(known, function) && known != function)
        {
            self.described.store(Some(function.clone()));
        }
    }

    /// Has the controller told why the service's own port cannot be listened on, or that it now is.
    pub fn set_port_error(self: &Arc<Self>, error: Option<String>) {
        let error = error.map(Arc::new);
        if self.port_error.swap(error.clone()) != error {
            self.request_report(ReportTrigger::Now);
        }
    }

    /// Returns the address of every instance that is in the snapshot, or still has requests.
    pub fn running_instances(&self) -> Vec<SocketAddr> {
        let instances = self.instances.lock();
        let running =
            instances.values().filter(|instance| instance.takes_more() || instance.in_flight() > 0);
        running.map(|instance| instance.endpoint.address).collect()
    }

    /// Says whether one of the instances has this address, and is working on a request.
    pub fn is_at_work_at(&self, address: IpAddr) -> bool {
        let is_it = |instance: &Arc<Instance>| instance.endpoint.address.ip() == address;
        self.view().instances.iter().any(|instance| is_it(instance) && instance.in_flight() > 0)
    }

    pub fn admit(
        self: &Arc<Self>,
        gateway_load: &Arc<GatewayLoad>,
        limits: &Limits,
        counts: bool,
    ) -> Result<Permit, Rejection> {
        let view = self.view();
        match view.rejection() {
            Some(rejection) => Err(rejection),
            None => Permit::take(self, &view.snapshot, gateway_load, limits, counts),
        }
    }

    pub fn apply(self: &Arc<Self>, snapshot: Snapshot) {
        let mut known = self.instances.lock();
        let mut leaving = known.clone();
        let own = snapshot.shares.iter().filter(|share| share.proxy == self.proxy);
        let shares: HashMap<InstanceId, u32> =
            own.map(|share| (share.instance, share.slots)).collect();
        let instances = (snapshot.endpoints.iter())
            .map(|endpoint| {
                leaving.remove(&endpoint.instance);
                let instance = known.entry(endpoint.instance);
                let instance = instance
                    .or_insert_with(|| Arc::new(Instance::new(*endpoint, snapshot.is_oneshot)));
                instance.allow(shares.get(&endpoint.instance).copied().unwrap_or(0));
                instance.clone()
            })
            .collect();
        self.view.store(Arc::new(View::new(snapshot, instances)));
        // After the swap, so that a rollout leaves no moment without an instance, and before the
        // next report, which the link makes on this same task.
        for (id, instance) in leaving {
            instance.retire();
            if !instance.has_anything_to_report() {
                known.remove(&id);
            }
        }
        drop(known);
        self.dismissals.notify_waiters();
        self.serve_queue();
        self.request_report(ReportTrigger::Now);
    }

    /// Refuses whoever still waits for a service that is gone.
    pub fn close(self: &Arc<Self>) {
        let last = self.view().snapshot.clone();
        self.apply(Snapshot { gate: Gate::Removed, endpoints: Vec::new(), ..last });
    }

    /// Returns what a controller must know before it gives any slot to another proxy.
    pub fn holdings(&self) -> Vec<Holding> {
        let holding = |instance: &Arc<Instance>| Holding {
            service: self.id.clone(),
            instance: instance.endpoint.instance,
            slots: instance.share(),
            busy: instance.in_flight(),
        };
        self.instances
            .lock()
            .values()
            .filter(|instance| instance.takes_more() || instance.in_flight() > 0)
            .map(holding)
            .collect()
    }

    /// Returns the report that answers this trigger.
    pub fn demand(self: &Arc<Self>, answering: ReportTrigger) -> Demand {
        let unreported = &self.unreported;
        unreported.begin_report(answering);
        unreported.told_while_holding.store(0, SeqCst);
        let now = clock::now();
        let held = self.queue.len();
        // A request stamps its end before it leaves the count, so it is in one or the other.
        let open_before = self.usage.open();
        let (requests, integral) = self.load.read(now);
        let resting = open_before.max(self.usage.open()).saturating_sub(self.usage.working(now));
        let ended = unreported.ended.swap(0, SeqCst);
        if requests > 0 || self.streams.load(SeqCst) > 0 {
            self.request_report(ReportTrigger::Soon);
        }
        if held > 0 {
            unreported.told_while_holding.store(requests, SeqCst);
            unreported.owes_all_clear.store(true, SeqCst);
        }
        let instances = self.instances.lock();
        let busy = instances.iter().map(|(id, instance)| (*id, instance.in_flight()));
        Demand {
            service: self.id.clone(),
            generation: self.view().snapshot.generation,
            requests,
            held,
            at_micros: now,
            request_micros: integral
                .since(std::mem::replace(&mut unreported.integral.lock(), integral)),
            ended: unreported.ended_count.swap(0, SeqCst),
            ended_micros_ago: (ended != 0).then(|| now.saturating_sub(ended)),
            busy: busy.filter(|&(_, in_flight)| in_flight > 0).collect(),
            refused: std::mem::take(&mut unreported.refused.lock()),
            spent: self
                .view()
                .instances
                .iter()
                .filter(|instance| instance.is_spent())
                .map(|instance| instance.endpoint.instance)
                .collect(),
            function: self.described.load_full(),
            streams: self.waking_streams.load(SeqCst),
            streaming: instances.values().filter_map(|instance| instance.streaming(now)).collect(),
            outcomes: instances
                .iter()
                .filter_map(|(id, instance)| Some((*id, instance.take_outcomes()?)))
                .collect(),
            resting: resting.min(requests.saturating_sub(held)),
            port_error: self.port_error.load().as_deref().cloned(),
        }
    }

    pub fn request_report(self: &Arc<Self>, trigger: ReportTrigger) {
        self.unreported.request_report(trigger, self);
    }

    /// This is called when a request has to wait. The controller hears at once if it could do
    /// something and does not already know of this many.
    pub(super) fn ask_for_room(self: &Arc<Self>) {
        if self.load.count() > self.unreported.told_while_holding.load(SeqCst)
            && self.view().could_have_more()
        {
            self.request_report(ReportTrigger::Now);
        }
    }

    /// Returns a slot, if one is free and nobody is ahead.
    pub(super) fn free_slot(self: &Arc<Self>, key: Option<&[u8]>) -> Option<Slot> {
        if self.queue.len() > 0 {
            return None;
        }
        self.view().take_slot(key).map(|instance| Slot::new(self, instance))
    }

    /// Gives free slots to held requests, or refuses them all if waiting is of no use.
    pub(super) fn serve_queue(self: &Arc<Self>) {
        if self.queue.len() == 0 {
            return;
        }
        self.queue.serve(|key| {
            let view = self.view();
            match view.rejection() {
                // Those who waited saw the start fail, whether or not it was the first.
                Some(Rejection::NoGoodRelease) => Some(Err(Rejection::StartFailed)),
                Some(rejection) => Some(Err(rejection)),
                None => view.take_slot(key).map(|instance| Ok(Slot::new(self, instance))),
            }
        });
    }
}

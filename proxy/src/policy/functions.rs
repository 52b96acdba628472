//! This finds a request's function, on the pool listener.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use dashmap::{DashMap, Entry};
use foldhash::fast::RandomState;
use rouse_shared::config::Pools;
use rouse_shared::function::{self, BadFunction, Function};
use rouse_shared::link::{Gate, RouteList, Snapshot};
use rouse_shared::name::{ProxyId, ServiceId};

use super::Refusal;
use crate::admission::{ReportRequests, Service};
use crate::message::RequestHead;
use crate::telemetry::metrics::{Metrics, ServiceMetrics};

/// At most this many bytes of headers are remembered, with what they say. Past this, all are
/// forgotten.
const CACHE_BYTES: usize = 8 << 20;
const BYTES_PER_ENTRY: usize = 256;

pub struct Functions {
    pub settings: Pools,
    served: ArcSwap<BTreeSet<String>>,
    /// A request is admitted under its entry's lock, and an entry goes only while it has none.
    live: DashMap<ServiceId, Arc<Service>, RandomState>,
    count: AtomicUsize,
    parsed: DashMap<Arc<[u8]>, Described, RandomState>,
    cached_bytes: AtomicUsize,
    /// A function counts under its pool.
    pool_metrics: DashMap<String, Arc<ServiceMetrics>>,
    metrics: Arc<Metrics>,
    proxy: ProxyId,
    report_requests: ReportRequests,
}

/// This is what one header says.
#[derive(Clone)]
pub struct Described {
    id: ServiceId,
    function: Arc<Function>,
}

impl Functions {
    pub fn new(
        settings: Pools,
        metrics: Arc<Metrics>,
        proxy: ProxyId,
        report_requests: ReportRequests,
    ) -> Self {
        let (served, live, count, parsed, cached_bytes, pool_metrics) = Default::default();
        Self {
            settings,
            served,
            live,
            count,
            parsed,
            cached_bytes,
            pool_metrics,
            metrics,
            proxy,
            report_requests,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<Service>> {
        self.live.iter().map(|entry| entry.value().clone())
    }

    pub fn get(&self, id: &ServiceId) -> Option<Arc<Service>> {
        self.live.get(id).map(|entry| entry.value().clone())
    }

    pub fn serve_pools(&self, pools: BTreeSet<String>) {
        self.pool_metrics.retain(|pool, metrics| {
            pools.contains(pool) || {
                metrics.forget();
                false
            }
        });
        self.served.store(Arc::new(pools));
    }

    /// Keeps nothing of a header that is refused.
    pub fn describe(&self, request: &RequestHead) -> Result<Described, Refusal> {
        let value = request
            .fields
            .only_value(function::HEADER)
            .ok_or(Refusal::BadFunction(BadFunction::Missing))?;
        let cached = self.parsed.get(value).map(|entry| entry.value().clone());
        let described = match &cached {
            Some(described) => described.clone(),
            None => {
                let function = Function::parse(value).map_err(Refusal::BadFunction)?;
                Described { id: function.id(), function: Arc::new(function) }
            }
        };
        if !self.served.load().contains(described.id.label()) {
            return Err(Refusal::UnknownPool);
        }
        // From its second request on, so that what comes only once takes no room.
        if cached.is_none() && self.live.contains_key(&described.id) {
            self.remember(value, &described);
        }
        Ok(described)
    }

    /// Has `admit` let the request in. If it does not, a function that was new is forgotten.
    pub fn enter<T>(
        &self,
        Described { id, function }: &Described,
        admit: impl FnOnce(&Arc<Service>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if let Some(service) = self.live.get(id) {
            let admitted = admit(&service)?;
            service.describe_as(function);
            return Ok(admitted);
        }
        let vacancy = match self.live.entry(id.clone()) {
            Entry::Occupied(service) => {
                let admitted = admit(service.get())?;
                service.get().describe_as(function);
                return Ok(admitted);
            }
            Entry::Vacant(vacancy) => vacancy,
        };
        let most = self.settings.max_functions as usize;
        self.count
            .fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1))
            .or(Err(Refusal::TooManyFunctions))?;
        let service = Service::new(
            self.unplanned(function),
            self.metrics_of(id),
            self.proxy,
            &self.report_requests,
        );
        service.describe_as(function);
        let admitted = admit(&service).inspect_err(|_| {
            self.count.fetch_sub(1, Relaxed);
        })?;
        vacancy.insert(service);
        Ok(admitted)
    }

    pub fn apply(&self, snapshot: Snapshot) {
        let entry = self.live.entry(snapshot.service.clone()).or_insert_with(|| {
            self.count.fetch_add(1, Relaxed);
            Service::new(
                snapshot.clone(),
                self.metrics_of(&snapshot.service),
                self.proxy,
                &self.report_requests,
            )
        });
        let service = entry.value().clone();
        drop(entry);
        service.apply(snapshot);
    }

    /// The controller does not know the function. If that has requests, it is told of it anew.
    pub fn remove(&self, id: &ServiceId) {
        if let Some((_, service)) =
            self.live.remove_if(id, |_, service| service.requests() == (0, 0))
        {
            service.close();
            if self.count.fetch_sub(1, Relaxed) == 1 {
                self.live.shrink_to_fit();
                self.forget_headers();
            }
        } else if let Some(service) = self.get(id) {
            let last = service.view().snapshot.clone();
            service.apply(Snapshot {
                generation: 0,
                gate: Gate::Open,
                endpoints: Vec::new(),
                ..last
            });
        }
    }

    /// Returns the snapshot by which requests are admitted until the controller has heard of their
    /// function.
    fn unplanned(&self, function: &Function) -> Snapshot {
        let spec = self.settings.service(function);
        Snapshot {
            is_oneshot: spec.is_oneshot(),
            service: spec.id,
            generation: 0,
            routes: RouteList::default(),
            is_followed: false,
            policy: spec.policy,
            ceiling: spec.scaling.max_replicas,
            gate: Gate::Open,
            endpoints: Vec::new(),
            shares: Vec::new(),
            ports: Vec::new(),
            takes_tls: None,
            dependency: None,
            needs_ports: false,
            quiet_group: None,
        }
    }

    fn metrics_of(&self, id: &ServiceId) -> Arc<ServiceMetrics> {
        self.pool_metrics
            .entry(id.label().into())
            .or_insert_with(|| Arc::new(self.metrics.of(id.label())))
            .clone()
    }

    fn remember(&self, header: &[u8], described: &Described) {
        let bytes = 2 * header.len() + BYTES_PER_ENTRY;
        if self.cached_bytes.fetch_add(bytes, Relaxed) + bytes > CACHE_BYTES {
            return self.forget_headers();
        }
        self.parsed.insert(header.into(), described.clone());
    }

    fn forget_headers(&self) {
        self.cached_bytes.store(0, Relaxed);
        self.parsed.clear();
        self.parsed.shrink_to_fit();
    }
}

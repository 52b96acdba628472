//! This is everything that the proxy knows: services, routes and limits.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use dashmap::DashMap;
use rouse_shared::config::{Limits, Pools};
use rouse_shared::link::{RouteList, Snapshot};
use rouse_shared::name::ServiceId;
use tokio::sync::{Notify, SetOnce};

use super::functions::Functions;
use super::groups::GroupMembers;
use super::memory::MemoryBudgets;
use super::routes::Routes;
use super::streams::OpenStreams;
use super::{OwnPort, Peer, PeerProxies, Refusal};
use crate::admission::{GatewayLoad, Permit, Rejection, ReportRequests, Service};
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::metrics::{Metrics, ServiceMetrics};
use crate::telemetry::recent::RecentRequests;
use crate::telemetry::refusals::RefusalTally;
use crate::telemetry::trace::Tracer;

pub struct Gateway {
    pub metrics: Arc<Metrics>,
    /// Requests that belong to no service are counted here.
    pub unrouted: ServiceMetrics,
    pub access_log: Option<AccessLog>,
    pub tracer: Option<Tracer>,
    pub recent: RecentRequests,
    pub refusals: RefusalTally,
    pub(super) open_streams: OpenStreams,
    pub peer_proxies: PeerProxies,
    pub memory: MemoryBudgets,
    /// Functions exist if there is a pool listener.
    pub functions: Option<Functions>,
    services: DashMap<ServiceId, Arc<Service>, foldhash::fast::RandomState>,
    pub(super) routes: Routes,
    pub(super) group_members: GroupMembers,
    limits: ArcSwap<Limits>,
    pub limits_changed: Notify,
    gateway_load: Arc<GatewayLoad>,
    report_requests: ReportRequests,
    /// This is set when the whole state has arrived at least once.
    synced: SetOnce<()>,
    /// When the gateway begins to drain, this is set to how long a connection may then stay idle.
    pub drain: SetOnce<Duration>,
    /// Later in a drain, this is set to have each TCP connection closed as soon as it is at rest.
    pub(super) dismissal: SetOnce<()>,
}

impl Gateway {
    pub fn new(
        metrics: Metrics,
        access_log: Option<AccessLog>,
        tracer: Option<Tracer>,
        pools: Option<Pools>,
        peer_proxies: PeerProxies,
        report_requests: ReportRequests,
    ) -> Self {
        let metrics = Arc::new(metrics);
        Self {
            unrouted: metrics.of(""),
            functions: pools.map(|settings| {
                Functions::new(settings, metrics.clone(), peer_proxies.own, report_requests.clone())
            }),
            metrics,
            access_log,
            tracer,
            recent: RecentRequests::default(),
            refusals: RefusalTally::default(),
            open_streams: OpenStreams::default(),
            peer_proxies,
            memory: MemoryBudgets::new(),
            services: DashMap::default(),
            routes: Routes::default(),
            group_members: GroupMembers::default(),
            limits: ArcSwap::default(),
            limits_changed: Notify::new(),
            gateway_load: Arc::default(),
            report_requests,
            synced: SetOnce::new(),
            drain: SetOnce::new(),
            dismissal: SetOnce::new(),
        }
    }

    pub fn limits(&self) -> Guard<Arc<Limits>> {
        self.limits.load()
    }

    pub fn head_timeout(&self) -> Duration {
        Duration::from_secs(self.limits().head_timeout_seconds.into())
    }

    pub fn stall_timeout(&self) -> Duration {
        Duration::from_secs(self.limits().stall_timeout_seconds.into())
    }

    /// While the gateway drains, each response says that it is its connection's last.
    pub fn is_draining(&self) -> bool {
        self.drain.initialized()
    }

    pub fn dismiss_connections(&self) {
        let _ = self.dismissal.set(());
        for service in &self.services {
            service.dismissals.notify_waiters();
        }
    }

    pub fn is_synced(&self) -> bool {
        self.synced.initialized()
    }

    pub async fn synced(&self) {
        self.synced.wait().await;
    }

    /// Returns every service, functions included.
    pub fn services(&self) -> Vec<Arc<Service>> {
        let functions = self.functions.iter().flat_map(Functions::all);
        self.services.iter().map(|entry| entry.value().clone()).chain(functions).collect()
    }

    pub fn service(&self, id: &ServiceId) -> Option<Arc<Service>> {
        self.services.get(id).map(|entry| entry.value().clone())
    }

    pub fn has(&self, service: &Arc<Service>) -> bool {
        let known = match self.functions_with(&service.id) {
            Some(functions) => functions.get(&service.id),
            None => self.service(&service.id),
        };
        known.is_some_and(|known| Arc::ptr_eq(&known, service))
    }

    /// A request that `counts` keeps the service awake, and is held against its limit too.
    pub fn admit(
        &self,
        service: &Arc<Service>,
        peer: &Peer,
        counts: bool,
    ) -> Result<Permit, Refusal> {
        let limits = self.limits();
        match service.admit(&self.gateway_load, &limits, counts) {
            // Requests that fill the gateway could never end if their own calls were turned away, so
            // those have as many places again. A fair share leaves them room by itself.
            Err(Rejection::GatewayBusy) if !limits.fair_share && self.is_instance_at_work(peer) => {
                let for_calls = Limits { max_requests: limits.max_requests * 2, ..**limits };
                Ok(service.admit(&self.gateway_load, &for_calls, counts)?)
            }
            admitted => Ok(admitted?),
        }
    }

    /// On loopback an address tells nobody apart, but the port that Rouse chose for calls does.
    fn is_instance_at_work(&self, peer: &Peer) -> bool {
        let Some(address) = peer.address else { return false };
        let is_on_port_for_calls = |own: &OwnPort| {
            let service = self.service(&own.service)?;
            Some(service.view().snapshot.port(own.number)?.is_auto)
        };
        (!address.is_loopback()
            || peer.own_port.as_deref().and_then(is_on_port_for_calls) == Some(true))
            && self.services.iter().any(|service| service.is_at_work_at(address))
    }

    pub fn check_stream(&self, service: &Service) -> Result<(), Refusal> {
        Ok(service.check_stream(&self.gateway_load, &self.limits())?)
    }

    /// Says whether nothing is left but streams, none of which has carried a message for this long. It
    /// knows only of messages since the gateway began to drain.
    pub fn has_only_silent_streams(&self, silence: Duration) -> bool {
        self.open_streams.are_all_of(self.gateway_load.requests())
            && self.open_streams.have_been_silent_for(silence)
            && self.memory.deliveries.is_unused()
    }

    /// Counts a refusal, against its service if that is known.
    pub fn count_refusal(&self, service: Option<&Service>, refusal: Refusal) {
        let metrics = service.map_or(&self.unrouted, |service| &*service.metrics);
        metrics.record_refusal(refusal.reason());
        if !refusal.keys().is_empty() {
            let label = service.map_or("", |service| service.id.label());
            self.refusals.add(label, (refusal.reason(), refusal.keys()));
        }
    }

    pub fn set_limits(&self, limits: Limits) {
        self.limits.store(Arc::new(limits));
        self.limits_changed.notify_waiters();
    }

    /// Routes stay as they are unless the snapshot `ends_change`, and then take in those of the snapshots before it too.
    pub fn apply(&self, mut snapshot: Snapshot, ends_change: bool) {
        let commit_routes = || {
            if ends_change {
                self.routes.commit();
            }
        };
        if let Some(functions) = self.functions_with(&snapshot.service) {
            commit_routes();
            return functions.apply(snapshot);
        }
        let id = snapshot.service.clone();
        let Some(service) = self.service(&id) else {
            self.group_members.change(&id, None, snapshot.quiet_group.as_ref());
            let metrics = Arc::new(self.metrics.of(id.label()));
            let service =
                Service::new(snapshot, metrics, self.peer_proxies.own, &self.report_requests);
            self.services.insert(id, service.clone());
            self.routes.change(&service, &RouteList::default(), &service.view().snapshot.routes);
            return commit_routes();
        };
        let old = &service.view().snapshot;
        self.group_members.change(&id, old.quiet_group.as_ref(), snapshot.quiet_group.as_ref());
        if snapshot.routes == old.routes {
            // Freeing the older list would leave holes among what was allocated since, which slow every allocation.
            snapshot.routes = old.routes.clone();
        } else {
            self.routes.change(&service, &old.routes, &snapshot.routes);
        }
        // The routes go first, so that none leads to a service that has been removed.
        commit_routes();
        service.apply(snapshot);
    }

    pub fn remove(&self, id: &ServiceId) {
        if let Some(functions) = self.functions_with(id) {
            functions.remove(id);
        } else if let Some((_, service)) = self.services.remove(id) {
            self.routes.change(&service, &service.view().snapshot.routes, &RouteList::default());
            self.routes.commit();
            self.group_members.change(id, service.view().snapshot.quiet_group.as_ref(), None);
            service.close();
            service.metrics.forget();
        }
    }

    /// Ends the first part of a connection to a controller, which has sent `current`.
    pub fn finish_sync(&self, current: &HashSet<ServiceId>) {
        let known = self.services().into_iter().map(|service| service.id.clone());
        for gone in known.filter(|id| !current.contains(id)).collect::<BTreeSet<_>>() {
            self.remove(&gone);
        }
        self.routes.commit();
        let _ = self.synced.set(());
    }

    fn functions_with(&self, id: &ServiceId) -> Option<&Functions> {
        self.functions.as_ref().filter(|_| id.is_function())
    }
}

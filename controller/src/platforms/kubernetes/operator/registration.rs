//! This keeps track of which services there are: those in the files, and the workloads that opt in.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rouse_shared::config::{Annotated, Config, Service, Workload};
use rouse_shared::name::ServiceId;

use super::{OWN_KINDS, Operator};
use crate::planner::Event;
use crate::platforms::kubernetes::api::Kind;
use crate::platforms::kubernetes::borrowed::WorkloadContext;
use crate::platforms::kubernetes::cache::{SURROUNDING_KINDS, WorkloadLookup};
use crate::platforms::kubernetes::notices::Notice;
use crate::platforms::kubernetes::opt_in::{Change, OptIns};
use crate::platforms::kubernetes::opt_in_request::{self, PriorState};
use crate::platforms::kubernetes::usage;
use crate::platforms::kubernetes::watch::WatchSource;
use crate::platforms::kubernetes::workload::Role;

impl Operator {
    pub(super) fn reconfigure(&mut self, config: Config) {
        for workload in self.opt_ins.refused() {
            self.handles.warnings.set(None, &workload.to_string(), None);
        }
        let earlier = self
            .opt_ins
            .accepted()
            .map(|(workload, annotations, _)| (workload.clone(), annotations.clone()));
        self.opt_ins = OptIns::new(&config, &self.server, earlier);
        self.configure(config);
    }

    pub(super) fn configure(&mut self, config: Config) {
        self.is_catalog_due = true;
        let listeners =
            self.server.proxy_listeners().into_iter().chain(self.server.controller_listeners());
        let in_files =
            config.services.iter().flat_map(|service| &service.ports).map(|port| port.address);
        self.gateway_ports.reserved = listeners
            .map(|(_, address)| address)
            .chain(in_files)
            .map(|address| address.port())
            .collect();

        let (named, own): (Vec<Service>, Vec<Service>) =
            config.services.into_iter().partition(|service| service.release.workload().is_some());
        let opted_in = self.opt_ins.accepted().map(|(_, annotations, annotated)| {
            (annotated.service.clone(), Some((annotations.clone(), annotated.choice.clone())))
        });
        let borrowed: Vec<_> =
            named.into_iter().map(|service| (service, None)).chain(opted_in).collect();
        let described = || own.iter().chain(borrowed.iter().map(|(service, _)| service));
        let workloads: HashSet<&Workload> =
            described().filter_map(|service| service.release.workload()).collect();
        let mut kept: HashSet<ServiceId> = described().map(|service| service.id.clone()).collect();
        let unwanted: Vec<Workload> = self
            .borrowings
            .keys()
            .filter(|workload| !workloads.contains(workload))
            .cloned()
            .collect();
        for workload in unwanted {
            let still_served = self.begin_giving_back(&workload, |id| kept.contains(id));
            kept.extend(still_served);
        }
        let removed: Vec<ServiceId> = self
            .services
            .records()
            .map(|(id, _)| id.clone())
            .filter(|id| !kept.contains(id))
            .collect();
        for service in &removed {
            self.withdraw(service);
        }
        for service in &own {
            self.register(service);
            self.services.change(&service.id, |record| record.state.opt_in = None);
        }
        self.own_services = own;
        for (service, opt_in) in borrowed {
            self.borrow(service, opt_in);
        }
        self.cache.follow(self.sources(), &self.handles);
        self.cache.mark_namespace_changed("");
    }

    fn sources(&self) -> BTreeSet<WatchSource> {
        let install = &self.services.install;
        let mut sources = BTreeSet::new();
        let mut read = |namespace: String, kinds: &[Kind]| {
            sources.extend(
                kinds.iter().map(|&kind| WatchSource { namespace: namespace.clone(), kind }),
            );
        };
        read(install.namespace.clone(), &OWN_KINDS);
        let everywhere = install.namespace_selector.as_ref().map(|_| String::new());
        for namespace in install
            .watch_namespaces
            .iter()
            .map(|name| install.watch_for(name))
            .chain(everywhere.clone())
        {
            read(namespace.clone(), &[Kind::Deployment, Kind::StatefulSet, Kind::Pod]);
            read(namespace, &SURROUNDING_KINDS);
        }
        if let Some(namespace) = everywhere {
            read(namespace, &[Kind::Namespace]);
        }
        for (workload, _) in
            self.borrowings.iter().filter(|(_, borrowing)| borrowing.borrowed.is_served())
        {
            read(
                install.watch_for(&workload.namespace),
                &[workload.kind.into(), Kind::Pod, Kind::Autoscaler],
            );
        }
        sources
    }

    /// Tells the planner of every service, if that is due.
    pub(super) fn send_catalog(&mut self) {
        if std::mem::take(&mut self.is_catalog_due) {
            let borrowed =
                self.borrowings.values().filter_map(|borrowing| borrowing.published.clone());
            let all = self.own_services.iter().cloned().chain(borrowed).collect();
            self.services
                .events
                .retain(|event| !matches!(event, Event::Added(_) | Event::Removed(_)));
            self.services.events.insert(0, Event::Configured(self.opt_ins.limits, all));
        }
    }

    pub(super) fn register(&mut self, service: &Service) {
        if service.scaling.target_cpu_milli.or(service.scaling.target_memory_mib).is_none() {
            self.handles.warnings.set(Some(&service.id), usage::TOPIC, None);
        }
        self.services.change(&service.id, |record| {
            record.hosts = service.probe_hosts();
            record.configured = Some(Arc::new(service.release.clone()));
        });
    }

    pub(super) fn withdraw(&mut self, service: &ServiceId) {
        self.services.change(service, |record| {
            record.configured = None;
            record.state.opt_in = None;
            record.gateway_policy = None;
        });
    }

    /// Finds out whether a workload that has changed is a service's, or no longer is.
    pub(super) fn review(&mut self, workload: Workload) {
        if let WorkloadLookup::Known(observed, _) = self.cache.about(&workload) {
            if let Some(Role::Owned(owned)) = observed.map(|observed| &observed.role)
                && workload == self.services.install.workload(workload.name.clone())
                && observed.is_some_and(|observed| observed.replicas > 0)
            {
                self.services.inherit(&workload, owned);
            }
            if let Some(target) = self.services.targets.get(&workload) {
                self.services.reshaped.insert(target.service.clone());
            }
            self.review_opt_in(&workload);
        }
        self.review_borrowed(&workload);
        self.services.changed.insert(workload);
    }

    fn review_opt_in(&mut self, workload: &Workload) {
        let borrowed = self.borrowings.get(workload).map(|borrowing| &borrowing.borrowed);
        let prior = PriorState {
            is_accepted: self.opt_ins.is_accepted(workload),
            is_inherited: borrowed.is_some_and(|borrowed| borrowed.record.is_inherited),
        };
        let install = &self.services.install;
        let context = self.cache.workload(workload).map(|observed| WorkloadContext {
            workload,
            observed,
            cache: &self.cache,
            install,
        });
        // A namespace's label leaves alone the workloads that a file names.
        let is_in_file =
            borrowed.is_some_and(|borrowed| borrowed.choice.is_none() && !borrowed.is_leaving);
        let has_label = |context: &WorkloadContext<'_>| {
            context.observed.marks().is_some_and(|marks| marks.enabled.is_some())
        };
        let asking = context.filter(|context| !is_in_file || has_label(context));
        let request = asking
            .and_then(|context| opt_in_request::request(context, prior, &self.opt_ins.defaults));
        let validate = |annotated: &Annotated| {
            context.map_or(Ok(()), |context| opt_in_request::validate(context, prior, annotated))
        };
        let limits = self.opt_ins.limits;
        for change in self.opt_ins.observe(workload, request, validate) {
            match change {
                Change::Accepted(annotated, annotations) => {
                    self.record(workload, Notice::accepted(how_it_is_served(&annotated.service)));
                    self.borrow(annotated.service, Some((annotations, annotated.choice)));
                }
                Change::Withdrawn => {
                    self.record(workload, Notice::given_back());
                    self.begin_giving_back(workload, |_| false);
                }
                Change::Refused(why) => {
                    let warning = why.as_ref().map(|why| format!("{workload}: {why}"));
                    self.handles.warnings.set(None, &workload.to_string(), warning);
                    if let Some(why) = why {
                        self.record(workload, Notice::refused(why));
                    }
                    continue;
                }
            }
            // It may have given up what another one is waiting for, or be what wakes the rest of its group.
            self.cache.mark_changed(self.opt_ins.refused().cloned());
            self.cache.mark_namespace_changed(&workload.namespace);
        }
        self.is_catalog_due |= self.opt_ins.limits != limits;
    }
}

fn how_it_is_served(service: &Service) -> String {
    let routes: Vec<String> = service.routes.iter().map(ToString::to_string).collect();
    let at = if routes.is_empty() { String::new() } else { format!(" at {}", routes.join(", ")) };
    let group =
        service.group.as_ref().map_or(String::new(), |group| format!(", in the group {group}"));
    format!("Serving as {}{at}{group}", service.id)
}

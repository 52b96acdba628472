//! This keeps track of which services there are: those in the files, and the workloads that opt in.

use std::collections::HashSet;
use std::sync::Arc;

use rouse_shared::config::{Config, Service, Workload};
use rouse_shared::name::ServiceId;

use super::Operator;
use crate::planner::Event;
use crate::platforms::kubernetes::api::Kind;
use crate::platforms::kubernetes::cache::WorkloadLookup;
use crate::platforms::kubernetes::notices::Notice;
use crate::platforms::kubernetes::opt_in::{Change, OptIns};
use crate::platforms::kubernetes::usage;
use crate::platforms::kubernetes::watch::WatchSource;
use crate::platforms::kubernetes::workload::{Annotations, Role};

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
        let opted_in = self
            .opt_ins
            .accepted()
            .map(|(_, annotations, service)| (service.clone(), Some(annotations.clone())));
        let all: Vec<_> =
            config.services.into_iter().map(|service| (service, None)).chain(opted_in).collect();
        self.services.events.push(Event::Configured(
            config.limits,
            all.iter().map(|(service, _)| service.clone()).collect(),
        ));
        let kept: HashSet<&ServiceId> = all.iter().map(|(service, _)| &service.id).collect();
        let removed: Vec<ServiceId> = self
            .services
            .records()
            .map(|(id, _)| id.clone())
            .filter(|id| !kept.contains(id))
            .collect();
        for service in &removed {
            self.withdraw(service);
        }
        for (service, annotations) in all {
            self.register(service, annotations);
        }

        let source = |namespace: &String, kind| WatchSource { namespace: namespace.clone(), kind };
        let own = [Kind::ConfigMap, Kind::NetworkPolicy, Kind::Deployment, Kind::Pod]
            .map(|kind| source(&self.services.install.namespace, kind));
        let watched = self.watch_namespaces.iter().flat_map(|at| {
            [Kind::Deployment, Kind::StatefulSet, Kind::Pod].map(|kind| source(at, kind))
        });
        let named = self
            .services
            .targets
            .keys()
            .flat_map(|at| [at.kind.into(), Kind::Pod].map(|kind| source(&at.namespace, kind)));
        self.cache.follow(
            own.into_iter().chain(watched).chain(named).collect(),
            &self.services.install.installation,
            &self.handles,
        );
        let known: Vec<Workload> = self.cache.workloads().cloned().collect();
        self.cache.changed.extend(known);
    }

    fn register(&mut self, service: Service, annotations: Option<Annotations>) {
        let hosts = service.probe_hosts();
        let Service { id, release, scaling, .. } = service;
        if scaling.target_cpu_milli.or(scaling.target_memory_mib).is_none() {
            self.handles.warnings.set(Some(&id), usage::TOPIC, None);
        }
        self.services.change(&id, |record| {
            record.state.opt_in = release.workload().cloned().zip(annotations);
            record.hosts = hosts;
            record.configured = Some(Arc::new(release));
        });
    }

    fn withdraw(&mut self, service: &ServiceId) {
        self.services.change(service, |record| {
            record.configured = None;
            record.state.opt_in = None;
        });
    }

    /// Finds out whether a workload that has changed is a service's, or no longer is.
    pub(super) fn review(&mut self, workload: Workload) {
        let WorkloadLookup::Known(observed, _) = self.cache.about(&workload) else {
            self.services.changed.insert(workload);
            return;
        };
        if let Some(Role::Owned(owned)) = observed.map(|observed| &observed.role)
            && workload == self.services.install.workload(workload.name.clone())
            && observed.is_some_and(|observed| observed.replicas > 0)
        {
            self.services.inherit(&workload, owned);
        }
        if let Some(target) = self.services.targets.get(&workload) {
            self.services.reshaped.insert(target.service.clone());
        }
        let may_opt_in = self.watch_namespaces.contains(&workload.namespace);
        for change in self.opt_ins.observe(&workload, observed.filter(|_| may_opt_in)) {
            match change {
                Change::Accepted(service, annotations) => {
                    let routes: Vec<String> =
                        service.routes.iter().map(ToString::to_string).collect();
                    self.record(
                        &workload,
                        Notice::accepted(format!(
                            "Serving as {} at {}",
                            service.id,
                            routes.join(", ")
                        )),
                    );
                    self.services.events.push(Event::Added(service.clone()));
                    self.register(*service, Some(annotations));
                }
                Change::Withdrawn(service) => {
                    self.services.events.push(Event::Removed(service.clone()));
                    self.withdraw(&service);
                }
                Change::Refused(why) => {
                    let warning = why.as_ref().map(|why| format!("{workload}: {why}"));
                    self.handles.warnings.set(None, &workload.to_string(), warning);
                    if let Some(why) = why {
                        self.record(&workload, Notice::refused(why));
                    }
                    continue;
                }
            }
            // It may have given up what another one is waiting for.
            self.cache.changed.extend(self.opt_ins.refused().cloned());
        }
        self.services.changed.insert(workload);
    }
}

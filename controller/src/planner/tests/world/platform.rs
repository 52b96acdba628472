//! This is the model platform, whose processes become ready and exit when a test says so.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};

use rouse_shared::config::Release;
use rouse_shared::link::Snapshot;
use rouse_shared::name::{InstanceId, ServiceId};

use super::{Process, World, id};
use crate::planner::{Event, Failure, InstanceState, Observation};

impl World {
    pub(super) fn launch(&mut self, service: ServiceId, instance: InstanceId, release: Release) {
        let port = release.local_port;
        assert!(
            port.is_none()
                || self.processes.values().all(|process| process.release.local_port != port),
            "port taken"
        );
        let process = Process {
            service: service.clone(),
            release,
            state: InstanceState::Starting,
            is_frozen: false,
        };
        let launched = Observation::Launched { address: address(instance, &process), pid: None };
        self.planner.handle(Event::Observed(service, instance, launched), self.now);
        self.processes.insert(instance, process);
        self.starts += 1;
    }

    /// Checks the first law, that nothing is stopped or frozen under a request, or while it could
    /// be sent one.
    pub(super) fn signal(&mut self, instance: InstanceId) -> &mut Process {
        assert!(self.in_flight_on(instance) == 0, "stopped under a request");
        let mut known =
            self.snapshots.values().chain(&self.down).flat_map(|snapshot| &snapshot.endpoints);
        assert!(known.all(|endpoint| endpoint.instance != instance), "stopped while in routing");
        self.processes.get_mut(&instance).unwrap()
    }

    pub fn in_state(&self, state: InstanceState) -> Vec<InstanceId> {
        self.processes
            .iter()
            .filter(|(_, process)| process.state == state)
            .map(|(id, _)| *id)
            .collect()
    }

    /// Returns the program's name of each instance in that state, oldest first.
    pub fn versions(&self, state: InstanceState) -> String {
        let version = |id| {
            format!("{:?}", self.processes[id].release.program)
                .replace(|c: char| !c.is_numeric(), "")
        };
        self.in_state(state).iter().map(version).collect()
    }

    /// Returns the names of the services that have an instance in that state, in order.
    pub fn names(&self, state: InstanceState) -> String {
        let name = |id| self.processes[id].service.service();
        Vec::from_iter(BTreeSet::from_iter(self.in_state(state).iter().map(name))).join(" ")
    }

    pub fn instance_of(&self, name: &str) -> InstanceId {
        *self.processes.iter().find(|(_, process)| process.service == id(name)).unwrap().0
    }

    pub fn snapshot(&self, name: &str) -> &Snapshot {
        &self.snapshots[&id(name)]
    }

    pub fn become_ready(&mut self, instance: InstanceId) {
        let process = self.processes.get_mut(&instance).unwrap();
        process.state = InstanceState::Ready;
        let service = process.service.clone();
        self.send(Event::Observed(service, instance, Observation::Ready));
    }

    pub fn exit(&mut self, instance: InstanceId) {
        let service = self.processes.remove(&instance).unwrap().service;
        while let Some(broken) =
            self.requests.iter().position(|request| request.on.is_some_and(|on| on.0 == instance))
        {
            self.finish(broken);
        }
        self.send(Event::Observed(
            service.clone(),
            instance,
            Observation::Exited(Failure::new("exited")),
        ));
        self.send(Event::Observed(service, instance, Observation::Gone));
    }

    pub fn become_unhealthy(&mut self, instance: InstanceId) {
        let service = self.processes[&instance].service.clone();
        self.send(Event::Observed(service, instance, Observation::Unhealthy(Failure::new("ill"))));
    }
}

pub(super) fn address(instance: InstanceId, process: &Process) -> SocketAddr {
    let ip = Ipv6Addr::from_bits(instance.0.into());
    (ip, process.release.local_port.unwrap_or(1)).into()
}

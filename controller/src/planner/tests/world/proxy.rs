//! This is the model proxy, and its link, which delivers a message when a test says so.

use std::collections::BTreeMap;

use rouse_shared::link::{Demand, Gate, Hello, Holding, Outcomes, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

use super::{Request, World, id};
use crate::planner::{Event, InstanceState};

const PROXY: ProxyId = ProxyId(1);

impl World {
    pub fn cut_link(&mut self) {
        self.down.clear();
        self.up.clear();
        if let Some(proxy) = self.link.take() {
            self.send(Event::ProxyLost(proxy));
        }
    }

    pub fn connect(&mut self) {
        if self.link.is_none() {
            let hello = Hello { proxy: PROXY, holdings: self.holdings(), ..Hello::default() };
            self.send(Event::ProxyJoined { hello, is_relayed: false });
            self.link = Some(PROXY);
            self.down.clear();
            self.up.clear();
            // Those that are not sent again are gone, and acknowledge nothing.
            for snapshot in self.snapshots.values_mut() {
                snapshot.gate = Gate::Removed;
                snapshot.endpoints = vec![];
                snapshot.generation = 0;
            }
            let whole: Vec<Snapshot> = self.planner.snapshots().cloned().collect();
            self.snapshots
                .extend(whole.into_iter().map(|snapshot| (snapshot.service.clone(), snapshot)));
            for snapshot in self.snapshots.clone().into_values() {
                self.apply(snapshot);
            }
        }
    }

    pub fn deliver_down(&mut self) -> bool {
        let message = self.down.pop_front().filter(|_| self.link.is_some());
        message.map(|snapshot| self.apply(snapshot)).is_some()
    }

    pub fn deliver_up(&mut self) -> bool {
        let message = self.link.zip(self.up.pop_front());
        message.map(|(proxy, demand)| self.send(Event::Demand(proxy, demand))).is_some()
    }

    /// Delivers everything that either side has to say.
    pub fn deliver(&mut self) {
        self.connect();
        for _ in 0..10_000 {
            if !(self.deliver_down() | self.deliver_up()) {
                return;
            }
        }
        panic!("the proxy and the controller never stop talking");
    }

    fn apply(&mut self, snapshot: Snapshot) {
        let service = snapshot.service.clone();
        self.snapshots.insert(service.clone(), snapshot);
        self.serve(&service);
        self.report(&service);
    }

    fn holdings(&self) -> Vec<Holding> {
        let of_each = self.snapshots.values().flat_map(|snapshot| {
            snapshot.endpoints.iter().map(|endpoint| Holding {
                service: snapshot.service.clone(),
                instance: endpoint.instance,
                slots: share(snapshot, endpoint.instance),
                busy: self.in_flight_on(endpoint.instance),
            })
        });
        of_each.collect()
    }

    pub fn arrive(&mut self, name: &str) {
        let service = id(name);
        let Some(snapshot) = self.snapshots.get(&service) else { return };
        if self.of(&service).count() < snapshot.policy.most_requests(snapshot.ceiling) as usize {
            self.requests.push(Request { service: service.clone(), on: None });
            self.serve(&service);
            if self.of(&service).any(|request| request.on.is_none()) {
                self.report(&service);
            }
        }
    }

    pub fn finish(&mut self, index: usize) {
        let Request { service, on } = self.requests.remove(index);
        self.unreported.entry(service.clone()).or_default().0 = Some(self.now);
        self.serve(&service);
        let is_routed = |instance| {
            self.snapshots[&service].endpoints.iter().any(|endpoint| endpoint.instance == instance)
        };
        if on.is_some_and(|(instance, _)| !is_routed(instance) && self.in_flight_on(instance) == 0)
        {
            self.report(&service);
        }
    }

    /// Sends a request to the only service, whose instance answers it well or with a 5xx.
    pub fn exchange(&mut self, name: &str, is_success: bool) {
        self.arrive(name);
        let (instance, _) = self.requests[0].on.unwrap();
        self.outcomes
            .push((instance, Outcomes { has_succeeded: is_success, has_failed: !is_success }));
        self.finish(0);
    }

    pub fn finish_in_flight(&mut self) {
        while let Some(index) = self.requests.iter().position(|request| request.on.is_some()) {
            self.finish(index);
        }
    }

    pub fn held(&self) -> usize {
        self.requests.iter().filter(|request| request.on.is_none()).count()
    }

    pub fn in_flight_on(&self, instance: InstanceId) -> u32 {
        self.requests.iter().filter(|request| request.on.is_some_and(|on| on.0 == instance)).count()
            as u32
    }

    fn of(&self, service: &ServiceId) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |request| request.service == *service)
    }

    fn serve(&mut self, service: &ServiceId) {
        let snapshot = self.snapshots[service].clone();
        while let Some(index) = self
            .requests
            .iter()
            .position(|request| request.service == *service && request.on.is_none())
        {
            if snapshot.gate != Gate::Open {
                self.requests.remove(index);
                self.refused.push(snapshot.gate);
                self.unreported.entry(service.clone()).or_default();
                continue;
            }
            let listening = snapshot
                .endpoints
                .iter()
                .map(|endpoint| endpoint.instance)
                .filter(|instance| self.processes.contains_key(instance));
            let with_room = listening
                .filter(|&instance| self.in_flight_on(instance) < share(&snapshot, instance));
            let Some(free) = with_room.min_by_key(|&instance| self.in_flight_on(instance)) else {
                break;
            };
            assert!(
                self.processes[&free].state == InstanceState::Ready
                    && !self.processes[&free].is_frozen
            );
            self.requests[index].on = Some((free, self.now));
        }
    }

    pub(super) fn report(&mut self, service: &ServiceId) {
        let (ended, integral) = self.unreported.remove(service).unwrap_or_default();
        let busy: BTreeMap<_, _> = self
            .of(service)
            .filter_map(|request| request.on)
            .map(|(on, _)| (on, self.in_flight_on(on)))
            .collect();
        self.up.push_back(Demand {
            service: service.clone(),
            generation: self.snapshots[service].generation,
            requests: self.of(service).count() as u32,
            held: self.of(service).filter(|request| request.on.is_none()).count() as u32,
            at_micros: (self.now - self.epoch).as_micros() as u64,
            request_micros: integral.as_micros() as u64,
            ended: 0,
            ended_micros_ago: ended.map(|at| (self.now - at).as_micros() as u64),
            busy: busy.into_iter().collect(),
            refused: vec![],
            spent: vec![],
            function: None,
            streams: 0,
            streaming: Vec::new(),
            outcomes: std::mem::take(&mut self.outcomes),
            resting: 0,
            port_error: None,
        });
    }
}

fn share(snapshot: &Snapshot, instance: InstanceId) -> u32 {
    snapshot.shares.iter().find(|share| share.instance == instance).map_or(0, |share| share.slots)
}

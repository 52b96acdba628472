//! This is a model of several gateways and one service, whose links deliver only when a test says so. The first
//! gateway is the owner.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rouse_shared::link::{Demand, Endpoint, Hello, Holding, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId};

use super::world::{check, id, service};

use crate::planner::*;

pub const MOMENT: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Gateway {
    is_linked: bool,
    roster: BTreeSet<ProxyId>,
    down: VecDeque<Snapshot>,
    up: VecDeque<Demand>,
    generation: u64,
    shares: Vec<(Endpoint, u32)>,
    pub in_flight: Vec<Endpoint>,
    pub held: u32,
    pub served: u32,
}

pub struct Cluster {
    text: String,
    limit: usize,
    pub now: Instant,
    pub planner: Planner,
    /// The pods are keyed by the id that the present owner knows each by.
    pub pods: BTreeMap<InstanceId, SocketAddr>,
    pub gateways: Vec<Gateway>,
    random: Rng,
}

/// No address is used twice here.
fn known_as(address: SocketAddr) -> Observation {
    let SocketAddr::V6(address) = address else { panic!() };
    Observation::KnownAs(InstanceId(!(address.ip().to_bits() as u64)))
}

impl Gateway {
    fn busy(&self, on: Endpoint) -> u32 {
        self.in_flight.iter().filter(|endpoint| endpoint.instance == on.instance).count() as u32
    }

    fn serve_and_report(&mut self) {
        while let Some(&(free, _)) = self
            .shares
            .iter()
            .find(|(endpoint, slots)| self.held > 0 && self.busy(*endpoint) < *slots)
        {
            self.in_flight.push(free);
            self.held -= 1;
            self.served += 1;
        }
        let busy: BTreeMap<_, _> = self
            .in_flight
            .iter()
            .map(|endpoint| (endpoint.instance, self.busy(*endpoint)))
            .collect();
        self.up.push_back(Demand {
            service: id("api"),
            generation: self.generation,
            requests: self.held + self.in_flight.len() as u32,
            held: self.held,
            at_micros: 0,
            request_micros: 0,
            ended: 0,
            ended_micros_ago: None,
            busy: busy.into_iter().collect(),
            refused: vec![],
            spent: vec![],
            function: None,
            streams: 0,
            streaming: Vec::new(),
            outcomes: Vec::new(),
            resting: 0,
            port_error: None,
        });
    }
}

impl Cluster {
    pub fn new(gateways: usize, limit: usize, serverless: &str) -> Self {
        let text = service("api", 1, "", &format!("max_concurrency = {limit}\n{serverless}"));
        let now = Instant::now();
        let planner = Planner::new(HashMap::new(), Duration::ZERO, 0, now, now);
        let gateways = (0..gateways).map(|_| Gateway::default()).collect();
        let mut cluster = Self {
            text,
            limit,
            now,
            planner,
            pods: BTreeMap::new(),
            gateways,
            random: Rng::with_seed(0),
        };
        cluster.change_owner();
        cluster.connect_all();
        cluster.wait(Duration::from_secs(3));
        cluster
    }

    /// As on Kubernetes, the new owner gives the pods new ids.
    pub fn change_owner(&mut self) {
        let config = check(&self.text);
        let now = self.now;
        let release = config.services[0].release.id();
        let has_peers = self.planner.has_peers();
        self.planner = Planner::new(
            HashMap::new(),
            Duration::from_secs(600),
            self.random.u64(..1 << 60),
            now,
            now,
        )
        .among_gateways(has_peers, now);
        self.planner.handle(Event::Configured(config.limits, config.services), now);
        self.pods =
            self.pods.values().map(|address| (InstanceId(self.random.u64(..)), *address)).collect();
        for (&instance, &address) in &self.pods {
            let state = InstanceState::Ready;
            let address = Some(address);
            let adopted = Adopted {
                service: id("api"),
                instance,
                release,
                state,
                address,
                http2: false,
                pid: None,
                host_port: None,
            };
            self.planner.handle(Event::Adopted(adopted), now);
            self.planner
                .handle(Event::Observed(id("api"), instance, known_as(self.pods[&instance])), now);
        }
        for gateway in &mut self.gateways {
            gateway.is_linked = false;
        }
        self.act();
    }

    pub fn send(&mut self, event: Event) {
        self.planner.handle(event, self.now);
        self.act();
    }

    pub fn act(&mut self) {
        for action in self.planner.plan(self.now) {
            match action {
                Action::Start(_, instance, _) => {
                    let address = (Ipv6Addr::from_bits(instance.0.into()), 80).into();
                    self.pods.insert(instance, address);
                    for seen in [
                        Observation::Launched { address, pid: None },
                        known_as(address),
                        Observation::Ready,
                    ] {
                        self.planner.handle(Event::Observed(id("api"), instance, seen), self.now);
                    }
                }
                Action::Stop(instance) => {
                    let address = self.pods.remove(&instance).unwrap();
                    assert_eq!(self.in_flight_at(address), 0, "stopped under a request");
                    self.planner
                        .handle(Event::Observed(id("api"), instance, Observation::Gone), self.now);
                }
                Action::Publish(snapshot) => {
                    for gateway in &mut self.gateways {
                        gateway.down.push_back(*snapshot.clone());
                    }
                }
                _ => {}
            }
        }
        for gateway in self.gateways.iter_mut().filter(|gateway| gateway.is_linked) {
            gateway.roster = self.planner.roster();
        }
    }

    pub fn connect(&mut self, index: usize) {
        let gateway = &self.gateways[index];
        if gateway.is_linked {
            return;
        }
        let all =
            gateway.in_flight.iter().map(|endpoint| (*endpoint, 0)).chain(gateway.shares.clone());
        let holding = |(endpoint, slots): (Endpoint, u32)| {
            (
                endpoint.instance,
                Holding {
                    service: id("api"),
                    instance: endpoint.instance,
                    slots,
                    busy: gateway.busy(endpoint),
                },
            )
        };
        let holdings = BTreeMap::from_iter(all.map(holding)).into_values().collect();
        let hello = Hello {
            proxy: ProxyId(index as u64),
            is_draining: false,
            roster: gateway.roster.clone(),
            holdings,
        };
        self.send(Event::ProxyJoined { hello, is_relayed: index > 0 });
        let gateway = &mut self.gateways[index];
        gateway.is_linked = true;
        gateway.roster = self.planner.roster();
        gateway.up = VecDeque::new();
        gateway.down = self.planner.snapshots().cloned().collect();
        self.deliver_down(index);
    }

    pub fn connect_all(&mut self) {
        for index in 0..self.gateways.len() {
            self.connect(index);
        }
    }

    pub fn cut(&mut self, index: usize) {
        if std::mem::take(&mut self.gateways[index].is_linked) {
            self.send(Event::ProxyLost(ProxyId(index as u64)));
        }
    }

    pub fn deliver_down(&mut self, index: usize) -> bool {
        let gateway = &mut self.gateways[index];
        let Some(snapshot) = gateway.down.pop_front().filter(|_| gateway.is_linked) else {
            return false;
        };
        let own = |on: &Endpoint| {
            snapshot
                .shares
                .iter()
                .find(|share| (share.instance, share.proxy) == (on.instance, ProxyId(index as u64)))
        };
        gateway.shares = snapshot
            .endpoints
            .iter()
            .map(|endpoint| (*endpoint, own(endpoint).map_or(0, |share| share.slots)))
            .collect();
        gateway.generation = snapshot.generation;
        self.serve(index);
        true
    }

    pub fn deliver_up(&mut self, index: usize) -> bool {
        let gateway = &mut self.gateways[index];
        let demand = gateway.up.pop_front().filter(|_| gateway.is_linked);
        demand.map(|demand| self.send(Event::Demand(ProxyId(index as u64), demand))).is_some()
    }

    /// Checks the law that no instance ever has more requests than it takes.
    fn serve(&mut self, index: usize) {
        self.gateways[index].serve_and_report();
        assert!(
            self.pods.values().all(|address| self.in_flight_at(*address) <= self.limit),
            "over the limit"
        );
    }

    fn in_flight_at(&self, address: SocketAddr) -> usize {
        self.gateways
            .iter()
            .flat_map(|gateway| &gateway.in_flight)
            .filter(|endpoint| endpoint.address == address)
            .count()
    }

    pub fn in_flight(&self) -> Vec<usize> {
        self.gateways.iter().map(|gateway| gateway.in_flight.len()).collect()
    }

    pub fn arrive(&mut self, index: usize, count: u32) {
        self.gateways[index].held += count;
        self.serve(index);
    }

    /// Ends the request that began last.
    pub fn finish(&mut self, index: usize) {
        self.gateways[index].in_flight.pop();
        self.serve(index);
    }

    pub fn wait(&mut self, period: Duration) {
        let end = self.now + period;
        for _ in 0..100_000 {
            self.act();
            if (0..self.gateways.len())
                .filter(|&index| self.deliver_down(index) | self.deliver_up(index))
                .count()
                > 0
            {
            } else if self.now == end {
                return;
            } else {
                self.now = self.planner.next_deadline().map_or(end, |deadline| deadline.min(end));
            }
        }
        panic!("the proxies and the owner never stop talking");
    }
}

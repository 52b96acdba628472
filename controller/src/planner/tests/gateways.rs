//! These tests cover several proxies and one service, whose links deliver only when a test says so.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rouse_shared::link::{ABSENCE, Demand, Endpoint, Hello, Holding, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId};

use super::world::{check, id, service};

use crate::planner::*;

const MOMENT: Duration = Duration::from_millis(30);

#[derive(Default)]
struct Gateway {
    is_linked: bool,
    roster: BTreeSet<ProxyId>,
    down: VecDeque<Snapshot>,
    up: VecDeque<Demand>,
    generation: u64,
    shares: Vec<(Endpoint, u32)>,
    in_flight: Vec<Endpoint>,
    held: u32,
    served: u32,
}

struct Cluster {
    text: String,
    limit: usize,
    now: Instant,
    planner: Planner,
    /// The pods are keyed by the id that the present owner knows each by.
    pods: BTreeMap<InstanceId, SocketAddr>,
    gateways: Vec<Gateway>,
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
    fn new(gateways: usize, limit: usize, serverless: &str) -> Self {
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
    fn change_owner(&mut self) {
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

    fn send(&mut self, event: Event) {
        self.planner.handle(event, self.now);
        self.act();
    }

    fn act(&mut self) {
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

    fn connect(&mut self, index: usize) {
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
        self.send(Event::ProxyJoined(Hello {
            proxy: ProxyId(index as u64),
            is_draining: false,
            roster: gateway.roster.clone(),
            holdings,
        }));
        let gateway = &mut self.gateways[index];
        gateway.is_linked = true;
        gateway.roster = self.planner.roster();
        gateway.up = VecDeque::new();
        gateway.down = self.planner.snapshots().cloned().collect();
        self.deliver_down(index);
    }

    fn connect_all(&mut self) {
        for index in 0..self.gateways.len() {
            self.connect(index);
        }
    }

    fn cut(&mut self, index: usize) {
        if std::mem::take(&mut self.gateways[index].is_linked) {
            self.send(Event::ProxyLost(ProxyId(index as u64)));
        }
    }

    fn deliver_down(&mut self, index: usize) -> bool {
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

    fn deliver_up(&mut self, index: usize) -> bool {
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

    fn in_flight(&self) -> Vec<usize> {
        self.gateways.iter().map(|gateway| gateway.in_flight.len()).collect()
    }

    fn arrive(&mut self, index: usize, count: u32) {
        self.gateways[index].held += count;
        self.serve(index);
    }

    /// Ends the request that began last.
    fn finish(&mut self, index: usize) {
        self.gateways[index].in_flight.pop();
        self.serve(index);
    }

    fn wait(&mut self, period: Duration) {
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

#[test]
fn a_gateway_borrows_what_the_others_do_not_need_and_gives_it_back_as_its_requests_end() {
    let mut cluster = Cluster::new(2, 8, "");
    cluster.arrive(0, 20);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [8, 0]);
    cluster.arrive(1, 20);
    for _ in 0..10 {
        cluster.wait(MOMENT);
        cluster.finish(0);
    }
    assert_eq!(cluster.in_flight(), [4, 4]);
}

#[test]
fn three_gateways_take_turns_at_one_slot() {
    let mut cluster = Cluster::new(3, 1, "");
    for index in 0..3 {
        cluster.arrive(index, 100);
    }
    for _ in 0..60 {
        cluster.wait(MOMENT);
        assert_eq!(cluster.in_flight().iter().sum::<usize>(), 1);
        for index in 0..3 {
            cluster.finish(index);
        }
    }
    assert!(cluster.gateways.iter().all(|gateway| (19..=21).contains(&gateway.served)));
}

#[test]
fn an_endless_request_keeps_only_its_own_slot_from_the_other_gateway() {
    let mut cluster = Cluster::new(2, 1, "min_replicas = 2\nmax_replicas = 2");
    cluster.arrive(0, 50);
    cluster.wait(MOMENT);
    cluster.arrive(1, 1);
    cluster.wait(MOMENT);
    cluster.finish(0);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [1, 1]);
}

#[test]
fn a_silent_gateway_keeps_its_slots_for_ten_seconds_and_holds_up_a_stop_for_thirty() {
    let mut cluster = Cluster::new(2, 2, "idle_seconds = 5");
    cluster.cut(1);
    cluster.arrive(0, 2);
    cluster.wait(Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.in_flight(), [1, 0]);
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [2, 0]);

    for _ in 0..2 {
        cluster.finish(0);
    }
    cluster.planner.command(&id("api"), Command::Sleep, cluster.now).unwrap();
    cluster.wait(ABSENCE - Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.pods.len(), 1);
    cluster.wait(MOMENT);
    assert_eq!(cluster.pods.len(), 0);
}

#[test]
fn a_new_owner_leaves_each_gateway_what_it_had_and_waits_for_one_that_only_the_others_name() {
    let mut cluster = Cluster::new(2, 4, "");
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 4);
    cluster.wait(Duration::from_secs(9));
    cluster.arrive(1, 4);
    assert_eq!(cluster.in_flight(), [2, 2]);
}

#[test]
fn a_new_owner_gives_out_no_slot_of_an_instance_that_only_a_silent_gateway_has_heard_of() {
    let mut cluster = Cluster::new(2, 1, "idle_seconds = 1");
    cluster.wait(ABSENCE * 2);
    assert_eq!(cluster.pods.len(), 0);
    cluster.arrive(1, 1);
    while cluster.in_flight() != [0, 1] {
        cluster.deliver_up(1);
        cluster.act();
        assert!(cluster.deliver_down(1));
    }
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 1);
    cluster.wait(Duration::from_secs(10) - MOMENT);
    assert_eq!(cluster.in_flight(), [0, 1]);
}

#[test]
fn a_new_owner_that_only_new_gateways_reach_stops_nothing_that_it_found_for_thirty_seconds() {
    let mut cluster = Cluster::new(2, 2, "");
    cluster.arrive(1, 1);
    cluster.wait(MOMENT);
    cluster.gateways[0] = Gateway::default();
    cluster.change_owner();
    cluster.connect(0);
    cluster.planner.command(&id("api"), Command::Sleep, cluster.now).unwrap();

    cluster.wait(ABSENCE - MOMENT);
    assert_eq!((cluster.pods.len(), cluster.in_flight()), (1, vec![0, 1]));
    cluster.finish(1);
    cluster.wait(MOMENT);
    assert_eq!(cluster.pods.len(), 0);
}

/// Restarts both parts of the first gateway, which then has a request, and hears from no other.
fn restart_cut_off(cluster: &mut Cluster) {
    cluster.gateways[0] = Gateway::default();
    cluster.change_owner();
    cluster.connect(0);
    cluster.arrive(0, 1);
}

#[test]
fn a_restarted_gateway_that_had_peers_leaves_them_their_slots_for_ten_seconds_each_time() {
    let mut cluster = Cluster::new(2, 1, "");
    for _ in 0..2 {
        restart_cut_off(&mut cluster);
        cluster.wait(Duration::from_secs(10) - MOMENT);
        assert_eq!(cluster.in_flight(), [0, 0]);
    }
    cluster.wait(MOMENT);
    assert_eq!(cluster.in_flight(), [1, 0]);
}

#[test]
fn a_restarted_gateway_whose_peers_had_left_waits_only_two_seconds_for_its_slots() {
    let mut cluster = Cluster::new(2, 1, "");
    cluster.gateways.pop();
    cluster.send(Event::ProxyLeft(ProxyId(1)));
    for _ in 0..2 {
        restart_cut_off(&mut cluster);
        cluster.wait(Duration::from_secs(2));
        assert_eq!(cluster.in_flight(), [1]);
    }
}

#[test]
fn no_order_of_events_overloads_an_instance_or_stops_it_under_a_request_or_starves_a_gateway() {
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(2..5);
        let most = random.usize(1..4);
        let mut cluster = Cluster::new(
            count,
            random.usize(1..6),
            &format!("max_replicas = {most}\nidle_seconds = 1\nstable_window_seconds = 1"),
        );
        for _ in 0..300 {
            let index = random.usize(..count);
            match random.u8(..100) {
                0..15 => cluster.arrive(index, random.u32(1..4)),
                15..40 => cluster.finish(index),
                40..60 => {
                    cluster.deliver_down(index);
                }
                60..80 => {
                    cluster.deliver_up(index);
                }
                80..88 => cluster.connect(index),
                88..90 => cluster.cut(index),
                90 => cluster.change_owner(),
                91 => {
                    let _ = cluster.planner.command(&id("api"), Command::Sleep, cluster.now);
                }
                92..98 => cluster.wait(MOMENT),
                _ => {
                    cluster.connect_all();
                    cluster.wait(Duration::from_millis(random.u64(..4000)));
                }
            }
        }
        // The first gateway never runs out of requests, and the others must still get through theirs.
        cluster.connect_all();
        cluster.arrive(0, 1_000_000);
        for _ in 0..500 {
            if cluster.gateways[1..].iter().any(|gateway| gateway.held > 0) {
                cluster.wait(MOMENT);
                for index in 0..count {
                    cluster.finish(index);
                }
            }
        }
        assert!(cluster.gateways[1..].iter().all(|gateway| gateway.held == 0), "seed {seed}");
    }
}

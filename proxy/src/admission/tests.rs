use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::{FutureExt, poll};
use rouse_shared::config::Limits;
use rouse_shared::config::{Affinity, Policy};
use rouse_shared::link::{Endpoint, Gate, RouteList, Share, Snapshot};
use rouse_shared::name::{InstanceId, ProxyId};
use tokio::sync::mpsc;

use super::load::Load;
use super::*;
use crate::telemetry::metrics::Metrics;

pub const PROXY: ProxyId = ProxyId(1);

struct Fixture {
    service: Arc<Service>,
    gateway_load: Arc<GatewayLoad>,
    requested_reports: mpsc::UnboundedReceiver<(ReportTrigger, Arc<Service>)>,
}

/// Returns a snapshot of two instances at most, with two slots each, and room for ten more requests
/// to wait.
pub fn snapshot(instances: &[u64]) -> Snapshot {
    let endpoint = |&id| Endpoint {
        instance: InstanceId(id),
        address: ([127, 0, 0, 1], 1000 + id as u16).into(),
        http2: false,
    };
    Snapshot {
        is_oneshot: false,
        service: "demo/api".parse().unwrap(),
        generation: 1,
        routes: RouteList::default(),
        is_followed: false,
        policy: Policy { max_concurrency: 2, queue_depth: 10, ..Policy::default() },
        ceiling: 2,
        gate: Gate::Open,
        endpoints: instances.iter().map(endpoint).collect(),
        shares: instances
            .iter()
            .map(|&id| Share { instance: InstanceId(id), proxy: PROXY, slots: 2 })
            .collect(),
        ports: Vec::new(),
        takes_tls: None,
        dependency: None,
        needs_ports: false,
        quiet_group: None,
    }
}

impl Fixture {
    fn new(instances: &[u64]) -> Self {
        let (report_requests, requested_reports) = mpsc::unbounded_channel();
        let metrics = Arc::new(Metrics::new().unwrap()).of("demo/api");
        let service = Service::new(snapshot(instances), metrics.into(), PROXY, &report_requests);
        let mut fixture = Self { service, gateway_load: Arc::default(), requested_reports };
        fixture.urgent_report();
        fixture
    }

    fn permit(&self) -> Permit {
        self.service.admit(&self.gateway_load, &Limits::default(), true).unwrap()
    }

    fn request(&self) -> impl Future<Output = Result<(Slot, Permit), Rejection>> + use<> {
        let mut permit = self.permit();
        async move { Ok((permit.slot().await?, permit)) }
    }

    fn warm_request(&self) -> (Slot, Permit) {
        self.request().now_or_never().unwrap().unwrap()
    }

    fn urgent_report(&mut self) -> Option<rouse_shared::link::Demand> {
        let urgent = std::iter::from_fn(|| self.requested_reports.try_recv().ok())
            .any(|(trigger, _)| trigger == ReportTrigger::Now);
        urgent.then(|| self.service.demand(ReportTrigger::Now))
    }
}

#[tokio::test]
async fn a_warm_request_tells_the_controller_nothing_and_a_held_one_tells_it_at_once() {
    let mut fixture = Fixture::new(&[1]);
    let _warm = [fixture.warm_request(), fixture.warm_request()];
    assert_eq!(fixture.urgent_report(), None);

    let mut third = pin!(fixture.request());
    assert!(poll!(&mut third).is_pending());
    let demand = fixture.urgent_report().unwrap();
    assert_eq!((demand.requests, demand.held), (3, 1));
}

#[tokio::test]
async fn held_requests_count_towards_both_limits_and_leave_no_trace() {
    let fixture = Fixture::new(&[]);
    let permits: Vec<Permit> = (0..14).map(|_| fixture.permit()).collect();
    assert_eq!(
        fixture.service.admit(&fixture.gateway_load, &Limits::default(), true).err(),
        Some(Rejection::ServiceBusy)
    );
    drop(permits);
    let _only = fixture
        .service
        .admit(&fixture.gateway_load, &Limits { max_requests: 1, ..Limits::default() }, true)
        .unwrap();
    assert_eq!(
        fixture
            .service
            .admit(&fixture.gateway_load, &Limits { max_requests: 1, ..Limits::default() }, true)
            .err(),
        Some(Rejection::GatewayBusy)
    );
}

#[tokio::test]
async fn slots_go_to_held_requests_in_order_skipping_those_who_left() {
    let fixture = Fixture::new(&[1]);
    let first = fixture.warm_request();
    let second = fixture.warm_request();
    let mut held: Vec<_> = (0..4).map(|_| Box::pin(fixture.request())).collect();
    for request in &mut held {
        assert!(poll!(request).is_pending());
    }
    drop(held.remove(0));
    drop((first, second));
    assert!(poll!(&mut held[2]).is_pending());
    let _served = (held.remove(0).await.unwrap(), held.remove(0).await.unwrap());
    assert_eq!(fixture.service.requests(), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_request_is_held_no_longer_than_the_startup_timeout() {
    let fixture = Fixture::new(&[]);
    let began = tokio::time::Instant::now();
    assert_eq!(fixture.request().await.err(), Some(Rejection::StartTimeout));
    assert_eq!(began.elapsed(), Duration::from_secs(60));
    assert_eq!(fixture.service.requests(), (0, 0));
}

#[tokio::test]
async fn a_failed_first_start_fails_its_waiters_and_turns_later_requests_away() {
    let fixture = Fixture::new(&[]);
    let mut held = pin!(fixture.request());
    assert!(poll!(&mut held).is_pending());
    fixture.service.apply(Snapshot { gate: Gate::NoGoodRelease, ..snapshot(&[]) });
    assert_eq!(held.await.err(), Some(Rejection::StartFailed));
    assert_eq!(
        fixture.service.admit(&fixture.gateway_load, &Limits::default(), true).err(),
        Some(Rejection::NoGoodRelease)
    );
}

#[tokio::test]
async fn a_retired_instance_is_reported_busy_until_its_last_request_ends() {
    let mut fixture = Fixture::new(&[1]);
    let request = fixture.warm_request();
    let stale = fixture.service.view();
    fixture.service.apply(snapshot(&[]));
    assert!(stale.take_slot(None).is_none());
    assert_eq!(fixture.urgent_report().unwrap().busy, [(InstanceId(1), 1)]);
    drop(request);
    assert_eq!(fixture.urgent_report().unwrap().busy, []);
}

#[tokio::test]
async fn an_instance_that_is_put_back_keeps_its_count() {
    let fixture = Fixture::new(&[1]);
    let _both = [fixture.warm_request(), fixture.warm_request()];
    fixture.service.apply(snapshot(&[]));
    fixture.service.apply(snapshot(&[1]));
    assert!(fixture.request().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_refused_is_reported_and_tried_again_after_a_rest() {
    let mut fixture = Fixture::new(&[1]);
    let (slot, mut permit) = fixture.warm_request();
    slot.unreachable(true);
    assert_eq!(fixture.urgent_report().unwrap().refused, [InstanceId(1)]);
    assert_eq!(permit.slot().await.unwrap().endpoint().instance, InstanceId(1));
    assert!(permit.held().unwrap() >= Duration::from_millis(50));
}

#[tokio::test]
async fn the_less_loaded_instance_is_chosen() {
    let fixture = Fixture::new(&[1, 2]);
    let (first, _permit) = fixture.warm_request();
    for _ in 0..50 {
        assert_ne!(fixture.warm_request().0.endpoint(), first.endpoint());
    }
}

#[tokio::test]
async fn a_key_keeps_its_instance_while_others_come_and_go_and_spills_only_when_that_is_full() {
    let fixture = Fixture::new(&[]);
    let apply = |instances: &[u64]| {
        let mut snapshot = snapshot(instances);
        snapshot.policy.affinity = Some(Affinity::Header("x-user".into()));
        fixture.service.apply(snapshot);
    };
    let slot = |key: u32| {
        let mut permit = fixture.permit();
        permit.key = Some(format!("user-{key}").as_bytes().into());
        permit.free_slot().unwrap()
    };
    let homes = || (0..300).map(|key| slot(key).endpoint().instance.0).collect::<Vec<_>>();
    apply(&[1, 2, 3]);
    let before = homes();
    assert!((1..=3).all(|id| before.iter().filter(|&&home| home == id).count() > 50));
    apply(&[1, 3]);
    assert!(before.iter().zip(homes()).all(|(&then, now)| then == 2 || then == now));

    let [first, second, third] = [slot(7), slot(7), slot(7)].map(|slot| slot.endpoint());
    assert!(first == second && second != third);
}

#[tokio::test]
async fn a_request_that_does_not_count_is_no_activity_but_is_still_waited_for() {
    let mut fixture = Fixture::new(&[1]);
    let permit = fixture.service.admit(&fixture.gateway_load, &Limits::default(), false).unwrap();
    let _slot = permit.free_slot().unwrap();
    drop(permit);
    fixture.service.apply(snapshot(&[]));
    let demand = fixture.urgent_report().unwrap();
    assert_eq!((demand.requests, demand.ended_micros_ago, demand.busy.len()), (0, None, 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn under_racing_requests_and_snapshots_no_slot_is_exceeded_and_no_request_is_stranded() {
    let fixture = Arc::new(Fixture::new(&[0, 1]));
    let in_flight: Arc<[AtomicU32; 2]> = Arc::default();
    let client = |_| {
        let fixture = fixture.clone();
        let in_flight = in_flight.clone();
        tokio::spawn(async move {
            for _ in 0..2000 {
                let (slot, _permit) = fixture.request().await.unwrap();
                let count = &in_flight[slot.endpoint().instance.0 as usize];
                assert!(count.fetch_add(1, SeqCst) < 2);
                tokio::task::yield_now().await;
                count.fetch_sub(1, SeqCst);
            }
        })
    };
    let clients: Vec<_> = (0..12).map(client).collect();
    for instances in [&[0][..], &[], &[1], &[0, 1]].repeat(500) {
        fixture.service.apply(snapshot(instances));
        tokio::task::yield_now().await;
    }
    for client in clients {
        client.await.unwrap();
    }
    assert_eq!(fixture.service.requests(), (0, 0));
}

#[test]
fn requests_that_end_between_readings_count_and_so_do_open_ones_however_long_the_uptime() {
    for start in [1, (1 << 42) - 150, 1 << 50] {
        let load = Load::default();
        let (_, before) = load.read(start);
        assert!(load.enter(2, start + 100));
        assert!(load.enter(2, start + 110));
        assert!(!load.enter(2, start + 120));
        load.leave(start + 130);
        let (count, after) = load.read(start + 1000);
        assert_eq!((count, after.since(before)), (1, 20 + 900));
        assert_eq!(before.since(after), 0);
    }
}

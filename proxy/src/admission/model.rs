//! This is a model check of admission against snapshot swaps, draining and recalled slots.
//!
//! The modules beside this one are compiled a second time, with shuttle's atomics and locks, and run
//! under many seeded schedules. All of their atomics are sequentially consistent, as shuttle's are.
#![expect(clippy::duplicate_mod, dead_code, reason = "the real code is what is checked")]

#[path = "gateway_load.rs"]
mod gateway_load;
#[path = "instance.rs"]
mod instance;
#[path = "load.rs"]
mod load;
#[path = "permit.rs"]
mod permit;
#[path = "queue.rs"]
mod queue;
#[path = "report.rs"]
mod report;
#[path = "service.rs"]
mod service;
#[path = "usage.rs"]
mod usage;
#[path = "view.rs"]
mod view;

mod sync {
    use std::sync::Arc;

    pub use shuttle::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

    #[derive(Default)]
    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// Another thread may run before each use.
    pub struct ArcSwap<T>(Mutex<Arc<T>>);

    impl<T> ArcSwap<T> {
        pub fn from_pointee(value: T) -> Self {
            Self(Mutex(shuttle::sync::Mutex::new(Arc::new(value))))
        }

        pub fn load(&self) -> arc_swap::Guard<Arc<T>> {
            arc_swap::Guard::from_inner(self.0.lock().clone())
        }

        pub fn store(&self, value: Arc<T>) {
            *self.0.lock() = value;
        }
    }
}

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use rouse_shared::config::Limits;
use rouse_shared::link::{Demand, Snapshot};
use rouse_shared::name::InstanceId;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};
use tokio::sync::mpsc;

use super::tests::{PROXY, snapshot};
use crate::telemetry::metrics::{Metrics, ServiceMetrics};
use gateway_load::GatewayLoad;
use permit::{Permit, Slot};
use report::ReportTrigger;
use service::Service;

const SCHEDULES: usize = 3000;
const FIRST: InstanceId = InstanceId(1);

/// This is one service, with the test in the place of the link.
struct Fixture {
    service: Arc<Service>,
    gateway_load: Arc<GatewayLoad>,
    requested_reports: mpsc::UnboundedReceiver<(ReportTrigger, Arc<Service>)>,
}

fn check(first: Snapshot, scenario: fn(Fixture)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _timers = runtime.enter();
    let metrics: Arc<ServiceMetrics> = Arc::new(Metrics::new().unwrap()).of("demo/api").into();
    let run = move || {
        let (report_requests, requested_reports) = mpsc::unbounded_channel();
        let service = Service::new(first.clone(), metrics.clone(), PROXY, &report_requests);
        scenario(Fixture { service, gateway_load: Arc::default(), requested_reports });
    };
    let config = || {
        let mut config = Config::new();
        config.stack_size = 1 << 20;
        config.silence_warnings = true;
        config
    };
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config()).run(run.clone());
    Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), config()).run(run);
}

impl Fixture {
    fn permit(&self) -> Permit {
        self.service.admit(&self.gateway_load, &Limits::default(), true).unwrap()
    }

    /// Starts threads that each try for a slot, and keep it.
    fn racers(&self, count: usize) -> impl FnOnce() -> Vec<Slot> + use<> {
        let spawn = |permit: Permit| thread::spawn(move || permit.free_slot());
        let threads: Vec<_> = (0..count).map(|_| spawn(self.permit())).collect();
        || threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    }

    /// Returns the last of the reports that the service has asked to have sent at once.
    fn report(&mut self) -> Option<Demand> {
        let report_requests = std::iter::from_fn(|| self.requested_reports.try_recv().ok());
        report_requests
            .filter(|(trigger, _)| *trigger == ReportTrigger::Now)
            .map(|(trigger, service)| service.demand(trigger))
            .last()
    }
}

fn with_share(slots: u32) -> Snapshot {
    let mut snapshot = snapshot(&[1]);
    snapshot.shares[0].slots = slots;
    snapshot
}

#[test]
fn once_a_snapshot_is_reported_no_request_gets_an_instance_that_it_leaves_out_unless_the_report_counts_it()
 {
    check(snapshot(&[1]), |mut fixture| {
        let finish = fixture.racers(2);
        fixture.service.apply(snapshot(&[2]));
        let reported = fixture.report().unwrap().in_flight_on(FIRST);
        let on_first = finish().iter().filter(|slot| slot.endpoint().instance == FIRST).count();
        assert_eq!(on_first as u32, reported);
    });
}

#[test]
fn a_proxy_never_uses_more_than_its_share_or_what_it_reported_when_that_was_lowered() {
    check(with_share(2), |mut fixture| {
        let finish = fixture.racers(3);
        fixture.service.apply(with_share(1));
        let reported = fixture.report().unwrap().in_flight_on(FIRST);
        assert!(reported <= 2 && finish().len() as u32 == reported.max(1));
    });
}

#[test]
fn the_end_of_a_drain_or_of_a_recalled_slots_request_is_always_reported() {
    fn ends_under(next: Snapshot, mut fixture: Fixture) {
        let permits = [(); 2].map(|()| fixture.permit());
        let requests = permits.map(|permit| thread::spawn(move || drop(permit.free_slot())));
        fixture.service.apply(next);
        let first = fixture.report();
        for request in requests {
            request.join().unwrap();
        }
        assert_eq!(fixture.report().or(first).unwrap().busy, []);
        assert_eq!(fixture.service.requests(), (0, 0));
    }
    check(snapshot(&[1]), |fixture| ends_under(snapshot(&[]), fixture));
    check(snapshot(&[1]), |fixture| ends_under(with_share(0), fixture));
}

#[test]
fn a_oneshot_instance_takes_one_request_and_a_recall_says_whether_it_has() {
    check(Snapshot { is_oneshot: true, ..with_share(1) }, |mut fixture| {
        let permits = [(); 2].map(|()| fixture.permit());
        let requests = permits.map(|permit| thread::spawn(move || permit.free_slot().is_some()));
        fixture.service.apply(Snapshot { is_oneshot: true, ..with_share(0) });
        let spent = fixture.report().unwrap().spent.len();
        assert_eq!(
            requests.into_iter().map(|request| usize::from(request.join().unwrap())).sum::<usize>(),
            spent
        );
    });
}

#[test]
fn a_request_that_begins_to_wait_as_a_slot_is_freed_or_granted_gets_it() {
    fn gets_slot(fixture: &Fixture, meanwhile: impl FnOnce()) {
        let mut permit = fixture.permit();
        let waiting = thread::spawn(move || {
            let mut waiting = Box::pin(maybe_done(async move { permit.slot().await }));
            waiting.as_mut().now_or_never();
            waiting
        });
        meanwhile();
        let mut waiting = waiting.join().unwrap();
        waiting.as_mut().now_or_never();
        assert!(matches!(*waiting, MaybeDone::Done(Ok(_))));
    }
    check(with_share(0), |fixture| gets_slot(&fixture, || fixture.service.apply(with_share(1))));
    check(with_share(1), |fixture| {
        let slot = fixture.permit().free_slot();
        gets_slot(&fixture, || drop(slot));
    });
}

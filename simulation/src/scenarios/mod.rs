//! These tests cover behaviour that depends only on time, each shown for several seeds and with one
//! or two gateways.

mod pools;
mod services;
mod stacks;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use rouse_controller::api::{ServiceStatus, State};
use rouse_controller::driver::{self, Driver};
use rouse_controller::planner::Command;
use rouse_proxy::headless::{Destination, Refused};
use rouse_shared::name::ServiceId;
use serde_json::Value;

use crate::gateway::{PendingResponse, Response};
use crate::program::{Answer, Work};
use crate::world::{Installation, eventually, simulate};

/// A test's requests all go to the last gateway, which is the owner only if it is alone.
struct Site(Arc<Installation>);

fn for_each_seed(settings: &str, scenario: impl AsyncFn(Site)) {
    for seed in 0..10 {
        println!("seed {seed}");
        simulate(seed, async || {
            scenario(Site(Installation::start(1 + seed as usize % 2, settings).await)).await
        });
    }
}

fn id(name: &str) -> ServiceId {
    ServiceId::new("test", name).unwrap()
}

impl Site {
    fn now(&self) -> f64 {
        self.0.machine.now()
    }

    fn set(&self, flag: &str) {
        self.0.machine.flags.change(|flags| flags.insert(flag.into()));
    }

    fn clear(&self, flag: &str) {
        self.0.machine.flags.change(|flags| flags.remove(flag));
    }

    /// The program answers once the flag that has the path's name, without its slash, is clear.
    fn send(&self, destination: Destination, path: &str) -> PendingResponse {
        let work = Work {
            path: path.into(),
            takes: Duration::from_millis(10),
            flag: Some(path[1..].into()),
        };
        self.0.gateways.last().unwrap().send(destination, work)
    }

    fn begin(&self, service: &str, path: &str) -> PendingResponse {
        self.send(Destination::Host(format!("{service}.test.localhost")), path)
    }

    async fn get(&self, service: &str) -> Response {
        self.begin(service, "/").response().await
    }

    async fn status(&self, service: &str) -> ServiceStatus {
        let id = id(service);
        self.0.ask(move |driver| driver.planner().status(&id, driver::now()).unwrap().into()).await
    }

    /// Says whether a scaling rule whose reason has these words asks for so many instances.
    async fn is_advised(&self, service: &str, instances: u32, words: &str) -> bool {
        let id = id(service);
        let ask =
            move |driver: &mut Driver| driver.planner().explain(&id, driver::now()).unwrap().advice;
        self.0
            .ask(ask)
            .await
            .iter()
            .any(|rule| rule.instances == instances && rule.reason.contains(words))
    }

    async fn await_state(&self, service: &str, state: State) {
        eventually(&format!("{service} is {state:?}"), async || {
            self.status(service).await.state == state
        })
        .await;
    }

    /// Takes a new service through its proof, and puts it to sleep.
    async fn put_to_sleep(&self, service: &str) {
        eventually("it is proven", async || self.status(service).await.release.is_some()).await;
        let id = id(service);
        let command = move |driver: &mut Driver| {
            driver.command(&id, Command::Sleep, tokio::sync::oneshot::channel().0)
        };
        self.0.ask(command).await.unwrap();
        self.await_state(service, State::Sleeping).await;
    }

    /// Returns the sum of the proxy's series that have this name and each of these labels.
    fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.0.gateways.last().unwrap().proxy().unwrap().proxy.metrics();
        let is_wanted = |line: &&str| {
            line.starts_with(&format!("{name}{{"))
                && labels.iter().all(|label| line.contains(&format!("\"{label}\"")))
        };
        text.lines()
            .filter(is_wanted)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    async fn await_held(&self, count: u32) {
        eventually(&format!("{count} are held"), async || {
            self.metric("rouse_requests_held", &[]) == f64::from(count)
        })
        .await;
    }

    fn journal(&self, program: &str) -> Vec<Value> {
        self.0.machine.journals.lock().get(program).cloned().unwrap_or_default()
    }

    fn events(&self, program: &str, event: &str) -> Vec<Value> {
        self.journal(program).into_iter().filter(|line| line["event"] == event).collect()
    }

    fn count(&self, program: &str, event: &str) -> usize {
        self.events(program, event).len()
    }

    fn times(&self, program: &str, event: &str) -> Vec<f64> {
        self.events(program, event).iter().map(|line| line["time"].as_f64().unwrap()).collect()
    }

    async fn await_count(&self, program: &str, event: &str, count: usize) {
        eventually(&format!("{program} has {count} of {event}"), async || {
            self.count(program, event) >= count
        })
        .await;
    }

    fn is_alive(&self, pid: u32) -> bool {
        self.0.machine.alive().iter().any(|program| program.pid == pid)
    }

    /// A program that has been told to stop refuses connections, so those count as reaching it.
    fn assert_no_request_reached_a_stopping_instance(&self) {
        assert_eq!(*self.0.machine.refused_connections.lock(), 0);
    }
}

impl Response {
    #[track_caller]
    fn answer(self) -> Answer {
        match self {
            Self::Answered { answer, .. } => answer,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn was_held(&self) -> bool {
        match self {
            Self::Answered { was_held, .. } => *was_held,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn assert_refusal(&self, status: u16, reason: &'static str) {
        assert!(
            matches!(self, Self::Refused(refused) if *refused == Refused { status, reason }),
            "{self:?}"
        );
    }
}

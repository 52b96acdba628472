//! This is the real planner on a virtual clock, with a proxy and a platform that do just enough.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use rouse_controller::planner::Failure;
use rouse_controller::planner::{Action, Event, Observation, Planner};
use rouse_shared::config::{Config, Document, Documents, Overrides};
use rouse_shared::link::{Demand, Hello};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};

const START_TAKES: Duration = Duration::from_secs(2);
const PROXY: ProxyId = ProxyId(0);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub requests: u64,
    /// This many requests found no instance ready.
    pub cold: u64,
    pub instance_seconds: f64,
}

struct Simulator {
    planner: Planner,
    service: ServiceId,
    now: Instant,
    generation: u64,
    is_routed: bool,
    held: u32,
    started: HashMap<InstanceId, Instant>,
    becoming_ready: VecDeque<(Instant, InstanceId)>,
    cost: Cost,
}

/// Returns what a service with these `serverless` keys costs under requests that take no time.
pub fn simulate(serverless: &str, arrivals: &[f64], length: f64) -> Result<Cost> {
    let text = format!(
        "name = \"sim\"\n[services.api]\ncommand = [\"app\"]\n[services.api.serverless]\n{serverless}"
    );
    let documents =
        Documents { main: Document { path: "/rouse.toml".into(), text }, apps: Vec::new() };
    let config = Config::check(&documents, &Overrides::default())?;
    let start = Instant::now();
    let mut simulator = Simulator {
        planner: Planner::new(HashMap::new(), Duration::ZERO, 0, start, start),
        service: "sim/api".parse()?,
        now: start,
        generation: 0,
        is_routed: false,
        held: 0,
        started: HashMap::new(),
        becoming_ready: VecDeque::new(),
        cost: Cost::default(),
    };
    simulator.planner.handle(Event::Configured(config.limits, config.services), start);
    let hello = Hello { proxy: PROXY, ..Hello::default() };
    simulator.planner.handle(Event::ProxyJoined { hello, is_relayed: false }, start);
    for &arrival in arrivals {
        simulator.run_until(start + Duration::from_secs_f64(arrival));
        simulator.arrive();
    }
    simulator.run_until(start + Duration::from_secs_f64(length));
    let running: f64 =
        simulator.started.values().map(|since| (simulator.now - *since).as_secs_f64()).sum();
    Ok(Cost { instance_seconds: simulator.cost.instance_seconds + running, ..simulator.cost })
}

impl Simulator {
    fn arrive(&mut self) {
        self.cost.requests += 1;
        self.cost.cold += u64::from(!self.is_routed);
        self.held += 1;
        self.serve_and_report();
    }

    fn run_until(&mut self, end: Instant) {
        loop {
            self.settle();
            let ready_at = self.becoming_ready.front().map(|(at, _)| *at);
            let next = ready_at.into_iter().chain(self.planner.next_deadline()).min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = next;
            if let Some((_, instance)) = self.becoming_ready.pop_front_if(|(at, _)| *at == next) {
                self.observe(instance, Observation::Ready);
            }
        }
        self.now = end;
    }

    fn settle(&mut self) {
        while let actions = self.planner.plan(self.now)
            && !actions.is_empty()
        {
            for action in actions {
                self.carry_out(action);
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Start(_, instance, _) => {
                self.started.insert(instance, self.now);
                self.becoming_ready.push_back((self.now + START_TAKES, instance));
                self.observe(
                    instance,
                    Observation::Launched { address: ([127, 0, 0, 1], 1).into(), pid: None },
                );
            }
            Action::Stop(instance) => {
                let since = self.started.remove(&instance).unwrap_or(self.now);
                self.cost.instance_seconds += (self.now - since).as_secs_f64();
                self.observe(instance, Observation::Exited(Failure::default()));
                self.observe(instance, Observation::Gone);
            }
            Action::Publish(snapshot) => {
                self.generation = snapshot.generation;
                self.is_routed = !snapshot.endpoints.is_empty();
                self.serve_and_report();
            }
            _ => {}
        }
    }

    fn serve_and_report(&mut self) {
        let has_served = self.is_routed && std::mem::take(&mut self.held) > 0;
        let demand = Demand {
            spent: Vec::new(),
            function: None,
            streams: 0,
            streaming: Vec::new(),
            outcomes: Vec::new(),
            service: self.service.clone(),
            generation: self.generation,
            requests: self.held,
            held: self.held,
            at_micros: 0,
            request_micros: 0,
            ended: 0,
            ended_micros_ago: has_served.then_some(0),
            busy: Vec::new(),
            refused: Vec::new(),
            resting: 0,
            port_error: None,
        };
        self.planner.handle(Event::Demand(PROXY, demand), self.now);
    }

    fn observe(&mut self, instance: InstanceId, observation: Observation) {
        self.planner.handle(Event::Observed(self.service.clone(), instance, observation), self.now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixed_idle_period_costs_what_it_does_on_paper() {
        // The proof starts for 2 s and is watched for 10. The service then runs from 100 to 150 + 60, so the
        // second request is warm.
        let cost = simulate("idle_seconds = 60", &[100.0, 150.0], 1000.0).unwrap();
        assert_eq!(cost, Cost { requests: 2, cold: 1, instance_seconds: 12.0 + 110.0 });
    }
}

//! These tests cover random graphs of dependencies and groups, and stacks that compete for room.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rouse_proxy::headless::Refused;
use tokio::time::sleep;

use super::services::service;
use super::{Site, for_each_seed};
use crate::gateway::Response;
use crate::program::Phase;
use crate::world::{Installation, eventually, simulate};

/// Service `n` is named `s{n}`, and depends only on services with lower numbers.
struct RandomGraph {
    dependencies: Vec<Vec<usize>>,
    settings: String,
}

impl RandomGraph {
    /// With `is_tight`, the machine has room for any one stack but not always for two.
    fn new(is_tight: bool) -> Self {
        let count = fastrand::usize(3..12);
        let dependencies: Vec<Vec<usize>> = (0..count)
            .map(|own| (0..own).filter(|_| fastrand::usize(..count) < 2).collect())
            .collect();
        let group_of = |_| (fastrand::u8(..3) == 0).then(|| fastrand::u8(..2));
        let groups: Vec<Option<u8>> = (0..count).map(group_of).collect();
        let largest =
            (0..count).map(|root| stack_size(root, &dependencies, &groups)).max().unwrap();
        let cores = if is_tight { 100 / largest } else { 1 };
        let tables = (0..count).map(|own| {
            let names: Vec<String> = dependencies[own].iter().map(|other| format!("s{other}")).collect();
            let group = groups[own].map(|group| format!("group = \"g{group}\"")).unwrap_or_default();
            let keys = format!(
                "depends_on = {names:?}\n{group}\nenv.EXIT_DELAY = \"{}\"\nresources = {{ cpu_request = \"{cores}\", cpu_limit = \"{cores}\" }}",
                fastrand::u8(..3),
            );
            service(&format!("s{own}"), &keys, &format!("idle_seconds = {}\nqueue_depth = 50\nstartup_timeout_seconds = 600", fastrand::u8(1..12)))
        });
        let settings = format!(
            "limits = {{ max_starts = {}, max_requests = 1000 }}\n{}",
            fastrand::u8(1..4),
            tables.collect::<String>()
        );
        Self { dependencies, settings }
    }

    fn any_name(&self) -> String {
        format!("s{}", fastrand::usize(..self.dependencies.len()))
    }

    /// Never returns, but fails as soon as any program runs without all its dependencies listening.
    async fn watch_dependencies(&self, site: &Site) {
        loop {
            let alive = site.0.machine.alive();
            for program in &alive {
                let own: usize = program.service.service()[1..].parse().unwrap();
                for other in &self.dependencies[own] {
                    let name = format!("s{other}");
                    let is_there = alive.iter().any(|found| {
                        found.service.service() == name && found.phase() == Phase::Listening
                    });
                    assert!(
                        is_there,
                        "at {:.3} s, s{own} runs without {name}\n{}",
                        site.now(),
                        self.settings
                    );
                }
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Has three clients call services at random, and returns what they got.
    async fn call_at_random(&self, site: &Site) -> Vec<Response> {
        let client = async |_| {
            let mut responses = Vec::new();
            for _ in 0..12 {
                sleep(Duration::from_millis(fastrand::u64(..20_000))).await;
                responses.push(site.get(&self.any_name()).await);
            }
            responses
        };
        join_all((0..3).map(client)).await.concat()
    }
}

fn stack_size(root: usize, dependencies: &[Vec<usize>], groups: &[Option<u8>]) -> usize {
    let mut members = vec![root];
    let is_needed = |other: usize, members: &[usize]| {
        members.iter().any(|&member| {
            dependencies[member].contains(&other)
                || (groups[member].is_some() && groups[member] == groups[other])
        })
    };
    while let Some(next) =
        (0..groups.len()).find(|other| !members.contains(other) && is_needed(*other, &members))
    {
        members.push(next);
    }
    members.len()
}

/// `STACK_SEEDS=1000` runs more than CI does.
fn for_each_graph(is_tight: bool, scenario: impl AsyncFn(&Site, &RandomGraph)) {
    for seed in 0..std::env::var("STACK_SEEDS").map_or(25, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        simulate(seed, async || {
            let graph = RandomGraph::new(is_tight);
            let site = Site(Installation::start(1 + seed as usize % 2, &graph.settings).await);
            scenario(&site, &graph).await;
        });
    }
}

async fn all_asleep(site: &Site) {
    eventually("everything sleeps", async || site.0.machine.alive().is_empty()).await;
}

async fn kill_controllers(installation: &Arc<Installation>) {
    for _ in 0..4 {
        sleep(Duration::from_millis(fastrand::u64(..40_000))).await;
        let gateway = &installation.gateways[fastrand::usize(..installation.gateways.len())];
        gateway.controller().into_iter().for_each(|controller| controller.process.kill());
        sleep(Duration::from_millis(fastrand::u64(..500))).await;
        gateway.revive().await;
    }
}

#[test]
fn in_any_graph_every_request_is_served_and_no_dependency_sleeps_under_a_dependent() {
    for is_tight in [false, true] {
        for_each_graph(is_tight, async |site, graph| {
            let scenario = async {
                let (responses, ()) =
                    tokio::join!(graph.call_at_random(site), kill_controllers(&site.0));
                for response in responses {
                    assert!(
                        matches!(response, Response::Answered { .. }),
                        "{response:?}\n{}",
                        graph.settings
                    );
                }
                all_asleep(site).await;
            };
            tokio::select! {
                biased;
                () = scenario => {}
                () = graph.watch_dependencies(site) => {}
            }
        });
    }
}

#[test]
fn in_any_graph_a_service_that_cannot_start_costs_only_quick_refusals_and_leaves_nothing_up() {
    for_each_graph(false, async |site, graph| {
        for name in (0..graph.dependencies.len()).map(|own| format!("s{own}")) {
            site.get(&name).await.answer();
        }
        all_asleep(site).await;
        let flag = format!("fail-{}", graph.any_name());
        site.set(&flag);
        let began = site.now();
        for response in graph.call_at_random(site).await {
            let is_blamed =
                |refused: Refused| matches!(refused.reason, "dependency_failed" | "start_failed");
            assert!(
                matches!(response, Response::Answered { .. })
                    || matches!(response, Response::Refused(refused) if is_blamed(refused)),
                "{response:?}"
            );
        }
        assert!(site.now() - began < 400.0, "a request waited for its timeout");
        all_asleep(site).await;

        site.clear(&flag);
        sleep(Duration::from_secs(31)).await;
        for name in (0..graph.dependencies.len()).map(|own| format!("s{own}")) {
            site.get(&name).await.answer();
        }
    });
}

/// The machine has 100 cores. Each stack is `NAME` and `NAME-db`, which take so many each.
fn stacks(sizes: &[(&str, u32)], serverless: &str) -> String {
    let stack = |(name, cores): &(&str, u32)| {
        let size =
            format!("resources = {{ cpu_request = \"{cores}\", cpu_limit = \"{cores}\" }}\n");
        service(name, &format!("{size}depends_on = [\"{name}-db\"]"), serverless)
            + &service(&format!("{name}-db"), &size, serverless)
    };
    sizes.iter().map(stack).collect()
}

#[test]
fn a_stack_that_does_not_fit_starts_none_of_its_members_and_an_idle_one_makes_way_whole() {
    for_each_seed(&stacks(&[("a", 30), ("b", 30)], ""), async |site| {
        for name in ["a", "b", "a-db", "b-db"] {
            eventually("it is proven", async || site.status(name).await.release.is_some()).await;
        }
        all_asleep(&site).await;
        site.set("long");
        let long = site.begin("a", "/long");
        site.await_count("a", "request", 1).await;
        let starts = site.count("b-db", "start");
        site.get("b").await.assert_refusal(503, "no_capacity");
        assert_eq!(site.count("b-db", "start"), starts);

        site.clear("long");
        long.response().await.answer();
        sleep(Duration::from_secs(10)).await;
        site.get("b").await.answer();
        eventually("only b's stack is left", async || site.0.machine.alive().len() == 2).await;
    });
}

#[test]
fn a_stack_that_could_never_fit_is_refused_at_once_though_its_requests_can_wait() {
    for_each_seed(&stacks(&[("a", 60)], "queue_depth = 10"), async |site| {
        let began = site.now();
        site.get("a").await.assert_refusal(503, "no_capacity");
        assert!(site.now() - began < 2.0 && site.count("a", "start") == 0);
    });
}

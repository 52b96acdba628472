//! These are warm pools: a tenant's first response, the cost of the later ones, and what is left
//! afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rouse_testkit::cluster::{Cluster, Installation};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use crate::load::Load;
use crate::report::{self, Sample};
use crate::testbed::{self, Round};
use crate::{Effort, machine, program};

const SIZE: u32 = 4;
const FUNCTIONS: u32 = 10_000;
const CALLERS: u32 = 4;

pub fn run(Effort { rounds, seconds, wakes }: Effort) -> Result<()> {
    first_responses(wakes)?;
    warm_cost(2 * rounds + 1, seconds)?;
    churn()
}

fn local_site(settings: &str) -> Result<Site> {
    let site = crate::site()?;
    let command = program::command()?;
    site.configure(&format!(
        "[services.api]\ncommand = {command:?}\nserverless.max_concurrency = 100\n\
         [pools]\n{settings}\n[pools.local.native]\ncommand = {command:?}\nsize = {SIZE}"
    ));
    Ok(site)
}

fn function(namespace: &str, tenant: &str) -> Value {
    let scale = json!({ "min_instances": 0, "max_instances": 1, "target_in_flight_requests": 100 });
    json!({ "namespace": namespace, "deployment": "native", "tenant": tenant, "metadata": "v1", "scale": scale })
}

/// Times new tenants in milliseconds, each from a pool that is full and at rest.
fn time_new_tenants(site: &Site, namespace: &str, count: u32) -> Result<Vec<f64>> {
    let one = |tenant: u32| {
        eventually("the pool is full", || site.api("status")["pools"][0]["unassigned"] == SIZE);
        std::thread::sleep(Duration::from_millis(100));
        let began = Instant::now();
        let response =
            site.call(&function(namespace, &format!("t{tenant}")), "GET", "/").response();
        ensure!(response.status == 200 && response.was_held(), "no instance was assigned");
        Ok(began.elapsed().as_secs_f64() * 1e3)
    };
    (0..count).map(one).collect()
}

fn first_responses(count: u32) -> Result<()> {
    let site = local_site("")?;
    let up = site.up();
    let local: Sample = time_new_tenants(&site, "default", count)?.into_iter().collect();
    drop(up);

    let cluster =
        Arc::new(Cluster::start(&["one"]).context("a program is missing; use `make bench`")?);
    let installation =
        Installation::new(cluster, json!({ "pools": { "enabled": true, "keySecret": "key" } }));
    let site = crate::site()?.on(installation.clone());
    site.access().make_direct(&installation.cluster);
    site.rouse("keygen");
    site.write(
        "rouse.toml",
        "pools = { paseto_private_key_file = \"key.pem\", heartbeat_timeout = \"1h\" }",
    );
    installation.cluster.apply(&deployment(&installation.shop)?);
    let _up = site.up();
    let times = time_new_tenants(&site, &installation.shop, count)?;
    // Each claim is followed by the write that notes it ready.
    let patches = installation
        .calls()
        .into_iter()
        .filter(|call| call["verb"] == "patch" && call["responseStatus"]["code"] == 200);
    let writes: Vec<f64> = patches.step_by(2).filter_map(|call| milliseconds(&call)).collect();
    ensure!(writes.len() == times.len(), "the audit log has {} claims", writes.len());
    let beyond: Sample = times.iter().zip(&writes).map(|(time, write)| time - write).collect();

    let rows = [
        ["Local".into(), local.with_deciles(1), String::new(), String::new()],
        [
            "Kubernetes".into(),
            Sample::from_iter(times).with_deciles(1),
            Sample::from_iter(writes).with_deciles(1),
            beyond.with_deciles(1),
        ],
    ];
    let title = format!("A tenant's first response: median (10th to 90th percentile) of {count}");
    report::table(
        &title,
        ["Platform", "Response, ms", "The claim in the API server, ms", "Beyond that, ms"],
        rows,
    );
    report::goal("within 5 ms locally", format!("{:.1} ms", local.median()), local.median() <= 5.0);
    report::goal(
        "within one API write and 5 ms",
        format!("{:.1} ms beyond it", beyond.median()),
        beyond.median() <= 5.0,
    );
    Ok(())
}

fn milliseconds(call: &Value) -> Option<f64> {
    let time = |key: &str| call[key].as_str()?.parse::<Timestamp>().ok();
    Some(
        time("stageTimestamp")?.duration_since(time("requestReceivedTimestamp")?).as_secs_f64()
            * 1e3,
    )
}

fn deployment(namespace: &str) -> Result<Value> {
    let labels = json!({ "skipper/deployment": "native" });
    let container = json!({
        "name": "native",
        "image": "unused",
        "command": program::command()?,
        "env": [{ "name": "PORT", "value": "3000" }],
        "ports": [{ "containerPort": 3000 }],
    });
    Ok(json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": "native", "namespace": namespace },
        "spec": {
            "replicas": SIZE,
            "selector": { "matchLabels": labels, "matchExpressions": [{ "key": "skipper/tenant", "operator": "DoesNotExist" }] },
            "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } },
        },
    }))
}

fn warm_cost(rounds: u32, seconds: f64) -> Result<()> {
    let [proxy_core, load_core] = machine::two_cores()?;
    let site = local_site("")?;
    site.write(
        "rouse.toml",
        site.read("rouse.toml")
            .replace("command = [", &format!("command = [\"taskset\", \"-c\", \"{load_core}\", ")),
    );
    let up = machine::on_core(proxy_core, || site.up())?;
    let pids = machine::proxy_and_controller(&up)?;
    let header = format!("X-Skipper-Function: {}\r\n", function("default", "t"));
    let loads = ["", &header].map(|headers| Load::of(testbed::get("/", headers), 0));
    let addresses = [site.listen, site.pools_listen];
    let costs = machine::interleave(2, rounds, |listener| {
        Ok(Round::of(&pids, || loads[listener].run(addresses[listener], seconds))?.cpu_micros())
    })?;
    let pairs: Vec<[f64; 2]> =
        costs[0].iter().zip(&costs[1]).map(|(host, function)| [*host, *function]).collect();
    let sample = |figure: fn(&[f64; 2]) -> f64| pairs.iter().map(figure).collect::<Sample>();
    let ratio = sample(|costs| costs[1] / costs[0]);
    let row = [
        sample(|costs| costs[0]).with_range(1),
        sample(|costs| costs[1]).with_range(1),
        ratio.with_range(2),
    ];
    report::table(
        &format!("CPU µs per warm request: median (range) of {rounds} rounds"),
        ["By host", "By function", "Ratio"],
        [row],
    );
    report::goal(
        "within 10% of host-routed traffic",
        format!("{:.2} times", ratio.median()),
        ratio.median() <= 1.1,
    );
    Ok(())
}

fn churn() -> Result<()> {
    let site = local_site("heartbeat_timeout = 1")?;
    let up = site.up_with(&mut site.command("up --log-level warn"));
    let pids = machine::proxy_and_controller(&up)?;
    let come_and_go = |round: &str, count: u32| {
        std::thread::scope(|scope| {
            for first in 0..CALLERS {
                let site = &site;
                scope.spawn(move || {
                    for tenant in (first..count).step_by(CALLERS as usize) {
                        // Twice, so that its header is remembered.
                        let function = function("default", &format!("{round}{tenant}"));
                        assert!(
                            (0..2)
                                .all(|_| site.call(&function, "GET", "/").response().status == 200)
                        );
                    }
                });
            }
        });
        let busiest = machine::resident_mib(&pids);
        eventually("every function is gone", || site.api("status")["functions"] == json!([]));
        // A scrape, as Prometheus would make, is when freed memory goes back to the system.
        std::thread::sleep(Duration::from_secs(3));
        site.metric("rouse_link_up", &[]);
        (busiest, machine::resident_mib(&pids))
    };
    let (_, before) = come_and_go("first", FUNCTIONS / 20);
    let (during, after) = come_and_go("t", FUNCTIONS);
    let row = [before, during, after].map(|mib| format!("{mib:.1}"));
    report::table(
        &format!("Memory of proxy and controller, MiB, as {FUNCTIONS} functions come and go"),
        ["Before", "At the last", "After"],
        [row],
    );
    report::goal(
        "back where it began, within 5%",
        format!("{:.2} times", after / before),
        after <= 1.05 * before,
    );
    Ok(())
}

//! This is the Kubernetes platform on the test cluster: a wake, stillness, and many pods.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rouse_testkit::cluster::{Cluster, HOLLOW, Installation};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use crate::report::{self, Sample};
use crate::{machine, program};

pub const STILLNESS: Duration = Duration::from_secs(30);
const LONGEST_WRITE_DELAY: Duration = Duration::from_secs(60);
const WORKLOADS: usize = 50;
const PODS_EACH: usize = 100;

pub fn run(wakes: u32) -> Result<()> {
    let cluster =
        Arc::new(Cluster::start(&["one"]).context("a program is missing; use `make bench`")?);
    let site = crate::site()?.on(Installation::new(cluster, json!({})));
    site.access().make_direct(&site.installation().cluster);
    wake(&site, wakes)?;
    site.configure("schema_version = 1");
    many_pods(&site)
}

/// Times a wake, all on one clock. The API server's audit log says when the write reached it, and a
/// watch of the benchmark's own when Kubernetes made the pod's address known.
fn wake(site: &Site, wakes: u32) -> Result<()> {
    site.configure(&format!(
        "[services.native]\nimage = \"unused\"\ncommand = {:?}\nserverless = {{}}",
        program::command()?
    ));
    let _up = site.up();
    site.put_to_sleep("native");
    let installation = site.installation();
    let addresses = installation.cluster.watch_addresses(&installation.namespace);
    let mut stages = Vec::new();
    for _ in 0..wakes {
        // The control plane is left to finish with the last pod.
        std::thread::sleep(Duration::from_millis(300));
        let asked = Timestamp::now();
        let response = site.get_host("native.test.localhost");
        let answered = Timestamp::now();
        ensure!(response.status == 200 && response.was_held(), "it was not woken");
        let listening: Timestamp =
            response.header("listening-since").context("no time in the answer")?.parse()?;
        site.put_to_sleep("native");
        let written = first_scaling_after(asked, &installation.calls())?;
        let reported =
            addresses.try_iter().find(|time| *time > asked).context("the watch saw no address")?;
        let between = |from: Timestamp, to: Timestamp| to.duration_since(from).as_secs_f64() * 1e3;
        let reachable = reported.max(listening).min(answered);
        stages.push([
            between(asked, written),
            between(written, reachable),
            between(reachable, answered),
        ]);
    }
    let sample = |figure: fn(&[f64; 3]) -> f64| stages.iter().map(figure).collect::<Sample>();
    let own = sample(|times| times[0] + times[2]);
    let theirs = sample(|times| times[1]);
    let rows = [
        (
            "Rouse: from the request until its write reaches the API server",
            sample(|times| times[0]).with_deciles(1),
        ),
        (
            "Kubernetes: from there until the pod listens and a watcher is told its address",
            theirs.with_deciles(1),
        ),
        ("Rouse: from there to the end of the response", sample(|times| times[2]).with_deciles(1)),
        ("Rouse's share", own.with_deciles(1)),
        (
            "Rouse's share, as a ratio to Kubernetes'",
            format!("{:.2}", own.median() / theirs.median()),
        ),
    ];
    let title = format!("A wake on Kubernetes: median (10th to 90th percentile) of {wakes}");
    report::table(&title, ["Stage", "ms"], rows.map(|(stage, figure)| [stage.into(), figure]));
    report::goal(
        "Rouse's share under 10 ms at the median",
        format!("{:.1} ms", own.median()),
        own.median() < 10.0,
    );
    Ok(())
}

fn first_scaling_after(time: Timestamp, calls: &[Value]) -> Result<Timestamp> {
    let of_kind = calls.iter().filter(|call| call["objectRef"]["subresource"] == "scale");
    let times = of_kind.filter_map(|call| call["requestReceivedTimestamp"].as_str()?.parse().ok());
    times.filter(|call_time| *call_time > time).min().context("the audit log lacks a write")
}

/// The pods are real to the control plane, but the node runs nothing for them.
fn many_pods(site: &Site) -> Result<()> {
    let installation = site.installation();
    let count = PODS_EACH.to_string();
    let deployments = (0..WORKLOADS).map(|number| {
        let mut deployment = deployment(&installation.shop, &format!("w{number}"), PODS_EACH);
        deployment["metadata"]["labels"] = json!({ "rouse/enabled": "true" });
        deployment["metadata"]["annotations"] =
            json!({ "rouse/min-replicas": count, "rouse/max-replicas": count });
        deployment
    });
    installation.cluster.apply(
        &json!({ "apiVersion": "v1", "kind": "List", "items": deployments.collect::<Vec<_>>() }),
    );
    let began = Instant::now();
    while installation
        .list(&format!("deployments --namespace {}", installation.shop))
        .iter()
        .any(|deployment| deployment["status"]["readyReplicas"] != PODS_EACH)
    {
        ensure!(began.elapsed() < Duration::from_secs(900), "the pods did not become ready");
        std::thread::sleep(Duration::from_secs(2));
    }

    let up = site.up();
    let controller = up.child("controller").context("no controller")?;
    let pods = WORKLOADS * PODS_EACH;
    eventually("every pod is an instance", || {
        site.metric("rouse_instances", &["ready"]) == pods as f64
    });
    await_last_write(installation);
    let writes = installation.writes().len();
    let calls = installation.calls().len();
    let cpu = machine::cpu_time(&[controller])?;
    std::thread::sleep(STILLNESS);
    let writes = installation.writes().len() - writes;
    let calls = installation.calls().len() - calls;
    let percent =
        100.0 * (machine::cpu_time(&[controller])? - cpu).as_secs_f64() / STILLNESS.as_secs_f64();
    let peak = peak_mib(controller)?;
    let rows = [
        ("Memory, MiB", format!("{:.1}", machine::resident_mib(&[controller]))),
        ("Memory at its peak, MiB", format!("{peak:.1}")),
        ("% of a core", format!("{percent:.2}")),
        ("API calls", calls.to_string()),
        ("Writes among them that are not the Lease's", writes.to_string()),
    ];
    let title = format!(
        "The controller with {pods} ready pods of {WORKLOADS} services, over {} s in which nothing changes",
        STILLNESS.as_secs()
    );
    report::table(&title, ["Measured", ""], rows.map(|(what, figure)| [what.into(), figure]));
    report::goal("no writes but the Lease's", format!("{writes} others"), writes == 0);
    report::goal("under 100 MiB", format!("{peak:.1} MiB at the peak"), peak < 100.0);
    Ok(())
}

/// Events and the dashboard's history are written some time after the change that they tell of. This gives up on a
/// controller that never stops writing, which the measurement then shows.
pub fn await_last_write(installation: &Installation) {
    for _ in 0..4 {
        let before = installation.writes().len();
        std::thread::sleep(LONGEST_WRITE_DELAY);
        if installation.writes().len() == before {
            return;
        }
    }
}

pub fn peak_mib(pid: i32) -> Result<f64> {
    Ok(procfs::process::Process::new(pid)?.status()?.vmhwm.unwrap_or_default() as f64 / 1024.0)
}

/// Returns a Deployment with about as much in its pods as an ordinary one has.
pub fn deployment(namespace: &str, name: &str, replicas: usize) -> Value {
    let labels = json!({ "app.kubernetes.io/name": name, "app.kubernetes.io/part-of": "bench" });
    let env: Vec<Value> = (0..20)
        .map(|number| json!({ "name": format!("SETTING_{number}"), "value": "x".repeat(40) }))
        .collect();
    let container = json!({
        "name": "app",
        "image": "example/app:1",
        "env": env,
        "ports": [{ "name": "http", "containerPort": 8080 }],
        "readinessProbe": { "httpGet": { "path": "/healthz", "port": "http" } },
        "resources": { "requests": { "cpu": "10m", "memory": "16Mi" } },
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": { "name": name, "namespace": namespace },
        "spec": {
            "replicas": replicas,
            "selector": { "matchLabels": labels },
            "template": {
                "metadata": { "labels": labels, "annotations": { HOLLOW: "true" } },
                "spec": { "nodeName": "one", "containers": [container] },
            },
        },
    })
}

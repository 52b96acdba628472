//! This is the chart's two gateways on the test cluster, with many namespaces that have opted in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rouse_testkit::cluster::{Cluster, Installation, fresh_name};
use serde_json::{Value, json};

use crate::kubernetes::{STILLNESS, await_last_write, deployment, peak_mib};
use crate::{machine, report};

const WORKLOADS: usize = 1000;
const NAMESPACES: usize = 300;
const PROXY: usize = 0;
const CONTROLLER: usize = 1;

/// The workloads' pods are real to the control plane, but the node runs nothing for them.
pub fn run() -> Result<()> {
    let cluster =
        Arc::new(Cluster::start(&["one"]).context("a program is missing; use `make bench`")?);
    let installation = Installation::on_pod_network(cluster.clone(), fresh_name(), false)
        .context("network namespaces cannot be made; run this as root")?;
    create_workloads(&cluster);
    until_all(&cluster, "deployments", |deployment| deployment["status"]["readyReplicas"] == 1)?;
    install(&installation)?;

    let mut columns = Vec::new();
    for (idle_seconds, state) in [("3600", "Running"), ("1", "Sleeping")] {
        let began = Instant::now();
        for number in 0..NAMESPACES {
            let metadata = json!({ "labels": { "rouse/enabled": "true" }, "annotations": { "rouse/idle-seconds": idle_seconds } });
            cluster.patch(&namespace(number), &json!({ "metadata": metadata }));
        }
        until_all(&cluster, "services", |service| {
            service["spec"]["selector"]["rouse/via"].is_string()
        })?;
        until_all(&cluster, "deployments", |deployment| {
            deployment["metadata"]["annotations"]["rouse/status"] == state
        })?;
        columns.push(Stillness::measure(&installation, began.elapsed())?);
    }

    let row = |what: &str, figure: fn(&Stillness) -> String| {
        [what.into(), figure(&columns[0]), figure(&columns[1])]
    };
    let rows = [
        row("Until all were so, s", |still| format!("{:.0}", still.reached_after.as_secs_f64())),
        row("The larger controller at its peak, MiB", |still| {
            format!("{:.1}", still.controller_mib)
        }),
        row("The larger proxy at its peak, MiB", |still| format!("{:.1}", still.proxy_mib)),
        row("% of a core, for both gateways", |still| format!("{:.2}", still.cpu_percent)),
        row("Writes that are not the Lease's", |still| still.writes.to_string()),
    ];
    let title = format!(
        "{WORKLOADS} workloads with Services in {NAMESPACES} namespaces, over {} s in which nothing changes",
        STILLNESS.as_secs()
    );
    report::table(&title, ["Measured", "All awake", "All asleep"], rows);
    let writes: usize = columns.iter().map(|still| still.writes).sum();
    let peak = columns[1].controller_mib;
    report::goal("no writes but the Lease's", format!("{writes} others"), writes == 0);
    report::goal(
        "the controller under 150 MiB",
        format!("{peak:.1} MiB at the peak"),
        peak < 150.0,
    );
    Ok(())
}

struct Stillness {
    reached_after: Duration,
    controller_mib: f64,
    proxy_mib: f64,
    cpu_percent: f64,
    writes: usize,
}

impl Stillness {
    fn measure(installation: &Installation, reached_after: Duration) -> Result<Self> {
        let gateways = installation.list("pods --selector rouse/gateway");
        let has_restarted = |pod: &Value| {
            (0..2).any(|index| pod["status"]["containerStatuses"][index]["restartCount"] != 0)
        };
        ensure!(!gateways.iter().any(has_restarted), "a gateway has been restarted");
        let processes = |container| -> Vec<i32> {
            gateways
                .iter()
                .filter_map(|pod| installation.cluster.process_of(pod, container))
                .collect()
        };
        let largest = |container| {
            processes(container)
                .into_iter()
                .try_fold(0.0, |most, pid| peak_mib(pid).map(|own| own.max(most)))
        };
        let all = [processes(PROXY), processes(CONTROLLER)].concat();

        await_last_write(installation);
        let writes = installation.writes().len();
        let cpu = machine::cpu_time(&all)?;
        std::thread::sleep(STILLNESS);
        Ok(Self {
            reached_after,
            cpu_percent: 100.0 * (machine::cpu_time(&all)? - cpu).as_secs_f64()
                / STILLNESS.as_secs_f64(),
            writes: installation.writes().len() - writes,
            controller_mib: largest(CONTROLLER)?,
            proxy_mib: largest(PROXY)?,
        })
    }
}

fn namespace(number: usize) -> Value {
    json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": format!("preview-{number}") } })
}

fn create_workloads(cluster: &Cluster) {
    for number in 0..NAMESPACES {
        cluster.create(&namespace(number));
    }
    for number in 0..WORKLOADS {
        let name = format!("w{}", number / NAMESPACES);
        let mut deployment = deployment(&format!("preview-{}", number % NAMESPACES), &name, 1);
        deployment["metadata"]["labels"] = json!({ "bench": "true" });
        let spec = json!({
            "selector": deployment["spec"]["selector"]["matchLabels"],
            "ports": [{ "name": "http", "port": 80, "targetPort": "http" }],
        });
        cluster.create(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": deployment["metadata"], "spec": spec }));
        cluster.create(&deployment);
    }
}

/// Installs the chart as the guide does, with the binary under test as its image.
fn install(installation: &Installation) -> Result<()> {
    installation.cluster.add_image("rouse:bench", &crate::binary()?);
    let values = json!({ "image": { "tag": "bench" }, "profile": "app", "namespaceSelector": "rouse/enabled=true" });
    let output = installation.helm("install --wait", &values);
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn until_all(cluster: &Cluster, kind: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
    let began = Instant::now();
    loop {
        let objects = cluster.list(&format!("{kind} --all-namespaces --selector bench"));
        let count = objects.iter().filter(|object| holds(object)).count();
        if count == WORKLOADS {
            return Ok(());
        }
        ensure!(
            began.elapsed() < Duration::from_secs(900),
            "only {count} {kind} came to be as they should"
        );
        std::thread::sleep(Duration::from_secs(3));
    }
}

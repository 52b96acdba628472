//! This measures `rouse capacity` on the largest cluster that Kubernetes supports, and beside
//! Autofission.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rouse_controller::capacity::{Model, Settings, View, calculate};
use rouse_testkit::Site;
use rouse_testkit::cluster::{Cluster, HOLLOW, fission};
use serde_json::{Value, json};

use crate::machine::{self, Cost};
use crate::report::{self, Sample};

const ROUNDS: usize = 5;
const PODS_PER_NODE: usize = 30;
const NODES_PER_FUNCTION: usize = 5;
/// The comparison has only this many nodes, since a real API server has to hold its objects.
const LIVE_NODES: usize = 100;

pub fn run() -> Result<()> {
    let site = crate::site()?;
    offline(&site)?;
    beside_autofission(&site)
}

/// Returns nodes, then Functions, then pods, of which each Function has a few.
fn objects(nodes: usize) -> impl Iterator<Item = Value> {
    let node = |number: usize| {
        let room = json!({ "cpu": 16 << (number % 3), "memory": format!("{}Gi", 64 << (number % 2)), "pods": "110", "ephemeral-storage": "100Gi" });
        let labels = json!({ "kubernetes.io/hostname": format!("node-{number}"), "kubernetes.io/arch": "amd64", "topology.kubernetes.io/zone": format!("zone-{}", number % 3) });
        let status = json!({ "allocatable": room, "capacity": room, "conditions": [{ "type": "Ready", "status": "True" }] });
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": format!("node-{number}"), "labels": labels }, "status": status })
    };
    let requests = |number: usize| json!({ "requests": { "cpu": format!("{}m", 100 + number % 7 * 50), "memory": format!("{}Mi", 128 + number % 5 * 64) } });
    let functions = nodes / NODES_PER_FUNCTION;
    let function = move |number: usize| {
        let mut function = fission::function(
            "default",
            &format!("function-{number}"),
            requests(number),
            Value::Null,
        );
        function["metadata"]["uid"] = format!("uid-{number}").into();
        function
    };
    let pod = move |number: usize| {
        let mut labels =
            json!({ "app": format!("app-{}", number / 50), "pod-template-hash": "7c9f8d6b54" });
        if number.is_multiple_of(29) {
            labels["functionUid"] = format!("uid-{}", number % functions).into();
        }
        let name = format!("app-{}-7c9f8d6b54-{number}", number / 50);
        let container =
            json!({ "name": "app", "image": "example/app:1", "resources": requests(number) });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "namespace": "default", "name": name, "labels": labels, "annotations": { HOLLOW: "true" } },
            "spec": { "nodeName": format!("node-{}", number % nodes), "containers": [container] },
            "status": { "phase": "Running" },
        })
    };
    (0..nodes)
        .map(node)
        .chain((0..functions).map(function))
        .chain((0..nodes * PODS_PER_NODE).map(pod))
}

fn write_list(site: &Site, nodes: usize) -> Result<()> {
    let mut file = BufWriter::new(File::create(site.path("list.json"))?);
    let environment =
        json!({ "kind": "Environment", "metadata": { "namespace": "default", "name": "env" } });
    write!(file, r#"{{"kind":"List","items":[{environment}"#)?;
    objects(nodes).try_for_each(|object| write!(file, ",{object}"))?;
    Ok(write!(file, "]}}").and_then(|()| file.flush())?)
}

fn offline(site: &Site) -> Result<()> {
    let ways = [
        ("", Model::AUTOFISSION, false),
        ("--model scheduler", Model::Scheduler, false),
        ("--model scheduler --fair-share", Model::Scheduler, true),
    ];
    let mut rows = Vec::new();
    let mut by_default = Vec::new();
    for nodes in [500, 5000] {
        write_list(site, nodes)?;
        let view =
            View::of_list(File::open(site.path("list.json"))?).map_err(anyhow::Error::msg)?;
        for (flags, model, fair_share) in ways {
            let settings = Settings { model, fair_share, ..default_settings()? };
            let calculation = |_| {
                let began = Instant::now();
                let ceilings = calculate(&view, &settings).into_values().flatten().count();
                ensure!(
                    ceilings == nodes / NODES_PER_FUNCTION,
                    "{ceilings} Functions got a ceiling"
                );
                Ok(began.elapsed().as_secs_f64())
            };
            let calculation: Sample = (0..ROUNDS).map(calculation).collect::<Result<_>>()?;
            let whole = |_| {
                machine::cost_of(&mut site.command(&format!("capacity --from list.json {flags}")))
            };
            let whole: Vec<Cost> = (0..ROUNDS).map(whole).collect::<Result<_>>()?;
            let sample = |figure: fn(&Cost) -> f64| whole.iter().map(figure).collect::<Sample>();
            let seconds = sample(|cost| cost.seconds);
            let mib = sample(|cost| cost.peak_mib);
            if flags.is_empty() {
                by_default.push([seconds.median(), mib.median()]);
            }
            let flags = if flags.is_empty() { "none".into() } else { format!("`{flags}`") };
            rows.push([
                nodes.to_string(),
                flags,
                calculation.with_range(3),
                seconds.with_range(2),
                mib.with_range(0),
            ]);
        }
    }
    let title = format!(
        "`rouse capacity --from`, with {PODS_PER_NODE} pods per node and a Function per {NODES_PER_FUNCTION} nodes: median (range) of {ROUNDS}"
    );
    report::table(
        &title,
        ["Nodes", "Flags", "Calculation, s", "With reading, s", "Peak MiB"],
        rows,
    );
    let [[small_seconds, small_mib], [seconds, mib]] = by_default[..] else { return Ok(()) };
    report::goal(
        "under 1 s and 300 MiB",
        format!("{seconds:.2} s with reading, and {mib:.0} MiB"),
        seconds < 1.0 && mib < 300.0,
    );
    let growth = [seconds / small_seconds, mib / small_mib];
    let measured = format!("{:.1} times the time and {:.1} times the memory", growth[0], growth[1]);
    report::goal(
        "ten times the cluster costs at most 12 times as much",
        measured,
        growth.iter().all(|factor| *factor <= 12.0),
    );
    Ok(())
}

fn default_settings() -> Result<Settings> {
    Ok(Settings {
        model: Model::Scheduler,
        fair_share: false,
        headroom_percent: 0,
        fetcher_cpu: "10m".parse().map_err(anyhow::Error::msg)?,
        fetcher_memory: "16Mi".parse().map_err(anyhow::Error::msg)?,
        managed_label: "autoscaling.fission.io/cluster-capacity".into(),
        managed_value: "true".into(),
        runtime_priority_class: None,
        explain: None,
    })
}

/// Before each run every Function is set back, so that both have the same to write.
fn beside_autofission(site: &Site) -> Result<()> {
    let cluster = Cluster::start(&[]).context("a program is missing; use `make bench`")?;
    fission::install(&cluster);
    cluster.kubectl(
        "create --validate=false --filename -",
        &fission::list(objects(LIVE_NODES)).to_string(),
    );
    rouse_testkit::eventually("the nodes are open", || {
        !json!(cluster.list("nodes")).to_string().contains("not-ready")
    });
    let functions = fission::list(
        objects(LIVE_NODES).filter(|object| object["kind"] == "Function").map(|mut object| {
            object["metadata"]["uid"].take();
            object
        }),
    );
    let run = |command: &mut Command| -> Result<(Cost, Vec<Value>)> {
        cluster.kubectl("replace --validate=false --filename -", &functions.to_string());
        let cost =
            machine::cost_of(command.arg("--once").arg("--kubeconfig").arg(cluster.kubeconfig()))?;
        let result = |object: &Value| {
            json!([object["spec"]["InvokeStrategy"], object["metadata"]["annotations"]])
        };
        Ok((cost, cluster.list("functions").iter().map(result).collect()))
    };
    let mut pairs = Vec::new();
    for _ in 0..ROUNDS {
        let (theirs, expected) = run(Command::new("autofission")
            .arg("--state-directory")
            .arg(site.path("autofission")))?;
        let (ours, found) = run(&mut site.command("capacity"))?;
        ensure!(
            found == expected && found.iter().all(|outcome| outcome[1].is_object()),
            "the results differ: {found:?}, {expected:?}"
        );
        pairs.push([ours, theirs]);
    }
    let sample = |figure: &dyn Fn(&[Cost; 2]) -> f64| pairs.iter().map(figure).collect::<Sample>();
    let cpu = sample(&|costs| costs[1].cpu_seconds / costs[0].cpu_seconds);
    let memory = sample(&|costs| costs[1].peak_mib / costs[0].peak_mib);
    let row = |(name, side): (&str, usize)| {
        [
            name.into(),
            sample(&|costs| costs[side].cpu_seconds).with_range(3),
            sample(&|costs| costs[side].peak_mib).with_range(0),
        ]
    };
    let rows = [("Rouse", 0), ("Autofission", 1)].map(row).into_iter();
    let title = format!(
        "`--once` with {LIVE_NODES} nodes, {} pods and {} Functions, with equal results: median (range) of {ROUNDS}",
        LIVE_NODES * PODS_PER_NODE,
        LIVE_NODES / NODES_PER_FUNCTION
    );
    report::table(
        &title,
        ["", "CPU s", "Peak MiB"],
        rows.chain([["Ratio".into(), cpu.with_range(1), memory.with_range(1)]]),
    );
    let measured = format!("1/{:.0} and 1/{:.1}", cpu.median(), memory.median());
    report::goal(
        "a twentieth of its CPU time and a fifth of its memory",
        measured,
        cpu.median() >= 20.0 && memory.median() >= 5.0,
    );
    Ok(())
}

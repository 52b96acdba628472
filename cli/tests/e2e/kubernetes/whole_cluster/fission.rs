//! These tests cover `rouse capacity` against an API server, under the chart's RBAC.

use std::sync::Arc;

use rouse_testkit::cluster::fission::function;
use rouse_testkit::cluster::{Access, Installation};
use rouse_testkit::process::{Running, program};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use super::fission_cluster;
use crate::guides::{example_values, run};

/// The cluster has one node of 1,000 cores, and the Function `hello`, of which 9 fit.
struct Fission {
    site: Site,
    installation: Arc<Installation>,
    access: Access,
}

impl Fission {
    fn install(may_watch: bool) -> Option<Self> {
        let cluster = fission_cluster(&["one"])?;
        cluster.apply(&function(
            "default",
            "hello",
            json!({ "requests": { "cpu": "100", "memory": "1Mi" } }),
            Value::Null,
        ));
        let mut values = example_values("from-autofission");
        values["capacity"]["watch"] = may_watch.into();
        let site = crate::site();
        let installation = Installation::with_helm(cluster, values);
        Some(Self {
            access: installation.access("rouse-capacity", &site.path("")),
            site,
            installation,
        })
    }

    fn spawn(&self, flags: &str) -> Running {
        self.site
            .spawn(&mut self.site.command(&format!("capacity --kubeconfig kubeconfig {flags}")))
    }

    fn hello(&self) -> Value {
        self.installation.cluster.list("functions").remove(0)
    }

    #[track_caller]
    fn await_max_scale(&self, count: u32) {
        eventually(&format!("MaxScale is {count}"), || {
            self.hello()["spec"]["InvokeStrategy"]["ExecutionStrategy"]["MaxScale"] == count
        });
    }

    fn occupy(&self, name: &str) {
        let container = json!({ "name": "c", "image": "absent", "resources": { "requests": { "cpu": "200" } } });
        self.installation.cluster.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": { "containers": [container] } }));
    }

    fn calls(&self, verb: &str, resource: &str) -> usize {
        let calls =
            self.installation.cluster.calls_by(&format!("{}-capacity", self.installation.user()));
        calls
            .iter()
            .filter(|call| call["verb"] == verb && call["objectRef"]["resource"] == resource)
            .count()
    }

    fn probe(&self, kind: &str, more: &str) -> i32 {
        self.site.run(&format!("capacity --state-directory state --probe {kind} {more}")).code
    }
}

#[test]
fn with_only_list_it_patches_once_survives_a_conflict_and_a_bad_function_and_its_probes_follow() {
    let Some(fission) = Fission::install(false) else { return };
    let site = &fission.site;
    let cluster = &fission.installation.cluster;
    for _ in 0..2 {
        site.rouse("capacity --once --kubeconfig kubeconfig");
    }
    let notes = fission.hello()["metadata"]["annotations"].take();
    assert_eq!(
        [
            &notes["autoscaling.fission.io/calculated-maxscale"],
            &notes["autoscaling.fission.io/ready-nodes"]
        ],
        ["9", "1"]
    );
    assert_eq!((fission.calls("patch", "functions"), fission.probe("liveness", "")), (1, 1));

    let daemon = fission.spawn("--state-directory state --interval-seconds 0.5");
    eventually("it is ready", || fission.probe("readiness", "") == 0);
    fission.installation.refuse("rouse-capacity", "functions", Some(409));
    fission.occupy("a");
    site.await_log("changed after it was read");
    fission.installation.refuse("rouse-capacity", "functions", None);
    fission.await_max_scale(7);

    cluster.apply(&function(
        "default",
        "worse",
        json!({ "requests": { "cpu": "lots" } }),
        Value::Null,
    ));
    fission.occupy("b");
    fission.await_max_scale(5);
    eventually("it is live but not ready", || {
        ["readiness", "liveness"].map(|kind| fission.probe(kind, "--max-age-seconds 3")) == [1, 0]
    });
    site.await_log("Function default/worse: spec.resources.requests.cpu");
    assert_eq!(site.run("capacity --once --kubeconfig kubeconfig").code, 1);
    assert_eq!(daemon.stop().code(), Some(0));

    // Without its pods, the node would look empty.
    let patches = fission.calls("patch", "functions");
    let role = format!("clusterrole {}:rouse-capacity", fission.installation.namespace);
    cluster.kubectl(
        &format!(
            r#"patch {role} --type json --patch [{{"op":"remove","path":"/rules/0/resources/1"}}]"#
        ),
        "",
    );
    eventually("it is refused", || {
        site.run("capacity --once --kubeconfig kubeconfig")
            .stderr
            .contains("may not list pods in the cluster")
    });
    assert_eq!(fission.calls("patch", "functions"), patches);
}

#[test]
fn after_autofission_itself_it_has_nothing_to_change_until_the_cluster_does() {
    let Some(autofission) = program("autofission") else { return };
    let Some(fission) = Fission::install(true) else { return };
    run(&fission.site, &autofission, "--once --kubeconfig kubeconfig --state-directory theirs");
    fission.await_max_scale(9);
    let _running = fission.spawn("--state-directory state");
    eventually("it is ready", || fission.probe("readiness", "") == 0);
    assert_eq!(fission.calls("patch", "functions"), 1);
    fission.occupy("a");
    fission.await_max_scale(7);
}

#[test]
fn with_watch_it_follows_changes_without_listing_and_of_two_copies_one_writes() {
    let Some(fission) = Fission::install(true) else { return };
    let first = fission.spawn("--state-directory first --interval-seconds 3600");
    fission.await_max_scale(9);
    let _second = fission.spawn("--state-directory state --interval-seconds 3600");
    eventually("the second is ready too", || fission.probe("readiness", "") == 0);
    fission.occupy("a");
    fission.await_max_scale(7);
    first.stop();
    fission.occupy("b");
    fission.await_max_scale(5);
    assert_eq!((fission.calls("patch", "functions"), fission.calls("list", "pods")), (3, 2));

    fission.access.set_open(false);
    eventually("it says so", || {
        fission.site.read("log").contains("part of the cluster is not known")
    });
    fission.installation.cluster.kubectl("delete pods --all", "");
    fission.access.set_open(true);
    fission.await_max_scale(9);
}

#[test]
fn the_chart_installs_it_alone_with_two_classes_that_never_preempt_and_keeps_the_runtime_one() {
    let Some(Fission { installation, .. }) = Fission::install(true) else { return };
    let classes = || {
        let ours = installation
            .cluster
            .list("priorityclasses --selector app.kubernetes.io/name=rouse-capacity");
        json!(
            ours.iter()
                .map(|class| json!([
                    class["metadata"]["name"],
                    class["value"],
                    class["preemptionPolicy"]
                ]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(
        classes(),
        json!([["rouse-controller", 1_000_000, "Never"], ["rouse-runtime", -10, "Never"]])
    );
    eventually("its pod is admitted, and no other", || installation.list("pods").len() == 1);
    assert!(installation.list("services").is_empty());

    // Each of the chart's variables is one that the command reads.
    let container = installation.list("pods").remove(0)["spec"]["containers"][0].take();
    for variable in container["env"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|variable| variable["name"] != "AUTOFISSION_STATE_DIRECTORY")
    {
        let probe = |value: &str| {
            crate::site()
                .command("capacity --probe liveness")
                .current_dir("/")
                .env(variable["name"].as_str().unwrap(), value)
                .output()
                .unwrap()
        };
        assert_eq!(
            [variable["value"].as_str().unwrap(), "?"]
                .map(|value| probe(value).status.code() == Some(2)),
            [false, true],
            "{variable}"
        );
    }
    installation.uninstall();
    assert_eq!(classes(), json!([["rouse-runtime", -10, "Never"]]));
}

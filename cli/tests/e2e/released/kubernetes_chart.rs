//! These tests cover upgrading a Helm release from the chart of an earlier version.

use std::path::Path;
use std::process::Command;

use rouse_testkit::cluster::helm_with;
use rouse_testkit::{eventually, http};
use serde_json::{Value, json};

use super::kubernetes::owned_objects;
use super::{FOLDER, checkout_to_record, program_keys, read_json, recordings, save_recording};
use crate::Platform;
use crate::kubernetes::Workload;
use crate::kubernetes::installed::{IMAGE, Release, http_port};

/// Installs a version's chart, with one service in its file, beside a workload that has opted in.
fn install(version: &Path, chart: &Path, gateways: u32) -> Option<Release> {
    let Platform::Kubernetes(cluster) = Platform::kubernetes()? else { return None };
    let release = Release::on(
        cluster,
        format!("upgraded-{}", version.file_name().unwrap().display()),
        false,
    )?;
    let installation = release.installation();
    let values = json!({
        "image": { "repository": IMAGE, "tag": "earlier" },
        "replicaCount": gateways,
        "watchNamespaces": [installation.shop],
        "config": format!("name = \"test\"\n[services.own]\n{}image = \"unused\"\nserverless = {{}}", program_keys()),
    });
    let installed = helm_with(
        chart,
        "install",
        &installation.namespace,
        &values.to_string(),
        &release.cluster().kubeconfig(),
    );
    assert!(installed.status.success(), "{installed:?}");
    labelled(&release).create_with_service(http_port());
    Some(release)
}

fn labelled(release: &Release) -> Workload<'_> {
    Workload::new(&release.site, "Deployment", "web", 1)
        .opting_in(json!({ "rouse/hosts": "web.test" }))
}

/// Returns the processes that answer for the two services, once they do.
fn pids(release: &Release) -> [i32; 2] {
    ["own.test.localhost", "web.test"].map(|host| {
        let ask = || {
            http::get_from(release.gateway(8082), host, "/").filter(|answer| answer.status == 200)
        };
        eventually(&format!("{host} answers"), || ask().is_some());
        ask().unwrap().pid()
    })
}

fn upgrade(release: &Release) {
    let values = json!({ "replicaCount": 2, "image": { "tag": "test" } });
    let upgraded = release.installation().helm("upgrade --reuse-values", &values);
    assert!(upgraded.status.success(), "{}", String::from_utf8_lossy(&upgraded.stderr));
    release.installation().kubectl("rollout status deployment/rouse --timeout 60s");
}

/// This also upgrades from that version's running gateways, which needs its binary.
#[test]
#[ignore = "it records a release"]
fn record() {
    let checkout = checkout_to_record();
    let chart = checkout.join("deploy/chart");
    let release = install(&checkout, &chart, 0).unwrap();
    release.cluster().add_image(&format!("{IMAGE}:earlier"), &checkout.join("target/debug/rouse"));
    release.installation().kubectl("scale deployment/rouse --replicas 2");
    release.installation().kubectl("rollout status deployment/rouse --timeout 60s");
    let before = pids(&release);
    let is_state = |object: &&Value| object["kind"] == "ConfigMap";
    eventually("both states are stored", || {
        owned_objects(release.installation()).iter().filter(is_state).count() == 2
    });
    save_recording("chart.json", &format!("{:#}", json!(owned_objects(release.installation()))));
    let folder = Path::new(FOLDER).join(checkout.file_name().unwrap());
    assert!(Command::new("cp").arg("-R").args([chart, folder]).status().unwrap().success());

    upgrade(&release);
    eventually("the earlier gateways have gone", || release.gateways().len() == 2);
    assert_eq!(pids(&release), before);
}

#[test]
fn an_upgrade_from_a_released_chart_restarts_no_workload_and_leaves_its_settings_and_services() {
    for folder in recordings() {
        let Some(release) = install(&folder, &folder.join("chart"), 0) else { return };
        for object in read_json(&folder.join("chart.json")).as_array().unwrap() {
            release.cluster().create(object);
        }
        let web = labelled(&release);
        let pods = || {
            let pods =
                [release.installation().list("pods --selector rouse/installation"), web.pods()]
                    .concat();
            let describe =
                |pod: &Value| json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"]]);
            let ready =
                pods.iter().filter(|pod| pod["status"]["containerStatuses"][0]["ready"] == true);
            ready.map(describe).collect::<Vec<_>>()
        };
        eventually("both are ready", || pods().len() == 2);
        let (before, service) = (pods(), web.namesake("services"));

        upgrade(&release);
        pids(&release);
        web.await_status("Running");
        assert_eq!((pods(), web.namesake("services")), (before, service));
        // These are its state, and what kubectl shows of it.
        let harmless = ["patch configmaps", "patch deployments/status", "create events"];
        let writes = release.installation().writes();
        assert!(writes.iter().all(|write| harmless.contains(&write.as_str())), "{writes:?}");
    }
}

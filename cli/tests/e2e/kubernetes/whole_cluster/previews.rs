//! This test covers a platform team's whole use of Rouse, from `helm install` to `helm uninstall`.

use std::time::Duration;

use rouse_testkit::cluster::{ServiceAddress, fresh_name};
use rouse_testkit::eventually;
use rouse_testkit::http::{Connection, head};
use serde_json::json;

use super::empty_cluster;
use crate::kubernetes::Workload;
use crate::kubernetes::installed::{Release, await_gateways, await_pods, http_port};
use crate::stacks::database::Database;

const PREVIEWS: usize = 30;
const START_SECONDS: &str = "5";
/// Under the `app` profile a request is held for this long, and its client has to be as patient.
const LONGEST_HOLD: Duration = Duration::from_secs(120);

struct Preview<'a> {
    namespace: String,
    workloads: [Workload<'a>; 3],
    services: [ServiceAddress; 3],
}

impl<'a> Preview<'a> {
    /// Creates a frontend that calls an API, which asks PostgreSQL for its data directory. Each knows only a Service.
    fn create(release: &'a Release, template: &Database, number: usize) -> Self {
        let namespace = release.installation().add_namespace(&format!("pr{number}"));
        let [mut frontend, mut api, mut db] =
            [("Deployment", "frontend"), ("Deployment", "api"), ("StatefulSet", "db")].map(
                |(kind, name)| Workload::in_namespace(&release.site, &namespace, kind, name, 1),
            );
        let services = [frontend.address("http"), api.address("http"), db.address("postgres")];
        frontend.set_variable("API_SERVICE_HOST", &services[1].address.ip().to_string());
        frontend.set_variable("API_SERVICE_PORT", &services[1].address.port().to_string());
        let database = template.copy(release.site.path(&namespace));
        let query = database.query_command(services[2].address, "show data_directory");
        api.set_variable("ANSWER_WITH", &json!(query).to_string());
        for workload in [&mut frontend, &mut api] {
            workload.set_variable("START_DELAY", START_SECONDS);
            workload.create_with_service(http_port());
        }
        let slowly =
            ["sh", "-c", &format!("sleep {START_SECONDS}; exec \"$@\""), "sh"].map(String::from);
        db.container()["command"] = [slowly.into(), database.server()].concat().into();
        db.container()["readinessProbe"] =
            json!({ "tcpSocket": { "port": "web" }, "periodSeconds": 1 });
        db.create_with_service(json!([{ "name": "postgres", "port": 5432, "targetPort": 3000 }]));
        Self { namespace, workloads: [frontend, api, db], services }
    }
}

/// Asks every preview at the same moment, and checks that each answers from its own database.
fn assert_all_answer(previews: &[Preview<'_>]) {
    std::thread::scope(|scope| {
        for Preview { namespace, services, .. } in previews {
            scope.spawn(move || {
                let mut client = Connection::open(services[0].address);
                client.socket().set_read_timeout(Some(LONGEST_HOLD)).unwrap();
                let answer = client.send(head("GET", "frontend", "/call?to=API", "")).response();
                assert!(
                    answer.status == 200 && answer.text().trim().ends_with(namespace),
                    "{}",
                    answer.text()
                );
            });
        }
    });
}

#[test]
fn thirty_previews_with_databases_wake_at_once_sleep_again_and_are_as_found_after_uninstalling() {
    let Some(release) = empty_cluster(&["one", "two"])
        .and_then(|cluster| Release::on(cluster, fresh_name(), false))
    else {
        return;
    };
    let Some(template) = Database::new(&release.site, "db") else { return };
    template.add_settings("shared_buffers = 1MB\nautovacuum = off\nfsync = off");
    let previews: Vec<_> =
        (0..PREVIEWS).map(|number| Preview::create(&release, &template, number)).collect();
    let workloads = || previews.iter().flat_map(|preview| &preview.workloads);
    let services = || previews.iter().flat_map(|preview| &preview.services);
    workloads().for_each(|workload| workload.await_ready(1));
    let found: Vec<_> =
        previews.iter().map(|preview| release.contents(&preview.namespace)).collect();

    release.helm("install", json!({ "replicaCount": 2, "ceilings": {} }));
    for preview in &previews {
        release.select(&preview.namespace, Some(5));
    }
    workloads().for_each(Workload::await_sleep);
    services().for_each(|service| await_gateways(service, 2));
    assert_all_answer(&previews);
    workloads().for_each(Workload::await_sleep);

    release.installation().uninstall();
    services().for_each(|service| await_pods(service, 1));
    for (preview, found) in previews.iter().zip(&found) {
        release.assert_as_found(&preview.namespace, found);
    }
    assert_all_answer(&previews);
    let kinds = "deployments,pods,jobs,leases,networkpolicies,services,secrets,roles,configmaps";
    eventually("nothing of Rouse's is left", || {
        release
            .installation()
            .list(kinds)
            .iter()
            .all(|object| object["metadata"]["name"] == "kube-root-ca.crt")
    });
}

//! These tests cover an API server that is away, and a cluster without metrics.

use rouse_testkit::cluster::Installation;
use rouse_testkit::{Site, eventually};
use serde_json::json;

use rouse_testkit::http::head;

use super::empty_cluster;
use crate::kubernetes::Workload;
use crate::kubernetes::await_status;
use crate::{now, under_load};

fn lone_site() -> Option<Site> {
    let installation = Installation::new(empty_cluster(&["one"])?, json!({}));
    Some(crate::site().on(installation))
}

#[test]
fn while_the_api_is_away_warm_traffic_flows_and_afterwards_the_held_request_is_served_and_changes_are_seen()
 {
    let Some(site) = lone_site() else { return };
    let installation = site.installation();
    let [warm, asleep, lost] = ["warm", "asleep", "lost"].map(|name| site.app(name));
    site.configure(
        &[&warm, &asleep, &lost]
            .map(|app| app.service("", "startup_timeout_seconds = 300"))
            .concat(),
    );
    let up = site.up();
    site.put_to_sleep("asleep");
    assert_eq!([&warm, &lost].map(|app| site.get(app, "/").status), [200; 2]);
    let controller = up.child("controller");

    let statuses = under_load(
        1,
        || site.get(&warm, "/?sleep=0.05").status,
        || {
            let cut = now();
            site.access().set_open(false);
            let mut held = site.begin(&asleep, "/");
            await_status(&site, "the Kubernetes API is unreachable");
            installation.kubectl("delete pods --selector rouse/service=lost");
            installation.cluster.restart_api_server();
            eventually("the Lease has long run out", || now() > cut + 20.0);
            assert_eq!(site.instances("warm", "ready"), 1);

            site.access().set_open(true);
            assert!(held.response().was_held());
            assert_eq!(site.get(&lost, "/").pid(), lost.pids()[1]);
            installation.kubectl("delete pods --selector rouse/service=asleep");
            assert_eq!(site.get(&asleep, "/").pid(), asleep.pids()[2]);
        },
    );
    assert!(statuses.iter().all(|&status| status == 200));
    assert_eq!((warm.count("start"), up.child("controller")), (1, controller));
    assert!(!installation.writes().iter().any(|write| write.starts_with("delete")));
    eventually("the warnings have ended", || site.api("status")["warnings"] == json!([]));
}

#[test]
fn without_the_metrics_api_status_says_so_and_requests_still_scale_a_service_both_ways() {
    let Some(site) = lone_site() else { return };
    let app = site.app("api");
    let scaling = "max_replicas = 2\nmax_concurrency = 1\nstable_window_seconds = 1\ntarget_cpu_usage_milli = 50\nscale_interval_seconds = 1";
    site.configure(&app.service("", scaling));
    let _up = site.up();
    await_status(&site, "install metrics-server");
    app.set("busy");
    let _clients = [(); 2].map(|()| site.begin(&app, "/?while=busy"));
    site.await_ready("api", 2);
    app.clear("busy");
    site.await_ready("api", 1);

    site.installation().cluster.serve_metrics();
    eventually("the figures are there", || {
        let explanation = site.rouse("explain api");
        explanation.contains("CPU averages") && !explanation.contains("metrics-server")
    });
}

#[test]
fn a_pod_on_a_lost_node_leaves_routing_at_once_and_is_replaced_when_the_loss_is_noticed() {
    let Some(cluster) = empty_cluster(&["one", "two"]) else { return };
    let site = crate::site().on(Installation::new(cluster.clone(), json!({})));
    let Some(()) = cluster.connect_namespace(&site.installation().shop, false) else { return };
    let mut api = Workload::new(&site, "Deployment", "api", 1)
        .opting_in(json!({ "rouse/hosts": "api.test" }));
    api.set_variable("HTTP_10", "1");
    api.apply();
    api.await_ready(1);
    let _up = site.up();
    site.await_ready(&api.id(), 1);
    let first = site.get_host("api.test").pid();

    let node = api.pods()[0]["spec"]["nodeName"].as_str().unwrap().to_owned();
    cluster.lose_node(&node);
    let mut client = site.connect();
    client.send(head("POST", "api.test", "/", "Content-Length: 0\r\n"));
    await_status(&site, "its node may be lost");
    cluster.notice_lost_node(&node);
    assert_ne!(client.response().pid(), first);
}

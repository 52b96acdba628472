//! These tests cover giving workloads back.

use rouse_testkit::eventually;
use serde_json::json;

use super::{Release, await_gateways, await_pods, call, http_port};
use crate::under_load;

#[test]
fn opting_out_while_asleep_gives_back_the_count_and_the_service_and_loses_no_request() {
    let Some(release) = Release::new(json!({})) else { return };
    let mut web = release.deployment("web", 3);
    let labels = web.manifest["metadata"]["labels"].take();
    web.create_with_service(http_port());
    web.await_ready(3);
    let found = release.contents(web.namespace());
    let service = web.address("http");
    release.cluster().patch(&web.manifest, &json!({ "metadata": { "labels": labels } }));
    web.await_sleep();
    await_gateways(&service, 1);

    web.kubectl("label", "rouse/enabled-");
    let statuses = under_load(
        2,
        || call(&service, "/?sleep=0.02").status,
        || {
            await_pods(&service, 3);
            eventually("everything is given back", || release.contents(web.namespace()) == found);
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));
    web.await_event("Restored", "gives back");
}

#[test]
fn rouse_restore_gives_everything_back_when_no_gateway_is_left() {
    let Some(release) = Release::uninstalled(false) else { return };
    let web = release.deployment("web", 2);
    let parked = release.deployment("parked", 0);
    for workload in [&web, &parked] {
        workload.create_with_service(http_port());
    }
    web.await_ready(2);
    let found = release.contents(web.namespace());
    release.helm("install", json!({}));
    web.await_sleep();
    release.installation().kubectl("scale deployment/rouse --replicas 0");
    eventually("the gateway has gone", || release.gateways().is_empty());

    let said =
        release.site.rouse(&format!("restore --namespace {}", release.installation().namespace));
    assert!(said.contains("deployment/web"), "{said}");
    await_pods(&web.address("http"), 2);
    eventually("everything is given back", || release.contents(web.namespace()) == found);
    assert!(release.installation().list("configmaps --selector rouse/installation").is_empty());
}

//! These tests cover giving workloads back.

use rouse_testkit::eventually;
use serde_json::json;

use super::{Release, Workload, await_gateways, await_pods, call, http_port};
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
fn rouse_restore_gives_everything_back_when_no_gateway_is_left_and_can_be_repeated() {
    let Some(release) = Release::uninstalled(false) else { return };
    let preview = release.installation().add_namespace("preview");
    let web = release.deployment("web", 2);
    let parked = release.deployment("parked", 0);
    let api = Workload::in_namespace(&release.site, &preview, "Deployment", "api", 1);
    for workload in [&web, &parked, &api] {
        workload.create_with_service(http_port());
    }
    web.await_ready(2);
    api.await_ready(1);
    let contents = || [web.namespace(), &preview].map(|namespace| release.contents(namespace));
    let found = contents();
    release.helm("install", json!({}));
    release.select(&preview, Some(2));
    web.await_sleep();
    api.await_sleep();
    release.installation().kubectl("scale deployment/rouse --replicas 0");
    eventually("the gateway has gone", || release.gateways().is_empty());

    let home = &release.installation().namespace;
    let restore = format!("restore --namespace {home} --namespace-selector previews={home}");
    let said = release.site.rouse(&restore);
    assert!(said.contains("deployment/web") && said.contains("deployment/api"), "{said}");
    await_pods(&web.address("http"), 2);
    await_pods(&api.address("http"), 1);
    eventually("everything is given back", || contents() == found);
    assert!(release.installation().list("configmaps --selector rouse/installation").is_empty());
    assert_eq!(release.site.rouse(&restore), "Nothing was left to give back.\n");
}

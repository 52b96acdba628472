//! These tests cover namespaces that opt in by a label.

use rouse_testkit::cluster::Installation;
use rouse_testkit::process::PYTHON;
use rouse_testkit::{App, eventually, http};
use serde_json::json;

use super::{Release, Workload, await_gateways, await_pods, call, http_port};
use crate::routes::{HOST, is_from};
use crate::{now, under_load};

#[test]
fn each_labelled_namespace_is_a_group_of_its_own_and_is_as_it_was_found_once_the_label_goes() {
    let Some(release) = Release::new(json!({})) else { return };
    let namespaces = ["a", "b"].map(|name| release.installation().add_namespace(name));
    let [[web, worker, kept], [other_web, ..]] = namespaces.each_ref().map(|namespace| {
        let [web, mut worker, mut kept] =
            [("web", 2), ("worker", 1), ("kept", 1)].map(|(name, count)| {
                Workload::in_namespace(&release.site, namespace, "Deployment", name, count)
            });
        web.create_with_service(http_port());
        worker.container()["ports"].take();
        worker.container()["readinessProbe"].take();
        kept.manifest["metadata"]["labels"] = json!({ "rouse/enabled": "false" });
        for workload in [&worker, &kept] {
            release.cluster().create(&workload.manifest);
            workload.await_ready(1);
        }
        web.await_ready(2);
        [web, worker, kept]
    });
    let found = release.contents(&namespaces[0]);
    let [service, other_service] = [&web, &other_web].map(|web| web.address("http"));
    for namespace in &namespaces {
        release.select(namespace, Some(3));
    }
    for workload in [&web, &worker, &other_web] {
        workload.await_sleep();
    }
    assert_eq!(web.annotation("rouse/found-replicas"), "2");

    // The gateway's own port may be open to the world, and these workloads were not.
    let host = format!("web.{}.localhost", namespaces[0]);
    assert_eq!(http::get_from(release.gateway(8082), &host, "/").unwrap().status, 404);

    await_gateways(&service, 1);
    assert!(web.app.runs_as(call(&service, "/").pid()));
    web.app.await_count("start", 4);
    worker.app.await_count("start", 2);
    assert_eq!((other_web.app.count("start"), kept.app.count("term")), (2, 0));
    assert!(other_web.app.runs_as(call(&other_service, "/").pid()));

    web.await_sleep();
    release.select(&namespaces[0], None);
    await_pods(&service, 2);
    eventually("everything is given back", || release.contents(&namespaces[0]) == found);

    // A namespace that is deleted leaves nothing in Rouse's own.
    release.cluster().kubectl(&format!("delete namespace {} --wait=false", namespaces[1]), "");
    eventually("no state is left", || {
        release
            .installation()
            .list("configmaps,networkpolicies --selector rouse/installation,!rouse/history")
            .is_empty()
    });
}

/// The test cluster's Services hide who calls, as real ones do not, so the members call the gateway's ports themselves.
#[test]
fn members_that_poll_each_other_let_their_namespace_sleep_but_a_lasting_call_keeps_it_awake() {
    let Some(release) = Release::new(json!({})) else { return };
    let namespace = release.installation().add_namespace("preview");
    release.select(&namespace, Some(3));
    let [api, mut cache, mut worker] = ["api", "cache", "worker"]
        .map(|name| Workload::in_namespace(&release.site, &namespace, "Deployment", name, 1));
    cache.set_variable("RAW", "1");
    cache.container()["readinessProbe"].take();
    api.create_with_service(http_port());
    cache.create_with_service(json!([{ "name": "cache", "port": 6379, "targetPort": 3000 }]));
    let services = [api.address("http"), cache.address("cache")];
    let targets = services.each_ref().map(|service| {
        await_gateways(service, 1);
        service.endpoints()[0].to_string()
    });
    worker.container()["command"] =
        json!([*PYTHON, App::script("poll.py"), targets[0], targets[1]]);
    worker.container()["ports"].take();
    worker.container()["readinessProbe"].take();
    api.await_sleep();
    api.app.set("busy");
    release.cluster().create(&worker.manifest);

    api.app.await_count("request", 1);
    let (began, stops) = (now(), api.app.count("term"));
    eventually("the idle period has long passed", || now() > began + 7.0);
    assert_eq!(api.app.count("term"), stops);
    api.app.clear("busy");
    api.app.await_count("request", 10);
    for workload in [&worker, &api, &cache] {
        workload.await_sleep();
    }
}

#[test]
fn sides_without_a_share_or_a_service_sleep_while_their_namespace_is_in_use() {
    let Some(release) = Release::new(json!({})) else { return };
    let namespace = release.installation().add_namespace("preview");
    let [mut web, next, mut apart, worker] = ["web", "next", "apart", "worker"]
        .map(|name| Workload::in_namespace(&release.site, &namespace, "Deployment", name, 1));
    let routes = format!("{{ hosts = [{HOST:?}], services = {{ web = 1, next = 0, apart = 0 }} }}");
    web.manifest["metadata"]["annotations"] = json!({ "rouse/routes": routes });
    apart.manifest["metadata"]["annotations"] = json!({ "rouse/group": "none" });
    for workload in [&web, &next, &apart, &worker] {
        workload.apply();
    }
    release.select(&namespace, Some(2));
    let gateway = release.gateway(8082);
    let ask = || {
        http::Connection::open(gateway).send(http::head("GET", HOST, "/?sleep=0.1", "")).response()
    };
    eventually("the route is in force", || ask().status == 200);
    under_load(
        1,
        || assert!(is_from(&ask(), &web.app)),
        || {
            next.await_sleep();
            apart.await_sleep();
            worker.await_ready(1);
        },
    );
    worker.await_sleep();
}

#[test]
fn the_account_reads_no_secret_and_changes_only_what_sleeping_needs_and_only_where_selected() {
    let Some(release) = Release::new(json!({ "replicaCount": 0 })) else { return };
    let [selected, other] = ["selected", "other"].map(|name| {
        let namespace = release.installation().add_namespace(name);
        let web = Workload::in_namespace(&release.site, &namespace, "Deployment", "web", 1);
        web.create_with_service(http_port());
        web.await_ready(1);
        namespace
    });
    release.select(&selected, Some(1));
    let may = |namespace: &str, command: &str| {
        let user = release.installation().user();
        let dry_run = if command.starts_with("get") { "" } else { "--dry-run=server" };
        let mut kubectl = release
            .cluster()
            .kubectl_command(&format!("--as {user} --namespace {namespace} {command} {dry_run}"));
        let output = kubectl.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() || said.contains("forbidden") || said.contains("denied"),
            "{said}"
        );
        output.status.success()
    };
    // kubectl reads an object before it patches it, which Rouse itself does not.
    let Installation { namespace: home, .. } = release.installation();
    let kinds = "deployments,deployments/scale,deployments/status,services,pods,endpointslices";
    for namespace in [&selected, &other] {
        for command in [
            format!("create role reading --verb get --resource {kinds}"),
            format!("create rolebinding reading --role reading --serviceaccount {home}:rouse"),
        ] {
            release.cluster().kubectl(&format!("--namespace {namespace} {command}"), "");
        }
    }
    let patch = |what: &str, patch| format!("patch {what} --type merge --patch {patch}");
    let needed = [
        patch("deployment/web --subresource scale", json!({ "spec": { "replicas": 0 } })),
        patch("service/web", json!({ "spec": { "selector": { "rouse/via": "gateway" } } })),
        patch(
            "deployment/web --subresource status",
            json!({ "metadata": { "annotations": { "rouse/status": "a" } } }),
        ),
    ];
    for command in &needed {
        eventually(command, || may(&selected, command) && !may(&other, command));
    }
    let pod = release.cluster().list(&format!("pods --namespace {selected}")).remove(0);
    let pod = format!("pod/{}", pod["metadata"]["name"].as_str().unwrap());
    let slice = release.cluster().list(&format!("endpointslices --namespace {selected}")).remove(0);
    let slice = format!("endpointslice/{}", slice["metadata"]["name"].as_str().unwrap());
    for command in [
        "get secrets".into(),
        "get configmaps".into(),
        patch("deployment/web", json!({ "spec": { "paused": true } })),
        patch(
            "deployment/web --subresource status",
            json!({ "metadata": { "annotations": { "a": "b" } } }),
        ),
        patch("service/web", json!({ "spec": { "type": "NodePort" } })),
        patch("service/web", json!({ "spec": { "selector": { "app": "other" } } })),
        patch(&pod, json!({ "metadata": { "labels": { "app": "other" } } })),
        patch(&pod, json!({ "spec": { "activeDeadlineSeconds": 1 } })),
        patch(&slice, json!({ "endpoints": [] })),
    ] {
        assert!(!may(&selected, &command), "{command}");
    }
}

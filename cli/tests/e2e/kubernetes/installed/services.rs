//! These tests cover waking a workload through its own Service.

use std::process::Command;

use rouse_testkit::http::{self, Connection};
use rouse_testkit::process::{free_address, program};
use rouse_testkit::{App, eventually};
use serde_json::{Value, json};

use super::{Release, Workload, await_gateways, await_pods, call, http_port};
use crate::{now, under_load};

#[test]
fn http_grpc_and_tcp_ports_of_one_service_each_wake_it_and_opting_in_loses_no_request() {
    let (Some(python), Some(release)) = (program("test-python"), Release::new(json!({}))) else {
        return;
    };
    let mut web = release.deployment("web", 1);
    let labels = web.manifest["metadata"]["labels"].take();
    let beside = |name: &str, command, env| json!({ "name": name, "image": "unused", "command": command, "env": env });
    let variable = |name: &str, value: &str| json!({ "name": name, "value": value });
    let others = [
        beside(
            "grpc",
            json!([python, App::script("talk.py"), "serve", "."]),
            json!([variable("PORT", "3001")]),
        ),
        beside(
            "raw",
            json!(release.site.app("raw").command()),
            json!([variable("PORT", "3002"), variable("RAW", "1")]),
        ),
    ];
    web.manifest["spec"]["template"]["spec"]["containers"].as_array_mut().unwrap().extend(others);
    web.create_with_service(json!([
        http_port()[0],
        { "name": "grpc", "port": 9000, "targetPort": 3001 },
        { "name": "cache", "port": 6379, "targetPort": 3002 },
    ]));
    let [plain, grpc, raw] = ["http", "grpc", "cache"].map(|name| web.address(name));
    await_pods(&plain, 1);

    let statuses = under_load(
        2,
        || call(&plain, "/?sleep=0.02").status,
        || {
            release.cluster().patch(&web.manifest, &json!({ "metadata": { "labels": labels } }));
            await_gateways(&plain, 1);
            web.await_status("Running");
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));

    web.await_sleep();
    web.await_status("Sleeping");
    let answer = call(&plain, "/");
    assert!(answer.was_held());
    assert_eq!(answer.json()["headers"]["host"], "web");

    web.await_sleep();
    let arguments = [&App::script("talk.py"), "chat", &grpc.address.to_string(), "web:9000"];
    let chat = Command::new(&python).args(arguments).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&chat.stdout), "ONE 3\nTWO 3\nTHREE 5\n[] OK bye\n");

    web.await_sleep();
    let mut connection = Connection::open(raw.address);
    assert_eq!(connection.bytes(5), b"hello");
    while connection.bytes(1) != b"\n" {}
    assert_eq!(connection.send("ping").bytes(4), b"ping");
    assert_eq!(web.app.count("start"), 4);
}

#[test]
fn traefik_wakes_a_deployment_through_an_ingress_that_knows_nothing_of_rouse() {
    let (Some(traefik), Some(release)) = (program("traefik"), Release::new(json!({}))) else {
        return;
    };
    let web = release.deployment("web", 1);
    let backend = json!({ "service": { "name": "web", "port": { "number": 80 } } });
    let paths = json!([{ "path": "/", "pathType": "Prefix", "backend": backend }]);
    release.cluster().create(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": { "name": "web", "namespace": web.namespace() },
        "spec": { "rules": [{ "host": "shop.example.com", "http": { "paths": paths } }] },
    }));
    let ingress = web.namesake("ingresses");
    web.create_with_service(http_port());
    web.app.await_count("start", 1);
    web.await_sleep();

    let address = free_address();
    let mut command = Command::new(traefik);
    command.env("KUBECONFIG", release.cluster().kubeconfig()).args([
        &format!("--entrypoints.web.address={address}"),
        &format!("--providers.kubernetesingress.namespaces={}", web.namespace()),
        "--global.checknewversion=false",
    ]);
    let _traefik = release.site.spawn(&mut command);
    let mut answer = None;
    eventually("Traefik has read the Ingress", || {
        answer =
            http::get_from(address, "shop.example.com", "/").filter(|answer| answer.status != 404);
        answer.is_some()
    });
    let answer = answer.unwrap();
    assert_eq!((answer.status, answer.was_held()), (200, true));
    assert_eq!(answer.json()["headers"]["x-forwarded-host"], "shop.example.com");
    assert_eq!(web.namesake("ingresses"), ingress);
    web.await_sleep();
}

#[test]
fn a_reverted_selector_keeps_the_workload_awake_with_an_event_and_one_declared_in_git_is_never_written()
 {
    let Some(release) = Release::new(json!({})) else { return };
    let web = release.deployment("web", 1);
    let service = web.address("http");
    let mut in_git = web.kubernetes_service(http_port());
    // This is how Helm 4 applies, and it fails at a field that anyone else manages.
    let deploy = |service: &Value| {
        release.cluster().kubectl("apply --server-side --filename -", &service.to_string())
    };
    deploy(&in_git);
    web.apply();
    web.app.await_count("start", 1);
    web.await_sleep();

    deploy(&in_git);
    web.await_event("KeptAwake", "add `rouse/via: gateway` to the selector");
    web.await_ready(1);
    let woken = now();
    eventually("the idle period has long passed", || now() > woken + 5.0);
    assert_eq!((call(&service, "/").status, web.app.count("term")), (200, 1));
    assert!(web.annotation("rouse/status").contains("rouse/via"));

    let writes = || {
        release.installation().writes().iter().filter(|write| *write == "patch services").count()
    };
    let before = writes();
    in_git["spec"]["selector"]["rouse/via"] = "gateway".into();
    deploy(&in_git);
    web.await_sleep();
    assert!(call(&service, "/").was_held());
    assert_eq!(writes(), before);
}

#[test]
fn what_cannot_be_done_safely_is_refused_with_an_event_and_left_as_it_is() {
    let Some(release) = Release::new(json!({})) else { return };
    let namespace = release.installation().add_namespace("preview");
    let cases = [
        ("headless", json!({ "clusterIP": "None" }), "is headless"),
        ("dns", json!({ "ports": [{ "port": 53, "protocol": "UDP" }] }), "has a UDP port"),
        ("sticky", json!({ "sessionAffinity": "ClientIP" }), "has a sessionAffinity"),
    ];
    let workloads = cases.each_ref().map(|(name, spec, _)| {
        let workload = Workload::in_namespace(&release.site, &namespace, "Deployment", name, 1);
        workload.create_with_service(http_port());
        let mut service = workload.kubernetes_service(http_port());
        service["metadata"]["name"] = format!("{name}-too").into();
        service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        release.cluster().create(&service);
        workload
    });
    for workload in &workloads {
        workload.await_ready(1);
    }
    let found = release.contents(&namespace);
    let fine = Workload::in_namespace(&release.site, &namespace, "Deployment", "fine", 1);

    release.select(&namespace, Some(1));
    for (workload, (.., cause)) in workloads.iter().zip(&cases) {
        workload.await_event("SettingsRefused", cause);
    }
    release.assert_as_found(&namespace, &found);
    fine.create_with_service(http_port());
    fine.app.await_count("start", 1);
    fine.await_sleep();
    assert!(workloads.iter().all(|workload| workload.app.count("term") == 0));

    // Its owner knows that no caller uses the second Service.
    workloads[0].kubectl("annotate", "rouse/service=headless");
    workloads[0].await_sleep();
}

#[test]
fn with_ipv6_first_a_dual_stack_service_wakes_from_either_family() {
    let Some(release) = Release::uninstalled(true) else { return };
    release.helm("install", json!({ "ipv6": true, "replicaCount": 2 }));
    let web = release.deployment("web", 1);
    let mut service = web.kubernetes_service(http_port());
    service["spec"]["ipFamilyPolicy"] = "RequireDualStack".into();
    service["spec"]["ipFamilies"] = json!(["IPv6", "IPv4"]);
    release.cluster().create(&service);
    release.cluster().create(&web.manifest);
    web.app.await_count("start", 1);
    for is_ipv6 in [true, false] {
        let service = release.cluster().service_address(web.namespace(), "web", "http", is_ipv6);
        await_gateways(&service, 2);
        assert!(service.endpoints().iter().all(|endpoint| endpoint.is_ipv6() == is_ipv6));
        web.await_sleep();
        let answer = call(&service, "/");
        assert!(answer.was_held() && answer.json()["env"]["HOST"].as_str().unwrap().contains(':'));
    }
}

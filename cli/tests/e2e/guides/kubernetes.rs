//! These tests run the guides' files for Kubernetes. Each image is replaced by the machine's copy of its program.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rouse_shared::link::ABSENCE;
use rouse_testkit::http::{self, Connection, head};
use rouse_testkit::process::program;
use rouse_testkit::{eventually, eventually_after};
use serde_json::json;

use super::{copy_example, example_values, example_with, nginx_command};
use crate::Platform;
use crate::kubernetes::installed::{Release, await_gateways};

#[test]
fn a_preview_of_nginx_and_redis_sleeps_ignores_its_uptime_check_and_wakes_as_one() {
    let [Some(nginx), Some(redis)] = ["nginx", "redis-server"].map(program) else { return };
    let Some(release) = Release::uninstalled(false) else { return };
    let (site, cluster) = (&release.site, release.cluster());
    let redis = format!("{} --protected-mode no --save ''", redis.display());
    for (image, command) in
        [("nginx:1.29", nginx_command(&nginx, site).join(" ")), ("redis:8", redis)]
    {
        site.write(image, format!("#!/bin/sh\nexec {command}\n"));
        fs::set_permissions(site.path(image), Permissions::from_mode(0o755)).unwrap();
        cluster.add_image(image, &site.path(image));
    }
    release.helm("install", example_values("previews"));
    let namespace = release.installation().add_namespace("pr");
    let manifests =
        example_with("previews/preview.yaml", &[("pr-1234", &namespace), ("30m", "2s")]);
    cluster.kubectl("apply --filename -", &manifests);

    let replicas = || {
        let deployments = cluster.list(&format!("--namespace {namespace} deployments"));
        json!(Vec::from_iter(deployments.iter().map(|deployment| &deployment["spec"]["replicas"])))
    };
    eventually_after(ABSENCE, "both sleep", || replicas() == json!([0, 0]));
    eventually("their pods have gone", || {
        cluster.list(&format!("--namespace {namespace} pods")).is_empty()
    });
    let [web, cache] = [("web", "http"), ("cache", "redis")]
        .map(|(name, port)| cluster.service_address(&namespace, name, port, false));
    for service in [&web, &cache] {
        await_gateways(service, 1);
    }
    let check = head("GET", "pr-1234.example.com", "/", "User-Agent: UptimeRobot/2.0\r\n");
    assert_eq!(
        Connection::open(web.address).send(check).response().header("x-rouse-reason"),
        Some("asleep")
    );

    let response = http::get_from(web.address, "pr-1234.example.com", "/").unwrap();
    assert_eq!((response.text(), response.was_held()), ("Welcome".into(), true));
    eventually("the cache has come along", || replicas() == json!([1, 1]));
    assert_eq!(Connection::open(cache.address).send("PING\r\n").bytes(7), b"+PONG\r\n");
}

#[test]
fn a_file_of_hakopods_runs_as_it_is_with_its_secret_and_hakopods_defaults() {
    let Some(platform) = Platform::kubernetes() else { return };
    let site = platform.site();
    copy_example("from-hakopod", &site);
    assert_eq!(site.run("check").stderr, "");
    site.installation().kubectl("create secret generic shop.api-key --from-literal value=example");
    let _up = site.up();
    site.put_to_sleep("shop/api");
    let response = site.get_host("shop.example.com");
    assert_eq!((response.text(), response.was_held()), ("hello from the shop".into(), true));
    assert_eq!(site.installation().list("pods")[0]["spec"]["terminationGracePeriodSeconds"], 30);
}

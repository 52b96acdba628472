//! These tests cover someone else's container that runs but no longer serves.

use rouse_testkit::docker::docker;
use rouse_testkit::{App, Site};
use serde_json::Value;

use super::{create_labelled, docker_site};
use crate::health::fall_silent;

const HEALTHCHECK: &str = r#"rouse.healthcheck={ path = "/healthz", interval_seconds = 1, timeout_seconds = 1, failures = 2 }"#;
const MONITORS: &str = r#"rouse.monitors=[{ path = "/ping" }]"#;

/// Makes a container whose program has one worker and a health check, and returns its name.
fn create_checked(site: &Site, app: &App) -> String {
    create_labelled(site, app, &[HEALTHCHECK, MONITORS], &["--env=ONE_WORKER=1"])
}

fn close_port(site: &Site, app: &App) {
    site.get(app, "/deafen");
}

fn fail_checks(_: &Site, app: &App) {
    app.set("sick");
}

#[track_caller]
fn await_out_of_routing(site: &Site, app: &App) {
    site.await_ready(&app.name, 0);
    site.await_not_forwarding(app, "/ping");
}

#[test]
fn a_container_that_its_owner_stops_has_not_failed_however_it_stops_serving_before_its_exit() {
    let Some(site) = docker_site() else { return };
    let apps = ["closed", "sick", "silent"].map(|name| site.app(name));
    let containers = apps.each_ref().map(|app| create_checked(&site, app));
    let _up = site.up();
    let ways = [close_port, fail_checks, fall_silent];
    for ((app, container), stop_serving) in apps.iter().zip(&containers).zip(ways) {
        assert_eq!(site.get(app, "/").status, 200);
        app.set("linger");
        docker(["kill", "--signal=TERM", container]);
        stop_serving(&site, app);
    }
    for app in &apps {
        await_out_of_routing(&site, app);
        assert_eq!(site.status(&app.name)["last_failure"], Value::Null, "{}", app.name);
    }

    let clients = apps.each_ref().map(|app| site.begin(app, "/"));
    site.await_held(3);
    for app in &apps {
        app.clear("linger");
        app.await_count("start", 2);
    }
    apps[1].clear("sick");
    for (app, mut client) in apps.iter().zip(clients) {
        assert_eq!(client.response().pid(), app.pids()[1]);
        assert_eq!(site.status(&app.name)["last_failure"], Value::Null, "{}", app.name);
    }
}

#[test]
fn a_container_that_stops_serving_unasked_has_failed_and_serves_again_once_it_passes_its_check() {
    let Some(site) = docker_site() else { return };
    let [sick, silent] = ["sick", "silent"].map(|name| site.app(name));
    for app in [&sick, &silent] {
        create_checked(&site, app);
    }
    let _up = site.up();
    for (app, stop_serving, flag, message) in [
        (&sick, fail_checks as fn(&Site, &App), "sick", "answers its health check with status 500"),
        (&silent, fall_silent, "stuck", "does not answer its health check in time"),
    ] {
        assert_eq!(site.get(app, "/").status, 200);
        stop_serving(&site, app);
        await_out_of_routing(&site, app);
        assert_eq!(site.status(&app.name)["last_failure"]["message"], message);
        app.clear(flag);
        assert_eq!(site.get(app, "/").status, 200);
    }
}

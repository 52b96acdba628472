//! These tests cover containers that someone else has made, and that stand alone.

use std::fs;

use rouse_testkit::docker::{docker, inspect, state};
use rouse_testkit::eventually;
use rouse_testkit::process::{Signal, signal};

use super::{
    await_container, await_warning, changes, create, create_labelled, docker_site, sandbox,
};
use crate::routes::{HOST, is_from};
use crate::under_load;

#[test]
fn with_no_file_a_labelled_container_wakes_and_sleeps_and_is_only_started_and_stopped() {
    let Some(site) = docker_site() else { return };
    let (app, bystander) = (site.app("api"), site.app("bystander"));
    let container =
        create_labelled(&site, &app, &["rouse.idle-seconds=1", "rouse.hosts=api.example.com"], &[]);
    let unlabelled = create(&site, &bystander, &[], &[]);
    docker(["start", &unlabelled]);
    let _up = site.up();
    assert_eq!((site.status("api")["state"].take(), app.count("start")), ("Sleeping".into(), 0));

    for wakes in 1..=2 {
        let response = site.get_host("api.example.com");
        assert_eq!((response.status, response.was_held(), app.count("start")), (200, true, wakes));
        site.await_state("api", "Sleeping");
        assert_eq!((state(&container), app.count("term")), ("exited".into(), wakes));
    }
    assert_eq!(changes(&site), ["start", "stop", "start", "stop"]);
    assert_eq!((state(&unlabelled), bystander.count("term")), ("running".into(), 0));
}

#[test]
fn a_labelled_container_has_the_app_profile_and_is_not_held_up_by_its_docker_health_check() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    let container =
        create_labelled(&site, &app, &[], &["--health-cmd=true", "--health-interval=1h"]);
    let _up = site.up();
    let body = vec![b'x'; 5 << 20];
    let head = rouse_testkit::http::head(
        "POST",
        &app.host(),
        "/",
        &format!("Content-Length: {}\r\n", body.len()),
    );
    assert_eq!(site.connect().send(head).send(body).response().status, 200);
    assert_eq!(inspect(&container)["State"]["Health"]["Status"], "starting");
}

#[test]
fn a_container_is_followed_as_its_owner_makes_starts_stops_and_removes_it() {
    let Some(site) = docker_site() else { return };
    let _up = site.up();
    let app = site.app("api");
    let container = create_labelled(&site, &app, &[r#"rouse.monitors=[{ path = "/ping" }]"#], &[]);
    site.await_state("api", "Sleeping");

    docker(["start", &container]);
    site.await_ready("api", 1);
    site.await_forwarding(&app, "/ping");
    assert!(!site.get(&app, "/").was_held());
    assert!(site.rouse("status api").contains(&format!("container {container}")));

    docker(["stop", &container]);
    site.await_state("api", "Sleeping");
    assert!(site.status("api")["last_failure"].is_null());

    app.set("hold");
    docker(["start", &container]);
    eventually("it is seen to start", || site.instances("api", "starting") == 1);
    docker(["pause", &container]);
    site.await_state("api", "Sleeping");
    app.clear("hold");
    docker(["unpause", &container]);
    site.await_forwarding(&app, "/ping");
    docker(["pause", &container]);
    site.await_state("api", "Sleeping");
    site.await_not_forwarding(&app, "/ping");
    assert_eq!(changes(&site), [""; 0]);
    assert_eq!(site.get(&app, "/").status, 200);

    docker(["rm", "--force", &container]);
    eventually("it is no longer a service", || site.status("api").is_null());
    eventually("its host is unknown", || site.get(&app, "/").status == 404);
}

#[test]
fn no_request_is_lost_when_the_controller_is_killed_while_a_container_stops_starts_or_serves() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    create_labelled(&site, &app, &[], &["--env=EXIT_DELAY=0.2"]);
    let up = site.up();
    site.get(&app, "/");
    let sleeps = || {
        for state in ["stopping", "starting", "ready"].repeat(3) {
            let stops = app.count("term");
            eventually(&format!("it has been told to stop, and is {state}"), || {
                site.run("sleep api --no-wait");
                app.count("term") > stops && site.instances("api", state) > 0
            });
            signal(up.child("controller").unwrap(), Signal::KILL);
            site.await_ready("api", 1);
        }
    };
    let responses = under_load(1, || site.get(&app, "/"), sleeps);
    assert!(responses.iter().all(|response| response.status == 200));
    assert_eq!((app.count("request"), app.requests_after_sigterm()), (responses.len() + 1, vec![]));
}

#[test]
fn a_bad_label_costs_only_its_container_which_is_left_running_and_status_says_why() {
    let Some(site) = docker_site() else { return };
    let [good, misspelt, rival] = ["good", "misspelt", "rival"].map(|name| site.app(name));
    create_labelled(&site, &good, &["rouse.hosts=shop.example.com", "rouse.idle-seconds=1"], &[]);
    let broken = create_labelled(&site, &misspelt, &["rouse.idle-secconds=1"], &[]);
    let later = create_labelled(&site, &rival, &["rouse.hosts=shop.example.com"], &[]);
    docker(["start", &broken]);
    let _up = site.up();
    await_warning(
        &site,
        &format!("the container {broken} is left alone: rouse.idle-secconds: unknown key"),
    );
    await_warning(&site, &format!("the container {later} is left alone: rouse.hosts: "));
    assert_eq!(site.get_host("shop.example.com").pid(), good.pids()[0]);
    site.await_state("good", "Sleeping");
    assert_eq!((state(&broken), state(&later)), ("running".into(), "created".into()));

    docker(["rm", "--force", &broken]);
    eventually("the warning has gone", || !site.rouse("status").contains(&broken));
}

#[test]
fn freezing_pauses_a_container_and_none_is_left_paused_when_the_gateway_exits() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    let container = create_labelled(&site, &app, &["rouse.freeze-seconds=0.2"], &[]);
    let up = site.up();
    let pid = site.get(&app, "/").pid();
    await_container(&container, "paused");
    assert_eq!(site.get(&app, "/").pid(), pid);
    await_container(&container, "paused");

    signal(up.child("controller").unwrap(), Signal::KILL);
    assert_eq!(site.get(&app, "/").pid(), pid);
    await_container(&container, "paused");
    assert!(up.stop().success());
    assert_eq!((state(&container), app.count("start")), ("running".into(), 1));
    assert!(
        changes(&site).iter().all(|call| ["start", "pause", "unpause"].contains(&call.as_str()))
    );
}

#[test]
fn restore_starts_what_rouse_has_stopped_and_nothing_that_its_owner_has() {
    let Some(site) = docker_site() else { return };
    let [slept, stopped, unused] = ["slept", "stopped", "unused"].map(|name| site.app(name));
    let containers = [&slept, &stopped, &unused].map(|app| create_labelled(&site, app, &[], &[]));
    let up = site.up();
    for app in [&slept, &stopped] {
        site.get(app, "/");
        site.rouse(&format!("sleep {}", app.name));
    }
    site.get(&stopped, "/");
    docker(["stop", &containers[1]]);
    site.await_state("stopped", "Sleeping");
    up.stop();

    assert!(site.run("logs slept").stderr.contains("see `docker logs`"));
    assert_eq!(site.rouse("restore"), format!("{}: started\n", containers[0]));
    assert_eq!(containers.map(|name| state(&name)), ["running", "exited", "created"]);
    assert!(site.rouse("restore").starts_with("Nothing"));
}

#[test]
fn the_output_of_a_container_and_the_cause_of_its_exit_reach_logs_and_status() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    create_labelled(&site, &app, &[], &["--memory=64m", "--memory-swap=64m"]);
    let _up = site.up();
    site.get(&app, "/print?text=first");
    site.rouse("sleep api");
    assert_eq!(site.rouse("logs api"), "first\n");

    let follower = fs::File::create(site.path("followed")).unwrap();
    let _follower =
        rouse_testkit::process::Running::spawn(site.command("logs api --follow").stdout(follower));
    eventually("the past is shown", || site.read("followed") == "first\n");
    site.get(&app, "/print?text=second");
    eventually("a later run is followed", || site.read("followed") == "first\nsecond\n");
    assert_eq!(site.rouse("logs api --tail 1"), "second\n");

    assert_eq!(site.get(&app, "/hoard?mib=200").status, 502);
    eventually("status has the cause", || site.rouse("status api").contains("ran out of memory"));
    assert_eq!(
        site.status("api")["last_failure"]["last_lines"],
        serde_json::json!(["first", "second"])
    );
}

#[test]
fn a_published_port_is_ready_only_when_the_program_behind_it_is() {
    let Some(site) = docker_site() else { return };
    let (app, unpublished) = (site.app("api"), site.app("unpublished"));
    create_labelled(&site, &app, &[], &["--publish=127.0.0.1::8080"]);
    create_labelled(&site, &unpublished, &[], &[]);
    let _up = site.up_with(&mut site.command("up --docker-connect-to published"));
    // The engine chooses another port at each start.
    for round in 1..=2 {
        app.set("hold");
        let mut waiting = site.begin(&app, "/");
        app.await_count("start", round);
        eventually("it is being probed", || {
            site.status("api")["instances"][0]["address"].is_string()
        });
        assert!(
            site.status("api")["instances"][0]["address"]
                .as_str()
                .unwrap()
                .starts_with("127.0.0.1:")
        );
        assert_eq!(site.instances("api", "ready"), 0);
        app.clear("hold");
        assert_eq!(waiting.response().status, 200);
        site.rouse("sleep api");
    }
    assert_eq!(site.get(&unpublished, "/").status, 503);
    assert!(
        site.rouse("status unpublished").contains("does not publish its port 8080; publish that")
    );
}

#[test]
fn a_file_can_name_a_container_that_has_no_labels_and_its_own_services_can_depend_on_that() {
    let Some(site) = docker_site() else { return };
    let (web, db) = (site.app("web"), site.app("db"));
    let name = format!("{}-db", sandbox(&site).name);
    site.configure(&format!("[services.db]\ncontainer = {name:?}\nserverless = {{}}\n"));
    let _up = site.up();
    await_warning(&site, &format!("there is no container named {name}"));
    create(&site, &db, &[], &[]);
    site.configure(
        &(site.read("rouse.toml").replacen("name = \"test\"", "", 1)
            + &web.service("depends_on = [\"db\"]", "")),
    );
    eventually("it is proven", || site.status("web")["release"].is_string());
    assert_eq!(site.get(&web, "/call?to=DB").pid(), db.pids()[0]);
    site.put_to_sleep("web");
    site.put_to_sleep("db");
    assert_eq!(state(&name), "exited");
}

#[test]
fn labels_split_a_host_and_the_rest_is_served_when_one_side_is_stopped_or_removed() {
    let Some(site) = docker_site() else { return };
    let [web, next] = ["web", "next"].map(|name| site.app(name));
    let routes =
        format!("rouse.routes={{ hosts = [{HOST:?}], services = {{ web = 1, next = 1 }} }}");
    create_labelled(&site, &web, &[&routes], &[]);
    let canary = create_labelled(&site, &next, &["rouse.fallback=web"], &[]);
    let _up = site.up();
    let canaries = || (0..10).filter(|_| is_from(&site.get_host(HOST), &next)).count();
    assert!((4..=6).contains(&canaries()));

    site.rouse("stop next");
    assert_eq!(canaries(), 0);
    docker(["rm", "--force", &canary]);
    await_warning(&site, "rouse.routes[0].services.next: there is no service test/next");
    assert_eq!(canaries(), 0);
}

//! These tests cover an engine that is away, slow, or of another version.

use rouse_testkit::docker::{docker, inspect, state};
use rouse_testkit::eventually;
use rouse_testkit::process::{Signal, signal};

use super::{await_container, await_warning, create_labelled, docker_site, sandbox};

#[test]
fn while_the_engine_is_away_warm_traffic_flows_and_nothing_is_concluded_and_then_all_is_listed_again()
 {
    let Some(site) = docker_site() else { return };
    let [warm, made, cold, gone, new] =
        ["warm", "made", "cold", "gone", "new"].map(|name| site.app(name));
    let warm_container = create_labelled(&site, &warm, &["rouse.idle-seconds=2"], &[]);
    create_labelled(&site, &cold, &[], &[]);
    let gone_container = create_labelled(&site, &gone, &[], &[]);
    site.configure(&made.service("", ""));
    let _up = site.up();
    let made_pid = site.get(&made, "/").pid();
    warm.set("busy");
    let mut long = site.begin(&warm, "/?while=busy");
    warm.await_count("request", 1);

    site.socket_proxy().set_open(false);
    await_warning(&site, "cannot reach the Docker engine");
    warm.clear("busy");
    let warm_pid = long.response().pid();
    let mut held = site.begin(&cold, "/");
    docker(["rm", &gone_container]);
    create_labelled(&site, &new, &[], &[]);
    eventually("its idle period is over", || {
        site.status("warm")["reason"] == "nothing sleeps while the platform cannot be reached"
    });
    assert_eq!([site.get(&warm, "/").pid(), site.get(&made, "/").pid()], [warm_pid, made_pid]);
    assert!(
        site.status("cold")["reason"].as_str().unwrap().contains("waits for the Docker engine")
    );
    assert_eq!(site.status("gone")["state"], "Sleeping");

    site.socket_proxy().set_open(true);
    assert_eq!(held.response().status, 200);
    eventually("it has listed again", || {
        site.status("gone").is_null() && site.status("new").is_object()
    });
    site.await_state("warm", "Sleeping");
    assert_eq!((state(&warm_container), made.count("start")), ("exited".into(), 1));
    assert!(!site.rouse("status").contains("cannot reach"));
    assert!(
        ["warm", "made", "cold"].iter().all(|name| site.status(name)["last_failure"].is_null())
    );
}

#[test]
fn a_controller_that_dies_while_the_engine_is_away_is_replaced_when_that_is_back_and_adopts_what_runs()
 {
    let Some(site) = docker_site() else { return };
    let (labelled, made) = (site.app("labelled"), site.app("made"));
    create_labelled(&site, &labelled, &[], &[]);
    site.configure(&made.service("", ""));
    let up = site.up();
    let pids = || [&labelled, &made].map(|app| site.get(app, "/").pid());
    let before = pids();

    site.socket_proxy().set_open(false);
    signal(up.child("controller").unwrap(), Signal::KILL);
    eventually("its successors have failed too", || {
        site.read("log").matches("the controller exited").count() > 2
    });
    assert_eq!(pids(), before);
    site.socket_proxy().set_open(true);
    for name in ["labelled", "made"] {
        site.await_ready(name, 1);
    }
    assert_eq!(pids(), before);
}

#[test]
fn a_gateway_that_exits_while_the_engine_is_away_says_how_to_resume_what_it_has_paused() {
    let Some(site) = docker_site() else { return };
    let app = site.app("api");
    let container = create_labelled(&site, &app, &["rouse.freeze-seconds=0.2"], &[]);
    let up = site.up();
    site.get(&app, "/");
    await_container(&container, "paused");
    site.socket_proxy().set_open(false);
    assert!(up.stop().success());
    assert!(site.read("log").contains("`rouse restore` resumes it"));

    site.socket_proxy().set_open(true);
    site.rouse("restore");
    assert_eq!((state(&container), app.count("start")), ("running".into(), 1));
}

#[test]
fn a_container_that_the_engine_is_silent_about_holds_up_neither_rouses_start_nor_any_other() {
    let Some(site) = docker_site() else { return };
    let create = |name: &str, labels: &[&str]| {
        let name = create_labelled(&site, &site.app(name), labels, &["--network=none"]);
        inspect(&name)["Id"].as_str().unwrap().to_owned()
    };
    let (stuck, early) = (create("stuck", &[]), create("early", &[]));
    let of_another_gateway = create("foreign", &["rouse.owner=another"]);
    let proxy = site.socket_proxy();
    proxy.set_silent_about(Some(&stuck));
    let _up = site.up();
    site.await_log(&stuck);
    site.await_state("early", "Sleeping");

    docker(["rename", &stuck, &format!("{}-renamed", sandbox(&site).name)]);
    create("late", &[]);
    docker(["rm", &early]);
    site.await_state("late", "Sleeping");
    eventually("the removed one has gone", || site.status("early").is_null());
    let calls_about = |id: &str| proxy.calls().iter().filter(|call| call.contains(id)).count();
    assert_eq!([calls_about(&stuck), calls_about(&of_another_gateway)], [1, 0]);

    proxy.set_silent_about(None);
    site.await_state("stuck", "Sleeping");
    eventually("it is looked at again since its renaming", || calls_about(&stuck) > 1);
}

#[test]
fn the_version_of_the_api_is_agreed_on_and_again_after_the_engine_has_been_upgraded() {
    let Some(site) = docker_site() else { return };
    let (labelled, made) = (site.app("labelled"), site.app("made"));
    create_labelled(&site, &labelled, &[], &[]);
    site.configure(&made.service("", ""));
    let proxy = site.socket_proxy();
    proxy.pose_as(12..=41);
    let _up = site.up();
    // These are the ranges of 20.10, 28.2 and 29.0, and then one that ends beyond what Rouse knows.
    for versions in [12..=41, 24..=50, 44..=52, 44..=99] {
        proxy.set_open(false);
        await_warning(&site, "cannot reach the Docker engine");
        proxy.pose_as(versions.clone());
        let earlier = proxy.calls().len();
        proxy.set_open(true);
        for app in [&labelled, &made] {
            let text = format!("under{}", versions.end());
            assert_eq!(site.get(app, &format!("/print?text={text}")).status, 200);
            site.put_to_sleep(&app.name);
            assert_eq!(site.rouse(&format!("logs {} --tail 1", app.name)).trim(), text);
        }
        let calls = proxy.calls().split_off(earlier);
        let start = calls.iter().find(|call| call.ends_with("/start")).unwrap();
        let minor: u32 = start.strip_prefix("POST /v1.").unwrap()[..2].parse().unwrap();
        assert!(
            minor == *versions.end() || (*versions.end() == 99 && versions.contains(&minor)),
            "{start}"
        );
    }
}

#[test]
fn a_gateway_that_cannot_reach_the_engine_at_its_start_says_where_it_looked() {
    let Some(site) = docker_site() else { return };
    let host = format!("unix://{}", site.path("absent.sock").display());
    let outcome = site.run(&format!("up --docker-host {host}"));
    assert!(
        outcome.code != 0
            && outcome.stderr.contains(&format!("cannot reach the Docker engine at {host}")),
        "{outcome:?}"
    );
}

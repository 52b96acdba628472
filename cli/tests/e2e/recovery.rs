//! These tests cover parts that die, and the gateway being told to stop.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixListener;
use std::process::Command;

use rouse_testkit::http::{self, head};
use rouse_testkit::process::{self, Running, Signal, is_alive};
use rouse_testkit::{Site, TIMEOUT, eventually};

use crate::rig::Rig;
use crate::tunnels::open_tunnel;
use crate::{Platform, now, site, under_load, warm};

on_every_platform!(
    a_new_controller_adopts_what_runs_and_wakes_what_was_asked_for_meanwhile,
    an_adopted_instance_that_dies_is_replaced_and_one_that_was_starting_is_seen_through,
    up_restarts_either_child_and_the_instance_is_kept_even_while_the_file_is_broken,
    a_manual_stop_drains_refuses_traffic_and_survives_a_restart_as_does_a_proof,
);

/// Opening a FIFO that nobody reads blocks, as opening a file on a stalled disk does.
#[test]
fn a_start_that_is_stuck_on_the_disk_holds_up_neither_another_wake_nor_the_status() {
    let site = site();
    let [stuck, other] = ["stuck", "other"].map(|name| site.app(name));
    site.configure(&(stuck.service("", "") + &other.service("", "")));
    let _up = site.up();
    site.put_to_sleep("stuck");
    site.put_to_sleep("other");
    let output = site.path(".rouse/services/test.stuck/output.log");
    std::fs::remove_file(&output).unwrap();
    assert!(Command::new("mkfifo").arg(&output).status().unwrap().success());

    let mut held = site.begin(&stuck, "/");
    site.await_state("stuck", "Waking");
    assert!(site.get(&other, "/").was_held());
    assert_eq!((stuck.count("start"), other.count("start")), (1, 2));

    let _reader = File::options().read(true).write(true).open(&output).unwrap();
    assert_eq!(held.response().status, 200);
}

fn start(site: &Site, role: &str) -> Running {
    site.spawn(&mut site.command(role))
}

fn await_link(site: &Site, is_up: bool) {
    eventually("the link changes", || site.metric("rouse_link_up", &[]) == f64::from(is_up));
}

fn a_new_controller_adopts_what_runs_and_wakes_what_was_asked_for_meanwhile(platform: &Platform) {
    let site = platform.site();
    let busy = site.app("busy");
    let asleep = site.app("asleep");
    let five = "max_replicas = 5\nmax_concurrency = 1\nqueue_depth = 10\nidle_seconds = 2";
    site.configure(&(busy.service("", five) + &asleep.service("", "")));
    let mut first = start(&site, "controller");
    let _proxy = start(&site, "proxy");
    site.put_to_sleep("asleep");
    await_link(&site, true);
    let ready = || site.metric("rouse_instances", &["test/busy", "ready"]);

    let mut second = None;
    let statuses = under_load(
        8,
        || site.get(&busy, "/?sleep=0.05").status,
        || {
            eventually("five instances serve", || ready() == 5.0);
            let history = (busy.count("start"), busy.count("term"));
            first.signal(Signal::KILL);
            await_link(&site, false);
            let mut held = site.begin(&asleep, "/");
            eventually("the request is held", || {
                site.metric("rouse_requests_held", &["test/asleep"]) == 1.0
            });
            busy.await_count("request", busy.count("request") + 200);

            second = Some(start(&site, "controller"));
            assert!(held.response().was_held());
            assert_eq!(ready(), 5.0);
            busy.await_count("request", busy.count("request") + 200);
            assert_eq!((busy.count("start"), busy.count("term")), history);
        },
    );
    assert!(statuses.iter().all(|&status| status == 200));
    assert_eq!(busy.count("request"), statuses.len());
    site.await_state("busy", "Sleeping");
    assert!(!busy.pids().into_iter().any(is_alive));
}

#[test]
fn an_instance_found_running_sleeps_one_idle_period_later_and_a_stranger_is_left_alone() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", "idle_seconds = 2"));
    let mut first = start(&site, "controller");
    eventually("the proof is on disk", || {
        site.read(".rouse/services/test.api/memory.json").contains("good")
    });
    let complete_record = || {
        let entries = std::fs::read_dir(site.path(".rouse/instances")).unwrap().flatten();
        entries
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
            .filter_map(|path| std::fs::read_to_string(path).ok()?.parse().ok())
            .find(|record: &serde_json::Value| record["state"] == "ready")
    };
    eventually("the instance's record is complete", || complete_record().is_some());
    first.signal(Signal::KILL);
    first.exit_status();

    // A record whose process id has since been given to someone else's process group.
    use std::os::unix::process::CommandExt;
    let mut stranger =
        Running::spawn(std::process::Command::new("sleep").arg("600").process_group(0));
    let mut record = complete_record().unwrap();
    record["instance"] = 1.into();
    record["leader"]["pid"] = stranger.pid().into();
    site.write(".rouse/instances/0000000000000001.json", record.to_string());

    let found = now();
    let _up = site.up();
    site.await_state("api", "Sleeping");
    assert!(app.times("term")[0] >= found + 2.0);
    assert_eq!(app.count("start"), 1);
    assert!(!stranger.has_exited());
}

fn an_adopted_instance_that_dies_is_replaced_and_one_that_was_starting_is_seen_through(
    platform: &Platform,
) {
    let (site, app, up) = platform.cold("", "");
    app.set("hold");
    let mut held = site.begin(&app, "/");
    app.await_count("start", 2);
    process::signal(up.child("controller").unwrap(), Signal::KILL);
    eventually("it is adopted", || {
        site.read("log").contains("adopted") && site.instances("api", "starting") == 1
    });
    app.clear("hold");
    assert_eq!(held.response().pid(), app.pids()[1]);

    process::signal(app.pids()[1], Signal::KILL);
    app.await_count("start", 3);
    assert_eq!(site.get(&app, "/").pid(), app.pids()[2]);
}

fn up_restarts_either_child_and_the_instance_is_kept_even_while_the_file_is_broken(
    platform: &Platform,
) {
    let (site, app, up) = platform.warm("", "");
    site.write("rouse.toml", "name = ");
    for (role, signal) in [
        ("proxy", Signal::KILL),
        ("controller", Signal::KILL),
        ("controller", Signal::TERM),
        ("proxy", Signal::TERM),
    ] {
        let old = up.child(role).unwrap();
        process::signal(old, signal);
        eventually("it is restarted", || up.child(role).is_some_and(|new| new != old));
        eventually("the two are linked", || site.api("status")["proxies"] == 1);
        assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
    }
    assert!(site.rouse("status").contains("the last good one is in force"));
}

#[test]
fn a_proxy_that_has_not_got_the_whole_state_yet_still_shows_that_it_is_alive() {
    let site = site();
    site.configure("");
    std::fs::create_dir(site.path(".rouse")).unwrap();
    let controller = UnixListener::bind(site.path(".rouse/link.sock")).unwrap();
    let _proxy = start(&site, "proxy");
    let (mut link, _) = controller.accept().unwrap();
    link.set_read_timeout(Some(TIMEOUT)).unwrap();
    for kind in ["hello", "beat", "beat"] {
        let mut length = [0; 4];
        link.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        link.read_exact(&mut frame).unwrap();
        assert!(frame[1..].starts_with(format!("{{\"{kind}\"").as_bytes()), "{frame:?}");
    }
}

#[test]
fn on_sigterm_readiness_fails_accepted_requests_finish_and_nothing_is_left() {
    let site = site();
    let busy = site.app("busy");
    let waking = site.app("waking");
    site.configure(&(busy.service("", "") + &waking.service("", "[server]\ndrain_seconds = 3600")));
    let mut up = site.up();
    let children = [up.child("proxy").unwrap(), up.child("controller").unwrap()];
    site.put_to_sleep("waking");
    let mut idle = site.begin(&busy, "/");
    idle.response();
    busy.set("busy");
    waking.set("hold");
    let mut in_flight = site.begin(&busy, "/?while=busy");
    let mut held = site.begin(&waking, "/");
    busy.await_count("request", 2);
    site.await_held(1);

    up.signal(Signal::TERM);
    assert!(idle.ends());
    assert_eq!(http::get(site.metrics_listen, "/readyz").unwrap().status, 503);
    waking.clear("hold");
    assert_eq!(held.response().status, 200);
    assert!(!up.has_exited() && busy.count("term") == 0);
    busy.clear("busy");
    assert_eq!(in_flight.response().status, 200);

    assert_eq!(up.exit_status().code(), Some(0));
    assert!(![busy.pids(), waking.pids(), children.into()].concat().into_iter().any(is_alive));
}

#[test]
fn a_shutdown_waits_no_longer_than_the_drain_limit() {
    let (site, app, mut up) =
        warm("", "request_timeout_seconds = 3600\n[server]\ndrain_seconds = 1");
    let mut endless = site.begin(&app, "/trickle");
    app.await_count("request", 1);
    up.signal(Signal::INT);
    assert!(endless.try_response().is_err());
    assert_eq!(up.exit_status().code(), Some(0));
    assert!(!is_alive(app.pids()[0]));
}

#[test]
fn a_second_signal_ends_everything_at_once() {
    let keys = "env = { EXIT_DELAY = \"3600\" }\ntermination_grace_seconds = 3600";
    let (_site, app, mut up) = warm(keys, "");
    up.signal(Signal::INT);
    app.await_count("term", 1);
    up.signal(Signal::INT);
    up.exit_status();
    assert!(!is_alive(app.pids()[0]));
}

#[test]
fn if_up_itself_is_killed_its_children_and_their_instances_still_end() {
    let (_site, app, mut up) = warm("", "");
    let all = [up.child("proxy").unwrap(), up.child("controller").unwrap(), app.pids()[0]];
    up.signal(Signal::KILL);
    eventually("nothing is left", || !all.into_iter().any(is_alive));
}

fn a_manual_stop_drains_refuses_traffic_and_survives_a_restart_as_does_a_proof(
    platform: &Platform,
) {
    let (site, app, up) = platform.warm("", "max_concurrency = 1\nqueue_depth = 1");
    app.set("busy");
    let mut in_flight = site.begin(&app, "/?while=busy");
    app.await_count("request", 1);
    let mut held = site.begin(&app, "/");
    site.await_held(1);

    site.rouse("stop api --no-wait");
    held.response().assert_refusal(503, "stopped");
    assert_eq!(app.count("term"), 0);
    app.clear("busy");
    assert_eq!(in_flight.response().status, 200);
    site.rouse("stop api");
    assert!(!is_alive(app.pids()[0]));

    up.stop();
    let _up = site.up();
    site.get(&app, "/").assert_refusal(503, "stopped");
    assert!(site.rouse("resume api").contains("Sleeping"));
    assert_eq!(app.count("start"), 1);
    assert!(site.connect().send(head("GET", &app.host(), "/", "")).response().was_held());
}

#[test]
fn a_damaged_state_file_is_set_aside_and_one_from_a_later_release_is_refused() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    site.write(".rouse/services/test.api/memory.json", r#"{"version": 2}"#);
    let outcome = site.run("up");
    assert!(
        outcome.code == 1 && outcome.stderr.contains("a later release of Rouse wrote it"),
        "{outcome:?}"
    );

    site.write(".rouse/services/test.api/memory.json", r#"{"version": 1, "stop"#);
    let _up = site.up();
    assert_eq!(site.get(&app, "/").status, 200);
    assert!(site.path(".rouse/services/test.api/memory.damaged").exists());
}

#[test]
fn connections_wait_in_the_backlog_while_a_proxy_that_keeps_dying_is_restarted() {
    let (site, app, mut up) = warm("", "");
    for _ in 0..3 {
        // Otherwise the next proxy might be there already.
        up.signal(Signal::STOP);
        let proxy = up.child("proxy").unwrap();
        process::signal(proxy, Signal::KILL);
        eventually("the proxy is dead", || {
            up.child("proxy").is_none() && process::has_ended(proxy)
        });
        let mut waiting = site.begin(&app, "/");
        up.signal(Signal::CONT);
        assert_eq!(waiting.response().pid(), app.pids()[0]);
    }
}

#[test]
fn silent_streams_do_not_hold_up_a_shutdown() {
    for profile in ["function", "app"] {
        let mut rig =
            Rig::new("", &format!("profile = {profile:?}\n[server]\ndrain_seconds = \"1h\""));
        let (mut client, _instance) = open_tunnel(&rig);
        rig.up.signal(Signal::TERM);
        assert!(client.ends() && rig.up.exit_status().success());
    }
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_wake_and_no_shutdown_and_its_lost_lines_are_counted() {
    let site = site();
    let app = site.app("api");
    // Each of these mistakes is logged at every SIGHUP.
    site.write(
        "noisy.toml",
        (0..100).map(|number| format!("unknown{number} = 1\n")).collect::<String>(),
    );
    site.configure(&format!("apps = [\"noisy.toml\"]\n{}", app.service("", "")));
    let (_unread, pipe) = std::io::pipe().unwrap();
    let mut up = Running::spawn(site.command("up").stdout(pipe.try_clone().unwrap()).stderr(pipe));
    await_link(&site, true);
    eventually("lines are lost", || {
        up.signal(Signal::HUP);
        site.metric("rouse_log_lost_total", &[]) > 0.0
    });
    site.put_to_sleep("api");
    assert!(site.get(&app, "/").was_held());
    assert_eq!(http::get(site.admin_listen, "/healthz").unwrap().status, 200);
    assert!(up.stop().success());
}

//! These tests cover replacing the program while it serves, and running under systemd.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::Command;

use rouse_testkit::http::head;
use rouse_testkit::process::{self, Running, Signal};
use rouse_testkit::{App, Site, TIMEOUT, eventually};

use crate::{site, under_load, warm};

on_both_engines!(an_old_proxy_closes_no_connection_in_use_without_saying_so_first);

/// Installs a program as a package manager does. Another process copies, since a file that this one
/// has had open for writing may be busy in a fork of it.
fn install(site: &Site, program: &str) -> u64 {
    assert!(Command::new("cp").arg(program).arg(site.path("next")).status().unwrap().success());
    std::fs::rename(site.path("next"), site.path("rouse")).unwrap();
    site.path("rouse").metadata().unwrap().ino()
}

fn installed(serverless: &str) -> (Site, App, Running) {
    let mut site = site();
    let app = site.app("api");
    site.configure(&app.service("", serverless));
    install(&site, env!("CARGO_BIN_EXE_rouse"));
    site.set_binary(site.path("rouse"));
    let up = site.up();
    site.set_binary(env!("CARGO_BIN_EXE_rouse").into());
    (site, app, up)
}

fn programs(up: &Running) -> Vec<u64> {
    let inode = |pid| Some(std::fs::metadata(format!("/proc/{pid}/exe")).ok()?.ino());
    process::children(up.pid()).into_iter().chain([up.pid()]).filter_map(inode).collect()
}

#[test]
fn an_upgrade_under_load_refuses_nothing_keeps_the_instance_and_its_limit_and_finishes_old_requests()
 {
    let (site, app, up) = installed("max_concurrency = 3\nqueue_depth = 16");
    app.set("busy");
    let mut long = site.begin(&app, "/?while=busy");
    let mut inode = 0;
    let burst = || {
        let mut client = site.connect();
        let mut pids = Vec::new();
        while pids.len() < 5 {
            let response = client.send(head("GET", &app.host(), "/?sleep=0.005", "")).response();
            pids.push(response.pid());
            if response.header("connection") == Some("close") {
                client = site.connect();
            }
        }
        pids
    };
    let pids = under_load(4, burst, || {
        for _ in 0..3 {
            app.await_count("request", app.count("request") + 20);
            inode = install(&site, env!("CARGO_BIN_EXE_rouse"));
            site.rouse("upgrade");
        }
    });
    app.clear("busy");
    assert_eq!(vec![long.response().pid()], app.pids());
    assert_eq!(app.count("request"), pids.concat().len() + 1);
    assert!(app.events("request").iter().all(|request| request["in_flight"].as_u64() <= Some(3)));
    drop(long);
    eventually("only the new program is left", || programs(&up) == [inode; 3]);

    assert!(up.stop().success() && !process::is_alive(app.pids()[0]));
}

#[test]
fn a_program_or_a_file_that_would_not_work_changes_nothing_and_a_restart_keeps_to_the_running_release()
 {
    let (site, app, up) = installed("");
    let pid = site.get(&app, "/").pid();
    let before = programs(&up);
    let refusal = || Some(site.run("upgrade")).filter(|output| output.code == 1).unwrap().stderr;
    site.configure("[server]\nthreds = 1");
    assert!(refusal().contains("threds"));
    site.configure(&app.service("", ""));
    install(&site, "/bin/true");
    assert!(refusal().contains("would not take over"));

    let controller = up.child("controller").unwrap();
    process::signal(controller, Signal::KILL);
    eventually("it is back", || {
        up.child("controller").is_some_and(|pid| pid != controller)
            && site.status("api").is_object()
    });
    assert_eq!((site.get(&app, "/").pid(), programs(&up)), (pid, before));
}

#[test]
fn an_upgrade_that_fails_leaves_the_old_parts_serving_and_they_are_restarted_as_they_were() {
    let (site, app, up) = warm("", "");
    let taken = std::net::TcpListener::bind(site.pools_listen).unwrap();
    let good = site.read("rouse.toml");
    let bad = format!("{good}[pools]\n");
    site.write("rouse.toml", &bad);
    let proxy = up.child("proxy").unwrap();
    let outcome = site.run("upgrade");
    assert!(
        outcome.code == 1 && outcome.stderr.contains(&site.pools_listen.to_string()),
        "{outcome:?}"
    );
    assert_eq!(site.get(&app, "/").status, 200);
    assert!(process::is_alive(proxy));

    site.write("rouse.toml", &good);
    process::signal(proxy, Signal::KILL);
    eventually("the proxy is dead", || process::has_ended(proxy));
    assert_eq!(site.get(&app, "/").status, 200);

    drop(taken);
    site.write("rouse.toml", &bad);
    site.rouse("upgrade");
    assert_eq!(rouse_testkit::http::get(site.pools_listen, "/healthz").unwrap().status, 200);
}

#[test]
fn parts_that_are_run_apart_hand_over_one_at_a_time() {
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    assert!(site.run("upgrade").stderr.contains("rouse proxy --upgrade"));
    let mut old = ["controller", "proxy"].map(|part| site.spawn(&mut site.command(part)));
    eventually("it is linked", || site.metric("rouse_link_up", &[]) == 1.0);
    let mut new = Vec::new();
    let pids = under_load(
        2,
        || site.get(&app, "/").pid(),
        || {
            for (part, old) in ["controller", "proxy"].into_iter().zip(&mut old) {
                app.await_count("request", app.count("request") + 20);
                new.insert(0, site.spawn(&mut site.command(&format!("{part} --upgrade"))));
                assert!(old.exit_status().success());
            }
        },
    );
    assert!(pids.iter().all(|pid| vec![*pid] == app.pids()));
}

fn an_old_proxy_closes_no_connection_in_use_without_saying_so_first() {
    let (site, app, _up) = warm("", "");
    app.set("busy");
    let mut idle = site.begin(&app, "/");
    let mut waiting = site.begin(&app, "/?while=busy");
    let mut streaming = site.begin(&app, "/download?while=busy");
    assert!(
        [idle.response(), streaming.head()]
            .iter()
            .all(|response| response.header("connection") == Some("keep-alive"))
    );
    app.await_count("request", 3);
    site.rouse("upgrade");
    assert!(idle.ends());

    app.clear("busy");
    assert_eq!(streaming.bytes(9), b"firstlast");
    let last = [streaming.send(head("GET", &app.host(), "/", "")).response(), waiting.response()];
    assert!(
        last.iter().all(
            |response| response.status == 200 && response.header("connection") == Some("close")
        ),
        "{last:?}"
    );
}

#[test]
fn a_proxy_of_another_link_version_is_turned_away_by_name() {
    let (site, app, _up) = warm("", "");
    let mut link = UnixStream::connect(site.path(".rouse/link.sock")).unwrap();
    link.set_read_timeout(Some(TIMEOUT)).unwrap();
    link.write_all(&[0, 0, 0, 3, 2, b'{', b'}']).unwrap();
    let mut answer = Vec::new();
    link.read_to_end(&mut answer).unwrap();
    assert_eq!(answer[4], 1);
    assert!(site.rouse("status").contains("speaks link version 2 and this one 1"));
    assert_eq!(site.get(&app, "/").status, 200);
}

#[test]
fn the_units_commands_tell_systemd_of_readiness_and_reload_only_a_good_file() {
    let unit = include_str!("../../../deploy/rouse.service");
    let command = |key: &str| {
        unit.lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix("=/usr/bin/rouse "))
            .unwrap()
    };
    let site = site();
    let app = site.app("api");
    site.configure(&app.service("", ""));
    let systemd = UnixDatagram::bind(site.path("notify")).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hear = || {
        let mut bytes = [0; 64];
        let length = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..length]).trim().to_owned()
    };
    let mut up =
        site.spawn(site.command(command("ExecStart")).env("NOTIFY_SOCKET", site.path("notify")));
    assert_eq!(hear(), "READY=1");
    assert!(site.get(&app, "/").json()["env"]["NOTIFY_SOCKET"].is_null());

    site.rouse(command("ExecReload"));
    site.configure("[");
    assert_eq!(site.run(command("ExecReload")).code, 2);
    up.signal(Signal::TERM);
    assert_eq!(hear(), "STOPPING=1");
}

#[test]
fn the_unit_is_restarted_after_the_exit_that_a_busy_port_causes() {
    let site = site();
    site.configure("");
    let _taken = std::net::TcpListener::bind(site.listen).unwrap();
    assert_ne!(site.run("up").code, 0);
    let unit: Vec<&str> = include_str!("../../../deploy/rouse.service").lines().collect();
    assert!(unit.contains(&"Restart=on-failure") && unit.contains(&"StartLimitIntervalSec=0"));
    assert!(!unit.iter().any(|line| line.starts_with("RestartPreventExitStatus")));
}

//! These tests cover everything that a local instance starts, and who it runs as.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rouse_testkit::process::{self, PYTHON, Running, Signal, is_alive, program, skip};
use rouse_testkit::{Site, eventually};
use rustix::process::geteuid;

use crate::{site, warm};

/// This leaves a helper that has no trace of its origin: no parent, group, session or environment.
const DAEMON: &str = "(env -i setsid sh -c 'trap \"\" TERM; echo $$ > helper; exec sleep 300' &)";

fn with_helper(cgroups: bool) -> (Site, Running) {
    let site = site();
    site.write("run.sh", format!("{DAEMON}\nexec {} -m http.server --bind $HOST $PORT", *PYTHON));
    site.configure(&format!(
        "server.cgroups = {cgroups}\n[services.api]\ncommand = [\"sh\", \"run.sh\"]\n\
         termination_grace_seconds = 1\nserverless = {{}}"
    ));
    let up = site.up();
    (site, up)
}

/// Wakes the service, and returns its program and its helper.
fn wake(site: &Site) -> [i32; 2] {
    site.rouse("wake api");
    eventually("the helper has begun", || site.read("helper").ends_with('\n'));
    let helper = site.read("helper").trim().parse().unwrap();
    fs::remove_file(site.path("helper")).unwrap();
    [program_pid(site), helper]
}

fn program_pid(site: &Site) -> i32 {
    site.status("api")["instances"][0]["pid"].as_i64().unwrap() as i32
}

#[test]
fn a_helper_that_has_cut_every_tie_goes_with_its_instance_however_that_ends() {
    for cgroups in [true, false] {
        let (site, mut up) = with_helper(cgroups);
        let pids = wake(&site);
        site.rouse("sleep api");
        assert!(!pids.into_iter().any(is_alive));

        let pids = wake(&site);
        let controller = up.child("controller").unwrap();
        process::signal(controller, Signal::KILL);
        eventually("it is adopted", || {
            up.child("controller").is_some_and(|pid| pid != controller)
                && site.instances("api", "ready") == 1
        });
        assert!(pids.into_iter().all(is_alive));
        site.rouse("sleep api");
        assert!(!pids.into_iter().any(is_alive));

        let [crashing, helper] = wake(&site);
        process::signal(crashing, Signal::KILL);
        eventually("the helper is gone", || !is_alive(helper));

        let pids = wake(&site);
        up.signal(Signal::INT);
        assert!(up.exit_status().success() && !pids.into_iter().any(is_alive));
    }
}

#[test]
fn a_cgroup_keeps_track_of_a_helper_even_when_the_shim_is_killed() {
    let (site, up) = with_helper(true);
    let pids = wake(&site);
    if !fs::read_to_string(format!("/proc/{}/cgroup", pids[1])).unwrap().contains("/rouse-") {
        return skip("no cgroup can be made here");
    }
    let shim = process::children(up.child("controller").unwrap())[0];
    process::signal(shim, Signal::KILL);
    eventually("all of it is gone", || !pids.into_iter().any(is_alive));
}

#[test]
fn a_start_that_fails_before_its_program_runs_leaves_no_shim() {
    let site = site();
    site.write("run.sh", format!("#!/bin/sh\nexec {} -m http.server --bind $HOST $PORT", *PYTHON));
    fs::set_permissions(site.path("run.sh"), Permissions::from_mode(0o755)).unwrap();
    site.configure("[services.api]\ncommand = [\"./run.sh\"]\nserverless = {}");
    let up = site.up();
    site.put_to_sleep("api");
    fs::remove_file(site.path("run.sh")).unwrap();
    assert_eq!(site.get_host("api.test.localhost").status, 503);
    site.await_log("was not found");
    eventually("the shim is gone", || {
        process::children(up.child("controller").unwrap()).is_empty()
    });
}

#[test]
fn freezing_reaches_a_helper_too() {
    let (site, _up) = with_helper(false);
    let pids = wake(&site);
    site.write("rouse.toml", site.read("rouse.toml").replace("{}", "{ freeze_seconds = 0.2 }"));
    eventually("both are paused", || pids.map(process::state) == [Some('T'); 2]);
    site.write("rouse.toml", site.read("rouse.toml").replace("0.2", "200"));
    assert_eq!(site.get_host("api.test.localhost").status, 200);
    eventually("both run", || !pids.map(process::state).contains(&Some('T')));
}

#[test]
fn postgresql_that_a_wrapper_starts_with_pg_ctl_is_shut_down_cleanly_at_each_sleep() {
    let Some(pg_ctl) = program("pg_ctl") else { return };
    let pg_ctl = pg_ctl.canonicalize().unwrap();
    let site = site();
    fs::set_permissions(site.path(""), Permissions::from_mode(0o777)).unwrap();
    site.write(
        "run.sh",
        format!(
            "[ -d data ] || {0} -D data init -o --no-sync\n\
             {0} -D data -o \"-h $HOST -p $PORT -k ''\" start\nexec sleep 300",
            pg_ctl.display()
        ),
    );
    let user = if geteuid().is_root() { "nobody" } else { "" };
    site.configure(&format!(
        "server.cgroups = false\n[services.api]\ncommand = [\"sh\", \"run.sh\"]\nuser = {user:?}\nserverless = {{}}"
    ));
    let _up = site.up();
    for _ in 0..2 {
        site.rouse("wake api");
        eventually("it has started", || site.read("data/postmaster.pid").contains("ready"));
        let postmaster = site.read("data/postmaster.pid").lines().next().unwrap().parse().unwrap();
        let backends = process::children(postmaster);
        site.rouse("sleep api");
        assert!(!backends.into_iter().chain([postmaster]).any(is_alive));
        let state =
            Command::new(pg_ctl.with_file_name("pg_controldata")).arg(site.path("data")).output();
        assert!(String::from_utf8(state.unwrap().stdout).unwrap().contains("shut down\n"));
    }
}

#[test]
fn a_program_runs_as_its_user_and_can_read_its_files() {
    if !geteuid().is_root() {
        return skip("only root can change its user");
    }
    let site = site();
    site.configure(
        r#"[services.api]
        command = ["sh", "-c", "id -un; id -G; echo $USER; cat $0 > /dev/stdout; exec sleep 300", "/etc/motto"]
        working_dir = "/tmp"
        user = "nobody:12345"
        files.motto = { mount_path = "/etc/motto", content = "readable\n", mode = 288 }
        serverless = {}

        [services.stranger]
        command = ["true"]
        user = "no-such-user"
        serverless = {}"#,
    );
    assert!(site.run("check").stderr.contains("there is no user no-such-user"));
    let _up = site.up();
    eventually("it has said who it is", || site.run("logs api").stdout.contains("readable"));
    assert_eq!(site.rouse("logs api"), "nobody\n12345\nnobody\nreadable\n");
    site.await_state("stranger", "Failed");
}

#[test]
fn a_program_is_stopped_with_its_own_signal() {
    let (site, app, _up) =
        warm("stop_signal = \"SIGQUIT\"\nenv = { STOP_SIGNAL = \"SIGQUIT\" }", "");
    site.put_to_sleep("api");
    assert_eq!(app.count("term"), 1);
}

#[test]
fn losing_the_state_directory_leaves_no_orphan_and_starts_no_second_copy() {
    for loses_controller in [false, true] {
        let (site, app, mut up) = warm("env = { LOCK = \"1\" }", "");
        let controller = up.child("controller").unwrap();
        if loses_controller {
            // It could otherwise write the instance's record again, and its successor would adopt that.
            process::signal(controller, Signal::STOP);
            eventually("it is paused", || process::is_paused(controller));
        }
        eventually("the directory is gone", || fs::remove_dir_all(site.path(".rouse")).is_ok());
        if loses_controller {
            process::signal(controller, Signal::KILL);
            eventually("a new instance serves", || {
                app.count("start") == 2 && site.get(&app, "/").status == 200
            });
        }
        eventually("commands reach the gateway again", || site.run("status").code == 0);
        let second = site.run("controller --admin-listen 127.0.0.1:0");
        assert!(second.code != 0 && second.stderr.contains("already"), "{second:?}");

        up.signal(Signal::INT);
        assert!(up.exit_status().success());
        assert!(!app.pids().into_iter().any(is_alive) && app.count("locked_out") == 0);
    }
}

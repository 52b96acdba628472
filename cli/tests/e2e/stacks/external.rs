//! These tests cover services at an `address`, which something other than Rouse runs.

use std::net::SocketAddr;
use std::process::Command;

use rouse_testkit::process::{Running, Signal, free_address, is_alive, signal};
use rouse_testkit::{App, Site, eventually};

use crate::site;

/// Runs the application as a service manager would: apart from Rouse, and with its port closed while `hold` exists.
fn managed(site: &Site, app: &App) -> (Running, SocketAddr) {
    let address = free_address();
    let mut manager = Command::new("sh");
    let script = "trap 'kill $!; exit' TERM; while :; do \"$@\" & echo $! > pid; wait $!; done";
    manager.args(["-c", script, "sh"]).args(app.command()).current_dir(site.path(""));
    (
        Running::spawn(
            manager.env("HOST", address.ip().to_string()).env("PORT", address.port().to_string()),
        ),
        address,
    )
}

fn with_commands(site: &Site, address: SocketAddr, start: &str, stop: &str) {
    site.configure(&format!(
        "[services.nas]\naddress = \"{address}\"\nstart_command = [\"sh\", \"-c\", \"{start}\"]\n\
         stop_command = [\"sh\", \"-c\", \"{stop}\"]\nenv.UNIT = \"media\"\nserverless.idle_seconds = 300"
    ));
}

#[test]
fn commands_start_and_stop_what_rouse_does_not_run_even_across_a_controller_that_is_killed() {
    let site = site();
    let app = site.app("nas");
    app.set("hold");
    let (_manager, address) = managed(&site, &app);
    with_commands(
        &site,
        address,
        "echo start $UNIT >> calls; rm nas/hold",
        "echo stop $UNIT >> calls; touch nas/hold; kill $(cat pid)",
    );
    let up = site.up();
    site.await_state("nas", "Sleeping");
    assert_eq!(site.read("calls"), "");

    let first = site.get(&app, "/");
    assert!(first.was_held());
    eventually("its record says so", || {
        let records = std::fs::read_dir(site.path(".rouse/instances")).unwrap().flatten();
        records
            .filter_map(|record| std::fs::read_to_string(record.path()).ok())
            .any(|text| text.contains("\"ready\""))
    });
    signal(up.child("controller").unwrap(), Signal::KILL);
    site.await_log("adopted");
    site.await_state("nas", "Running");
    assert_eq!(site.get(&app, "/").pid(), first.pid());
    site.rouse("sleep nas");
    assert_eq!(site.read("calls"), "start media\nstop media\n");

    assert_ne!(site.get(&app, "/").pid(), first.pid());
    assert!(up.stop().success());
    assert_eq!(site.read("calls"), "start media\nstop media\n".repeat(2));
}

#[test]
fn a_stop_command_that_is_under_way_is_not_run_again_by_the_next_controller_or_at_the_exit() {
    let site = site();
    let app = site.app("nas");
    app.set("hold");
    let (_manager, address) = managed(&site, &app);
    let stop = "echo begun >> calls; while [ -e slow ]; do sleep 0.02; done; echo ended >> calls; touch nas/hold; kill $(cat pid)";
    with_commands(&site, address, "rm nas/hold", stop);
    site.write("slow", "");
    let mut up = site.up();
    site.get(&app, "/");
    site.rouse("sleep nas --no-wait");
    eventually("it has begun", || site.read("calls") == "begun\n");
    signal(up.child("controller").unwrap(), Signal::KILL);
    site.await_log("adopted");
    up.signal(Signal::TERM);
    eventually("the proxy has gone", || up.child("proxy").is_none());
    std::fs::remove_file(site.path("slow")).unwrap();
    assert!(up.exit_status().success());
    assert_eq!(site.read("calls"), "begun\nended\n");
}

#[test]
fn a_start_command_that_fails_is_a_failed_start_with_its_output_and_the_stop_command_tidies_up() {
    let site = site();
    with_commands(&site, free_address(), "echo no such unit; exit 5", "touch stopped");
    let _up = site.up();
    site.get_host("nas.test.localhost").assert_refusal(503, "start_failed");
    let status = site.rouse("status nas");
    assert!(
        status.contains("exited with status 5") && status.contains("| no such unit"),
        "{status}"
    );
    eventually("the stop command has run", || site.path("stopped").exists());
}

#[test]
fn a_daemon_that_the_start_command_leaves_is_ended_if_the_stop_command_does_not_do_it() {
    let site = site();
    let app = site.app("nas");
    with_commands(&site, free_address(), &format!("{} &", app.command().join(" ")), "exit 1");
    let _up = site.up();
    let pid = site.get(&app, "/").pid();
    site.rouse("sleep nas");
    site.await_log("its stop_command did not work");
    assert!(!is_alive(pid));
}

#[test]
fn an_address_alone_is_a_route_and_a_dependency_that_rouse_never_stops() {
    let site = site();
    let [nas, web] = ["nas", "web"].map(|name| site.app(name));
    nas.set("hold");
    let (_manager, address) = managed(&site, &nas);
    site.configure(&format!(
        "[services.nas]\naddress = \"{address}\"\nserverless = {{}}\n{}",
        web.service("depends_on = [\"nas\"]", "")
    ));
    let up = site.up();
    let mut client = site.begin(&web, "/call?to=NAS");
    eventually("it waits", || {
        site.status("web")["reason"] == "waiting for its dependency test/nas"
    });
    nas.clear("hold");
    let pid = client.response().pid();
    drop(client);
    assert_eq!(site.get(&nas, "/").pid(), pid);
    assert!(up.stop().success() && is_alive(pid));
}

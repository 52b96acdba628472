//! These tests cover how an instance is found ready, busy, finished or dead.

use std::net::TcpListener;

use rouse_testkit::process::{PYTHON, is_alive, skip};
use rouse_testkit::{App, Site, eventually};

use crate::{Platform, cold, now, site};

on_every_platform!(
    a_health_check_carries_the_host_that_the_program_accepts,
    a_health_check_that_does_not_pass_shows_its_answer_in_status,
    an_instance_whose_only_worker_is_busy_is_not_replaced,
);

fn a_health_check_carries_the_host_that_the_program_accepts(platform: &Platform) {
    let site = platform.site();
    let [routed, named] = ["routed", "named"].map(|name| site.app(name));
    let by_route =
        "hosts = [\"shop.test\"]\nhealthcheck = \"/healthz\"\nenv.ALLOWED_HOST = \"shop.test\"";
    let by_name = "healthcheck = { path = \"/healthz\", host = \"inner.test\" }\nenv.ALLOWED_HOST = \"inner.test\"";
    site.configure(&(routed.service(by_route, "profile = \"app\"") + &named.service(by_name, "")));
    let _up = site.up();
    assert_eq!(site.get_host("shop.test").status, 200);
    assert_eq!(site.get(&named, "/").status, 400);
}

fn a_health_check_that_does_not_pass_shows_its_answer_in_status(platform: &Platform) {
    let site = platform.site();
    site.configure(
        &site.app("api").service("healthcheck = \"/healthz\"\nenv.ALLOWED_HOST = \"x.test\"", ""),
    );
    let _up = site.up();
    eventually("status has the answer", || site.rouse("status").contains("with status 400"));
    assert!(site.status("api")["instances"][0]["last_probe"].as_str().unwrap().contains("400"));
}

fn an_instance_whose_only_worker_is_busy_is_not_replaced(platform: &Platform) {
    let (site, app, _up) = platform.warm(
        "healthcheck = { path = \"/healthz\", interval_seconds = 1, timeout_seconds = 1, failures = 1 }\n\
         env = { ONE_WORKER = \"1\", NOTE_PROBES = \"1\" }",
        "",
    );
    app.set("busy");
    let mut long = site.begin(&app, "/?while=busy");
    app.await_count("request", 1);
    app.await_count("probe", app.count("probe") + 5);
    app.clear("busy");
    assert_eq!([long.response().pid(), site.get(&app, "/").pid()], [app.pids()[0]; 2]);
    assert_eq!(app.count("start"), 1);
}

/// Keeps the only worker on a request whose client has left, until the flag `stuck` is cleared.
pub fn fall_silent(site: &Site, app: &App) {
    app.set("stuck");
    let requests = app.count("request");
    let _leaver = site.begin(app, "/?while=stuck");
    app.await_count("request", requests + 1);
}

#[test]
fn an_instance_that_is_silent_with_nothing_to_do_is_replaced() {
    let keys = "healthcheck = { path = \"/healthz\", interval_seconds = 1, timeout_seconds = 1, failures = 1 }\n\
                env.ONE_WORKER = \"1\"";
    let (site, app, _up) = crate::warm(keys, "min_replicas = 1");
    fall_silent(&site, &app);
    eventually("it is gone", || !is_alive(app.pids()[0]));
}

#[test]
fn a_slow_start_is_asked_ever_more_rarely() {
    let (site, app, _up) = cold("healthcheck = \"/healthz\"\nenv.NOTE_PROBES = \"1\"", "");
    let before = app.count("probe");
    app.set("sick");
    let mut client = site.begin(&app, "/");
    app.await_count("probe", before + 1);
    let began = now();
    app.await_count("probe", before + 28);
    // A busy machine can only make this longer.
    assert!(now() - began > 2.0);
    app.clear("sick");
    assert_eq!(client.response().status, 200);
}

#[test]
fn a_program_that_exits_after_each_visit_is_asleep_and_has_not_failed() {
    let (site, app, _up) = cold("", "");
    for visits in 1..=5 {
        assert_eq!(site.get(&app, "/finish").status, 200);
        site.await_state("api", "Sleeping");
        assert_eq!(app.count("start"), 1 + visits);
    }
    assert!(site.status("api")["last_failure"].is_null());
}

/// Returns a site whose one service is Python's file server, after `prelude` and at `address`.
fn file_server(prelude: &str, address: &str) -> Site {
    let site = site();
    let script = format!(
        "import http.server as h, os, socket, sys, threading\nport = int(os.environ['PORT'])\n{prelude}\n\
         h.HTTPServer({address}, h.SimpleHTTPRequestHandler).serve_forever()"
    );
    site.write("server.py", script);
    site.configure(&format!(
        "[services.api]\ncommand = [{:?}, \"server.py\"]\nserverless = {{}}",
        *PYTHON
    ));
    site
}

#[test]
fn a_program_that_ends_with_its_standard_input_serves() {
    let site = file_server(
        "threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()",
        "('127.0.0.1', port)",
    );
    let _up = site.up();
    assert_eq!(site.get_host("api.test.localhost").status, 200);
}

#[test]
fn a_program_that_listens_only_on_ipv6_loopback_serves() {
    if TcpListener::bind("[::1]:0").is_err() {
        return skip("this machine has no IPv6");
    }
    let site = file_server("h.HTTPServer.address_family = socket.AF_INET6", "('::1', port)");
    let _up = site.up();
    assert_eq!(site.get_host("api.test.localhost").status, 200);
}

#[test]
fn a_program_that_listens_on_a_port_of_its_own_is_told_of_local_port() {
    let site = file_server("", "('127.0.0.1', 0)");
    let _up = site.up();
    eventually("status has the fix", || site.rouse("status").contains("or set local_port = "));
}

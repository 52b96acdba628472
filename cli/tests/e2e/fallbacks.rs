//! These tests cover the service that answers while another is stopped or has failed.

use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::free_address;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::routes::is_from;
use crate::{Platform, site};

on_both_engines!(platform: a_fallback_gets_a_held_upload_whole_when_the_start_fails_and_gives_way_once_the_service_is_back);

fn a_fallback_gets_a_held_upload_whole_when_the_start_fails_and_gives_way_once_the_service_is_back(
    platform: &Platform,
) {
    let site = platform.site();
    let [web, spare] = ["web", "spare"].map(|name| site.app(name));
    site.configure(&(web.service("fallback = \"spare\"", "") + &spare.service("", "")));
    let _up = site.up();
    site.put_to_sleep("web");
    site.put_to_sleep("spare");

    web.set("hold");
    web.set("fail");
    let body = vec![7; 60_000];
    let mut client = site.connect();
    client.send(head("POST", &web.host(), "/order", "Content-Length: 60000\r\n")).send(&body);
    site.await_held(1);
    assert_eq!(site.status("spare")["state"], "Sleeping");
    web.clear("hold");
    let response = client.response();
    assert!(is_from(&response, &spare));
    assert_eq!(response.json()["sha256"], format!("{:x}", Sha256::digest(&body)));
    assert_eq!(response.json()["headers"]["host"], web.host());
    assert_eq!(site.metric("rouse_fallbacks_total", &["test/web", "start_failed"]), 1.0);

    web.clear("fail");
    rouse_testkit::eventually("it is back", || is_from(&site.get(&web, "/"), &web));
    assert_eq!(site.metric("rouse_refusals_total", &[]), 0.0);
}

#[test]
fn a_stopped_service_falls_back_along_a_chain_but_not_for_monitors_and_not_in_a_circle() {
    let site = site();
    let [web, spare, last] = ["web", "spare", "last"].map(|name| site.app(name));
    let own_port = free_address();
    let services = [
        web.service(
            &format!("fallback = \"spare\"\nlisten = \"{own_port}\""),
            "monitors = [{ path = \"/up\" }]",
        ),
        spare.service("fallback = \"last\"", ""),
        last.service("fallback = \"web\"", ""),
    ];
    site.configure(&services.concat());
    let _up = site.up();
    let stop = |app: &rouse_testkit::App| {
        site.get(app, "/");
        site.rouse(&format!("stop {}", app.name));
    };

    stop(&web);
    assert!(is_from(&site.get(&web, "/"), &spare));
    assert!(is_from(
        &Connection::open(own_port).send(head("GET", "any", "/", "")).response(),
        &spare
    ));
    site.get(&web, "/up").assert_refusal(503, "stopped");

    stop(&spare);
    assert!(is_from(&site.get(&web, "/"), &last));
    let said: Value =
        serde_json::from_str(&site.rouse(&format!("explain -o json {}", web.host()))).unwrap();
    assert_eq!(said["services"][0]["answered_by"], "test/last");

    stop(&last);
    site.get(&web, "/").assert_refusal(503, "stopped");
    site.await_no_requests();
}

#[test]
fn a_request_that_has_reached_its_service_or_finds_it_busy_never_goes_to_the_fallback() {
    let site = site();
    let [web, spare] = ["web", "spare"].map(|name| site.app(name));
    site.configure(
        &(web.service("fallback = \"spare\"", "max_concurrency = 1") + &spare.service("", "")),
    );
    let _up = site.up();
    web.set("busy");
    let mut first = site.begin(&web, "/?while=busy");
    web.await_count("request", 1);
    site.get(&web, "/").assert_refusal(429, "service_busy");
    rouse_testkit::process::signal(
        *web.pids().last().unwrap(),
        rouse_testkit::process::Signal::KILL,
    );
    first.response().assert_refusal(502, "upstream_failed");
    assert_eq!(spare.count("request"), 0);
}

#[test]
fn a_fallback_answers_for_an_address_at_which_nothing_listens() {
    let site = site();
    let spare = site.app("spare");
    let nas = format!(
        "[services.nas]\naddress = \"{}\"\nfallback = \"spare\"\nserverless.startup_timeout_seconds = 1\n",
        free_address()
    );
    site.configure(&(nas + &spare.service("", "")));
    let _up = site.up();
    assert!(is_from(&site.get_host("nas.test.localhost"), &spare));
}

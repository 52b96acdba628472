//! These tests cover waking, holding and sleeping.

use std::io::Write;

use rouse_testkit::http::{Connection, chunk, head};
use rouse_testkit::process::resident_kib;
use rouse_testkit::{App, Site, eventually};
use sha2::{Digest, Sha256};

use crate::{Platform, now, under_load};

on_both_engines!(
    platform:
    a_burst_wakes_one_instance_and_each_request_runs_once_even_with_a_tiny_backlog,
    requests_that_race_with_sleep_are_never_lost_or_sent_to_a_signalled_instance,
    callers_who_give_up_free_their_places_and_are_not_forwarded,
    an_upload_that_meets_a_cold_start_arrives_whole,
    waiting_uploads_stay_out_of_memory_and_after_a_failed_start_are_not_read_as_requests,
    only_max_starts_proofs_run_at_once_and_a_waiting_request_does_not_wait_for_them,
    a_service_that_crashes_on_every_start_backs_off_and_does_not_hold_up_another,
);

fn a_burst_wakes_one_instance_and_each_request_runs_once_even_with_a_tiny_backlog(
    platform: &Platform,
) {
    let (site, app, _up) = platform.cold("env = { BACKLOG = \"1\" }", "");
    app.set("hold");
    let mut clients: Vec<_> =
        (0..16).map(|number| site.begin(&app, &format!("/{number:02}"))).collect();
    site.await_held(16);
    site.get(&app, "/").assert_refusal(429, "service_busy");
    site.await_state("api", "Waking");
    app.clear("hold");

    for response in clients.iter_mut().map(Connection::response) {
        assert!(response.status == 200 && response.was_held());
    }
    let mut paths = app.paths();
    paths.sort();
    assert_eq!(paths, (0..16).map(|number| format!("/{number:02}")).collect::<Vec<_>>());
    assert_eq!(app.count("start"), 2);
    assert!(!site.get(&app, "/").was_held());
}

fn requests_that_race_with_sleep_are_never_lost_or_sent_to_a_signalled_instance(
    platform: &Platform,
) {
    let (site, app, _up) = platform.warm("env = { EXIT_DELAY = \"0.2\" }", "");
    let request = || {
        std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..60)));
        site.get(&app, "/").status
    };
    let statuses = under_load(2, request, || {
        for sleeps in 1..=10 {
            eventually("the service has slept again", || {
                site.rouse("sleep api --no-wait");
                app.count("term") >= sleeps
            });
        }
    });
    assert!(statuses.iter().all(|&status| status == 200));
    assert_eq!(app.count("request"), statuses.len());
    assert!(app.requests_after_sigterm().is_empty());
}

fn callers_who_give_up_free_their_places_and_are_not_forwarded(platform: &Platform) {
    let (site, app, _up) = platform.cold("", "max_concurrency = 4\nidle_seconds = 1");
    app.set("hold");
    let mut leavers = [(); 4].map(|()| site.connect());
    for (client, body) in leavers.iter_mut().zip([0, 0, 30, 20_000]) {
        client
            .send(head("POST", &app.host(), "/left", &format!("Content-Length: {body}\r\n")))
            .send(vec![0; body]);
    }
    site.await_held(4);
    drop(leavers);
    site.await_held(0);

    let mut stayers = [(); 4].map(|()| site.begin(&app, "/stayed"));
    site.await_held(4);
    app.clear("hold");
    assert!(stayers.iter_mut().all(|client| client.response().status == 200));
    assert_eq!(app.paths(), ["/stayed"; 4]);
    assert_eq!(site.metric("rouse_requests_total", &["499"]), 4.0);
    site.await_no_requests();
    site.await_state("api", "Sleeping");
}

/// Starts sending a body, which goes on in the background for as long as the gateway takes it.
fn upload(site: &Site, app: &App, body: &[u8], is_chunked: bool) -> Connection {
    let wire = if is_chunked {
        let head = head("POST", &app.host(), "/", "Transfer-Encoding: chunked\r\n");
        [head.into_bytes(), body.chunks(50_000).flat_map(chunk).collect(), chunk(b"")].concat()
    } else {
        [
            head("POST", &app.host(), "/", &format!("Content-Length: {}\r\n", body.len()))
                .as_bytes(),
            body,
        ]
        .concat()
    };
    let client = site.connect();
    let mut socket = client.socket().try_clone().unwrap();
    std::thread::spawn(move || socket.write_all(&wire));
    client
}

fn an_upload_that_meets_a_cold_start_arrives_whole(platform: &Platform) {
    let (site, app, _up) = platform.warm("", "");
    for length in [30, 100 << 10, (4 << 20) - 1] {
        for is_chunked in [false, true] {
            site.put_to_sleep("api");
            app.set("hold");
            let body: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
            let mut client = upload(&site, &app, &body, is_chunked);
            site.await_held(1);
            app.clear("hold");
            assert_eq!(client.response().json()["sha256"], format!("{:x}", Sha256::digest(&body)));
        }
    }
}

fn waiting_uploads_stay_out_of_memory_and_after_a_failed_start_are_not_read_as_requests(
    platform: &Platform,
) {
    let (site, app, up) = platform.cold("", "startup_timeout_seconds = 3600");
    let proxy = up.child("proxy").unwrap();
    let before = resident_kib(proxy);
    app.set("hold");
    app.set("fail");
    let body = head("GET", &app.host(), "/smuggled", "").repeat(70_000);
    let mut clients: Vec<_> =
        (0..16).map(|n| upload(&site, &app, body.as_bytes(), n % 2 == 0)).collect();
    site.await_held(16);
    assert!(resident_kib(proxy) < before + 8 * 1024, "of {} KiB waiting", 16 * body.len() / 1024);

    app.clear("hold");
    for client in &mut clients {
        client.response().assert_refusal(503, "start_failed");
        assert!(client.ends());
    }
    assert_eq!(site.metric("rouse_refusals_total", &[]), 16.0);
}

fn only_max_starts_proofs_run_at_once_and_a_waiting_request_does_not_wait_for_them(
    platform: &Platform,
) {
    let site = platform.site();
    let apps = ["a", "b", "c", "d"].map(|name| site.app(name));
    for app in &apps {
        app.set("hold");
    }
    site.configure(&apps.iter().map(|app| app.service("", "")).collect::<String>());
    // A proof gives up its turn after 10 s, which pods on a busy machine can take to start.
    let began = now();
    let may_turns_be_over = || now() >= began + 10.0;
    let _up = site.up();
    let [a, _, c, d] = &apps;
    let await_turn =
        |name| eventually(&format!("{name} is starting"), || site.instances(name, "starting") == 1);
    await_turn("a");
    await_turn("b");

    let mut client = site.begin(d, "/");
    await_turn("d");
    assert!(
        site.status("c")["reason"].as_str().unwrap().contains("max_starts") || may_turns_be_over()
    );
    d.clear("hold");
    assert!(client.response().was_held());
    assert!(site.instances("c", "starting") == 0 || may_turns_be_over());

    a.clear("hold");
    c.await_count("start", 1);
}

fn a_service_that_crashes_on_every_start_backs_off_and_does_not_hold_up_another(
    platform: &Platform,
) {
    let site = platform.site();
    let broken = site.app("broken");
    let healthy = site.app("healthy");
    site.configure(&(broken.service("", "") + &healthy.service("", "")));
    let up = site.up();
    site.put_to_sleep("broken");
    site.put_to_sleep("healthy");
    broken.set("fail");
    let proxy = up.child("proxy").unwrap();

    // A kubelet tries each pod's container a second time at once.
    let starts_per_try = if matches!(platform, Platform::Kubernetes(_)) { 2 } else { 1 };
    let request = || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        site.get(&broken, "/").header("x-rouse-reason").unwrap().to_owned()
    };
    let reasons = under_load(200, request, || {
        broken.await_count("start", 3);
        let settled = resident_kib(proxy);
        assert_eq!(site.get(&healthy, "/").status, 200);
        broken.await_count("start", 2 + 3 * starts_per_try);
        assert!(resident_kib(proxy) < settled + 16 * 1024);
    });
    assert!(reasons.iter().all(|reason| reason == "start_failed" || reason == "service_busy"));
    let starts: Vec<f64> =
        broken.times("start").into_iter().skip(1).step_by(starts_per_try).collect();
    for (pair, pause) in starts.windows(2).zip([0.5, 1.0, 2.0]) {
        assert!(pair[1] - pair[0] >= pause, "{starts:?}");
    }
}

//! These tests cover two gateways of one installation.

use std::process::Command;

use rouse_testkit::http::{self, head};
use rouse_testkit::process::{self, Running, Signal, program};
use rouse_testkit::{App, Site, eventually};

use super::{await_status, site};
use crate::{now, under_load};

/// Starts two gateways, of which the first is the owner. Both serve `api` with these settings, and
/// `other`. Both services are asleep.
fn pair(serverless: &str) -> Option<([Site; 2], [App; 2], [Running; 2])> {
    let first = site()?.with_peers("a");
    let second = crate::site().on(first.installation().clone()).with_peers("a");
    let apps = ["api", "other"].map(|name| first.app(name));
    let sites = [first, second];
    let ups = sites.each_ref().map(|site| {
        site.configure(&(apps[0].service("", serverless) + &apps[1].service("", "")));
        site.up()
    });
    for app in &apps {
        sites[1].put_to_sleep(&app.name);
    }
    assert!(sites[0].is_owner() && !sites[1].is_owner());
    Some((sites, apps, ups))
}

/// Ends a gateway with this signal. A kill is for all its processes, as when their machine fails.
fn end(up: &mut Running, signal: Signal) {
    if signal == Signal::KILL {
        up.signal(Signal::STOP);
        let children = process::children(up.pid());
        for pid in &children {
            process::signal(*pid, signal);
        }
        eventually("they have ended", || children.iter().copied().all(process::has_ended));
    }
    up.signal(signal);
    up.exit_status();
}

#[test]
fn either_gateway_wakes_a_service_and_it_sleeps_only_when_it_is_idle_on_both() {
    let Some((sites, [app, _], _ups)) = pair("idle_seconds = 1") else { return };
    for (waker, keeper) in [(&sites[0], &sites[1]), (&sites[1], &sites[0])] {
        app.set("busy");
        let mut long = keeper.begin(&app, "/?while=busy");
        let pid = waker.get(&app, "/").pid();
        let began = now();
        eventually("the idle period has long passed", || now() > began + 3.0);
        assert_eq!(waker.status("api")["state"], "Running");
        app.clear("busy");
        assert_eq!(long.response().pid(), pid);
        waker.await_state("api", "Sleeping");
    }
    assert!(sites[1].get(&app, "/").was_held());
    assert_eq!(app.count("start"), 4);
}

#[test]
fn a_stop_through_one_gateway_holds_on_both_and_waits_for_the_others_request() {
    let Some((sites, [app, _], _ups)) = pair("") else { return };
    app.set("busy");
    let mut long = sites[1].begin(&app, "/?while=busy");
    app.await_count("request", 1);
    sites[1].rouse("stop api --no-wait");
    for site in &sites {
        eventually("it refuses", || {
            site.get(&app, "/").header("x-rouse-reason") == Some("stopped")
        });
    }
    assert_eq!((sites[0].instances("api", "draining"), app.count("term")), (1, 1));
    app.clear("busy");
    assert_eq!(long.response().status, 200);
    app.await_count("term", 2);
}

#[test]
fn a_limit_of_one_holds_across_gateways_and_neither_is_starved() {
    let Some((sites, [app, _], _ups)) = pair("max_concurrency = 1\nqueue_depth = 8") else {
        return;
    };
    let served = |site: &Site| site.metric("rouse_requests_total", &["200"]);
    let statuses = |site: &Site, meanwhile: &dyn Fn()| {
        let statuses = under_load(3, || site.get(&app, "/?sleep=0.005").status, meanwhile);
        assert!(statuses.iter().all(|status| *status == 200), "{statuses:?}");
    };
    statuses(&sites[0], &|| {
        statuses(&sites[1], &|| {
            let before = sites.each_ref().map(served);
            eventually("both are served", || {
                sites.iter().zip(before).all(|(site, before)| served(site) > before + 50.0)
            });
        });
    });
    assert!(app.events("request").iter().all(|request| request["in_flight"] == 1));
}

#[test]
fn however_the_owner_goes_warm_traffic_flows_and_a_wake_completes() {
    for signal in [Signal::TERM, Signal::KILL] {
        let Some((sites, [warm, cold], mut ups)) = pair("") else { return };
        let pid = sites[1].get(&warm, "/").pid();
        let pids = under_load(
            2,
            || sites[1].get(&warm, "/?sleep=0.02").pid(),
            || {
                end(&mut ups[0], signal);
                assert!(sites[1].get(&cold, "/").was_held());
            },
        );
        assert!(sites[1].is_owner() && pids.iter().all(|seen| *seen == pid));
    }
}

#[test]
fn an_owner_that_is_restarted_leaves_a_silent_gateway_its_slot_for_ten_seconds() {
    let settings = "max_concurrency = 1\nqueue_depth = 1\nstartup_timeout_seconds = 60";
    let Some((sites, [app, _], mut ups)) = pair(settings) else { return };
    app.set("busy");
    let _long = sites[1].begin(&app, "/?while=busy");
    app.await_count("request", 1);
    eventually("the owner has stored that it has peers", || {
        sites[0].read(".rouse/peers.json") == r#"{"version":1,"has_peers":true}"#
    });
    let relay = ups[1].child("controller").unwrap();
    process::signal(relay, Signal::STOP);
    end(&mut ups[0], Signal::KILL);

    let restarted = now();
    ups[0] = sites[0].up();
    let status = sites[0].get(&app, "/").status;
    process::signal(relay, Signal::CONT);
    app.clear("busy");
    assert!(status == 200 && app.times("request")[1] >= restarted + 10.0, "{status}");
}

#[test]
fn without_the_secret_nobody_is_heard_or_told_anything() {
    let (Some(owner), Some(curl)) = (site(), program("curl")) else { return };
    let owner = owner.with_peers("a");
    let stranger = crate::site().on(owner.installation().clone()).with_peers("b");
    let app = owner.app("api");
    for site in &[&owner, &stranger] {
        site.configure(&app.service("", ""));
    }
    let _up = owner.up();
    owner.put_to_sleep("api");

    let _other = stranger.spawn(&mut stranger.command("up"));
    await_status(&stranger, "has another secret");
    eventually("its proxy listens", || {
        http::get(stranger.metrics_listen, "/readyz").is_some_and(|response| response.status == 503)
    });
    stranger.get(&app, "/").assert_refusal(503, "unavailable");

    let mut plain = http::Connection::open(owner.peer_listen);
    assert!(plain.send(head("GET", "a", "/api/v1/status", "")).try_response().is_err());
    let url = format!("https://{}/api/v1/status", owner.peer_listen);
    let anonymous = Command::new(curl)
        .args(["--silent", "--insecure", "--noproxy", "*", &url])
        .output()
        .unwrap();
    assert!(!anonymous.status.success() && anonymous.stdout.is_empty());
    assert_eq!((&owner.api("status")["proxies"], app.count("start")), (&1.into(), 1));
}

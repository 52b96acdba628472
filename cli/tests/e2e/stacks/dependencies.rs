//! These tests cover `depends_on` and `group`.

use rouse_testkit::process::{Running, Signal, program};
use rouse_testkit::{App, Site, eventually};
use serde_json::json;

use super::put_all_to_sleep;
use crate::browser::Browser;
use crate::manual::in_project;
use crate::{Platform, site};

on_every_platform!(
    dependencies_start_together_are_ready_first_and_stop_last,
    a_dependency_that_fails_is_named_to_its_waiters_and_nothing_stays_up,
    a_group_starts_at_once_holds_the_calls_between_its_members_and_sleeps_together,
);

/// Returns `web`, and `db` and `cache` on which it depends, all asleep.
fn shop(platform: &Platform) -> (Site, [App; 3], Running) {
    let site = platform.site();
    let [web, db, cache] = ["web", "db", "cache"].map(|name| site.app(name));
    let web_keys =
        "depends_on = [\"db\", \"cache\"]\nenv = { EXIT_DELAY = \"0.3\", CALL_AT_EXIT = \"DB\" }";
    site.configure(&format!(
        "limits.max_starts = 1\n{}{}{}",
        web.service(web_keys, ""),
        db.service("", ""),
        cache.service("", "")
    ));
    let up = site.up();
    put_all_to_sleep(&site, &["web", "db", "cache"]);
    (site, [web, db, cache], up)
}

fn dependencies_start_together_are_ready_first_and_stop_last(platform: &Platform) {
    let (site, [web, db, cache], _up) = shop(platform);
    db.set("hold");
    cache.set("hold");
    let mut client = site.begin(&web, "/call?to=DB");
    db.await_count("start", 2);
    cache.await_count("start", 2);
    cache.clear("hold");
    site.await_ready("cache", 1);
    assert_eq!(site.status("web")["reason"], "waiting for its dependency test/db");
    db.clear("hold");
    assert_eq!(client.response().pid(), db.pids()[1]);

    assert_eq!(site.status("cache")["kept_awake_by"], json!(["test/web"]));
    assert!(site.rouse("status").contains("kept awake by test/web, which depends on it"));
    assert!(site.run("sleep db").stderr.contains("test/web is awake and depends on it"));
    let steps = site.api("services/test/db/explain")["stack_wake"]["steps"].take();
    let time = |step: usize, key: &str| steps[step][key].as_f64().unwrap();
    assert!(
        steps[2]["service"] == "test/web"
            && time(2, "began_ms") >= time(0, "ended_ms").max(time(1, "ended_ms")),
        "{steps}"
    );
    let explained = site.rouse("explain web");
    assert!(
        explained.contains("Depends on: test/db, test/cache.")
            && explained.matches("ready at").count() == 3,
        "{explained}"
    );

    site.rouse("sleep web");
    site.await_state("cache", "Sleeping");
    assert!(cache.times("term")[1] >= web.times("term")[1] + 0.3);
}

fn a_dependency_that_fails_is_named_to_its_waiters_and_nothing_stays_up(platform: &Platform) {
    let (site, [web, db, _cache], _up) = shop(platform);
    db.set("hold");
    db.set("fail");
    let mut client = site.begin(&web, "/");
    site.await_ready("cache", 1);
    db.clear("hold");
    let response = client.response();
    response.assert_refusal(503, "dependency_failed");
    assert!(response.text().contains("test/db"));
    eventually("nothing runs", || {
        ["web", "db", "cache"].iter().all(|name| site.status(name)["instances"] == json!([]))
    });
    assert_eq!((web.count("start"), site.status("web")["state"].take()), (1, "Failed".into()));
    assert!(site.run("wake web").stderr.contains("its dependency test/db has failed"));

    db.clear("fail");
    site.rouse("wake web");
    assert_eq!(site.get(&web, "/call?to=DB").status, 200);
}

fn a_group_starts_at_once_holds_the_calls_between_its_members_and_sleeps_together(
    platform: &Platform,
) {
    let site = platform.site();
    let members = ["front", "back-end", "mailer"].map(|name| site.app(name));
    let tables = members.iter().map(|app| app.service("group = \"shop\"", "idle_seconds = 2"));
    site.configure(&format!("limits.max_starts = 1\n{}", tables.collect::<String>()));
    let _up = site.up();
    put_all_to_sleep(&site, &["front", "back-end", "mailer"]);

    let [front, back, mailer] = &members;
    members.iter().for_each(|app| app.set("hold"));
    let mut client = site.begin(front, "/call?to=BACK_END");
    members.iter().for_each(|app| app.await_count("start", 2));
    front.clear("hold");
    mailer.clear("hold");
    eventually("the call is held", || {
        site.metric("rouse_requests_held", &["test/back-end"]) == 1.0
    });
    site.await_ready("mailer", 1);
    back.clear("hold");
    assert_eq!(client.response().pid(), back.pids()[1]);
    members.iter().for_each(|app| app.await_count("term", 2));
    assert!(members.iter().all(|app| app.times("term")[1] >= back.times("request")[0] + 2.0));
}

#[test]
fn during_a_shutdown_a_dependent_reaches_its_dependency_until_it_has_exited() {
    let (site, [web, db, _cache], mut up) = shop(&Platform::Local);
    web.set("hold");
    let mut client = site.begin(&web, "/call?to=DB");
    web.await_count("start", 2);
    up.signal(Signal::TERM);
    site.await_log("draining");
    web.clear("hold");
    assert_eq!(client.response().pid(), db.pids()[1]);
    drop(client);
    assert!(up.exit_status().success());
    assert_eq!(db.paths(), ["/last-words", "/", "/last-words"]);
}

#[test]
fn the_dashboard_shows_who_keeps_whom_awake_and_the_stacks_wake() {
    let Some(chromium) = program("chromium") else { return };
    let (site, [web, ..], _up) = shop(&Platform::Local);
    site.get(&web, "/");
    let mut browser = Browser::open(
        &chromium,
        &site,
        &format!("http://{}/#/services/test/db", site.admin_listen),
    );
    browser.await_text("main", "Kept awake bytest/web");
    browser.choose("test/web");
    browser.await_text("main", "Depends ontest/dbtest/cache");
    browser.await_text("main", "test/cachekept awake by test/web, which depends on it");
    assert_eq!(browser.complaints, Vec::<String>::new());
}

#[test]
fn the_example_stack_counts_visits_across_a_sleep() {
    let site = site();
    for name in ["rouse.toml", "web.py", "greeter.py", "counter.py"] {
        site.write(name, std::fs::read(in_project(&format!("conf/stack/{name}"))).unwrap());
    }
    let _up = site.up();
    for visit in 1..=2 {
        put_all_to_sleep(&site, &["stack/web", "stack/greeter", "stack/counter"]);
        assert_eq!(
            site.get_host("web.stack.localhost").text(),
            format!("Hello, visitor number {visit}.\n")
        );
    }
}

//! These tests cover releases that go wrong after they listen, and programs that lock their data.

use rouse_testkit::process::is_alive;
use rouse_testkit::{App, Site, eventually};
use serde_json::Value;

use crate::{Platform, under_load};

on_every_platform!(
    a_release_that_dies_on_probation_gives_way_to_the_last_good_one,
    a_release_that_only_answers_500_gives_way_to_the_last_good_one,
    a_proof_goes_back_to_sleep_long_before_its_idle_period_ends,
    a_request_for_a_program_that_is_still_exiting_waits_until_it_has_gone,
    recreate_replaces_a_program_that_locks_its_data_without_failing_a_request,
);

fn version(site: &Site, app: &App) -> Value {
    site.get(app, "/").json()["env"]["V"].take()
}

fn a_release_that_dies_on_probation_gives_way_to_the_last_good_one(platform: &Platform) {
    let long = "probation_seconds = \"1h\"";
    let (site, app, _up) = platform.warm("env.V = \"1\"", long);
    site.configure(&app.service("env.V = \"2\"", long));
    eventually("the new release serves", || version(&site, &app) == "2");
    assert!(site.rouse("status api").contains("on probation"));

    site.get(&app, "/exit").assert_refusal(502, "upstream_failed");
    eventually("it is turned down", || site.rouse("status").contains("failed on probation"));
    assert_eq!(site.get(&app, "/").pid(), app.pids()[0]);
    site.rouse("sleep api");
    assert_eq!(version(&site, &app), "1");
}

fn a_release_that_only_answers_500_gives_way_to_the_last_good_one(platform: &Platform) {
    let (site, app, _up) = platform.warm("", "");
    site.configure(&app.service("env.STATUS = \"500\"", "probation_seconds = 4"));
    eventually("the new release serves", || site.get(&app, "/").status == 500);
    eventually("the old one is back", || site.get(&app, "/").status == 200);
    eventually("the new one is gone", || !is_alive(app.pids()[1]));
    assert!(site.rouse("status api").contains("failed every request"));
}

fn a_proof_goes_back_to_sleep_long_before_its_idle_period_ends(platform: &Platform) {
    let site = platform.site();
    let app = site.app("api");
    site.configure(&app.service("", "idle_seconds = \"1d\"\nprobation_seconds = 1"));
    let _up = site.up();
    app.await_count("term", 1);
    site.await_state("api", "Sleeping");
    assert!(site.status("api")["release"].is_string());
}

fn a_request_for_a_program_that_is_still_exiting_waits_until_it_has_gone(platform: &Platform) {
    let (site, app, _up) = platform.warm("env = { LOCK = \"1\", EXIT_DELAY = \"2\" }", "");
    site.rouse("sleep api --no-wait");
    app.await_count("term", 1);
    assert_eq!(site.get(&app, "/").pid(), app.pids()[1]);
    assert_eq!(app.count("locked_out"), 0);
}

fn recreate_replaces_a_program_that_locks_its_data_without_failing_a_request(platform: &Platform) {
    let keys = |version: u32| {
        format!(
            "update_strategy = \"recreate\"\nenv = {{ LOCK = \"1\", EXIT_DELAY = \"1\", V = \"{version}\" }}"
        )
    };
    let (site, app, _up) = platform.warm(&keys(1), "");
    let statuses = under_load(
        3,
        || site.get(&app, "/?sleep=0.01").status,
        || {
            site.configure(&app.service(&keys(2), ""));
            eventually("the new release serves", || version(&site, &app) == "2");
        },
    );
    assert!(statuses.iter().all(|status| *status == 200));
    assert_eq!((app.count("start"), app.count("locked_out")), (2, 0));
}

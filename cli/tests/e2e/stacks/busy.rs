//! These tests cover what keeps a service awake besides its requests.

use jiff::{Timestamp, ToSpan};
use rouse_testkit::eventually;

use crate::{Platform, cold, warm};

on_every_platform!(a_service_does_not_sleep_while_its_busy_check_says_true);

fn a_service_does_not_sleep_while_its_busy_check_says_true(platform: &Platform) {
    let site = platform.site();
    let app = site.app("api");
    app.set("working");
    site.configure(&app.service(
        "env.ALLOWED_HOST = \"api.test.localhost\"",
        "idle_seconds = 1\nbusy_check = \"/busy\"",
    ));
    let _up = site.up();
    app.await_count("request", 4);
    assert_eq!(site.status("api")["reason"], "its busy_check says that it is at work");
    app.clear("working");
    site.await_state("api", "Sleeping");
    assert_eq!(app.count("start"), 1);
}

#[test]
fn a_service_does_not_sleep_while_a_child_of_it_uses_the_processor() {
    let (site, app, _up) = warm("", "idle_seconds = 2\nbusy_cpu_milli = 20");
    app.set("working");
    site.get(&app, "/burn?while=working");
    let witness = site.app("witness");
    site.configure(
        &(app.service("", "idle_seconds = 2\nbusy_cpu_milli = 20")
            + &witness.service("", "idle_seconds = 5")),
    );
    witness.await_count("term", 1);
    assert_eq!(site.instances("api", "ready"), 1);
    eventually("status says why", || site.rouse("status api").contains("busy_cpu_milli is 20"));
    app.clear("working");
    site.await_state("api", "Sleeping");
}

#[test]
fn a_service_wakes_by_itself_when_it_is_within_its_hours_by_the_zones_clock() {
    let (site, app, _up) = cold("", "idle_seconds = 1");
    let now = Timestamp::now().in_tz("Pacific/Chatham").unwrap();
    let hours = format!(
        "{}-{}",
        (&now - 1.hour()).strftime("%a %H:%M"),
        (&now + 1.hour()).strftime("%H:%M")
    );
    let in_zone = |zone: &str| {
        site.configure(&app.service(
            "",
            &format!("idle_seconds = 1\nawake_hours = [\"{hours}\"]\ntime_zone = \"{zone}\""),
        ))
    };
    in_zone("Pacific/Chatham");
    site.await_state("api", "Running");
    assert_eq!(site.status("api")["reason"], "kept awake by awake_hours");
    in_zone("UTC");
    site.await_state("api", "Sleeping");
    assert!(site.get(&app, "/").was_held());
}

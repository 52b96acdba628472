//! These tests cover the dashboard, in a real browser.

mod pages;
mod service_page;

use std::path::Path;

use rouse_testkit::process::{self, Signal, program};
use rouse_testkit::{Site, eventually};
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::{site, warm};

/// Opens a page from this machine, without the token.
pub fn open(chromium: &Path, site: &Site, page: &str) -> Browser {
    Browser::open(chromium, site, &format!("http://{}/#{page}", site.admin_listen))
}

/// Returns the cells of a service's row in the list of services.
fn row_of(browser: &mut Browser, name: &str) -> Value {
    let link = format!("#services a[href='#/services/{name}']");
    browser.evaluate(&format!(
        "[...document.querySelector({link:?}).closest('tr').cells].map((cell) => cell.textContent)"
    ))
}

#[test]
fn a_service_is_seen_to_wake_and_is_stopped_and_resumed_with_the_keyboard_and_the_token() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = crate::cold("", "");
    let mut browser = open(&chromium, &site, "/");
    browser.await_text("tbody", "test/apiSleeping");
    browser.evaluate("window.isSamePage = true");
    site.get(&app, "/print?text=greetings");
    browser.await_text("tbody", "test/apiRunning");

    browser.choose("test/api");
    for text in [
        "GET /print200",
        "Waking: it has requests",
        "greetings",
        &format!("http://{}:", app.host()),
    ] {
        browser.await_text("main", text);
    }

    browser.choose("Stop");
    eventually("it asks for the token", || {
        browser.evaluate("document.querySelector('dialog').open") == true
    });
    assert_eq!(site.status("api")["state"], "Running");
    let complaint = "document.querySelector('dialog[open] .bad').checkVisibility()";
    assert_eq!(browser.evaluate(complaint), false);
    browser.write("wrong");
    browser.choose("Continue");
    eventually("it says that the token is wrong", || browser.evaluate(complaint) == true);
    browser.write(site.rouse("dashboard").trim());
    browser.choose("Continue");
    browser.await_text("[role=status]", "Stopped");
    site.get(&app, "/").assert_refusal(503, "stopped");
    browser.choose("Resume");
    browser.await_text("[role=status]", "Sleeping");
    browser.choose("Wake");
    browser.await_text("[role=status]", "Running");
    assert_eq!((browser.evaluate("isSamePage"), browser.complaints), (true.into(), vec![]));
}

#[test]
fn markup_in_a_path_or_a_log_line_stays_text_and_a_phone_does_not_scroll_sideways() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = warm("", "");
    let path = format!("/<i>&lt;b&gt;'%3Ci%3E{}", "long".repeat(40));
    site.get(&app, "/print?text=%3Cimg%20src=x%20onerror=alert(1)%3E");
    assert_eq!(site.get(&app, &path).status, 200);
    let mut browser = Browser::open(&chromium, &site, site.rouse("dashboard").trim());
    browser.call(
        "Emulation.setDeviceMetricsOverride",
        json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false }),
    );
    let fits = "document.documentElement.scrollWidth <= 360";
    browser.await_text("tbody", "test/api");
    assert_eq!(browser.evaluate(&format!("[location.hash, {fits}]")), json!(["#/", true]));
    let reason = site.status("api")["reason"].take();
    assert!(
        browser
            .evaluate("document.body.innerText")
            .as_str()
            .unwrap()
            .contains(&reason.as_str().unwrap()[..8])
    );
    for page in ["Stacks", "Routes", "Ports", "Instances", "Capacity", "Services"] {
        browser.choose(page);
        browser.await_text("nav [aria-current]", page);
        assert_eq!(browser.evaluate(fits), true, "{page}");
    }

    browser.choose("test/api");
    browser.await_text("main", &path);
    browser.await_text("pre", "<img src=x onerror=alert(1)>");
    assert_eq!(
        browser.evaluate(&format!("[document.querySelector('main img, main i, main b'), {fits}]")),
        json!([null, true])
    );
    assert_eq!(
        browser.evaluate(
            "performance.getEntriesByType('resource').every(it => it.name.startsWith(origin))"
        ),
        true
    );

    let background = "getComputedStyle(document.documentElement).backgroundColor";
    let light = browser.evaluate(background);
    browser.choose("Theme");
    assert_ne!(browser.evaluate(background), light);
    assert_eq!(browser.complaints, [""; 0]);
}

#[test]
fn a_services_page_and_every_answer_about_it_say_which_limit_has_refused_how_many() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = warm("", "max_concurrency = 1");
    app.set("busy");
    let mut busy = site.begin(&app, "/?while=busy");
    eventually("its slot is taken", || site.status("api")["requests_in_flight"] == 1);
    for _ in 0..3 {
        site.get(&app, "/").assert_refusal(429, "service_busy");
    }
    app.clear("busy");
    assert_eq!(busy.response().status, 200);

    let mut browser = open(&chromium, &site, "/");
    browser.await_text("[data-key=Problems]", "test/api3 refused with service_busy");
    browser.choose("test/api");
    browser.await_text("main", "3service_busy");
    browser.await_text("main", "max_concurrency or queue_depth");
    for command in ["explain", "wake"] {
        let answer = site.rouse(&format!("{command} api --output json"));
        assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["refusals"][0]["count"], 3);
    }
}

#[test]
fn thousands_of_services_are_paged_and_searched_and_a_lost_controller_is_reported() {
    let Some(chromium) = program("chromium") else { return };
    let site = site();
    let services: String = (0..2000)
        .map(|number| {
            format!(
                "s{number:04} = {{ command = [\"true\"], suspended = true, serverless = {{}} }}\n"
            )
        })
        .collect();
    site.configure(&format!("[limits]\nmax_services = 2000\n[services]\n{services}"));
    let up = site.up();
    let mut browser = open(&chromium, &site, "/?page=38");
    browser.await_text("main", "Page 38 of 40");
    assert_eq!(browser.evaluate("document.querySelectorAll('tbody tr').length"), 50);
    let next = browser.place_of("a[href$='page=39']");
    assert!(browser.evaluate("scrollY").as_f64() > Some(0.0));
    browser.click(next);
    browser.await_text("main", "Page 39 of 40");
    assert_eq!(browser.evaluate("scrollY"), 0);

    // Whoever has scrolled down sees the notice too.
    browser.evaluate("scrollTo(0, 1000)");
    let controller = up.child("controller").unwrap();
    process::signal(controller, Signal::STOP);
    browser.await_text("#trouble", "No news from the controller (it does not answer)");
    let top = browser.evaluate("document.querySelector('#trouble').getBoundingClientRect().top");
    process::signal(controller, Signal::CONT);
    assert!((0.0..100.0).contains(&top.as_f64().unwrap()), "{top}");

    let url = format!("http://S1234.test.localhost:{}/a/page?query", site.listen.port());
    browser.press("/", 191, "/");
    browser.write(&url);
    browser.await_text("tbody tr:only-child", "test/s1234Stopped");
    assert_eq!(row_of(&mut browser, "test/s1234")[4], "");

    up.stop();
    browser.await_text("#trouble", "No news from the controller (Failed to fetch)");
    let _up = site.up();
    eventually("it has caught up", || {
        browser.evaluate("document.querySelector('#trouble').hidden") == true
    });
    assert_eq!(browser.evaluate("document.activeElement.value"), url);
}

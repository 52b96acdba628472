//! These tests cover one service's page: its buttons, its wakes, its failures and its logs.

use rouse_testkit::eventually;
use rouse_testkit::process::program;
use serde_json::json;

use super::open;
use crate::browser::Browser;
use crate::{cold, site, warm};

/// Returns the seconds that the first of the recent wakes shows in a column, or 0 if that is less than one.
fn seconds_in(browser: &mut Browser, column: &str) -> f64 {
    let cell = format!(
        "((card) => card.querySelector('tbody tr').cells[[...card.querySelectorAll('th')]
            .findIndex((head) => head.textContent === {column:?})].textContent)
         (document.querySelector('[data-key=\"Recent wakes\"]'))"
    );
    let shown = browser.evaluate(&cell);
    shown.as_str().and_then(|text| text.split_once(" s")?.0.parse().ok()).unwrap_or(0.0)
}

#[test]
fn a_wake_from_the_page_shows_its_time_in_the_queue_and_a_start_that_hangs_its_time_starting() {
    let Some(chromium) = program("chromium") else { return };
    let site = site();
    let [slow, api] = ["slow", "api"].map(|name| site.app(name));
    site.configure(&format!(
        "limits.max_starts = 1\n{}{}",
        slow.service("", ""),
        api.service("", "")
    ));
    let _up = site.up();
    for app in [&slow, &api] {
        site.put_to_sleep(&app.name);
    }
    for app in [&slow, &api] {
        app.set("hold");
    }
    let _waiting = site.begin(&slow, "/");
    slow.await_count("start", 2);

    let mut browser = Browser::open(&chromium, &site, site.rouse("dashboard").trim());
    browser.choose("test/api");
    browser.await_text("[role=status]", "Sleeping");
    browser.choose("Wake");
    eventually("it has been queued for a second", || seconds_in(&mut browser, "Queued") >= 1.0);
    slow.clear("hold");
    eventually("it has been starting for a second", || seconds_in(&mut browser, "Starting") >= 1.0);
    browser.await_text("main", "s, so far");
    api.clear("hold");
    browser.await_text("[role=status]", "Running");
    let [queued, launching, starting, total] =
        ["Queued", "Launching", "Starting", "Total"].map(|column| seconds_in(&mut browser, column));
    assert!(
        queued >= 1.0 && starting >= 1.0 && total >= 2.0,
        "{queued} {launching} {starting} {total}"
    );
}

#[test]
fn a_double_click_on_stop_only_stops_and_a_suspended_service_says_why_it_cannot_be_resumed() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = cold("", "");
    let mut browser = Browser::open(&chromium, &site, site.rouse("dashboard").trim());
    browser.choose("test/api");
    browser.await_text("[role=status]", "Sleeping");
    // The second click comes after the page has shown the effect of the first.
    let place = browser.place_of("[data-post$=stop]");
    browser.click(place);
    browser.await_text("[role=status]", "Stopped");
    browser.click(place);
    browser.choose("Resume");
    browser.await_text("main", "Told to resume");
    let events = site.api("services/test/api/activity")["events"].to_string();
    assert_eq!(
        ["stop", "resume"].map(|word| events.matches(&format!("Told to {word}")).count()),
        [1, 1]
    );

    site.configure(&app.service("suspended = true", ""));
    browser.await_text("main", "It cannot be resumed from here: its settings say suspended = true");
    assert_eq!(
        browser.evaluate("document.querySelector('[data-post$=resume]').ariaDisabled"),
        "true"
    );
}

#[test]
fn a_failure_says_when_it_was_and_leaves_the_top_when_it_is_over_and_old_events_have_dates() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = cold("", "");
    app.set("fail");
    site.get(&app, "/").assert_refusal(503, "start_failed");
    let mut browser = open(&chromium, &site, "/");
    browser.await_text("[data-key=Problems]", "test/apiExited with status 3 while starting.");
    browser.go("/services/test/api");
    browser.await_text("main > .card", "FailureIt exited with status 3 while starting.This was ");

    app.clear("fail");
    site.rouse("wake api");
    browser.await_text("[data-key='Earlier failure']", " s ago. It has started well since.");
    assert_eq!(
        browser.evaluate("document.querySelector('[data-key=Failure], main p.bad')"),
        json!(null)
    );
    site.rouse("sleep api");
    let status = site.rouse("status api");
    assert!(
        status.contains("while starting\n  | cannot reach the database \nThat was "),
        "{status}"
    );
    assert!(status.contains(" s ago.\nIt has started well since."), "{status}");
    assert!(!site.rouse("status").contains("Last failure"));

    let day =
        browser.evaluate("new Date().toLocaleDateString([], { month: 'short', day: 'numeric' })");
    browser.evaluate(
        "Date = class extends Date { constructor(at = Date.now() + 2 * 86400e3) { super(at); } }",
    );
    browser.await_text("[data-key=Events] tbody", &format!("{}, ", day.as_str().unwrap()));
}

#[test]
fn a_log_has_no_colour_codes_and_stands_still_while_it_is_scrolled_up_or_selected() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = warm("", "");
    let print = |text: &str| site.get(&app, &format!("/print?times=150&text={text}"));
    print("%1B%5B1;31mred%1B%5B0m%20%1B%5D0;title%07first");
    let mut browser = open(&chromium, &site, "/services/test/api");
    browser.await_text("#logs pre", "red first\nred first\n");

    let log = "document.querySelector('#logs .log')";
    let select = format!(
        "((text) => getSelection().setBaseAndExtent(text, 0, text, 6))({log}.firstChild.firstChild)"
    );
    let scroll_up = (format!("{log}.scrollTop = -500"), format!("{log}.scrollTop = 0"));
    for (word, (hold, release)) in
        [("second", scroll_up), ("third", (select, "getSelection().empty()".into()))]
    {
        browser.evaluate(&hold);
        let view = format!("[{log}.textContent, {log}.scrollTop, String(getSelection())]");
        let before = browser.evaluate(&view);
        print(word);
        // A card that appears above moves the log's place among the page's parts.
        site.get(&app, &format!("/exit?{word}"));
        site.get(&app, &format!("/after-{word}"));
        browser.await_text("main", &format!("GET /after-{word}"));
        assert_eq!(browser.evaluate(&view), before);
        browser.evaluate(&release);
        browser.await_text("#logs pre", word);
    }
}

//! These tests cover what makes sleep cheaper or less noticeable: monitors, the waiting page,
//! freezing, prewarming.

use rouse_testkit::http::{Response, head};
use rouse_testkit::process::{self, Signal, is_alive, program};
use rouse_testkit::{App, Site, eventually};

use crate::browser::Browser;
use crate::{cold, site, under_load, warm};

on_both_engines!(
    a_monitor_gets_its_answer_while_the_service_sleeps_and_neither_wakes_it_nor_keeps_it_awake,
    a_rule_needs_all_its_conditions_and_a_stopped_service_does_not_look_well,
    a_navigation_gets_the_waiting_page_and_wakes_the_service_while_api_calls_are_held,
);

const NAVIGATION: &str = "Accept: text/html,*/*\r\n";

fn get_with(site: &Site, app: &App, target: &str, headers: &str) -> Response {
    site.connect().send(head("GET", &app.host(), target, headers)).response()
}

fn a_monitor_gets_its_answer_while_the_service_sleeps_and_neither_wakes_it_nor_keeps_it_awake() {
    let (site, app, _up) =
        cold("", "idle_seconds = 2\nmonitors = [{ path = \"/ping\", body = \"zzz\" }]");
    assert_eq!((site.get(&app, "/ping?x=1").text(), app.count("start")), ("zzz".into(), 1));
    let monitor = || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        site.get(&app, "/ping")
    };
    let answers = under_load(1, monitor, || {
        assert!(site.get(&app, "/ordinary").was_held());
        site.await_state("api", "Sleeping");
        let asleep = site.metric("rouse_requests_total", &["200"]);
        eventually("the monitor has been again", || {
            site.metric("rouse_requests_total", &["200"]) > asleep + 5.0
        });
    });
    let is_set = |response: &Response| response.header("x-rouse-reason") == Some("asleep");
    assert!(
        answers.iter().all(|response| response.status == 200) && is_set(answers.last().unwrap())
    );
    assert_eq!(
        answers.iter().filter(|response| !is_set(response)).count() + 1,
        app.count("request")
    );
    assert!(app.count("request") > 1 && app.count("start") == 2);
    assert_eq!(site.metric("rouse_refusals_total", &[]), 0.0);
}

fn a_rule_needs_all_its_conditions_and_a_stopped_service_does_not_look_well() {
    let rules = r#"monitors = [
        { user_agent = "uptimerobot", status = 204 },
        { path = "/.well-known/*", header = "X-Probe", header_value = "1", status = 404, content_type = "application/json", body = "{}" },
    ]"#;
    let (site, app, _up) = cold("", rules);
    let robot = "User-Agent: Mozilla/5.0 (compatible; UptimeRobot/2.0)\r\n";
    assert_eq!(get_with(&site, &app, "/", robot).status, 204);
    let probe = get_with(&site, &app, "/.well-known/x", "x-probe: 1\r\n");
    assert_eq!(
        (probe.status, probe.header("content-type"), probe.text()),
        (404, Some("application/json"), "{}".into())
    );
    for (target, headers) in
        [("/.well-known/x", "X-Probe: 2\r\n"), ("/.well-known/x", ""), ("/other", "X-Probe: 1\r\n")]
    {
        assert!(get_with(&site, &app, target, headers).was_held());
        site.put_to_sleep("api");
    }
    site.rouse("stop api");
    get_with(&site, &app, "/", robot).assert_refusal(503, "stopped");
}

fn a_navigation_gets_the_waiting_page_and_wakes_the_service_while_api_calls_are_held() {
    let site = site();
    let app = site.app("api");
    site.write("wait.html", "\u{feff}<h1>Un moment…</h1>");
    site.configure(&app.service("", "waiting_page = \"wait.html\""));
    let _up = site.up();
    site.put_to_sleep("api");
    app.set("hold");

    let page = get_with(&site, &app, "/page", NAVIGATION);
    assert_eq!(
        (page.status, page.header("x-rouse-reason"), page.header("cache-control")),
        (503, Some("waking"), Some("no-store"))
    );
    assert!(page.text().starts_with("<h1>Un moment…</h1>"));
    app.await_count("start", 2);

    let calls = [
        head("GET", &app.host(), "/api", "Accept: */*\r\n"),
        head("GET", &app.host(), "/api", &format!("{NAVIGATION}Sec-Fetch-Mode: cors\r\n")),
        head("POST", &app.host(), "/api", &format!("{NAVIGATION}Content-Length: 0\r\n")),
    ];
    let mut clients = calls.map(|call| {
        let mut client = site.connect();
        client.send(call);
        client
    });
    site.await_held(3);
    // By the time that another navigation has had its page, theirs would have come too.
    assert_eq!(get_with(&site, &app, "/page", NAVIGATION).status, 503);
    app.clear("hold");
    assert!(clients.iter_mut().all(|client| client.response().status == 200));
    assert_eq!(get_with(&site, &app, "/page", NAVIGATION).status, 200);
    assert_eq!(app.paths(), ["/api", "/api", "/api", "/page"]);
}

#[test]
fn in_a_browser_the_waiting_page_loads_the_real_one_once_the_service_is_ready() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = cold("", "waiting_page = true");
    app.set("hold");
    let _browser = Browser::open(
        &chromium,
        &site,
        &format!("http://{}:{}/page?once", app.host(), site.listen.port()),
    );

    eventually("the page is shown", || site.metric("rouse_requests_total", &["503"]) == 1.0);
    site.await_held(1);
    app.clear("hold");
    app.await_count("whole", 1);
    assert_eq!(
        app.paths().iter().filter(|path| path.starts_with("/page")).collect::<Vec<_>>(),
        ["/page?once"]
    );
    assert_eq!(["503", "204"].map(|code| site.metric("rouse_requests_total", &[code])), [1.0, 1.0]);
}

#[test]
fn every_browser_gets_the_waiting_page_however_many_come_to_a_sleeping_service() {
    let (site, app, _up) = cold("", "waiting_page = true");
    app.set("hold");
    let mut browsers = [(); 40].map(|()| site.connect());
    for browser in &mut browsers {
        browser.send(head("GET", &app.host(), "/", NAVIGATION));
    }
    for page in browsers.map(|mut browser| browser.response()) {
        assert_eq!((page.status, page.header("x-rouse-reason")), (503, Some("waking")));
        assert!(page.text().contains("Waking up"));
    }
}

#[test]
fn a_browser_lands_on_the_application_once_a_start_that_failed_is_mended() {
    let Some(chromium) = program("chromium") else { return };
    let (site, app, _up) = cold("", "waiting_page = true");
    app.set("fail");
    site.get(&app, "/").assert_refusal(503, "start_failed");
    let url = format!("http://{}:{}/page", app.host(), site.listen.port());
    let mut browser = Browser::open(&chromium, &site, &url);
    browser.await_text("h1", "Waking up");
    app.await_count("start", app.count("start") + 1);
    app.clear("fail");
    browser.await_text("body", "sha256");
}

fn await_frozen(pid: i32) {
    eventually("it is frozen", || process::state(pid) == Some('T'));
}

#[test]
fn an_idle_instance_is_frozen_resumes_for_a_request_and_is_still_stopped_gently() {
    let (site, app, _up) = warm("", "freeze_seconds = 0.2\nmonitors = [{ path = \"/ping\" }]");
    let pid = app.pids()[0];
    for _ in 0..3 {
        await_frozen(pid);
        assert_eq!(site.get(&app, "/ping").header("x-rouse-reason"), Some("asleep"));
        assert_eq!(site.metric("rouse_instances", &["frozen"]), 1.0);
        // Longer than the pause takes to come.
        assert_eq!(site.get(&app, "/?sleep=0.7").pid(), pid);
    }
    await_frozen(pid);
    site.rouse("sleep api");
    assert!(!is_alive(pid) && app.count("term") == 1);
}

#[test]
fn a_frozen_instance_is_not_taken_for_sick_and_outlasts_its_controller() {
    let (site, app, up) = warm("healthcheck = \"/healthz\"", "freeze_seconds = 0.2");
    let pid = app.pids()[0];
    await_frozen(pid);
    // Long enough for three health checks to have timed out.
    std::thread::sleep(std::time::Duration::from_secs(24));
    process::signal(up.child("controller").unwrap(), Signal::KILL);
    assert_eq!(site.get(&app, "/").pid(), pid);
    await_frozen(pid);
}

//! These tests open every page of the dashboard, on every platform and through a gateway that is not the owner.

use rouse_testkit::process::{self, Signal, program};
use rouse_testkit::{eventually, http};
use serde_json::{Value, json};

use super::{open, row_of};
use crate::browser::Browser;
use crate::kubernetes::installed::{Release, http_port};
use crate::stacks::port_of;
use crate::{Platform, cold};

on_every_platform!(each_page_shows_a_stack_with_a_canary_and_its_history_outlasts_the_gateway);

fn each_page_shows_a_stack_with_a_canary_and_its_history_outlasts_the_gateway(platform: &Platform) {
    let Some(chromium) = program("chromium") else { return };
    let site = platform.site();
    let [web, next, cache] = ["web", "next", "cache"].map(|name| site.app(name));
    site.configure(
        &[
            web.service("size = \"small\"\ndepends_on = [\"cache\"]", ""),
            next.service("size = \"small\"\nfallback = \"web\"", ""),
            cache.service("size = \"small\"\nprotocol = \"tcp\"\nenv.RAW = \"1\"", ""),
            "[[routes]]\nhosts = [\"shop.example.com\"]\nservices = { web = 3, next = 1 }\n".into(),
        ]
        .concat(),
    );
    let up = site.up();
    for name in ["web", "next", "cache"] {
        site.put_to_sleep(name);
    }
    let mut browser = open(&chromium, &site, "/");
    browser
        .await_text(".headlines", "Asleep now3 of 3That frees 462 MiB of memory and 0.36 cores.");
    browser.await_text(".headlines", "Services have slept for");
    browser.await_text(".headlines", "Needs attentionNothing");
    browser.await_text("#services", "test/cacheTCPSleeping");

    site.get(&web, "/print?text=greetings");
    browser.choose("Stacks");
    browser.await_text("main", "test/web0 of 2 asleep");
    browser.await_text("tbody", "test/webRunningHTTPtest/cache");

    browser.choose("Routes");
    browser.await_text("tbody", "25%test/nextSleepingfalls back on test/web75%test/webRunning");
    assert_eq!(browser.evaluate("document.querySelectorAll('tbody tr').length"), 3);

    browser.choose("Ports");
    let port = port_of(&site, "cache").port();
    browser.await_text("tbody", "test/cacheRunningTCP");
    browser.await_text("tbody", &format!(":{port}"));

    browser.choose("Instances");
    let instance = site.status("web")["instances"][0].take();
    let (title, place) = match platform {
        Platform::Local => ("Processes", format!("process {}", instance["pid"])),
        Platform::Docker(_) => {
            ("Containers", format!("container {}", text(&instance["container"])))
        }
        Platform::Kubernetes(_) => ("Pods", format!("pod {}", text(&instance["placement"]["pod"]))),
    };
    browser.await_text("h1", title);
    browser.await_text("tbody", &place);

    browser.choose("Capacity");
    browser.await_text("main", "test/web10.12154 MiB");

    browser.go("/services/test/web");
    for shown in
        ["GET /print200", "Waking: it has requests", "greetings", "Its latest wake", &place]
    {
        browser.await_text("main", shown);
    }
    assert_eq!(browser.complaints, [""; 0]);

    let before = site.api("overview");
    up.stop();
    let _up = site.up();
    browser.call("Page.reload", json!({}));
    for shown in ["GET /print200", "Waking: it has requests", "Its latest wake"] {
        browser.await_text("main", shown);
    }
    let after = site.api("overview");
    assert_eq!(after["since"], before["since"]);
    assert!(after["saved_seconds"].as_f64() >= before["saved_seconds"].as_f64());
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn the_history_outlasts_a_controller_that_is_killed() {
    let (site, app, up) = cold("", "");
    site.get(&app, "/remembered");
    eventually("it is stored", || site.read(".rouse/history.json").contains("/remembered"));
    let before = site.api("services/test/api/activity");
    let controller = up.child("controller").unwrap();
    process::signal(controller, Signal::KILL);
    eventually("it has gone", || process::has_ended(controller));
    site.await_state("api", "Running");
    let after = site.api("services/test/api/activity");
    for part in ["wakes", "events", "requests", "saved_seconds"] {
        assert_eq!(after[part], before[part], "{part}");
    }
}

#[test]
fn on_kubernetes_a_gateway_that_is_not_the_owner_serves_each_page_and_later_inherits_the_history() {
    let Some(chromium) = program("chromium") else { return };
    let Some(release) = Release::uninstalled(false) else { return };
    let token = "t".repeat(32);
    release
        .installation()
        .kubectl(&format!("create secret generic admin --from-literal token={token}"));
    release
        .helm("install", json!({ "replicaCount": 2, "adminTokenSecret": "admin", "ceilings": {} }));
    let [web, worker] = ["web", "worker"].map(|name| {
        let mut workload = release.deployment(name, 0);
        workload.manifest["metadata"]["annotations"] = json!({ "rouse/group": "site" });
        workload
    });
    web.cluster().create(&worker.manifest);
    web.create_with_service(http_port());
    web.kubectl("annotate", "rouse/hosts=shop.example.com");

    let admin_address = |pod: &Value| format!("{}:9083", text(&pod["status"]["podIP"]));
    let is_owner = |pod: &Value| {
        let metrics = http::get(admin_address(pod).parse().unwrap(), "/metrics");
        metrics.is_some_and(|metrics| metrics.text().contains("\nrouse_owner 1\n"))
    };
    let (owners, others): (Vec<_>, Vec<_>) = release.gateways().into_iter().partition(is_owner);
    let ([owner], [other]) = (&owners[..], &others[..]) else { panic!("{owners:?} {others:?}") };
    let url = format!("http://{}/#token=wrong", admin_address(other));
    let mut browser = Browser::open(&chromium, &release.site, &url);
    browser.await_text("main", "That is not the admin token.");
    browser.choose("Enter the token");
    browser.write(&token);
    browser.choose("Continue");

    let (id, namespace) = (web.id(), web.namespace());
    browser.await_text("#services", &format!("{id}Sleeping"));
    // It has never run, so it has saved nothing.
    assert_eq!(row_of(&mut browser, &id)[4], "");
    for (page, shown) in [
        ("Stacks", format!("{namespace}/site2 of 2 asleep")),
        ("Routes", format!("http://shop.example.com:8082/{id}Sleeping")),
        ("Ports", format!("{id}SleepingHTTP")),
        ("Instances", format!("{id}Sleeping{namespace}/deployment/web")),
        ("Capacity", "Cores".into()),
    ] {
        browser.choose(page);
        browser.await_text("main", &shown);
    }
    browser.go(&format!("/services/{id}"));
    browser.await_text("[role=status]", "Sleeping");
    browser.choose("Wake");
    browser.await_text("[role=status]", "Running");
    browser.await_text("main", &format!("pod {}", text(&web.pods()[0]["metadata"]["name"])));

    release
        .installation()
        .kubectl(&format!("delete pod {} --wait=false", text(&owner["metadata"]["name"])));
    eventually("another gateway is the owner", || {
        let gateways = release.gateways();
        let mut others =
            gateways.iter().filter(|pod| pod["metadata"]["uid"] != owner["metadata"]["uid"]);
        others.any(|pod| pod["status"]["podIP"].is_string() && is_owner(pod))
    });
    browser.call("Page.reload", json!({}));
    browser.await_text("main", "Told to wake");
    assert_eq!(browser.complaints, [""; 0]);
}

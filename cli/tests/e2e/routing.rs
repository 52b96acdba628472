//! These tests cover which service, and which of its instances, a request reaches.

use std::collections::HashSet;

use rouse_testkit::http::head;

use crate::{site, warm};

on_both_engines!(
    the_longest_prefix_and_the_most_specific_host_win_and_the_path_is_passed_on_whole,
    a_header_or_a_cookie_keeps_a_caller_on_one_instance_and_callers_are_spread,
);

fn the_longest_prefix_and_the_most_specific_host_win_and_the_path_is_passed_on_whole() {
    let site = site();
    let [web, api, preview] = ["web", "api", "preview"].map(|name| site.app(name));
    site.configure(
        &[
            web.service("hosts = [\"shop.test\"]", ""),
            api.service("hosts = [\"shop.test\", \"*.Preview.test\", \"api.test\"]\npath_prefix = \"/api/\"", ""),
            preview.service("hosts = [\"*.preview.test\"]", ""),
        ]
        .concat(),
    );
    let _up = site.up();
    assert!(site.read("stdout").contains(&format!("http://shop.test:{}/api/", site.listen.port())));
    let ask = |host, target| site.connect().send(head("GET", host, target, "")).response();
    let cases = [
        ("shop.test", "/", &web),
        ("shop.test", "/apiary", &web),
        ("shop.test", "/?next=/api/", &web),
        ("shop.test", "/api", &api),
        ("shop.test", "/api?x=1", &api),
        ("SHOP.test:80", "/api/v1", &api),
        ("pr-7.preview.test", "/", &preview),
        ("a.b.preview.test", "/api/", &api),
        ("api.test.localhost", "/anything", &api),
    ];
    for (host, target, app) in cases {
        let response = ask(host, target);
        assert_eq!(
            (response.pid(), response.json()["path"].as_str()),
            (app.pids()[0], Some(target)),
            "{host}{target}"
        );
    }
    assert_eq!(ask("shop.test", "http://shop.test/api/x").pid(), api.pids()[0]);
    ask("preview.test", "/").assert_refusal(404, "unknown_host");
    ask("api.test", "/").assert_refusal(404, "unknown_host");
}

fn a_header_or_a_cookie_keeps_a_caller_on_one_instance_and_callers_are_spread() {
    type Headers = fn(u32, u32) -> String;
    let kinds: [(&str, Headers); 2] = [
        ("header = \"X-User\"", |user, _| format!("x-user: {user}\r\n")),
        ("cookie = \"sid\"", |user, visit| {
            format!("Cookie: sid2={visit}; sid={user}; z={visit}\r\n")
        }),
    ];
    for (affinity, headers) in kinds {
        let (site, app, _up) =
            warm("", &format!("min_replicas = 3\nmax_replicas = 3\naffinity = {{ {affinity} }}"));
        site.await_ready("api", 3);
        let pid = |headers: &str| {
            site.connect().send(head("GET", &app.host(), "/", headers)).response().pid()
        };
        assert_eq!((0..80).map(|_| pid("")).collect::<HashSet<_>>().len(), 3);
        let homes = (0..60).map(|user| {
            let seen: HashSet<i32> = (0..4).map(|visit| pid(&headers(user, visit))).collect();
            assert_eq!(seen.len(), 1);
            seen
        });
        assert_eq!(homes.flatten().collect::<HashSet<_>>().len(), 3);
    }
}

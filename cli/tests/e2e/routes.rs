//! These tests cover `[[routes]]`: weights, conditions, prefixes, and what `rouse explain` says of them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use rouse_testkit::http::{Connection, Response, head};
use rouse_testkit::process::Running;
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use crate::{Platform, site, under_load};

on_every_platform!(
    a_header_reaches_the_canary_and_a_changed_weight_moves_the_rest_while_the_idle_side_of_a_group_sleeps
);

pub const HOST: &str = "shop.test";

pub fn ask(site: &Site, method: &str, target: &str, headers: &str) -> Response {
    site.connect().send(head(method, HOST, target, headers)).response()
}

/// Says whether one of the application's instances gave the response.
#[track_caller]
pub fn is_from(response: &Response, app: &App) -> bool {
    app.pids().contains(&response.pid())
}

fn route(keys: &str) -> String {
    format!("[[routes]]\nhosts = [{HOST:?}]\n{keys}\n")
}

fn split(web: u32, next: u32) -> String {
    route(&format!("services = {{ web = {web}, next = {next} }}"))
}

/// This is a gateway with the services `web` and `next`.
struct Shop {
    _up: Running,
    site: Site,
    web: App,
    next: App,
    services: String,
}

impl Shop {
    fn start(site: Site, serverless: &str, routes: &str) -> Self {
        Self::start_with(site, "", serverless, routes)
    }

    fn start_with(site: Site, keys: &str, serverless: &str, routes: &str) -> Self {
        let [web, next] = ["web", "next"].map(|name| site.app(name));
        let services = web.service(keys, serverless) + &next.service(keys, serverless);
        site.configure(&format!("{services}{routes}"));
        Self { _up: site.up(), site, web, next, services }
    }

    fn reroute(&self, routes: &str) {
        self.site.configure(&format!("{}{routes}", self.services));
    }

    /// Changes the routes, and waits until the proxy has them, which it shows by a route that is new each time.
    fn reroute_and_wait(&self, routes: &str) {
        let marker = format!("m{}.test", fastrand::u64(..));
        self.reroute(&format!("{routes}[[routes]]\nhosts = [{marker:?}]\nservices.web = 1\n"));
        let probe = || self.site.connect().send(head("GET", &marker, "/healthz", "")).response();
        eventually("the routes are in force", || probe().status == 200);
    }
}

/// Has four clients send requests for as long as `meanwhile` runs, which is told how many have been answered. Returns the
/// process that gave each answer.
fn pids_under_load(site: &Site, meanwhile: impl FnOnce(&dyn Fn() -> usize)) -> Vec<i32> {
    let answered = AtomicUsize::new(0);
    let burst = || {
        let mut client = site.connect();
        let pids = [(); 50].map(|()| client.send(head("GET", HOST, "/", "")).response().pid());
        answered.fetch_add(pids.len(), Ordering::Relaxed);
        pids
    };
    under_load(4, burst, || meanwhile(&|| answered.load(Ordering::Relaxed))).concat()
}

#[test]
fn ten_thousand_requests_are_split_within_a_point_through_changes_of_weights_and_the_side_at_zero_sleeps()
 {
    let shop = Shop::start(site(), "idle_seconds = 1\nprobation_seconds = 1", &split(90, 10));
    let Shop { site, web, next, .. } = &shop;
    // Each of these is the same split, so the count goes on while the route is replaced again and again.
    let pids = pids_under_load(site, |answered| {
        for step in 1..=10 {
            eventually("a thousand more are answered", || answered() >= step as usize * 1000);
            shop.reroute(&split(9 * step, step));
        }
    });
    let canaries = next.pids();
    let share = pids.iter().filter(|pid| canaries.contains(pid)).count() as f64 / pids.len() as f64;
    assert!(pids.len() >= 10_000 && (share - 0.1).abs() < 0.01, "{share} of {}", pids.len());

    let (served, served_by_next) = (web.count("request"), next.count("request"));
    pids_under_load(site, |_| {
        shop.reroute(&split(50, 50));
        eventually("the canary gains", || {
            next.count("request") - served_by_next > (web.count("request") - served) / 2 + 50
        });
        shop.reroute(&split(0, 100));
        site.await_state("web", "Sleeping");
        assert_eq!(site.status("next")["state"], "Running");
    });
    assert_eq!(
        (site.metric("rouse_refusals_total", &[]), web.requests_after_sigterm()),
        (0.0, vec![])
    );
}

#[test]
fn no_request_fails_while_a_host_moves_between_services_and_forms_or_to_a_service_that_is_new() {
    let site = site();
    let apps = ["a", "m", "z"].map(|name| site.app(name));
    let own = format!("hosts = [{HOST:?}]");
    let file = |count: usize, owner: &str, routes: &str| {
        let service = |app: &App| app.service(if app.name == owner { &own } else { "" }, "");
        // These lie between the others, so that a change is many snapshots long.
        let padding = (0..200).map(|number| {
            format!("[services.n{number}]\ncommand = [\"true\"]\nsuspended = true\nhosts = [\"n{number}.{owner}{}.test\"]\nserverless = {{}}\n", routes.len())
        });
        site.configure(
            &apps[..count]
                .iter()
                .map(service)
                .chain(padding)
                .chain([routes.into()])
                .collect::<String>(),
        );
    };
    file(2, "a", "");
    let _up = site.up();
    pids_under_load(&site, |_| {
        let steps = [
            (3, "x", route("services.z = 1"), 2),
            (3, "a", String::new(), 0),
            (3, "z", String::new(), 2),
            (3, "x", route("services = { a = 0, m = 1 }"), 1),
            (1, "a", String::new(), 0),
        ];
        for (count, owner, routes, answering) in steps {
            file(count, owner, &routes);
            eventually("the host has moved", || {
                is_from(&ask(&site, "GET", "/", ""), &apps[answering])
            });
        }
    });
}

fn a_header_reaches_the_canary_and_a_changed_weight_moves_the_rest_while_the_idle_side_of_a_group_sleeps(
    platform: &Platform,
) {
    let canary = route(
        "path_prefix = \"/api\"\nstrip_prefix = true\nheaders = { X-Canary = \"1\" }\nservices.next = 1",
    );
    let shop = Shop::start_with(
        platform.site(),
        "group = \"shop\"",
        "idle_seconds = 1\nprobation_seconds = 1",
        &(split(1, 0) + &canary),
    );
    let Shop { site, web, next, .. } = &shop;
    assert!(is_from(&ask(site, "GET", "/api/x", ""), web));
    let response = ask(site, "GET", "/api/x", "X-Canary: 1\r\n");
    assert!(is_from(&response, next) && response.json()["path"] == "/x");

    pids_under_load(site, |_| {
        shop.reroute(&split(0, 1));
        site.await_state("web", "Sleeping");
    });
    assert!(is_from(&ask(site, "GET", "/api/x", ""), next));
}

#[test]
fn a_request_that_is_held_for_a_canary_goes_to_the_side_that_remains_when_the_canary_is_removed() {
    let site = site();
    let [web, next] = ["web", "next"].map(|name| site.app(name));
    next.set("hold");
    let canary = route("path_prefix = \"/api\"\nstrip_prefix = true\nservices.next = 1");
    site.configure(&(web.service("", "") + &next.service("", "") + &canary));
    let _up = site.up();
    let mut client = site.connect();
    client.send(head("POST", HOST, "/api/order?a=1", "Content-Length: 2\r\n") + "hi");
    site.await_held(1);

    site.configure(&web.service(&format!("hosts = [{HOST:?}]"), ""));
    let response = client.response();
    let seen = response.json();
    assert!(is_from(&response, &web) && seen["headers"]["x-forwarded-prefix"].is_null());
    assert_eq!(
        (&seen["path"], &web.events("whole")[0]["length"]),
        (&json!("/api/order?a=1"), &json!(2))
    );
}

#[test]
fn each_side_scales_on_its_own_share() {
    let shop = Shop::start(
        site(),
        "max_concurrency = 4\nmax_replicas = 4\nqueue_depth = 20",
        &split(90, 10),
    );
    let Shop { site, web, next, .. } = &shop;
    for app in [web, next] {
        app.set("busy");
    }
    let mut clients = [(); 14].map(|()| site.connect());
    for client in &mut clients {
        client.send(head("GET", HOST, "/?while=busy", ""));
    }
    eventually("all are in flight", || {
        web.count("request") + next.count("request") == clients.len()
    });
    assert!(site.instances("web", "ready") >= 3 && site.instances("next", "ready") == 1);
}

#[test]
fn a_header_or_a_cookie_keeps_a_client_on_one_side_and_a_new_client_can_be_given_the_cookie() {
    let sticky = |weights: &str| {
        route(&format!("{weights}\naffinity.header = \"X-User\""))
            + &route(&format!(
                "{weights}\npath_prefix = \"/shop\"\naffinity.cookie = \"side\"\nset_cookie = true"
            ))
    };
    let shop = Shop::start(site(), "", &sticky("services = { web = 1, next = 1 }"));
    let site = &shop.site;
    let side = |target: &str, headers: &str| {
        let responses = [(); 3].map(|()| ask(site, "GET", target, headers));
        assert!(responses.iter().all(|response| response.header("set-cookie").is_none()));
        assert_eq!(HashSet::from(responses.each_ref().map(Response::pid)).len(), 1);
        is_from(&responses[0], &shop.next)
    };
    let canaries = || {
        HashSet::<u32>::from_iter((0..40).filter(|user| side("/", &format!("X-User: {user}\r\n"))))
    };
    let before = canaries();
    assert!((10..30).contains(&before.len()), "{before:?}");

    let mut first_sides = HashSet::new();
    for _ in 0..40 {
        let first = ask(site, "GET", "/shop", "");
        let (cookie, attributes) = first.header("set-cookie").unwrap().split_once("; ").unwrap();
        assert_eq!(attributes, "Path=/; HttpOnly; SameSite=Lax");
        assert_eq!(
            side("/shop", &format!("Cookie: a=b; {cookie}\r\n")),
            is_from(&first, &shop.next)
        );
        first_sides.insert(first.pid());
    }
    assert_eq!(first_sides.len(), 2);
    assert!(
        ask(site, "GET", "/shop", "X-Forwarded-Proto: https\r\n")
            .header("set-cookie")
            .unwrap()
            .ends_with("; Secure")
    );

    shop.reroute_and_wait(&sticky("services = { web = 1, next = 3 }"));
    let after = canaries();
    assert!(after.len() > before.len() && after.is_superset(&before));
}

on_both_engines!(
    a_stripped_prefix_is_announced_and_no_spelling_of_a_path_crosses_into_another_route
);

fn a_stripped_prefix_is_announced_and_no_spelling_of_a_path_crosses_into_another_route() {
    let site = site();
    let [web, api] = ["web", "api"].map(|name| site.app(name));
    let shared = format!("hosts = [{HOST:?}]");
    site.configure(&format!(
        "server.access_log = \"access.log\"\n{}{}",
        web.service(&shared, ""),
        api.service(&format!("{shared}\npath_prefix = \"/api\"\nstrip_prefix = true"), "")
    ));
    let _up = site.up();
    let cases = [
        ("/api/users?next=/../a//b", &api, "/users?next=/../a//b"),
        ("/api?a=1", &api, "/?a=1"),
        ("/x/../api/a%2Fb", &api, "/a%2Fb"),
        ("//api//users", &api, "/users"),
        ("/%61pi/users", &api, "/users"),
        ("/api/../secret", &web, "/secret"),
        ("/api/%2e%2e/secret", &web, "/secret"),
    ];
    for (target, app, path) in cases {
        let response = ask(&site, "GET", target, "");
        let seen = response.json();
        assert!(is_from(&response, app) && seen["path"] == path, "{target}: {}", seen["path"]);
        assert_eq!(
            seen["headers"]["x-forwarded-prefix"].as_str(),
            (app.name == "api").then_some("/api")
        );
    }
    for target in ["/api/..%2fsecret", "/api/..;/secret", "/api%2Fusers", "/api\\users"] {
        ask(&site, "GET", target, "").assert_refusal(400, "bad_request");
    }
    let claims = "X-Forwarded-Prefix: //evil.test\r\nX_Forwarded_Prefix: //evil.test\r\nConnection: X-Forwarded-Prefix\r\n";
    let headers = ask(&site, "GET", "/api", claims).json()["headers"].take();
    assert!(
        headers["x-forwarded-prefix"] == "/api" && !headers.to_string().contains("evil"),
        "{headers}"
    );
    assert_eq!(site.get(&api, "/api/..%2f/x").json()["path"], "/api/..%2f/x");
    eventually("the log has the path as it was sent", || {
        site.read("access.log").contains("\"/x/../api/a%2Fb\"")
    });
}

#[test]
fn a_mistake_names_both_places_and_leaves_the_last_good_routes_in_force() {
    let shop = Shop::start(site(), "", &split(0, 1));
    let site = &shop.site;
    let mistakes = [
        (split(1, 0) + &split(1, 1), ["routes[1].hosts[0]", "routes[0].hosts[0] at "]),
        (split(0, 0), ["routes[0].services", "test/web and test/next sum to zero"]),
        (
            route("services = { web = 1, nxt = 1 }"),
            ["routes[0].services.nxt", "no service test/nxt"],
        ),
    ];
    for (routes, words) in mistakes {
        shop.reroute(&routes);
        eventually("the mistake is reported", || {
            words.iter().all(|part| site.rouse("status").contains(part))
        });
        assert!(is_from(&ask(site, "GET", "/", ""), &shop.next));
        let checked = site.run("check");
        assert!(
            checked.code == 2 && words.iter().all(|part| checked.stderr.contains(part)),
            "{checked:?}"
        );
    }
}

#[test]
fn explain_names_the_route_that_a_request_then_takes_and_why_it_takes_no_other() {
    let routes = [
        route("services = { web = 3, next = 1 }\naffinity.header = \"X-User\""),
        route("path_prefix = \"/api\"\nstrip_prefix = true\nservices.web = 1"),
        route("path_prefix = \"/api\"\nheaders.X-Canary = \"1\"\nservices.next = 1"),
        route("path_prefix = \"/api\"\nmethods = [\"POST\"]\nservices.web = 1"),
        route("path = \"/api/new\"\nservices.next = 1"),
    ];
    let shop = Shop::start(site(), "", &routes.concat());
    let site = &shop.site;
    let explain = |arguments: &str| -> Value {
        serde_json::from_str(&site.rouse(&format!("explain --output json {arguments}"))).unwrap()
    };
    let users = (0..8).map(|user| ("GET", "/", format!("X-User:{user}"), 0));
    let others = [
        ("GET", "/x/../api/a", "A:1", 1),
        ("GET", "/api/a", "x-canary:1", 2),
        ("POST", "/api/a", "X-Canary:1", 3),
        ("POST", "/api/new", "X-Canary:1", 4),
    ];
    for (method, path, header, index) in
        users.chain(others.map(|case| (case.0, case.1, case.2.into(), case.3)))
    {
        let said = explain(&format!("http://{HOST}:1{path} -X {method} -H {header}"));
        let response = ask(site, method, path, &format!("{header}\r\n"));
        let service = if is_from(&response, &shop.web) { "test/web" } else { "test/next" };
        let side =
            said["services"].as_array().unwrap().iter().find(|side| side["share"] == 1.0).unwrap();
        assert_eq!(
            json!([said["route"]["origin"]["index"], side["name"], said["path"]]),
            json!([index, service, response.json()["path"]])
        );
    }

    let text = site.rouse(&format!("explain {HOST}/api/a"));
    let expected = [
        "takes the route shop.test/api (routes[1] of rouse.toml)",
        "with the path /a, and X-Forwarded-Prefix: /api",
        "the path does not match",
        "the method is GET",
        "the header x-canary is missing",
        "it matches too, but its prefix is shorter",
    ];
    assert!(expected.iter().all(|words| text.contains(words)), "{text}");
    assert!(site.rouse(&format!("explain {HOST}")).contains("25.0%"));
    assert_eq!(explain("https://other.test/")["refusal"], "unknown_host");
    assert_eq!(explain(&format!("{HOST}/api%2Fa"))["refusal"], "bad_request");
    assert!(
        site.rouse("status next").contains("test/next = 1, test/web = 3 (routes[0] of rouse.toml)")
    );
    for misuse in ["explain web -X POST", "explain http://", "explain a.test -H nonsense"] {
        assert_eq!(site.run(misuse).code, 2, "{misuse}");
    }
}

#[test]
fn explain_names_the_monitor_rule_that_then_answers_and_the_api_keeps_its_header_value_to_itself() {
    let site = site();
    let [web, next] = ["web", "next"].map(|name| site.app(name));
    let rules = r#"monitors = [{ networks = ["192.0.2.0/24"], methods = ["HEAD"], status = 201 },
        { header = "X-Probe", header_value = "s3cret", status = 202 }, { path = "/ping", status = 203 },
        { user_agent = "Uptime", status = 204 }]"#;
    site.configure(
        &[
            web.service("fallback = \"next\"", rules),
            next.service("", ""),
            route("path_prefix = \"/api\"\nstrip_prefix = true\nservices.web = 1"),
        ]
        .concat(),
    );
    let _up = site.up();
    site.put_to_sleep("web");
    let side = |arguments: &str| -> Value {
        let said = site.rouse(&format!("explain --output json {HOST}{arguments}"));
        serde_json::from_str::<Value>(&said).unwrap()["services"][0].take()
    };
    let certain =
        |index: u8, status: u16| json!({ "index": index, "status": status, "only_if": null });
    for (path, header, index) in
        [("/api/ping", "User-Agent:uptime", 2), ("/api/a", "User-Agent:uptime", 3)]
    {
        let status = ask(&site, "GET", path, &format!("{header}\r\n")).status;
        assert_eq!(
            side(&format!("{path} -H {header}"))["monitors"],
            json!([certain(index, status)])
        );
    }
    assert_eq!(side("/api/a")["monitors"], json!([]));

    let text = site.rouse(&format!("explain {HOST}/api/ping -X HEAD -H X-Probe:guess"));
    let expected = [
        "If its client is in 192.0.2.0/24, it matches monitors[0] of test/web",
        "If its header x-probe has the rule's value, it matches monitors[1] of test/web",
        "It matches monitors[2] of test/web, so it wakes nothing, and gets 203 unless an instance is free.",
    ];
    assert!(expected.iter().all(|words| text.contains(words)), "{text}");
    let of_service = site.rouse("explain web --output json");
    assert!(of_service.contains("x-probe") && !of_service.contains("s3cret"), "{of_service}");

    site.rouse("stop web");
    assert_eq!(side("/api/a")["answered_by"], "test/next");
    assert_eq!(side("/api/ping")["answered_by"], Value::Null);
    eventually("the monitor is refused", || {
        ask(&site, "GET", "/api/ping", "").header("x-rouse-reason") == Some("stopped")
    });
}

#[test]
fn monitor_rules_match_by_method_by_the_end_of_the_path_and_by_the_network_of_the_client_behind_trusted_proxies()
 {
    let rules = r#"monitors = [{ methods = ["HEAD", "OPTIONS"], status = 201 }, { path = "*.ico", status = 202 },
        { networks = ["192.0.2.0/24", "127.0.0.9"], status = 203 }]"#;
    let (site, app, _up) =
        crate::cold("[server]\ntrusted_proxies = [\"127.0.0.1\", \"10.0.0.0/8\"]", rules);
    let from = |source: &str, method, target, chain: &str| {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&std::net::SocketAddr::new(source.parse().unwrap(), 0).into()).unwrap();
        socket.connect(&site.listen.into()).unwrap();
        let request = head(method, &app.host(), target, &format!("X-Forwarded-For: {chain}\r\n"));
        Connection::new(socket.into()).unwrap().send(request).response()
    };
    let starts = app.count("start");
    assert_eq!(from("127.0.0.1", "OPTIONS", "/", "").status, 201);
    assert_eq!(from("127.0.0.1", "GET", "/a/favicon.ico?v=2", "").status, 202);
    assert_eq!(from("127.0.0.1", "GET", "/", "192.0.2.7, 10.0.0.1").status, 203);
    assert_eq!(from("127.0.0.9", "GET", "/", "198.51.100.1").status, 203);
    assert_eq!(
        (site.status("api")["state"].take(), app.count("start")),
        ("Sleeping".into(), starts)
    );

    // Each of these only looks like a monitor, and so wakes the service.
    let others = [
        ("127.0.0.1", "/a.icon?b.ico", ""),
        ("127.0.0.1", "/", "192.0.2.7, 198.51.100.1"),
        ("127.0.0.8", "/", "192.0.2.7"),
    ];
    for (source, target, chain) in others {
        assert!(from(source, "GET", target, chain).was_held(), "{source} {target} {chain}");
        site.put_to_sleep("api");
    }
}

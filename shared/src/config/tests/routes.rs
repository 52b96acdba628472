//! These tests cover `[[routes]]`, fallbacks, monitor rules and certificates as files have them.

use std::fs;

use super::{app, check, only_error};
use crate::config::*;
use crate::link::RouteList;

const SERVICES: &str = r#"name = "shop"
services.web = { command = ["a"], hosts = ["web.test"], serverless = {} }
services.web-next = { command = ["a"], serverless = {} }
services.db = { command = ["a"], protocol = "tcp", serverless = {} }
services.job = { command = ["a"] }
"#;

fn with_routes(routes: &[&str]) -> String {
    routes.iter().fold(SERVICES.into(), |text, route| format!("{text}[[routes]]\n{route}\n"))
}

fn to_web(keys: &str) -> String {
    format!("hosts = [\"a.test\"]\nservices = {{ web = 1 }}\n{keys}")
}

#[test]
fn each_service_that_a_route_names_gets_it_for_each_host_and_is_probed_with_those_hosts() {
    let route = r#"hosts = ["A.test", "*.b.test", "a.test."]
        path_prefix = "/api/"
        strip_prefix = true
        methods = ["post", "GET", "POST"]
        headers = { X-Canary = "1" }
        services = { web = 90, "shop/web-next" = 0 }"#;
    let services = check(&with_routes(&[route])).unwrap().services;
    let spelled: Vec<String> = services[1].routes.iter().map(ToString::to_string).collect();
    assert_eq!(
        spelled,
        [
            "web-next.shop.localhost",
            "GET|POST a.test/api with x-canary",
            "GET|POST *.b.test/api with x-canary"
        ]
    );
    assert_eq!(services[0].routes[2..], services[1].routes[1..]);
    assert_eq!(Vec::from_iter(services[1].routes[1].services.values().copied()), [90, 0]);
    assert_eq!(services[1].probe_hosts(), ["a.test", "www.b.test", "web-next.shop.localhost"]);
    assert_eq!(services[1].release.id(), check(SERVICES).unwrap().services[1].release.id());
}

#[test]
fn two_routes_that_claim_the_same_requests_are_an_error_that_names_both_places() {
    let same = [
        ("", "path_prefix = \"/\""),
        ("path_prefix = \"/a\"", "path_prefix = \"/%61/\"\nstrip_prefix = true"),
        ("methods = [\"GET\", \"PUT\"]", "methods = [\"put\", \"POST\"]"),
        ("headers = { A = \"1\", b = \"2\" }", "headers = { B = \"2\", a = \"1\" }"),
    ];
    for (first, second) in same {
        let error = only_error(&with_routes(&[&to_web(first), &to_web(second)]));
        assert_eq!((error.key.as_deref(), error.line), (Some("routes[1].hosts[0]"), Some(11)));
        assert!(
            error.message.ends_with("routes[0].hosts[0] at /etc/rouse/rouse.toml:7"),
            "{error}"
        );
    }
    let error = only_error(&with_routes(&["hosts = [\"web.test\"]\nservices = { web-next = 1 }"]));
    assert_eq!(
        error.message,
        "web.test already belongs to shop/web, by services.web.hosts[0] at /etc/rouse/rouse.toml:2"
    );

    let apart = [
        "",
        "path = \"/\"",
        "path = \"/a\"",
        "path = \"/a/\"",
        "path_prefix = \"/a\"",
        "methods = [\"GET\"]",
        "methods = [\"PUT\"]",
        "headers = { a = \"1\" }",
        "headers = { a = \"2\" }",
        "headers = { b = \"1\" }",
    ];
    check(&with_routes(&apart.map(to_web).each_ref().map(String::as_str))).unwrap();
}

#[test]
fn each_mistake_in_a_route_is_named_at_its_key_with_its_fix() {
    let to = |services: &str| format!("hosts = [\"a.test\"]\nservices = {services}");
    let many: Vec<String> = (0..17).map(|number| format!("s{number} = 1")).collect();
    let cases = [
        (
            to("{ web = 0, web-next = 0 }"),
            "services: the weights of shop/web and shop/web-next sum to zero",
        ),
        (
            to("{ web-nxt = 1 }"),
            "services.web-nxt: there is no service shop/web-nxt; did you mean \"web-next\"?",
        ),
        (to("{ db = 1 }"), "services.db: shop/db does not speak HTTP"),
        (
            to("{ job = 1 }"),
            "services.job: Rouse does not run shop/job; add the heading [services.job.serverless]",
        ),
        (to("{ web = -1 }"), "services.web: out of range"),
        (to("{ web = \"90%\" }"), "services.web: expected a whole number"),
        (to("{ web = 1, \"shop/web\" = 2 }"), "services.\"shop/web\": shop/web is listed twice"),
        (to("[\"web\"]"), "services: expected a table; give each service a weight"),
        (to("{}"), "services: missing"),
        (to(&format!("{{ {} }}", many.join(", "))), "services: has more than 16 services"),
        ("services = { web = 1 }".into(), "hosts: missing"),
        (
            "hosts = [\"http://a.test\"]\nservices = { web = 1 }".into(),
            "hosts[0]: not a valid host name",
        ),
        (to_web("strip_prefix = true"), "strip_prefix: has no prefix to strip"),
        (to_web("path = \"/a\"\nstrip_prefix = true"), "strip_prefix: has no prefix to strip"),
        (to_web("path = \"/a\"\npath_prefix = \"/a\""), "path: cannot be combined"),
        (to_web("path_prefix = \"/a/%2e%2e\""), "path_prefix: not a valid value"),
        (to_web("path_prefix = \"/a//b\""), "path_prefix: not a valid value"),
        (to_web("methods = []"), "methods: lists no method"),
        (to_web("methods = [\"GET, PUT\"]"), "methods[0]: not a valid value"),
        (to_web("headers = { \"A:\" = \"1\" }"), "headers.\"A:\": not a header's name"),
        (
            to_web("headers = { A = 1 }"),
            "headers.A: expected text, found integer; put it in double quotes",
        ),
        (to_web("headers = { A = \"1\\r\\nB: 2\" }"), "headers.A: not a valid value"),
        (to_web("headers = { A = \"1\", a = \"2\" }"), "headers.a: is also there in another case"),
        (to_web("set_cookie = true\naffinity.header = \"A\""), "set_cookie: has no cookie to set"),
        (to_web("method = \"GET\""), "method: unknown key; did you mean `methods`?"),
    ];
    for (route, expected) in cases {
        let error = only_error(&with_routes(&[&route])).to_string();
        assert!(error.contains(&format!("routes[0].{expected}")), "{error}");
    }
    assert!(only_error(&format!("{SERVICES}[routes]\na = 1")).fix.contains("[[routes]]"));
}

#[test]
fn a_services_routes_are_refused_before_its_snapshot_could_outgrow_the_link() {
    let hosts: Vec<String> = (0..1000).map(|number| format!("h{number}.test")).collect();
    let route = format!("hosts = {hosts:?}\nheaders.a = {:?}\nservices.web = 1", "x".repeat(4000));
    let Invalid(errors) = check(&with_routes(&[&route])).unwrap_err();
    assert_eq!(errors[0].message, "the routes that name shop/web take more than 3 MiB");
}

#[test]
fn a_fallback_must_be_another_service_that_speaks_http() {
    let falling_on = |name: &str| {
        format!(
            "{SERVICES}services.x = {{ command = [\"a\"], fallback = {name:?}, serverless = {{}} }}"
        )
    };
    let fallback = check(&falling_on("web")).unwrap().services.pop().unwrap().policy.fallback;
    assert_eq!(fallback.unwrap().as_str(), "shop/web");
    for (name, expected) in
        [("x", "itself"), ("db", "does not speak HTTP"), ("other/web", "there is no")]
    {
        let error = only_error(&falling_on(name));
        assert!(
            error.key.as_deref() == Some("services.x.fallback") && error.message.contains(expected),
            "{error}"
        );
    }
    assert_eq!(
        only_error(&app("protocol = \"tcp\"\nfallback = \"a\"", "")).message,
        "is only for HTTP"
    );
}

#[test]
fn a_main_file_that_routes_to_a_broken_file_starts_with_the_last_good_text_of_that() {
    let directory = tempfile::tempdir().unwrap();
    let [main, other] = ["rouse.toml", "shop.toml"].map(|name| directory.path().join(name));
    let text =
        "apps = [\"shop.toml\"]\n[[routes]]\nhosts = [\"a.test\"]\nservices = { \"shop/web\" = 1 }";
    fs::write(&main, text).unwrap();
    fs::write(&other, SERVICES).unwrap();
    let good = Loaded::read(&main, &Overrides::default()).unwrap();
    fs::write(&other, "[").unwrap();

    let started =
        Loaded::start(&main, &Overrides::default(), |_| Some(good.documents.clone())).unwrap();
    assert_eq!((&started.config.services, started.errors.len()), (&good.config.services, 1));
    assert!(Loaded::start(&main, &Overrides::default(), |_| None).is_err());
}

#[test]
fn a_proxy_that_knows_only_hosts_prefixes_and_plain_monitors_is_shown_nothing_else() {
    let stripping = "hosts = [\"s.test\"]\npath_prefix = \"/s\"\nstrip_prefix = true";
    let monitors = "monitors = [{ path = \"/a\" }, { methods = [\"HEAD\"] }, { path = \"/b\" }]";
    let route = "[[routes]]\nhosts = [\"a.test\"]\nheaders.a = \"1\"\nservices.api = 1";
    let service = check(&(app(stripping, monitors) + route)).unwrap().services.remove(0);
    let routes = serde_json::to_value(RouteList::new(&service.routes)).unwrap();
    assert_eq!(
        routes["routes"],
        serde_json::json!([{ "host": "api.demo.localhost", "prefix": "" }])
    );
    assert!(serde_json::from_value::<RouteList>(routes).unwrap().iter().eq(&service.routes));

    let paths: Vec<_> = service.policy.monitor_rules().map(|rule| rule.path.as_deref()).collect();
    assert_eq!((paths, service.policy.monitors.len()), (vec![Some("/a"), None, Some("/b")], 1));
}

#[test]
fn a_monitor_rule_that_would_match_everything_or_nothing_is_refused() {
    for rule in
        ["path = \"*\"", "path = \"*a*\"", "methods = []", "networks = []", "networks = [\"a\"]"]
    {
        let error = only_error(&app("", &format!("monitors = [{{ {rule} }}]")));
        assert!(error.key.unwrap().starts_with("services.api.serverless.monitors[0]."), "{rule}");
    }
}

#[test]
fn tls_needs_a_certificate_and_a_redirect_needs_a_plain_listener() {
    let cases = [
        ("certificates = []", "needs a certificate"),
        ("key_file = \"k\"\ncertificates = [{ certificate_file = \"c\" }]", "for tls.key_file"),
        (
            "certificate_file = \"c\"\ncertificates = [{ key_file = \"k\" }]",
            "certificates[0].certificate_file: missing",
        ),
        ("certificate_file = \"c\"\nredirect = true", "set tls.plain_listen"),
        (
            "certificate_file = \"c\"\nplain_listen = \":80\"\nlisteners = [\"admin\"]",
            "plain itself",
        ),
    ];
    for (keys, expected) in cases {
        let error = only_error(&format!("[tls]\n{keys}")).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

//! These tests hold the route table to a reference that tries every route in order, and cover paths and weights.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Clone, Debug)]
struct Sent {
    host: &'static str,
    method: &'static str,
    path: String,
    headers: Vec<(&'static str, &'static str)>,
}

impl Request for Sent {
    fn method(&self) -> &str {
        self.method
    }

    fn path(&self) -> &[u8] {
        self.path.as_bytes()
    }

    fn header_values<'a>(&'a self, wanted: &str) -> impl Iterator<Item = &'a [u8]> {
        let lines = self.headers.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted));
        lines.map(|(_, value)| value.as_bytes())
    }
}

fn get(path: &str) -> Sent {
    Sent { host: "a.test", method: "GET", path: path.into(), headers: Vec::new() }
}

fn id(name: impl fmt::Display) -> ServiceId {
    format!("shop/{name}").parse().unwrap()
}

fn under(prefix: &str) -> Route {
    Route { prefix: prefix.into(), ..Route::of_host("a.test") }
}

/// Each route is known by its index.
fn table_of(routes: &[Route]) -> RouteTable<usize> {
    let mut editor = RouteEditor::default();
    for (index, route) in routes.iter().enumerate() {
        editor.change(&id(format!("s{index}")), &index, [], [route]);
    }
    editor.commit().unwrap_or_default()
}

/// Returns the index of the request's route, and the path that its service gets.
fn outcome(
    table: &RouteTable<usize>,
    sent: &Sent,
) -> Result<Option<(usize, String)>, AmbiguousPath> {
    Ok(table.find(sent.host, sent)?.map(|Found { rule, path }| {
        (rule.service, path.map_or(sent.path.clone(), |path| String::from_utf8(path).unwrap()))
    }))
}

/// This is HTTPRoute's precedence, written out for plain paths with nothing of the router's own code.
fn reference<'r>(routes: &'r [Route], sent: &Sent) -> Option<&'r Route> {
    let mut in_order: Vec<&Route> = routes.iter().collect();
    // The sorts are stable, so the last is the one that counts most.
    in_order.sort_by_key(|route| route.origin.as_ref().map(|origin| origin.index));
    in_order.sort_by_key(|route| Reverse(route.headers.len()));
    in_order.sort_by_key(|route| route.methods.is_empty());
    in_order.sort_by_key(|route| Reverse(route.prefix.len()));
    in_order.sort_by_key(|route| !route.is_exact);
    in_order.sort_by_key(|route| Reverse(route.host.len()));
    in_order.sort_by_key(|route| route.host.contains('*'));
    in_order.into_iter().find(|route| {
        let has_host = route.host == sent.host
            || (route.host.starts_with("*.") && sent.host.ends_with(&route.host[1..]));
        let has_path = sent.path == route.prefix
            || (!route.is_exact && sent.path.starts_with(&format!("{}/", route.prefix)));
        let has_method = route.methods.is_empty() || route.methods.contains(&sent.method.into());
        let has_headers = route.headers.iter().all(|(name, value)| {
            sent.headers.iter().any(|line| line.0.to_lowercase() == *name && line.1 == value)
        });
        has_host && has_path && has_method && has_headers
    })
}

/// A pattern that is itself the strategy would be compiled again for every value.
fn matching(pattern: &str) -> impl Strategy<Value = String> + use<> {
    prop::string::string_regex(pattern).unwrap()
}

prop_compose! {
    fn any_route()(
        host in select(&["a.test", "b.a.test", "*.test", "*.a.test"][..]),
        prefix in matching("(/(a|b|ab)){0,2}"),
        ending in select(&[None, None, None, Some(""), Some("/")][..]),
        methods in subsequence(vec!["GET", "POST"], 0..=2),
        headers in prop::collection::btree_map(matching("x-[abc]"), matching("[12]"), 0..=2),
        strips in any::<bool>(),
    ) -> Route {
        let is_exact = ending.is_some();
        Route {
            strip_prefix: strips && !is_exact && !prefix.is_empty(),
            prefix: if is_exact && prefix.is_empty() { "/".into() } else { prefix + ending.unwrap_or("") },
            is_exact,
            methods: methods.into_iter().map(String::from).collect(),
            headers,
            ..Route::of_host(host)
        }
    }
}

fn any_routes() -> impl Strategy<Value = Vec<Route>> {
    let numbered =
        |(index, route)| Route { origin: Some(Origin { source: "f".into(), index }), ..route };
    prop::collection::vec(any_route(), 0..60)
        .prop_map(move |routes| routes.into_iter().enumerate().map(numbered).collect())
}

prop_compose! {
    fn any_request(path: &'static str)(
        host in select(&["a.test", "b.a.test", "c.b.a.test", "z.test", "test"][..]),
        method in select(&["GET", "POST", "PUT"][..]),
        path in matching(path),
        headers in prop::collection::vec((select(&["X-A", "x-b", "X-c"][..]), select(&["1", "2", "3"][..])), 0..6),
    ) -> Sent {
        Sent { host, method, path, headers }
    }
}

/// Resolves dot segments and merges slashes, as a file server does.
fn resolved(path: &str) -> String {
    let mut names = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    let is_directory = matches!(path.rsplit('/').next(), Some("" | "." | ".."));
    names.iter().map(|name| format!("/{name}")).collect::<String>()
        + if is_directory { "/" } else { "" }
}

/// Returns what several kinds of server take a path for.
fn as_servers_read(path: &str) -> [String; 6] {
    let decode =
        |path: &str| percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_string();
    let cut = |path: &str| {
        Vec::from_iter(path.split('/').filter_map(|name| name.split(';').next())).join("/")
    };
    let as_url = |path: String| match path.strip_prefix("//") {
        Some(rest) => format!("/{}", rest.split_once('/').unwrap_or_default().1),
        None => path,
    };
    let readings = [
        decode(path),
        decode(&decode(path)),
        decode(&cut(path)),
        cut(&decode(path)),
        decode(path).replace('\\', "/"),
        as_url(path.replace('\\', "/")),
    ];
    readings.map(|reading| resolved(&reading))
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn through_any_changes_the_table_chooses_as_a_reference_that_tries_every_route_in_order(
        earlier in any_routes(),
        routes in any_routes(),
        requests in prop::collection::vec(any_request("/((a|b|ab)/){0,2}(a|b|ab)?"), 40),
    ) {
        let of_holder = |routes: &[Route], holder| Vec::from_iter(routes.iter().skip(holder).step_by(5).cloned());
        let mut editor = RouteEditor::default();
        for holder in 0..5 {
            editor.change(&id(format!("s{holder}")), &(), [], &of_holder(&earlier, holder));
        }
        let mut table = editor.commit().unwrap_or_default();
        for holder in 0..5 {
            // What a service has only between two commits must leave no trace.
            let (name, passing) = (id(format!("s{holder}")), of_holder(&earlier, holder + 1));
            editor.change(&name, &(), &of_holder(&earlier, holder), &passing);
            editor.change(&name, &(), &passing, &of_holder(&routes, holder));
            table = editor.commit().unwrap_or(table);
        }
        for sent in &requests {
            let expected = reference(&routes, sent);
            let found = table.find(sent.host, sent).unwrap();
            prop_assert_eq!(found.as_ref().map(|found| &*found.rule.route), expected);
            let stripped = expected.filter(|route| route.strip_prefix).map(|route| &sent.path[route.prefix.len()..]);
            let stripped = stripped.map(|rest| Vec::from(if rest.is_empty() { "/" } else { rest }));
            prop_assert_eq!(found.and_then(|found| found.path), stripped);

            // `rouse explain` gives its reasons by these.
            let matching = routes.iter().filter(|route| route.has_host(sent.host) && route.mismatch(sent).is_none());
            prop_assert_eq!(matching.min_by_key(|route| route.precedence()), expected);
        }
    }

    #[test]
    fn however_a_server_reads_the_path_that_it_gets_that_path_belongs_to_the_route_that_was_taken(
        routes in any_routes(),
        requests in prop::collection::vec(
            any_request(r"/(/|/|/|/|a|b|ab|%61|\.\.|\.|%2e|%2E%2e|%252e|%2f|%5C|\\|;|;a|%3b|%){0,8}"),
            100,
        ),
    ) {
        let table = table_of(&routes);
        for sent in &requests {
            let Ok(Some((index, forwarded))) = outcome(&table, sent) else { continue };
            let route = &routes[index];
            for reading in as_servers_read(&forwarded) {
                let path = if route.strip_prefix { route.prefix.clone() + &reading } else { reading };
                // A stripped prefix with and without a final slash comes to the same.
                if route.strip_prefix && forwarded == "/" {
                    continue;
                }
                prop_assert_eq!(reference(&routes, &Sent { path, ..sent.clone() }), Some(route), "{:?} as {}", sent, forwarded);
            }
        }
    }
}

#[test]
fn a_path_is_routed_by_its_plain_form_and_keeps_its_spelling_after_the_prefix() {
    let stripping = Route { strip_prefix: true, ..under("/api") };
    let table =
        table_of(&[under(""), under("/admin"), stripping, under("/a%2Fb"), under("/caf%C3%A9")]);
    let cases = [
        ("/api", 2, "/"),
        ("/api/", 2, "/"),
        ("/apiary", 0, "/apiary"),
        ("/api/../admin/x", 1, "/admin/x"),
        ("/api/%2e%2E/admin", 1, "/admin"),
        ("/../../admin/.", 1, "/admin/"),
        ("//admin//x", 1, "/admin/x"),
        ("/%61dmin/%61", 1, "/admin/%61"),
        ("/admin/..", 0, "/"),
        ("/api//evil.test/x", 2, "/evil.test/x"),
        ("/api/fetch/http://b.test/", 2, "/fetch/http://b.test/"),
        ("/api/projects/a%2Fb;v=1/100%25", 2, "/projects/a%2Fb;v=1/100%25"),
        ("/.well-known/x", 0, "/.well-known/x"),
        ("/a%2fb/c%20d", 3, "/a%2Fb/c%20d"),
        ("/café/x", 4, "/café/x"),
        ("/caf%c3%a9/x", 4, "/caf%C3%A9/x"),
        ("*", 0, "*"),
    ];
    for (path, index, forwarded) in cases {
        assert_eq!(outcome(&table, &get(path)), Ok(Some((index, forwarded.into()))), "{path}");
    }
    let escaped_often = format!("/%{}61", "25".repeat(20));
    let ambiguous = [
        "/admin%2Fx",
        "/admin;a/x",
        "/admin\\x",
        "/%2561dmin",
        "/admin%20",
        "/x/..;/admin",
        "/api/..%2fadmin",
        "/api/%252e%252e/admin",
        "/\\evil.test/admin",
        "/api/\\evil.test/",
        &escaped_often,
    ];
    for path in ambiguous {
        assert_eq!(outcome(&table, &get(path)), Err(AmbiguousPath), "{path}");
    }
}

#[test]
fn a_host_that_no_path_divides_gets_every_path_as_it_was_sent() {
    let wildcard = Route { host: "*.test".into(), ..under("/api") };
    let table = table_of(&[under(""), wildcard]);
    for path in ["//a/../b", "/api/..%2fx", "/a\\b;c"] {
        assert_eq!(outcome(&table, &get(path)), Ok(Some((0, path.into()))));
    }
}

#[test]
fn a_route_that_has_moved_is_not_taken_away_by_its_previous_holder() {
    let route = [under("/x")];
    let mut editor = RouteEditor::default();
    editor.change(&id("old"), &0, [], &route);
    editor.commit();
    editor.change(&id("new"), &1, [], &route);
    editor.change(&id("old"), &0, &route, []);
    assert_eq!(outcome(&editor.commit().unwrap(), &get("/x")), Ok(Some((1, "/x".into()))));
    assert!(editor.commit().is_none());
    editor.change(&id("new"), &1, &route, []);
    assert_eq!(outcome(&editor.commit().unwrap(), &get("/x")), Ok(None));
}

fn split(weights: &[u32]) -> Split {
    let services =
        weights.iter().enumerate().map(|(index, weight)| (id(format!("s{index}")), *weight));
    Split::of(&Route { services: services.collect(), ..under("") }).unwrap()
}

#[test]
fn any_run_of_requests_is_divided_closely_by_weight_also_for_a_client_that_sends_every_other_one() {
    let split = split(&[90, 0, 10]);
    for (first, step) in [(0, 1), (u32::MAX - 500, 1), (7, 2), (3, 10)] {
        let turns = (0..1000).map(|turn| first.wrapping_add(turn * step));
        let chosen: Vec<_> =
            turns.map(|turn| split.choose(Draw::Turn(turn), |_| true).unwrap()).collect();
        let count = |name| chosen.iter().filter(|side| ***side == id(name)).count();
        assert!(count("s1") == 0 && count("s2").abs_diff(100) <= 5, "{}", count("s2"));
    }
}

#[test]
fn a_side_that_is_gone_leaves_its_share_to_those_with_a_weight() {
    let split = split(&[90, 0, 10]);
    for draw in [Draw::Turn(0), Draw::Turn(1), Draw::Client(b"a"), Draw::Client(b"b")] {
        assert_eq!(split.choose(draw, |side| *side != id("s0")), Some(&id("s2")));
        assert_eq!(split.choose(draw, |side| *side == id("s1")), None);
    }
}

#[test]
fn clients_are_divided_by_weight_and_a_raised_weight_only_draws_them_to_its_own_side() {
    let sides = |weights: &[u32]| -> Vec<ServiceId> {
        let split = split(weights);
        let side = |client: u32| {
            split.choose(Draw::Client(client.to_string().as_bytes()), |_| true).cloned()
        };
        (0..10_000).filter_map(side).collect()
    };
    let (before, after) = (sides(&[60, 10, 30]), sides(&[60, 40, 30]));
    // Other figures would move clients when a gateway is upgraded.
    let count = |name| before.iter().filter(|side| **side == id(name)).count();
    assert_eq!(["s0", "s1", "s2"].map(count), [5980, 1007, 3013]);
    let moved: Vec<_> = before.iter().zip(&after).filter(|(old, new)| old != new).collect();
    assert!(moved.len() > 1500 && moved.iter().all(|(_, new)| **new == id("s1")));
}

//! This measures what routes add to a request: 10,000 of one kind, beside a gateway that has none.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use rouse_testkit::Site;
use rouse_testkit::http::head;
use rouse_testkit::process::Running;

use crate::load::Load;
use crate::peers::HOST;
use crate::report::{self, Sample};
use crate::testbed::{self, Round, SMALL_BODY};
use crate::{Effort, machine};

const ROUTES: usize = 10_000;
/// A file may have 256 KiB.
const ROUTES_PER_FILE: usize = 1_000;
/// Two processes of the same build differ by a few percent for as long as they live, so each case starts several.
const STARTS: usize = 5;

/// In each text, `#` stands for the route's number. Requests go to each route in turn.
struct Case {
    title: &'static str,
    route: &'static str,
    host: &'static str,
    path: &'static str,
    headers: &'static str,
}

const BY_HOST: Case = Case {
    title: "By host",
    route: "hosts = ['h#.test']\nservices = { 'test/api' = 1 }",
    host: "h#.test",
    path: "/orders/1234",
    headers: "",
};

const BY_PREFIX: Case = Case {
    title: "By prefix",
    route: "hosts = ['shop.test']\npath_prefix = '/p#'\nservices = { 'test/api' = 1 }",
    host: "shop.test",
    path: "/p#/orders/1234",
    headers: "",
};

const STRIPPED: Case = Case {
    title: "By prefix, which is stripped",
    route: "hosts = ['shop.test']\npath_prefix = '/p#'\nstrip_prefix = true\nservices = { 'test/api' = 1 }",
    ..BY_PREFIX
};

const BY_HEADER: Case = Case {
    title: "By header, and split 90 to 10",
    route: "hosts = ['shop.test']\nheaders.X-Tenant = '#'\nservices = { 'test/api' = 90, 'test/next' = 10 }",
    host: "shop.test",
    path: "/orders/1234",
    headers: "X-Tenant: #\r\n",
};

const WITHOUT_ROUTES: Case =
    Case { title: "To a host that has none of them", host: HOST, ..BY_HOST };

struct Gateway {
    pids: Vec<i32>,
    _up: Running,
    site: Site,
}

impl Gateway {
    fn start(site: Site, backend: SocketAddr, route: Option<&str>) -> Result<Self> {
        let service = |name| {
            format!(
                "services.{name} = {{ address = '{backend}', serverless = {{ max_concurrency = 100, upstream_idle_seconds = 60 }} }}\n"
            )
        };
        let apps = if route.is_some() { "apps = ['routes/*.toml']\n" } else { "" };
        site.configure(&format!(
            "{apps}limits.max_requests = 1000\n{}{}",
            service("api"),
            service("next")
        ));
        if let Some(route) = route {
            let tables = Vec::from_iter(
                (0..ROUTES).map(|number| format!("[[routes]]\n{}\n", fill(route, number))),
            );
            for (number, tables) in tables.chunks(ROUTES_PER_FILE).enumerate() {
                site.write(&format!("routes/{number}.toml"), tables.concat());
            }
        }
        let up = machine::on_core(machine::two_cores()?[0], || site.up())?;
        for name in ["api", "next"] {
            site.await_ready(name, 1);
        }
        Ok(Self { pids: machine::proxy_and_controller(&up)?, _up: up, site })
    }

    fn measure(&self, case: &Case, seconds: f64) -> Result<Round> {
        let request = head("GET", case.host, case.path, case.headers);
        let requests = (0..ROUTES).map(|number| fill(&request, number).into()).collect();
        let load = Load { requests, ..Load::of("", SMALL_BODY.len()) };
        Round::of(&self.pids, || load.run(self.site.listen, seconds))
    }
}

fn fill(template: &str, number: usize) -> String {
    template.replace('#', &number.to_string())
}

/// Returns the first gateway's cost, the second's, and their ratio. The first gets the same requests, but at the
/// service's own host.
fn compare(
    case: &Case,
    effort: Effort,
    start: impl Fn() -> Result<[Gateway; 2]>,
) -> Result<[Sample; 3]> {
    let cases = [&Case { host: HOST, ..*case }, case];
    let mut pairs = Vec::new();
    for _ in 0..STARTS {
        let gateways = start()?;
        let measure = |side: usize| gateways[side].measure(cases[side], effort.seconds / 2.0);
        let results = machine::interleave(2, effort.rounds, measure)?;
        let costs = |side: usize| results[side].iter().map(Round::cpu_micros);
        pairs.extend(costs(0).zip(costs(1)));
    }
    Ok([
        pairs.iter().map(|(first, _)| *first).collect(),
        pairs.iter().map(|(_, second)| *second).collect(),
        pairs.iter().map(|(first, second)| second / first).collect(),
    ])
}

/// With an `earlier` build of Rouse, the gateway without routes is also compared with that.
pub fn run(effort: Effort, earlier: Option<&Path>) -> Result<()> {
    let (backend, _nginx, _directory) = testbed::start_backend()?;
    let start = |route| Gateway::start(crate::site()?, backend, route);
    let row = |title: &str, [first, second, ratio]: &[Sample; 3]| {
        [title.into(), first.with_deciles(1), second.with_deciles(1), ratio.with_deciles(2)]
    };
    let title = "CPU µs per request: median (10th to 90th percentile)";

    if let Some(binary) = earlier {
        let start_earlier =
            || Gateway::start(Site::new(std::path::absolute(binary)?), backend, None);
        let samples = compare(&WITHOUT_ROUTES, effort, || Ok([start_earlier()?, start(None)?]))?;
        report::table(
            title,
            ["", "Earlier build", "This build", "Ratio"],
            [row("With no routes", &samples)],
        );
    }
    let mut rows = Vec::new();
    let mut worst: f64 = 0.0;
    for case in [WITHOUT_ROUTES, BY_HOST, BY_PREFIX, STRIPPED, BY_HEADER] {
        let samples = compare(&case, effort, || Ok([start(None)?, start(Some(case.route))?]))?;
        worst = worst.max(samples[2].median());
        rows.push(row(case.title, &samples));
    }
    report::table(title, ["Requests", "No routes", "10,000 routes", "Ratio"], rows);
    report::goal("a request within 5%", format!("at most {worst:.2} times"), worst <= 1.05);
    Ok(())
}

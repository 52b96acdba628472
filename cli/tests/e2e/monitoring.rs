//! These tests cover what deploy/ has for Prometheus and Grafana, against a real Prometheus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use rouse_testkit::process::{free_address, program};
use rouse_testkit::{eventually, http};
use serde_json::Value;

use crate::manual::in_project;
use crate::site;

fn metrics_in(text: &str) -> BTreeSet<String> {
    let words = text
        .split(|character: char| !character.is_ascii_alphanumeric() && character != '_')
        .filter(|word| word.starts_with("rouse_"));
    words
        .map(|word| {
            ["_bucket", "_sum", "_count"]
                .iter()
                .fold(word, |name, end| name.trim_end_matches(end))
                .into()
        })
        .collect()
}

#[test]
fn prometheus_scrapes_both_processes_and_every_metric_that_is_documented_or_queried_exists() {
    let (Some(prometheus), Some(promtool)) = (program("prometheus"), program("promtool")) else {
        return;
    };
    let site = site();
    let read = |path| fs::read_to_string(in_project(path)).unwrap();
    let app = site.app("api");
    let pool = site.app("pool");
    let closed = site.app("closed");
    site.configure(&format!(
        "{}{}[pools.local.echo]\ncommand = {:?}",
        app.service("", ""),
        closed.service("suspended = true\nfallback = \"api\"", ""),
        pool.command()
    ));
    let _up = site.up();
    site.put_to_sleep("api");
    assert_eq!([site.get(&app, "/").status, site.get_host("nobody.test").status], [200, 404]);
    assert_eq!(site.get(&closed, "/").status, 200);

    let check = |command: &mut Command| {
        let output = command.current_dir(in_project("deploy")).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    };
    let pages = [site.metrics_listen, site.admin_listen]
        .map(|address| http::get(address, "/metrics").unwrap().text());
    for page in &pages {
        site.write("metrics", page);
        let input = File::open(site.path("metrics")).unwrap();
        check(Command::new(&promtool).args(["check", "metrics"]).stdin(input));
    }
    check(Command::new(&promtool).args(["check", "config", "prometheus.yml"]));
    check(Command::new(&promtool).args(["test", "rules", "alerts.test.yml"]));

    let config =
        read("deploy/prometheus.yml").replace("127.0.0.1:9082", &site.metrics_listen.to_string());
    site.write(
        "prometheus.yml",
        config.replace("127.0.0.1:9083", &site.admin_listen.to_string()).replace("15s", "1s"),
    );
    site.write("alerts.yml", read("deploy/alerts.yml"));
    let address = free_address();
    let _prometheus = site.spawn(Command::new(prometheus).current_dir(site.path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]));
    let query = |text: &str| {
        let escaped: String = text.bytes().map(|byte| format!("%{byte:02x}")).collect();
        http::get(address, &format!("/api/v1/query?query={escaped}"))
            .filter(|response| response.status == 200)
            .map_or(Value::Null, |response| response.json()["data"]["result"].take())
    };
    eventually("both have been scraped twice", || {
        query("count(count_over_time((up == 1)[1m:1s]) > 2)")[0]["value"][1] == "2"
    });
    let scraped = metrics_in(&query("{__name__=~'rouse_.+'}").to_string());
    assert_eq!(metrics_in(&read("docs/reference/monitoring.md")), scraped);
    assert!(metrics_in(&read("deploy/alerts.yml")).is_subset(&scraped));

    let grafana: Value = serde_json::from_str(&read("deploy/grafana.json")).unwrap();
    let targets = grafana["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let expressions: Vec<&str> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(expressions.len() > 10 && metrics_in(&grafana.to_string()).is_subset(&scraped));
    for expression in expressions {
        assert!(
            query(&expression.replace("$service", ".*").replace("$__rate_interval", "1m"))[0]
                .is_object(),
            "{expression}"
        );
    }
}

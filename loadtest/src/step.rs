//! This measures the way from no load to 200 clients and back, with a rollout on the way.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rouse_testkit::http::{Connection, head};
use rouse_testkit::{Site, eventually};
use serde_json::Value;

use crate::peers::HOST;
use crate::program;
use crate::report::{self, Sample};

const CLIENTS: usize = 200;
const SLOTS: usize = 20;
const PLATEAU: Duration = Duration::from_secs(5);

/// This is what one client saw.
#[derive(Default)]
struct Tally {
    milliseconds: Vec<f64>,
    failed: usize,
}

pub fn run() -> Result<()> {
    let site = crate::site()?;
    let command = program::command()?;
    let release = |version: u32| {
        site.configure(&format!(
            "[limits]\nmax_requests = 1000\n\
             [services.api]\ncommand = {command:?}\nenv = {{ WORK_MS = \"50\", VERSION = \"{version}\" }}\n\
             [services.api.serverless]\nmax_replicas = 16\nmax_concurrency = {SLOTS}\n\
             stable_window_seconds = 6\nidle_seconds = 20"
        ));
    };
    release(1);
    let _up = site.up();
    site.put_to_sleep("api");
    let count = |status: &Value| status["instances"].as_array().map_or(0, Vec::len);

    let is_over = AtomicBool::new(false);
    let mut rows = Vec::new();
    let mut note = |what: &str, value: String| rows.push([what.to_owned(), value]);
    let (asked, tallies) = std::thread::scope(|scope| {
        let began = Instant::now();
        let clients: Vec<_> =
            (0..CLIENTS).map(|_| scope.spawn(|| client(&site, &is_over))).collect();
        let asked = until(&site, began, |status| count(status) >= CLIENTS / SLOTS);
        std::thread::sleep(PLATEAU);
        let old = site.status("api");
        note("Ten instances asked for after", seconds(asked));
        note("Instances after 5 s, with headroom", count(&old).to_string());

        release(2);
        let is_new = |instance: &Value| instance["release"] != old["release"];
        let rolled = until(&site, Instant::now(), |status| {
            status["instances"].as_array().is_some_and(|instances| instances.iter().all(is_new))
        });
        note("Rollout took", seconds(rolled));
        std::thread::sleep(PLATEAU);
        is_over.store(true, Relaxed);
        (asked, clients.into_iter().map(|client| client.join()).collect::<Result<Vec<Tally>, _>>())
    });
    let tallies = tallies.map_err(|_| anyhow!("a client could not send"))?;
    let ended = Instant::now();
    note("Back to one instance after", seconds(until(&site, ended, |status| count(status) == 1)));
    note("Asleep after", seconds(until(&site, ended, |status| count(status) == 0)));

    let failed: usize = tallies.iter().map(|tally| tally.failed).sum();
    let latency: Sample =
        tallies.iter().flat_map(|tally| tally.milliseconds.iter().copied()).collect();
    note(
        "Requests served",
        tallies.iter().map(|tally| tally.milliseconds.len()).sum::<usize>().to_string(),
    );
    note("Requests failed", failed.to_string());
    note(
        "Latency: median, p99, longest",
        [0.5, 0.99, 1.0].map(|share| format!("{:.0} ms", latency.quantile(share))).join(", "),
    );
    report::table(
        &format!("A step from 0 to {CLIENTS} clients, a rollout, and back"),
        ["Measure", "Result"],
        rows,
    );
    let goal = "no failed request, and the needed instances asked for within 1 s";
    report::goal(
        goal,
        format!("{failed} failed, {}", seconds(asked)),
        failed == 0 && asked <= Duration::from_secs(1),
    );
    Ok(())
}

fn client(site: &Site, is_over: &AtomicBool) -> Tally {
    let mut tally = Tally::default();
    let began = Instant::now();
    let mut connection: Connection = site.connect();
    // The time limit ends the load even if the benchmark itself has failed.
    while !is_over.load(Relaxed) && began.elapsed() < Duration::from_secs(120) {
        let sent = Instant::now();
        if connection
            .send(head("GET", HOST, "/", ""))
            .try_response()
            .is_ok_and(|response| response.status == 200)
        {
            tally.milliseconds.push(sent.elapsed().as_secs_f64() * 1e3);
        } else {
            tally.failed += 1;
            connection = site.connect();
        }
    }
    tally
}

fn until(site: &Site, since: Instant, holds: impl Fn(&Value) -> bool) -> Duration {
    eventually("the service has scaled", || holds(&site.status("api")));
    since.elapsed()
}

fn seconds(duration: Duration) -> String {
    format!("{:.2} s", duration.as_secs_f64())
}

//! This measures what each proxy spends on forwarding to a running backend, for several kinds of
//! traffic.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rouse_testkit::http::head;

use crate::load::{self, Load};
use crate::peers::{HOST, PEERS};
use crate::report::{self, Sample};
use crate::testbed::{Backend, Contender, LARGE_BYTES, Round, SMALL_BODY, Testbed, get};
use crate::{Effort, chart, machine, streams};

const NGINX: usize = 1;
const HAPROXY: usize = 2;
const TRAEFIK: usize = 3;
const UPLOAD_BYTES: usize = 256 * 1024;
const HTTP2_REQUESTS_PER_SECOND: f64 = 25_000.0;

const BROWSER: &str = "Connection: keep-alive\r\n\
    sec-ch-ua: \"Chromium\";v=\"140\", \"Not=A?Brand\";v=\"24\"\r\nsec-ch-ua-mobile: ?0\r\nsec-ch-ua-platform: \"Linux\"\r\n\
    Upgrade-Insecure-Requests: 1\r\n\
    User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36\r\n\
    Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8\r\n\
    Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: navigate\r\nSec-Fetch-User: ?1\r\nSec-Fetch-Dest: document\r\n\
    Referer: https://api.test.localhost/orders?page=2\r\nAccept-Encoding: gzip, deflate, br, zstd\r\nAccept-Language: en-GB,en;q=0.9\r\n";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Traffic {
    Small,
    Browser,
    Post,
    Connect,
    Http2,
    Large,
    Upload,
    Websocket,
}

impl Traffic {
    /// Returns the traffic's title, and the multiple that Rouse aims for of the best of these
    /// peers.
    fn describe(self) -> (&'static str, f64, &'static [usize]) {
        let both = &[NGINX, HAPROXY];
        match self {
            Self::Small => ("Small GETs", 1.05, both),
            Self::Browser => ("A browser's headers", 1.0, both),
            Self::Post => ("1 KiB POSTs", 1.0, both),
            Self::Connect => ("A new connection each", 1.0, both),
            Self::Http2 => ("HTTP/2 clients", 0.8, both),
            Self::Large => ("1 MiB responses", 1.0, &[NGINX]),
            Self::Upload => ("256 KiB uploads", 1.0, both),
            Self::Websocket => ("WebSocket messages", 1.0, both),
        }
    }

    fn backend(self) -> Backend {
        if matches!(self, Self::Upload | Self::Websocket) {
            Backend::Streams
        } else {
            Backend::Nginx
        }
    }

    fn load(self) -> Load {
        let request = match self {
            Self::Small | Self::Http2 => get("/", ""),
            Self::Browser => get(
                "/orders/1234?tab=items",
                &format!(
                    "{BROWSER}Cookie: session={}; theme=dark; consent={}\r\n",
                    "s".repeat(200),
                    "c".repeat(80)
                ),
            ),
            Self::Post => {
                head("POST", HOST, "/", "Content-Type: text/plain\r\nContent-Length: 1024\r\n")
                    + &"x".repeat(1024)
            }
            Self::Connect => get("/", "Connection: close\r\n"),
            Self::Large => return Load::of(get("/large", ""), LARGE_BYTES),
            Self::Upload => {
                head("POST", HOST, "/upload", &format!("Content-Length: {UPLOAD_BYTES}\r\n"))
                    + &"x".repeat(UPLOAD_BYTES)
            }
            Self::Websocket => {
                let messages = Load::of(streams::message(), streams::MESSAGE_BYTES);
                return Load { is_websocket: true, ..messages };
            }
        };
        Load::of(request, SMALL_BODY.len())
    }

    fn measure(self, contender: &Contender, seconds: f64) -> Result<Round> {
        let load = self.load();
        Round::of(&contender.pids, || match self {
            Self::Http2 => {
                let requests = (HTTP2_REQUESTS_PER_SECOND * seconds) as usize;
                load::http2::run(
                    contender.http2_address,
                    HOST,
                    load.connections,
                    requests,
                    load.length,
                )
            }
            _ => load.run(contender.address, seconds),
        })
    }
}

pub fn run(
    kinds: &[Traffic],
    Effort { rounds, seconds, .. }: Effort,
    chart_file: Option<&Path>,
) -> Result<()> {
    let mut all = Vec::new();
    let mut names = Vec::new();
    for kinds in kinds.chunk_by(|one, other| one.backend() == other.backend()) {
        let testbed = Testbed::with_peers(kinds[0].backend(), PEERS.len())?;
        let mut sent = 0.0;
        for kind in kinds {
            let measure = |side: usize| kind.measure(&testbed.contenders[side], seconds);
            let results = machine::interleave(testbed.contenders.len(), rounds, measure)?;
            if *kind == Traffic::Small {
                print_details(&testbed, &results, seconds)?;
            }
            if *kind != Traffic::Websocket {
                sent += results[0].iter().map(|round| round.load.requests).sum::<f64>();
            }
            all.push((kind.describe(), results));
        }
        let counted = testbed.site.metric("rouse_requests_total", &["200"]);
        ensure!(counted >= sent, "Rouse's metrics missed requests");
        names = testbed.contenders.iter().map(|contender| contender.name.clone()).collect();
    }
    let heads = Vec::from_iter(["Traffic"].into_iter().chain(names.iter().map(String::as_str)));

    let costs = |results: &[Vec<Round>]| {
        Vec::from_iter(
            results.iter().map(|rounds| Sample::from_iter(rounds.iter().map(Round::cpu_micros))),
        )
    };
    let row = |((title, ..), results): &((&str, _, _), Vec<_>)| {
        [title.to_string()]
            .into_iter()
            .chain(costs(results).iter().map(|cost| cost.with_range(1)))
            .collect()
    };
    report::wide_table(
        &format!("CPU µs per request: median (range) of {rounds} rounds"),
        &heads,
        all.iter().map(row),
    );
    for ((title, goal, peers), results) in &all {
        let against = |goal: f64, peers: &[usize]| {
            let (peer, times) = advantage(results, peers);
            let goal_text =
                format!("{title}: {goal} times {}'s requests per CPU-second", names[peer]);
            report::goal(&goal_text, times.with_range(2), times.median() >= goal);
        };
        against(*goal, peers);
        if *title == Traffic::Small.describe().0 {
            against(4.0, &[TRAEFIK]);
        }
    }
    let groups = all.iter().map(|((title, ..), results)| {
        (*title, costs(results).iter().map(|cost| 1.0 / cost.median()).collect())
    });
    chart_file.map_or(Ok(()), |file| chart::write(file, &heads[1..], &Vec::from_iter(groups)))
}

/// Compares Rouse with the best of `peers` round by round, so that a slow spell of the machine
/// affects both sides alike.
pub fn advantage(results: &[Vec<Round>], peers: &[usize]) -> (usize, Sample) {
    let over = |peer: usize| {
        results[peer]
            .iter()
            .zip(&results[0])
            .map(|(theirs, ours)| theirs.cpu_micros() / ours.cpu_micros())
            .collect()
    };
    let all = peers.iter().map(|peer| (*peer, over(*peer)));
    all.min_by(|one: &(_, Sample), other| one.1.median().total_cmp(&other.1.median()))
        .unwrap_or_default()
}

/// Prints what shows whether the proxies or their surroundings set the pace.
fn print_details(testbed: &Testbed, results: &[Vec<Round>], seconds: f64) -> Result<()> {
    let direct = |_| Round::of(&[], || Traffic::Small.load().run(testbed.backend, seconds));
    let direct = machine::interleave(1, results[0].len() as u32, direct)?.remove(0);
    let sample =
        |rounds: &[Round], figure: fn(&Round) -> f64| rounds.iter().map(figure).collect::<Sample>();
    let rate = |rounds| sample(rounds, |round| round.load.per_second()).with_range(0);
    let row = |(contender, rounds): (&Contender, _)| {
        let busy =
            sample(rounds, |round| 100.0 * round.cpu_seconds / round.load.seconds).with_range(0);
        [
            contender.name.clone(),
            rate(rounds),
            busy,
            format!("{:.0}", machine::resident_mib(&contender.pids)),
        ]
    };
    let rows = testbed.contenders.iter().zip(results.iter().map(Vec::as_slice)).map(row);
    let rows = rows.chain([["None".into(), rate(&direct), String::new(), String::new()]]);
    report::table("Small GETs", ["Proxy", "Requests/s", "% of its core", "Memory MiB"], rows);
    Ok(())
}

//! This keeps Rouse under a steady load, with wakes and reloads, and checks that its memory and its descriptors stay
//! level.
//!
//! The run is made of laps that are all alike. Each process is looked at between two laps.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{descriptors, free_address, resident_kib};
use rouse_testkit::{Site, eventually};

use crate::load::{self, Load};
use crate::report::{self, Sample};
use crate::testbed::{self, CERTIFICATE, NGINX_BACKEND};
use crate::traffic::Traffic;
use crate::{machine, program, streams};

/// A connection that a load does not need stays silent for a lap, and must not reach the head timeout.
const LAP: Duration = Duration::from_secs(8);
/// These services sleep after a second without a request, and each is woken twice a lap.
const NAPPERS: usize = 4;
/// The last quarter of the run may have this much more than the second. The first is left to caches and pools.
const MEMORY_MARGIN: f64 = 1.05;
const DESCRIPTOR_MARGIN: f64 = 4.0;

struct Gateway {
    site: Site,
    plain: SocketAddr,
    /// This is the part of the file that no reload changes.
    fixed_tables: String,
}

pub fn run(minutes: u32) -> Result<()> {
    let gateway = Gateway::new()?;
    gateway.configure(0)?;
    let up = gateway.site.up();
    let pids = [machine::proxy_and_controller(&up)?, vec![up.pid()]].concat();
    for name in ["api", "echo", "rpc", "rolling"] {
        gateway.site.await_ready(name, 1);
    }
    let began = Instant::now();
    let mut requests = 0.0;
    let mut laps = Vec::new();
    while began.elapsed() < Duration::from_mins(minutes.into()) {
        requests += gateway.run_lap(laps.len() + 1)?;
        let usage = |pid: &i32| [resident_kib(*pid) as f64 / 1024.0, descriptors(*pid) as f64];
        laps.push(Vec::from_iter(pids.iter().map(usage)));
    }

    let quarters = |process: usize, figure: usize| {
        [0, 1, 2, 3].map(|quarter| {
            let laps = &laps[laps.len() * quarter / 4..laps.len() * (quarter + 1) / 4];
            Sample::from_iter(laps.iter().map(|lap| lap[process][figure])).median()
        })
    };
    let mut rows = Vec::new();
    let mut is_level = true;
    for (process, name) in ["Proxy", "Controller", "Supervisor"].into_iter().enumerate() {
        let [memory, open] = [0, 1].map(|figure| quarters(process, figure));
        is_level &=
            memory[3] <= memory[1] * MEMORY_MARGIN && open[3] <= open[1] + DESCRIPTOR_MARGIN;
        let memory = memory.map(|mib| format!("{mib:.1}")).join(", ");
        rows.push([name.into(), memory, open.map(|count| count.to_string()).join(", ")]);
    }
    let wakes = gateway.site.metric("rouse_wake_duration_seconds_count", &[]);
    let title = format!(
        "{minutes} minutes, with {requests} requests, {wakes} wakes and {} reloads: the median of each quarter",
        laps.len()
    );
    report::table(&title, ["Process", "Memory MiB", "Descriptors"], rows);
    ensure!(is_level, "memory or descriptors have grown");
    Ok(())
}

impl Gateway {
    fn new() -> Result<Self> {
        let site = crate::site()?;
        let plain = free_address();
        testbed::write_certificate(&site)?;
        let this_program = std::env::current_exe()?.display().to_string();
        let in_role = |role| [&this_program[..], role, "127.0.0.1:$(PORT)"];
        let awake = "serverless = { min_replicas = 1, max_concurrency = 1000 }";
        let mut fixed_tables = format!(
            "{tls}[limits]\nmax_requests = 5000\n[server]\naccess_log = \"/dev/null\"\n\
             [services.api]\ncommand = {nginx:?}\nlocal_port = {port}\n{awake}\n\
             [services.echo]\ncommand = {echo:?}\n{awake}\n\
             [services.rpc]\ncommand = {rpc:?}\nbackend_http2 = true\n{awake}\n",
            tls = testbed::tls_table(plain),
            nginx = Vec::from_iter(NGINX_BACKEND.split(' ')),
            port = testbed::write_backend(&site)?.port(),
            echo = in_role("--streams"),
            rpc = in_role("--grpc"),
        );
        for number in 0..NAPPERS {
            fixed_tables += &format!(
                "[services.nap{number}]\ncommand = {:?}\nserverless = {{ idle_seconds = 1 }}\n",
                program::command()?
            );
        }
        Ok(Self { site, plain, fixed_tables })
    }

    /// Each lap's file has a new release of one service, and another service under a new name.
    fn configure(&self, lap: usize) -> Result<()> {
        let command = program::command()?;
        self.site.configure(&format!(
            "{}[services.rolling]\ncommand = {command:?}\nenv.LAP = \"{lap}\"\n\
             serverless = {{ min_replicas = 1, max_concurrency = 1000 }}\n\
             [services.lap{lap}]\ncommand = {command:?}\nserverless = {{}}\n",
            self.fixed_tables
        ));
        Ok(())
    }

    /// Returns how many requests were sent. It fails if any was not answered as it should be.
    fn run_lap(&self, lap: usize) -> Result<f64> {
        let Self { site, plain, .. } = self;
        let seconds = LAP.as_secs_f64();
        let paced = |load, rate| Load { rate: Some(rate), connections: 8, ..load };
        let to_echo = |traffic: Traffic| {
            let load = traffic.load();
            let request = String::from_utf8_lossy(&load.requests[0]).replacen("api.", "echo.", 1);
            Load { requests: vec![request.into()], ..load }
        };
        let tls = Some(load::tls::trusting(&site.path(CERTIFICATE))?);
        let loads = [
            (*plain, paced(Traffic::Small.load(), 500.0)),
            (*plain, paced(Traffic::Connect.load(), 100.0)),
            (*plain, paced(Traffic::Large.load(), 5.0)),
            (*plain, paced(Load::of(get("rolling"), 0), 200.0)),
            (site.listen, Load { tls: tls.clone(), ..paced(Traffic::Browser.load(), 200.0) }),
            (site.listen, Load { tls: tls.clone(), ..paced(to_echo(Traffic::UploadTls), 10.0) }),
        ];
        let over_http2 = Load { tls, ..Traffic::Http2Streams.load() };
        std::thread::scope(|scope| {
            let runs =
                loads.each_ref().map(|(to, load)| scope.spawn(move || load.run(*to, seconds)));
            self.configure(lap)?;
            let mut requests =
                Traffic::Http2Streams.send_over_http2(site.listen, &over_http2, 2000)?.requests;
            requests += load::grpc::run(*plain, "rpc.test.localhost", 16, 0.05)?.requests;
            let mut websocket = Connection::try_open(*plain)?;
            let handshake = streams::handshake().replacen("api.", "echo.", 1);
            ensure!(websocket.send(handshake).try_response()?.status == 101, "it did not switch");
            eventually("the new service answers", || self.is_served(&format!("lap{lap}")));
            for _ in 0..2 {
                for name in (0..NAPPERS).map(|number| format!("nap{number}")) {
                    ensure!(self.is_served(&name), "{name} was not woken");
                }
                sleep(LAP / 3);
            }
            for run in runs {
                requests += run.join().ok().context("a load broke down")??.requests;
            }
            Ok(requests)
        })
    }

    fn is_served(&self, service: &str) -> bool {
        Connection::try_open(self.plain)
            .and_then(|mut client| client.send(get(service)).try_response())
            .is_ok_and(|response| response.status == 200)
    }
}

fn get(service: &str) -> String {
    head("GET", &format!("{service}.test.localhost"), "/", "")
}

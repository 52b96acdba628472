//! This measures wakes of a labelled container beside bare calls to the engine, and what sleeping containers cost.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rouse_testkit::docker::{Sandbox, docker, engine_socket};
use rouse_testkit::{Site, eventually, http};
use serde_json::Value;

use crate::report::{self, Sample};
use crate::{machine, program};

const PORT: u16 = 8080;
const SLEEPERS: usize = 200;
const WINDOW: Duration = Duration::from_secs(20);

/// The two sides take turns with one container, so the gateway must be away while the other has it.
struct Bench {
    site: Site,
    socket: PathBuf,
    container: String,
}

pub fn run(pairs: u32) -> Result<()> {
    let sandbox = Sandbox::new().context("this benchmark needs a Docker engine")?;
    let site = crate::site()?.on_docker(sandbox.clone());
    let bench = Bench { container: create(&site, &sandbox, "api")?, socket: engine_socket(), site };
    let starts =
        machine::interleave(
            2,
            pairs,
            |side| if side == 0 { bench.bare_start() } else { bench.wake() },
        )?;
    docker(["start", &bench.container]);
    let resumes =
        machine::interleave(
            2,
            pairs,
            |side| if side == 0 { bench.bare_unpause() } else { bench.thaw() },
        )?;
    docker(["rm", "--force", &bench.container]);

    let added = |sides: &[Vec<f64>]| {
        Sample::from_iter(sides[0].iter().zip(&sides[1]).map(|(bare, woken)| woken - bare))
    };
    let row = |title: &str, sides: &[Vec<f64>]| {
        let [bare, woken] = [0, 1].map(|side| Sample::from_iter(sides[side].clone()));
        let ratio = format!("{:.2}", woken.median() / bare.median());
        [
            title.into(),
            bare.with_deciles(1),
            woken.with_deciles(1),
            added(sides).with_deciles(1),
            ratio,
        ]
    };
    report::table(
        &format!("A container until it answers: median (10th to 90th percentile) of {pairs} pairs"),
        ["Container", "Bare call, ms", "Through Rouse, ms", "Added, ms", "Ratio"],
        [row("Stopped", &starts), row("Paused", &resumes)],
    );
    for (what, sides) in [("start", &starts), ("unpause", &resumes)] {
        let median = added(sides).median();
        report::goal(
            &format!("at most 10 ms added to a bare {what} at the median"),
            format!("{median:.1} ms"),
            median <= 10.0,
        );
    }
    asleep(&bench.site, &sandbox)
}

/// Makes a labelled container of this program, and returns its name.
fn create(site: &Site, sandbox: &Sandbox, service: &str) -> Result<String> {
    let name = format!("{}-{service}", sandbox.name);
    let mut words = vec![
        "create".into(),
        format!("--name={name}"),
        format!("--network={}", sandbox.network("apps")),
        format!("--expose={PORT}"),
        format!("--env=PORT={PORT}"),
        "--env=HOST=0.0.0.0".into(),
        "--stop-signal=SIGKILL".into(),
        "--label=rouse.enabled=true".into(),
        format!("--label=rouse.name=test/{service}"),
    ];
    words.extend(sandbox.mounts(&site.path("")).iter().map(|mount| format!("--volume={mount}")));
    docker(words.into_iter().chain([sandbox.image.clone()]).chain(program::command()?));
    Ok(name)
}

impl Bench {
    /// Starts the container, learns its address, and asks until it answers.
    fn bare_start(&self) -> Result<f64> {
        settle();
        let began = Instant::now();
        self.call("POST", "start")?;
        let address = self.address()?;
        while http::get(address, "/").is_none() {
            ensure!(began.elapsed() < Duration::from_secs(30), "the container did not start");
            std::thread::sleep(Duration::from_micros(100));
        }
        let took = began.elapsed();
        self.call("POST", "stop")?;
        Ok(took.as_secs_f64() * 1e3)
    }

    fn wake(&self) -> Result<f64> {
        self.site.configure("");
        let _up = self.site.up();
        let took = self.held_request()?;
        self.site.rouse("sleep api");
        Ok(took)
    }

    fn bare_unpause(&self) -> Result<f64> {
        let address = self.address()?;
        self.call("POST", "pause")?;
        settle();
        let began = Instant::now();
        self.call("POST", "unpause")?;
        http::get(address, "/").context("the container did not answer")?;
        Ok(began.elapsed().as_secs_f64() * 1e3)
    }

    /// The gateway leaves the container running when it exits.
    fn thaw(&self) -> Result<f64> {
        self.site.configure("defaults.freeze_seconds = 0.2");
        let _up = self.site.up();
        eventually("it is paused", || {
            self.inspect().is_ok_and(|found| found["State"]["Paused"] == true)
        });
        self.held_request()
    }

    fn held_request(&self) -> Result<f64> {
        settle();
        let began = Instant::now();
        let response = self.site.get_host("api.test.localhost");
        let took = began.elapsed();
        ensure!(response.status == 200 && response.was_held(), "the container was not woken");
        Ok(took.as_secs_f64() * 1e3)
    }

    fn address(&self) -> Result<SocketAddr> {
        let found = self.inspect()?;
        let networks = found["NetworkSettings"]["Networks"].as_object();
        let ip = networks.and_then(|networks| networks.values().next()?["IPAddress"].as_str());
        Ok(SocketAddr::new(ip.context("the container has no address")?.parse()?, PORT))
    }

    fn inspect(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.call("GET", "json")?)?)
    }

    /// Calls the engine itself, since the `docker` command would add its own start. Returns the answer's body.
    fn call(&self, method: &str, action: &str) -> Result<String> {
        let mut engine = UnixStream::connect(&self.socket)?;
        engine.write_all(
            format!("{method} /containers/{}/{action} HTTP/1.0\r\n\r\n", self.container).as_bytes(),
        )?;
        let mut answer = String::new();
        engine.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").context("the engine did not answer")?;
        ensure!(head.starts_with("HTTP/1.0 20"), "{action}: {body}");
        Ok(body.into())
    }
}

/// The engine and the kernel go on cleaning up for a moment after a stop, which is to be neither side's cost.
fn settle() {
    std::thread::sleep(Duration::from_millis(400));
}

fn asleep(site: &Site, sandbox: &Sandbox) -> Result<()> {
    for number in 0..SLEEPERS {
        create(site, sandbox, &format!("s{number}"))?;
    }
    site.configure("");
    let up = site.up();
    let services = site.api("status")["services"].take();
    let sleeping =
        services.as_array().into_iter().flatten().filter(|service| service["state"] == "Sleeping");
    ensure!(sleeping.count() == SLEEPERS, "not every container is asleep");
    let pids = machine::proxy_and_controller(&up)?;
    std::thread::sleep(Duration::from_secs(3));
    let before = machine::cpu_time(&pids)?;
    std::thread::sleep(WINDOW);
    let percent = 100.0 * machine::cpu_time(&pids)?.saturating_sub(before).div_duration_f64(WINDOW);
    report::table(
        &format!(
            "Proxy and controller with {SLEEPERS} sleeping containers, over {} s",
            WINDOW.as_secs()
        ),
        ["Memory MiB", "% of a core"],
        [[format!("{:.1}", machine::resident_mib(&pids)), format!("{percent:.3}")]],
    );
    report::goal(
        "no measurable CPU, which is under 0.1% of a core",
        format!("{percent:.3}%"),
        percent < 0.1,
    );
    Ok(())
}

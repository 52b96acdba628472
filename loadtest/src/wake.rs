//! This measures the way from a request to its answer when nothing is running, with and without the
//! gateway.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rouse_testkit::process::{PYTHON, Running};
use rouse_testkit::{Site, http};

use crate::report::{self, Sample};
use crate::{program, testbed};

pub fn run(wakes: u32) -> Result<()> {
    let site = crate::site()?;
    site.rouse("init");
    let nginx_port = testbed::write_backend(&site)?.port();
    // The native ones have more pairs, since their figures are the ones that can resolve a percentile.
    let programs = [
        (
            "nginx",
            "nginx",
            testbed::NGINX_BACKEND.split(' ').map(String::from).collect(),
            5 * wakes,
        ),
        ("native", "Native server", program::command()?, 5 * wakes),
        ("activated", "The same, handed its socket", program::command()?, 5 * wakes),
        ("python", "Python starter", vec![PYTHON.clone(), "hello.py".into()], wakes),
        ("node", "Node starter", vec!["node".into(), "hello.mjs".into()], wakes),
    ];
    let service = |(name, _, command, _): &(&str, &str, Vec<String>, u32)| {
        let keys = match *name {
            "nginx" => format!("local_port = {nginx_port}"),
            "activated" => "socket_activation = true".into(),
            _ => String::new(),
        };
        format!("[services.{name}]\ncommand = {command:?}\n{keys}\nserverless = {{}}\n")
    };
    site.configure(&programs.iter().map(service).collect::<String>());
    let _up = site.up();
    for (name, ..) in &programs {
        site.put_to_sleep(name);
    }

    let mut rows = Vec::new();
    let mut shares = Vec::new();
    for (name, title, command, count) in &programs {
        let port = if *name == "nginx" { nginx_port } else { 0 };
        let pairs =
            (0..*count).map(|_| Ok((directly(&site, command, port)?, through_rouse(&site, name)?)));
        let pairs: Vec<(f64, f64)> = pairs.collect::<Result<_>>()?;
        let sample = |figure: fn(&(f64, f64)) -> f64| pairs.iter().map(figure).collect::<Sample>();
        let direct = sample(|times| times.0);
        let woken = sample(|times| times.1);
        let added = sample(|times| times.1 - times.0);
        let ratio = format!("{:.2}", woken.median() / direct.median());
        rows.push([
            title.to_string(),
            count.to_string(),
            direct.with_deciles(1),
            woken.with_deciles(1),
            added.with_deciles(1),
            ratio,
        ]);
        shares.push(added);
    }
    let heads =
        ["Program", "Pairs", "Started directly, ms", "Woken by Rouse, ms", "Added, ms", "Ratio"];
    report::table("Cold starts: median (10th to 90th percentile)", heads, rows);
    let [median, p99] = [0.5, 0.99].map(|quantile| shares[0].quantile(quantile));
    let measured = format!("{median:.1} ms and {p99:.1} ms for nginx");
    report::goal(
        "Rouse's share at most 2 ms at the median and 10 ms at p99",
        measured,
        median <= 2.0 && p99 <= 10.0,
    );
    Ok(())
}

/// With a `port` of 0, the program is given any that is free.
fn directly(site: &Site, command: &[String], port: u16) -> Result<f64> {
    let address = TcpListener::bind(("127.0.0.1", port))?.local_addr()?;
    let mut program = Command::new(&command[0]);
    // The environment that Rouse gives, since some variables change how long a runtime takes.
    program.args(&command[1..]).current_dir(site.path("")).env_clear();
    program.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    program
        .env("HOST", "127.0.0.1")
        .env("PORT", address.port().to_string())
        .env("PYTHONUNBUFFERED", "1");
    program.stdout(std::fs::File::create(site.path("direct.log"))?);

    let began = Instant::now();
    let _running = Running::spawn(&mut program);
    while http::get(address, "/").is_none_or(|response| response.status != 200) {
        ensure!(began.elapsed() < Duration::from_secs(30), "{command:?} did not start");
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(began.elapsed().as_secs_f64() * 1e3)
}

fn through_rouse(site: &Site, name: &str) -> Result<f64> {
    let began = Instant::now();
    let response = site.get_host(&format!("{name}.test.localhost"));
    let took = began.elapsed();
    ensure!(response.status == 200 && response.was_held(), "{name} was not woken");
    site.put_to_sleep(name);
    Ok(took.as_secs_f64() * 1e3)
}

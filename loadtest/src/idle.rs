//! This measures what the gateway costs while nothing happens.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rouse_testkit::{Site, eventually, process};

use crate::{machine, program, report};

const SERVICES: usize = 512;
const WINDOW: Duration = Duration::from_secs(20);

pub fn run() -> Result<()> {
    let site = crate::site()?;
    let command = program::command()?;
    let configure = |idle_seconds: u32| {
        let service = |number| {
            format!(
                "[services.s{number}]\ncommand = {command:?}\nserverless.idle_seconds = {idle_seconds}\n"
            )
        };
        site.configure(&(0..SERVICES).map(service).collect::<String>());
    };
    configure(3600);
    let up = site.up();
    let pids = machine::proxy_and_controller(&up)?;
    // Each serves a request, so that its metrics exist, as they would in use.
    for number in 0..SERVICES {
        ensure!(
            site.get_host(&format!("s{number}.test.localhost")).status == 200,
            "s{number} failed"
        );
    }
    let running = measure(&site, "Running", &pids)?;
    let shims: Vec<i32> = pids.iter().copied().flat_map(process::children).collect();
    ensure!(shims.len() == SERVICES, "there are {} shims", shims.len());
    let shim_mib = machine::proportional_mib(&shims) / SERVICES as f64;
    configure(1);
    let (mib, percent) = measure(&site, "Sleeping", &pids)?;

    let row = |title: &str, (mib, percent): (f64, f64)| {
        [title.into(), format!("{mib:.1}"), format!("{percent:.3}")]
    };
    let rows = [row("All asleep", (mib, percent)), row("All running", running)];
    let title = format!(
        "Proxy and controller with {SERVICES} services and no traffic, over {} s",
        WINDOW.as_secs()
    );
    report::table(&title, ["Services", "Memory MiB", "% of a core"], rows);
    println!("\nThe shim of each running instance takes {shim_mib:.2} MiB more.");
    report::goal(
        "under 40 MiB and 0.5% of a core",
        format!("{mib:.1} MiB and {percent:.3}% asleep"),
        mib < 40.0 && percent < 0.5,
    );
    Ok(())
}

/// Returns memory in MiB and CPU in percent, once every service is in `state` and has been scraped.
fn measure(site: &Site, state: &str, pids: &[i32]) -> Result<(f64, f64)> {
    eventually(&format!("every service is {state}"), || {
        site.api("status")["services"]
            .as_array()
            .is_some_and(|all| all.iter().all(|service| service["state"] == state))
    });
    ensure!(
        site.metric("rouse_requests_total", &[]) == SERVICES as f64,
        "a request was not counted"
    );
    // The last reports and idle connections take a second or two to run out.
    std::thread::sleep(Duration::from_secs(3));
    let began = Instant::now();
    let before = machine::cpu_time(pids)?;
    std::thread::sleep(WINDOW);
    let used = machine::cpu_time(pids)?.saturating_sub(before);
    Ok((machine::resident_mib(pids), 100.0 * used.as_secs_f64() / began.elapsed().as_secs_f64()))
}

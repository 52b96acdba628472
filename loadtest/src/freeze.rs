//! This is a request to a frozen instance, beside one to a warm instance of the same program.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rouse_testkit::{Site, eventually, process};

use crate::program;
use crate::report::{self, Sample};

pub fn run(pairs: u32) -> Result<()> {
    let site = crate::site()?;
    let command = program::command()?;
    site.configure(&format!(
        "[services.warm]\ncommand = {command:?}\nserverless = {{}}\n\
         [services.frozen]\ncommand = {command:?}\nserverless.freeze_seconds = 0.1"
    ));
    let _up = site.up();
    for name in ["warm", "frozen"] {
        site.rouse(&format!("wake {name}"));
    }
    let pid = site.status("frozen")["instances"][0]["pid"].as_i64().context("no instance")? as i32;

    let mut times = [Vec::new(), Vec::new()];
    for pair in 0..pairs as usize {
        eventually("it is frozen", || process::state(pid) == Some('T'));
        for index in [pair % 2, 1 - pair % 2] {
            // Each follows a pause, so that neither finds the machine's caches warmer.
            std::thread::sleep(Duration::from_millis(50));
            times[index].push(request(&site, ["warm", "frozen"][index])?);
        }
    }
    let [warm, frozen] = times.map(Sample::from_iter);
    let rows = [("Warm", &warm), ("Frozen", &frozen)]
        .map(|(name, sample)| [name.into(), sample.with_deciles(2)]);
    let title = format!("A frozen instance: median (10th to 90th percentile) of {pairs} requests");
    report::table(&title, ["Instance", "Request, ms"], rows);
    let added = frozen.median() - warm.median();
    report::goal(
        "within 2 ms of a warm one at the median",
        format!("{added:.2} ms more"),
        added <= 2.0,
    );
    Ok(())
}

fn request(site: &Site, name: &str) -> Result<f64> {
    let began = Instant::now();
    let response = site.get_host(&format!("{name}.test.localhost"));
    let took = began.elapsed();
    ensure!(
        response.status == 200 && response.was_held() == (name == "frozen"),
        "{name} was not {name}"
    );
    Ok(took.as_secs_f64() * 1e3)
}

//! This is HTTP/2 load, from h2load.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::{Load, LoadResult, tls};
use crate::peers::HOST;

/// Sends GETs, with as many at once as `load` has connections, and `streams` of them on each connection. It fails
/// unless all succeed and their bodies add up.
pub fn run(
    address: SocketAddr,
    load: &Load,
    target: &str,
    streams: usize,
    requests: usize,
) -> Result<LoadResult> {
    let mut h2load = Command::new("h2load");
    h2load.args([
        format!("--clients={}", load.connections / streams),
        format!("--max-concurrent-streams={streams}"),
        format!("--requests={requests}"),
        format!("--header=:authority: {HOST}"),
        format!("--tls13-ciphers={}", tls::CIPHER_SUITE),
        format!("{}://{address}{target}", rouse_shared::tls::scheme(load.tls.is_some())),
    ]);
    let began = Instant::now();
    let output = h2load.output().context("cannot run h2load")?;
    let seconds = began.elapsed().as_secs_f64();
    let text = String::from_utf8_lossy(&output.stdout);
    let signs = [
        "Application protocol: h2".into(),
        format!("status codes: {requests} 2xx"),
        format!("({}) data", requests * load.length),
    ];
    ensure!(signs.iter().all(|sign| text.contains(sign)), "requests failed:\n{text}");
    Ok(LoadResult { requests: requests as f64, seconds, ..LoadResult::default() })
}

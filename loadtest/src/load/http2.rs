//! This is HTTP/2 load, from h2load.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::LoadResult;

/// Sends GETs, one at a time on each connection. It fails unless all succeed and their bodies add
/// up.
pub fn run(
    address: SocketAddr,
    host: &str,
    connections: usize,
    requests: usize,
    length: usize,
) -> Result<LoadResult> {
    let mut h2load = Command::new("h2load");
    h2load.args([
        format!("--clients={connections}"),
        format!("--requests={requests}"),
        format!("--header=:authority: {host}"),
    ]);
    let began = Instant::now();
    let output = h2load.arg(format!("http://{address}/")).output().context("cannot run h2load")?;
    let seconds = began.elapsed().as_secs_f64();
    let text = String::from_utf8_lossy(&output.stdout);
    let signs = [format!("status codes: {requests} 2xx"), format!("({}) data", requests * length)];
    ensure!(signs.iter().all(|sign| text.contains(sign)), "requests failed:\n{text}");
    Ok(LoadResult { requests: requests as f64, seconds, ..LoadResult::default() })
}

//! This is a client that sends bursts of numbered requests, and never sends one again.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rouse_testkit::http::{Connection, Response, head};
use rouse_testkit::now;
use serde_json::Value;

use super::testbed::Target;

/// This is beyond every deadline and the longest pause together.
const HUNG_AFTER: Duration = Duration::from_secs(90);

#[derive(Clone, Debug)]
pub struct Call {
    /// No other request has this path.
    pub path: String,
    pub target: Target,
    pub gateway: usize,
    pub began: f64,
    pub ended: f64,
    pub outcome: CallOutcome,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallOutcome {
    /// This process answered, and says that it was asked for this path.
    Answered {
        pid: i64,
        path: String,
    },
    Refused(String),
    Broken(ErrorKind),
    Hung,
}

pub fn call(
    client: usize,
    target: &Target,
    addresses: &[[SocketAddr; 2]],
    mut random: Rng,
    is_over: &AtomicBool,
) -> Vec<Call> {
    let mut calls = Vec::new();
    while !is_over.load(Relaxed) {
        let gateway = random.usize(..addresses.len());
        let mut connection = None;
        let listener = addresses[gateway][usize::from(matches!(target, Target::Tenant { .. }))];
        let burst = if matches!(target, Target::Tenant { is_oneshot: true, .. }) { 2 } else { 30 };
        for _ in 0..random.u32(1..=burst) {
            // Now and then one outlasts the idle period.
            let millis = if random.u8(..60) == 0 { 1500 } else { random.u32(..30) };
            let path = format!("/{client}-{}?sleep={}", calls.len(), f64::from(millis) / 1000.0);
            let began = now();
            let outcome =
                match exchange(&mut connection, listener, &request(target, &path, &mut random)) {
                    Ok(response) => classify(&response),
                    Err(error)
                        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) =>
                    {
                        CallOutcome::Hung
                    }
                    Err(error) => CallOutcome::Broken(error.kind()),
                };
            let is_answered = matches!(outcome, CallOutcome::Answered { .. });
            calls.push(Call {
                path,
                target: target.clone(),
                gateway,
                began,
                ended: now(),
                outcome,
            });
            if !is_answered {
                break;
            }
            if connection.is_some() && random.u8(..4) == 0 {
                connection = None;
            }
        }
        drop(connection);
        // Around the idle period, so that requests cross with going to sleep.
        sleep(Duration::from_millis(random.u64(700..4500)));
    }
    calls
}

/// Returns a request with no body, one of a stated length, or a chunked one.
fn request(target: &Target, path: &str, random: &mut Rng) -> String {
    let (method, framing, body) = match random.u8(..3) {
        0 => ("GET", "", ""),
        1 => ("POST", "Content-Length: 2\r\n", "hi"),
        _ => ("POST", "Transfer-Encoding: chunked\r\n", "2\r\nhi\r\n0\r\n\r\n"),
    };
    let function = match target {
        Target::Service(_) => String::new(),
        Target::Tenant { header, .. } => format!("X-Skipper-Function: {header}\r\n"),
    };
    head(method, &format!("{}.test.localhost", target.name()), path, &(function + framing)) + body
}

fn exchange(
    kept: &mut Option<Connection>,
    listener: SocketAddr,
    request: &str,
) -> io::Result<Response> {
    let mut connection = kept.take().map_or_else(|| Connection::try_open(listener), Ok)?;
    connection.socket().set_read_timeout(Some(HUNG_AFTER))?;
    connection.socket().write_all(request.as_bytes())?;
    let response = connection.try_response()?;
    *kept = (response.header("connection") != Some("close")).then_some(connection);
    Ok(response)
}

fn classify(response: &Response) -> CallOutcome {
    let said: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    match (response.status, said["pid"].as_i64(), said["path"].as_str()) {
        (200, Some(pid), Some(path)) => CallOutcome::Answered { pid, path: path.into() },
        (status, ..) => CallOutcome::Refused(
            response.header("x-rouse-reason").map_or_else(|| status.to_string(), Into::into),
        ),
    }
}

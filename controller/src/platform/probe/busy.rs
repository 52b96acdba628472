//! This asks a service's instances at its `busy_check` whether they are at work.

use futures_util::future::join_all;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use rouse_shared::config::Service;
use rouse_shared::link::Endpoint;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Probe;

const MAX_ANSWER_BYTES: usize = 1024;

/// Only status 200 with the body `true` means busy, so that a check which is broken cannot keep a service up for ever.
pub fn is_any_busy(spec: &Service, endpoints: &[Endpoint]) -> impl Future<Output = bool> + use<> {
    let hosts = spec.probe_hosts();
    let ask = |endpoint: &Endpoint| {
        let probe = Probe {
            healthcheck: spec.scaling.busy_check.clone(),
            http2: endpoint.http2,
            ..Probe::of_release(&spec.release, &hosts, endpoint.address)
        };
        timeout(probe.options.timeout(), says_busy(probe))
    };
    let answers = join_all(endpoints.iter().map(ask));
    async { answers.await.contains(&Ok(Some(true))) }
}

/// A program that does not know a host answers 4xx, so then the other hosts are tried.
async fn says_busy(mut probe: Probe) -> Option<bool> {
    let path = probe.healthcheck.take()?;
    for host_index in 0..=probe.hosts.len() {
        probe.host_index = host_index;
        let response =
            probe.request(TcpStream::connect(probe.address).await.ok()?, &path).await.ok()?;
        let status = response.status();
        if !status.is_client_error() {
            let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES)
                .collect()
                .await
                .ok()?
                .to_bytes();
            return Some(
                status == StatusCode::OK && body.trim_ascii().eq_ignore_ascii_case(b"true"),
            );
        }
    }
    None
}

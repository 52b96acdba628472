//! These are a container's probes, asked as a kubelet asks them.

use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::pod::RunningPod;
use crate::http;

const MOST_REDIRECTS: usize = 10;

/// Returns when a probe's verdict is no longer this. Without a probe it never changes.
pub async fn until_not(
    verdict: bool,
    probe: Option<&Probe>,
    pod: &RunningPod,
    container: &Container,
) {
    let Some(probe) = probe else { return std::future::pending().await };
    let needed = if verdict { probe.failure_threshold } else { probe.success_threshold };
    let mut in_a_row = 0;
    let mut pause = seconds(probe.initial_delay_seconds);
    if verdict {
        pause = pause.max(seconds(probe.period_seconds));
    }
    while in_a_row < needed.unwrap_or(1) {
        sleep(pause).await;
        in_a_row = if passes(probe, pod, container).await == verdict { 0 } else { in_a_row + 1 };
        pause = seconds(probe.period_seconds);
    }
}

/// Says whether the startup probe passes before it has used up its failures. No other probe is asked until then.
pub async fn has_started(pod: &RunningPod, container: &Container) -> bool {
    let Some(probe) = &container.startup_probe else { return true };
    sleep(seconds(probe.initial_delay_seconds)).await;
    for _ in 0..probe.failure_threshold.unwrap_or(1) {
        if passes(probe, pod, container).await {
            return true;
        }
        sleep(seconds(probe.period_seconds)).await;
    }
    false
}

/// The API server has filled in the defaults.
fn seconds(field: Option<i32>) -> Duration {
    Duration::from_secs(field.unwrap_or(0).unsigned_abs().into())
}

async fn passes(probe: &Probe, pod: &RunningPod, container: &Container) -> bool {
    timeout(seconds(probe.timeout_seconds), ask(probe, pod, container)).await == Ok(true)
}

/// A gRPC probe only connects.
async fn ask(probe: &Probe, pod: &RunningPod, container: &Container) -> bool {
    let Probe { exec, http_get, tcp_socket, grpc, .. } = probe.clone();
    if let Some(words) = exec.and_then(|exec| exec.command) {
        let words = [pod.enter(), words].concat();
        let status = Command::new(&words[0]).args(&words[1..]).kill_on_drop(true).status();
        return status.await.is_ok_and(|status| status.success());
    }
    let mut headers = http_get.iter().flat_map(|get| get.http_headers.iter().flatten());
    let host = headers.find(|header| header.name == "Host").map(|header| header.value.clone());
    let path = http_get.as_ref().map(|get| get.path.clone().unwrap_or("/".into()));
    let port = match http_get.map(|get| get.port).or(tcp_socket.map(|socket| socket.port)) {
        Some(IntOrString::Int(number)) => Some(number),
        Some(IntOrString::String(name)) => container
            .ports
            .iter()
            .flatten()
            .find(|port| port.name.as_ref() == Some(&name))
            .map(|port| port.container_port),
        None => grpc.map(|grpc| grpc.port),
    };
    let Some(address) = port.map(|port| SocketAddr::from((pod.ip(), port as u16))) else {
        return false;
    };
    let Some(path) = path else { return TcpStream::connect(address).await.is_ok() };
    let get = move || get(address, &host.unwrap_or(address.to_string()), path);
    tokio::task::spawn_blocking(get).await.unwrap_or(false)
}

/// A redirect is followed unless it leads to another host, and then it counts as a pass.
fn get(address: SocketAddr, host: &str, mut path: String) -> bool {
    for _ in 0..MOST_REDIRECTS {
        let Some(response) = http::get_from(address, host, &path) else { return false };
        let location = response
            .header("location")
            .map(|url| url.trim_start_matches(&format!("http://{address}")));
        match location
            .filter(|location| location.starts_with('/') && (300..400).contains(&response.status))
        {
            Some(location) => path = location.into(),
            None => return (200..400).contains(&response.status),
        }
    }
    false
}

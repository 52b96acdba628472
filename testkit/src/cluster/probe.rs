//! This is a container's readiness probe, asked as a kubelet asks it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::http::{self, Connection};

/// Returns when the container's readiness is no longer this. Without a probe it never changes.
pub async fn until_not(is_ready: bool, container: &Container, ip: IpAddr) {
    let Some(probe) = &container.readiness_probe else { return std::future::pending().await };
    // The API server has filled in the defaults.
    let seconds =
        |field: Option<i32>| Duration::from_secs(field.unwrap_or(0).unsigned_abs().into());
    let needed = if is_ready { probe.failure_threshold } else { probe.success_threshold };
    let mut in_a_row = 0;
    let mut pause =
        seconds(if is_ready { probe.period_seconds } else { probe.initial_delay_seconds });
    while in_a_row < needed.unwrap_or(1) {
        sleep(pause).await;
        let passes =
            timeout(seconds(probe.timeout_seconds), ask(probe, container, ip)).await == Ok(true);
        in_a_row = if passes == is_ready { 0 } else { in_a_row + 1 };
        pause = seconds(probe.period_seconds);
    }
}

/// A gRPC probe only connects.
async fn ask(probe: &Probe, container: &Container, ip: IpAddr) -> bool {
    let Probe { exec, http_get, tcp_socket, grpc, .. } = probe.clone();
    if let Some(words) = exec.and_then(|exec| exec.command) {
        return Command::new(&words[0])
            .args(&words[1..])
            .kill_on_drop(true)
            .status()
            .await
            .is_ok_and(|status| status.success());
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
    let Some(address) = port.map(|port| SocketAddr::from((ip, port as u16))) else { return false };
    let ask = tokio::task::spawn_blocking(move || match path {
        Some(path) => {
            let host = host.unwrap_or(address.to_string());
            http::get_from(address, &host, &path)
                .is_some_and(|response| (200..400).contains(&response.status))
        }
        None => Connection::try_open(address).is_ok(),
    });
    ask.await.unwrap_or(false)
}

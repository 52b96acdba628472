//! This answers what the API server asks others: a kubelet for containers' output, metrics-server for
//! their usage, and an admission webhook for leave to write.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

use super::node::Node;

const METRICS: &str = "metrics.k8s.io/v1beta1";
const CPU_WINDOW: Duration = Duration::from_millis(300);

type Options = Query<HashMap<String, String>>;

/// Serves the kubelet's API. It has the API server's own certificate, and so must be on that one's
/// IP address.
pub async fn serve(node: Arc<Node>, address: SocketAddr, certificate: std::path::PathBuf) {
    let chain = CertificateDer::pem_file_iter(&certificate).unwrap().flatten().collect();
    let key = PrivateKeyDer::from_pem_file(certificate.with_extension("key")).unwrap();
    #[expect(deprecated, reason = "the provider that kube uses, and loopback needs no better")]
    let tls = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let resources = json!({
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": METRICS,
        "resources": [{ "name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"] }],
    });
    let routes = Router::new()
        .route("/containerLogs/{namespace}/{pod}/{container}", get(logs))
        .route("/refuse/{code}", post(refuse))
        .route(&format!("/apis/{METRICS}"), get(Json(resources)))
        .route(&format!("/apis/{METRICS}/namespaces/{{namespace}}/pods"), get(usage));
    let listener = Tls(TcpListener::bind(address).await.unwrap(), Arc::new(tls).into());
    axum::serve(listener, routes.with_state(node)).await.unwrap();
}

async fn logs(
    State(node): State<Arc<Node>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    options: Options,
) -> Result<Body, StatusCode> {
    let running = node
        .running_pods
        .lock()
        .unwrap()
        .get(&(namespace, pod))
        .cloned()
        .ok_or(StatusCode::NOT_FOUND)?;
    let index = running
        .containers()
        .iter()
        .position(|candidate| candidate.name == container)
        .ok_or(StatusCode::NOT_FOUND)?;
    let state = running.states.lock().unwrap()[index].clone();
    let start = state.starts - u32::from(options.contains_key("previous") && state.group.is_some());
    let path = running.log(index, start);
    let text = std::fs::read(&path).or(Err(StatusCode::BAD_REQUEST))?;
    let tail = options.get("tailLines").map_or(usize::MAX, |lines| lines.parse().unwrap());
    let kept: usize =
        text.split_inclusive(|&byte| byte == b'\n').rev().take(tail).map(<[u8]>::len).sum();
    let follows = options.contains_key("follow");
    let pieces = futures_util::stream::unfold(Some(text.len() - kept), move |offset| {
        let running = running.clone();
        let path = path.clone();
        async move {
            let offset = offset?;
            sleep(Duration::from_millis(20)).await;
            let state = running.states.lock().unwrap()[index].clone();
            let text = std::fs::read(path).ok()?;
            let goes_on = follows && state.starts == start && state.group.is_some();
            Some((std::io::Result::Ok(text[offset..].to_vec()), goes_on.then_some(text.len())))
        }
    });
    Ok(Body::from_stream(pieces))
}

async fn usage(
    State(node): State<Arc<Node>>,
    Path(namespace): Path<String>,
    options: Options,
) -> Json<Value> {
    let selector = options.get("labelSelector").map_or("", String::as_str);
    let mut running_pods = node.running_pods.lock().unwrap().clone();
    running_pods.retain(|key, running| {
        let mut wanted = selector.split(',').filter_map(|term| term.split_once('='));
        key.0 == namespace
            && wanted
                .all(|(key, value)| running.labels().get(key).is_some_and(|label| label == value))
    });
    let before = totals();
    sleep(CPU_WINDOW).await;
    let after = totals();
    let of_group = |group: i32| {
        let (earlier, _) = before.get(&group)?;
        let (ticks, pages) = after.get(&group)?;
        let seconds = ticks.saturating_sub(*earlier) as f64 / procfs::ticks_per_second() as f64;
        let nanocores = (1e9 * seconds / CPU_WINDOW.as_secs_f64()) as u64;
        Some(
            json!({ "usage": { "cpu": format!("{nanocores}n"), "memory": format!("{}Ki", pages * procfs::page_size() / 1024) } }),
        )
    };
    let items = running_pods.iter().filter_map(|((_, name), running)| {
        let containers: Option<Vec<Value>> = running.states.lock().unwrap().iter().map(|state| of_group(state.group?)).collect();
        Some(json!({ "metadata": { "name": name, "namespace": namespace }, "containers": containers? }))
    });
    Json(
        json!({ "kind": "PodMetricsList", "apiVersion": METRICS, "metadata": {}, "items": items.collect::<Vec<_>>() }),
    )
}

async fn refuse(Path(code): Path<u16>, Json(mut review): Json<Value>) -> Json<Value> {
    let status = json!({ "code": code, "message": "not now", "details": { "retryAfterSeconds": u32::from(code == 429) } });
    review["response"] =
        json!({ "uid": review["request"]["uid"], "allowed": false, "status": status });
    Json(review)
}

/// Returns each process group's CPU time in ticks, and its resident pages.
fn totals() -> HashMap<i32, (u64, u64)> {
    let mut totals: HashMap<i32, (u64, u64)> = HashMap::new();
    for stat in
        procfs::process::all_processes().unwrap().flatten().flat_map(|process| process.stat())
    {
        let total = totals.entry(stat.pgrp).or_default();
        *total = (total.0 + stat.utime + stat.stime, total.1 + stat.rss);
    }
    totals
}

struct Tls(TcpListener, TlsAcceptor);

impl axum::serve::Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            if let Ok((stream, peer)) = self.0.accept().await
                && let Ok(stream) = self.1.accept(stream).await
            {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

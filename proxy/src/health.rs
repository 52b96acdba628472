//! This is the metrics listener: `/metrics`, `/healthz` and `/readyz`.

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use rouse_shared::heap;

use crate::policy::Gateway;

type GatewayState = State<&'static Gateway>;

pub fn router(gateway: &'static Gateway) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(gateway)
}

async fn metrics(State(gateway): GatewayState) -> Response {
    let text = render(gateway);
    heap::shrink();
    match text {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// A proxy that has lost its controller stays ready, because it still serves whatever is awake.
async fn ready(State(gateway): GatewayState) -> (StatusCode, &'static str) {
    if gateway.is_draining() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else if gateway.is_synced() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "waiting for the controller\n")
    }
}

pub fn render(gateway: &Gateway) -> prometheus::Result<String> {
    let services = gateway.services();
    let loads =
        services.iter().map(|service| (service.id.label(), service.requests(), service.streams()));
    gateway.metrics.render(loads)
}

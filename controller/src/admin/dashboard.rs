//! These are the dashboard's files, which are part of the binary. They hold no data, so anyone may
//! have them.

use std::net::{Ipv4Addr, SocketAddr};

use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use rouse_shared::config::Listener;
use rouse_shared::tls::scheme;

use super::Admin;

/// The policy allows nothing inline, nothing from elsewhere, no markup from strings, and no frame
/// around the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! embedded {
    ($content_type:literal, $($name:literal),+) => {
        [$((concat!("/dashboard/", $name), $content_type, include_str!(concat!("../../dashboard/", $name)))),+]
    };
}

pub fn files() -> Router<Admin> {
    let page = [("/", "text/html; charset=utf-8", include_str!("../../dashboard/index.html"))];
    let scripts = embedded!(
        "text/javascript",
        "api.mjs",
        "capacity.mjs",
        "charts.mjs",
        "dom.mjs",
        "format.mjs",
        "instances.mjs",
        "logs.mjs",
        "main.mjs",
        "overview.mjs",
        "parts.mjs",
        "routes.mjs",
        "service.mjs",
        "stacks.mjs",
        "token.mjs",
        "wakes.mjs"
    );
    let all = page
        .into_iter()
        .chain(scripts)
        .chain(embedded!("text/css", "style.css"))
        .chain(embedded!("image/svg+xml", "icon.svg"));
    all.fold(Router::new(), |router, (path, content_type, text)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, content_type)], text)))
    })
}

/// Adds the security headers. Every response gets them, since some hold what programs have printed.
pub async fn protect(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Returns the dashboard's address. The token is in the fragment, which a browser sends nowhere.
pub async fn link(State(Admin { server, token, .. }): State<Admin>) -> Json<String> {
    let listen = server.admin_listen;
    let address = if listen.ip().is_unspecified() {
        SocketAddr::from((Ipv4Addr::LOCALHOST, listen.port()))
    } else {
        listen
    };
    Json(format!("{}://{address}/#token={}", scheme(server.has_tls(Listener::Admin)), token.0))
}

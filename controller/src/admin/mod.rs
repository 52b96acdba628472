//! This is the admin listener: the API, the dashboard, metrics and health.

mod dashboard;
mod guard;
mod lists;
mod overview;
mod peering;
mod services;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use rouse_shared::config::{Listener, Server};
use rouse_shared::heap;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoResponses, OpenApi};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use guard::{Token, TokenError};

use crate::allocator::Allocator;
use crate::api::{Command, ErrorBody};
use crate::driver::Driver;
use crate::link::{Links, Peers};
use crate::metrics::Metrics;
use crate::planner::CommandError;
use crate::platform::{Logs, Owner};

#[derive(Clone)]
pub struct Admin {
    pub server: Arc<Server>,
    pub links: Links,
    pub allocator: Allocator,
    pub metrics: Metrics,
    pub token: Token,
    pub logs: Arc<dyn Logs>,
    /// One of several gateways reaches the owner through this.
    pub peers: Option<Peers>,
    /// This is the key that verifies pools' tokens, as PEM, if there are pools.
    pub public_key: Option<String>,
}

struct Error(StatusCode, String);

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes what `Error` becomes")]
enum Errors {
    /// The body says what is wrong, and what to do about it.
    #[response(status = "default")]
    Any(ErrorBody),
}

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Rouse's admin API",
        description = "admin.sock in the state directory serves all of it. Over TCP, a change needs the token, and so does reading from another machine.",
    ),
    servers((url = "/api/v1")),
    security((), ("token" = [])),
    paths(public_key),
    components(schemas(Command, ErrorBody)),
)]
struct Description;

/// Returns the routes that only the owner can answer, and the description of all.
fn api() -> (Router<Admin>, utoipa::openapi::OpenApi) {
    OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(overview::status))
        .routes(routes!(overview::proxies))
        .routes(routes!(overview::overview))
        .routes(routes!(overview::capacity))
        .routes(routes!(lists::stacks))
        .routes(routes!(lists::routes))
        .routes(routes!(lists::ports))
        .routes(routes!(lists::instances))
        .routes(routes!(services::service))
        .routes(routes!(services::explain))
        .routes(routes!(services::activity))
        .routes(routes!(services::logs))
        .routes(routes!(services::command))
        .split_for_parts()
}

impl Admin {
    pub fn socket_router(&self) -> Router {
        let api = self.owners_api().route("/dashboard-link", get(dashboard::link));
        self.router(api.route("/shutdown", post(begin_shutdown)))
    }

    /// Returns the routes for the TCP listener, which must be served with each connection's peer
    /// address.
    pub fn tcp_router(&self) -> Router {
        self.router(
            self.owners_api()
                .layer(middleware::from_fn_with_state(self.token.clone(), guard::guard)),
        )
    }

    fn router(&self, api: Router<Self>) -> Router {
        dashboard::files()
            .route("/metrics", get(metrics))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            // Outside the API's guard: neither is a secret, and pods fetch the key.
            .route("/api/v1/openapi.json", get(description))
            .route("/api/v1/public-key", get(public_key))
            .nest("/api/v1", api)
            .layer(middleware::map_response(dashboard::protect))
            .with_state(self.clone())
    }

    fn has_tls(&self) -> bool {
        self.server.has_tls(Listener::Services)
    }

    fn owner(&self) -> Owner {
        *self.links.owner.borrow()
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let unavailable = |why| Error(StatusCode::SERVICE_UNAVAILABLE, why);
        if self.owner() != Owner::This {
            let causes =
                self.links.warnings.about(None).into_iter().map(|cause| format!(": {cause}"));
            return Err(unavailable(format!(
                "the controller is starting{}",
                causes.collect::<String>()
            )));
        }
        let answer = self.links.driver.ask(question).await;
        answer.ok_or_else(|| unavailable("the controller is shutting down".into()))
    }
}

/// `rouse up` says this before it stops the proxy.
async fn begin_shutdown(State(admin): State<Admin>) -> Result<Json<()>, Error> {
    admin.ask(Driver::begin_shutdown).await.map(Json)
}

async fn ready(State(admin): State<Admin>) -> Result<&'static str, Error> {
    match admin.owner() {
        Owner::Other(_) => Ok("ready\n"),
        _ => admin.ask(|_| "ready\n").await,
    }
}

async fn description() -> Json<utoipa::openapi::OpenApi> {
    let mut description = api().1;
    description
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    Json(description)
}

/// Returns the key that verifies pools' tokens, as PEM. It is served to anyone.
#[utoipa::path(get, path = "/public-key", security(()), responses((status = OK, body = String), Errors))]
async fn public_key(State(admin): State<Admin>) -> Result<String, Error> {
    admin
        .public_key
        .ok_or(Error(StatusCode::NOT_FOUND, "there is no key, because [pools] is not set".into()))
}

async fn metrics(State(admin): State<Admin>) -> Result<impl IntoResponse, Error> {
    let status = match admin.owner() {
        Owner::Other(_) => None,
        _ => Some(overview::status(State(admin.clone())).await?.0),
    };
    let text = admin
        .metrics
        .render(status.as_ref())
        .map_err(|error| Error(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    tokio::task::spawn_blocking(heap::shrink);
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

impl From<CommandError> for Error {
    fn from(rejection: CommandError) -> Self {
        let status = if rejection == CommandError::Unknown {
            StatusCode::NOT_FOUND
        } else {
            StatusCode::CONFLICT
        };
        Self(status, rejection.to_string())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

//! These are the admin API among several gateways: only the owner knows the answers, so the others
//! pass requests on.

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;

use super::{Admin, Error, api};
use crate::link::Peers;
use crate::platform::Owner;

impl Admin {
    /// Returns the routes for the other controllers, which have shown the secret. They pass nothing
    /// on, so no request can circle.
    pub fn peer_router(&self) -> Router {
        Router::new()
            .route(Peers::LINK_PATH, get(link))
            .nest("/api/v1", api().0)
            .with_state(self.clone())
    }

    pub(super) fn owners_api(&self) -> Router<Self> {
        api().0.layer(middleware::from_fn_with_state(self.clone(), pass_to_owner))
    }
}

async fn pass_to_owner(
    State(admin): State<Admin>,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let (Owner::Other(owner), Some(peers)) = (admin.owner(), &admin.peers) else {
        return Ok(next.run(request).await);
    };
    let unavailable =
        |why: &dyn std::error::Error| Error(StatusCode::SERVICE_UNAVAILABLE, why.to_string());
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    *request.uri_mut() = format!("/api/v1{target}").parse().map_err(|error| unavailable(&error))?;
    Ok(peers.ask(owner, request).await.map_err(|error| unavailable(&error))?.map(Body::new))
}

async fn link(State(admin): State<Admin>, request: Request) -> Response {
    if admin.owner() != Owner::This {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    tokio::spawn(async move {
        if let Ok(stream) = hyper::upgrade::on(request).await {
            admin.links.serve_relayed(TokioIo::new(stream)).await;
        }
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, Peers::LINK_PROTOCOL)])
        .into_response()
}

//! This talks to the running controller through its admin socket.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rouse_controller::api::{Command, ErrorBody, Explanation, ServiceStatus, Status};
use rouse_shared::config::locate_state_dir;
use rouse_shared::name::ServiceId;
use rouse_shared::state_dir::{Socket, StateDir};
use serde::de::DeserializeOwned;

use crate::Misuse;
use crate::args::GatewayArgs;

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Client {
    pub state_dir: StateDir,
}

impl Client {
    pub fn locate(config: &Path, gateway: &GatewayArgs) -> Result<Self> {
        let given = gateway.state_dir.clone().map(StateDir::new);
        Ok(Self { state_dir: given.map_or_else(|| locate_state_dir(config), Ok)? })
    }

    pub async fn status(&self) -> Result<Status> {
        self.call(Method::GET, "status").await
    }

    /// Returns how many proxies are connected. Unlike the status, this costs the same however many
    /// services there are.
    pub async fn proxies(&self) -> Result<usize> {
        self.call(Method::GET, "proxies").await
    }

    pub async fn service(&self, id: &ServiceId) -> Result<ServiceStatus> {
        self.call(Method::GET, &format!("services/{}", escaped(id))).await
    }

    pub async fn explain(&self, id: &ServiceId) -> Result<Explanation> {
        self.call(Method::GET, &format!("services/{}/explain", escaped(id))).await
    }

    pub async fn dashboard_link(&self) -> Result<String> {
        self.call(Method::GET, "dashboard-link").await
    }

    pub async fn begin_shutdown(&self) -> Result<()> {
        self.call(Method::POST, "shutdown").await
    }

    pub async fn find(&self, name: &str) -> Result<ServiceId> {
        Ok(resolve(name, self.status().await?.names())?)
    }

    pub async fn command(&self, id: &ServiceId, command: Command) -> Result<ServiceStatus> {
        self.call(Method::POST, &format!("services/{}/{}", escaped(id), command.name())).await
    }

    /// Returns the output of a service's pods, as it comes.
    pub async fn logs(
        &self,
        id: &ServiceId,
        follow: bool,
        tail: Option<usize>,
    ) -> Result<Incoming> {
        let tail =
            tail.map(|lines| format!("&tail={}", lines.min(i32::MAX as usize))).unwrap_or_default();
        self.open(Method::GET, &format!("services/{}/logs?follow={follow}{tail}", escaped(id)))
            .await
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T> {
        let body = whole(self.open(method, path).await?).await?;
        serde_json::from_slice(&body).context("the controller is of another release of Rouse")
    }

    /// Returns the body of a successful answer.
    async fn open(&self, method: Method, path: &str) -> Result<Incoming> {
        let directory = self.state_dir.path().display();
        let stream = self.state_dir.connect(Socket::Admin).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::PermissionDenied => anyhow!("may not use {directory}; run this as Rouse's own user"),
            _ => anyhow!("Rouse is not running with the state directory {directory}; start it with `rouse up`"),
        })?;
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = Request::builder()
                .method(method)
                .uri(format!("/api/v1/{path}"))
                .header("host", "localhost");
            Ok(sender.send_request(request.body(Empty::<Bytes>::new())?).await?)
        };
        let (head, body) = with_timeout(exchange).await?.into_parts();
        if !head.status.is_success() {
            let said = serde_json::from_slice(&whole(body).await?);
            bail!(said.map_or(head.status.to_string(), |body: ErrorBody| body.error));
        }
        Ok(body)
    }
}

fn escaped(id: &ServiceId) -> String {
    format!("{}/{}", id.app(), id.service().replace('/', "%2F"))
}

async fn whole(body: Incoming) -> Result<Bytes> {
    with_timeout(async { Ok(body.collect().await?.to_bytes()) }).await
}

async fn with_timeout<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(TIMEOUT, step).await.map_err(Into::into).flatten();
    outcome.context("the controller did not answer")
}

/// Returns the service that `name`, `SERVICE` or `APP/SERVICE`, means.
pub fn resolve<'a>(
    name: &str,
    known: impl Iterator<Item = &'a ServiceId> + Clone,
) -> Result<ServiceId, Misuse> {
    let list = |ids: &[&ServiceId]| {
        let more = if ids.len() > 20 { ", ..." } else { "" };
        ids.iter().take(20).map(|id| id.as_str()).collect::<Vec<_>>().join(", ") + more
    };
    let matching: Vec<_> =
        known.clone().filter(|id| id.as_str() == name || id.service() == name).collect();
    match (&matching[..], &known.collect::<Vec<_>>()[..]) {
        ([only], _) => Ok((*only).clone()),
        ([], []) => Err(Misuse(format!("no service is named {name:?}; there are none"))),
        ([], all) => {
            Err(Misuse(format!("no service is named {name:?}; the services are {}", list(all))))
        }
        (several, _) => {
            Err(Misuse(format!("{name:?} is ambiguous; name one of {}", list(several))))
        }
    }
}

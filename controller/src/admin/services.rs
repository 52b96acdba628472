//! These routes concern one service or function.

use std::convert::Infallible;
use std::time::Instant;

use async_trait::async_trait;
use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::route;
use serde::Deserialize;
use tokio::sync::oneshot;
use utoipa::IntoParams;

use super::{Admin, Error, Errors};
use crate::api::{Activity, Command, Explanation, LogQuery, Runtime, ServiceStatus};
use crate::driver::{self, Driver, DriverHandle};
use crate::history::RecentActivity;
use crate::planner::{self, CommandError, Placement};
use crate::platform::InstanceList;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ServicePath {
    /// This is the application, or a function's namespace.
    app: String,
    /// This is the service's name. A function's is `POOL/TENANT`, with the slash escaped.
    service: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct CommandPath {
    command: Command,
}

impl ServicePath {
    fn id(&self) -> Result<ServiceId, CommandError> {
        format!("{}/{}", self.app, self.service).parse().or(Err(CommandError::Unknown))
    }
}

struct ServiceInstances {
    driver: DriverHandle,
    service: ServiceId,
}

#[async_trait]
impl InstanceList for ServiceInstances {
    async fn launched(&self) -> Option<Vec<(InstanceId, Placement)>> {
        let service = self.service.clone();
        let list = move |driver: &mut Driver| {
            let status = driver.planner().status(&service, driver::now())?;
            let launched = status.instances.iter().filter(|instance| instance.address.is_some());
            Some(
                launched
                    .filter_map(|instance| Some((instance.id, *instance.placement.clone()?)))
                    .collect(),
            )
        };
        self.driver.ask(list).await?
    }
}

impl Admin {
    async fn look_up<T: Send + 'static>(
        &self,
        name: &ServicePath,
        read: impl FnOnce(&Driver, &ServiceId, Instant) -> Option<T> + Send + 'static,
    ) -> Result<T, Error> {
        let id = name.id()?;
        Ok(self
            .ask(move |driver| read(driver, &id, driver::now()))
            .await?
            .ok_or(CommandError::Unknown)?)
    }

    pub(super) fn with_warnings(&self, service: ServiceStatus) -> ServiceStatus {
        ServiceStatus { warnings: self.links.warnings.about(Some(&service.name)), ..service }
    }
}

/// Returns a service's state, requests and instances.
#[utoipa::path(get, path = "/services/{app}/{service}", params(ServicePath), responses((status = OK, body = ServiceStatus), Errors))]
pub async fn service(
    State(admin): State<Admin>,
    Path(name): Path<ServicePath>,
) -> Result<Json<ServiceStatus>, Error> {
    let read = |driver: &Driver, id: &ServiceId, now| {
        Some(driver.with_refusals(driver.planner().status(id, now)?.into()))
    };
    Ok(Json(admin.with_warnings(admin.look_up(&name, read).await?)))
}

/// Says why a service has as many instances as it does, as `rouse explain --output json` prints it.
#[utoipa::path(get, path = "/services/{app}/{service}/explain", params(ServicePath), responses((status = OK, body = Explanation), Errors))]
pub async fn explain(
    State(admin): State<Admin>,
    Path(name): Path<ServicePath>,
) -> Result<Json<Explanation>, Error> {
    let read = |driver: &Driver, id: &ServiceId, now| {
        let explanation = Explanation::from(driver.planner().explain(id, now)?);
        let stack_wake = driver.history().stack_wake(id, driver.planner().relatives(id));
        Some(Explanation {
            service: driver.with_refusals(explanation.service),
            stack_wake,
            ..explanation
        })
    };
    let explanation = admin.look_up(&name, read).await?;
    let room = admin.allocator.explain(explanation.service.name.clone()).await;
    Ok(Json(Explanation { service: admin.with_warnings(explanation.service), room, ..explanation }))
}

/// Returns a service's settings, its last half hour, and its latest wakes, events and requests.
#[utoipa::path(get, path = "/services/{app}/{service}/activity", params(ServicePath), responses((status = OK, body = Activity), Errors))]
pub async fn activity(
    State(admin): State<Admin>,
    Path(name): Path<ServicePath>,
) -> Result<Json<Activity>, Error> {
    let has_tls = admin.has_tls();
    let port = admin.server.advertised.port();
    let read = move |driver: &Driver, id: &ServiceId, now| {
        let planner::ServiceStatus { spec, queued_for, .. } = driver.planner().status(id, now)?;
        let own_ports = spec.ports.iter().map(|port| port.protocol.url(port.address));
        let urls = route::urls(&spec.routes, has_tls, port).chain(own_ports).collect();
        let refusal = |command: Command| {
            let cause = driver.planner().check_command(id, command.into()).err()?;
            Some((command.name().into(), cause.to_string()))
        };
        let RecentActivity { series, wakes, events, requests } = driver.history().recent(id, now);
        Some(Activity {
            runtime: Runtime::of(spec),
            urls,
            refused_commands: Command::ALL.into_iter().filter_map(refusal).collect(),
            saved_seconds: driver.history().time_spent(id, now).map(|spent| spent.asleep_seconds),
            queued_ms: queued_for.map(|queued| queued.as_secs_f64() * 1000.0),
            series,
            wakes,
            events,
            requests,
        })
    };
    admin.look_up(&name, read).await.map(Json)
}

/// Returns what a service's instances have printed. Locally, that is at most the last 256 KiB.
#[utoipa::path(get, path = "/services/{app}/{service}/logs", params(ServicePath, LogQuery), responses((status = OK, body = String), Errors))]
pub async fn logs(
    State(admin): State<Admin>,
    Path(name): Path<ServicePath>,
    Query(query): Query<LogQuery>,
) -> Result<impl IntoResponse, Error> {
    let service = admin
        .look_up(&name, |driver, id, _| driver.planner().spec(id).map(|spec| spec.id.clone()))
        .await?;
    let instances =
        Box::new(ServiceInstances { driver: admin.links.driver, service: service.clone() });
    let output = admin
        .logs
        .read(service, query, instances)
        .map_err(|mistake| Error(StatusCode::BAD_REQUEST, mistake.into()))?;
    let body = Body::from_stream(output.map(Ok::<_, Infallible>));
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], body))
}

/// Stops, resumes or wakes a service, or puts it to sleep.
///
/// It answers once the command is stored, with the status that it led to, and does not wait for
/// instances.
#[utoipa::path(post, path = "/services/{app}/{service}/{command}", params(ServicePath, CommandPath), security(("token" = [])), responses((status = OK, body = ServiceStatus), Errors))]
pub async fn command(
    State(admin): State<Admin>,
    Path(name): Path<ServicePath>,
    Path(CommandPath { command }): Path<CommandPath>,
) -> Result<Json<ServiceStatus>, Error> {
    let id = name.id()?;
    let (answer, confirmed) = oneshot::channel();
    let outcome = admin.ask(move |driver| {
        driver.command(&id, command.into(), answer)?;
        let status = driver.planner().status(&id, driver::now());
        status.map(|status| driver.with_refusals(status.into())).ok_or(CommandError::Unknown)
    });
    let status = outcome.await??;
    if let Ok(Err(cause)) = confirmed.await {
        let message = format!("that is done, but will not survive a restart: {cause}");
        return Err(Error(StatusCode::INTERNAL_SERVER_ERROR, message));
    }
    Ok(Json(admin.with_warnings(status)))
}

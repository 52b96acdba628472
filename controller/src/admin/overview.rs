//! These routes describe all services at once.

use std::collections::BTreeMap;
use std::time::Instant;

use axum::Json;
use axum::extract::{self, Query};
use http::StatusCode;

use super::{Admin, Error, Errors};
use crate::api::{Capacity, Overview, PoolSummary, Search, State, Status, Summary};
use crate::driver::{self, Driver};
use crate::platform::LogPlace;

/// Lists every service, pool and function, as `rouse status --output json` prints them.
#[utoipa::path(get, path = "/status", responses((status = OK, body = Status), Errors))]
pub async fn status(extract::State(admin): extract::State<Admin>) -> Result<Json<Status>, Error> {
    let mut status = Status {
        services: Vec::new(),
        pools: Vec::new(),
        functions: Vec::new(),
        port: admin.server.advertised.port(),
        has_tls: admin.has_tls(),
        redirect_port: admin.server.tls.as_ref().and_then(|tls| tls.redirect_port),
        proxies: 0,
        config_errors: Vec::new(),
        warnings: admin.links.warnings.about(None),
        refusals: Vec::new(),
        has_pods: admin.logs.kept_in() == LogPlace::Pods,
        has_containers: admin.logs.kept_in() == LogPlace::Containers,
    };
    let read = |driver: &mut Driver| {
        let services = driver.planner().statuses(driver::now());
        status.services = services.map(|service| driver.with_refusals(service.into())).collect();
        status.refusals = driver.refusals().collect();
        status.pools = driver.pools();
        status.proxies = driver.proxies();
        status.config_errors = driver.config_errors().to_vec();
        status
    };
    let mut status = admin.ask(read).await?;
    status.services.sort_by(|one, other| one.name.cmp(&other.name));
    let all = status.services.into_iter().map(|service| admin.with_warnings(service));
    (status.functions, status.services) = all.partition(|service| service.name.is_function());
    Ok(Json(status))
}

/// Says how many proxies are connected and know every service.
#[utoipa::path(get, path = "/proxies", responses((status = OK, body = usize, content_type = "application/json"), Errors))]
pub async fn proxies(extract::State(admin): extract::State<Admin>) -> Result<Json<usize>, Error> {
    admin.ask(|driver| driver.proxies()).await.map(Json)
}

/// Lists one page of the services, in brief.
#[utoipa::path(get, path = "/overview", params(Search), responses((status = OK, body = Overview), Errors))]
pub async fn overview(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<Overview>, Error> {
    let mut overview = admin.ask(move |driver| summarize(driver, &search, driver::now())).await?;
    overview.warnings.extend(
        admin.links.warnings.about(None).into_iter().map(|warning| format!("Warning: {warning}.")),
    );
    Ok(Json(overview))
}

/// Lists one page of the nodes, each with its room and who has it.
#[utoipa::path(get, path = "/capacity", params(Search), responses((status = OK, body = Capacity), Errors))]
pub async fn capacity(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<Capacity>, Error> {
    let unknown =
        "the room is not known: model is \"none\" in [capacity], or `rouse status` says why";
    let capacity = admin.allocator.holders(search).await;
    capacity.map(Json).ok_or(Error(StatusCode::NOT_FOUND, unknown.into()))
}

fn summarize(driver: &Driver, search: &Search, now: Instant) -> Overview {
    let blank = |pool: crate::api::PoolStatus| {
        let state = match (pool.unassigned, pool.waiting) {
            (1.., _) => State::Running,
            (0, 1..) => State::Waking,
            (0, 0) => State::Sleeping,
        };
        (pool.name.clone(), PoolSummary { pool, state, functions: 0, assigned: 0 })
    };
    let mut pools: BTreeMap<String, PoolSummary> = driver.pools().into_iter().map(blank).collect();
    let matches = search.matcher();
    let mut counts = BTreeMap::new();
    let mut matching = Vec::new();
    let mut saved_seconds = 0.0;
    for status in driver.planner().statuses(now) {
        let spec = status.spec;
        let mut summary = Summary::from(status);
        summary.saved_seconds = driver.history().saved_seconds(&spec.id, now);
        saved_seconds += summary.saved_seconds.unwrap_or_default();
        match pools.get_mut(spec.id.label()) {
            Some(pool) if spec.id.is_function() => {
                pool.functions += 1;
                pool.assigned += summary.ready;
            }
            Some(local) => local.state = summary.state,
            None => {}
        }
        if matches(spec.id.as_str()) || spec.routes.iter().any(|route| matches(&route.host)) {
            *counts.entry(summary.state).or_default() += 1;
            if search.state.is_none_or(|state| state == summary.state) {
                matching.push(summary);
            }
        }
    }
    matching.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    let (page, paging) = search.page_of(matching);
    let unserved = (driver.proxies() == 0)
        .then(|| "No proxy is connected, so no request is being served.".into());
    let unloaded = driver
        .config_errors()
        .iter()
        .map(|problem| format!("The configuration was not reloaded: {problem}"));
    let warnings = unserved.into_iter().chain(unloaded).collect();
    Overview {
        services: page.collect(),
        paging,
        counts,
        pools: pools.into_values().collect(),
        saved_seconds,
        since: driver.history().since,
        warnings,
    }
}

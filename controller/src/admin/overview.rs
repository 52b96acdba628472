//! These routes describe all services at once.

use std::collections::BTreeMap;
use std::time::Instant;

use axum::Json;
use axum::extract::{self, Query};
use http::StatusCode;
use rouse_shared::config::Service;

use super::{Admin, Error, Errors};
use crate::allocator::Allocator;
use crate::api::{
    Capacity, Freed, InstanceKind, Overview, PoolStatus, PoolSummary, Refusals, Search, State,
    Status, Summary, Trouble,
};
use crate::driver::{self, Driver};
use crate::planner::ServiceStatus;
use crate::warnings::Warnings;

const MOST_TROUBLES: usize = 10;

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
        has_pods: admin.logs.instance_kind() == InstanceKind::Pod,
        has_containers: admin.logs.instance_kind() == InstanceKind::Container,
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
    let warnings = admin.links.warnings.clone();
    admin.ask(move |driver| summarize(driver, &warnings, &search, driver::now())).await.map(Json)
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

fn summarize(driver: &Driver, warnings: &Warnings, search: &Search, now: Instant) -> Overview {
    let mut statuses = Vec::from_iter(driver.planner().statuses(now));
    statuses.sort_unstable_by_key(|status| &status.spec.id);
    let time_spent = |status: &ServiceStatus<'_>| driver.history().time_spent(&status.spec.id, now);

    let mut counts = BTreeMap::new();
    let mut matching = Vec::new();
    for status in statuses.iter().filter(|status| search.finds(status.spec)) {
        let state = State::in_lists(status);
        *counts.entry(state).or_default() += 1;
        if search.allows(state) {
            matching.push(status);
        }
    }
    let (page, paging) = search.page_of(matching);
    let summary = |status| Summary {
        saved_seconds: time_spent(status).map(|spent| spent.asleep_seconds),
        ..Summary::from(status)
    };

    let all_spent = Vec::from_iter(statuses.iter().filter_map(time_spent));
    let can_sleep = || statuses.iter().filter(|status| status.spec.can_sleep());
    let asleep = || can_sleep().filter(|status| State::in_lists(status) == State::Sleeping);
    let troubles = troubles(driver, warnings, &statuses);
    Overview {
        services: page.map(summary).collect(),
        paging,
        counts,
        pools: summarize_pools(driver, &statuses),
        saved_seconds: all_spent.iter().map(|spent| spent.asleep_seconds).sum(),
        awake_seconds: all_spent.iter().map(|spent| spent.awake_seconds).sum(),
        since: driver.history().since(),
        can_sleep: can_sleep().count(),
        asleep: asleep().count(),
        freed: freed_by(asleep().map(|status| status.spec), driver.allocator()),
        trouble_count: troubles.len(),
        troubles: troubles.into_iter().take(MOST_TROUBLES).collect(),
        warnings: general_warnings(driver, warnings),
    }
}

fn summarize_pools(driver: &Driver, statuses: &[ServiceStatus<'_>]) -> Vec<PoolSummary> {
    let blank = |pool: PoolStatus| {
        let state = match (pool.unassigned, pool.waiting) {
            (1.., _) => State::Running,
            (0, 1..) => State::Waking,
            (0, 0) => State::Sleeping,
        };
        (pool.name.clone(), PoolSummary { pool, state, functions: 0, assigned: 0 })
    };
    let mut pools: BTreeMap<String, PoolSummary> = driver.pools().into_iter().map(blank).collect();
    for status in statuses {
        match pools.get_mut(status.spec.id.label()) {
            Some(pool) if status.spec.id.is_function() => {
                pool.functions += 1;
                pool.assigned +=
                    status.instances.iter().filter(|instance| instance.is_ready()).count();
            }
            Some(local) => local.state = State::in_lists(status),
            None => {}
        }
    }
    pools.into_values().collect()
}

fn freed_by<'a>(sleeping: impl Iterator<Item = &'a Service>, allocator: &Allocator) -> Freed {
    let mut freed = Freed::default();
    for service in sleeping {
        let Some(request) = allocator.request_of(&service.id) else { continue };
        let replicas = u64::from(service.scaling.awake_replicas.max(1));
        freed.services += 1;
        freed.cpu_milli =
            freed.cpu_milli.saturating_add(request.cpu_milli.saturating_mul(replicas));
        freed.memory_bytes =
            freed.memory_bytes.saturating_add(request.memory_bytes.saturating_mul(replicas));
    }
    freed
}

/// Returns the failures first, then the warnings, and then the refusals.
fn troubles(driver: &Driver, warnings: &Warnings, statuses: &[ServiceStatus<'_>]) -> Vec<Trouble> {
    let about = |status: &ServiceStatus<'_>, text| Trouble {
        service: Some(status.spec.id.to_string()),
        is_service: true,
        text,
    };
    let failing = statuses.iter().filter(|status| status.is_failing);
    let mut troubles = Vec::from_iter(failing.map(|status| about(status, status.reason.clone())));
    for status in statuses {
        let own_warnings = warnings.about(Some(&status.spec.id));
        troubles.extend(own_warnings.into_iter().map(|warning| about(status, warning)));
    }
    let is_service = |name: &str| name.parse().is_ok_and(|id| driver.planner().spec(&id).is_some());
    troubles.extend(driver.refusals().map(|Refusals { service, reason, keys, count, .. }| {
        Trouble {
            is_service: service.as_deref().is_some_and(is_service),
            service,
            text: format!("{count} refused with {reason}; raise {}", keys.join(" or ")),
        }
    }));
    troubles
}

fn general_warnings(driver: &Driver, warnings: &Warnings) -> Vec<String> {
    let unserved = (driver.proxies() == 0)
        .then(|| "No proxy is connected, so no request is being served.".into());
    let unloaded = driver
        .config_errors()
        .iter()
        .map(|problem| format!("The configuration was not reloaded: {problem}"));
    let of_platform =
        warnings.about(None).into_iter().map(|warning| format!("Warning: {warning}."));
    unserved.into_iter().chain(unloaded).chain(of_platform).collect()
}

//! These routes list what all services have: their stacks, their routes, their ports and their instances.

use std::collections::HashSet;
use std::time::Instant;

use axum::Json;
use axum::extract::{self, Query};
use rouse_shared::name::ServiceId;
use rouse_shared::route::Route;

use super::{Admin, Error, Errors};
use crate::api::{
    InstanceEntry, InstanceKind, InstancePage, InstanceStatus, PortEntry, PortPage, RouteEntry,
    RoutePage, Search, Side, Stack, StackMember, StackPage, State, Summary, what_runs,
};
use crate::driver;
use crate::planner::{Instance, Planner, ServiceStatus};

/// Thousands of services may share one dependency.
const MOST_MEMBERS: usize = 50;

/// Lists one page of the stacks: the sets of services that dependencies and groups join.
#[utoipa::path(get, path = "/stacks", params(Search), responses((status = OK, body = StackPage), Errors))]
pub async fn stacks(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<StackPage>, Error> {
    admin.ask(move |driver| list_stacks(driver.planner(), &search, driver::now())).await.map(Json)
}

/// Lists one page of the routes, each with the services that it leads to.
#[utoipa::path(get, path = "/routes", params(Search), responses((status = OK, body = RoutePage), Errors))]
pub async fn routes(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<RoutePage>, Error> {
    let has_tls = admin.has_tls();
    let port = admin.server.advertised.port();
    let url = move |route: &Route| route.url(has_tls, port);
    admin
        .ask(move |driver| list_routes(driver.planner(), &search, url, driver::now()))
        .await
        .map(Json)
}

/// Lists one page of the ports at which the gateway listens for single services, such as databases.
#[utoipa::path(get, path = "/ports", params(Search), responses((status = OK, body = PortPage), Errors))]
pub async fn ports(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<PortPage>, Error> {
    admin.ask(move |driver| list_ports(driver.planner(), &search, driver::now())).await.map(Json)
}

/// Lists one page of the processes, containers or pods. Someone else's containers and workloads are listed while they sleep too.
#[utoipa::path(get, path = "/instances", params(Search), responses((status = OK, body = InstancePage), Errors))]
pub async fn instances(
    extract::State(admin): extract::State<Admin>,
    Query(search): Query<Search>,
) -> Result<Json<InstancePage>, Error> {
    let kind = admin.logs.instance_kind();
    admin
        .ask(move |driver| list_instances(driver.planner(), kind, &search, driver::now()))
        .await
        .map(Json)
}

fn list_stacks(planner: &Planner, search: &Search, now: Instant) -> StackPage {
    let mut seen: HashSet<&ServiceId> = HashSet::new();
    let mut matching: Vec<Vec<&ServiceId>> = Vec::new();
    for service in planner.specs().filter(|service| search.finds(service)) {
        if !seen.contains(&service.id) {
            let members = Vec::from_iter(planner.relatives(&service.id));
            seen.extend(&members);
            matching.extend((members.len() > 1).then_some(members));
        }
    }
    matching.sort_by_cached_key(|members| members.iter().copied().min());

    let member = |status: &ServiceStatus<'_>| StackMember {
        service: Summary::from(status),
        depends_on: status.spec.depends_on.clone(),
        group: status.spec.group.clone(),
    };
    let stack = |members: Vec<&ServiceId>| {
        let statuses = Vec::from_iter(members.iter().filter_map(|id| planner.status(id, now)));
        Stack {
            members: statuses.iter().take(MOST_MEMBERS).map(member).collect(),
            member_count: statuses.len(),
            asleep: statuses
                .iter()
                .filter(|status| State::in_lists(status) == State::Sleeping)
                .count(),
        }
    };
    let (page, paging) = search.page_of(matching);
    StackPage { stacks: page.map(stack).collect(), paging }
}

fn list_routes(
    planner: &Planner,
    search: &Search,
    url: impl Fn(&Route) -> String,
    now: Instant,
) -> RoutePage {
    let mut matching: Vec<(&Route, &ServiceId)> = Vec::new();
    for service in planner.specs() {
        let is_named = search.is_in(service.id.as_str());
        let found = service.routes.iter().filter(|route| is_named || search.finds_route(route));
        matching.extend(found.map(|route| (route, &service.id)));
    }
    matching.sort_by(|(one, _), (other, _)| {
        (&one.host, one.precedence(), &one.prefix).cmp(&(
            &other.host,
            other.precedence(),
            &other.prefix,
        ))
    });
    // Each side of a split has a copy of its route.
    matching.dedup_by(|(one, _), (other, _)| one == other && !one.services.is_empty());

    let side = |service: &ServiceId, share: f64| {
        let status = planner.status(service, now)?;
        let fallback = status.spec.policy.fallback.clone();
        Some(Side { service: service.clone(), state: State::in_lists(&status), share, fallback })
    };
    let entry = |(route, owner): (&Route, &ServiceId)| {
        let total: f64 = route.services.values().copied().map(f64::from).sum();
        let sides = if route.services.is_empty() {
            Vec::from_iter(side(owner, 1.0))
        } else {
            let weights = route.services.iter();
            weights
                .filter_map(|(service, weight)| side(service, f64::from(*weight) / total))
                .collect()
        };
        RouteEntry { url: url(route), route: route.clone(), sides }
    };
    let (page, paging) = search.page_of(matching);
    RoutePage { routes: page.map(entry).collect(), paging }
}

fn list_ports(planner: &Planner, search: &Search, now: Instant) -> PortPage {
    let services = planner.specs().filter(|service| search.finds(service));
    let mut matching = Vec::from_iter(
        services.flat_map(|service| service.ports.iter().map(|port| (port, &service.id))),
    );
    matching.sort_unstable_by_key(|(port, service)| (port.address.port(), *service));
    let (page, paging) = search.page_of(matching);
    let entries = page.filter_map(|(port, service)| {
        Some(PortEntry {
            address: port.address,
            protocol: port.protocol,
            databases: port.databases.clone(),
            allowed_networks: port.allowed_networks.iter().map(ToString::to_string).collect(),
            service: Summary::from(&planner.status(service, now)?),
        })
    });
    PortPage { ports: entries.collect(), paging }
}

fn list_instances(
    planner: &Planner,
    kind: InstanceKind,
    search: &Search,
    now: Instant,
) -> InstancePage {
    let mut statuses = Vec::from_iter(planner.statuses(now));
    statuses.sort_unstable_by_key(|status| &status.spec.id);
    let is_named = |instance: &Instance| {
        let pod = instance.placement.as_ref().map(|placement| placement.name.as_str());
        instance.container.as_deref().or(pod).is_some_and(|name| search.is_in(name))
    };
    let mut matching = Vec::new();
    for status in &statuses {
        let is_found = search.finds(status.spec);
        let found = status.instances.iter().filter(|instance| is_found || is_named(instance));
        matching.extend(found.map(|instance| (status, Some(instance))));
        if is_found && status.instances.is_empty() && status.spec.release.is_borrowed() {
            matching.push((status, None));
        }
    }
    let (page, paging) = search.page_of(matching);
    let entries = page.map(|(status, instance)| InstanceEntry {
        service: status.spec.id.clone(),
        state: State::in_lists(status),
        runs: what_runs(&status.spec.release),
        instance: instance.map(InstanceStatus::from),
    });
    InstancePage { kind, instances: entries.collect(), paging }
}

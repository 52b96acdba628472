//! These are the rules for routes and fallbacks that hold across all files: no two routes claim the same requests, and
//! whatever they name is a service that speaks HTTP.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::reader::{Entry, Position, Table};
use super::relations::Named;
use super::routes::{self, DeclaredRoute, PrefixSettings};
use super::service::{Service, ServiceSettings};
use crate::name::ServiceId;
use crate::route::{Claim, Origin, Route};

/// A service's snapshot has all routes that name it, and must fit into one message of the link.
const MAX_ROUTE_BYTES_PER_SERVICE: usize = 3 << 20;

/// This says what a document is, as far as its routes care.
#[derive(Clone, Copy)]
pub(super) enum Author<'a> {
    File,
    /// The document was made from this service's labels or annotations.
    Description {
        service: &'a ServiceId,
        /// Whether the services that it names exist is for the platform to judge.
        may_name_unknown: bool,
    },
}

#[derive(Default)]
pub(super) struct Routing<'a> {
    claims: HashMap<Claim, Claimant<'a>>,
    /// Each route of `[[routes]]` is here with the place of its host, to be given to the services that it names.
    undelivered: Vec<(Route, Position<'a>)>,
    references: Vec<(Named<'a>, Author<'a>)>,
}

#[derive(Clone)]
struct Claimant<'a> {
    /// A route of the short form belongs to this service.
    service: Option<ServiceId>,
    origin: Option<Origin>,
    /// A label has no position that its author would know.
    position: Option<Position<'a>>,
}

impl<'a> Routing<'a> {
    /// Begins with the claims of services that were read earlier.
    pub fn beside(settled: &[Service]) -> Self {
        let mut claims = HashMap::new();
        for service in settled {
            for route in &service.routes {
                let claimant = Claimant::of(route, Some(&service.id), None);
                claims.extend(route.claims().map(|claim| (claim, claimant.clone())));
            }
        }
        Self { claims, ..Self::default() }
    }

    /// Returns the routes of a service's own table: its own host, for every path, and then the `listed` hosts, each for
    /// its `path_prefix`.
    pub fn read_short_form(
        &mut self,
        id: &ServiceId,
        own_host: String,
        listed: &[(&str, Entry<'a>)],
        table: &Table<'a>,
        author: Author<'a>,
    ) -> Vec<Route> {
        if let Some(entry) = PrefixSettings::path_prefix(table).filter(|_| listed.is_empty()) {
            entry.warn("has no effect on the service's own host", "add the `hosts` that it shares");
        }
        let shared = routes::read_prefix(table);
        let listed = listed.iter().filter_map(|(text, entry)| {
            let route = Route { host: routes::read_host(text, entry)?, ..shared.clone() };
            Some((route, Position::clone(entry)))
        });
        let all = [(Route::of_host(own_host), Position::clone(table))].into_iter().chain(listed);
        all.filter(|(route, position)| self.claim(route, Some(id), position, author))
            .map(|(route, _)| route)
            .collect()
    }

    pub fn read_fallback(
        &mut self,
        id: &ServiceId,
        table: &Table<'a>,
        author: Author<'a>,
    ) -> Option<ServiceId> {
        let named = Named::read(&ServiceSettings::fallback(table)?, id.app())?;
        if named.id == *id {
            return named.position.error("names the service itself", "name another, or remove it");
        }
        let fallback = named.id.clone();
        self.references.push((named, author));
        Some(fallback)
    }

    /// Reads `[[routes]]`. A service's short name is one of `app`.
    pub fn read_long_form(&mut self, entry: &Entry<'a>, app: &str, author: Author<'a>) {
        if !entry.raw().is_array() {
            return entry
                .refuse("expected a list of routes", "begin each with the heading [[routes]]");
        }
        let source = match author {
            Author::File => entry.file_name(),
            Author::Description { service, .. } => service.to_string(),
        };
        for (index, item) in entry.items().unwrap_or_default().iter().enumerate() {
            let origin = Origin { source: source.clone(), index };
            let declared = item.table().and_then(|table| DeclaredRoute::read(&table, app, origin));
            let Some(DeclaredRoute { route, hosts, services }) = declared else { continue };
            // On Kubernetes a route lasts only as long as the service that declares it has it.
            if let Author::Description { service, .. } = author
                && !route.services.contains_key(service)
            {
                let fix =
                    format!("add {} = 0, or declare the route on one of those", service.service());
                item.refuse(format!("{service} is not among its `services`"), fix);
                continue;
            }
            for (host, position) in hosts {
                let route = Route { host, ..route.clone() };
                if self.claim(&route, None, &position, author) {
                    self.undelivered.push((route, position));
                }
            }
            self.references.extend(services.into_iter().map(|named| (named, author)));
        }
    }

    /// Checks the names, and gives each route to the `services` that it names. The `settled` ones may be named too, and
    /// the `skipped` ones have no `serverless` table.
    pub fn resolve(
        self,
        services: &mut [Service],
        settled: &[Service],
        skipped: &HashSet<ServiceId>,
    ) {
        let all = services.iter().chain(settled).filter(|service| !service.is_pool);
        let known: HashMap<&ServiceId, &Service> =
            all.map(|service| (&service.id, service)).collect();
        for (Named { id, position }, author) in &self.references {
            match (known.get(id), author) {
                (Some(service), _) if service.release.protocol.is_http() => {}
                (Some(_), _) => position.refuse(
                    format!("{id} does not speak HTTP"),
                    "name a service that does; clients of the others connect to their `listen`",
                ),
                (None, Author::Description { may_name_unknown: true, .. }) => {}
                (None, _) if skipped.contains(id) => position.refuse(
                    format!("Rouse does not run {id}"),
                    format!("add the heading [services.{}.serverless]", id.service()),
                ),
                (None, _) => {
                    let usual = match author {
                        Author::File => {
                            "name a key of [services], or \"APP/SERVICE\" for one in another file"
                        }
                        Author::Description { .. } => {
                            "name a service of the same project that has rouse.enabled=true"
                        }
                    };
                    position.refuse(
                        format!("there is no service {id}"),
                        Named::fix_for(id, services, usual),
                    );
                }
            }
        }

        let mut delivered: HashMap<ServiceId, (Vec<Route>, usize)> = HashMap::new();
        for (route, position) in self.undelivered {
            let size = serde_json::to_vec(&route).map_or(0, |json| json.len());
            for id in route.services.keys() {
                let (routes, bytes) = delivered.entry(id.clone()).or_default();
                *bytes += size;
                if *bytes <= MAX_ROUTE_BYTES_PER_SERVICE {
                    routes.push(route.clone());
                } else {
                    position.refuse(
                        format!("the routes that name {id} take more than 3 MiB"),
                        "merge some, with a wildcard host or a shorter prefix",
                    );
                }
            }
        }
        for service in services.iter_mut().filter(|service| service.release.protocol.is_http()) {
            service.routes.extend(delivered.remove(&service.id).unwrap_or_default().0);
            // Most services have one route, and a vector begins with room for four.
            service.routes.shrink_to_fit();
        }
    }

    /// Says whether the route's requests were still free. A service may list one of its own hosts twice.
    fn claim(
        &mut self,
        route: &Route,
        service: Option<&ServiceId>,
        position: &Position<'a>,
        author: Author<'a>,
    ) -> bool {
        if let Some(earlier) = route.claims().find_map(|claim| self.claims.get(&claim)) {
            if service.is_none() || earlier.service.as_ref() != service {
                position.refuse(
                    format_args!("{route} already belongs to {earlier}"),
                    "keep one of the two, or tell them apart by path, method or header; one route can list several `services`",
                );
            }
            return false;
        }
        let position = matches!(author, Author::File).then(|| position.clone());
        let claimant = Claimant::of(route, service, position);
        self.claims.extend(route.claims().map(|claim| (claim, claimant.clone())));
        true
    }
}

impl<'a> Claimant<'a> {
    fn of(route: &Route, holder: Option<&ServiceId>, position: Option<Position<'a>>) -> Self {
        let service = holder.filter(|_| route.origin.is_none()).cloned();
        Self { service, origin: route.origin.clone(), position }
    }
}

impl fmt::Display for Claimant<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.service, &self.origin, &self.position) {
            (Some(service), _, Some(position)) => write!(f, "{service}, by {position}"),
            (Some(service), _, None) => write!(f, "{service}"),
            (None, _, Some(position)) => write!(f, "{position}"),
            (None, Some(origin), None) => write!(f, "{origin}"),
            (None, None, None) => write!(f, "another route"),
        }
    }
}

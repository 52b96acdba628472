//! This is an application file's top level, and the rules that hold across all of them.

use std::collections::{HashMap, HashSet};

use serde_json::json;

use super::Overrides;
use super::defaults::{Defaults, DefaultsTable, Profile, TopProfileSetting};
use super::environment::{Environment, EnvironmentKeys};
use super::hakopod;
use super::limits::{Limits, LimitsSettings};
use super::pools::{Pools, PoolsSettings};
use super::reader::{Entry, Table};
use super::release::ServiceProgramSettings;
use super::routes::{self, PrefixSettings};
use super::routing::{Author, Routing};
use super::secret_scope::SecretScopes;
use super::server::Server;
use super::service::{self, Service, ServiceContext, ServiceSettings};
use super::service_port::{PortSettings, Protocol};
use super::setting::kinds::{shape, switch};
use super::setting::{Key, Shape, settings};
use super::stacks::{Declaration, Stacks};
use super::workload::Workload;
use crate::host;
use crate::name::{NAME_RULE, ServiceId, is_name};

/// These keys are for the rest of Hakopod's platform.
const WITHOUT_EFFECT: [&str; 3] = ["networks", "volumes", "recovery"];

settings! {
    struct AppSettings {
        /// Every service inherits the `env`, `env_file` and `secrets` at the top of its file. A service's own value wins.
        inject_env: bool = switch().or(false),
    }
    by_hand {
        /// This is the version of the file's format. It must be 1, or absent.
        schema_version: shape(json!({ "const": 1 })),
        /// This names the application. A file that has services must have it.
        name: shape(json!({ "type": "string", "pattern": "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" })),
        /// These are the services, by name.
        services: Shape::Map(Box::new(Shape::Shared("service", Box::new(Shape::Table(service::keys()))))),
        /// Each route leads some requests to one service, or divides them between several. See [Routes](routes.md).
        routes: Shape::List(Box::new(Shape::Table(routes::keys()))),
        /// These host names each lead to a service: `"www.example.com" = "web"`.
        domains: Shape::Map(Box::new(shape(json!({ "type": "string" })))),
    }
}

/// Returns the keys that any application's file may have at its top.
pub(super) fn keys() -> Vec<Key> {
    let ignored = WITHOUT_EFFECT.map(hakopod::key_without_effect);
    let applied = [
        AppSettings::keys(),
        TopProfileSetting::keys(),
        DefaultsTable::keys(),
        EnvironmentKeys::keys(),
    ];
    applied.into_iter().flatten().chain(ignored).collect()
}

/// This holds the services of every application read so far.
pub(super) struct Catalog<'a> {
    server: &'a Server,
    limits: LimitsSettings,
    /// The installation's limits are those of the `app` profile as soon as anything has it.
    profile: Profile,
    /// These are the names that no further file may have. Labelled containers each have a file, and may share one.
    apps: Option<HashSet<String>>,
    /// These were read earlier, and are only here to be named and to be in the way.
    settled: &'a [Service],
    routing: Routing<'a>,
    local_ports: HashMap<u16, ServiceId>,
    workloads: HashMap<Workload, ServiceId>,
    containers: HashMap<String, ServiceId>,
    secret_scopes: SecretScopes,
    services: Vec<Service>,
    /// This has an entry for each of the services that are not pools, in their order.
    declarations: Vec<Declaration<'a>>,
    /// These have no `serverless` table.
    skipped: HashSet<ServiceId>,
    /// These services have a mistake in them, or in what they inherit.
    faulty: HashSet<ServiceId>,
}

impl<'a> Catalog<'a> {
    pub fn new(server: &'a Server, limits: LimitsSettings, profile: Profile) -> Self {
        Self {
            server,
            limits,
            profile,
            apps: Some(HashSet::new()),
            settled: &[],
            routing: Routing::default(),
            local_ports: HashMap::new(),
            workloads: HashMap::new(),
            containers: HashMap::new(),
            secret_scopes: SecretScopes::default(),
            services: Vec::new(),
            declarations: Vec::new(),
            skipped: HashSet::new(),
            faulty: HashSet::new(),
        }
    }

    /// Makes this a catalog of labelled containers, which come after the services of the files.
    pub fn beside(self, settled: &'a [Service]) -> Self {
        Self { apps: None, settled, routing: Routing::beside(settled), ..self }
    }

    /// Returns `app` as soon as anything has that profile.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    pub fn count(&self) -> usize {
        self.services.len()
    }

    /// Holds the services to each other and to the installation's limits. Returns the limits, the services, and which
    /// of those are faulty.
    pub fn finish(mut self) -> (Limits, Vec<Service>, HashSet<ServiceId>) {
        let routing = std::mem::take(&mut self.routing);
        let Self { server, services, declarations, settled, skipped, faulty, .. } = &mut self;
        let services = &mut services[..declarations.len()];
        Stacks { services, declarations, settled, skipped, faulty }.resolve(server);
        routing.resolve(services, settled, skipped);

        let limits = self.limits.under(self.profile);
        let Limits { max_services, max_requests, .. } = limits;
        let room = (max_services as usize).saturating_sub(self.settled.len());
        if let Some(Declaration { position, .. }) = self.declarations.get(room) {
            position.refuse(
                format!("the installation may have {max_services} services, and this is one more"),
                "raise limits.max_services",
            );
            let excess = self.services.iter().skip(room);
            self.faulty.extend(excess.map(|service| service.id.clone()));
        }
        for (service, Declaration { position, .. }) in self.services.iter().zip(&self.declarations)
        {
            let most = service.policy.most_requests(service.scaling.max_replicas);
            if most >= max_requests && !limits.fair_share {
                let most =
                    if service.scaling.is_auto { "any number of".into() } else { most.to_string() };
                position.warn(
                    format!("may hold {most} requests, which leaves none of the gateway's {max_requests} to other services"),
                    "raise limits.max_requests, lower max_concurrency or queue_depth, or set limits.fair_share = true",
                );
            }
        }
        (limits, self.services, self.faulty)
    }

    pub fn add_app(&mut self, root: &Table<'a>, defaults: &Defaults<'a>, author: Author<'a>) {
        if let Some(entry) = AppSettings::schema_version(root)
            && entry.raw().as_integer().is_none_or(|version| version.as_str() != "1")
        {
            entry.refuse(
                "not a version that this release of Rouse reads",
                "write schema_version = 1, without quotes",
            );
        }
        let without_effect = WITHOUT_EFFECT.into_iter().filter_map(|key| root.get(key));
        without_effect.filter(|entry| !entry.is_empty()).for_each(hakopod::note_without_effect);
        let services = AppSettings::services(root).and_then(|entry| entry.table());
        let app = self.name(root, services.is_some());
        let platform = &self.server.platform;
        let errors_before = root.error_count();
        let environment = inherited(root, self.server);
        let inherits_mistake = defaults.is_faulty || root.error_count() > errors_before;
        let has_body_limit = self.limits.max_body_bytes.is_some();
        let context = ServiceContext {
            platform,
            defaults,
            environment: &environment,
            has_body_limit,
            has_hakopod_defaults: self.server.hakopod_defaults,
        };
        let mut domains = domains(root);

        for (name, entry) in services.iter().flat_map(Table::entries) {
            let errors_before = root.error_count();
            let domains = domains.remove(name).unwrap_or_default();
            let Some(table) = entry.table().map(Table::ignoring_empty_values) else { continue };
            let Some(serverless) = ServiceSettings::serverless(&table) else {
                let fix = format!("add the heading [services.{name}.serverless] if Rouse should");
                table.notice(
                    "has no `serverless` table, so Rouse does not run it",
                    fix.escape_debug(),
                );
                self.skipped.extend(ServiceId::new(app.unwrap_or("unnamed"), name));
                continue;
            };
            // Under a bad name the services are still judged, so that one run reports everything.
            let Ok(id) = ServiceId::new(app.unwrap_or("unnamed"), name) else {
                table.refuse("not a valid service name", format!("use {NAME_RULE}"));
                continue;
            };
            let port = PortSettings::of(&table);
            let hosts = listed_hosts(&table, domains);
            let own_host = self.own_host(&id);
            let (mut routes, mut fallback, mut server_names) = Default::default();
            if port.protocol.is_http() {
                routes = self.routing.read_short_form(&id, own_host, &hosts, &table, author);
                fallback = self.routing.read_fallback(&id, &table, author);
            } else {
                server_names = read_server_names(own_host, &hosts, port.protocol, &table);
            }
            if let Some(serverless) = serverless.table() {
                let protocol = port.protocol;
                self.declarations.push(Declaration::read(&table, id.app(), port, server_names));
                let (mut service, profile) =
                    Service::read(id.clone(), routes, protocol, &table, serverless, &context);
                service.policy.fallback = fallback;
                if profile == Profile::App {
                    self.profile = profile;
                }
                self.add(service, &table);
            }
            if inherits_mistake || root.error_count() > errors_before {
                self.faulty.insert(id);
            }
        }
        for (_, entry) in domains.into_values().flatten() {
            entry.refuse("names a service that is not in this file", "use a key of [services]");
        }
        if let Some(entry) = AppSettings::routes(root) {
            self.routing.read_long_form(&entry, app.unwrap_or("unnamed"), author);
        }
        root.finish();
    }

    /// Reads `[pools.local]`. Each is a service without routes, whose instances are there to be
    /// claimed.
    pub fn add_pools(&mut self, root: &Table<'_>) {
        let local = Pools::table(root).and_then(|pools| PoolsSettings::local(&pools)?.table());
        let (Some(local), Some(settings)) = (local, &self.server.pools) else {
            return;
        };
        if self.server.platform.capabilities().has_own_pools {
            return local.notice(
                "has no effect on Kubernetes",
                "there, a pool is a Deployment with the label skipper/deployment",
            );
        }
        for (name, entry) in local.entries() {
            match (ServiceId::new("default", name), entry.table()) {
                (Err(_), _) => entry.refuse("not a valid pool name", format!("use {NAME_RULE}")),
                (Ok(id), _) if self.services.iter().any(|service| service.id == id) => {
                    entry.refuse(
                        format!("the service {id} has the same name"),
                        "rename one of the two",
                    );
                }
                (Ok(id), table) => {
                    let errors_before = root.error_count();
                    let platform = &self.server.platform;
                    let read = |table| {
                        Service::read_pool(id.clone(), &table, settings.size_window, platform)
                    };
                    self.services.extend(table.map(Table::ignoring_empty_values).map(read));
                    if root.error_count() > errors_before {
                        self.faulty.insert(id);
                    }
                }
            }
        }
    }

    fn name<'t>(&mut self, root: &Table<'t>, required: bool) -> Option<&'t str> {
        let entry = AppSettings::name(root);
        if required && entry.is_none() {
            return root
                .missing("name", "name the application at the top of the file: name = \"demo\"");
        }
        let entry = entry?;
        let name =
            entry.parsed(|name| is_name(name).then_some(name), &format!("use {NAME_RULE}"))?;
        if required && self.apps.as_mut().is_some_and(|apps| !apps.insert(name.into())) {
            entry.refuse("another file has the same name", "give each application its own");
        }
        Some(name)
    }

    fn own_host(&self, id: &ServiceId) -> String {
        format!("{}.{}.{}", id.service(), id.app(), self.server.domain)
    }

    fn add(&mut self, mut service: Service, table: &Table<'a>) {
        self.secret_scopes.apply(&mut service, table, self.server);
        if let (Some(port), Some(entry)) =
            (service.release.local_port, ServiceProgramSettings::local_port(table))
            && let Some(owner) = self.local_ports.insert(port, service.id.clone())
        {
            entry.refuse(format!("{owner} has the same port"), "give each service its own");
        }
        if let (Some(workload), Some(entry)) =
            (service.release.workload(), ServiceProgramSettings::workload(table))
            && let Some(owner) = self.workloads.insert(workload.clone(), service.id.clone())
        {
            entry.refuse(
                format!("{owner} has the same workload"),
                "list all its hosts in one service",
            );
        }
        if let (Some(name), Some(entry)) =
            (service.release.container(), ServiceProgramSettings::container(table))
            && let Some(owner) = self.containers.insert(name.into(), service.id.clone())
        {
            entry.refuse(
                format!("{owner} has the same container"),
                "list all its hosts in one service",
            );
        }
        self.services.push(service);
    }
}

/// Returns a service's `hosts`, and then its entries in `[domains]`.
fn listed_hosts<'a>(
    table: &Table<'a>,
    domains: Vec<(&'a str, Entry<'a>)>,
) -> Vec<(&'a str, Entry<'a>)> {
    let listed = ServiceSettings::hosts(table).and_then(|entry| entry.items()).unwrap_or_default();
    listed.into_iter().filter_map(|entry| Some((entry.text()?, entry))).chain(domains).collect()
}

/// A service that does not speak HTTP has no routes. A database's hosts are what its clients may ask for in TLS.
fn read_server_names(
    own_host: String,
    listed: &[(&str, Entry<'_>)],
    protocol: Protocol,
    table: &Table<'_>,
) -> Vec<String> {
    let for_http =
        [PrefixSettings::path_prefix, PrefixSettings::strip_prefix, ServiceSettings::fallback];
    for entry in for_http.iter().filter_map(|key| key(table)) {
        entry.refuse("is only for HTTP", "remove it");
    }
    let server_name = |(host, entry): &(&str, Entry<'_>)| match protocol {
        Protocol::Postgres => host::normalize(host).map(String::from).or_else(|| {
            entry.error("not a valid host name", "use a bare host name such as db.example.com")
        }),
        _ => {
            entry.error("a TCP connection names no host", "remove it; clients connect to `listen`")
        }
    };
    [own_host].into_iter().chain(listed.iter().filter_map(server_name)).collect()
}

/// Returns the top-level `env` and `secrets`, if services inherit them.
fn inherited(root: &Table<'_>, server: &Server) -> Environment {
    let environment = Environment::read(root, &server.platform);
    if AppSettings::read(Some(root), &Overrides::default()).inject_env {
        return environment;
    }
    let entries = [
        EnvironmentKeys::env(root),
        EnvironmentKeys::env_file(root),
        EnvironmentKeys::secrets(root).filter(|_| !server.hakopod_defaults),
    ];
    for entry in entries.into_iter().flatten().filter(|entry| !entry.is_empty()) {
        entry.notice("no service inherits this", "set inject_env = true at the top of the file");
    }
    let secrets = if server.hakopod_defaults { environment.secrets } else { Default::default() };
    Environment { secrets, ..Environment::default() }
}

/// Returns the entries of `[domains]`, by the service that they name.
fn domains<'a>(root: &Table<'a>) -> HashMap<&'a str, Vec<(&'a str, Entry<'a>)>> {
    let mut by_service: HashMap<&str, Vec<_>> = HashMap::new();
    let table = AppSettings::domains(root).and_then(|entry| entry.table());
    for (host, entry) in table.iter().flat_map(Table::entries) {
        if entry.raw().is_table() {
            entry
                .refuse("a dot splits a bare key", "quote the host: \"api.example.com\" = \"api\"");
        } else if let Some(service) = entry.text() {
            by_service.entry(service).or_default().push((host, entry));
        }
    }
    by_service
}

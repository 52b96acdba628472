//! These are workloads that ask to be services, and who has which name, host and workload.
//!
//! The files come first, and then whoever claimed a thing first. Annotations that are refused
//! change nothing: the workload's last good ones stay in force. This does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use rouse_shared::config::{
    Annotated, Annotations, Config, Limits, MainDefaults, Profile, Server, Service, Workload,
    WorkloadKind,
};
use rouse_shared::name::ServiceId;
use rouse_shared::route::Route;

pub struct OptIns {
    server: Server,
    pub defaults: MainDefaults,
    /// These are the files' limits, or those of the `app` profile once a workload has that.
    pub limits: Limits,
    services_in_files: usize,
    claims: HashMap<Exclusive, Vec<ClaimOwner>>,
    accepted: BTreeMap<Workload, (Annotations, Annotated)>,
    /// Each is tried again when a claim is given up.
    refused: BTreeMap<Workload, String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Exclusive {
    Name(ServiceId),
    Workload(Workload),
    Host(String),
}

struct ClaimOwner {
    service: ServiceId,
    /// This is `None` for a service of the files.
    opted_in: Option<Workload>,
    /// The service has this part of a host.
    route: Option<Route>,
}

pub enum Change {
    Accepted(Box<Annotated>, Annotations),
    Withdrawn,
    /// This holds the cause, or `None` once there is nothing to complain of.
    Refused(Option<String>),
}

impl OptIns {
    /// Keeps as many of the `earlier` workloads as the files allow. The rest are refused when next
    /// seen.
    pub fn new(
        config: &Config,
        server: &Server,
        earlier: impl IntoIterator<Item = (Workload, Annotations)>,
    ) -> Self {
        let mut opt_ins = Self {
            server: Server { domain: config.server.domain.clone(), ..server.clone() },
            defaults: config.defaults.clone(),
            limits: config.limits,
            services_in_files: config.services.len(),
            claims: HashMap::new(),
            accepted: BTreeMap::new(),
            refused: BTreeMap::new(),
        };
        for service in &config.services {
            opt_ins.grant(service, None);
        }
        for (workload, annotations) in earlier {
            let _ = opt_ins.admit(&workload, &annotations, |_| Ok(()));
        }
        opt_ins
    }

    pub fn accepted(&self) -> impl Iterator<Item = (&Workload, &Annotations, &Annotated)> {
        self.accepted
            .iter()
            .map(|(workload, (annotations, service))| (workload, annotations, service))
    }

    pub fn refused(&self) -> impl Iterator<Item = &Workload> {
        self.refused.keys()
    }

    pub fn is_accepted(&self, workload: &Workload) -> bool {
        self.accepted.contains_key(workload)
    }

    /// Takes what a workload asks for, which is `None` if it does not opt in or does not exist. `validate` judges its settings
    /// against the cluster.
    pub fn observe(
        &mut self,
        workload: &Workload,
        request: Option<Result<Annotations, String>>,
        validate: impl Fn(&Annotated) -> Result<(), String>,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        let in_force = self.accepted.get(workload).map(|(annotations, _)| annotations);
        let refusal = match request {
            Some(Err(why)) => Some(why),
            Some(Ok(annotations)) if in_force == Some(&annotations) => None,
            Some(Ok(annotations)) => match self.admit(workload, &annotations, validate) {
                Ok(annotated) => {
                    changes.push(Change::Accepted(Box::new(annotated), annotations));
                    None
                }
                Err(why) => Some(why),
            },
            None => {
                changes.extend(self.withdraw(workload).map(|_| Change::Withdrawn));
                None
            }
        };
        let outcome = if self.accepted.contains_key(workload) {
            "Its earlier settings stay in force"
        } else {
            "Rouse leaves it alone"
        };
        let refusal = refusal.map(|why| format!("{why}. {outcome}"));
        if self.refused.remove(workload) != refusal {
            changes.push(Change::Refused(refusal.clone()));
        }
        if let Some(why) = refusal {
            self.refused.insert(workload.clone(), why);
        }
        changes
    }

    fn admit(
        &mut self,
        workload: &Workload,
        annotations: &Annotations,
        validate: impl Fn(&Annotated) -> Result<(), String>,
    ) -> Result<Annotated, String> {
        let annotated = Annotated::read(workload, annotations, &self.server, &self.defaults)?;
        let service = &annotated.service;
        self.refuse_conflicts(workload, service)?;
        self.refuse_cycle(workload, &annotated)?;
        validate(&annotated)?;
        let limits = if annotated.profile == Profile::App {
            self.defaults.limits_for_apps()
        } else {
            self.limits
        };
        if !self.is_accepted(workload)
            && self.services_in_files + self.accepted.len() >= limits.max_services as usize
        {
            return Err(
                "the installation has as many services as it may; raise limits.max_services".into(),
            );
        }
        self.limits = limits;
        self.withdraw(workload);
        self.grant(service, Some(workload));
        self.accepted.insert(workload.clone(), (annotations.clone(), annotated.clone()));
        Ok(annotated)
    }

    fn refuse_conflicts(&self, workload: &Workload, service: &Service) -> Result<(), String> {
        for (claim, route) in claims(service) {
            // A route on another namespace's host would take some of its requests.
            let is_in_the_way =
                |holder: &&ClaimOwner| match (&holder.opted_in, holder.route.as_ref().zip(route)) {
                    (Some(other), _) if other == workload => false,
                    (Some(other), Some((theirs, ours)))
                        if other.namespace == workload.namespace =>
                    {
                        theirs.claims().any(|taken| ours.claims().any(|wanted| wanted == taken))
                    }
                    _ => true,
                };
            if let Some(holder) = self.claims.get(&claim).into_iter().flatten().find(is_in_the_way)
            {
                let origin = |route: Option<&Route>| Some(route?.origin.as_ref()?.to_string());
                let wanted = origin(route).map_or(String::new(), |origin| format!("{origin}: "));
                let what = holder
                    .route
                    .as_ref()
                    .map_or(claim.to_string(), |route| format!("the host {route}"));
                let owner =
                    origin(holder.route.as_ref()).unwrap_or_else(|| holder.service.to_string());
                return Err(format!("{wanted}{what} already belongs to {owner}; {}", claim.fix()));
            }
        }
        let is_in_file = |id: &&ServiceId| {
            let holders = self.claims.get(&Exclusive::Name((*id).clone()));
            holders.into_iter().flatten().any(|holder| holder.opted_in.is_none())
        };
        match service.alternatives().find(is_in_file) {
            Some(id) => Err(format!(
                "{id} is a service of a file, to which an annotation cannot lead; put the route or the fallback in that file"
            )),
            None => Ok(()),
        }
    }

    fn refuse_cycle(&self, workload: &Workload, annotated: &Annotated) -> Result<(), String> {
        let mut unvisited: Vec<&String> = annotated.dependencies.iter().collect();
        let mut visited = HashSet::new();
        while let Some(name) = unvisited.pop() {
            if *name == workload.name {
                return Err("rouse/depends-on: it would depend on itself, so nothing could start first; remove one of the \
                            dependencies, since workloads that call each other can share a group instead"
                    .into());
            }
            if visited.insert(name) {
                for kind in [WorkloadKind::Deployment, WorkloadKind::StatefulSet] {
                    let other = Workload {
                        namespace: workload.namespace.clone(),
                        kind,
                        name: name.clone(),
                    };
                    unvisited.extend(
                        self.accepted.get(&other).iter().flat_map(|(_, other)| &other.dependencies),
                    );
                }
            }
        }
        Ok(())
    }

    fn grant(&mut self, service: &Service, opted_in: Option<&Workload>) {
        for (claim, route) in claims(service) {
            let holder = ClaimOwner {
                service: service.id.clone(),
                opted_in: opted_in.cloned(),
                route: route.cloned(),
            };
            self.claims.entry(claim).or_default().push(holder);
        }
    }

    fn withdraw(&mut self, workload: &Workload) -> Option<ServiceId> {
        let (_, Annotated { service, .. }) = self.accepted.remove(workload)?;
        for (claim, _) in claims(&service) {
            let mut holders = self.claims.remove(&claim).unwrap_or_default();
            holders.retain(|holder| holder.service != service.id);
            if !holders.is_empty() {
                self.claims.insert(claim, holders);
            }
        }
        Some(service.id)
    }
}

/// Returns what a service claims. A host comes with the route that claims a part of it.
fn claims(service: &Service) -> impl Iterator<Item = (Exclusive, Option<&Route>)> {
    let workload = service.release.workload().cloned().map(Exclusive::Workload);
    let whole = workload.into_iter().chain([Exclusive::Name(service.id.clone())]);
    let hosts =
        service.routes.iter().map(|route| (Exclusive::Host(route.host.clone()), Some(route)));
    whole.map(|claim| (claim, None)).chain(hosts)
}

impl Exclusive {
    fn fix(&self) -> &'static str {
        match self {
            Self::Name(_) => "rename one of the two",
            Self::Workload(_) => "remove the label, or the service from its file",
            Self::Host(_) => {
                "choose another; workloads of one namespace can share a host by rouse/path-prefix or rouse/routes"
            }
        }
    }
}

impl fmt::Display for Exclusive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "the name {name}"),
            Self::Workload(_) => write!(f, "this workload"),
            Self::Host(host) => write!(f, "the host {host}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use rouse_shared::config::{Document, Documents, Overrides};

    use super::*;

    fn beside(file: &str) -> OptIns {
        let text = format!("server.platform = \"kubernetes\"\n{file}");
        let documents =
            Documents { main: Document { path: "/rouse.toml".into(), text }, apps: vec![] };
        let config = Config::check(&documents, &Overrides::default()).unwrap();
        OptIns::new(&config, &config.server, [])
    }

    /// Returns why the workload is refused, or nothing.
    fn refusal(
        opt_ins: &mut OptIns,
        namespace: &str,
        name: &str,
        annotations: &[(&str, &str)],
    ) -> String {
        let workload = Workload {
            namespace: namespace.into(),
            kind: WorkloadKind::Deployment,
            name: name.into(),
        };
        let annotations = annotations.iter().map(|&(key, text)| (key.into(), text.into()));
        opt_ins.admit(&workload, &annotations.collect(), |_| Ok(())).err().unwrap_or_default()
    }

    #[test]
    fn a_host_is_shared_by_prefix_within_a_namespace_only_and_the_limit_on_services_holds() {
        let mut opt_ins = beside("limits.max_services = 2");
        let mut claim = |namespace: &str, name: &str, prefix: &str| {
            refusal(
                &mut opt_ins,
                namespace,
                name,
                &[("rouse/hosts", "a.test"), ("rouse/path-prefix", prefix)],
            )
        };
        assert_eq!(claim("shop", "web", "/"), "");
        assert!(claim("other", "api", "/login").contains("a.test already belongs to shop/web"));
        assert!(claim("shop", "api", "/").contains("a.test already belongs to shop/web"));
        assert_eq!(claim("shop", "api", "/api"), "");
        assert!(claim("shop", "more", "/more").contains("max_services"));
    }

    #[test]
    fn a_route_takes_no_requests_of_another_route_or_namespace_and_leads_to_no_service_of_a_file() {
        let mut opt_ins =
            beside("name = \"shop\"\nservices.admin = { image = \"a\", serverless = {} }");
        let mut route = |namespace: &str, name: &str, keys: &str| {
            let routes = format!("{{ hosts = ['a.test'], {keys} }}");
            refusal(&mut opt_ins, namespace, name, &[("rouse/routes", &routes)])
        };
        assert_eq!(route("shop", "web", "headers.a = '1'"), "");
        assert_eq!(route("shop", "next", "headers.a = '2'"), "");
        assert!(route("shop", "next", "headers.A = '1'").starts_with(
            "routes[0] of shop/next: the host a.test with a already belongs to routes[0] of shop/web;"
        ));
        assert!(route("other", "web", "headers.a = '3'").contains("already belongs to"));
        assert!(
            route("shop", "next", "services = { next = 0, admin = 1 }")
                .contains("a service of a file")
        );
    }
}

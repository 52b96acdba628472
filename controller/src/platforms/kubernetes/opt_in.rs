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
    prefix: String,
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

    /// Takes what a workload asks for, which is `None` if it does not opt in or does not exist. `vet` judges its settings
    /// against the cluster.
    pub fn observe(
        &mut self,
        workload: &Workload,
        request: Option<Result<Annotations, String>>,
        vet: impl Fn(&Annotated) -> Result<(), String>,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        let in_force = self.accepted.get(workload).map(|(annotations, _)| annotations);
        let refusal = match request {
            Some(Err(why)) => Some(why),
            Some(Ok(annotations)) if in_force == Some(&annotations) => None,
            Some(Ok(annotations)) => match self.admit(workload, &annotations, vet) {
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
        vet: impl Fn(&Annotated) -> Result<(), String>,
    ) -> Result<Annotated, String> {
        let annotated = Annotated::read(workload, annotations, &self.server, &self.defaults)?;
        let service = &annotated.service;
        for (claim, prefix) in claims(service) {
            // A prefix of another namespace's host would take some of its requests.
            let is_in_the_way = |holder: &&ClaimOwner| match &holder.opted_in {
                Some(other) => {
                    other != workload
                        && (holder.prefix == prefix || other.namespace != workload.namespace)
                }
                None => true,
            };
            if let Some(holder) = self.claims.get(&claim).into_iter().flatten().find(is_in_the_way)
            {
                return Err(format!(
                    "{claim}{} already belongs to {}; {}",
                    holder.prefix,
                    holder.service,
                    claim.fix()
                ));
            }
        }
        self.refuse_cycle(workload, &annotated)?;
        vet(&annotated)?;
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
        for (claim, prefix) in claims(service) {
            let holder = ClaimOwner {
                service: service.id.clone(),
                opted_in: opted_in.cloned(),
                prefix: prefix.into(),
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

/// Returns what a service claims, each with the part of it that is claimed. An empty part stands
/// for the whole.
fn claims(service: &Service) -> impl Iterator<Item = (Exclusive, &str)> {
    let workload = service.release.workload().cloned().map(Exclusive::Workload);
    let whole =
        workload.into_iter().chain([Exclusive::Name(service.id.clone())]).map(|claim| (claim, ""));
    whole.chain(
        service
            .routes
            .iter()
            .map(|route| (Exclusive::Host(route.host.clone()), route.prefix.as_str())),
    )
}

impl Exclusive {
    fn fix(&self) -> &'static str {
        match self {
            Self::Name(_) => "rename one of the two",
            Self::Workload(_) => "remove the label, or the service from its file",
            Self::Host(_) => {
                "choose another; workloads of one namespace can share a host by rouse/path-prefix"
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

    #[test]
    fn a_host_is_shared_by_prefix_within_a_namespace_only_and_the_limit_on_services_holds() {
        let text = "server.platform = \"kubernetes\"\nlimits.max_services = 2".into();
        let documents =
            Documents { main: Document { path: "/rouse.toml".into(), text }, apps: vec![] };
        let config = Config::check(&documents, &Overrides::default()).unwrap();
        let mut opt_ins = OptIns::new(&config, &config.server, []);
        let mut claim = |namespace: &str, name: &str, prefix: &str| {
            let workload = Workload {
                namespace: namespace.into(),
                kind: WorkloadKind::Deployment,
                name: name.into(),
            };
            let annotations = [("rouse/hosts", "a.test"), ("rouse/path-prefix", prefix)]
                .map(|(key, text)| (key.into(), text.into()));
            opt_ins.admit(&workload, &annotations.into(), |_| Ok(())).err().unwrap_or_default()
        };
        assert_eq!(claim("shop", "web", "/"), "");
        assert!(claim("other", "api", "/login").contains("a.test already belongs to shop/web"));
        assert!(claim("shop", "api", "/").contains("a.test already belongs to shop/web"));
        assert_eq!(claim("shop", "api", "/api"), "");
        assert!(claim("shop", "more", "/more").contains("max_services"));
    }
}

//! This takes hosts and a port from a container's Traefik labels, as long as serving them opens nothing that Traefik
//! would have kept closed.

use std::collections::{BTreeMap, BTreeSet};

use super::rule::{self, Alternative};
use crate::platforms::docker::container::Container;

const ADD_HOSTS: &str = "say what Rouse is to serve with the label rouse.hosts";

/// Each option of one Sablier middleware is here under its name in lower case, with its label and its value.
pub type SablierOptions = BTreeMap<String, (String, String)>;

/// These are Sablier's middlewares, by name. A router may use one that another container's labels define.
pub struct Middlewares(BTreeMap<String, SablierOptions>);

/// Traefik ignores the case of a label's name, so the names are in lower case here.
pub struct TraefikLabels(BTreeMap<String, String>);

pub struct Routes {
    /// This is the label of the first rule.
    pub origin: String,
    pub hosts: Vec<String>,
    pub prefix: Option<String>,
}

impl Middlewares {
    pub fn of<'a>(containers: impl IntoIterator<Item = &'a Container>) -> Self {
        let mut all: BTreeMap<String, SablierOptions> = BTreeMap::new();
        let mut others = BTreeSet::new();
        for (label, value) in
            containers.into_iter().flat_map(|container| &container.definition.labels)
        {
            let lower = label.to_ascii_lowercase();
            let rest = lower.strip_prefix("traefik.http.middlewares.");
            let Some((name, path)) = rest.and_then(|rest| rest.split_once('.')) else { continue };
            match path.strip_prefix("plugin.sablier.") {
                Some(option) => {
                    let given = (label.clone(), value.trim().to_owned());
                    all.entry(name.into()).or_default().insert(option.into(), given);
                }
                None => {
                    others.insert(name.to_owned());
                }
            }
        }
        // A name that is defined in two ways cannot be trusted to be Sablier's.
        all.retain(|name, _| !others.contains(name));
        Self(all)
    }

    fn get(&self, reference: &str) -> Option<&SablierOptions> {
        self.0.get(&reference.strip_suffix("@docker").unwrap_or(reference).to_ascii_lowercase())
    }
}

impl TraefikLabels {
    pub fn of(container: &Container) -> Self {
        let labels = container.definition.labels.iter();
        let lower =
            labels.map(|(name, value)| (name.to_ascii_lowercase(), value.trim().to_owned()));
        let mut own: BTreeMap<_, _> =
            lower.filter(|(name, _)| name.starts_with("traefik.")).collect();
        if own.get("traefik.enable").is_some_and(|text| text.eq_ignore_ascii_case("false")) {
            own.clear();
        }
        Self(own)
    }

    pub fn has_routers(&self) -> bool {
        self.0.keys().any(|name| name.split('.').nth(2) == Some("routers"))
    }

    pub fn network(&self) -> Option<&str> {
        self.0.get("traefik.docker.network").map(String::as_str)
    }

    /// Returns the options of the first Sablier middleware that a router uses.
    pub fn sablier_options<'m>(&self, known: &'m Middlewares) -> Option<&'m SablierOptions> {
        self.middlewares().find_map(|(_, name)| known.get(name))
    }

    /// Returns the port's label and its value.
    pub fn port(&self) -> Result<Option<(&str, &str)>, String> {
        let mut ports = self.of_each("services", "loadbalancer.server.port");
        let first = ports.next();
        match ports.find(|(_, port)| Some(*port) != first.map(|(_, port)| port)) {
            Some((label, _)) => {
                Err(format!("{label}: a service has one port; choose it with the label rouse.port"))
            }
            None => Ok(first),
        }
    }

    pub fn scheme(&self) -> Option<(&str, &str)> {
        self.of_each("services", "loadbalancer.server.scheme").next()
    }

    /// Returns what the routers serve. It is all of them or none, since an open router could otherwise take the
    /// requests of a guarded one. `skipped` are the middlewares that the user can do without, or `true` for all.
    pub fn routes(&self, known: &Middlewares, skipped: &[&str]) -> Result<Routes, String> {
        let is_skipped = |name: &str| skipped.iter().any(|other| ["true", name].contains(other));
        let mut in_the_way =
            self.middlewares().filter(|(_, name)| known.get(name).is_none() && !is_skipped(name));
        if let Some((label, name)) = in_the_way.next() {
            return Err(format!(
                "{label}: Rouse has no middlewares, and {name:?} may be a login; if the proxy in front still applies \
                 it, or it is not needed, name it in the label rouse.skip-middlewares"
            ));
        }
        let mut alternatives = BTreeSet::new();
        for label in self.0.keys() {
            let [_, kind, "routers", router, ..] = label.split('.').collect::<Vec<_>>()[..] else {
                continue;
            };
            let rule_label = format!("traefik.http.routers.{router}.rule");
            let rule = self.0.get(&rule_label).filter(|_| kind == "http");
            let rule = rule.ok_or_else(|| {
                format!("{label}: only an HTTP router with a rule is read; {ADD_HOSTS}")
            })?;
            let parsed = rule::parse(rule).filter(|all| all.iter().all(|one| one.host.is_some()));
            alternatives.extend(parsed.ok_or_else(|| {
                format!("{rule_label}: only Host, alone or with PathPrefix, is read; {ADD_HOSTS}")
            })?);
        }
        let origin = self.of_each("routers", "rule").next().map_or("", |(label, _)| label);
        Routes::of(origin, &alternatives)
    }

    /// Returns each middleware that a router uses, with the label that says so.
    fn middlewares(&self) -> impl Iterator<Item = (&str, &str)> {
        let listed = self.of_each("routers", "middlewares");
        let each = listed
            .flat_map(|(label, names)| names.split(',').map(move |name| (label, name.trim())));
        each.filter(|(_, name)| !name.is_empty())
    }

    /// Returns the labels `traefik.http.KIND.NAME.OPTION` for every name, with their values. An option that is a list
    /// may also be given item by item, as `OPTION[0]`.
    fn of_each(&self, kind: &str, option: &str) -> impl Iterator<Item = (&str, &str)> {
        let is_wanted = move |label: &str| {
            let rest =
                label.strip_prefix("traefik.http.")?.strip_prefix(kind)?.strip_prefix('.')?;
            Some(rest.split_once('.')?.1.split('[').next() == Some(option))
        };
        let wanted = self.0.iter().filter(move |(label, _)| is_wanted(label) == Some(true));
        wanted.map(|(label, value)| (label.as_str(), value.as_str()))
    }
}

impl Routes {
    fn of(origin: &str, alternatives: &BTreeSet<Alternative>) -> Result<Self, String> {
        // A host that is served whole needs none of its prefixes.
        let mut prefixes: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        for Alternative { host, prefix } in alternatives {
            let of_host = prefixes.entry(host.as_deref().unwrap_or_default()).or_default();
            if !of_host.contains("") {
                of_host.insert(prefix.as_deref().unwrap_or_default().trim_end_matches('/'));
            }
        }
        match Vec::from_iter(BTreeSet::from_iter(prefixes.values().flatten()))[..] {
            [prefix] => Ok(Self {
                origin: origin.into(),
                hosts: prefixes.keys().map(|&host| host.into()).collect(),
                prefix: Some(prefix.to_string()).filter(|prefix| !prefix.is_empty()),
            }),
            _ => Err(format!(
                "{origin}: a service has one path prefix, for all its hosts; {ADD_HOSTS}"
            )),
        }
    }
}

//! This finds a request's route in a few lookups, however many routes there are: by host, then by path, and then by
//! the value of a header.

use std::mem::take;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::path::{self, AmbiguousPath, Segments};
use super::rules::{Rule, Rules};
use super::sharded_map::ShardedMap;
use super::{Place, Request, Route, Split};
use crate::name::ServiceId;

/// A host is keyed by its name, or for a wildcard by what follows the `*`, which begins with a dot. `S` is what the
/// user of the table knows a service by.
pub struct RouteTable<S>(ShardedMap<Host<S>>);

/// This collects changes to a table, so that they can take effect all at once.
pub struct RouteEditor<S> {
    table: RouteTable<S>,
    /// Each of these services is to have these rules and no others.
    changed: HashMap<ServiceId, Vec<Rule<S>>>,
    /// They had rules at these places.
    vacated: HashSet<Place>,
}

pub struct Found<'t, S> {
    pub rule: &'t Rule<S>,
    /// The service is to get this path, if that is not the one that the client sent.
    pub path: Option<Vec<u8>>,
}

#[derive(Clone)]
struct Host<S> {
    every_path: Option<Rules<S>>,
    paths: ShardedMap<AtPath<S>>,
    /// No key of `paths` is longer than this.
    longest_path: usize,
}

#[derive(Clone)]
struct AtPath<S> {
    exact: Option<Rules<S>>,
    prefix: Option<Rules<S>>,
}

impl<S> Default for RouteTable<S> {
    fn default() -> Self {
        Self(ShardedMap::default())
    }
}

impl<S> RouteTable<S> {
    /// Returns the rule that takes a request for `host`, which is normalized.
    pub fn find(
        &self,
        host: &str,
        request: &impl Request,
    ) -> Result<Option<Found<'_, S>>, AmbiguousPath> {
        let wildcards = host.match_indices('.').map(|(dot, _)| &host[dot..]);
        let keys = std::iter::once(host).chain(wildcards);
        let mut hosts = keys.filter_map(|key| self.0.get(key.as_bytes())).peekable();
        // As long as no path could lead to another route, the path is the service's business alone.
        while let Some(undivided) = hosts.next_if(|host| !host.has_paths()) {
            if let Some(rule) = undivided.for_every_path(request) {
                return Ok(Some(Found { rule, path: None }));
            }
        }
        let best_for = |path: &[u8]| hosts.clone().find_map(|host| host.find(path, request));
        let sent = request.path();
        if !path::is_plain(sent) {
            return find_by_plain_form(sent, best_for);
        }
        Ok(best_for(sent).map(|rule| {
            let path = rule.stripped_prefix.as_ref().map(|prefix| path::stripped(sent, prefix));
            Found { rule, path }
        }))
    }
}

/// `best_for` returns the rule that the request would take with a path in its comparable form.
fn find_by_plain_form<'t, S>(
    sent: &[u8],
    best_for: impl Fn(&[u8]) -> Option<&'t Rule<S>>,
) -> Result<Option<Found<'t, S>>, AmbiguousPath> {
    let segments = Segments::of(sent);
    let Some(rule) = best_for(&segments.comparable()) else { return Ok(None) };
    let prefix = rule.route.prefix.trim_end_matches('/').as_bytes();
    let rest = segments.after(rule.route.depth());
    for reading in path::other_readings(&rest)? {
        let other = best_for(&[path::comparable(prefix), reading].concat());
        if !other.is_some_and(|other| std::ptr::eq(other, rule)) {
            return Err(AmbiguousPath);
        }
    }
    let path = match rule.route.strip_prefix {
        true if rest.is_empty() => b"/".into(),
        true => rest,
        false => [prefix, &rest].concat(),
    };
    // To a URL parser, what follows this is a host, and the path begins only after that.
    if path.starts_with(b"/\\") {
        return Err(AmbiguousPath);
    }
    Ok(Some(Found { rule, path: Some(path).filter(|path| path != sent) }))
}

impl<S> Default for RouteEditor<S> {
    fn default() -> Self {
        Self {
            table: RouteTable::default(),
            changed: HashMap::default(),
            vacated: HashSet::default(),
        }
    }
}

impl<S: Clone> RouteEditor<S> {
    /// Replaces one service's routes.
    pub fn change<'r>(
        &mut self,
        holder: &ServiceId,
        service: &S,
        old: impl IntoIterator<Item = &'r Route>,
        new: impl IntoIterator<Item = &'r Route>,
    ) {
        self.vacated.extend(old.into_iter().map(Route::place));
        // Many routes often divide their requests alike.
        let mut splits: HashMap<Split, Arc<Split>> = HashMap::default();
        let mut shared =
            |split| splits.entry(split).or_insert_with_key(|split| Arc::new(split.clone())).clone();
        let rule =
            |route| Rule::new(route, holder, service.clone(), Split::of(route).map(&mut shared));
        self.changed.insert(holder.clone(), new.into_iter().map(rule).collect());
    }

    /// Returns the table with all changes so far, unless there has been none since the last call.
    pub fn commit(&mut self) -> Option<RouteTable<S>> {
        let (changed, vacated) = (take(&mut self.changed), take(&mut self.vacated));
        let mut arrivals: HashMap<Place, Vec<&Rule<S>>> =
            vacated.into_iter().map(|place| (place, Vec::new())).collect();
        for rule in changed.values().flatten() {
            arrivals.entry(rule.route.place()).or_default().push(rule);
        }
        if arrivals.is_empty() {
            return None;
        }
        let hosts = &mut self.table.0;
        for (place, arriving) in arrivals {
            let key = place.host_key();
            let mut host = hosts.remove(key).unwrap_or_else(Host::empty);
            let in_force = host.get(&place).into_iter().flat_map(Rules::all);
            let staying = in_force.filter(|rule| !changed.contains_key(&rule.holder));
            host.set(&place, Rules::of(staying.chain(arriving).cloned()));
            if host.every_path.is_some() || host.has_paths() {
                hosts.insert(key, host);
            }
        }
        Some(RouteTable(hosts.clone()))
    }
}

impl Place {
    fn host_key(&self) -> &[u8] {
        self.host.trim_start_matches('*').as_bytes()
    }
}

impl<S> Host<S> {
    fn empty() -> Self {
        Self { every_path: None, paths: ShardedMap::default(), longest_path: 0 }
    }

    fn has_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    fn find(&self, path: &[u8], request: &impl Request) -> Option<&Rule<S>> {
        let longest = path.len().min(self.longest_path);
        let ends_segment = |&end: &usize| path.get(end).is_none_or(|&next| next == b'/');
        let by_path = (1..=longest).rev().filter(ends_segment).find_map(|end| {
            let AtPath { exact, prefix } = self.paths.get(&path[..end])?;
            let exact = exact.as_ref().filter(|_| end == path.len());
            exact.into_iter().chain(prefix).find_map(|rules| rules.find(request))
        });
        by_path.or_else(|| self.for_every_path(request))
    }

    fn for_every_path(&self, request: &impl Request) -> Option<&Rule<S>> {
        self.every_path.as_ref()?.find(request)
    }

    fn get(&self, place: &Place) -> Option<&Rules<S>> {
        if place.path.is_empty() {
            return self.every_path.as_ref();
        }
        let AtPath { exact, prefix } = self.paths.get(&place.path)?;
        if place.is_exact { exact.as_ref() } else { prefix.as_ref() }
    }
}

impl<S: Clone> Host<S> {
    fn set(&mut self, place: &Place, rules: Option<Rules<S>>) {
        if place.path.is_empty() {
            self.every_path = rules;
            return;
        }
        let mut at_path =
            self.paths.remove(&place.path).unwrap_or(AtPath { exact: None, prefix: None });
        if place.is_exact {
            at_path.exact = rules;
        } else {
            at_path.prefix = rules;
        }
        if at_path.exact.is_some() || at_path.prefix.is_some() {
            self.longest_path = self.longest_path.max(place.path.len());
            self.paths.insert(&place.path, at_path);
        }
    }
}

//! This finds a request's route in a few lookups, however many routes there are: by host, then by path, and then by
//! the value of a header.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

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
    /// Each place that has changed has all its rules here, by their holders.
    changed: HashMap<Place, BTreeMap<ServiceId, Vec<Rule<S>>>>,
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
        Self { table: RouteTable::default(), changed: HashMap::default() }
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
        for route in old {
            self.rules_at(route.place()).remove(holder);
        }
        // Many routes often divide their requests alike.
        let mut splits: HashMap<Split, Arc<Split>> = HashMap::default();
        let mut shared =
            |split| splits.entry(split).or_insert_with_key(|split| Arc::new(split.clone())).clone();
        for route in new {
            let rule = Rule::new(route, holder, service.clone(), Split::of(route).map(&mut shared));
            self.rules_at(route.place()).entry(holder.clone()).or_default().push(rule);
        }
    }

    /// Returns the table with all changes so far, unless there has been none since the last call.
    pub fn commit(&mut self) -> Option<RouteTable<S>> {
        if self.changed.is_empty() {
            return None;
        }
        let hosts = &mut self.table.0;
        for (place, by_holder) in std::mem::take(&mut self.changed) {
            let key = place.host_key();
            let mut host = hosts.remove(key).unwrap_or_else(Host::empty);
            host.set(&place, Rules::of(by_holder.into_values().flatten()));
            if host.every_path.is_some() || host.has_paths() {
                hosts.insert(key, host);
            }
        }
        Some(RouteTable(hosts.clone()))
    }

    fn rules_at(&mut self, place: Place) -> &mut BTreeMap<ServiceId, Vec<Rule<S>>> {
        self.changed.entry(place).or_insert_with_key(|place| {
            let host = self.table.0.get(place.host_key());
            let in_force = host.and_then(|host| host.get(place));
            let mut by_holder: BTreeMap<ServiceId, Vec<Rule<S>>> = BTreeMap::new();
            for rule in in_force.into_iter().flat_map(Rules::all) {
                by_holder.entry(rule.holder.clone()).or_default().push(rule.clone());
            }
            by_holder
        })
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

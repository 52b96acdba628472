//! This decides which service answers for a host and a path.

use std::sync::Arc;

use arc_swap::ArcSwap;
use rouse_shared::route::{MAX_PREFIX_BYTES, Route};
use rpds::HashTrieMap;

/// This is a persistent map: a changed copy shares nearly all of the old one, so changing one
/// service's routes costs the same however many services there are.
type Map<V> = HashTrieMap<Box<[u8]>, V, archery::ArcTK, foldhash::fast::RandomState>;

pub struct Routes<S>(ArcSwap<Map<Host<S>>>);

/// A host is keyed by its name, or for a wildcard by what follows the `*`, which begins with a dot.
struct Host<S> {
    every_path: Option<Arc<S>>,
    prefixes: Map<Arc<S>>,
}

impl<S> Routes<S> {
    pub fn new() -> Self {
        Self(ArcSwap::default())
    }

    /// The most specific host that has a matching prefix wins, and then its longest prefix.
    /// `host` is normalized, and `path` has no query.
    pub fn find(&self, host: &str, path: &[u8]) -> Option<Arc<S>> {
        let table = self.0.load();
        let wildcards = host.match_indices('.').map(|(dot, _)| &host[dot..]);
        std::iter::once(host)
            .chain(wildcards)
            .find_map(|key| table.get(key.as_bytes())?.find(path))
            .cloned()
    }

    /// Only the link calls this, so no change can overtake another.
    pub fn change(&self, service: &Arc<S>, old: &[Route], new: &[Route]) {
        if old == new {
            return;
        }
        let mut table = Map::clone(&self.0.load());
        let changes =
            old.iter().map(|route| (route, false)).chain(new.iter().map(|route| (route, true)));
        for (route, is_added) in changes {
            let key = route.host.trim_start_matches('*').as_bytes();
            let mut host = table.get(key).map_or_else(Host::empty, Host::copy);
            let prefix = route.prefix.as_bytes();
            if is_added {
                host.set(prefix, Some(service.clone()));
            } else if host.get(prefix).is_some_and(|owner| Arc::ptr_eq(owner, service)) {
                // Otherwise the route has moved, and already belongs to its next service.
                host.set(prefix, None);
            }
            if host.every_path.is_none() && host.prefixes.is_empty() {
                table.remove_mut(key);
            } else {
                table.insert_mut(key.into(), host);
            }
        }
        self.0.store(Arc::new(table));
    }
}

impl<S> Host<S> {
    fn empty() -> Self {
        Self { every_path: None, prefixes: Map::default() }
    }

    fn copy(&self) -> Self {
        Self { every_path: self.every_path.clone(), prefixes: self.prefixes.clone() }
    }

    fn find(&self, path: &[u8]) -> Option<&Arc<S>> {
        let longest = if self.prefixes.is_empty() { 0 } else { path.len().min(MAX_PREFIX_BYTES) };
        let ends_segment =
            |&end: &usize| end == 0 || path.get(end).is_none_or(|&next| next == b'/');
        (0..=longest).rev().filter(ends_segment).find_map(|end| self.get(&path[..end]))
    }

    fn get(&self, prefix: &[u8]) -> Option<&Arc<S>> {
        if prefix.is_empty() { self.every_path.as_ref() } else { self.prefixes.get(prefix) }
    }

    fn set(&mut self, prefix: &[u8], service: Option<Arc<S>>) {
        match service {
            service if prefix.is_empty() => self.every_path = service,
            Some(service) => self.prefixes.insert_mut(prefix.into(), service),
            None => {
                self.prefixes.remove_mut(prefix);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(text: &str) -> [Route; 1] {
        let (host, prefix) = text.split_at(text.find('/').unwrap_or(text.len()));
        [Route { host: host.into(), prefix: prefix.into() }]
    }

    #[test]
    fn the_most_specific_host_and_then_the_longest_whole_prefix_win() {
        let routes = Routes::new();
        for text in
            ["a.test", "a.test/api", "a.test/api/v2", "*.test", "*.b.test/x", "c.b.test/only"]
        {
            routes.change(&Arc::new(text), &[], &route(text));
        }
        let cases = [
            ("a.test", "/", Some("a.test")),
            ("a.test", "*", Some("a.test")),
            ("a.test", "/api", Some("a.test/api")),
            ("a.test", "/api/", Some("a.test/api")),
            ("a.test", "/apiary", Some("a.test")),
            ("a.test", "/api/v2/x", Some("a.test/api/v2")),
            ("a.test", "/api/v22", Some("a.test/api")),
            ("p.q.b.test", "/x/y", Some("*.b.test/x")),
            ("c.b.test", "/x", Some("*.b.test/x")),
            ("c.b.test", "/z", Some("*.test")),
            ("b.test", "/x", Some("*.test")),
            ("test", "/", None),
        ];
        for (host, path, expected) in cases {
            assert_eq!(
                routes.find(host, path.as_bytes()).as_deref().copied(),
                expected,
                "{host}{path}"
            );
        }
    }

    #[test]
    fn a_route_that_has_moved_is_not_taken_away_by_its_previous_owner() {
        let routes = Routes::new();
        let old = Arc::new("old");
        let new = Arc::new("new");
        routes.change(&old, &[], &route("a.test/x"));
        routes.change(&new, &[], &route("a.test/x"));
        routes.change(&old, &route("a.test/x"), &[]);
        assert_eq!(routes.find("a.test", b"/x"), Some(new.clone()));
        routes.change(&new, &route("a.test/x"), &[]);
        assert!(routes.0.load().is_empty());
    }
}

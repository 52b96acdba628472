//! These are the routes of one host and path, in the form in which requests are matched against them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use compact_str::CompactString;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::sharded_map::Key;
use super::{Draw, Request, Route, Split};
use crate::name::ServiceId;

/// A rule is a route in a table. Each of a route's services may have a copy, so that it lasts as long as any of them.
///
/// The fields beside `route` repeat what every request needs of it. Among thousands of routes, each further place in
/// memory that a request reads is a miss of the cache.
pub struct Rule<S> {
    pub route: Arc<Route>,
    /// This is the service that has the route, and gets its requests unless there is a split.
    pub service: S,
    pub(super) holder: ServiceId,
    pub split: Option<Arc<Split>>,
    pub stripped_prefix: Option<CompactString>,
    /// The route has more conditions than the one header by which it may be looked up.
    must_be_checked: bool,
    turns: AtomicU32,
}

pub(super) struct Rules<S> {
    /// These are in order of precedence.
    pub all: SmallVec<[Rule<S>; 1]>,
    /// There is none unless a rule has headers.
    index: Option<Box<HeaderIndex>>,
}

/// This has the positions of rules, in order.
#[derive(Default)]
struct HeaderIndex {
    without_headers: Positions,
    /// Each other rule is under the name and the value of one of its headers.
    by_header: BTreeMap<String, HashMap<Key, Positions>>,
}

type Positions = SmallVec<[usize; 2]>;

impl<S> Rule<S> {
    pub(super) fn new(
        route: &Route,
        holder: &ServiceId,
        service: S,
        split: Option<Arc<Split>>,
    ) -> Self {
        Self {
            route: Arc::new(route.clone()),
            service,
            holder: holder.clone(),
            split,
            stripped_prefix: route.strip_prefix.then(|| route.prefix.as_str().into()),
            must_be_checked: !route.methods.is_empty() || route.headers.len() > 1,
            // Otherwise the first request after each change would go to the same side.
            turns: AtomicU32::new(fastrand::u32(..)),
        }
    }

    pub fn next_turn(&self) -> Draw<'static> {
        Draw::Turn(self.turns.fetch_add(1, Ordering::Relaxed))
    }

    fn takes(&self, request: &impl Request) -> bool {
        !self.must_be_checked || self.route.unmet_condition(request).is_none()
    }
}

impl<S: Clone> Clone for Rule<S> {
    fn clone(&self) -> Self {
        Self {
            route: self.route.clone(),
            service: self.service.clone(),
            holder: self.holder.clone(),
            split: self.split.clone(),
            stripped_prefix: self.stripped_prefix.clone(),
            must_be_checked: self.must_be_checked,
            turns: AtomicU32::new(self.turns.load(Ordering::Relaxed)),
        }
    }
}

impl<S> Rules<S> {
    /// Returns nothing for no rules.
    pub fn of(rules: impl Iterator<Item = Rule<S>>) -> Option<Arc<Self>> {
        let mut all: SmallVec<[Rule<S>; 1]> = rules.collect();
        all.sort_by(|one, other| one.route.precedence().cmp(&other.route.precedence()));
        all.shrink_to_fit();
        let has_headers = all.iter().any(|rule| !rule.route.headers.is_empty());
        let index = has_headers.then(|| Box::new(HeaderIndex::of(&all)));
        (!all.is_empty()).then(|| Arc::new(Self { all, index }))
    }

    pub fn find(&self, request: &impl Request) -> Option<&Rule<S>> {
        let Some(index) = &self.index else {
            return self.all.iter().find(|rule| rule.takes(request));
        };
        let candidates = index.by_header.iter().flat_map(|(name, by_value)| {
            request.header_values(name).filter_map(|value| by_value.get(value))
        });
        let first_matches = candidates.chain([&index.without_headers]).filter_map(|positions| {
            positions.iter().copied().find(|position| self.all[*position].takes(request))
        });
        first_matches.min().map(|position| &self.all[position])
    }
}

impl HeaderIndex {
    fn of<S>(rules: &[Rule<S>]) -> Self {
        let mut uses: HashMap<(&String, &String), usize> = HashMap::default();
        for header in rules.iter().flat_map(|rule| &rule.route.headers) {
            *uses.entry(header).or_default() += 1;
        }
        let mut index = Self::default();
        for (position, rule) in rules.iter().enumerate() {
            // The header that the fewest rules share leaves the fewest to try.
            match rule.route.headers.iter().min_by_key(|header| uses.get(header)) {
                Some((name, value)) => {
                    let by_value = index.by_header.entry(name.clone()).or_default();
                    by_value.entry(value.as_bytes().into()).or_default().push(position);
                }
                None => index.without_headers.push(position),
            }
        }
        index
    }
}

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
#[derive(Clone)]
pub struct Rule<S> {
    pub route: Arc<Route>,
    /// This is the service that has the route, and gets its requests unless there is a split.
    pub service: S,
    pub(super) holder: ServiceId,
    pub split: Option<Arc<Split>>,
    pub stripped_prefix: Option<CompactString>,
    /// The route has more conditions than the one header by which it may be looked up.
    must_be_checked: bool,
    turns: Turns,
}

/// This counts a rule's requests. It begins at random, or the first request after each change would go to the same side.
struct Turns(AtomicU32);

/// A copy of these is cheap, however many they are.
#[derive(Clone)]
pub(super) enum Rules<S> {
    /// Most hosts and paths have one rule, without headers. It lies in the table itself, where its lookup finds it.
    One(Rule<S>),
    /// These are in order of precedence. There is no index unless a rule has headers.
    Several(Arc<[Rule<S>]>, Option<Arc<HeaderIndex<S>>>),
}

pub(super) struct HeaderIndex<S> {
    without_headers: Candidates<S>,
    /// Each other rule is under the name and the value of one of its headers.
    by_header: BTreeMap<String, HashMap<Key, Candidates<S>>>,
}

/// These are rules in order of precedence, each with its position. They are copies, so that the lookup of a header's
/// value also brings its rule into the cache.
type Candidates<S> = SmallVec<[(usize, Rule<S>); 1]>;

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
            turns: Turns::new(),
        }
    }

    pub fn next_turn(&self) -> Draw<'static> {
        Draw::Turn(self.turns.0.fetch_add(1, Ordering::Relaxed))
    }

    fn takes(&self, request: &impl Request) -> bool {
        !self.must_be_checked || self.route.unmet_condition(request).is_none()
    }
}

impl Turns {
    fn new() -> Self {
        Self(AtomicU32::new(fastrand::u32(..)))
    }
}

impl Clone for Turns {
    fn clone(&self) -> Self {
        Self(AtomicU32::new(self.0.load(Ordering::Relaxed)))
    }
}

impl<S> Rules<S> {
    /// Returns nothing for no rules.
    pub fn of(rules: impl Iterator<Item = Rule<S>>) -> Option<Self>
    where
        S: Clone,
    {
        let mut all: Vec<Rule<S>> = rules.collect();
        let has_headers = all.iter().any(|rule| !rule.route.headers.is_empty());
        if all.len() <= 1 && !has_headers {
            return all.pop().map(Self::One);
        }
        // The holders' names break a tie, so that the order does not depend on that of the changes.
        all.sort_by(|one, other| {
            (one.route.precedence(), &one.holder).cmp(&(other.route.precedence(), &other.holder))
        });
        let index = has_headers.then(|| Arc::new(HeaderIndex::of(&all)));
        Some(Self::Several(all.into(), index))
    }

    pub fn all(&self) -> &[Rule<S>] {
        match self {
            Self::One(rule) => std::slice::from_ref(rule),
            Self::Several(all, _) => all,
        }
    }

    pub fn find(&self, request: &impl Request) -> Option<&Rule<S>> {
        let Self::Several(_, Some(index)) = self else {
            return self.all().iter().find(|rule| rule.takes(request));
        };
        let candidates = index.by_header.iter().flat_map(|(name, by_value)| {
            request.header_values(name).filter_map(|value| by_value.get(value))
        });
        let first_matches = candidates
            .chain([&index.without_headers])
            .filter_map(|rules| rules.iter().find(|(_, rule)| rule.takes(request)));
        first_matches.min_by_key(|(position, _)| position).map(|(_, rule)| rule)
    }
}

impl<S: Clone> HeaderIndex<S> {
    fn of(rules: &[Rule<S>]) -> Self {
        let mut uses: HashMap<(&String, &String), usize> = HashMap::default();
        for header in rules.iter().flat_map(|rule| &rule.route.headers) {
            *uses.entry(header).or_default() += 1;
        }
        let mut index = Self { without_headers: Candidates::new(), by_header: BTreeMap::new() };
        // Of the copies that a route's services have, a request only ever takes the first.
        let distinct =
            rules.chunk_by(|one, other| one.route == other.route).filter_map(<[_]>::first);
        for (position, rule) in distinct.enumerate() {
            // The header that the fewest rules share leaves the fewest to try.
            let candidates = match rule.route.headers.iter().min_by_key(|header| uses.get(header)) {
                Some((name, value)) => {
                    let by_value = index.by_header.entry(name.clone()).or_default();
                    by_value.entry(value.as_bytes().into()).or_default()
                }
                None => &mut index.without_headers,
            };
            // Only this copy counts requests, so the original's count never moves on.
            candidates.push((position, Rule { turns: Turns::new(), ..rule.clone() }));
        }
        index
    }
}

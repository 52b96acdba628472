//! This says what a namespace allows: its ResourceQuotas, and the defaults of its LimitRanges.

use std::collections::BTreeMap;
use std::fmt;

use super::amounts::Amounts;
use super::objects::Resources;
use super::room::{Model, Room};
use super::view::{ObjectKey, View};

/// This keeps track of what is left of each namespace's quotas.
///
/// The use is summed from the pods. A quota's own status runs ahead of a new pod and lags behind
/// one that has gone, and either would make a service that is at its quota look as if it were over.
#[derive(Clone, Default)]
pub struct RemainingQuotas<'a>(BTreeMap<&'a str, Vec<QuotaLimit<'a>>>);

#[derive(Clone)]
pub struct QuotaLimit<'a> {
    quota: &'a str,
    resource: &'a str,
    left: i128,
}

impl<'a> RemainingQuotas<'a> {
    pub fn of(view: &'a View) -> Self {
        let mut remaining = Self::default();
        for ((namespace, name), quota) in view.quotas.iter().filter(|(_, quota)| !quota.has_scopes)
        {
            let quota_limit = |(resource, hard): &'a (String, u64)| QuotaLimit {
                quota: name,
                resource,
                left: (*hard).into(),
            };
            remaining.0.entry(namespace).or_default().extend(quota.hard.iter().map(quota_limit));
        }
        for namespace in Vec::from_iter(remaining.0.keys().copied()) {
            for pod in within(&view.pods, namespace) {
                remaining.charge(namespace, &pod.request, &pod.limit);
            }
        }
        remaining
    }

    pub fn part<'n>(&self, namespaces: impl Iterator<Item = &'n str>) -> Self {
        let found = namespaces.filter_map(|namespace| self.0.get_key_value(namespace));
        Self(found.map(|(namespace, limits)| (*namespace, limits.clone())).collect())
    }

    pub fn charge(&mut self, namespace: &str, request: &Amounts, limit: &Amounts) {
        for entry in self.limits(namespace) {
            entry.left -= entry.price(request, limit);
        }
    }

    pub fn refund(&mut self, namespace: &str, request: &Amounts, limit: &Amounts) {
        for entry in self.limits(namespace) {
            entry.left += entry.price(request, limit);
        }
    }

    /// Returns how many more such pods are allowed, and the limit that says so.
    pub fn tightest(
        &self,
        namespace: &str,
        request: &Amounts,
        limit: &Amounts,
    ) -> Option<(u64, &QuotaLimit<'a>)> {
        let most = |entry: &QuotaLimit<'_>| {
            u64::try_from(entry.left.max(0).checked_div(entry.price(request, limit))?).ok()
        };
        self.0
            .get(namespace)?
            .iter()
            .filter_map(|entry| Some((most(entry)?, entry)))
            .min_by_key(|(most, _)| *most)
    }

    fn limits(&mut self, namespace: &str) -> impl Iterator<Item = &mut QuotaLimit<'a>> {
        self.0.get_mut(namespace).into_iter().flatten()
    }
}

impl QuotaLimit<'_> {
    fn price(&self, request: &Amounts, limit: &Amounts) -> i128 {
        i128::from(match self.resource.split_once('.') {
            _ if matches!(self.resource, "pods" | "count/pods") => 1,
            Some(("limits", name)) => limit.get(name),
            Some(("requests", name)) => request.get(name),
            _ => request.get(self.resource),
        })
    }
}

impl fmt::Display for QuotaLimit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of the ResourceQuota {}", self.resource, self.quota)
    }
}

pub fn has_scoped_quota(view: &View, namespace: &str) -> bool {
    within(&view.quotas, namespace).any(|quota| quota.has_scopes)
}

/// Returns the resources of a container that states none.
pub fn defaults(room: &Room<'_>, namespace: &str) -> Resources {
    let ranges = within(&room.view.limit_ranges, namespace)
        .flat_map(|range| &range.limits)
        .filter(|defaults| defaults.r#type == "Container" && room.model == Model::Scheduler);
    ranges.fold(Resources::default(), |so_far, range| Resources {
        requests: so_far.requests.or(&range.default_request).or(&range.default),
        limits: so_far.limits.or(&range.default),
    })
}

fn within<'a, T>(
    all: &'a BTreeMap<ObjectKey, T>,
    namespace: &'a str,
) -> impl Iterator<Item = &'a T> {
    let from_there = all.range((namespace.into(), "".into())..);
    from_there.take_while(move |((own, _), _)| own == namespace).map(|(_, object)| object)
}

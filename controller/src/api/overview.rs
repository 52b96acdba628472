//! These lists may be long, so the controller searches and pages them.

use std::collections::BTreeMap;

use rouse_shared::name::ServiceId;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{PoolStatus, State};

const PAGE_LENGTH: usize = 50;

#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Search {
    /// This matches part of a name or a host, in any case.
    pub search: String,
    /// This filters services by their state. Nodes have none.
    #[param(inline)]
    pub state: Option<State>,
    /// Pages count from 1, and each has 50 entries.
    pub page: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Paging {
    pub page: usize,
    pub pages: usize,
    pub matching: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Overview {
    /// These are sorted by name, and include functions and local pools.
    pub services: Vec<Summary>,
    pub paging: Paging,
    /// These count all the services that match the text, whatever their state.
    pub counts: BTreeMap<State, usize>,
    pub pools: Vec<PoolSummary>,
    /// This is the time that all services together have spent asleep.
    pub saved_seconds: f64,
    /// That time has been counted since this moment, in milliseconds since 1970.
    pub since: i64,
    pub warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Summary {
    pub name: ServiceId,
    pub state: State,
    pub reason: String,
    pub ready: usize,
    pub ceiling: u32,
    /// This many requests are in flight or held.
    pub requests: u32,
    /// This is the time spent asleep. It is null for a pool or a function.
    pub saved_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct PoolSummary {
    #[serde(flatten)]
    pub pool: PoolStatus,
    pub state: State,
    pub functions: usize,
    /// The pool's functions have this many ready instances.
    pub assigned: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Capacity {
    pub nodes: Vec<NodeUse>,
    pub paging: Paging,
    /// The one node is this machine's budget.
    pub is_local: bool,
}

#[derive(Serialize, ToSchema)]
pub struct NodeUse {
    pub name: String,
    /// The node has this much for instances, less the headroom.
    pub cpu_milli: u64,
    pub memory_bytes: u64,
    /// Rouse's own holders come first.
    pub holders: Vec<Holder>,
}

#[derive(Debug, Default, PartialEq, Serialize, ToSchema)]
pub struct Holder {
    /// This names a service or a pool of Rouse's own, or else a namespace.
    pub name: String,
    pub is_own: bool,
    pub instances: u32,
    pub cpu_milli: u64,
    pub memory_bytes: u64,
}

impl Search {
    /// Returns a function that says whether a name matches.
    pub fn matcher(&self) -> impl Fn(&str) -> bool + use<> {
        let wanted = self.search.trim().as_bytes().to_vec();
        move |name| {
            wanted.is_empty()
                || name
                    .as_bytes()
                    .windows(wanted.len())
                    .any(|part| part.eq_ignore_ascii_case(&wanted))
        }
    }

    /// Returns the page that was asked for. A page past the end is the last one.
    pub fn page_of<T>(&self, matching: Vec<T>) -> (impl Iterator<Item = T> + use<T>, Paging) {
        let pages = matching.len().div_ceil(PAGE_LENGTH).max(1);
        let paging = Paging { page: self.page.clamp(1, pages), pages, matching: matching.len() };
        (matching.into_iter().skip((paging.page - 1) * PAGE_LENGTH).take(PAGE_LENGTH), paging)
    }
}

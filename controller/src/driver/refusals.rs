//! This keeps count of what limits have refused, for the status, and logs it without flooding the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rouse_shared::link::RefusalCount;
use rouse_shared::name::ServiceId;
use tracing::warn;

use crate::api::Refusals;

/// A limit gets a line at its first refusal, and then at most one in this long for each service.
const LOG_PERIOD: Duration = Duration::from_secs(10);
/// However many services are refusing, one call writes no more lines than this. The rest get theirs later.
const MOST_LINES: usize = 10;
const KEPT_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct RefusalLog(BTreeMap<Limit, Tally>);

#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Limit {
    service: Option<String>,
    reason: String,
    keys: Vec<String>,
}

struct Tally {
    count: u64,
    last_at: Instant,
    unlogged: u64,
    may_log_at: Instant,
}

impl RefusalLog {
    pub fn record(&mut self, counts: Vec<RefusalCount>, now: Instant) {
        for RefusalCount { service, reason, keys, count } in counts {
            let blank = Tally { count: 0, last_at: now, unlogged: 0, may_log_at: now };
            let tally = self.0.entry(Limit { service, reason, keys }).or_insert(blank);
            tally.count = tally.count.saturating_add(count);
            tally.unlogged = tally.unlogged.saturating_add(count);
            tally.last_at = now;
        }
    }

    /// Logs what is due, and forgets what is old. This is called with each beat of a proxy.
    pub fn flush(&mut self, now: Instant) {
        self.0.retain(|_, tally| now < tally.last_at + KEPT_FOR);
        let is_due = |tally: &Tally| tally.unlogged > 0 && tally.may_log_at <= now;
        let mut due: Vec<_> = self.0.iter_mut().filter(|(_, tally)| is_due(tally)).collect();
        due.sort_by_key(|(_, tally)| tally.may_log_at);
        for (Limit { service, reason, keys }, tally) in due.into_iter().take(MOST_LINES) {
            let count = std::mem::take(&mut tally.unlogged);
            tally.may_log_at = now + LOG_PERIOD;
            warn!(service, reason, count, raise = keys.join(" or "), "a limit refused requests");
        }
    }

    pub fn list(&self, now: Instant) -> impl Iterator<Item = Refusals> {
        self.0.iter().map(move |(limit, tally)| describe(limit, tally, now))
    }

    pub fn about(&self, service: &ServiceId, now: Instant) -> Vec<Refusals> {
        let first = Limit { service: Some(service.as_str().into()), ..Limit::default() };
        let own = self.0.range(&first..).take_while(|(limit, _)| limit.service == first.service);
        own.map(|(limit, tally)| describe(limit, tally, now)).collect()
    }
}

fn describe(limit: &Limit, tally: &Tally, now: Instant) -> Refusals {
    Refusals {
        service: limit.service.clone(),
        reason: limit.reason.clone(),
        keys: limit.keys.clone(),
        count: tally.count,
        seconds_ago: (now - tally.last_at).as_secs(),
    }
}

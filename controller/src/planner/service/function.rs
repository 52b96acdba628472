//! This says what a function keeps beyond a service's state: its callers describe it, and may
//! disagree.

use std::sync::Arc;
use std::time::Instant;

use rouse_shared::config::{Pools, ReleaseId, Service};
use rouse_shared::function::Function;

use super::scaling::{Decision, Reason};
use crate::planner::alarm::Alarm;

/// This stands for the release of an instance whose pool has moved on.
pub const STALE: ReleaseId = ReleaseId(0);

pub struct FunctionState {
    pools: Arc<Pools>,
    /// The latest request said this, and it is not yet in force.
    pending: Option<Arc<Function>>,
    changed_at: Option<Instant>,
    /// The function was found with so many instances, which are all kept until that time.
    found: Option<(u32, Instant)>,
}

impl FunctionState {
    pub fn new(pools: Arc<Pools>) -> Self {
        Self { pools, pending: None, changed_at: None, found: None }
    }

    pub fn describe(&mut self, description: Arc<Function>, in_force: &Service) {
        let is_new = in_force.release.function() != Some(&*description);
        self.pending = is_new.then_some(description);
    }

    /// Returns the settings that a new description gives. The first applies at once, and after that
    /// one per interval, so that two callers who disagree cannot have the instances replaced as fast
    /// as the pool refills.
    pub fn take_new_spec(&mut self, alarm: &mut Alarm) -> Option<Service> {
        self.pending.as_ref()?;
        if let Some(changed_at) = self.changed_at
            && alarm.poll(changed_at + self.pools.scale_interval).is_pending()
        {
            return None;
        }
        self.changed_at = Some(alarm.now);
        self.pending.take().map(|function| self.pools.service(&function))
    }

    pub fn keep_found(&mut self, count: u32, until: Instant) {
        self.found = Some((count, until));
    }

    pub fn advise(&self, alarm: &mut Alarm) -> Option<Decision> {
        let (wanted, until) = self.found?;
        alarm.poll(until).is_pending().then_some(Decision { wanted, reason: Reason::UnknownLoad })
    }
}

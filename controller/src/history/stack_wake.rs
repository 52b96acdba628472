//! This puts the wakes of a stack's members together as one timeline.

use std::collections::VecDeque;
use std::time::Instant;

use jiff::Timestamp;
use rouse_shared::name::ServiceId;

use super::milliseconds;
use crate::api::{StackWake, StackWakeStep};
use crate::planner::{self, StackId};

/// This is one service's part in a stack's wake.
pub struct Part {
    stack: StackId,
    stack_began: Instant,
    /// This is the same moment, in milliseconds since 1970.
    at: i64,
    reason: String,
    began: Instant,
    ended: Option<Instant>,
    has_failed: bool,
}

impl Part {
    pub fn begin(wake: &planner::StackWake, reason: &str, now: Instant) -> Self {
        Self {
            stack: wake.stack.clone(),
            stack_began: wake.began,
            at: Timestamp::now().as_millisecond() - (now - wake.began).as_millis() as i64,
            reason: reason.into(),
            began: now,
            ended: None,
            has_failed: false,
        }
    }

    pub fn end(&mut self, has_failed: bool, now: Instant) {
        if self.ended.is_none() {
            (self.ended, self.has_failed) = (Some(now), has_failed);
        }
    }

    /// Returns the wake that this was part of, unless no other service had a part in it.
    pub fn timeline(&self, all: &[(&ServiceId, &VecDeque<Self>)]) -> Option<StackWake> {
        let step = |(service, parts): &(&ServiceId, &VecDeque<Self>)| {
            let part = parts
                .iter()
                .find(|part| (&part.stack, part.stack_began) == (&self.stack, self.stack_began))?;
            Some(StackWakeStep {
                service: (*service).clone(),
                reason: part.reason.clone(),
                began_ms: milliseconds(part.began - self.stack_began),
                ended_ms: part.ended.map(|ended| milliseconds(ended - self.stack_began)),
                has_failed: part.has_failed,
            })
        };
        let mut steps: Vec<StackWakeStep> = all.iter().filter_map(step).collect();
        steps.sort_by(|first, second| first.began_ms.total_cmp(&second.began_ms));
        (steps.len() > 1).then_some(StackWake { at: self.at, steps })
    }
}

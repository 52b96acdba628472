//! The start queue decides which stacks may be waking at once, under `max_starts`.
//!
//! A start is held up only by starts that are at least as urgent. So one that nobody waits for never
//! delays one that somebody does, however many of those are stuck.

use std::collections::{BTreeMap, HashMap};

use super::model::StackId;

/// Calls come after the requests that make them, so only so many at the end of the line are looked at for one.
const MOST_CONSIDERED: usize = 256;

/// Turns are given in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A request is waiting.
    Awaited,
    /// An operator has asked for the start, and may be waiting.
    Asked,
    /// The start is for a proof, or for `min_replicas`.
    Background,
    /// The start is a background one that follows a failure. These never take the last turn, unless
    /// it is the only one.
    Retry,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Turn {
    #[default]
    Unneeded,
    Wanted(Urgency),
    InUse(Urgency),
}

impl Turn {
    pub fn urgency(self) -> Option<Urgency> {
        match self {
            Self::Unneeded => None,
            Self::Wanted(urgency) | Self::InUse(urgency) => Some(urgency),
        }
    }
}

#[derive(Default)]
pub struct StartQueue {
    limit: u32,
    holders: HashMap<StackId, Urgency>,
    holders_by_urgency: BTreeMap<Urgency, u32>,
    line: BTreeMap<(Urgency, u64), StackId>,
    places: HashMap<StackId, (Urgency, u64)>,
    arrivals: u64,
}

impl StartQueue {
    pub fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
    }

    pub fn is_held_by(&self, stack: &StackId) -> bool {
        self.holders.contains_key(stack)
    }

    pub fn update(&mut self, stack: &StackId, turn: Turn) {
        if let Some(&place) = self.places.get(stack) {
            if turn == Turn::Wanted(place.0) {
                return;
            }
            self.places.remove(stack);
            self.line.remove(&place);
        }
        if let Some(urgency) = self.holders.remove(stack) {
            *self.holders_by_urgency.entry(urgency).or_default() -= 1;
        }
        match turn {
            Turn::Unneeded => {}
            Turn::InUse(urgency) => {
                self.holders.insert(stack.clone(), urgency);
                *self.holders_by_urgency.entry(urgency).or_default() += 1;
            }
            Turn::Wanted(urgency) => {
                self.arrivals += 1;
                self.places.insert(stack.clone(), (urgency, self.arrivals));
                self.line.insert((urgency, self.arrivals), stack.clone());
            }
        }
    }

    /// Gives a turn to the first in line, if one is free. A stack that `may_be_called` by a request which is already
    /// running goes ahead of those that would only begin more such requests.
    pub fn grant(&mut self, may_be_called: impl Fn(&StackId) -> bool) -> Option<StackId> {
        let (&(urgency, _), first) = self.line.first_key_value()?;
        // All background starts count against each other, retries or not.
        let least_urgent = if urgency == Urgency::Background { Urgency::Retry } else { urgency };
        let ahead: u32 =
            self.holders_by_urgency.range(..=least_urgent).map(|(_, count)| count).sum();
        let reserved = u32::from(urgency == Urgency::Retry && self.limit > 1);
        if ahead >= self.limit - reserved {
            return None;
        }
        let latest = self.line.range(..=(Urgency::Awaited, u64::MAX)).rev().take(MOST_CONSIDERED);
        let called = || latest.map(|(_, stack)| stack).filter(|stack| may_be_called(stack)).last();
        let stack = if may_be_called(first) { first } else { called().unwrap_or(first) }.clone();
        self.update(&stack, Turn::InUse(urgency));
        Some(stack)
    }
}

//! The start queue decides which services may be waking at once, under `max_starts`.

use std::collections::{BTreeMap, HashMap, HashSet};

use rouse_shared::name::ServiceId;

/// Turns are given in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A request or an operator is waiting.
    Awaited,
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
    InUse,
}

#[derive(Default)]
pub struct StartQueue {
    limit: u32,
    holders: HashSet<ServiceId>,
    line: BTreeMap<(Urgency, u64), ServiceId>,
    places: HashMap<ServiceId, (Urgency, u64)>,
    arrivals: u64,
}

impl StartQueue {
    pub fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
    }

    pub fn is_held_by(&self, service: &ServiceId) -> bool {
        self.holders.contains(service)
    }

    pub fn update(&mut self, service: &ServiceId, turn: Turn) {
        if let Some(&place) = self.places.get(service) {
            if turn == Turn::Wanted(place.0) {
                return;
            }
            self.places.remove(service);
            self.line.remove(&place);
        }
        self.holders.remove(service);
        match turn {
            Turn::Unneeded => {}
            Turn::InUse => {
                self.holders.insert(service.clone());
            }
            Turn::Wanted(urgency) => {
                self.arrivals += 1;
                self.places.insert(service.clone(), (urgency, self.arrivals));
                self.line.insert((urgency, self.arrivals), service.clone());
            }
        }
    }

    /// Gives a turn to the first in line, if one is free.
    pub fn grant(&mut self) -> Option<ServiceId> {
        let (&(urgency, _), service) = self.line.first_key_value()?;
        let reserved = u32::from(urgency == Urgency::Retry && self.limit > 1);
        if self.holders.len() >= (self.limit - reserved) as usize {
            return None;
        }
        let service = service.clone();
        self.update(&service, Turn::InUse);
        Some(service)
    }
}

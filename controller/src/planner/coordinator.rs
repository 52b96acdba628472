//! These are the rules that span services.
//!
//! A service never looks at another. Before its plan it is given [`Directives`], and after its plan
//! it states its [`Needs`]. The coordinator turns the needs of all into the directives of each, and
//! names the services that must be planned again because theirs have changed.

use rouse_shared::name::ServiceId;

use super::start_queue::{StartQueue, Turn};

/// A service states these after each of its plans.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub turn: Turn,
}

/// A service follows these in its next plan.
#[derive(Clone, Copy)]
pub struct Directives {
    /// A service may wake, and a function may replace a stale instance.
    pub has_turn: bool,
}

#[derive(Default)]
pub struct Coordinator {
    /// Services take these turns to wake, under `max_starts`.
    starts: StartQueue,
    /// Functions take these turns to replace stale instances.
    replacements: StartQueue,
}

impl Coordinator {
    pub fn set_max_starts(&mut self, limit: u32) {
        self.starts.set_limit(limit);
    }

    pub fn set_max_replacements(&mut self, limit: u32) {
        self.replacements.set_limit(limit);
    }

    pub fn directives(&self, service: &ServiceId) -> Directives {
        let start_queue = if service.is_function() { &self.replacements } else { &self.starts };
        Directives { has_turn: start_queue.is_held_by(service) }
    }

    pub fn update(&mut self, service: &ServiceId, needs: Needs) {
        let start_queue =
            if service.is_function() { &mut self.replacements } else { &mut self.starts };
        start_queue.update(service, needs.turn);
    }

    /// Gives one more service what it has been waiting for, and returns that service.
    pub fn unblock_next(&mut self) -> Option<ServiceId> {
        self.starts.grant().or_else(|| self.replacements.grant())
    }
}

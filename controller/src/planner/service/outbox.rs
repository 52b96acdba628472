//! These are the actions that a service has decided on, and the snapshot that it last published.

use rouse_shared::link::Snapshot;
use rouse_shared::name::ServiceId;

use crate::planner::event::{Action, Note};

pub struct Outbox {
    service: ServiceId,
    actions: Vec<Action>,
    published: Option<Snapshot>,
}

impl Outbox {
    pub fn new(service: ServiceId) -> Self {
        Self { service, actions: Vec::new(), published: None }
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn note(&mut self, note: Note) {
        self.push(Action::Note(self.service.clone(), note));
    }

    /// Publishes the snapshot under the next generation, unless it says nothing new.
    pub fn publish(&mut self, mut snapshot: Snapshot, last_generation: &mut u64) {
        snapshot.generation = self.generation();
        if self.published.as_ref() != Some(&snapshot) {
            *last_generation += 1;
            snapshot.generation = *last_generation;
            self.push(Action::Publish(Box::new(snapshot.clone())));
            self.published = Some(snapshot);
        }
    }

    pub fn published(&self) -> Option<&Snapshot> {
        self.published.as_ref()
    }

    pub fn generation(&self) -> u64 {
        self.published.as_ref().map_or(0, |snapshot| snapshot.generation)
    }

    pub fn move_actions_to(&mut self, actions: &mut Vec<Action>) {
        actions.append(&mut self.actions);
    }
}

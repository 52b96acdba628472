//! These are the rules that span services.
//!
//! A service never looks at another. Before its plan it is given [`Directives`], and after its plan
//! it states its [`Needs`]. The coordinator turns the needs of all into the directives of each, and
//! names the services that must be planned again because theirs have changed.
//!
//! Most services stand alone, and only take turns. Those that are joined by `depends_on` or `group` form a
//! component, whose directives are worked out together whenever the needs of one of them change.

mod component;
mod graph;
mod messages;
mod stack;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use rouse_shared::config::Service;
use rouse_shared::name::ServiceId;

pub use messages::{Blocker, Condition, Directives, Keeper, Needs, StackWake, Wakefulness};

use super::model::StackId;
use super::start_queue::{StartQueue, Turn};
use component::Component;
use graph::Graph;

#[derive(Default)]
pub struct Coordinator {
    /// Stacks take these turns to wake, under `max_starts`. A service that stands alone is a stack of one.
    starts: StartQueue,
    /// Functions take these turns to replace stale instances.
    replacements: StartQueue,
    components: Vec<Component>,
    /// This has each related service's component, and its index there.
    places: HashMap<ServiceId, (usize, usize)>,
    /// The directives of these components are out of date.
    stale: BTreeSet<usize>,
    /// These services are working on requests, which may be waiting for their calls to others.
    at_work: BTreeMap<String, HashSet<ServiceId>>,
}

impl Coordinator {
    pub fn set_max_starts(&mut self, limit: u32) {
        self.starts.set_limit(limit);
    }

    pub fn set_max_replacements(&mut self, limit: u32) {
        self.replacements.set_limit(limit);
    }

    /// Takes in how the services are related now. Returns those that are or were related to any, if that has changed.
    pub fn relate<'a>(
        &mut self,
        specs: impl Iterator<Item = &'a Service>,
        needs_of: impl Fn(&ServiceId) -> Needs,
    ) -> Vec<ServiceId> {
        let graphs = Graph::split(specs);
        if graphs.iter().eq(self.components.iter().map(Component::graph)) {
            return Vec::new();
        }
        let wakes: Vec<_> = self.components.drain(..).flat_map(Component::into_wakes).collect();
        let mut affected: Vec<ServiceId> = self.places.drain().map(|(id, _)| id).collect();
        for (number, graph) in graphs.into_iter().enumerate() {
            for (index, node) in graph.nodes.iter().enumerate() {
                self.starts.update(&StackId::Service(node.id.clone()), Turn::Unneeded);
                self.places.insert(node.id.clone(), (number, index));
                affected.push(node.id.clone());
            }
            self.components.push(Component::new(graph, &needs_of));
        }
        for (stack, began) in wakes {
            self.starts.update(&stack, Turn::Unneeded);
            if let Some(number) = self.component_of(&stack) {
                self.components[number].continue_wake(stack, began);
            }
        }
        self.stale = (0..self.components.len()).collect();
        affected
    }

    pub fn is_related(&self, service: &ServiceId) -> bool {
        self.places.contains_key(service)
    }

    pub fn directives(&self, service: &ServiceId) -> Directives {
        if let Some((component, index)) = self.find(service) {
            return component.directives(index).clone();
        }
        let start_queue = if service.is_function() { &self.replacements } else { &self.starts };
        let has_turn = start_queue.is_held_by(&StackId::Service(service.clone()));
        Directives { has_turn, ..Directives::default() }
    }

    pub fn update(&mut self, service: &ServiceId, needs: &Needs) {
        if let Some(&(number, index)) = self.places.get(service) {
            let has_changed = self.components[number].update(index, needs);
            self.stale.extend(has_changed.then_some(number));
        } else {
            let start_queue =
                if service.is_function() { &mut self.replacements } else { &mut self.starts };
            start_queue.update(&StackId::Service(service.clone()), needs.turn);
        }
    }

    pub fn note_work(&mut self, service: &ServiceId, is_at_work: bool) {
        match self.at_work.get_mut(service.app()) {
            Some(of_app) if is_at_work => {
                of_app.insert(service.clone());
            }
            Some(of_app) => {
                of_app.remove(service);
                if of_app.is_empty() {
                    self.at_work.remove(service.app());
                }
            }
            None if is_at_work => {
                self.at_work.insert(service.app().into(), [service.clone()].into());
            }
            None => {}
        }
    }

    /// Brings the directives up to date, and returns the services whose own have changed.
    pub fn redirect(&mut self, now: Instant) -> Vec<ServiceId> {
        let stale = std::mem::take(&mut self.stale).into_iter();
        stale.flat_map(|number| self.components[number].redirect(&mut self.starts, now)).collect()
    }

    /// Gives one more stack the turn that it has been waiting for, and returns the services that this concerns.
    pub fn unblock_next(&mut self, now: Instant) -> Option<Vec<ServiceId>> {
        let may_be_called = |stack: &StackId| {
            let (StackId::Service(id) | StackId::Group(id)) = stack;
            self.at_work.contains_key(id.app())
        };
        let stack =
            self.starts.grant(may_be_called).or_else(|| self.replacements.grant(|_| false))?;
        if let StackId::Service(id) = &stack
            && !self.is_related(id)
        {
            return Some(vec![id.clone()]);
        }
        self.stale.insert(self.component_of(&stack)?);
        Some(self.redirect(now))
    }

    /// Returns every service that keeps this one awake.
    pub fn keepers(&self, service: &ServiceId) -> Vec<ServiceId> {
        self.find(service).map(|(component, index)| component.keepers(index)).unwrap_or_default()
    }

    /// Returns the members of the service's group, or else the service alone.
    pub fn group_of(&self, service: &ServiceId) -> Vec<ServiceId> {
        match self.find(service) {
            Some((component, index)) => component.graph().names(component.graph().group_of(index)),
            None => vec![service.clone()],
        }
    }

    /// Returns a service outside this one's group that is awake and needs a member of it.
    pub fn awake_dependent(&self, service: &ServiceId) -> Option<ServiceId> {
        self.find(service).and_then(|(component, index)| component.awake_dependent(index))
    }

    /// Returns all that wakes with the service, itself included.
    pub fn stack_of(&self, service: &ServiceId) -> Vec<ServiceId> {
        match self.find(service) {
            Some((component, index)) => {
                component.graph().names(component.graph().reach(&[index], None, |_| None))
            }
            None => vec![service.clone()],
        }
    }

    /// Returns all that is joined to the service in any way, with dependencies first.
    pub fn relatives(&self, service: &ServiceId) -> impl Iterator<Item = &ServiceId> {
        self.find(service)
            .into_iter()
            .flat_map(|(component, _)| &component.graph().nodes)
            .map(|node| &node.id)
    }

    fn component_of(&self, stack: &StackId) -> Option<usize> {
        match stack {
            StackId::Service(id) => self.places.get(id).map(|(number, _)| *number),
            StackId::Group(group) => {
                self.components.iter().position(|component| component.graph().has_group(group))
            }
        }
    }

    fn find(&self, service: &ServiceId) -> Option<(&Component, usize)> {
        self.places.get(service).map(|&(number, index)| (&self.components[number], index))
    }
}

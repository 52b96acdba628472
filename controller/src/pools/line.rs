//! The functions that wait for one pool's instances.
//!
//! They are served in the order in which they came, one instance at a time. One that wants more goes
//! to the back for each, so that a tenant who asks for a hundred does not starve one who asks for one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rouse_shared::function::Function;
use rouse_shared::name::{InstanceId, ServiceId};

use crate::planner::{Event, Failure, Observation, Obstacle};

/// This many of a pool's instances may fail one assignment before the function is said to have
/// failed.
const MOST_ATTEMPTS: u32 = 6;

/// This is an instance that the planner has asked for.
#[derive(Clone)]
pub struct Want {
    pub function: ServiceId,
    pub instance: InstanceId,
    pub description: Arc<Function>,
    failures: u32,
    /// This is what the planner was last told of why the instance waits.
    obstacle: Option<Obstacle>,
}

impl Want {
    pub fn new(instance: InstanceId, description: Arc<Function>) -> Self {
        Self { function: description.id(), instance, description, failures: 0, obstacle: None }
    }

    pub fn event(&self, observation: Observation) -> Event {
        Event::Observed(self.function.clone(), self.instance, observation)
    }
}

#[derive(Default)]
pub struct Line {
    order: VecDeque<ServiceId>,
    wants: BTreeMap<ServiceId, VecDeque<Want>>,
    length: usize,
    /// Every waiter has been told of this obstacle.
    obstacle: Option<Obstacle>,
}

impl Line {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn join(&mut self, want: Want) {
        if !self.wants.contains_key(&want.function) {
            self.order.push_back(want.function.clone());
        }
        self.length += 1;
        self.obstacle = None;
        self.wants.entry(want.function.clone()).or_default().push_back(want);
    }

    /// Puts back a waiter that had its turn and got nothing by it.
    pub fn put_back(&mut self, want: Want) {
        self.order.retain(|function| *function != want.function);
        self.order.push_front(want.function.clone());
        self.length += 1;
        self.obstacle = None;
        self.wants.entry(want.function.clone()).or_default().push_front(want);
    }

    /// Puts a waiter back to try another member, or returns the events that end it.
    pub fn retry(&mut self, mut want: Want, failure: Failure) -> Vec<Event> {
        want.failures += 1;
        if want.failures < MOST_ATTEMPTS {
            self.put_back(want);
            return Vec::new();
        }
        vec![want.event(Observation::Exited(failure)), want.event(Observation::Gone)]
    }

    pub fn next(&mut self) -> Option<Want> {
        let function = self.order.pop_front()?;
        let mut wants = self.wants.remove(&function)?;
        let want = wants.pop_front()?;
        self.length -= 1;
        if !wants.is_empty() {
            self.order.push_back(function.clone());
            self.wants.insert(function, wants);
        }
        Some(want)
    }

    pub fn leave(&mut self, function: &ServiceId, instance: InstanceId) -> Option<Want> {
        let wants = self.wants.get_mut(function)?;
        let want = wants.remove(wants.iter().position(|want| want.instance == instance)?);
        self.length -= 1;
        if wants.is_empty() {
            self.wants.remove(function);
            self.order.retain(|waiting| waiting != function);
        }
        want
    }

    /// Returns the events that tell those who wait why, if they do not know.
    pub fn obstruct(&mut self, obstacle: Obstacle) -> Vec<Event> {
        if self.obstacle.replace(obstacle.clone()).as_ref() == Some(&obstacle) {
            return Vec::new();
        }
        let untold = self
            .wants
            .values_mut()
            .flatten()
            .filter(|want| want.obstacle.as_ref() != Some(&obstacle));
        untold
            .map(|want| {
                want.obstacle = Some(obstacle.clone());
                want.event(Observation::Obstructed(want.obstacle.clone()))
            })
            .collect()
    }

    /// Does as [`Self::obstruct`] does, for a pool that is merely empty.
    pub fn wait(&mut self) -> Vec<Event> {
        self.obstruct(Obstacle::passing("waits for its pool, which has no instance ready"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_take_turns_in_the_order_in_which_they_came_and_a_lost_race_keeps_its_place() {
        let mut line = Line::default();
        let id = |tenant: &str| format!("a/b/{tenant}").parse::<ServiceId>().unwrap();
        for (tenant, number) in
            ["greedy", "greedy", "greedy", "gone", "modest", "late"].into_iter().zip(1..)
        {
            line.join(Want::new(InstanceId(number), crate::pools::tests::function(tenant)));
        }
        assert!(line.leave(&id("gone"), InstanceId(4)).is_some() && line.len() == 5);
        let first = line.next().unwrap();
        line.put_back(first);
        assert_eq!(
            std::iter::from_fn(|| line.next()).map(|want| want.instance.0).collect::<Vec<_>>(),
            [1, 5, 6, 2, 3]
        );
    }
}

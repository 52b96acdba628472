//! These are the functions that wait for one pool's instances.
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
pub struct Waiter {
    pub function: ServiceId,
    pub instance: InstanceId,
    pub description: Arc<Function>,
    failures: u32,
    /// This is what the planner was last told of why the instance waits.
    obstacle: Option<Obstacle>,
}

impl Waiter {
    pub fn new(instance: InstanceId, description: Arc<Function>) -> Self {
        Self { function: description.id(), instance, description, failures: 0, obstacle: None }
    }

    pub fn event(&self, observation: Observation) -> Event {
        Event::Observed(self.function.clone(), self.instance, observation)
    }
}

#[derive(Default)]
pub struct WaitQueue {
    order: VecDeque<ServiceId>,
    waiters: BTreeMap<ServiceId, VecDeque<Waiter>>,
    length: usize,
    /// Every waiter has been told of this obstacle.
    obstacle: Option<Obstacle>,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn join(&mut self, waiter: Waiter) {
        if !self.waiters.contains_key(&waiter.function) {
            self.order.push_back(waiter.function.clone());
        }
        self.length += 1;
        self.obstacle = None;
        self.waiters.entry(waiter.function.clone()).or_default().push_back(waiter);
    }

    /// Puts back a waiter that had its turn and got nothing by it.
    pub fn put_back(&mut self, waiter: Waiter) {
        self.order.retain(|function| *function != waiter.function);
        self.order.push_front(waiter.function.clone());
        self.length += 1;
        self.obstacle = None;
        self.waiters.entry(waiter.function.clone()).or_default().push_front(waiter);
    }

    /// Puts a waiter back to try another member, or returns the events that end it.
    pub fn retry(&mut self, mut waiter: Waiter, failure: Failure) -> Vec<Event> {
        waiter.failures += 1;
        if waiter.failures < MOST_ATTEMPTS {
            self.put_back(waiter);
            return Vec::new();
        }
        vec![waiter.event(Observation::Exited(failure)), waiter.event(Observation::Gone)]
    }

    pub fn next(&mut self) -> Option<Waiter> {
        let function = self.order.pop_front()?;
        let mut waiters = self.waiters.remove(&function)?;
        let waiter = waiters.pop_front()?;
        self.length -= 1;
        if !waiters.is_empty() {
            self.order.push_back(function.clone());
            self.waiters.insert(function, waiters);
        }
        Some(waiter)
    }

    pub fn leave(&mut self, function: &ServiceId, instance: InstanceId) -> Option<Waiter> {
        let waiters = self.waiters.get_mut(function)?;
        let waiter = waiters.remove(waiters.iter().position(|waiter| waiter.instance == instance)?);
        self.length -= 1;
        if waiters.is_empty() {
            self.waiters.remove(function);
            self.order.retain(|waiting| waiting != function);
        }
        waiter
    }

    /// Returns the events that tell those who wait why, if they do not know.
    pub fn obstruct(&mut self, obstacle: Obstacle) -> Vec<Event> {
        if self.obstacle.replace(obstacle.clone()).as_ref() == Some(&obstacle) {
            return Vec::new();
        }
        let untold = self
            .waiters
            .values_mut()
            .flatten()
            .filter(|waiter| waiter.obstacle.as_ref() != Some(&obstacle));
        untold
            .map(|waiter| {
                waiter.obstacle = Some(obstacle.clone());
                waiter.event(Observation::Obstructed(waiter.obstacle.clone()))
            })
            .collect()
    }

    /// Does as [`Self::obstruct`] does, for a pool that is merely empty.
    pub fn wait(&mut self) -> Vec<Event> {
        self.obstruct(Obstacle::transient("waits for its pool, which has no instance ready"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_take_turns_in_the_order_in_which_they_came_and_a_lost_race_keeps_its_place() {
        let mut queue = WaitQueue::default();
        let id = |tenant: &str| format!("a/b/{tenant}").parse::<ServiceId>().unwrap();
        for (tenant, number) in
            ["greedy", "greedy", "greedy", "gone", "modest", "late"].into_iter().zip(1..)
        {
            queue.join(Waiter::new(InstanceId(number), crate::pools::tests::function(tenant)));
        }
        assert!(queue.leave(&id("gone"), InstanceId(4)).is_some() && queue.len() == 5);
        let first = queue.next().unwrap();
        queue.put_back(first);
        assert_eq!(
            std::iter::from_fn(|| queue.next()).map(|waiter| waiter.instance.0).collect::<Vec<_>>(),
            [1, 5, 6, 2, 3]
        );
    }
}

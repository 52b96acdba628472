//! A fit says how many replicas there is room for, and what allows no more.

use super::shape::Shape;
use serde::Serialize;

/// The cache is kept this small because a lookup compares a shape with every entry.
const MOST_REMEMBERED: usize = 256;

pub struct Fit {
    pub replicas: u64,
    /// This names a quota, or what binds on most nodes.
    pub bound_by: String,
}

pub struct NodeFit<'a> {
    pub node: &'a str,
    pub replicas: u64,
    /// This names the resource or constraint that allows no more.
    pub bound_by: &'a str,
}

/// A tally adds up what fits on some nodes.
#[derive(Clone, Default)]
pub struct Tally<'a> {
    replicas: u128,
    /// These say on how many of the nodes each resource or constraint binds.
    bounds: Vec<(&'a str, usize)>,
}

/// This caches what one room, with all its pods in it, has for each shape. A cluster has many
/// Functions but few sizes, so with this the work grows with nodes plus Functions rather than their
/// product.
#[derive(Default)]
pub struct TallyCache<'a>(Vec<(&'a Shape<'a>, Tally<'a>)>);

impl<'a> Tally<'a> {
    pub fn add(&mut self, node: &NodeFit<'a>) {
        self.replicas += u128::from(node.replicas);
        *self.count_of(node.bound_by) += 1;
    }

    /// Takes away a node, which must have been added.
    pub fn remove(&mut self, node: &NodeFit<'a>) {
        self.replicas -= u128::from(node.replicas);
        *self.count_of(node.bound_by) -= 1;
    }

    pub fn fit(&self) -> Fit {
        let commonest = self.bounds.iter().max_by_key(|(why, count)| (count, why));
        Fit {
            replicas: self.replicas.try_into().unwrap_or(u64::MAX),
            bound_by: commonest.map_or("", |bound| bound.0).into(),
        }
    }

    fn count_of(&mut self, why: &'a str) -> &mut usize {
        let place = self.bounds.iter().position(|(known, _)| *known == why).unwrap_or_else(|| {
            self.bounds.push((why, 0));
            self.bounds.len() - 1
        });
        &mut self.bounds[place].1
    }
}

impl<'a> FromIterator<NodeFit<'a>> for Tally<'a> {
    fn from_iter<T: IntoIterator<Item = NodeFit<'a>>>(nodes: T) -> Self {
        let mut tally = Self::default();
        for node in nodes {
            tally.add(&node);
        }
        tally
    }
}

impl<'a> TallyCache<'a> {
    pub fn of(&mut self, shape: &'a Shape<'a>, count: impl FnOnce() -> Tally<'a>) -> Tally<'a> {
        let is_alike = |other: &Shape<'_>| {
            other.request == shape.request && other.constraints == shape.constraints
        };
        if let Some((_, tally)) = self.0.iter().find(|(other, _)| is_alike(other)) {
            return tally.clone();
        }
        let tally = count();
        if self.0.len() < MOST_REMEMBERED {
            self.0.push((shape, tally.clone()));
        }
        tally
    }
}

/// This is a [`NodeFit`] that outlives its room.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NodeReplicas {
    pub node: String,
    pub replicas: u64,
    pub bound_by: String,
}

impl From<NodeFit<'_>> for NodeReplicas {
    fn from(NodeFit { node, replicas, bound_by }: NodeFit<'_>) -> Self {
        Self { node: node.into(), replicas, bound_by: bound_by.into() }
    }
}

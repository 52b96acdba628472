//! This works out which unit depends on which, and what follows from that for those that are services.

use std::collections::{BTreeMap, BTreeSet};

use super::draft::UnitLabels;
use super::units::{Condition, Units};

/// This has each unit's dependencies, by the units' indexes. No cycle is ruled out.
pub struct Relations(Vec<Vec<(usize, Condition)>>);

/// This is all that a unit needs before it starts.
#[derive(Default)]
pub struct Needs {
    /// These are services, which the planner wakes.
    pub services: BTreeMap<usize, Condition>,
    /// These are not, so they are started on the spot, in this order.
    pub others: Vec<(usize, Condition)>,
}

impl Relations {
    pub fn of(units: &Units<'_>, labels: &[UnitLabels<'_>]) -> Self {
        let mut relations =
            Self(labels.iter().map(|labels| stated_dependencies(units, labels)).collect());
        // Sablier holds a request until the whole of its group is ready, and wakes a container with each of its groups.
        for members in sablier_groups(labels).values() {
            let is_needed = |member: &&usize| {
                let labels = &labels[**member];
                labels.sablier.is_waited_for()
                    && (!labels.is_exposed() || labels.sablier.groups().len() > 1)
            };
            for &front in members.iter().filter(|member| labels[**member].is_exposed()) {
                for &member in members.iter().filter(is_needed) {
                    relations.add_unless_circular(front, member);
                }
            }
        }
        for (index, labels) in labels.iter().enumerate() {
            for (named, _) in
                labels.sablier.names().into_iter().filter_map(|name| units.container_named(name))
            {
                relations.add_unless_circular(index, named);
            }
        }
        relations
    }

    /// Returns the units that run to their end before another starts.
    pub fn jobs(&self) -> BTreeSet<usize> {
        let completed =
            self.0.iter().flatten().filter(|(_, condition)| *condition == Condition::Completed);
        completed.map(|(job, _)| *job).collect()
    }

    /// Follows a unit's dependencies through those that are not services, up to those that are.
    pub fn needs_of(&self, unit: usize, is_service: impl Fn(usize) -> bool) -> Needs {
        let mut needs = Needs::default();
        let mut seen = BTreeSet::from([(unit, Condition::Started)]);
        let mut path = vec![(None, self.0[unit].iter())];
        while let Some((reached, unvisited)) = path.last_mut() {
            match unvisited.next().copied() {
                Some((next, _)) if next == unit => {}
                Some((next, condition)) if is_service(next) => {
                    let strictest = needs.services.entry(next).or_insert(condition);
                    *strictest = condition.max(*strictest);
                }
                Some(step) if seen.insert(step) => path.push((Some(step), self.0[step.0].iter())),
                Some(_) => {}
                None => {
                    needs.others.extend(*reached);
                    path.pop();
                }
            }
        }
        needs
    }

    fn add_unless_circular(&mut self, dependent: usize, dependency: usize) {
        let behind = self.needs_of(dependency, |unit| unit == dependent);
        if dependent != dependency && behind.services.is_empty() {
            self.0[dependent].push((dependency, Condition::Started));
        }
    }
}

/// Returns the members of each of Sablier's groups, which span projects.
pub fn sablier_groups<'a>(labels: &[UnitLabels<'a>]) -> BTreeMap<&'a str, Vec<usize>> {
    let mut groups: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (index, labels) in
        labels.iter().enumerate().filter(|(_, labels)| labels.is_in_sablier_groups())
    {
        for group in labels.sablier.groups() {
            groups.entry(group).or_default().push(index);
        }
    }
    groups
}

fn stated_dependencies(units: &Units<'_>, labels: &UnitLabels<'_>) -> Vec<(usize, Condition)> {
    let listed =
        labels.list("depends_on").into_iter().filter_map(|name| units.neighbour(labels.unit, name));
    let mut dependencies = units.compose_dependencies(labels.unit);
    dependencies.extend(listed.map(|dependency| (dependency, Condition::Started)));
    dependencies
}

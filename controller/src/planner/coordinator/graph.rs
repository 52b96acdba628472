//! A graph is some services that are joined by `depends_on` or `group`, and to no others.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rouse_shared::config::Service;
use rouse_shared::name::ServiceId;

#[derive(Default, PartialEq)]
pub struct Graph {
    /// A service comes after all its dependencies. Everything here names a service by its index in this.
    pub nodes: Vec<Node>,
    pub groups: Vec<Group>,
}

#[derive(PartialEq)]
pub struct Node {
    pub id: ServiceId,
    pub dependencies: Vec<usize>,
    pub dependents: Vec<usize>,
    pub group: Option<usize>,
    /// The service wakes its group like any member, but the group neither wakes it nor keeps it awake.
    pub is_on_own_share: bool,
}

#[derive(PartialEq)]
pub struct Group {
    pub id: ServiceId,
    pub members: Vec<usize>,
}

impl Graph {
    /// Returns a graph for each set of related services.
    ///
    /// A configuration has neither cycles nor unknown names. But the planner also has services that are on their way
    /// out, and earlier versions of faulty ones, so a dependency that would be either is left out.
    pub fn split<'a>(specs: impl Iterator<Item = &'a Service>) -> Vec<Self> {
        let specs: BTreeMap<&ServiceId, &Service> = specs.map(|spec| (&spec.id, spec)).collect();
        let on_own_share = services_on_own_share(&specs);
        let order = dependencies_first(&specs);
        let numbers = component_numbers(&order);
        let mut graphs: BTreeMap<usize, Self> = BTreeMap::new();
        let mut indexes: HashMap<&ServiceId, usize> = HashMap::new();
        for (spec, number) in order.into_iter().zip(numbers) {
            let dependencies =
                spec.depends_on.iter().filter_map(|id| indexes.get(id)).copied().collect();
            let graph = graphs.entry(number).or_default();
            indexes
                .insert(&spec.id, graph.add(spec, dependencies, on_own_share.contains(&spec.id)));
        }
        graphs.into_values().filter(|graph| graph.nodes.len() > 1).collect()
    }

    pub fn has_group(&self, id: &ServiceId) -> bool {
        self.groups.iter().any(|group| group.id == *id)
    }

    /// Returns the members of a service's group, or else the service alone.
    pub fn group_of(&self, index: usize) -> Vec<usize> {
        self.nodes[index]
            .group
            .map_or_else(|| vec![index], |group| self.groups[group].members.clone())
    }

    pub fn names(&self, indexes: impl IntoIterator<Item = usize>) -> Vec<ServiceId> {
        indexes.into_iter().map(|index| self.nodes[index].id.clone()).collect()
    }

    /// Returns the roots, and all that they reach through dependencies and through any group but `unopened`.
    /// `narrow` may name the only services to go on to from one.
    pub fn reach(
        &self,
        roots: &[usize],
        unopened: Option<usize>,
        narrow: impl Fn(usize) -> Option<Vec<usize>>,
    ) -> BTreeSet<usize> {
        let mut reached = BTreeSet::new();
        let mut opened = BTreeSet::from_iter(unopened);
        let mut unvisited = roots.to_vec();
        while let Some(index) = unvisited.pop() {
            if !reached.insert(index) {
                continue;
            }
            let node = &self.nodes[index];
            unvisited.extend(narrow(index).as_ref().unwrap_or(&node.dependencies));
            if let Some(group) = node.group.filter(|group| opened.insert(*group)) {
                let members = self.groups[group].members.iter();
                unvisited.extend(members.filter(|member| !self.nodes[**member].is_on_own_share));
            }
        }
        reached
    }

    fn add(&mut self, spec: &Service, dependencies: Vec<usize>, is_on_own_share: bool) -> usize {
        let index = self.nodes.len();
        for dependency in &dependencies {
            self.nodes[*dependency].dependents.push(index);
        }
        let group = spec.group.as_ref().map(|id| {
            let group = self.groups.iter().position(|group| group.id == *id).unwrap_or_else(|| {
                self.groups.push(Group { id: id.clone(), members: Vec::new() });
                self.groups.len() - 1
            });
            self.groups[group].members.push(index);
            group
        });
        self.nodes.push(Node {
            id: spec.id.clone(),
            dependencies,
            dependents: Vec::new(),
            group,
            is_on_own_share,
        });
        index
    }
}

/// Returns the members of groups that are sides of a split. Others call someone else's container by its name, and
/// nothing holds such a call, so that follows its group for as long as it has any weight.
fn services_on_own_share<'a>(specs: &BTreeMap<&ServiceId, &'a Service>) -> BTreeSet<&'a ServiceId> {
    let mut has_weight: BTreeMap<&ServiceId, bool> = BTreeMap::new();
    for (id, weight) in specs.values().flat_map(|spec| spec.sides()) {
        *has_weight.entry(id).or_default() |= *weight > 0;
    }
    has_weight.retain(|id, has_weight| {
        specs.get(id).is_some_and(|spec| {
            spec.group.is_some() && (spec.release.container().is_none() || !*has_weight)
        })
    });
    has_weight.into_keys().collect()
}

/// This is a depth-first search that lists a service as it leaves it. Those that nothing relates are left out.
fn dependencies_first<'a>(specs: &BTreeMap<&ServiceId, &'a Service>) -> Vec<&'a Service> {
    let mut order = Vec::new();
    let mut seen = BTreeSet::new();
    for &root in specs.values().filter(|spec| spec.names_others()) {
        let mut path =
            Vec::from_iter(seen.insert(&root.id).then(|| (root, root.depends_on.iter())));
        while let Some((spec, unvisited)) = path.last_mut() {
            match unvisited.find_map(|id| specs.get(id).filter(|next| seen.insert(&next.id))) {
                Some(&next) => path.push((next, next.depends_on.iter())),
                None => {
                    order.push(*spec);
                    path.pop();
                }
            }
        }
    }
    order
}

/// Gives services the same number if they are joined in any way. This is a union-find.
fn component_numbers(specs: &[&Service]) -> Vec<usize> {
    fn root_of(parents: &mut [usize], mut index: usize) -> usize {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    }
    let indexes: HashMap<&ServiceId, usize> = specs.iter().map(|spec| &spec.id).zip(0..).collect();
    let mut first_members = HashMap::new();
    let mut parents: Vec<usize> = (0..specs.len()).collect();
    for (index, spec) in specs.iter().enumerate() {
        let member = spec.group.as_ref().map(|group| *first_members.entry(group).or_insert(index));
        for other in spec.depends_on.iter().filter_map(|id| indexes.get(id)).copied().chain(member)
        {
            let root = root_of(&mut parents, index);
            parents[root] = root_of(&mut parents, other);
        }
    }
    (0..specs.len()).map(|index| root_of(&mut parents, index)).collect()
}

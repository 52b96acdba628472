//! This sorts containers into units. A unit is a Compose service with all its containers, or a container that stands
//! alone.

use std::collections::{BTreeMap, HashMap};

use crate::platforms::docker::container::{Container, Labels};

const PROJECT: &str = "com.docker.compose.project";
const SERVICE: &str = "com.docker.compose.service";
const NUMBER: &str = "com.docker.compose.container-number";
const ONE_OFF: &str = "com.docker.compose.oneoff";
const DEPENDS_ON: &str = "com.docker.compose.depends_on";

pub struct Unit<'a> {
    pub project: Option<&'a str>,
    pub name: &'a str,
    /// These are in the order of their numbers, without any that is being replaced. There is at least one.
    pub containers: Vec<&'a Container>,
    /// The newest container's labels speak for the unit.
    pub newest: &'a Container,
    /// `docker compose run` has made the unit's one container.
    pub is_one_off: bool,
}

/// A dependent starts once its dependency is in this condition. They are ordered from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Started,
    Healthy,
    Completed,
}

/// The units are in the order of their projects and names.
pub struct Units<'a> {
    pub all: Vec<Unit<'a>>,
    by_name: HashMap<(Option<&'a str>, &'a str), usize>,
    by_container_name: HashMap<&'a str, (usize, &'a Container)>,
}

/// Returns a container's Compose project. An image that Compose has built passes the project's name on to any container
/// that is made from it, but not the other label.
pub fn project_of(labels: &Labels) -> Option<&str> {
    labels.get(PROJECT).filter(|_| labels.contains_key(ONE_OFF)).map(String::as_str)
}

impl<'a> Units<'a> {
    pub fn of(containers: impl IntoIterator<Item = &'a Container>) -> Self {
        let mut sorted: BTreeMap<_, BTreeMap<u32, &Container>> = BTreeMap::new();
        for container in containers {
            let project = project_of(&container.definition.labels);
            let is_one_off =
                container.label(ONE_OFF).is_some_and(|text| text.eq_ignore_ascii_case("true"));
            let service = container.label(SERVICE).filter(|_| project.is_some() && !is_one_off);
            let number = container.label(NUMBER).and_then(|text| text.parse().ok());
            let numbered = sorted.entry((project, service.unwrap_or(container.name()), is_one_off));
            let current = numbered.or_default().entry(number.unwrap_or(1)).or_insert(container);
            if container.definition.created_at > current.definition.created_at {
                *current = container;
            }
        }
        let unit = |((project, name, is_one_off), numbered): (_, BTreeMap<u32, &'a Container>)| {
            let containers: Vec<&Container> = numbered.into_values().collect();
            let newest =
                *containers.iter().max_by_key(|container| container.definition.created_at)?;
            Some(Unit { project, name, containers, newest, is_one_off })
        };
        let all: Vec<Unit<'_>> = sorted.into_iter().filter_map(unit).collect();
        let indexed = || all.iter().enumerate();
        let by_name = indexed()
            .filter(|(_, unit)| !unit.is_one_off)
            .map(|(index, unit)| ((unit.project, unit.name), index));
        let by_container_name = indexed().flat_map(|(index, unit)| {
            unit.containers
                .iter()
                .map(move |&container| (lasting_name(container), (index, container)))
        });
        Self { by_name: by_name.collect(), by_container_name: by_container_name.collect(), all }
    }

    /// Returns the unit of this name in the same project as `unit`, or like it in none.
    pub fn neighbour(&self, unit: &Unit<'_>, name: &str) -> Option<usize> {
        self.by_name.get(&(unit.project, name)).copied()
    }

    /// Returns a container, and the index of its unit.
    pub fn container_named(&self, name: &str) -> Option<(usize, &'a Container)> {
        self.by_container_name.get(name).copied()
    }

    /// Returns what Compose's `depends_on` says. A dependency that has no container was optional, or of a profile that
    /// is not in use.
    pub fn compose_dependencies(&self, unit: &Unit<'_>) -> Vec<(usize, Condition)> {
        let entries = unit.newest.label(DEPENDS_ON).unwrap_or_default().split(',');
        let dependency = |entry: &str| {
            let mut parts = entry.trim().split(':');
            let dependency = self.neighbour(unit, parts.next()?)?;
            let condition = match parts.next() {
                Some("service_started") => Condition::Started,
                Some("service_completed_successfully") => Condition::Completed,
                // An older label has no condition. A container without a health check is healthy once it runs.
                _ => Condition::Healthy,
            };
            Some((dependency, condition))
        };
        let mut dependencies: Vec<_> = entries.filter_map(dependency).collect();
        dependencies.sort();
        dependencies
    }
}

/// While Compose replaces a container, one of the two has twelve digits of an id before its name.
fn lasting_name(container: &Container) -> &str {
    let is_id = |text: &str| text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    match container.name().split_once('_') {
        Some((prefix, name)) if is_id(prefix) && container.label(PROJECT).is_some() => name,
        _ => container.name(),
    }
}

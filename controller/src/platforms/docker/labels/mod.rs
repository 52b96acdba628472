//! This works out which containers are services, and how they hang together. It does no I/O.
//!
//! `units` sorts the containers into Compose services. `draft` makes a description of each that opts in, from Rouse's
//! labels and from those that `sablier` and `traefik` read. `relations` says who depends on whom, and `assembly` puts
//! it all together. A unit with a mistake is left out, and the rest is worked out again without it.

mod assembly;
mod draft;
mod relations;
mod rule;
mod sablier;
#[cfg(test)]
mod tests;
mod traefik;
mod units;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use rouse_shared::config::{Config, GivenSetting, Limits, Service};
use rouse_shared::name::ServiceId;

use super::container::Container;
use assembly::Assembly;
use draft::UnitLabels;
use relations::Relations;
use traefik::Middlewares;
use units::Units;
pub use units::{Condition, project_of};

/// This is everything that the files and the labels define together.
#[derive(Default)]
pub struct Catalog {
    pub limits: Limits,
    pub services: Vec<Service>,
    /// This has each service whose containers are someone else's.
    pub borrowed: BTreeMap<ServiceId, Borrowed>,
    /// While one of these containers runs, by its id, the service that it depends on must not sleep.
    pub direct_users: Vec<(String, ServiceId)>,
    /// These are by the service that they are about, if there is one, and by container.
    pub warnings: BTreeMap<(Option<ServiceId>, String), String>,
}

/// This says how a service's containers are started and found ready.
#[derive(Clone, Debug, Default)]
pub struct Borrowed {
    /// These are ids, in the order in which the containers are used.
    pub containers: Vec<String>,
    pub project: Option<String>,
    /// A container without a port is ready when it runs.
    pub port: Option<u16>,
    pub network: Option<String>,
    /// A dependent waits for the container's own health check.
    pub must_be_healthy: bool,
    pub ready_after: Duration,
    pub prerequisites: Vec<Prerequisite>,
    /// These labels for routing are in force.
    pub routing: Vec<GivenSetting>,
}

/// A prerequisite is a dependency that is no service. It is started when it is needed, and never stopped.
#[derive(Clone, Debug, PartialEq)]
pub struct Prerequisite {
    pub container: String,
    pub name: String,
    pub condition: Condition,
    /// A job that has succeeded is not run again.
    pub runs_once: bool,
}

/// Labels are read in the light of this.
pub struct LabelContext<'a> {
    pub config: &'a Config,
    pub installation: &'a str,
    /// Rouse runs in the container with this id.
    pub own_container: Option<&'a str>,
    /// These are services already, and keep what they have from any newcomer. Each comes with its
    /// [`Borrowed::routing`].
    pub incumbents: &'a HashMap<ServiceId, Vec<GivenSetting>>,
}

impl Catalog {
    pub fn read(containers: &[&Container], context: &LabelContext<'_>) -> Self {
        with_labels(containers, |units, labels, middlewares| {
            Assembly::new(units, labels, middlewares, context).finish()
        })
    }
}

/// Returns what has to be started before each of the containers, by its id, once none of them is a service.
pub fn prerequisites_of_all(containers: &[&Container]) -> BTreeMap<String, Vec<Prerequisite>> {
    with_labels(containers, |units, labels, _| {
        let relations = Relations::of(units, labels);
        let mut all = BTreeMap::new();
        for (index, unit) in units.all.iter().enumerate() {
            let prerequisites = prerequisites(&relations.needs_of(index, |_| false).others, labels);
            all.extend(
                unit.containers
                    .iter()
                    .map(|container| (container.id.clone(), prerequisites.clone())),
            );
        }
        all
    })
}

fn with_labels<T>(
    containers: &[&Container],
    work: impl FnOnce(&Units<'_>, &[UnitLabels<'_>], &Middlewares) -> T,
) -> T {
    let units = Units::of(containers.iter().copied());
    let middlewares = Middlewares::of(units.all.iter().map(|unit| unit.newest));
    let labels: Vec<_> = units.all.iter().map(|unit| UnitLabels::of(unit, &middlewares)).collect();
    work(&units, &labels, &middlewares)
}

fn prerequisites(units: &[(usize, Condition)], labels: &[UnitLabels<'_>]) -> Vec<Prerequisite> {
    let of_unit = |&(index, condition): &(usize, Condition)| {
        let labels = &labels[index];
        labels.unit.containers.iter().map(move |container| Prerequisite {
            container: container.id.clone(),
            name: container.name().into(),
            condition,
            runs_once: labels.is_set("once"),
        })
    };
    units.iter().flat_map(of_unit).collect()
}

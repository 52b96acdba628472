//! This makes services of the units that opt in, and joins them to each other and to those of the files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use rouse_shared::config::{Description, Limits, Program, Service, docker_to_name};
use rouse_shared::name::ServiceId;

use super::draft::{Draft, GroupChoice, UnitLabels, guess_port};
use super::relations::{Relations, sablier_groups};
use super::traefik::Middlewares;
use super::units::{Condition, Units};
use super::{Borrowed, Catalog, LabelContext, prerequisites};
use crate::platforms::docker::container::Container;

const UNWAKEABLE: &str = "nothing could wake it, since no host or port leads to it, to its group or to a dependent of \
                          it; give one of them the labels rouse.hosts and rouse.port";

/// Each map is by the index of a unit.
pub struct Assembly<'a> {
    units: &'a Units<'a>,
    labels: &'a [UnitLabels<'a>],
    context: &'a LabelContext<'a>,
    relations: Relations,
    /// A service of the files names one container of each of these.
    named: BTreeMap<usize, (ServiceId, &'a Container)>,
    drafts: BTreeMap<usize, Draft>,
    /// These have asked to be services, and are left alone for this reason.
    refused: BTreeMap<usize, String>,
    /// These drafts have this mistake, and are being tried with their last good routing.
    retried: BTreeMap<usize, String>,
}

type Services = BTreeMap<ServiceId, Service>;

impl<'a> Assembly<'a> {
    pub fn new(
        units: &'a Units<'a>,
        labels: &'a [UnitLabels<'a>],
        middlewares: &Middlewares,
        context: &'a LabelContext<'a>,
    ) -> Self {
        let named = context.config.services.iter().filter_map(|service| {
            let (index, container) = units.container_named(service.release.container()?)?;
            Some((index, (service.id.clone(), container)))
        });
        let mut assembly = Self {
            units,
            labels,
            context,
            relations: Relations::of(units, labels),
            named: named.collect(),
            drafts: BTreeMap::new(),
            refused: BTreeMap::new(),
            retried: BTreeMap::new(),
        };
        let jobs = assembly.relations.jobs();
        for (index, labels) in labels.iter().enumerate() {
            if assembly.named.contains_key(&index) || jobs.contains(&index) {
                continue;
            }
            let draft = match labels.opts_in(context.installation) {
                Ok(false) => continue,
                Ok(true) if assembly.is_own(labels.unit.newest) => {
                    Err("Rouse runs in it; remove the label".into())
                }
                Ok(true) => labels.draft(units, middlewares),
                Err(mistake) => Err(mistake),
            };
            match draft {
                Ok(draft) => {
                    assembly.drafts.insert(index, draft);
                }
                Err(mistake) => {
                    assembly.refused.insert(index, mistake);
                }
            }
        }
        assembly
    }

    /// A draft is retried after its first mistake and refused after its second, so the rounds come to an end.
    pub fn finish(mut self) -> Catalog {
        loop {
            match self.make_services() {
                Ok((limits, services)) => return self.into_catalog(limits, services),
                Err(mistakes) => {
                    for (unit, mistake) in mistakes {
                        self.retry_or_refuse(unit, mistake);
                    }
                }
            }
        }
    }

    fn retry_or_refuse(&mut self, unit: usize, mistake: String) {
        match self.drafts.get_mut(&unit) {
            Some(draft) if !self.retried.contains_key(&unit) => {
                let last_good = self.context.incumbents.get(&draft.description.id);
                let outcome = match last_good.filter(|routing| **routing != draft.routing()) {
                    Some(_) => "Its last good routes stay in force",
                    None => "It is served without that one",
                };
                draft.fall_back_on(last_good);
                self.retried.insert(unit, format!("{mistake}. {outcome}"));
            }
            _ => {
                self.drafts.remove(&unit);
                self.retried.remove(&unit);
                self.refused.insert(unit, mistake);
            }
        }
    }

    fn is_own(&self, container: &Container) -> bool {
        Some(container.id.as_str()) == self.context.own_container
    }

    fn service_of(&self, unit: usize) -> Option<&ServiceId> {
        let drafted = self.drafts.get(&unit).map(|draft| &draft.description.id);
        drafted.or(self.named.get(&unit).map(|(id, _)| id))
    }

    fn managed_units(&self) -> impl Iterator<Item = (usize, &ServiceId)> {
        (0..self.labels.len()).filter_map(|unit| Some((unit, self.service_of(unit)?)))
    }

    fn make_services(&self) -> Result<(Limits, Services), BTreeMap<usize, String>> {
        let (limits, mut services) = self.read_drafts()?;
        self.form_groups(&mut services);
        let mut mistakes = BTreeMap::new();
        for (unit, id) in self.managed_units() {
            let needs = self.relations.needs_of(unit, |other| self.service_of(other).is_some());
            for dependency in needs.services.keys().filter_map(|other| self.service_of(*other)) {
                if !reachable(&services, [dependency], false).contains(id) {
                    add_dependency(&mut services, id, dependency);
                } else if self.drafts.contains_key(&unit) {
                    let mistake = format!(
                        "it and {dependency} depend on each other; remove one of the dependencies"
                    );
                    mistakes.insert(unit, mistake);
                }
            }
        }
        if mistakes.is_empty() {
            let in_files = self.context.config.services.iter().map(|service| &service.id);
            let entrances = services
                .values()
                .filter(|service| wakes_by_itself(service))
                .map(|service| &service.id);
            let wakeable = reachable(&services, entrances.chain(in_files), true);
            let stranded =
                self.drafts.iter().filter(|(_, draft)| !wakeable.contains(&draft.description.id));
            mistakes.extend(stranded.map(|(unit, _)| (*unit, UNWAKEABLE.into())));
        }
        if mistakes.is_empty() { Ok((limits, services)) } else { Err(mistakes) }
    }

    /// Returns the services of the files and of the drafts. Of two that claim the same thing, the one that is a service
    /// already wins, or else the older one.
    fn read_drafts(&self) -> Result<(Limits, Services), BTreeMap<usize, String>> {
        let LabelContext { config, incumbents, .. } = self.context;
        let mut in_order: Vec<(usize, &Draft)> =
            self.drafts.iter().map(|(unit, draft)| (*unit, draft)).collect();
        in_order.sort_by_key(|(unit, draft)| {
            (
                !incumbents.contains_key(&draft.description.id),
                self.units.all[*unit].newest.definition.created_at,
            )
        });
        let mut names: BTreeSet<&ServiceId> =
            config.services.iter().map(|service| &service.id).collect();
        let namesakes = in_order.iter().filter(|(_, draft)| !names.insert(&draft.description.id));
        let mistakes = BTreeMap::from_iter(namesakes.map(|(unit, draft)| {
            let id = &draft.description.id;
            (
                *unit,
                format!("another service is named {id}; choose a name with the label rouse.name"),
            )
        }));
        if !mistakes.is_empty() {
            return Err(mistakes);
        }

        let descriptions: Vec<Description> =
            in_order.iter().map(|(_, draft)| draft.description.clone()).collect();
        let mut labelled = config.read_labelled(&descriptions).map_err(|mistakes| {
            BTreeMap::from_iter(mistakes.into_iter().map(|(at, mistake)| (in_order[at].0, mistake)))
        })?;
        let is_hidden = |id: &&ServiceId| {
            in_order.iter().any(|(_, draft)| draft.is_hidden && draft.description.id == **id)
        };
        for (service, (unit, draft)) in labelled.services.iter_mut().zip(&in_order) {
            if let Some(id) = service.alternatives().find(is_hidden).filter(|_| !draft.is_hidden) {
                let mistake = format!(
                    "its routes or its fallback lead to {id}, which takes no requests; give that the labels rouse.enabled=true and rouse.port"
                );
                return Err(BTreeMap::from([(*unit, mistake)]));
            }
            if draft.is_hidden {
                service.routes.clear();
                service.ports.clear();
            }
            let count = self.units.all[*unit].containers.len();
            fit_to_containers(service, count, self.labels[*unit].get("max_replicas").is_some());
        }
        let mut in_files = config.services.clone();
        for service in in_files.iter_mut().filter(|service| service.release.container().is_some()) {
            fit_to_containers(service, 1, true);
        }
        let all = in_files.into_iter().chain(labelled.services);
        Ok((labelled.limits, all.map(|service| (service.id.clone(), service)).collect()))
    }

    fn form_groups(&self, services: &mut Services) {
        // One of Sablier's groups is at home in the application of its first member.
        let home = |members: Vec<usize>| members.into_iter().find_map(|unit| self.service_of(unit));
        let homes: HashMap<&str, _> = sablier_groups(self.labels)
            .into_iter()
            .map(|(name, members)| (name, home(members)))
            .collect();
        let group_of = |unit: usize, draft: &Draft| {
            let labels = &self.labels[unit];
            match (&draft.group, &labels.sablier.groups()[..]) {
                (GroupChoice::Named(group), _) => Some(group.clone()),
                (GroupChoice::Unsaid, []) => {
                    let project = docker_to_name(labels.unit.project?);
                    ServiceId::new(&project, &project).ok()
                }
                (GroupChoice::Unsaid, [name]) => {
                    ServiceId::new((*homes.get(name)?)?.app(), &docker_to_name(name)).ok()
                }
                // A member of several groups is their dependency instead.
                (GroupChoice::Unsaid | GroupChoice::Alone, _) => None,
            }
        };
        let has_own_idle = |draft: &Draft| {
            draft.description.settings.iter().any(|setting| setting.key == "idle_seconds")
        };
        let mut longest_idle: HashMap<ServiceId, Duration> = HashMap::new();
        for (unit, draft) in &self.drafts {
            let Some(service) = services.get_mut(&draft.description.id) else { continue };
            service.group = group_of(*unit, draft);
            if let Some(group) = service.group.clone().filter(|_| has_own_idle(draft)) {
                let longest = longest_idle.entry(group).or_default();
                *longest = service.scaling.idle.max(*longest);
            }
        }
        // A group sleeps together, so a member that was found running must not stay up for the default period.
        for draft in self.drafts.values().filter(|draft| !has_own_idle(draft)) {
            if let Some(service) = services.get_mut(&draft.description.id)
                && let Some(idle) = service.group.as_ref().and_then(|group| longest_idle.get(group))
            {
                service.scaling.idle = *idle;
            }
        }
    }

    fn into_catalog(self, limits: Limits, services: Services) -> Catalog {
        let mut catalog = Catalog { limits, ..Catalog::default() };
        let is_service = |unit| self.service_of(unit).is_some();
        let jobs = self.relations.jobs();
        let mut must_be_healthy = BTreeSet::new();
        for (unit, labels) in self.labels.iter().enumerate() {
            let needs = self.relations.needs_of(unit, is_service);
            let needed = || {
                needs.services.iter().filter_map(|(other, condition)| {
                    Some((services.get(self.service_of(*other)?)?, *condition))
                })
            };
            if let Some(service) = self.service_of(unit).and_then(|id| services.get(id)) {
                let healthy = needed().filter(|(_, condition)| *condition == Condition::Healthy);
                must_be_healthy.extend(healthy.map(|(service, _)| service.id.clone()));
                self.add_borrowed(&mut catalog, unit, service, &needs.others);
                continue;
            }
            // Anything else that depends on a routed service is likely the proxy in front, which goes through Rouse.
            let calls_directly =
                labels.unit.is_one_off || jobs.contains(&unit) || self.refused.contains_key(&unit);
            for (service, _) in
                needed().filter(|(service, _)| calls_directly || service.routes.is_empty())
            {
                let users =
                    labels.unit.containers.iter().filter(|container| !self.is_own(container));
                catalog
                    .direct_users
                    .extend(users.map(|user| (user.id.clone(), service.id.clone())));
            }
        }
        for service in services.values() {
            if let Some(name) = service.release.container() {
                let borrowed = catalog.borrowed.entry(service.id.clone()).or_default();
                borrowed.must_be_healthy =
                    must_be_healthy.contains(&service.id) && !service.release.has_healthcheck();
                if self.units.container_named(name).is_none() && borrowed.containers.is_empty() {
                    let warning = format!(
                        "there is no container named {name}; make it, or correct `container`"
                    );
                    catalog.warnings.insert((Some(service.id.clone()), name.into()), warning);
                }
            }
        }
        for (unit, mistake) in &self.refused {
            let name = self.units.all[*unit].newest.name();
            catalog.warnings.insert(
                (None, name.into()),
                format!("the container {name} is left alone: {mistake}"),
            );
        }
        Catalog { services: services.into_values().collect(), ..catalog }
    }

    fn add_borrowed(
        &self,
        catalog: &mut Catalog,
        unit: usize,
        service: &Service,
        others: &[(usize, Condition)],
    ) {
        let labels = &self.labels[unit];
        let Program::Container { port, .. } = service.release.program else { return };
        let mut warn = |warning: String| {
            catalog
                .warnings
                .insert((Some(service.id.clone()), labels.unit.newest.name().into()), warning);
        };
        let mut borrowed = Borrowed {
            project: labels.unit.project.map(String::from),
            port,
            network: labels.network().map(String::from),
            prerequisites: prerequisites(others, self.labels),
            ..Borrowed::default()
        };
        match (self.named.get(&unit), self.drafts.get(&unit)) {
            (Some((_, container)), _)
                if container.definition.is_auto_removed || self.is_own(container) =>
            {
                warn("its container is left alone, because stopping it would remove it or stop Rouse".into());
            }
            (Some((_, container)), _) => {
                borrowed.containers.push(container.id.clone());
                borrowed.port =
                    port.or(guess_port(container, true, service.release.protocol.is_http()));
                if borrowed.port.is_none() {
                    warn(
                        "its container exposes no port, so nothing can be sent to it; set `port`"
                            .into(),
                    );
                }
            }
            (None, draft) => {
                borrowed
                    .containers
                    .extend(labels.unit.containers.iter().map(|container| container.id.clone()));
                borrowed.ready_after = draft.map(|draft| draft.ready_after).unwrap_or_default();
                borrowed.routing = draft.map(Draft::routing).unwrap_or_default();
                let unread = labels.sablier.unread();
                if let Some(mistake) = self.retried.get(&unit) {
                    warn(mistake.clone());
                } else if !unread.is_empty() {
                    warn(format!("these labels have no effect in Rouse: {}", unread.join(", ")));
                }
            }
        }
        catalog.borrowed.insert(service.id.clone(), borrowed);
    }
}

/// Rouse cannot make more of someone else's containers. Unless it is told to scale them, all of them wake.
fn fit_to_containers(service: &mut Service, count: usize, is_scaled: bool) {
    let scaling = &mut service.scaling;
    scaling.max_replicas = scaling.max_replicas.min(count.try_into().unwrap_or(u32::MAX));
    scaling.min_replicas = scaling.min_replicas.min(scaling.max_replicas);
    scaling.is_auto = false;
    if !is_scaled {
        scaling.awake_replicas = scaling.max_replicas;
    }
}

fn wakes_by_itself(Service { routes, ports, scaling, .. }: &Service) -> bool {
    !routes.is_empty()
        || !ports.is_empty()
        || scaling.awake_hours.is_some()
        || scaling.min_replicas > 0
}

fn add_dependency(services: &mut Services, dependent: &ServiceId, dependency: &ServiceId) {
    if let Some(service) =
        services.get_mut(dependent).filter(|service| !service.depends_on.contains(dependency))
    {
        service.depends_on.push(dependency.clone());
    }
}

/// Returns the `roots` and all that they depend on, and with `follows_groups` all that wakes with any of those.
fn reachable<'s>(
    services: &'s Services,
    roots: impl IntoIterator<Item = &'s ServiceId>,
    follows_groups: bool,
) -> BTreeSet<&'s ServiceId> {
    let mut members: HashMap<&ServiceId, Vec<&ServiceId>> = HashMap::new();
    if follows_groups {
        for service in services.values() {
            if let Some(group) = &service.group {
                members.entry(group).or_default().push(&service.id);
            }
        }
    }
    let mut found = BTreeSet::new();
    let mut unvisited = Vec::from_iter(roots);
    while let Some(id) = unvisited.pop() {
        if let Some(service) = services.get(id).filter(|_| found.insert(id)) {
            unvisited.extend(&service.depends_on);
            unvisited.extend(
                service
                    .group
                    .as_ref()
                    .and_then(|group| members.remove(group))
                    .into_iter()
                    .flatten(),
            );
        }
    }
    found
}

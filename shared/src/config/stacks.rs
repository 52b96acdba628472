//! These are the rules for services that name each other, which are applied once every file has been read.
//!
//! Dependencies must exist and form no cycle. Whatever is called by another service gets a port on the gateway,
//! and its callers get that port's address in their variables.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use super::docker::Docker;
use super::platform::Platform;
use super::port_map::PortMap;
use super::reader::{Position, Table};
use super::relations::{MOST_RELATED, Named, Relations};
use super::server::Server;
use super::service::Service;
use super::service_port::{Listen, PortSettings, ServicePort, local_address};
use crate::name::ServiceId;

/// This is what a service's table says that can be judged only beside the others.
pub(super) struct Declaration<'a> {
    pub position: Position<'a>,
    relations: Relations<'a>,
    port: PortSettings,
    listen_at: Position<'a>,
    networks_at: Option<Position<'a>>,
    server_names: Vec<String>,
}

/// `services` and `declarations` are in the same order, in which the later of two is to blame for a conflict.
pub(super) struct Stacks<'s, 'a> {
    pub services: &'s mut [Service],
    pub declarations: &'s [Declaration<'a>],
    /// These were read earlier. They may be depended on, and they keep their ports.
    pub settled: &'s [Service],
    /// These are in a file, but have no `serverless` table.
    pub skipped: &'s HashSet<ServiceId>,
    pub faulty: &'s mut HashSet<ServiceId>,
}

#[derive(Clone, Copy, PartialEq)]
enum SearchState {
    NotYet,
    OnPath,
    Done,
}

impl<'a> Declaration<'a> {
    pub fn read(
        table: &Table<'a>,
        app: &str,
        port: PortSettings,
        server_names: Vec<String>,
    ) -> Self {
        let position = Position::clone(table);
        Self {
            relations: Relations::read(table, app),
            listen_at: PortSettings::listen(table).as_deref().unwrap_or(&position).clone(),
            networks_at: PortSettings::allowed_networks(table).as_deref().cloned(),
            position,
            port,
            server_names,
        }
    }

    fn port_at(&self, address: SocketAddr, service: &Service) -> ServicePort {
        let own_name = || vec![service.id.service().into()];
        ServicePort {
            address,
            is_auto: self.port.listen != Some(Listen::At(address)),
            protocol: self.port.protocol,
            allowed_networks: self.port.allowed_networks.clone().unwrap_or_default(),
            hosts: self.server_names.clone(),
            databases: self.port.databases.clone().unwrap_or_else(own_name),
            bridge: None,
            stand_in: None,
            silence: service.scaling.stream_idle,
        }
    }
}

impl Stacks<'_, '_> {
    pub fn resolve(mut self, server: &Server) {
        let dependencies = self.find_dependencies();
        self.refuse_cycles(&dependencies);
        let groups = self.find_groups();
        let callees = |(index, service): (usize, &Service)| {
            let members = service.group.iter().flat_map(|group| &groups[group]);
            let callees = dependencies[index].iter().chain(members).copied();
            // Someone else's container calls the others directly, on the networks that its owner gave it.
            let uses_gateway = service.release.container().is_none();
            callees.filter(|callee| *callee != index && uses_gateway).collect()
        };
        let callees: Vec<Vec<usize>> = self.services.iter().enumerate().map(callees).collect();
        self.give_ports(&callees.iter().flatten().copied().collect(), server);
        for (index, callees) in callees.iter().enumerate() {
            self.link(index, callees, &server.platform);
        }
    }

    /// Fills in `depends_on`, and returns the same by index.
    fn find_dependencies(&mut self) -> Vec<Vec<usize>> {
        let index_of: HashMap<ServiceId, usize> =
            self.services.iter().map(|service| service.id.clone()).zip(0..).collect();
        let mut dependencies = vec![Vec::new(); self.services.len()];
        for (index, declaration) in self.declarations.iter().enumerate() {
            for Named { id: name, position } in &declaration.relations.dependencies {
                match index_of.get(name) {
                    Some(found) if dependencies[index].contains(found) => {}
                    Some(found) => {
                        dependencies[index].push(*found);
                        self.services[index].depends_on.push(name.clone());
                    }
                    None if self
                        .settled
                        .iter()
                        .any(|other| other.id == *name && !other.is_pool) =>
                    {
                        self.services[index].depends_on.push(name.clone());
                    }
                    None if self.skipped.contains(name) => position.notice(
                        format!("has no effect in Rouse, which does not run {name}"),
                        "it can stay, for Hakopod",
                    ),
                    None => {
                        let usual =
                            "name a key of [services], or APP/SERVICE for one in another file";
                        let fix = Named::fix_for(name, self.services, usual);
                        position.refuse(format!("there is no service {name}"), fix);
                        self.mark_faulty(index);
                    }
                }
            }
        }
        dependencies
    }

    /// This is a depth-first search, which keeps its own stack because a chain may be thousands of services long.
    fn refuse_cycles(&mut self, dependencies: &[Vec<usize>]) {
        let mut states = vec![SearchState::NotYet; dependencies.len()];
        for root in 0..dependencies.len() {
            if states[root] == SearchState::Done {
                continue;
            }
            let mut path = vec![(root, dependencies[root].iter())];
            let mut has_found_cycle = false;
            while let Some((current, unvisited)) = path.last_mut() {
                states[*current] = SearchState::OnPath;
                match unvisited.next().map(|&next| (next, states[next])) {
                    Some((next, SearchState::NotYet)) => {
                        path.push((next, dependencies[next].iter()))
                    }
                    Some((next, SearchState::OnPath)) if !has_found_cycle => {
                        has_found_cycle = true;
                        let cycle = path.iter().map(|step| step.0).skip_while(|step| *step != next);
                        self.refuse_cycle(cycle.collect());
                    }
                    Some(_) => {}
                    None => {
                        states[*current] = SearchState::Done;
                        path.pop();
                    }
                }
            }
        }
    }

    fn refuse_cycle(&mut self, mut cycle: Vec<usize>) {
        let Some((at, &latest)) = cycle.iter().enumerate().max_by_key(|(_, index)| **index) else {
            return;
        };
        cycle.rotate_left(at);
        cycle.push(latest);
        let names: Vec<&str> =
            cycle.iter().map(|index| self.services[*index].id.as_str()).collect();
        let listed = &self.declarations[latest].relations.dependencies;
        if let Some(named) = listed.iter().find(|named| named.id.as_str() == names[1]) {
            named.position.refuse(
                format!("these depend on each other, so none could start first: {}", names.join(" -> ")),
                "remove one of the dependencies; services that call each other can share a `group` instead",
            );
        }
        self.mark_faulty(latest);
    }

    /// Fills in `group`, and returns each group's members by index.
    fn find_groups(&mut self) -> HashMap<ServiceId, Vec<usize>> {
        let named = |index: usize| self.declarations[index].relations.group.as_ref();
        let is_at_home = |(index, service): (usize, &Service)| {
            named(index).map(|group| &group.id).filter(|group| group.app() == service.id.app())
        };
        let known: HashSet<_> = self.services.iter().enumerate().filter_map(is_at_home).collect();
        let mut groups: HashMap<ServiceId, Vec<usize>> = HashMap::new();
        for (index, service) in self.services.iter_mut().enumerate() {
            let Some(Named { id: group, position }) = named(index) else { continue };
            let members = groups.entry(group.clone()).or_default();
            if !known.contains(group) {
                let message = format!("no service of {} is in the group {group}", group.app());
                position.refuse(message, "name a group that the other application has");
            } else if members.len() == MOST_RELATED {
                let message = format!("the group {group} already has {MOST_RELATED} members");
                position.refuse(message, "split the group");
            } else {
                members.push(index);
                service.group = Some(group.clone());
                continue;
            }
            self.faulty.insert(service.id.clone());
        }
        groups
    }

    /// Ports that are named come first, so that one which Rouse chooses is never in their way.
    fn give_ports(&mut self, called: &HashSet<usize>, server: &Server) {
        let mut ports = PortMap::new(server);
        for service in self.settled {
            for port in &service.ports {
                ports.keep(&service.id, port);
            }
        }
        for (service, declaration) in self.services.iter().zip(self.declarations) {
            let Some(address) = service.release.own_address() else { continue };
            if service.release.external().is_some()
                && let Some(key) = ports.listener_at(address)
            {
                let message = format!("its `address` is the gateway's own {key}");
                declaration
                    .position
                    .refuse(message, "give the address at which the service itself listens");
                self.faulty.insert(service.id.clone());
            }
            ports.reserve(address, &service.id);
        }
        let mut to_choose = BTreeMap::new();
        for (index, declaration) in self.declarations.iter().enumerate() {
            let is_needed = called.contains(&index) || !declaration.port.protocol.is_http();
            match (declaration.port.listen, &declaration.networks_at) {
                (Some(Listen::At(address)), _) => self.claim(index, address, &mut ports),
                (listen, _) if is_needed || listen.is_some() => {
                    to_choose.insert(self.services[index].id.clone(), index);
                }
                (_, Some(position)) => {
                    let fix =
                        "add `listen`; requests that come by host name are not checked against it";
                    position.refuse("applies to the service's own port, and it has none", fix);
                    self.mark_faulty(index);
                }
                (_, None) => {}
            }
        }
        for (id, index) in to_choose {
            match ports.choose(&id) {
                Some(address) => self.claim(index, address, &mut ports),
                None => {
                    let position = &self.declarations[index].listen_at;
                    position.refuse("no port is left to choose from", "name one in `listen`");
                    self.mark_faulty(index);
                }
            }
        }
    }

    fn claim(&mut self, index: usize, address: SocketAddr, ports: &mut PortMap) {
        let declaration = &self.declarations[index];
        let service = &mut self.services[index];
        let port = declaration.port_at(address, service);
        match ports.claim(&service.id, &port) {
            Ok(()) => service.ports = vec![port],
            Err((message, fix)) => {
                declaration.listen_at.refuse(message, fix);
                self.mark_faulty(index);
            }
        }
    }

    /// Gives a service the variables that Kubernetes would, for each service that it calls.
    fn link(&mut self, index: usize, callees: &[usize], platform: &Platform) {
        let caller = &self.services[index];
        if callees.is_empty() || caller.release.is_borrowed() {
            return;
        }
        let mut callees: Vec<&Service> =
            callees.iter().map(|callee| &self.services[*callee]).collect();
        // A short name belongs to the caller's own application first.
        callees.sort_by_key(|callee| (callee.id.app() != caller.id.app(), &callee.id));
        let mut links = BTreeMap::new();
        let mut lacks_host = false;
        for Service { id, ports, .. } in callees {
            let Some(port) = ports.first() else { continue };
            let gateway_host = match platform {
                Platform::Local => None,
                Platform::Docker(_) => Some(Docker::GATEWAY_NAME.into()),
                Platform::Kubernetes(cluster) => {
                    lacks_host |=
                        cluster.gateway_host.is_none() && port.address.ip().is_unspecified();
                    cluster.gateway_host.clone()
                }
            };
            let host = gateway_host.unwrap_or_else(|| local_address(port.address).ip().to_string());
            let full_name = (id.app() != caller.id.app()).then_some(id.as_str());
            for name in full_name.into_iter().chain([id.service()]) {
                let prefix = name.replace(['-', '/'], "_").to_ascii_uppercase();
                let number = port.address.port().to_string();
                links.entry(format!("{prefix}_SERVICE_HOST")).or_insert(host.clone());
                links.entry(format!("{prefix}_SERVICE_PORT")).or_insert(number);
            }
        }
        if lacks_host {
            self.declarations[index].position.warn(
                "will look for the services that it names at 127.0.0.1",
                "set gateway_host in [kubernetes] to the name at which pods reach the gateway; the chart does",
            );
        }
        self.services[index].release.links = links;
    }

    fn mark_faulty(&mut self, index: usize) {
        self.faulty.insert(self.services[index].id.clone());
    }
}

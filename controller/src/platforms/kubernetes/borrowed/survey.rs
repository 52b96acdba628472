//! This finds the Services that lead to a workload, and whether the gateway can stand in for its pods in each. It does
//! no I/O.

use rouse_shared::config::{Protocol, ServiceChoice, Workload};

use super::network_policy::{Endpoint, Peers, Policies};
use crate::platforms::kubernetes::InstallationInfo;
use crate::platforms::kubernetes::api::Kind;
use crate::platforms::kubernetes::cache::Cache;
use crate::platforms::kubernetes::gateways::Gateways;
use crate::platforms::kubernetes::surroundings::{ObservedPort, ObservedService, Surroundings};
use crate::platforms::kubernetes::workload::{Labels, ObservedWorkload};

const LEAVE_OUT: &str = "change that, or name only the Services that callers use in rouse/service";
/// A StatefulSet gives each of its pods this label.
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";

/// This is a workload and all that is around it.
#[derive(Clone, Copy)]
pub struct WorkloadContext<'a> {
    pub workload: &'a Workload,
    pub observed: &'a ObservedWorkload,
    pub cache: &'a Cache,
    pub install: &'a InstallationInfo,
}

#[derive(Default)]
pub struct Survey<'a> {
    /// The gateway can stand in for the pods in these.
    pub services: Vec<RoutableService<'a>>,
    /// This says why it cannot in some other one, by which traffic can then get round it.
    pub problem: Option<String>,
}

pub struct RoutableService<'a> {
    pub name: &'a str,
    pub observed: &'a ObservedService,
    pub ports: Vec<RoutablePort<'a>>,
}

pub struct RoutablePort<'a> {
    pub observed: &'a ObservedPort,
    /// This is the number of the pods' port.
    pub target: u16,
    pub protocol: Protocol,
    pub callers: Peers,
}

#[derive(Clone, Copy, PartialEq)]
enum Selection {
    None,
    /// The Service selects by labels that are not in the pods' template, and that some of them may be given.
    Some,
    All,
}

impl<'a> WorkloadContext<'a> {
    pub fn surroundings(self) -> &'a Surroundings {
        self.cache.surroundings(&self.workload.namespace)
    }

    pub fn gateways(self) -> Gateways<'a> {
        Gateways { install: self.install, pods: &self.cache.gateways }
    }

    /// Returns the Services that may select any of the workload's pods.
    pub fn services(self) -> impl Iterator<Item = (&'a String, &'a ObservedService)> {
        let all = self.surroundings().services.iter();
        all.filter(move |(_, service)| {
            selection(service, self.workload, self.observed) != Selection::None
        })
    }

    /// Returns the other workloads whose pods a Service selects.
    pub fn others_selected_by(
        self,
        service: &'a ObservedService,
    ) -> impl Iterator<Item = &'a Workload> {
        self.cache.workloads_in(&self.workload.namespace).filter_map(move |(other, observed)| {
            (other != self.workload && selection(service, other, observed) == Selection::All)
                .then_some(other)
        })
    }

    pub fn survey(self, choice: &ServiceChoice) -> Survey<'a> {
        let mut survey = Survey::default();
        let is_chosen =
            |name: &String| choice.names.as_ref().is_none_or(|names| names.contains(name));
        let chosen: Vec<_> = self.services().filter(|(name, _)| is_chosen(name)).collect();
        // A StatefulSet has to have a headless Service, so one beside an ordinary Service is no sign that callers use it.
        let is_formality = |name: &String, service: &ObservedService| {
            choice.names.is_none()
                && service.is_headless
                && self.observed.governing_service.as_ref() == Some(name)
                && chosen.iter().any(|(_, other)| !other.is_headless)
        };
        for &(name, observed) in
            chosen.iter().filter(|(name, service)| !is_formality(name, service))
        {
            match self.judge(observed, choice) {
                Ok(ports) => survey.services.push(RoutableService { name, observed, ports }),
                Err(flaw) => {
                    survey.problem.get_or_insert(format!("the Service {name} {flaw}"));
                }
            }
        }
        let mut named = choice.names.iter().flatten();
        if let Some(name) = named.find(|name| chosen.iter().all(|(found, _)| found != name)) {
            survey.problem = Some(format!(
                "rouse/service names {name}, but no Service of that name selects its pods; create it, or correct the name"
            ));
        }
        survey
    }

    /// The error is worded to follow the Service's name, and has a fix.
    fn judge(
        self,
        service: &'a ObservedService,
        choice: &ServiceChoice,
    ) -> Result<Vec<RoutablePort<'a>>, String> {
        if let Some(flaw) = service.flaw {
            return Err(format!("{flaw}; {LEAVE_OUT}"));
        }
        if selection(service, self.workload, self.observed) == Selection::Some {
            return Err(format!("selects only some of its pods; {LEAVE_OUT}"));
        }
        if let Some(other) = self.others_selected_by(service).next() {
            return Err(format!("also selects the pods of {}; {LEAVE_OUT}", other.name));
        }
        if let Some(api_error) = self
            .cache
            .refusal(&self.workload.namespace, &[Kind::EndpointSlice, Kind::NetworkPolicy])
        {
            return Err(format!("cannot be led through the gateway: {}", api_error.message));
        }
        if let Some(family) = service.families.iter().find(|family| !self.gateways().have(**family))
        {
            return Err(format!(
                "needs an {family} address at which pods reach the gateway, and that has none; set the chart's `ipv6` for IPv6, \
                 or outside the cluster `listen` and `gateway_addresses`, or else set rouse/service to \"none\""
            ));
        }
        let read = |port: &'a ObservedPort| {
            let target = self.observed.number_of(&port.target).ok_or_else(|| {
                format!(
                    "leads port {} to a name that the pods do not declare; {LEAVE_OUT}",
                    port.number
                )
            })?;
            let protocol =
                choice.protocol_of(&port.name, port.number).unwrap_or_else(|| usual_protocol(port));
            Ok(RoutablePort { observed: port, target, protocol, callers: self.callers(target)? })
        };
        service.ports.iter().map(read).collect()
    }

    /// Returns who may reach a port of the pods, if the same can be made to hold through the gateway.
    fn callers(self, port: u16) -> Result<Peers, String> {
        let InstallationInfo { namespace: home, installation, .. } = self.install;
        let policies = self.policies_of(&self.workload.namespace);
        if policies.specs.is_empty() {
            return Ok(Peers::Anyone);
        }
        let gateways = self.gateways();
        let addresses = gateways.all_addresses();
        let gateway =
            Endpoint { namespace: home, labels: gateways.labels(), addresses: &addresses };
        let callers = policies.callers_of(self.observed, port);
        let is_guarded = |labels: &Labels| self.policies_of(home).close_ports_of(labels);
        if callers != Peers::Anyone && !gateway.labels.is_some_and(is_guarded) {
            return Err(format!(
                "leads to port {port}, which a NetworkPolicy keeps to some callers, and through the gateway others could reach it; \
                 run the gateway from the chart with networkPolicy.enabled, and let no other policy open its ports 10000 to 19999"
            ));
        }
        let the_gateway = format!(
            "the pods with rouse/gateway={installation} in the namespace with kubernetes.io/metadata.name={home}"
        );
        if callers != Peers::Only(Vec::new()) && !callers.include(&gateway) {
            return Err(format!(
                "leads to port {port}, where a NetworkPolicy keeps the gateway out; admit {the_gateway}"
            ));
        }
        let mut neighbours = self.cache.workloads_in(&self.workload.namespace);
        match neighbours.find(|(_, caller)| {
            policies.would_cut_off(&caller.pod_labels, self.observed, port, &gateway)
        }) {
            Some((caller, _)) => Err(format!(
                "would be out of reach for {}, whose NetworkPolicy allows no egress to the gateway; allow it to ports 10000 to 19999 of {the_gateway}",
                caller.name
            )),
            None => Ok(callers),
        }
    }

    pub fn policies_of(self, namespace: &'a str) -> Policies<'a> {
        Policies { namespace, specs: &self.cache.surroundings(namespace).policies }
    }
}

fn selection(
    service: &ObservedService,
    workload: &Workload,
    observed: &ObservedWorkload,
) -> Selection {
    let labels = &observed.pod_labels;
    let mut selection = Selection::All;
    for (key, value) in &service.selector {
        match labels.get(key) {
            Some(own) if own == value => {}
            Some(_) => return Selection::None,
            None => selection = Selection::Some,
        }
    }
    if selection == Selection::All {
        return selection;
    }
    let is_own_pod =
        |name: &String| name.rsplit_once('-').is_some_and(|(parent, _)| parent == workload.name);
    let is_narrower = || {
        let mut own =
            observed.selector.split(',').filter_map(|term| term.split_once('=')).peekable();
        own.peek().is_some() && own.all(|(key, _)| service.selector.contains_key(key))
    };
    if service.selector.get(POD_NAME).map_or_else(is_narrower, is_own_pod) {
        selection
    } else {
        Selection::None
    }
}

/// Goes by what service meshes do: `appProtocol`, or else the port's name or its beginning. TCP carries anything, so it
/// is the answer in any doubt.
fn usual_protocol(port: &ObservedPort) -> Protocol {
    let given = port.app_protocol.as_deref().map(|name| name.trim_start_matches("kubernetes.io/"));
    let name = given.unwrap_or(&port.name).to_ascii_lowercase();
    match (name.split('-').next().unwrap_or_default(), port.number) {
        _ if name.contains("postgres") => Protocol::Postgres,
        ("http" | "http2" | "h2c" | "grpc" | "web" | "ws", _) | ("", 80 | 8080) => Protocol::Http,
        ("", 5432) => Protocol::Postgres,
        _ => Protocol::Tcp,
    }
}

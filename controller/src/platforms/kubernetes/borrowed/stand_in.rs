//! These are the gateway's ports that stand in for one workload's pods. This does no I/O.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rouse_shared::config::{Port, Program, Protocol, Service, ServicePort, StandIn};
use rouse_shared::name::ServiceId;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::network_policy::Peers;
use super::survey::{RoutablePort, RoutableService, WorkloadContext};
use super::{BorrowRecord, GatewayPorts, SPREADING};
use crate::platforms::kubernetes::api::Kind;
use crate::platforms::kubernetes::render::{self, RenderedObject, label};
use crate::platforms::kubernetes::workload::ObservedWorkload;
use crate::platforms::kubernetes::{InstallationInfo, state};

#[derive(Default)]
pub struct StandIns {
    /// These are keyed as the record's are.
    ports: BTreeMap<String, StandInPort>,
    /// Unless the settings name a port, a pod is found ready at this one.
    main: Option<(Port, Protocol)>,
    /// These are the ports that the pods declare, with their names.
    declared: Vec<(Option<String>, u16)>,
    /// The gateway takes only the connections that a NetworkPolicy admits.
    is_gateway_isolated: bool,
}

struct StandInPort {
    address: SocketAddr,
    target: u16,
    protocol: Protocol,
    callers: Peers,
    /// No Service leads here any more, but callers may until then.
    closes_at: Option<Instant>,
}

pub fn key_of(service: &str, port: &str) -> String {
    format!("{service}/{port}")
}

/// Returns the name of the Service in a [key](key_of).
pub fn service_in(key: &str) -> &str {
    key.split_once('/').map_or(key, |(service, _)| service)
}

impl StandIns {
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    pub fn has_port_for(&self, service: &str) -> bool {
        self.ports.keys().any(|key| service_in(key) == service)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.ports.values().filter_map(|port| port.closes_at).min()
    }

    pub fn retire_all(&mut self, now: Instant) {
        for port in self.ports.values_mut() {
            port.closes_at.get_or_insert(now + SPREADING);
        }
    }

    /// Opens a port for each of these Services' ports, and in time closes any other.
    pub fn follow(
        &mut self,
        services: &[RoutableService<'_>],
        context: WorkloadContext<'_>,
        record: &mut BorrowRecord,
        free: &mut GatewayPorts,
        now: Instant,
    ) -> Result<(), String> {
        let workload = context.workload;
        self.retire_all(now);
        for service in services {
            for port in &service.ports {
                let key = key_of(service.name, &port.observed.name);
                let kept =
                    record.ports.get(&key).copied().filter(|number| free.keep(workload, *number));
                let Some(number) = kept.or_else(|| free.choose(workload, &key, now)) else {
                    return Err(
                        "the gateway has no port left for its Services; use a second installation"
                            .into(),
                    );
                };
                record.ports.insert(key.clone(), number);
                let stand_in = StandInPort {
                    address: SocketAddr::new(context.install.listen, number),
                    target: port.target,
                    protocol: port.protocol,
                    callers: port.callers.clone(),
                    closes_at: None,
                };
                self.ports.insert(key, stand_in);
            }
        }
        self.ports.retain(|_, port| port.closes_at.is_none_or(|at| now < at));
        // The record is also what says that a Service has yet to be given back.
        let is_redirected = |key: &str| {
            let service = context.surroundings().services.get(service_in(key));
            service.is_some_and(|service| {
                service.is_redirected && context.others_selected_by(service).next().is_none()
            }) && services.iter().all(|kept| service_in(key) != kept.name)
        };
        for (_, number) in record
            .ports
            .extract_if(.., |key, _| !self.ports.contains_key(key) && !is_redirected(key))
        {
            free.release(workload, number, now);
        }

        let all = services.iter().flat_map(|service| &service.ports);
        let main = main_port(all, context.observed)
            .map(|port| (port.observed.target.clone(), port.protocol));
        self.main = main.or(self.main.take().filter(|_| !self.ports.is_empty()));
        self.declared.clone_from(&context.observed.ports);
        let home = context.policies_of(&context.install.namespace);
        self.is_gateway_isolated =
            context.gateways().labels().is_some_and(|labels| home.isolate(labels));
        Ok(())
    }

    pub fn add_to(&self, spec: &mut Service) {
        let Some((main, protocol)) = &self.main else { return };
        let Program::Workload { port: named, .. } = &mut spec.release.program else { return };
        // Requests by host name go to the first port that the pods declare.
        if named.is_none() && (spec.routes.is_empty() || self.declared.is_empty()) {
            *named = Some(main.clone());
            if spec.routes.is_empty() {
                spec.release.protocol = *protocol;
            }
        }
        let mut declared = self.declared.iter();
        let ready_at = match named {
            Some(Port::Number(number)) => Some(*number),
            Some(Port::Name(name)) => {
                declared.find(|(own, _)| own.as_ref() == Some(name)).map(|port| port.1)
            }
            None => declared.next().map(|port| port.1),
        };
        // A client's pool keeps its connections open for ever.
        let scaling = &mut spec.scaling;
        if self.ports.values().any(|port| !port.protocol.is_http())
            && !scaling.is_stream_idle_chosen
        {
            scaling.stream_idle = Some(scaling.idle);
        }
        spec.ports.extend(self.ports.values().map(|port| ServicePort {
            address: port.address,
            is_auto: true,
            protocol: port.protocol,
            allowed_networks: Vec::new(),
            hosts: Vec::new(),
            databases: Vec::new(),
            silence: scaling.stream_idle,
            bridge: None,
            stand_in: Some(StandIn {
                target: Some(port.target).filter(|target| Some(*target) != ready_at),
                is_closing: port.closes_at.is_some(),
            }),
        }));
    }

    /// Returns the policy that admits to each of the ports whoever may reach the pods' own. Where the gateway is not
    /// isolated, a policy would make it so, and close its other ports.
    pub fn policy(
        &self,
        install: &InstallationInfo,
        service: &ServiceId,
    ) -> Option<RenderedObject> {
        let rules = self.ports.values().filter_map(|port| {
            let from = match &port.callers {
                Peers::Anyone => None,
                Peers::Only(peers) if peers.is_empty() => return None,
                Peers::Only(peers) => Some(peers),
            };
            Some(json!({ "from": from, "ports": [{ "protocol": "TCP", "port": port.address.port() }] }))
        });
        let rules: Vec<Value> = rules.collect();
        (self.is_gateway_isolated && !rules.is_empty()).then(|| {
            let spec = json!({
                "podSelector": { "matchLabels": { label::GATEWAY: install.installation } },
                "policyTypes": ["Ingress"],
                "ingress": rules,
            });
            let labels = render::labels(install, service);
            let name = state::name(install, service);
            RenderedObject::new(
                Kind::NetworkPolicy,
                install,
                &name,
                labels,
                json!({ "spec": spec }),
            )
        })
    }
}

/// Returns the port that says most about whether a pod serves: the one that its readiness probe asks, or else the one
/// that it declares first.
fn main_port<'p, 'a>(
    ports: impl Iterator<Item = &'p RoutablePort<'a>>,
    workload: &ObservedWorkload,
) -> Option<&'p RoutablePort<'a>> {
    ports.min_by_key(|port| {
        let position = workload.ports.iter().position(|(_, number)| *number == port.target);
        let is_for_metrics = port.observed.name.contains("metrics");
        (is_for_metrics, workload.probed_port != Some(port.target), position.unwrap_or(usize::MAX))
    })
}

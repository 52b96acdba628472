//! This is what Rouse keeps of a container that it has inspected.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bollard::models::{
    ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerSummary,
    EndpointSettings, HealthStatusEnum, PortBinding,
};
use ipnet::IpNet;
use jiff::Timestamp;

use crate::planner::{Failure, InstanceState};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub definition: Definition,
    pub image_id: String,
    pub phase: Phase,
    /// This tells one run of the container from the next. It is on the engine's clock.
    pub started_at: Timestamp,
    pub exit_code: i32,
    pub is_out_of_memory: bool,
    /// A container without a health check has no verdict.
    pub health: Option<Health>,
    pub endpoints: Vec<Endpoint>,
    /// These are the container's ports, each with an address of the engine's machine that leads to it.
    pub published: Vec<(u16, SocketAddr)>,
}

/// A list or an event says this much of a container, even of one that the engine is too busy to inspect.
pub struct Summary {
    pub id: String,
    pub name: String,
    pub labels: Labels,
}

/// This is what the container was made with. Only its name can change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub name: String,
    pub created_at: Timestamp,
    pub labels: Labels,
    /// These are its TCP ports, from the lowest up.
    pub exposed_ports: Vec<u16>,
    /// This is the health check's command, with `CMD` or `CMD-SHELL` first.
    pub health_command: Vec<String>,
    pub stop_seconds: Option<u32>,
    /// The engine removes the container when it stops.
    pub is_auto_removed: bool,
    pub network_mode: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Created,
    Running,
    Paused,
    /// It may be about to be restarted by its restart policy, or removed.
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Starting,
    Healthy,
    Unhealthy,
}

/// A running container has one of these on each of its networks.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub network: String,
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

impl Container {
    pub fn name(&self) -> &str {
        &self.definition.name
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.definition.labels.get(name).map(|value| value.trim())
    }

    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    pub fn is_paused(&self) -> bool {
        self.phase == Phase::Paused
    }

    pub fn has_processes(&self) -> bool {
        self.is_running() || self.is_paused()
    }

    pub fn has_succeeded(&self) -> bool {
        self.phase == Phase::Exited && self.exit_code == 0
    }

    /// Says how the container's last run ended, for an instance that was in the given state.
    pub fn failure(&self, state: InstanceState) -> Failure {
        // The engine reports a signal as a shell does.
        let signal =
            Some(self.exit_code).filter(|code| (129..=192).contains(code)).map(|code| code - 128);
        let mut failure =
            Failure::of_exit(signal.is_none().then_some(self.exit_code), signal, state);
        if self.is_out_of_memory && self.exit_code != 0 {
            failure.message =
                format!("ran out of memory and {}; raise its memory limit", failure.message);
        }
        failure
    }
}

impl From<ContainerInspectResponse> for Container {
    fn from(inspected: ContainerInspectResponse) -> Self {
        let config = inspected.config.unwrap_or_default();
        let host_config = inspected.host_config.unwrap_or_default();
        let state = inspected.state.unwrap_or_default();
        let network = inspected.network_settings.unwrap_or_default();
        let time =
            |text: Option<String>| text.and_then(|text| text.parse().ok()).unwrap_or_default();

        let exposed = config.exposed_ports.into_iter().flatten();
        let mut exposed_ports: Vec<u16> = exposed.filter_map(|port| tcp_port(&port)).collect();
        exposed_ports.sort();
        let mut endpoints: Vec<Endpoint> =
            network.networks.into_iter().flatten().filter_map(Endpoint::read).collect();
        endpoints.sort_by(|one, other| one.network.cmp(&other.network));
        let published = network.ports.into_iter().flatten().flat_map(|(port, bindings)| {
            let pair = move |binding| Some((tcp_port(&port)?, host_address(binding)?));
            bindings.into_iter().flatten().filter_map(pair)
        });
        Self {
            id: inspected.id.unwrap_or_default(),
            definition: Definition {
                name: inspected.name.unwrap_or_default().trim_start_matches('/').into(),
                created_at: time(inspected.created),
                labels: config.labels.into_iter().flatten().collect(),
                exposed_ports,
                health_command: config.healthcheck.and_then(|check| check.test).unwrap_or_default(),
                // A negative time stands for no limit.
                stop_seconds: config
                    .stop_timeout
                    .map(|seconds| seconds.try_into().unwrap_or(u32::MAX)),
                is_auto_removed: host_config.auto_remove.unwrap_or_default(),
                network_mode: host_config.network_mode.unwrap_or_default(),
            },
            image_id: inspected.image.unwrap_or_default(),
            phase: match state.status {
                Some(Status::RUNNING | Status::STOPPING) => Phase::Running,
                Some(Status::PAUSED) => Phase::Paused,
                Some(Status::CREATED) | None => Phase::Created,
                Some(_) => Phase::Exited,
            },
            started_at: time(state.started_at),
            exit_code: state.exit_code.unwrap_or_default().try_into().unwrap_or(i32::MAX),
            is_out_of_memory: state.oom_killed.unwrap_or_default(),
            health: match state.health.and_then(|health| health.status) {
                Some(HealthStatusEnum::STARTING) => Some(Health::Starting),
                Some(HealthStatusEnum::HEALTHY) => Some(Health::Healthy),
                Some(HealthStatusEnum::UNHEALTHY) => Some(Health::Unhealthy),
                _ => None,
            },
            endpoints,
            published: published.collect(),
        }
    }
}

impl From<ContainerSummary> for Summary {
    fn from(listed: ContainerSummary) -> Self {
        // A link gives a container a further name, as `/other/alias`.
        let mut names = listed.names.iter().flatten().map(|name| name.trim_start_matches('/'));
        Self {
            name: names.find(|name| !name.contains('/')).unwrap_or_default().into(),
            id: listed.id.unwrap_or_default(),
            labels: listed.labels.into_iter().flatten().collect(),
        }
    }
}

impl Endpoint {
    fn read((network, settings): (String, EndpointSettings)) -> Option<Self> {
        let net = |address: Option<String>, length: Option<i64>| {
            IpNet::new(address?.parse().ok()?, length?.try_into().ok()?).ok()
        };
        let address = net(settings.ip_address, settings.ip_prefix_len)
            .or(net(settings.global_ipv6_address, settings.global_ipv6_prefix_len))?;
        Some(Self {
            network,
            address,
            gateway: settings.gateway.and_then(|text| text.parse().ok()),
        })
    }
}

fn tcp_port(text: &str) -> Option<u16> {
    text.strip_suffix("/tcp").unwrap_or(text).parse().ok()
}

fn host_address(binding: PortBinding) -> Option<SocketAddr> {
    let ip = binding.host_ip.and_then(|text| text.parse().ok());
    Some(SocketAddr::new(
        ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
        binding.host_port?.parse().ok()?,
    ))
}

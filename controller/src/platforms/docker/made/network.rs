//! These are the networks that Rouse's own containers join.
//!
//! On a network of Rouse's making, containers cannot reach each other, only the gateway. Pools have one apart, from
//! which the services' own ports cannot be reached either. A gateway in a container could not reach such a network, so
//! there they all join the gateway's.

use std::net::IpAddr;
use std::sync::Arc;

use bollard::Docker as Client;
use bollard::errors::Error;
use bollard::models::{Network as ListedNetwork, NetworkCreateRequest};
use bollard::query_parameters::ListNetworksOptions;
use ipnet::IpNet;
use rouse_shared::config::Docker;
use tokio::sync::Mutex;
use tracing::warn;

use super::Owner;
use crate::platforms::docker::engine::{CONFLICT, Engine, EngineError, NOT_FOUND, unless_missing};
use crate::platforms::docker::location::GatewayLocation;

/// The engine answers with this status when several networks have the name that it was asked for.
const AMBIGUOUS: u16 = 400;

pub struct Networks {
    settings: Docker,
    owner: Owner,
    location: Arc<GatewayLocation>,
    /// An older engine would make two networks of one name if it were asked twice at once.
    making: Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Services,
    Pools,
}

pub struct Network {
    pub name: String,
    /// This is the gateway's own address in the network, if it has one.
    pub bridge: Option<IpNet>,
    /// Containers reach the gateway here. Without it, they are left to Docker's own idea of the host.
    pub gateway_address: Option<IpAddr>,
    /// A container has to publish its port at this address of the engine's machine.
    pub publishes_at: Option<IpAddr>,
    /// The network has only just been made, or has been chosen from several of its name.
    pub is_new: bool,
}

impl Networks {
    pub fn new(settings: &Docker, owner: &Owner, location: Arc<GatewayLocation>) -> Self {
        Self {
            settings: settings.clone(),
            owner: owner.clone(),
            location,
            making: Mutex::default(),
        }
    }

    /// Says whether pools' containers can reach each other, and whatever else is on their network.
    pub fn are_pools_exposed(&self) -> bool {
        self.gateways_networks().is_some()
    }

    /// Returns a network, and makes it if it is Rouse's own and is not there. It may have been pruned while all slept.
    pub async fn ensure(&self, engine: &Engine, purpose: Purpose) -> Result<Network, String> {
        let given = self.given_name(purpose)?;
        let name = &given.clone().unwrap_or_else(|| own_name(&self.owner, purpose));
        let inspect = |client: Client| async move { client.inspect_network(name, None).await };
        let _making = self.making.lock().await;
        let (found, is_new) = match engine.call(inspect).await {
            Ok(found) => (found, false),
            Err(error)
                if given.is_none() && matches!(error.status(), Some(NOT_FOUND | AMBIGUOUS)) =>
            {
                self.make(engine, name).await?;
                self.remove_duplicates(engine, name).await?;
                (engine.call(inspect).await?, true)
            }
            Err(error) if error.status() == Some(NOT_FOUND) => {
                return Err(format!(
                    "there is no network {name}; make it, or correct `network` in [docker]"
                ));
            }
            Err(error) => return Err(error.into()),
        };
        let ranges = found.ipam.and_then(|ipam| ipam.config).into_iter().flatten();
        let mut subnets = ranges.filter_map(|range| range.subnet?.parse::<IpNet>().ok());
        let bridge = subnets.find_map(|subnet| self.location.own_address_in(subnet));
        Ok(Network {
            name: name.clone(),
            bridge,
            gateway_address: self.settings.gateway_address.or(bridge.map(|bridge| bridge.addr())),
            publishes_at: self
                .location
                .needs_published_port(bridge.is_some())
                .then_some(self.location.engine_ip),
            is_new,
        })
    }

    /// Removes the networks of Rouse's making. The engine keeps one that a container is still on, and now and then loses
    /// count of those until it is restarted.
    pub async fn remove_own(engine: &Engine, owner: &Owner) {
        for network in list_own(engine, owner).await.unwrap_or_default() {
            if let Err(cause) = remove(engine, &network).await {
                warn!(network = network.name, %cause, "cannot remove a network; the next start uses it again");
            }
        }
    }

    /// Returns the name of the network, if that is someone else's.
    fn given_name(&self, purpose: Purpose) -> Result<Option<String>, String> {
        match (&self.settings.network, self.gateways_networks().as_deref()) {
            (Some(_), None) if purpose == Purpose::Pools => Ok(None),
            (Some(name), _) => Ok(Some(name.clone())),
            (None, None) => Ok(None),
            (None, Some([only])) => Ok(Some((*only).into())),
            (None, Some(several)) => Err(format!(
                "Rouse's container is on the networks {}; choose one as `network` in [docker]",
                several.join(", ")
            )),
        }
    }

    /// Returns the networks of the gateway's container, unless it has none of its own.
    fn gateways_networks(&self) -> Option<Vec<&str>> {
        let endpoints = &self.location.own_container.as_ref()?.endpoints;
        (!endpoints.is_empty())
            .then(|| endpoints.iter().map(|endpoint| endpoint.network.as_str()).collect())
    }

    async fn make(&self, engine: &Engine, name: &str) -> Result<(), EngineError> {
        let request = &NetworkCreateRequest {
            name: name.into(),
            labels: Some(self.owner.labels()),
            options: Some([("com.docker.network.bridge.enable_icc".into(), "false".into())].into()),
            ..Default::default()
        };
        // The engine is asked first at each try, since an earlier one may have got through.
        let make = |client: Client| async move {
            match client.inspect_network(name, None).await {
                Err(Error::DockerResponseServerError { status_code: NOT_FOUND, .. }) => {
                    client.create_network(request.clone()).await.map(drop)
                }
                outcome => outcome.map(drop),
            }
        };
        match engine.call(make).await {
            Err(refusal) if matches!(refusal.status(), Some(AMBIGUOUS | CONFLICT)) => Ok(()),
            outcome => outcome,
        }
    }

    /// A request whose answer was lost may still be under way when it is repeated. An engine before 25 then makes the
    /// network twice, and starts nothing on either. It refuses to remove the one that containers are on.
    async fn remove_duplicates(&self, engine: &Engine, name: &str) -> Result<(), EngineError> {
        let mut networks = list_own(engine, &self.owner).await?;
        networks.retain(|network| network.name.as_deref() == Some(name));
        let mut left = networks.len();
        for network in &networks {
            if left > 1 && remove(engine, network).await.is_ok() {
                left -= 1;
            }
        }
        Ok(())
    }
}

async fn list_own(engine: &Engine, owner: &Owner) -> Result<Vec<ListedNetwork>, EngineError> {
    let options =
        &ListNetworksOptions { filters: Some([("label".into(), vec![owner.filter()])].into()) };
    engine.call(|client| async move { client.list_networks(Some(options.clone())).await }).await
}

async fn remove(engine: &Engine, network: &ListedNetwork) -> Result<(), EngineError> {
    let Some(id) = &network.id else { return Ok(()) };
    let removal = engine.call(|client| async move { client.remove_network(id).await });
    unless_missing(removal.await).map(drop)
}

fn own_name(owner: &Owner, purpose: Purpose) -> String {
    match purpose {
        Purpose::Services => owner.name().into(),
        Purpose::Pools => format!("{}-pools", owner.name()),
    }
}

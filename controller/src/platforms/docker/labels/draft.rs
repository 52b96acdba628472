//! This turns one unit's labels into the description of a service. Rouse's own labels beat Sablier's and Traefik's,
//! which beat what the container itself suggests.

use std::time::Duration;

use rouse_shared::config::{Description, Docker, GivenSetting, Protocol, docker_to_name};
use rouse_shared::name::{NAME_RULE, ServiceId};

use super::sablier::{self, SablierLabels};
use super::traefik::{Middlewares, TraefikLabels};
use super::units::{Unit, Units};
use crate::platforms::docker::container::Container;
use crate::platforms::docker::health_command::DirectCheck;

const PREFIX: &str = "rouse.";
/// A container that is in no Compose project belongs to this application.
const LONE_APP: &str = "docker";
/// These keys say something to this platform, and are not settings of the service.
const OWN_KEYS: [&str; 8] = [
    "enabled",
    "installation",
    "name",
    "network",
    "skip_middlewares",
    "once",
    "group",
    "depends_on",
];
/// These are the usual ports of PostgreSQL, and then of SQL Server, MySQL, RabbitMQ, Redis, Kafka, memcached and MongoDB.
const POSTGRES_PORT: u16 = 5432;
const DATA_PORTS: [u16; 8] = [POSTGRES_PORT, 1433, 3306, 5672, 6379, 9092, 11211, 27017];
/// These are the usual ports of SSH, SMTP, DNS and HTTPS, which images often expose beside the one for HTTP.
const NOT_HTTP_PORTS: [u16; 4] = [22, 25, 53, 443];

/// These are all the labels of one unit.
pub struct UnitLabels<'a> {
    pub unit: &'a Unit<'a>,
    own: Vec<GivenSetting>,
    traefik: TraefikLabels,
    pub sablier: SablierLabels<'a>,
}

pub struct Draft {
    pub description: Description,
    /// The service has neither hosts nor a port of the gateway. It only wakes with others.
    pub is_hidden: bool,
    pub group: GroupChoice,
    pub ready_after: Duration,
}

pub enum GroupChoice {
    /// Sablier's groups apply, or else the Compose project is the group.
    Unsaid,
    Alone,
    Named(ServiceId),
}

impl<'a> UnitLabels<'a> {
    pub fn of(unit: &'a Unit<'a>, middlewares: &'a Middlewares) -> Self {
        let container = unit.newest;
        let own = container.definition.labels.iter().filter(|(name, _)| name.starts_with(PREFIX));
        let traefik = TraefikLabels::of(container);
        Self {
            unit,
            own: own.map(|(name, text)| GivenSetting::new(name, PREFIX, text)).collect(),
            sablier: SablierLabels { container, options: traefik.sablier_options(middlewares) },
            traefik,
        }
    }

    /// Returns the value of one of Rouse's labels. Compose writes an empty one for a variable that is not set.
    pub fn get(&self, key: &str) -> Option<&str> {
        let setting = self.own.iter().find(|setting| setting.key == key);
        setting.map(|setting| setting.text.as_str()).filter(|text| !text.is_empty())
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        let items = self.get(key).unwrap_or_default().split([',', ' ', '[', ']', '"', '\'']);
        items.filter(|item| !item.is_empty()).collect()
    }

    pub fn network(&self) -> Option<&str> {
        self.get("network").or(self.traefik.network())
    }

    /// Says whether the unit asks to be a service of this installation. The error is for one that seems to mean that.
    pub fn opts_in(&self, installation: &str) -> Result<bool, String> {
        if self.unit.is_one_off
            || self.get("installation").unwrap_or(Docker::USUAL_INSTALLATION) != installation
        {
            return Ok(false);
        }
        let is_stray =
            |setting: &&GivenSetting| !["installation", "once"].contains(&setting.key.as_str());
        match self.get("enabled").map(str::to_ascii_lowercase).as_deref() {
            Some("true") => Ok(true),
            Some("false") => Ok(false),
            Some(_) => Err("rouse.enabled: not a valid value; write true or false".into()),
            None if self.unit.newest.label(sablier::ENABLE) == Some("true") => Ok(true),
            None => self.own.iter().find(is_stray).map_or(Ok(false), |setting| {
                Err(format!(
                    "{}: has no effect by itself; add the label rouse.enabled=true",
                    setting.origin
                ))
            }),
        }
    }

    /// Says whether anything is meant to reach the unit from outside. A member of a Sablier group that has no router was
    /// out of reach until now, and must stay so.
    pub fn is_exposed(&self) -> bool {
        self.is_set("enabled")
            || self.traefik.has_routers()
            || ["hosts", "routes", "listen"].into_iter().any(|key| self.get(key).is_some())
    }

    pub fn is_in_sablier_groups(&self) -> bool {
        let is_enabled =
            self.unit.newest.label(sablier::ENABLE) == Some("true") || self.is_set("enabled");
        is_enabled
            && !self.unit.is_one_off
            && !self.own.iter().any(|setting| setting.key == "group")
    }

    pub fn id(&self) -> Result<ServiceId, String> {
        let app = self.unit.project.map_or(LONE_APP.into(), docker_to_name);
        match self.get("name") {
            Some(name) => named(&app, name).ok_or_else(|| name_mistake("name")),
            None => ServiceId::new(&app, &docker_to_name(self.unit.name))
                .map_err(|error| error.to_string()),
        }
    }

    pub fn draft(&self, units: &Units<'_>, middlewares: &Middlewares) -> Result<Draft, String> {
        if self.unit.containers.iter().any(|container| container.definition.is_auto_removed) {
            return Err("Docker would remove it when it stops; make it without --rm".into());
        }
        let id = self.id()?;
        let own = self.own.iter().filter(|setting| !OWN_KEYS.contains(&setting.key.as_str()));
        let mut settings =
            Settings(own.filter(|setting| !setting.text.is_empty()).cloned().collect());
        for setting in self.sablier.settings() {
            settings.suggest(&setting.origin, &setting.key, setting.text);
        }
        self.suggest_routes(&mut settings, middlewares)?;
        let has_port = self.suggest_port(&mut settings)?;
        if !has_port && (settings.has_hosts() || settings.has("listen")) {
            return Err("its port is not known; give it in the label rouse.port".into());
        }

        // A dependency that is one of its neighbours is followed whether or not that is a service.
        let mut elsewhere = self.list("depends_on");
        elsewhere.retain(|name| units.neighbour(self.unit, name).is_none());
        settings.suggest("rouse.depends-on", "depends_on", elsewhere.join(","));
        settings.suggest(
            "its number of containers",
            "max_replicas",
            self.unit.containers.len().to_string(),
        );
        let group = match self
            .own
            .iter()
            .find(|setting| setting.key == "group")
            .map(|setting| &*setting.text)
        {
            None => GroupChoice::Unsaid,
            Some("" | "none" | "false") => GroupChoice::Alone,
            Some(name) => {
                GroupChoice::Named(named(id.app(), name).ok_or_else(|| name_mistake("group"))?)
            }
        };
        let runs = Vec::from_iter(self.unit.project.into_iter().chain([self.unit.name])).join("-");
        Ok(Draft {
            description: Description { id, runs, settings: settings.0, may_name_unknown: false },
            is_hidden: !has_port || !self.is_exposed(),
            group,
            ready_after: self.sablier.ready_after()?,
        })
    }

    fn suggest_routes(
        &self,
        settings: &mut Settings,
        middlewares: &Middlewares,
    ) -> Result<(), String> {
        let is_said = settings.has_hosts() || settings.has("listen");
        if self.traefik.has_routers() && !is_said {
            let routes = self.traefik.routes(middlewares, &self.list("skip_middlewares"))?;
            settings.suggest(&routes.origin, "hosts", serde_json::json!(routes.hosts).to_string());
            settings.suggest(&routes.origin, "path_prefix", routes.prefix.unwrap_or_default());
        }
        match self.traefik.scheme().filter(|_| !settings.has("port")) {
            None | Some((_, "http")) => {}
            Some((label, "h2c")) => settings.suggest(label, "backend_http2", "true".into()),
            Some((label, _)) => {
                return Err(format!(
                    "{label}: Rouse speaks plain HTTP to a container; give a port for that in the label rouse.port"
                ));
            }
        }
        Ok(())
    }

    /// Says whether the unit has a port.
    fn suggest_port(&self, settings: &mut Settings) -> Result<bool, String> {
        if self.get("port") == Some("none") {
            settings.0.retain(|setting| setting.key != "port");
            return Ok(false);
        }
        let container = self.unit.newest;
        let is_routed = settings.has_hosts() || settings.has("healthcheck");
        if !settings.has("port") {
            match self.traefik.port()? {
                Some((label, port)) => settings.suggest(label, "port", port.into()),
                None => {
                    let guess = guess_port(container, self.is_exposed(), is_routed);
                    settings.suggest(
                        "its port",
                        "port",
                        guess.map(|port| port.to_string()).unwrap_or_default(),
                    );
                }
            }
        }
        let port = settings.get("port").and_then(|text| text.parse().ok());
        let protocol = match port.filter(|_| !is_routed).map(|port| guess_protocol(container, port))
        {
            Some(Protocol::Postgres) => "postgres",
            Some(Protocol::Tcp) => "tcp",
            Some(Protocol::Http) | None => "",
        };
        settings.suggest("its protocol", "protocol", protocol.into());
        Ok(settings.has("port"))
    }
}

impl Draft {
    pub fn routing(&self) -> Vec<GivenSetting> {
        self.description.settings.iter().filter(|setting| setting.is_routing()).cloned().collect()
    }

    /// Gives the draft another try after a mistake, with the routing that was last in force if there is any. A side that
    /// is missing no longer counts as a mistake, since removing a canary's container must not take the rest along.
    pub fn fall_back_on(&mut self, last_good: Option<&Vec<GivenSetting>>) {
        let description = &mut self.description;
        description.may_name_unknown = true;
        if let Some(last_good) = last_good {
            description.settings.retain(|setting| !setting.is_routing());
            description.settings.extend_from_slice(last_good);
        }
    }
}

struct Settings(Vec<GivenSetting>);

impl Settings {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|setting| setting.key == key).map(|setting| setting.text.as_str())
    }

    fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    fn has_hosts(&self) -> bool {
        self.has("hosts") || self.has("routes")
    }

    /// Adds a setting, unless it is empty or the key has one already.
    fn suggest(&mut self, origin: &str, key: &str, text: String) {
        if !text.is_empty() && !self.has(key) {
            self.0.push(GivenSetting { origin: origin.into(), key: key.into(), text });
        }
    }
}

/// Returns the port that a container most likely serves on. A worker often has the image of a web application, and
/// so exposes a port that it never opens. For that reason a mere `EXPOSE` counts only if `must_serve`.
pub fn guess_port(container: &Container, must_serve: bool, is_http: bool) -> Option<u16> {
    let exposed = &container.definition.exposed_ports;
    let checked = DirectCheck::of(&container.definition.health_command).map(|check| check.port);
    let of_data = DATA_PORTS
        .into_iter()
        .find(|port| exposed.contains(port) && !is_http && !exposed.contains(&80));
    let is_unlikely = |port: &u16| NOT_HTTP_PORTS.contains(port) || DATA_PORTS.contains(port);
    let lowest = exposed.iter().copied().min_by_key(is_unlikely).filter(|_| must_serve);
    // A health check may be on a port of its own, beside the one that serves.
    of_data.or(lowest).or(checked)
}

fn guess_protocol(container: &Container, port: u16) -> Protocol {
    match DirectCheck::of(&container.definition.health_command).filter(|check| check.port == port) {
        Some(check) => check.protocol(),
        None if port == POSTGRES_PORT => Protocol::Postgres,
        None if DATA_PORTS.contains(&port) => Protocol::Tcp,
        None => Protocol::Http,
    }
}

fn named(app: &str, name: &str) -> Option<ServiceId> {
    name.parse().or_else(|_| ServiceId::new(app, name)).ok().filter(|id| !id.is_function())
}

fn name_mistake(key: &str) -> String {
    format!("{PREFIX}{key}: not a valid value; use NAME or APP/NAME, each part {NAME_RULE}")
}

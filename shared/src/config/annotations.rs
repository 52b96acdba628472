//! This reads a service that is described by annotations on its workload.

use std::collections::BTreeMap;

use clap::ValueEnum;

use super::Overrides;
use super::app::Catalog;
use super::defaults::{Defaults, MainDefaults, Profile};
use super::description::{Description, GivenSetting, Layout, to_name};
use super::limits::LimitsSettings;
use super::problem::Findings;
use super::reader::File;
use super::server::Server;
use super::service::Service;
use super::service_port::Protocol;
use super::workload::Workload;
use crate::name::{ServiceId, is_dns_label, is_object_name};

/// Every label and annotation that is Rouse's begins with this.
pub const PREFIX: &str = "rouse/";

const LAYOUT: Layout = Layout {
    kind: "an annotation",
    program_key: "workload",
    service_keys: &[
        "port",
        "healthcheck",
        "backend_http2",
        "suspended",
        "update_strategy",
        "protocol",
    ],
    name_of: to_name,
};

/// These keys name things in the cluster, which no file could. The rest are read as a file's.
const OF_CLUSTER: [&str; 5] = ["service", "protocol", "own_host", "group", "depends_on"];

pub type Annotations = BTreeMap<String, String>;

/// This is what a workload's annotations ask for.
#[derive(Clone, Debug)]
pub struct Annotated {
    pub service: Service,
    pub profile: Profile,
    pub choice: ServiceChoice,
    /// These are the names of workloads in the same namespace.
    pub dependencies: Vec<String>,
}

/// This says which of a workload's Kubernetes Services are to lead through the gateway, and what they speak.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceChoice {
    /// `None` stands for every Service that selects the workload's pods.
    pub names: Option<Vec<String>>,
    /// Each is for the Service port of that name or number, or with `None` for all others.
    protocols: BTreeMap<Option<String>, Protocol>,
}

impl Annotated {
    /// The error names each annotation that is wrong, with its fix.
    pub fn read(
        workload: &Workload,
        annotations: &Annotations,
        server: &Server,
        main: &MainDefaults,
    ) -> Result<Self, String> {
        let app = to_name(&workload.namespace);
        let id =
            |name: &str| ServiceId::new(&app, &to_name(name)).map_err(|error| error.to_string());
        let (of_cluster, mut settings): (Vec<_>, Vec<_>) = given_settings(annotations)
            .partition(|setting| OF_CLUSTER.contains(&setting.key.as_str()));
        let given = |key: &str| of_cluster.iter().find(|setting| setting.key == key);
        let choice = ServiceChoice::read(annotations)?;
        if let Some((protocol, setting)) = choice.protocols.get(&None).zip(given("protocol")) {
            let text = protocol.to_possible_value().map(|value| value.get_name().into());
            settings.push(GivenSetting { text: text.unwrap_or_default(), ..setting.clone() });
        }
        let description = Description {
            id: id(&workload.name)?,
            runs: workload.to_string(),
            settings,
            may_name_unknown: true,
        };
        let (mut service, profile) = read_description(&description, server, main)?;

        // It is reached through its Services, whose ports the controller chooses.
        service.ports.clear();
        if let Some(setting) = given("own_host")
            && !setting.as_switch()?
        {
            service.routes.drain(..service.routes.len().min(1));
        }
        let dependencies = given("depends_on").map_or(Ok(Vec::new()), |setting| {
            setting.as_names(is_object_name, "list workloads of the same namespace by name")
        })?;
        service.depends_on = dependencies.iter().map(|name| id(name)).collect::<Result<_, _>>()?;
        if let Some(setting) = given("group") {
            service.group = match &setting.as_names(is_dns_label, GROUP_FIX)?[..] {
                [] => None,
                [name] => Some(id(name)?),
                _ => return Err(format!("{}: names several groups; {GROUP_FIX}", setting.origin)),
            };
        }
        Ok(Self { service, profile, choice, dependencies })
    }
}

const GROUP_FIX: &str = "use one name of lower-case letters, digits and hyphens, or \"none\"";

impl ServiceChoice {
    pub fn read(annotations: &Annotations) -> Result<Self, String> {
        let mut choice = Self::default();
        for setting in given_settings(annotations) {
            match setting.key.as_str() {
                "service" => {
                    let fix = "list Services of the same namespace by name, or write \"none\"";
                    choice.names = Some(setting.as_names(is_dns_label, fix)?);
                }
                "protocol" => choice.protocols = read_protocols(&setting)?,
                _ => {}
            }
        }
        Ok(choice)
    }

    /// Returns the protocol that was given for a Service's port.
    pub fn protocol_of(&self, name: &str, number: u16) -> Option<Protocol> {
        let keys = [Some(name.into()), Some(number.to_string()), None];
        keys.iter().find_map(|key| self.protocols.get(key)).copied()
    }
}

fn given_settings(annotations: &Annotations) -> impl Iterator<Item = GivenSetting> {
    annotations.iter().map(|(name, text)| GivenSetting::new(name, PREFIX, text))
}

fn read_protocols(setting: &GivenSetting) -> Result<BTreeMap<Option<String>, Protocol>, String> {
    let read = |item: &str| {
        let (port, name) =
            item.split_once('=').map_or((None, item), |(port, name)| (Some(port), name));
        let is_grpc = name.eq_ignore_ascii_case("grpc");
        let protocol = if is_grpc { Ok(Protocol::Http) } else { Protocol::from_str(name, true) };
        protocol.map(|protocol| (port.map(String::from), protocol)).map_err(|_| {
            format!(
                "{}: not a protocol; write http, grpc, tcp or postgres, or one for each port: \"80=http,cache=tcp\"",
                setting.origin
            )
        })
    };
    setting.items().map(read).collect()
}

fn read_description(
    description: &Description,
    server: &Server,
    main: &MainDefaults,
) -> Result<(Service, Profile), String> {
    let document = description.as_document("/".into(), &LAYOUT)?;
    let findings = Findings::default();
    let read = File::parse(&document, &findings).and_then(|file| {
        // What is wrong with the main file has been reported with it.
        let discarded = Findings::default();
        let main_file = File::salvage(&main.document, &discarded);
        let defaults = Defaults::read(&main_file.root(), &Defaults::default());
        let limits = LimitsSettings {
            max_body_bytes: main.limits.max_body_bytes,
            ..LimitsSettings::read(None, &Overrides::default())
        };
        let mut catalog = Catalog::new(server, limits, defaults.profile);
        catalog.add_app(&file.root(), &defaults, description.author());
        let profile = catalog.profile();
        let (_, mut services, _) = catalog.finish();
        Some((services.pop()?, profile))
    });
    let (problems, _) = findings.finish();
    if !problems.is_empty() {
        return Err(description.explain(&problems));
    }
    read.ok_or_else(|| "the annotations describe no service".into())
}

//! This is the configuration, checked once and then held in types that cannot be wrong.
//!
//! [`Documents`] is the text of the files; [`Config::check`] turns it into a [`Config`] or into
//! every [`Problem`] found. A problem never quotes a value, which may be a secret.

mod annotations;
mod app;
mod awake_hours;
mod capacity;
mod defaults;
mod description;
mod docker;
mod document;
mod edge;
mod env_file;
mod environment;
mod external;
mod files;
mod hakopod;
mod health_check;
mod inapplicable;
mod labels;
mod limits;
mod loaded;
mod monitor;
mod platform;
mod pod;
mod policy;
mod pools;
mod port_map;
mod problem;
mod program;
mod reader;
mod relations;
mod release;
mod routes;
mod routing;
mod run_options;
mod scaling;
mod secret_scope;
mod server;
mod service;
mod service_port;
mod setting;
mod skipper;
mod stacks;
mod stop_signal;
mod suggest;
mod syntax;
#[cfg(test)]
mod tests;
mod tracing;
mod units;
mod values;
mod workload;

pub use annotations::{Annotated, Annotations, PREFIX, ServiceChoice};
pub use awake_hours::AwakeHours;
pub use capacity::{Capacity, CapacityModel, Footprint};
pub use defaults::{MainDefaults, Profile};
pub use description::{Description, GivenSetting, docker_to_name, to_name};
pub use docker::{ConnectTo, Docker};
pub use document::{Document, Documents};
pub use edge::{CertificateFiles, FrontProxy, Listener, Tls};
pub use environment::Secret;
pub use external::External;
pub use files::{FileContent, MountedFile};
pub use health_check::HealthCheckOptions;
pub use labels::LabelledServices;
pub use limits::Limits;
pub use loaded::Loaded;
pub use monitor::Monitor;
pub use platform::{Capabilities, Kubernetes, Peering, Platform, PlatformName};
pub use pod::{PodConfig, RequestAndLimit};
pub use policy::{Affinity, Policy, WaitingPage};
pub use pools::{KeySource, Pools, TokenVersion};
pub use problem::{Invalid, Problem, Severity};
pub use program::{Program, Source};
pub use release::{Release, ReleaseId};
pub use run_options::{RunOptions, Volume, VolumeSource};
pub use scaling::{MOST_REPLICAS, MOST_WEIGHT, Scaling};
pub use server::{AccessLog, LogFormat, LogLevel, Server, locate_state_dir};
pub use service::{Service, UpdateStrategy};
pub use service_port::{Protocol, ServicePort, StandIn};
pub use setting::{Overrides, reference, schema};
pub use stop_signal::StopSignal;
pub use tracing::Tracing;
pub use units::time;
pub use workload::{Port, Workload, WorkloadKind};

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use crate::name::ServiceId;
use app::Catalog;
use defaults::Defaults;
use limits::LimitsSettings;
use problem::Findings;
use reader::{File, Table};
use routing::Author;
use setting::kinds::texts_shape;
use setting::{Key, Shape, settings};

settings! {
    struct InstallationTables {}
    by_hand {
        /// These further application files are read, by path or pattern: `["apps/*.toml"]`. Only the main
        /// file may have this key, and the tables below it.
        apps: texts_shape(),
        /// These are the settings of the whole installation. A change, other than to `domain`, needs a
        /// restart or `rouse upgrade`.
        server: Shape::Table(server::keys()),
        /// The installation may take on this much. A change applies at once.
        limits: Shape::Table(LimitsSettings::keys()),
        /// With this table, listeners speak TLS.
        tls: Shape::Table(edge::TlsSettings::keys()),
        /// With an endpoint here, the proxy sends OpenTelemetry spans.
        tracing: Shape::Table(tracing::TracingSettings::keys()),
        /// These settings apply on that platform.
        docker: Shape::Table(docker::DockerSettings::keys()),
        /// These settings apply on that platform.
        kubernetes: Shape::Table(platform::KubernetesSettings::keys()),
        /// This says how the room that is left limits the services.
        capacity: Shape::Table(capacity::CapacitySettings::keys()),
        /// With this table, functions are served from warm pools.
        pools: Shape::Table(pools::keys()),
    }
}

/// Returns the keys at the top of the main file, through which every other key is reached.
fn root_keys() -> Vec<Key> {
    app::keys().into_iter().chain(InstallationTables::keys()).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub server: Server,
    pub limits: Limits,
    /// The local pools are among these.
    pub services: Vec<Service>,
    pub key: Option<KeySource>,
    /// These warnings and notices say what works, but perhaps not as its author expects.
    pub remarks: Vec<Problem>,
    pub defaults: MainDefaults,
    /// The configuration also depends on these files: sources, waiting pages and files of variables.
    pub dependencies: BTreeSet<PathBuf>,
}

/// This is all that can be made of some documents, mistakes and all.
struct Reading {
    config: Config,
    errors: Vec<Problem>,
    /// These services of the configuration are not what their author meant.
    faulty: HashSet<ServiceId>,
}

impl Config {
    pub fn check(documents: &Documents, overrides: &Overrides) -> Result<Self, Invalid> {
        let Reading { config, errors, .. } = Reading::of(documents, overrides, |_| false)?;
        if errors.is_empty() { Ok(config) } else { Err(Invalid(errors)) }
    }
}

impl Reading {
    /// Where two files claim the same thing, the error is the later one's. Those that `is_new` go last, so
    /// that a change cannot put the blame on a file that worked.
    fn of(
        documents: &Documents,
        overrides: &Overrides,
        is_new: impl Fn(&Document) -> bool,
    ) -> Result<Self, Invalid> {
        let findings = Findings::default();
        let Some(main) = File::parse(&documents.main, &findings) else {
            return Err(Invalid(findings.finish().0));
        };
        let root = main.root();
        let main_defaults = Defaults::of_main_file(&root, overrides);
        let server = Server::read(&root, overrides, main_defaults.profile);
        let limits = Table::with(InstallationTables::limits(&root), |table| {
            LimitsSettings::read(table, overrides)
        });
        let defaults = MainDefaults::of(&documents.main, limits.clone(), overrides);
        // Followed when the documents were read; judged here, with everything else.
        if let Some(apps) = InstallationTables::apps(&root) {
            apps.texts();
        }
        let key = KeySource::read(&root, overrides);

        let apps: Vec<_> = documents.apps.iter().map(|app| File::parse(app, &findings)).collect();
        let mut order: Vec<_> = documents.iter().enumerate().collect();
        order.sort_by_cached_key(|(_, document)| is_new(document));
        let mut catalog = Catalog::new(&server, limits, main_defaults.profile);
        // This has the number of each service's file, by which the services are put back in order.
        let mut file_numbers = Vec::new();
        for (number, _) in order {
            if number == 0 {
                catalog.add_app(&root, &main_defaults, Author::File);
            } else if let Some(file) = &apps[number - 1] {
                let root = file.root();
                catalog.add_app(&root, &Defaults::read(&root, &main_defaults), Author::File);
            }
            file_numbers.resize(catalog.count(), number);
        }
        catalog.add_pools(&root);
        file_numbers.resize(catalog.count(), usize::MAX);
        let (limits, services, faulty) = catalog.finish();
        let mut numbered: Vec<_> = file_numbers.into_iter().zip(services).collect();
        numbered.sort_by_key(|(number, _)| *number);
        let services = numbered.into_iter().map(|(_, service)| service).collect();
        if let Some(pools) = &server.pools {
            pools.check_share(&root, &limits);
        }
        let dependencies = findings.dependencies.take();
        let (errors, mut remarks) = findings.finish();
        remarks.extend(skipper::notices(&documents.main.path, overrides));
        let config = Config { server, limits, services, key, remarks, defaults, dependencies };
        Ok(Self { config, errors, faulty })
    }
}

//! This is the configuration, checked once and then held in types that cannot be wrong.
//!
//! [`Documents`] is the text of the files; [`Config::check`] turns it into a [`Config`] or into
//! every [`Problem`] found. A problem never quotes a value, which may be a secret.

mod annotations;
mod app;
mod capacity;
mod document;
mod edge;
mod environment;
mod files;
mod limits;
mod loaded;
mod monitor;
mod platform;
mod pod;
mod policy;
mod pools;
mod problem;
mod reader;
mod release;
mod scaling;
#[cfg(test)]
mod schema_tests;
mod server;
mod service;
mod setting;
mod suggest;
#[cfg(test)]
mod tests;
mod tracing;
mod values;
mod workload;

pub use annotations::PREFIX;
pub use capacity::{Capacity, CapacityModel, Footprint};
pub use document::{Document, Documents};
pub use edge::{FrontProxy, Listener, Tls};
pub use environment::Secret;
pub use files::{FileContent, MountedFile};
pub use limits::Limits;
pub use loaded::Loaded;
pub use monitor::Monitor;
pub use platform::{Capabilities, Kubernetes, Peering, Platform, PlatformName};
pub use pod::{PodConfig, RequestAndLimit};
pub use policy::{Affinity, Policy, WaitingPage};
pub use pools::{KeySource, Pools, TokenVersion};
pub use problem::{Invalid, Problem, Severity};
pub use release::{Program, Release, ReleaseId, Source};
pub use scaling::{MOST_WEIGHT, Scaling};
pub use server::{AccessLog, LogFormat, LogLevel, Server, locate_state_dir};
pub use service::Service;
pub use setting::{Overrides, reference, schema};
pub use tracing::Tracing;
pub use workload::{Port, Workload, WorkloadKind};

use app::Catalog;
use problem::Findings;
use reader::{File, Table};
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
        limits: Shape::Table(Limits::keys()),
        /// With this table, listeners speak TLS.
        tls: Shape::Table(edge::TlsSettings::keys()),
        /// With an endpoint here, the proxy sends OpenTelemetry spans.
        tracing: Shape::Table(tracing::TracingSettings::keys()),
        /// These settings apply on that platform.
        kubernetes: Shape::Table(platform::KubernetesSettings::keys()),
        /// This says how the room that is left limits the services.
        capacity: Shape::Table(capacity::CapacitySettings::keys()),
        /// With this table, functions are served from warm pools. A time is a number of seconds, or text
        /// such as `"1m30s"`.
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
}

impl Config {
    pub fn check(documents: &Documents, overrides: &Overrides) -> Result<Self, Invalid> {
        let findings = Findings::default();
        let Some(main) = File::parse(&documents.main, &findings) else {
            return Err(findings.into_invalid());
        };
        let root = main.root();
        let server = Server::read(&root, overrides);
        let limits =
            Table::with(InstallationTables::limits(&root), |table| Limits::read(table, overrides));
        // Followed when the documents were read; judged here, with everything else.
        if let Some(apps) = InstallationTables::apps(&root) {
            apps.texts();
        }

        let mut catalog = Catalog::new(&server, &limits);
        let key = KeySource::read(&root, overrides);
        catalog.add_app(&root);
        for document in &documents.apps {
            if let Some(file) = File::parse(document, &findings) {
                catalog.add_app(&file.root());
            }
        }
        catalog.add_pools(&root);
        let services = catalog.into_services();
        Ok(Self { server, limits, services, key, remarks: findings.finish()? })
    }
}

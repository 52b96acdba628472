//! The configuration, checked once and then held in types that cannot be wrong.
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
mod schema;
mod server;
mod service;
mod suggest;
#[cfg(test)]
mod tests;
mod tracing;
mod values;
mod workload;

pub use annotations::PREFIX;
pub use capacity::{Capacity, CapacityModel, Footprint};
pub use document::{Document, Documents};
pub use edge::{Front, Listener, Tls};
pub use environment::Secret;
pub use files::{FileContent, MountedFile};
pub use limits::Limits;
pub use loaded::Loaded;
pub use monitor::Monitor;
pub use platform::{Capabilities, Kubernetes, Peering, Platform, PlatformName, PlatformOverrides};
pub use pod::{Amounts, Pod};
pub use policy::{Affinity, Policy, WaitingPage};
pub use pools::{KeySource, PoolOverrides, Pools, TokenVersion};
pub use problem::{Invalid, Problem, Severity};
pub use release::{Program, Release, ReleaseId, Source};
pub use scaling::{MOST_WEIGHT, Scaling};
pub use server::{AccessLog, LogFormat, LogLevel, Overrides, Server, locate_state_dir};
pub use service::Service;
pub use tracing::Tracing;
pub use workload::{Port, Workload, WorkloadKind};

use app::Catalog;
use problem::Findings;
use reader::File;

/// The file's JSON Schema, for editors. A test holds it to what is really read.
pub const SCHEMA: &str = include_str!("schema.json");

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub server: Server,
    pub limits: Limits,
    /// The local pools among them.
    pub services: Vec<Service>,
    pub key: Option<KeySource>,
    /// Warnings and notices: what works, but perhaps not as its author expects.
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
        let limits = Limits::read(&root, &overrides.limits);
        // Followed when the documents were read; judged here, with everything else.
        root.get("apps").map(|apps| apps.texts());

        let mut catalog = Catalog::new(&server, &limits);
        let key = KeySource::read(&root, &overrides.pools);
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

//! A service that is described by annotations on its workload instead of by a file.
//!
//! The annotations are turned into an application file, so that one reader judges both.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::Overrides;
use super::app::Catalog;
use super::defaults::{Defaults, MainDefaults};
use super::document::Document;
use super::limits::LimitsSettings;
use super::problem::Findings;
use super::reader::File;
use super::server::Server;
use super::service::Service;
use super::workload::Workload;
use crate::name::is_name;

/// Every label and annotation that is Rouse's begins with this.
pub const PREFIX: &str = "rouse/";

/// These are the keys of `[services.NAME]`. Any other key is taken for one of `serverless`.
const SERVICE_KEYS: [&str; 7] = [
    "hosts",
    "path_prefix",
    "port",
    "healthcheck",
    "backend_http2",
    "suspended",
    "update_strategy",
];

impl Service {
    /// The error names each annotation that is wrong, with its fix.
    pub fn of_annotations(
        workload: &Workload,
        annotations: &BTreeMap<String, String>,
        server: &Server,
        main: &MainDefaults,
    ) -> Result<Self, String> {
        let document = Document { path: "/".into(), text: as_file(workload, annotations)? };
        let findings = Findings::default();
        let service = File::parse(&document, &findings).and_then(|file| {
            // What is wrong with the main file has been reported with it.
            let unheard = Findings::default();
            let main_file = File::salvage(&main.document, &unheard);
            let defaults = Defaults::read(&main_file.root(), &Defaults::default());
            let limits = LimitsSettings {
                max_body_bytes: main.max_body_bytes,
                ..LimitsSettings::read(None, &Overrides::default())
            };
            let mut catalog = Catalog::new(server, limits, defaults.profile);
            catalog.add_app(&file.root(), &defaults);
            let (_, mut services, _) = catalog.finish();
            services.pop()
        });
        let (problems, _) = findings.finish();
        if !problems.is_empty() {
            let lines = problems.iter().map(|problem| {
                let key = problem.key.as_deref().and_then(|key| key.splitn(3, '.').nth(2));
                let key = key.unwrap_or_default().trim_start_matches("serverless.");
                let key = key.split(['.', '[']).next().unwrap_or(key);
                let name = annotations.keys().find(|name| key_of(name) == key);
                let name = name.map_or(key, String::as_str);
                format!("{name}: {}; {}", problem.message, problem.fix)
            });
            return Err(lines.collect::<Vec<_>>().join(". "));
        }
        service.ok_or_else(|| "the annotations describe no service".into())
    }
}

fn as_file(workload: &Workload, annotations: &BTreeMap<String, String>) -> Result<String, String> {
    let mut service = Table::new();
    let mut serverless = Table::new();
    for (name, text) in annotations {
        let key = key_of(name);
        let value = value_of(&key, text.trim());
        if key.contains('.') {
            return Err(format!(
                "{name}: unknown key; give a table as one value, such as {{ header = \"X-User\" }}"
            ));
        }
        // Whoever can annotate a workload must not be able to read the gateway's files.
        if key == "waiting_page" && !value.is_bool() {
            return Err(format!("{name}: an annotation cannot name a file; write true or false"));
        }
        let table =
            if SERVICE_KEYS.contains(&key.as_str()) { &mut service } else { &mut serverless };
        if table.insert(key, value).is_some() {
            return Err(format!("{name}: is also there in another spelling; keep one"));
        }
    }
    service.insert("workload".into(), workload.to_string().into());
    service.insert("serverless".into(), serverless.into());
    let services = Table::from_iter([(as_name(&workload.name), service.into())]);
    let name = as_name(&workload.namespace);
    toml::to_string(&Table::from_iter([
        ("name".into(), name.into()),
        ("services".into(), services.into()),
    ]))
    .map_err(|cause| format!("the annotations cannot be read: {cause}"))
}

fn key_of(annotation: &str) -> String {
    annotation.strip_prefix(PREFIX).unwrap_or(annotation).replace('-', "_")
}

/// Returns a TOML value, or else the text itself, so that text needs no quotes and hosts no
/// brackets.
fn value_of(key: &str, text: &str) -> Value {
    if key == "hosts" && !text.starts_with('[') {
        let hosts = text.split([',', ' ', '\n', '\r']).filter(|host| !host.is_empty());
        return hosts.collect::<Vec<_>>().into();
    }
    text.parse().unwrap_or_else(|_| text.into())
}

/// A name of Kubernetes' that is not one of Rouse's is cut to fit, and kept apart by a hash.
fn as_name(name: &str) -> String {
    if is_name(name) {
        return name.into();
    }
    let letter = if name.starts_with(char::is_alphabetic) { "" } else { "x" };
    let hash = format!("{:x}", Sha256::digest(name));
    format!("{:.33}-{hash:.6}", format!("{letter}{}", name.replace('.', "-")))
}

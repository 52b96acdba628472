//! This reads a service that is described by annotations on its workload.

use std::collections::BTreeMap;

use super::Overrides;
use super::app::Catalog;
use super::defaults::{Defaults, MainDefaults};
use super::description::{Description, GivenSetting, Layout, as_name};
use super::limits::LimitsSettings;
use super::problem::Findings;
use super::reader::File;
use super::server::Server;
use super::service::Service;
use super::workload::Workload;
use crate::name::ServiceId;

/// Every label and annotation that is Rouse's begins with this.
pub const PREFIX: &str = "rouse/";

const LAYOUT: Layout = Layout {
    kind: "an annotation",
    program_key: "workload",
    service_keys: &[
        "hosts",
        "path_prefix",
        "port",
        "healthcheck",
        "backend_http2",
        "suspended",
        "update_strategy",
    ],
};

impl Service {
    /// The error names each annotation that is wrong, with its fix.
    pub fn of_annotations(
        workload: &Workload,
        annotations: &BTreeMap<String, String>,
        server: &Server,
        main: &MainDefaults,
    ) -> Result<Self, String> {
        let id = ServiceId::new(&as_name(&workload.namespace), &as_name(&workload.name));
        let settings = annotations.iter().map(|(name, text)| GivenSetting::new(name, PREFIX, text));
        let description = Description {
            id: id.map_err(|error| error.to_string())?,
            runs: workload.to_string(),
            settings: settings.collect(),
        };
        let document = description.as_document("/".into(), &LAYOUT)?;
        let findings = Findings::default();
        let service = File::parse(&document, &findings).and_then(|file| {
            // What is wrong with the main file has been reported with it.
            let unheard = Findings::default();
            let main_file = File::salvage(&main.document, &unheard);
            let defaults = Defaults::read(&main_file.root(), &Defaults::default());
            let limits = LimitsSettings {
                max_body_bytes: main.limits.max_body_bytes,
                ..LimitsSettings::read(None, &Overrides::default())
            };
            let mut catalog = Catalog::new(server, limits, defaults.profile);
            catalog.add_app(&file.root(), &defaults);
            let (_, mut services, _) = catalog.finish();
            services.pop()
        });
        let (problems, _) = findings.finish();
        if !problems.is_empty() {
            return Err(description.explain(&problems));
        }
        service.ok_or_else(|| "the annotations describe no service".into())
    }
}

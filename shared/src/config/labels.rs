//! This reads the services that are described by labels on their containers, beside those of the files.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::Config;
use super::app::Catalog;
use super::defaults::{Defaults, Profile};
use super::description::{Description, Layout, docker_to_name};
use super::limits::Limits;
use super::problem::{Findings, Problem};
use super::reader::File;
use super::routing::Author;
use super::service::Service;

const LAYOUT: Layout = Layout {
    kind: "a label",
    program_key: "container",
    service_keys: &[
        "port",
        "healthcheck",
        "backend_http2",
        "suspended",
        "update_strategy",
        "protocol",
        "listen",
        "allowed_networks",
        "databases",
        "depends_on",
    ],
    name_of: docker_to_name,
};

pub struct LabelledServices {
    /// These are in the order of their descriptions.
    pub services: Vec<Service>,
    /// These are the installation's limits once it has those services.
    pub limits: Limits,
}

/// This says what is wrong with some of the descriptions, by their indexes.
pub type Mistakes = BTreeMap<usize, String>;

impl Config {
    /// Returns the services only if no description has a mistake, since each is read in the light of the others. Of
    /// two that claim the same thing, the later one is to blame. Their names must differ from each other and from
    /// those in the files.
    pub fn read_labelled(
        &self,
        descriptions: &[Description],
    ) -> Result<LabelledServices, Mistakes> {
        let mut mistakes = Mistakes::new();
        let mut documents = Vec::new();
        for (index, description) in descriptions.iter().enumerate() {
            match description.as_document(path_of(index), &LAYOUT) {
                Ok(document) => documents.push((document, description.author())),
                Err(mistake) => {
                    mistakes.insert(index, mistake);
                }
            }
        }
        // What is wrong with the main file has been reported with it.
        let discarded = Findings::default();
        let main_file = File::salvage(&self.defaults.document, &discarded);
        let defaults = Defaults::read(&main_file.root(), &Defaults::of_profile(Profile::App));
        let new_catalog =
            || Catalog::new(&self.server, self.defaults.limits.clone(), Profile::Function);
        let findings = Findings::default();
        let files: Vec<(File<'_>, Author<'_>)> = documents
            .iter()
            .filter_map(|(document, author)| Some((File::parse(document, &findings)?, *author)))
            .collect();

        // Each is first read alone, so that one which is wrong in itself is in nobody's way.
        for (file, author) in &files {
            new_catalog().add_app(&file.root(), &defaults, *author);
        }
        mistakes.extend(explain(descriptions, &findings.finish().0));
        if !mistakes.is_empty() {
            return Err(mistakes);
        }

        let mut catalog = new_catalog().beside(&self.services);
        for (file, author) in &files {
            catalog.add_app(&file.root(), &defaults, *author);
        }
        let (limits, services, _) = catalog.finish();
        let mistakes = explain(descriptions, &findings.finish().0);
        if !mistakes.is_empty() {
            return Err(mistakes);
        }
        // Limits only ever rise with the profile, so the files' stand unless these have raised them.
        let is_raised = limits != self.defaults.limits.clone().under(Profile::Function);
        Ok(LabelledServices { services, limits: if is_raised { limits } else { self.limits } })
    }
}

fn path_of(index: usize) -> PathBuf {
    format!("/{index}").into()
}

fn explain(descriptions: &[Description], errors: &[Problem]) -> Mistakes {
    let mut by_file: HashMap<PathBuf, Vec<&Problem>> = HashMap::new();
    for error in errors {
        by_file.entry(error.file.clone()).or_default().push(error);
    }
    let explain = |(index, description): (usize, &Description)| {
        Some((index, description.explain(by_file.remove(&path_of(index))?)))
    };
    descriptions.iter().enumerate().filter_map(explain).collect()
}

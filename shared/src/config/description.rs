//! A description is a service that labels or annotations define instead of a file.
//!
//! It is turned into an application file, so that one reader judges both.

use std::path::PathBuf;

use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::document::Document;
use super::problem::Problem;
use super::routing::Author;
use crate::name::{ServiceId, is_name};

/// The values of these keys are lists, which need no brackets.
const LISTS: [&str; 4] = ["hosts", "depends_on", "allowed_networks", "databases"];

/// These keys say which requests a service gets.
const ROUTING: [&str; 5] = ["hosts", "path_prefix", "strip_prefix", "routes", "fallback"];

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub id: ServiceId,
    /// This is the value of `workload` or `container`.
    pub runs: String,
    pub settings: Vec<GivenSetting>,
    /// Whether the services that its routes and its fallback name exist is for the platform to judge.
    pub may_name_unknown: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GivenSetting {
    /// A mistake is reported under this label's or annotation's name.
    pub origin: String,
    /// This is the key as a file would have it.
    pub key: String,
    pub text: String,
}

/// This says where a description's keys go in its file.
pub(super) struct Layout {
    /// A setting is given as this, with its article.
    pub kind: &'static str,
    /// This key gets [`Description::runs`].
    pub program_key: &'static str,
    /// These are keys of `[services.NAME]`, as those for routing are. Any other key is taken for one of `serverless`.
    pub service_keys: &'static [&'static str],
    /// This turns the platform's name for a neighbour into a service's name.
    pub name_of: fn(&str) -> String,
}

impl GivenSetting {
    /// Takes a label or an annotation whose name is `prefix` and then a key, with hyphens or underscores.
    pub fn new(name: &str, prefix: &str, text: &str) -> Self {
        let key = name.strip_prefix(prefix).unwrap_or(name).replace('-', "_");
        Self { origin: name.into(), key, text: text.trim().into() }
    }

    pub fn is_routing(&self) -> bool {
        ROUTING.contains(&self.key.as_str())
    }

    /// Returns the items of a list, which may have TOML's brackets and quotes.
    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        let is_between =
            |character: char| character.is_whitespace() || ",[]\"'".contains(character);
        self.text.split(is_between).filter(|item| !item.is_empty())
    }

    /// Reads a list of names, in which `none` stands for no name.
    pub(super) fn as_names(
        &self,
        is_name: fn(&str) -> bool,
        fix: &str,
    ) -> Result<Vec<String>, String> {
        let names: Vec<String> =
            self.items().filter(|item| *item != "none").map(String::from).collect();
        if names.iter().all(|name| is_name(name)) {
            Ok(names)
        } else {
            Err(format!("{}: not a valid name; {fix}", self.origin))
        }
    }

    pub(super) fn as_switch(&self) -> Result<bool, String> {
        self.value().as_bool().ok_or_else(|| format!("{}: expected true or false", self.origin))
    }

    /// Returns a TOML value, or else the text itself, so that text needs no quotes.
    fn value(&self) -> Value {
        let Self { key, text, .. } = self;
        if LISTS.contains(&key.as_str()) && !text.starts_with('[') {
            let items = text.split([',', ' ', '\n', '\r']).filter(|item| !item.is_empty());
            return items.collect::<Vec<_>>().into();
        }
        text.parse().unwrap_or_else(|_| text.as_str().into())
    }

    /// Returns `routes` as a file would have them. One route needs no brackets, and one without `services` leads to `own`.
    fn as_routes(&self, own: &ServiceId, layout: &Layout) -> Result<Value, String> {
        let mut routes = match self.text.parse() {
            Ok(Value::Array(routes)) => routes,
            Ok(route @ Value::Table(_)) => vec![route],
            _ => {
                return Err(format!(
                    "{}: not a list of routes in TOML; write [{{ hosts = [\"shop.example.com\"], services = {{ web = 90, web-next = 10 }} }}]",
                    self.origin
                ));
            }
        };
        for route in routes.iter_mut().filter_map(Value::as_table_mut) {
            let only_own = || Table::from_iter([(own.service().into(), 1.into())]).into();
            if let Value::Table(weights) = route.entry("services").or_insert_with(only_own) {
                let named = std::mem::take(weights).into_iter();
                let named =
                    named.map(|(name, weight)| Ok((self.neighbour(&name, layout)?, weight)));
                *weights = named.collect::<Result<_, String>>()?;
            }
        }
        Ok(routes.into())
    }

    /// Whoever can annotate a workload, or publish an image, must not be able to lead a host to another application.
    fn neighbour(&self, name: &str, layout: &Layout) -> Result<String, String> {
        if name.contains('/') {
            return Err(format!(
                "{}: {} cannot name a service of another application; use a neighbour's short name, or a file",
                self.origin, layout.kind
            ));
        }
        Ok((layout.name_of)(name))
    }
}

impl Description {
    pub(super) fn as_document(&self, path: PathBuf, layout: &Layout) -> Result<Document, String> {
        let mut root = Table::from_iter([("name".into(), self.id.app().into())]);
        let mut service = Table::new();
        let mut serverless = Table::new();
        for setting in &self.settings {
            let GivenSetting { origin, key, .. } = setting;
            let value = match key.as_str() {
                "routes" => setting.as_routes(&self.id, layout)?,
                "fallback" => setting.neighbour(setting.text.trim_matches('"'), layout)?.into(),
                _ => setting.value(),
            };
            if key.contains('.') {
                return Err(format!(
                    "{origin}: unknown key; give a table as one value, such as {{ header = \"X-User\" }}"
                ));
            }
            // Whoever can annotate a workload, or publish an image, must not be able to read the gateway's files.
            if key == "waiting_page" && !value.is_bool() {
                return Err(format!(
                    "{origin}: {} cannot name a file; write true or false",
                    layout.kind
                ));
            }
            let table = if key == "routes" {
                &mut root
            } else if setting.is_routing() || layout.service_keys.contains(&key.as_str()) {
                &mut service
            } else {
                &mut serverless
            };
            if table.insert(key.clone(), value).is_some() {
                return Err(format!("{origin}: is also there in another spelling; keep one"));
            }
        }
        service.insert(layout.program_key.into(), self.runs.as_str().into());
        service.insert("serverless".into(), serverless.into());
        let services = Table::from_iter([(self.id.service().into(), service.into())]);
        root.insert("services".into(), services.into());
        let text = toml::to_string(&root)
            .map_err(|cause| format!("its settings cannot be read: {cause}"))?;
        Ok(Document { path, text })
    }

    pub(super) fn author(&self) -> Author<'_> {
        Author::Description { service: &self.id, may_name_unknown: self.may_name_unknown }
    }

    /// Words the problems of the description's file, each under the name that the user wrote.
    pub(super) fn explain<'p>(&self, problems: impl IntoIterator<Item = &'p Problem>) -> String {
        let lines = problems.into_iter().map(|problem| {
            match self.name_of(problem.key.as_deref().unwrap_or_default()).as_str() {
                "" => format!("{}; {}", problem.message, problem.fix),
                name => format!("{name}: {}; {}", problem.message, problem.fix),
            }
        });
        lines.collect::<Vec<_>>().join(". ")
    }

    /// Returns the label or annotation from which a key of the file was made, and for a route the place within that.
    fn name_of(&self, path: &str) -> String {
        let (key, within) = match path.strip_prefix("routes") {
            Some(within) => ("routes", within),
            None => {
                let path = path.splitn(3, '.').nth(2).unwrap_or_default();
                let path = path.trim_start_matches("serverless.");
                (path.split(['.', '[']).next().unwrap_or(path), "")
            }
        };
        let setting = self.settings.iter().find(|setting| setting.key == key);
        format!("{}{within}", setting.map_or(key, |setting| &setting.origin))
    }
}

/// Docker's names may have capitals, dots and underscores.
pub fn docker_to_name(name: &str) -> String {
    to_name(&name.to_ascii_lowercase().replace(['_', '.'], "-"))
}

/// A platform's name that is not one of Rouse's is cut to fit, and kept apart by a hash.
pub fn to_name(name: &str) -> String {
    if is_name(name) {
        return name.into();
    }
    let letter = if name.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "x" };
    let hash = format!("{:x}", Sha256::digest(name));
    let plain =
        name.to_ascii_lowercase().replace(|other: char| !other.is_ascii_alphanumeric(), "-");
    format!("{:.33}-{hash:.6}", format!("{letter}{plain}"))
}

//! A description is a service that labels or annotations define instead of a file.
//!
//! It is turned into an application file, so that one reader judges both.

use std::path::PathBuf;

use sha2::{Digest, Sha256};
use toml::{Table, Value};

use super::document::Document;
use super::problem::Problem;
use crate::name::{ServiceId, is_name};

/// The values of these keys are lists, which need no brackets.
const LISTS: [&str; 4] = ["hosts", "depends_on", "allowed_networks", "databases"];

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub id: ServiceId,
    /// This is the value of `workload` or `container`.
    pub runs: String,
    pub settings: Vec<GivenSetting>,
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
    /// These are the keys of `[services.NAME]`. Any other key is taken for one of `serverless`.
    pub service_keys: &'static [&'static str],
}

impl GivenSetting {
    /// Takes a label or an annotation whose name is `prefix` and then a key, with hyphens or underscores.
    pub fn new(name: &str, prefix: &str, text: &str) -> Self {
        let key = name.strip_prefix(prefix).unwrap_or(name).replace('-', "_");
        Self { origin: name.into(), key, text: text.trim().into() }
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
}

impl Description {
    pub(super) fn as_document(&self, path: PathBuf, layout: &Layout) -> Result<Document, String> {
        let mut service = Table::new();
        let mut serverless = Table::new();
        for setting in &self.settings {
            let GivenSetting { origin, key, .. } = setting;
            let value = setting.value();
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
            let is_of_service = layout.service_keys.contains(&key.as_str());
            let table = if is_of_service { &mut service } else { &mut serverless };
            if table.insert(key.clone(), value).is_some() {
                return Err(format!("{origin}: is also there in another spelling; keep one"));
            }
        }
        service.insert(layout.program_key.into(), self.runs.as_str().into());
        service.insert("serverless".into(), serverless.into());
        let services = Table::from_iter([(self.id.service().into(), service.into())]);
        let root = [("name".into(), self.id.app().into()), ("services".into(), services.into())];
        let text = toml::to_string(&Table::from_iter(root))
            .map_err(|cause| format!("its settings cannot be read: {cause}"))?;
        Ok(Document { path, text })
    }

    /// Words the problems of the description's file, each under the name that the user wrote.
    pub(super) fn explain<'p>(&self, problems: impl IntoIterator<Item = &'p Problem>) -> String {
        let lines = problems.into_iter().map(|problem| {
            let key = problem.key.as_deref().and_then(|key| key.splitn(3, '.').nth(2));
            let key = key.unwrap_or_default().trim_start_matches("serverless.");
            let key = key.split(['.', '[']).next().unwrap_or(key);
            let setting = self.settings.iter().find(|setting| setting.key == key);
            match setting.map_or(key, |setting| &setting.origin) {
                "" => format!("{}; {}", problem.message, problem.fix),
                name => format!("{name}: {}; {}", problem.message, problem.fix),
            }
        });
        lines.collect::<Vec<_>>().join(". ")
    }
}

/// A platform's name that is not one of Rouse's is cut to fit, and kept apart by a hash.
pub fn as_name(name: &str) -> String {
    if is_name(name) {
        return name.into();
    }
    let letter = if name.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "x" };
    let hash = format!("{:x}", Sha256::digest(name));
    let plain =
        name.to_ascii_lowercase().replace(|other: char| !other.is_ascii_alphanumeric(), "-");
    format!("{:.33}-{hash:.6}", format!("{letter}{plain}"))
}

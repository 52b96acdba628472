//! This reads `env`, `env_file` and `secrets`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::env_file;
use super::platform::Platform;
use super::reader::{Entry, Table};
use super::setting::kinds::shape;
use super::setting::{Shape, settings};
use crate::name::is_object_name;

const SECRET_FIX: &str = "write { ref = \"name\" }, { env = \"VARIABLE\" } or { file = \"path\" }, never the value itself";

/// This says where a secret's value is. The value is fetched for each start and kept nowhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Secret {
    /// A reference is `NAME` or `NAME/KEY`.
    Ref(String),
    Env(String),
    File(PathBuf),
}

settings! {
    struct SecretKeys {}
    by_hand {
        /// The secret is `NAME` or `NAME/KEY`: locally and on Docker in `secrets_dir` or a `ROUSE_SECRET_` variable, and
        /// on Kubernetes a Secret.
        r#ref: shape(json!({ "type": "string" })),
        /// Locally and on Docker, the secret is this variable of Rouse's own.
        env: shape(json!({ "type": "string" })),
        /// Locally and on Docker, the secret is this file.
        file: shape(json!({ "type": "string" })),
        /// Rouse has no secret providers.
        provider: Shape::Refused,
    }
}

settings! {
    pub(super) struct EnvironmentKeys {}
    by_hand {
        /// The program gets these variables: `{ MODE = "fast" }`.
        env: Shape::Shared("env", Box::new(Shape::Map(Box::new(shape(json!({ "type": "string" })))))),
        /// The program gets the variables in this file, or in each of a list of files. Later files win, and
        /// `env` and `secrets` win over them all.
        env_file: shape(json!({ "type": ["string", "array"], "items": { "type": "string" } })),
        /// The program gets these variables, whose values are kept elsewhere.
        secrets: Shape::Shared("secrets", Box::new(Shape::Map(Box::new(Shape::Table(SecretKeys::keys()))))),
    }
}

impl Secret {
    /// This key of a Kubernetes Secret is read where a reference names none.
    const DEFAULT_KEY: &str = "value";

    pub(super) fn read(entry: &Entry<'_>, platform: &Platform) -> Option<Self> {
        if !entry.raw().is_table() {
            return entry.error("a secret must be a reference", SECRET_FIX);
        }
        let table = entry.table()?.ignoring_empty_values();
        if let Some(provider) = SecretKeys::provider(&table) {
            return provider.error("Rouse has no secret providers", SECRET_FIX);
        }
        let keys = (SecretKeys::r#ref(&table), SecretKeys::env(&table), SecretKeys::file(&table));
        table.finish();
        match keys {
            (Some(name), None, None) => Self::read_ref(&name, platform),
            (None, Some(own), None) | (None, None, Some(own)) if platform.capabilities().has_own_secrets => own.error(
                "a pod cannot read the gateway's variables or files",
                "run `kubectl create secret generic NAME --from-file value=FILE`, and write { ref = \"NAME\" }",
            ),
            (None, Some(name), None) => {
                name.parsed(|variable| is_variable(variable).then(|| Self::Env(variable.into())), VARIABLE_FIX)
            }
            (None, None, Some(path)) => path.path().map(Self::File),
            _ => entry.error("needs exactly one of ref, env and file", SECRET_FIX),
        }
    }

    /// Locally the reference becomes a path, so it must not be able to leave its directory.
    pub(super) fn read_ref(entry: &Entry<'_>, platform: &Platform) -> Option<Self> {
        let has_own_secrets = platform.capabilities().has_own_secrets;
        let is_plain = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let valid = |text: &str| {
            let (name, key) = Self::name_and_key(text);
            is_plain(name) && is_plain(key) && (!has_own_secrets || is_object_name(name))
        };
        let fix = if has_own_secrets {
            "write NAME or NAME/KEY; a Secret's name has only lower-case letters, digits, dots and hyphens"
        } else {
            "write NAME or NAME/KEY, in letters, digits, dots, hyphens and underscores"
        };
        entry.parsed(|text| valid(text).then(|| Self::Ref(text.into())), fix)
    }

    /// Returns the Kubernetes Secret that a reference means, and the key in it.
    pub fn name_and_key(reference: &str) -> (&str, &str) {
        reference.split_once('/').unwrap_or((reference, Self::DEFAULT_KEY))
    }
}

const VARIABLE_FIX: &str = "use letters, digits and underscores, not starting with a digit";

pub(super) fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// These are the `env` and `secrets` of an application or of a service.
#[derive(Clone, Default)]
pub(super) struct Environment {
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Secret>,
}

impl Environment {
    pub fn read(table: &Table<'_>, platform: &Platform) -> Self {
        let mut environment = Self::default();
        let mut seen = HashSet::new();
        for (variables, are_secret) in
            [(EnvironmentKeys::env(table), false), (EnvironmentKeys::secrets(table), true)]
        {
            let variables = variables.and_then(|entry| entry.table());
            for (name, entry) in variables.iter().flat_map(Table::entries) {
                if !is_variable(name) {
                    entry.refuse("not a valid variable name", VARIABLE_FIX);
                } else if !seen.insert(name) {
                    entry.refuse("is in both `env` and `secrets`", "keep one of the two");
                } else if matches!(name, "HOST" | "PORT") {
                    entry.notice(
                        "has no effect: Rouse sets it",
                        "for a fixed port, use local_port, or `port` in a container",
                    );
                } else if !are_secret {
                    environment.env.extend(entry.text().map(|text| (name.into(), text.into())));
                } else {
                    environment
                        .secrets
                        .extend(Secret::read(&entry, platform).map(|secret| (name.into(), secret)));
                }
            }
        }
        environment.over(&Self::of_files(table, platform))
    }

    fn of_files(table: &Table<'_>, platform: &Platform) -> Self {
        let mut environment = Self::default();
        let Some(entry) = EnvironmentKeys::env_file(table).filter(|entry| !entry.is_empty()) else {
            return environment;
        };
        if platform.capabilities().has_own_secrets {
            entry.notice(
                "its values are written into the Deployment and a ConfigMap as plain text",
                "keep passwords in a Secret, and name that in `secrets`",
            );
        }
        let files =
            if entry.raw().is_array() { entry.items().unwrap_or_default() } else { vec![entry] };
        for (name, value) in files.iter().filter_map(env_file::read).flatten() {
            // The same file often serves to run the program by hand, on a port of its own.
            if !matches!(name.as_str(), "HOST" | "PORT") {
                // The value is meant as it stands, so nothing in it may be expanded.
                environment.env.insert(name, value.replace("$(", "$$("));
            }
        }
        environment
    }

    /// A service's own value or secret hides an inherited one of either kind.
    pub fn over(self, inherited: &Self) -> Self {
        let mut merged = inherited.clone();
        merged.env.retain(|name, _| !self.secrets.contains_key(name));
        merged.secrets.retain(|name, _| !self.env.contains_key(name));
        merged.env.extend(self.env);
        merged.secrets.extend(self.secrets);
        merged
    }
}

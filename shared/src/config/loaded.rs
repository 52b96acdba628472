//! This reads the configuration from its files.

use std::path::Path;

use super::{Config, Documents, Invalid, Overrides};

/// This is a checked configuration, with what it was made from.
#[derive(Clone)]
pub struct Loaded {
    pub config: Config,
    pub documents: Documents,
    overrides: Overrides,
}

impl Loaded {
    /// A gateway that is told where workloads or pools are needs no file.
    pub fn read(path: &Path, overrides: &Overrides) -> Result<Self, Invalid> {
        let names_namespaces = ["watch-namespaces", "function-namespaces"]
            .iter()
            .any(|flag| overrides.get(flag).is_some());
        let documents = if names_namespaces && !path.exists() {
            Documents::absent(path)
        } else {
            Documents::read(path)?
        };
        Self::check(documents, overrides)
    }

    /// Reads the same files as they are now.
    pub fn read_again(&self) -> Result<Self, Invalid> {
        let path = &self.documents.main.path;
        if self.documents == Documents::absent(path) {
            return Self::read(path, &self.overrides);
        }
        // A file that was there and is not now is a mistake, not a wish for no services.
        Self::check(Documents::read(path)?, &self.overrides)
    }

    pub fn check(documents: Documents, overrides: &Overrides) -> Result<Self, Invalid> {
        let config = Config::check(&documents, overrides)?;
        Ok(Self { config, documents, overrides: overrides.clone() })
    }
}

//! This finds and reads the configuration's files.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Overrides;
use super::problem::{Findings, Invalid, Problem};
use super::reader::File;
use crate::text::{decode, read_limited};

const MAX_FILE_BYTES: u64 = 256 * 1024;
const DOCKER_MAIN_FILE: &str = "profile = \"app\"\nserver.platform = \"docker\" # absent";
const KUBERNETES_MAIN_FILE: &str = "server.platform = \"kubernetes\" # absent";

/// A document is one file's text, without a byte order mark and with LF line ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Document {
    /// The path is absolute.
    pub path: PathBuf,
    pub text: String,
}

/// These are the main file and the application files that its `apps` names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Documents {
    pub main: Document,
    pub apps: Vec<Document>,
}

/// This is an application file's path, with its text or the reason why that cannot be read.
pub(super) type AppFile = (PathBuf, Result<Document, Invalid>);

impl Document {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let bytes = read_limited(&path, MAX_FILE_BYTES).map_err(|cause| {
            let fix = "name a readable file with --config or in `apps`, or run `rouse init`";
            Problem::of_file(&path, format!("cannot read the file: {cause}"), fix)
        })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let fix = "move services into further files, and list those in `apps`";
            return Err(Problem::of_file(path, "the file is larger than 256 KiB", fix).into());
        }
        match decode(&bytes) {
            Ok(text) => Ok(Self { path, text: text.replace("\r\n", "\n") }),
            Err(readable) => {
                Err(Problem::of_file(path, "this is not Unicode text", "save the file as UTF-8")
                    .after(&readable)
                    .into())
            }
        }
    }

    /// Returns the main file that the flags imply when there is none, if they say where services are to be found.
    pub(super) fn implied_by(path: &Path, overrides: &Overrides) -> Option<Self> {
        let platform = overrides.get("platform").unwrap_or_default();
        let names_namespaces = ["watch-namespaces", "namespace-selector", "function-namespaces"]
            .iter()
            .any(|flag| overrides.get(flag).is_some());
        let text = if platform.iter().any(|name| name.eq_ignore_ascii_case("docker")) {
            DOCKER_MAIN_FILE
        } else {
            names_namespaces.then_some(KUBERNETES_MAIN_FILE)?
        };
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        Some(Self { path, text: text.into() })
    }

    pub(super) fn is_stand_in(&self) -> bool {
        [DOCKER_MAIN_FILE, KUBERNETES_MAIN_FILE].contains(&self.text.as_str())
    }

    /// Returns where the relative paths in this file start.
    pub fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// Returns the entries of `apps`, as absolute glob patterns.
    pub fn app_patterns(&self) -> Vec<PathBuf> {
        // `Config::check` reports what is wrong with the file.
        let discarded = Findings::default();
        let base = PathBuf::from(glob::Pattern::escape(&self.directory().to_string_lossy()));
        File::parse(self, &discarded)
            .and_then(|file| file.root().get("apps")?.texts())
            .unwrap_or_default()
            .iter()
            .map(|pattern| base.join(pattern).components().collect())
            .collect()
    }

    /// Reads each file that `apps` names, once. The outer error is a mistake in `apps` itself.
    pub(super) fn read_apps(&self) -> Result<Vec<AppFile>, Invalid> {
        let mut seen = HashSet::from([fs::canonicalize(&self.path).unwrap_or(self.path.clone())]);
        let mut apps = Vec::new();
        for pattern in self.app_patterns() {
            let paths = self.expand(&pattern)?;
            // A pattern may match nothing, but a file that is named outright must exist.
            if paths.is_empty() && !pattern.to_string_lossy().contains(['*', '?', '[']) {
                let message = format!("{} does not exist", pattern.display());
                let problem = self.problem_in_apps(message, "create it, or remove the entry");
                apps.push((pattern, Err(problem.into())));
            }
            for path in paths {
                if seen.insert(fs::canonicalize(&path).unwrap_or(path.clone())) {
                    apps.push((path.clone(), Document::read(&path)));
                }
            }
        }
        Ok(apps)
    }

    fn expand(&self, pattern: &Path) -> Result<Vec<PathBuf>, Invalid> {
        // Editors keep their locks and swap files under names that start with a dot.
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
        glob::glob_with(&pattern.to_string_lossy(), options)
            .map_err(|cause| {
                self.problem_in_apps(cause.msg.into(), "write a pattern such as \"apps/*.toml\"")
            })?
            .collect::<Result<_, _>>()
            .map_err(|cause| {
                self.problem_in_apps(cause.to_string(), "make the directory readable").into()
            })
    }

    fn problem_in_apps(&self, message: String, fix: &str) -> Problem {
        let before = self.text.find("\napps").map_or("", |at| &self.text[..=at]);
        Problem {
            key: Some("apps".into()),
            ..Problem::of_file(&self.path, message, fix).after(before)
        }
    }
}

impl Documents {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let main = Document::read(path)?;
        let apps = main.read_apps()?.into_iter().map(|(_, app)| app).collect::<Result<_, _>>()?;
        Ok(Self { main, apps })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Document> {
        std::iter::once(&self.main).chain(&self.apps)
    }
}

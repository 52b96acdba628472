//! This is what a release runs: a command, a source file, an image, or something of someone else's.

use std::path::PathBuf;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::external::{External, ExternalSettings};
use super::platform::{Images, Platform};
use super::pod::{self, PodSettings};
use super::reader::{Entry, Table};
use super::release::{ProgramSettings, ServiceProgramSettings, program_keys};
use super::values::{docker_name, image};
use super::workload::{Port, Workload};
use crate::function::Function;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Command(Vec<String>),
    Source(Source),
    /// The program is whatever the image starts, which only a container runtime could find out.
    #[default]
    Image,
    /// Someone else's workload runs. Without a port, its pods' first one is used.
    Workload {
        workload: Workload,
        port: Option<Port>,
    },
    /// Someone else's container runs. Without a port, one that it exposes is used.
    Container {
        name: String,
        port: Option<u16>,
    },
    /// The program is whatever the function's pool runs.
    Function(Function),
    External(External),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    pub interpreter: String,
    /// This is `None` if the file could not be read.
    pub text: Option<String>,
}

impl Program {
    /// This says why [`Program::Image`] cannot start.
    pub const NEEDS_IMAGE: &str =
        "this service needs its image, and platform = \"local\" runs no images";
    pub const NEEDS_IMAGE_FIX: &str =
        "give it a `command` or a `source` file, or set platform = \"kubernetes\" or \"docker\"";

    pub(super) fn read(table: &Table<'_>, platform: &Platform) -> Self {
        let image = table
            .get("image")
            .filter(|entry| platform.capabilities().runs_images || entry.text().is_some());
        let program = match (ProgramSettings::source(table), ProgramSettings::command(table), image) {
            (Some(source), None, None) => Source::read(&source).map(Self::Source),
            (Some(source), ..) => {
                source.error("replaces `command` and `image`", "keep either `source` or those")
            }
            (None, Some(command), _) => read_command(&command).map(Self::Command),
            (None, None, Some(image)) => {
                if !platform.capabilities().runs_images {
                    image.warn(Self::NEEDS_IMAGE, Self::NEEDS_IMAGE_FIX);
                }
                None
            }
            (None, None, None) => table.error(
                "has nothing to run",
                "add command = [\"program\", \"argument\"] or source = \"hello.py\"; on Docker or Kubernetes, an `image`, a `container` or a `workload` will do",
            ),
        };
        program.unwrap_or_default()
    }

    pub(super) fn read_workload(
        entry: &Entry<'_>,
        table: &Table<'_>,
        platform: &Platform,
    ) -> Option<Self> {
        let fix = "set it in the workload's own manifest; Rouse changes only its scale";
        refuse_program_keys(table, "workload", fix);
        let port = PodSettings::port(table).and_then(|entry| Port::read(&entry));
        if !platform.capabilities().has_workloads {
            let fix = "set platform = \"kubernetes\" in [server], or use `command` or `source`";
            return entry.error("only Kubernetes has workloads", fix);
        }
        Some(Self::Workload { workload: Workload::read(entry)?, port })
    }

    pub(super) fn read_container(
        entry: &Entry<'_>,
        table: &Table<'_>,
        platform: &Platform,
    ) -> Option<Self> {
        let fix = "set it where the container is made; Rouse only starts and stops it";
        refuse_program_keys(table, "container", fix);
        let port = PodSettings::port(table).and_then(|entry| entry.number(1..=u16::MAX));
        if !platform.capabilities().has_containers {
            let fix = "set platform = \"docker\" in [server], or use `command` or `source`";
            return entry.error("only Docker has containers by name", fix);
        }
        Some(Self::Container { name: entry.checked(docker_name)?, port })
    }

    /// Returns the service's own image, or the one that has its interpreter.
    pub(super) fn image(&self, table: &Table<'_>, images: &Images) -> Option<String> {
        let fix = "add the `image` that has the program, or use `source`";
        match self {
            Self::Source(source) => images.with(&source.interpreter).map(String::from),
            // What is wrong with the program has been reported.
            Self::Command(words) if words.is_empty() => None,
            Self::Command(words) if ProgramSettings::image(table).is_none() => {
                let Some(image) = words.first().and_then(|program| images.with(program)) else {
                    return table.error("has no image to run its command in", fix);
                };
                table.warn(format!("has no image, so it runs in {image}, without your files"), fix);
                Some(image.into())
            }
            _ => ProgramSettings::image(table)?.checked(image),
        }
    }
}

/// Refuses the keys that say what runs, since whoever owns the thing named by `owner_key` decides that.
fn refuse_program_keys(table: &Table<'_>, owner_key: &str, fix: &str) {
    static KEYS: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let keys =
            [program_keys(), ServiceProgramSettings::keys(), ExternalSettings::keys(), pod::keys()];
        keys.iter().flatten().map(|key| key.name).collect()
    });
    let decided_by_owner = KEYS.iter().filter(|key| ![owner_key, "port"].contains(key));
    for entry in decided_by_owner.filter_map(|key| table.get(key)) {
        entry.refuse(format!("cannot be combined with `{owner_key}`"), fix);
    }
}

pub(super) fn read_command(entry: &Entry<'_>) -> Option<Vec<String>> {
    let fix = "list the program and its arguments, [\"node\", \"app.js\"]; \
               for a shell, [\"sh\", \"-c\", \"...\"]";
    if entry.raw().is_str() {
        return entry.error("expected a list, found string", fix);
    }
    match entry.texts()? {
        words if words.first().is_some_and(|program| !program.is_empty()) => Some(words),
        _ => entry.error("names no program", fix),
    }
}

impl Source {
    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Reads the file as it is now.
    fn read(entry: &Entry<'_>) -> Option<Self> {
        let path = entry.path()?;
        entry.note_dependency(&path);
        let interpreter = match path.extension().and_then(|extension| extension.to_str()) {
            Some("py") => "python3",
            Some("js" | "mjs" | "cjs") => "node",
            _ => {
                let fix = "name a .py, .js, .mjs or .cjs file, or use `command`";
                return entry.error("not a Python or JavaScript file", fix);
            }
        };
        let text = crate::text::read(&path).inspect_err(|cause| {
            let message =
                format!("the service will not start: cannot read {}: {cause}", path.display());
            entry.warn(message, "correct the path, which starts at this file's directory");
        });
        Some(Self { path, interpreter: interpreter.into(), text: text.ok() })
    }
}

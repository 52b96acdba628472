//! A release: everything that decides what an instance runs. Changing any of it makes a new one.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::environment::{Environment, Secret};
use super::files::{self, MountedFile};
use super::platform::{self, Images, Kubernetes, Platform};
use super::pod::{self, Pod};
use super::reader::{Entry, Table};
use super::workload::{Port, Workload};
use crate::function::Function;

const DEFAULT_GRACE_SECONDS: u32 = 10;

/// With those of a pod, the keys that a workload's own manifest decides.
const PROGRAM_KEYS: [&str; 12] = [
    "image",
    "command",
    "source",
    "args",
    "env",
    "secrets",
    "files",
    "working_dir",
    "local_port",
    "socket_activation",
    "termination_grace_seconds",
    "restart_nonce",
];

/// This is stored in the state directory and hashed into a [`ReleaseId`]. A field added later must
/// be left out of the JSON while it has its default, or every service would be released again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub program: Program,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, Secret>,
    pub files: Vec<MountedFile>,
    /// Locally: the directory of the file that defines the service.
    pub home: PathBuf,
    pub working_dir: Option<PathBuf>,
    pub healthcheck: Option<String>,
    pub local_port: Option<u16>,
    pub termination_grace_seconds: Option<u32>,
    pub restart_nonce: Option<String>,
    /// The program speaks cleartext HTTP/2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub http2: bool,
    /// Locally: the program is handed its listening socket.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub socket_activation: bool,
    /// On Kubernetes, unless the program is a workload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Command(Vec<String>),
    Source(Source),
    /// Whatever the image starts, which only a container runtime could find out.
    #[default]
    Image,
    /// Without a port, its pods' first one.
    Workload {
        workload: Workload,
        port: Option<Port>,
    },
    /// Whatever its pool runs.
    Function(Function),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    pub interpreter: String,
    /// `None` if the file could not be read.
    pub text: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReleaseId(pub u64);

impl fmt::Display for ReleaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl Release {
    pub fn id(&self) -> ReleaseId {
        // A pod gets the text of its source, so where the gateway found that makes no difference.
        let stored = match &self.program {
            Program::Source(source) if self.pod.is_some() => {
                let source = Source { path: source.file_name().into(), ..source.clone() };
                serde_json::to_vec(&Self { program: Program::Source(source), ..self.clone() })
            }
            _ => serde_json::to_vec(self),
        };
        let digest = Sha256::digest(stored.unwrap_or_default());
        ReleaseId(digest[..6].iter().fold(0, |id, &byte| id << 8 | u64::from(byte)))
    }

    pub fn of_function(function: Function) -> Self {
        Self { program: Program::Function(function), ..Self::default() }
    }

    pub fn function(&self) -> Option<&Function> {
        match &self.program {
            Program::Function(function) => Some(function),
            _ => None,
        }
    }

    /// Between SIGTERM and SIGKILL.
    pub fn grace_seconds(&self) -> u32 {
        self.termination_grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS)
    }

    /// If someone else owns what runs.
    pub fn workload(&self) -> Option<&Workload> {
        match &self.program {
            Program::Workload { workload, .. } => Some(workload),
            _ => None,
        }
    }

    pub(super) fn read(table: &Table<'_>, inherited: &Environment, platform: &Platform) -> Self {
        let how_to_ask = Self {
            healthcheck: table.get("healthcheck").and_then(|it| {
                it.parsed(healthcheck, "use a path that starts with one slash, such as \"/readyz\"")
            }),
            http2: table.get("backend_http2").and_then(|it| it.flag()).unwrap_or(false),
            ..Self::default()
        };
        if let Some(entry) = table.get("workload") {
            let program = Program::read_workload(&entry, table, platform).unwrap_or_default();
            return Self { program, ..how_to_ask };
        }
        let Environment { env, secrets } = Environment::read(table, platform).over(inherited);
        let anywhere = Self {
            program: Program::read(table, platform),
            args: table.get("args").and_then(|it| it.texts()).unwrap_or_default(),
            env,
            secrets,
            files: (table.get("files"))
                .and_then(|it| files::read(&it.table()?, platform))
                .unwrap_or_default(),
            termination_grace_seconds: (table.get("termination_grace_seconds"))
                .and_then(|it| it.positive(3600)),
            restart_nonce: table.get("restart_nonce").and_then(|it| it.text()).map(String::from),
            ..how_to_ask
        };
        let local_port = table.get("local_port").and_then(|it| it.number(1..=u16::MAX));
        let working_dir = table.get("working_dir");
        let activation = table.get("socket_activation").filter(|it| it.flag() == Some(true));
        match platform {
            Platform::Local => {
                let working_dir = working_dir.and_then(|it| it.path());
                Self {
                    home: table.directory(),
                    working_dir,
                    local_port,
                    socket_activation: activation.is_some(),
                    ..anywhere
                }
            }
            Platform::Kubernetes(Kubernetes { images, priority_class, .. }) => {
                activation.inspect(|it| {
                    it.notice(
                        "has no effect: a pod opens its own port",
                        "it can stay, for the local platform",
                    )
                });
                let image = anywhere.program.image(table, images).unwrap_or_default();
                let working_dir = working_dir.and_then(|it| {
                    let fix = "give an absolute path in the container, such as \"/app\"";
                    it.parsed(|text| text.starts_with('/').then(|| text.into()), fix)
                });
                let pod = Pod {
                    priority_class: priority_class.clone(),
                    ..Pod::read(table, image, local_port)
                };
                Self { pod: Some(pod), working_dir, ..anywhere }
            }
        }
    }
}

fn healthcheck(path: &str) -> Option<String> {
    let plain = path.bytes().all(|byte| byte.is_ascii_graphic() && !b"#<>`\"".contains(&byte));
    (plain && path.starts_with('/') && !path.starts_with("//")).then(|| path.into())
}

impl Program {
    /// Why [`Program::Image`] cannot start.
    pub const NEEDS_IMAGE: &str =
        "this service needs its image, and platform = \"local\" runs no images";
    pub const NEEDS_IMAGE_FIX: &str =
        "give it a `command` or a `source` file, or set platform = \"kubernetes\"";

    fn read(table: &Table<'_>, platform: &Platform) -> Self {
        let image = table
            .get("image")
            .filter(|it| platform.capabilities().runs_images || it.text().is_some());
        let program = match (table.get("source"), table.get("command"), image) {
            (Some(source), None, None) => Source::read(&source).map(Self::Source),
            (Some(source), ..) => {
                source.error("replaces `command` and `image`", "keep either `source` or those")
            }
            (None, Some(command), _) => Self::read_command(&command),
            (None, None, Some(image)) => {
                if !platform.capabilities().runs_images {
                    image.warn(Self::NEEDS_IMAGE, Self::NEEDS_IMAGE_FIX);
                }
                None
            }
            (None, None, None) => table.error(
                "has nothing to run",
                "add command = [\"program\", \"argument\"] or source = \"hello.py\"; on Kubernetes, an `image` or a `workload` will do",
            ),
        };
        program.unwrap_or_default()
    }

    fn read_workload(entry: &Entry<'_>, table: &Table<'_>, platform: &Platform) -> Option<Self> {
        let keys = PROGRAM_KEYS.into_iter().chain(pod::KEYS).filter(|key| *key != "port");
        for entry in keys.filter_map(|key| table.get(key)) {
            entry.refuse(
                "cannot be combined with `workload`",
                "set it in the workload's own manifest; Rouse changes only its scale",
            );
        }
        let port = table.get("port").and_then(|it| Port::read(&it));
        if !platform.capabilities().has_workloads {
            let fix = "set platform = \"kubernetes\" in [server], or use `command` or `source`";
            return entry.error("the local platform has no workloads", fix);
        }
        Some(Self::Workload { workload: Workload::read(entry)?, port })
    }

    /// The service's own, or the one that has its interpreter.
    fn image(&self, table: &Table<'_>, images: &Images) -> Option<String> {
        let fix = "add the `image` that has the program, or use `source`";
        match self {
            Self::Source(source) => images.with(&source.interpreter).map(String::from),
            Self::Command(words) if table.get("image").is_none() => {
                let Some(image) = words.first().and_then(|program| images.with(program)) else {
                    return table.error("has no image to run its command in", fix);
                };
                table.warn(format!("has no image, so it runs in {image}, without your files"), fix);
                Some(image.into())
            }
            _ => platform::read_image(table),
        }
    }

    fn read_command(entry: &Entry<'_>) -> Option<Self> {
        let fix = "list the program and its arguments, [\"node\", \"app.js\"]; \
                   for a shell, [\"sh\", \"-c\", \"...\"]";
        if entry.raw().is_str() {
            return entry.error("expected a list, found string", fix);
        }
        match entry.texts()? {
            words if words.first().is_some_and(|it| !it.is_empty()) => Some(Self::Command(words)),
            _ => entry.error("names no program", fix),
        }
    }
}

impl Source {
    pub fn file_name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// The file as it is now.
    fn read(entry: &Entry<'_>) -> Option<Self> {
        let path = entry.path()?;
        let interpreter = match path.extension().and_then(|it| it.to_str()) {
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

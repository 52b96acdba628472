//! This reads `volumes` and `capabilities`: what a container that Rouse makes on Docker gets beyond the least.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::files::{MountedFile, mount_path};
use super::platform::Platform;
use super::reader::{Entry, Table};
use super::setting::kinds::texts_shape;
use super::setting::settings;
use super::stop_signal::StopSignal;
use super::values::docker_name;

const VOLUME_FIX: &str = "write \"NAME:/path\" for a volume or \"./directory:/path\" for a directory, \
                          and add \":ro\" if it is only to be read";

/// This is part of a [`super::Release`], and is stored with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunOptions {
    pub volumes: Vec<Volume>,
    /// These are spelled in capitals, without `CAP_`.
    pub capabilities: Vec<String>,
    /// With `None`, the image says which signal stops it.
    pub stop_signal: Option<StopSignal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub source: VolumeSource,
    pub target: PathBuf,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeSource {
    /// The application's services share the volume of this name.
    Named(String),
    /// This is a file or a directory of the engine's machine.
    Bind(PathBuf),
}

settings! {
    pub(super) struct RunKeys {}
    by_hand {
        /// On Docker, the container mounts these volumes and directories: `["data:/var/lib/data", "./site:/srv:ro"]`.
        volumes: texts_shape(),
        /// On Docker, the container has these Linux capabilities, such as `"CHOWN"`. By default it has none.
        capabilities: texts_shape(),
    }
}

impl RunOptions {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Says whether the container may keep data in a volume or a directory, which two releases had better not write at once.
    pub(super) fn has_data(&self) -> bool {
        self.volumes.iter().any(|volume| !volume.is_read_only)
    }

    /// Reads the two keys, and refuses them on a platform that could not honour them.
    pub(super) fn read(table: &Table<'_>, files: &[MountedFile], platform: &Platform) -> Self {
        let [volumes, capabilities] = [RunKeys::volumes(table), RunKeys::capabilities(table)];
        if !platform.capabilities().has_containers {
            for entry in volumes.iter().chain(&capabilities) {
                entry.refuse("is only for Docker", "set platform = \"docker\", or remove it");
            }
            return Self::default();
        }
        let mut options = Self::default();
        for entry in volumes.and_then(|entry| entry.items()).into_iter().flatten() {
            let Some(volume) = Volume::read(&entry) else { continue };
            if options.volumes.iter().any(|other| other.target == volume.target) {
                entry.refuse("another volume is mounted at the same path", "give each its own");
            }
            if files.iter().any(|file| file.mount_path.starts_with(&volume.target)) {
                let fix = "give that file a mount_path outside the volume";
                entry.refuse("one of `files` would be written into it, and stay there", fix);
            }
            options.volumes.push(volume);
        }
        let fix = "use a name from capabilities(7), such as \"CHOWN\" or \"NET_BIND_SERVICE\"";
        let listed = capabilities.and_then(|entry| entry.items()).into_iter().flatten();
        options.capabilities = listed.filter_map(|entry| entry.parsed(capability, fix)).collect();
        options
    }
}

impl Volume {
    fn read(entry: &Entry<'_>) -> Option<Self> {
        let parse = |text: &str| {
            let (source, target, is_read_only) = match text.split(':').collect::<Vec<_>>()[..] {
                [source, target] | [source, target, "rw"] => (source, target, false),
                [source, target, "ro"] => (source, target, true),
                _ => return None,
            };
            let source = if source.starts_with(['.', '/']) {
                VolumeSource::Bind(entry.directory().join(source).components().collect())
            } else {
                VolumeSource::Named(docker_name(source).ok()?)
            };
            Some(Self { source, target: mount_path(target)?, is_read_only })
        };
        entry.parsed(parse, VOLUME_FIX)
    }
}

/// The engine knows which capabilities there are, so only the spelling is checked.
fn capability(text: &str) -> Option<String> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("CAP_").unwrap_or(&name);
    let is_plain = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    (is_plain && !name.is_empty()).then(|| name.into())
}

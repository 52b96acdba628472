//! This reads `[services.NAME.files]`: small read-only files that are part of a release.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::environment::Secret;
use super::platform::Platform;
use super::reader::Table;
use super::setting::kinds::shape;
use super::setting::{Shape, settings};

const MAX_FILE_BYTES: usize = 64 * 1024;
const MAX_BYTES_OF_ALL_FILES: usize = 128 * 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountedFile {
    pub mount_path: PathBuf,
    pub content: FileContent,
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileContent {
    Text(String),
    Secret(Secret),
}

settings! {
    pub(super) struct FileKeys {}
    by_hand {
        /// The file is at this absolute path. This key is required.
        mount_path: Shape::Required(Box::new(shape(json!({ "type": "string" })))),
        /// The file has this text, of up to 64 KiB. All of a service's files may have 128 KiB.
        content: shape(json!({ "type": "string" })),
        /// The file has this secret's value instead.
        secret: shape(json!({ "type": ["string", "object"] })),
        /// The file has this mode: 292 (0o444), which is the default, or 288 (0o440).
        mode: shape(json!({ "enum": [292, 288, 0], "default": 292 })),
    }
}

pub(super) fn read(table: &Table<'_>, platform: &Platform) -> Option<Vec<MountedFile>> {
    let mut files: BTreeMap<PathBuf, MountedFile> = BTreeMap::new();
    let mut bytes = 0;
    for (_, entry) in table.entries() {
        let Some(file) = entry.table().and_then(|table| MountedFile::read(&table, platform)) else {
            continue;
        };
        if let FileContent::Text(text) = &file.content {
            bytes += text.len();
        }
        if files.insert(file.mount_path.clone(), file).is_some() {
            entry.refuse("another file has the same mount_path", "give each file its own");
        }
    }
    if bytes > MAX_BYTES_OF_ALL_FILES {
        return table
            .error("the files are larger than 128 KiB in all", "ship them with the program");
    }
    if !platform.capabilities().runs_images {
        table.notice(
            "the local platform mounts nothing, and writes these files into the state directory",
            "name each mount_path in `command`, `args` or `env`, where Rouse puts in the real path",
        );
    }
    Some(files.into_values().collect())
}

impl MountedFile {
    fn read(table: &Table<'_>, platform: &Platform) -> Option<Self> {
        let fix = "give an absolute path without `..`, such as \"/app/settings.json\"";
        let mount_path = FileKeys::mount_path(table)
            .or_else(|| table.missing("mount_path", fix))
            .and_then(|entry| entry.parsed(mount_path, fix));
        let mode = FileKeys::mode(table).and_then(|entry| match entry.positive(0o777)? {
            mode @ (0o444 | 0o440) => Some(mode),
            _ => entry.error("must be read-only", "use 292 (0o444) or 288 (0o440)"),
        });
        // A file may be empty, but empty content beside a secret only says that it has none of its own.
        let secret = FileKeys::secret(table).filter(|entry| !entry.is_empty());
        let content =
            FileKeys::content(table).filter(|entry| secret.is_none() || !entry.is_empty());
        let content = match (content, secret) {
            (Some(content), None) => content.text().and_then(|text| match text.len() {
                ..=MAX_FILE_BYTES => Some(FileContent::Text(text.into())),
                _ => content.error("is larger than 64 KiB", "ship the file with the program"),
            }),
            (None, Some(name)) if name.raw().is_str() => {
                Secret::read_ref(&name, platform).map(FileContent::Secret)
            }
            (None, Some(secret)) => Secret::read(&secret, platform).map(FileContent::Secret),
            _ => table.error("needs either `content` or `secret`", "give exactly one of them"),
        };
        table.finish();
        Some(Self { mount_path: mount_path?, content: content?, mode: mode.unwrap_or(0o444) })
    }
}

pub(super) fn mount_path(text: &str) -> Option<PathBuf> {
    let path = Path::new(text);
    let plain = path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
    (path.is_absolute() && plain && path.file_name().is_some()).then(|| path.components().collect())
}

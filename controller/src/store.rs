//! Rouse stores versioned JSON, in files that are replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;

use rouse_shared::config::{Release, ReleaseId};
use rouse_shared::state_dir::create_private;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tracing::warn;

use crate::planner::PersistedState;

/// This is the version of every stored format.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Every platform stores a service's state in this form.
#[derive(Serialize, Deserialize)]
#[serde(remote = "PersistedState")]
pub struct StateFormat {
    stopped: bool,
    good: Option<Arc<Release>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rejected: Option<(ReleaseId, String)>,
    #[serde(default)]
    gaps: Vec<f64>,
    #[serde(default)]
    quiet_since: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    takes_tls: Option<bool>,
}

/// This is a document that holds a service's state and nothing else.
#[derive(Serialize, Deserialize)]
pub struct StateDocument(#[serde(with = "StateFormat")] pub PersistedState);

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// This is enough for what describes processes, which a power cut ends anyway.
    Crash,
    PowerCut,
}

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Damaged,
    /// A later release wrote the document. Going on without it could undo a stop or lose a process.
    OfLaterRelease,
}

pub fn encode(content: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string(&Versioned { version: VERSION, content })
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Anything {}

    if serde_json::from_slice::<Versioned<Anything>>(bytes)
        .is_ok_and(|document| document.version > VERSION)
    {
        return Err(Unreadable::OfLaterRelease);
    }
    serde_json::from_slice(bytes)
        .map(|document: Versioned<T>| document.content)
        .or(Err(Unreadable::Damaged))
}

pub fn write(path: &Path, content: &impl Serialize, durability: Durability) -> io::Result<()> {
    create_private(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
    replace(path, encode(content)?.as_bytes(), durability)
}

/// Writes a document that is encoded already, into a directory that exists.
pub fn replace(path: &Path, document: &[u8], durability: Durability) -> io::Result<()> {
    let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(document)?;
    if durability == Durability::PowerCut {
        file.as_file().sync_all()?;
    }
    file.persist(path)?;
    if durability == Durability::PowerCut {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}

/// Returns `None` if there is no such file. One that is damaged is set aside, with a warning.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let failed = |cause: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot read {}: {cause}", path.display()))
    };
    let bytes = match fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        bytes => bytes.map_err(|error| failed(&error))?,
    };
    match decode(&bytes) {
        Ok(content) => Ok(Some(content)),
        Err(Unreadable::OfLaterRelease) => Err(failed(
            &"a later release of Rouse wrote it; run that release, or use another state_dir",
        )),
        Err(Unreadable::Damaged) => {
            let aside = path.with_extension("damaged");
            warn!(file = %path.display(), moved_to = %aside.display(), "a state file is damaged; going on without it");
            fs::rename(path, aside).map(|()| None)
        }
    }
}

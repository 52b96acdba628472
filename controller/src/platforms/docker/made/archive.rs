//! This puts files into a container before it starts. They go through the engine, since its machine may not be Rouse's.

use std::io;
use std::path::Path;

use bollard::Docker as Client;
use bollard::query_parameters::UploadToContainerOptions;
use bytes::Bytes;
use tar::{Builder, EntryType, Header};

use crate::platforms::docker::engine::{Engine, EngineError};

#[derive(Clone, Copy)]
pub struct Access {
    pub user: u32,
    pub group: u32,
    pub mode: u32,
}

/// Returns an archive of one file, or without `content` of one directory. The path is relative.
pub fn of(path: &Path, content: Option<&[u8]>, access: Access) -> Result<Bytes, String> {
    let pack = || -> io::Result<Vec<u8>> {
        let mut header = Header::new_gnu();
        header.set_entry_type(if content.is_some() {
            EntryType::Regular
        } else {
            EntryType::Directory
        });
        header.set_size(content.unwrap_or_default().len() as u64);
        header.set_uid(access.user.into());
        header.set_gid(access.group.into());
        header.set_mode(access.mode);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        let mut builder = Builder::new(Vec::new());
        builder.append_data(&mut header, path, content.unwrap_or_default())?;
        builder.into_inner()
    };
    pack().map(Bytes::from).map_err(|cause| format!("cannot pack {}: {cause}", path.display()))
}

pub async fn upload(
    engine: &Engine,
    container: &str,
    directory: &Path,
    tar: Bytes,
) -> Result<(), EngineError> {
    let options =
        UploadToContainerOptions { path: directory.to_string_lossy().into(), ..Default::default() };
    let upload = |client: Client| {
        let (options, body) = (options.clone(), bollard::body_full(tar.clone()));
        async move { client.upload_to_container(container, Some(options), body).await }
    };
    engine.call(upload).await
}

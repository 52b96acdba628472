//! This says what a container mounts, and gives a new volume to the container's user.
//!
//! Rouse never removes a volume that has a name. So whatever may hold data gets one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bollard::Docker as Client;
use bollard::models::{
    ContainerCreateBody, HostConfig, Mount, MountTmpfsOptions, MountType, MountVolumeOptions,
};
use rouse_shared::config::{VolumeSource, to_name};

use super::archive::{self, Access};
use super::spec::Spec;
use super::{Purpose, create, remove};
use crate::platforms::docker::engine::{Engine, unless_missing};

pub fn mounts(spec: &Spec<'_>) -> Vec<Mount> {
    let service = &spec.record.service;
    let named = |name: &str| Mount {
        typ: Some(MountType::VOLUME),
        source: Some(spec.owner.volume_name(service.app(), name)),
        volume_options: Some(MountVolumeOptions {
            labels: Some(spec.owner.labels()),
            ..Default::default()
        }),
        ..Default::default()
    };
    let scratch = || Mount {
        typ: Some(MountType::TMPFS),
        tmpfs_options: Some(MountTmpfsOptions { mode: Some(0o1777), ..Default::default() }),
        ..Default::default()
    };
    // Of two at one path, the later one wins.
    let mut mounts: BTreeMap<PathBuf, Mount> = BTreeMap::new();
    if spec.has_read_only_root() {
        mounts.insert("/tmp".into(), scratch());
        // The engine writes nothing into a read-only root, so the directories of `files` have to be volumes.
        for directory in spec.payload.files.iter().filter_map(|file| file.path.parent()) {
            mounts.insert(
                directory.into(),
                Mount { typ: Some(MountType::VOLUME), ..Default::default() },
            );
        }
    }
    for path in &spec.image.volumes {
        let name = format!("{}_{}", service.service(), to_name(path.trim_matches('/')));
        // One tenant's files must not be there for the next.
        mounts.insert(
            path.into(),
            if spec.purpose == Purpose::Pools { scratch() } else { named(&name) },
        );
    }
    for volume in &spec.release.run_options.volumes {
        let mount = match &volume.source {
            VolumeSource::Named(name) => named(name),
            VolumeSource::Bind(path) => Mount {
                typ: Some(MountType::BIND),
                source: Some(path.to_string_lossy().into()),
                ..Default::default()
            },
        };
        mounts
            .insert(volume.target.clone(), Mount { read_only: Some(volume.is_read_only), ..mount });
    }
    let with_target = |(target, mount): (PathBuf, Mount)| Mount {
        target: Some(target.to_string_lossy().into()),
        ..mount
    };
    mounts.into_iter().map(with_target).collect()
}

/// Refuses a file that cannot be put where it is to be. The service's file has been checked already, but that knew neither
/// the image nor where a `source` goes.
pub fn check_files(spec: &Spec<'_>) -> Result<(), String> {
    let listed = spec.release.run_options.volumes.iter().map(|volume| volume.target.as_path());
    let targets: Vec<&Path> = spec.image.volumes.iter().map(Path::new).chain(listed).collect();
    for file in &spec.payload.files {
        let path = file.path.display();
        if let Some(target) = targets.iter().find(|target| file.path.starts_with(target)) {
            return Err(format!(
                "the file {path} would be written into the volume at {}; keep the two apart, or mount the file \
                 through `volumes` instead",
                target.display()
            ));
        }
        if spec.has_read_only_root() && file.path.parent() == Some(Path::new("/")) {
            return Err(format!(
                "the file {path} cannot be written into a read-only root; give it a mount_path in a directory"
            ));
        }
    }
    Ok(())
}

/// Makes the named volumes that are not there yet. A new one belongs to root, so the container could not write in it.
///
/// That is mended through a container which never runs, since the real one's root may be read-only.
pub async fn prepare(engine: &Engine, spec: &Spec<'_>) -> Result<(), String> {
    let Some((user, group)) = spec.numeric_user() else { return Ok(()) };
    let mut absent = Vec::new();
    for mount in mounts(spec).into_iter().filter(|mount| mount.volume_options.is_some()) {
        let name = mount.source.as_deref().unwrap_or_default();
        let inspect = |client: Client| async move { client.inspect_volume(name).await };
        if unless_missing(engine.call(inspect).await)?.is_none() {
            absent.push(Mount { read_only: None, ..mount });
        }
    }
    if absent.is_empty() {
        return Ok(());
    }
    let helper = format!("{}-volumes", spec.record.container);
    let body = ContainerCreateBody {
        image: Some(spec.image.id.clone()),
        entrypoint: Some(vec!["never-run".into()]),
        labels: Some(spec.owner.labels_of(&spec.record.service, spec.record.instance)),
        host_config: Some(HostConfig {
            mounts: Some(absent.clone()),
            network_mode: Some("none".into()),
            ..Default::default()
        }),
        ..Default::default()
    };
    create(engine, &helper, &body).await?;
    let give = async {
        for target in absent.iter().filter_map(|mount| mount.target.as_deref()) {
            let tar = archive::of(
                Path::new(target.trim_start_matches('/')),
                None,
                Access { user, group, mode: 0o755 },
            )?;
            archive::upload(engine, &helper, Path::new("/"), tar).await?;
        }
        Ok(())
    };
    let given = give.await;
    remove(engine, &helper).await?;
    given
}

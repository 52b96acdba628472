//! This turns a release into what the engine makes a container from. It gets no privileges that its file does not name.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, PortBinding};
use bytes::Bytes;
use rouse_shared::config::{Docker, PodConfig, Program, Release};
use rouse_shared::quantity::parse_milli;

use super::archive::{self, Access};
use super::image::Image;
use super::{Network, Owner, Purpose, volumes};
use crate::platform::environment;
use crate::platform::expand::{Variables, expand};
use crate::platforms::docker::record::Record;

/// This label has the reference by which the container's image can be pulled again.
pub const DIGEST_LABEL: &str = "rouse.digest";
const SOURCE_DIRECTORY: &str = "/opt/rouse";
/// This counts threads too. It only keeps a fork bomb from taking the machine.
const MOST_PROCESSES: i64 = 4096;
/// A CPU limit is a share of this period, and at least a hundredth of it. Unlike a number of CPUs, the engine accepts
/// such a limit even if the machine has fewer.
const CPU_PERIOD_MICROS: i64 = 100_000;

/// This is what a start reads from the gateway's machine.
pub struct Payload {
    pub variables: Variables,
    pub files: Vec<PayloadFile>,
}

pub struct PayloadFile {
    pub path: PathBuf,
    content: Vec<u8>,
    mode: u32,
}

pub struct Spec<'a> {
    pub record: &'a Record,
    pub release: &'a Release,
    pub payload: &'a Payload,
    pub image: &'a Image,
    pub network: &'a Network,
    pub purpose: Purpose,
    /// A pool's instance checks its token with this key, which is in PEM.
    pub public_key: Option<String>,
    pub owner: &'a Owner,
}

impl Payload {
    /// This may block.
    pub fn gather(release: &Release, secrets_dir: &Path) -> Result<Self, String> {
        let port = release.pod.as_ref().map_or(0, |pod| pod.port);
        let address = (Ipv4Addr::UNSPECIFIED, port).into();
        let mut files = Vec::new();
        for file in &release.files {
            let content = environment::content_of(file, secrets_dir)?;
            files.push(PayloadFile { path: file.mount_path.clone(), content, mode: file.mode });
        }
        if let Program::Source(source) = &release.program {
            let text = source.text.clone().ok_or_else(|| {
                format!("cannot read {}; correct `source`", source.path.display())
            })?;
            files.push(PayloadFile {
                path: Path::new(SOURCE_DIRECTORY).join(source.file_name()),
                content: text.into(),
                mode: 0o444,
            });
        }
        Ok(Self {
            variables: environment::variables(release, address, secrets_dir, |value| value.into())?,
            files,
        })
    }
}

impl Spec<'_> {
    pub fn has_read_only_root(&self) -> bool {
        self.release.pod.as_ref().is_some_and(|pod| pod.read_only_root_filesystem)
    }

    /// Returns the container's user and group, unless only its image knows their numbers.
    pub fn numeric_user(&self) -> Option<(u32, u32)> {
        let user = self.user()?;
        let (user, group) = user.split_once(':').unwrap_or((&user, "0"));
        Some((user.parse().ok().filter(|user| *user != 0)?, group.parse().unwrap_or(0)))
    }

    pub fn body(&self) -> Result<ContainerCreateBody, String> {
        let Self { record, release, payload, .. } = self;
        let pod = release.pod.as_ref().ok_or("it has no image")?;
        let expanded = |words: &[String]| -> Result<Vec<String>, String> {
            words
                .iter()
                .map(|word| as_text("an argument", expand(word, &payload.variables)))
                .collect()
        };
        let entrypoint = match &release.program {
            Program::Command(words) => Some(expanded(words)?),
            Program::Source(source) => Some(vec![
                source.interpreter.clone(),
                format!("{SOURCE_DIRECTORY}/{}", source.file_name()),
            ]),
            _ => None,
        };
        let mut labels = self.owner.labels_of(&record.service, record.instance);
        labels.insert("rouse.release".into(), record.release.to_string());
        labels.insert(DIGEST_LABEL.into(), self.image.digest.clone().unwrap_or_default());
        Ok(ContainerCreateBody {
            image: Some(self.image.id.clone()),
            cmd: Some(expanded(&release.args)?).filter(|args| !args.is_empty()),
            env: Some(self.env()?),
            working_dir: release.working_dir.as_ref().map(|path| path.to_string_lossy().into()),
            user: self.user(),
            labels: Some(labels),
            exposed_ports: Some(vec![format!("{}/tcp", pod.port)]),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            stop_signal: release.run_options.stop_signal.map(|signal| signal.name()),
            stop_timeout: Some(record.grace_seconds.into()),
            // A program that is not written to be process 1 would ignore its stop signal. An image's own entry point may
            // insist on being that.
            host_config: Some(HostConfig {
                init: Some(entrypoint.is_some()),
                ..self.host_config(pod)
            }),
            entrypoint,
            ..Default::default()
        })
    }

    /// Returns the files as archives, each with the directory in which it is to be unpacked.
    pub fn archives(&self) -> Result<Vec<(PathBuf, Bytes)>, String> {
        let group = self.release.pod.as_ref().map_or(0, |pod| pod.fs_group);
        let pack = |PayloadFile { path, content, mode }: &PayloadFile| {
            let directory =
                path.parent().filter(|_| self.has_read_only_root()).unwrap_or(Path::new("/"));
            let name = path.strip_prefix(directory).unwrap_or(path);
            Ok((
                directory.into(),
                archive::of(name, Some(content), Access { user: 0, group, mode: *mode })?,
            ))
        };
        self.payload.files.iter().map(pack).collect()
    }

    fn user(&self) -> Option<String> {
        let of_pod = self
            .release
            .pod
            .as_ref()
            .map(|pod| format!("{}:{}", pod.run_as_user, pod.run_as_group));
        self.release.user.clone().or(of_pod)
    }

    fn env(&self) -> Result<Vec<String>, String> {
        let mut all = environment::defaults(self.public_key.as_deref());
        all.extend(self.payload.variables.clone());
        all.into_iter()
            .map(|(name, value)| Ok(format!("{name}={}", as_text(&name, value)?)))
            .collect()
    }

    fn host_config(&self, pod: &PodConfig) -> HostConfig {
        let Network { name, gateway_address, publishes_at, .. } = self.network;
        let milli =
            |quantity: &str| parse_milli(quantity).and_then(|milli| i64::try_from(milli).ok());
        let memory = milli(&pod.memory.limit).map(|milli| milli / 1000);
        let gateway = gateway_address.map_or("host-gateway".into(), |address| address.to_string());
        let published = publishes_at.map(|ip| {
            let binding = PortBinding { host_ip: Some(ip.to_string()), host_port: None };
            [(format!("{}/tcp", pod.port), Some(vec![binding]))].into()
        });
        HostConfig {
            cpu_shares: milli(&pod.cpu.request)
                .map(|milli| (milli.saturating_mul(1024) / 1000).clamp(2, 262_144)),
            cpu_period: Some(CPU_PERIOD_MICROS),
            cpu_quota: milli(&pod.cpu.limit)
                .map(|milli| milli.max(10).saturating_mul(CPU_PERIOD_MICROS / 1000)),
            memory,
            memory_swap: memory,
            pids_limit: Some(MOST_PROCESSES),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(self.release.run_options.capabilities.clone()),
            security_opt: Some(vec!["no-new-privileges".into()]),
            readonly_rootfs: Some(pod.read_only_root_filesystem),
            group_add: Some(vec![pod.fs_group.to_string()]),
            mounts: Some(volumes::mounts(self)),
            network_mode: Some(name.clone()),
            port_bindings: published,
            extra_hosts: (!self.release.links.is_empty())
                .then(|| vec![format!("{}:{gateway}", Docker::GATEWAY_NAME)]),
            ..Default::default()
        }
    }
}

/// The engine's API is JSON, and the kernel ends a value at its first zero byte.
fn as_text(what: &str, value: OsString) -> Result<String, String> {
    let text = value.into_string().ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| format!("{what} is not UTF-8 text; pass a binary secret as one of `files`"))
}

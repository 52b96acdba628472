//! This runs a pod's container as a local process.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use k8s_openapi::api::core::v1::EnvVar;
use kube::ResourceExt;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::node::Node;
use super::pod::RunningPod;
use super::volumes::{self, CREDENTIALS, real_path};

/// The process's whole group is killed on drop.
pub struct Process {
    pub child: Child,
    group: Pid,
}

pub enum StartFailure {
    /// Something that the container's variables name is missing.
    Settings(String),
    Program(String),
}

/// `HOST` is always the pod's own address, and on loopback, which pods share, so is 0.0.0.0 in
/// front of a port. A path in a volume is rewritten wherever it is a whole argument or value,
/// except that /tmp is the machine's. `IMAGE_DIGEST` stands for the image's content.
pub async fn start(
    node: &Node,
    running: &RunningPod,
    index: usize,
    start: u32,
    digest: &str,
) -> Result<Process, StartFailure> {
    let container = &running.containers()[index];
    let entry_point = node.registry.lock().unwrap().image(container).entry_point;
    let command = container
        .command
        .clone()
        .or(entry_point.map(|program| vec![program.display().to_string()]));
    let command = command.unwrap_or_default();
    let is_mounted = |path: &str| {
        container.volume_mounts.iter().flatten().any(|mount| {
            mount.mount_path != "/tmp" && Path::new(path).starts_with(&mount.mount_path)
        })
    };
    let relocate = |word: String| match word.strip_prefix("0.0.0.0:") {
        Some(port) if running.link.is_none() => format!("{}:{port}", running.ip()),
        _ if is_mounted(&word) => real_path(running, &word).display().to_string(),
        _ => word,
    };

    let mut env = BTreeMap::from([
        ("HOST".to_owned(), running.ip().to_string()),
        ("IMAGE_DIGEST".to_owned(), digest.into()),
    ]);
    if is_mounted(CREDENTIALS) {
        env.insert("KUBECONFIG".into(), relocate(format!("{CREDENTIALS}/kubeconfig")));
    }
    for variable in container.env.iter().flatten().filter(|variable| variable.name != "HOST") {
        let value = value(node, running, variable, &env).await;
        env.insert(variable.name.clone(), relocate(value.map_err(StartFailure::Settings)?));
    }
    let given = command.iter().chain(container.args.iter().flatten());
    let mut words =
        running.enter().into_iter().chain(given.map(|word| relocate(expand(word, &env))));

    fs::create_dir_all(&running.directory).unwrap();
    let log = File::create(running.log(index, start)).unwrap();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).current_dir(&running.directory).process_group(0);
    command
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"))
        .envs(&env);
    let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
    let child = child.map_err(|cause| {
        StartFailure::Program(format!("unable to start container process: exec: {cause}"))
    })?;
    Ok(Process { group: Pid::from_raw(child.id().unwrap().cast_signed()).unwrap(), child })
}

impl Process {
    pub fn id(&self) -> i32 {
        self.group.as_raw_pid()
    }

    pub fn signal(&self, signal: Signal) {
        // Fails if the group is already empty.
        let _ = kill_process_group(self.group, signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

async fn value(
    node: &Node,
    running: &RunningPod,
    variable: &EnvVar,
    env: &BTreeMap<String, String>,
) -> Result<String, String> {
    let from = variable.value_from.clone().unwrap_or_default();
    let (mut data, key) = match (from.secret_key_ref, from.config_map_key_ref, from.field_ref) {
        (Some(source), ..) => (volumes::secret(node, running, &source.name).await?, source.key),
        (_, Some(source), _) => {
            (volumes::config_map(node, running, &source.name).await?, source.key)
        }
        (.., Some(field)) => {
            let fields = [
                ("metadata.name", running.pod.name_any()),
                ("metadata.namespace", running.pod.namespace().unwrap()),
                ("status.podIP", running.ip().to_string()),
            ];
            (
                fields.into_iter().map(|(path, value)| (path.into(), value.into())).collect(),
                field.field_path,
            )
        }
        _ => return Ok(expand(variable.value.as_deref().unwrap_or_default(), env)),
    };
    data.remove(&key)
        .map(|bytes| String::from_utf8_lossy(&bytes).into())
        .ok_or(format!("couldn't find key {key}"))
}

/// Applies Kubernetes' rule: `$(NAME)` is replaced if NAME is known, and `$$` is always one `$`.
fn expand(text: &str, env: &BTreeMap<String, String>) -> String {
    let replace = |piece: &str| {
        let mut parts = piece.split("$(");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |done, part| {
            match part.split_once(')').and_then(|(name, rest)| Some((env.get(name)?, rest))) {
                Some((value, rest)) => format!("{done}{value}{rest}"),
                None => format!("{done}$({part}"),
            }
        })
    };
    text.split("$$").map(replace).collect::<Vec<_>>().join("$")
}

//! This turns a release into a running process. No shell is involved unless the user names one.

use std::env;
use std::ffi::OsString;
use std::fs::{OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rouse_shared::config::{Program, Release, Source};
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::{StateDir, create_private};
use tempfile::TempDir;

use super::account::Account;
use super::cgroup;
use super::child::{ShimChild, WaitingShim};
use super::external::{self, StopCommand};
use super::group::MARK;
use super::monitor::InstanceMonitor;
use super::output::OutputLog;
use super::port::PortReservation;
use super::record::{InstanceRecord, ReadyWhen};
use super::shim::{Identity, ProgramSpec};
use crate::planner::InstanceState;
use crate::platform::environment::{self, SecretValues};
use crate::platform::expand::expand;
use crate::platform::probe::Probe;

/// This is all that an instance inherits from Rouse's own environment, which holds other services'
/// secrets.
const INHERITED: [&str; 16] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_CTYPE",
    "TZ",
    "TMPDIR",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "LD_LIBRARY_PATH",
    "VIRTUAL_ENV",
    "PYENV_VERSION",
    "JAVA_HOME",
];

pub struct Launch {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub release: Arc<Release>,
    pub state_dir: StateDir,
    pub secrets_dir: PathBuf,
    /// A pool's instance checks its token with this key, which is in PEM.
    pub public_key: Option<String>,
    /// This release of a service has been ready before.
    pub is_proven: bool,
    /// A health check carries one of these.
    pub hosts: Vec<String>,
    /// The instance's cgroup is made below this one.
    pub parent_cgroup: Option<PathBuf>,
    pub depends_on: Vec<ServiceId>,
}

/// Only a service at an `address` has a command for its stop.
#[derive(Clone, Copy)]
enum Step {
    Start,
    Stop,
}

impl Launch {
    /// Starts the program, and may block. The error says what is missing and how to supply it.
    pub fn spawn(&self) -> Result<InstanceMonitor, String> {
        let external = self.release.external();
        let (address, port) = match external {
            Some(external) => (external::resolve(external)?, None),
            None => {
                let port = self
                    .release
                    .local_port
                    .map_or_else(PortReservation::any, PortReservation::fixed)?;
                (port.address, Some(port))
            }
        };
        let account = self.release.user.as_deref().map(Account::find).transpose()?.flatten();
        let record = InstanceRecord {
            service: self.service.clone(),
            instance: self.instance,
            release: self.release.id(),
            state: InstanceState::Starting,
            probe: Probe::of_release(&self.release, &self.hosts, address),
            grace_seconds: self.release.grace_seconds(),
            readiness: match &self.release {
                release if !release.socket_activation || release.has_healthcheck() => {
                    ReadyWhen::Probed
                }
                _ if self.is_proven => ReadyWhen::Presumed,
                _ => ReadyWhen::Accepts,
            },
            leader: None,
            stop_signal: self.release.stop_signal,
            has_shim: true,
            cgroup: self
                .parent_cgroup
                .as_ref()
                .map(|parent| parent.join(cgroup::name(self.instance))),
            files_dir: account.as_ref().map(|_| private_directory()).transpose()?,
            depends_on: self.depends_on.clone(),
            is_external: external.is_some(),
            stop_command: external.and_then(|external| external.stop_command.as_ref()).map(|_| {
                StopCommand { release: self.release.clone(), secrets_dir: self.secrets_dir.clone() }
            }),
        };
        let mut output = OutputLog::of(&self.service, &self.state_dir);
        let start = || {
            let has_program = external.is_none_or(|external| external.start_command.is_some());
            let shim = has_program.then(|| self.start_shim(Step::Start, &record)).transpose()?;
            record.save(&self.state_dir).map_err(|cause| self.unwritable(&cause))?;
            let Some(shim) = shim else { return Ok(None) };
            self.write_files(&record.files(&self.state_dir))?;
            self.run(shim, Step::Start, &record, account, &mut output).map(Some)
        };
        let child = start().inspect_err(|_: &String| record.remove(&self.state_dir))?;
        Ok(InstanceMonitor::for_launched(record, child, output, port, &self.state_dir))
    }

    pub fn of_stop_command(
        command: StopCommand,
        record: &InstanceRecord,
        state_dir: &StateDir,
    ) -> Self {
        Self {
            service: record.service.clone(),
            instance: record.instance,
            release: command.release,
            state_dir: state_dir.clone(),
            secrets_dir: command.secrets_dir,
            public_key: None,
            is_proven: true,
            hosts: Vec::new(),
            parent_cgroup: None,
            depends_on: Vec::new(),
        }
    }

    /// The command has the same variables, files and user as the one that started the instance. This may block.
    pub fn spawn_stop_command(&self, record: &InstanceRecord) -> Result<ShimChild, String> {
        let account = self.release.user.as_deref().map(Account::find).transpose()?.flatten();
        let record = InstanceRecord { cgroup: None, ..record.clone() };
        let shim = self.start_shim(Step::Stop, &record)?;
        let mut output = OutputLog::of(&self.service, &self.state_dir);
        self.run(shim, Step::Stop, &record, account, &mut output)
    }

    fn start_shim(&self, step: Step, record: &InstanceRecord) -> Result<WaitingShim, String> {
        let identity = Identity {
            state_dir: self.state_dir.clone(),
            // The identity goes into a variable, which has no room for a whole release.
            record: InstanceRecord { stop_command: None, ..record.clone() },
            is_stop_command: matches!(step, Step::Stop),
        };
        WaitingShim::start(&identity).map_err(|cause| format!("cannot start its shim: {cause}"))
    }

    fn run(
        &self,
        shim: WaitingShim,
        step: Step,
        record: &InstanceRecord,
        account: Option<Account>,
        output: &mut OutputLog,
    ) -> Result<ShimChild, String> {
        let spec = self.prepare(step, record, account, output)?;
        if let Some(cgroup) = &spec.cgroup {
            // Where none can be made, the instance goes without.
            let _ = std::fs::create_dir(cgroup);
        }
        shim.run(&spec).map_err(|cause| {
            let as_user = if spec.account.is_some() {
                ", and that `user` may reach it and its directory"
            } else {
                ""
            };
            format!(
                "cannot run {}: {cause}; if it is a script, check its #! line{as_user}",
                program_name(&self.release, step)
            )
        })
    }

    /// Works out the command and its environment.
    fn prepare(
        &self,
        step: Step,
        record: &InstanceRecord,
        account: Option<Account>,
        output: &mut OutputLog,
    ) -> Result<ProgramSpec, String> {
        let address = record.probe.address;
        let files = &record.files(&self.state_dir);
        let release = &*self.release;
        let variables = environment::variables(release, address, &self.secrets_dir, |value| {
            self.relocate(value, files)
        })?;
        output.hidden = SecretValues::of(release, &variables);

        let expanded = |word: &String| expand(&self.relocate(word, files), &variables);
        let mut words: Vec<OsString> = match &release.program {
            Program::Command(_) | Program::External(_) => {
                command(release, step).iter().map(expanded).collect()
            }
            Program::Source(source) => {
                vec![(&source.interpreter).into(), self.script(source, files)?.into()]
            }
            Program::Image
            | Program::Workload { .. }
            | Program::Container { .. }
            | Program::Function(_) => {
                return Err(format!("{}; {}", Program::NEEDS_IMAGE, Program::NEEDS_IMAGE_FIX));
            }
        };
        words.extend(release.args.iter().map(expanded));
        let directory = self.directory(files)?;
        let (name, arguments) = words.split_first().ok_or("its command is empty")?;
        let program = find_program(name, variables.get("PATH"), &directory)
            .map_err(|_| not_found(release, step))?;

        output.create().map_err(|cause| self.unwritable(&cause))?;
        if let Some(account) = &account {
            account
                .give(files)
                .map_err(|cause| format!("cannot give its files to its `user`: {cause}"))?;
        }

        // Of two with the same name, the later one wins.
        let inherited =
            INHERITED.into_iter().filter_map(|name| Some((name.into(), env::var_os(name)?)));
        let mut env: Vec<(String, OsString)> = inherited.collect();
        env.extend(account.iter().flat_map(Account::variables));
        env.extend(environment::defaults(self.public_key.as_deref()));
        env.extend(variables);
        env.push((MARK.into(), self.instance.to_string().into()));
        Ok(ProgramSpec {
            path: program.into(),
            arguments: arguments.to_vec(),
            directory: directory.into(),
            env,
            socket: release.socket_activation.then_some(address),
            account,
            cgroup: record.cgroup.clone(),
            output: self.state_dir.output(&self.service),
        })
    }

    fn directory(&self, files: &Path) -> Result<PathBuf, String> {
        let Some(directory) = &self.release.working_dir else {
            return Ok(self.release.home.clone());
        };
        let has_mounts =
            self.release.files.iter().any(|file| file.mount_path.starts_with(directory));
        match directory {
            _ if has_mounts => Ok(mounted(files, directory)),
            _ if directory.is_dir() => Ok(directory.clone()),
            _ => Err(format!("working_dir {} is not a directory; create it", directory.display())),
        }
    }

    /// Returns the file itself, so that it finds the files beside it. If that has changed since
    /// this release was made, it returns a copy of what it was.
    fn script(&self, source: &Source, files: &Path) -> Result<PathBuf, String> {
        match (rouse_shared::text::read(&source.path), &source.text) {
            (Ok(now), then) if then.as_ref().is_none_or(|then| *then == now) => {
                Ok(source.path.clone())
            }
            (Err(cause), None) => {
                Err(format!("cannot read {}: {cause}; correct `source`", source.path.display()))
            }
            (_, then) => {
                let copy = mounted(files, &source.path);
                let text = then.as_deref().unwrap_or_default();
                write_file(&copy, text.as_bytes(), 0o444)
                    .map(|()| copy)
                    .map_err(|cause| self.unwritable(&cause))
            }
        }
    }

    fn write_files(&self, files: &Path) -> Result<(), String> {
        for file in &self.release.files {
            let content = environment::content_of(file, &self.secrets_dir)?;
            write_file(&mounted(files, &file.mount_path), &content, file.mode)
                .map_err(|cause| self.unwritable(&cause))?;
        }
        Ok(())
    }

    /// Puts in the real path where a word is a `mount_path`, or ends in `=` and one.
    fn relocate(&self, word: &str, files: &Path) -> String {
        let (prefix, path) = word.split_at(word.rfind('=').map_or(0, |at| at + 1));
        if self.release.files.iter().any(|file| file.mount_path == Path::new(path)) {
            format!("{prefix}{}", mounted(files, Path::new(path)).display())
        } else {
            word.into()
        }
    }

    fn unwritable(&self, cause: &io::Error) -> String {
        format!("cannot write in {}: {cause}", self.state_dir.path().display())
    }
}

fn private_directory() -> Result<PathBuf, String> {
    let directory = tempfile::Builder::new()
        .prefix("rouse-files-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    directory
        .map(TempDir::keep)
        .map_err(|cause| format!("cannot make a directory for its files: {cause}"))
}

/// Says why a release's program would not be found if it were started now.
pub fn missing_program(release: &Release) -> Option<String> {
    let directory = release.working_dir.as_ref().unwrap_or(&release.home);
    let search = release.env.get("PATH").map(OsString::from);
    let is_missing = |step: &Step| {
        let name = program_name(release, *step);
        let is_knowable = !name.is_empty() && !name.contains("$(") && release.files.is_empty();
        is_knowable && find_program(&name.into(), search.as_ref(), directory).is_err()
    };
    [Step::Start, Step::Stop].into_iter().find(is_missing).map(|step| not_found(release, step))
}

fn find_program(
    name: &OsString,
    search: Option<&OsString>,
    directory: &Path,
) -> which::Result<PathBuf> {
    which::which_in(name, search.cloned().or_else(|| env::var_os("PATH")), directory)
}

/// Returns the name as the file spells it, because what `$(NAME)` expands to may be a secret.
fn program_name(release: &Release, step: Step) -> &str {
    match &release.program {
        Program::Source(source) => &source.interpreter,
        _ => command(release, step).first().map_or("", String::as_str),
    }
}

fn command(release: &Release, step: Step) -> &[String] {
    match (&release.program, step) {
        (Program::Command(words), Step::Start) => words,
        (Program::External(external), Step::Start) => {
            external.start_command.as_deref().unwrap_or_default()
        }
        (Program::External(external), Step::Stop) => {
            external.stop_command.as_deref().unwrap_or_default()
        }
        _ => &[],
    }
}

fn not_found(release: &Release, step: Step) -> String {
    format!(
        "the program {:?} was not found or is not executable; install it, or give its path",
        program_name(release, step)
    )
}

fn mounted(files: &Path, path: &Path) -> PathBuf {
    let is_name = |part: &std::path::Component<'_>| matches!(part, std::path::Component::Normal(_));
    files.components().chain(path.components().filter(is_name)).collect()
}

fn write_file(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if let Some(directory) = path.parent() {
        create_private(directory)?;
    }
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(content)
}

//! This gives a test a corner of the machine's Docker engine.
//!
//! No image is pulled. Each sandbox imports one that is nearly empty, and its containers mount the machine's programs.
//! All that a test or its gateway makes carries the sandbox's label, and only that is removed afterwards.

mod socket;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use rustix::process::{getegid, geteuid};
use serde_json::Value;

pub use socket::SocketProxy;

use crate::process::{PYTHON, program, skip};
use crate::wait::TIMEOUT;

/// Python's own files are under this.
static PYTHON_HOME: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new(&*PYTHON).args(["-c", "import sys; print(sys.base_prefix)"]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().into()
});

/// An engine whose networking has locked up still says its version, and every test would then wait for ever.
static ENGINE_ANSWERS: LazyLock<bool> = LazyLock::new(|| {
    let mut list = Command::new("timeout");
    list.arg(TIMEOUT.as_secs().to_string()).args(["docker", "network", "ls"]);
    list.output().unwrap().status.success()
});

pub struct Sandbox {
    /// This is also the name of the gateway's installation.
    pub name: String,
    pub image: String,
}

/// Runs a `docker` command that must succeed, and returns what it printed.
#[track_caller]
pub fn docker<Word: AsRef<str>>(words: impl IntoIterator<Item = Word>) -> String {
    let mut command = Command::new("docker");
    for word in words {
        command.arg(word.as_ref());
    }
    output_of(&mut command)
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout.trim().into()
}

#[track_caller]
pub fn inspect(container: &str) -> Value {
    serde_json::from_str::<Value>(&docker(["container", "inspect", container])).unwrap()[0].take()
}

/// Returns a word such as `running`, `paused` or `exited`.
#[track_caller]
pub fn state(container: &str) -> String {
    inspect(container)["State"]["Status"].as_str().unwrap().into()
}

/// Returns the tests' own user, as `USER:GROUP`.
pub fn own_user() -> String {
    format!("{}:{}", geteuid().as_raw(), getegid().as_raw())
}

/// Returns the path of the engine's socket.
pub fn engine_socket() -> PathBuf {
    let host = docker(["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]);
    host.strip_prefix("unix://").unwrap().into()
}

impl Sandbox {
    /// Without an engine the test fails in CI, and is skipped by name elsewhere.
    pub fn new() -> Option<Arc<Self>> {
        program("docker")?;
        if !*ENGINE_ANSWERS {
            let why = "the Docker engine does not answer `docker network ls`; start or restart it";
            assert!(std::env::var_os("CI").is_none(), "{why}");
            skip(why);
            return None;
        }
        let name = format!("test{:08x}", fastrand::u32(..));
        let sandbox = Self { image: format!("{name}/base"), name };
        sandbox.import(&sandbox.image, &[], |_| {});
        Some(Arc::new(sandbox))
    }

    pub fn label(&self) -> String {
        format!("rouse.installation={}", self.name)
    }

    /// Makes an image with these further Dockerfile instructions, after `fill` has added to its files. Returns its id.
    pub fn import(&self, image: &str, changes: &[&str], fill: impl FnOnce(&Path)) -> String {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().join("root");
        write_skeleton(&root);
        fill(&root);
        let archive = directory.path().join("root.tar");
        output_of(
            Command::new("tar")
                .args(["--owner=0", "--group=0", "-cf"])
                .arg(&archive)
                .arg("-C")
                .arg(&root)
                .arg("."),
        );
        let path = Path::new(&*PYTHON).with_file_name("");
        let usual =
            [format!("LABEL {}", self.label()), format!("ENV PATH={}:/usr/bin", path.display())];
        let mut import = Command::new("docker");
        import.arg("import");
        for change in usual.iter().map(String::as_str).chain(changes.iter().copied()) {
            import.args(["--change", change]);
        }
        output_of(import.arg(archive).arg(image))
    }

    /// Returns the mounts, in Docker's short form, that let a container run the machine's programs and write in a directory.
    /// The test application finds its process id on the machine in `/host/proc`.
    pub fn mounts(&self, writable: &Path) -> Vec<String> {
        let project = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().display().to_string();
        let beside_usr =
            [&*PYTHON_HOME, &project].into_iter().filter(|path| !path.starts_with("/usr"));
        let read_only =
            beside_usr.map(String::as_str).chain(["/usr"]).map(|path| format!("{path}:{path}:ro"));
        read_only
            .chain(["/proc:/host/proc:ro".into(), format!("{0}:{0}", writable.display())])
            .collect()
    }

    /// Makes a network unless it is there, and returns its whole name.
    pub fn network(&self, name: &str) -> String {
        let name = format!("{}-{name}", self.name);
        if docker(["network", "ls", "--quiet", "--filter", &format!("name=^{name}$")]).is_empty() {
            docker(["network", "create", "--label", &self.label(), &name]);
        }
        name
    }

    /// Removes the sandbox's networks, and returns how many the engine let go. Now and then it loses count of a
    /// network's containers, and then nobody can remove that until the engine is restarted.
    pub fn remove_networks(&self) -> usize {
        let is_removed = |id: &&String| {
            Command::new("docker").args(["network", "rm", id]).output().unwrap().status.success()
        };
        self.list("network").iter().filter(is_removed).count()
    }

    /// Returns the ids or names of the sandbox's objects of a kind, such as `container` or `volume`.
    pub fn list(&self, kind: &str) -> Vec<String> {
        let mut list = Command::new("docker");
        list.args([kind, "ls", "--quiet", "--filter", &format!("label={}", self.label())]);
        list.args(["container", "image"].contains(&kind).then_some("--all"));
        String::from_utf8_lossy(&list.output().unwrap().stdout).lines().map(String::from).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let removals = [
            ("container", "rm --force --volumes"),
            ("network", "rm"),
            ("volume", "rm"),
            ("image", "rm --force"),
        ];
        for (kind, removal) in removals {
            let objects = self.list(kind);
            if !objects.is_empty() {
                let _ = Command::new("docker")
                    .arg(kind)
                    .args(removal.split(' '))
                    .args(objects)
                    .output();
            }
        }
    }
}

/// Writes what a system has beside `/usr`.
fn write_skeleton(root: &Path) {
    for directory in ["etc", "tmp", "usr"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    fs::set_permissions(root, Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(root.join("tmp"), Permissions::from_mode(0o1777)).unwrap();
    for link in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{link}"), root.join(link)).unwrap();
    }
    let own_user = own_user();
    let users = format!(
        "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\ntester:x:{own_user}::/:/bin/sh\n"
    );
    fs::write(root.join("etc/passwd"), users).unwrap();
    fs::write(root.join("etc/group"), "root:x:0:\n").unwrap();
    fs::write(root.join("etc/nsswitch.conf"), "hosts: files dns\n").unwrap();
}

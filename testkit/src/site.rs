//! This is one installation of Rouse in a directory of its own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::cluster::{Access, Installation};
use crate::docker::{Sandbox, SocketProxy, own_user};
use crate::http::{self, Connection, Response};
use crate::process::{Running, free_address};
use crate::{App, eventually};

const PEER_SECRET: &str = "peer-secret";

pub struct Site {
    binary: PathBuf,
    directory: TempDir,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub pools_listen: SocketAddr,
    pub peer_listen: SocketAddr,
    pub fast_lane: bool,
    cluster: Option<(Arc<Installation>, Access)>,
    pub sandbox: Option<Arc<Sandbox>>,
    /// With this, Rouse reaches the Docker engine through a proxy.
    socket_proxy: Option<SocketProxy>,
}

/// This says how a command ended.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Site {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            directory: tempfile::Builder::new().prefix("rouse-").tempdir().unwrap(),
            listen: free_address(),
            metrics_listen: free_address(),
            admin_listen: free_address(),
            pools_listen: free_address(),
            peer_listen: free_address(),
            fast_lane: true,
            cluster: None,
            sandbox: None,
            socket_proxy: None,
        }
    }

    /// Has Rouse use Kubernetes, from outside and as the chart's service account.
    pub fn on(mut self, installation: Arc<Installation>) -> Self {
        let access = installation.access("rouse", self.directory.path());
        self.cluster = Some((installation, access));
        self
    }

    /// Has Rouse's commands use Kubernetes as an administrator, for an installation whose gateways are pods.
    pub fn beside(mut self, installation: Arc<Installation>) -> Self {
        let access = Access::through(installation.cluster.kubeconfig());
        self.cluster = Some((installation, access));
        self
    }

    /// Has Rouse use Docker, as the sandbox's installation.
    pub fn on_docker(mut self, sandbox: Arc<Sandbox>) -> Self {
        self.sandbox = Some(sandbox);
        self
    }

    pub fn with_socket_proxy(mut self) -> Self {
        self.socket_proxy = Some(SocketProxy::start());
        self
    }

    #[track_caller]
    pub fn socket_proxy(&self) -> &SocketProxy {
        self.socket_proxy.as_ref().unwrap()
    }

    /// Makes the site one of the several gateways that have this secret.
    pub fn with_peers(self, secret: &str) -> Self {
        self.write(PEER_SECRET, secret.repeat(32));
        self
    }

    /// Keeps the directory and the ports, with another program as `rouse`.
    pub fn set_binary(&mut self, binary: PathBuf) {
        self.binary = binary;
    }

    #[track_caller]
    pub fn installation(&self) -> &Arc<Installation> {
        &self.cluster.as_ref().unwrap().0
    }

    /// Returns the way to the API server.
    #[track_caller]
    pub fn access(&self) -> &Access {
        &self.cluster.as_ref().unwrap().1
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    /// Writes rouse.toml for an application named `test`.
    pub fn configure(&self, text: &str) {
        self.write("rouse.toml", format!("name = \"test\"\n{text}"));
    }

    pub fn app(&self, name: &str) -> App {
        App::new(name, self.path(name), self.platform_keys(&own_user()))
    }

    /// Returns the keys, as whole lines, with which a service's `command` runs the machine's programs on the site's
    /// platform. Only on Docker does it run as `user`.
    pub fn platform_keys(&self, user: &str) -> String {
        match (&self.sandbox, &self.cluster) {
            (Some(sandbox), _) => {
                format!("image = {:?}\nuser = {user:?}\n{}", sandbox.image, self.mount_keys())
            }
            (None, Some(_)) => "image = \"unused\"\n".into(),
            (None, None) => String::new(),
        }
    }

    /// Returns those of the keys that a service with a `source` needs.
    pub fn mount_keys(&self) -> String {
        let mounts = self.sandbox.as_ref().map(|sandbox| sandbox.mounts(self.directory.path()));
        mounts.map_or(String::new(), |mounts| format!("volumes = {mounts:?}\n"))
    }

    /// Returns `rouse` with these arguments, in this site's directory and on its ports.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments.split_whitespace()).current_dir(self.directory.path());
        command.env("ROUSE_LISTEN", self.listen.to_string());
        command.env("ROUSE_METRICS_LISTEN", self.metrics_listen.to_string());
        command.env("ROUSE_ADMIN_LISTEN", self.admin_listen.to_string());
        command.env("ROUSE_POOLS_LISTEN", self.pools_listen.to_string());
        command.envs((!self.fast_lane).then_some(("ROUSE_FAST_LANE", "false")));
        if self.path(PEER_SECRET).exists() {
            command.env("ROUSE_PEER_LISTEN", self.peer_listen.to_string());
            command.env("ROUSE_PEER_SECRET_FILE", PEER_SECRET);
        }
        if let Some(sandbox) = &self.sandbox {
            command.env("ROUSE_PLATFORM", "docker").env("ROUSE_DOCKER_INSTALLATION", &sandbox.name);
            command.env("ROUSE_DOCKER_PYTHON_IMAGE", &sandbox.image);
            command.envs(self.socket_proxy.as_ref().map(|proxy| ("DOCKER_HOST", proxy.host())));
        }
        if let Some((installation, access)) = &self.cluster {
            command.env("KUBECONFIG", &access.kubeconfig).env("ROUSE_PLATFORM", "kubernetes");
            let variable = if installation.has_pools {
                "SKIPPER_FUNCTION_NAMESPACES"
            } else {
                "ROUSE_WATCH_NAMESPACES"
            };
            command.env(variable, &installation.shop);
            command.envs((!installation.has_ceilings).then_some(("ROUSE_CAPACITY_MODEL", "none")));
        }
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> CommandOutput {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut command = self.command(arguments);
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let code = Running::spawn(&mut command).exit_status().code().unwrap();
        let text = |file| String::from_utf8_lossy(&fs::read(file).unwrap()).into();
        CommandOutput { code, stdout: text(stdout), stderr: text(stderr) }
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn rouse(&self, arguments: &str) -> String {
        let outcome = self.run(arguments);
        assert_eq!(outcome.code, 0, "rouse {arguments}: {outcome:#?}");
        outcome.stdout
    }

    /// Starts a command with its output going to the files `stdout` and `log`.
    pub fn spawn(&self, command: &mut Command) -> Running {
        let append =
            |name| File::options().create(true).append(true).open(self.path(name)).unwrap();
        Running::spawn(command.stdout(append("stdout")).stderr(append("log")))
    }

    #[track_caller]
    pub fn up(&self) -> Running {
        self.up_with(&mut self.command("up"))
    }

    /// Returns once the URLs have been printed.
    #[track_caller]
    pub fn up_with(&self, command: &mut Command) -> Running {
        let announcements = || self.read("stdout").matches("Rouse is up").count();
        let before = announcements();
        let mut running = self.spawn(command);
        eventually("Rouse is up", || {
            assert!(!running.has_exited(), "Rouse exited");
            announcements() > before
        });
        running
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.listen)
    }

    /// Sends a GET, and leaves reading the answer to the caller.
    pub fn begin(&self, app: &App, target: &str) -> Connection {
        let mut connection = self.connect();
        connection.send(http::head("GET", &app.host(), target, ""));
        connection
    }

    #[track_caller]
    pub fn get(&self, app: &App, target: &str) -> Response {
        self.begin(app, target).response()
    }

    #[track_caller]
    pub fn get_host(&self, host: &str) -> Response {
        self.connect().send(http::head("GET", host, "/", "")).response()
    }

    /// Sends a request without a body to the pool listener, and leaves reading the answer to the caller.
    pub fn call(&self, function: &Value, method: &str, target: &str) -> Connection {
        let mut connection = Connection::open(self.pools_listen);
        connection.send(http::head(
            method,
            "caller.test",
            target,
            &format!("X-Skipper-Function: {function}\r\n"),
        ));
        connection
    }

    /// Returns an answer of the admin API, or null while that does not answer.
    pub fn api(&self, path: &str) -> Value {
        let response = http::get(self.admin_listen, &format!("/api/v1/{path}"));
        response
            .filter(|response| response.status == 200)
            .map_or(Value::Null, |response| response.json())
    }

    /// Returns the status of a service of `test`, or of `APP/SERVICE`.
    pub fn status(&self, name: &str) -> Value {
        let app = if name.contains('/') { "" } else { "test/" };
        self.api(&format!("services/{app}{name}"))
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || self.status(name)["state"] == state);
    }

    /// The controller writes its log on a thread of its own, so a line may come after what it tells of.
    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), || self.read("log").contains(text));
    }

    /// Takes a new service through its proof, and puts it to sleep.
    #[track_caller]
    pub fn put_to_sleep(&self, name: &str) {
        eventually(&format!("{name} is proven"), || self.status(name)["release"].is_string());
        self.rouse(&format!("sleep {name}"));
    }

    /// Returns the sum of the proxy's or the controller's series that start with `name` and contain
    /// each of `labels`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let pages =
            [self.metrics_listen, self.admin_listen].map(|address| http::get(address, "/metrics"));
        let text: String = pages.iter().flatten().map(Response::text).collect();
        let series = text.lines().filter(|line| {
            line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' ']))
                && labels.iter().all(|label| line.contains(&format!("\"{label}\"")))
        });
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Returns how often a service of `test` has been woken.
    pub fn wakes(&self, name: &str) -> f64 {
        self.metric("rouse_wakes_total", &[&format!("test/{name}")])
    }

    pub fn is_owner(&self) -> bool {
        self.metric("rouse_owner", &[]) == 1.0
    }

    /// Returns how many of a service's instances are in `state`.
    pub fn instances(&self, name: &str, state: &str) -> usize {
        self.status(name)["instances"]
            .as_array()
            .map_or(0, |all| all.iter().filter(|instance| instance["state"] == state).count())
    }

    #[track_caller]
    pub fn await_ready(&self, name: &str, count: usize) {
        eventually(&format!("{name} has {count} ready"), || self.instances(name, "ready") == count);
    }

    /// The status is the controller's, and the proxy learns of a ready instance a moment later. This asks the
    /// proxy with a request that wakes nothing, so the service needs a monitor rule for `path`.
    #[track_caller]
    pub fn await_forwarding(&self, app: &App, path: &str) {
        eventually(&format!("the proxy forwards to {}", app.name), || {
            self.get(app, path).header("x-rouse-reason").is_none()
        });
    }

    /// Waits likewise until the proxy has learnt that no instance serves. One that it still forwards to may never
    /// answer, so each request is soon given up for another.
    #[track_caller]
    pub fn await_not_forwarding(&self, app: &App, path: &str) {
        eventually(&format!("the proxy no longer forwards to {}", app.name), || {
            let mut monitor = self.begin(app, path);
            monitor.socket().set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            monitor.try_response().is_ok_and(|answer| answer.header("x-rouse-reason").is_some())
        });
    }

    #[track_caller]
    pub fn await_held(&self, count: u32) {
        eventually(&format!("{count} requests are held"), || {
            self.metric("rouse_requests_held", &[]) == f64::from(count)
        });
    }

    #[track_caller]
    pub fn await_no_requests(&self) {
        self.await_held(0);
        eventually("no request is in flight", || {
            self.metric("rouse_requests_in_flight", &[]) == 0.0
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // A test may have killed the controller. One that is stopped without a proxy ends them all.
        if fs::read_dir(self.path(".rouse/instances"))
            .is_ok_and(|mut records| records.next().is_some())
        {
            self.configure("");
            let mut sweeper = self.spawn(&mut self.command("controller"));
            while !sweeper.has_exited() && self.api("status").is_null() {}
        }
        if std::thread::panicking() {
            let log = self.read("log");
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "The end of Rouse's log:\n{}",
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        }
    }
}

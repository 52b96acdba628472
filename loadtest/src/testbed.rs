//! This starts Rouse and its peers, each on the same one core, in front of one backend on the other.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use anyhow::{Result, ensure};
use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{Running, free_address};
use rouse_testkit::{Site, eventually};

use crate::load::LoadResult;
use crate::machine;
use crate::peers::{self, BACKEND_CONF, HOST, Peer};

pub const SMALL_BODY: &str = "Hello from the backend.\n";
pub const ASSET_BYTES: usize = 2048;
pub const LARGE_BYTES: usize = 1 << 20;
pub const NGINX_BACKEND: &str = "nginx -p . -e stderr -c backend.conf";
pub const CERTIFICATE: &str = "site.pem";

pub struct Testbed {
    /// These are Rouse, and then its peers.
    pub contenders: Vec<Contender>,
    pub backend: SocketAddr,
    pub site: Site,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    pub backend: Backend,
    pub front: Front,
    /// Proxies, backend and load all run on both cores, instead of having one each.
    pub shares_cores: bool,
    /// Rouse has `defer_accept`. nginx and HAProxy always have their settings for that.
    pub defers_accept: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Nginx,
    /// This is the program in [`crate::streams`].
    Streams,
    /// This is the program in [`crate::grpc`].
    Grpc,
}

/// This says what Rouse speaks to its clients.
#[derive(Clone, Copy, PartialEq)]
pub enum Front {
    Plain,
    Tls,
    /// The backend's bytes pass through unread.
    Tcp,
}

/// A contender is a proxy that is running.
pub struct Contender {
    pub name: &'static str,
    pub version: String,
    pub addresses: Addresses,
    pub pids: Vec<i32>,
    pub _running: Running,
}

#[derive(Clone, Copy)]
pub struct Addresses {
    pub plain: SocketAddr,
    /// This takes HTTP/2 in cleartext.
    pub http2: SocketAddr,
    pub tls: SocketAddr,
}

/// A round is one spell of load, and what a proxy spent on it.
pub struct Round {
    pub load: LoadResult,
    pub cpu_seconds: f64,
    /// The core of the generator and the backend had nothing to do for this long.
    pub spare_seconds: f64,
}

impl Setup {
    pub const fn plain(backend: Backend) -> Self {
        Self { backend, front: Front::Plain, shares_cores: false, defers_accept: false }
    }

    /// Returns the proxies' cores, and those of the backend.
    fn cores(self) -> Result<[Vec<usize>; 2]> {
        let both = machine::two_cores()?;
        Ok(both.map(|own| if self.shares_cores { both.into() } else { vec![own] }))
    }
}

impl Testbed {
    /// `more` is further tables of Rouse's file.
    pub fn with_rouse_alone(serverless: &str, more: &str) -> Result<Self> {
        Self::start(Setup::plain(Backend::Nginx), serverless, more)
    }

    pub fn with_peers(setup: Setup, peers: &[Peer]) -> Result<Self> {
        let mut testbed = Self::start(setup, "min_replicas = 1", "")?;
        for peer in peers {
            testbed.add(peer, setup, 1)?;
        }
        Ok(testbed)
    }

    pub fn add(&mut self, peer: &Peer, setup: Setup, threads: usize) -> Result<()> {
        let start = || peer.start(&self.site, self.backend, threads);
        let peer = machine::on_cores(&setup.cores()?[0], start)??;
        peer.await_forwarding(setup.backend);
        self.contenders.push(peer);
        Ok(())
    }

    pub fn start(setup: Setup, serverless: &str, more: &str) -> Result<Self> {
        let [proxy_cores, backend_cores] = setup.cores()?;
        let site = crate::site()?;
        write_certificate(&site)?;
        // Rouse starts the backend, as it would any service, and the peers use that same process.
        let backend = write_backend(&site)?;
        let this_program = std::env::current_exe()?;
        let program = match setup.backend {
            Backend::Nginx => NGINX_BACKEND.into(),
            Backend::Streams => format!("'{}' --streams {backend}", this_program.display()),
            Backend::Grpc => format!("'{}' --grpc {backend}", this_program.display()),
        };
        let plain = if setup.front == Front::Plain { site.listen } else { free_address() };
        let front_keys = match setup.front {
            Front::Plain => String::new(),
            Front::Tls => tls_table(plain),
            Front::Tcp => format!("protocol = \"tcp\"\nlisten = \"{plain}\""),
        };
        site.configure(&format!(
            r#"[services.api]
            command = ["sh", "-c", "while [ -e hold ]; do sleep 0.1; done; exec taskset -c {cores} {program}"]
            local_port = {port}
            {http2_key}
            serverless = {{ max_concurrency = 5000, upstream_idle_seconds = 60, {serverless} }}
            {front_keys}
            [limits]
            max_requests = 20000
            {more}"#,
            cores = Vec::from_iter(backend_cores.iter().map(usize::to_string)).join(","),
            port = backend.port(),
            http2_key = if setup.backend == Backend::Grpc { "backend_http2 = true" } else { "" },
        ));
        let mut command = site.command("up");
        command.envs(setup.defers_accept.then_some(("ROUSE_DEFER_ACCEPT", "true")));
        let up = machine::on_cores(&proxy_cores, || site.up_with(&mut command))?;
        let rouse = Contender {
            name: "Rouse",
            version: String::new(),
            addresses: Addresses { plain, http2: plain, tls: site.listen },
            pids: machine::proxy_and_controller(&up)?,
            _running: up,
        };
        site.await_ready("api", 1);
        rouse.await_forwarding(setup.backend);
        Ok(Self { contenders: vec![rouse], backend, site })
    }
}

impl Contender {
    fn await_forwarding(&self, backend: Backend) {
        let Addresses { plain, http2, .. } = self.addresses;
        eventually(&format!("{} forwards", self.name), || match backend {
            Backend::Grpc => crate::load::grpc::run(http2, HOST, 1, 0.01)
                .is_ok_and(|result| result.requests > 0.0),
            _ => Connection::try_open(plain)
                .and_then(|mut client| client.send(get("/", "")).try_response())
                .is_ok_and(|response| response.text() == SMALL_BODY),
        });
    }
}

impl Round {
    /// Measures what `pids` spend while `load` runs on the other core.
    pub fn of(pids: &[i32], load: impl FnOnce() -> Result<LoadResult>) -> Result<Self> {
        machine::on_core(machine::two_cores()?[1], || Self::on_any_core(pids, load))?
    }

    pub fn on_any_core(pids: &[i32], load: impl FnOnce() -> Result<LoadResult>) -> Result<Self> {
        let load_core = machine::two_cores()?[1];
        let spent = machine::cpu_time(pids)?;
        let spare = machine::idle_time(load_core)?;
        Ok(Self {
            load: load()?,
            cpu_seconds: machine::cpu_time(pids)?.saturating_sub(spent).as_secs_f64(),
            spare_seconds: machine::idle_time(load_core)?.saturating_sub(spare).as_secs_f64(),
        })
    }

    pub fn cpu_micros(&self) -> f64 {
        self.cpu_seconds * 1e6 / self.load.requests
    }
}

/// Starts nginx by itself, on the core that the load has.
pub fn start_backend() -> Result<(SocketAddr, Running, Site)> {
    let site = crate::site()?;
    let backend = write_backend(&site)?;
    let mut nginx = Command::new("nginx");
    nginx.args(NGINX_BACKEND.split(' ').skip(1)).current_dir(site.path(""));
    let running = machine::on_core(machine::two_cores()?[1], || site.spawn(&mut nginx))?;
    eventually("the backend answers", || rouse_testkit::http::get(backend, "/").is_some());
    Ok((backend, running, site))
}

/// Writes backend.conf for nginx, and returns where that will listen.
pub fn write_backend(site: &Site) -> Result<SocketAddr> {
    let backend = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    site.write("backend.conf", peers::fill(BACKEND_CONF, backend));
    site.write("large", vec![b'x'; LARGE_BYTES]);
    Ok(backend)
}

/// HAProxy looks for a certificate's key in the file that has `.key` added to its name.
pub fn write_certificate(site: &Site) -> Result<()> {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={HOST} -addext subjectAltName=DNS:{HOST} \
         -addext basicConstraints=CA:FALSE -out {CERTIFICATE} -keyout {CERTIFICATE}.key"
    );
    let mut openssl = Command::new("openssl");
    let output = openssl.args(arguments.split(' ')).current_dir(site.path("")).output()?;
    ensure!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Returns the table that gives Rouse's listener TLS, and has it answer at `plain` too.
pub fn tls_table(plain: SocketAddr) -> String {
    format!(
        "[tls]\ncertificate_file = \"{CERTIFICATE}\"\nkey_file = \"{CERTIFICATE}.key\"\nplain_listen = \"{plain}\"\n"
    )
}

pub fn get(target: &str, headers: &str) -> String {
    head("GET", HOST, target, headers)
}

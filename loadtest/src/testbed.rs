//! Rouse and its peers, each on the same one core, in front of one backend on the other.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use anyhow::Result;
use rouse_testkit::http::{Connection, head};
use rouse_testkit::process::{Running, free_address};
use rouse_testkit::{Site, eventually};

use crate::load::LoadResult;
use crate::machine;
use crate::peers::{self, BACKEND_CONF, HOST, PEERS, Peer, TCP_PEERS};

pub const SMALL_BODY: &str = "Hello from the backend.\n";
pub const LARGE_BYTES: usize = 1 << 20;

pub struct Testbed {
    /// These are Rouse, and then its peers.
    pub contenders: Vec<Contender>,
    pub backend: SocketAddr,
    pub site: Site,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Nginx,
    /// This is the program in [`crate::streams`].
    Streams,
}

/// A contender is a proxy that is running.
pub struct Contender {
    pub name: String,
    pub address: SocketAddr,
    pub http2_address: SocketAddr,
    pub pids: Vec<i32>,
    pub _running: Running,
}

/// A round is one spell of load, and what a proxy spent on it.
pub struct Round {
    pub load: LoadResult,
    pub cpu_seconds: f64,
}

impl Testbed {
    /// `more` is further tables of Rouse's file.
    pub fn with_rouse_alone(serverless: &str, more: &str) -> Result<Self> {
        Self::start(Backend::Nginx, None, serverless, more)
    }

    /// With a `tcp_port`, Rouse passes the backend's bytes through that without reading them.
    fn start(
        kind: Backend,
        tcp_port: Option<SocketAddr>,
        serverless: &str,
        more: &str,
    ) -> Result<Self> {
        let [proxy_core, load_core] = machine::two_cores()?;
        let site = crate::site()?;
        // Rouse starts the backend, as it would any service, and the peers use that same process.
        let backend = write_backend(&site)?;
        let program = match kind {
            Backend::Nginx => "nginx -p . -e stderr -c backend.conf".into(),
            Backend::Streams => {
                format!("'{}' --streams {backend}", std::env::current_exe()?.display())
            }
        };
        let port_keys = tcp_port
            .map(|port| format!("protocol = \"tcp\"\nlisten = \"{port}\""))
            .unwrap_or_default();
        site.configure(&format!(
            r#"[services.api]
            command = ["sh", "-c", "while [ -e hold ]; do sleep 0.1; done; exec taskset -c {load_core} {program}"]
            local_port = {}
            {port_keys}
            serverless = {{ max_concurrency = 5000, upstream_idle_seconds = 60, {serverless} }}
            [limits]
            max_requests = 20000
            {more}"#,
            backend.port()
        ));
        let up = machine::on_core(proxy_core, || site.up())?;
        let pids = machine::proxy_and_controller(&up)?;
        let rouse = Contender {
            name: "Rouse".into(),
            address: tcp_port.unwrap_or(site.listen),
            http2_address: site.listen,
            pids,
            _running: up,
        };
        rouse.await_forwarding();
        Ok(Self { contenders: vec![rouse], backend, site })
    }

    /// Starts Rouse with the first `count` of [`PEERS`].
    pub fn with_peers(backend: Backend, count: usize) -> Result<Self> {
        Self::start(backend, None, "min_replicas = 1", "")?.beside(&PEERS[..count])
    }

    /// Starts Rouse and HAProxy, both as TCP proxies.
    pub fn for_tcp() -> Result<Self> {
        Self::start(Backend::Nginx, Some(free_address()), "min_replicas = 1", "")?
            .beside(&TCP_PEERS)
    }

    fn beside(mut self, peers: &[Peer]) -> Result<Self> {
        for peer in peers {
            let peer = peer.start(&self.site, self.backend, machine::two_cores()?[0])?;
            peer.await_forwarding();
            self.contenders.push(peer);
        }
        Ok(self)
    }
}

impl Contender {
    fn await_forwarding(&self) {
        eventually(&format!("{} forwards", self.name), || {
            Connection::try_open(self.address)
                .and_then(|mut client| client.send(get("/", "")).try_response())
                .is_ok_and(|response| response.text() == SMALL_BODY)
        });
    }
}

impl Round {
    /// Measures what `pids` spend while `load` runs on the other core.
    pub fn of(pids: &[i32], load: impl FnOnce() -> Result<LoadResult>) -> Result<Self> {
        let before = machine::cpu_time(pids)?;
        let load = machine::on_core(machine::two_cores()?[1], load)??;
        Ok(Self {
            load,
            cpu_seconds: machine::cpu_time(pids)?.saturating_sub(before).as_secs_f64(),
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
    nginx.args(["-p", ".", "-e", "stderr", "-c", "backend.conf"]).current_dir(site.path(""));
    let running = machine::on_core(machine::two_cores()?[1], || site.spawn(&mut nginx))?;
    eventually("the backend answers", || rouse_testkit::http::get(backend, "/").is_some());
    Ok((backend, running, site))
}

/// Writes backend.conf for nginx, and returns where that will listen.
pub fn write_backend(site: &Site) -> Result<SocketAddr> {
    let backend = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    site.write("backend.conf", peers::fill(BACKEND_CONF, [site.listen; 2], backend));
    site.write("large", vec![b'x'; LARGE_BYTES]);
    Ok(backend)
}

pub fn get(target: &str, headers: &str) -> String {
    head("GET", HOST, target, headers)
}

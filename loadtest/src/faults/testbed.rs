//! These are the gateways of a fault run, and the programs behind them.

use std::net::SocketAddr;

use rouse_testkit::cluster::Installation;
use rouse_testkit::process::Running;
use rouse_testkit::{App, Site, eventually};
use serde_json::{Value, json};

use super::injection::InjectedFault;
use super::{CheckReport, Plan, Platform};

pub const SLOTS: u32 = 2;
pub const POOL_SIZE: u32 = 3;
pub const STARTUP_TIMEOUT: f64 = 40.0;
pub const REQUEST_TIMEOUT: f64 = 10.0;
pub const POOL: &str = "pool";
const SERVICES: usize = 6;
const TENANTS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Service(String),
    /// A tenant has the header that names its function.
    Tenant {
        name: String,
        is_oneshot: bool,
        header: String,
    },
}

pub struct Gateway {
    pub up: Running,
    pub site: Site,
}

pub struct Testbed {
    pub gateways: Vec<Gateway>,
    pub targets: Vec<Target>,
    /// These are the services' applications, and then the pool's.
    pub apps: Vec<App>,
    /// A service gets a new release when its number changes.
    versions: [u32; SERVICES],
    /// The gateway fills the pool itself, and its instances end with it.
    pub is_one_machine: bool,
}

impl Testbed {
    pub fn start(plan: &Plan<'_>) -> Self {
        let values = json!({ "pools": { "enabled": true, "keySecret": "key" } });
        let site = || Site::new(plan.binary);
        let (sites, installation) = match &plan.platform {
            Platform::Local => (vec![site()], None),
            Platform::Docker(sandbox) => {
                (vec![site().on_docker(sandbox.clone()).with_socket_proxy()], None)
            }
            Platform::Kubernetes(cluster) => {
                let installation = Installation::new(cluster.clone(), values);
                (
                    [(); 2].map(|()| site().on(installation.clone()).with_peers("s")).into(),
                    Some(installation),
                )
            }
        };
        let names = (0..SERVICES).map(|number| format!("s{number}"));
        let apps: Vec<App> =
            names.clone().chain([POOL.into()]).map(|name| sites[0].app(&name)).collect();
        sites[0].rouse("keygen");
        for site in &sites[1..] {
            site.write("key.pem", sites[0].read("key.pem"));
        }
        if let Some(installation) = &installation {
            installation.cluster.apply(&apps[SERVICES].pool(
                &installation.shop,
                POOL_SIZE,
                POOL_SIZE,
                "1",
            ));
        }

        let namespace = installation.as_ref().map_or("default", |installation| &installation.shop);
        let tenant = |number| {
            let name = format!("t{number}");
            let is_oneshot = number == TENANTS;
            let header = json!({ "namespace": namespace, "deployment": POOL, "tenant": name, "oneshot": is_oneshot, "scale": { "max_instances": 2 } });
            Target::Tenant { name, is_oneshot, header: header.to_string() }
        };
        let targets = names.map(Target::Service).chain((0..=TENANTS).map(tenant)).collect();
        let mut testbed = Self {
            gateways: Vec::new(),
            targets,
            apps,
            versions: [0; SERVICES],
            is_one_machine: installation.is_none(),
        };
        for site in sites {
            site.configure(&testbed.configuration());
            testbed.gateways.push(Gateway { up: site.up(), site });
        }
        testbed
    }

    fn configuration(&self) -> String {
        let policy = format!(
            "idle_seconds = 1\nmax_replicas = 2\nmax_concurrency = {SLOTS}\nqueue_depth = 32\nstable_window_seconds = 1\n\
             startup_timeout_seconds = {STARTUP_TIMEOUT}\nrequest_timeout_seconds = {REQUEST_TIMEOUT}"
        );
        let services =
            self.apps.iter().zip(self.versions).map(|(app, version)| {
                app.service(&format!("env = {{ V = \"{version}\" }}"), &policy)
            });
        let local_pool = format!(
            "[pools.local.{POOL}]\ncommand = {:?}\n{}size = {POOL_SIZE}",
            self.apps[SERVICES].command(),
            self.apps[SERVICES].platform_keys
        );
        format!(
            "[limits]\nmax_requests = 1000\nmax_starts = 4\n{}\
             [pools]\npaseto_private_key_file = \"key.pem\"\nheartbeat_timeout = \"1s\"\nhpa_downscale_stabilization = \"1s\"\n{}",
            services.collect::<String>(),
            if self.is_one_machine { &local_pool } else { "" },
        )
    }

    /// Gives one service a new release, in every gateway's file.
    pub fn change_service(&mut self, index: usize) {
        self.versions[index % SERVICES] += 1;
        for gateway in &self.gateways {
            gateway.site.configure(&self.configuration());
        }
    }

    /// Returns each gateway's listeners for services and for pools.
    pub fn addresses(&self) -> Vec<[SocketAddr; 2]> {
        self.gateways
            .iter()
            .map(|gateway| [gateway.site.listen, gateway.site.pools_listen])
            .collect()
    }

    pub fn owner(&self) -> usize {
        let find = || self.gateways.iter().position(|gateway| gateway.site.is_owner());
        eventually("there is an owner", || find().is_some());
        find().unwrap_or_default()
    }

    /// One fault is over before the next begins.
    pub fn await_recovery(&self) {
        eventually("there is one owner, and every gateway has its link", || {
            let sites = || self.gateways.iter().map(|gateway| &gateway.site);
            sites().filter(|site| site.is_owner()).count() == 1
                && sites().all(|site| {
                    site.metric("rouse_link_up", &[]) == 1.0 && site.api("status").is_object()
                })
        });
    }

    pub fn journals(&self) -> Vec<(String, Vec<Value>)> {
        self.apps.iter().map(|app| (app.name.clone(), app.journal())).collect()
    }

    /// Keeps the logs in a directory that outlives the run.
    pub fn keep_logs(&self, injected_faults: &[InjectedFault], report: &mut CheckReport) {
        let directory =
            std::env::temp_dir().join(format!("rouse-faults-{:08x}", fastrand::u32(..)));
        let gateways = self
            .gateways
            .iter()
            .enumerate()
            .map(|(index, gateway)| (format!("gateway{index}"), gateway.site.read("log")));
        let programs = self
            .journals()
            .into_iter()
            .map(|(name, lines)| (name, lines.iter().map(|line| format!("{line}\n")).collect()));
        let faults = (
            "faults".into(),
            injected_faults.iter().map(|injected| format!("{injected:?}\n")).collect(),
        );
        let mut files = gateways.chain(programs).chain([faults]);
        if std::fs::create_dir(&directory)
            .and_then(|()| {
                files.try_for_each(|(name, text)| std::fs::write(directory.join(name), text))
            })
            .is_ok()
        {
            report.notes.push(format!("the logs are in {}", directory.display()));
        }
    }
}

impl Target {
    /// Returns the name of the journal that the target's instances write.
    pub fn program(&self) -> &str {
        match self {
            Self::Service(name) => name,
            Self::Tenant { .. } => POOL,
        }
    }

    pub fn name(&self) -> &str {
        let (Self::Service(name) | Self::Tenant { name, .. }) = self;
        name
    }
}

//! This is one simulated installation, from its seed to its end.

use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use rouse_controller::driver::{Driver, DriverHandle, DriverInput};
use rouse_shared::config::{Config, Document, Documents, Overrides};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep};

use crate::gateway::Gateway;
use crate::lease::LeaseRecord;
use crate::program::Machine;

/// This is virtual time, so it only decides when a failure is reported.
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Installation {
    pub machine: Arc<Machine>,
    pub lease: LeaseRecord,
    pub gateways: Vec<Arc<Gateway>>,
    config: Mutex<Config>,
    /// These drivers are told of each new configuration.
    drivers: Mutex<Vec<DriverHandle>>,
}

/// Runs a simulation on this thread. The same seed gives the same run.
pub fn simulate<T>(seed: u64, simulation: impl AsyncFnOnce() -> T) -> T {
    static CLOCK: Once = Once::new();
    CLOCK.call_once(rouse_proxy::headless::start_clock);
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    LocalSet::new().block_on(&runtime, simulation())
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)))
            .await;
    }
}

impl Installation {
    /// `settings` is the file of an application named `test`. This returns once every gateway serves.
    pub async fn start(gateways: usize, settings: &str) -> Arc<Self> {
        let installation = Arc::new_cyclic(|installation| Self {
            machine: Machine::new(),
            lease: LeaseRecord::default(),
            gateways: (0..gateways)
                .map(|number| Gateway::new(number, installation.clone()))
                .collect(),
            config: Mutex::new(check(settings)),
            drivers: Mutex::default(),
        });
        for gateway in &installation.gateways {
            gateway.revive().await;
        }
        eventually("every gateway serves", async || installation.is_whole()).await;
        installation
    }

    pub fn config(&self) -> Config {
        self.config.lock().clone()
    }

    pub fn follow_config(&self, driver: DriverHandle) -> Config {
        self.drivers.lock().push(driver);
        self.config()
    }

    pub fn reload(&self, settings: &str) {
        let config = check(settings);
        for driver in self.drivers.lock().iter() {
            driver.send(DriverInput::Reloaded(Box::new(config.clone())));
        }
        *self.config.lock() = config;
    }

    pub fn owner(&self) -> Option<&Arc<Gateway>> {
        let (holder, _) = (*self.lease.lock())?;
        Some(&self.gateways[holder]).filter(|gateway| gateway.is_owner())
    }

    /// Says whether there is an owner, and every proxy is linked to it.
    pub fn is_whole(&self) -> bool {
        let is_linked = |gateway: &Arc<Gateway>| {
            gateway.proxy().is_some_and(|running| {
                running.proxy.is_linked() && running.proxy.silence() < Duration::from_secs(2)
            })
        };
        self.owner().is_some() && self.gateways.iter().all(is_linked)
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> T {
        let owner = self.owner().and_then(|gateway| gateway.controller()).unwrap();
        owner.links.driver.ask(question).await.unwrap()
    }
}

/// The budget is given, so that it does not depend on the machine that runs the simulation.
fn check(settings: &str) -> Config {
    let text =
        format!("name = \"test\"\ncapacity = {{ cpu = 100, memory = \"100Gi\" }}\n{settings}");
    let main = Document { path: "/rouse.toml".into(), text };
    Config::check(&Documents { main, apps: Vec::new() }, &Overrides::default()).unwrap()
}

//! The tasks of the Docker platform have this in common.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rouse_shared::config::{Config, Service};
use rouse_shared::name::{InstanceId, ServiceId};
use rouse_shared::state_dir::StateDir;
use tokio::sync::{Notify, OnceCell, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::activity::Activity;
use super::changes::Changes;
use super::container::Container;
use super::durable::DurableState;
use super::engine::Engine;
use super::labels::Catalog;
use super::location::GatewayLocation;
use super::made::{Networks, Owner};
use crate::platform::Inbox;
use crate::platform::budget::Budget;
use crate::platform::usage::UsageGauge;
use crate::pools::Assigner;
use crate::task::BlockingQueue;
use crate::warnings::Warnings;

pub struct Shared {
    /// Calls through this wait while the engine is away. Those through the next fail instead.
    pub engine: Engine,
    pub impatient_engine: Engine,
    pub location: Arc<GatewayLocation>,
    pub owner: Owner,
    pub networks: Networks,
    pub changes: Changes,
    pub durable: DurableState,
    pub state_dir: StateDir,
    pub secrets_dir: PathBuf,
    pub inbox: Inbox,
    pub warnings: Warnings,
    pub budget: Budget,
    pub assigner: Option<Assigner>,
    pub registry: Mutex<Registry>,
    /// This is signalled when there is a new catalog, a container is free again, or a stray has gone.
    pub registry_changes: watch::Sender<()>,
    /// This is signalled when discovery has something in its backlog.
    pub discovery_due: Notify,
    /// These calls make or start a container. A controller that exits waits for them.
    pub launches: TaskTracker,
    pub closed: CancellationToken,
}

#[derive(Default)]
pub struct Registry {
    pub catalog: Arc<Catalog>,
    /// This has every instance that is not yet gone.
    pub controls: BTreeMap<InstanceId, Arc<Control>>,
    pub activity: Activity,
    /// A job counts as done, by its container's id, for as long as an instance that it was run for is there.
    pub jobs: HashMap<String, Weak<OnceCell<()>>>,
    /// These containers of Rouse's have no instance, and are being ended. Each id has the name of its service.
    pub strays: HashMap<String, String>,
    pub backlog: Backlog,
}

/// Discovery has yet to take this in.
#[derive(Default)]
pub struct Backlog {
    pub config: Option<Config>,
    pub needs_list: bool,
    /// What is known of these containers may be out of date.
    pub containers: HashSet<String>,
}

/// The platform reaches an instance's task through this.
pub struct Control {
    pub service: ServiceId,
    pub check: Notify,
    pub frozen: watch::Sender<bool>,
    pub stop: CancellationToken,
    /// The instance has this container, by id. No other instance may take it.
    pub container: Mutex<Option<String>>,
    pub address: Mutex<Option<SocketAddr>>,
    pub gauge: UsageGauge,
    /// The instance's files in the state directory are written through this, and so in order.
    pub disk: BlockingQueue,
}

impl Shared {
    /// The task ends when the controller is about to exit.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.registry.lock().catalog.clone()
    }

    pub fn control(&self, instance: InstanceId) -> Option<Arc<Control>> {
        self.registry.lock().controls.get(&instance).cloned()
    }

    /// Says whether someone else has signalled this run of a container.
    pub fn was_signalled(&self, container: &Container) -> bool {
        self.registry.lock().activity.was_signalled(&container.id, container.started_at)
    }

    /// Has discovery take a fresh look at a container.
    pub fn inspect_again(&self, container_id: &str) {
        self.add_to_backlog(|backlog| {
            backlog.containers.insert(container_id.into());
        });
    }

    pub fn add_to_backlog(&self, add: impl FnOnce(&mut Backlog)) {
        add(&mut self.registry.lock().backlog);
        self.discovery_due.notify_one();
    }
}

impl Registry {
    pub fn register(
        &mut self,
        service: &ServiceId,
        instance: InstanceId,
        container: Option<&str>,
    ) -> Arc<Control> {
        let control = Arc::new(Control {
            service: service.clone(),
            check: Notify::new(),
            frozen: watch::Sender::new(false),
            stop: CancellationToken::new(),
            container: container.map(String::from).into(),
            address: Mutex::default(),
            gauge: UsageGauge::default(),
            disk: BlockingQueue::default(),
        });
        self.controls.insert(instance, control.clone());
        control
    }

    /// Returns the ids of the containers that instances have.
    pub fn taken(&self) -> HashSet<String> {
        self.controls.values().filter_map(|control| control.container.lock().clone()).collect()
    }

    /// Returns each service with an instance that has none of the service's containers. That instance is either about
    /// to take one, or to end with one that has been replaced.
    pub fn services_between_containers(&self) -> HashSet<ServiceId> {
        let is_placed = |control: &Control| {
            let borrowed = self.catalog.borrowed.get(&control.service);
            let container = control.container.lock();
            borrowed.zip(container.as_ref()).is_some_and(|(own, id)| own.containers.contains(id))
        };
        let unplaced = self.controls.values().filter(|control| !is_placed(control));
        unplaced.map(|control| control.service.clone()).collect()
    }

    pub fn job(&mut self, container_id: &str) -> Arc<OnceCell<()>> {
        self.jobs.retain(|_, job| job.strong_count() > 0);
        let job = self.jobs.get(container_id).and_then(Weak::upgrade).unwrap_or_default();
        self.jobs.insert(container_id.into(), Arc::downgrade(&job));
        job
    }
}

impl Catalog {
    /// The services are in the order of their names.
    pub fn service(&self, id: &ServiceId) -> Option<&Service> {
        self.services.get(self.services.binary_search_by(|service| service.id.cmp(id)).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platforms::docker::labels::Borrowed;

    #[test]
    fn a_service_is_between_containers_until_its_instance_has_one_that_has_not_been_replaced() {
        let web: ServiceId = "shop/web".parse().unwrap();
        let own = Borrowed { containers: vec!["new".into()], ..Borrowed::default() };
        let catalog = Catalog { borrowed: [(web.clone(), own)].into(), ..Catalog::default() };
        let mut registry = Registry { catalog: catalog.into(), ..Registry::default() };
        assert!(registry.services_between_containers().is_empty());
        for (container, is_between) in [(None, true), (Some("old"), true), (Some("new"), false)] {
            registry.register(&web, InstanceId(1), container);
            let between = registry.services_between_containers();
            assert_eq!(between.contains(&web), is_between, "{container:?}");
        }
    }
}

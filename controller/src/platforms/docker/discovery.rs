//! Discovery is the one task that knows every container. It keeps the catalog current, and tells the planner of the
//! services and of containers that others have started.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use rouse_shared::config::Config;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::container::Container;
use super::engine::EngineError;
use super::events::{ContainerEvent, EngineNews};
use super::labels::{Catalog, Surroundings};
use super::made::{self, Owner, Purpose};
use super::monitor::Monitor;
use super::shared::{Backlog, Shared};
use super::{borrowed, instances};
use crate::allocator::Allocator;
use crate::planner::{Adopted, Event, InstanceState};
use crate::task::unblock;

const INSPECTIONS_AT_ONCE: usize = 8;
const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub struct Discovery {
    shared: Arc<Shared>,
    allocator: Allocator,
    config: Arc<Config>,
    /// This has the containers that no gateway has made, by id.
    inventory: BTreeMap<String, Arc<Container>>,
    is_catalog_stale: bool,
    /// The planner has been told of these.
    direct_users: BTreeMap<ServiceId, String>,
    has_configured: bool,
}

/// Takes in what the engine says, as it comes.
pub fn on_news(shared: &Shared, news: EngineNews) {
    let is_away = matches!(news, EngineNews::Away(_));
    let warning = match news {
        EngineNews::Changed(event) => return on_event(shared, &event),
        EngineNews::Away(cause) => {
            Some(format!("{cause}. Meanwhile what runs is served, and nothing wakes or sleeps"))
        }
        EngineNews::Back => {
            shared.changes.announce_all();
            shared.add_to_backlog(|backlog| backlog.needs_list = true);
            None
        }
    };
    if shared.warnings.set(None, "engine", warning) {
        shared.inbox.send(Event::PlatformAway(is_away));
    }
}

fn on_event(shared: &Shared, event: &ContainerEvent) {
    let is_made = event.attributes.contains_key(Owner::LABEL);
    if !is_made {
        shared.registry.lock().activity.record(event, Instant::now());
    }
    shared.changes.announce(&event.container);
    // A controller that has died may have had a container made just then.
    let name = event.attributes.get("name").map_or("", String::as_str);
    let is_stray = shared
        .owner
        .instance_of(name, &event.attributes)
        .is_some_and(|instance| shared.control(instance).is_none());
    if !is_made || (is_stray && event.action == "create") {
        shared.inspect_again(&event.container);
    }
}

impl Discovery {
    pub fn new(shared: Arc<Shared>, allocator: Allocator, config: Config) -> Self {
        Self {
            shared,
            allocator,
            config: Arc::new(config),
            inventory: BTreeMap::new(),
            is_catalog_stale: true,
            direct_users: BTreeMap::new(),
            has_configured: false,
        }
    }

    /// Returns the first configuration. Instances that are to be adopted must be registered by now, or their containers
    /// would be taken for strays.
    pub async fn begin(&mut self) -> Result<Vec<Event>, EngineError> {
        self.refresh(true, HashSet::new()).await?;
        Ok(Vec::from_iter(self.update_catalog().await))
    }

    /// Never returns.
    pub async fn run(mut self) {
        let mut is_behind = false;
        loop {
            let due = self.shared.discovery_due.notified();
            let _ = timeout(if is_behind { RETRY_PERIOD } else { Duration::MAX }, due).await;
            let Backlog { config, needs_list, containers } =
                std::mem::take(&mut self.shared.registry.lock().backlog);
            if let Some(config) = config {
                self.config = Arc::new(config);
                self.is_catalog_stale = true;
            }
            // What is known stays as it is until the engine can say otherwise.
            is_behind = self.refresh(needs_list || is_behind, containers).await.is_err();
            let mut events = Vec::from_iter(self.update_catalog().await);
            if !is_behind {
                events.extend(self.take_in_running());
            }
            self.shared.inbox.send_all(events);
        }
    }

    async fn refresh(
        &mut self,
        needs_list: bool,
        mut ids: HashSet<String>,
    ) -> Result<(), EngineError> {
        let engine = self.shared.impatient_engine.clone();
        if needs_list {
            ids.extend(engine.list(None).await?.into_iter().chain(self.inventory.keys().cloned()));
            ids.extend(self.shared.ledger.stopped());
            self.is_catalog_stale = true;
        }
        let inspect = |id: String| {
            let engine = engine.clone();
            async move { (engine.inspect(&id).await, id) }
        };
        let mut inspections = stream::iter(ids).map(inspect).buffer_unordered(INSPECTIONS_AT_ONCE);
        while let Some((found, id)) = inspections.next().await {
            match found {
                Ok(Some(container)) => self.take_in(container),
                Ok(None) => {
                    self.is_catalog_stale |= self.inventory.remove(&id).is_some();
                    self.shared.ledger.forget_stopped(&id).await;
                }
                Err(EngineError::Away) => return Err(EngineError::Away),
                Err(cause) => warn!(container = id, %cause, "cannot inspect a container"),
            }
        }
        Ok(())
    }

    fn take_in(&mut self, container: Container) {
        if container.label(Owner::LABEL).is_none() {
            let known = self.inventory.get(&container.id);
            self.is_catalog_stale |=
                known.is_none_or(|known| known.definition != container.definition);
            self.inventory.insert(container.id.clone(), Arc::new(container));
        } else if let Some(instance) =
            self.shared.owner.instance_of(container.name(), &container.definition.labels)
            && self.shared.control(instance).is_none()
        {
            made::end_stray(&self.shared, container);
        }
    }

    /// Returns the event for the planner, if the services have changed.
    async fn update_catalog(&mut self) -> Option<Event> {
        if !std::mem::take(&mut self.is_catalog_stale) {
            return None;
        }
        let earlier = self.shared.catalog();
        let containers: Vec<Arc<Container>> = self.inventory.values().cloned().collect();
        let (shared, config) = (self.shared.clone(), self.config.clone());
        let incumbents =
            earlier.borrowed.iter().map(|(id, own)| (id.clone(), own.routing.clone())).collect();
        let mut catalog = unblock(move || {
            let surroundings = Surroundings {
                config: &config,
                installation: shared.owner.installation(),
                own_container: shared.vantage.own_container.as_ref().map(|own| own.id.as_str()),
                incumbents: &incumbents,
            };
            Catalog::read(&Vec::from_iter(containers.iter().map(Arc::as_ref)), &surroundings)
        })
        .await;
        for service in &mut catalog.services {
            if self.shared.ledger.has_image_volumes(&service.id) {
                service.keep_releases_apart();
            }
        }
        self.open_ports_to_own_containers(&mut catalog, &earlier).await;
        if self.shared.networks.are_pools_exposed()
            && catalog.services.iter().any(|service| service.is_pool)
        {
            let warning = "Rouse runs in a container, so tenants' containers can reach each other and all else on its \
                           network; run it on the host to keep them apart";
            catalog.warnings.insert((None, "pools".into()), warning.into());
        }
        for key @ (service, topic) in earlier.warnings.keys().chain(catalog.warnings.keys()) {
            self.shared.warnings.set(
                service.as_ref(),
                &format!("container {topic}"),
                catalog.warnings.get(key).cloned(),
            );
        }

        let is_new = !self.has_configured
            || (catalog.limits, &catalog.services) != (earlier.limits, &earlier.services);
        self.has_configured = true;
        let event = is_new.then(|| Event::Configured(catalog.limits, catalog.services.clone()));
        if is_new {
            self.shared.budget.configure(&catalog.services, &self.allocator);
        }
        self.shared.registry.lock().catalog = Arc::new(catalog);
        self.shared.registry_changes.send_replace(());
        event
    }

    /// Rouse's own containers call their dependencies through the gateway, which so has to listen on their network.
    async fn open_ports_to_own_containers(&self, catalog: &mut Catalog, earlier: &Catalog) {
        if catalog.services.iter().all(|service| service.release.links.is_empty()) {
            return;
        }
        let callers =
            || catalog.services.iter().filter(|service| !service.release.links.is_empty());
        let called: HashSet<ServiceId> =
            callers().flat_map(|caller| caller.depends_on.clone()).collect();
        let groups: HashSet<ServiceId> =
            callers().filter_map(|caller| caller.group.clone()).collect();
        // A start reports what is wrong with the network.
        let bridge = match self
            .shared
            .networks
            .ensure(&self.shared.impatient_engine, Purpose::Services)
            .await
        {
            Ok(network) => network.bridge,
            Err(_) => earlier.services.iter().find_map(|service| service.ports.first()?.bridge),
        };
        for service in &mut catalog.services {
            let is_called = called.contains(&service.id)
                || service.group.as_ref().is_some_and(|group| groups.contains(group));
            if let Some(port) = service.ports.first_mut().filter(|_| is_called) {
                port.bridge = bridge;
            }
        }
    }

    /// Makes an instance of each container of a service that runs without one, and says who uses which service directly.
    pub fn take_in_running(&mut self) -> Vec<Event> {
        let mut registry = self.shared.registry.lock();
        let catalog = registry.catalog.clone();
        let taken = registry.taken();
        // An instance that is about to start a container will take the one that runs.
        let unplaced =
            registry.controls.values().filter(|control| control.container.lock().is_none());
        let starting: HashSet<ServiceId> =
            unplaced.map(|control| control.service.clone()).collect();
        let running =
            |id: &String| self.inventory.get(id).filter(|container| container.is_running());
        let mut events = Vec::new();
        for (id, borrowed) in catalog.borrowed.iter().filter(|(id, _)| !starting.contains(id)) {
            let Some(service) = catalog.service(id) else { continue };
            for container in borrowed.containers.iter().filter_map(running) {
                if taken.contains(&container.id)
                    || registry.backlog.containers.contains(&container.id)
                {
                    continue;
                }
                let record = borrowed::new_record(service, InstanceId(fastrand::u64(..)));
                let control = registry.register(id, record.instance, Some(&container.id));
                events.push(Event::Appeared(Adopted {
                    http2: service.release.http2,
                    ..instances::adopted(&record, InstanceState::Starting)
                }));
                let container = Container::clone(container);
                let monitor = Monitor { shared: self.shared.clone(), control, record };
                instances::spawn(monitor, |monitor| borrowed::adopt(monitor, container));
            }
        }

        let users = catalog.direct_users.iter().filter_map(|(user, service)| {
            Some((service.clone(), format!("the container {}", running(user)?.name())))
        });
        let earlier = std::mem::replace(&mut self.direct_users, users.collect());
        let changed = earlier
            .keys()
            .chain(self.direct_users.keys())
            .filter(|id| earlier.get(id) != self.direct_users.get(id));
        events
            .extend(changed.map(|id| Event::InUse(id.clone(), self.direct_users.get(id).cloned())));
        events
    }
}

//! Discovery is the one task that knows every container. It keeps the catalog current, and tells the planner of the
//! services and of containers that others have started.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use rouse_shared::config::Config;
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::container::Container;
use super::engine::EngineError;
use super::events::{ContainerEvent, EngineNews};
use super::inspections::{Answer, Inspections};
use super::labels::{Catalog, LabelContext};
use super::made::{self, Owner, Purpose};
use super::monitor::Monitor;
use super::shared::{Backlog, Shared};
use super::{borrowed, instances};
use crate::allocator::Allocator;
use crate::planner::{Adopted, Event, InstanceState};
use crate::task::unblock;

/// Discovery goes on without an answer about a container once the engine has been silent for this long.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub struct Discovery {
    shared: Arc<Shared>,
    allocator: Allocator,
    config: Arc<Config>,
    /// This has the containers that no gateway has made, by id.
    inventory: BTreeMap<String, Arc<Container>>,
    inspections: Inspections,
    /// The inventory is not whole until the engine has answered about these, which are new or have been listed anew.
    awaited: HashSet<String>,
    /// After a list or a removal, the catalog waits for those. It could otherwise show half of a change, such as a
    /// service whose container has gone without the one that replaces it.
    must_be_whole: bool,
    is_catalog_stale: bool,
    /// The planner has been told of these.
    direct_users: BTreeMap<ServiceId, String>,
    has_configured: bool,
}

/// Takes in what the engine says, as it comes.
pub fn on_news(shared: &Arc<Shared>, news: EngineNews) {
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

fn on_event(shared: &Arc<Shared>, event: &ContainerEvent) {
    shared.changes.announce(&event.container);
    if !event.attributes.contains_key(Owner::LABEL) {
        shared.registry.lock().activity.record(event, Instant::now());
        shared.inspect_again(&event.container);
    } else if event.action == "create" {
        // A controller that has died may have had a container made just then.
        made::end_if_stray(shared, event.summary());
    }
}

impl Discovery {
    /// The `known` containers have just been inspected.
    pub fn new(
        shared: Arc<Shared>,
        allocator: Allocator,
        config: Config,
        known: Vec<Container>,
    ) -> Self {
        Self {
            inspections: Inspections::new(shared.engine.clone()),
            shared,
            allocator,
            config: Arc::new(config),
            inventory: known.into_iter().map(|known| (known.id.clone(), known.into())).collect(),
            awaited: HashSet::new(),
            must_be_whole: false,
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
        let shared = self.shared.clone();
        let mut is_behind = false;
        loop {
            let retry_after = if is_behind { RETRY_PERIOD } else { Duration::MAX };
            tokio::select! {
                _ = timeout(retry_after, shared.discovery_due.notified()) => {}
                answer = self.inspections.next() => self.take_in(answer).await,
            }
            let Backlog { config, needs_list, containers } =
                std::mem::take(&mut shared.registry.lock().backlog);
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
            shared.inbox.send_all(events);
        }
    }

    /// Asks about these containers, and takes in the answers that have come so far.
    async fn refresh(
        &mut self,
        needs_list: bool,
        mut ids: HashSet<String>,
    ) -> Result<(), EngineError> {
        if needs_list {
            for listed in self.shared.impatient_engine.list(None).await? {
                if listed.labels.contains_key(Owner::LABEL) {
                    made::end_if_stray(&self.shared, listed);
                } else {
                    ids.insert(listed.id);
                }
            }
            ids.extend(self.inventory.keys().cloned().chain(self.shared.durable.stopped()));
            self.is_catalog_stale = true;
            self.must_be_whole = true;
        }
        for id in ids {
            let is_new = needs_list || !self.inventory.contains_key(&id);
            if is_new && !self.inspections.is_under_way(&id) {
                self.awaited.insert(id.clone());
            }
            self.inspections.request(id);
        }
        while let Some(answer) = self.inspections.next().now_or_never() {
            self.take_in(answer).await;
        }
        if self.must_be_whole {
            self.until_whole().await?;
            self.must_be_whole = false;
        }
        Ok(())
    }

    async fn until_whole(&mut self) -> Result<(), EngineError> {
        while !self.awaited.is_empty() {
            match timeout(PATIENCE, self.inspections.next()).await {
                Ok(answer) => self.take_in(answer).await,
                Err(_) if self.shared.engine.client().is_none() => return Err(EngineError::Away),
                Err(_) => {
                    for container in self.awaited.drain() {
                        warn!(
                            container,
                            "the Docker engine does not answer about a container, so Rouse goes on without that; if it lasts, restart the engine"
                        );
                    }
                }
            }
        }
        Ok(())
    }

    async fn take_in(&mut self, Answer { id, found }: Answer) {
        self.awaited.remove(&id);
        match found {
            Ok(Some(container)) => {
                let known = self.inventory.get(&id);
                self.is_catalog_stale |=
                    known.is_none_or(|known| known.definition != container.definition);
                self.inventory.insert(id, Arc::new(container));
            }
            Ok(None) => {
                if self.inventory.remove(&id).is_some() {
                    self.is_catalog_stale = true;
                    self.must_be_whole = true;
                }
                self.shared.durable.forget_stopped(&id).await;
            }
            Err(cause) => warn!(container = id, %cause, "cannot inspect a container"),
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
            let context = LabelContext {
                config: &config,
                installation: shared.owner.installation(),
                own_container: shared.location.own_container.as_ref().map(|own| own.id.as_str()),
                incumbents: &incumbents,
            };
            Catalog::read(&Vec::from_iter(containers.iter().map(Arc::as_ref)), &context)
        })
        .await;
        for service in &mut catalog.services {
            if self.shared.durable.has_image_volumes(&service.id) {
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
        // A second instance would be one too many for these, and the planner would stop its container.
        let changing = registry.services_between_containers();
        let running =
            |id: &String| self.inventory.get(id).filter(|container| container.is_running());
        let mut events = Vec::new();
        for (id, borrowed) in catalog.borrowed.iter().filter(|(id, _)| !changing.contains(id)) {
            let Some(service) = catalog.service(id) else { continue };
            for container in borrowed.containers.iter().filter_map(running) {
                if taken.contains(&container.id)
                    || registry.backlog.containers.contains(&container.id)
                    || self.inspections.is_under_way(&container.id)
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
